"""A pod's use of GPUs."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from podthaw.api.usage import Gpu
from podthaw.usage import rates

STALE_SECONDS = 35


class GpuUse(NamedTuple):
    """Of one process, on one GPU."""

    uuid: str
    pid: int
    percent: int | None
    memory_bytes: int | None


class GpuReading(NamedTuple):
    at: float
    uses: Sequence[GpuUse] = ()  # empty where they can no longer be read
    idle_since: float | None = None


def next_reading(before: GpuReading | None, uses: Sequence[GpuUse], at: float) -> GpuReading:
    """A pod is idle while it does no work on any of its GPUs."""
    if not uses or any(use.percent != 0 for use in uses):
        return GpuReading(at, uses)
    idle_since = before.idle_since if before else None
    return GpuReading(at, uses, idle_since or at)


def total_gpu_use(uses: Iterable[GpuUse | Gpu]) -> tuple[int | None, int | None]:
    """The percent and the bytes. Two busy GPUs are 200%."""
    uses = list(uses)
    if not uses:
        return None, None
    return rates.total(use.percent for use in uses), rates.total(use.memory_bytes for use in uses)


def use_by_gpu(reading: GpuReading) -> list[Gpu]:
    found = []
    for uuid in sorted({use.uuid for use in reading.uses}):
        percent, memory_bytes = total_gpu_use(use for use in reading.uses if use.uuid == uuid)
        found.append(Gpu(uuid, None if percent is None else min(100, percent), memory_bytes))
    return found
