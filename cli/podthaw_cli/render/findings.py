"""MERGED"""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

import click

from podthaw.api.evidence import Reply
from podthaw.api.record import Record
from podthaw.api.stuck import Diagnosis, Phase, StuckPod, TaskEvidence
from podthaw.text import clip, count, listing, printable
from podthaw_cli.render.output import age, paint, print_table, say
from podthaw_cli.render.remedies import cost_of
from podthaw_cli.render.remedies import full_name as full_name

# MERGED: Prints StuckPods for people.

_BRIEF_TASKS = 6


def print_line(label: str, text: str) -> None:
    say(f"  {label + ':':<14}{text}")


def _print_tasks(tasks: list[TaskEvidence], stacks: bool) -> None:
    kill = {True: "pending", False: "no", None: None}
    rows = [(t.container, t.pid, t.tid, t.state, kill[t.kill_pending], t.wchan, t.command) for t in tasks]
    print_table(("CONTAINER", "PID", "TID", "STATE", "SIGKILL", "WAITS-IN", "COMMAND"), rows, indent="    ")
    by_stack: dict[tuple[str, ...], list[str]] = {}
    for task in tasks if stacks else ():
        by_stack.setdefault(tuple(task.stack), []).append(str(task.tid))
    for stack, tids in by_stack.items():
        if stack:
            say(f"    Kernel stack of {listing(tids, 8)}: {' < '.join(stack)}")


def _print_case(record: StuckPod, diagnosis: Diagnosis, now: float | None, detailed: bool, by_hand: bool) -> None:
    status, evidence = record.status, record.status.evidence
    print_line("Why", diagnosis.summary)
    print_line(
        "Held up at",
        (diagnosis.stage or "-") + (f" (also: {', '.join(diagnosis.other_causes)})" if diagnosis.other_causes else ""),
    )
    if status.phase != Phase.RESOLVED:
        click.echo(
            f"  Force delete: {paint(diagnosis.force_delete if diagnosis.force_delete.isalpha() else '?')}", nl=False
        )
        say(f". {diagnosis.force_delete_reason}")
        print_line("Next step", diagnosis.next_step)
        for remedy in diagnosis.remedies:
            print_line("Remedy", f"{remedy.action}: {remedy.summary}. {cost_of(remedy)}")
            if by_hand and remedy.by_hand:
                print_line("By hand", remedy.by_hand)
    for condition in status.conditions:
        print_line("podthaw", condition.message)
    actions = sorted(status.actions, key=lambda action: action.at)
    for action in actions if detailed else actions[-1:]:
        who = f", for {action.requested_by or 'an unknown user'}" if action.release else ""
        print_line("Action", f"{action.action} {age(action.at, now)} ago{who}: {action.outcome}. {action.detail}")
    for blocked in diagnosis.blocks if status.phase != Phase.RESOLVED else ():
        name = "/".join(filter(None, [blocked.namespace, blocked.name]))
        print_line("Holds up", f"{blocked.kind} {name}{f', which {blocked.reason}' if blocked.reason else ''}.")
    for said in diagnosis.quotes if detailed else ():
        when = f", {age(said.at, now)} ago" if said.at and now else f", at {said.at}" if said.at else ""
        print_line("Reported", f"({said.source}{when}) {said.text}")
    if diagnosis.unasked:
        print_line("Not asked", "; ".join(diagnosis.unasked))
    if evidence is None:
        print_line("Evidence", "none from the node")
        return
    tasks = count(evidence.task_count, "task") if evidence.task_count is not None else "tasks not all listed"
    print_line(
        "Evidence", f"{age(evidence.sampled_at, now)} old, {tasks}" + "".join(f"; {gap}" for gap in evidence.gaps)
    )
    if (runtime := evidence.runtime) and runtime.reply == Reply.ANSWERED:
        listed = [f"sandbox {s.id} {s.state}" for s in runtime.sandboxes] + [
            f"{c.name} {c.state}" for c in runtime.containers
        ]
        print_line("Runtime", f"{runtime.name} lists {listing(listed, 6) or 'nothing of the pod'}")
    if shown := evidence.tasks if detailed else [task for task in evidence.tasks if not task.sandbox][:_BRIEF_TASKS]:
        _print_tasks(shown, stacks=detailed)
    if detailed and evidence.truncated:
        say("    The evidence lists only the most telling tasks, cgroups and mounts.")


def _group_key(record: StuckPod) -> object:
    """One pod stands for its group, so its verdict and the actions on offer must hold for all of them."""
    diagnosis = record.status.diagnosis
    if diagnosis is None or not diagnosis.group:
        return id(record)
    actions = tuple(remedy.action for remedy in diagnosis.remedies)
    return diagnosis.group, diagnosis.force_delete, actions, record.status.phase == Phase.RESOLVED


def print_stuck_pods(records: list[StuckPod], now: float | None, wide: bool, is_saved: bool = False) -> None:
    """Pods that one thing blocks are told of once. Away from the cluster, a remedy can only be done by hand."""
    groups: dict[object, list[StuckPod]] = {}
    for record in records:
        groups.setdefault(id(record) if wide else _group_key(record), []).append(record)
    for index, members in enumerate(sorted(groups.values(), key=len, reverse=True)):
        first, diagnosis = members[0], members[0].status.diagnosis
        click.echo(nl=bool(index))
        if len(members) > 1 and diagnosis:
            say(f"{len(members)} pods, {diagnosis.group}")
            print_line("Pods", listing(map(full_name, members), 20))
            print_line("For example", full_name(first))
        else:
            where = f" on {first.spec.node_name}" if first.spec.node_name else ""
            say(
                f"{full_name(first)}{where}: {diagnosis.cause if diagnosis else 'not diagnosed'} ({first.status.phase})"
            )
        if diagnosis:
            _print_case(first, diagnosis, now, detailed=wide or len(records) == 1, by_hand=wide or is_saved)


# MERGED: The report of `podthaw check`, and its forms for CI.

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
