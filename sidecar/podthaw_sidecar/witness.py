"""Takes evidence."""

import time

from podthaw.api.record import format_time
from podthaw.api.stuck import Evidence, new_id
from podthaw.kernel.state import StateReader
from podthaw.rules.evidence import compare
from podthaw_sidecar.context import Context
from podthaw_sidecar.kubelet import KubeletWatch
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.sampler import clock

_GAP_SECONDS = 1  # far longer than runc's brief freezes and ordinary disk waits
_VOUCH_SECONDS = 60


class Witness:
    def __init__(self, context: Context, pods: LocalPods, kubelet: KubeletWatch) -> None:
        self._context, self._pods, self._kubelet = context, pods, kubelet
        self._taken: dict[str, tuple[str, float]] = {}

    def observe(self, uids: set[str]) -> dict[str, Evidence]:
        """Two samples of each pod."""
        pods = {uid: self._pods.last_known(uid) for uid in uids}
        names = {uid: pod.container_names if pod else {} for uid, pod in pods.items()}
        cgroups = {uid: pod.cgroup_uid if pod else uid for uid, pod in pods.items()}
        targets, began = {cgroups[uid]: names[uid].keys() for uid in uids}, clock()
        before = StateReader(self._context.sampler.tree).read(targets)
        time.sleep(_GAP_SECONDS)
        after = StateReader(self._context.sampler.tree).read(targets)
        self._taken = {key: entry for key, entry in self._taken.items() if began - entry[1] < _VOUCH_SECONDS}
        found = {}
        for uid, cgroup in cgroups.items():
            evidence = found[uid] = compare(new_id(), before[cgroup], after[cgroup], names[uid])
            evidence.sampled_at = format_time(self._context.client.now())
            evidence.kubelet_waited_seconds = self._kubelet.waited_seconds(self._pods.deletion_seen.get(uid))
            self._taken[evidence.id] = uid, began
        return found

    def vouches_for(self, evidence_id: str, uid: str) -> bool:
        """Whether this process took that evidence of that pod a moment ago, by its own clock."""
        about, at = self._taken.get(evidence_id, ("", 0))
        return about == uid and clock() - at < _VOUCH_SECONDS
