"""Adds up a cgroup's I/O. The kernel counts it on each layer of a stack such as LVM, RAID or a loop device."""

from collections.abc import Collection

from podthaw.kernel import parse
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.tree import Tree

_BLOCK = "sys/dev/block"
_MOST_DEVICES = 512  # beyond that the file is not the kernel's
_MOST_REMEMBERED = 256
_STACKING_MAJORS = ("9", "252", "253", "254")  # md, and those that device-mapper usually gets

Stack = tuple[set[str], set[str]]  # devices that are connected: those on top, and those under another


class Disks:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._stacks: dict[frozenset[str], list[Stack] | None] = {}

    def total(self, transfers: parse.Transfers | None) -> tuple[int | None, int | None]:
        """A stack counts as its top devices together, or as one lower device if that has more: it was also used directly."""
        if transfers is None:
            return None, None
        used = {device: pair for device, pair in transfers.items() if any(pair)}
        if len(used) > _MOST_DEVICES:
            return None, None
        if len(used) < 2:
            return next(iter(used.values()), (0, 0))
        stacks = self._known_stacks(frozenset(used)) or _guess_stacks(used)
        read, written = (
            sum(max([sum(used[d][side] for d in tops), *(used[d][side] for d in lower)]) for tops, lower in stacks)
            for side in (0, 1)
        )
        return read, written

    def forget(self) -> None:
        """Device numbers are reused."""
        self._stacks = {}

    def _known_stacks(self, devices: frozenset[str]) -> list[Stack] | None:
        if devices not in self._stacks:
            if len(self._stacks) >= _MOST_REMEMBERED:
                self.forget()
            described = [device for device in devices if self._tree.read(f"{_BLOCK}/{device}/dev")]
            self._stacks[devices] = _stacks({d: self._under(d, devices) for d in devices}) if described else None
        return self._stacks[devices]

    def _under(self, top: str, candidates: Collection[str]) -> set[str]:
        """All devices below one. A partition stands for its disk, which is what a cgroup counts."""
        queue = [top]
        for device in queue:
            found = self._behind_loop(device, candidates)
            for name in self._tree.names(f"{_BLOCK}/{device}/slaves"):
                found.add(parse.text(self._tree.read(f"{_BLOCK}/{device}/slaves/{name}/dev") or b"").strip())
                found |= {disk for disk in candidates if self._tree.read(f"{_BLOCK}/{disk}/{name}/dev")}
            queue += found - {"", *queue} if len(queue) < _MOST_DEVICES else ()
        return set(queue[1:])

    def _behind_loop(self, device: str, candidates: Collection[str]) -> set[str]:
        if not (file := parse.text(self._tree.read(f"{_BLOCK}/{device}/loop/backing_file") or b"")):
            return set()
        mounts = parse.mountinfo(DeadlineTree(self._tree).read("proc/1/mountinfo", whole=True)) or []
        holding = [mount for mount in reversed(mounts) if file.startswith(mount.path.rstrip("/") + "/")]
        if (mount := max(holding, key=lambda mount: len(mount.path), default=None)) is None:
            return set()
        partition = mount.source.rpartition("/")[2]
        return {mount.device} | {disk for disk in candidates if self._tree.read(f"{_BLOCK}/{disk}/{partition}/dev")}


def _stacks(under: dict[str, set[str]]) -> list[Stack]:
    groups: list[set[str]] = []
    for device, lower in under.items():
        group = {device} | (lower & under.keys())
        groups = [other for other in groups if not other & group] + [group.union(*(g for g in groups if g & group))]
    covered = {lower for devices in under.values() for lower in devices}
    return [(group - covered, group & covered) for group in groups]


def _guess_stacks(used: parse.Transfers) -> list[Stack]:
    """For a recording that lacks sysfs: a device that can stack lies on those that show the very same bytes."""
    under: dict[str, set[str]] = {device: set() for device in used}
    tops = {pair: device for device, pair in used.items() if device.partition(":")[0] in _STACKING_MAJORS}
    for device, pair in used.items():
        if tops.get(pair, device) != device:
            under[tops[pair]].add(device)
    return _stacks(under)
