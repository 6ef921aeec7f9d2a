"""The report of `podthaw check`, and its forms for CI."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from podthaw.api.record import Record
from podthaw.rules.text import clip, printable

Name = tuple[str | None, str]
_MOST_ROWS = 200  # GitHub takes a summary of 1 MiB


class Problem(Record):
    problem: str
    namespace: str | None
    pod: str
    detail: str


class Report(Record):
    checked: int
    items: list[Problem]
    since: str | None = None


def as_junit(report: Report, pods: Sequence[Name], notices: Sequence[str]) -> str:
    """One test for each pod, with one failure for all its problems, since many readers take no more."""
    problems: dict[Name, list[Problem]] = {name: [] for name in pods}
    for item in report.items:
        problems.setdefault((item.namespace, item.pod), []).append(item)
    counts = {"tests": str(len(problems)), "failures": str(sum(map(bool, problems.values()))), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "podthaw check", **counts})
    for (namespace, pod), found in problems.items():
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(namespace or "podthaw"), name=printable(pod)
        )
        if lines := [printable(f"{item.problem}: {item.detail}") for item in found]:
            failure = ElementTree.SubElement(case, "failure", type=printable(found[0].problem), message=lines[0])
            failure.text = "\n".join(lines)
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, notices))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _plain(text: str | None) -> str:
    """No markup, link or mention survives."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&$!#])", r"\\\1", clip(printable(text or "-"), 1000))
    return re.sub(r"(@|://|www\.)", lambda match: f"{match[0][:-1]}<span>{match[0][-1]}</span>", escaped)


def as_markdown(report: Report, summary: str, notices: Sequence[str]) -> str:
    lines = [f"### podthaw check {'failed' if report.items else 'passed'}", "", _plain(summary), ""]
    if report.items:
        lines += ["| Problem | Namespace | Pod | Detail |", "|---|---|---|---|"]
        rows = ((p.problem, p.namespace, p.pod, p.detail) for p in report.items[:_MOST_ROWS])
        lines += [*(f"| {' | '.join(map(_plain, row))} |" for row in rows), ""]
    cut = [f"Only the first {_MOST_ROWS} problems are listed."] * (len(report.items) > _MOST_ROWS)
    return "\n".join([*lines, *(f"- {_plain(notice)}" for notice in (*cut, *notices)), ""])
