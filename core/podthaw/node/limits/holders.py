"""Finds who holds something: by process or by cgroup, added up for each pod or unit.

Of a process it reads `status`, `cgroup` and the descriptors, which take none of the locks that a hung exec holds. It starts
no thread, since the node may have no PID left for one.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, Dirs, find_pods
from podthaw.node.threads import unit_or_pod_of
from podthaw.node.totals import cgroup_dirs, cgroup_pids, divide_cgroups
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.node_limits import Holder

T = TypeVar("T")

MAX_HOLDERS = 5
SCAN_SECONDS = 10
_MIN_REPEAT_SECONDS, _MAX_REPEAT_SECONDS = 20, 120
_REST_FACTOR = 500  # so a repeated scan takes 2 millicores
# /proc/PID/status, with tabs. The second user ID is the effective one.
#   Uid:     1000  1000  1000  1000
#   VmRSS:      5120 kB
#   Threads: 12
_NAME = re.compile(rb"Name:\t(.*)\n")
_UID = re.compile(rb"\nUid:\t\d+\t(\d{1,10})")
_RSS = re.compile(rb"\nVmRSS:\s+(\d{1,15}) kB")
_THREADS = re.compile(rb"\nThreads:\t(\d{1,10})")


class ProcessFacts(NamedTuple):
    pid: int
    command: str
    uid: int
    rss_bytes: int
    threads: int


class RestedScan(Generic[T]):
    """Holds a dear scan's result, and scans again after a rest that grows with its cost, or once `key` changes."""

    def __init__(self) -> None:
        self._last: tuple[object, float, T] | None = None

    def get(self, key: object, now: float, scan: Callable[[], T], is_urgent: bool = True) -> T:
        if self._last is None or self._last[0] != key or now >= self._last[1]:
            began = time.thread_time()
            result = scan()
            rest = min(max(_MIN_REPEAT_SECONDS, _REST_FACTOR * (time.thread_time() - began)), _MAX_REPEAT_SECONDS)
            self._last = key, now + (rest if is_urgent else _MAX_REPEAT_SECONDS), result
        return self._last[2]

    def forget(self) -> None:
        self._last = None


def read_process(tree: Tree, pid: int) -> ProcessFacts | None:
    status = tree.glance(f"proc/{pid}/status") or b""
    if (name := _NAME.match(status)) is None:
        return None
    uid, kib, threads = (int(found[1]) if (found := p.search(status)) else 0 for p in (_UID, _RSS, _THREADS))
    return ProcessFacts(pid, parse.text(name[1]), uid, kib << 10, threads)


def with_top_process(holder: Holder, amounts: Iterable[tuple[ProcessFacts, int]]) -> Holder:
    """Names the command that holds most, and its heaviest process."""
    by_command = defaultdict(list)
    for process, amount in amounts:
        by_command[process.command].append((amount, process.pid))
    if by_command:
        holder.command, alike = max(by_command.items(), key=lambda item: sum(amount for amount, _ in item[1]))
        holder.process_amount, holder.pid = max(alike)
        holder.alike = len(alike)
    return holder


def by_owner(tree: Tree, amounts: Iterable[tuple[ProcessFacts, int]]) -> list[Holder]:
    """The heaviest first. A process in neither a pod nor a unit is added up with the others of its command."""
    groups = defaultdict(list)
    for process, amount in amounts:
        unit, pod_uid = unit_or_pod_of(tree, process.pid)
        groups[pod_uid, unit, None if unit or pod_uid else process.command].append((process, amount))
    holders = [
        with_top_process(Holder(sum(amount for _, amount in group), pod_uid, unit), group)
        for (pod_uid, unit, _), group in groups.items()
    ]
    return sorted(holders, key=lambda holder: -holder.amount)


def by_cgroup(
    tree: Tree, layout: CgroupLayout, amount_of: Callable[[Dirs], int | None], pods_only: bool
) -> Iterator[tuple[Holder, Dirs]]:
    """Each pod, and each service outside the pods."""
    for uid, roots in find_pods(tree, layout).roots.items():
        dirs = {name: root.path for root in roots for name in layout.hierarchies[root.mount]}
        if amount := amount_of(dirs):
            yield Holder(amount, pod_uid=uid), dirs
    if pods_only:
        return
    _, services = divide_cgroups(tree, layout.mount_of("pids") or next(iter(layout.hierarchies)))
    for path in services:
        dirs = cgroup_dirs(layout, path)
        if amount := amount_of(dirs):
            yield Holder(amount, unit=clip(parse.path_text(path.rpartition("/")[2]), 100)), dirs


def processes_in(cgroups: CgroupReader, folder: str) -> list[ProcessFacts]:
    """A few hundred at most."""
    found = (read_process(cgroups.tree, pid) for pid in cgroup_pids(cgroups, folder, with_children=True))
    return [process for process in found if process]


class AllPodsCgroup:
    """Finds the folder of kubepods for one controller, and remembers it."""

    def __init__(self, controller: str) -> None:
        self._controller = controller
        self._folder: str | None = None

    def folder(self, tree: Tree, layout: CgroupLayout) -> str | None:
        if self._folder is None and (mount := layout.mount_of(self._controller)):
            paths, _ = divide_cgroups(tree, mount)
            self._folder = mount + paths[0] if paths else None
        return self._folder
