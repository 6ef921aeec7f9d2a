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
    is_idle = bool(uses) and all(use.percent == 0 for use in uses)
    return GpuReading(at, uses, ((before and before.idle_since) or at) if is_idle else None)


def added_up(uses: Iterable[GpuUse | Gpu]) -> tuple[int | None, int | None]:
    """The percent and the bytes. Two busy GPUs are 200%."""
    uses = list(uses)
    if not uses:
        return None, None
    return rates.total(use.percent for use in uses), rates.total(use.memory_bytes for use in uses)


def gpus_of(reading: GpuReading | None) -> list[Gpu]:
    uses = reading.uses if reading else ()
    totals = {uuid: added_up(use for use in uses if use.uuid == uuid) for uuid in sorted({use.uuid for use in uses})}
    return [Gpu(uuid, percent and min(100, percent), held) for uuid, (percent, held) in totals.items()]
