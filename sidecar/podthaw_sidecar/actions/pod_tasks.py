"""The executors that act on a pod's own tasks and cgroups: Kill, KillAndThaw, KillOrphans, KillHook and LiftLimits.

Each reads the pod's tasks from the node again, since the lists in the evidence are cut short. None ever freezes a
cgroup, and they thaw a cgroup only after every task in it has been killed.
"""

import errno
import os
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from podthaw.api.evidence import RuntimeReply
from podthaw.api.stuck import Outcome
from podthaw.bundle.case import is_at_or_below
from podthaw.node import cri
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import MemberCgroup, PodCgroups, detect_layout, find_pod, find_pods, list_pod
from podthaw.node.parse import path_text
from podthaw.node.roles import exec_trees, is_monitor, sandbox_pids
from podthaw.node.runtime import CRI_TIMEOUT_SECONDS, read_runtime
from podthaw.node.teardown import TaskLister
from podthaw.node.threads import list_threads, read_waits
from podthaw.node.tree import DeadlineTree, LiveTree, node_root, write_kernel_file
from podthaw.node.waits import is_shim
from podthaw.remedy.model import HookTarget, LimitTarget
from podthaw.text import count, listing, short_id
from podthaw.usage.samples import TaskSample
from podthaw_sidecar.actions.executor import ActionResult, Executor, Impossible, Permit, RecordedAction, SingleStep
from podthaw_sidecar.actions.processes import process_is_alive, signal_if, status_of

_MAX_KILL_ROUNDS = 50
_PIDFDS_AT_ONCE = 128
_V2_LIMITS = {"cpu.max": b"max", "memory.max": b"max", "memory.high": b"max"}
# The limit with swap must never be below the one without.
_V1_LIMITS = {"cpu.cfs_quota_us": b"-1", "memory.memsw.limit_in_bytes": b"-1", "memory.limit_in_bytes": b"-1"}


class PodKiller:
    """Kills and thaws what is in the cgroups of one pod UID, and touches nothing else."""

    def __init__(self, tree: LiveTree, uid: str, spared: Collection[int] = ()) -> None:
        """`spared` are the runtime's own processes in the pod's cgroups."""
        self._tree = tree
        self._uid = uid
        self._spared = {0, 1, os.getpid(), *spared}
        self._layout = detect_layout(tree, every_hierarchy=True)
        self._reader = CgroupReader(DeadlineTree(tree), self._layout)
        self._roots = find_pods(tree, self._layout).roots.get(uid, [])
        self._may_use_cgroup_kill = self._layout.v2 and not spared
        self.problems: list[str] = []

    def _list(self) -> PodCgroups:
        return list_pod(self._tree, self._layout, self._uid, self._roots)

    def pids(self) -> set[int]:
        return {
            pid for member in self._list().members for pid in self._reader.members(member.path) or ()
        } - self._spared

    def survivors(self) -> set[int]:
        """The PIDs that are left, or if there are none, the threads. A process whose exit hangs is listed only by those."""
        if pids := self.pids():
            return pids
        spared = {tid for pid in self._spared - {0, 1, os.getpid()} for tid in list_threads(self._tree, pid)}
        listed = {tid for member in self._list().members for tid in self._reader.threads(member.path) or ()}
        return listed - spared - self._spared

    def all_visible(self) -> bool:
        """True if every cgroup could be listed, and none has a task outside our PID namespace, which shows as PID 0."""
        pod = self._list()
        for member in pod.members:
            pids = self._reader.members(member.path)
            if pids is None:
                if self._tree.is_dir(member.path):  # a cgroup that has gone hides nothing
                    return False
            elif 0 in pids:
                return False
        return pod.whole

    def frozen_cgroups(self) -> list[str]:
        mount = self._layout.mount_of("freezer")
        return [m.path for m in self._list().members if m.mount == mount and self._reader.freezer(m.path)[1]]

    def cgroup_name(self, path: str) -> str:
        return path_text(path.removeprefix(self._layout.mount_of("freezer") or ""))

    def _write(self, path: str, value: bytes) -> None:
        write_kernel_file(self._tree.prefix + path, value)

    def kill(self) -> set[int] | None:
        """Sends SIGKILL until no new task appears. Returns the PIDs, or None if some task may have been missed."""
        seen = self.pids()
        if self._may_use_cgroup_kill:
            for root in self._roots:
                with suppress(OSError):  # it needs Linux 5.14, and fails on threaded cgroups
                    self._write(f"{root.path}/cgroup.kill", b"1")
        for _ in range(_MAX_KILL_ROUNDS):
            listed = sorted(self.pids())
            for start in range(0, len(listed), _PIDFDS_AT_ONCE):
                self._signal(listed[start : start + _PIDFDS_AT_ONCE])
            seen.update(listed)
            if self.problems:
                return None
            if self.pids() <= set(listed):
                if self.all_visible():
                    return seen
                self.problems.append("some of the pod's tasks cannot be listed")
                return None
        self.problems.append("new tasks keep appearing")
        return None

    def _signal(self, pids: list[int]) -> None:
        try:
            signal_if(pids, self.pids)
        except OSError as error:
            self.problems.append(f"cannot signal by pidfd (Linux 5.3 or later): {error.strerror}")

    def thaw(self) -> list[str]:
        """Call it only once every task is killed, so that no thawed task runs user code again."""
        file, value = ("cgroup.freeze", b"0") if self._layout.v2 else ("freezer.state", b"THAWED")
        thawed = []
        for path in self.frozen_cgroups():
            try:
                self._write(f"{path}/{file}", value)
                thawed.append(self.cgroup_name(path))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENODEV):  # gone is as good as thawed
                    self.problems.append(
                        f"thawing {self.cgroup_name(path)} failed with {errno.errorcode.get(error.errno or 0)}"
                    )
        return thawed


