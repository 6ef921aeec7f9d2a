"""MERGED"""

from collections.abc import Callable, Sequence

from podthaw.api.record import Condition, Identity, format_time
from podthaw.api.usage import (
    CONDITIONS,
    OOM_KILLED,
    Container,
    Cpu,
    Gpu,
    Memory,
    PodUsage,
    Process,
    UsageSpec,
    UsageStatus,
)
from podthaw.history.model import WHOLE, Mark, Past, Run, Seen, Sizes, Step
from podthaw.history.steps import merged, within
from podthaw.usage import oom, rates
from podthaw.usage.samples import TICKS_PER_SECOND

# MERGED: A pod's usage at a moment of its past, in the form that `top` and `live` show.

WINDOW_SECONDS = 15


def throttled_percent(step: Step) -> int | None:
    return round(100 * (step.throttled_periods or 0) / step.periods) if step.periods else None


def _figures(steps: list[Step], sizes: Sizes) -> tuple[Cpu, Memory]:
    whole = merged(steps)
    cpu = Cpu(
        rates.scaled(whole.millicores),
        whole.peak_millicores,
        sizes.limit_millicores,
        sizes.request_millicores,
        throttled_percent(whole),
    )
    memory = Memory(steps[-1].working_set_bytes, limit_bytes=sizes.limit_bytes, request_bytes=sizes.request_bytes)
    memory.highest_working_set_bytes = whole.peak_working_set_bytes
    return cpu, memory


def _process(seen: Seen, run: Run) -> Process:
    user, system = (ticks * 1000 // TICKS_PER_SECOND for ticks in (seen.user_ticks, seen.system_ticks))
    sizes = seen.threads, seen.rss_bytes, seen.vms_bytes
    process = Process(seen.pid, seen.ppid, seen.command, seen.state, seen.nice, *sizes, user, system)
    process.container = run.container_names.get(seen.container_id or "", seen.container_id)
    if seen.by_children:
        process.short_lived_millicores = process.tree_millicores = seen.millicores
    else:
        process.millicores = seen.millicores
    return process


def _conditions(marks: list[Mark], at: int) -> list[Condition]:
    present = {
        mark.type: Condition(mark.type, "True", mark.reason, mark.message, format_time(mark.at))
        for mark in marks
        if mark.at <= at <= mark.until + (oom.RECENT_SECONDS if mark.type == OOM_KILLED else 0)
    }
    return [present[kind] for kind in CONDITIONS if kind in present]


def usage_at(past: Past, node: str, at: int) -> PodUsage | None:
    """Over the 15 s before, or over the longer step that holds them. Each process is shown as it was at its peak."""
    run, found = past.run, {key: within(steps, at - WINDOW_SECONDS, at) for key, steps in past.steps.items()}
    if not found.get(WHOLE) or run.namespace is None:
        return None
    whole, (cpu, memory) = merged(found[WHOLE]), _figures(found[WHOLE], run.sizes.get(WHOLE, Sizes()))
    containers = [
        Container(name, name, *_figures(steps, run.sizes.get(name, Sizes())))
        for name, steps in sorted(found.items())
        if steps and name != WHOLE
    ]
    cpu.throttled_percent = rates.highest(
        [cpu.throttled_percent, *(c.cpu.throttled_percent for c in containers if c.cpu)]
    )
    listed = {seen.pid: seen for seen in (whole.largest, *whole.busiest) if seen}
    status = UsageStatus(
        sampled_at=format_time(whole.until),
        window_seconds=whole.until - whole.at,
        cpu=cpu,
        memory=memory,
        containers=containers,
        processes=[_process(seen, run) for seen in sorted(listed.values(), key=lambda seen: -(seen.millicores or 0))],
        truncated=True,
        conditions=_conditions(past.marks, at),
        gpus=[Gpu("all", whole.gpus.percent, whole.gpus.memory_bytes)] if whole.gpus else [],
    )
    return PodUsage(Identity(run.name, namespace=run.namespace), UsageSpec(run.uid, node, run.workload), status)


# MERGED: Finds the peaks of a series that are worth naming.

_FOOT_SHARE = 0.6  # a peak ends where the series falls below this much of it
_LEAST_SHARE = 0.3  # of the highest


def peaks(steps: Sequence[Step], value_of: Callable[[Step], int | None], most: int, least: int = 0) -> list[Step]:
    """The highest step of each hill, the highest first. Beyond the first, each reaches `least`."""
    values, taken, found = [value_of(step) for step in steps], set[int](), list[Step]()
    for index in sorted((i for i, value in enumerate(values) if value is not None), key=lambda i: -(values[i] or 0)):
        height = values[index] or 0
        if len(found) == most or (found and height < max(least, _LEAST_SHARE * (value_of(found[0]) or 0))):
            break
        if index in taken:
            continue
        hill = {index}
        for direction in (-1, 1):
            beside = index + direction
            while 0 <= beside < len(steps) and (values[beside] or 0) >= _FOOT_SHARE * height:
                hill.add(beside)
                beside += direction
        if not hill & taken:  # or else it is the slope of a higher one
            found.append(steps[index])
        taken |= hill
    return found
