"""Finds the threads of running pods that have waited too long in the kernel, and reads what they wait for.

The kernel keeps no list of such threads, and one can hide among hundreds that are well. So each reading

1. sweeps on through the pods' threads, with one read of `wchan` for each, up to a budget for the whole node. Pods with
   volumes have most of that budget. It skips a pod that has not run since its last sweep, and takes at once a pod that
   is under suspicion, and a process that the sampler has seen in state D;
2. reads again each thread that was waiting. One that has not been scheduled since is still in the same wait;
3. for a wait that has lasted, reads the stack, the file's mount, the suspended devices and the FUSE server.

`wchan` and `status` take no lock that a hung task holds. The files of step 3 do, so a pool reads them.
`explain.kernel_waits` then judges the result, by the same rule as for a terminating pod.
"""

import math
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.evidence import Sharing
from podthaw.api.stuck import Evidence, TaskEvidence
from podthaw.node import fuse, parse, waits
from podthaw.node.cgroups import CgroupReader
from podthaw.node.dead_mounts import DeadMountReader, MountsReading
from podthaw.node.discovery import PodCgroups, detect_layout, find_pods, list_pod
from podthaw.node.hung_mounts import HungMountReader
from podthaw.node.mount_tables import ContainerMount, NodeMounts, mounts_of_process
from podthaw.node.mounts import devices_on, suspended_devices
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import is_gone, read_status, read_waits
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.hangs import DeadMount, FuseServer, Hang, Hangs, MountFault, PodMount
from podthaw.usage.samples import TaskSample

# How many threads of the whole node one reading sweeps, by the kind of pod.
_THREADS_WITH_VOLUMES = 80
_THREADS_WITHOUT_VOLUMES = 20
_THREADS_OF_SUSPECTS = 2000
_SUSPECT_SWEEP_SECONDS = 120  # between two such sweeps of a pod that stays under suspicion
_MAX_THREADS = 20_000  # of one pod
_MAX_FOLLOWED = 16  # waiting threads of one pod
_DETAILS_SECONDS = 2
_FUSE_SEARCH_SECONDS = 300
_JITTER_SECONDS = 1
_RECORDING_PATIENCE_SECONDS = 10
# The system calls whose first argument is the descriptor that they wait for, as a stack names them.
_ON_A_DESCRIPTOR = re.compile(
    r"(?:ksys|__\w+?_sys)_(?:p?(?:read|write)(?:64|v2?)?|f(?:data)?sync|fallocate|ftruncate|getdents64|syncfs)$"
)


class _Waiting(NamedTuple):
    task: TaskSample
    since: float  # it has not been scheduled since then
    retrying_since: float  # each reading since then found it waiting for the same kind of server


class _Details(NamedTuple):
    task: TaskSample  # with its stack
    mounts: list[ContainerMount]  # those that it can be waiting for


class PodHints(NamedTuple):
    """What the sampler knows of a pod already."""

    cpu_ns: int | None = None
    is_suspect: bool = False
    blocked: tuple[tuple[int, str | None], ...] = ()  # the PID and container of each process that it saw in state D


_NO_HINTS = PodHints()


class _PodThreads:
    __slots__ = (
        "excused",
        "is_checked",
        "is_rushing",
        "missed_some",
        "rushed_at",
        "swept_at",
        "swept_for",
        "unswept",
        "waiting",
    )

    def __init__(self) -> None:
        self.unswept: list[tuple[int, int, str | None]] = []  # PID, TID and container
        self.swept_at = -math.inf
        self.is_rushing = False  # the sweep under way is its first, or one as a suspect
        self.rushed_at = -math.inf  # when it last finished a sweep as a suspect
        self.swept_for: tuple[int | None, int] | None = None  # its CPU time and number of cgroups, as that sweep began
        self.is_checked = False  # the last sweep that finished could read every thread
        self.missed_some = False  # in the sweep that is under way
        self.waiting: dict[int, _Waiting] = {}  # by TID
        self.excused: dict[int, int | None] = {}  # the context switches of each thread whose wait is by design

    def look_at(self, tree: Tree, pid: int, tid: int, container_id: str | None, now: float) -> bool:
        """Starts to follow the thread if it waits. False if it could not be read."""
        if tid in self.waiting:
            return True
        task, was_read = _waiting_thread(tree, pid, tid, container_id)
        is_excused = task is not None and tid in self.excused and self.excused[tid] == task.status.switches
        if task and not is_excused and len(self.waiting) < _MAX_FOLLOWED:
            self.waiting[tid] = _Waiting(task, now, now)
        return was_read


