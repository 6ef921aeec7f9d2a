"""Tells apart what holds a pod back: its own quota, a crowded node, the hypervisor, or a disk."""

from podthaw.api.usage import CPU_CONTENDED, IO_STALLED, THROTTLED, Consumer
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.running.inputs import Results, container_preference, context_of, frame_of
from podthaw.reading import Unread
from podthaw.text import capitalised, format_bytes, join_with_and
from podthaw.usage import rates
from podthaw.usage.conditions import MessageContext
from podthaw.usage.frame import CgroupFrame, PodFrame
from podthaw.usage.node import (
    consumer_io_rate,
    consumer_millicores,
    most_over_request,
    request_millicores,
    use_and_request,
)
from podthaw.usage.recent import window_of

_MIN_THROTTLED_TIME = 0.05  # as a share. A pod that seldom wakes can be throttled in most of its few periods
_BUSY_MILLICORES = 100
_OTHERS_SHARE = 0.25  # of the node's CPUs. Below it, a pod's threads wait for each other
_WORKING_BYTES_PER_SECOND = 4 << 20
_TRICKLE_BYTES_PER_SECOND = 64 << 10  # as of a log
_MAX_NAMED = 3


def _millicores(cgroup: CgroupFrame) -> int | None:
    """From the same samples as the throttling and the stalls that it is compared with."""
    return rates.scaled(cgroup.rate("cpu_ns"), 1e-6)


def _throttled_time(cgroup: CgroupFrame) -> float | None:
    """As a share of the time. It is summed over the CPUs, so it can exceed 1."""
    nanoseconds = cgroup.rate("throttled_ns")
    return None if nanoseconds is None else nanoseconds / 1e9


