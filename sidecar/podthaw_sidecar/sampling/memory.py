"""Follows the memory of a pod that runs from tick to tick, at the cost of two small reads while it stays as it is."""

from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import PodCgroups
from podthaw.kernel.tree import PollingTree
from podthaw.rules.samples import CgroupSample

_MOVE_SHARE = 0.01
_LEAST_MOVE_BYTES = 512 << 10  # the kernel charges in batches of 256 KiB for each CPU


class MemoryWatch:
    __slots__ = ("_files", "_tree")

    def __init__(self, tree: PollingTree) -> None:
        self._tree = tree
        self._files: tuple[str, ...] = ()

    def follow(self, reader: CgroupReader, pod: PodCgroups) -> None:
        files = () if pod.scattered else reader.memory_files(pod.dirs)
        if files != self._files:
            self.release()
            self._files = files

    def release(self) -> None:
        for path in self._files:
            self._tree.release(path)

    def moved(self, last: CgroupSample) -> bool:
        for path, was in zip(self._files, (last.usage_bytes, last.peak_usage_bytes), strict=False):
            now = None if was is None else parse.number(self._tree.poll(path))
            if now is not None and was is not None and abs(now - was) > max(_LEAST_MOVE_BYTES, _MOVE_SHARE * was):
                return True
        return False
