"""MERGED"""

from collections.abc import Sequence
from operator import attrgetter
from typing import get_args

from msgspec.structs import fields, replace

from podthaw.api.record import Condition, format_time
from podthaw.api.usage import (
    CONDITIONS,
    FROZEN,
    THREAD_PINNED,
    Container,
    Cpu,
    Network,
    Pattern,
    Pressure,
    Tmpfs,
    UsageStatus,
)
from podthaw.kube.pods import ContainerSpec, Pod
from podthaw.text import clip, short_id
from podthaw.usage import gpus, rates
from podthaw.usage.conditions import Finding, Naming
from podthaw.usage.figures import FIGURES
from podthaw.usage.node import PodOf
from podthaw.usage.processes import ProcessRates, count_tasks, is_sandboxed, sandboxes
from podthaw.usage.recent import HotThread, PodHistory, window_of
from podthaw.usage.samples import CgroupSample

# MERGED: The conditions that are present, as a status gives them.

_LONGEST_MESSAGE = 900
_FROZEN = "The pod's cgroup, or one inside it, is frozen. podthaw leaves it alone unless the pod is deleted."


def types_of(history: PodHistory, sustained_seconds: float) -> frozenset[str]:
    """Much cheaper than `conditions_of`."""
    own = {FROZEN: history.frozen, THREAD_PINNED: history.pinned_thread(sustained_seconds) is not None}
    return frozenset([*history.conditions.raised, *(kind for kind, present in own.items() if present)])


def _pinned(history: PodHistory, hot: HotThread) -> Finding:
    process, container_id = hot.process.stat, hot.process.container_id or ""
    limit = history.limit_millicores(container_id)
    at_limit = limit is not None and limit < 1000

    def words(naming: Naming) -> str:
        return (
            f"Thread {hot.thread.pid} ({hot.thread.command}) of process {process.pid} ({process.command}) in container "
            f"{naming.container_name(container_id)} has been pinned "
            f"{f'at the CPU limit of {limit}m' if at_limit else 'to a core'} "
            f"since {format_time((naming.boot_time or 0) + hot.burn.since)}."
        )

    return Finding("AtLimit" if at_limit else "AtCore", words)


def conditions_of(history: PodHistory, naming: Naming, sustained_seconds: float) -> list[Condition]:
    def condition(kind: str, reason: str, message: str, since: float) -> Condition:
        return Condition(
            kind, "True", reason, clip(message, _LONGEST_MESSAGE), format_time((naming.boot_time or 0) + since)
        )

    found = []
    for kind, standing in history.conditions.raised.items():
        message = standing.finding.words(naming)
        if history.conditions.is_easing(standing):
            found.append(condition(kind, "Easing", f"No longer seen, but a moment ago: {message}", standing.since))
        else:
            found.append(condition(kind, standing.finding.reason, message, standing.since))
    if history.frozen and history.frozen_since is not None:
        found.append(condition(FROZEN, "CgroupFrozen", _FROZEN, history.frozen_since))
    if hot := history.pinned_thread(sustained_seconds):
        pinned = _pinned(history, hot)
        found.append(condition(THREAD_PINNED, pinned.reason, pinned.words(naming), hot.burn.since))
    return sorted(found, key=lambda condition: list(CONDITIONS).index(condition.type))


# MERGED: Builds a PodUsage status from a pod's history.

Series = Sequence[tuple[float, CgroupSample]]
_MOST_TMPFS, _MOST_GPUS = 3, 16
_GROUPS = {field.name: get_args(field.type)[0] for field in fields(UsageStatus) if get_args(field.type)}


def _run(series: Series, counter: str, ceiling: float = float("inf")) -> list[rates.Point]:
    read = attrgetter(counter)
    return rates.last_run(((at, read(sample)) for at, sample in series), ceiling)


def _put(usage: UsageStatus | Container, field: str, value: int | None) -> None:
    """A group such as `memory` is there only once something in it is known."""
    group, _, name = field.partition(".")
    if value is None or not hasattr(usage, group):
        return
    if getattr(usage, group) is None:
        setattr(usage, group, _GROUPS[group]())
    setattr(getattr(usage, group), name, value)


def _add_declared_figures(usage: UsageStatus | Container, series: Series) -> None:
    for figure in FIGURES:
        if figure.field and figure.over_window:
            _put(usage, figure.field, figure.summarise(series))


