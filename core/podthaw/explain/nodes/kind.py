"""How a Node is explained: its own conditions, its drain, and what only its pods can tell of it."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from podthaw.api.kinds import can_run_a_sidecar
from podthaw.api.record import format_time
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain import pods
from podthaw.explain.blockers import held_by_finalizers
from podthaw.explain.engine import KindAnalyzers, Result, explains_nothing
from podthaw.explain.finding import Finding, Impact, Includes
from podthaw.explain.nodes.causes import NodeCause
from podthaw.explain.nodes.conditions import PRESSURES, condition_findings, initialization, node_problems
from podthaw.explain.nodes.drain import drain_findings, is_draining, is_evictable, unfinished_drain
from podthaw.explain.nodes.evidence import gaps_in, status_of, what_was_checked, with_own_evidence, with_true_victims
from podthaw.explain.nodes.host import is_named, node_finding
from podthaw.explain.nodes.readiness import (
    JOINING_SECONDS,
    LEAVING_SECONDS,
    is_joining,
    is_unready_as_expected,
    why_not_ready,
)
from podthaw.explain.pod_status import BACKING_OFF, is_ready, last_exit, own_containers
from podthaw.explain.quoting import quote_event
from podthaw.kube.nodes import Node
from podthaw.kube.pods import Pod
from podthaw.reading import Unread, value_or
from podthaw.text import count, listing

_MAX_WITNESSES = 20  # each can cost a few requests


def _unready_pods(node: Node, bundle: Bundle) -> list[Pod]:
    on_node = value_or(bundle.all(Pod, node=node.metadata.name), [])
    return [pod for pod in on_node if not pod.finished and is_ready(pod) is False]


def _has_trouble_starting(pod: Pod) -> bool:
    if pod.status.phase in ("Pending", "Failed"):
        return True
    return any(
        status.waiting_reason not in (None, BACKING_OFF)
        or (not status.ready and (ending := last_exit(status)) is not None and ending.is_start_error)
        for status in own_containers(pod)
    )


def _told_by_its_pods(node: Node, bundle: Bundle) -> Iterator[Finding]:
    """A node can be Ready while no pod starts on it. One pod of each workload is asked, the newest first."""
    subject = Subject.of_node(node.metadata.name)
    troubled = list(filter(_has_trouble_starting, value_or(bundle.all(Pod, node=subject.name), [])))
    troubled.sort(key=lambda pod: created.timestamp() if (created := pod.metadata.creation_timestamp) else 0)
    newest = {(pod.metadata.namespace, pod.workload or pod.metadata.name, pod.finished): pod for pod in troubled}
    witnesses = sorted(newest.values(), key=lambda pod: pod.finished)
    for pod in witnesses[:_MAX_WITNESSES]:
        for analyzer in pods.ANALYZERS.analyzers:
            for result in analyzer(pod, bundle):
                if isinstance(result, Finding) and result.subject == subject:
                    yield replace(result, affects=(*result.affects, Subject.of_pod(pod)))


def _not_ready(node: Node, bundle: Bundle) -> Finding | None:
    ready = node.ready_condition
    if ready is None or ready.status == "True" or is_unready_as_expected(node, ready, bundle):
        return None
    finding = why_not_ready(node, ready, bundle)
    if not finding.group and (others := [c.type for c in node_problems(node) if c.type not in PRESSURES]):
        finding = replace(finding, summary=f"{finding.summary} It also reports {listing(others)}.")
    if is_named(node, bundle):
        finding = replace(finding, affects=tuple(map(Subject.of_pod, _unready_pods(node, bundle))))
    return finding


def unready_bystanders(nodes: Iterable[Node], bundle: Bundle) -> Iterator[Unread]:
    """For a namespace with no finding. It can still depend on such a node, for its DNS or its ingress."""
    for node in nodes:
        ready = node.ready_condition
        if ready and ready.status != "True" and not is_unready_as_expected(node, ready, bundle):
            yield Unread(f"node/{node.metadata.name}", "not Ready, with no pod that you asked about; ask `why nodes`")


def _was_not_ready(node: Node, bundle: Bundle) -> Iterator[Finding]:
    """Only for --since. A node's first change to Ready, when it joined, is no recovery."""
    ready, created = node.ready_condition, node.metadata.creation_timestamp
    recovered = ready.last_transition_time if ready and ready.status == "True" else None
    if bundle.since is None or recovered is None or recovered.timestamp() < bundle.since:
        return
    if created is None or (recovered - created).total_seconds() < JOINING_SECONDS:
        return
    events = [
        event for event in bundle.events_with(node, "Rebooted", "NodeNotReady") if event.last_seen >= bundle.since
    ]
    rebooted = " It was rebooted." if any(event.reason == "Rebooted" for event in events) else ""
    summary = f"Node {node.metadata.name} was not Ready until {format_time(recovered.timestamp())}.{rebooted}"
    step = (
        "If that was not planned, read the node's journal from before then: `journalctl`, with `-b -1` after a reboot."
    )
    finding = node_finding(node, NodeCause.RECOVERED, summary, step, None, map(quote_event, events[:2]))
    yield replace(finding, impact=Impact.LEFTOVER)


