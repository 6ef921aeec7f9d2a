"""The block devices under a mount, by the names that the kernel's log uses, such as dm-3, sdb1 and sdb. Only sysfs is read."""

import re

from podthaw.node import parse
from podthaw.node.mounts import mapped_device
from podthaw.node.tree import Tree

_BLOCK = "sys/class/block"
_MAX_DEVICES = 64
_WITHOUT_REDUNDANCY = (b"raid0", b"linear")


def device_name(tree: Tree, number: str, source: str) -> str | None:
    """The device that holds a filesystem, from a mount's major:minor and source. None if it is on no block device.

    The source tells for Btrfs, whose number is no device's, and for a device that has been detached.
    """
    if name := re.search(rb"(?m)^DEVNAME=([\w-]+)$", tree.read(f"sys/dev/block/{number}/uevent") or b""):
        return name[1].decode()
    if source.startswith("/dev/mapper/"):
        folder = mapped_device(tree, source.removeprefix("/dev/mapper/"))
        return folder and folder.rpartition("/")[2]
    plain = re.fullmatch(r"/dev/([\w-]+)", source)
    return plain[1] if plain else None


def mapped_name(tree: Tree, name: str) -> str | None:
    """The name that dmsetup and /dev/mapper have for a device such as dm-3."""
    return parse.text(tree.read(f"{_BLOCK}/{name}/dm/name") or b"").strip() or None


def is_attached(tree: Tree, name: str) -> bool:
    return tree.read(f"{_BLOCK}/{name}/dev") is not None


def _is_redundant(tree: Tree, name: str) -> bool:
    """True for multipath and RAID, which hide the errors of one device below them. LVM names a mirror's legs LV_rimage_N."""
    if level := tree.read(f"{_BLOCK}/{name}/md/level"):
        return level.strip() not in _WITHOUT_REDUNDANCY
    is_multipath = (tree.read(f"{_BLOCK}/{name}/dm/uuid") or b"").startswith(b"mpath-")
    return is_multipath or re.search(r"_(?:rimage|rmeta|mimage)_\d+$", mapped_name(tree, name) or "") is not None


def _directly_under(tree: Tree, name: str) -> list[str]:
    if tree.read(f"{_BLOCK}/{name}/partition"):
        return [re.sub(r"(?<=\d)p\d+$|(?<=[a-z])\d+$", "", name, count=1)]  # nvme0n1p2, sdb1
    return sorted(tree.names(f"{_BLOCK}/{name}/slaves"))


def devices_under(tree: Tree, number: str, source: str, through_redundancy: bool = False) -> list[str]:
    """A mount's device, and then those below it through device-mapper, RAID and partitions. Empty if it has none.

    An error of any of them reaches the filesystem. `through_redundancy` adds those whose errors need not.
    """
    top = device_name(tree, number, source)
    names = [top] if top else []
    for name in names:
        if len(names) < _MAX_DEVICES and (through_redundancy or not _is_redundant(tree, name)):
            names += [lower for lower in _directly_under(tree, name) if lower not in names]
    return names
