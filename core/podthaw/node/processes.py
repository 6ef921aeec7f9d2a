"""Reads the process table of one pod. This runs every second for every busy pod, so it avoids each read that it can.

- A container whose CPU counter has not moved is not listed again, and a process whose CPU clock has not moved is not read.
- I/O counters, open files, zombies and the extras are read only at a thorough read, which is less frequent.
- A pod with more processes than the budget is read through a moving window, plus the processes known to be busy.

Any of these reads can hang. So call `ProcessReader.read` through a DeadlinePool, with the reader as the job's key, and
call `for_next_read` before each read.
"""

import os
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from itertools import islice

from msgspec.structs import replace

from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups
from podthaw.node.pod_extras import ExtrasReader, WantedExtras
from podthaw.node.roles import is_infra, is_sandbox_runtime, may_be_first
from podthaw.node.threads import EXPLAINED_SHARE, ThreadWatch, is_gone, list_threads, read_threads
from podthaw.node.tree import Tree
from podthaw.usage.samples import NS_PER_TICK, ProcessSample, ProcessTable, Stat

_MAX_LISTED_FILES = 70_000  # listing them takes a tenth of a second, and covers the common limit of 65,536

_MIN_RISE = 0.015  # cores; less than this is lost in the clock ticks that processes are charged in
_SMOOTHING = 0.8  # the weight of earlier reads in the moving average

_HOT_TICKS_PER_SECOND = 1.5
_MAX_HUNG = 2  # each hung read costs a worker, and one pod must not take them all
_ZOMBIE_SEARCH_READS = 128

IoBytes = tuple[int, int] | None


def count_descriptors(folder: str) -> bytes | None:
    """Counts the entries of /proc/PID/fd.

    From Linux 6.2 that is the folder's size. A plain folder's size is something else.
    """
    info = os.stat(folder)
    if info.st_size and info.st_blksize == 1024 and not info.st_blocks:
        return b"%d\n" % info.st_size
    with os.scandir(folder) as entries:
        listed = sum(1 for _ in islice(entries, _MAX_LISTED_FILES + 1))
    return b"%d\n" % listed if listed <= _MAX_LISTED_FILES else None


def add_open_files(tree: Tree, sample: ProcessSample, before: ProcessSample | None) -> None:
    """The limit seldom changes, so it is read again only when the count has."""
    folder = f"proc/{sample.stat.pid}"
    sample.open_files = parse.number(
        tree.measure(f"{folder}/fd-count", lambda: count_descriptors(f"{tree.prefix}{folder}/fd"))
    )
    if before and before.open_files == sample.open_files and before.stat.command == sample.stat.command:
        sample.open_files_limit = before.open_files_limit
    elif sample.open_files is not None:
        sample.open_files_limit = parse.open_files_limit(tree.read(f"{folder}/limits"))


class ProcessSearch:
    """Decides when a pod with more processes than one read covers is worth reading each second.

    A search begins when the CPU time that no known process explains has doubled, and lasts one pass at most.

    Load that is spread over all processes is never explained, and would otherwise be searched for without end.
    """

    def __init__(self) -> None:
        self._usual = 0.0  # the moving average of the unexplained cores
        self._reads_left = 0

    def goes_on(self, pod_cores: float, explained_cores: float, reads_in_a_pass: int) -> bool:
        unexplained = max(0.0, pod_cores - explained_cores)
        if explained_cores >= EXPLAINED_SHARE * pod_cores:
            if self._reads_left:
                self._usual = unexplained
            self._reads_left = 0
        elif self._reads_left:
            self._reads_left -= 1
        elif unexplained > 2 * self._usual + _MIN_RISE:
            self._usual = unexplained
            self._reads_left = reads_in_a_pass
        self._usual = _SMOOTHING * self._usual + (1 - _SMOOTHING) * unexplained
        return self._reads_left > 0


def _is_still_valid(seen: ProcessSample, owners: dict[int, str | None], listed_before: Container[int]) -> bool:
    """Whether the last sample of a process that has not run is still right.

    It can have been moved, reaped or orphaned.
    """
    stat = seen.stat
    is_orphan = stat.ppid in listed_before and stat.ppid not in owners
    return not (seen.threads or is_orphan or stat.state == "Z") and seen.container_id == owners[stat.pid]


