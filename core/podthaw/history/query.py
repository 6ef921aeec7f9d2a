"""Reads a pod's past for the commands: its usage at one moment, as `top` and `live` show it, and its peaks."""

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
from podthaw.history.model import WHOLE, HistoryMark, HistoryStep, PodPast, PodRun, RecordedProcess, RequestsAndLimits
from podthaw.history.steps import merge_steps, steps_within
from podthaw.usage import oom, rates
from podthaw.usage.samples import TICKS_PER_SECOND

PAST_WINDOW_SECONDS = 15

_FOOT_SHARE = 0.6  # a peak ends where the series falls below this much of it
_MIN_PEAK_SHARE = 0.3  # of the highest peak. A lower one is not worth naming


def throttled_percent(step: HistoryStep) -> int | None:
    return round(100 * (step.throttled_periods or 0) / step.periods) if step.periods else None


def _figures(steps: list[HistoryStep], sizes: RequestsAndLimits) -> tuple[Cpu, Memory]:
    whole = merge_steps(steps)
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


def _process(recorded: RecordedProcess, run: PodRun) -> Process:
    user, system = (ticks * 1000 // TICKS_PER_SECOND for ticks in (recorded.user_ticks, recorded.system_ticks))
    sizes = recorded.threads, recorded.rss_bytes, recorded.vms_bytes
    process = Process(
        recorded.pid, recorded.ppid, recorded.command, recorded.state, recorded.nice, *sizes, user, system
    )
    process.container = run.container_names.get(recorded.container_id or "", recorded.container_id)
    if recorded.by_children:
        process.short_lived_millicores = process.tree_millicores = recorded.millicores
    else:
        process.millicores = recorded.millicores
    return process


def _conditions(marks: list[HistoryMark], at: int) -> list[Condition]:
    present = {
        mark.type: Condition(mark.type, "True", mark.reason, mark.message, format_time(mark.at))
        for mark in marks
        if mark.at <= at <= mark.until + (oom.OOM_FLAG_SECONDS if mark.type == OOM_KILLED else 0)
    }
    return [present[kind] for kind in CONDITIONS if kind in present]


def usage_at(past: PodPast, node: str, at: int) -> PodUsage | None:
    """The usage over the 15 s before `at`, or over the longer step that holds them. Processes are as at their peaks."""
    run = past.run
    found = {key: steps_within(steps, at - PAST_WINDOW_SECONDS, at) for key, steps in past.steps.items()}
    if not found.get(WHOLE) or run.namespace is None:
        return None
    whole = merge_steps(found[WHOLE])
    cpu, memory = _figures(found[WHOLE], run.sizes.get(WHOLE, RequestsAndLimits()))
    containers = [
        Container(name, name, *_figures(steps, run.sizes.get(name, RequestsAndLimits())))
        for name, steps in sorted(found.items())
        if steps and name != WHOLE
    ]
    cpu.throttled_percent = rates.highest(
        [cpu.throttled_percent, *(c.cpu.throttled_percent for c in containers if c.cpu)]
    )
    listed = {recorded.pid: recorded for recorded in (whole.largest, *whole.busiest) if recorded}
    status = UsageStatus(
        sampled_at=format_time(whole.until),
        window_seconds=whole.until - whole.at,
        cpu=cpu,
        memory=memory,
        containers=containers,
        processes=[
            _process(recorded, run)
            for recorded in sorted(listed.values(), key=lambda recorded: -(recorded.millicores or 0))
        ],
        truncated=True,
        conditions=_conditions(past.marks, at),
        gpus=[Gpu("all", whole.gpus.percent, whole.gpus.memory_bytes)] if whole.gpus else [],
    )
    return PodUsage(Identity(run.name, namespace=run.namespace), UsageSpec(run.uid, node, run.workload), status)


def find_peaks(
    steps: Sequence[HistoryStep], value_of: Callable[[HistoryStep], int | None], max_peaks: int, min_height: int
) -> list[HistoryStep]:
    """The highest step of each hill, the highest first. Only the first may be lower than `min_height`."""
    values = [value_of(step) for step in steps]
    known = (index for index, value in enumerate(values) if value is not None)
    in_a_hill: set[int] = set()
    found: list[HistoryStep] = []
    for index in sorted(known, key=lambda index: -(values[index] or 0)):
        height = values[index] or 0
        if len(found) == max_peaks:
            break
        if found and height < max(min_height, _MIN_PEAK_SHARE * (value_of(found[0]) or 0)):
            break
        if index in in_a_hill:
            continue
        hill = {index}
        for direction in (-1, 1):
            beside = index + direction
            while 0 <= beside < len(steps) and (values[beside] or 0) >= _FOOT_SHARE * height:
                hill.add(beside)
                beside += direction
        if not hill & in_a_hill:  # or else it is the slope of a higher hill
            found.append(steps[index])
        in_a_hill |= hill
    return found
