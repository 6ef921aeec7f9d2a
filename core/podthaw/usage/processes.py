"""Turns a series of process tables into per-process and per-thread rates."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from podthaw.api.usage import Io, Process, Tasks, Thread
from podthaw.usage import rates
from podthaw.usage.samples import NS_PER_TICK, TICKS_PER_SECOND, ProcessSample, ProcessTable, Stat

_Sightings = list[tuple[float, ProcessSample]]
_THREADS = attrgetter("threads")
_MAX_READ_SECONDS = 10  # a table bears the time at which its reading began, so a process in it can be younger


def _sightings(tables: Sequence[ProcessTable], latest: Stat) -> _Sightings:
    """The readings of one process. PIDs are reused, so its start time must match too."""
    return [
        (table.at, seen)
        for table in tables
        if (seen := table.processes.get(latest.pid)) and seen.stat.start_ticks == latest.start_ticks
    ]


def _cpu_rate(readings: list[tuple[float, int]], stat: Stat, start: float, ceiling: float) -> int | None:
    # A task that started inside the window had used no CPU time when the window began.
    if start <= stat.start_ticks / TICKS_PER_SECOND <= readings[0][0] + _MAX_READ_SECONDS and start < readings[0][0]:
        readings = [(start, 0), *readings]
    return rates.millicores(rates.last_run(((at, ticks * NS_PER_TICK) for at, ticks in readings), ceiling))


def _threads(series: _Sightings, start: float) -> list[Thread]:
    threads = []
    for tid, stat in (series[-1][1].threads or {}).items():
        readings = [
            (at, seen.ticks)
            for at, process in series
            if process.threads and (seen := process.threads.get(tid)) and seen.start_ticks == stat.start_ticks
        ]
        rate = _cpu_rate(readings, stat, start, rates.ceiling_ns(1))
        threads.append(Thread(tid, stat.command, None if rate is None else min(rate, 1000), stat.state))
    return sorted(threads, key=lambda thread: (-(thread.millicores or 0), thread.tid))


def _io(series: _Sightings) -> Io | None:
    counters = [(at, seen.io_bytes) for at, seen in series if seen.io_bytes]
    if len(counters) < 2:
        return None
    read, write = (rates.per_second(rates.last_run((at, pair[side]) for at, pair in counters)) for side in (0, 1))
    return Io(rates.scaled(read), rates.scaled(write))


def _process(series: _Sightings, start: float, container: str | None, ceiling: float) -> Process:
    latest = series[-1][1]
    stat = latest.stat
    rate = _cpu_rate([(at, seen.stat.ticks) for at, seen in series], stat, start, ceiling)
    threads = _threads(series, start)
    if not threads and stat.threads == 1:
        threads = [Thread(stat.pid, stat.command, rate, stat.state)]
    return Process(
        pid=stat.pid,
        ppid=stat.ppid,
        command=stat.command,
        state=stat.state,
        nice=stat.nice,
        threads=stat.threads,
        rss_bytes=stat.rss_bytes,
        vms_bytes=stat.vms_bytes,
        user_milliseconds=stat.user_ticks * 1000 // TICKS_PER_SECOND,
        system_milliseconds=stat.system_ticks * 1000 // TICKS_PER_SECOND,
        container=container,
        container_pid=latest.container_pid,
        millicores=rate,
        io=_io(series),
        hottest_thread=threads[0] if threads and threads[0].millicores else None,
        thread_list=threads,
        open_files=latest.open_files,
        open_files_limit=latest.open_files_limit,
    )


def _add_up_trees(processes: dict[int, Process]) -> None:
    """Children before parents and without recursion: a chain can be deep, and a torn read can make a cycle."""
    waiting = Counter(process.ppid for process in processes.values())
    below: Counter[int] = Counter()
    ready = [process for process in processes.values() if not waiting[process.pid]]
    for process in ready:
        tree = (process.millicores or 0) + (process.short_lived_millicores or 0) + below[process.pid]
        if process.millicores is not None:
            process.tree_millicores = tree
        below[process.ppid] += tree
        waiting[process.ppid] -= 1
        if not waiting[process.ppid] and process.ppid in processes:
            ready.append(processes[process.ppid])


class ProcessRates:
    """The processes of the last table, with rates over all the tables."""

    def __init__(self, tables: Sequence[ProcessTable], name_of: Callable[[str], str], ceiling: float) -> None:
        self._tables = tables
        self._table = tables[-1]
        self._ceiling = ceiling
        series = {pid: _sightings(tables, sample.stat) for pid, sample in self._table.processes.items()}
        self._by_pid = {
            pid: _process(series[pid], tables[0].at, sample.container_id and name_of(sample.container_id), ceiling)
            for pid, sample in self._table.processes.items()
        }
        for container_id in self._table.listed:
            self._credit_reapers(container_id, series)
        _add_up_trees(self._by_pid)

    @property
    def heaviest_first(self) -> list[Process]:
        samples = self._table.processes
        sandbox_ids = sandboxes(self._table)

        def order(p: Process) -> tuple[int, ...]:
            used = (p.millicores or 0) + (p.short_lived_millicores or 0)
            return -used, samples[p.pid].container_id in sandbox_ids, -p.rss_bytes, p.pid

        return sorted(self._by_pid.values(), key=order)

    def _members(self, container_id: str | None) -> list[Process]:
        """A container's processes, or with None the pod's."""
        samples = self._table.processes
        return [p for pid, p in self._by_pid.items() if container_id in (None, samples[pid].container_id)]

    def cgroup_millicores(self, container_id: str | None) -> int | None:
        """The cgroup's rate over the very same span as its processes'."""
        readings = ((table.at, table.cpu_ns.get(container_id)) for table in self._tables)
        return rates.millicores(rates.last_run(readings, self._ceiling))

    def short_lived_millicores(self, container_id: str | None) -> int | None:
        """What the cgroup used and no living process did."""
        used = self.cgroup_millicores(container_id)
        living = rates.total([0, *(process.millicores for process in self._members(container_id))])
        if used is None or living is None or not self._table.complete:
            return None
        return max(0, used - living)

    def _credit_reapers(self, container_id: str | None, series: dict[int, _Sightings]) -> None:
        """Attributes the CPU time of short-lived processes to the parents that reaped them."""
        # A parent's counter gains a child's whole life at once, so it is capped by what the cgroup leaves unexplained.
        unexplained = self.short_lived_millicores(container_id) or 0
        reaped = {}
        for pid, sample in self._table.processes.items():
            if unexplained and sample.container_id == container_id and sample.stat.children_ticks:
                readings = [(at, seen.stat.children_ticks) for at, seen in series[pid]]
                reaped[pid] = _cpu_rate(readings, sample.stat, self._tables[0].at, float("inf")) or 0
        share = min(1, unexplained / (sum(reaped.values()) or 1))
        for pid, rate in reaped.items():
            self._by_pid[pid].short_lived_millicores = round(rate * share) or None


def count_tasks(table: ProcessTable, container_id: str | None = None) -> Tasks | None:
    """A container's task counts, or the pod's."""
    listed = sum(table.listed.values()) if container_id is None else table.listed.get(container_id)
    if listed is None or not table.listed:
        return None
    stats = [sample.stat for sample in table.processes.values() if container_id in (None, sample.container_id)]
    unread = 0
    if table.unread_zombies:
        unread = sum(n for key, n in table.unread_zombies.items() if container_id in (None, key))
    if len(stats) < listed:
        return Tasks(listed + unread)
    states = [stat.state for stat in stats]
    return Tasks(
        processes=len(stats) + unread,
        threads=sum(map(_THREADS, stats)) + unread,
        uninterruptible=states.count("D"),
        stopped=states.count("T") + states.count("t"),
        zombie=None if table.unread_zombies is None else states.count("Z") + unread,
    )


def is_sandboxed(table: ProcessTable) -> bool:
    """Under gVisor or Kata, all of a pod's use is charged to its sandbox, and its containers' cgroups are empty."""
    return any(sample.sandbox_runtime for sample in table.processes.values())


def sandboxes(table: ProcessTable) -> set[str | None]:
    """The containers that look like a sandbox: those with an infra process, and empty ones, since CRI-O can drop it."""
    empty = {key for key, listed in table.listed.items() if key and not listed and table.complete and table.processes}
    return empty | {sample.container_id for sample in table.processes.values() if sample.is_infra}


def is_runtime_init(command: str) -> bool:
    """True for the process that sets a container's mounts up, and then becomes its first."""
    return command.startswith("runc:[") or command == "crun"
