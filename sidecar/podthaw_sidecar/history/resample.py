"""Lays what the sampler remembers of a pod onto whole seconds. It is done in batches, so a tick pays nothing for it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import attrgetter, sub
from typing import NamedTuple

from podthaw.history.model import WHOLE, Carry, Columns, GpuLevel, Seconds, Seen
from podthaw.text import short_id
from podthaw.usage.gpus import added_up
from podthaw.usage.processes import is_sandboxed, sandboxes
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import NS_PER_TICK, TICKS_PER_SECOND, PodSample, ProcessSample, ProcessTable

Column = list[int | None]
Counters = tuple[int, dict[str | None, int]]  # a second, and the CPU time of the pod and of each container
_AVERAGE_SECONDS = 15
_MOST_BUSY = 3
_RSS = attrgetter("stat.rss_bytes")


class Ticks(NamedTuple):
    """CPU time: the pod's, and by PID what each process used itself and gained from children that it reaped."""

    whole: float
    own: dict[int, float]
    reaped: dict[int, float]


def _short(column: Column) -> Column:
    return column[:1] if column.count(column[0]) == len(column) else column


def _cpu(points: Sequence[tuple[int, float, int]], at: int, until: int) -> Column:
    """Each point has its second, its exact time and the counter. One in the same second as the last is passed over."""
    column: Column = [None] * (until - at)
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


def _container_cpu(key: str, readings: Sequence[Counters], pod: Column, at: int) -> Column:
    """Its share of the pod's. It is read only after the pod has run, and its own rate would spread a burst over the rest before."""
    column: Column = [None] * len(pod)
    for number, ((began, before), (ended, after)) in enumerate(pairwise(readings), 2):
        if key in after:
            whole = after[None] - before[None]
            share = min(1, max(0, after[key] - before.get(key, 0)) / whole) if whole > 0 else 0
            # A new container was not there during that rest.
            first = max(0, (began if key in before else ended - 1) - at)
            last = len(pod) if number == len(readings) else max(0, ended - at)
            column[first:last] = [used and round(used * share) for used in pod[first:last]]
    return column


def _memory(
    key: str | None, levels: Sequence[tuple[int, dict[str | None, int], dict[str | None, int]]], count: int
) -> Column:
    """A level holds until the next, and the second in which it was read has the peak that led up to it."""
    column: Column = [None] * count
    highest, at_index = 0, None
    for index, held, peaks in levels:
        if index >= count:
            break
        value = held.get(key)
        column[max(0, index) :] = [None if value is None else value >> 10] * (count - max(0, index))
        highest, at_index = max(highest if index == at_index else 0, peaks.get(key, 0), value or 0), index
        if index >= 0 and highest:
            column[index] = highest >> 10
    return column


def _throttling(
    key: str | None, samples: Sequence[tuple[int, PodSample]], at: int, until: int
) -> tuple[int | None, int | None, int | None]:
    """The periods, those that were throttled, and the CPU limit."""
    periods = held = limit = None
    for (_, earlier), (second, later) in pairwise(samples):
        before, after = ((s.containers.get(key) if key else s.pod) for s in (earlier, later))
        if at < second <= until and after and after.limit_millicores and after.periods is not None:
            periods = (periods or 0) + max(0, after.periods - ((before and before.periods) or 0))
            held = (held or 0) + max(0, (after.throttled_periods or 0) - ((before and before.throttled_periods) or 0))
            limit = after.limit_millicores
    return periods, held, limit


def _seen(process: ProcessSample, millicores: int | None, by_children: bool = False) -> Seen:
    s = process.stat
    container = process.container_id and short_id(process.container_id)
    details = s.ppid, s.state, s.nice, s.threads, s.vms_bytes, s.user_ticks, s.system_ticks
    return Seen(s.pid, s.command, millicores, s.rss_bytes, by_children, container, *details)


def _ticks_between(before: ProcessTable, table: ProcessTable) -> Ticks:
    whole = (table.cpu_ns.get(None, 0) - before.cpu_ns.get(None, 0)) / NS_PER_TICK
    found = Ticks(whole, {}, {})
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


def _of_the_last_second(tables: Sequence[ProcessTable], millicores: int) -> Ticks:
    """A steady pod is read seldom, so the first reading of a burst also holds the steady seconds before it.

    Those are taken off, in the shares that the processes had before.
    """
    ticks, seconds = _ticks_between(tables[-2], tables[-1]), tables[-1].at - tables[-2].at
    last = millicores * TICKS_PER_SECOND / 1000
    steady = ticks.whole - last
    if len(tables) < 3 or seconds < 1.5 or not 0 < 1.5 * steady < last * (seconds - 1):
        return ticks
    if (usual := _ticks_between(tables[-3], tables[-2])).whole <= 0:
        return ticks

    def less_the_usual(used: dict[int, float], before: dict[int, float]) -> dict[int, float]:
        left = {pid: own - before.get(pid, 0) * steady / usual.whole for pid, own in used.items()}
        return {pid: own for pid, own in left.items() if own > 0}

    return Ticks(last, less_the_usual(ticks.own, usual.own), less_the_usual(ticks.reaped, usual.reaped))


