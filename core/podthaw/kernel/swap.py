"""Reads how much more of a cgroup's memory the kernel may swap out. On a node without swap it reads no cgroup file.

On v2, memory.swap.max limits swap alone. On v1, memory.memsw.limit_in_bytes limits memory and swap together.
With a swappiness of 0, a cgroup at its limit is not swapped at all. See get_scan_count in the kernel's mm/vmscan.c.
"""

from functools import cached_property

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import CgroupSample


class Swap:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    @cached_property
    def total_bytes(self) -> int:
        return parse.meminfo_bytes(self._tree.read("proc/meminfo", whole=True), b"SwapTotal") or 0

    @cached_property
    def _nodes_swappiness(self) -> int | None:
        return parse.number(self._tree.read("proc/sys/vm/swappiness"))

    def forget(self) -> None:
        """Swap can be turned on and off at any time."""
        for name in ("total_bytes", "_nodes_swappiness"):
            self.__dict__.pop(name, None)

    def _allowed_on_v2(self, folder: str) -> int | None:
        limit = self._tree.read(f"{folder}/memory.swap.max")
        return self.total_bytes if limit == b"max\n" else parse.number(limit)

    def _allowed_on_v1(self, folder: str, sample: CgroupSample, swappiness: int | None) -> int | None:
        both = parse.number(self._tree.read(f"{folder}/memory.memsw.limit_in_bytes"))
        if both is None and swappiness is None:
            return None
        # Where the kernel does not account swap, there is no such file and no limit.
        return self.total_bytes if both is None else both - (sample.limit_bytes or 0)

    def room_bytes(self, folder: str, v2: bool, sample: CgroupSample, memory_stat: bytes | None) -> int | None:
        """See `CgroupSample.swap_room_bytes`."""
        if v2:
            swappiness, allowed = self._nodes_swappiness, self._allowed_on_v2(folder)
        else:
            swappiness = parse.number(self._tree.read(f"{folder}/memory.swappiness"))
            allowed = self._allowed_on_v1(folder, sample, swappiness)
        if allowed is None:
            return None
        room = min(allowed, self.total_bytes) - (sample.swap_bytes or 0)
        # Locked by mlock, or on a tmpfs that is mounted with noswap, as the kubelet's are.
        locked = parse.keyed(memory_stat, b"unevictable" if v2 else b"total_unevictable") or 0
        if swappiness == 0 or 2 * locked > sample.swappable_bytes:
            room = min(0, room)
        return max(0, room) if v2 else room
