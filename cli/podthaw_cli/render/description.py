"""The text of `podthaw describe`, for a pod or a node: sentences first, and then the figures.

The sentences are the conditions, and remarks on what is notable in the figures though it raises no condition.
"""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator

from podthaw.api.disks import Storage
from podthaw.api.usage import (
    CONDITIONS,
    CRASH_LOOPING,
    OOM_KILLED,
    RESTARTED,
    Consumer,
    Cpu,
    Io,
    Memory,
    NodeStatus,
    NodeUsage,
    Pattern,
    PodUsage,
    Pressure,
    UsageStatus,
)
from podthaw.explain.pod_status import exit_in_words, has_completed, is_ready, last_exit, own_containers
from podthaw.kube.pods import Pod
from podthaw.text import count, format_bytes, join_with_and, printable
from podthaw.usage.node import KERNEL, consumer_millicores, consumer_working_set, millicores_over_request
from podthaw.usage.oom import describe_memory_parts
from podthaw_cli.freshness import is_doubtful, is_stale
from podthaw_cli.render import tables
from podthaw_cli.render.checkups import print_checkups
from podthaw_cli.render.node_health import FILESYSTEM_HEADER, filesystem_rows, trouble_sentences
from podthaw_cli.render.output import UNKNOWN_CELL, LineKind, Row, cores, format_age, print_table, say, size

_LARGE_BYTES = 32 << 20
_BUSY_MILLICORES = 200
_NOTABLE_PERCENT = 10
_RETRANSMITS_PER_MINUTE = 60
_MAX_WIDTH = 120
_MAX_PROCESSES = 10
_READINESS = {True: "ready", False: "not ready", None: "readiness unknown"}


def about_kernel_memory(status: UsageStatus) -> str | None:
    memory = status.memory or Memory()
    kernel = memory.kernel_bytes or 0
    whole = memory.working_set_bytes
    cache = memory.kernel_reclaimable_bytes
    if not whole or kernel < max(_LARGE_BYTES, whole / 2):
        return None
    words = f"The kernel's own memory makes up {format_bytes(min(kernel, whole))} of the working set of {format_bytes(whole)}, so no process shows it."
    if cache and cache >= kernel / 2:
        return f"{words} Of that, {format_bytes(cache)} is a cache of file names and inodes, which the kernel drops when memory is short."
    return words


def _pod_troubles(status: UsageStatus) -> Iterator[str]:
    """What is wrong with the pod, though it raises no condition."""
    flags = {condition.type for condition in status.conditions}
    memory = status.memory or Memory()
    if memory.oom_kills and OOM_KILLED not in flags:
        yield f"The kernel has counted {count(memory.oom_kills, 'OOM kill')} in this pod since it started."
    pressure = status.pressure or Pressure()
    if not flags and not pressure.io_uring and (pressure.io_percent or 0) >= _NOTABLE_PERCENT:
        yield f"It waits for disk I/O {pressure.io_percent}% of the time."
    if (network := status.network) and (
        network.dropped_packets_per_minute or (network.retransmits_per_minute or 0) >= _RETRANSMITS_PER_MINUTE
    ):
        lost = {"dropped packet": network.dropped_packets_per_minute, "TCP retransmit": network.retransmits_per_minute}
        yield f"Its network loses data: {join_with_and([count(n, what) for what, n in lost.items() if n])} a minute."


def _about_io_uring(pressure: Pressure | None, who: str) -> Iterator[str]:
    if pressure and pressure.io_uring and (pressure.io_percent or 0) >= _NOTABLE_PERCENT:
        yield (
            f"{who} waits in io_uring, which the kernel counts as I/O even if it is for a quiet socket. "
            f"So the I/O pressure of {pressure.io_percent}% is no sign of a slow disk."
        )


def _pod_remarks(status: UsageStatus) -> Iterator[str]:
    flags = status.conditions
    cpu = status.cpu or Cpu()
    if remark := about_kernel_memory(status):
        yield remark
    yield from _about_io_uring(status.pressure, "It")
    if not flags and cpu.pattern == Pattern.IDLE:
        yield "It uses next to no CPU. These figures cannot tell a pod that waits for work from one that is deadlocked, and podthaw inspect can."
    if not flags and cpu.pattern == Pattern.SUSTAINED and status.processes:
        top = status.processes[0]
        yield f"It has been hot since {cpu.since}, most of all in {top.command} (PID {top.pid}). podthaw inspect shows where."


def consumer_name(consumer: Consumer) -> str:
    return tables.namespaced_name(consumer.namespace, consumer.name)


def _in_process(consumer: Consumer) -> str:
    process = consumer.busiest_process
    return f", {process.millicores}m of it in {process.command} (PID {process.pid})" if process else ""


