"""Puts what the check of the disks has found of each pod into that pod's history, from where it is published."""

from collections.abc import Callable, Mapping

from podthaw.usage.disks import DiskFacts, PodDisk
from podthaw_sidecar.sampler.tracked import TrackedPod

_STALE_SECONDS = 120
_UNCHECKED = PodDisk(is_checked=False)


class DiskFeed:
    def __init__(self) -> None:
        self.latest: Callable[[], object] = lambda: None  # the check's facts, or why there are none
        self._facts: DiskFacts | None = None

    def tick(self, now: float, pods: Mapping[str, TrackedPod]) -> None:
        """From the sampler's thread. Facts that have stopped coming are dropped."""
        latest = self.latest()
        facts = latest if isinstance(latest, DiskFacts) and now - latest.at < _STALE_SECONDS else None
        if facts is self._facts:
            return
        self._facts = facts
        for uid, pod in pods.items():
            new = facts.pods.get(uid) if facts else _UNCHECKED
            old = (pod.view.history if pod.view else pod.history).disk
            if new is old or new == old:
                continue
            before, after = old or PodDisk(), new or PodDisk()
            if before.gauges or after.gauges or before.is_checked != after.is_checked:
                pod.samples_owed = max(pod.samples_owed, 1)  # the conditions follow the next sample
            pod.history.disk = new
            pod.mark_changed()
