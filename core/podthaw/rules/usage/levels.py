"""The working set from second to second, with the peaks that fall between two readings."""

from typing import NamedTuple

from podthaw.rules.samples import CgroupSample, PodSample


class Level(NamedTuple):
    """Bytes, by the container's ID, and the pod's under None."""

    at: float
    held: dict[str | None, int]
    peaks: dict[str | None, int]  # since the level before, where higher than what is held now
    cgroups: dict[str | None, CgroupSample]


def _inactive(sample: CgroupSample) -> int:
    return (sample.usage_bytes or 0) - (sample.working_set_bytes or 0)


def _peak_between(before: CgroupSample, after: CgroupSample) -> int:
    """The kernel's high-water mark counts all cache, and tells only of a peak that is higher than any before it."""
    if after.peak_usage_bytes is None or before.peak_usage_bytes is None:
        return 0
    is_new = after.peak_usage_bytes > before.peak_usage_bytes
    return after.peak_usage_bytes - max(_inactive(before), _inactive(after)) if is_new else 0


def level_of(sample: PodSample, before: Level | None, watched_from_birth: bool) -> Level:
    unborn = CgroupSample(peak_usage_bytes=0 if before or watched_from_birth else None)
    level = Level(sample.at, {}, {}, {None: sample.pod, **sample.containers})  # type: ignore[dict-item]
    for key, cgroup in level.cgroups.items():
        if cgroup.working_set_bytes is not None:
            level.held[key] = cgroup.working_set_bytes
            peak = _peak_between(before.cgroups.get(key, unborn) if before else unborn, cgroup)
            if peak > cgroup.working_set_bytes:
                level.peaks[key] = peak
    return level
