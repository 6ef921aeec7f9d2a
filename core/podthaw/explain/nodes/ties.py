"""Ties a pod's findings to its node's, and tells a pod that it is the culprit.

A node's finding takes the place of a pod's only if it reaches the pod, and the pod shows the error that this fault gives.
A pod that crashes for a bug of its own keeps its finding, however sick its node is. So does one whose trouble has many
causes, such as a timeout: it gets the node's finding beside its own, as Likely. An administrator's answer comes from the
NodeUsage. A namespace's team gets the nameless form from the pod's own PodUsage.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api import node_health, usage
from podthaw.api.ending import EndingReason
from podthaw.api.node_health import NODE_CONDITIONS, FaultRole, NodeFinding, PartInFault
from podthaw.api.usage import NodeStatus
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.crashing.log_findings import FILE_ERRORS, ON_A_VOLUME, ON_THE_NODES_DISK
from podthaw.explain.crashing.log_patterns import LogCause
from podthaw.explain.endings.causes import ExitCause
from podthaw.explain.engine import Result
from podthaw.explain.finding import Certainty, Finding, Includes
from podthaw.explain.node_health.roles import fault_of, is_victim, shortage_at
from podthaw.explain.nodes.evidence import SICK_NODES, as_finding, is_guess_at, sick_status, starvation, starved
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.causes import ProbeCause
from podthaw.explain.starting.causes import StartCause
from podthaw.explain.terminating.disks import NO_SPACE
from podthaw.reading import Unread
from podthaw.text import as_text, listing, printable
from podthaw.usage.disks import Bound

_ASK = "`kubectl podthaw why node/{node}` says who causes it and what to do. It takes the right to read NodeUsages."
_STOP_IT = (
    "Make {owner} use less, or stop it. A cluster administrator sees more with `kubectl podthaw why node/{node}`."
)
_CLOSE_SECONDS = 300  # a fault can be found this long after its first effects

_ROOTS = (node_health.DISK_FAILING, node_health.FILESYSTEM_READ_ONLY)  # of a daemon that fails
_FILLING = (node_health.DISK_FILLING, node_health.INODES_FILLING)
_DAEMONS = (node_health.KUBELET_UNHEALTHY, node_health.RUNTIME_UNHEALTHY)
_TIMEOUTS = (LogCause.CONNECTION_TIMED_OUT, LogCause.DNS_UNAVAILABLE, usage.PEER_UNANSWERED, ProbeCause.UNREACHABLE)
_SLOW = (ProbeCause.TIMEOUT, ProbeCause.TOO_EARLY, ProbeCause.NOT_ACCEPTING, usage.LISTEN_OVERFLOW)


class _Symptoms(NamedTuple):
    """How a fault of the node shows in a pod's finding."""

    causes: tuple[str, ...] = ()  # or reasons
    errors: str | None = None  # a pattern for its quotes, if it is about the node already
    of_victims: tuple[str, ...] = ()  # as `vague`, but only if the node names the pod as a victim
    vague: tuple[str, ...] = ()  # these have many other causes


