"""The reports of `check`: a table, JSON, JUnit XML and Markdown. Programs read the fields of the JSON, so they must stay."""

from collections.abc import Sequence
from xml.etree import ElementTree

from podthaw.api.record import Record, format_time, to_json
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw.text import printable
from podthaw_cli.render.markdown import prose, table
from podthaw_cli.render.output import print_document, print_table, say

SAVED_FILE = Subject("File", "")  # the subject of a finding about a recording's own files

_MAX_MARKDOWN_ROWS = 200  # GitHub takes a summary of 1 MiB


class Problem(Record):
    """A Finding in the `items` of `check -o json`."""

    problem: str
    namespace: str | None
    pod: str
    detail: str


class CheckReport(Record):
    checked: int
    items: list[Problem]
    since: str | None = None


def _pod_column(subject: Subject) -> str:
    """A pod's name. For any other subject, such as node/worker-1, or node/? if it is unknown which."""
    if subject.uid is not None:
        return subject.name
    if subject == SAVED_FILE:
        return "file"
    return f"{subject.kind.lower()}/{subject.name or '?'}"


def _as_problem(finding: Finding) -> Problem:
    detail = f"{finding.summary} {finding.next_step}" if finding.next_step else finding.summary
    return Problem(finding.cause, finding.subject.namespace, _pod_column(finding.subject), detail)


def _row(finding: Finding) -> tuple[str | None, ...]:
    problem = _as_problem(finding)
    return problem.problem, problem.namespace, problem.pod, problem.detail


def print_check(findings: list[Finding], checked: int, since: int | None, summary: str, output: str | None) -> None:
    if output:
        report = CheckReport(checked, list(map(_as_problem, findings)), None if since is None else format_time(since))
        print_document(to_json(report), output)
        return
    if findings:
        print_table(("PROBLEM", "NAMESPACE", "POD", "DETAIL"), map(_row, findings))
    say(summary)


def as_junit(findings: Sequence[Finding], pods: Sequence[Subject], notices: Sequence[str]) -> str:
    """One test case for each pod or other subject. Its problems share one <failure>, since many readers of JUnit take only one."""
    # A pod that fails under its workload's name must not show as passed.
    affected = {(s.namespace, s.name) for finding in findings for s in finding.affects if s.uid is not None}
    passing = [key for pod in pods if (key := (pod.namespace, pod.name)) not in affected]
    cases: dict[tuple[str | None, str], list[Problem]] = {key: [] for key in passing}
    for problem in map(_as_problem, findings):
        cases.setdefault((problem.namespace, problem.pod), []).append(problem)
    counts = {"tests": str(len(cases)), "failures": str(sum(map(bool, cases.values()))), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "podthaw check", **counts})
    for (namespace, pod), problems in cases.items():
        classname = printable(namespace or "podthaw")
        case = ElementTree.SubElement(suite, "testcase", classname=classname, name=printable(pod))
        if problems:
            lines = [printable(f"{problem.problem}: {problem.detail}") for problem in problems]
            failure = ElementTree.SubElement(case, "failure", type=printable(problems[0].problem), message=lines[0])
            failure.text = "\n".join(lines)
    ElementTree.SubElement(suite, "system-err").text = "\n".join(map(printable, notices))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_markdown(findings: Sequence[Finding], summary: str, notices: Sequence[str]) -> str:
    lines = [f"### podthaw check {'failed' if findings else 'passed'}", "", prose(summary), ""]
    if findings:
        lines += [table(("Problem", "Namespace", "Pod", "Detail"), map(_row, findings[:_MAX_MARKDOWN_ROWS])), ""]
    if len(findings) > _MAX_MARKDOWN_ROWS:
        notices = [f"Only the first {_MAX_MARKDOWN_ROWS} problems are listed.", *notices]
    lines += [f"- {prose(notice)}" for notice in notices]
    return "\n".join([*lines, ""])
