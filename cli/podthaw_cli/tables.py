"""The rows of usage tables, for `top`, `inspect`, `snapshots` and the live view."""

from collections.abc import Iterator

from podthaw.api.record import parse_time
from podthaw.api.usage import FROZEN, Container, Cpu, Io, Memory, PodUsage, Process, Thread, UsageStatus
from podthaw.rules.text import short_id
from podthaw_cli.output import UNKNOWN, Row, age, cores, share, size

USAGE_HEADER = ("CPU", "CPU/REQ", "CPU/LIM", "THROTTLED", "MEMORY", "MEM/REQ", "MEM/LIM")
WIDE_USAGE_HEADER = ("OOM", "READ/S", "WRITE/S", "PROCS", "THREADS")
PROCESS_HEADER = ("CONTAINER", "PID", "STATE", "CPU", "TREE-CPU", "RSS", "THREADS", "COMMAND")
WIDE_PROCESS_HEADER = ("NS-PID", "NICE", "USER", "SYSTEM", "VMS", "READ/S", "WRITE/S")
THREAD_HEADER = ("CONTAINER", "PID", "COMMAND", "TID", "STATE", "CPU", "THREAD")
_DEEPEST_INDENT = 12


def millicores_of(usage: UsageStatus | Container) -> int | None:
    return usage.cpu.millicores if usage.cpu else None


def working_set_of(usage: UsageStatus | Container) -> int | None:
    return usage.memory.working_set_bytes if usage.memory else None


def name_of(container: Container) -> str:
    return container.name or short_id(container.id)


def is_stale(status: UsageStatus, now: float | None) -> bool:
    return status.valid_until is not None and now is not None and parse_time(status.valid_until) < now


def freshness(status: UsageStatus, now: float | None) -> str:
    return f"stale {age(status.sampled_at, now)}" if is_stale(status, now) else age(status.sampled_at, now)


def condition_of(usage: PodUsage, now: float | None) -> str | None:
    """A flag such as Frozen, or the CPU pattern and how long it has lasted."""
    if any(condition.type == FROZEN for condition in usage.status.conditions):
        return FROZEN
    cpu = usage.status.cpu or Cpu()
    return f"{cpu.pattern} {age(cpu.since, now)}" if cpu.since and now else cpu.pattern


def usage_cells(usage: UsageStatus | Container, wide: bool) -> list[object]:
    cpu, memory, io, tasks = usage.cpu or Cpu(), usage.memory or Memory(), usage.io or Io(), usage.tasks
    cells: list[object] = [
        cores(cpu.millicores),
        share(cpu.millicores, cpu.request_millicores),
        share(cpu.millicores, cpu.limit_millicores),
        share(cpu.throttled_percent, 100),
        size(memory.working_set_bytes),
        share(memory.working_set_bytes, memory.request_bytes),
        share(memory.working_set_bytes, memory.limit_bytes),
    ]
    if wide:
        cells += [memory.oom_kills, size(io.read_bytes_per_second), size(io.write_bytes_per_second)]
        cells += [tasks.processes, tasks.threads] if tasks else [None, None]
    return cells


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


def process_rows(processes: list[Process], wide: bool) -> Iterator[Row]:
    for depth, p in as_tree(processes):
        io = p.io or Io()
        seconds = (f"{milliseconds / 1000:.2f}s" for milliseconds in (p.user_milliseconds, p.system_milliseconds))
        more = (
            p.container_pid,
            p.nice,
            *seconds,
            size(p.vms_bytes),
            size(io.read_bytes_per_second),
            size(io.write_bytes_per_second),
        )
        yield (
            *(p.container, p.pid, p.state, cores(p.millicores), cores(p.tree_millicores), size(p.rss_bytes), p.threads),
            *(more if wide else ()),
            indented(depth, p.command),
        )
        if p.short_lived_millicores:
            used, blank = cores(p.short_lived_millicores), (UNKNOWN,) * (2 + len(more) * wide)
            yield p.container, None, None, used, used, *blank, indented(depth + 1, "(short-lived children)")


def process_header(wide: bool) -> Row:
    return (*PROCESS_HEADER[:-1], *(WIDE_PROCESS_HEADER if wide else ()), PROCESS_HEADER[-1])


def threads_of(process: Process) -> list[Thread]:
    """A published process with one thread does not repeat itself as that thread."""
    if process.thread_list or process.threads > 1:
        return process.thread_list
    return [Thread(process.pid, process.command, process.millicores, process.state)]


def thread_rows(processes: list[Process]) -> list[Row]:
    threads = sorted(((p, t) for p in processes for t in threads_of(p)), key=lambda pair: -(pair[1].millicores or 0))
    return [(p.container, p.pid, p.command, t.tid, t.state, cores(t.millicores), t.name) for p, t in threads]
