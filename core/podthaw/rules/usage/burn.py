"""Tells a spike from a sustained burn."""

from collections import deque
from itertools import takewhile

from podthaw.api.usage import Pattern
from podthaw.rules.usage import rates

_HISTORY_SECONDS = 300
_HOT_MILLICORES = 500
_PINNED_MILLICORES = 800
_IDLE_MILLICORES = 10
_SPIKE_MEMORY_SECONDS = 60
_DIP_SECONDS = 5  # a pause for I/O or garbage collection does not end a burn


def hot_threshold(limit: int | None) -> float:
    return min(_HOT_MILLICORES, 0.7 * limit) if limit else _HOT_MILLICORES


def pinned_threshold(limit: int | None) -> float:
    return min(_PINNED_MILLICORES, 0.7 * limit) if limit else _PINNED_MILLICORES


class Burn:
    """The latest stretch in which something was hot."""

    __slots__ = ("hot_seconds", "last_hot", "since")

    def __init__(self) -> None:
        self.since = self.last_hot = float("-inf")
        self.hot_seconds = 0.0

    @classmethod
    def of(cls, since: float, hot_seconds: float) -> "Burn":
        burn = cls()
        burn.since, burn.hot_seconds = since, hot_seconds
        return burn

    def copy(self) -> "Burn":
        burn = Burn()
        burn.since, burn.last_hot, burn.hot_seconds = self.since, self.last_hot, self.hot_seconds
        return burn

    def hot_during(self, start: float, end: float) -> None:
        # Frequent short bursts are not one burn: it must have been hot for most of the time.
        if start - self.last_hot > min(_DIP_SECONDS, 0.25 * self.hot_seconds) + 1e-6 or (
            self.hot_seconds + end - start < 0.75 * (end - self.since)
        ):
            self.since, self.hot_seconds = start, 0.0
        self.hot_seconds += end - start
        self.last_hot = end

    def ongoing(self, now: float) -> bool:
        return now - self.last_hot <= _DIP_SECONDS

    def sustained(self, now: float, seconds: float) -> bool:
        return self.ongoing(now) and self.last_hot - self.since >= seconds


class CpuHistory:
    """The recent readings of one CPU counter. An idle stretch is stored as its two ends."""

    __slots__ = ("burn", "ceiling", "keep_seconds", "points", "threshold")

    def __init__(self, ceiling: float, keep_seconds: float) -> None:
        self.keep_seconds = max(keep_seconds, _HISTORY_SECONDS)
        self.points: deque[rates.Point] = deque()
        self.burn = Burn()
        self.ceiling = ceiling
        self.threshold = hot_threshold(None)

    def copy(self) -> "CpuHistory":
        copied = object.__new__(CpuHistory)
        copied.points, copied.burn = self.points.copy(), self.burn.copy()
        copied.ceiling, copied.keep_seconds, copied.threshold = self.ceiling, self.keep_seconds, self.threshold
        return copied

    def resume(self, at: float, cpu_ns: int, earlier: Burn) -> None:
        """Goes on with a burn that lasted until `at`, if it was hot on average from then until the first point."""
        if not self.points or (gap := self.points[0][0] - at) <= 0:
            return
        (first_at, first_ns), own = self.points[0], self.burn
        is_unbroken = len(self.points) == 1 or own.since == first_at
        if is_unbroken and self.threshold * 1e6 * gap <= first_ns - cpu_ns <= self.ceiling * gap:
            own.since, own.last_hot = earlier.since, max(own.last_hot, first_at)
            own.hot_seconds += earlier.hot_seconds + gap

    def idle_until(self, at: float) -> None:
        """The counter has stood still since its last reading."""
        if self.points and at > self.points[-1][0]:
            self.add(at, self.points[-1][1])

    def add(self, at: float, cpu_ns: int) -> None:
        points = self.points
        if points:
            before, before_ns = points[-1]
            if cpu_ns == before_ns and at > before and len(points) > 1 and points[-2][1] == cpu_ns:
                points[-1] = (at, cpu_ns)
                return
            if not (at > before and 0 <= cpu_ns - before_ns <= self.ceiling * (at - before)):
                points.clear()
                self.burn = Burn()
            elif cpu_ns - before_ns >= self.threshold * 1e6 * (at - before):
                self.burn.hot_during(before, at)
        points.append((at, cpu_ns))
        while len(points) > 2 and points[1][0] <= at - self.keep_seconds:
            points.popleft()

    def last(self, seconds: float) -> list[rates.Point]:
        """The points that cover the last `seconds`, or all if there are fewer."""
        if not self.points:
            return []
        start = self.points[-1][0] - seconds + 0.1  # ticks jitter
        run = list(takewhile(lambda point: point[0] > start, reversed(self.points)))
        if len(run) < len(self.points):
            at, value = self.points[-len(run) - 1]
            run.append((max(at, start - 0.1), value) if run and value == run[-1][1] else (at, value))
        return run[::-1]

    def span(self, seconds: float) -> tuple[float, int] | None:
        """The length of `last` and the CPU time used in it, without the cost of the points between."""
        if len(self.points) < 2:
            return None
        (end, end_ns), (start, start_ns) = self.points[-1], self.points[-1]
        cut = end - seconds
        for at, cpu_ns in reversed(self.points):
            start, start_ns = max(at, cut) if cpu_ns == start_ns else at, cpu_ns
            if at <= cut + 0.1:
                break
        return end - start, end_ns - start_ns

    def covering(self, seconds: float) -> list[rates.Point]:
        """As `last`, but empty unless the whole span was observed."""
        run = self.last(seconds)
        return run if run and run[-1][0] - run[0][0] >= seconds - 1 else []

    def pattern(self, millicores: int | None, sustained_seconds: float) -> Pattern | None:
        if millicores is None:
            return None
        now = self.points[-1][0]
        if self.burn.sustained(now, sustained_seconds):
            return Pattern.SUSTAINED
        was_sustained = self.burn.last_hot - self.burn.since >= sustained_seconds
        if now - self.burn.last_hot <= _SPIKE_MEMORY_SECONDS and not was_sustained:
            return Pattern.SPIKE
        return Pattern.IDLE if millicores < _IDLE_MILLICORES else Pattern.ACTIVE
