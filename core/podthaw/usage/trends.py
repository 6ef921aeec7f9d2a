"""Finds the trends in a cgroup's readings over time: a CPU burn, and a memory leak.

CPU: `CpuHistory` keeps a few minutes of one counter. An interval between two readings is hot if its rate reaches a
threshold. `Burn` joins hot intervals across short dips, which is how a spike is told from a sustained burn.

Memory: a leak must be told from a warm-up, and from a garbage collector's sawtooth. `Trend` cuts time into steps, and
keeps only the lowest reading of each, the floor. A leak is a floor that rises at an even pace. This is done at four
lengths of step, so that fast and slow leaks both show with a few stored points.
"""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from podthaw.api.usage import Pattern
from podthaw.usage import rates
from podthaw.usage.samples import CgroupSample

_HISTORY_SECONDS = 300
_HOT_MILLICORES = 500
_PINNED_MILLICORES = 800
_IDLE_MILLICORES = 10
_SPIKE_MEMORY_SECONDS = 60
_MAX_COUNT = (1 << 63) - 1
_DIP_SECONDS = 5  # a pause for I/O or garbage collection does not end a burn

WARM_UP_SECONDS = 60
_STEPS = 4  # for which the floor must rise
_MIN_RISE_BYTES = 2 << 20
_FALL_SHARE = 0.1  # a drop by this much of the peak ends a tooth of a sawtooth
_NEAR_LIMIT_SHARE = 0.85  # a heap is often allowed 75 or 80% of the limit, and its first filling is no leak
_UNSEEN_SECONDS = 10  # of a tooth's rise, between its last reading and its top
_PEAK_MEMORY_SECONDS = 600  # at least


def hot_threshold(limit: int | None) -> float:
    return min(_HOT_MILLICORES, 0.7 * limit) if limit else _HOT_MILLICORES


def pinned_threshold(limit: int | None) -> float:
    return min(_PINNED_MILLICORES, 0.7 * limit) if limit else _PINNED_MILLICORES


class Burn:
    """The latest stretch of time in which a cgroup or a thread was hot."""

    __slots__ = ("hot_seconds", "last_hot", "since")

    def __init__(self) -> None:
        self.since = self.last_hot = float("-inf")
        self.hot_seconds = 0.0

    @classmethod
    def of(cls, since: float, hot_seconds: float) -> "Burn":
        burn = cls()
        burn.since = since
        burn.hot_seconds = hot_seconds
        return burn

    def copy(self) -> "Burn":
        burn = Burn()
        burn.since = self.since
        burn.last_hot = self.last_hot
        burn.hot_seconds = self.hot_seconds
        return burn

    def hot_during(self, start: float, end: float) -> None:
        """Add a hot interval, which goes on with this burn or begins a new one."""
        dipped_too_long = start - self.last_hot > min(_DIP_SECONDS, 0.25 * self.hot_seconds) + 1e-6
        # Frequent short bursts are not one burn: it must have been hot for most of the time.
        if dipped_too_long or self.hot_seconds + end - start < 0.75 * (end - self.since):
            self.since = start
            self.hot_seconds = 0.0
        self.hot_seconds += end - start
        self.last_hot = end

    def ongoing(self, now: float) -> bool:
        return now - self.last_hot <= _DIP_SECONDS

    def sustained(self, now: float, seconds: float) -> bool:
        return self.ongoing(now) and self.last_hot - self.since >= seconds


