"""What is worth a sentence in a pod's or a node's figures, though it is no condition."""

from collections.abc import Iterator

from podthaw.api.usage import OOM_KILLED, Consumer, Cpu, Memory, NodeStatus, Pattern, Pressure, UsageStatus
from podthaw.rules.text import amount, count, in_a_row
from podthaw.rules.usage.node import KERNEL, bytes_of, millicores_of, over_its_share

_LARGE_BYTES = 32 << 20
_BUSY_MILLICORES = 200
_NOTABLE_PERCENT = 10
_RETRANSMITS_PER_MINUTE = 60


def about_kernel_memory(status: UsageStatus) -> str | None:
    memory = status.memory or Memory()
    kernel, whole, cache = memory.kernel_bytes or 0, memory.working_set_bytes, memory.kernel_reclaimable_bytes
    if not whole or kernel < max(_LARGE_BYTES, whole / 2):
        return None
    words = f"The kernel's own memory makes up {amount(min(kernel, whole))} of the working set of {amount(whole)}, so no process shows it."
    if cache and cache >= kernel / 2:
        return f"{words} Of that, {amount(cache)} is a cache of file names and inodes, which the kernel drops when memory is short."
    return words


def troubles_of_a_pod(status: UsageStatus) -> Iterator[str]:
    """Those that are no condition."""
    flags, memory = {c.type for c in status.conditions}, status.memory or Memory()
    if memory.oom_kills and OOM_KILLED not in flags:
        yield f"The kernel has counted {count(memory.oom_kills, 'OOM kill')} in this pod since it started."
    pressure = status.pressure or Pressure()
    if not flags and not pressure.io_uring and (pressure.io_percent or 0) >= _NOTABLE_PERCENT:
        yield f"It waits for disk I/O {pressure.io_percent}% of the time."
    if (network := status.network) and (
        network.dropped_packets_per_minute or (network.retransmits_per_minute or 0) >= _RETRANSMITS_PER_MINUTE
    ):
        lost = {"dropped packet": network.dropped_packets_per_minute, "TCP retransmit": network.retransmits_per_minute}
        yield f"Its network loses data: {in_a_row([count(n, what) for what, n in lost.items() if n])} a minute."


def _about_io_uring(pressure: Pressure | None, who: str) -> Iterator[str]:
    if pressure and pressure.io_uring and (pressure.io_percent or 0) >= _NOTABLE_PERCENT:
        yield (
            f"{who} waits in io_uring, which the kernel counts as I/O even if it is for a quiet socket. "
            f"So the I/O pressure of {pressure.io_percent}% is no sign of a slow disk."
        )


def about_a_pod(status: UsageStatus) -> Iterator[str]:
    flags, cpu = status.conditions, status.cpu or Cpu()
    if remark := about_kernel_memory(status):
        yield remark
    yield from _about_io_uring(status.pressure, "It")
    if not flags and cpu.pattern == Pattern.IDLE:
        yield "It uses next to no CPU. These figures cannot tell a pod that waits for work from one that is deadlocked, and podthaw inspect can."
    if not flags and cpu.pattern == Pattern.SUSTAINED and status.processes:
        top = status.processes[0]
        yield f"It has been hot since {cpu.since}, most of all in {top.command} (PID {top.pid}). podthaw inspect shows where."


def full_name(consumer: Consumer) -> str:
    return "/".join(filter(None, [consumer.namespace, consumer.name]))


def _in_process(consumer: Consumer) -> str:
    process = consumer.busiest_process
    return f", {process.millicores}m of it in {process.command} (PID {process.pid})" if process else ""


def over_their_share(status: NodeStatus) -> str | None:
    pods = [pod for pod in status.heaviest_pods if over_its_share(pod) >= _BUSY_MILLICORES][:3]
    requests = [
        f"a request of {p.cpu.request_millicores}m" if p.cpu and p.cpu.request_millicores else "no request"
        for p in pods
    ]
    named = [
        f"{full_name(pod)} ({millicores_of(pod)}m on {request})" for pod, request in zip(pods, requests, strict=True)
    ]
    return f"The pods most over their share of the CPUs: {in_a_row(named)}." if named else None


def _about_cpu(status: NodeStatus) -> Iterator[str]:
    cpu = status.cpu or Cpu()
    if cpu.millicores is not None and status.cpus:
        parts = in_a_row([f"{part.name} {millicores_of(part)}m" for part in status.parts if part.cpu])
        share = f"{cpu.millicores / 10 / status.cpus:.0f}% of its {count(status.cpus, 'CPU')}"
        yield f"The node uses {cpu.millicores}m, which is {share}{f': {parts}' if parts else ''}."
    if (cpu.steal_percent or 0) >= _NOTABLE_PERCENT:
        yield f"The hypervisor withholds {cpu.steal_percent}% of the CPU time that the node wants."
    for service in [service for service in status.services if millicores_of(service) >= _BUSY_MILLICORES][:3]:
        yield f"Outside the pods, {service.name} uses {millicores_of(service)}m{_in_process(service)}."
    for part in (part for part in status.parts if part.name == KERNEL and millicores_of(part) >= _BUSY_MILLICORES):
        yield f"Outside every pod and service, the kernel and the root cgroup use {millicores_of(part)}m{_in_process(part)}."
    yield from filter(None, [over_their_share(status)])


def about_a_node(status: NodeStatus) -> Iterator[str]:
    yield from _about_cpu(status)
    total, available = status.memory_total_bytes, status.memory_available_bytes
    if total and available is not None:
        parts = in_a_row([f"{part.name} {amount(bytes_of(part))}" for part in status.parts if part.memory])
        short = "only " if available < total / 10 else ""
        yield f"It has {short}{amount(available)} of {amount(total)} available.{f' In use: {parts}.' if parts else ''}"
    pressure = status.pressure or Pressure()
    yield from _about_io_uring(pressure, "A pod")
    disk_percent = None if pressure.io_uring else pressure.io_percent
    for what, percent in (("memory", pressure.memory_percent), ("disk I/O", disk_percent)):
        if (percent or 0) >= _NOTABLE_PERCENT:
            yield f"Some task waits for {what} {percent}% of the time."
