"""MERGED"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import Record, format_time
from podthaw.api.usage import FROZEN, MEMORY_GROWING, MEMORY_STALLED, OOM_KILLED, OomScope
from podthaw.history.model import RESTARTED, WHOLE, Mark, Past, Sizes, Spread, Step
from podthaw.history.query import throttled_percent
from podthaw.history.runs import kills_among, workload_of
from podthaw.history.steps import add_into, merged, percentile
from podthaw.text import amount, count, length_of_time
from podthaw.usage import rates

# MERGED: Whether a workload has run well for long enough that its use can be taken for its need.
# MERGED:
# MERGED: A pod that crashes, waits to become Ready or is frozen uses little, and so does one that has not yet met its daily peak.
# MERGED: Only the time since the workload's last trouble counts, in any of its pods and containers.

ENOUGH_RUNS = 3
_NEVER_FINISH = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController")
_TROUBLES = {
    OOM_KILLED: "OOM kill",
    RESTARTED: "restart",
    FROZEN: "freeze",
    MEMORY_GROWING: "steady growth of memory",
    MEMORY_STALLED: "stall for memory",
}


def has_succeeded(past: Past) -> bool:
    """A replica too can exit with 0, when it is evicted or its node shuts down."""
    return past.run.ending == "Succeeded" and (past.run.workload or "").partition("/")[0] not in _NEVER_FINISH


def watched_seconds(parts: Iterable[tuple[Step, int]]) -> int:
    """Of each step, the seconds after the time that comes with it. Pods that ran side by side count once."""
    seconds = end = 0
    for step, since in sorted(parts, key=lambda part: max(part[0].at, part[1])):
        start = max(step.at, since)
        seconds += max(0, min(step.seconds - (start - step.at), step.until - max(end, start)))
        end = max(end, step.until)
    return seconds


def _troubles(past: Past) -> Iterator[tuple[int, str]]:
    for mark in past.marks:
        if mark.type in _TROUBLES:
            yield mark.until, _TROUBLES[mark.type]
    if past.run.ending in ("Succeeded", "Failed") and not has_succeeded(past):
        ends = [steps[-1].until for steps in past.steps.values() if steps]
        yield max(ends, default=past.run.started_at or past.run.created_at or 0), "failed pod"


def _healthy_seconds(pasts: Iterable[Past], series: str, since: int) -> int:
    return watched_seconds(
        (merged(past.steps[series]), max(since, past.run.ready_at or 0))
        for past in pasts
        if past.steps.get(series) and not past.run.unready
    )


def too_little_running(pasts: Sequence[Past], container: str, is_init: bool, least_seconds: int) -> str | None:
    """Why the workload's pods have not shown enough of that container, or None if they have."""
    since, trouble = max((found for past in pasts for found in _troubles(past)), default=(0, ""))
    measured = [past for past in pasts if past.steps.get(container)]
    starts_since = [past for past in measured if past.steps[container][0].at >= since]
    successes = sum(map(has_succeeded, starts_since))
    seconds = _healthy_seconds(measured, container, since)
    if is_init and len(starts_since) >= ENOUGH_RUNS:  # it may run for only seconds, so its pods' time stands in
        seconds = max(seconds, _healthy_seconds(measured, WHOLE, since))
    if seconds >= max(1, least_seconds) or successes >= ENOUGH_RUNS:
        return None
    seen = f"it was seen to run well for {length_of_time(seconds, math.floor)}"
    if trouble:
        seen += f" since its workload's last {trouble}, at {format_time(since)}"
    if any(past.run.unready and not past.run.ending for past in measured):
        seen += ", and a pod is not Ready"
    needed = length_of_time(least_seconds)
    if any(has_succeeded(past) or (past.run.workload or "").startswith("Job/") for past in pasts):
        needed += f", or {count(ENOUGH_RUNS, 'run')} in a row that succeed"
    elif is_init:
        needed += f", which for an init container may be its pods' time once {ENOUGH_RUNS} have started"
    return f"{seen}. Lowering takes {needed}"


# MERGED: Requests and limits that fit what a workload's containers have used.
# MERGED:
# MERGED: The history alone gives what a container needs, and the present amounts never multiply into that. So following the
# MERGED: advice and asking again changes nothing. An amount that is below the need is always raised. One that is above it is
# MERGED: lowered, and a missing limit added, only if `healthy` finds enough running and the caller knows of no unseen pod.