class CpuHistory:
    """The recent readings of one CPU counter. An idle stretch is stored as its two ends.

    The readings are kept in arrays, which are cheap to copy: each view of the node copies those of every running pod.
    `ceiling` is the highest possible rate, in nanoseconds a second, and `threshold` the rate in millicores that is hot.
    """

    __slots__ = ("_counts", "_times", "burn", "ceiling", "keep_seconds", "threshold")

    def __init__(self, ceiling: float, keep_seconds: float) -> None:
        self.keep_seconds = max(keep_seconds, _HISTORY_SECONDS)
        self._times, self._counts = array("d"), array("q")
        self.burn = Burn()
        self.ceiling = ceiling
        self.threshold = hot_threshold(None)

    @property
    def points(self) -> deque[rates.CounterPoint]:
        return deque(zip(self._times, self._counts, strict=True))

    @property
    def latest(self) -> rates.CounterPoint | None:
        return (self._times[-1], self._counts[-1]) if self._times else None

    @property
    def observed_seconds(self) -> float:
        return self._times[-1] - self._times[0] if self._times else 0

    def copy(self) -> "CpuHistory":
        copied = object.__new__(CpuHistory)
        copied._times, copied._counts = self._times[:], self._counts[:]
        copied.burn = self.burn.copy()
        copied.ceiling = self.ceiling
        copied.keep_seconds = self.keep_seconds
        copied.threshold = self.threshold
        return copied

    def resume(self, at: float, cpu_ns: int, earlier: Burn) -> None:
        """Continue an earlier sidecar's burn, which lasted until `at`, if the gap since then was hot on average."""
        if not self._times or (gap := self._times[0] - at) <= 0:
            return
        first_at, first_ns = self._times[0], self._counts[0]
        own = self.burn
        is_unbroken = len(self._times) == 1 or own.since == first_at
        if is_unbroken and self.threshold * 1e6 * gap <= first_ns - cpu_ns <= self.ceiling * gap:
            own.since = earlier.since
            own.last_hot = max(own.last_hot, first_at)
            own.hot_seconds += earlier.hot_seconds + gap

    def idle_until(self, at: float) -> None:
        """Record that the counter has not moved from its last reading until `at`."""
        if self._times and at > self._times[-1]:
            self.add(at, self._counts[-1])

    def add(self, at: float, cpu_ns: int) -> None:
        times, counts = self._times, self._counts
        cpu_ns &= _MAX_COUNT  # beyond it, a counter wraps
        if times:
            before = times[-1]
            used = cpu_ns - counts[-1]
            if not used and at > before and len(times) > 1 and counts[-2] == cpu_ns:
                times[-1] = at  # still idle
                return
            if not (at > before and 0 <= used <= self.ceiling * (at - before)):
                # The clock or the counter has jumped, so the earlier readings cannot be compared with this one.
                del times[:], counts[:]
                self.burn = Burn()
            elif used >= self.threshold * 1e6 * (at - before):
                self.burn.hot_during(before, at)
        times.append(at)
        counts.append(cpu_ns)
        while len(times) > 2 and times[1] <= at - self.keep_seconds:
            del times[0], counts[0]

    def add_steady(self, readings: Sequence[rates.CounterPoint], seconds: float) -> float | None:
        """A fast path for adding several readings. Returns the highest rate over any `seconds` that end at one of them.

        Returns None and adds nothing if a reading is idle or hot, or if less than `seconds` has been observed.
        """
        times, counts = self._times, self._counts
        if not times or times[0] > times[-1] - seconds:
            return None
        before, was_ns = times[-1], counts[-1]
        max_rate = min(self.threshold * 1e6, self.ceiling)
        for at, cpu_ns in readings:
            if not (0 < cpu_ns - was_ns < max_rate * (at - before) and cpu_ns <= _MAX_COUNT):
                return None
            before, was_ns = at, cpu_ns
        highest = 0.0
        for at, cpu_ns in readings:
            times.append(at)
            counts.append(cpu_ns)
            first = bisect_right(times, at - seconds + 0.1) - 1
            start = max(times[first], at - seconds) if counts[first] == counts[first + 1] else times[first]
            highest = max(highest, (cpu_ns - counts[first]) / (at - start))
        stale = min(len(times) - 2, bisect_right(times, before - self.keep_seconds) - 1)
        if stale > 0:
            del times[:stale], counts[:stale]
        return highest

    def _start_of(self, seconds: float) -> tuple[int, float]:
        """The index and the time at which the last `seconds` begin. An idle stretch is cut at exactly that time."""
        times, counts = self._times, self._counts
        cut = times[-1] - seconds
        first = max(0, bisect_right(times, cut + 0.1) - 1)  # ticks jitter
        is_idle = first + 1 < len(times) and counts[first] == counts[first + 1]
        return first, max(times[first], cut) if is_idle else times[first]

    def last(self, seconds: float) -> list[rates.CounterPoint]:
        """The points that cover the last `seconds`, or all if there are fewer."""
        if not self._times:
            return []
        first, start = self._start_of(seconds)
        run = list(zip(self._times[first:], self._counts[first:], strict=True))
        run[0] = start, run[0][1]
        return run

    def span(self, seconds: float) -> tuple[float, int] | None:
        """The seconds that `last` covers and the CPU time used in them, without building the points between."""
        if len(self._times) < 2:
            return None
        first, start = self._start_of(seconds)
        return self._times[-1] - start, self._counts[-1] - self._counts[first]

    def covering(self, seconds: float) -> list[rates.CounterPoint]:
        """As `last`, but empty unless the whole span was observed."""
        run = self.last(seconds)
        return run if run and run[-1][0] - run[0][0] >= seconds - 1 else []

    def pattern(self, millicores: int | None, sustained_seconds: float) -> Pattern | None:
        if millicores is None:
            return None
        now = self._times[-1]
        if self.burn.sustained(now, sustained_seconds):
            return Pattern.SUSTAINED
        was_sustained = self.burn.last_hot - self.burn.since >= sustained_seconds
        if now - self.burn.last_hot <= _SPIKE_MEMORY_SECONDS and not was_sustained:
            return Pattern.SPIKE
        return Pattern.IDLE if millicores < _IDLE_MILLICORES else Pattern.ACTIVE


BytesByHolder = Mapping[int | str, int]  # bytes, by a PID or a tmpfs's path


class Scale(NamedTuple):
    """One length of step at which growth is looked for."""

    step_seconds: float
    horizon_seconds: float  # growth counts only if it would reach the limit within this
    near_limit_only: bool = False  # growth counts only near the limit, but then even during the warm-up


SCALES = (Scale(10, 60, near_limit_only=True), Scale(30, 600), Scale(150, 7200), Scale(900, 86400))
JUDGED_AFTER_SECONDS = WARM_UP_SECONDS + _STEPS * SCALES[1].step_seconds


