"""The recent readings of one pod: its cgroups, its processes, its CPU counter and its memory.

They are read at different rates, so each has a series of its own. A PodHistory also holds what must outlast the
readings: the highest use so far, the hot threads, the trends of memory, the OOM kills and the conditions.

Only the sampler's thread changes a PodHistory. It replaces each attribute and never changes one in place, so a shallow
copy is a snapshot: the HistoryView that other threads read. `frame.PodFrame` derives the figures from either.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, Self, TypeVar

from msgspec.structs import replace

from podthaw.usage import rates
from podthaw.usage.conditions import PodConditions
from podthaw.usage.disks import PodDisk
from podthaw.usage.gpus import GpuReading
from podthaw.usage.hangs import Hangs
from podthaw.usage.oom_log import OomKill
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
    TmpfsSample,
)
from podthaw.usage.sockets import SocketHistory
from podthaw.usage.trends import Burn, BytesByHolder, CpuHistory, Trend, hot_threshold, pinned_threshold

IDLE_NS = 20_000_000  # two clock ticks: less than this does not show in any process's counters
LAST_MINUTE_SECONDS = 60
_EARLIER_STEP_SECONDS = 15
_ENDED_SECONDS = 120  # for the kubelet to report a container's end
_MAX_ENDED = 4
_HIGHEST_SECONDS = 15  # the span of the average in `highest_millicores`
_MAX_PROCESS_READINGS = 5000  # bounds the memory of a pod with thousands of processes
_MAX_HOLDERS = 8
_AT = attrgetter("at")


class MemoryLevel(NamedTuple):
    """The working sets at one second, in bytes: each container's by its ID, and the pod's under None."""

    at: float
    held: dict[str | None, int]
    peaks: dict[str | None, int]  # since the level before, where higher than what is held now
    cgroups: dict[str | None, CgroupSample]


def _inactive(sample: CgroupSample) -> int:
    return (sample.usage_bytes or 0) - (sample.working_set_bytes or 0)


def _peak_between(before: CgroupSample, after: CgroupSample) -> int:
    """A spike between two readings is caught only if it is the cgroup's highest so far. The kernel's peak counts all cache."""
    if after.peak_usage_bytes is None or before.peak_usage_bytes is None:
        return 0
    is_new = after.peak_usage_bytes > before.peak_usage_bytes
    return after.peak_usage_bytes - max(_inactive(before), _inactive(after)) if is_new else 0


def _memory_level(sample: PodSample, before: MemoryLevel | None, watched_from_birth: bool) -> MemoryLevel:
    before_birth = CgroupSample(peak_usage_bytes=0 if before or watched_from_birth else None)
    level = MemoryLevel(sample.at, {}, {}, {None: sample.pod, **sample.containers})  # type: ignore[dict-item]
    for key, cgroup in level.cgroups.items():
        if cgroup.working_set_bytes is not None:
            level.held[key] = cgroup.working_set_bytes
            peak = _peak_between(before.cgroups.get(key, before_birth) if before else before_birth, cgroup)
            if peak > cgroup.working_set_bytes:
                level.peaks[key] = peak
    return level


_Timed = TypeVar("_Timed", PodSample, ProcessTable, PodExtras, MemoryLevel)
_History = TypeVar("_History", bound="PodHistory")


def window_of(items: Sequence[_Timed], seconds: float) -> Sequence[_Timed]:
    """The items that cover the last `seconds`."""
    if not items:
        return items
    first = bisect_right(items, items[-1].at - seconds + 0.1, key=_AT) - 1  # ticks jitter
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
        self.earlier_samples: Sequence[PodSample] = ()  # a few from before `samples`, for a container's last minute
        self._before_endings: Sequence[tuple[float, set[str], HistoryView]] = ()  # when, and which containers went
        self.tables: Sequence[ProcessTable] = ()
        self.hot_threads: Mapping[tuple[int, int], HotThread] = {}
        self._before_the_gap: tuple[ProcessTable, Mapping[tuple[int, int], HotThread]] | None = None
        self.frozen_since: float | None = None
        self.highest_millicores: int | None = None
        self._highest_so_far = 0
        self.highest_working_set: int | None = None
        self.levels: Sequence[MemoryLevel] = ()
        self.began_at = 0.0
        self.watched_from_birth = False
        self.extras: Sequence[PodExtras] = ()
        self.trends: Mapping[str | None, Trend] = {}  # by container; the pod's under None
        self.conditions = PodConditions()
        self.sockets = SocketHistory()
        self.gpus: GpuReading | None = None
        self.hangs = Hangs()
        self.disk: PodDisk | None = None  # None where nothing checks the disks
        self.last_kill: OomKill | None = None
        self._latest_kills: Sequence[OomKill] = ()
        self.kills_accounted_for = 0  # those of `oom_kills` that were reported, or are older than this history
        self._oom_kills: dict[str, int] = {}
        self._logged_kills: dict[str, int] = {}

    def add_sample(self, sample: PodSample) -> None:
        if not self.samples:
            self.began_at = sample.at
        elif self._before_endings or self.samples[-1].containers.keys() != sample.containers.keys():
            self._note_endings(sample)
        samples = (*self.samples, sample)
        self.samples = window_of(samples, self.keep_seconds)
        for dropped in samples[: -len(self.samples)]:
            self._keep_earlier(dropped, sample.at)
        self.cpu.threshold = hot_threshold(self.limit_millicores())
        self._note_highest_cpu()
        self.add_memory(sample)
        if not any(cgroup.frozen for cgroup in (sample.pod, *sample.containers.values())):
            self.frozen_since = None
        elif self.frozen_since is None:
            self.frozen_since = sample.at
        if killed := {key: container.oom_kills for key, container in sample.containers.items() if container.oom_kills}:
            self._oom_kills = self._oom_kills | killed

    def _keep_earlier(self, dropped: PodSample, now: float) -> None:
        earlier = [one for one in self.earlier_samples if now - one.at <= LAST_MINUTE_SECONDS]
        is_spaced = not earlier or dropped.at - earlier[-1].at >= _EARLIER_STEP_SECONDS
        if is_spaced and now - dropped.at <= LAST_MINUTE_SECONDS:
            earlier.append(dropped)
        self.earlier_samples = earlier or ()

    def _note_endings(self, sample: PodSample) -> None:
        """Keeps the history as it was when a container's cgroup went, since its end is reported later."""
        kept = [entry for entry in self._before_endings if sample.at - entry[0] < _ENDED_SECONDS]
        if gone := self.samples[-1].containers.keys() - sample.containers.keys():
            kept.append((sample.at, gone, self._copy(HistoryView, cpu=self.cpu.copy(), _before_endings=())))
        self._before_endings = kept[-_MAX_ENDED:]

    def before_the_end_of(self, container_id: str) -> "PodHistory":
        """The history from before the first sample that lacked the container, or else this one."""
        return next((view for _, gone, view in reversed(self._before_endings) if container_id in gone), self)

    def add_memory(self, sample: PodSample) -> None:
        """Takes only the usage, the working set and the kernel's peak from the sample."""
        level = _memory_level(sample, self.levels[-1] if self.levels else None, self.watched_from_birth)
        self.levels = window_of((*self.levels, level), self.keep_seconds)
        self.highest_working_set = rates.highest(
            [self.highest_working_set, level.held.get(None), level.peaks.get(None)]
        )

    def resume(self, at: float, cpu_ns: int, highest: tuple[int | None, int | None], burn: Burn | None) -> None:
        """Continues from where an earlier sidecar left off. The counter tells whether a burn went on in between."""
        self._highest_so_far = max(self._highest_so_far, highest[0] or 0)
        self.highest_millicores = rates.highest([self.highest_millicores, highest[0]])
        self.highest_working_set = rates.highest([self.highest_working_set, highest[1]])
        if burn:
            self.cpu.resume(at, cpu_ns, burn)

    @property
    def highest_millicores_so_far(self) -> int | None:
        """Unlike `highest_millicores`, this is known for a pod that has run for less than the 15 s of the average."""
        return self._highest_so_far if self.cpu.observed_seconds else self.highest_millicores

    def add_sample_and_cpu(self, sample: PodSample) -> None:
        """For a reader that does not poll the CPU counter between samples."""
        self.add_sample(sample)
        if sample.pod.cpu_ns is not None:
            self.add_cpu(sample.at, sample.pod.cpu_ns)

    def add_cpu(self, at: float, cpu_ns: int) -> None:
        self.cpu.add(at, cpu_ns)
        self._note_highest_cpu()

    def add_cpu_readings(self, readings: Sequence[rates.CounterPoint]) -> None:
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
        self.sockets = SocketHistory()

    def add_table(self, table: ProcessTable) -> None:
        if self._before_the_gap:  # the counters tell whether a burn went on, or a starved node would never show one
            before, self.hot_threads = self._before_the_gap
            self._before_the_gap = None
            self._follow_hot_threads(before, table)
        elif self.tables:
            self._follow_hot_threads(self.tables[-1], table)
        tables = window_of((*self.tables, table), self.keep_seconds)
        if self.keep_seconds != float("inf") and len(tables) * len(table.processes) > _MAX_PROCESS_READINGS:
            # Drop from the middle: rates need only the ends.
            middle = len(tables) // 2
            if middle < len(tables) - 2:
                tables = (*tables[:middle], *tables[middle + 1 :])
        self.tables = tables
        if table.extras:
            self.extras = window_of((*self.extras, table.extras), self.keep_seconds)
            self.sockets = self.sockets.add(table.extras.sockets)

    @property
    def network(self) -> NetworkSample | None:
        return self.extras[-1].network if self.extras else None

    @property
    def tmpfs(self) -> Sequence[TmpfsSample] | None:
        return self.extras[-1].tmpfs if self.extras else None

    @property
    def io_waits(self) -> IoWaits | None:
        return self.extras[-1].io_waits if self.extras else None

    @property
    def waits_in_io_uring(self) -> bool:
        return any(one.io_waits and one.io_waits.io_uring for one in self.extras)

    @property
    def had_traffic(self) -> bool:
        """Whether the counters moved between the last two readings. With one reading, they may have."""
        return self.network is not None and (len(self.extras) < 2 or self.extras[-2].network != self.network)

    def largest_holders(self) -> BytesByHolder:
        """The bytes in the largest processes and in each tmpfs."""
        sizes = [(p.stat.rss_bytes, pid) for table in self.tables[-1:] for pid, p in table.processes.items()]
        holders: dict[int | str, int] = {pid: size for size, pid in sorted(sizes, reverse=True)[:_MAX_HOLDERS]}
        holders.update((tmpfs.path, tmpfs.used_bytes) for tmpfs in self.tmpfs or ())
        return holders

    def update_trends(self) -> None:
        """Adds the latest sample to the memory trend of the pod, and to that of each container with a limit.

        The pod's trend starts again when its containers change. Swap counts too, or a leak would seem to stop when it
        reaches the limit and goes on in swap.
        """
        latest = self.samples[-1]
        same_containers = len(self.samples) < 2 or self.samples[-2].containers.keys() == latest.containers.keys()
        trends = {}
        for key, sample in ((None, latest.pod), *latest.containers.items()):
            if (held := sample.unreclaimable_bytes) is not None and (key is None or sample.limit_bytes):
                held += sample.swap_bytes or 0
                if (key or same_containers) and key in self.trends:
                    trends[key] = self.trends[key].add(latest.at, held, sample, self.largest_holders)
                else:
                    trends[key] = Trend.begin(latest.at, held, sample)
        self.trends = trends

    def tables_over(self, window: float) -> Sequence[ProcessTable]:
        """The tables of the CPU window. A table stays true while the pod uses no CPU, so it is dated to the window's ends."""
        run = self.cpu.last(window)
        tables = list(self.tables)

        def holds_at(table: ProcessTable, point: rates.CounterPoint) -> bool:
            return table.at < point[0] and 0 <= point[1] - table.cpu_ns.get(None, point[1] + 1) < IDLE_NS

        if not (run and tables):
            return window_of(tables, window)
        if holds_at(tables[-1], run[-1]):
            tables.append(replace(tables[-1], at=run[-1][0]))
        first, *rest = window_of(tables, window)
        return [replace(first, at=run[0][0]) if rest and holds_at(first, run[0]) else first, *rest]

    def _copy(self, kind: type[_History], **changes: object) -> _History:
        """A shallow copy. Only `cpu` is changed in place, so the caller replaces that where it matters."""
        copied = object.__new__(kind)
        object.__setattr__(copied, "__dict__", vars(self) | changes)
        return copied

    def view(self) -> "HistoryView":
        return self._copy(HistoryView, cpu=self.cpu.copy())

    def trimmed(self) -> "HistoryView":
        """A snapshot for a condition to keep, so it leaves out what is large and what analyzers do not read.

        That is the per-second readings and all but the latest processes. The tracked conditions go too: each holds such
        a snapshot, and the chain would grow without end.
        """
        return self._copy(
            HistoryView,
            cpu=CpuHistory(self.ceiling, self.keep_seconds),
            levels=(),
            earlier_samples=(),
            _before_endings=(),
            tables=self.tables[-1:],
            _before_the_gap=None,
            conditions=self.conditions._replace(tracked={}),
        )

    def idle_until(self, at: float) -> "HistoryView":
        cpu = self.cpu.copy()
        cpu.idle_until(at)
        return self._copy(HistoryView, cpu=cpu)

    def with_cpu_readings(self, readings: Sequence[rates.CounterPoint]) -> "HistoryView":
        history = self._copy(PodHistory, cpu=self.cpu.copy())
        history.add_cpu_readings(readings)
        return history._copy(HistoryView)

    def with_oom_killed(self, container_ids: set[str]) -> "HistoryView":
        history = self._copy(PodHistory)
        history.note_oom_killed(container_ids)
        return history.view()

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
        """The history up to when the processes were largest. A pod's end is noticed late, when they have shrunk or gone."""
        if not self.tables:
            return self
        fullest = max(reversed(self.tables), key=lambda t: sum(p.stat.rss_bytes for p in t.processes.values()))
        return self.until(fullest.at)

    def note_kill(self, kill: OomKill, old: bool = False) -> None:
        """An old kill is from before this history, so the first sample may have counted it already."""
        key = kill.container_id or ""
        self._logged_kills = self._logged_kills | {key: self._logged_kills.get(key, 0) + kill.counted}
        logged = sum(self._logged_kills.values())
        if not old:
            self.kills_accounted_for += kill.counted
        self.kills_accounted_for = max(logged, self.kills_accounted_for)
        self.last_kill = kill
        self._latest_kills = (*self._latest_kills, kill)[-_MAX_ENDED:]

    def kill_in(self, container_id: str) -> OomKill | None:
        """The latest OOM kill in that run of a container."""
        kills = (*self._latest_kills, self.last_kill)
        return next((kill for kill in reversed(kills) if kill and kill.container_id == container_id), None)

    def kills_by_container(self) -> dict[str, int]:
        keys = self._oom_kills.keys() | self._logged_kills.keys()
        return {key: max(self._oom_kills.get(key, 0), self._logged_kills.get(key, 0)) for key in keys}

    def note_oom_killed(self, container_ids: set[str]) -> None:
        """Count the runtime's reports too: a killed container's cgroup can vanish between two samples."""
        self._oom_kills = dict.fromkeys(container_ids, 1) | self._oom_kills

    @property
    def oom_kills(self) -> int | None:
        """On v1 a pod's own counter leaves out its containers'."""
        kills = sum(self.kills_by_container().values()) if self._oom_kills or self._logged_kills else None
        if self.samples:
            latest = self.samples[-1]
            for cgroup in (latest.pod, *latest.containers.values()):
                if cgroup.oom_kills is not None and (kills is None or cgroup.oom_kills > kills):
                    kills = cgroup.oom_kills
        return kills

    @property
    def unreported_kills(self) -> int:
        return max(0, (self.oom_kills or 0) - self.kills_accounted_for)

    @property
    def frozen(self) -> bool:
        """True only if two samples show it, since runc freezes a container briefly to update it."""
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
            if process.stat.threads == 1:  # the threads of such a process are not read
                threads = {pid: process.stat}
                earlier_threads = {pid: earlier.stat} if earlier.stat.threads == 1 else earlier.threads
            else:
                threads = process.threads or {}
                earlier_threads = earlier.threads
            for tid, thread in threads.items():
                was = (earlier_threads or {}).get(tid)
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
