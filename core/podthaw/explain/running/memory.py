"""A pod's memory: OOM kills, use near the limit, leaks, stalls on reclaim, and a full tmpfs."""

from collections.abc import Sequence

from podthaw.api.usage import MEMORY_GROWING, MEMORY_STALLED, NEAR_MEMORY_LIMIT, OOM_KILLED, TMPFS_FULL, OomScope
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.running.inputs import (
    NO_PROCESSES,
    Results,
    container_preference,
    context_of,
    frame_of,
    process_name,
)
from podthaw.kube.pods import Pod
from podthaw.reading import Unread
from podthaw.text import capitalised, duration_in_words, format_byte_rate, format_bytes, listing
from podthaw.usage.frame import PodFrame
from podthaw.usage.node import NodeLoad
from podthaw.usage.oom import (
    FOR_A_MEMORY_VOLUME,
    FOR_DIRTY_PAGES,
    OOM_FLAG_SECONDS,
    describe_memory_parts,
    describe_oom,
    is_mostly_dirty,
    memory_of,
    oom_of,
    outlives_restarts,
)
from podthaw.usage.processes import is_runtime_init
from podthaw.usage.samples import PodSample
from podthaw.usage.trends import JUDGED_AFTER_SECONDS, BytesByHolder, Growth, MemoryPoint

_NO_TMPFS = "shared memory that is on no mounted tmpfs, such as memfd or System V segments"
_OUTLIVES_CONTAINERS = "a tmpfs such as /dev/shm or in System V segments, which outlive each restart"
_KILL_REASONS: dict[str | None, str] = {
    OomScope.CONTAINER: "ContainerLimit",
    OomScope.POD: "PodLimit",
    OomScope.NODE: "NodeOutOfMemory",
}


def _swap_room(sample: PodSample, container_id: str | None, node: NodeLoad) -> int:
    """How much more of a container, or with None of the pod, can go to swap. Swap that is unknown counts as none.

    The kubelet limits only the containers' swap, so for the pod it is its largest container that decides.
    """
    if container_id:
        own = sample.containers[container_id]
    else:
        own = max(sample.containers.values(), key=lambda c: c.swappable_bytes, default=sample.pod)
    if own.swap_room_bytes is None:
        return 0
    bounds = (own.swap_room_bytes, sample.pod.swap_room_bytes, node.swap_free_bytes)
    return min(bound for bound in bounds if bound is not None)