class ProcessReader:
    """Reads at most `budget` processes and as many threads per call, the busy ones always."""

    def __init__(self, cgroups: CgroupReader, clock: Callable[[], float], budget: int, every_thread: bool) -> None:
        self._cgroups = cgroups
        self._tree = cgroups.tree
        self._clock = clock
        self._budget = budget
        self._every_thread = every_thread
        self._last: dict[int, tuple[bytes, ProcessSample]] = {}  # each process's stat file, and the sample made of it
        self._cpu_ns: dict[int, int | None] = {}  # of each process, just before it was last read
        self._io: dict[int, tuple[int | None, IoBytes]] = {}  # its CPU time and I/O counters at its last thorough read
        self._last_at = 0.0
        self._last_counters: dict[str | None, int] = {}  # of a table that was complete
        self._busy: list[int] = []
        self._cursor = 0
        self._pod_ns: int | None = None
        self._search = ProcessSearch()
        self.is_searching = False  # for what uses the CPU, among more processes or threads than one call reads
        self._unread_zombies: dict[str | None, int] | None = None  # as of the last thorough read
        self._watches: dict[int, ThreadWatch] = {}
        self.reading: set[int] = set()  # a PID that stays in here between calls has hung
        self._current_pid: int | None = None
        self._overdue_pid: int | None = None
        self._replaced = False
        self._extras = ExtrasReader(self._tree, budget, one_off=every_thread)

    def for_next_read(self) -> "ProcessReader":
        """Returns this reader or, once a read has hung, a new one that skips that process.

        So no two threads share a reader.
        """
        pid = self._current_pid
        if pid is None or pid != self._overdue_pid:
            self._overdue_pid = pid
            return self
        self._replaced = True
        successor = ProcessReader(self._cgroups, self._clock, self._budget, self._every_thread)
        successor.reading = self.reading
        successor._unread_zombies = self._unread_zombies
        return successor

    def read(self, pod: PodCgroups, thorough: bool = True, wanted: WantedExtras | None = None) -> ProcessTable | None:
        """A thorough read adds I/O counters, open files and the extras, and looks for zombies."""
        if len(self.reading) >= _MAX_HUNG:
            return None
        at = self._clock()
        counters = {None: self._cgroups.pod_cpu_ns(pod)} | {
            key: self._cgroups.cpu_ns(dirs) for key, dirs in pod.containers.items()
        }
        charged = self._cgroups.task_count(pod.dirs) if thorough else None
        idle = set() if thorough else self._idle_containers(counters)
        owners, complete = self._list(pod, idle)
        listed: dict[str | None, int] = dict.fromkeys([None, *pod.containers], 0) if complete or owners else {}
        table = ProcessTable(at, {}, listed, complete, {key: ns for key, ns in counters.items() if ns is not None})
        owners |= {pid: seen.container_id for pid, (_, seen) in self._last.items() if seen.stat.state == "Z"}
        previous = self._last
        self._last = {}
        if idle:
            for pid, (data, seen) in previous.items():
                if seen.container_id in idle:
                    owners[pid] = seen.container_id
                    table.processes[pid] = seen
                    self._last[pid] = data, seen
        chosen = [pid for pid in self._choose(owners) if pid not in table.processes]
        self.is_searching = False
        used = self._read_all(chosen, owners, previous, table, thorough)
        if len(owners) > self._budget:
            self._busy = sorted(filter(used.get, used), key=lambda pid: -used[pid])
            self.is_searching |= self._search_goes_on(counters[None], sum(used.values()), at, len(owners))
        self._pod_ns = counters[None]
        if thorough:
            hidden, self._unread_zombies = self._find_zombies(pod, table, owners, charged)
            owners |= hidden
            self._read_all(list(hidden), owners, previous, table, thorough)
        table.unread_zombies = self._unread_zombies
        for container_id in owners.values():
            listed[container_id] = listed.get(container_id, 0) + 1
        table.complete &= len(table.processes) == len(owners)
        if thorough and not self._replaced:
            table.extras = self._extras.read(table, wanted or WantedExtras(), self._guard)
        self._watches = {pid: watch for pid, watch in self._watches.items() if pid in table.processes}
        if len(self._cpu_ns) > len(table.processes):
            self._cpu_ns = {pid: ns for pid, ns in self._cpu_ns.items() if pid in table.processes}
            self._io = {pid: io for pid, io in self._io.items() if pid in table.processes}
        self._last_at = at
        self._last_counters = table.cpu_ns if table.complete else {}
        return table

    @contextmanager
    def _guard(self, pid: int) -> Iterator[None]:
        self.reading.add(pid)
        self._current_pid = pid
        try:
            yield
        finally:
            self._current_pid = None
            self.reading.discard(pid)

    def _search_goes_on(self, pod_ns: int | None, explained_ticks: int, at: float, processes: int) -> bool:
        if pod_ns is None or self._pod_ns is None or at <= self._last_at:
            return False
        elapsed_ns = (at - self._last_at) * 1e9
        reads_in_a_pass = processes // max(1, self._budget // 4) + 2
        return self._search.goes_on(
            (pod_ns - self._pod_ns) / elapsed_ns, explained_ticks * NS_PER_TICK / elapsed_ns, reads_in_a_pass
        )

    def _idle_containers(self, counters: dict[str | None, int | None]) -> set[str]:
        """The containers, such as the sandbox, that have not run while another has. Nothing in them has changed."""
        same = {key for key, ns in counters.items() if key and ns is not None and ns == self._last_counters.get(key)}
        return same if len(same) < len(counters) - 1 else set()

    def _list(self, pod: PodCgroups, idle: set[str]) -> tuple[dict[int, str | None], bool]:
        """Each PID's container, from the first hierarchy that lists any; and whether that list is complete."""
        complete = False
        for mount in self._cgroups.layout.hierarchies:
            members = [m for m in pod.members if m.mount == mount and m.container_id not in idle]
            lists = [(m.container_id, self._cgroups.members(m.path)) for m in members]
            owners = {pid: container_id for container_id, pids in lists for pid in pids or ()}
            # A PID outside our namespace is listed as 0.
            whole = bool(lists) and pod.whole and 0 not in owners and all(pids is not None for _, pids in lists)
            if owners:
                return owners, whole
            complete |= whole
        return {}, complete

    def _choose(self, owners: dict[int, str | None]) -> list[int]:
        if len(owners) <= self._budget:
            return list(owners)
        # The window moves by half its width, so that each process is seen twice in a row and gets a rate.
        pids = sorted(owners)
        self._cursor = (self._cursor + self._budget // 4) % len(pids)
        window = (pids + pids[: self._budget])[self._cursor : self._cursor + self._budget // 2]
        return list(dict.fromkeys([*(pid for pid in self._busy[: self._budget // 2] if pid in owners), *window]))

    def _read_all(
        self,
        pids: list[int],
        owners: dict[int, str | None],
        previous: dict[int, tuple[bytes, ProcessSample]],
        table: ProcessTable,
        thorough: bool,
    ) -> dict[int, int]:
        """Returns the clock ticks that each process has used since its last read."""
        tree = self._tree
        thread_budget = self._budget
        used = {}
        for pid in pids:
            if pid in self.reading or not pid or self._replaced:
                continue
            raw, before = previous.get(pid, (b"", None))
            cpu_ns = tree.process_cpu_ns(pid)  # a fifth of the cost of its stat
            has_not_run = cpu_ns is not None and cpu_ns == self._cpu_ns.get(pid)
            if has_not_run and before and not thorough and _is_still_valid(before, owners, previous):
                table.processes[pid] = before
                self._last[pid] = raw, before
                continue
            self._cpu_ns[pid] = cpu_ns
            self.reading.add(pid)  # as `_guard` does, which would double the cost of this loop
            self._current_pid = pid
            try:
                data = tree.read(f"proc/{pid}/stat")
                if data and before and data == raw and not (thorough or before.threads):
                    sample = before
                elif data and (stat := before.stat if before and data == raw else parse.stat(data, tree.page_size)):
                    if stat.pid != pid:  # in a recording that was put together by hand
                        continue
                    if before and before.stat.start_ticks != stat.start_ticks:
                        before = None
                        self._watches.pop(pid, None)
                    if stat.state != "Z":
                        stat = self._with_exact_rss(stat, before, thorough)
                    sample = self._sample_process(pid, stat, owners[pid], before, thorough)
                    used[pid] = stat.ticks - before.stat.ticks if before else 0
                    thread_budget -= self._add_threads(sample, used[pid], table.at, thread_budget)
                else:
                    if data is None and is_gone(tree, pid):
                        del owners[pid]  # it exited since it was listed
                    continue
                table.processes[pid] = sample
                self._last[pid] = data, sample
            finally:
                self._current_pid = None
                self.reading.discard(pid)
        return used

    def _has_run_since_thorough_read(self, pid: int) -> bool:
        cpu_ns = self._cpu_ns.get(pid)
        return cpu_ns is None or cpu_ns != self._io.get(pid, (None, None))[0]

    def _with_exact_rss(self, stat: Stat, before: ProcessSample | None, thorough: bool) -> Stat:
        """From Linux 6.2 the RSS in stat lacks the pages that are still in per-CPU counters.

        Newer kernels add them in statm. Growth takes a page fault, which stat counts. A few pages can be given back
        unseen, which a thorough read finds.
        """
        is_unchanged = before and before.stat.paging == stat.paging and before.stat.vms_bytes == stat.vms_bytes
        if before and is_unchanged and not (thorough and self._has_run_since_thorough_read(stat.pid)):
            rss_bytes = before.stat.rss_bytes
        else:
            pages = parse.resident_pages(self._tree.read(f"proc/{stat.pid}/statm"))
            rss_bytes = stat.rss_bytes if pages is None else pages * self._tree.page_size
        return stat if rss_bytes == stat.rss_bytes else replace(stat, rss_bytes=rss_bytes)

    def _sample_process(
        self, pid: int, stat: Stat, container_id: str | None, before: ProcessSample | None, thorough: bool
    ) -> ProcessSample:
        if before:
            container_pid = before.container_pid
        else:
            status = parse.status(self._tree.read(f"proc/{pid}/status"))
            container_pid = status.container_pid if status else None
        cpu_ns = self._cpu_ns.get(pid)
        was_ns, io_bytes = self._io.get(pid, (None, None))
        # Without running, a process can neither do I/O nor open a file.
        reads_more = thorough and not (before and io_bytes and cpu_ns is not None and cpu_ns == was_ns)
        if reads_more and not (stat.state == "Z" and stat.threads <= 1):
            io_bytes = parse.process_io(self._tree.read(f"proc/{pid}/io"))
            self._io[pid] = cpu_ns, io_bytes
        same_program = before is not None and before.stat.command == stat.command
        if before and same_program and not thorough:
            runtime = before.sandbox_runtime
        else:
            runtime = is_sandbox_runtime(self._tree, pid, stat.command)
        sample = ProcessSample(
            stat, container_id, container_pid, io_bytes if thorough else None, sandbox_runtime=runtime
        )
        if before and same_program:
            sample.is_infra = before.is_infra
        elif container_id and stat.state != "Z" and may_be_first(pid, container_pid):
            sample.is_infra = is_infra(self._tree, pid, stat.command)
        if reads_more and stat.state != "Z":
            add_open_files(self._tree, sample, before)
        elif before and stat.state != "Z":
            sample.open_files, sample.open_files_limit = before.open_files, before.open_files_limit
        return sample

    def _add_threads(self, sample: ProcessSample, used_ticks: int, at: float, budget: int) -> int:
        """Adds the process's busy threads to its sample. Returns the number of reads spent."""
        pid = sample.stat.pid
        if self._every_thread:
            tids = list_threads(self._tree, pid)[: max(0, budget)]
            sample.threads = read_threads(self._tree, pid, tids) or None
            return len(tids)
        if sample.stat.threads == 1 or budget <= 0 or used_ticks < max(1, _HOT_TICKS_PER_SECOND * (at - self._last_at)):
            return 0
        if pid not in self._watches:
            self._watches[pid] = ThreadWatch(self._tree, pid)
        sample.threads, spent = self._watches[pid].read(used_ticks, budget)
        self.is_searching |= self._watches[pid].is_sweeping
        return spent

    def _find_zombies(
        self, pod: PodCgroups, table: ProcessTable, owners: dict[int, str | None], charged_before: int | None
    ) -> tuple[dict[int, str | None], dict[str | None, int] | None]:
        """The zombies to read, and how many more each container has. That count is None if it cannot be told.

        No cgroup lists a zombie, but its parent does, and pids.current tells how many there are to look for.
        """
        if len(owners) > self._budget:
            return {}, None
        counts = [count for count in (charged_before, self._cgroups.task_count(pod.dirs)) if count is not None]
        expected = min(counts) - sum(p.stat.threads for p in table.processes.values()) if counts else None
        if expected is not None and expected <= 0:
            return {}, {}
        children, searched_all = self._unlisted_children(table, owners, every_thread=expected is not None)
        room = max(0, self._budget // 4 - sum(p.stat.state == "Z" for p in table.processes.values()))
        statuses = {pid: parse.status(self._tree.read(f"proc/{pid}/status")) for pid in list(children)[:room]}
        found = {pid: children[pid] for pid, status in statuses.items() if status and status.state == "Z"}
        rest = list(children.values())[room:]
        if expected is None:
            return found, dict(Counter(rest)) if searched_all and (not rest or len(found) == room) else None
        enough = len(found) + len(rest) >= expected
        return found, dict(Counter(rest[: max(0, expected - len(found))])) if enough else None

    def _unlisted_children(
        self, table: ProcessTable, owners: dict[int, str | None], every_thread: bool
    ) -> tuple[dict[int, str | None], bool]:
        """The children that no cgroup lists, each with its parent's container; and whether every parent was read."""
        children: dict[int, str | None] = {}
        reads = max(_ZOMBIE_SEARCH_READS, self._budget // 2)
        for pid, parent in table.processes.items():
            many = every_thread and 1 < parent.stat.threads <= reads
            if parent.stat.state == "Z" and not many:
                continue
            for tid in list_threads(self._tree, pid) if many else [pid]:
                if (reads := reads - 1) < 0:
                    return children, False
                listed = parse.pids(self._tree.read(f"proc/{pid}/task/{tid}/children")) or []
                children |= {child: parent.container_id for child in listed if child not in owners}
        return children, True
