"""Reads one process: its pod or systemd unit, its threads' status, what they wait for, and which are busy."""

import os
import re
from collections.abc import Iterator

from podthaw.node import parse
from podthaw.node.discovery import pod_in_path
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.samples import Stat, Status, TaskSample

MAX_THREADS = 2000
# /proc/PID/cgroup, on v2 and on v1:
#   0::/system.slice/containerd.service
#   1:name=systemd:/system.slice/containerd.service
_UNIT = re.compile(rb"(?m)^(?:0:|\d+:name=systemd):.*/([^/\n]+\.(?:service|scope))(?:/.*)?$")

WaitSample = tuple[int | None, str | None, tuple[str, ...]]  # start time, wchan and stack

EXPLAINED_SHARE = 0.7  # the share of CPU time that the known busy tasks must account for, or the rest are searched
_MAX_WATCHED = 8
_MAX_BACKOFF = 16  # samples between sweeps of a process whose load is spread over many threads


def _read(tree: Tree, pid: int, tid: int, name: str) -> bytes | None:
    data = tree.read(f"proc/{pid}/task/{tid}/{name}")
    return tree.read(f"proc/{pid}/{name}") if data is None and tid == pid else data


def read_status(tree: Tree, pid: int, tid: int) -> Status | None:
    """The file `status` takes none of the locks that a hung exec holds. `stat` stands in where a recording lacks it."""
    status = parse.status(_read(tree, pid, tid, "status"))
    if status is None and not tree.is_live and (stat := parse.stat(_read(tree, pid, tid, "stat"), tree.page_size)):
        return Status(stat.command, stat.state, ppid=stat.ppid)
    return status


def read_tasks(tree: Tree, pid: int) -> tuple[list[TaskSample], int]:
    """The threads of a process, and how many more there are that could not be read."""
    tids = list_threads(tree, pid) or [pid]
    statuses = ((tid, read_status(tree, pid, tid)) for tid in tids[:MAX_THREADS])
    tasks = [TaskSample(pid, tid, status) for tid, status in statuses if status]
    return tasks, len(tids) - len(tasks)


def read_waits(tree: Tree, tasks: list[TaskSample]) -> list[WaitSample]:
    """These reads can hang. Each task is also given the modules on its stack."""
    waits = []
    for task in tasks:
        stat, wchan, stack = (_read(tree, task.pid, task.tid, name) for name in ("stat", "wchan", "stack"))
        parsed = parse.stat(stat, tree.page_size)
        task.modules = parse.stack_modules(stack)
        waits.append((parsed.start_ticks if parsed else None, parse.wchan(wchan), parse.stack(stack)))
    return waits


def pod_of_process(tree: Tree, pid: int) -> str | None:
    paths = [line.split(":", 2)[-1] for line in parse.text(tree.read(f"proc/{pid}/cgroup") or b"").split("\n")]
    return next(filter(None, map(pod_in_path, paths)), None)


def unit_in(cgroup_file: bytes) -> str | None:
    """The innermost systemd service or scope."""
    unit = _UNIT.search(cgroup_file)
    return clip(parse.text(unit[1]), 255) if unit else None


def unit_or_pod_of(tree: Tree, pid: int) -> tuple[str | None, str | None]:
    """The process's systemd unit and its pod's UID. A process in a pod is given no unit."""
    if uid := pod_of_process(tree, pid):
        return None, uid
    return unit_in(tree.read(f"proc/{pid}/cgroup") or b""), None


def is_gone(tree: Tree, pid: int) -> bool:
    """Whether a task that cannot be read has just exited. A recording cannot tell."""
    return tree.is_live and not tree.is_dir(f"proc/{pid}")


def open_files(tree: Tree, pid: int, limit: int) -> Iterator[tuple[str, str]]:
    """The number and the target of up to `limit` descriptors of a live process. A target that cannot be read is empty."""
    for number in tree.first_names(f"proc/{pid}/fd", limit):
        try:
            yield number, os.readlink(f"{tree.prefix}proc/{pid}/fd/{number}")
        except OSError:
            yield number, ""


def list_threads(tree: Tree, pid: int) -> list[int]:
    return [int(name) for name in tree.subdirs(f"proc/{pid}/task") or () if name.isascii() and name.isdigit()]


def read_threads(tree: Tree, pid: int, tids: list[int]) -> dict[int, Stat]:
    stats = {tid: parse.stat(tree.read(f"proc/{pid}/task/{tid}/stat"), tree.page_size) for tid in tids}
    return {tid: stat for tid, stat in stats.items() if stat}


class ThreadWatch:
    """Rereads the threads known to be busy, and sweeps the rest only when those leave CPU unexplained."""

    def __init__(self, tree: Tree, pid: int) -> None:
        self._tree = tree
        self._pid = pid
        self._ticks: dict[int, int] = {}
        self._watched: list[int] = []
        self._unswept: list[int] = []
        self._backoff = 0  # doubles with each sweep
        self._skips_left = 0  # calls until the next sweep
        self.is_sweeping = False  # the last call left a sweep unfinished

    def read(self, process_ticks: int, budget: int) -> tuple[dict[int, Stat], int]:
        """The busy threads, given the ticks that the process used since the last call; and the reads spent."""
        stats = read_threads(self._tree, self._pid, self._watched)
        spent = len(self._watched)
        growth = self._growth(stats)
        self._skips_left -= 1
        self.is_sweeping = False
        if sum(growth.values()) >= EXPLAINED_SHARE * process_ticks and len(self._watched) <= sum(
            map(bool, growth.values())
        ):
            self._backoff = 0
        elif self._skips_left <= 0 and budget > spent:
            swept = self._sweep(budget - spent)
            spent += len(swept)
            self.is_sweeping = bool(self._unswept)
            growth |= self._growth({tid: stat for tid, stat in swept.items() if tid not in stats})
            stats = swept | stats
            self._watched = sorted(filter(growth.get, growth), key=lambda tid: -growth[tid])[:_MAX_WATCHED]
        return {tid: stats[tid] for tid in self._watched if tid in stats}, spent

    def _growth(self, stats: dict[int, Stat]) -> dict[int, int]:
        growth = {tid: max(0, stat.ticks - self._ticks.get(tid, 0)) for tid, stat in stats.items()}
        self._ticks.update((tid, stat.ticks) for tid, stat in stats.items())
        return growth

    def _sweep(self, budget: int) -> dict[int, Stat]:
        if not self._unswept:
            self._unswept = list_threads(self._tree, self._pid)
            self._ticks = {tid: self._ticks[tid] for tid in self._unswept if tid in self._ticks}
        tids = self._unswept[-budget:]
        del self._unswept[-budget:]
        if not self._unswept:
            self._skips_left = self._backoff
            self._backoff = min(_MAX_BACKOFF, 2 * self._backoff or 1)
        return read_threads(self._tree, self._pid, tids)
