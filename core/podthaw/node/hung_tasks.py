"""Checks whether the tasks that the kernel has reported as hung still hang, and for what they wait."""

import re
import time
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from podthaw.node import parse
from podthaw.node.block_devices import devices_under, mapped_name
from podthaw.node.mount_tables import NodeMounts, mounts_of_process
from podthaw.node.mounts import suspended_devices
from podthaw.node.threads import list_threads, read_status, unit_or_pod_of
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.node.waits import wait_of
from podthaw.usage.kernel import HungTask
from podthaw.usage.kernel_log import KernelReport, KernelReports, Kind
from podthaw.usage.samples import Status

_MAX_SEARCHED_THREADS = 5000
_MAX_STACK = 24
_CONFIRM_SECONDS = 10
_CAPTURE_PAUSE_SECONDS = 1


def is_named(command: str, logged: str | None) -> bool:
    """The log escapes a byte as \\xNN, and leaves out the job that /proc adds to a worker's name, as in kworker/u4:2+flush."""
    if logged is None:
        return False
    name = parse.text(re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes.fromhex(match[1].decode()), logged.encode()))
    return command == name or ((len(name) == 15 or name.startswith("kworker/")) and command.startswith(name))


def detector_problem(tree: Tree) -> str | None:
    """Why the kernel would not report a task that hangs. By default it reports ten in a boot, and then no more."""
    if not parse.number(tree.read("proc/sys/kernel/hung_task_timeout_secs")):
        return "this kernel does not look for hung tasks"
    if parse.number(tree.read("proc/sys/kernel/hung_task_warnings")) == 0:
        return "the kernel has used up its reports of hung tasks; `sysctl kernel.hung_task_warnings=-1` lifts the limit"
    return None


def _blocked_threads(tree: Tree) -> Iterator[tuple[int, Status]]:
    threads = ((pid, tid) for pid in tree.pids() for tid in list_threads(tree, pid))
    for pid, tid in islice(threads, _MAX_SEARCHED_THREADS):
        if (status := read_status(tree, pid, tid)) and status.state == "D":
            yield tid, status


def _describe(tree: Tree, report: KernelReport, tid: int, status: Status) -> HungTask:
    pid = status.pid or tid
    unit, uid = unit_or_pod_of(tree, pid)
    patient = DeadlineTree(tree)
    stack = parse.stack(patient.read(f"proc/{tid}/stack")) or parse.stack(patient.read(f"proc/{tid}/wchan"))
    task = HungTask(replace(report, command=status.command, pid=tid, pod_uid=uid, unit=unit), stack[:_MAX_STACK])
    wait = wait_of(None, task.stack)
    if uid is None or wait is None:
        return task
    seen = mounts_of_process(tree, pid, tid) or []
    fitting = {m.mount.device: m.mount for m in seen if not m.is_nested and m.mount.type.startswith(wait.filesystems)}
    if len(fitting) == 1:
        [mount] = fitting.values()
        task.mount = NodeMounts(tree).describe(uid, mount, mount.path)
        names = {mapped_name(tree, name) for name in devices_under(tree, mount.device, mount.source)}
        task.suspended_devices = [name for name in suspended_devices(tree) if name in names]
    return task


class _Watched:
    def __init__(self, tid: int, status: Status, now: float) -> None:
        self.tid = tid
        self.status = status
        self.since = now
        self.task: HungTask | None = None

    def still_hangs(self, tree: Tree) -> bool:
        status = read_status(tree, self.tid, self.tid)
        return status is not None and status.state == "D" and status.switches == self.status.switches


class HungTaskReader:
    """A line can be weeks old, and its task in some brief wait by chance. So the task must be seen not to run."""

    def __init__(self) -> None:
        self._watched: dict[str, _Watched] = {}  # by the PID in the log

    def read(
        self, tree: Tree, reports: KernelReports, now: float, shares_the_kernel: bool, thorough: bool
    ) -> list[HungTask]:
        reported = reports.of(Kind.HUNG_TASK)
        self._watched = {r.about: self._watched[r.about] for r in reported if r.about in self._watched}
        self._watch(tree, [r for r in reported if r.about not in self._watched], now, shares_the_kernel)
        if thorough and self._watched:
            time.sleep(_CAPTURE_PAUSE_SECONDS)
        tasks = []
        for report in reported:
            watched = self._watched.get(report.about)
            if watched is None or not watched.still_hangs(tree):
                self._watched.pop(report.about, None)
                reports.forget(report)
            elif thorough or now - watched.since >= _CONFIRM_SECONDS:
                watched.task = watched.task or _describe(tree, report, watched.tid, watched.status)
                tasks.append(watched.task)
        return tasks

    def _watch(self, tree: Tree, new: list[KernelReport], now: float, shares_the_kernel: bool) -> None:
        if not new:
            return
        if shares_the_kernel:  # the log's PIDs are not ours, so only the name tells
            blocked = dict(_blocked_threads(tree))
        else:
            blocked = {r.pid: s for r in new if r.pid and (s := read_status(tree, r.pid, r.pid)) and s.state == "D"}
        for watched in self._watched.values():
            blocked.pop(watched.tid, None)
        for report in new:
            for tid, status in blocked.items():
                if (shares_the_kernel or tid == report.pid) and is_named(status.command, report.command):
                    self._watched[report.about] = _Watched(tid, blocked.pop(tid), now)
                    break