_MIB, _LARGEST_PAGE = 1 << 20, 64 << 10
_REQUEST_MARGIN, _LIMIT_MARGIN = 1.15, 1.3
_AFTER_A_KILL, _AFTER_THROTTLING = 1.5, 2
_THROTTLED_SHARE = 0.05
_LEAST_MILLICORES, _LEAST_BYTES = 10, 16 * _MIB  # the runtime needs about that much to start a container
_ONE_CPU = 1000
_STARTUP_SECONDS = 120
_PERIODS_AFTER_A_RESIZE = 600  # a minute, before which a new CPU limit is not judged
_SAME_TIME_SECONDS = 60  # the nodes do not answer in the same second


class Amounts(Record):
    request_millicores: int | None = None
    limit_millicores: int | None = None
    request_bytes: int | None = None
    limit_bytes: int | None = None


class Used(Record):
    average_millicores: int | None = None
    p90_millicores: int | None = None
    peak_millicores: int | None = None
    throttled_percent: int | None = None
    p99_working_set_bytes: int | None = None
    peak_working_set_bytes: int | None = None
    oom_kills: int | None = None


class Recommendation(Record):
    namespace: str
    workload: str
    container: str
    pods: int
    since: str
    until: str
    observed_seconds: int  # for which at least one of its pods was watched
    used: Used
    current: Amounts
    recommended: Amounts | None = None  # absent where nothing may be lowered, and nothing needs raising
    notes: list[str] = []
    init_container: bool = False
    raises_only: bool = False  # too little is known to lower an amount or to add a limit


class Bounds(NamedTuple):
    """What a namespace's LimitRanges allow a container of one resource."""

    minimum: float = 0
    maximum: float = math.inf
    max_ratio: float = math.inf  # of the limit to the request


@dataclass
class Template:
    """What the next pod of a workload will get, which can differ from what its last pod had."""

    containers: dict[str, Amounts]
    init_containers: set[str] = field(default_factory=set)
    cpu: Bounds = field(default_factory=Bounds)
    memory: Bounds = field(default_factory=Bounds)
    has_pod_resources: bool = False
    controller: str | None = None  # the object that manages the workload


class _Pair(NamedTuple):
    """Of one resource."""

    request: int | None
    limit: int | None


class _Instance(NamedTuple):
    """The container in one pod."""

    past: Past
    step: Step
    spread: Spread
    sizes: Sizes


def _rounded_up(value: float, least: int) -> int:
    """To two digits."""
    unit = 10 ** max(0, len(str(math.ceil(value))) - 2)
    return max(least, math.ceil(value / unit - 1e-9) * unit)


def _millicores(value: float) -> int:
    return _rounded_up(value, _LEAST_MILLICORES)


