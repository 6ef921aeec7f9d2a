"""The pod objects of this node, and which cgroup belongs to which."""

import threading
from collections.abc import Callable

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod, pod_of
from podthaw.api.usage import Orphan
from podthaw.kube.client import Client
from podthaw.kube.mirror import Mirror
from podthaw_sidecar.sampler import Sampler, clock

_REMEMBERED = 256  # pods that are gone, in case their processes are not
_SETTLE_SECONDS = 3


class LocalPods:
    def __init__(self, client: Client, node: str, on_change: Callable[[Pod | None, Pod | None], None]) -> None:
        self._client, self._on_change, self._selector = client, on_change, f"spec.nodeName={node}"
        self._confirmed: set[str] = set()
        self.mirror = Mirror(client, POD, pod_of, self._changed, fieldSelector=self._selector)
        self.by_cgroup: dict[str, Pod] = {}
        self.deletion_seen: dict[str, float] = {}
        self._gone: dict[str, Pod] = {}
        self._unowned_since: dict[str, float] = {}
        self._lock = threading.Lock()

    def _changed(self, old: Pod | None, new: Pod | None) -> None:
        claims: dict[str, list[Pod]] = {}
        for pod in self.mirror.values():
            claims.setdefault(pod.cgroup_uid, []).append(pod)
        # Anyone can annotate a pod as a mirror, and must not be shown another pod's processes for it.
        owners = {uid: [pod for pod in pods if not pod.mirror] or pods for uid, pods in claims.items()}
        self.by_cgroup = {uid: pods[0] for uid, pods in owners.items() if len(pods) == 1}
        with self._lock:
            if new and new.deadline is not None:
                self.deletion_seen.setdefault(new.metadata.uid, clock())
            if old and new is None:
                self.deletion_seen.pop(old.metadata.uid, None)
                self._gone = dict([*self._gone.items(), (old.cgroup_uid, old)][-_REMEMBERED:])
        self._on_change(old, new)

    def last_known(self, uid: str) -> Pod | None:
        return self.mirror.get(uid) or self._gone.get(uid)

    def orphans(self, sampler: Sampler, known_stuck: set[str]) -> list[Orphan] | None:
        """Pods that are gone while their processes run. None while the API server cannot confirm it."""
        if not self.mirror.current:
            return None
        now, orphans, since = clock(), [], {}
        with sampler.lock:
            for uid in sampler.pods.keys() - self.by_cgroup.keys():
                tables, was = sampler.pods[uid].history.tables, self._gone.get(uid)
                # A static pod, whose UID is a hash, needs no object.
                if (
                    "-" not in uid
                    or (was and was.mirror)
                    or not tables
                    or not (count := sum(tables[-1].listed.values()))
                ):
                    continue
                since[uid] = self._unowned_since.get(uid, now)
                if now - since[uid] >= (
                    _SETTLE_SECONDS if uid in known_stuck else sampler.intervals.stuck_after_seconds
                ):
                    orphans.append(Orphan(uid, count, *((was.metadata.namespace, was.metadata.name) if was else ())))
        if {orphan.pod_uid for orphan in orphans} - self._confirmed:
            # A watch can be silently dead, and would make an orphan of every new pod.
            existing = {
                pod["metadata"]["uid"] for pod in self._client.items(POD, None, True, fieldSelector=self._selector)
            }
            orphans = [orphan for orphan in orphans if orphan.pod_uid not in existing]
            since = {uid: at for uid, at in since.items() if uid not in existing}
        self._unowned_since, self._confirmed = since, {orphan.pod_uid for orphan in orphans}
        return sorted(orphans, key=lambda orphan: orphan.pod_uid)
