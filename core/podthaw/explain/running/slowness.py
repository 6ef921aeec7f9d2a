"""Tells apart what holds a pod back: its own quota, a crowded node, the hypervisor, or a disk."""

from collections.abc import Callable

from podthaw.api.usage import Consumer
from podthaw.text import amount, capitalised, in_a_row
from podthaw.usage import rates
from podthaw.usage.conditions import Finding, Naming
from podthaw.usage.frame import UNKNOWN, Answer, PodFrame, rather_a_container
from podthaw.usage.node import Surroundings, io_of, millicores_of, over_its_share
from podthaw.usage.recent import window_of

_LEAST_THROTTLED_SHARE = 0.05  # of the time. A pod that seldom wakes can be throttled in most of its few periods
_BUSY_MILLICORES = 100
_OTHERS_SHARE = 0.25  # of the node's CPUs. Below it, a pod's threads wait for each other
_WORKING_BYTES_PER_SECOND = 4 << 20
_TRICKLE_BYTES_PER_SECOND = 64 << 10  # as of a log
_MOST_NAMED = 3


def _millicores(look: PodFrame, container_id: str | None = None) -> int | None:
    return rates.scaled(look.rate("cpu_ns", container_id), 1e-6)


def _throttled_share(look: PodFrame, container_id: str | None) -> float | None:
    """Summed over the CPUs, so it can exceed 1."""
    nanoseconds = look.rate("throttled_ns", container_id)
    return None if nanoseconds is None else nanoseconds / 1e9


def throttled(look: PodFrame) -> Answer:
    found, known = [], look.samples[-1].pod.cpu_ns is not None
    for key, limit in ((key, sample.limit_millicores) for key, sample in look.cgroups() if sample.limit_millicores):
        periods, held = look.rate("periods", key), look.rate("throttled_periods", key)
        known &= periods is not None and held is not None
        lost = _throttled_share(look, key)
        if (
            periods
            and held
            and held / periods >= look.threshold(0.25, 0.1)
            and (lost is None or lost >= _LEAST_THROTTLED_SHARE)
        ):
            found.append((min(1, held / periods), key, limit))
    if not found:
        return None if known else UNKNOWN
    share, key, limit = max(found, key=lambda entry: entry[0] * rather_a_container(entry[1]))
    used = _millicores(look, key)
    in_bursts = used is not None and used < 0.8 * limit
    how = (
        f"It averages only {used}m, but works in bursts that use up the quota of a period. Raise or remove the limit."
        if in_bursts
        else "It uses all of that. Raise the limit, or see with podthaw inspect what it does."
    )
    return Finding(
        "Bursts" if in_bursts else "AtLimit",
        lambda naming: (
            f"{capitalised(naming.subject(key))} is throttled in {share:.0%} of the periods in which it runs, by its own CPU limit of {limit}m. {how}"
        ),
    )


def _longest_run_delay(look: PodFrame) -> float | None:
    """Of any one thread: the waits of all would add up to more than the time that has passed."""
    extras = window_of(look.history.extras, look.samples[-1].at - look.samples[0].at)
    read = [(one.at, one.run_delays_ns) for one in extras if one.run_delays_ns]
    if len(read) < 2 or read[-1][0] <= read[0][0] or not extras[-1].run_delays_ns:
        return None
    (began, before), (ended, after) = read[0], read[-1]
    waits = [delay - before[tid] for tid, delay in after.items() if tid in before]
    return min(1, max(waits) / 1e9 / (ended - began)) if waits else None


def _waiting_share(look: PodFrame) -> float | None:
    """For a CPU, less what the quota explains: the kernel counts a throttled task as waiting too."""
    share = look.share_of_time("cpu_full_stall_us")
    share = look.share_of_time("cpu_stall_us") if share is None else share
    share = _longest_run_delay(look) if share is None else share
    if share is None:
        return None
    return share - max(_throttled_share(look, key) or 0 for key, _ in look.cgroups())