def _busy(tables: Sequence[ProcessTable], millicores: int) -> list[Seen]:
    """Each with its share of the pod's CPU. What no living process has used goes to those that reaped children."""
    whole, own, reaped = _of_the_last_second(tables, millicores)
    users = [(ticks, pid, False) for pid, ticks in own.items()]
    unexplained = whole - sum(own.values())
    if reaped and unexplained > 0.2 * whole:
        reaper = max(reaped, key=reaped.__getitem__)
        users.append((min(reaped[reaper], unexplained), reaper, True))
    busiest: dict[int, Seen] = {}
    for ticks, pid, by_children in sorted(users, reverse=True)[:_MOST_BUSY] if whole > 0 else ():
        share = round(millicores * min(1, ticks / whole))
        busiest.setdefault(pid, _seen(tables[-1].processes[pid], share, by_children))
    return list(busiest.values())


def _processes(
    tables: Sequence[ProcessTable], second: Callable[[float], int], cpu: Column, at: int
) -> dict[int, list[Seen]]:
    found: dict[int, list[Seen]] = {}
    indices = [second(table.at) - at - 1 for table in tables]
    for number in range(max(0, bisect_left(indices, 0) - 1), bisect_left(indices, len(cpu))):
        index, table = indices[number], tables[number]
        used = cpu[index] if index >= 0 and number else None
        listed = _busy(tables[max(0, number - 2) : number + 1], used) if used else []
        largest = max(table.processes.values(), key=_RSS, default=None)
        if largest and all(seen.pid != largest.stat.pid for seen in listed):
            listed.append(_seen(largest, 0 if len(listed) < _MOST_BUSY and number else None))
        found[max(0, index)] = listed
    return found


def _highest_average(cpu: Column, lead: int) -> int | None:
    """Over any 15 s that end after the lead. A shorter life counts as if the rest had been idle."""
    if cpu.count(None) == len(cpu):
        return None
    totals = [0, *accumulate([value or 0 for value in cpu])]
    highest: int = max(map(sub, totals[lead + 1 :], totals[lead + 1 - _AVERAGE_SECONDS :]))
    return round(highest / _AVERAGE_SECONDS)


def _carry(history: PodHistory) -> Carry | None:
    if (latest := history.cpu.latest) is None:
        return None
    (at, cpu_ns), burn = latest, history.cpu.burn
    hot = (burn.since, burn.hot_seconds) if burn.ongoing(at) else (None, 0)
    return Carry(at, cpu_ns, history.highest_millicores, history.highest_working_set, *hot)


def _containers(history: PodHistory) -> set[str]:
    """Under gVisor or Kata they would all read 0."""
    if any(map(is_sandboxed, history.tables[-1:])):
        return set()
    hidden = sandboxes(history.tables[-1]) if history.tables else set()
    return {key for level in history.levels for key in level.held if key and key not in hidden}


def harvest(history: PodHistory, offset: float, at: int, until: int) -> Seconds | None:
    """What it has of those seconds. `offset` turns a time since boot into the wall clock's."""

    def second(since_boot: float) -> int:
        return round(since_boot + offset)

    if not history.samples:
        return None
    latest, lead = history.cpu.latest, _AVERAGE_SECONDS - 1
    last = max(history.samples[-1].at, latest[0] if latest else 0)
    at, until = max(at, second(history.began_at) - 1), min(until, second(last))
    if until <= at:
        return None
    run = history.cpu.last(last + offset - at + lead + 2)
    with_lead = _cpu([(round(when + offset), when, cpu_ns) for when, cpu_ns in run], at - lead, until)
    cpu, samples = with_lead[lead:], [(second(sample.at), sample) for sample in history.samples]
    levels = [(second(level.at) - at - 1, level.held, level.peaks) for level in history.levels]
    series = {
        WHOLE: Columns(_short(cpu), _short(_memory(None, levels, len(cpu))), *_throttling(None, samples, at, until))
    }
    readings: list[tuple[float, dict[str | None, int]]] = [(table.at, table.cpu_ns) for table in history.tables]
    if not history.tables:  # the processes cannot be read
        for sample in history.samples:
            cgroups = ((None, sample.pod), *sample.containers.items())
            readings.append((sample.at, {key: c.cpu_ns for key, c in cgroups if c.cpu_ns is not None}))
    counters = [(second(when), used) for when, used in readings if None in used]
    for key in _containers(history):
        own, kib = _container_cpu(key, counters, cpu, at), _memory(key, levels, len(cpu))
        # While it is there, it uses no CPU in a second in which its pod uses none.
        own = [
            None if held is None else 0 if whole == 0 else used for used, held, whole in zip(own, kib, cpu, strict=True)
        ]
        if kib.count(None) < len(kib):
            series[short_id(key)] = Columns(_short(own), _short(kib), *_throttling(key, samples, at, until))
    processes = _processes(history.tables, second, cpu, at)
    gpus = GpuLevel(*added_up(history.gpus.uses)) if history.gpus and history.gpus.uses else None
    return Seconds(at, until, series, processes, _highest_average(with_lead, lead), _carry(history), gpus)
