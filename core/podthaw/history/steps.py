"""Downsamples seconds into steps, and steps into longer steps.

A step keeps its peaks, their times and their processes, however often it is merged. Percentiles cannot be merged, so
they come from a distribution: a count of seconds for each of a few hundred buckets, which are 4% apart.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from msgspec.structs import replace

from podthaw.history.model import (
    WHOLE,
    CgroupSeconds,
    Distribution,
    Distributions,
    GpuLevel,
    HistoryStep,
    PodSeconds,
    RecordedProcess,
)
from podthaw.usage.rates import highest

_BUCKET_RATIO = 1.04  # between neighbouring buckets. It is part of the stored format
_BUCKETS_PER_LOG = 1 / math.log(_BUCKET_RATIO)

ONE_STEP_SECONDS = 1 << 40  # a step length that puts any span into one step
_STEP_LENGTHS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
# A second that reaches this share of a peak counts as a part of it.
_NEAR_PEAK_SHARE = 0.7  # the highest second of a burst may be its last, in which its process has already gone
_MAX_BUSIEST = 3
_BESIDE_PEAK_SECONDS = 3
_SAME_BURST_SECONDS = 15
_STEADY_FACTOR = 3  # two seconds whose CPU use differs by less are taken to have the same busy processes
_CULPRIT_SHARE = 0.1  # a process that held less of a memory peak is not named as its cause
_NODE_CULPRIT_SHARE = 0.02  # the same for a node, which many pods share
_MAX_PARTS = 64  # a Downsampler merges a step's parts once it has so many, to bound its memory


def add_to_distribution(distribution: Distribution, values: Iterable[int | None], seconds_each: int = 1) -> None:
    for value in values:
        if value is not None:
            bucket = 1 + round(math.log(value) * _BUCKETS_PER_LOG) if value > 0 else 0
            distribution[bucket] = distribution.get(bucket, 0) + seconds_each


def add_distributions(total: Distributions, other: Distributions) -> None:
    for counts, other_counts in ((total.millicores, other.millicores), (total.kib, other.kib)):
        for bucket, seconds in other_counts.items():
            counts[bucket] = counts.get(bucket, 0) + seconds


def percentile(distribution: Distribution, percent: float) -> int | None:
    """The result is within 2% of the true percentile."""
    left = sum(distribution.values()) * percent / 100
    for bucket in sorted(distribution):
        left -= distribution[bucket]
        if left <= 0:
            return round(_BUCKET_RATIO ** (bucket - 1)) if bucket else 0
    return None


def step_length_for(seconds: float, points: int) -> int:
    """The shortest usual step length that covers `seconds` in at most `points` steps."""
    return next((length for length in _STEP_LENGTHS if points > 1 and seconds <= length * points), ONE_STEP_SECONDS)


def expand_column(values: list[int | None], seconds: int) -> list[int | None]:
    return values * seconds if len(values) == 1 else values


def drop_seconds_before(seconds: PodSeconds, at: int) -> PodSeconds:
    """Drops the seconds before `at`, which must be before `seconds.until`."""
    count = seconds.until - seconds.at
    skipped = at - seconds.at
    if skipped <= 0:
        return seconds

    def share(periods: int | None) -> int | None:
        return periods and periods * (count - skipped) // count

    series = {
        key: replace(
            columns,
            millicores=expand_column(columns.millicores, count)[skipped:],
            kib=expand_column(columns.kib, count)[skipped:],
            periods=share(columns.periods),
            throttled_periods=share(columns.throttled_periods),
        )
        for key, columns in seconds.series.items()
    }
    processes = {max(0, index - skipped): reading for index, reading in sorted(seconds.processes.items())}
    return replace(seconds, at=at, series=series, processes=processes)


def _busiest(moments: Iterable[Sequence[RecordedProcess]]) -> list[RecordedProcess]:
    """Ranks processes by their CPU use over all the moments, and returns each as it was at its busiest."""
    totals: dict[int, int] = {}
    best: dict[int, RecordedProcess] = {}
    for moment in moments:
        for process in moment:
            if process.millicores:
                totals[process.pid] = totals.get(process.pid, 0) + process.millicores
                if process.pid not in best or process.millicores > (best[process.pid].millicores or 0):
                    best[process.pid] = process
    return [best[pid] for pid in sorted(totals, key=totals.__getitem__, reverse=True)[:_MAX_BUSIEST]]


def _estimate_busiest(seconds: PodSeconds, index: int) -> list[RecordedProcess]:
    """A steady pod's processes are not read each second, so this scales the nearest reading with a similar CPU use."""
    cpu = expand_column(seconds.series[WHOLE].millicores, seconds.until - seconds.at)
    used = cpu[index] or 0
    for read_at in sorted(seconds.processes, key=lambda read_at: (read_at < index, abs(read_at - index))):
        busy = [process for process in seconds.processes[read_at] if process.millicores]
        used_then = cpu[read_at]
        if busy and used_then and used <= _STEADY_FACTOR * used_then and used_then <= _STEADY_FACTOR * used:
            return [replace(one, millicores=round((one.millicores or 0) * used / used_then)) for one in busy]
    return []


