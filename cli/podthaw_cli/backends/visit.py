"""The cluster as a backend, joined with what visits bring back from nodes that have no sidecar.

Objects, Events and logs come from the API, as for any cluster. A visited node's recording is replayed, and stands in for
the PodUsages, the NodeUsage and the evidence that a sidecar would have published. So the commands and the analyzers need
not know of visits. Nothing here starts one by itself: a command names the nodes that its question needs, in `visit`.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from podthaw.api.kinds import JOB, POD
from podthaw.api.record import Json, format_time
from podthaw.api.stuck import Evidence, Phase, StuckPod
from podthaw.api.usage import NodeUsage, Pattern, PodSnapshot, PodUsage, UsageStatus
from podthaw.bundle.model import Bundle, GetNodeUsage, ListAll, ListNodeUsages, Query
from podthaw.bundle.recording import Recording
from podthaw.errors import UnusableInput
from podthaw.kube.client import Client, if_allowed
from podthaw.kube.pods import Pod
from podthaw.node import parse
from podthaw.node.tree import uptime_of
from podthaw.reading import Reading, Unread, value_or
from podthaw.text import listing
from podthaw.usage.samples import TICKS_PER_SECOND
from podthaw_cli.backends.base import NoSuchPod, flagged_by_uid, unmeasured_usage
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.team import LIMITED_VIEW
from podthaw_cli.freshness import is_stale
from podthaw_cli.scope import Scope
from podthaw_cli.visit.interrupts import deferred_interrupts
from podthaw_cli.visit.job import DEFAULT_NAMESPACE, LABELS
from podthaw_cli.visit.reach import nodes_with_a_sidecar, why_no_visit
from podthaw_cli.visit.steps import marked, without_a_sidecar

MAX_NODES = 5  # all side by side
_SAMPLES = 2
_INTERVAL_SECONDS = 1.5
_TOO_MANY = f"one command visits up to {MAX_NODES} nodes: choose with --node, or name a pod"

_VisitNode = Callable[[Cluster, Scope, str, int, float], Recording]  # the command gives it, since it prints as it goes


class VisitedNode:
    """What a sidecar would have published, from one visit's recording."""

    def __init__(self, name: str, recording: Recording, scope: Scope, began_at: float, seconds: float) -> None:
        """The visit began at that time by the API server's clock, and took that long."""
        self._name = name
        self._scope = scope
        self._began_at = began_at
        self._seconds = seconds
        first_uptime = parse.uptime(recording.samples[0].read("proc/uptime"))
        self.first_sight = (recording.boot_time or 0) + int(first_uptime or 0)  # by the node's clock
        self._replay = Replay(recording, Scope(all_namespaces=True))
        own = {pod.metadata.uid for pod in recording.pods or ()}  # a node has no say about another node's pods
        self.usages = {usage.spec.pod_uid: usage for usage in self._replay.usages() if usage.spec.pod_uid in own}
        [self.node] = self._replay.nodes()
        # The node's clock can be wrong, and ages are told by the API server's.
        self._sampled_at = format_time(min(max(recording.wall_time or 0, began_at), began_at + seconds))
        self.node.status.sampled_at = self._sampled_at
        for usage in self.usages.values():
            usage.status.sampled_at = self._sampled_at
            if (cpu := usage.status.cpu) and cpu.pattern == Pattern.SPIKE:  # it may have been hot for days
                cpu.pattern, cpu.since = Pattern.ACTIVE, None
            for condition in usage.status.conditions:
                condition.message = marked(condition.message)
        for finding in self.node.status.findings:
            finding.next_step = without_a_sidecar(finding.next_step, scope, name, finding.remedies)

    def evidence(self, pod: Pod) -> Evidence | None:
        """None if the pod was deleted, or started a container, after the visit began: the samples may be too early."""
        starts = [status.running_since.timestamp() for status in pod.statuses if status.running_since]
        if pod.deadline is None or max([pod.deadline - pod.grace_seconds, *starts]) > self._began_at:
            return None
        evidence = self._replay.evidence([pod.cgroup_uid])[pod.cgroup_uid]
        evidence.sampled_at = self._sampled_at
        return evidence

    def with_steps_by_hand(self, record: StuckPod) -> StuckPod:
        if diagnosis := record.status.diagnosis:
            diagnosis.next_step = without_a_sidecar(diagnosis.next_step, self._scope, self._name, diagnosis.remedies)
        return record

    def _ran_before_the_visit(self, evidence: Evidence) -> bool:
        sample = self._replay.recording.samples[-1]
        began = uptime_of(sample) - self._seconds
        stats = (parse.stat(sample.read(f"proc/{task.pid}/stat"), sample.page_size) for task in evidence.tasks)
        return any(stat and stat.start_ticks / TICKS_PER_SECOND < began for stat in stats)

    def orphans(self) -> list[StuckPod]:
        """A pod that came and went during the visit is in no list of pods either, so only an older one counts."""
        return [
            self.with_steps_by_hand(record)
            for record in self._replay.stuck()
            if record.status.phase == Phase.ORPHANED
            and record.status.evidence
            and self._ran_before_the_visit(record.status.evidence)
        ]