def _list_threads(cgroups: CgroupReader, pod: PodCgroups) -> list[tuple[int, int, str | None]] | None:
    threads: list[tuple[int, int, str | None]] = []
    for member in pod.members:
        if member.mount != pod.members[0].mount:
            continue
        pids = cgroups.members(member.path)
        if pids is None and cgroups.tree.is_dir(member.path):
            return None
        for pid in pids or ():
            if not pid or len(threads) >= _MAX_THREADS:  # a PID outside our namespace is listed as 0
                return None
            names = cgroups.tree.first_names(f"proc/{pid}/task", _MAX_THREADS) or [str(pid)]
            threads += [(pid, int(name), member.container_id) for name in names if name.isascii() and name.isdigit()]
    return threads if pod.whole else None


def _waiting_thread(tree: Tree, pid: int, tid: int, container_id: str | None) -> tuple[TaskSample | None, bool]:
    """The thread, if it is in a wait that can be a hang; and whether it could be read."""
    data = tree.read(f"proc/{pid}/task/{tid}/wchan")
    if data and data.startswith(waits.ORDINARY_WAITS):
        return None, True
    status = read_status(tree, pid, tid)
    if status is None:
        return None, tree.is_live and (is_gone(tree, pid) or not tree.is_dir(f"proc/{pid}/task/{tid}"))
    wchan = parse.wchan(data)
    if status.state == "D" or (status.state == "S" and waits.server_wait(wchan, ())):
        return TaskSample(pid, tid, status, container_id=container_id, wchan=wchan), status.switches is not None
    return None, data is not None


def _open_file(tree: Tree, task: TaskSample) -> str | None:
    """The file that the thread waits for. `syscall` has the call's number and arguments: `74 0x3 0x0 0x1 …`."""
    if not (tree.is_live and any(map(_ON_A_DESCRIPTOR.match, task.stack))):
        return None
    call = re.match(rb"\d+ 0x([0-9a-f]{1,8}) ", tree.glance(f"proc/{task.pid}/task/{task.tid}/syscall") or b"")
    try:
        return call and parse.path_text(os.readlink(f"{tree.prefix}proc/{task.pid}/fd/{int(call[1], 16)}"))
    except OSError:
        return None


def _read_details(tree: Tree, tasks: list[TaskSample]) -> list[_Details]:
    """Of threads of one process. These reads can hang."""
    tasks = [replace(task) for task in tasks]
    mounts = mounts_of_process(tree, tasks[0].pid, tasks[0].tid) or []
    details = []
    for task, (_, _, stack) in zip(tasks, read_waits(tree, tasks), strict=True):
        task.stack = stack
        possible = mounts
        if (path := _open_file(tree, task)) and path.startswith("/"):
            above = [seen for seen in mounts if f"{path}/".startswith(f"{seen.mount.path.rstrip('/')}/")]
            possible = sorted(above, key=lambda seen: len(seen.mount.path))[-1:]
        details.append(_Details(task, possible))
    return details


def _suspended_below(tree: Tree, mounts: list[PodMount]) -> list[str]:
    """Any other suspended device is not to blame, and its name can be another tenant's."""
    devices = {mount.on_node.device for mount in mounts}
    names = {mount.on_node.source.rpartition("/")[2] for mount in mounts}
    return [name for name in suspended_devices(tree) if name in names or devices & devices_on(tree, name)][:8]


