"""LiftLimits: takes the CPU and memory limits off the pod's cgroups in which every task is already killed."""

import errno

from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import Member, detect_layout, find_pod
from podthaw.kernel.members import TaskLister
from podthaw.kernel.tree import LiveTree
from podthaw.rules.stuck.case import within
from podthaw.rules.stuck.roles import sandbox_pids
from podthaw.rules.text import count
from podthaw_sidecar.remediation.executor import Impossible, Permit, SingleStep
from podthaw_sidecar.remediation.release import write_kernel_file

_V2_LIMITS = {"cpu.max": b"max", "memory.max": b"max", "memory.high": b"max"}
# The limit with swap must never be below the one without.
_V1_LIMITS = {"cpu.cfs_quota_us": b"-1", "memory.memsw.limit_in_bytes": b"-1", "memory.limit_in_bytes": b"-1"}


class LiftLimits(SingleStep):
    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._layout = detect_layout(tree)
        self._cgroups = self._with_only_killed_tasks()
        if not self._cgroups:
            raise Impossible("A task in that cgroup has not been killed, or could not be read.")

    def _with_only_killed_tasks(self) -> list[Member]:
        """From the pod's own down to the target. The sandbox and the runtime's helpers, which only sleep, do not count."""
        tree, layout, permit = self.tree, self._layout, self.permit
        pod = find_pod(tree, layout, permit.pod_uid)
        processes = TaskLister(tree, layout).outside_containers(pod, set())
        if processes is None or not pod.whole:
            return []
        harmless = sandbox_pids(processes, permit.pod.container_names if permit.pod else ())
        harmless |= {p.pid for p in processes if p.status.kill_pending or p.status.state in "ZX"}
        reader = CgroupReader(DeadlineTree(tree), layout)
        unkilled = [m for m in pod.members if (pids := reader.members(m.path)) is None or set(pids) - harmless]
        return [
            member
            for member in pod.members
            if within(permit.offer.target, member.name) and not any(within(m.path, member.path) for m in unkilled)
        ]

    def _how_many(self) -> str:
        return count(len({member.name for member in self._cgroups}), "cgroup")

    def plan(self) -> str:
        return f"lift the CPU and memory limits of {self._how_many()}"

    def act(self) -> str:
        for member in self._cgroups:
            for file, unlimited in (_V2_LIMITS if self._layout.v2 else _V1_LIMITS).items():
                try:
                    write_kernel_file(f"{self.tree.prefix}{member.path}/{file}", unlimited)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENODEV):  # another controller's, or gone
                        raise
        return f"Lifted the CPU and memory limits of {self._how_many()}"


EXECUTOR = LiftLimits
