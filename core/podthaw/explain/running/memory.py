"""MERGED"""

from collections.abc import Sequence

from podthaw.api.usage import OomScope
from podthaw.text import amount, capitalised, length_of_time, pace
from podthaw.usage import oom
from podthaw.usage.conditions import Finding, Naming
from podthaw.usage.frame import UNKNOWN, Answer, PodFrame, named, rather_a_container
from podthaw.usage.node import Surroundings
from podthaw.usage.oom import made_of, memory_of
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample, PodSample, TmpfsSample
from podthaw.usage.trends import JUDGED_AFTER_SECONDS, Growth, Holders, Mark, Trend

# MERGED: Memory that is killed for, near its limit, growing, or waited for.

_KEPT_HOLDERS = 8
_NO_TMPFS = "shared memory that is on no mounted tmpfs, such as memfd or System V segments"
_KILL_REASONS: dict[str | None, str] = {
    OomScope.CONTAINER: "ContainerLimit",
    OomScope.POD: "PodLimit",
    OomScope.NODE: "NodeOutOfMemory",
}


def _tmpfs(history: PodHistory) -> Sequence[TmpfsSample] | None:
    return history.extras[-1].tmpfs if history.extras else None


def _holders(history: PodHistory) -> Holders:
    sizes = [(p.stat.rss_bytes, pid) for table in history.tables[-1:] for pid, p in table.processes.items()]
    holders: dict[int | str, int] = {pid: size for size, pid in sorted(sizes, reverse=True)[:_KEPT_HOLDERS]}
    holders.update((tmpfs.path, tmpfs.used_bytes) for tmpfs in _tmpfs(history) or ())
    return holders


def follow_trends(history: PodHistory) -> None:
    """Of the pod, and of each container with a limit. A pod's begins anew with its containers.

    Swap counts too, or a leak would seem to stop when it reaches the limit and goes on in swap.
    """
    latest, trends = history.samples[-1], {}
    same_containers = len(history.samples) < 2 or history.samples[-2].containers.keys() == latest.containers.keys()
    for key, sample in ((None, latest.pod), *latest.containers.items()):
        if (held := sample.unreclaimable_bytes) is not None and (key is None or sample.limit_bytes):
            held += sample.swap_bytes or 0
            old = history.trends.get(key) if key or same_containers else None
            new = old.add(latest.at, held, sample, lambda: _holders(history)) if old else None
            trends[key] = new or Trend.begin(latest.at, held, sample)
    history.trends = trends


def oom_killed(look: PodFrame) -> Answer:
    kill = look.history.last_kill
    if kill is None or look.samples[-1].at - kill.at > oom.RECENT_SECONDS:
        return UNKNOWN if look.history.oom_kills is None else None
    reason = _KILL_REASONS.get(kill.scope, "Killed")
    return Finding(reason, lambda naming: oom.in_words(oom.oom_of(kill, naming)), since=kill.at)


def _largest_holder(look: PodFrame, key: str | None, sample: CgroupSample) -> str:
    if (sample.shmem_bytes or 0) > (sample.rss_bytes or 0):
        if not (mounts := _tmpfs(look.history)):
            return "" if mounts is None else f" Most of it is {_NO_TMPFS}."
        return (
            f" The tmpfs {mounts[0].path} holds {amount(mounts[0].used_bytes)}, and only deleting its files frees that."
        )
    largest = max(look.processes(key), key=lambda process: process.stat.rss_bytes, default=None)
    return f" The largest process is {named(largest)}, with {amount(largest.stat.rss_bytes)}." if largest else ""


def near_memory_limit(look: PodFrame) -> Answer:
    if look.samples[-1].pod.unreclaimable_bytes is None:
        return UNKNOWN
    near = []
    for key, sample in look.cgroups():
        if limit := sample.limit_bytes:
            held = sample.unreclaimable_bytes or 0
            must_stay = held - min(swap_room(look.samples[-1], key, look.node), sample.swappable_bytes)
            if must_stay >= look.threshold(0.9, 0.85) * limit:
                near.append((must_stay / limit * rather_a_container(key), key, sample, held, limit, must_stay))
    if not near:
        return None
    _, key, sample, held, limit, must_stay = max(near, key=lambda entry: entry[0])
    holder = _largest_holder(look, key, sample)
    if sample.swap_bytes:
        holder += (
            f" It has {amount(sample.swap_bytes)} in swap too, and is {amount(max(0, limit - must_stay))} from a kill."
        )

    def words(naming: Naming) -> str:
        return (
            f"{capitalised(naming.subject(key))} holds {amount(held)} that cannot be reclaimed, {held / limit:.0%} of its "
            f"limit of {amount(limit)}, at which a process is killed. Its memory is {made_of(memory_of(sample))}.{holder}"
        )

    return Finding("Tmpfs" if (sample.shmem_bytes or 0) > (sample.rss_bytes or 0) else "NearLimit", words)


def _grower(marks: Sequence[Mark], part: str, among: Holders) -> int | str | None:
    """The process or tmpfs that accounts for at least half of what that part of the memory has gained."""
    first = next((mark for mark in marks[:-1] if mark.holders is not None), None)
    if first is None or first.holders is None or not among:
        return None
    gain, grower = max(((size - first.holders.get(key, 0), key) for key, size in among.items()), key=lambda g: g[0])
    return grower if gain >= 0.5 * _gain(first, marks[-1], part) > 0 else None


def _gain(earlier: Mark, later: Mark, part: str) -> int:
    return (getattr(later.sample, part) or 0) - (getattr(earlier.sample, part) or 0)


