"""Explains an OOM kill: what the memory was made of, and how fast it had grown.

The kernel's log names the victim and gives the cgroup's memory at that instant (see `oom_log.py`). The pod's recent
samples add what came before. The result becomes the `Oom` record of a snapshot, and a few sentences.
"""

import math
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import format_time
from podthaw.api.usage import MEMORY_GROWING, Memory, Oom, OomScope, UsageStatus
from podthaw.text import count, duration_in_words, format_byte_rate, format_bytes, join_with_and, listing
from podthaw.usage import rates
from podthaw.usage.conditions import MessageContext
from podthaw.usage.oom_log import OomKill
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import CgroupSample

OOM_FLAG_SECONDS = 600  # how long a pod stays flagged after a kill
_MIN_PART_SHARE = 0.05  # a smaller part of the memory is not named
_MIN_RISE_SHARE = 0.1  # of the memory at the kill. A smaller rise says little about the pace
_MAX_VOLUMES = 4
_NEARBY_SECONDS = 120

# Each of these ends a message, from which `why` takes it as the next step.
FOR_DIRTY_PAGES = "Make the program flush as it writes, with fsync or O_DIRECT, or give it faster storage."
FOR_A_MEMORY_VOLUME = "Delete the pod, and give the volume a sizeLimit well below the memory limit."


class _Rise(NamedTuple):
    bytes_per_second: float
    from_bytes: int
    seconds: float


def memory_of(sample: CgroupSample) -> Memory:
    return Memory(
        working_set_bytes=sample.working_set_bytes,
        rss_bytes=sample.rss_bytes,
        cache_bytes=sample.cache_bytes,
        shmem_bytes=sample.shmem_bytes,
        kernel_bytes=sample.kernel_bytes,
        kernel_reclaimable_bytes=sample.kernel_reclaimable_bytes,
        socket_bytes=sample.socket_bytes,
        dirty_bytes=sample.dirty_bytes,
    )


def _is_most_of(memory: Memory, part: int | None) -> bool:
    parts = (memory.rss_bytes, memory.cache_bytes, memory.shmem_bytes, memory.kernel_bytes, memory.socket_bytes)
    return part is not None and 2 * part > sum(filter(None, parts)) > 0


def is_mostly_dirty(memory: Memory) -> bool:
    return _is_most_of(memory, memory.dirty_bytes)


def outlives_restarts(volumes: list[str]) -> str:
    """A sentence about these memory emptyDirs."""
    noun, verb = ("emptyDirs", "outlive") if len(volumes) > 1 else ("emptyDir", "outlives")
    return f"The memory {noun} {listing(volumes)} {verb} each restart, so only a new pod frees the files there."


def describe_memory_parts(memory: Memory) -> str | None:
    """The parts of the memory that matter, the largest first: anonymous, cache, tmpfs and so on."""
    cache = memory.cache_bytes or 0
    dirty = min(memory.dirty_bytes or 0, cache)  # a page that is written to during its writeback counts twice
    parts = {
        "anonymous": memory.rss_bytes,
        "cache": cache - dirty,
        "dirty pages waiting to be written": dirty,
        "tmpfs": memory.shmem_bytes,
        "kernel": memory.kernel_bytes,
        "socket buffers": memory.socket_bytes,
    }
    min_size = _MIN_PART_SHARE * sum(filter(None, parts.values()))
    named = sorted(((size, name) for name, size in parts.items() if size and size >= min_size), reverse=True)
    return join_with_and([f"{format_bytes(size)} {name}" for size, name in named]) or None


def _sample_from_log(stats: dict[str, int]) -> CgroupSample | None:
    """The logged memory.stat as a sample. Until Linux 6.5 a cgroup v1 node logs v2's names too."""
    anon, files, shmem = (
        rates.first_known(stats.get(v2), stats.get(v1))
        for v2, v1 in (("anon", "total_rss"), ("file", "total_cache"), ("shmem", "total_shmem"))
    )
    if anon is None or files is None:
        return None
    parts = [stats[key] for key in ("slab", "kernel_stack", "pagetables", "percpu") if key in stats]
    unwritten = [stats[key] for key in ("file_dirty", "file_writeback") if key in stats]
    unwritten = unwritten or [stats[key] for key in ("total_dirty", "total_writeback") if key in stats]
    return CgroupSample(
        dirty_bytes=sum(unwritten) if unwritten else None,
        rss_bytes=anon,
        cache_bytes=max(0, files - (shmem or 0)),
        shmem_bytes=shmem,
        kernel_bytes=stats.get("kernel", sum(parts) if parts else None),
        kernel_reclaimable_bytes=stats.get("slab_reclaimable"),
        socket_bytes=stats.get("sock"),
    )


