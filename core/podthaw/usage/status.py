"""Builds a PodUsage status from a pod's frame, and cuts a status down to the size that is published.

The frame has the figures that other readers share. What only a status shows is derived here: the averages over one and
five minutes, the network's rates, and the rate of each process and thread.
"""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import fields, replace

from podthaw.api.record import Condition, format_time
from podthaw.api.sockets import Sockets
from podthaw.api.usage import (
    CONDITIONS,
    FROZEN,
    LISTEN_OVERFLOW,
    THREAD_PINNED,
    ConditionBlocker,
    Container,
    Cpu,
    Network,
    Pattern,
    Tasks,
    Tmpfs,
    UsageStatus,
)
from podthaw.kube.pod_spec import ContainerSpec
from podthaw.kube.pods import Pod
from podthaw.text import clip, short_id
from podthaw.usage import gpus, rates
from podthaw.usage.conditions import MessageContext
from podthaw.usage.figures import FIGURES
from podthaw.usage.frame import CgroupFrame, PodFrame
from podthaw.usage.processes import ProcessRates
from podthaw.usage.recent import HotThread, PodHistory, window_of

_MAX_MESSAGE_LENGTH = 900
_MAX_TMPFS = 3
_MAX_GPUS = 16
_FROZEN = "The pod's cgroup, or one inside it, is frozen. Unless the pod is deleted, podthaw thaws it only on request."
_DECLARED = [(figure.field, figure) for figure in FIGURES if figure.field and figure.over_window]
_GROUPS = {field.name: get_args(field.type)[0] for field in fields(UsageStatus) if get_args(field.type)}


def _describe_pinned(history: PodHistory, hot: HotThread, context: MessageContext) -> tuple[str, str]:
    """A reason and a message."""
    process = hot.process.stat
    container_id = hot.process.container_id or ""
    limit = history.limit_millicores(container_id)
    if limit is not None and limit < 1000:
        reason, where = "AtLimit", f"at the CPU limit of {limit}m"
    else:
        reason, where = "AtCore", "to a core"
    return reason, (
        f"Thread {hot.thread.pid} ({hot.thread.command}) of process {process.pid} ({process.command}) in container "
        f"{context.container_name(container_id)} has been pinned {where} "
        f"since {format_time((context.boot_time or 0) + hot.burn.since)}."
    )


def conditions_of(frame: PodFrame, context: MessageContext) -> list[Condition]:
    """With their messages, the gravest first. `PodFrame.condition_types` is much cheaper."""
    history = frame.history
    found = []

    def add(kind: str, reason: str, message: str, since: float) -> None:
        began_at = format_time((context.boot_time or 0) + since)
        found.append(Condition(kind, "True", reason, clip(message, _MAX_MESSAGE_LENGTH), began_at))

    for kind, condition in history.conditions.raised.items():
        message = condition.message(context)
        if history.conditions.is_easing(condition):
            add(kind, "Easing", f"No longer seen, but a moment ago: {message}", condition.since)
        else:
            add(kind, condition.finding.reason, message, condition.since)
    if history.frozen and history.frozen_since is not None:
        add(FROZEN, "CgroupFrozen", _FROZEN, history.frozen_since)
    if hot := frame.pinned_thread:
        add(THREAD_PINNED, *_describe_pinned(history, hot, context), hot.burn.since)
    return sorted(found, key=lambda condition: list(CONDITIONS).index(condition.type))


def _put(usage: UsageStatus | Container, field: str, value: int | None) -> None:
    """Sets a field such as memory.rss_bytes. A group such as `memory` is there only once something in it is known."""
    group, _, name = field.partition(".")
    if value is None or not hasattr(usage, group):
        return
    if getattr(usage, group) is None:
        setattr(usage, group, _GROUPS[group]())
    setattr(getattr(usage, group), name, value)


def _add_declared_figures(usage: UsageStatus | Container, cgroup: CgroupFrame) -> None:
    for field, figure in _DECLARED:
        if (value := figure.value_in(cgroup)) is not None:
            _put(usage, field, value)


