"""MERGED"""

from collections.abc import Callable, Iterator
from typing import Any

from podthaw.api.usage import (
    CPU_CONTENDED,
    CRASH_LOOPING,
    FAILED,
    FROZEN,
    IO_STALLED,
    MEMORY_STALLED,
    POD_STATES,
    STUCK_TERMINATING,
    Container,
    Cpu,
    Io,
    Memory,
    NodeStatus,
    Pattern,
    PodUsage,
    Process,
    Thread,
    UsageStatus,
)
from podthaw.explain.pod_status import exit_in_words, has_completed, is_ready, last_exit, own_containers
from podthaw.kube.pods import Pod
from podthaw.text import count, short_id
from podthaw.usage import rates
from podthaw.usage.figures import FIGURES, Column, Unit, field_of
from podthaw.usage.gpus import added_up
from podthaw_cli.render.output import Row, age, cores, share, size
from podthaw_cli.times import is_behind, is_stale

# MERGED: Sorts pods, groups them and adds them up.

SORT_KEYS: dict[str, Callable[[PodUsage], Any]] = {
    "cpu": lambda usage: -(millicores_of(usage.status) or 0),
    "memory": lambda usage: -(working_set_of(usage.status) or 0),
    "name": lambda usage: 0,
}
_GROUP_KEYS: dict[str, Callable[[PodUsage], str | None]] = {
    "workload": lambda usage: "/".join(
        filter(None, [usage.metadata.namespace, usage.spec.workload or f"Pod/{usage.metadata.name}"])
    ),
    "namespace": lambda usage: usage.metadata.namespace,
    "node": lambda usage: usage.spec.node_name,
}


def in_order(usages: list[PodUsage], sort_by: str) -> list[PodUsage]:
    return sorted(usages, key=lambda u: (SORT_KEYS[sort_by](u), u.metadata.namespace or "", u.metadata.name))


def groups_added_up(members: list[PodUsage]) -> UsageStatus:
    """The sum of the pods that have figures. A request or limit is known only if all of those have one."""
    cpus = [u.status.cpu for u in members if u.status.cpu and u.status.cpu.millicores is not None]
    memories = [u.status.memory for u in members if u.status.memory and u.status.memory.working_set_bytes is not None]
    return UsageStatus(
        cpu=Cpu(
            millicores=rates.total(cpu.millicores for cpu in cpus),
            request_millicores=rates.total(cpu.request_millicores for cpu in cpus),
            limit_millicores=rates.total(cpu.limit_millicores for cpu in cpus),
            throttled_percent=rates.highest(cpu.throttled_percent for cpu in cpus),
        ),
        memory=Memory(
            working_set_bytes=rates.total(memory.working_set_bytes for memory in memories),
            request_bytes=rates.total(memory.request_bytes for memory in memories),
            limit_bytes=rates.total(memory.limit_bytes for memory in memories),
        ),
    )


def grouped(usages: list[PodUsage], group_by: str) -> dict[str | None, list[PodUsage]]:
    groups: dict[str | None, list[PodUsage]] = {}
    for usage in usages:
        groups.setdefault(_GROUP_KEYS[group_by](usage), []).append(usage)
    return groups


# MERGED: A pod's phase, readiness, restarts and last exits, as its own object gives them.

_READINESS = {True: "ready", False: "not ready", None: "readiness unknown"}


def summary(pod: Pod) -> str:
    """Such as: Running, not ready (1 of 2 containers), 57 restarts."""
    phase = pod.status.phase or "phase unknown"
    if pod.status.reason:
        phase += f" ({pod.status.reason})"
    parts = [phase]
    if pod.deadline is not None:
        parts.append("being deleted")
    readiness, expected = _READINESS[is_ready(pod)], {spec.name for spec in pod.long_running_containers}
    if len(expected) > 1 and is_ready(pod) is not None:
        ready = sum(bool(container.ready) for container in own_containers(pod) if container.name in expected)
        readiness += f" ({ready} of {len(expected)} containers)"
    parts.append(readiness)
    if containers := own_containers(pod):
        parts.append(count(sum(container.restart_count for container in containers), "restart"))
    return ", ".join(parts)