def throttled(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    is_known = frame.sample.pod.cpu_ns is not None
    found = []
    for key, cgroup in frame.cgroups.items():
        if not (limit := cgroup.latest.limit_millicores):
            continue
        if (share := cgroup.throttled_periods_in(1)) is None:
            is_known = False
        elif share >= frame.threshold(THROTTLED, 0.25, 0.1):
            lost = _throttled_time(cgroup)
            if lost is None or lost >= _MIN_THROTTLED_TIME:
                found.append((share, key, limit))
    if not found:
        if not is_known:
            yield Unread(THROTTLED, "there is no figure for the throttled periods")
        return
    share, key, limit = max(found, key=lambda entry: entry[0] * container_preference(entry[1]))
    used = _millicores(frame.cgroups[key])
    in_bursts = used is not None and used < 0.8 * limit
    how = (
        f"It averages only {used}m, but works in bursts that use up the quota of a period. Raise or remove the limit."
        if in_bursts
        else "It uses all of that. Raise the limit, or see with podthaw inspect what it does."
    )
    where = context_of(subject, bundle).container_or_pod(key)
    summary = (
        f"{capitalised(where)} is throttled in {share:.0%} of the periods in which it runs, "
        f"by its own CPU limit of {limit}m. {how}"
    )
    yield Finding(subject, THROTTLED, summary, reason="Bursts" if in_bursts else "AtLimit")


def _longest_run_delay(frame: PodFrame) -> float | None:
    """The share of the time that the worst thread waited for a CPU. A sum over all threads could exceed the time."""
    extras = window_of(frame.history.extras, frame.sample.at - frame.pod.samples[0].at)
    read = [(one.at, one.run_delays_ns) for one in extras if one.run_delays_ns]
    if len(read) < 2 or read[-1][0] <= read[0][0] or not extras[-1].run_delays_ns:
        return None
    (began, before), (ended, after) = read[0], read[-1]
    waits = [delay - before[tid] for tid, delay in after.items() if tid in before]
    return min(1, max(waits) / 1e9 / (ended - began)) if waits else None


def _waiting_share(frame: PodFrame) -> float | None:
    """The share of the time spent waiting for a CPU, less throttling, which the kernel counts as waiting too."""
    share = frame.pod.share_of_time("cpu_full_stall_us")
    if share is None:
        share = frame.pod.share_of_time("cpu_stall_us")
    if share is None:
        share = _longest_run_delay(frame)
    if share is None:
        return None
    return share - max(_throttled_time(cgroup) or 0 for cgroup in frame.cgroups.values())


def _name_for_a_tenant(uid: str | None, user: Consumer, frame: PodFrame, context: MessageContext) -> str:
    """This pod's readers may have no right to names in other namespaces."""
    if uid is None:
        return f"the service {user.name}"
    if uid == frame.uid:
        return "this pod itself"
    own_namespace = context.pod and (context.pod.metadata.namespace or "default")
    return f"the pod {user.name}" if user.namespace == own_namespace else "a pod in another namespace"


def _use_and_request(consumer: Consumer) -> str:
    return use_and_request(consumer_millicores(consumer), request_millicores(consumer), bool(consumer.namespace))


def _describe_crowded_node(frame: PodFrame, context: MessageContext, share: float) -> str:
    node = frame.node
    over = join_with_and(
        [
            f"{_name_for_a_tenant(uid, user, frame, context)} ({_use_and_request(user)})"
            for uid, user in most_over_request(node, context.pod_of)
        ]
    )
    culprits = f"Most over their share: {over}. " if over else ""
    return (
        f"The pod waits for a CPU {share:.0%} of the time, on a crowded node that uses {node.millicores}m of "
        f"{1000 * (node.cpus or 0)}m. {culprits}"
        "Raise this pod's CPU request, which is its weight, or limit or move the others."
    )


def cpu_contended(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    node = frame.node
    used = _millicores(frame.pod)
    if used is None or node.crowded is None:
        yield Unread(CPU_CONTENDED, "there is no figure for the pod's or the node's CPU use")
        return
    if used >= _BUSY_MILLICORES and (node.steal_percent or 0) >= frame.threshold(CPU_CONTENDED, 15, 8):
        summary = (
            f"The hypervisor withholds {node.steal_percent}% of the CPU time that this node wants, so everything on it is "
            "slow. No request or limit helps: move the pod, or give the node a machine type with its own CPUs."
        )
        yield Finding(subject, CPU_CONTENDED, summary, reason="Steal")
        return
    if not node.crowded or (node.millicores or 0) - used < _OTHERS_SHARE * 1000 * (node.cpus or 0):
        return
    if (share := _waiting_share(frame)) is None:
        if used:
            yield Unread(CPU_CONTENDED, "there is no figure for the pod's wait for a CPU")
        return
    # It matters once the wait is a tenth of the time, and half as long as the work.
    noticeable = max(0.1, 0.5 * min(1, used / 1000))
    if share >= frame.threshold(CPU_CONTENDED, 1, 0.5) * noticeable:
        summary = _describe_crowded_node(frame, context_of(subject, bundle), share)
        yield Finding(subject, CPU_CONTENDED, summary, reason="CrowdedNode")


def _describe_disk_users(frame: PodFrame, context: MessageContext) -> str:
    if frame.node.millicores is None:  # the node's figures are unknown
        return ""
    heaviest = [*((None, service) for service in frame.node.services), *frame.node.named_pods(context.pod_of).items()]
    heaviest.sort(key=lambda entry: -consumer_io_rate(entry[1]))
    users = join_with_and(
        [
            f"{_name_for_a_tenant(uid, user, frame, context)} ({format_bytes(consumer_io_rate(user))} a second)"
            for uid, user in heaviest[:_MAX_NAMED]
            if consumer_io_rate(user) > 0.2 * consumer_io_rate(heaviest[0][1])
        ]
    )
    return f" The heaviest use of the node's disks is by {users}." if users else " No pod or service moves any data."


def io_stalled(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if (share := frame.pod.share_of_time("io_stall_us")) is None:
        yield Unread(IO_STALLED, "there is no figure for the pod's I/O pressure")
        return
    if share < frame.threshold(IO_STALLED, 0.3, 0.15):
        return
    own = (frame.pod.rate("read_bytes") or 0) + (frame.pod.rate("write_bytes") or 0)
    wait = f"The pod waits for disk I/O {share:.0%} of the time"
    if frame.history.waits_in_io_uring:  # then the pressure says nothing
        blocked = frame.history.io_waits.blocked if frame.history.io_waits else None
        if blocked is None:
            is_idle = frame.pod.rate("read_bytes") is not None and own < _TRICKLE_BYTES_PER_SECOND
            if not is_idle:
                yield Unread(IO_STALLED, "the kernel counts any wait in io_uring as I/O pressure")
            return
        wait = f"The pod waits for I/O with thread {blocked.pid} ({blocked.command}) blocked in the kernel"
    others = [*frame.node.services, *(pod for uid, pod in frame.node.pods.items() if uid != frame.uid)]
    busiest_other = max(map(consumer_io_rate, others), default=0)
    if own >= max(_WORKING_BYTES_PER_SECOND, busiest_other):  # it reads or writes in bulk, and that takes time
        return
    summary = (
        f"{wait}, and moves {format_bytes(own)} a second.{_describe_disk_users(frame, context_of(subject, bundle))}"
    )
    reason = "BusyDisk" if busiest_other > max(own, _WORKING_BYTES_PER_SECOND) else "SlowDisk"
    yield Finding(subject, IO_STALLED, summary, reason=reason)