_SYMPTOMS = {
    node_health.DISK_FAILING: _Symptoms(
        (LogCause.VOLUME_IO_ERROR, LogCause.READ_ONLY_FILESYSTEM),
        r"input/output error|structure needs cleaning|read-only file system",
        (usage.HUNG, usage.IO_STALLED, usage.DEAD_MOUNT, LogCause.DATA_CORRUPT, ProbeCause.BLOCKED),
    ),
    node_health.FILESYSTEM_READ_ONLY: _Symptoms(
        (LogCause.READ_ONLY_FILESYSTEM, LogCause.VOLUME_IO_ERROR), r"read-only file system", (usage.DEAD_MOUNT,)
    ),
    node_health.DISK_FILLING: _Symptoms((LogCause.NO_SPACE_LEFT,)),
    node_health.INODES_FILLING: _Symptoms((LogCause.NO_SPACE_LEFT,)),
    node_health.LOW_MEMORY: _Symptoms(
        (ExitCause.NODE_OUT_OF_MEMORY, EndingReason.NODE_MEMORY, "NodeOutOfMemory"),
        r"cannot allocate memory",
        (usage.MEMORY_STALLED,),
    ),
    node_health.NEAR_PID_LIMIT: _Symptoms(
        (LogCause.THREADS_EXHAUSTED,), r"resource temporarily unavailable|new OS thread"
    ),
    node_health.NEAR_FILE_HANDLE_LIMIT: _Symptoms(errors=r"too many open files in system"),
    node_health.NEAR_INOTIFY_LIMIT: _Symptoms((LogCause.INOTIFY_LIMIT,), r"inotify"),
    node_health.NEAR_CONNTRACK_LIMIT: _Symptoms(of_victims=(ProbeCause.TIMEOUT,), vague=_TIMEOUTS),
    node_health.NEIGHBOR_TABLE_FULL: _Symptoms(vague=_TIMEOUTS),
    node_health.INTERFACE_DOWN: _Symptoms(vague=_TIMEOUTS),
    node_health.POD_ADDRESSES_LEAKED: _Symptoms((StartCause.POD_ADDRESSES_EXHAUSTED,)),
    node_health.NET_DEVICE_STUCK: _Symptoms(vague=(StartCause.RUNTIME_TIMEOUT,)),
    node_health.CPU_CROWDED: _Symptoms(("CrowdedNode",), of_victims=_SLOW),
}
# Errors that only that fault gives, whoever reports them. Go says "expired or is not yet valid" of both, and then which.
_TELLTALES = {
    node_health.NEAR_FILE_HANDLE_LIMIT: r"too many open files in system|\bENFILE\b",
    node_health.CLOCK_OFF: r"(?<!or is )not yet valid|current time \S+ is before|NotYetValid|NOT_YET_VALID"
    r"|used before issued|RequestTimeTooSkewed|clock skew",
}


class _Fault(NamedTuple):
    own: PartInFault
    finding: Finding  # about the node
    found: NodeFinding
    is_victim: bool


def _from_the_node(context: PodContext, node: str, status: NodeStatus) -> Iterator[_Fault]:
    for found in status.findings:
        named = is_victim(found, context.pod)
        is_a_past_kill = named and found.type == node_health.LOW_MEMORY
        if found.ended_at is None or is_a_past_kill:
            # A finding that does not reach the pod can still explain the very error that it gives.
            own = fault_of(found, context.pod) or PartInFault(found.type, found.reason, role="")
            yield _Fault(own, as_finding(found, node, status), found, named)


def _from_its_usage(context: PodContext, node: str) -> Iterator[_Fault]:
    status = context.bundle.usage.get(context.pod.metadata.uid)
    for own in status.node_faults if status else ():
        is_culprit = own.role == FaultRole.CULPRIT
        summary = NODE_CONDITIONS.get(own.type, f"The node has {own.type}.")
        step = context.step(_STOP_IT if is_culprit else _ASK)
        found = NodeFinding(own.type, own.reason, summary, step, None, own.since, own.likely, own.warning)
        found.whole_node = own.role == FaultRole.BYSTANDER
        yield _Fault(own, as_finding(found, node), found, own.role == FaultRole.VICTIM)


def _says(finding: Finding, pattern: str | None) -> bool:
    return pattern is not None and any(re.search(pattern, quote.text, re.IGNORECASE) for quote in finding.quotes)


def _is_on_that_disk(symptom: Finding, fault: _Fault) -> bool:
    """A victim of a full disk is only first in the order of eviction. One of a failed disk has it mounted."""
    if symptom.reason == ON_A_VOLUME:
        return fault.is_victim and fault.found.type in _ROOTS
    return symptom.reason == ON_THE_NODES_DISK and (fault.is_victim or fault.found.whole_node)


