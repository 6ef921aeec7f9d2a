"""Says what memory is made of."""

from podthaw.api.usage import Memory
from podthaw.rules.samples import CgroupSample
from podthaw.rules.text import amount, in_a_row

_WORTH_NAMING_SHARE = 0.05


def memory_of(sample: CgroupSample) -> Memory:
    return Memory(
        working_set_bytes=sample.working_set_bytes,
        rss_bytes=sample.rss_bytes,
        cache_bytes=sample.cache_bytes,
        shmem_bytes=sample.shmem_bytes,
        kernel_bytes=sample.kernel_bytes,
        kernel_reclaimable_bytes=sample.kernel_reclaimable_bytes,
        socket_bytes=sample.socket_bytes,
    )


def made_of(memory: Memory) -> str | None:
    """The parts that matter, the largest first."""
    parts = {
        "anonymous": memory.rss_bytes,
        "cache": memory.cache_bytes,
        "tmpfs": memory.shmem_bytes,
        "kernel": memory.kernel_bytes,
        "socket buffers": memory.socket_bytes,
    }
    least = _WORTH_NAMING_SHARE * sum(filter(None, parts.values()))
    named = sorted(((size, name) for name, size in parts.items() if size and size >= least), reverse=True)
    return in_a_row([f"{amount(size)} {name}" for size, name in named]) or None