def over_their_share(status: NodeStatus) -> str | None:
    pods = [pod for pod in status.heaviest_pods if millicores_over_request(pod) >= _BUSY_MILLICORES][:3]
    named = []
    for pod in pods:
        requested = pod.cpu.request_millicores if pod.cpu else None
        request = f"a request of {requested}m" if requested else "no request"
        named.append(f"{consumer_name(pod)} ({consumer_millicores(pod)}m on {request})")
    return f"The pods most over their share of the CPUs: {join_with_and(named)}." if named else None


def _about_cpu(status: NodeStatus) -> Iterator[str]:
    cpu = status.cpu or Cpu()
    if cpu.millicores is not None and status.cpus:
        parts = join_with_and([f"{part.name} {consumer_millicores(part)}m" for part in status.parts if part.cpu])
        share = f"{cpu.millicores / 10 / status.cpus:.0f}% of its {count(status.cpus, 'CPU')}"
        yield f"The node uses {cpu.millicores}m, which is {share}{f': {parts}' if parts else ''}."
    if (cpu.steal_percent or 0) >= _NOTABLE_PERCENT:
        yield f"The hypervisor withholds {cpu.steal_percent}% of the CPU time that the node wants."
    for service in [service for service in status.services if consumer_millicores(service) >= _BUSY_MILLICORES][:3]:
        yield f"Outside the pods, {service.name} uses {consumer_millicores(service)}m{_in_process(service)}."
    for part in status.parts:
        if part.name == KERNEL and consumer_millicores(part) >= _BUSY_MILLICORES:
            yield f"Outside every pod and service, the kernel and the root cgroup use {consumer_millicores(part)}m{_in_process(part)}."
    if sentence := over_their_share(status):
        yield sentence


def _about_the_largest(status: NodeStatus) -> Iterator[str]:
    largest = max((*status.heaviest_pods, *status.services), key=consumer_working_set, default=None)
    if largest and (process := largest.largest_process):
        yield (
            f"{consumer_name(largest)} holds most memory, {format_bytes(consumer_working_set(largest))}. Its largest "
            f"process is {process.command} (PID {process.pid}), with {format_bytes(process.rss_bytes)}."
        )


def _node_remarks(status: NodeStatus) -> Iterator[str]:
    yield from _about_cpu(status)
    total, available = status.memory_total_bytes, status.memory_available_bytes
    if total and available is not None:
        parts = join_with_and(
            [f"{part.name} {format_bytes(consumer_working_set(part))}" for part in status.parts if part.memory]
        )
        short = "only " if available < total / 10 else ""
        yield f"It has {short}{format_bytes(available)} of {format_bytes(total)} available.{f' In use: {parts}.' if parts else ''}"
    yield from _about_the_largest(status)
    pressure = status.pressure or Pressure()
    yield from _about_io_uring(pressure, "A pod")
    disk_percent = None if pressure.io_uring else pressure.io_percent
    for what, percent in (("memory", pressure.memory_percent), ("disk I/O", disk_percent)):
        if (percent or 0) >= _NOTABLE_PERCENT:
            yield f"Some task waits for {what} {percent}% of the time."


def _pod_state(pod: Pod) -> str:
    """Such as: Running, not ready (1 of 2 containers), 57 restarts."""
    phase = pod.status.phase or "phase unknown"
    if pod.status.reason:
        phase += f" ({pod.status.reason})"
    parts = [phase]
    if pod.deadline is not None:
        parts.append("being deleted")
    readiness = _READINESS[is_ready(pod)]
    expected = {spec.name for spec in pod.long_running_containers}
    if len(expected) > 1 and is_ready(pod) is not None:
        ready = sum(bool(container.ready) for container in own_containers(pod) if container.name in expected)
        readiness += f" ({ready} of {len(expected)} containers)"
    parts.append(readiness)
    if containers := own_containers(pod):
        parts.append(count(sum(container.restart_count for container in containers), "restart"))
    return ", ".join(parts)


def _exits(pod: Pod) -> Iterator[str]:
    """How each container last ended. An init container that simply completed is left out."""
    for container in own_containers(pod):
        ending = container.state.terminated
        state = container.waiting_reason
        is_init = container in pod.status.init_container_statuses
        if is_init and has_completed(container) and not container.restart_count:
            continue
        if last := last_exit(container):
            words = f"{container.name}: {exit_in_words(last)}"
            if ending and (before := container.last_state.terminated):
                words += f", and before that {exit_in_words(before)}"
            yield f"{words}; now in {state}" if state else words


def _earlier_restarts(pod: Pod) -> Iterator[str]:
    """Tells of restarts that are too long ago to be flagged."""
    for container in own_containers(pod):
        if container.restart_count:
            ending = container.last_state.terminated
            last = f", the last after {exit_in_words(ending)}" if ending else ""
            yield f"Container {container.name} has had {count(container.restart_count, 'restart')}{last}."


