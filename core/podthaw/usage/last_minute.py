"""The usage of one run of a container in the minute before it ended.

The pod's history is cut down to that run, as if the pod had held nothing else, and the usual status is built from it.
So CPU, memory and processes are the container's own. Stalls, traffic, tmpfs and conditions are read only for a whole pod.
Under gVisor and Kata a container's cgroup is empty, so there all figures are the pod's.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter

from msgspec.structs import replace

from podthaw.api.record import parse_time
from podthaw.api.usage import OOM_KILLED, Cpu, Memory, UsageStatus
from podthaw.kube.pods import Pod
from podthaw.usage import rates
from podthaw.usage.conditions import MessageContext
from podthaw.usage.frame import PodFrame
from podthaw.usage.processes import is_runtime_init, is_sandboxed, sandboxes
from podthaw.usage.recent import IDLE_NS, LAST_MINUTE_SECONDS, PodHistory
from podthaw.usage.samples import CgroupSample, PodSample, ProcessTable
from podthaw.usage.status import conditions_of, status_of_frame

_STALE_SECONDS = 75  # even an idle pod is sampled once a minute
_MIN_STEP_SECONDS = 0.5  # over less, a counter that advances in steps would show a false peak
_STALLS = ("cpu_stall_us", "cpu_full_stall_us", "memory_stall_us", "io_stall_us")


def _own_figures(sample: PodSample, key: str) -> CgroupSample:
    """With the pod's stalls, and the pod's limits where the container has none of its own."""
    own, pod = sample.containers[key], sample.pod
    figures = replace(own, **{name: getattr(pod, name) for name in _STALLS})
    figures.frozen = pod.frozen
    figures.limit_bytes = own.limit_bytes or pod.limit_bytes
    if pod.limit_millicores and not own.limit_millicores:
        figures.limit_millicores = pod.limit_millicores
        figures.periods = pod.periods
        figures.throttled_periods = pod.throttled_periods
        figures.throttled_ns = pod.throttled_ns
    return figures


def _own_table(table: ProcessTable, key: str) -> ProcessTable:
    used: dict[str | None, int] = {None: table.cpu_ns[key], key: table.cpu_ns[key]} if key in table.cpu_ns else {}
    zombies = table.unread_zombies
    return replace(
        table,
        processes={pid: process for pid, process in table.processes.items() if process.container_id == key},
        listed={key: table.listed[key]},
        cpu_ns=used,
        unread_zombies=zombies and {owner: count for owner, count in zombies.items() if owner == key},
    )


def _points_between(points: Sequence[rates.CounterPoint], since: float, until: float) -> list[rates.CounterPoint]:
    """An idle stretch is stored as its two ends, so one that crosses a bound is cut there."""
    first, last = bisect_right(points, since, key=itemgetter(0)), bisect_right(points, until, key=itemgetter(0))
    within = list(points[first:last])
    if 0 < first < len(points) and points[first - 1][1] == points[first][1]:
        within.insert(0, (since, points[first][1]))
    if 0 < last < len(points) and points[last - 1][1] == points[last][1]:
        within.append((until, points[last][1]))
    return within


def _own_cpu(
    points: Sequence[rates.CounterPoint], readings: Sequence[tuple[int, int]], is_alone: bool
) -> Iterator[rates.CounterPoint]:
    """The container's CPU counter at each of the pod's points.

    Only the pod's counter is read each second. `readings` are the pod's and the container's from the same instants, and
    between two of them the container gets an even share. Beyond them its share is known only if it was alone, or the
    whole pod was idle.
    """
    for at, pod_ns in points:
        after = bisect_right(readings, pod_ns, key=itemgetter(0))
        pod_then, own_then = readings[max(0, after - 1)]
        if 0 < after < len(readings):
            pod_next, own_next = readings[after]
            yield at, own_then + (own_next - own_then) * (pod_ns - pod_then) // (pod_next - pod_then)
        elif is_alone:
            yield at, max(0, own_then + pod_ns - pod_then)
        elif abs(pod_ns - pod_then) < IDLE_NS:
            yield at, own_then


def _looks_alone(tables: Sequence[ProcessTable], samples: Sequence[PodSample], key: str) -> bool:
    hidden = sandboxes(tables[0]) & sandboxes(tables[-1]) if tables else set()
    return all(sample.containers.keys() - hidden <= {key} for sample in samples)


def _set_up_until(history: PodHistory, key: str) -> float:
    """When the container was last seen to hold only the runtime's init, whose figures are not the program's."""
    for table in reversed(history.tables):
        commands = [process.stat.command for process in table.processes.values() if process.container_id == key]
        if commands and all(map(is_runtime_init, commands)):
            return table.at
    return float("-inf")


def _as_if_alone(history: PodHistory, key: str, since: float, ended_at: float, pod: Pod | None) -> PodHistory | None:
    set_up_until = _set_up_until(history, key)
    samples = [s for s in (*history.earlier_samples, *history.samples) if key in s.containers]
    samples = [sample for sample in samples if set_up_until < sample.at <= ended_at]
    if not samples or ended_at - samples[-1].at > _STALE_SECONDS:
        return None
    tables = [table for table in history.tables if table.listed.get(key) and set_up_until < table.at <= ended_at]
    own = PodHistory(None)
    for sample in samples:
        figures = _own_figures(sample, key)
        own.add_sample(PodSample(sample.at, figures, {key: figures}))
    own.tables = [_own_table(table, key) for table in tables]
    own.extras = [extras for extras in history.extras if samples[0].at <= extras.at <= ended_at]

    counters = [(sample.pod.cpu_ns, sample.containers[key].cpu_ns) for sample in samples]
    counters += [(table.cpu_ns.get(None), table.cpu_ns.get(key)) for table in tables]
    if readings := sorted((whole, part) for whole, part in counters if whole is not None and part is not None):
        points = _points_between(list(history.cpu.points), since, ended_at)
        is_alone = (pod is not None and len(pod.statuses) == 1) or _looks_alone(tables, samples, key)
        highest_ns = 0  # the two counters are not read in quite the same instant, and the estimate must not fall
        for at, cpu_ns in _own_cpu(points, readings, is_alone):
            highest_ns = max(highest_ns, cpu_ns)
            if own.cpu.latest is None or at - own.cpu.latest[0] >= _MIN_STEP_SECONDS:
                own.cpu.add(at, highest_ns)

    levels = [level for level in history.levels if max(since, samples[0].at) <= level.at <= ended_at]
    held = [
        sample.containers[key].working_set_bytes for sample in samples if sample.at >= since or sample is samples[-1]
    ]
    own.highest_working_set = rates.highest([*held, *(level.peaks.get(key, level.held.get(key)) for level in levels)])
    return own


def last_pids(history: PodHistory, container_id: str) -> frozenset[int]:
    """Of every process that was lately seen in the container."""
    tables = history.before_the_end_of(container_id).tables
    return frozenset(
        pid for table in tables for pid, one in table.processes.items() if one.container_id == container_id
    )


def _only_limits(pod: Pod | None, container_id: str) -> UsageStatus:
    spec = pod.spec.container(pod.container_names.get(container_id, "")) if pod else None
    millicores = rates.scaled(spec.limit("cpu"), 1000) if spec else None
    limit_bytes = rates.scaled(spec.limit("memory")) if spec else None
    return UsageStatus(
        cpu=Cpu(limit_millicores=millicores) if millicores else None,
        memory=Memory(limit_bytes=limit_bytes) if limit_bytes else None,
    )


def last_minute(
    history: PodHistory | None, container_id: str, started_at: float | None, ended_at: float, context: MessageContext
) -> UsageStatus:
    """Times are seconds since boot. A run that was never sampled, or not near its end, has only its spec's limits."""
    if history is None:
        return _only_limits(context.pod, container_id)
    history = history.before_the_end_of(container_id)
    since = max(ended_at - LAST_MINUTE_SECONDS, started_at or 0)
    if history.tables and is_sandboxed(history.tables[-1]):
        return status_of_frame(PodFrame(history.until(ended_at), ended_at - since), context)
    own = _as_if_alone(history, container_id, since, ended_at, context.pod)
    if own is None:
        return _only_limits(context.pod, container_id)
    status = status_of_frame(PodFrame(own, LAST_MINUTE_SECONDS), context)
    status.window_seconds = status.window_seconds and min(status.window_seconds, LAST_MINUTE_SECONDS)
    container = status.containers[0] if status.containers else None
    if status.cpu:
        status.cpu.pattern = status.cpu.since = None  # these take more than a minute to tell
        status.cpu.request_millicores = container.cpu.request_millicores if container and container.cpu else None
        if container and container.cpu:
            container.cpu.millicores = status.cpu.millicores
            container.cpu.peak_millicores = status.cpu.peak_millicores
    if status.memory:
        status.memory.request_bytes = container.memory.request_bytes if container and container.memory else None
    if context.boot_time is not None:
        end = context.boot_time + ended_at
        status.conditions = [
            condition
            for condition in conditions_of(PodFrame(history), context)
            if condition.type != OOM_KILLED and parse_time(condition.last_transition_time) <= end
        ]
    return status
