"""Follows the memory of a pod from tick to tick, at the cost of one small read while it stays as it is."""

from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import PodCgroups
from podthaw.kernel.tree import PollingTree
from podthaw.rules.samples import CgroupSample

_MOVE_SHARE = 0.01
_LEAST_MOVE_BYTES = 512 << 10  # the kernel charges in batches of 256 KiB for each CPU


def _has_moved(was: int | None, now: int | None) -> bool:
    if now == was or now is None or was is None:
        return False
    return abs(now - was) > max(_LEAST_MOVE_BYTES, _MOVE_SHARE * was)


class MemoryWatch:
    __slots__ = ("_files", "_raw_peak", "_raw_usage", "_tree", "peak", "usage")

    def __init__(self, tree: PollingTree) -> None:
        self._tree = tree
        self._files: tuple[str, ...] = ()
        self._raw_usage: bytes | None = None
        self._raw_peak: bytes | None = None
        self.usage: int | None = None
        self.peak: int | None = None

    def follow(self, reader: CgroupReader, pod: PodCgroups) -> None:
        files = () if pod.scattered else reader.memory_files(pod.dirs)
        if files != self._files:
            self.release()
            self._files = files
            self._raw_usage = self._raw_peak = self.usage = self.peak = None

    def release(self) -> None:
        for path in self._files:
            self._tree.release(path)

    def poll(self) -> bool:
        """Tells whether the usage has changed at all."""
        if not self._files or (raw := self._tree.poll(self._files[0])) == self._raw_usage:
            return False
        self._raw_usage, self.usage = raw, parse.number(raw)
        return True

    def differs_from(self, sample: CgroupSample, share: float = _MOVE_SHARE) -> bool:
        """As of the last poll."""
        was, now = sample.usage_bytes, self.usage
        return now is not None and (was is None or abs(now - was) > share * was)

    def moved(self, last: CgroupSample) -> bool:
        """As of the last poll."""
        return _has_moved(last.usage_bytes, self.usage)

    def peaked(self, last: CgroupSample) -> bool:
        """The kernel's high-water mark tells of a peak that is over, and goes on telling."""
        if last.peak_usage_bytes is None or not self._files:
            return False
        if (raw := self._tree.poll(self._files[1])) != self._raw_peak:
            self._raw_peak, self.peak = raw, parse.number(raw)
        return _has_moved(last.peak_usage_bytes, self.peak)
