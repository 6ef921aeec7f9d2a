"""Requests and limits that fit what a workload's containers have used."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from podthaw.api.record import Record, format_time
from podthaw.api.usage import MEMORY_GROWING, OOM_KILLED, OomScope
from podthaw.rules.history.distribution import add_into, percentile
from podthaw.rules.history.model import WHOLE, Mark, Past, Sizes, Spread, Step
from podthaw.rules.history.moment import throttled_percent
from podthaw.rules.history.runs import workload_of
from podthaw.rules.history.steps import merged
from podthaw.rules.text import amount, count, length_of_time
from podthaw.rules.usage import rates

_MIB = 1 << 20
_REQUEST_MARGIN, _LIMIT_MARGIN = 1.15, 1.3
_AFTER_A_KILL, _AFTER_THROTTLING = 1.5, 2
_THROTTLED_PERCENT = 5
_LEAST_MILLICORES, _LEAST_BYTES = 10, 16 * _MIB  # the runtime needs about that much to start a container
_ENOUGH_RUNS = 3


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
    recommended: Amounts | None = None  # absent where podthaw declines
    notes: list[str] = []
    init_container: bool = False


class _Instance(NamedTuple):
    """The container in one pod."""

    past: Past
    step: Step
    spread: Spread


def _rounded_up(value: float, least: int) -> int:
    """To two digits."""
    unit = 10 ** max(0, len(str(math.ceil(value))) - 2)
    return max(least, math.ceil(value / unit - 1e-9) * unit)


def _millicores(value: float) -> int:
    return _rounded_up(value, _LEAST_MILLICORES)


def _bytes(value: float) -> int:
    return _rounded_up(value / _MIB, _LEAST_BYTES // _MIB) * _MIB


def _observed_seconds(steps: Iterable[Step]) -> int:
    """Pods that ran side by side count once."""
    seconds = end = 0
    for step in sorted(steps, key=lambda step: step.at):
        seconds += min(step.seconds, max(0, step.until - max(end, step.at)))
        end = max(end, step.until)
    return seconds


def _used(instances: Sequence[_Instance], are_runs: bool, kills: int) -> Used:
    """Every replica must fit, so the heaviest counts; but not one that did little more than start."""
    whole, longest = merged([one.step for one in instances]), max(one.step.seconds for one in instances)
    telling = [(one.step, one.spread) for one in instances if one.step.seconds >= longest / 4]
    if are_runs:
        telling = [(whole, pooled := Spread())]
        for one in instances:
            add_into(pooled, one.spread)
    p90 = rates.highest(percentile(spread.millicores, 90) for _, spread in telling)
    p99 = rates.scaled(rates.highest(percentile(spread.kib, 99) for _, spread in telling), 1024)
    return Used(
        rates.highest(rates.scaled(step.millicores) for step, _ in telling),
        p90 and min(p90, whole.peak_millicores or p90),
        whole.peak_millicores,
        rates.highest(throttled_percent(step) for step, _ in telling),
        p99 and min(p99, whole.peak_working_set_bytes or p99),
        whole.peak_working_set_bytes,
        kills,
    )


def _for_cpu(used: Used, current: Amounts, notes: list[str]) -> tuple[int | None, int | None]:
    if used.p90_millicores is None or used.peak_millicores is None:
        return None, None
    # The average is the higher of the two where short bursts do all the work.
    request = _millicores(_REQUEST_MARGIN * max(used.p90_millicores, used.average_millicores or 0))
    limit = _LIMIT_MARGIN * used.peak_millicores
    if (used.throttled_percent or 0) >= _THROTTLED_PERCENT and current.limit_millicores:
        limit = max(limit, _AFTER_THROTTLING * current.limit_millicores)
        notes.append(
            f"Its limit of {current.limit_millicores}m throttled it in {used.throttled_percent}% of the periods, so it may "
            "want more CPU than it showed. Raise the limit, and ask again."
        )
    elif current.limit_millicores:  # a second's peak does not show the bursts within it, which that limit lets through
        limit = max(limit, min(current.limit_millicores, 1000))
    else:
        limit = max(limit, 1000)
    return request, max(request, _millicores(limit))


def _for_memory(used: Used, current: Amounts, marks: Sequence[Mark], notes: list[str]) -> tuple[int | None, int | None]:
    if used.p99_working_set_bytes is None or used.peak_working_set_bytes is None:
        return None, None
    request, limit = _REQUEST_MARGIN * used.p99_working_set_bytes, _LIMIT_MARGIN * used.peak_working_set_bytes
    kills = [mark for mark in marks if mark.type == OOM_KILLED]
    if own := [mark for mark in kills if mark.reason != OomScope.NODE]:
        reached = max(mark.limit_bytes or current.limit_bytes or used.peak_working_set_bytes for mark in own)
        request, limit = max(request, reached), max(limit, _AFTER_A_KILL * reached)
        notes.append(
            f"It was OOM-killed {count(len(own), 'time')}, at up to {amount(reached)}, so what it needs is unknown and "
            "may be more than this."
        )
    elif kills:
        request = max(request, used.peak_working_set_bytes)
        notes.append(
            "It was killed when its node ran out of memory. A request that covers its peak guards against that."
        )
    if any(mark.type == MEMORY_GROWING for mark in marks):
        notes.append("Its pod's memory was seen to grow steadily. If that is a leak, no limit is enough.")
    return _bytes(request), _bytes(max(request, limit))


def _recommend(name: str, instances: Sequence[_Instance], least_seconds: int) -> Recommendation:
    latest = max(instances, key=lambda one: one.step.until).past.run
    sizes, steps = latest.sizes.get(name, Sizes()), [one.step for one in instances]
    marks = [mark for one in instances for mark in one.past.marks if mark.container in (None, name)]
    finished = sum(one.past.run.ending in ("Succeeded", "Failed") for one in instances)
    observed_seconds = _observed_seconds(steps)
    runs = len(instances) if sizes.is_init and observed_seconds < least_seconds else finished
    result = Recommendation(
        latest.namespace or "",
        workload_of(latest),
        name,
        len(instances),
        format_time(min(step.at for step in steps)),
        format_time(max(step.until for step in steps)),
        observed_seconds,
        _used(instances, runs >= _ENOUGH_RUNS, sum(mark.type == OOM_KILLED for mark in marks)),
        Amounts(sizes.request_millicores, sizes.limit_millicores, sizes.request_bytes, sizes.limit_bytes),
        init_container=sizes.is_init,
    )
    if result.observed_seconds < least_seconds and runs < _ENOUGH_RUNS:
        result.notes.append(
            f"It was watched for {length_of_time(result.observed_seconds, math.floor)}, and a recommendation takes "
            f"{length_of_time(least_seconds)}, or {_ENOUGH_RUNS} runs to their end."
        )
    else:
        cpu = _for_cpu(result.used, result.current, result.notes)
        result.recommended = Amounts(*cpu, *_for_memory(result.used, result.current, marks, result.notes))
    return result


def recommendations(pasts: Iterable[Past], least_seconds: int) -> list[Recommendation]:
    found: dict[tuple[str, str, str], list[_Instance]] = {}
    for past in pasts:
        for name, steps in past.steps.items():
            if steps and name != WHOLE and name in past.run.sizes and past.run.namespace:
                instance = _Instance(past, merged(steps), past.spreads.get(name, Spread()))
                found.setdefault((past.run.namespace, workload_of(past.run), name), []).append(instance)
    return [_recommend(key[2], found[key], least_seconds) for key in sorted(found)]