def _add_processes(step: HistoryStep, seconds: PodSeconds, first: int, cpu: list[int | None]) -> None:
    threshold = _NEAR_PEAK_SHARE * (step.peak_millicores or 0)
    near_peak = (first + offset for offset, used in enumerate(cpu) if used and used >= threshold)
    step.busiest = _busiest(seconds.processes.get(index, ()) for index in near_peak)
    if not step.busiest and step.peak_millicores and step.cpu_peak_at is not None:
        step.busiest = _estimate_busiest(seconds, step.cpu_peak_at - seconds.at)
    if step.memory_peak_at is not None:
        step.largest = _largest_around(seconds, step.memory_peak_at - seconds.at)


def _largest_around(seconds: PodSeconds, at_peak: int) -> RecordedProcess | None:
    """The largest process at the peak, or in a nearly as high second beside it, since a slow node reads late."""
    readings = seconds.processes
    kib = expand_column(seconds.series[WHOLE].kib, seconds.until - seconds.at)
    threshold = _NEAR_PEAK_SHARE * (kib[at_peak] or 0)
    # An idle pod's processes are not read again, so the last reading before the peak still holds.
    indices = [max((index for index in readings if index <= at_peak), default=at_peak)]
    for side in (range(at_peak + 1, len(kib)), range(at_peak - 1, -1, -1)):
        indices += takewhile(lambda index: (kib[index] or 0) >= threshold, side[:_BESIDE_PEAK_SECONDS])
    candidates = (process for index in indices for process in readings.get(index, ()))
    return max(candidates, key=lambda process: process.rss_bytes, default=None)


def culprit_of_memory(step: HistoryStep, of_a_node: bool = False) -> RecordedProcess | None:
    """The largest process, if it explains the peak. A peak can also be cache, a tmpfs, or a short-lived process."""
    share = _NODE_CULPRIT_SHARE if of_a_node else _CULPRIT_SHARE
    explains_peak = step.largest and step.largest.rss_bytes >= share * (step.peak_working_set_bytes or 0)
    return step.largest if explains_peak else None


def _step(at: int, cpu: list[int | None], kib: list[int | None]) -> HistoryStep:
    step = HistoryStep(at, at + len(cpu), len(cpu))
    if known := [value for value in cpu if value is not None]:
        step.millicores = sum(known) / len(known)
        step.peak_millicores = max(known)
        step.cpu_peak_at = at + cpu.index(step.peak_millicores)
    if known := [value for value in kib if value is not None]:
        step.working_set_bytes = (sum(known) << 10) // len(known)
        step.peak_working_set_bytes = max(known) << 10
        step.memory_peak_at = at + kib.index(step.peak_working_set_bytes >> 10)
    return step


