"""Tells whether the block devices under a stuck pod's mounts, and under the node's own state, still work."""

from collections.abc import Collection
from functools import cache, partial

from msgspec.structs import replace

from podthaw.api.stuck import DiskFault
from podthaw.node import parse
from podthaw.node.block_devices import devices_under
from podthaw.node.tree import LiveTree, Tree
from podthaw.usage.samples import Mount

_STATE_FOLDERS = ("/var/lib/kubelet/pods/", "/var/lib/rancher/")
_RUNTIME_FOLDERS = {"containerd": "/var/lib/containerd/", "crio": "/var/lib/containers/storage/"}
_WRITABLE_TYPES = ("ext", "xfs", "btrfs", "f2fs")  # an image such as squashfs is read-only by design
_OFFLINE_STATES = (b"offline", b"transport-offline", b"dead")  # of SCSI and of an NVMe controller
_WORKS = "Works"


def _ask_sysfs(tree: Tree, number: str, source: str) -> bytes | None:
    """The fault, and then the devices, such as `Offline dm-3 sdb1 sdb`. None for a mount with no block device."""
    if not source.startswith("/dev/") or not tree.is_dir("sys/class/block"):
        return None
    names = devices_under(tree, number, source)
    states = [(tree.read(f"sys/class/block/{name}/device/state") or b"").strip() for name in names]
    fault: str = _WORKS
    # A detached disk keeps its mounts and loses its number. Btrfs has a number of its own, with the major 0.
    if not number.startswith("0:") and not tree.is_dir(f"sys/dev/block/{number}"):
        fault = DiskFault.GONE
    elif any(state in _OFFLINE_STATES for state in states):
        fault = DiskFault.OFFLINE
    return " ".join([fault, *names]).encode()


class MountDevices:
    """Make a new one for each sample."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._answer = cache(self._read)

    def _read(self, number: str, source: str) -> list[str]:
        ask = partial(_ask_sysfs, LiveTree(self._tree.prefix), number, source)
        return parse.text(self._tree.measure(f"sys/mount-devices/{number}", ask) or b"").split()

    def with_disks(self, mount: Mount) -> Mount:
        if not (answer := self._answer(mount.device, mount.source)):
            return mount
        return replace(mount, fault=None if answer[0] == _WORKS else answer[0][:16], disks=tuple(answer[1:9]))

    def failed_node_disks(self, mounts: list[Mount], daemons: Collection[str]) -> list[Mount]:
        """`daemons` are the names of those that run. If no runtime does, either may have died of its disk."""
        in_use = [folder for name, folder in _RUNTIME_FOLDERS.items() if name in daemons]
        failed: dict[str, Mount] = {}
        for folder in (*_STATE_FOLDERS, *(in_use or _RUNTIME_FOLDERS.values())):
            above = [mount for mount in reversed(mounts) if folder.startswith(f"{mount.path.rstrip('/')}/")]
            mount = max(above, key=lambda mount: len(mount.path), default=None)
            if mount is None or not mount.type.startswith(_WRITABLE_TYPES):
                continue
            mount = self.with_disks(mount)
            if mount.fault or mount.is_read_only:
                failed[mount.device] = replace(mount, fault=mount.fault or DiskFault.READ_ONLY)
        return list(failed.values())