class Kill(Executor):
    """SIGKILL for the pod's tasks, except its sandbox, which is the kubelet's to stop."""

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        uid = permit.pod_uid
        named = set(permit.pod.container_names if permit.pod else ())
        layout = detect_layout(tree, every_hierarchy=True)
        cgroups = find_pod(tree, layout, uid)
        others = TaskLister(tree, layout).outside_containers(cgroups, named)
        sandbox = sandbox_pids(others or [], named) | {task.pid for task in permit.evidence.tasks if task.sandbox}
        spared = [task.pid for task in others or () if task.pid in sandbox and self._spares(task)]
        self._killer = PodKiller(tree, uid, spared)
        if others is None:
            self._killer.problems.append("a process that may be the runtime's own could not be read")
        self._killed: set[int] | None = None

    def _spares(self, sandbox_process: TaskSample) -> bool:
        return True

    def plan(self) -> str:
        return f"kill {count(len(self._killer.pids()), 'process')}"

    def carry_out(self) -> None:
        if not self._killer.problems:
            self._killed = self._killer.kill()

    def _done(self) -> str:
        if self._killed is None:
            return "Did not kill every task, and thawed nothing"
        return f"Killed {count(len(self._killed), 'process')}"

    def verify(self, deadline: float) -> ActionResult:
        while (left := self._killer.survivors()) and time.monotonic() < deadline:
            time.sleep(0.1)
        remarks = list(self._killer.problems)
        if left:
            remarks.append(f"still there: PID {listing(map(str, sorted(left)), 5)}")
        outcome = Outcome.FAILED if left or self._killed is None else Outcome.SUCCEEDED
        return ActionResult(outcome, f"{self._done()}; {'; '.join(remarks) or 'no task is left'}.")

    @classmethod
    def resume(cls, tree: LiveTree, begun: RecordedAction) -> ActionResult:
        killer = PodKiller(tree, begun.pod_uid)
        if killer.survivors() or not killer.all_visible():
            return ActionResult(Outcome.INTERRUPTED, "The sidecar restarted before the pod's tasks were gone.")
        killer.thaw()  # with no task left, this is all that can remain to be done
        return ActionResult(Outcome.SUCCEEDED, "The sidecar restarted midway; no task is left.")


class KillAndThaw(Kill):
    """SIGKILL for the pod's tasks, and only then a thaw, so that none runs user code again."""

    _thawed: Sequence[str] = ()

    def _spares(self, sandbox_process: TaskSample) -> bool:
        """The sandbox is about to be thawed too, so only the runtime's own processes are spared."""
        return is_shim(sandbox_process.status.command)

    def plan(self) -> str:
        return f"{super().plan()} and thaw {listing(map(self._killer.cgroup_name, self._killer.frozen_cgroups()), 2)}"

    def carry_out(self) -> None:
        super().carry_out()
        if self._killed is not None:
            self._thawed = self._killer.thaw()

    def _done(self) -> str:
        killed = super()._done()
        return f"{killed} and thawed {listing(self._thawed, 2)}" if self._thawed else killed