def _steps_of(
    seconds: PodSeconds, key: str, columns: CgroupSeconds, length: int, since: int, until: int
) -> Iterator[HistoryStep]:
    count = seconds.until - seconds.at
    cpu, kib = expand_column(columns.millicores, count), expand_column(columns.kib, count)
    at, end = max(since, seconds.at), min(until, seconds.until)
    while at < end:
        next_at = min(end, (at // length + 1) * length)
        first, last = at - seconds.at, next_at - seconds.at
        step = _step(at, cpu[first:last], kib[first:last])
        at = next_at
        if step.millicores is None and step.working_set_bytes is None:
            continue
        if columns.periods is not None and columns.throttled_periods is not None:
            # The batch's periods are divided among its steps so that rounding loses none.
            step.periods = columns.periods * last // count - columns.periods * first // count
            throttled = columns.throttled_periods
            step.throttled_periods = throttled * last // count - throttled * first // count
            step.limit_millicores = columns.limit_millicores
        if key == WHOLE:
            step.highest_millicores = seconds.highest_millicores
            step.gpus = seconds.gpus
            _add_processes(step, seconds, first, cpu[first:last])
        yield step


def steps_of(
    seconds: PodSeconds, length: int, since: int = 0, until: int = ONE_STEP_SECONDS
) -> Iterator[tuple[str, HistoryStep]]:
    for key, columns in seconds.series.items():
        for step in _steps_of(seconds, key, columns, length, since, until):
            yield key, step


def _add_earlier_limits(whole: HistoryStep, steps: Sequence[HistoryStep]) -> None:
    """For a pod that was resized in place, counts the throttling under its earlier CPU limits separately."""
    whole.limit_millicores = max(steps, key=lambda step: step.until).limit_millicores
    for step in steps:
        if step.limit_millicores == whole.limit_millicores:
            whole.earlier_periods += step.earlier_periods
            whole.earlier_throttled_periods += step.earlier_throttled_periods
        else:
            whole.earlier_periods += step.periods or 0
            whole.earlier_throttled_periods += step.throttled_periods or 0


def _merge_cpu(whole: HistoryStep, steps: Sequence[HistoryStep]) -> None:
    peak = max(steps, key=lambda step: step.peak_millicores or 0)
    whole.millicores = sum((s.millicores or 0) * s.seconds for s in steps) / sum(s.seconds for s in steps)
    whole.peak_millicores, whole.cpu_peak_at = peak.peak_millicores, peak.cpu_peak_at
    whole.highest_millicores = highest(step.highest_millicores for step in steps)
    # Only the highest burst names processes, since another in the same hour may have had another cause.
    threshold = _NEAR_PEAK_SHARE * (peak.peak_millicores or 0)
    peak_at = peak.cpu_peak_at or 0
    whole.busiest = _busiest(
        step.busiest
        for step in steps
        if step.busiest
        and (step.peak_millicores or 0) >= threshold
        and step.at - _SAME_BURST_SECONDS <= peak_at <= step.until + _SAME_BURST_SECONDS
    )


def _merge_memory(whole: HistoryStep, steps: Sequence[HistoryStep]) -> None:
    peak = max(steps, key=lambda step: step.peak_working_set_bytes or 0)
    byte_seconds = sum((step.working_set_bytes or 0) * step.seconds for step in steps)
    whole.working_set_bytes = byte_seconds // sum(step.seconds for step in steps)
    whole.peak_working_set_bytes, whole.memory_peak_at = peak.peak_working_set_bytes, peak.memory_peak_at
    whole.largest = peak.largest


def merge_steps(steps: Sequence[HistoryStep]) -> HistoryStep:
    """Makes one step from those of one cgroup, or of several cgroups that followed each other."""
    if len(steps) == 1:
        return steps[0]
    whole = HistoryStep(min(s.at for s in steps), max(s.until for s in steps), sum(s.seconds for s in steps))
    if known := [s for s in steps if s.millicores is not None]:
        _merge_cpu(whole, known)
    if known := [s for s in steps if s.working_set_bytes is not None]:
        _merge_memory(whole, known)
    if known := [s for s in steps if s.periods is not None]:
        whole.periods = sum(s.periods or 0 for s in known)
        whole.throttled_periods = sum(s.throttled_periods or 0 for s in known)
        _add_earlier_limits(whole, known)
    if levels := [s.gpus for s in steps if s.gpus]:
        whole.gpus = GpuLevel(highest(g.percent for g in levels), highest(g.memory_bytes for g in levels))
    return whole


class Downsampler:
    """Merges the steps of each of a pod's series into steps of one length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._parts: dict[str, dict[int, list[HistoryStep]]] = {}

    def add(self, key: str, step: HistoryStep) -> None:
        parts = self._parts.setdefault(key, {}).setdefault(step.at // self.length, [])
        parts.append(step)
        if len(parts) >= _MAX_PARTS:
            parts[:] = [merge_steps(parts)]

    def steps(self) -> dict[str, list[HistoryStep]]:
        return {key: [merge_steps(parts[n]) for n in sorted(parts)] for key, parts in self._parts.items()}


def steps_within(steps: Iterable[HistoryStep], since: float, until: float) -> list[HistoryStep]:
    """A step that is partly within the span counts whole."""
    return [step for step in steps if step.until > since and step.at < until]


def round_for_storage(step: HistoryStep) -> HistoryStep:
    """Rounds the average CPU use unless it is small, since an integer takes a third of a float's bytes."""
    if step.millicores is None or (step.millicores % 1 and step.millicores < 20):
        return step
    return replace(step, millicores=round(step.millicores))