def exits(pod: Pod) -> Iterator[str]:
    """Of each container that has ended, but for an init container that simply completed."""
    for container in own_containers(pod):
        ending, state = container.state.terminated, container.waiting_reason
        is_init = container in pod.status.init_container_statuses
        if is_init and has_completed(container) and not container.restart_count:
            continue
        if last := last_exit(container):
            words = f"{container.name}: {exit_in_words(last)}"
            if ending and (before := container.last_state.terminated):
                words += f", and before that {exit_in_words(before)}"
            yield f"{words}; now in {state}" if state else words


def earlier_restarts(pod: Pod) -> Iterator[str]:
    """For those that are too long ago to be flagged."""
    for container in own_containers(pod):
        if container.restart_count:
            ending = container.last_state.terminated
            last = f", the last after {exit_in_words(ending)}" if ending else ""
            yield f"Container {container.name} has had {count(container.restart_count, 'restart')}{last}."


# MERGED: The rows of usage tables, for `top`, `inspect`, `snapshots` and the live view.

_SPELLINGS: dict[Unit, Callable[[int | None], object]] = {
    Unit.MILLICORES: cores,
    Unit.BYTES: size,
    Unit.PERCENT: lambda value: share(value, 100),
    Unit.COUNT: lambda value: value,
}
_USAGE_COLUMNS = sorted(
    ((column, figure.field) for figure in FIGURES for column in figure.columns if figure.field),
    key=lambda entry: entry[0].wide,
)
_PROCESS_COLUMNS: dict[str, Callable[[Process], object]] = {
    "CONTAINER": lambda p: p.container,
    "PID": lambda p: p.pid,
    "STATE": lambda p: p.state,
    "CPU": lambda p: cores(p.millicores),
    "TREE-CPU": lambda p: cores(p.tree_millicores),
    "RSS": lambda p: size(p.rss_bytes),
    "THREADS": lambda p: p.threads,
}
_WIDE_PROCESS_COLUMNS: dict[str, Callable[[Process], object]] = _PROCESS_COLUMNS | {
    "NS-PID": lambda p: p.container_pid,
    "NICE": lambda p: p.nice,
    "USER": lambda p: f"{p.user_milliseconds / 1000:.2f}s",
    "SYSTEM": lambda p: f"{p.system_milliseconds / 1000:.2f}s",
    "VMS": lambda p: size(p.vms_bytes),
    "FILES": lambda p: p.open_files,
    "READ/S": lambda p: size((p.io or Io()).read_bytes_per_second),
    "WRITE/S": lambda p: size((p.io or Io()).write_bytes_per_second),
}
_GPU_COLUMNS: dict[str, Callable[[Process], object]] = {
    "GPU": lambda p: share(p.gpu_percent, 100),
    "GPU-MEMORY": lambda p: size(p.gpu_memory_bytes),
}
GPU_HEADER = tuple(_GPU_COLUMNS)
THREAD_HEADER = ("CONTAINER", "PID", "COMMAND", "TID", "STATE", "CPU", "THREAD")
_DEEPEST_INDENT = 12


def millicores_of(usage: UsageStatus | Container) -> int | None:
    return usage.cpu.millicores if usage.cpu else None


def working_set_of(usage: UsageStatus | Container) -> int | None:
    return usage.memory.working_set_bytes if usage.memory else None


def name_of(container: Container) -> str:
    return container.name or short_id(container.id)


def full_name(usage: PodUsage) -> str:
    return "/".join(filter(None, [usage.metadata.namespace, usage.metadata.name]))


def freshness(status: UsageStatus | NodeStatus, now: float | None) -> str:
    mark = "stale " if is_stale(status, now) else "behind " if is_behind(status, now) else ""
    return mark + age(status.sampled_at, now)


