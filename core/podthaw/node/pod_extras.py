"""Reads what a pod's cgroups do not tell: its network traffic, its sockets, its tmpfs mounts, and what its threads wait for.

All of it is read through one of the pod's processes, and only at a thorough read of its process table.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import NamedTuple

import psutil

from podthaw.node import parse
from podthaw.node.mounts import can_be_reached, pod_mounts
from podthaw.node.socket_reader import SocketReader
from podthaw.node.threads import list_threads
from podthaw.node.tree import Tree
from podthaw.node.waits import is_shim
from podthaw.text import clip
from podthaw.usage.samples import (
    CgroupSample,
    IoWaits,
    Mount,
    NetworkSample,
    PodExtras,
    ProcessTable,
    Stat,
    TmpfsSample,
)

Guard = Callable[[int], AbstractContextManager[object]]  # notes whose files are being read, in case they hang

# Parts of a wchan, such as io_cqring_wait, or __do_sys_io_uring_enter where the wait was inlined.
_IO_URING_WAITS = ("io_cqring_", "io_uring_enter")
_MAX_BACKOFF = 32  # readings between two searches of a pod that waits, but not in io_uring
_STATE_SHARE = 8  # states are read at every reading, so they get only this fraction of the budget

_MIN_TMPFS_BYTES = 1 << 20
_MAX_MOUNT_TABLES = 8
_MAX_TMPFS = 32
_MAX_THREADS = 64
_NOTABLE_IO_SHARE = 0.09  # just below the smallest share that `describe` mentions


class IoWaitReader:
    """Finds out whether a pod's I/O pressure can be believed.

    From Linux 6.5, and in stable kernels that took the change, a thread that waits in io_uring with a request pending is
    marked in_iowait, even if that request is for a quiet socket. The pressure file then shows 100% for an idle server.
    Such a thread sleeps in state S, while one that waits for a disk outside io_uring is in state D.

    Each call reads at most `budget` threads, and the next goes on with the others.
    """

    def __init__(self, tree: Tree, budget: int) -> None:
        self._tree = tree
        self._budget = budget
        # The process that was seen in io_uring. It is remembered, since a busy one is seldom caught there.
        self._user: Stat | None = None
        self._unread: list[tuple[int, int]] = []  # PID and TID
        self._blocked: list[tuple[int, int]] = []  # the thread that was last in state D
        self._backoff = 0  # doubles with each search that finds nothing
        self._skips_left = 0  # calls until the next search

    def read(self, table: ProcessTable, under_pressure: bool, guard: Guard) -> IoWaits | None:
        if self._user and table.complete:
            same_pid = table.processes.get(self._user.pid)
            if same_pid is None or same_pid.stat.start_ticks != self._user.start_ticks:
                self._user = None
                self._backoff = self._skips_left = 0
        if not under_pressure:
            return IoWaits(io_uring=True) if self._user else None
        if self._user is None:
            self._search(table, guard)
        if self._user is None:
            return IoWaits(io_uring=False, is_searching=bool(self._unread))
        return IoWaits(io_uring=True, blocked=self._blocked_thread(table, guard))

    def _next_threads(self, table: ProcessTable, limit: int, guard: Guard) -> list[tuple[int, int]]:
        if not self._unread:
            for pid, process in table.processes.items():
                with guard(pid):
                    tids = list_threads(self._tree, pid) if process.stat.threads > 1 else [pid]
                self._unread += [(pid, tid) for tid in tids]
        chosen, self._unread = self._unread[:limit], self._unread[limit:]
        return [(pid, tid) for pid, tid in chosen if pid in table.processes]

    def _search(self, table: ProcessTable, guard: Guard) -> None:
        if self._skips_left > 0:
            self._skips_left -= 1
            return
        for pid, tid in self._next_threads(table, self._budget, guard):
            with guard(pid):
                wchan = parse.wchan(self._tree.read(f"proc/{pid}/task/{tid}/wchan")) or ""
            if any(part in wchan for part in _IO_URING_WAITS):
                self._user = table.processes[pid].stat
                self._unread = []
                return
        if not self._unread:
            self._skips_left = self._backoff // 2
            self._backoff = min(2 * _MAX_BACKOFF, 2 * self._backoff or 1)

    def _blocked_thread(self, table: ProcessTable, guard: Guard) -> Stat | None:
        before = [(pid, tid) for pid, tid in self._blocked if pid in table.processes]
        self._blocked = []
        for pid, tid in before + self._next_threads(table, self._budget // _STATE_SHARE, guard):
            with guard(pid):
                stat = parse.stat(self._tree.read(f"proc/{pid}/task/{tid}/stat"), self._tree.page_size)
            if stat and stat.state == "D":
                self._blocked = [(pid, tid)]
                return stat
        return None


class WantedExtras(NamedTuple):
    """What the pod's latest cgroup sample makes worth reading."""

    shmem_bytes: int | None = None
    run_queue: bool = False
    io_waits: bool = False

    @classmethod
    def after(cls, sample: CgroupSample, node_is_crowded: bool = True, io_share: float | None = None) -> "WantedExtras":
        """`io_share` is the recent share of the time under I/O pressure. Without it, any pressure so far counts."""
        io_waits = bool(sample.io_stall_us) if io_share is None else io_share >= _NOTABLE_IO_SHARE
        return cls(sample.shmem_bytes, node_is_crowded and sample.cpu_stall_us is None, io_waits)


def _disk_usage(path: str) -> bytes:
    usage = psutil.disk_usage(path)
    return b"used %d\nsize %d\n" % (usage.used, usage.total)


