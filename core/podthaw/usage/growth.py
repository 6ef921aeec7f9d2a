"""Finds the pace at which a disk or a node's memory fills.

A short burst looks like the start of a flood, so a forecast reaches only a few times as far as the growth has lasted.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct

FORECAST_REACH = 4  # times as long as the growth has lasted
_MAX_FORECAST_SECONDS = 6 * 3600
_BRIEF_FORECAST_SECONDS = 1800
_WINDOWS = (45, 60, 90, 135, 200, 300, 450, 700, 1000, 1500, 2400, 3600, 5400)  # seconds
_RECENT_POINTS = 40
_OLD_POINT_SECONDS = 90

Point = tuple[float, int]  # when, and how much was in use


class Growth(Struct, frozen=True, omit_defaults=True):
    per_second: float
    seconds: float  # for which it has kept that pace
    is_brief: bool = False  # a capture saw only these few seconds, so when it began is unknown

    def uses_up(self, room: float, reach: float = FORECAST_REACH) -> bool:
        """Whether the room is gone within the time that a forecast reaches."""
        seconds = _BRIEF_FORECAST_SECONDS / FORECAST_REACH if self.is_brief else self.seconds
        return room / self.per_second <= reach * min(seconds, _MAX_FORECAST_SECONDS / FORECAST_REACH)


def add_point(points: list[Point], at: float, used: int) -> None:
    """Older points are downsampled, and those beyond the longest window are dropped."""
    points.append((at, used))
    old = len(points) - _RECENT_POINTS
    if old > 0 and points[old][0] - points[old - 1][0] < _OLD_POINT_SECONDS:
        del points[old]
    while len(points) > 2 and at - points[1][0] > _WINDOWS[-1]:
        del points[0]


def _used_at(points: Sequence[Point], at: float) -> float:
    index = max(1, bisect_left(points, (at, 0)))
    (began, first), (ended, last) = points[index - 1], points[index]
    return first + (last - first) * (at - began) / (ended - began)


def _has_stopped(points: Sequence[Point], per_second: float) -> bool:
    """Whether it has paused for much longer than it did before. Some writers write in bursts."""
    pause = longest_pause = 0.0
    for (earlier, before), (at, used) in pairwise(points):
        if used - before > per_second * (at - earlier) / 4:
            longest_pause = max(longest_pause, pause)
            pause = 0
        else:
            pause += at - earlier
    return pause > 1.5 * longest_pause + 20


def steady_growth(points: Sequence[Point]) -> Growth | None:
    """Over the longest window in which each third grew about as much, at the pace of the shortest such window."""
    if len(points) < 4:
        return None
    now, used = points[-1]
    found: list[Growth] = []
    for seconds in _WINDOWS:
        began = now - seconds
        if began < points[0][0]:
            break
        first = _used_at(points, began)
        # One jump between two distant points would look steady.
        if used <= first or began > points[-3][0] - 1:
            continue
        marks = (first, _used_at(points, began + seconds / 3), _used_at(points, now - seconds / 3), used)
        if all(0.2 <= (after - before) / (used - first) <= 0.45 for before, after in pairwise(marks)):
            found.append(Growth((used - first) / seconds, seconds))
    if not found:
        return None
    growth = [one for one in found if abs(one.per_second / found[0].per_second - 1) <= 0.2][-1]
    recent = points[max(0, bisect_left(points, (now - growth.seconds, 0)) - 1) :]
    return None if _has_stopped(recent, growth.per_second) else growth


def brief_growth(points: Sequence[Point]) -> Growth | None:
    """Of a capture's few points, if it grew at a similar pace between each two."""
    paces = [(used - before) / (at - earlier) for (earlier, before), (at, used) in pairwise(points) if at > earlier]
    if len(paces) < 2 or min(paces) <= max(0, max(paces) / 4):
        return None
    (began, first), (now, used) = points[0], points[-1]
    return Growth((used - first) / (now - began), now - began, is_brief=True)