def _bytes(value: float) -> int:
    return _rounded_up(value / _MIB, _LEAST_BYTES // _MIB) * _MIB


def _past_startup(instances: Sequence[_Instance]) -> list[_Instance]:
    """Leaves out the pods that did little more than start, unless all are as short. A start often takes much CPU."""
    longest = max(one.step.seconds for one in instances)
    return [one for one in instances if one.step.seconds >= min(_STARTUP_SECONDS, longest / 4)]


def _used(instances: Sequence[_Instance], kills: int) -> Used:
    """Every replica must fit, so the heaviest counts. The CPU time of runs to their end is taken together."""
    whole, telling = merged([one.step for one in instances]), _past_startup(instances)
    cpu = [(one.step, one.spread) for one in telling]
    if sum(has_succeeded(one.past) for one in instances) >= ENOUGH_RUNS:
        cpu = [(whole, pooled := Spread())]
        for one in instances:
            add_into(pooled, one.spread)
    p90 = rates.highest(percentile(spread.millicores, 90) for _, spread in cpu)
    p99 = rates.scaled(rates.highest(percentile(one.spread.kib, 99) for one in instances), 1024)
    return Used(
        rates.highest(rates.scaled(step.millicores) for step, _ in cpu),
        p90 and min(p90, whole.peak_millicores or p90),
        whole.peak_millicores,
        rates.highest(throttled_percent(one.step) for one in telling),
        p99 and min(p99, whole.peak_working_set_bytes or p99),
        whole.peak_working_set_bytes,
        kills,
    )


def _limit_against_throttling(instances: Sequence[_Instance], current: int | None, notes: list[str]) -> int:
    """Twice the highest limit that throttled a pod, whatever the limit is now."""
    least, throttled = 0, []
    for one in instances:
        step = one.step
        limit = step.limit_millicores or one.sizes.limit_millicores or 0
        periods = (step.periods or 0) - step.earlier_periods
        share = ((step.throttled_periods or 0) - step.earlier_throttled_periods) / max(1, periods)
        if limit and share >= _THROTTLED_SHARE and (not step.earlier_periods or periods >= _PERIODS_AFTER_A_RESIZE):
            throttled.append((limit, share))
        elif step.earlier_throttled_periods >= _THROTTLED_SHARE * max(1, step.earlier_periods):
            least = max(least, limit)  # it was resized in place, and this limit has cured it
    if not throttled:
        return least
    limit, share = max(throttled)
    needed = _millicores(_AFTER_THROTTLING * limit)
    if current and current < needed:
        notes.append(
            f"A limit of {limit}m throttled it in {share:.0%} of the periods, so it may want more CPU than it showed. "
            "Raise the limit, and ask again."
        )
    return max(least, needed)


def _cpu_need(instances: Sequence[_Instance], used: Used, current: _Pair, notes: list[str]) -> _Pair | None:
    if used.p90_millicores is None or used.peak_millicores is None:
        return None
    # The average is the higher of the two where short bursts do all the work.
    request = _millicores(_REQUEST_MARGIN * max(used.p90_millicores, used.average_millicores or 0))
    telling = _past_startup(instances)
    if len(telling) < len(instances):  # a pod that is too young to raise the request can still keep it from falling
        youngest = sorted(instances, key=lambda one: one.step.seconds)[: len(instances) - len(telling)]
        wanted = _millicores(_REQUEST_MARGIN * max(one.step.millicores or 0 for one in youngest))
        request = max(request, min(wanted, current.request or wanted))
    limit = max(
        _millicores(_LIMIT_MARGIN * used.peak_millicores),
        _limit_against_throttling(telling, current.limit, notes),
        # A second's peak does not show the bursts within it, which the present limit lets through.
        min(current.limit or _ONE_CPU, _ONE_CPU),
    )
    return _Pair(request, limit)


def _memory_need(kills: Sequence[tuple[Mark, Sizes]], used: Used, current: _Pair, notes: list[str]) -> _Pair | None:
    if used.p99_working_set_bytes is None or used.peak_working_set_bytes is None:
        return None
    request = _bytes(_REQUEST_MARGIN * used.p99_working_set_bytes)
    limit = _bytes(_LIMIT_MARGIN * used.peak_working_set_bytes)
    limits = [mark.limit_bytes or sizes.limit_bytes for mark, sizes in kills if mark.reason != OomScope.NODE]
    if reached := rates.highest(limits):
        request, limit = max(request, _bytes(reached)), max(limit, _bytes(_AFTER_A_KILL * reached))
        killed = f"It was OOM-killed {count(len(limits), 'time')}, at a limit of up to {amount(reached)}"
        if current.limit and current.limit > reached:
            notes.append(f"{killed}, which has been raised since.")
        else:
            notes.append(f"{killed}, so what it needs is unknown and may be more than this.")
    elif limits:
        request = max(request, _bytes(used.peak_working_set_bytes), current.request or 0)
        limit = max(limit, current.limit or 0)
        notes.append(
            f"It was OOM-killed {count(len(limits), 'time')} with no known limit, so what it needs is unknown "
            "and its memory is not lowered."
        )
        return _Pair(request, limit if current.limit else None)
    elif kills:
        request = max(request, _bytes(used.peak_working_set_bytes))
        notes.append(
            "It was killed when its node ran out of memory. A request that covers its peak guards against that."
        )
    return _Pair(request, limit)


def _advised(current: _Pair, need: _Pair | None, raises_only: bool, bounds: Bounds) -> _Pair:
    if need is None:
        return current
    request, limit = need.request or 0, need.limit
    if raises_only:
        request = max(request, current.request or 0)
        limit = current.limit and max(limit or 0, current.limit)
    request = int(max(min(request, max(bounds.maximum, current.request or 0)), bounds.minimum))
    if limit is None:
        return _Pair(request, None)
    limit = max(request, int(min(limit, max(bounds.maximum, current.limit or 0))))
    return _Pair(max(request, math.ceil(limit / bounds.max_ratio)), limit)


def _current(instances: Sequence[_Instance], in_template: Amounts | None) -> Amounts:
    """The template's, or else those of the pod that started last among the pods that ran last."""
    end = max(one.step.until for one in instances)
    last = [one for one in instances if one.step.until >= end - _SAME_TIME_SECONDS]
    sizes = max(last, key=lambda one: (not one.past.run.ending, one.step.at, one.step.until)).sizes
    amounts = in_template or Amounts(None, sizes.limit_millicores, None, sizes.limit_bytes)
    # A webhook may add a request that the template lacks. Setting a smaller one in the template would lower it.
    cpu = amounts.request_millicores or sizes.request_millicores
    memory = amounts.request_bytes or sizes.request_bytes
    # A cgroup's memory limit is rounded down to whole pages, so it can read lower than an equal request.
    limit = amounts.limit_bytes
    if limit and memory and 0 < memory - limit < _LARGEST_PAGE:
        limit = memory
    return replace(amounts, request_millicores=cpu, request_bytes=memory, limit_bytes=limit)


def _recommend(
    name: str, pasts: Sequence[Past], least_seconds: int, unseen: str | None, template: Template | None
) -> Recommendation:
    instances = [
        _Instance(past, merged(past.steps[name]), past.spreads.get(name, Spread()), past.run.sizes[name])
        for past in pasts
        if past.steps.get(name) and name in past.run.sizes
    ]
    kills = [
        (mark, past.run.sizes.get(name, Sizes()))
        for past in pasts
        for mark in kills_among(past.marks)
        if mark.container in (None, name)
    ]
    template = template or Template({})
    is_init = max(instances, key=lambda one: one.step.until).sizes.is_init
    if name in template.containers:
        is_init = name in template.init_containers
    used, current = _used(instances, len(kills)), _current(instances, template.containers.get(name))
    doubt = unseen or too_little_running(pasts, name, is_init, least_seconds)
    notes: list[str] = []
    cpu = _Pair(current.request_millicores, current.limit_millicores)
    memory = _Pair(current.request_bytes, current.limit_bytes)
    cpu_need, memory_need = _cpu_need(instances, used, cpu, notes), _memory_need(kills, used, memory, notes)
    advised = Amounts(
        *_advised(cpu, cpu_need, bool(doubt), template.cpu),
        *_advised(memory, memory_need, bool(doubt), template.memory),
    )
    for resource, need, bounds in (("CPU", cpu_need, template.cpu), ("memory", memory_need, template.memory)):
        if need and max(need.request or 0, need.limit or 0) > bounds.maximum:
            notes.append(f"It should have more {resource} than the namespace's LimitRange allows.")
    if any(mark.type == MEMORY_GROWING for one in instances for mark in one.past.marks):
        notes.append("Its pod's memory was seen to grow steadily. If that is a leak, no limit is enough.")
    if doubt:
        notes.append(f"Nothing is lowered and no limit is added: {doubt}.")
    return Recommendation(
        pasts[0].run.namespace or "",
        workload_of(pasts[0].run),
        name,
        len(instances),
        format_time(min(one.step.at for one in instances)),
        format_time(max(one.step.until for one in instances)),
        watched_seconds((one.step, 0) for one in instances),
        used,
        current,
        None if doubt and advised == current else advised,
        notes,
        is_init,
        raises_only=bool(doubt),
    )


def recommendations(
    pasts: Iterable[Past],
    least_seconds: int,
    unseen: Callable[[str, str], str | None] = lambda namespace, workload: None,
    template_of: Callable[[str, str], Template | None] = lambda namespace, workload: None,
) -> list[Recommendation]:
    """`unseen` says why some of a workload's pods may be missing from `pasts`."""
    workloads: defaultdict[tuple[str, str], list[Past]] = defaultdict(list)
    for past in pasts:
        if past.run.namespace:
            workloads[past.run.namespace, workload_of(past.run)].append(past)
    found = []
    for key, own in sorted(workloads.items()):
        names = {name for past in own for name in past.run.sizes if name != WHOLE and past.steps.get(name)}
        found += [_recommend(name, own, least_seconds, unseen(*key), template_of(*key)) for name in sorted(names)]
    return found