def _samples_before(kill: OomKill, history: PodHistory) -> list[tuple[float, CgroupSample, int | None]]:
    """The samples from before the kill of the cgroup that filled up, each with its time and the pod's CPU time."""
    key = kill.container_id if kill.scope == OomScope.CONTAINER else None
    empty = CgroupSample(rss_bytes=0)  # for a container that had not started yet
    return [
        (s.at, s.containers.get(key, empty) if key else s.pod, s.pod.cpu_ns) for s in history.samples if s.at < kill.at
    ]


def _valid_until(at: float, cpu_ns: int | None, history: PodHistory, before: float) -> float:
    """The last time at which the sample of `at` was still true.

    It stays true only while the pod does not run at all, since a millisecond is enough to touch megabytes.
    """
    return max([at, *(when for when, used in history.cpu.points if used == cpu_ns and when < before)])


def _with_growth(kill: OomKill, held: int, history: PodHistory) -> OomKill:
    """Add the rate of growth: that of the steepest large rise, or else of the flagged leak, or else of the longest rise."""
    rises = [
        _Rise((held - was) / seconds, was, seconds)
        for at, sample, cpu_ns in _samples_before(kill, history)
        if (was := sample.unreclaimable_bytes) is not None and held > was
        if (seconds := kill.at - _valid_until(at, cpu_ns, history, kill.at)) > 0
    ]
    steepest = max((rise for rise in rises if held - rise.from_bytes >= _MIN_RISE_SHARE * held), default=None)
    memory = kill.memory or Memory()
    if steepest is None and (leak := history.conditions.raised.get(MEMORY_GROWING)):
        rate = leak.finding.figures["memory.growth_bytes_per_second"]
        return replace(kill, memory=replace(memory, growth_bytes_per_second=rate))
    if (rise := steepest or next(iter(rises), None)) is None:
        return kill
    memory = replace(memory, growth_bytes_per_second=round(rise.bytes_per_second))
    return replace(kill, memory=memory, grew_from_bytes=rise.from_bytes, grew_in_seconds=math.ceil(rise.seconds))


def _sampled_dirty_percent(kill: OomKill, cache_bytes: int, history: PodHistory) -> int | None:
    """From the nearest sample that has about as much cache as there was at the kill."""
    alike = [
        (abs(sample.at - kill.at), min(100, round(100 * dirty / cache)))
        for sample in history.samples
        if (dirty := sample.pod.dirty_bytes) is not None and (cache := sample.pod.cache_bytes)
        if cache_bytes / 2 <= cache <= 2 * cache_bytes and abs(sample.at - kill.at) <= _NEARBY_SECONDS
    ]
    return min(alike)[1] if alike else None


def with_memory_details(kill: OomKill, history: PodHistory | None) -> OomKill:
    """Add what the memory was made of, and how fast it had grown.

    If the whole node ran out, the kernel logs nothing of the pod's memory but the victims' sizes. The pod's last sample
    then stands in.
    """
    sample = _sample_from_log(kill.stats) if kill.scope in (OomScope.CONTAINER, OomScope.POD) else None
    earlier = _samples_before(kill, history) if history else []
    if sample is None and earlier and kill.victims:
        last = earlier[-1][1]
        sample = replace(last, rss_bytes=max(last.rss_bytes or 0, kill.anon_bytes), cache_bytes=None, dirty_bytes=None)
    if sample is None or (held := sample.unreclaimable_bytes) is None:
        return kill
    at_its_limit = kill.limit_bytes if kill.scope != OomScope.NODE else None
    kill = replace(kill, memory=replace(memory_of(sample), working_set_bytes=at_its_limit or held))
    if history and sample.dirty_bytes is None and sample.cache_bytes:  # an older recording leaves that figure out
        kill = replace(kill, sampled_dirty_percent=_sampled_dirty_percent(kill, sample.cache_bytes, history))
    return _with_growth(kill, held, history) if history else kill


def take_unlogged_kill(history: PodHistory, now: float) -> OomKill | None:
    """Record and return a kill that a counter or the runtime reports and the kernel's log does not. Each is returned once."""
    if not (unlogged := history.unreported_kills):
        return None
    containers = [key for key, kills in history.kills_by_container().items() if kills]
    history.kills_accounted_for += unlogged
    history.last_kill = OomKill(now, f"{now:.6f}", container_id=containers[0] if len(containers) == 1 else None)
    return history.last_kill


def _memory_volumes(kill: OomKill, naming: MessageContext) -> list[str]:
    if naming.pod is None or kill.memory is None or not _is_most_of(kill.memory, kill.memory.shmem_bytes):
        return []
    container = naming.container_name(kill.container_id or "") if kill.scope == OomScope.CONTAINER else None
    return naming.pod.spec.memory_volumes(container)[:_MAX_VOLUMES]


