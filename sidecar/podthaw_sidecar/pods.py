"""Watches the pod objects of this node, and knows which cgroup belongs to which.

A deleted pod is remembered while its cgroup lives, so that a kill or a leaked process can still be named. A cgroup that
has processes and no pod is an orphan.
"""

from collections.abc import Callable

from podthaw.api.kinds import POD
from podthaw.api.usage import Orphan
from podthaw.kube.pods import Pod
from podthaw.kube.watch import WatchCache
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.sampler.loop import clock
from podthaw_sidecar.trimming import trimmed_pod

_DISCOVERY_SECONDS = 90  # within which the sampler finds a pod's cgroup, at the longest interval
_SETTLE_SECONDS = 3
_PRUNE_SECONDS = 10


class LocalPods:
    def __init__(self, context: SidecarContext, on_change: Callable[[Pod | None, Pod | None], None]) -> None:
        self._client = context.client
        self._sampler = context.sampler
        self._on_change = on_change
        self._selector = f"spec.nodeName={context.node}"
        self._confirmed: set[str] = set()  # orphans that a fresh list of the pods has confirmed
        self.cache = WatchCache(self._client, POD, trimmed_pod, self._changed, fieldSelector=self._selector)
        self.by_cgroup: dict[str, Pod] = {}
        self._claims: dict[str, dict[str, Pod]] = {}  # by the cgroup's UID, and then the pod's
        self.deletion_seen: dict[str, float] = {}
        self._gone: dict[str, tuple[float, Pod]] = {}  # for as long as their cgroups outlive them
        self._pruned_at = float("-inf")
        self._unowned_since: dict[str, float] = {}

    def _reassign(self, old: Pod | None, new: Pod | None) -> None:
        by_cgroup = dict(self.by_cgroup)  # replaced whole, since other threads read it
        if old:
            self._claims[old.cgroup_uid].pop(old.metadata.uid)
        if new:
            self._claims.setdefault(new.cgroup_uid, {})[new.metadata.uid] = new
        for uid in {pod.cgroup_uid for pod in (old, new) if pod}:
            claims = list(self._claims[uid].values())
            # Anyone can annotate a pod as a mirror, and must not be shown another pod's processes for it.
            owners = [pod for pod in claims if not pod.mirror] or claims
            if len(owners) == 1:
                by_cgroup[uid] = owners[0]
            else:
                by_cgroup.pop(uid, None)
            if not claims:
                del self._claims[uid]
        self.by_cgroup = by_cgroup

    def _changed(self, old: Pod | None, new: Pod | None) -> None:
        self._reassign(old, new)
        now = clock()
        if new and new.deadline is not None and new.metadata.uid not in self.deletion_seen:
            self.deletion_seen[new.metadata.uid] = now
            self._sampler.look_closely(new.cgroup_uid)
        if old and new is None:
            self.deletion_seen.pop(old.metadata.uid, None)
            self._gone = self._pruned_gone(now) | {old.cgroup_uid: (now, old)}
        self._on_change(old, new)

    def _pruned_gone(self, now: float) -> dict[str, tuple[float, Pod]]:
        if now - self._pruned_at < _PRUNE_SECONDS:
            return self._gone
        self._pruned_at = now
        sampled = self._sampler.view.pods
        return {uid: gone for uid, gone in self._gone.items() if uid in sampled or now - gone[0] < _DISCOVERY_SECONDS}

    def last_known(self, uid: str) -> Pod | None:
        gone = self._gone.get(uid)
        return self.cache.get(uid) or (gone[1] if gone else None)

    def recently_known(self) -> dict[str, tuple[Pod, bool]]:
        """The pods by their cgroup's UID, each with whether its object is gone.

        A mirror pod counts only for a static pod, whose UID is a hash with no dash.
        """
        now = clock()
        sampled = self._sampler.view.pods
        found = {uid: (pod, False) for uid, pod in self.by_cgroup.items()}
        for uid, (at, pod) in self._gone.items():
            if uid not in found and (uid in sampled or now - at < _DISCOVERY_SECONDS):
                found[uid] = pod, True
        return {uid: entry for uid, entry in found.items() if not (entry[0].mirror and "-" in uid)}

    def frozen_terminating(self) -> list[str]:
        """The UIDs of the deleted pods that are frozen."""
        sampled = self._sampler.view.pods
        return sorted(uid for uid in list(self.deletion_seen) if uid in sampled and sampled[uid].history.frozen)

    def _unowned(self) -> dict[str, int]:
        """How many processes each cgroup has that no pod claims. A static pod, whose UID is a hash, needs no object."""
        return {
            uid: processes
            for uid, sampled in self._sampler.view.pods.items()
            if uid not in self.by_cgroup
            and "-" in uid
            and not ((was := self.last_known(uid)) and was.mirror)
            and sampled.history.tables
            and (processes := sum(sampled.history.tables[-1].listed.values()))
        }

    def orphans(self, known_stuck: set[str]) -> list[Orphan] | None:
        """Pods that are gone while their processes run. None while the API server cannot confirm it."""
        if not self.cache.current:
            return None
        now = clock()
        orphans = []
        since = {}
        for uid, processes in self._unowned().items():
            since[uid] = self._unowned_since.get(uid, now)
            wait = _SETTLE_SECONDS if uid in known_stuck else self._sampler.intervals.stuck_after_seconds
            if now - since[uid] >= wait:
                if pod := self.last_known(uid):
                    orphans.append(Orphan(uid, processes, pod.metadata.namespace, pod.metadata.name))
                else:
                    orphans.append(Orphan(uid, processes))
        if {orphan.pod_uid for orphan in orphans} - self._confirmed:
            # A watch can be silently dead, and would make an orphan of every new pod.
            existing = {
                pod["metadata"]["uid"] for pod in self._client.items(POD, None, True, fieldSelector=self._selector)
            }
            orphans = [orphan for orphan in orphans if orphan.pod_uid not in existing]
            since = {uid: at for uid, at in since.items() if uid not in existing}
        self._unowned_since = since
        self._confirmed = {orphan.pod_uid for orphan in orphans}
        return sorted(orphans, key=lambda orphan: orphan.pod_uid)
