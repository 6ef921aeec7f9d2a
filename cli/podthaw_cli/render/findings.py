"""The one renderer: Findings as text, as JSON, as JUnit XML and as Markdown.

`why` prints stuck pods, and what holds any other object. `check` prints a table, and writes reports for CI. `Blocker`,
`Problem` and `CheckReport` are the forms that Findings take in JSON: programs read them, so their fields must stay.

A stuck pod's Finding gives the cause, the next step and the quotes. Its StuckPod adds what no Finding holds: the verdict
on force deletion, the remedies on offer, the actions that were taken, and the node's evidence.
"""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

import click
from msgspec.structs import replace

from podthaw.api.evidence import Quote, RuntimeReply
from podthaw.api.kinds import POD, STUCK_POD
from podthaw.api.record import Record, format_time, to_json
from podthaw.api.stuck import ActionRecord, Diagnosis, Evidence, Phase, StuckPod, TaskEvidence
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.blockers import POD_NOT_DELETED, POD_TERMINATING
from podthaw.explain.engine import in_groups
from podthaw.explain.finding import Finding
from podthaw.explain.pods import finding_on_record
from podthaw.kube.objects import ApiObject
from podthaw.text import clip, count, listing, printable
from podthaw_cli.render.output import as_document, duration, format_age, paint, print_document, print_table, say
from podthaw_cli.render.remedies import cost_of, full_pod_name
from podthaw_cli.render.tables import namespaced_name

SAVED_FILE = Subject("File", "")  # the subject of a finding about a recording's own files

_MAX_BRIEF_TASKS = 6
_MAX_BLOCKERS = 20
_MAX_MARKDOWN_ROWS = 200  # GitHub takes a summary of 1 MiB
_KILL_PENDING = {True: "pending", False: "no", None: None}


class Blocker(Record):
    """A Finding in the `blockers` of `why -o json`."""

    kind: str
    name: str
    summary: str
    next_step: str
    namespace: str | None = None
    finalizers: list[str] = []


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


def _print_field(label: str, text: str) -> None:
    say(f"  {label + ':':<14}{text}")


# Stuck pods.


def subject_of_stuck_pod(record: StuckPod) -> Subject:
    return Subject(POD.name, record.spec.pod_name, record.spec.namespace, record.spec.pod_uid)


def _stuck_finding(record: StuckPod, grouped: bool) -> Finding:
    subject, diagnosis = subject_of_stuck_pod(record), record.status.diagnosis
    if diagnosis is None:
        return Finding(subject, "not diagnosed", "")
    finding = finding_on_record(subject, diagnosis)
    if not (grouped and finding.group):
        return replace(finding, group=None)
    # One pod is printed for its whole group, so its verdict and the actions on offer must hold for all of them.
    actions = [str(remedy.action) for remedy in diagnosis.remedies]
    is_resolved = record.status.phase == Phase.RESOLVED
    return replace(finding, group=repr((finding.group, str(diagnosis.force_delete), actions, is_resolved)))


def _print_tasks(tasks: list[TaskEvidence]) -> None:
    rows = [(t.container, t.pid, t.tid, t.state, _KILL_PENDING[t.kill_pending], t.wchan, t.command) for t in tasks]
    print_table(("CONTAINER", "PID", "TID", "STATE", "SIGKILL", "WAITS-IN", "COMMAND"), rows, indent="    ")


def _print_stacks(tasks: list[TaskEvidence]) -> None:
    tids_by_stack: dict[tuple[str, ...], list[str]] = {}
    for task in tasks:
        if task.stack:
            tids_by_stack.setdefault(tuple(task.stack), []).append(str(task.tid))
    for stack, tids in tids_by_stack.items():
        say(f"    Kernel stack of {listing(tids, 8)}: {' < '.join(stack)}")


