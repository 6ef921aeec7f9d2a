"""MERGED"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

from msgspec.structs import replace

from podthaw.usage import rates
from podthaw.usage.conditions import Conditions
from podthaw.usage.gpus import GpuReading
from podthaw.usage.oom_log import Kill
from podthaw.usage.samples import (
    TICKS_PER_SECOND,
    CgroupSample,
    IoWaits,
    NetworkSample,
    PodExtras,
    PodSample,
    ProcessSample,
    ProcessTable,
    Stat,
)
from podthaw.usage.trends import Burn, CpuHistory, Trend, hot_threshold, pinned_threshold

# MERGED: The working set from second to second, with the peaks that fall between two readings.


class Level(NamedTuple):
    """Bytes, by the container's ID, and the pod's under None."""

    at: float
    held: dict[str | None, int]
    peaks: dict[str | None, int]  # since the level before, where higher than what is held now
    cgroups: dict[str | None, CgroupSample]


def _inactive(sample: CgroupSample) -> int:
    return (sample.usage_bytes or 0) - (sample.working_set_bytes or 0)


def _peak_between(before: CgroupSample, after: CgroupSample) -> int:
    """The kernel's high-water mark counts all cache, and tells only of a peak that is higher than any before it."""
    if after.peak_usage_bytes is None or before.peak_usage_bytes is None:
        return 0
    is_new = after.peak_usage_bytes > before.peak_usage_bytes
    return after.peak_usage_bytes - max(_inactive(before), _inactive(after)) if is_new else 0


def level_of(sample: PodSample, before: Level | None, watched_from_birth: bool) -> Level:
    unborn = CgroupSample(peak_usage_bytes=0 if before or watched_from_birth else None)
    level = Level(sample.at, {}, {}, {None: sample.pod, **sample.containers})  # type: ignore[dict-item]
    for key, cgroup in level.cgroups.items():
        if cgroup.working_set_bytes is not None:
            level.held[key] = cgroup.working_set_bytes
            peak = _peak_between(before.cgroups.get(key, unborn) if before else unborn, cgroup)
            if peak > cgroup.working_set_bytes:
                level.peaks[key] = peak
    return level


# MERGED: What is remembered of one pod.

Timed = TypeVar("Timed", PodSample, ProcessTable, PodExtras, Level)
History = TypeVar("History", bound="PodHistory")
IDLE_NS = 20_000_000  # two clock ticks: less than this does not show in any process's counters
_HIGHEST_SECONDS = 15
_KEPT_PROCESS_READINGS = 5000  # bounds the memory of a pod with thousands of processes


def window_of(items: Sequence[Timed], seconds: float) -> Sequence[Timed]:
    """The items that cover the last `seconds`."""
    first = len(items) - 1
    while first > 0 and items[first].at > items[-1].at - seconds + 0.1:
        first -= 1
    return items[max(first, 0) :]


class HotThread(NamedTuple):
    process: ProcessSample
    thread: Stat
    burn: Burn


