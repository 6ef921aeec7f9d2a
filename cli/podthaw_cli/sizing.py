"""Works out the requests and limits that fit what a workload's containers have used.

The history alone gives what a container needs, and the present amounts never multiply into that. So following the advice
and asking again changes nothing. An amount that is below the need is always raised. One that is above it is lowered, and
a missing limit is added, only if the caller knows of no unseen pod and the workload has run well for long enough.

That last condition is there because use is not always need. A pod that crashes, waits to become Ready or is frozen uses
little, and so does one that has not yet met its daily peak. Only the time since the workload's last trouble counts, in
any of its pods and containers.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import Record, format_time
from podthaw.api.usage import FROZEN, MEMORY_GROWING, MEMORY_STALLED, OOM_KILLED, OomScope
from podthaw.history.model import (
    RESTART_MARK,
    WHOLE,
    Distributions,
    HistoryMark,
    HistoryStep,
    PodPast,
    RequestsAndLimits,
)
from podthaw.history.query import throttled_percent
from podthaw.history.runs import kills_among, workload_of
from podthaw.history.steps import add_distributions, merge_steps, percentile
from podthaw.text import count, duration_in_words, format_bytes
from podthaw.usage import rates

_ENOUGH_RUNS = 3
_NEVER_FINISH = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController")
_TROUBLES = {
    OOM_KILLED: "OOM kill",
    RESTART_MARK: "restart",
    FROZEN: "freeze",
    MEMORY_GROWING: "steady growth of memory",
    MEMORY_STALLED: "stall for memory",
}

_MIB = 1 << 20
_LARGEST_PAGE = 64 << 10
_REQUEST_MARGIN = 1.15
_LIMIT_MARGIN = 1.3
_AFTER_A_KILL = 1.5  # times the limit that was reached
_AFTER_THROTTLING = 2  # times the limit that throttled
_THROTTLED_SHARE = 0.05
_MIN_MILLICORES = 10
_MIN_BYTES = 16 * _MIB  # the runtime needs about that much to start a container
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


class LimitRangeBounds(NamedTuple):
    """What a namespace's LimitRanges allow a container of one resource."""

    minimum: float = 0
    maximum: float = math.inf
    max_ratio: float = math.inf  # of the limit to the request


@dataclass
class WorkloadTemplate:
    """What the next pod of a workload will get, which can differ from what its last pod had."""

    containers: dict[str, Amounts]
    init_containers: set[str] = field(default_factory=set)
    cpu: LimitRangeBounds = field(default_factory=LimitRangeBounds)
    memory: LimitRangeBounds = field(default_factory=LimitRangeBounds)
    has_pod_resources: bool = False
    controller: str | None = None  # the object that manages the workload


class _RequestAndLimit(NamedTuple):
    """The request and the limit of one resource."""

    request: int | None
    limit: int | None


class _Instance(NamedTuple):
    """The container in one pod."""

    past: PodPast
    step: HistoryStep
    distribution: Distributions
    sizes: RequestsAndLimits


def _has_succeeded(past: PodPast) -> bool:
    """True for a pod that ran to its end. A replica that exits with 0 was evicted, or its node shut down."""
    return past.run.ending == "Succeeded" and (past.run.workload or "").partition("/")[0] not in _NEVER_FINISH


def _watched_seconds(parts: Iterable[tuple[HistoryStep, int]]) -> int:
    """Adds up each step's seconds after the time that is paired with it. Pods that ran side by side count once."""
    seconds = end = 0
    for step, since in sorted(parts, key=lambda part: max(part[0].at, part[1])):
        start = max(step.at, since)
        seconds += max(0, min(step.seconds - (start - step.at), step.until - max(end, start)))
        end = max(end, step.until)
    return seconds


def _troubles(past: PodPast) -> Iterator[tuple[int, str]]:
    """The time and the name of each trouble that the pod had."""
    for mark in past.marks:
        if mark.type in _TROUBLES:
            yield mark.until, _TROUBLES[mark.type]
    if past.run.ending in ("Succeeded", "Failed") and not _has_succeeded(past):
        ends = [steps[-1].until for steps in past.steps.values() if steps]
        yield max(ends, default=past.run.started_at or past.run.created_at or 0), "failed pod"


def _healthy_seconds(pasts: Iterable[PodPast], series: str, since: int) -> int:
    return _watched_seconds(
        (merge_steps(past.steps[series]), max(since, past.run.ready_at or 0))
        for past in pasts
        if past.steps.get(series) and not past.run.unready
    )