def _print_evidence(evidence: Evidence | None, now: float | None, detailed: bool) -> None:
    if evidence is None:
        _print_field("Evidence", "none from the node")
        return
    task_count = "tasks not all listed" if evidence.task_count is None else count(evidence.task_count, "task")
    _print_field("Evidence", "; ".join([f"{format_age(evidence.sampled_at, now)} old, {task_count}", *evidence.gaps]))
    if (runtime := evidence.runtime) and runtime.reply == RuntimeReply.ANSWERED:
        listed = [f"sandbox {sandbox.id} {sandbox.state}" for sandbox in runtime.sandboxes]
        listed += [f"{container.name} {container.state}" for container in runtime.containers]
        _print_field("Runtime", f"{runtime.name} lists {listing(listed, 6) or 'nothing of the pod'}")
    tasks = evidence.tasks if detailed else [task for task in evidence.tasks if not task.sandbox][:_MAX_BRIEF_TASKS]
    if tasks:
        _print_tasks(tasks)
    if detailed:
        _print_stacks(tasks)
        if evidence.truncated:
            say("    The evidence lists only the most telling tasks, cgroups and mounts.")


def _print_advice(finding: Finding, diagnosis: Diagnosis, by_hand: bool) -> None:
    # The verdict is coloured, so it bypasses `printable`, and must not carry a control character.
    verdict = diagnosis.force_delete if diagnosis.force_delete.isalpha() else "?"
    click.echo(f"  Force delete: {paint(verdict)}", nl=False)
    say(f". {diagnosis.force_delete_reason}")
    _print_field("Next step", finding.next_step)
    for remedy in diagnosis.remedies:
        _print_field("Remedy", f"{remedy.action}: {remedy.summary}. {cost_of(remedy)}")
        if by_hand and remedy.by_hand:
            _print_field("By hand", remedy.by_hand)


def _print_action(action: ActionRecord, now: float | None) -> None:
    who = f", for {action.requested_by or 'an unknown user'}" if action.release else ""
    _print_field("Action", f"{action.action} {format_age(action.at, now)} ago{who}: {action.outcome}. {action.detail}")


def _print_quote(quote: Quote, now: float | None) -> None:
    when = ""
    if quote.at:
        when = f", {format_age(quote.at, now)} ago" if now else f", at {quote.at}"
    _print_field("Reported", f"({quote.source}{when}) {quote.text}")


def _print_stuck_pod(finding: Finding, record: StuckPod, now: float | None, detailed: bool, by_hand: bool) -> None:
    status, diagnosis = record.status, record.status.diagnosis
    if diagnosis is None:
        return
    is_stuck = status.phase != Phase.RESOLVED
    _print_field("Why", finding.summary)
    also = f" (also: {', '.join(diagnosis.other_causes)})" if diagnosis.other_causes else ""
    _print_field("Held up at", f"{diagnosis.stage or '-'}{also}")
    if is_stuck:
        _print_advice(finding, diagnosis, by_hand)
    for condition in status.conditions:
        _print_field("podthaw", condition.message)
    actions = sorted(status.actions, key=lambda action: action.at)
    for action in actions if detailed else actions[-1:]:
        _print_action(action, now)
    if is_stuck:
        for blocked in diagnosis.blocks:
            which = f", which {blocked.reason}" if blocked.reason else ""
            _print_field("Holds up", f"{blocked.kind} {namespaced_name(blocked.namespace, blocked.name)}{which}.")
    if detailed:
        for quote in finding.quotes:
            _print_quote(quote, now)
    if diagnosis.unasked:
        _print_field("Not asked", "; ".join(diagnosis.unasked))
    _print_evidence(status.evidence, now, detailed)


def _print_heading(finding: Finding, group: list[StuckPod]) -> None:
    first = group[0]
    if len(group) > 1 and first.status.diagnosis:
        say(f"{len(group)} pods, {first.status.diagnosis.group}")
        _print_field("Pods", listing(map(full_pod_name, group), 20))
        _print_field("For example", full_pod_name(first))
    else:
        where = f" on {first.spec.node_name}" if first.spec.node_name else ""
        say(f"{full_pod_name(first)}{where}: {finding.cause} ({first.status.phase})")


def print_stuck_pods(records: list[StuckPod], now: float | None, wide: bool, is_saved: bool = False) -> None:
    """Pods that one fault holds are printed as one group, unless `wide`.

    For a recording the remedies come with their commands, since without a cluster they can only be run by hand.
    """
    findings = [_stuck_finding(record, grouped=not wide) for record in records]
    record_of = {id(finding): record for finding, record in zip(findings, records, strict=True)}
    for index, group in enumerate(in_groups(findings)):
        if index:
            click.echo()
        members = [record_of[id(finding)] for finding in group]
        _print_heading(group[0], members)
        _print_stuck_pod(group[0], members[0], now, detailed=wide or len(records) == 1, by_hand=wide or is_saved)


