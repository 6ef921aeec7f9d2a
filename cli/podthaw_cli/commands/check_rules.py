"""The analyzers of `podthaw check`, and the Bundle that they read.

`check` is a gate for CI, so it must not pass what it did not see. Besides what is wrong with a pod, it therefore reports
NotMeasured: for a pod that lacks the figures which a budget or --fail-on needs, and for each hole in the nodes' history.
Each of those findings says where, when, and what to do.

Analyzers come in two lists. Those of a pod are bound to the user's `Criteria`, and run once for each pod. Those of the
scope run once, and their findings name subjects of their own: a stuck pod, a pod that is gone, a node or a file.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, NODE, POD
from podthaw.api.record import format_time
from podthaw.api.stuck import Phase, StuckPod
from podthaw.api.usage import (
    CONDITIONS,
    CRASH_LOOPING,
    FAILED,
    NOT_READY,
    OOM_KILLED,
    POD_STATES,
    RESTARTED,
    SnapshotReason,
    UsageStatus,
)
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.analyzer import analyze
from podthaw.explain.finding import Finding
from podthaw.explain.pod_status import pod_states
from podthaw.explain.terminating.on_record import subject_of_stuck_pod
from podthaw.history.coverage import Hole, HoleCause, Leak, Placement
from podthaw.history.model import ENDED_MARK, WHOLE, HistoryMark, HistoryStep
from podthaw.history.steps import culprit_of_memory, merge_steps
from podthaw.reading import Unread
from podthaw.text import capitalised, count, join_with_and, listing
from podthaw.usage import rates
from podthaw_cli.backends.history import HistoryResult, describe_hole, latest_holes
from podthaw_cli.render.check import SAVED_FILE
from podthaw_cli.render.output import cores, size
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time

NOT_MEASURED = "NotMeasured"
LEAKED = "LeakedProcesses"
STUCK = "Stuck"

_CRASH_LOOP_SECONDS = 600  # two restarts within this are a crash loop
_SAME_PEAK_BYTES = 1024  # a figure this close to the history's peak is that peak
_SYSTEM_NAMESPACES = ("kube-system", "local-path-storage")  # the second is kind's
_SETUP_SECONDS = 600  # from podthaw's installation, or a node's first pod, until the sidecar runs
_SIDECAR_RESTART_SECONDS = 120  # how long the replacement of a sidecar may take


class Criteria(NamedTuple):
    """The user's budgets and --fail-on."""

    max_millicores: int | None
    max_memory_bytes: int | None
    fail_on: set[str]  # types of condition
    required: set[str]  # those that the user named one by one: a pod also fails if one of them could not be judged
    of_nodes: frozenset[str] = frozenset()  # the same two, for the conditions of nodes
    required_of_nodes: frozenset[str] = frozenset()


@dataclass(kw_only=True)
class CheckBundle(Bundle):
    """Adds what only `check` collects. `usage` leaves out the figures that may be out of date."""

    scope: Scope
    namespace: str | None  # None for all
    start: int  # of the span that is checked
    is_team: bool
    stuck_pods: list[StuckPod]
    history: HistoryResult = field(default_factory=HistoryResult)
    history_unread: Unread | None = None  # only for a cluster: a recording need not have a history
    unread_files: list[str] = field(default_factory=list)  # why pods may be missing from a recording
    leaks: list[Leak] = field(default_factory=list)
    all_holes: list[Hole] = field(default_factory=list)  # in the nodes' history
    holes: list[Hole] = field(default_factory=list)  # those that fail the check

    # The rest is by the pod's UID.
    subjects: dict[str, Subject] = field(default_factory=dict)  # the pods to check
    lifetime_usage: dict[str, list[UsageStatus]] = field(default_factory=dict)  # whose peaks and kills count
    oom_killed: set[str] = field(default_factory=set)  # by the pod's own status
    gone: set[str] = field(default_factory=set)  # only a snapshot or a kill tells of these, so figures are not expected

    def add_subject(self, uid: str, namespace: str | None, name: str) -> None:
        self.subjects.setdefault(uid, Subject(POD.name, name, namespace, uid))


# Analyzers of one pod.


def _uid(subject: Subject) -> str:
    assert subject.uid is not None, "these analyzers take only pods"
    return subject.uid


def _marks(uid: str, bundle: CheckBundle) -> list[HistoryMark]:
    return bundle.pasts[uid].marks if uid in bundle.pasts else []


def unjudged_conditions(uid: str, bundle: CheckBundle) -> set[str]:
    """The types of condition that neither the pod's present figures nor its history could judge."""
    usage = bundle.usage.get(uid) or UsageStatus()
    unjudged = set(CONDITIONS if usage.unchecked is None else usage.unchecked)
    unjudged -= {condition.type for condition in usage.conditions}
    if uid in bundle.pasts:
        unjudged -= set(bundle.pasts[uid].run.checked_conditions)
    return unjudged