def _too_little_running(pasts: Sequence[PodPast], container: str, is_init: bool, min_seconds: int) -> str | None:
    """Why that container has not run well for long enough to lower its amounts, or None if it has."""
    since, trouble = max((found for past in pasts for found in _troubles(past)), default=(0, ""))
    measured = [past for past in pasts if past.steps.get(container)]
    starts_since = [past for past in measured if past.steps[container][0].at >= since]
    successes = sum(map(_has_succeeded, starts_since))
    seconds = _healthy_seconds(measured, container, since)
    if is_init and len(starts_since) >= _ENOUGH_RUNS:  # it may run for only seconds, so its pods' time stands in
        seconds = max(seconds, _healthy_seconds(measured, WHOLE, since))
    if seconds >= max(1, min_seconds) or successes >= _ENOUGH_RUNS:
        return None
    seen = f"it was seen to run well for {duration_in_words(seconds, math.floor)}"
    if trouble:
        seen += f" since its workload's last {trouble}, at {format_time(since)}"
    if any(past.run.unready and not past.run.ending for past in measured):
        seen += ", and a pod is not Ready"
    needed = duration_in_words(min_seconds)
    if any(_has_succeeded(past) or (past.run.workload or "").startswith("Job/") for past in pasts):
        needed += f", or {count(_ENOUGH_RUNS, 'run')} in a row that succeed"
    elif is_init:
        needed += f", which for an init container may be its pods' time once {_ENOUGH_RUNS} have started"
    return f"{seen}. Lowering takes {needed}"


def _rounded_up(value: float, minimum: int) -> int:
    """Rounds up to two significant digits."""
    unit = 10 ** max(0, len(str(math.ceil(value))) - 2)
    return max(minimum, math.ceil(value / unit - 1e-9) * unit)


def _millicores(value: float) -> int:
    return _rounded_up(value, _MIN_MILLICORES)


