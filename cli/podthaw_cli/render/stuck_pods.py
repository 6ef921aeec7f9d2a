"""Prints stuck pods.

A stuck pod's Finding gives the cause, the next step and the quotes. Its StuckPod adds what no Finding holds: the verdict
on force deletion, the remedies on offer, the actions that were taken, and the node's evidence.
"""

from msgspec.structs import replace

from podthaw.api.evidence import Quote, RuntimeReply
from podthaw.api.stuck import ActionRecord, Diagnosis, Evidence, Phase, StuckPod, TaskEvidence
from podthaw.explain.analyzer import in_groups
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.on_record import finding_on_record, subject_of_stuck_pod
from podthaw.text import count, listing
from podthaw_cli.render.output import (
    LineKind,
    format_age,
    print_field,
    print_table,
    print_verdict,
    say,
)
from podthaw_cli.render.remedies import cost_of, full_pod_name
from podthaw_cli.render.tables import namespaced_name

_MAX_BRIEF_TASKS = 6
_KILL_PENDING = {True: "pending", False: "no", None: None}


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
        say(f"    Kernel stack of {listing(tids, 8)}: {' < '.join(stack)}", LineKind.EVIDENCE)


def _print_evidence(evidence: Evidence | None, now: float | None, detailed: bool) -> None:
    if evidence is None:
        print_field("Evidence", "none from the node")
        return
    task_count = "tasks not all listed" if evidence.task_count is None else count(evidence.task_count, "task")
    print_field("Evidence", "; ".join([f"{format_age(evidence.sampled_at, now)} old, {task_count}", *evidence.gaps]))
    if (runtime := evidence.runtime) and runtime.reply == RuntimeReply.ANSWERED:
        listed = [f"sandbox {sandbox.id} {sandbox.state}" for sandbox in runtime.sandboxes]
        listed += [f"{container.name} {container.state}" for container in runtime.containers]
        print_field("Runtime", f"{runtime.name} lists {listing(listed, 6) or 'nothing of the pod'}")
    tasks = evidence.tasks if detailed else [task for task in evidence.tasks if not task.sandbox][:_MAX_BRIEF_TASKS]
    if tasks:
        _print_tasks(tasks)
    if detailed:
        _print_stacks(tasks)
        if evidence.truncated:
            say("    The evidence lists only the most telling tasks, cgroups and mounts.", LineKind.EVIDENCE)


def _print_advice(finding: Finding, diagnosis: Diagnosis, by_hand: bool) -> None:
    print_verdict("Force delete", diagnosis.force_delete, diagnosis.force_delete_reason)
    print_field("Next step", finding.next_step)
    for remedy in diagnosis.remedies:
        print_field("Remedy", f"{remedy.action}: {remedy.summary}. {cost_of(remedy)}")
        if by_hand and remedy.by_hand:
            print_field("By hand", remedy.by_hand, LineKind.COMMAND)


def _print_action(action: ActionRecord, now: float | None) -> None:
    who = f", for {action.requested_by or 'an unknown user'}" if action.release else ""
    print_field("Action", f"{action.action} {format_age(action.at, now)} ago{who}: {action.outcome}. {action.detail}")


def print_quote(quote: Quote, now: float | None) -> None:
    when = ""
    if quote.at:
        when = f", {format_age(quote.at, now)} ago" if now else f", at {quote.at}"
    print_field("Reported", f"({quote.source}{when}) {quote.text}", LineKind.EVIDENCE)


def _print_stuck_pod(finding: Finding, record: StuckPod, now: float | None, detailed: bool, by_hand: bool) -> None:
    status, diagnosis = record.status, record.status.diagnosis
    if diagnosis is None:
        return
    is_stuck = status.phase != Phase.RESOLVED
    print_field("Why", finding.summary)
    also = f" (also: {', '.join(diagnosis.other_causes)})" if diagnosis.other_causes else ""
    print_field("Held up at", f"{diagnosis.stage or '-'}{also}")
    if is_stuck:
        _print_advice(finding, diagnosis, by_hand)
    for condition in status.conditions:
        print_field("podthaw", condition.message)
    actions = sorted(status.actions, key=lambda action: action.at)
    for action in actions if detailed else actions[-1:]:
        _print_action(action, now)
    if is_stuck:
        for blocked in diagnosis.blocks:
            which = f", which {blocked.reason}" if blocked.reason else ""
            print_field("Holds up", f"{blocked.kind} {namespaced_name(blocked.namespace, blocked.name)}{which}.")
    if detailed:
        for quote in finding.quotes:
            print_quote(quote, now)
    if diagnosis.unasked:
        print_field("Not asked", "; ".join(diagnosis.unasked))
    _print_evidence(status.evidence, now, detailed)


def _print_heading(finding: Finding, group: list[StuckPod]) -> None:
    first = group[0]
    if len(group) > 1 and first.status.diagnosis:
        say(f"{len(group)} pods, {first.status.diagnosis.group}", LineKind.HEADING)
        print_field("Pods", listing(map(full_pod_name, group), 20))
        print_field("For example", full_pod_name(first))
    else:
        where = f" on {first.spec.node_name}" if first.spec.node_name else ""
        say(f"{full_pod_name(first)}{where}: {finding.cause} ({first.status.phase})", LineKind.HEADING)


def print_stuck_pods(
    records: list[StuckPod],
    now: float | None,
    wide: bool,
    is_saved: bool = False,
    is_alone: bool = True,
    with_evidence: bool = False,
) -> None:
    """Pods that one fault holds are printed as one group, unless `wide`.

    For a recording the remedies come with their commands, since without a cluster they can only be run by hand.
    """
    findings = [_stuck_finding(record, grouped=not wide) for record in records]
    record_of = {id(finding): record for finding, record in zip(findings, records, strict=True)}
    for index, group in enumerate(in_groups(findings)):
        if index:
            say()
        members = [record_of[id(finding)] for finding in group]
        _print_heading(group[0], members)
        _print_stuck_pod(
            group[0],
            members[0],
            now,
            detailed=wide or with_evidence or (is_alone and len(records) == 1),
            by_hand=wide or is_saved,
        )
