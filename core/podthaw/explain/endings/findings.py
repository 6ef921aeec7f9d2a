"""Findings from the nodes' records of endings: for a pod in trouble now, and for the series of the past."""

from collections.abc import Hashable

from msgspec.structs import replace

from podthaw.api.ending import EndedBy, EndingReason
from podthaw.api.kinds import JOB, POD
from podthaw.api.record import format_time
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.crashing.log_patterns import LogCause
from podthaw.explain.editing import fit_to_owner
from podthaw.explain.endings.causes import ExitCause
from podthaw.explain.endings.records import EndingRecord, ended_snapshots, is_that_run, record_of
from podthaw.explain.endings.steps import ending_step
from podthaw.explain.endings.wording import ending_in_words
from podthaw.explain.finding import Certainty, Finding, Impact
from podthaw.explain.nodes.causes import EvictionCause, NodeCause
from podthaw.explain.past.focus import has_many_workloads, is_job_family, job_in_family
from podthaw.explain.past.series import Series, gravest_first
from podthaw.explain.pod_context import PodContext, kubectl_name
from podthaw.explain.pod_status import SIGKILLED, SIGTERMED, last_exit, own_containers
from podthaw.explain.probes.causes import CAUSES_BY_NODE_VIEW
from podthaw.kube.pods import ContainerStatus, Pod
from podthaw.reading import DENIED, NO_PODTHAW, NOT_SAVED, Unread
from podthaw.remedy.commands import fill
from podthaw.text import count

_BY_ENDER: dict[str, str] = {
    EndedBy.FAULT: ExitCause.FAULT,
    EndedBy.OOM_KILLER: ExitCause.OOM_KILLED,
    EndedBy.LIVENESS_PROBE: ExitCause.KILLED_BY_PROBE,
    EndedBy.STARTUP_PROBE: ExitCause.KILLED_BY_PROBE,
    EndedBy.EVICTION: EvictionCause.EVICTED,
    EndedBy.PREEMPTION: EvictionCause.PREEMPTED,
    EndedBy.DEADLINE: EvictionCause.DEADLINE,
    EndedBy.GRACE_PERIOD: ExitCause.GRACE_PERIOD,
    EndedBy.PROCESS: ExitCause.KILLED_BY_PROCESS,
    EndedBy.NODE_RESTART: ExitCause.NODE_RESTARTED,
}
_BY_REASON: dict[str | None, str] = {
    EndingReason.NODE_MEMORY: ExitCause.NODE_OUT_OF_MEMORY,
    EndingReason.STORAGE_LIMIT: EvictionCause.STORAGE_LIMIT,
    EndingReason.TAINT: EvictionCause.BY_TAINT,
    EndingReason.NODE_SHUTDOWN: NodeCause.SHUT_DOWN,
    EndingReason.CONTAINER_LOST: ExitCause.LOST,
    EndingReason.NO_SENDER: ExitCause.KILLED,
}
_WITHOUT_RECORDS = {
    NO_PODTHAW: "With podthaw's DaemonSet, the node would record {what}.",
    DENIED: "podthaw's DaemonSet records {what}, but you may not read PodSnapshots here.",
    NOT_SAVED: "podthaw's DaemonSet records {what}: where it runs, save its PodSnapshots too.",
}
_MAX_AFFECTED = 50


def cause_of(record: EndingRecord) -> str:
    ending = record.ending
    if ending.eviction and ending.eviction.volume:
        return EvictionCause.EMPTY_DIR_LIMIT
    if ending.probe and not ending.probe.is_likely and ending.reason in CAUSES_BY_NODE_VIEW:
        return CAUSES_BY_NODE_VIEW[ending.reason][0]
    if cause := _BY_REASON.get(ending.reason) or _BY_ENDER.get(ending.by):
        return cause
    if ending.by != EndedBy.ITSELF and (ending.signal or ending.exit_code in (SIGKILLED, SIGTERMED)):
        return ExitCause.KILLED
    return ExitCause.COMPLETES if ending.exit_code == 0 else ExitCause.FAILS


def record_in_words(record: EndingRecord) -> str:
    """Says so where the details are of another ending than the one that was asked about."""
    words = record.ending.message or ending_in_words(record.status)
    if record.is_latest:
        return words
    other = f"in pod {record.snapshot.spec.pod_name} at {record.ending.at}"
    if record.covers_it:
        return f"{words} Those details are of the latest such ending, {other}."
    return f"{words} That is of an ending with the same exit code, {other}: the record does not list this one."


def what_a_record_would_add(context: PodContext, what: str) -> str:
    """A sentence for a guess that the node's record would have decided. Empty if records can be read."""
    snapshots = ended_snapshots(context.bundle, context.namespace)
    template = _WITHOUT_RECORDS.get(snapshots.why, "") if isinstance(snapshots, Unread) else ""
    return template.format(what=what)


