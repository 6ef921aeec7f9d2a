"""Takes the evidence about a stuck pod, on its node.

`EvidenceCollector` reads every source twice, a second apart, and folds the samples into one Evidence. Two samples are
needed because healthy tasks pass through every state: runc freezes a container briefly, and any task can wait for a
disk. The sources are in `podthaw.bundle.sources`, where the command uses them too.

This module adds what only a running process can know. A pod that is overdue may only be waiting for a kubelet or a
runtime that has just come back. So `KubeletWatch` follows the kubelet's Lease, `RuntimeWatch` notes when the runtime
returned, and the Evidence says for how long both have been able to work on the deletion. These times are by this
process's own clock, since the clocks of the node and the API server can differ.

The operator decides on the Evidence, and its request for an action names that Evidence by its ID. The collector
remembers the IDs of the last minute, so the sidecar can refuse a request that rests on old evidence, or on any that it
did not take.
"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Generic

from podthaw.api.evidence import NodeFault
from podthaw.api.kinds import LEASE
from podthaw.api.node_health import NodeFinding
from podthaw.api.record import format_time
from podthaw.api.stuck import Evidence, new_id
from podthaw.bundle.from_node import evidence_of, read_base_sources, read_sources
from podthaw.bundle.sources import (
    KUBELET_SOURCE,
    LOGS_SOURCE,
    NODE_SOURCE,
    PLUGINS_SOURCE,
    SOURCES,
    Observed,
    PodOfInterest,
    PodsOfInterest,
)
from podthaw.explain.terminating.node_faults import faults_that_bear_on
from podthaw.kube.client import Client
from podthaw.node.tree import Tree
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock

LEASE_POLL_SECONDS = 3
_SILENCE_SECONDS = 16  # the kubelet renews every 10 s

_CACHE_TIMES_COST = 10  # a result is cached for this many times as long as it took to read
_MAX_CACHE_SECONDS = 20

_GAP_SECONDS = 1  # far longer than runc's brief freezes and ordinary disk waits
_VOUCH_SECONDS = 60  # for which an action may rest on a piece of evidence


class KubeletWatch:
    """Tells since when the kubelet has been alive, from the renewals of its Lease as this process sees them."""

    def __init__(self, client: Client, node: str) -> None:
        self._client = client
        self._node = node
        self._renewal: str | None = None
        self._polled_at = self._renewed_at = float("-inf")
        self._alive_since = 0.0

    def poll(self) -> None:
        lease = self._client.get(LEASE, self._node, "kube-node-lease")
        now = clock()
        renewal = lease and lease["spec"].get("renewTime")
        # After a gap in the polls, a new renewal could be of any age.
        if renewal != self._renewal and renewal and now - self._polled_at < 2 * LEASE_POLL_SECONDS:
            if now - self._renewed_at > _SILENCE_SECONDS:
                self._alive_since = now
            self._renewed_at = now
        self._renewal = renewal or None
        self._polled_at = now

    def waited_seconds(self, deletion_seen: float | None) -> int:
        """How long the kubelet is proven to have lived since the deletion: up to its last renewal."""
        if deletion_seen is None or clock() - self._renewed_at > _SILENCE_SECONDS:
            return 0
        return max(0, int(self._renewed_at - max(deletion_seen, self._alive_since)))


class CachedRead(Generic[Observed]):
    """Caches a costly read of the whole node, which would otherwise be repeated while many pods are stuck.

    Use it only for a source that proves nothing, and on which no remedy rests that it could make out of date.
    """

    def __init__(self, read: Callable[[Tree, PodsOfInterest], Mapping[str, Observed]]) -> None:
        self._read = read
        self._last: Mapping[str, Observed] = {}
        self._good_until = float("-inf")

    def __call__(self, tree: Tree, subjects: PodsOfInterest) -> Mapping[str, Observed]:
        if not self._last or clock() >= self._good_until:
            began = clock()
            self._last = self._read(tree, subjects)
            self._good_until = began + min(_MAX_CACHE_SECONDS, _CACHE_TIMES_COST * (clock() - began))
        return self._last


class RuntimeWatch:
    """Tells since when the runtime has worked again. The kubelet grants a pod its whole grace period anew after that."""

    def __init__(self) -> None:
        self._down = False
        self._back_at = float("-inf")

    def shorten_waits(self, found: Collection[Evidence], now: float) -> None:
        """The time for which the runtime was down does not count as the kubelet's."""
        answers = [evidence.runtime for evidence in found if evidence.runtime]
        if answers:
            is_down = answers[0].problem is not None
            if self._down and not is_down:
                self._back_at = now
            self._down = is_down
        for evidence in found:
            if evidence.kubelet_waited_seconds is not None:
                evidence.kubelet_waited_seconds = int(min(evidence.kubelet_waited_seconds, now - self._back_at))


