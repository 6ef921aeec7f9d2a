"""Resamples a pod's frame to whole seconds, for the stored history.

The CPU counter, the memory and the processes are read at different times, and only when they may have changed. This
turns them into columns with a value for each second. It runs once for each batch, so a tick pays nothing for it.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter, sub
from typing import NamedTuple

from podthaw.history.model import WHOLE, CgroupSeconds, Checkpoint, GpuLevel, PodSeconds, RecordedProcess
from podthaw.text import short_id
from podthaw.usage.frame import PodFrame
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import NS_PER_TICK, TICKS_PER_SECOND, PodSample, ProcessSample, ProcessTable

_Column = list[int | None]
_Counters = tuple[int, dict[str | None, int]]  # a second, and the CPU time of the pod and of each container
_AVERAGE_SECONDS = 15
_MAX_BUSY = 3
_RSS = attrgetter("stat.rss_bytes")


class _Ticks(NamedTuple):
    """CPU time: the pod's, and by PID what each process used itself and gained from children that it reaped."""

    whole: float
    own: dict[int, float]
    reaped: dict[int, float]


def _collapsed(column: _Column) -> _Column:
    """A column of equal values is stored as one."""
    return column[:1] if column.count(column[0]) == len(column) else column


def _cpu(points: Sequence[tuple[int, float, int]], at: int, until: int) -> _Column:
    """Each point has its second, its exact time and the counter. Only the first point of each second counts."""
    column: _Column = [None] * (until - at)
    if not points:
        return column
    began, was_at, was_ns = points[0]
    for ended, when, cpu_ns in points:
        if ended > began:
            millicores = round((cpu_ns - was_ns) / 1e6 / (when - was_at))
            if at <= began == ended - 1 < until:
                column[began - at] = millicores
            elif (last := min(until, ended) - at) > (first := max(at, began) - at):
                column[first:last] = [millicores] * (last - first)
            began, was_at, was_ns = ended, when, cpu_ns
    return column


def _container_cpu(key: str, readings: Sequence[_Counters], pod: _Column, at: int) -> _Column:
    """A container's CPU use, as its share of the pod's.

    Its counter is read only after the pod has run, so its own rate would spread a burst over the idle time before it.
    """
    column: _Column = [None] * len(pod)
    for number, ((began, before), (ended, after)) in enumerate(pairwise(readings), 2):
        if key in after:
            whole = after[None] - before[None]
            share = min(1, max(0, after[key] - before.get(key, 0)) / whole) if whole > 0 else 0
            # A new container was not there during that idle time.
            first = max(0, (began if key in before else ended - 1) - at)
            last = len(pod) if number == len(readings) else max(0, ended - at)
            column[first:last] = [used and round(used * share) for used in pod[first:last]]
    return column


def _memory(
    key: str | None, levels: Sequence[tuple[int, dict[str | None, int], dict[str | None, int]]], count: int
) -> _Column:
    """A level holds until the next, and the second in which it was read has the peak that led up to it."""
    column: _Column = [None] * count
    highest, at_index = 0, None
    for index, held, peaks in levels:
        if index >= count:
            break
        value = held.get(key)
        column[max(0, index) :] = [None if value is None else value >> 10] * (count - max(0, index))
        if index != at_index:
            highest, at_index = 0, index
        highest = max(highest, peaks.get(key, 0), value or 0)
        if index >= 0 and highest:
            column[index] = highest >> 10
    return column


def _throttling(
    key: str | None, samples: Sequence[tuple[int, PodSample]], at: int, until: int
) -> tuple[int | None, int | None, int | None]:
    """The periods, those that were throttled, and the CPU limit."""
    periods = throttled = limit = None
    for (_, earlier), (second, later) in pairwise(samples):
        before, after = ((s.containers.get(key) if key else s.pod) for s in (earlier, later))
        if at < second <= until and after and after.limit_millicores and after.periods is not None:
            periods = (periods or 0) + max(0, after.periods - ((before and before.periods) or 0))
            throttled_before = (before and before.throttled_periods) or 0
            throttled = (throttled or 0) + max(0, (after.throttled_periods or 0) - throttled_before)
            limit = after.limit_millicores
    return periods, throttled, limit