def _tie(symptom: Finding, fault: _Fault) -> Certainty | None:
    """How sure it is that the fault causes the pod's finding. None if nothing shows that."""
    found, is_of_the_node = fault.found, symptom.subject == fault.finding.subject
    if symptom.evidence or symptom.is_over:  # an eviction, which has been matched by its time
        return None
    if is_of_the_node and found.ended_at is None and is_guess_at(symptom, found):
        return Certainty.CONFIRMED
    symptoms, words = _SYMPTOMS.get(found.type, _Symptoms()), {symptom.cause, symptom.reason}
    began_before = symptom.since and fault.finding.since and symptom.since < fault.finding.since - _CLOSE_SECONDS
    if found.type == node_health.LOW_MEMORY:  # an OOM kill outlasts the shortage that it ends
        if fault.is_victim and words & {*symptoms.causes, ExitCause.OOM_KILLED_BY_NODE}:
            return Certainty.CONFIRMED
        if began_before:
            return None
    if found.warning or found.ended_at or (symptom.cause in FILE_ERRORS and not _is_on_that_disk(symptom, fault)):
        return None
    if words & set(symptoms.causes):
        return Certainty.of(is_likely=not (fault.own.role or is_of_the_node))
    is_named_or_whole = fault.is_victim or found.whole_node or found.type not in _ROOTS
    if _says(symptom, _TELLTALES.get(found.type)) or (
        is_of_the_node and is_named_or_whole and _says(symptom, symptoms.errors)
    ):
        return Certainty.CONFIRMED
    vague = {*symptoms.vague, *(symptoms.of_victims if fault.is_victim else ())}
    if fault.own.role and words & vague and not symptom.caused_by and not began_before:
        return Certainty.LIKELY
    return None


def _as_its_cause(context: PodContext, fault: _Fault, symptom: Finding | None, tie: Certainty) -> Finding:
    """Only a question that does not cover the node gets the pod's side of it, since all pods share one finding."""
    finding, name = fault.finding, context.pod.metadata.name
    finding = replace(finding, affects=(*finding.affects, context.subject, *([context.owner] if symptom else [])))
    if symptom and tie == Certainty.CONFIRMED:
        finding = replace(finding, is_weak=False, stands_for=(symptom.cause,))
    if finding.subject.name in context.bundle.asked_nodes:
        return finding
    if symptom is None:
        words = f"That concerns the pod {name}." if fault.found.warning else f"The pod {name} suffers from it."
        return replace(finding, summary=f"{finding.summary} {words}")
    if symptom.subject == finding.subject:
        words = f"The pod {name} suffers from it."
    else:
        words = f"That is {'probably ' if tie == Certainty.LIKELY else ''}why the pod {name} has {symptom.cause}."
    certainty = Certainty.LIKELY if tie == Certainty.LIKELY else finding.certainty
    quotes = [*symptom.quotes[:1], *finding.quotes]
    return replace(finding, summary=f"{finding.summary} {words}", quotes=quotes, certainty=certainty)


def _as_the_culprit(context: PodContext, fault: _Fault) -> Finding:
    finding, own = fault.finding, fault.own
    node, is_heaviest = finding.subject.name, own.role == FaultRole.CULPRIT
    does = "is the one that causes" if is_heaviest else "adds to"
    if is_heaviest and own.likely:
        does = "probably causes"
    detail = f": {as_text(own.detail)}" if own.detail and own.detail not in finding.summary else ""
    lead = f"The pod {context.pod.metadata.name} {does} {finding.cause} on node {node}{detail}."
    return replace(
        finding,
        subject=context.owner,
        summary=f"{lead} {finding.summary}",
        variant=f"{node} {finding.variant}",
        is_weak=finding.is_weak or not is_heaviest,
        precedence=None,
    )


def _may_be_its_cause(context: PodContext, fault: _Fault) -> bool:
    if context.pod.finished and not fault.is_victim:  # it may have ended long before
        return False
    if fault.own.role != FaultRole.CULPRIT:
        return True
    # A culprit keeps its own finding unless the node is asked about. One of memory has the limit to set, so it stays.
    return fault.own.type != node_health.LOW_MEMORY and fault.finding.subject.name in context.bundle.asked_nodes


def _is_repeated_by(finding: Finding, fault: _Fault) -> bool:
    """A pod that fills its node's disk has a condition for it, and the node's finding says the same and more."""
    if (finding.cause, finding.reason) != (usage.DISK_FILLING, Bound.NODE):
        return False
    is_of_a_disk = fault.found.type in (node_health.DISK_FILLING, node_health.INODES_FILLING)
    return is_of_a_disk and fault.own.role == FaultRole.CULPRIT and bool(fault.found.culprits)