def _throttled_percent(cgroup: CgroupFrame) -> int | None:
    return rates.scaled(cgroup.throttled_periods_in(100))


def _tasks(cgroup: CgroupFrame) -> Tasks | None:
    return replace(cgroup.tasks, limit=cgroup.latest.task_limit) if cgroup.tasks else None


def _add_requests(usage: UsageStatus | Container, spec: Pod | ContainerSpec) -> None:
    for field, resource, factor in (("cpu.request_millicores", "cpu", 1000), ("memory.request_bytes", "memory", 1)):
        _put(usage, field, rates.scaled(spec.request(resource), factor) or None)


def _containers(frame: PodFrame, pod: Pod | None) -> list[Container]:
    """By name, and without the sandbox where the pod's object tells which that is."""
    names = pod.container_names if pod else {}
    hidden = frame.sandboxes - names.keys() if pod else set()
    specs = pod.spec.containers + pod.spec.init_containers if pod else []
    containers = []
    for key in sorted(frame.sample.containers.keys() - hidden, key=lambda key: (names.get(key, "~"), key)):
        cgroup = frame.cgroups[key]
        container = Container(key, names.get(key), tasks=_tasks(cgroup))
        _add_declared_figures(container, cgroup)
        for spec in specs:
            if spec.name == container.name:
                _add_requests(container, spec)
        run = rates.last_run(cgroup.readings("cpu_ns"), frame.history.ceiling)
        _put(container, "cpu.millicores", rates.millicores(run))
        _put(container, "cpu.throttled_percent", _throttled_percent(cgroup))
        containers.append(container)
    return containers


def _pod_cpu(frame: PodFrame, timeline: PodHistory, run: Sequence[rates.CounterPoint], boot_time: float | None) -> Cpu:
    """`run` is the readings of the window."""
    minute, five = timeline.cpu.covering(60), timeline.cpu.covering(300)
    hot = frame.cpu.pattern in (Pattern.SPIKE, Pattern.SUSTAINED)
    return Cpu(
        millicores=frame.cpu.millicores,
        peak_millicores=rates.peak_millicores(run),
        pattern=frame.cpu.pattern,
        since=format_time(boot_time + timeline.cpu.burn.since) if hot and boot_time is not None else None,
        average1m_millicores=rates.millicores(minute),
        peak1m_millicores=rates.peak_millicores(minute),
        average5m_millicores=rates.millicores(five),
        peak5m_millicores=rates.peak_millicores(five),
        highest_millicores=frame.cpu.highest_millicores,
    )


def _add_extras(status: UsageStatus, frame: PodFrame) -> None:
    history = frame.history
    extras = window_of(history.extras, frame.window)

    def rate(counter: str, seconds: int = 1) -> int | None:
        readings = ((one.at, getattr(one.network, counter, None)) for one in extras)
        return rates.scaled(rates.per_second(rates.last_run(readings)), seconds)

    network = Network(rate("received_bytes"), rate("sent_bytes"), rate("dropped_packets", 60), rate("retransmits", 60))
    status.network = network if history.network and network != Network() else None
    if status.pressure and history.waits_in_io_uring:
        status.pressure.io_uring = True
    if status.memory and extras:
        status.memory.tmpfs = [Tmpfs(t.path, t.used_bytes, t.size_bytes) for t in frame.tmpfs or ()][:_MAX_TMPFS]


def _add_processes(status: UsageStatus, cpu: Cpu, frame: PodFrame, timeline: PodHistory, pod: Pod | None) -> None:
    if (table := frame.table) is None:
        return
    names = pod.container_names if pod else {}
    tables = timeline.tables_over(frame.window)
    processes = ProcessRates(tables, lambda key: names.get(key) or short_id(key), timeline.ceiling)
    status.tasks = _tasks(frame.pod)
    status.processes = processes.heaviest_first
    status.truncated = len(status.processes) < sum(table.listed.values()) or bool(table.unread_zombies)
    cpu.short_lived_millicores = processes.short_lived_millicores(None)
    for container in status.containers:
        if container.cpu:
            with_processes = processes.cgroup_millicores(container.id)
            container.cpu.millicores = rates.first_known(with_processes, container.cpu.millicores)
            container.cpu.short_lived_millicores = processes.short_lived_millicores(container.id)
    if frame.has_sandboxed_runtime:
        status.containers = [c if table.listed.get(c.id) else Container(c.id, c.name) for c in status.containers]


