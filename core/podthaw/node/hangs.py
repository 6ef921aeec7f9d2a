"""Finds the threads of running pods that have waited too long in the kernel, and reads what they wait for.

The kernel keeps no list of such threads, and one can hide among hundreds that are well. So each reading

1. sweeps on through the pods' threads, with one read of `wchan` for each, up to a budget for the whole node. Pods with
   volumes have most of that budget. It skips a pod that has not run since its last sweep, and takes at once a pod that
   is under suspicion, and a process that the sampler has seen in state D;
2. reads again each thread that was waiting. One that has not been scheduled since is still in the same wait;
3. for a wait that has lasted, has `hang_details` read the stack, the file's mount, the suspended devices and the FUSE server.

A capture is too short to see a wait last. So in step 2 it also asks the scheduler when the thread last ran.

`wchan` and `status` take no lock that a hung task holds.
`explain.kernel_waits` then judges the result, by the same rule as for a terminating pod.
"""

import math
import time
from collections.abc import Mapping
from typing import NamedTuple

from podthaw.node import parse, waits
from podthaw.node.cgroups import CgroupReader
from podthaw.node.dead_mounts import DeadMountReader, MountsReading
from podthaw.node.discovery import PodCgroups, detect_layout, find_pods, list_pod
from podthaw.node.hang_details import HangDetails
from podthaw.node.hung_mounts import HungMountReader
from podthaw.node.last_run import seconds_asleep
from podthaw.node.mount_tables import NodeMounts
from podthaw.node.threads import is_gone, read_status
from podthaw.node.tree import Tree, uptime_of
from podthaw.usage.hangs import DeadMount, Hang, Hangs, MountFault
from podthaw.usage.samples import TaskSample

# How many threads of the whole node one reading sweeps, by the kind of pod.
_THREADS_WITH_VOLUMES = 80
_THREADS_WITHOUT_VOLUMES = 20
_THREADS_OF_SUSPECTS = 2000
_SUSPECT_SWEEP_SECONDS = 120  # between two such sweeps of a pod that stays under suspicion
_MAX_THREADS = 20_000  # of one pod
_MAX_FOLLOWED = 16  # waiting threads of one pod
_JITTER_SECONDS = 1
_RECORDING_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.25


class _Waiting(NamedTuple):
    task: TaskSample
    since: float  # it has not been scheduled since then
    retrying_since: float  # each reading since then found it waiting for the same kind of server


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


def _has_not_run(tree: Tree, task: TaskSample) -> bool:
    status = read_status(tree, task.pid, task.tid)
    return status is not None and status.switches is not None and status.switches == task.status.switches


class HangReader:
    """Use it from one thread, for every sample of one node. `is_thorough` is for a recording, and skips nothing."""

    def __init__(self, is_thorough: bool = False) -> None:
        self._is_thorough = is_thorough
        self._details = HangDetails()
        self._threads: dict[str, _PodThreads] = {}
        self._dead_mounts = DeadMountReader()
        self._hung_mounts = HungMountReader()
        self._read_at = 0.0

    def read_recording(self, tree: Tree) -> dict[str, Hangs]:
        """The next sample of a recording that is being made or replayed."""
        layout = detect_layout(tree)
        pods = {uid: list_pod(tree, layout, uid, roots) for uid, roots in find_pods(tree, layout).roots.items()}
        self._read_at = now = uptime_of(tree)
        return self.read(CgroupReader(tree, layout), pods, {}, now, _RECORDING_PATIENCE_SECONDS)

    def wait_for_a_hang(self, live: Tree) -> bool:
        """After a capture's last sample, follows each wait that has lasted, though not for long enough to be a hang.

        True once one is long enough, so that another sample would show it. False as soon as all have ended.
        """
        enough = _RECORDING_PATIENCE_SECONDS - _JITTER_SECONDS
        young: list[_Waiting] = []
        for threads in list(self._threads.values()):
            waits_of_pod = list(threads.waiting.values())
            if all(self._read_at - waiting.since < enough for waiting in waits_of_pod):
                young += [waiting for waiting in waits_of_pod if self._read_at - waiting.since >= _JITTER_SECONDS]
        deadline = time.monotonic() + enough
        while young := [waiting for waiting in young if _has_not_run(live, waiting.task)]:
            now = uptime_of(live)
            if all(now - waiting.since >= enough for waiting in young) or time.monotonic() > deadline:
                return True
            time.sleep(_POLL_SECONDS)
        return False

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
                asleep = seconds_asleep(tree, was.pid, tid) if self._is_thorough else None
                since = min(before.since, max(0, now - (asleep or 0)))
                still_waiting[tid] = _Waiting(task, since, min(since, before.retrying_since))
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
        details = self._details.read(tree, [threads.waiting[tid].task for tid in lasting])
        for task, _ in details:
            if waits.is_by_design(task.wchan, task.stack):
                threads.excused[task.tid] = task.status.switches
                del threads.waiting[task.tid]
                threads.swept_for = (None, 0)  # it may have taken the place of a thread that does hang
        details = [found for found in details if found.task.tid in threads.waiting]
        if not details:
            return None
        since = min(since_by_tid[task.tid] for task, _ in details)
        return self._details.describe(tree, node, uid, details, since, is_brief, now)
