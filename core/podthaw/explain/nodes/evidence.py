"""Turns the findings in a node's NodeUsage into the answer of `why`, in place of what the API only lets one guess."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from podthaw.api import node_health
from podthaw.api.health import HealthProblem
from podthaw.api.kinds import POD
from podthaw.api.node_health import NODE_CONDITIONS, NodeFinding, PodName, topics_of
from podthaw.api.record import parse_time
from podthaw.api.usage import NodeStatus
from podthaw.bundle.model import Bundle, GetNodeUsage, ListNodeUsages, Subject
from podthaw.explain.finding import Certainty, Finding, Impact
from podthaw.explain.nodes.causes import NodeCause
from podthaw.explain.starting.causes import StartCause
from podthaw.kube.nodes import Node
from podthaw.reading import NOT_WORTH_TELLING, Reading, Unread, value_or
from podthaw.text import join_with_and, listing, printable

MAX_NODES_READ_IN_FULL = 200  # of more, only the NodeUsages that are labelled as sick
SICK_NODES = ListNodeUsages(only_sick=True)
_STARVED_REASONS = ("Starved", "MissedSamples")
_MAX_SECONDS_LEFT = 365 * 86400  # a saved file can hold any number
_ORDER = list(NODE_CONDITIONS)

_SILENT = (NodeCause.KUBELET_NOT_REPORTING, NodeCause.NODES_UNREACHABLE, NodeCause.NOT_READY)
# By a finding's type: the causes that guess at the same thing from the API.
_GUESSES: dict[str, tuple[str, ...]] = {
    node_health.KUBELET_UNHEALTHY: (*_SILENT, NodeCause.KUBELET_RESTARTING, NodeCause.KUBELET_IGNORES_PODS),
    node_health.RUNTIME_UNHEALTHY: (
        *_SILENT,
        NodeCause.KUBELET_RESTARTING,
        NodeCause.KUBELET_IGNORES_PODS,
        NodeCause.CONTAINER_RUNTIME_DOWN,
        NodeCause.PLEG_UNHEALTHY,
        StartCause.RUNTIME_TIMEOUT,
    ),
    node_health.DISK_FILLING: (NodeCause.DISK_PRESSURE, StartCause.NODE_OUT_OF_DISK),
    node_health.INODES_FILLING: (NodeCause.DISK_PRESSURE, StartCause.NODE_OUT_OF_DISK),
    node_health.LOW_MEMORY: (NodeCause.MEMORY_PRESSURE,),
    node_health.NEAR_PID_LIMIT: (NodeCause.PID_PRESSURE,),
}
# The same for NodeProblem, by the type of the monitoring agent's condition.
_AGENTS_CONDITIONS = {
    node_health.KUBELET_UNHEALTHY: "Kubelet",
    node_health.RUNTIME_UNHEALTHY: "Runtime|Containerd|Docker(?!Overlay)",
    node_health.FILESYSTEM_READ_ONLY: "Read[Oo]nly|Xfs",
    node_health.DISK_FAILING: "Storage",
    node_health.TASKS_HUNG: "KernelDeadlock",
    node_health.HARDWARE_ERROR: "HardwareError",
    node_health.NET_DEVICE_STUCK: "UnregisterNetDevice",
}
_PRESSURES = (NodeCause.DISK_PRESSURE, NodeCause.MEMORY_PRESSURE, NodeCause.PID_PRESSURE)
_OUTAGES = (node_health.KUBELET_UNHEALTHY, node_health.RUNTIME_UNHEALTHY, node_health.REBOOTED)


def _subject_of_pod(pod: PodName) -> Subject:
    return Subject(POD.name, pod.name, pod.namespace, pod.uid)


def as_finding(found: NodeFinding, node: str, status: NodeStatus | None = None) -> Finding:
    """`status` is the one that has it."""
    is_over = found.ended_at is not None and not found.interrupted
    summary = printable(found.summary)
    if found.interrupted:
        summary += f" That was last seen at {found.ended_at}, and could not be checked since."
    elif is_over:
        summary += f" That ended at {found.ended_at}."
    runs_out_at = None
    if found.seconds_left is not None and status and status.sampled_at and found.ended_at is None:
        runs_out_at = parse_time(status.sampled_at) + min(max(found.seconds_left, 0), _MAX_SECONDS_LEFT)
    is_past = is_over or found.type == node_health.REBOOTED
    is_weak = found.warning or is_past
    place = _ORDER.index(found.type) if found.type in _ORDER else len(_ORDER)
    return Finding(
        Subject.of_node(node),
        printable(found.type),
        summary,
        printable(found.next_step),
        found.reason,
        found.quotes,
        certainty=Certainty.of(found.likely or found.interrupted),
        since=parse_time(found.since) if found.since else None,
        is_over=is_over,
        is_weak=is_weak,
        variant=f"{found.about or ''} {found.ended_at or ''}",
        impact=Impact.LEFTOVER if is_past else Impact.DEGRADED,
        affects=tuple(map(_subject_of_pod, found.victims)),
        precedence=(is_past, is_weak, place),
        evidence=found,
        runs_out_at=runs_out_at,
    )


def is_guess_at(guess: Finding, found: NodeFinding) -> bool:
    """Whether a finding from the API is about the same thing as one that lasts."""
    if guess.cause == NodeCause.PROBLEM:
        return found.type in _AGENTS_CONDITIONS and re.search(_AGENTS_CONDITIONS[found.type], guess.reason) is not None
    # The kubelet's condition shows that a shortage is no mere warning any more.
    return guess.cause in _GUESSES.get(found.type, ()) and (not found.warning or guess.cause in _PRESSURES)


def sick_status(node: str, bundle: Bundle) -> NodeStatus | None:
    """It may be stale. One request serves all nodes."""
    return value_or(bundle.answer(SICK_NODES), {}).get(node)


def _is_from_an_earlier_boot(status: NodeStatus, node: Node) -> bool:
    """The IDs alone do not prove it, since a node that is a container can have an ID of its own."""
    info, ready = node.status.node_info, node.ready_condition
    if not (info and info.boot_id and status.boot_id and ready and ready.last_transition_time):
        return False
    return info.boot_id != status.boot_id and (reported_at(status) or 0) < ready.last_transition_time.timestamp()


def _status_of_this_boot(node: Node, bundle: Bundle) -> Reading[NodeStatus]:
    status = bundle.node_status(node.metadata.name)
    if not isinstance(status, Unread) and _is_from_an_earlier_boot(status, node):
        return Unread(str(GetNodeUsage(node.metadata.name)), "the node has rebooted since its sidecar's last report")
    return status


def status_of(node: Node, bundle: Bundle) -> Reading[NodeStatus]:
    name = node.metadata.name
    if len(bundle.asked_nodes) <= MAX_NODES_READ_IN_FULL or not node.ready:
        return _status_of_this_boot(node, bundle)
    if isinstance(listed := bundle.answer(SICK_NODES), Unread):
        return listed
    if name in listed and not bundle.is_stale(listed[name]):
        return listed[name]
    why = f"of over {MAX_NODES_READ_IN_FULL} nodes, only those that report trouble are read: ask `podthaw status`"
    return Unread("whether each node's sidecar still reports", why)


def starvation(node: str, status: NodeStatus) -> Iterator[Unread]:
    problems: list[HealthProblem] = status.sidecar.problems if status.sidecar else []
    if any(problem.reason in _STARVED_REASONS for problem in problems):
        yield starved(node)


def starved(node: str) -> Unread:
    return Unread(f"short peaks and details on node/{node}", "its sidecar is starved of CPU, so figures may be late")


def gaps_in(node: str, status: Reading[NodeStatus], bundle: Bundle) -> Iterator[Unread]:
    """What the node's own evidence leaves open."""
    is_named = bundle.asked_about == Subject.of_node(node)
    if not isinstance(status, Unread):
        yield from starvation(node, status)
        if status.unchecked is None:
            if is_named or not bundle.is_saved:
                yield Unread(f"the health of node/{node}", "its sidecar or recording is too old to have those checks")
        elif is_named:
            reasons = {one.value: one.reason for one in status.unavailable}
            yield from (Unread(printable(kind), printable(reasons.get(kind, ""))) for kind in status.unchecked)
        # Most IPAMs are never checked, which would be a note under every answer in such a cluster.
        elif kinds := [kind for kind in status.unchecked if kind != node_health.POD_ADDRESSES_LEAKED]:
            yield Unread(f"node/{node}", f"only for {printable(listing(kinds))}; `why node/NAME` says why")
    elif is_named:
        yield Unread("the node's own evidence, its NodeUsage", status.why)
    elif isinstance(bundle.answers.get(SICK_NODES), Unread):  # then it is the same for all nodes
        yield NOT_WORTH_TELLING if bundle.is_saved else Unread("the nodes' own evidence", status.why)
    elif isinstance(last := bundle.answers.get(GetNodeUsage(node)), NodeStatus) and bundle.is_stale(last):
        yield Unread(f"the NodeUsage of {node}", "stale: ask `podthaw status`")  # one line for all such nodes
    else:
        yield status