def _as_evidence(task: TaskSample) -> TaskEvidence:
    return TaskEvidence(
        task.pid,
        task.tid,
        clip(task.status.command, 64),
        task.status.state,
        task.wchan,
        list(task.stack),
        steady=True,
        ran=False,
        core_dumping=task.status.core_dumping,
        modules=list(task.modules[:8]),
    )


class HangReader:
    """Use it from one thread, for every sample of one node. `is_thorough` is for a recording, and skips nothing."""

    def __init__(self, is_thorough: bool = False) -> None:
        self._is_thorough = is_thorough
        self._pool = DeadlinePool(8)
        self._threads: dict[str, _PodThreads] = {}
        self._dead_mounts = DeadMountReader()
        self._hung_mounts = HungMountReader()
        self._fuse_servers: dict[str, tuple[float, FuseServer | None]] = {}  # by device, with the time of the search

    def read_recording(self, tree: Tree) -> dict[str, Hangs]:
        """The next sample of a recording that is being made or replayed."""
        layout = detect_layout(tree)
        pods = {uid: list_pod(tree, layout, uid, roots) for uid, roots in find_pods(tree, layout).roots.items()}
        now = parse.uptime(tree.read("proc/uptime")) or 0.0
        return self.read(CgroupReader(tree, layout), pods, {}, now, _RECORDING_PATIENCE_SECONDS)

    def read(
        self,
        cgroups: CgroupReader,
        pods: Mapping[str, PodCgroups],
        hints: Mapping[str, PodHints],
        now: float,
        patience: float,
    ) -> dict[str, Hangs]:
        """By the pod's UID. `patience` is how many seconds a wait must last."""
        tree = cgroups.tree
        node = NodeMounts(tree)
        mounts = self._dead_mounts.read(cgroups, node, pods, now, patience - _JITTER_SECONDS)
        empty = [uid for uid, pod in pods.items() if not pod.containers]
        hung_mounts = self._hung_mounts.read(tree, node, empty, now, patience, at_once=self._is_thorough)
        self._threads = {uid: self._threads.get(uid) or _PodThreads() for uid in pods}
        for threads in self._threads.values():
            if threads.waiting:
                self._follow(tree, threads, now)
        self._sweep_all(cgroups, pods, hints, mounts, now)
        self._fuse_servers = {
            d: found for d, found in self._fuse_servers.items() if now - found[0] < _FUSE_SEARCH_SECONDS
        }
        readings = {}
        for uid, threads in self._threads.items():
            dead = mounts[uid].dead
            hang = self._hang(tree, node, uid, dead, now, patience) if threads.waiting else None
            at = now if hang or dead or uid in hung_mounts else 0
            # One sample of a recording cannot tell whether a thread stays in its wait.
            is_open = self._is_thorough and any(waiting.since == now for waiting in threads.waiting.values())
            threads_checked = threads.is_checked and not is_open
            readings[uid] = Hangs(at, hang, hung_mounts.get(uid), tuple(dead), threads_checked, mounts[uid].is_checked)
        return readings

    def _follow(self, tree: Tree, threads: _PodThreads, now: float) -> None:
        still_waiting = {}
        for tid, before in threads.waiting.items():
            was = before.task
            task, _ = _waiting_thread(tree, was.pid, tid, was.container_id)
            if task is None:
                continue
            server = waits.server_wait(task.wchan, ())
            if task.status.switches is not None and task.status.switches == was.status.switches:
                still_waiting[tid] = before._replace(task=task)
            elif server and server is waits.server_wait(was.wchan, ()):
                still_waiting[tid] = _Waiting(task, now, before.retrying_since)
            else:
                still_waiting[tid] = _Waiting(task, now, now)
        # Busy threads must leave room for one that the sweep has yet to find.
        longest_first = sorted(still_waiting.items(), key=lambda entry: entry[1].retrying_since)
        threads.waiting = dict(longest_first[: _MAX_FOLLOWED // 2])

    def _sweep_all(
        self,
        cgroups: CgroupReader,
        pods: Mapping[str, PodCgroups],
        hints: Mapping[str, PodHints],
        mounts: Mapping[str, MountsReading],
        now: float,
    ) -> None:
        for_suspects, with_volumes, without = _THREADS_OF_SUSPECTS, _THREADS_WITH_VOLUMES, _THREADS_WITHOUT_VOLUMES
        for uid, threads in sorted(self._threads.items(), key=lambda entry: entry[1].swept_at):
            pod, hint, own = pods[uid], hints.get(uid, _NO_HINTS), mounts[uid]
            state = hint.cpu_ns, len(pod.members)
            has_not_run = hint.cpu_ns is not None and state == threads.swept_for
            if has_not_run and threads.is_checked and not threads.unswept:
                continue
            for pid, container_id in hint.blocked[:_MAX_FOLLOWED]:
                threads.look_at(cgroups.tree, pid, pid, container_id, now)
            is_suspect = hint.is_suspect or bool(own.dead) or own.has_waiting_requests
            is_due = is_suspect and now - threads.rushed_at >= _SUSPECT_SWEEP_SECONDS
            is_rushed = is_due or threads.is_rushing or threads.swept_for is None
            if self._is_thorough:
                self._sweep(cgroups, pod, state, _MAX_THREADS, now)
            elif is_rushed and for_suspects > 0:
                if not threads.is_rushing:  # the threads that a slow sweep has passed can have hung since
                    threads.unswept = []
                for_suspects -= self._sweep(cgroups, pod, state, for_suspects, now)
                threads.is_rushing = bool(threads.unswept)
                if is_suspect and not threads.is_rushing:
                    threads.rushed_at = now
            elif own.has_volumes and with_volumes > 0:
                with_volumes -= self._sweep(cgroups, pod, state, with_volumes, now)
            elif not own.has_volumes and without > 0:
                without -= self._sweep(cgroups, pod, state, without, now)

    def _sweep(
        self, cgroups: CgroupReader, pod: PodCgroups, state: tuple[int | None, int], budget: int, now: float
    ) -> int:
        """Goes on from where the pod's sweep stopped, or starts the next. Returns the number of reads spent."""
        threads = self._threads[pod.uid]
        threads.swept_at = now
        spent = 0
        if not threads.unswept:
            threads.swept_for = state
            threads.missed_some = False
            listed = _list_threads(cgroups, pod)
            if listed is None:
                threads.is_checked = False
                return _THREADS_WITHOUT_VOLUMES
            threads.unswept = listed
            if threads.excused:
                threads.excused = {tid: threads.excused[tid] for _, tid, _ in listed if tid in threads.excused}
            spent = len(pod.containers) + len({pid for pid, _, _ in listed})
        chosen, threads.unswept = threads.unswept[:budget], threads.unswept[budget:]
        for pid, tid, container_id in chosen:
            threads.missed_some |= not threads.look_at(cgroups.tree, pid, tid, container_id, now)
        if not threads.unswept:
            threads.is_checked = not threads.missed_some
        return spent + len(chosen)

    def _hang(
        self, tree: Tree, node: NodeMounts, uid: str, dead: list[DeadMount], now: float, patience: float
    ) -> Hang | None:
        threads = self._threads[uid]
        # A thread that wakes to retry looks like one that a slow server keeps busy, unless the server is known to be dead.
        silent_types = [found.mount.on_node.type for found in dead if found.fault is MountFault.UNANSWERED]
        since_by_tid = {}
        for tid, waiting in threads.waiting.items():
            server = waits.server_wait(waiting.task.wchan, ())
            is_retrying = server is not None and any(kind.startswith(server.filesystems) for kind in silent_types)
            since_by_tid[tid] = waiting.retrying_since if is_retrying else waiting.since
        lasting = [tid for tid, since in since_by_tid.items() if now - since >= patience - _JITTER_SECONDS]
        is_brief = self._is_thorough and not lasting
        if is_brief:
            lasting = [tid for tid, since in since_by_tid.items() if since < now or tree.is_live]
        details = self._details(tree, [threads.waiting[tid].task for tid in lasting])
        for task, _ in details:
            if waits.is_by_design(task.wchan, task.stack):
                threads.excused[task.tid] = task.status.switches
                del threads.waiting[task.tid]
                threads.swept_for = (None, 0)  # it may have taken the place of a thread that does hang
        details = [found for found in details if found.task.tid in threads.waiting]
        if not details:
            return None
        mounts = self._pod_mounts(node, uid, details)
        tasks = [found.task for found in details]
        suspended = _suspended_below(tree, mounts)
        sharing = [Sharing(m.on_node.device, None, fuse.waiting_requests(tree, m.on_node)) for m in mounts]
        sharing += [Sharing(name) for name in suspended]
        evidence = Evidence(
            "",
            complete=False,
            tasks=list(map(_as_evidence, tasks)),
            mounts=[mount.on_node for mount in mounts],
            suspended_devices=suspended,
            sharing=sharing,
        )
        leaders = {task.pid: read_status(tree, task.pid, task.pid) for task in tasks}
        return Hang(
            min(since_by_tid[task.tid] for task in tasks),
            evidence,
            mounts,
            {task.tid: task.container_id for task in tasks},
            {pid: clip(status.command, 64) for pid, status in leaders.items() if status},
            None if self._is_thorough else self._fuse_server(tree, evidence, now),
            is_brief,
        )

    def _details(self, tree: Tree, tasks: list[TaskSample]) -> list[_Details]:
        """A thread whose stack cannot be read in time is still told, by its wchan."""
        by_pid: dict[int, list[TaskSample]] = {}
        for task in tasks:
            by_pid.setdefault(task.pid, []).append(task)
        jobs = {pid: partial(_read_details, tree, own) for pid, own in by_pid.items()}
        results = self._pool.run(jobs, _DETAILS_SECONDS) if tree.is_live else {pid: job() for pid, job in jobs.items()}
        return [found for pid, own in by_pid.items() for found in results.get(pid) or [_Details(t, []) for t in own]]

    def _pod_mounts(self, node: NodeMounts, uid: str, details: list[_Details]) -> list[PodMount]:
        """One for each filesystem. The runtime's init has the node's mounts, and no path in a container yet."""
        mounts: dict[str, PodMount] = {}
        for task, possible in details:
            if waits.is_runtime_init(task.status.command):
                on_node = [*node.volumes_of(uid), *(seen.mount for seen in possible)]
                mounts = {mount.device: node.describe(uid, mount, None) for mount in reversed(on_node)} | mounts
            else:
                mounts = {
                    s.mount.device: node.describe(uid, s.mount, s.mount.path) for s in reversed(possible)
                } | mounts
        return list(mounts.values())

    def _fuse_server(self, tree: Tree, evidence: Evidence, now: float) -> FuseServer | None:
        """Of the one FUSE mount that has requests waiting. The search is dear, so its result is cached."""
        busy = {entry.device for entry in evidence.sharing if entry.waiting_requests}
        mounts = [mount for mount in evidence.mounts if mount.device in busy]
        if len(mounts) != 1:
            return None
        if mounts[0].device not in self._fuse_servers:
            self._fuse_servers[mounts[0].device] = now, fuse.find_server(tree, mounts[0])
        _, server = self._fuse_servers[mounts[0].device]
        status = server and read_status(tree, server.pid, server.pid)
        return replace(server, state=status.state) if server and status else None
