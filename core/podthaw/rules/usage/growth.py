"""Tells a leak from a warm-up and from a garbage collector's sawtooth.

Time is cut into steps, and only the lowest reading of each counts. A leak is a floor that rises at an even pace.
"""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

from podthaw.rules.samples import CgroupSample

WARM_UP_SECONDS = 60
_STEPS = 4
_LEAST_RISE_BYTES = 2 << 20
_FALL_SHARE = 0.1
_LAST_STRETCH_SHARE = 0.85  # a heap is often allowed 75 or 80% of the limit, and its first filling is no leak
_UNSEEN_SECONDS = 10  # of a tooth's rise, between its last reading and its top
_PEAK_MEMORY_SECONDS = 600  # at least

Holders = Mapping[int | str, int]  # bytes, by a PID or a tmpfs's path


class Scale(NamedTuple):
    step_seconds: float
    horizon_seconds: float  # the shorter the look, the nearer the end must be for it to count
    last_stretch: bool = False  # it counts only near the limit, and then also while warming up


SCALES = (Scale(10, 60, last_stretch=True), Scale(30, 600), Scale(150, 7200), Scale(900, 86400))
JUDGED_AFTER_SECONDS = WARM_UP_SECONDS + _STEPS * SCALES[1].step_seconds


class Mark(NamedTuple):
    at: float
    bytes: int
    sample: CgroupSample
    holders: Holders | None  # noted only while memory rises


class _Floor(NamedTuple):
    closed: tuple[Mark, ...]  # the lowest mark of each step, for as long as they have risen
    opened_at: float
    lowest: Mark

    def add(self, mark: Mark, step_seconds: float) -> "_Floor":
        if mark.at - self.opened_at < step_seconds - 0.2:  # ticks jitter
            return self if mark.bytes >= self.lowest.bytes else self._replace(lowest=mark)
        rising = self.closed if self.closed and self.lowest.bytes > self.closed[-1].bytes else ()
        return _Floor((*rising, self.lowest)[-_STEPS:], mark.at, mark)


class Growth(NamedTuple):
    marks: tuple[Mark, ...]  # the floor, and then the latest
    bytes_per_second: float
    seconds_left: float


def _slope(earlier: Mark, later: Mark) -> float:
    return (later.bytes - earlier.bytes) / (later.at - earlier.at)


class Trend(NamedTuple):
    """The memory of one cgroup that cannot be reclaimed."""

    began_at: float
    latest: Mark
    floors: tuple[_Floor | None, ...]
    top_bytes: int  # since it last fell
    fell_at: float = float("-inf")
    fell_from_bytes: int = 0
    stride_bytes: int = 0  # its last rise between two readings

    @classmethod
    def begin(cls, at: float, held: int, sample: CgroupSample) -> "Trend":
        mark = Mark(at, held, sample, None)
        return cls(at, mark, tuple(_Floor((), at, mark) if scale.last_stretch else None for scale in SCALES), held)

    def add(self, at: float, held: int, sample: CgroupSample, holders: Callable[[], Holders]) -> "Trend":
        if at <= self.latest.at:
            return self
        mark = Mark(at, held, sample, holders() if held > self.latest.bytes else None)
        first = _Floor((), at, mark) if at - self.began_at >= WARM_UP_SECONDS else None
        floors = tuple(f.add(mark, s.step_seconds) if f else first for f, s in zip(self.floors, SCALES, strict=True))
        if self.top_bytes - held < max(_LEAST_RISE_BYTES, _FALL_SHARE * self.top_bytes):
            stride = held - self.latest.bytes if held > self.latest.bytes else self.stride_bytes
            return self._replace(latest=mark, floors=floors, top_bytes=max(self.top_bytes, held), stride_bytes=stride)
        earlier_peak = self.fell_from_bytes if at - self.fell_at < _PEAK_MEMORY_SECONDS else 0
        return Trend(self.began_at, mark, floors, held, at, max(self.top_bytes, earlier_peak), self.stride_bytes)

    def _is_one_more_tooth(self, first: Mark, scale: Scale) -> bool:
        """A single rise, to a height from which it has come down before."""
        remembered = self.latest.at - self.fell_at < max(_PEAK_MEMORY_SECONDS, scale.horizon_seconds)
        top = 1.05 * self.fell_from_bytes + _UNSEEN_SECONDS * _slope(first, self.latest)
        return remembered and self.fell_at <= first.at and self.latest.bytes <= top

    def growth(self, limit_bytes: int, already_flagged: bool) -> Growth | None:
        """By the shortest scale on which it shows. Once it is flagged, less will do."""
        for scale, floor in zip(SCALES, self.floors, strict=True):
            if floor is None or len(floor.closed) < _STEPS or self._is_one_more_tooth(floor.closed[0], scale):
                continue
            marks, latest = floor.closed, self.latest
            mean, slopes = _slope(marks[0], marks[-1]), [_slope(*pair) for pair in pairwise(marks)]
            goes_on = _slope(marks[-1], latest) >= (0.4 if already_flagged else 0.75) * mean
            even = all(0.4 * mean <= slope <= 2.5 * mean for slope in slopes) and slopes[-1] >= 0.75 * slopes[0]
            # A tooth's foot falls between readings too, so a sawtooth's floor seems to wander by one stride.
            least_rise = _LEAST_RISE_BYTES + self.stride_bytes * (self.fell_at > marks[0].at)
            seconds_left = max(0, limit_bytes - latest.bytes) / mean
            if (
                goes_on
                and (even or already_flagged)
                and marks[-1].bytes - marks[0].bytes >= least_rise
                and seconds_left <= scale.horizon_seconds * (2 if already_flagged else 1)
                and (not scale.last_stretch or latest.bytes >= _LAST_STRETCH_SHARE * limit_bytes)
            ):
                return Growth((*marks, latest), mean, seconds_left)
        return None