class PodHistory:
    def __init__(self, cpus: int | None, keep_seconds: float = float("inf")) -> None:
        self.ceiling = rates.ceiling_ns(cpus)
        self.keep_seconds = keep_seconds
        self.cpu = CpuHistory(self.ceiling, keep_seconds)
        self.samples: Sequence[PodSample] = ()
        self.tables: Sequence[ProcessTable] = ()
        self.hot_threads: Mapping[tuple[int, int], HotThread] = {}
        self._before_the_gap: tuple[ProcessTable, Mapping[tuple[int, int], HotThread]] | None = None
        self.frozen_since: float | None = None
        self.highest_millicores: int | None = None
        self._highest_so_far = 0
        self.highest_working_set: int | None = None
        self.levels: Sequence[Level] = ()
        self.began_at = 0.0
        self.watched_from_birth = False
        self.extras: Sequence[PodExtras] = ()
        self.trends: Mapping[str | None, Trend] = {}  # by container; the pod's under None
        self.conditions = Conditions()
        self.gpus: GpuReading | None = None
        self.last_kill: Kill | None = None
        self.kills_accounted_for = 0  # those of `oom_kills` that were reported, or are older than this history
        self._oom_kills: dict[str, int] = {}
        self._logged_kills: dict[str, int] = {}

    def add_sample(self, sample: PodSample) -> None:
        self.began_at = self.began_at if self.samples else sample.at
        self.samples = window_of((*self.samples, sample), self.keep_seconds)
        self.cpu.threshold = hot_threshold(self.limit_millicores())
        self._note_highest_cpu()
        self.add_memory(sample)
        if not any(cgroup.frozen for cgroup in (sample.pod, *sample.containers.values())):
            self.frozen_since = None
        elif self.frozen_since is None:
            self.frozen_since = sample.at
        if killed := {key: container.oom_kills for key, container in sample.containers.items() if container.oom_kills}:
            self._oom_kills = self._oom_kills | killed

    def add_memory(self, sample: PodSample) -> None:
        """Of the sample it takes only the usage, the working set and the kernel's peak."""
        level = level_of(sample, self.levels[-1] if self.levels else None, self.watched_from_birth)
        self.levels = window_of((*self.levels, level), self.keep_seconds)
        self.highest_working_set = rates.highest(
            [self.highest_working_set, level.held.get(None), level.peaks.get(None)]
        )

    def resume(self, at: float, cpu_ns: int, highest: tuple[int | None, int | None], burn: Burn | None) -> None:
        """From where an earlier sidecar left off. The counter tells whether a burn went on in between."""
        self._highest_so_far = max(self._highest_so_far, highest[0] or 0)
        self.highest_millicores = rates.highest([self.highest_millicores, highest[0]])
        self.highest_working_set = rates.highest([self.highest_working_set, highest[1]])
        if burn:
            self.cpu.resume(at, cpu_ns, burn)

    @property
    def highest_millicores_so_far(self) -> int | None:
        """Also of a life that is shorter than the 15 s of the average."""
        return self._highest_so_far if self.cpu.observed_seconds else self.highest_millicores

    def add_sample_and_cpu(self, sample: PodSample) -> None:
        """For a reader that does not poll the CPU counter between samples."""
        self.add_sample(sample)
        if sample.pod.cpu_ns is not None:
            self.add_cpu(sample.at, sample.pod.cpu_ns)

    def add_cpu(self, at: float, cpu_ns: int) -> None:
        self.cpu.add(at, cpu_ns)
        self._note_highest_cpu()

    def add_cpu_readings(self, readings: Sequence[rates.Point]) -> None:
        if (highest := self.cpu.add_steady(readings, _HIGHEST_SECONDS)) is None:
            for at, cpu_ns in readings:
                self.add_cpu(at, cpu_ns)
        else:
            self.highest_millicores = self._highest_so_far = max(self._highest_so_far, round(highest / 1e6))

    def _note_highest_cpu(self) -> None:
        """A shorter span counts as if the rest had been idle, and is shown once a whole one was observed."""
        if (span := self.cpu.span(_HIGHEST_SECONDS)) is None:
            return
        seconds, used_ns = span
        whole = seconds >= _HIGHEST_SECONDS - 0.2
        if (average := used_ns / 1e6 / (seconds if whole else _HIGHEST_SECONDS)) > self._highest_so_far:
            self._highest_so_far = round(average)
        if whole or self.highest_millicores is not None:
            self.highest_millicores = self._highest_so_far

    def forget_processes(self) -> None:
        """For when they can no longer be read, so that what was true of them is not shown as if it still were."""
        if self.tables and self.hot_threads:
            self._before_the_gap = self.tables[-1], self.hot_threads
        self.tables, self.hot_threads, self.extras = (), {}, ()

    def add_table(self, table: ProcessTable) -> None:
        if self._before_the_gap:  # the counters tell whether a burn went on, or a starved node would never show one
            (before, self.hot_threads), self._before_the_gap = self._before_the_gap, None
            self._follow_hot_threads(before, table)
        elif self.tables:
            self._follow_hot_threads(self.tables[-1], table)
        tables = list(window_of((*self.tables, table), self.keep_seconds))
        if self.keep_seconds != float("inf") and len(tables) * len(table.processes) > _KEPT_PROCESS_READINGS:
            # Thin from the middle: rates need only the ends.
            del tables[len(tables) // 2 : min(len(tables) // 2 + 1, len(tables) - 2)]
        self.tables = tuple(tables)
        if table.extras:
            self.extras = window_of((*self.extras, table.extras), self.keep_seconds)

    @property
    def network(self) -> NetworkSample | None:
        return self.extras[-1].network if self.extras else None

    @property
    def io_waits(self) -> IoWaits | None:
        return self.extras[-1].io_waits if self.extras else None

    @property
    def waits_in_io_uring(self) -> bool:
        return any(one.io_waits and one.io_waits.io_uring for one in self.extras)

    @property
    def had_traffic(self) -> bool:
        """Between the last two readings. Until there are two, that is not ruled out."""
        return self.network is not None and (len(self.extras) < 2 or self.extras[-2].network != self.network)

    def tables_over(self, window: float) -> Sequence[ProcessTable]:
        """The tables of the CPU window. One holds for as long as the pod uses no CPU, so it is moved to the ends."""
        run, tables = self.cpu.last(window), list(self.tables)

        def holds_at(table: ProcessTable, point: rates.Point) -> bool:
            return table.at < point[0] and 0 <= point[1] - table.cpu_ns.get(None, point[1] + 1) < IDLE_NS

        if not (run and tables):
            return window_of(tables, window)
        if holds_at(tables[-1], run[-1]):
            tables.append(replace(tables[-1], at=run[-1][0]))
        first, *rest = window_of(tables, window)
        return [replace(first, at=run[0][0]) if rest and holds_at(first, run[0]) else first, *rest]

    def _copy(self, kind: type[History], **changes: object) -> History:
        """Shallow, which is enough: but for `cpu`, each attribute is replaced and never changed in place."""
        copied = object.__new__(kind)
        object.__setattr__(copied, "__dict__", vars(self) | changes)
        return copied

    def view(self) -> "HistoryView":
        return self._copy(HistoryView, cpu=self.cpu.copy())

    def until(self, at: float) -> Self:
        """The history as it was at that time."""
        cpu = CpuHistory(self.ceiling, self.keep_seconds)
        cpu.threshold = self.cpu.threshold
        for point in self.cpu.points:
            if point[0] <= at:
                cpu.add(*point)
        samples = tuple(sample for sample in self.samples if sample.at <= at) or self.samples[:1]
        tables = tuple(table for table in self.tables if table.at <= at)
        hot_threads = self.hot_threads if tables else {}
        extras = tuple(one for one in self.extras if one.at <= at)
        return self._copy(type(self), cpu=cpu, samples=samples, tables=tables, hot_threads=hot_threads, extras=extras)

    def at_its_fullest(self) -> Self:
        """An ending is noticed late. This is the moment before it at which the processes were largest."""
        if not self.tables:
            return self
        fullest = max(reversed(self.tables), key=lambda t: sum(p.stat.rss_bytes for p in t.processes.values()))
        return self.until(fullest.at)

    def note_kill(self, kill: Kill, old: bool = False) -> None:
        """An old one is from before this history, so the first sample may have counted it already."""
        key = kill.container_id or ""
        self._logged_kills = self._logged_kills | {key: self._logged_kills.get(key, 0) + kill.counted}
        logged = sum(self._logged_kills.values())
        self.kills_accounted_for = max(logged, self.kills_accounted_for + (0 if old else kill.counted))
        self.last_kill = kill

    def kills_by_container(self) -> dict[str, int]:
        keys = self._oom_kills.keys() | self._logged_kills.keys()
        return {key: max(self._oom_kills.get(key, 0), self._logged_kills.get(key, 0)) for key in keys}

    def note_oom_killed(self, container_ids: set[str]) -> None:
        """Count the runtime's reports too: a killed container's cgroup can vanish between two samples."""
        self._oom_kills = dict.fromkeys(container_ids, 1) | self._oom_kills

    @property
    def oom_kills(self) -> int | None:
        """On v1 a pod's own counter leaves out its containers'."""
        latest = self.samples[-1] if self.samples else None
        counted = sum(self.kills_by_container().values()) if self._oom_kills or self._logged_kills else None
        cgroups = (latest.pod, *latest.containers.values()) if latest else ()
        return rates.highest([counted, *(cgroup.oom_kills for cgroup in cgroups)])

    @property
    def unreported_kills(self) -> int:
        return max(0, (self.oom_kills or 0) - self.kills_accounted_for)

    @property
    def frozen(self) -> bool:
        """Seen in two samples: runc freezes a container briefly to update it."""
        return self.frozen_since is not None and self.frozen_since < self.samples[-1].at

    def limit_millicores(self, container_id: str | None = None) -> int | None:
        """The tightest quota on a container, or on any part of the pod."""
        if not self.samples:
            return None
        sample = self.samples[-1]
        tightest = sample.pod.limit_millicores
        if container_id is None and tightest:
            return tightest
        for key, container in sample.containers.items():
            if container.limit_millicores and container_id in (None, key):
                tightest = min(tightest or container.limit_millicores, container.limit_millicores)
        return tightest or None

    def pinned_thread(self, seconds: float) -> HotThread | None:
        if not self.hot_threads:
            return None
        now = max(self.tables[-1].at, (self.cpu.latest or (0, 0))[0])  # an idle pod gets no table
        pinned = [hot for hot in self.hot_threads.values() if hot.burn.sustained(now, seconds)]
        return min(pinned, key=lambda hot: hot.burn.since, default=None)

    def _follow_hot_threads(self, before: ProcessTable, table: ProcessTable) -> None:
        hot_threads = dict(self.hot_threads)
        for pid, process in table.processes.items():
            earlier = before.processes.get(pid)
            if earlier is None or earlier.stat.ticks == process.stat.ticks or table.at <= before.at:
                continue
            threshold = pinned_threshold(self.limit_millicores(process.container_id))
            needed = threshold / 1000 * TICKS_PER_SECOND * (table.at - before.at)
            if 2 * (process.stat.ticks - earlier.stat.ticks) < needed:  # far too little for any of its threads
                continue
            were = {pid: earlier.stat} if process.stat.threads == 1 == earlier.stat.threads else earlier.threads
            for tid, thread in ({pid: process.stat} if process.stat.threads == 1 else process.threads or {}).items():
                was = (were or {}).get(tid)
                if was and was.start_ticks == thread.start_ticks and thread.ticks - was.ticks >= needed:
                    known = hot_threads.get((tid, thread.start_ticks))
                    burn = known.burn.copy() if known else Burn()
                    burn.hot_during(before.at, table.at)
                    hot_threads[tid, thread.start_ticks] = HotThread(process, thread, burn)
        if hot_threads:
            self.hot_threads = {key: hot for key, hot in hot_threads.items() if hot.burn.ongoing(table.at)}


class HistoryView(PodHistory):
    """A history that never changes, so that any thread can read it with no lock."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a view of a history cannot be changed ({name})")

    def idle_until(self, at: float) -> "HistoryView":
        cpu = self.cpu.copy()
        cpu.idle_until(at)
        return self._copy(HistoryView, cpu=cpu)

    def with_cpu_readings(self, readings: Sequence[rates.Point]) -> "HistoryView":
        history = self._copy(PodHistory, cpu=self.cpu.copy())
        history.add_cpu_readings(readings)
        return history._copy(HistoryView)

    def with_oom_killed(self, container_ids: set[str]) -> "HistoryView":
        history = self._copy(PodHistory)
        history.note_oom_killed(container_ids)
        return history.view()