def _throttled_percent(series: Series) -> int | None:
    periods, throttled = (rates.per_second(_run(series, name)) for name in ("periods", "throttled_periods"))
    if periods is None or throttled is None:
        return None
    return min(100, round(100 * throttled / periods)) if periods else 0


def pressure(series: Series) -> Pressure | None:
    usage = UsageStatus()
    if series:
        _add_declared_figures(usage, series)
    return usage.pressure


def _add_requests(usage: UsageStatus | Container, spec: Pod | ContainerSpec) -> None:
    for field, resource, factor in (("cpu.request_millicores", "cpu", 1000), ("memory.request_bytes", "memory", 1)):
        _put(usage, field, rates.scaled(spec.request(resource), factor) or None)


def _container(container_id: str, series: Series, name: str | None, pod: Pod | None, ceiling: float) -> Container:
    container = Container(container_id, name)
    _add_declared_figures(container, series)
    for spec in [s for s in pod.spec.containers + pod.spec.init_containers if s.name == name] if pod else []:
        _add_requests(container, spec)
    _put(container, "cpu.millicores", rates.millicores(_run(series, "cpu_ns", ceiling)))
    _put(container, "cpu.throttled_percent", _throttled_percent(series))
    return container


def _pod_cpu(history: PodHistory, window: float, sustained_seconds: float, boot_time: float | None) -> Cpu:
    run, minute, five = history.cpu.last(window), history.cpu.covering(60), history.cpu.covering(300)
    average = rates.millicores(run)
    pattern = history.cpu.pattern(average, sustained_seconds)
    hot = pattern in (Pattern.SPIKE, Pattern.SUSTAINED)
    return Cpu(
        millicores=average,
        peak_millicores=rates.peak_millicores(run),
        pattern=pattern,
        since=format_time(boot_time + history.cpu.burn.since) if hot and boot_time is not None else None,
        average1m_millicores=rates.millicores(minute),
        peak1m_millicores=rates.peak_millicores(minute),
        average5m_millicores=rates.millicores(five),
        peak5m_millicores=rates.peak_millicores(five),
        highest_millicores=history.highest_millicores,
    )


def _add_extras(status: UsageStatus, history: PodHistory, window: float) -> None:
    extras = window_of(history.extras, window)

    def rate(counter: str, seconds: int = 1) -> int | None:
        readings = ((one.at, getattr(one.network, counter, None)) for one in extras)
        return rates.scaled(rates.per_second(rates.last_run(readings)), seconds)

    network = Network(rate("received_bytes"), rate("sent_bytes"), rate("dropped_packets", 60), rate("retransmits", 60))
    status.network = network if history.network and network != Network() else None
    if status.pressure and history.waits_in_io_uring:
        status.pressure.io_uring = True
    if status.memory and extras:
        status.memory.tmpfs = [Tmpfs(t.path, t.used_bytes, t.size_bytes) for t in extras[-1].tmpfs or ()][:_MOST_TMPFS]


def _add_gpus(status: UsageStatus, history: PodHistory) -> None:
    """The processes that use one follow the heaviest, so that they are among those that are published."""
    if history.gpus:
        status.gpus = gpus.gpus_of(history.gpus)[:_MOST_GPUS]
        for process in status.processes:
            own = (use for use in history.gpus.uses if use.pid == process.pid)
            process.gpu_percent, process.gpu_memory_bytes = gpus.added_up(own)
        status.processes = [*status.processes[:1], *sorted(status.processes[1:], key=lambda p: not p.gpu_memory_bytes)]


def _add_conditions(status: UsageStatus, history: PodHistory, naming: Naming, sustained_seconds: float) -> None:
    status.conditions = conditions_of(history, naming, sustained_seconds)
    if (unchecked := history.conditions.unchecked) is not None:
        status.unchecked = [kind for kind in CONDITIONS if kind in unchecked - history.conditions.raised.keys()]
    for field, value in history.conditions.figures.items():
        _put(status, field, value)