def _bytes(value: float) -> int:
    return _rounded_up(value / _MIB, _MIN_BYTES // _MIB) * _MIB


def _beyond_startup(instances: Sequence[_Instance]) -> list[_Instance]:
    """Leaves out the pods that did little more than start, unless all are as short. A start often takes much CPU."""
    longest = max(one.step.seconds for one in instances)
    return [one for one in instances if one.step.seconds >= min(_STARTUP_SECONDS, longest / 4)]


def _used(instances: Sequence[_Instance], kills: int) -> Used:
    """Every replica must fit, so the heaviest counts. The CPU use of pods that ran to their end is pooled."""
    whole = merge_steps([one.step for one in instances])
    started = _beyond_startup(instances)
    cpu = [(one.step, one.distribution) for one in started]
    if sum(_has_succeeded(one.past) for one in instances) >= _ENOUGH_RUNS:
        pooled = Distributions()
        for one in instances:
            add_distributions(pooled, one.distribution)
        cpu = [(whole, pooled)]
    p90 = rates.highest(percentile(distribution.millicores, 90) for _, distribution in cpu)
    p99 = rates.scaled(rates.highest(percentile(one.distribution.kib, 99) for one in instances), 1024)
    return Used(
        rates.highest(rates.scaled(step.millicores) for step, _ in cpu),
        p90 and min(p90, whole.peak_millicores or p90),
        whole.peak_millicores,
        rates.highest(throttled_percent(one.step) for one in started),
        p99 and min(p99, whole.peak_working_set_bytes or p99),
        whole.peak_working_set_bytes,
        kills,
    )


def _limit_against_throttling(instances: Sequence[_Instance], current: int | None, notes: list[str]) -> int:
    """Twice the highest limit that throttled a pod, whatever the limit is now."""
    minimum = 0
    throttled = []
    for one in instances:
        step = one.step
        limit = step.limit_millicores or one.sizes.limit_millicores or 0
        periods = (step.periods or 0) - step.earlier_periods
        share = ((step.throttled_periods or 0) - step.earlier_throttled_periods) / max(1, periods)
        if limit and share >= _THROTTLED_SHARE and (not step.earlier_periods or periods >= _PERIODS_AFTER_A_RESIZE):
            throttled.append((limit, share))
        elif step.earlier_throttled_periods >= _THROTTLED_SHARE * max(1, step.earlier_periods):
            minimum = max(minimum, limit)  # it was resized in place, and this limit has cured it
    if not throttled:
        return minimum
    limit, share = max(throttled)
    needed = _millicores(_AFTER_THROTTLING * limit)
    if current and current < needed:
        notes.append(
            f"A limit of {limit}m throttled it in {share:.0%} of the periods, so it may want more CPU than it showed. "
            "Raise the limit, and ask again."
        )
    return max(minimum, needed)


def _cpu_need(
    instances: Sequence[_Instance], used: Used, current: _RequestAndLimit, notes: list[str]
) -> _RequestAndLimit | None:
    if used.p90_millicores is None or used.peak_millicores is None:
        return None
    # The average is the higher of the two where short bursts do all the work.
    request = _millicores(_REQUEST_MARGIN * max(used.p90_millicores, used.average_millicores or 0))
    started = _beyond_startup(instances)
    if len(started) < len(instances):  # a pod that is too young to raise the request can still keep it from falling
        youngest = sorted(instances, key=lambda one: one.step.seconds)[: len(instances) - len(started)]
        wanted = _millicores(_REQUEST_MARGIN * max(one.step.millicores or 0 for one in youngest))
        request = max(request, min(wanted, current.request or wanted))
    limit = max(
        _millicores(_LIMIT_MARGIN * used.peak_millicores),
        _limit_against_throttling(started, current.limit, notes),
        # A second's peak does not show the bursts within it, which the present limit lets through.
        min(current.limit or _ONE_CPU, _ONE_CPU),
    )
    return _RequestAndLimit(request, limit)


def _memory_need(
    kills: Sequence[tuple[HistoryMark, RequestsAndLimits]], used: Used, current: _RequestAndLimit, notes: list[str]
) -> _RequestAndLimit | None:
    if used.p99_working_set_bytes is None or used.peak_working_set_bytes is None:
        return None
    request = _bytes(_REQUEST_MARGIN * used.p99_working_set_bytes)
    limit = _bytes(_LIMIT_MARGIN * used.peak_working_set_bytes)
    limits = [mark.limit_bytes or sizes.limit_bytes for mark, sizes in kills if mark.reason != OomScope.NODE]
    if reached := rates.highest(limits):
        request = max(request, _bytes(reached))
        limit = max(limit, _bytes(_AFTER_A_KILL * reached))
        killed = f"It was OOM-killed {count(len(limits), 'time')}, at a limit of up to {format_bytes(reached)}"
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
        return _RequestAndLimit(request, limit if current.limit else None)
    elif kills:
        request = max(request, _bytes(used.peak_working_set_bytes))
        notes.append(
            "It was killed when its node ran out of memory. A request that covers its peak guards against that."
        )
    return _RequestAndLimit(request, limit)


def _advised(
    current: _RequestAndLimit, need: _RequestAndLimit | None, raises_only: bool, bounds: LimitRangeBounds
) -> _RequestAndLimit:
    if need is None:
        return current
    request, limit = need.request or 0, need.limit
    if raises_only:
        request = max(request, current.request or 0)
        limit = current.limit and max(limit or 0, current.limit)
    request = int(max(min(request, max(bounds.maximum, current.request or 0)), bounds.minimum))
    if limit is None:
        return _RequestAndLimit(request, None)
    limit = max(request, int(min(limit, max(bounds.maximum, current.limit or 0))))
    return _RequestAndLimit(max(request, math.ceil(limit / bounds.max_ratio)), limit)


def _current(instances: Sequence[_Instance], in_template: Amounts | None) -> Amounts:
    """The template's amounts, or else those of the newest among the pods that ran last."""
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
    name: str, pasts: Sequence[PodPast], min_seconds: int, unseen: str | None, template: WorkloadTemplate | None
) -> Recommendation:
    instances = [
        _Instance(
            past, merge_steps(past.steps[name]), past.distributions.get(name, Distributions()), past.run.sizes[name]
        )
        for past in pasts
        if past.steps.get(name) and name in past.run.sizes
    ]
    kills = [
        (mark, past.run.sizes.get(name, RequestsAndLimits()))
        for past in pasts
        for mark in kills_among(past.marks)
        if mark.container in (None, name)
    ]
    template = template or WorkloadTemplate({})
    is_init = max(instances, key=lambda one: one.step.until).sizes.is_init
    if name in template.containers:
        is_init = name in template.init_containers
    used = _used(instances, len(kills))
    current = _current(instances, template.containers.get(name))
    doubt = unseen or _too_little_running(pasts, name, is_init, min_seconds)
    notes: list[str] = []
    cpu = _RequestAndLimit(current.request_millicores, current.limit_millicores)
    memory = _RequestAndLimit(current.request_bytes, current.limit_bytes)
    cpu_need = _cpu_need(instances, used, cpu, notes)
    memory_need = _memory_need(kills, used, memory, notes)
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
        _watched_seconds((one.step, 0) for one in instances),
        used,
        current,
        None if doubt and advised == current else advised,
        notes,
        is_init,
        raises_only=bool(doubt),
    )


def recommendations(
    pasts: Iterable[PodPast],
    min_seconds: int,
    unseen: Callable[[str, str], str | None],
    template_of: Callable[[str, str], WorkloadTemplate | None],
) -> list[Recommendation]:
    """Both functions take a namespace and a workload. `unseen` says why some of its pods may be missing from `pasts`."""
    workloads: defaultdict[tuple[str, str], list[PodPast]] = defaultdict(list)
    for past in pasts:
        if past.run.namespace:
            workloads[past.run.namespace, workload_of(past.run)].append(past)
    found = []
    for key, own in sorted(workloads.items()):
        names = {name for past in own for name in past.run.sizes if name != WHOLE and past.steps.get(name)}
        found += [_recommend(name, own, min_seconds, unseen(*key), template_of(*key)) for name in sorted(names)]
    return found