def _with_faults(context: PodContext, results: list[Result], faults: list[_Fault]) -> Iterator[Result]:
    bundle, node = context.bundle, faults[0].finding.subject
    covers_the_node = node.name in bundle.asked_nodes
    told: list[_Fault] = []
    kept: list[Finding] = []
    for result in results:
        if not isinstance(result, Finding):
            yield result
            continue
        if any(_is_repeated_by(result, fault) for fault in faults):
            continue
        ties = [(f, tie) for f in faults if _may_be_its_cause(context, f) and (tie := _tie(result, f))]
        if all(tie != Certainty.CONFIRMED for _, tie in ties):
            kept.append(result)
            yield result
        for fault, tie in ties:
            told.append(fault)
            yield _as_its_cause(context, fault, result, tie)
    if covers_the_node or context.pod.finished:
        return
    leads_to_the_node = Includes(node) in results
    has_a_failed_daemon = any(fault.own.type in _DAEMONS for fault in told)
    # Its own finding says what it waits for, which is the deeper cause.
    is_hung = any(finding.cause == usage.HUNG for finding in kept)
    untold = []
    for fault in faults:
        role = fault.own.role
        if fault in told or fault.found.ended_at or (is_hung and fault.own.type == node_health.TASKS_HUNG):
            continue
        if role == FaultRole.CULPRIT or (role == FaultRole.CONTRIBUTOR and context.is_named):
            yield _as_the_culprit(context, fault)
        elif role == FaultRole.VICTIM and (bundle.asked_about or not fault.finding.is_weak):
            beside = _as_its_cause(context, fault, None, Certainty.CONFIRMED)
            yield replace(beside, is_weak=True) if kept else beside  # the pod's own trouble comes first
        elif role == FaultRole.BYSTANDER and has_a_failed_daemon and fault.own.type in _ROOTS:
            yield fault.finding
        elif role == FaultRole.BYSTANDER and not fault.finding.is_weak and not leads_to_the_node:
            untold.append(fault.finding.cause)
    if untold:
        why = f"it has {listing(untold)}, and nothing ties that to what you asked about; ask `why node/NAME`"
        yield Unread(f"node/{node.name}", why)


def with_its_node(context: PodContext, results: list[Result]) -> list[Result]:
    """It makes no request of its own: all pods share the list of sick nodes."""
    node, bundle = context.pod.spec.node_name, context.bundle
    if node is None:
        return results
    status = sick_status(node, bundle)
    gaps: list[Result] = []
    if status is None:
        is_unread = isinstance(bundle.answer(SICK_NODES), Unread)
        faults = list(_from_its_usage(context, node)) if is_unread or bundle.is_saved else []
        if (published := bundle.usage.get(context.pod.metadata.uid)) and published.starved:
            gaps.append(starved(node))
    elif bundle.is_stale(status):
        faults = []
        if lasting := [printable(found.type) for found in status.findings if found.ended_at is None]:
            gaps.append(Unread(f"node/{node}", f"it had {listing(lasting)} when its sidecar stopped reporting"))
    else:
        faults = list(_from_the_node(context, node, status))
        gaps += starvation(node, status)
        if blind := [printable(f.type) for f in status.findings if f.interrupted and fault_of(f, context.pod)]:
            gaps.append(Unread(f"node/{node}", f"it had {listing(blind)} when that could last be checked"))
    if faults:
        results = list(_with_faults(context, results, faults))
    return [*results, *gaps] if gaps else results


def with_its_nodes_disk(stuck: Finding, node: str, bundle: Bundle) -> Finding:
    """Leads NodeDisk to the node's finding of that very fault, and not to a volume's or a forecast."""
    status = sick_status(node, bundle)
    kinds = _FILLING if stuck.blocker == NO_SPACE else _ROOTS
    present = [f for f in (status.findings if status else ()) if not (f.warning or f.ended_at)]
    # The engine follows a cause to every finding of that type, which would blame a volume's disk for this pod too.
    fitting = {f.type for f in present if f.whole_node} - {f.type for f in present if not f.whole_node}
    only_by = tuple(kind for kind in kinds if kind in fitting)
    return replace(stuck, caused_by=Subject.of_node(node), only_by=only_by) if only_by else stuck


def shortage_behind(context: PodContext, resource: str | None, at: float | None) -> Finding | None:
    """The node's finding about what the pod was evicted for. It may be over."""
    node = context.pod.spec.node_name or ""
    status = sick_status(node, context.bundle)
    if status is None or at is None or context.bundle.is_stale(status):
        return None
    found = shortage_at(status.findings, resource, at)
    return replace(as_finding(found, node, status), is_weak=False) if found else None