def pod_usage(
    history: PodHistory,
    pod: Pod | None,
    boot_time: float | None,
    window: float = float("inf"),
    sustained_seconds: float = 60,
    pod_of: PodOf = lambda uid: None,
) -> UsageStatus:
    """Usage over the last `window` seconds, with every process. The history holds at least one sample."""
    samples, tables = window_of(history.samples, window), history.tables_over(window)
    latest = samples[-1]
    names = pod.container_names if pod else {}
    series = [(sample.at, sample.pod) for sample in samples]
    hidden = sandboxes(tables[-1]) - names.keys() if pod and tables else set()
    containers = [
        _container(
            key,
            [(s.at, s.containers[key]) for s in samples if key in s.containers],
            names.get(key),
            pod,
            history.ceiling,
        )
        for key in sorted(latest.containers.keys() - hidden, key=lambda key: (names.get(key, "~"), key))
    ]
    cpu = _pod_cpu(history, window, sustained_seconds, boot_time)
    cpu.throttled_percent = rates.highest(
        [_throttled_percent(series), *(c.cpu.throttled_percent for c in containers if c.cpu)]
    )
    run = history.cpu.last(window)
    if len(run) < 2:
        run = [(samples[0].at, 0), (latest.at, 0)]
    status = UsageStatus(
        sampled_at=None if boot_time is None else format_time(boot_time + max(latest.at, run[-1][0])),
        window_seconds=round(run[-1][0] - run[0][0]) if run[-1][0] > run[0][0] else None,
        cpu=cpu,
        containers=containers,
    )
    _add_declared_figures(status, series)
    _add_extras(status, history, window)
    _add_conditions(status, history, Naming(pod, boot_time, pod_of), sustained_seconds)
    if pod:
        _add_requests(status, pod)
    _put(status, "memory.oom_kills", history.oom_kills)
    if status.memory:
        status.memory.highest_working_set_bytes = history.highest_working_set
    if tables:
        processes = ProcessRates(tables, lambda key: names.get(key) or short_id(key), history.ceiling)
        status.tasks, status.processes = count_tasks(tables[-1]), processes.heaviest_first
        status.truncated = len(status.processes) < sum(tables[-1].listed.values()) or bool(tables[-1].unread_zombies)
        cpu.short_lived_millicores = processes.short_lived_millicores(None)
        if status.tasks:
            status.tasks.limit = latest.pod.task_limit
        for container in containers:
            container.tasks = count_tasks(tables[-1], container.id)
            if container.tasks:
                container.tasks.limit = latest.containers[container.id].task_limit
            if container.cpu:
                container.cpu.millicores = rates.first_known(
                    processes.cgroup_millicores(container.id), container.cpu.millicores
                )
                container.cpu.short_lived_millicores = processes.short_lived_millicores(container.id)
        if is_sandboxed(tables[-1]):
            status.containers = [c if tables[-1].listed.get(c.id) else Container(c.id, c.name) for c in containers]
    _add_gpus(status, history)
    status.cpu = None if cpu == Cpu() else cpu
    return status


def final_usage(history: PodHistory, pod: Pod, now: float) -> UsageStatus:
    """What still holds of a pod that has ended."""
    limits, latest = history.samples[-1].pod, history.cpu.latest
    status = UsageStatus(format_time(now), finished_at=format_time(pod.finished_at or now))
    figures = {
        "cpu.highest_millicores": history.highest_millicores_so_far,
        "cpu.total_milliseconds": latest[1] // 1_000_000 if latest else None,
        "cpu.limit_millicores": limits.limit_millicores,
        "memory.highest_working_set_bytes": history.highest_working_set,
        "memory.limit_bytes": limits.limit_bytes,
        "memory.oom_kills": history.oom_kills,
    }
    for field, value in figures.items():
        _put(status, field, value)
    _add_requests(status, pod)
    return status


def capped(status: UsageStatus, processes: int, threads: int, containers: int = 16) -> UsageStatus:
    """The status with at most so many processes, threads in all, and containers; the heaviest stay."""
    kept, cut = [], len(status.processes) > processes or len(status.containers) > containers
    for process in status.processes[:processes]:
        kept.append(replace(process, thread_list=process.thread_list[:threads]))
        cut |= len(process.thread_list) > threads
        threads -= len(kept[-1].thread_list)
    heaviest = sorted(status.containers, key=lambda c: -((c.cpu and c.cpu.millicores) or 0))[:containers]
    return replace(
        status,
        processes=kept,
        containers=[container for container in status.containers if container in heaviest],
        truncated=status.truncated or cut,
        omitted_containers=(status.omitted_containers or 0) + len(status.containers) - len(heaviest) or None,
    )


def only_busy_threads(status: UsageStatus) -> UsageStatus:
    processes = [
        replace(p, thread_list=[thread for thread in p.thread_list if thread.millicores and p.threads > 1])
        for p in status.processes
    ]
    return replace(status, processes=processes)
