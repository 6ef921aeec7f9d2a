"""Reads the node's PIDs and file handles against their limits."""

import os
import re
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from itertools import islice

from podthaw.api.node_health import NEAR_FILE_HANDLE_LIMIT, NEAR_PID_LIMIT
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout
from podthaw.node.limits import holders
from podthaw.node.limits.holders import MAX_HOLDERS, AllPodsCgroup, ProcessFacts, RestedScan
from podthaw.node.processes import count_descriptors
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import Counted, Holder, is_near

_QUIET_SECONDS, _NEAR_SECONDS = 30, 10
_RESERVED_PIDS = 300  # once PIDs have wrapped around, the kernel gives out none below this
_MAX_DESCRIPTORS = 2_000_000
_MAX_RANKED = 2000
_SHARED_FACTOR = 1.2
# /proc/loadavg. After the slash: every thread and zombie of the machine.
#   0.20 0.18 0.12 1/80 11206
_TASKS = re.compile(rb" \d+/(\d{1,10}) ")
# /proc/sys/fs/file-nr: in use, always 0, and fs.file-max.
#   9344    0    1624532
_FILES = re.compile(rb"(\d{1,19})\s+\d+\s+(\d{1,20})\s*")


class _CounterReader(ABC):
    condition: str

    def __init__(self) -> None:
        self.seconds: float = _QUIET_SECONDS
        self._was_near = False
        self._holders: RestedScan[tuple[list[Holder], bool]] = RestedScan()

    @abstractmethod
    def _count(self, tree: Tree, layout: CgroupLayout) -> Reading[Counted]: ...

    @abstractmethod
    def _scan(self, tree: Tree, layout: CgroupLayout, counted: Counted) -> tuple[list[Holder], bool]:
        """The holders, and whether their amounts are rough."""

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[Counted]:
        counted = self._count(tree, layout)
        if isinstance(counted, Unread):
            return counted
        raised = self.condition in scene.raised
        near = is_near(counted.used, counted.limit, raised)
        counted.confirmed = near and (self._was_near or raised or thorough)
        self._was_near = near
        self.seconds = _NEAR_SECONDS if near else _QUIET_SECONDS
        if counted.confirmed:
            key = counted.name, counted.limit
            counted.holders, counted.is_rough = self._holders.get(
                key, scene.at, lambda: self._scan(tree, layout, counted)
            )
        else:
            self._holders.forget()
        return counted


def _children(tree: Tree, process: ProcessFacts) -> int:
    """Those of its first thread."""
    return len((tree.glance(f"proc/{process.pid}/task/{process.pid}/children") or b"").split())


class PidReader(_CounterReader):
    condition = NEAR_PID_LIMIT

    def __init__(self) -> None:
        super().__init__()
        self._all_pods = AllPodsCgroup("pids")

    def _count(self, tree: Tree, layout: CgroupLayout) -> Reading[Counted]:
        """The limit that has least left."""
        tasks = _TASKS.search(tree.read("proc/loadavg") or b"")
        pid_max, threads_max = (parse.number(tree.read(f"proc/sys/kernel/{n}")) for n in ("pid_max", "threads-max"))
        if not (tasks and pid_max and threads_max):
            return Unread("/proc/loadavg or the limits in /proc/sys/kernel cannot be read")
        limits = [
            Counted("kernel.pid_max", int(tasks[1]), max(1, pid_max - _RESERVED_PIDS)),
            Counted("kernel.threads-max", int(tasks[1]), threads_max),
        ]
        if (folder := self._all_pods.folder(tree, layout)) and (limit := parse.limit(tree.read(f"{folder}/pids.max"))):
            used = parse.number(tree.read(f"{folder}/pids.current")) or 0
            limits.append(Counted("pids.max", used, limit, pods_only=True))
        return max(limits, key=lambda counted: counted.used / counted.limit)

    def _scan(self, tree: Tree, layout: CgroupLayout, counted: Counted) -> tuple[list[Holder], bool]:
        cgroups = CgroupReader(tree, layout)
        found = holders.by_cgroup(tree, layout, cgroups.task_count, counted.pods_only)
        heaviest = sorted(found, key=lambda entry: -entry[0].amount)[:MAX_HOLDERS]
        for holder, dirs in heaviest:
            processes = holders.processes_in(cgroups, dirs["pids"])
            holders.with_top_process(holder, ((process, process.threads) for process in processes))
            if 2 * sum(process.threads for process in processes) < holder.amount:
                self._add_zombies(tree, holder, processes)
        return [holder for holder, _ in heaviest], False

    def _add_zombies(self, tree: Tree, holder: Holder, processes: list[ProcessFacts]) -> None:
        """A cgroup counts its zombies and does not list them. Their parent does."""
        parent = max(processes, key=lambda process: _children(tree, process), default=None)
        if parent is None:
            return
        children = parse.pids(tree.glance(f"proc/{parent.pid}/task/{parent.pid}/children")) or []
        tried = children[:: max(1, len(children) // 20)]
        dead = sum(b"\nState:\tZ" in (tree.glance(f"proc/{pid}/status") or b"") for pid in tried)
        if tried and 2 * (zombies := len(children) * dead // len(tried)) >= holder.amount:
            holder.pid, holder.command, holder.zombies = parent.pid, parent.command, min(zombies, holder.amount)


def _descriptors(tree: Tree, pid: int) -> int:
    folder = f"{tree.prefix}proc/{pid}/fd"
    with suppress(OSError):
        if (counted := parse.number(count_descriptors(folder))) is not None:
            return counted
        with os.scandir(folder) as entries:
            return sum(1 for _ in islice(entries, _MAX_DESCRIPTORS))
    return 0


class FileHandleReader(_CounterReader):
    condition = NEAR_FILE_HANDLE_LIMIT

    def _count(self, tree: Tree, layout: CgroupLayout) -> Reading[Counted]:
        if found := _FILES.fullmatch(tree.read("proc/sys/fs/file-nr") or b""):
            return Counted("fs.file-max", int(found[1]), min(int(found[2]), (1 << 63) - 1))
        return Unread("/proc/sys/fs/file-nr cannot be read")

    def _scan(self, tree: Tree, layout: CgroupLayout, counted: Counted) -> tuple[list[Holder], bool]:
        deadline = time.monotonic() + holders.SCAN_SECONDS
        pids = tree.pids()
        counts = {pid: _descriptors(tree, pid) for pid in pids if time.monotonic() < deadline}
        ranked = sorted((pid for pid in counts if counts[pid]), key=counts.__getitem__, reverse=True)[:_MAX_RANKED]
        processes = (holders.read_process(tree, pid) for pid in ranked)
        found = holders.by_owner(tree, ((process, counts[process.pid]) for process in processes if process))
        # A descriptor that a child has inherited is no further handle, so a server that forks would get the blame.
        is_shared = sum(counts.values()) > _SHARED_FACTOR * counted.used
        if is_shared:
            for holder in found:
                holder.amount, holder.alike = holder.process_amount, 1
            found.sort(key=lambda holder: -holder.amount)
        return found[:MAX_HOLDERS], is_shared or len(counts) < len(pids)
