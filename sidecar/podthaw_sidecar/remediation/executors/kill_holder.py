"""KillHolder: SIGKILL for a process that keeps one of the pod's mounts busy."""

from podthaw.kernel.holders import find_holders
from podthaw_sidecar.remediation.outsider import KillOutsider


class KillHolder(KillOutsider):
    def still_in_the_way(self) -> bool:
        mounts = [mount for mount in self.permit.evidence.mounts if mount.path == self.values["mount"]]
        return bool(find_holders(self.tree, mounts, among=[self.pid]).holders)


EXECUTOR = KillHolder