def _by_the_api(node: Node, bundle: Bundle) -> Iterator[Result]:
    """While a node is not Ready its pods cannot end, so its drain is not looked at."""
    not_ready = _not_ready(node, bundle)
    if not_ready:
        yield not_ready
    elif is_named(node, bundle):
        yield from _told_by_its_pods(node, bundle)
    yield from (f for f in condition_findings(node, bundle) if not not_ready or f.reason in PRESSURES)
    yield from initialization(node, bundle)
    if node.ready:
        yield from _was_not_ready(node, bundle)
        yield from drain_findings(node, bundle)


def _troubles(node: Node, bundle: Bundle) -> Iterator[Result]:
    name, status = node.metadata.name, status_of(node, bundle)
    results = list(_by_the_api(node, bundle))
    if name in bundle.asked_nodes and can_run_a_sidecar(node.metadata.labels):
        yield from gaps_in(name, status, bundle)
    if isinstance(status, Unread):
        yield from results
        return
    yield from with_own_evidence(node, [result for result in results if isinstance(result, Finding)], status, bundle)
    yield from (result for result in results if not isinstance(result, Finding))


def _holders(node: Node, bundle: Bundle) -> Iterator[Finding]:
    """An autoscaler such as Karpenter keeps a finalizer on a deleted Node until it has drained it."""
    if not node.terminating:
        return
    results = list(_troubles(node, bundle))
    if findings := [result for result in results if isinstance(result, Finding) and not explains_nothing(result)]:
        yield from findings
    elif is_named(node, bundle) or bundle.has_lasted(node.metadata.deletion_timestamp, LEAVING_SECONDS):
        pod = next((result.subject for result in results if isinstance(result, Includes)), None)
        drain = unfinished_drain(node, bundle)
        holders = [drain] if drain else held_by_finalizers(node, "node")
        yield from (replace(finding, caused_by=pod) for finding in holders)


def _readiness(node: Node, bundle: Bundle) -> str:
    if node.ready_condition is None:
        return "does not say whether it is Ready"
    if not node.ready:
        if node.is_being_removed:
            return "is not Ready, since it is being removed"
        return "has just joined, and is not Ready yet" if is_joining(node, bundle) else "has a kubelet that is starting"
    on_node = bundle.all(Pod, node=node.metadata.name)
    if isinstance(on_node, Unread):
        return "is Ready, and cordoned" if is_draining(node) else "is Ready"
    state = f"is Ready, with {count(sum(not pod.finished for pod in on_node), 'pod')}"
    if unready := _unready_pods(node, bundle):
        state += (
            f" ({len(unready)} not ready, for no fault of the node that shows: {listing(p.full_name for p in unready)})"
        )
    if not is_draining(node):
        return state
    left = sum(map(is_evictable, on_node))
    return (
        f"{state}, and cordoned, with {count(left, 'pod')} left to evict" if left else f"{state}, cordoned and drained"
    )


def _state(node: Node, bundle: Bundle) -> str:
    return _readiness(node, bundle) + what_was_checked(node, bundle)


def _impact(node: Node, bundle: Bundle) -> Impact | None:
    if not node.ready or node_problems(node):
        return Impact.DEGRADED
    return Impact.BLOCKED if is_draining(node) else None


ANALYZERS = KindAnalyzers(Node, [_troubles], holders=_holders, state=_state, impact=_impact, annotate=with_true_victims)