class EvidenceCollector:
    def __init__(
        self,
        context: SidecarContext,
        pods: LocalPods,
        kubelet: KubeletWatch,
        node_findings: Callable[[], list[NodeFinding]] = list,
    ) -> None:
        self._node_findings = node_findings
        self._context = context
        self._pods = pods
        self._kubelet = kubelet
        readers: dict[str, Any] = {
            KUBELET_SOURCE.name: self._kubelet_waits,
            LOGS_SOURCE.name: CachedRead(LOGS_SOURCE.read),
            NODE_SOURCE.name: self._node_faults,
            PLUGINS_SOURCE.name: CachedRead(PLUGINS_SOURCE.read),
        }
        self._sources = [replace(source, read=readers.get(source.name, source.read)) for source in SOURCES]
        self._runtime = RuntimeWatch()
        self._taken: dict[str, tuple[str, float]] = {}  # by the evidence's ID: the pod's UID, and when it was taken

    def _kubelet_waits(self, tree: Tree, subjects: PodsOfInterest) -> dict[str, int]:
        return {uid: self._kubelet.waited_seconds(self._pods.deletion_seen.get(uid)) for uid in subjects}

    def _node_faults(self, tree: Tree, subjects: PodsOfInterest) -> dict[str, list[NodeFault]]:
        findings = self._node_findings()
        return {uid: faults_that_bear_on(uid, findings) for uid in subjects}

    def _subject(self, uid: str) -> PodOfInterest:
        pod = self._pods.last_known(uid)
        if pod is None:
            return PodOfInterest(uid, {}, None, self._pod_name)
        return PodOfInterest(
            pod.cgroup_uid, pod.container_names, pod.full_name, self._pod_name, kubelet_is_done=pod.kubelet_is_done
        )

    def _pod_name(self, cgroup_uid: str) -> str | None:
        pod = self._pods.by_cgroup.get(cgroup_uid)
        return pod.full_name if pod else None

    def observe(self, uids: set[str]) -> dict[str, Evidence]:
        """Takes the evidence of each pod, which lasts a second at least."""
        subjects = {uid: self._subject(uid) for uid in uids}
        tree = self._context.sampler.tree
        began = clock()
        before = read_base_sources(tree, subjects, self._sources)
        time.sleep(_GAP_SECONDS)
        after = read_sources(tree, subjects, self._sources)
        self._taken = {key: entry for key, entry in self._taken.items() if began - entry[1] < _VOUCH_SECONDS}
        found = {uid: evidence_of(new_id(), uid, subject, before, after) for uid, subject in subjects.items()}
        self._runtime.shorten_waits(found.values(), clock())
        for uid, evidence in found.items():
            evidence.sampled_at = format_time(self._context.client.now())
            self._taken[evidence.id] = uid, began
        return found

    def vouches_for(self, evidence_id: str, uid: str) -> bool:
        """Whether this process took that evidence of that pod a moment ago, by its own clock."""
        about, at = self._taken.get(evidence_id, ("", 0))
        return about == uid and clock() - at < _VOUCH_SECONDS