class MemoryPoint(NamedTuple):
    """One reading of the memory that cannot be reclaimed."""

    at: float
    bytes: int
    sample: CgroupSample
    holders: BytesByHolder | None  # noted only while memory rises


class _Floor(NamedTuple):
    """The lowest readings at one scale."""

    closed: tuple[MemoryPoint, ...]  # the lowest point of each finished step, for as long as they have risen
    opened_at: float  # when the current step began
    lowest: MemoryPoint  # in the current step

    def add(self, point: MemoryPoint, step_seconds: float) -> "_Floor":
        if point.at - self.opened_at < step_seconds - 0.2:  # ticks jitter
            return self if point.bytes >= self.lowest.bytes else self._replace(lowest=point)
        rising = self.closed if self.closed and self.lowest.bytes > self.closed[-1].bytes else ()
        return _Floor((*rising, self.lowest)[-_STEPS:], point.at, point)


class Growth(NamedTuple):
    marks: tuple[MemoryPoint, ...]  # the floor, and then the latest
    bytes_per_second: float
    seconds_left: float


def _slope(earlier: MemoryPoint, later: MemoryPoint) -> float:
    return (later.bytes - earlier.bytes) / (later.at - earlier.at)


class Trend(NamedTuple):
    """How one cgroup's unreclaimable memory has moved. It is immutable: `add` returns a new one."""

    began_at: float
    latest: MemoryPoint
    floors: tuple[_Floor | None, ...]  # one for each scale. None during the warm-up
    top_bytes: int  # since it last fell
    fell_at: float = float("-inf")
    fell_from_bytes: int = 0
    stride_bytes: int = 0  # its last rise between two readings

    @classmethod
    def begin(cls, at: float, held: int, sample: CgroupSample) -> "Trend":
        point = MemoryPoint(at, held, sample, None)
        return cls(at, point, tuple(_Floor((), at, point) if scale.near_limit_only else None for scale in SCALES), held)

    def add(self, at: float, held: int, sample: CgroupSample, holders: Callable[[], BytesByHolder]) -> "Trend":
        if at <= self.latest.at:
            return self
        point = MemoryPoint(at, held, sample, holders() if held > self.latest.bytes else None)
        first = _Floor((), at, point) if at - self.began_at >= WARM_UP_SECONDS else None
        floors = tuple(f.add(point, s.step_seconds) if f else first for f, s in zip(self.floors, SCALES, strict=True))
        if self.top_bytes - held < max(_MIN_RISE_BYTES, _FALL_SHARE * self.top_bytes):
            stride = held - self.latest.bytes if held > self.latest.bytes else self.stride_bytes
            return self._replace(latest=point, floors=floors, top_bytes=max(self.top_bytes, held), stride_bytes=stride)
        earlier_peak = self.fell_from_bytes if at - self.fell_at < _PEAK_MEMORY_SECONDS else 0
        return Trend(self.began_at, point, floors, held, at, max(self.top_bytes, earlier_peak), self.stride_bytes)

    def _is_one_more_tooth(self, first: MemoryPoint, scale: Scale) -> bool:
        """True if the rise is only the next tooth of a sawtooth: a single climb, to a height it has fallen from before."""
        remembered = self.latest.at - self.fell_at < max(_PEAK_MEMORY_SECONDS, scale.horizon_seconds)
        top = 1.05 * self.fell_from_bytes + _UNSEEN_SECONDS * _slope(first, self.latest)
        return remembered and self.fell_at <= first.at and self.latest.bytes <= top

    def growth(self, limit_bytes: int, already_flagged: bool) -> Growth | None:
        """The leak, at the shortest scale that shows one. Once flagged, the tests are looser, so the flag does not flap."""
        for scale, floor in zip(SCALES, self.floors, strict=True):
            if floor is None or len(floor.closed) < _STEPS or self._is_one_more_tooth(floor.closed[0], scale):
                continue
            marks = floor.closed
            latest = self.latest
            mean = _slope(marks[0], marks[-1])
            slopes = [_slope(*pair) for pair in pairwise(marks)]
            still_rising = _slope(marks[-1], latest) >= (0.4 if already_flagged else 0.75) * mean
            even = all(0.4 * mean <= slope <= 2.5 * mean for slope in slopes) and slopes[-1] >= 0.75 * slopes[0]
            min_rise = _MIN_RISE_BYTES
            if self.fell_at > marks[0].at:
                # A tooth's lowest point lies between readings too, so a sawtooth's floor seems to wander by one stride.
                min_rise += self.stride_bytes
            seconds_left = max(0, limit_bytes - latest.bytes) / mean
            if (
                still_rising
                and (even or already_flagged)
                and marks[-1].bytes - marks[0].bytes >= min_rise
                and seconds_left <= scale.horizon_seconds * (2 if already_flagged else 1)
                and (not scale.near_limit_only or latest.bytes >= _NEAR_LIMIT_SHARE * limit_bytes)
            ):
                return Growth((*marks, latest), mean, seconds_left)
        return None