def _heaviest(
    node: Surroundings, own_uid: str, naming: Naming, weight: Callable[[Consumer], int]
) -> list[tuple[str, Consumer]]:
    """Each as this pod's readers may be told of it: they may have no right to the names in other namespaces."""
    own_namespace = naming.pod and (naming.pod.metadata.namespace or "default")
    named = [(f"the service {service.name}", service) for service in node.services]
    for uid, pod in node.named_pods(naming.pod_of).items():
        may_be_named = pod.namespace == own_namespace
        other = f"the pod {pod.name}" if may_be_named else "a pod in another namespace"
        named.append(("this pod itself" if uid == own_uid else other, pod))
    named.sort(key=lambda entry: -weight(entry[1]))
    return [entry for entry in named[:_MOST_NAMED] if weight(entry[1]) > max(0, 0.2 * weight(named[0][1]))]


def _use_and_request(consumer: Consumer) -> str:
    request = consumer.cpu.request_millicores if consumer.cpu else None
    asked = f" on a request of {request}m" if request else " with no request" if consumer.namespace else ""
    return f"{millicores_of(consumer)}m{asked}"


def _crowded_node(node: Surroundings, uid: str, share: float) -> Finding:
    def words(naming: Naming) -> str:
        over = in_a_row(
            [f"{name} ({_use_and_request(used)})" for name, used in _heaviest(node, uid, naming, over_its_share)]
        )
        return (
            f"The pod waits for a CPU {share:.0%} of the time, on a crowded node that uses {node.millicores}m of "
            f"{1000 * (node.cpus or 0)}m. {f'Most over their share: {over}. ' if over else ''}"
            "Raise this pod's CPU request, which is its weight, or limit or move the others."
        )

    return Finding("CrowdedNode", words)


def cpu_contended(look: PodFrame) -> Answer:
    node, used = look.node, _millicores(look)
    if used is None or node.crowded is None:
        return UNKNOWN
    if used >= _BUSY_MILLICORES and (node.steal_percent or 0) >= look.threshold(15, 8):
        message = (
            f"The hypervisor withholds {node.steal_percent}% of the CPU time that this node wants, so everything on it is "
            "slow. No request or limit helps: move the pod, or give the node a machine type with its own CPUs."
        )
        return Finding("Steal", lambda naming: message)
    if not node.crowded or (node.millicores or 0) - used < _OTHERS_SHARE * 1000 * (node.cpus or 0):
        return None
    if (share := _waiting_share(look)) is None:
        return UNKNOWN if used else None
    # It matters once the wait is a tenth of the time, and half as long as the work.
    noticeable = max(0.1, 0.5 * min(1, used / 1000))
    return _crowded_node(node, look.uid, share) if share >= look.threshold(1, 0.5) * noticeable else None


def io_stalled(look: PodFrame) -> Answer:
    if (share := look.share_of_time("io_stall_us")) is None:
        return UNKNOWN
    if share < look.threshold(0.3, 0.15):
        return None
    own = (look.rate("read_bytes") or 0) + (look.rate("write_bytes") or 0)
    wait = f"The pod waits for disk I/O {share:.0%} of the time"
    if look.history.waits_in_io_uring:  # then the pressure says nothing
        blocked = look.history.io_waits.blocked if look.history.io_waits else None
        if blocked is None:
            is_idle = look.rate("read_bytes") is not None and own < _TRICKLE_BYTES_PER_SECOND
            return None if is_idle else UNKNOWN
        wait = f"The pod waits for I/O with thread {blocked.pid} ({blocked.command}) blocked in the kernel"
    others = [*look.node.services, *(pod for uid, pod in look.node.pods.items() if uid != look.uid)]
    busiest_other = max(map(io_of, others), default=0)
    if own >= max(_WORKING_BYTES_PER_SECOND, busiest_other):  # it reads or writes in bulk, and that takes time
        return None

    def words(naming: Naming) -> str:
        users = in_a_row(
            [f"{name} ({amount(io_of(used))} a second)" for name, used in _heaviest(look.node, look.uid, naming, io_of)]
        )
        who = f" The heaviest use of the node's disks is by {users}." if users else " No pod or service moves any data."
        return f"{wait}, and moves {amount(own)} a second.{who if look.node.millicores is not None else ''}"

    return Finding("BusyDisk" if busiest_other > max(own, _WORKING_BYTES_PER_SECOND) else "SlowDisk", words)
