"""The rows of usage tables, and their sorting and grouping, for `top`, `inspect`, `snapshots` and the live view."""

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
from podthaw.text import short_id
from podthaw.usage import rates
from podthaw.usage.figures import FIGURES, Column, Unit, field_of
from podthaw.usage.gpus import total_gpu_use
from podthaw_cli.freshness import is_behind, is_stale
from podthaw_cli.render.output import Row, cores, format_age, share, size

SORT_KEYS: dict[str, Callable[[PodUsage], Any]] = {
    "cpu": lambda usage: -(used_millicores(usage.status) or 0),
    "memory": lambda usage: -(working_set_of(usage.status) or 0),
    "name": lambda usage: 0,
}
_GROUP_KEYS: dict[str, Callable[[PodUsage], str | None]] = {
    "workload": lambda usage: namespaced_name(
        usage.metadata.namespace, usage.spec.workload or f"Pod/{usage.metadata.name}"
    ),
    "namespace": lambda usage: usage.metadata.namespace,
    "node": lambda usage: usage.spec.node_name,
}
_FORMATTERS: dict[Unit, Callable[[int | None], object]] = {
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
_MAX_INDENT = 12


def used_millicores(usage: UsageStatus | Container) -> int | None:
    return usage.cpu.millicores if usage.cpu else None


def working_set_of(usage: UsageStatus | Container) -> int | None:
    return usage.memory.working_set_bytes if usage.memory else None


def container_name(container: Container) -> str:
    return container.name or short_id(container.id)


def namespaced_name(namespace: str | None, name: str | None) -> str:
    """NAMESPACE/NAME, or whichever of the two is known."""
    return "/".join(filter(None, [namespace, name]))


def full_usage_name(usage: PodUsage) -> str:
    return namespaced_name(usage.metadata.namespace, usage.metadata.name)


def sort_usages(usages: list[PodUsage], sort_by: str) -> list[PodUsage]:
    return sorted(usages, key=lambda u: (SORT_KEYS[sort_by](u), u.metadata.namespace or "", u.metadata.name))


def total_usage(members: list[PodUsage]) -> UsageStatus:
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


def group_usages(usages: list[PodUsage], group_by: str) -> dict[str | None, list[PodUsage]]:
    groups: dict[str | None, list[PodUsage]] = {}
    for usage in usages:
        groups.setdefault(_GROUP_KEYS[group_by](usage), []).append(usage)
    return groups


def freshness(status: UsageStatus | NodeStatus, now: float | None) -> str:
    sample_age = format_age(status.sampled_at, now)
    if is_stale(status, now):
        return f"stale {sample_age}"
    if is_behind(status, now):
        return f"behind {sample_age}"
    return sample_age


def cpu_pattern_of(usage: PodUsage, now: float | None) -> str | None:
    """The CPU pattern and how long it has lasted. A pod that cannot run is not called idle."""
    flags = {condition.type for condition in usage.status.conditions}
    cpu = usage.status.cpu or Cpu()
    if FROZEN in flags:
        return FROZEN
    if cpu.pattern == Pattern.IDLE and STUCK_TERMINATING in flags:
        return "Stuck"
    if cpu.pattern == Pattern.IDLE and flags & {CRASH_LOOPING, FAILED}:
        return "Down"
    if cpu.pattern == Pattern.IDLE and flags & {MEMORY_STALLED, IO_STALLED, CPU_CONTENDED}:
        return "Stalled"
    return f"{cpu.pattern} {format_age(cpu.since, now)}" if cpu.since and now else cpu.pattern


def flags_of(status: UsageStatus) -> str | None:
    return ",".join(condition.type for condition in status.conditions) or None


def state_of(status: UsageStatus) -> str | None:
    """The gravest flag that comes from the pod's object, and so holds even if its figures are stale."""
    return next((condition.type for condition in status.conditions if condition.type in POD_STATES), None)


def usage_header(wide: bool) -> list[str]:
    return [column.header for column, _ in _USAGE_COLUMNS if wide or not column.wide]


def _usage_cell(usage: UsageStatus | Container, column: Column, field: str) -> object:
    value = field_of(usage, field)
    return share(value, field_of(usage, column.share_of)) if column.share_of else _FORMATTERS[column.unit](value)


def usage_cells(usage: UsageStatus | Container, wide: bool) -> list[object]:
    return [_usage_cell(usage, column, field) for column, field in _USAGE_COLUMNS if wide or not column.wide]


def process_tree(processes: list[Process]) -> Iterator[tuple[int, Process]]:
    """Each process with its depth, parents first and siblings in the order given."""
    pids = {process.pid for process in processes}
    children: dict[int | None, list[Process]] = {}
    for process in processes:
        children.setdefault(process.ppid if process.ppid in pids else None, []).append(process)
    while children:  # more than one round only if a torn read has made a cycle
        stack = [(0, process) for process in reversed(children.pop(None, []) or children.popitem()[1])]
        while stack:
            depth, process = stack.pop()
            yield depth, process
            stack += [(depth + 1, child) for child in reversed(children.pop(process.pid, []))]


def indented(depth: int, text: str) -> str:
    return "  " * min(depth - 1, _MAX_INDENT) + "└ " + text if depth else text


def gpu_cells(status: UsageStatus) -> Row:
    percent, held = total_gpu_use(status.gpus)
    return share(percent, 100), size(held)


def _process_columns(wide: bool, with_gpus: bool) -> dict[str, Callable[[Process], object]]:
    return (_WIDE_PROCESS_COLUMNS if wide else _PROCESS_COLUMNS) | (_GPU_COLUMNS if with_gpus else {})


def process_rows(processes: list[Process], wide: bool, with_gpus: bool = False) -> Iterator[Row]:
    columns = _process_columns(wide, with_gpus)
    for depth, process in process_tree(processes):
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
    """The process's threads. For a process with only one, none is published, so it is made from the process."""
    if process.thread_list or process.threads > 1:
        return process.thread_list
    return [Thread(process.pid, process.command, process.millicores, process.state)]


def thread_rows(processes: list[Process]) -> list[Row]:
    threads = sorted(((p, t) for p in processes for t in threads_of(p)), key=lambda pair: -(pair[1].millicores or 0))
    return [(p.container, p.pid, p.command, t.tid, t.state, cores(t.millicores), t.name) for p, t in threads]
