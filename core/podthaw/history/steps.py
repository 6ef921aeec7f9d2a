"""MERGED"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from podthaw.history.model import WHOLE, Columns, Distribution, GpuLevel, Seconds, Seen, Spread, Step
from podthaw.usage.rates import highest

# MERGED: Percentiles that can be added up: a count of seconds for each of a few hundred buckets, 4% apart.

_RATIO = 1.04  # part of the stored format
_PER_BUCKET = 1 / math.log(_RATIO)


def count_into(distribution: Distribution, values: Iterable[int | None], seconds_each: int = 1) -> None:
    for value in values:
        if value is not None:
            bucket = 1 + round(math.log(value) * _PER_BUCKET) if value > 0 else 0
            distribution[bucket] = distribution.get(bucket, 0) + seconds_each


def add_into(spread: Spread, other: Spread) -> None:
    for own, more in ((spread.millicores, other.millicores), (spread.kib, other.kib)):
        for bucket, seconds in more.items():
            own[bucket] = own.get(bucket, 0) + seconds


def percentile(distribution: Distribution, percent: float) -> int | None:
    """Within 2% of the true one."""
    left = sum(distribution.values()) * percent / 100
    for bucket in sorted(distribution):
        if (left := left - distribution[bucket]) <= 0:
            return round(_RATIO ** (bucket - 1)) if bucket else 0
    return None


# MERGED: Thins seconds into steps, and steps into longer ones. Each keeps its peaks, their times and their processes.

ALL_IN_ONE = 1 << 40
LENGTHS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_NEAR_PEAK_SHARE = 0.7  # the highest second of a burst may be its last, in which its process has already gone
_MOST_BUSIEST = 3
_BESIDE_PEAK_SECONDS = 3
_STEADY_FACTOR = 3
_TELLING_SHARE = 0.1
_FOLD_AT = 64


def length_for(seconds: float, points: int) -> int:
    return next((length for length in LENGTHS if points > 1 and seconds <= length * points), ALL_IN_ONE)


def whole_column(values: list[int | None], seconds: int) -> list[int | None]:
    return values * seconds if len(values) == 1 else values


def seconds_from(seconds: Seconds, at: int) -> Seconds:
    """Without those before `at`, which must be before their end."""
    count, skipped = seconds.until - seconds.at, at - seconds.at
    if skipped <= 0:
        return seconds

    def share(periods: int | None) -> int | None:
        return periods and periods * (count - skipped) // count

    series = {
        key: replace(
            columns,
            millicores=whole_column(columns.millicores, count)[skipped:],
            kib=whole_column(columns.kib, count)[skipped:],
            periods=share(columns.periods),
            throttled_periods=share(columns.throttled_periods),
        )
        for key, columns in seconds.series.items()
    }
    processes = {max(0, index - skipped): seen for index, seen in sorted(seconds.processes.items())}
    return replace(seconds, at=at, series=series, processes=processes)


def _busiest(moments: Iterable[Sequence[Seen]]) -> list[Seen]:
    """By what each used in all of those moments, and each as it was at its busiest."""
    totals: dict[int, int] = {}
    best: dict[int, Seen] = {}
    for moment in moments:
        for seen in moment:
            if seen.millicores:
                totals[seen.pid] = totals.get(seen.pid, 0) + seen.millicores
                if seen.pid not in best or seen.millicores > (best[seen.pid].millicores or 0):
                    best[seen.pid] = seen
    return [best[pid] for pid in sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_BUSIEST]]


def _as_at(seconds: Seconds, index: int) -> list[Seen]:
    """A steady pod's processes are not read each second. The nearest reading at about the same pace stands in."""
    cpu = whole_column(seconds.series[WHOLE].millicores, seconds.until - seconds.at)
    used = cpu[index] or 0
    for read in sorted(seconds.processes, key=lambda read: (read < index, abs(read - index))):
        busy, then = [seen for seen in seconds.processes[read] if seen.millicores], cpu[read]
        if busy and then and used <= _STEADY_FACTOR * then and then <= _STEADY_FACTOR * used:
            return [replace(seen, millicores=round((seen.millicores or 0) * used / then)) for seen in busy]
    return []


def _add_processes(step: Step, seconds: Seconds, first: int, cpu: list[int | None]) -> None:
    read, least = seconds.processes, _NEAR_PEAK_SHARE * (step.peak_millicores or 0)
    step.busiest = _busiest(read.get(first + i, ()) for i, used in enumerate(cpu) if used and used >= least)
    if not step.busiest and step.peak_millicores and step.cpu_peak_at is not None:
        step.busiest = _as_at(seconds, step.cpu_peak_at - seconds.at)
    if step.memory_peak_at is not None:
        step.largest = _largest_around(seconds, step.memory_peak_at - seconds.at)


def _largest_around(seconds: Seconds, at_peak: int) -> Seen | None:
    """Among the readings of the seconds on either side that were nearly as high, since a slow node reads late."""
    read, kib = seconds.processes, whole_column(seconds.series[WHOLE].kib, seconds.until - seconds.at)
    least = _NEAR_PEAK_SHARE * (kib[at_peak] or 0)
    # The processes of a pod that does not run stay as they were.
    indices = [max((index for index in read if index <= at_peak), default=at_peak)]
    for side in (range(at_peak + 1, len(kib)), range(at_peak - 1, -1, -1)):
        indices += takewhile(lambda index: (kib[index] or 0) >= least, side[:_BESIDE_PEAK_SECONDS])
    return max((seen for index in indices for seen in read.get(index, ())), key=lambda s: s.rss_bytes, default=None)