def _is_static(tree: LiveTree, permit: Permit) -> bool | None:
    """Asks the runtime, since a manifest can give a static pod a UID like any other's. None if it does not answer."""
    root = node_root(tree.prefix)
    runtime = permit.evidence.runtime or read_runtime(root, permit.evidence.daemons).runtime
    if runtime is None:
        return False
    if runtime.socket and runtime.reply == RuntimeReply.ANSWERED:
        with suppress(OSError):
            sources = cri.sandboxes_of(root + runtime.socket.lstrip("/"), CRI_TIMEOUT_SECONDS, permit.pod_uid).values()
            return any(source not in (None, "api") for source in sources)
    return None


class KillOrphans(KillAndThaw):
    """As KillAndThaw, for processes whose pod is gone from the API."""

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        if permit.pod is None:
            is_static = _is_static(tree, permit)
            if is_static:
                raise Impossible("The runtime knows it as a static pod, which needs no object.")
            if is_static is None:
                raise Impossible(
                    "This sidecar never saw the pod, and the runtime cannot confirm that it is no static pod."
                )
        super().__init__(tree, permit)

    def plan(self) -> str:
        if self._killer.frozen_cgroups():
            return super().plan()
        return f"kill {count(len(self._killer.pids()), 'process')}"


class KillHook(SingleStep[HookTarget]):
    """SIGKILL for a hook's command and its children, and not for the application, which is owed its SIGTERM."""

    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._hook = f"the {self.target.hook} hook of container {self.target.container}"
        self._pids = self._find()
        if not self._pids:
            raise Impossible(f"No process of {self._hook} can be told from the application's.")

    def _find(self) -> set[int]:
        """The PIDs that exec started in the hook's container, and their descendants."""
        tree = self.tree
        names = self.permit.pod.container_names if self.permit.pod else {}
        layout = detect_layout(tree, every_hierarchy=True)
        cgroups = find_pod(tree, layout, self.permit.pod_uid)
        tasks = [
            task
            for task in TaskLister(tree, layout).outside_containers(cgroups, set()) or ()
            if (key := task.container_id) and (names.get(key) or short_id(key)) == self.target.container_on_node
        ]
        for task, (start_ticks, _, _) in zip(tasks, read_waits(DeadlineTree(tree), tasks), strict=True):
            task.start_ticks = start_ticks
        if len({task.container_id for task in tasks}) != 1:
            return set()
        workload = {task.pid for task in tasks if not is_monitor(task)}
        outside = {task.status.ppid for task in tasks} - workload
        return exec_trees(tasks, {pid: status for pid in outside if pid and (status := status_of(tree, pid))})

    def plan(self) -> str:
        return f"kill {count(len(self._pids), 'process')} of {self._hook}"

    def act(self) -> str:
        self._pids = signal_if(self._find(), self._find)
        if not self._pids:
            raise Impossible(f"Nothing is left of {self._hook}.")
        return f"Killed {count(len(self._pids), 'process')} of {self._hook}"

    def _effect_still_missing(self) -> str | None:
        left = [str(pid) for pid in sorted(self._pids) if process_is_alive(self.tree, pid)]
        return f"PID {listing(left, 5)} is still there" if left else None


class LiftLimits(SingleStep[LimitTarget]):
    """Takes the CPU and memory limits off the pod's cgroups in which every task is already killed."""

    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._layout = detect_layout(tree)
        self._cgroups = self._with_only_killed_tasks()
        if not self._cgroups:
            raise Impossible("A task in that cgroup has not been killed, or could not be read.")

    def _with_only_killed_tasks(self) -> list[MemberCgroup]:
        """The cgroups from the pod's own down to the target that hold no task without a SIGKILL.

        The sandbox and the runtime's helpers only sleep, and do not count.
        """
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
            if is_at_or_below(self.target.cgroup, member.name)
            and not any(is_at_or_below(m.path, member.path) for m in unkilled)
        ]

    def _how_many(self) -> str:
        return count(len({member.name for member in self._cgroups}), "cgroup")

    def plan(self) -> str:
        return f"lift the CPU and memory limits of {self._how_many()}"

    def act(self) -> str:
        limits = _V2_LIMITS if self._layout.v2 else _V1_LIMITS
        for member in self._cgroups:
            for file, unlimited in limits.items():
                try:
                    write_kernel_file(f"{self.tree.prefix}{member.path}/{file}", unlimited)
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ENODEV):  # the file is another controller's, or gone
                        raise
        return f"Lifted the CPU and memory limits of {self._how_many()}"