def oom_killed(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    kill = frame.history.last_kill
    if kill is not None and frame.sample.at - kill.at <= OOM_FLAG_SECONDS:
        summary = describe_oom(oom_of(kill, context_of(subject, bundle)))
        yield Finding(subject, OOM_KILLED, summary, reason=_KILL_REASONS.get(kill.scope, "Killed"), since=kill.at)
    elif frame.history.oom_kills is None:
        yield Unread(OOM_KILLED, "the kernel does not count OOM kills by cgroup")


def _tmpfs_holder(frame: PodFrame, pod: Pod | None) -> tuple[str, str]:
    """Where the shared memory is, and a step if it is in a memory emptyDir."""
    volumes = pod.spec.memory_volumes() if pod else []
    processes = frame.cgroups[None].processes
    # A tmpfs is measured through a container's process, and a memfd needs one.
    own = [process for process in processes if not (process.is_infra or is_runtime_init(process.stat.command))]
    if pod and pod.container_names:
        own = [process for process in own if process.container_id in pod.container_names]
    if processes and not own:
        if volumes:
            return f" No container runs, so no process holds it. {outlives_restarts(volumes)}", FOR_A_MEMORY_VOLUME
        return f" No container runs, so it is in {_OUTLIVES_CONTAINERS}, and only a new pod frees it.", ""
    if not (mounts := frame.tmpfs):
        if volumes:  # the container that mounts one may not have run when the mounts were read
            return f" It may be in the memory emptyDir {listing(volumes)}, which outlives each restart.", ""
        return "" if mounts is None else f" Most of it is {_NO_TMPFS}.", ""
    holds = f" The tmpfs {mounts[0].path} holds {format_bytes(mounts[0].used_bytes)}, and only deleting its files frees that."
    mounted = (mount for spec in (pod.spec.all_containers if pod else ()) for mount in spec.volume_mounts)
    if volume := next((m.name for m in mounted if m.name in volumes and m.mount_path == mounts[0].path), None):
        holds += f" It is the memory emptyDir {volume}, which outlives each restart."
    return holds, ""


def _largest_process(frame: PodFrame, key: str | None) -> str:
    largest = max(frame.cgroups[key].processes, key=lambda process: process.stat.rss_bytes, default=None)
    return (
        f" The largest process is {process_name(largest)}, with {format_bytes(largest.stat.rss_bytes)}."
        if largest
        else ""
    )


def near_memory_limit(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if frame.sample.pod.unreclaimable_bytes is None:
        yield Unread(NEAR_MEMORY_LIMIT, "the memory controller is not enabled")
        return
    near = []
    for key, cgroup in frame.cgroups.items():
        sample = cgroup.latest
        if limit := sample.limit_bytes:
            held = sample.unreclaimable_bytes or 0
            must_stay = held - min(_swap_room(frame.sample, key, frame.node), sample.swappable_bytes)
            if must_stay >= frame.threshold(NEAR_MEMORY_LIMIT, 0.9, 0.85) * limit:
                near.append((must_stay / limit * container_preference(key), key, sample, held, limit, must_stay))
    if not near:
        return
    _, key, sample, held, limit, must_stay = max(near, key=lambda entry: entry[0])
    context = context_of(subject, bundle)
    is_tmpfs = (sample.shmem_bytes or 0) > (sample.rss_bytes or 0)
    holder, step = _tmpfs_holder(frame, context.pod) if is_tmpfs else (_largest_process(frame, key), "")
    if sample.swap_bytes:
        holder += f" It has {format_bytes(sample.swap_bytes)} in swap too, and is {format_bytes(max(0, limit - must_stay))} from a kill."
    if step:
        holder += f" {step}"
    where = context.container_or_pod(key)
    summary = (
        f"{capitalised(where)} holds {format_bytes(held)} that cannot be reclaimed, {held / limit:.0%} of its "
        f"limit of {format_bytes(limit)}, at which a process is killed. Its memory is {describe_memory_parts(memory_of(sample))}.{holder}"
    )
    reason = "Tmpfs" if is_tmpfs else "NearLimit"
    yield Finding(subject, NEAR_MEMORY_LIMIT, summary, reason=reason)


def _grower(marks: Sequence[MemoryPoint], part: str, among: BytesByHolder) -> int | str | None:
    """The process or tmpfs that accounts for at least half of what that part of the memory has gained."""
    first = next((mark for mark in marks[:-1] if mark.holders is not None), None)
    if first is None or first.holders is None or not among:
        return None
    gain, grower = max(((size - first.holders.get(key, 0), key) for key, size in among.items()), key=lambda g: g[0])
    return grower if gain >= 0.5 * _gain(first, marks[-1], part) > 0 else None


def _gain(earlier: MemoryPoint, later: MemoryPoint, part: str) -> int:
    return (getattr(later.sample, part) or 0) - (getattr(earlier.sample, part) or 0)


def _what_grows(frame: PodFrame, key: str | None, marks: Sequence[MemoryPoint]) -> tuple[str, str]:
    """A reason, and the end of a sentence."""
    parts = ("rss_bytes", "shmem_bytes", "kernel_unreclaimable_bytes", "socket_bytes", "swap_bytes")
    part = max(parts, key=lambda part: _gain(marks[0], marks[-1], part))
    if part == "rss_bytes":
        holders = frame.history.largest_holders()
        processes = {p.stat.pid: p for p in frame.cgroups[key].processes}
        grower = _grower(marks, part, {pid: holders[pid] for pid in processes if pid in holders})
        if isinstance(grower, int):
            return "Process", f"in {process_name(processes[grower])}"
        # The process that grew may have been killed between the two readings, or be among those that were not read.
        all_are_seen = 2 * sum(p.stat.rss_bytes for p in processes.values()) >= (marks[-1].sample.rss_bytes or 0)
        return "Process", "anonymous memory, in no single process" if all_are_seen else "in anonymous memory"
    if part == "swap_bytes":
        return "Swap", "in memory that has been swapped out"
    if part == "shmem_bytes":
        grower = _grower(marks, part, {tmpfs.path: tmpfs.used_bytes for tmpfs in frame.tmpfs or ()})
        return "Tmpfs", f"in the tmpfs {grower}" if grower else "in tmpfs or shared memory"
    return ("Sockets", "in socket buffers") if part == "socket_bytes" else ("Kernel", "in the kernel's memory for it")


def _growths(frame: PodFrame) -> list[tuple[Growth, str | None, str]]:
    """Each growth with its container, and with the words for how it will end."""
    found = []
    for key, trend in frame.history.trends.items():
        limit = trend.latest.sample.limit_bytes
        spare = frame.node.available_bytes
        room = _swap_room(frame.sample, key, frame.node)
        if limit:
            swap = (trend.latest.sample.swap_bytes or 0) + room
            end, ending = limit + swap, f"it reaches its limit of {format_bytes(limit)}"
            if swap:
                ending = f"it fills its limit of {format_bytes(limit)} and its swap of {format_bytes(swap)}"
        elif spare is not None:
            end, ending = trend.latest.bytes + spare + max(0, room), "the node runs out of memory"
        else:
            continue
        if growth := trend.growth(end, MEMORY_GROWING in frame.raised):
            found.append((growth, key, ending))
    return found


def memory_growing(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if not (growths := _growths(frame)):
        trends = frame.history.trends.values()
        if not any(trend.latest.at - trend.began_at >= JUDGED_AFTER_SECONDS for trend in trends):
            yield Unread(MEMORY_GROWING, "the memory has not been watched for long enough")
        return
    growth, key, end = min(growths, key=lambda entry: entry[0].seconds_left / container_preference(entry[1]))
    reason, what = _what_grows(frame, key, growth.marks)
    first, latest = growth.marks[0], growth.marks[-1]
    context = context_of(subject, bundle)
    summary = (
        f"The memory of {context.container_or_pod(key)} has grown by {format_byte_rate(growth.bytes_per_second)} for "
        f"{duration_in_words(latest.at - first.at)} or more, to {format_bytes(latest.bytes)}. The growth is {what}. At this pace "
        f"{end} in about {duration_in_words(growth.seconds_left)}{context.at_time(latest.at + growth.seconds_left)}."
    )
    figures = {
        "memory.growth_bytes_per_second": round(growth.bytes_per_second),
        "memory.seconds_to_limit": round(growth.seconds_left),
    }
    yield Finding(subject, MEMORY_GROWING, summary, reason=reason, figures=figures)


def _why_it_stalls(frame: PodFrame) -> tuple[str, str | None, str]:
    """A reason, a container's ID, and the rest of a sentence that begins with its name."""
    for key, cgroup in frame.cgroups.items():
        sample = cgroup.latest
        if sample.high_bytes and (used := sample.usage_bytes or 0) >= 0.9 * sample.high_bytes:
            high = format_bytes(sample.high_bytes)
            return (
                "MemoryHigh",
                key,
                f"uses {format_bytes(used)} against a memory.high of {high}, above which the kernel slows it down and kills nothing. Raise memory.high, which Memory QoS derives from the request and the limit",
            )
    for key, cgroup in frame.cgroups.items():
        sample = cgroup.latest
        if sample.limit_bytes and (sample.usage_bytes or 0) >= 0.9 * sample.limit_bytes:
            if is_mostly_dirty(memory_of(sample)):
                return (
                    "DirtyPages",
                    key,
                    f"is at its limit of {format_bytes(sample.limit_bytes)}, with {format_bytes(sample.dirty_bytes or 0)} of dirty pages waiting to be written. {FOR_DIRTY_PAGES.removesuffix('.')}",
                )
            return (
                "AtLimit",
                key,
                f"is at its limit of {format_bytes(sample.limit_bytes)}, so the kernel keeps dropping pages that are needed again. Raise the limit",
            )
    spare = frame.node.available_bytes
    node = "" if spare is None else f", which has {format_bytes(spare)} available"
    return "Node", None, f"is at no limit of its own, so the memory is reclaimed for the node{node}"


def memory_stalled(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if (share := frame.pod.share_of_time("memory_stall_us")) is None:
        yield Unread(MEMORY_STALLED, "there is no figure for the pod's memory pressure")
    elif share >= frame.threshold(MEMORY_STALLED, 0.2, 0.1):
        reason, key, why = _why_it_stalls(frame)
        where = context_of(subject, bundle).container_or_pod(key)
        summary = f"The pod is stalled on memory {share:.0%} of the time. {capitalised(where)} {why}."
        yield Finding(subject, MEMORY_STALLED, summary, reason=reason)


def tmpfs_full(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    if (mounts := frame.tmpfs) is None:
        yield Unread(TMPFS_FULL, NO_PROCESSES)
        return
    fullest = max(mounts, key=lambda tmpfs: tmpfs.used_bytes / tmpfs.size_bytes, default=None)
    if fullest is None or fullest.used_bytes < frame.threshold(TMPFS_FULL, 0.95, 0.85) * fullest.size_bytes:
        return
    advice = "Mount a larger emptyDir with the medium Memory there" if fullest.path == "/dev/shm" else "Raise its size"
    summary = (
        f"The tmpfs {fullest.path} holds {format_bytes(fullest.used_bytes)} of {format_bytes(fullest.size_bytes)}, all of it the pod's "
        f"memory. When it is full, writes fail and mapped pages raise SIGBUS. {advice}, or delete its files."
    )
    yield Finding(subject, TMPFS_FULL, summary, reason="Full")