def culprit_of_memory(step: Step) -> Seen | None:
    """A peak can be cache, a tmpfs, or a process that lived between two readings."""
    is_telling = step.largest and step.largest.rss_bytes >= _TELLING_SHARE * (step.peak_working_set_bytes or 0)
    return step.largest if is_telling else None


def _step(at: int, cpu: list[int | None], kib: list[int | None]) -> Step:
    step = Step(at, at + len(cpu), len(cpu))
    if known := [value for value in cpu if value is not None]:
        step.millicores, step.peak_millicores = sum(known) / len(known), max(known)
        step.cpu_peak_at = at + cpu.index(step.peak_millicores)
    if known := [value for value in kib if value is not None]:
        step.working_set_bytes, step.peak_working_set_bytes = (sum(known) << 10) // len(known), max(known) << 10
        step.memory_peak_at = at + kib.index(step.peak_working_set_bytes >> 10)
    return step


def _steps_of(seconds: Seconds, key: str, columns: Columns, length: int, since: int, until: int) -> Iterator[Step]:
    count = seconds.until - seconds.at
    cpu, kib = whole_column(columns.millicores, count), whole_column(columns.kib, count)
    at, end = max(since, seconds.at), min(until, seconds.until)
    while at < end:
        next_at = min(end, (at // length + 1) * length)
        first, last = at - seconds.at, next_at - seconds.at
        step, at = _step(at, cpu[first:last], kib[first:last]), next_at
        if step.millicores is None and step.working_set_bytes is None:
            continue
        if columns.periods is not None and columns.throttled_periods is not None:  # shared out so that they add up
            step.periods = columns.periods * last // count - columns.periods * first // count
            held = columns.throttled_periods
            step.throttled_periods = held * last // count - held * first // count
            step.limit_millicores = columns.limit_millicores
        if key == WHOLE:
            step.highest_millicores, step.gpus = seconds.highest_millicores, seconds.gpus
            _add_processes(step, seconds, first, cpu[first:last])
        yield step


def steps_of(seconds: Seconds, length: int, since: int = 0, until: int = ALL_IN_ONE) -> Iterator[tuple[str, Step]]:
    for key, columns in seconds.series.items():
        for step in _steps_of(seconds, key, columns, length, since, until):
            yield key, step


def _add_earlier_limits(whole: Step, steps: Sequence[Step]) -> None:
    """Keeps apart the throttling under other CPU limits than the latest, for a pod that was resized in place."""
    whole.limit_millicores = max(steps, key=lambda step: step.until).limit_millicores
    for step in steps:
        if step.limit_millicores == whole.limit_millicores:
            whole.earlier_periods += step.earlier_periods
            whole.earlier_throttled_periods += step.earlier_throttled_periods
        else:
            whole.earlier_periods += step.periods or 0
            whole.earlier_throttled_periods += step.throttled_periods or 0


def merged(steps: Sequence[Step]) -> Step:
    """Of one cgroup, or of several that followed each other."""
    if len(steps) == 1:
        return steps[0]
    whole = Step(min(s.at for s in steps), max(s.until for s in steps), sum(s.seconds for s in steps))
    if known := [s for s in steps if s.millicores is not None]:
        top = max(known, key=lambda s: s.peak_millicores or 0)
        whole.millicores = sum((s.millicores or 0) * s.seconds for s in known) / sum(s.seconds for s in known)
        whole.peak_millicores, whole.cpu_peak_at = top.peak_millicores, top.cpu_peak_at
        whole.highest_millicores = max((h for s in known if (h := s.highest_millicores) is not None), default=None)
        least, near = _NEAR_PEAK_SHARE * (top.peak_millicores or 0), top.cpu_peak_at or 0
        # Only of that one burst: another in the same hour may have had another cause.
        whole.busiest = _busiest(
            s.busiest
            for s in known
            if s.busiest and (s.peak_millicores or 0) >= least and s.at - 15 <= near <= s.until + 15
        )
    if known := [s for s in steps if s.working_set_bytes is not None]:
        top = max(known, key=lambda s: s.peak_working_set_bytes or 0)
        held = sum((s.working_set_bytes or 0) * s.seconds for s in known)
        whole.working_set_bytes = held // sum(s.seconds for s in known)
        whole.peak_working_set_bytes, whole.memory_peak_at = top.peak_working_set_bytes, top.memory_peak_at
        whole.largest = top.largest
    if known := [s for s in steps if s.periods is not None]:
        whole.periods = sum(s.periods or 0 for s in known)
        whole.throttled_periods = sum(s.throttled_periods or 0 for s in known)
        _add_earlier_limits(whole, known)
    if levels := [s.gpus for s in steps if s.gpus]:
        whole.gpus = GpuLevel(highest(g.percent for g in levels), highest(g.memory_bytes for g in levels))
    return whole


class Thinned:
    """Gathers the steps of a pod's series into steps of one length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._parts: dict[str, dict[int, list[Step]]] = {}

    def add(self, key: str, step: Step) -> None:
        parts = self._parts.setdefault(key, {}).setdefault(step.at // self.length, [])
        parts.append(step)
        if len(parts) >= _FOLD_AT:
            parts[:] = [merged(parts)]

    def steps(self) -> dict[str, list[Step]]:
        return {key: [merged(parts[n]) for n in sorted(parts)] for key, parts in self._parts.items()}


def within(steps: Iterable[Step], since: float, until: float) -> list[Step]:
    """A step that is partly within the span counts whole."""
    return [step for step in steps if step.until > since and step.at < until]


def rounded(step: Step) -> Step:
    """For storage, where a whole number is a third of the size."""
    return (
        step
        if step.millicores is None or (step.millicores % 1 and step.millicores < 20)
        else replace(step, millicores=round(step.millicores))
    )