def oom_of(kill: OomKill, naming: MessageContext) -> Oom:
    return Oom(
        at=None if naming.boot_time is None else format_time(naming.boot_time + kill.at),
        scope=kill.scope,
        limit_bytes=kill.limit_bytes,
        container=kill.container_id and naming.container_name(kill.container_id),
        victims=kill.victims,
        omitted_victims=kill.omitted_victims or None,
        memory=kill.memory,
        grew_from_bytes=kill.grew_from_bytes,
        grew_in_seconds=kill.grew_in_seconds,
        sampled_dirty_percent=kill.sampled_dirty_percent,
        memory_volumes=_memory_volumes(kill, naming),
    )


def usage_at_kill(status: UsageStatus, oom: Oom) -> UsageStatus:
    """The status with the kill, and the memory as it was then. The last sample can be seconds older, and far lower."""
    sampled = status.memory or Memory()
    memory = oom.memory
    if memory is None or (memory.working_set_bytes or 0) <= (sampled.working_set_bytes or 0):
        return replace(status, oom=oom)
    highest = rates.highest([sampled.highest_working_set_bytes, memory.working_set_bytes])
    from_sample = {name: getattr(sampled, name) for name in ("limit_bytes", "request_bytes", "oom_kills", "tmpfs")}
    return replace(status, oom=oom, memory=replace(memory, highest_working_set_bytes=highest, **from_sample))


def _because(oom: Oom) -> str:
    limit = f" of {format_bytes(oom.limit_bytes)}" if oom.limit_bytes else ""
    if oom.scope == OomScope.CONTAINER:
        return f", because the container reached its memory limit{limit}"
    if oom.scope == OomScope.POD:
        return f", because the pod reached its memory limit{limit}"
    if oom.scope == OomScope.NODE and limit:
        return f", because the node's pods together reached their limit{limit}"
    if oom.scope == OomScope.NODE:
        return ", because the node ran out of memory"
    return ""


def died_of_dirty_pages(oom: Oom) -> bool:
    memory = oom.memory
    if memory is None or oom.scope == OomScope.NODE:
        return False
    if oom.sampled_dirty_percent is not None:
        return _is_most_of(memory, (memory.cache_bytes or 0) * oom.sampled_dirty_percent // 100)
    return is_mostly_dirty(memory)


def _dirty_pages_in_words(oom: Oom) -> str:
    if oom.sampled_dirty_percent is None:
        return "It wrote faster than its storage took the pages, which cannot be dropped until then."
    return (
        f"In the nearest sample {oom.sampled_dirty_percent}% of the cache was dirty pages waiting to be written, which "
        "cannot be dropped. So it probably wrote faster than its storage took them."
    )


def oom_step(oom: Oom) -> str | None:
    """The next step, where the memory was of a kind for which a higher limit is not the answer."""
    if died_of_dirty_pages(oom):
        return FOR_DIRTY_PAGES
    return FOR_A_MEMORY_VOLUME if oom.memory_volumes else None


def describe_oom(oom: Oom, with_step: bool = True) -> str:
    where = f" in container {oom.container}" if oom.container else ""
    when = f" at {oom.at}" if oom.at else ""
    if not oom.victims:
        return f"A process{where} was OOM-killed{when}. The kernel's log, which names the victim, did not tell of it."
    first = oom.victims[0]
    more = len(oom.victims) - 1 + (oom.omitted_victims or 0)
    sentences = [
        f"{first.command} (PID {first.pid}){where} was OOM-killed{when}, holding {format_bytes(first.rss_bytes)}{_because(oom)}."
    ]
    if more:
        sentences.append(f"The kernel killed the container's {count(more, 'other process')} with it.")
    if oom.memory and (parts := describe_memory_parts(oom.memory)):
        sentences.append(f"The {'container' if oom.scope == OomScope.CONTAINER else 'pod'}'s memory was {parts}.")
    if oom.memory_volumes:
        sentences.append(outlives_restarts(oom.memory_volumes))
    if died_of_dirty_pages(oom):  # the growth leaves the cache out, and would mislead
        sentences.append(_dirty_pages_in_words(oom))
    elif oom.grew_from_bytes is not None and oom.grew_in_seconds:
        sentences.append(
            f"It had grown from {format_bytes(oom.grew_from_bytes)} within {duration_in_words(oom.grew_in_seconds)}."
        )
    elif oom.memory and oom.memory.growth_bytes_per_second:
        sentences.append(f"It had been growing by {format_byte_rate(oom.memory.growth_bytes_per_second)}.")
    if with_step and (step := oom_step(oom)):
        sentences.append(step)
    return " ".join(sentences)