def condition_of(usage: PodUsage, now: float | None) -> str | None:
    """The CPU pattern and how long it has lasted. A pod that cannot run is not called idle."""
    flags, cpu = {condition.type for condition in usage.status.conditions}, usage.status.cpu or Cpu()
    if FROZEN in flags:
        return FROZEN
    if cpu.pattern == Pattern.IDLE and STUCK_TERMINATING in flags:
        return "Stuck"
    if cpu.pattern == Pattern.IDLE and flags & {CRASH_LOOPING, FAILED}:
        return "Down"
    if cpu.pattern == Pattern.IDLE and flags & {MEMORY_STALLED, IO_STALLED, CPU_CONTENDED}:
        return "Stalled"
    return f"{cpu.pattern} {age(cpu.since, now)}" if cpu.since and now else cpu.pattern


def flags_of(status: UsageStatus) -> str | None:
    return ",".join(condition.type for condition in status.conditions) or None


def state_of(status: UsageStatus) -> str | None:
    """The gravest flag that comes from the pod's object, and so holds even if its figures are stale."""
    return next((condition.type for condition in status.conditions if condition.type in POD_STATES), None)


def usage_header(wide: bool) -> list[str]:
    return [column.header for column, _ in _USAGE_COLUMNS if wide or not column.wide]


def _usage_cell(usage: UsageStatus | Container, column: Column, field: str) -> object:
    value = field_of(usage, field)
    return share(value, field_of(usage, column.share_of)) if column.share_of else _SPELLINGS[column.unit](value)


def usage_cells(usage: UsageStatus | Container, wide: bool) -> list[object]:
    return [_usage_cell(usage, column, field) for column, field in _USAGE_COLUMNS if wide or not column.wide]


def as_tree(processes: list[Process]) -> Iterator[tuple[int, Process]]:
    """Each process with its depth, parents first and siblings in the order given."""
    pids, children = {process.pid for process in processes}, dict[int | None, list[Process]]()
    for process in processes:
        children.setdefault(process.ppid if process.ppid in pids else None, []).append(process)
    while children:  # more than one round only if a torn read has made a cycle
        stack = [(0, process) for process in reversed(children.pop(None, []) or children.popitem()[1])]
        while stack:
            depth, process = stack.pop()
            yield depth, process
            stack += [(depth + 1, child) for child in reversed(children.pop(process.pid, []))]


def indented(depth: int, text: str) -> str:
    return "  " * min(depth - 1, _DEEPEST_INDENT) + "└ " + text if depth else text


def gpu_cells(status: UsageStatus) -> Row:
    percent, held = added_up(status.gpus)
    return share(percent, 100), size(held)


def _process_columns(wide: bool, with_gpus: bool) -> dict[str, Callable[[Process], object]]:
    return (_WIDE_PROCESS_COLUMNS if wide else _PROCESS_COLUMNS) | (_GPU_COLUMNS if with_gpus else {})


def process_rows(processes: list[Process], wide: bool, with_gpus: bool = False) -> Iterator[Row]:
    columns = _process_columns(wide, with_gpus)
    for depth, process in as_tree(processes):
        yield (
            *(cell_of(process) for cell_of in columns.values()),
            indented(depth, " ".join(process.arguments) or process.command),
        )
        if process.short_lived_millicores:
            used = cores(process.short_lived_millicores)
            cells = {"CONTAINER": process.container, "CPU": used, "TREE-CPU": used}
            yield *map(cells.get, columns), indented(depth + 1, "(short-lived children)")


def process_header(wide: bool, with_gpus: bool = False) -> Row:
    return (*_process_columns(wide, with_gpus), "COMMAND")


def threads_of(process: Process) -> list[Thread]:
    """A published process with one thread does not repeat itself as that thread."""
    if process.thread_list or process.threads > 1:
        return process.thread_list
    return [Thread(process.pid, process.command, process.millicores, process.state)]


def thread_rows(processes: list[Process]) -> list[Row]:
    threads = sorted(((p, t) for p in processes for t in threads_of(p)), key=lambda pair: -(pair[1].millicores or 0))
    return [(p.container, p.pid, p.command, t.tid, t.state, cores(t.millicores), t.name) for p, t in threads]
