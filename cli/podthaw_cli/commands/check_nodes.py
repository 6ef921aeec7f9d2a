"""`check --fail-on` for the conditions of the nodes on which the checked pods ran."""

from collections.abc import Iterator
from dataclasses import replace

from podthaw.api.kinds import NODE
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.record import parse_time
from podthaw.api.usage import CONDITIONS, NodeStatus
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw.text import count, listing
from podthaw_cli.backends.base import Backend
from podthaw_cli.commands.check_rules import NOT_MEASURED, CheckBundle, Criteria
from podthaw_cli.freshness import is_stale
from podthaw_cli.times import local_time

# Each type as its alert is named, and also bare, unless a pod has a condition of that name.
NODE_WORDS = {f"Node{kind}": kind for kind in NODE_CONDITIONS} | {
    kind: kind for kind in NODE_CONDITIONS if kind not in CONDITIONS
}


def _nodes_in_scope(bundle: CheckBundle, reporting: set[str]) -> set[str]:
    scope = bundle.scope
    if scope.node:
        return {scope.node}
    names = {pod.spec.node_name for pod in bundle.pods.values() if pod.spec.node_name}
    if bundle.namespace is None and not (scope.pod or scope.selector):
        return names | reporting
    gone = {report.node for report in bundle.history.reports if report.pasts}
    return names | (gone & reporting)


def _of_node(name: str, status: NodeStatus, criteria: Criteria, start: int) -> Iterator[Finding]:
    subject = Subject(NODE.name, name)
    found = set()
    for finding in status.findings:
        if finding.type not in criteria.of_nodes:
            continue
        if finding.ended_at is None:
            found.add(finding.type)
            yield Finding(subject, finding.type, finding.summary, finding.next_step)
        elif finding.type not in found and (finding.interrupted or parse_time(finding.ended_at) >= start):
            found.add(finding.type)
            when = f"{'Unchecked since' if finding.interrupted else 'Until'} {local_time(parse_time(finding.ended_at))}"
            yield Finding(subject, finding.type, f"{when}: {finding.summary}")
    unchecked = NODE_CONDITIONS if status.unchecked is None else status.unchecked
    reasons = {entry.value: entry.reason for entry in status.unavailable}
    for kind in unchecked:
        if kind in criteria.required_of_nodes and kind not in found:
            yield Finding(
                subject, NOT_MEASURED, f"{kind} was not checked: {reasons.get(kind, 'its sidecar is too old')}."
            )


def node_problems(backend: Backend, bundle: CheckBundle, criteria: Criteria) -> Iterator[Finding]:
    """It adds to the backend's notices what `nodes` asked for and could not be judged."""
    if not criteria.of_nodes:
        return
    source = backend if backend.is_saved else backend.about(replace(bundle.scope, pod=None))
    statuses = {} if backend.lacks_podthaw() else {node.metadata.name: node.status for node in source.nodes()}
    skipped: dict[str, int] = {}
    for name in sorted(_nodes_in_scope(bundle, set(statuses))):
        status = statuses.get(name)
        if status is None or is_stale(status, bundle.now):
            why = "its NodeUsage is stale" if status else "it has no NodeUsage that you may read"
            yield Finding(Subject(NODE.name, name), NOT_MEASURED, f"The node's conditions are unknown: {why}.")
            continue
        yield from _of_node(name, status, criteria, bundle.start)
        for kind in NODE_CONDITIONS if status.unchecked is None else status.unchecked:
            if kind in criteria.of_nodes - criteria.required_of_nodes:
                skipped[kind] = skipped.get(kind, 0) + 1
    if skipped:
        counts = [f"{kind} on {count(nodes, 'node')}" for kind, nodes in skipped.items()]
        backend.notices.append(f"Not checked: {listing(counts, 6)}.")