def _what_grows(look: PodFrame, key: str | None, marks: Sequence[Mark]) -> tuple[str, str]:
    """A reason, and the end of a sentence."""
    parts = ("rss_bytes", "shmem_bytes", "kernel_unreclaimable_bytes", "socket_bytes", "swap_bytes")
    part = max(parts, key=lambda part: _gain(marks[0], marks[-1], part))
    if part == "rss_bytes":
        holders, processes = _holders(look.history), {p.stat.pid: p for p in look.processes(key)}
        grower = _grower(marks, part, {pid: holders[pid] for pid in processes if pid in holders})
        if isinstance(grower, int):
            return "Process", f"in {named(processes[grower])}"
        # The one that grew may have been killed between the two readings, or be among those that were not read.
        all_are_seen = 2 * sum(p.stat.rss_bytes for p in processes.values()) >= (marks[-1].sample.rss_bytes or 0)
        return "Process", "anonymous memory, in no single process" if all_are_seen else "in anonymous memory"
    if part == "swap_bytes":
        return "Swap", "in memory that has been swapped out"
    if part == "shmem_bytes":
        grower = _grower(marks, part, {tmpfs.path: tmpfs.used_bytes for tmpfs in _tmpfs(look.history) or ()})
        return "Tmpfs", f"in the tmpfs {grower}" if grower else "in tmpfs or shared memory"
    return ("Sockets", "in socket buffers") if part == "socket_bytes" else ("Kernel", "in the kernel's memory for it")


def _growths(look: PodFrame) -> list[tuple[Growth, str | None, str]]:
    """Each with its container, and with what it ends in."""
    found = []
    for key, trend in look.history.trends.items():
        limit, spare = trend.latest.sample.limit_bytes, look.node.available_bytes
        room = swap_room(look.samples[-1], key, look.node)
        if limit:
            swap = (trend.latest.sample.swap_bytes or 0) + room
            end, ending = limit + swap, f"it reaches its limit of {amount(limit)}"
            if swap:
                ending = f"it fills its limit of {amount(limit)} and its swap of {amount(swap)}"
        elif spare is not None:
            end, ending = trend.latest.bytes + spare + max(0, room), "the node runs out of memory"
        else:
            continue
        if growth := trend.growth(end, look.flagged):
            found.append((growth, key, ending))
    return found


def memory_growing(look: PodFrame) -> Answer:
    if not (growths := _growths(look)):
        trends = look.history.trends.values()
        return None if any(t.latest.at - t.began_at >= JUDGED_AFTER_SECONDS for t in trends) else UNKNOWN
    growth, key, end = min(growths, key=lambda entry: entry[0].seconds_left / rather_a_container(entry[1]))
    reason, what = _what_grows(look, key, growth.marks)
    first, latest = growth.marks[0], growth.marks[-1]

    def words(naming: Naming) -> str:
        return (
            f"The memory of {naming.subject(key)} has grown by {pace(growth.bytes_per_second)} for "
            f"{length_of_time(latest.at - first.at)} or more, to {amount(latest.bytes)}. The growth is {what}. At this pace "
            f"{end} in about {length_of_time(growth.seconds_left)}{naming.time(latest.at + growth.seconds_left)}."
        )

    figures = {"growth_bytes_per_second": growth.bytes_per_second, "seconds_to_limit": growth.seconds_left}
    return Finding(reason, words, {f"memory.{name}": round(value) for name, value in figures.items()})


def _why_it_stalls(look: PodFrame) -> tuple[str, str | None, str]:
    """A reason, a container, and what follows its name."""
    for key, sample in look.cgroups():
        if sample.high_bytes and (used := sample.usage_bytes or 0) >= 0.9 * sample.high_bytes:
            high = amount(sample.high_bytes)
            return (
                "MemoryHigh",
                key,
                f"uses {amount(used)} against a memory.high of {high}, above which the kernel slows it down and kills nothing. Raise memory.high, which Memory QoS derives from the request and the limit",
            )
    for key, sample in look.cgroups():
        if sample.limit_bytes and (sample.usage_bytes or 0) >= 0.9 * sample.limit_bytes:
            return (
                "AtLimit",
                key,
                f"is at its limit of {amount(sample.limit_bytes)}, so the kernel keeps dropping pages that are needed again. Raise the limit",
            )
    spare = look.node.available_bytes
    node = "" if spare is None else f", which has {amount(spare)} available"
    return "Node", None, f"is at no limit of its own, so the memory is reclaimed for the node{node}"


def memory_stalled(look: PodFrame) -> Answer:
    if (share := look.share_of_time("memory_stall_us")) is None:
        return UNKNOWN
    if share < look.threshold(0.2, 0.1):
        return None
    reason, key, why = _why_it_stalls(look)
    return Finding(
        reason,
        lambda naming: (
            f"The pod is stalled on memory {share:.0%} of the time. {capitalised(naming.subject(key))} {why}."
        ),
    )


def tmpfs_full(look: PodFrame) -> Answer:
    if (mounts := _tmpfs(look.history)) is None:
        return UNKNOWN
    fullest = max(mounts, key=lambda tmpfs: tmpfs.used_bytes / tmpfs.size_bytes, default=None)
    if fullest is None or fullest.used_bytes < look.threshold(0.95, 0.85) * fullest.size_bytes:
        return None
    advice = "Mount a larger emptyDir with the medium Memory there" if fullest.path == "/dev/shm" else "Raise its size"
    message = (
        f"The tmpfs {fullest.path} holds {amount(fullest.used_bytes)} of {amount(fullest.size_bytes)}, all of it the pod's "
        f"memory. When it is full, writes fail and mapped pages raise SIGBUS. {advice}, or delete its files."
    )
    return Finding("Full", lambda naming: message)


# MERGED: How far swap puts off an OOM kill.


def swap_room(sample: PodSample, container_id: str | None, node: Surroundings) -> int:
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