def _seen(process: ProcessSample, millicores: int | None, by_children: bool = False) -> RecordedProcess:
    s = process.stat
    container = process.container_id and short_id(process.container_id)
    details = s.ppid, s.state, s.nice, s.threads, s.vms_bytes, s.user_ticks, s.system_ticks
    return RecordedProcess(s.pid, s.command, millicores, s.rss_bytes, by_children, container, *details)


def _ticks_between(before: ProcessTable, table: ProcessTable) -> _Ticks:
    whole = (table.cpu_ns.get(None, 0) - before.cpu_ns.get(None, 0)) / NS_PER_TICK
    found = _Ticks(whole, {}, {})
    for pid, process in table.processes.items():
        stat, was = process.stat, before.processes.get(pid)
        if was and was.stat is stat:  # it has not run
            continue
        if was and was.stat.start_ticks == stat.start_ticks:
            ticks, children = stat.ticks - was.stat.ticks, stat.children_ticks - was.stat.children_ticks
        elif stat.start_ticks >= (before.at - 1) * TICKS_PER_SECOND:
            ticks, children = stat.ticks, stat.children_ticks
        else:
            continue
        if ticks > 0:
            found.own[pid] = ticks
        if children > 0:
            found.reaped[pid] = children
    return found


def _of_the_last_second(tables: Sequence[ProcessTable], millicores: int) -> _Ticks:
    """A steady pod is read seldom, so the first reading of a burst also holds the steady seconds before it.

    Those are taken off, in the shares that the processes had before.
    """
    ticks = _ticks_between(tables[-2], tables[-1])
    seconds = tables[-1].at - tables[-2].at
    last = millicores * TICKS_PER_SECOND / 1000
    steady = ticks.whole - last
    if len(tables) < 3 or seconds < 1.5 or not 0 < 1.5 * steady < last * (seconds - 1):
        return ticks
    if (usual := _ticks_between(tables[-3], tables[-2])).whole <= 0:
        return ticks

    def less_the_usual(used: dict[int, float], before: dict[int, float]) -> dict[int, float]:
        left = {pid: own - before.get(pid, 0) * steady / usual.whole for pid, own in used.items()}
        return {pid: own for pid, own in left.items() if own > 0}

    return _Ticks(last, less_the_usual(ticks.own, usual.own), less_the_usual(ticks.reaped, usual.reaped))


def _busy(tables: Sequence[ProcessTable], millicores: int) -> list[RecordedProcess]:
    """The busiest processes, with their shares of the pod's CPU. What no living process used goes to the top reaper."""
    whole, own, reaped = _of_the_last_second(tables, millicores)
    if whole <= 0:
        return []
    users = [(ticks, pid, False) for pid, ticks in own.items()]
    unexplained = whole - sum(own.values())
    if reaped and unexplained > 0.2 * whole:
        reaper = max(reaped, key=reaped.__getitem__)
        users.append((min(reaped[reaper], unexplained), reaper, True))
    busiest: dict[int, RecordedProcess] = {}
    for ticks, pid, by_children in sorted(users, reverse=True)[:_MAX_BUSY]:
        share = round(millicores * min(1, ticks / whole))
        busiest.setdefault(pid, _seen(tables[-1].processes[pid], share, by_children))
    return list(busiest.values())


def _processes(
    tables: Sequence[ProcessTable], second: Callable[[float], int], cpu: _Column, at: int
) -> dict[int, list[RecordedProcess]]:
    found: dict[int, list[RecordedProcess]] = {}
    indices = [second(table.at) - at - 1 for table in tables]
    for number in range(max(0, bisect_left(indices, 0) - 1), bisect_left(indices, len(cpu))):
        index, table = indices[number], tables[number]
        used = cpu[index] if index >= 0 and number else None
        listed = _busy(tables[max(0, number - 2) : number + 1], used) if used else []
        largest = max(table.processes.values(), key=_RSS, default=None)
        if largest and all(seen.pid != largest.stat.pid for seen in listed):
            listed.append(_seen(largest, 0 if len(listed) < _MAX_BUSY and number else None))
        found[max(0, index)] = listed
    return found