# What holds an object other than a pod.


def _as_blocker(finding: Finding, bundle: Bundle) -> Blocker:
    subject = finding.subject
    blocker = Blocker(
        subject.kind, subject.name, finding.summary, finding.next_step, subject.namespace, finding.finalizers
    )
    if subject.uid in bundle.pods:
        blocker.finalizers = bundle.pods[subject.uid].metadata.finalizers
        if finding.cause not in (POD_TERMINATING, POD_NOT_DELETED):
            blocker.summary = f"The pod is stuck ({finding.cause}). {finding.summary}"
    return blocker


def print_blockers_document(findings: list[Finding], bundle: Bundle, records: list[StuckPod], output: str) -> None:
    items = [as_document(STUCK_POD, record) for record in records]
    blockers = [to_json(_as_blocker(finding, bundle)) for finding in findings]
    print_document({"items": items, "blockers": blockers}, output)


def _headline(held: ApiObject, has_findings: bool, now: float | None) -> str:
    subject = f"The {held.kind} {held.metadata.name}"
    since = held.metadata.deletion_timestamp
    if since is None:
        return f"{subject} is not being deleted.{' It is in use:' if has_findings else ''}"
    how_long = f"for {duration(now - since.timestamp())}" if now else f"since {since:%Y-%m-%d %H:%M:%S %Z}"
    return f"{subject} has been terminating {how_long}.{' This holds it:' if has_findings else ''}"


def print_blockers(
    held: ApiObject, findings: list[Finding], bundle: Bundle, records: list[StuckPod], wide: bool, is_saved: bool
) -> None:
    """`records` are the StuckPods among the findings' subjects. Those pods come last, and in full."""
    say(_headline(held, bool(findings), bundle.now))
    stuck_uids = {record.spec.pod_uid for record in records}
    blockers = [_as_blocker(finding, bundle) for finding in findings if finding.subject.uid not in stuck_uids]
    shown = blockers if wide else blockers[:_MAX_BLOCKERS]
    for blocker in shown:
        click.echo()
        say(f"{blocker.kind} {namespaced_name(blocker.namespace, blocker.name)}")
        _print_field("Why", blocker.summary)
        _print_field("Next step", blocker.next_step)
    if len(blockers) > len(shown):
        say(f"And {len(blockers) - len(shown)} more, which -o wide shows.")
    if records:
        click.echo()
        print_stuck_pods(records, bundle.now, wide, is_saved)


# The reports of `check`.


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
    """One test case for each pod. Its problems share one <failure>, since many readers of JUnit take only one."""
    cases: dict[tuple[str | None, str], list[Problem]] = {(pod.namespace, pod.name): [] for pod in pods}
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


def _escape_markdown(text: str | None) -> str:
    """Text from the cluster must not become markup, a link or a mention."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&$!#])", r"\\\1", clip(printable(text or "-"), 1000))
    return re.sub(r"(@|://|www\.)", lambda match: f"{match[0][:-1]}<span>{match[0][-1]}</span>", escaped)


def as_markdown(findings: Sequence[Finding], summary: str, notices: Sequence[str]) -> str:
    lines = [f"### podthaw check {'failed' if findings else 'passed'}", "", _escape_markdown(summary), ""]
    if findings:
        lines += ["| Problem | Namespace | Pod | Detail |", "|---|---|---|---|"]
        lines += [
            f"| {' | '.join(map(_escape_markdown, _row(finding)))} |" for finding in findings[:_MAX_MARKDOWN_ROWS]
        ]
        lines.append("")
    if len(findings) > _MAX_MARKDOWN_ROWS:
        notices = [f"Only the first {_MAX_MARKDOWN_ROWS} problems are listed.", *notices]
    lines += [f"- {_escape_markdown(notice)}" for notice in notices]
    return "\n".join([*lines, ""])