@dataclass
class Visits:
    """Those of one command. All its backends share them, so that no node is visited twice."""

    has_podthaw: bool | None = None
    seen: dict[str, VisitedNode] = field(default_factory=dict)
    unseen: dict[str, str] = field(default_factory=dict)  # for each node that was needed, why it was not visited
    with_sidecar: set[str] = field(default_factory=set)

    def gaps(self) -> list[Unread]:
        """One for each reason."""
        by_reason: dict[str, list[str]] = {}
        for node, why in self.unseen.items():
            by_reason.setdefault(why, []).append(f"node/{node}")
        return [Unread(listing(nodes, 8), why) for why, nodes in by_reason.items()]


class VisitingCluster(Cluster):
    def __init__(self, scope: Scope, client: Client | None = None, visits: Visits | None = None) -> None:
        super().__init__(scope, client)
        self.visits = visits or Visits()

    def about(self, scope: Scope) -> "VisitingCluster":
        return VisitingCluster(scope, self.client, self.visits)

    def lacks_podthaw(self) -> bool:
        if self.visits.has_podthaw is None:
            self.visits.has_podthaw = not super().lacks_podthaw()
        return not self.visits.has_podthaw

    def _nodes_with_a_sidecar(self, names: list[str]) -> set[str]:
        if self.lacks_podthaw():
            return set()
        found = nodes_with_a_sidecar(self, names)
        if found or self.namespace is None:
            return found
        # A user who may not read NodeUsages can tell by the PodUsages of their own namespace.
        with self.explaining():
            usages = (if_allowed(self._published_usages) or {}).values()
        fresh = {u.spec.node_name for u in usages if u.status.valid_until and not is_stale(u.status, self.now())}
        return {name for name in names if name in fresh}

    def _visit_one(self, visit_node: _VisitNode, node: str) -> VisitedNode | str:
        """Or why that failed."""
        began_at, began = self.now(), time.monotonic()
        try:
            recording = visit_node(self, self._scope, node, _SAMPLES, _INTERVAL_SECONDS)
        except UnusableInput as error:
            # Without the node's name, the nodes that fail alike share one line.
            return str(error).replace(f"cannot visit {node}:", "cannot visit:").replace(f"visit to {node} ", "visit ")
        return VisitedNode(node, recording, self._scope, began_at, time.monotonic() - began)

    def visit(self, nodes: Sequence[str], visit_node: _VisitNode) -> None:
        """Visits those of the nodes that have no sidecar, from the first on, up to the maximum."""
        visits = self.visits
        new = [node for node in dict.fromkeys(nodes) if node not in visits.seen and node not in visits.unseen]
        visits.with_sidecar |= self._nodes_with_a_sidecar(new)
        chosen: list[str] = []
        for node in new:
            if node in visits.with_sidecar:
                continue
            if len(visits.seen) + len(chosen) >= MAX_NODES:
                visits.unseen[node] = _TOO_MANY
            elif why := why_no_visit(self, node):
                visits.unseen[node] = why
            else:
                chosen.append(node)
        with deferred_interrupts(), ThreadPoolExecutor(MAX_NODES) as pool:
            results = list(pool.map(partial(self._visit_one, visit_node), chosen))
        for node, result in zip(chosen, results, strict=True):
            if isinstance(result, str):
                visits.unseen[node] = result
            else:
                visits.seen[node] = result

    def _is_of_a_visit(self, namespace: str | None, labels: dict[str, str]) -> bool:
        """A label alone must not let a tenant's pod hide."""
        return namespace == (self._scope.visit_namespace or DEFAULT_NAMESPACE) and LABELS.items() <= labels.items()

    def _pod_documents(self, metadata_only: bool = False) -> Iterator[Json]:
        for document in super()._pod_documents(metadata_only):
            if not self._is_of_a_visit(document["metadata"]["namespace"], document["metadata"].get("labels", {})):
                yield document

    def _joined(self, query: Query[Any], reading: Reading[Any]) -> Reading[Any]:
        seen, unseen = self.visits.seen, self.visits.unseen
        if isinstance(query, ListAll) and query.kind in (POD, JOB) and isinstance(reading, list):
            return [one for one in reading if not self._is_of_a_visit(one.metadata.namespace, one.metadata.labels)]
        if isinstance(query, GetNodeUsage) and query.node in seen:
            return seen[query.node].node.status
        if isinstance(query, GetNodeUsage) and query.node in unseen and not value_or(reading, None):
            return Unread(f"node/{query.node}", unseen[query.node])
        if isinstance(query, ListNodeUsages) and (seen or self.lacks_podthaw()):
            return value_or(reading, {}) | {name: visited.node.status for name, visited in seen.items()}
        return reading

    def collect(self, queries: Sequence[Query[Any]]) -> list[Reading[Any]]:
        return list(map(self._joined, queries, super().collect(queries)))

    def flagged(self) -> dict[str, UsageStatus]:
        published = {} if self.lacks_podthaw() else super().flagged()
        return published | flagged_by_uid(u for visited in self.visits.seen.values() for u in visited.usages.values())

    def _published_usages(self) -> dict[str, PodUsage]:
        return {} if self.lacks_podthaw() else super()._published_usages()

    def _usages_of(self, pods: list[Pod], published: dict[str, PodUsage]) -> list[PodUsage]:
        seen = self.visits.seen
        of_sidecars = [pod for pod in pods if pod.spec.node_name in self.visits.with_sidecar]
        known = {u.spec.pod_uid: u for u in super()._usages_of(of_sidecars, published)}
        for visited in seen.values():
            known |= visited.usages
        return [known.get(pod.metadata.uid) or unmeasured_usage(pod) for pod in pods]

    def usages(self) -> list[PodUsage]:
        try:
            return super().usages()
        except NoSuchPod as error:
            if not self.lacks_podthaw():
                raise
            raise NoSuchPod(f"no pod {self._scope.pod} runs {self.where}") from error

    def _node_usages(self) -> list[NodeUsage]:
        seen = self.visits.seen
        published = [] if self.lacks_podthaw() else super()._node_usages() or []
        visited = [one.node for name, one in seen.items() if self._scope.node in (None, name)]
        return [*(node for node in published if node.metadata.name not in seen), *visited]

    def snapshots(self, moved: bool = False) -> list[PodSnapshot]:
        return [] if self.lacks_podthaw() else super().snapshots(moved)

    def troubles(self, nodes: Collection[str | None]) -> list[str]:
        unvisited = [node for node in nodes if node not in self.visits.seen]
        return super().troubles(unvisited) if unvisited and not self.lacks_podthaw() else []

    def _all_records(self) -> list[StuckPod]:
        if self.lacks_podthaw():
            return []
        records = super()._all_records()
        if self.is_team and self.visits.seen and not self.visits.with_sidecar:  # the visits have shown all of it
            self.is_team = False
            self.notices.remove(LIMITED_VIEW)
        # The operator's record of a pod on a visited node lacks that node's evidence, so the pod is diagnosed here.
        return [
            record
            for record in records
            if record.spec.node_name not in self.visits.seen or record.status.phase == Phase.RESOLVED
        ]

    def _published_records(self) -> dict[str, StuckPod]:
        records = super()._published_records()
        return {uid: record for uid, record in records.items() if record.spec.node_name not in self.visits.seen}

    def _diagnose(self, pod: Pod, bundle: Bundle) -> StuckPod:
        if (visited := self.visits.seen.get(pod.spec.node_name or "")) is None:
            return super()._diagnose(pod, bundle)
        if evidence := visited.evidence(pod):
            bundle.evidence[pod.metadata.uid] = evidence
        return visited.with_steps_by_hand(super()._diagnose(pod, bundle))

    def stuck(self, pods: list[Pod] | None = None) -> list[StuckPod]:
        scope, records = self._scope, super().stuck(pods)
        if self.namespace is None and not (scope.pod or scope.selector):  # an orphan has no name, namespace or labels
            for name, visited in self.visits.seen.items():
                if scope.node in (None, name):
                    records += visited.orphans()
        return records