def _how_often(series: Series) -> str:
    last, stored = format_time(series.last_at), series.stored
    pods = series.pod_names
    where = "" if series.owner.kind == POD.name else f" in pod {pods[0]}"
    where += f" on {series.listed[-1].node_name}"
    if series.times == 1 and not series.is_at_least:
        sentence = f"That was at {last},{where}."
    else:
        times = f"{'at least ' if series.is_at_least else ''}{count(series.times, 'time')}"
        sentence = f"That happened {times} since {format_time(series.first_at)}, last at {last}{where}."
    if stored and stored.ending.count > series.times:
        sentence += f" Its record counts {stored.ending.count:,} in all, since {stored.ending.first_at}."
    if is_job_family(series.owner) and series.times > 1:
        sentence += f" The count is of all Jobs named {series.owner.name}."
    if has_many_workloads(series.owner):
        sentence += " The count is of many workloads, which ended too fast for a record each."
    return sentence


def _container_that_shows(series: Series, pod: Pod | None) -> ContainerStatus | None:
    """The one whose last run is the series' last, so that kubectl still has its log."""
    if pod is None:
        return None
    for status in own_containers(pod):
        ended = last_exit(status)
        if ended and status.name == series.record.ending.container and is_that_run(series.listed[-1], pod, ended):
            return status
    return None


def _finding_of(series: Series, pod: Pod | None) -> Finding:
    """`pod` has the name of the series' last pod, if such a pod exists."""
    record, last = series.record, series.listed[-1]
    namespace = series.owner.namespace
    subject = series.subject
    if is_job_family(series.owner):
        subject = Subject(JOB.name, job_in_family(series.owner, last.pod_name), namespace)
    to_edit = Subject(POD.name, last.pod_name, namespace) if has_many_workloads(series.owner) else subject
    values = {
        "pod": last.pod_name,
        "namespace": namespace or "",
        "node": last.node_name,
        "owner": kubectl_name(to_edit),
        "container": record.ending.container,
    }
    pods = [Subject(POD.name, name, namespace) for name in series.pod_names[:_MAX_AFFECTED]]
    return Finding(
        subject,
        cause_of(record),
        f"{record_in_words(record)} {_how_often(series)}",
        fill(fit_to_owner(ending_step(record.status, _container_that_shows(series, pod)), to_edit.kind), values),
        certainty=Certainty.of(record.is_likely or record.ending.by == EndedBy.UNKNOWN),
        since=series.first_at,
        variant=record.ending.container,
        impact=Impact.LEFTOVER,
        affects=tuple(one for one in pods if one != subject),
        is_over=True,
        record=record,
    )


def _records_behind(finding: Finding, bundle: Bundle) -> list[EndingRecord]:
    """A pod that was ended as a whole, as by an eviction, is explained by its status, so its finding names no record."""
    if finding.record:
        return [finding.record]
    pods = filter(None, (bundle.pods.get(subject.uid or "") for subject in (finding.subject, *finding.affects)))
    runs = [(pod, status.name, last_exit(status)) for pod in pods if pod.finished for status in own_containers(pod)]
    return [record for pod, name, ended in runs if ended and (record := record_of(bundle, pod, name, ended))]


def _position_among(present: list[Finding], behind: dict[Hashable, int], series: Series, own: Finding) -> int | None:
    """Of the present finding that tells of these endings already."""
    if series.stored:
        metadata = series.stored.snapshot.metadata
        if (position := behind.get((metadata.namespace, metadata.name))) is not None:
            return position
    pods = set(series.pod_names)
    for position, finding in enumerate(present):
        if finding.subject[:3] != own.subject[:3] or finding.variant != own.variant or position in behind.values():
            continue
        # The record of an exit may not have been written yet, and its present finding has the cause from its log.
        is_unwritten_exit = series.stored is None and series.record.ending.by == EndedBy.ITSELF
        shares_a_pod = any(subject.name in pods for subject in (finding.subject, *finding.affects))
        if finding.cause == own.cause or (is_unwritten_exit and shares_a_pod and isinstance(finding.cause, LogCause)):
            return position
    return None


def with_past_findings(present: list[Finding], series: list[Series], bundle: Bundle) -> list[Finding]:
    """The present findings, and then one for each series that none of them tells of."""
    if not series:
        return present
    behind: dict[Hashable, int] = {
        (record.snapshot.metadata.namespace, record.snapshot.metadata.name): position
        for position, finding in enumerate(present)
        for record in _records_behind(finding, bundle)
    }
    pods = {(pod.metadata.namespace, pod.metadata.name): pod for pod in bundle.pods.values()}
    findings = list(present)
    for one in gravest_first(series):
        own = _finding_of(one, pods.get((one.owner.namespace, one.listed[-1].pod_name)))
        position = _position_among(present, behind, one, own)
        if position is None:
            findings.append(own)
        elif findings[position] is present[position]:
            finding = present[position]
            summary = f"{finding.summary} {_how_often(one)}" if one.times > 1 else finding.summary
            findings[position] = replace(finding, summary=summary, record=finding.record or one.record)
    return findings
