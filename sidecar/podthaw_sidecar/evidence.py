"""MERGED"""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Generic

from podthaw.api.kinds import LEASE
from podthaw.api.record import format_time
from podthaw.api.stuck import Evidence, new_id
from podthaw.bundle import sources
from podthaw.bundle import sources as kubelet_source
from podthaw.bundle.from_node import evidence_of, first_look, look
from podthaw.bundle.sources import SOURCES, Observed, PodOfInterest, PodsOfInterest
from podthaw.kube.client import Client
from podthaw.node.tree import Tree
from podthaw_sidecar.context import Context
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock

# MERGED: Tells since when the kubelet has been alive, from renewals of its Lease as this process sees them.

POLL_SECONDS = 3
_SILENCE_SECONDS = 16  # the kubelet renews every 10 s


class KubeletWatch:
    def __init__(self, client: Client, node: str) -> None:
        self._client, self._node = client, node
        self._renewal: str | None = None
        self._polled_at = self._renewed_at = float("-inf")
        self._alive_since = 0.0

    def poll(self) -> None:
        lease, now = self._client.get(LEASE, self._node, "kube-node-lease"), clock()
        renewal = lease and lease["spec"].get("renewTime")
        # After a gap in the polls, a new renewal could be of any age.
        if renewal != self._renewal and renewal and now - self._polled_at < 2 * POLL_SECONDS:
            if now - self._renewed_at > _SILENCE_SECONDS:
                self._alive_since = now
            self._renewed_at = now
        self._renewal, self._polled_at = renewal or None, now

    def waited_seconds(self, deletion_seen: float | None) -> int:
        """How long the kubelet is proven to have lived since the deletion: up to its last renewal."""
        if deletion_seen is None or clock() - self._renewed_at > _SILENCE_SECONDS:
            return 0
        return max(0, int(self._renewed_at - max(deletion_seen, self._alive_since)))


# MERGED: Keeps a costly reading of the whole node from being taken again and again while many pods are stuck.

_TIMES_ITS_COST = 10
_OLDEST_SECONDS = 20


class Paced(Generic[Observed]):
    """Only for what proves nothing and carries its own times, as log lines do."""

    def __init__(self, read: Callable[[Tree, PodsOfInterest], Mapping[str, Observed]]) -> None:
        self._read = read
        self._last: Mapping[str, Observed] = {}
        self._good_until = float("-inf")

    def __call__(self, tree: Tree, subjects: PodsOfInterest) -> Mapping[str, Observed]:
        if not self._last or clock() >= self._good_until:
            began = clock()
            self._last = self._read(tree, subjects)
            self._good_until = began + min(_OLDEST_SECONDS, _TIMES_ITS_COST * (clock() - began))
        return self._last


# MERGED: Tells since when the runtime has worked again. The kubelet grants a pod its whole grace period anew after that.


class RuntimeWatch:
    def __init__(self) -> None:
        self._down = False
        self._back_at = float("-inf")

    def shorten_waits(self, found: Collection[Evidence], now: float) -> None:
        """The time for which the runtime was down does not count as the kubelet's."""
        answers = [evidence.runtime for evidence in found if evidence.runtime]
        if answers:
            was_down, self._down = self._down, answers[0].problem is not None
            self._back_at = now if was_down and not self._down else self._back_at
        for evidence in found:
            if evidence.kubelet_waited_seconds is not None:
                evidence.kubelet_waited_seconds = int(min(evidence.kubelet_waited_seconds, now - self._back_at))


# MERGED: Takes evidence, and remembers which it took.

_GAP_SECONDS = 1  # far longer than runc's brief freezes and ordinary disk waits
_VOUCH_SECONDS = 60


class Observer:
    def __init__(self, context: Context, pods: LocalPods, kubelet: KubeletWatch) -> None:
        self._context, self._pods, self._kubelet = context, pods, kubelet
        readers: dict[str, Any] = {
            kubelet_source.KUBELET_SOURCE.name: self._kubelet_waits,
            sources.LOGS_SOURCE.name: Paced(sources.LOGS_SOURCE.read),
        }
        self._sources = [replace(source, read=readers.get(source.name, source.read)) for source in SOURCES]
        self._runtime = RuntimeWatch()
        self._taken: dict[str, tuple[str, float]] = {}

    def _kubelet_waits(self, tree: Tree, subjects: PodsOfInterest) -> dict[str, int]:
        return {uid: self._kubelet.waited_seconds(self._pods.deletion_seen.get(uid)) for uid in subjects}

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
        """Two looks at each pod."""
        subjects, tree, began = {uid: self._subject(uid) for uid in uids}, self._context.sampler.tree, clock()
        before = first_look(tree, subjects, self._sources)
        time.sleep(_GAP_SECONDS)
        after = look(tree, subjects, self._sources)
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