def _highest_average(cpu: _Column, lead: int) -> int | None:
    """The highest average over any 15 s that end after the lead. A shorter life counts as if the rest had been idle."""
    if cpu.count(None) == len(cpu):
        return None
    totals = [0, *accumulate([value or 0 for value in cpu])]
    highest: int = max(map(sub, totals[lead + 1 :], totals[lead + 1 - _AVERAGE_SECONDS :]))
    return round(highest / _AVERAGE_SECONDS)


def _carry(history: PodHistory) -> Checkpoint | None:
    if (latest := history.cpu.latest) is None:
        return None
    at, cpu_ns = latest
    burn = history.cpu.burn
    hot = (burn.since, burn.hot_seconds) if burn.ongoing(at) else (None, 0)
    return Checkpoint(at, cpu_ns, history.highest_millicores, history.highest_working_set, *hot)


def _containers(frame: PodFrame) -> set[str]:
    """The IDs of those that get a series. Under gVisor or Kata none does, since they would all read 0."""
    if frame.has_sandboxed_runtime:
        return set()
    hidden = frame.sandboxes
    return {key for level in frame.history.levels for key in level.held if key and key not in hidden}


def _cpu_counters(history: PodHistory) -> list[tuple[float, dict[str | None, int]]]:
    """Those that were read with the processes, or where these cannot be read, those of the samples."""
    if history.tables:
        return [(table.at, table.cpu_ns) for table in history.tables]
    readings = []
    for sample in history.samples:
        cgroups = ((None, sample.pod), *sample.containers.items())
        readings.append((sample.at, {key: c.cpu_ns for key, c in cgroups if c.cpu_ns is not None}))
    return readings


def _while_present(own: _Column, kib: _Column, pod: _Column) -> _Column:
    """A container has no CPU figure while it is not there, and uses none in a second in which its pod uses none."""
    if None not in kib and 0 not in pod:
        return own
    column = own[:]
    for index, held in enumerate(kib):
        if held is None:
            column[index] = None
        elif pod[index] == 0:
            column[index] = 0
    return column


def resample(frame: PodFrame, offset: float, at: int, until: int) -> PodSeconds | None:
    """What the frame has of the seconds from `at` to `until`. `offset` turns a time since boot into the wall clock's."""

    def second(since_boot: float) -> int:
        return round(since_boot + offset)

    history = frame.timeline()
    if not history.samples:
        return None
    latest = history.cpu.latest
    lead = _AVERAGE_SECONDS - 1  # seconds before `at`, which the first average needs
    last = max(history.samples[-1].at, latest[0] if latest else 0)
    at, until = max(at, second(history.began_at) - 1), min(until, second(last))
    if until <= at:
        return None
    run = history.cpu.last(last + offset - at + lead + 2)
    with_lead = _cpu([(round(when + offset), when, cpu_ns) for when, cpu_ns in run], at - lead, until)
    cpu = with_lead[lead:]
    samples = [(second(sample.at), sample) for sample in history.samples]
    levels = [(second(level.at) - at - 1, level.held, level.peaks) for level in history.levels]
    series = {
        WHOLE: CgroupSeconds(
            _collapsed(cpu), _collapsed(_memory(None, levels, len(cpu))), *_throttling(None, samples, at, until)
        )
    }
    counters = [(second(when), used) for when, used in _cpu_counters(history) if None in used]
    for key in _containers(frame):
        kib = _memory(key, levels, len(cpu))
        if kib.count(None) < len(kib):
            own = _while_present(_container_cpu(key, counters, cpu, at), kib, cpu)
            series[short_id(key)] = CgroupSeconds(
                _collapsed(own), _collapsed(kib), *_throttling(key, samples, at, until)
            )
    processes = _processes(history.tables, second, cpu, at)
    gpus = GpuLevel(*frame.gpu_total) if history.gpus and history.gpus.uses else None
    return PodSeconds(at, until, series, processes, _highest_average(with_lead, lead), _carry(history), gpus)