def _still_counts(found: NodeFinding, bundle: Bundle) -> bool:
    if found.ended_at is None or found.interrupted:
        return True
    return bundle.since is not None and parse_time(found.ended_at) >= bundle.since


def _in_place_of(own: Finding, guess: Finding) -> Finding:
    affects = tuple(dict.fromkeys((*own.affects, *guess.affects)))
    summary = own.summary
    if guess.cause in _PRESSURES and guess.reason:
        summary += f" The node has {guess.reason}, so its kubelet evicts pods and refuses new ones."
    precedence = own.precedence and (own.precedence[0], False, own.precedence[2])
    stands_for = (*own.stands_for, guess.cause)
    return replace(own, summary=summary, affects=affects, is_weak=False, precedence=precedence, stands_for=stands_for)


def with_own_evidence(node: Node, guesses: Iterable[Finding], status: NodeStatus, bundle: Bundle) -> list[Finding]:
    """The node's own findings, and then those from the API that they do not cover."""
    name = node.metadata.name
    counting = [found for found in status.findings if _still_counts(found, bundle)]
    own = [as_finding(found, name, status) for found in counting]
    others = []
    for guess in guesses:
        matches = [i for i, found in enumerate(counting) if found.ended_at is None and is_guess_at(guess, found)]
        if matches:
            first = min(matches, key=lambda index: (not counting[index].whole_node, counting[index].warning))
            own[first] = _in_place_of(own[first], guess)
        elif guess.cause != NodeCause.RECOVERED or not any(found.type in _OUTAGES for found in counting):
            others.append(guess)
    if name not in bundle.asked_nodes:  # a warning is no answer to a question about a pod that led here
        own = [finding for finding in own if not finding.is_weak]
    return [*own, *others]