class ExtrasReader:
    def __init__(self, tree: Tree, budget: int, one_off: bool = False) -> None:
        self._tree = tree
        self._one_off = one_off
        self._sockets = SocketReader(tree, one_off)
        self._snmp: bytes | None = None
        self._io_waits = IoWaitReader(tree, budget)
        self._tmpfs: tuple[TmpfsSample, ...] = ()
        self._tmpfs_for: tuple[int, list[int]] | None = None  # the shared memory and the PIDs that it was read for
        self._nodes_namespace: bytes | None = None
        self._traffic: NetworkSample | None = None
        self._traffic_for: tuple[bytes, bytes | None] | None = None  # the namespace and its devices' counters

    def read(self, table: ProcessTable, wanted: WantedExtras, guard: Guard) -> PodExtras:
        # CRI-O can put conmon in the pod's cgroup. It is the oldest process there, and has the node's namespaces.
        own = [p for p in table.processes.values() if p.container_id or not is_shim(p.stat.command)]
        alive = [process for process in own if process.stat.state != "Z"]
        # A later process may have made namespaces of its own.
        alive.sort(key=lambda process: (process.stat.start_ticks, not process.is_infra))
        firsts = {p.container_id: p.stat.pid for p in reversed(alive) if not p.is_infra}
        extras = PodExtras(table.at)
        if alive:
            with guard(alive[0].stat.pid):
                extras.network = self._network(alive[0].stat.pid)
        if extras.network:
            extras.sockets = self._sockets.read(table.at, alive[0].stat.pid, self._snmp, alive, guard)
        if wanted.shmem_bytes is not None and table.listed:
            extras.tmpfs = self._tmpfs_mounts(list(firsts.values())[:_MAX_MOUNT_TABLES], wanted.shmem_bytes, guard)
        if wanted.run_queue:
            extras.run_delays_ns = self._run_delays(table, guard)
        extras.io_waits = self._io_waits.read(table, wanted.io_waits, guard)
        return extras

    def _namespace(self, pid: int) -> bytes | None:
        path = f"proc/{pid}/ns/net"
        return self._tree.measure(f"{path}-link", lambda: os.fsencode(os.readlink(self._tree.prefix + path)))

    def _network(self, pid: int) -> NetworkSample | None:
        """None for a pod on the host's network, whose counters would be the node's."""
        own = self._namespace(pid)
        self._nodes_namespace = self._nodes_namespace or self._namespace(1)
        if own is None or self._nodes_namespace in (None, own):
            return None
        if self._traffic_for and self._traffic_for[0] != own:  # a new sandbox, whose counters start again
            self._sockets = SocketReader(self._tree, self._one_off)
        devices = self._tree.read(f"proc/{pid}/net/dev", whole=True)
        if (own, devices) != self._traffic_for or self._traffic is None:  # with no packet there is no retransmit
            self._snmp = self._tree.read(f"proc/{pid}/net/snmp", whole=True)
            self._traffic = parse.network(devices, self._snmp)
            self._traffic_for = own, devices
        return self._traffic

    def _tmpfs_mounts(self, pids: list[int], shmem_bytes: int, guard: Guard) -> tuple[TmpfsSample, ...] | None:
        if shmem_bytes < _MIN_TMPFS_BYTES:
            return ()
        if (shmem_bytes, pids) != self._tmpfs_for:
            by_device: dict[str, TmpfsSample] = {}
            for pid in pids:
                with guard(pid):
                    if (mounts := pod_mounts(self._tree, f"proc/{pid}/mountinfo")) is None:
                        return None
                    by_device = dict(self._measure(pid, mounts)) | by_device
            # A tmpfs that holds much more than the pod is charged for is the node's.
            own = [t for t in by_device.values() if _MIN_TMPFS_BYTES <= t.used_bytes <= 2 * shmem_bytes]
            self._tmpfs = tuple(sorted(own, key=lambda tmpfs: -tmpfs.used_bytes))
            self._tmpfs_for = shmem_bytes, pids
        return self._tmpfs

    def _measure(self, pid: int, mounts: list[Mount]) -> Iterator[tuple[str, TmpfsSample]]:
        for mount in [mount for mount in mounts if mount.type == "tmpfs"][:_MAX_TMPFS]:
            if can_be_reached(mount, mounts):
                ask = partial(_disk_usage, f"{self._tree.prefix}proc/{pid}/root{mount.path}")
                use = self._tree.measure(f"proc/{pid}/tmpfs-{mount.device.replace(':', '-')}", ask)
                used, size = parse.keyed(use, b"used"), parse.keyed(use, b"size")
                if used is not None and size:
                    yield mount.device, TmpfsSample(clip(mount.path, 100), used, size)

    def _threads(self, table: ProcessTable) -> Iterator[tuple[int, int]]:
        """The PID and TID of each thread, starting with those that are known to be busy."""
        alive = (process for process in table.processes.values() if process.stat.state != "Z")
        processes = sorted(alive, key=lambda p: (p.stat.state != "R", -p.stat.ticks))
        known = [(thread, p.stat.pid) for p in processes for thread in (p.threads or {}).values()]
        yield from ((pid, thread.pid) for thread, pid in sorted(known, key=lambda entry: -entry[0].ticks))
        for stat in (process.stat for process in processes):
            tids = list_threads(self._tree, stat.pid) if stat.threads > 1 else [stat.pid]
            yield from ((stat.pid, tid) for tid in tids)

    def _run_delays(self, table: ProcessTable, guard: Guard) -> dict[int, int]:
        delays = {}
        for pid, tid in dict.fromkeys(islice(self._threads(table), _MAX_THREADS)):
            with guard(pid):
                if (delay := parse.run_delay_ns(self._tree.read(f"proc/{pid}/task/{tid}/schedstat"))) is not None:
                    delays[tid] = delay
        return delays