def _add_gpus(status: UsageStatus, frame: PodFrame) -> None:
    """The processes that use a GPU move up behind the heaviest, so that they are among those that are published."""
    if reading := frame.history.gpus:
        status.gpus = frame.gpus[:_MAX_GPUS]
        for process in status.processes:
            own = (use for use in reading.uses if use.pid == process.pid)
            process.gpu_percent, process.gpu_memory_bytes = gpus.total_gpu_use(own)
        status.processes = [*status.processes[:1], *sorted(status.processes[1:], key=lambda p: not p.gpu_memory_bytes)]


def _add_conditions(status: UsageStatus, frame: PodFrame, context: MessageContext) -> None:
    conditions = frame.history.conditions
    status.conditions = conditions_of(frame, context)
    status.blockers = [
        ConditionBlocker(kind, c.finding.blocker) for kind, c in conditions.raised.items() if c.finding.blocker
    ]
    if conditions.unchecked is not None:
        status.unchecked = [kind for kind in CONDITIONS if kind in conditions.unchecked and kind not in frame.raised]
    for field, value in conditions.figures.items():
        _put(status, field, value)
    peers = [peer for condition in conditions.raised.values() for peer in condition.finding.peers]
    listeners = frame.history.sockets.listeners if LISTEN_OVERFLOW in frame.raised else None
    full_ports = [listener.port for listener in listeners.groups if listener.count] if listeners else []
    if peers or full_ports:
        status.sockets = Sockets(peers, full_ports)


def status_of_frame(frame: PodFrame, context: MessageContext) -> UsageStatus:
    """Usage over the frame's window, with every process."""
    pod, boot_time = context.pod, context.boot_time
    timeline = frame.timeline()
    run = timeline.cpu.last(frame.window)
    if len(run) >= 2:
        began, ended = run[0][0], run[-1][0]
    else:
        began, ended = frame.pod.samples[0].at, frame.sample.at
    containers = _containers(frame, pod)
    cpu = _pod_cpu(frame, timeline, run, boot_time)
    cpu.throttled_percent = rates.highest(
        [_throttled_percent(frame.pod), *(c.cpu.throttled_percent for c in containers if c.cpu)]
    )
    status = UsageStatus(
        sampled_at=None if boot_time is None else format_time(boot_time + max(frame.sample.at, ended)),
        window_seconds=round(ended - began) if ended > began else None,
        cpu=cpu,
        containers=containers,
    )
    _add_declared_figures(status, frame.pod)
    _add_extras(status, frame)
    if (disk := frame.history.disk) and disk.storage:
        measured_at = None if boot_time is None else format_time(boot_time + disk.measured_at)
        status.storage = replace(disk.storage, measured_at=measured_at)
    _add_conditions(status, frame, context)
    if pod:
        _add_requests(status, pod)
    _put(status, "memory.oom_kills", frame.history.oom_kills)
    if status.memory:
        status.memory.highest_working_set_bytes = frame.history.highest_working_set
    _add_processes(status, cpu, frame, timeline, pod)
    _add_gpus(status, frame)
    if cpu == Cpu():
        status.cpu = None
    return status


def pod_usage(
    history: PodHistory, pod: Pod | None, boot_time: float | None, window: float = float("inf")
) -> UsageStatus:
    """For a history that has no frame, such as that of an inspection."""
    return status_of_frame(PodFrame(history, window), MessageContext(pod, boot_time))


def final_usage(history: PodHistory, pod: Pod, now: float) -> UsageStatus:
    """What still holds of a pod that has ended."""
    limits = history.samples[-1].pod
    latest = history.cpu.latest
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
    kept = []
    cut = len(status.processes) > processes or len(status.containers) > containers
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