def with_true_victims(node: Node, finding: Finding, bundle: Bundle) -> Finding:
    """The engine counts all that leads to a node as affected by all its findings. A warning harms only those it names."""
    if finding.evidence is None or not finding.is_weak:
        return finding
    own = as_finding(finding.evidence, node.metadata.name)
    return replace(finding, affects=own.affects, impact=own.impact)


def what_was_checked(node: Node, bundle: Bundle) -> str:
    """Further sentences for a node with no finding, without the last full stop."""
    status = _status_of_this_boot(node, bundle)
    if isinstance(status, Unread) or status.unchecked is None:
        return ""
    topics = topics_of([kind for kind in NODE_CONDITIONS if kind not in status.unchecked])
    checked = [topic for topic in topics if topic not in NODE_CONDITIONS]  # only those that were checked in full
    words = f". podthaw has checked its {join_with_and(checked)}" if checked else ""
    if ended := [printable(found.type) for found in status.findings if found.ended_at]:
        words += f". It had {listing(ended)} lately, which --since 1h shows"
    return words


def last_report(node: str, bundle: Bundle) -> NodeStatus | None:
    """Fresh or not."""
    return value_or(bundle.answer(GetNodeUsage(node)), None)


def reported_at(status: NodeStatus) -> float | None:
    at = status.sidecar.reported_at if status.sidecar else status.sampled_at
    return parse_time(at) if at else None