def _conditions(criteria: Criteria, subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    """Those that the sidecar raises from the pod's figures, now or in its history."""
    uid = _uid(subject)
    messages = {mark.type: f"From {local_time(mark.at)}: {mark.message}" for mark in _marks(uid, bundle)}
    if uid in bundle.usage:
        messages |= {condition.type: condition.message for condition in bundle.usage[uid].conditions}
    wanted = criteria.fail_on - {OOM_KILLED, *POD_STATES}  # these have analyzers of their own
    for cause, message in messages.items():
        if cause in wanted:
            yield Finding(subject, cause, message)
    missing = (criteria.required & unjudged_conditions(uid, bundle)) - messages.keys()
    if missing and uid not in bundle.gone:
        yield Finding(subject, NOT_MEASURED, f"there are no figures by which to judge {join_with_and(sorted(missing))}")


def _oom_kills(subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    uid = _uid(subject)
    marks = _marks(uid, bundle)
    kills = [mark for mark in marks if mark.type == OOM_KILLED]
    restarts = [mark for mark in marks if mark.reason == OOM_KILLED]  # which come from the pod's status
    if recorded := kills or restarts:
        yield Finding(subject, OOM_KILLED, recorded[-1].message)
    elif (
        uid in bundle.oom_killed
        or any(snapshot.spec.reason == SnapshotReason.OOM_KILL for snapshot in bundle.snapshots.get(uid, ()))
        or any(usage.memory and usage.memory.oom_kills for usage in bundle.lifetime_usage.get(uid, ()))
    ):
        yield Finding(subject, OOM_KILLED, "a process was killed for lack of memory")


def _past_states(subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    """The history still tells of these once the pod is deleted, or has recovered. The latest of a cause comes last."""
    past = bundle.pasts.get(_uid(subject))
    if past is None:
        return
    ended = {mark.key: mark.message for mark in past.marks if mark.type == ENDED_MARK}  # a restart has the same key
    if past.run.ending == FAILED:
        yield Finding(subject, FAILED, " ".join(["The pod has failed.", *list(ended.values())[-1:]]))
    restarts = [mark for mark in past.marks if mark.type == RESTARTED]
    restarts.sort(key=lambda mark: (mark.container or "", mark.at))
    for mark in restarts:
        message = ended.get(mark.key, mark.message)
        yield Finding(subject, RESTARTED, f"At {local_time(mark.at)}: {message}", superseded_by=(CRASH_LOOPING,))
    for earlier, later in pairwise(restarts):
        if earlier.container == later.container and later.at - earlier.at < _CRASH_LOOP_SECONDS:
            summary = f"Container {later.container} kept ending, last at {local_time(later.at)} ({later.reason})."
            if later.key in ended:
                summary += f" {ended[later.key]}"
            yield Finding(subject, CRASH_LOOPING, summary)


def present_states(subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    """From the pod's object. An ending before the span counts only while a container waits to be started again."""
    pod = bundle.pods.get(_uid(subject))
    if pod is None:
        return
    is_waiting = not pod.finished and any(container.waiting_reason for container in pod.statuses)
    for finding in pod_states(subject, bundle):
        is_before_span = finding.since is not None and 0 < finding.since < bundle.start
        if finding.cause == NOT_READY or is_waiting or not is_before_span:
            yield replace(finding, subject=subject)


def _states(criteria: Criteria, subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    """Whether the pod has failed, has restarted, crash-loops or is not ready. Only the latest word on each is kept."""
    uid = _uid(subject)
    latest = {finding.cause: finding for finding in (*_past_states(subject, bundle), *present_states(subject, bundle))}
    yield from (finding for finding in latest.values() if finding.cause in criteria.fail_on)
    missing = criteria.required.intersection(POD_STATES)
    if missing and uid not in bundle.pods and uid not in bundle.pasts and uid not in bundle.gone:
        yield Finding(
            subject, NOT_MEASURED, f"there is no pod object by which to judge {join_with_and(sorted(missing))}"
        )


def _whole_span(uid: str, bundle: CheckBundle) -> HistoryStep:
    """The pod's history as one step, which is empty if it has none."""
    steps = bundle.pasts[uid].steps.get(WHOLE) if uid in bundle.pasts else None
    return merge_steps(steps) if steps else HistoryStep(0, 0, 0)


def _no_figure(resource: str, subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    if subject.uid not in bundle.gone:
        yield Finding(subject, NOT_MEASURED, f"there is no {resource} figure to hold against the budget")


def _cpu_budget(budget: int, subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    uid = _uid(subject)
    figures = [_whole_span(uid, bundle).highest_millicores]
    for usage in bundle.lifetime_usage.get(uid, ()):
        if usage.cpu:
            figures += [usage.cpu.highest_millicores, usage.cpu.millicores]
    used = rates.highest(figures)
    if used is None:
        yield from _no_figure("CPU", subject, bundle)
    elif used > budget:
        yield Finding(subject, "OverCPUBudget", f"used {cores(used)} of {cores(budget)}")


def _about_the_peak(step: HistoryStep) -> str:
    words = f" at {local_time(step.memory_peak_at)}" if step.memory_peak_at else ""
    if process := culprit_of_memory(step):
        words += f", with {size(process.rss_bytes)} in {process.command} (PID {process.pid})"
    return words


def _memory_budget(budget: int, subject: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    uid = _uid(subject)
    span = _whole_span(uid, bundle)
    figures = [span.peak_working_set_bytes]
    for usage in bundle.lifetime_usage.get(uid, ()):
        if usage.memory:
            figures += [usage.memory.highest_working_set_bytes, usage.memory.working_set_bytes]
    used = rates.highest(figures)
    if used is None:
        yield from _no_figure("Memory", subject, bundle)
    elif used > budget:
        summary = f"used {size(used)} of {size(budget)}"
        if used - (span.peak_working_set_bytes or 0) < _SAME_PEAK_BYTES:
            summary += _about_the_peak(span)
        yield Finding(subject, "OverMemoryBudget", summary)


# Analyzers of the whole scope.


def _admin_step(command: str, bundle: CheckBundle) -> str:
    """The start of a step that takes rights in the whole cluster."""
    return f"Have a cluster administrator run {command}" if bundle.is_team else f"Run {command}"


def _stuck_pods(_: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    for record in bundle.stuck_pods:
        cause = LEAKED if record.status.phase == Phase.ORPHANED else STUCK
        diagnosis = record.status.diagnosis
        summary = f"{diagnosis.cause}: {diagnosis.summary}" if diagnosis else "not diagnosed yet"
        yield Finding(subject_of_stuck_pod(record), cause, summary)


def _leaks(_: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    """Processes that outlived their pod. A pod that is gone has labels, and perhaps a namespace, only in the history."""
    already_reported = {record.spec.pod_uid for record in bundle.stuck_pods}
    ask_why = "An administrator's podthaw why says more."
    for leak in bundle.leaks:
        uid = leak.pod_uid
        if uid in already_reported or uid in bundle.history.unselected or bundle.scope.node not in (None, leak.node):
            continue
        where = f" on {leak.node}" if leak.node else ""
        what = f"{count(leak.processes, 'process')} outlived the pod{where}"
        unnamed = Subject(POD.name, uid, leak.namespace, uid)
        if past := bundle.pasts.get(uid):
            yield Finding(Subject(POD.name, past.run.name, past.run.namespace, uid), LEAKED, f"{what}.", ask_why)
        elif (leak.namespace or bundle.namespace is None) and not bundle.scope.selector:
            yield Finding(unnamed, LEAKED, f"{what}.", ask_why)
        else:
            summary = f"{what}, and it is unknown whether that pod was in scope."
            yield Finding(unnamed, NOT_MEASURED, summary, _admin_step("podthaw why -A.", bundle))


def _unread_files(_: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    for reason in bundle.unread_files:
        yield Finding(SAVED_FILE, NOT_MEASURED, f"{reason}.", "Pods can be missing: save it again.")


def _unread_history(_: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    if bundle.history_unread:
        summary = (
            f"Leaked processes, and the pods that were deleted since {local_time(bundle.start)}, "
            f"are unknown, because {bundle.history_unread.why}."
        )
        step = "To pass on what the API alone shows, give --ignore history."
        yield Finding(Subject(NODE.name, "", bundle.namespace), NOT_MEASURED, summary, step)


def _came_with_the_node(pod: Placement, hole: Hole, history: HistoryResult, home: str) -> bool:
    """The cluster's own pods and podthaw's always start before a node's first sidecar."""
    installed_at = history.record.began_at if history.record else 0
    return pod.namespace in (*_SYSTEM_NAMESPACES, home) and hole.until - max(installed_at, pod.at) <= _SETUP_SECONDS


def failing_holes(holes: Iterable[Hole], history: HistoryResult, home: str | None, has_since: bool) -> list[Hole]:
    """Without --since, a sidecar's restart and the time before the history began are excused.

    `home` is podthaw's namespace if every namespace is checked, and otherwise None.
    """
    failing = []
    for hole in holes:
        is_restart = hole.cause == HoleCause.GAP and hole.until - hole.at <= _SIDECAR_RESTART_SECONDS
        if not has_since and (is_restart or hole.cause == HoleCause.LATE_START):
            continue
        if hole.cause == HoleCause.LATE_START and home:
            pods = [pod for pod in hole.pods if not _came_with_the_node(pod, hole, history, home)]
            if pods or hole.perhaps_others:
                failing.append(dataclasses.replace(hole, pods=pods))
        else:
            failing.append(hole)
    return failing


def _unseen_pods(hole: Hole) -> str:
    names = sorted({f"{pod.namespace}/{pod.name}" for pod in hole.pods if pod.name})
    namespaces = sorted({pod.namespace for pod in hole.pods if not pod.name})
    parts = [listing(names)] if names else []
    if namespaces:
        parts.append(f"pods of {listing(namespaces)}")
    return ", and ".join(parts) or "any pod that ran there"


def _step_for_hole(hole: Hole, bundle: CheckBundle) -> str:
    ends = [pod.until or hole.until for pod in hole.pods]
    last = max(ends) if ends and not hole.perhaps_others else hole.until
    later_since = f"--since {format_time(min(last + 1, hole.until))}"
    run_status = _admin_step(f"podthaw status --node {hole.node}" if hole.node else "podthaw status", bundle)
    if hole.cause == HoleCause.GONE:
        if any(pod.until is None for pod in hole.pods):
            return "Run check before a node is deleted, or give a --since after its pods went."
        return f"Run check before a node is deleted, or give {later_since}."
    if hole.cause == HoleCause.NO_SIDECAR:
        return f"{run_status}, and let the PodthawConfig's nodeSelector and tolerations cover the node."
    if hole.cause == HoleCause.TRUNCATED:
        return "Give a shorter --since, or check one namespace at a time."
    if hole.cause == HoleCause.LATE_START and hole.perhaps_others:
        return f"Capture with a longer --since, or give {later_since}."
    if hole.cause == HoleCause.LATE_START:
        return f"Install podthaw before the pods start, or give {later_since}."
    if hole.cause in (HoleCause.SILENT, HoleCause.NO_HISTORY):
        return f"{run_status}."
    if hole.cause == HoleCause.NODES_UNKNOWN and hole.reason:
        return f"{_admin_step('podthaw status', bundle)}. The operator and the CRDs must be as new as this command."
    return f"Run the pods again, and give {later_since}."


def _holes(_: Subject, bundle: CheckBundle) -> Iterator[Finding]:
    for hole, earlier in latest_holes(bundle.holes):
        span = f"from {local_time(max(bundle.start, hole.at))} to {local_time(hole.until)}"
        what = describe_hole(hole) if hole.node else capitalised(describe_hole(hole))
        summary = f"{what}{earlier}. Not seen {span}: {_unseen_pods(hole)}."
        yield Finding(Subject(NODE.name, hole.node or ""), NOT_MEASURED, summary, _step_for_hole(hole, bundle))


# Running them.

_CheckAnalyzer = Callable[[Subject, CheckBundle], Iterable[Finding]]


def _pod_analyzers(criteria: Criteria) -> list[_CheckAnalyzer]:
    analyzers: list[_CheckAnalyzer] = [partial(_conditions, criteria), _oom_kills, partial(_states, criteria)]
    if criteria.max_millicores is not None:
        analyzers.append(partial(_cpu_budget, criteria.max_millicores))
    if criteria.max_memory_bytes is not None:
        analyzers.append(partial(_memory_budget, criteria.max_memory_bytes))
    return analyzers


def check_findings(bundle: CheckBundle, criteria: Criteria) -> list[Finding]:
    """All that fails the check, in the order of the report."""
    analyzers = _pod_analyzers(criteria)
    of_pods = [finding for subject in bundle.subjects.values() for finding in analyze(subject, bundle, analyzers)]
    of_pods.sort(key=lambda finding: finding.cause != OOM_KILLED)
    scope = Subject(NAMESPACES.name, bundle.namespace or "")
    return [
        *analyze(scope, bundle, [_stuck_pods, _leaks]),
        *of_pods,
        *analyze(scope, bundle, [_unread_files, _unread_history, _holes]),
    ]


def is_scope_empty(bundle: CheckBundle, findings: list[Finding]) -> bool:
    """Whether there is no sign of any pod. A hole in a node's history is such a sign only if it names pods."""
    return not (
        bundle.subjects
        or any(finding.subject.kind != NODE.name for finding in findings)
        or any(hole.pods for hole in bundle.holes)
    )