def paragraph(text: str) -> None:
    """Prints indented text. It is wrapped only for a terminal, so that a sentence can be searched for in a pipe."""
    width = min(_MAX_WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    for line in wrapper.wrap(printable(text)):
        say(line)


def _table(header: Row, rows: Iterable[Row]) -> None:
    if rows := list(rows):
        say()
        print_table(header, rows, indent="  ")


def _about_sampling(usage: PodUsage | NodeUsage, now: float | None) -> str:
    status = usage.status
    if status.sampled_at is None or now is None:
        return ""
    sample_age = format_age(status.sampled_at, now)
    if is_doubtful(status, now):
        mark = "STALE" if is_stale(status, now) else "BEHIND"
        return f": {mark}, last sampled {sample_age} ago. What follows may no longer be true"
    window = f" over {status.window_seconds}s" if status.window_seconds else ""
    return f", sampled {sample_age} ago{window}"


def _pod_sentences(status: UsageStatus, pod: Pod | None, now: float | None, has_other_trouble: bool) -> Iterator[str]:
    for condition in status.conditions:
        since = f" ({format_age(condition.last_transition_time, now)})" if now else ""
        yield f"{condition.type}{since}: {condition.message}"
    troubles = list(_pod_troubles(status))
    if pod and not any(condition.type in (CRASH_LOOPING, RESTARTED) for condition in status.conditions):
        troubles += _earlier_restarts(pod)
    yield from troubles
    if pod is None:
        yield "The pod's object was not read, so it may be crashing, unready or stuck: its figures cannot tell."
    is_flagged = has_other_trouble or bool(status.conditions)
    if status.finished_at:
        yield "It has ended, so only its highest figures are left."
    elif status.unchecked is None:
        measured = status.cpu or status.memory
        yield "Its sidecar is too old to judge it." if measured else "There are no figures, so nothing was checked."
    elif pod and pod.deadline is None and not is_flagged and len(status.unchecked) < len(CONDITIONS):
        scope = " among what was checked" if status.unchecked else " that its figures can show"
        yield f"Nothing else is wrong{scope}." if troubles else f"Nothing is wrong{scope}."
    yield from _pod_remarks(status)


def _join_known(*parts: tuple[str, object]) -> str:
    """Each part is a format and its value. Those with an unknown value are left out."""
    return ", ".join(words.format(value) for words, value in parts if value not in (None, UNKNOWN_CELL))


def _figures(status: UsageStatus) -> Iterator[tuple[str, str]]:
    cpu, memory, io = status.cpu or Cpu(), status.memory or Memory(), status.io or Io()
    yield (
        "CPU",
        _join_known(
            ("{}", cores(cpu.millicores)),
            ("peak {}", cores(cpu.peak_millicores)),
            ("request {}", cores(cpu.request_millicores)),
            ("limit {}", cores(cpu.limit_millicores)),
            ("throttled {}%", cpu.throttled_percent or None),
        ),
    )
    yield (
        "Memory",
        _join_known(
            ("{} working set", size(memory.working_set_bytes)),
            ("highest {}", size(memory.highest_working_set_bytes)),
            ("request {}", size(memory.request_bytes)),
            ("limit {}", size(memory.limit_bytes)),
            ("swap {}", size(memory.swap_bytes or None)),
        ),
    )
    yield "Made of", describe_memory_parts(memory) or ""
    yield "tmpfs", ", ".join(f"{t.path} {size(t.used_bytes)} of {size(t.size_bytes)}" for t in memory.tmpfs)
    yield (
        "Disk",
        _join_known(("reads {}/s", size(io.read_bytes_per_second)), ("writes {}/s", size(io.write_bytes_per_second))),
    )
    if network := status.network:
        yield (
            "Network",
            _join_known(
                ("receives {}/s", size(network.receive_bytes_per_second)),
                ("sends {}/s", size(network.transmit_bytes_per_second)),
                ("drops {}/min", network.dropped_packets_per_minute),
                ("retransmits {}/min", network.retransmits_per_minute),
            ),
        )
    for gpu in status.gpus:
        yield "GPU", _join_known(("{}", gpu.uuid), ("busy {}%", gpu.percent), ("holds {}", size(gpu.memory_bytes)))
    if waits := status.pressure:
        yield (
            "Waits",
            _join_known(
                ("for a CPU {}%", waits.cpu_percent),
                ("for memory {}%", waits.memory_percent),
                ("for I/O {}%", waits.io_percent),
            ),
        )
    if tasks := status.tasks:
        yield (
            "Tasks",
            _join_known(
                ("processes {}", tasks.processes),
                ("threads {}", tasks.threads),
                ("zombies {}", tasks.zombie or None),
                ("PID limit {}", tasks.limit),
            ),
        )


def _storage(storage: Storage | None, now: float | None) -> str:
    if storage is None:
        return ""
    sizes = _join_known(
        ("writable layers {}", size(storage.writable_layer_bytes)),
        ("emptyDirs {}", size(storage.empty_dir_bytes or None)),
        ("logs {}", size(storage.log_bytes)),
        ("volumes on the node's disk {}", size(storage.volume_bytes)),
        ("deleted but open {}", size(storage.deleted_open_bytes or None)),
    )
    age = f" (measured {format_age(storage.measured_at, now)} ago)" if storage.measured_at and now else ""
    return sizes and f"{'at least: ' if storage.at_least else ''}{sizes}{age}"


def print_last_minute(status: UsageStatus, whose: str) -> None:
    """Of the record of an ending. `whose` is such as "container app"."""
    figures = [(label, text) for label, text in _figures(status) if text]
    if not figures:
        say(f"  The last minute of {whose} was not measured.", LineKind.EVIDENCE)
        return
    if status.conditions:
        figures.append(("Flagged", join_with_and([condition.type for condition in status.conditions])))
    say(f"  The last minute of {whose} (network and waits are its pod's):", LineKind.EVIDENCE)
    for label, text in figures:
        say(f"    {label:<9}{text}", LineKind.EVIDENCE)


def print_pod(usage: PodUsage, pod: Pod | None, now: float | None, first: list[str], last: list[str]) -> None:
    """`first` are troubles that other objects tell of, and come before the pod's own sentences. `last` come after."""
    status = usage.status
    node = f" on {usage.spec.node_name}" if usage.spec.node_name else ""
    say(tables.full_usage_name(usage) + node + _about_sampling(usage, now))
    for sentence in (*first, *_pod_sentences(status, pod, now, bool(first)), *last):
        paragraph(sentence)
    if status.unchecked:
        paragraph(f"Not checked, for lack of figures or of time: {join_with_and(status.unchecked)}.")
    state = [("State", _pod_state(pod)), *(("Exited", text) for text in _exits(pod))] if pod else []
    storage = "Storage", _storage(status.storage, now)
    if figures := [(label, text) for label, text in (*state, *_figures(status), storage) if text]:
        say()
        for label, text in figures:
            say(f"  {label:<9}{text}")
    print_checkups(status.checkups, now)
    with_gpus = bool(status.gpus)
    if len(status.containers) > 1:
        rows = [(tables.container_name(c), *tables.usage_cells(c, wide=False)) for c in status.containers]
        _table(("CONTAINER", *tables.usage_header(wide=False)), rows)
    _table(
        tables.process_header(False, with_gpus),
        tables.process_rows(status.processes[:_MAX_PROCESSES], False, with_gpus),
    )


def _consumer_cells(consumer: Consumer) -> Row:
    cpu, memory, io = consumer.cpu or Cpu(), consumer.memory or Memory(), consumer.io or Io()
    transferred = size(io.read_bytes_per_second), size(io.write_bytes_per_second)
    return consumer_name(consumer), cores(cpu.millicores), size(memory.working_set_bytes), *transferred


def print_node(usage: NodeUsage, now: float | None, flagged: list[PodUsage]) -> None:
    status = usage.status
    columns = ("CPU", "MEMORY", "READ/S", "WRITE/S")
    say(f"node/{usage.metadata.name}{_about_sampling(usage, now)}")
    for sentence in (*trouble_sentences(status, now), *_node_remarks(status)):
        paragraph(sentence)
    for entry in status.unavailable:
        if entry.value not in (status.unchecked or ()):
            paragraph(f"Not available: {entry.value}, because {entry.reason}.")
    _table(FILESYSTEM_HEADER, filesystem_rows(status))
    _table(("FLAGGED-POD", "FLAG"), ((tables.full_usage_name(u), tables.flags_of(u.status)) for u in flagged))
    if status.parts:
        whole = Consumer("the node", cpu=status.cpu, memory=Memory(status.memory_working_set_bytes))
        _table(("PART", *columns[:2]), (_consumer_cells(part)[:3] for part in (*status.parts, whole)))
    _table(
        ("SERVICE", *columns, "BUSIEST-PROCESS", "LARGEST-PROCESS"),
        (
            (*_consumer_cells(s), *(process and process.command for process in (s.busiest_process, s.largest_process)))
            for s in status.services
        ),
    )
    _table(
        ("POD", *columns, "CPU-REQUEST"),
        ((*_consumer_cells(pod), cores((pod.cpu or Cpu()).request_millicores)) for pod in status.heaviest_pods),
    )
