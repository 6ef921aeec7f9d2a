"""The mounts that have storage behind them, as the node and as a container see them. Only mount tables are read."""

import re
from typing import NamedTuple

from podthaw.api.stuck import MountEvidence
from podthaw.masking import mask_mount_source
from podthaw.node import mount_paths, parse
from podthaw.node.mounts import pod_mounts
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.hangs import PodMount
from podthaw.usage.samples import Mount

MAX_MOUNTS_PER_POD = 64
_IN_MEMORY = (b"tmpfs", b"overlay", b"nsfs", b"proc", b"sysfs", b"cgroup", b"cgroup2", b"devpts", b"mqueue")
#   483 25 253:0 / /mnt/disk rw,relatime shared:187 - ext4 /dev/mapper/data ro,errors=remount-ro
_STORAGE = re.compile(rb" - (?!(?:%s) )" % b"|".join(_IN_MEMORY))
_KUBELETS_OWN = re.compile(r"/pods/[0-9a-f-]{32,36}/|/kubernetes\.io/csi/")

MountKey = tuple[str, str, str]  # device, source and root: one folder of an export can be stale while the others work


def mount_key(mount: Mount) -> MountKey:
    return mount.device, mount.source, mount.root


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(f"{folder}/")


class ContainerMount(NamedTuple):
    mount: Mount
    pid: int  # of a process that has it
    is_nested: bool  # it lies in another mount, as all of the node's do in a pod that mounts the node's root


class NodeMounts:
    """The node's mounts that have storage behind them, at one moment."""

    def __init__(self, tree: Tree) -> None:
        data = tree.read("proc/1/mountinfo", whole=True)
        self.is_read = bool(data)
        self._by_device: dict[str, list[Mount]] = {}
        self._by_pod: dict[str, list[Mount]] = {}
        self.own_disks: set[str] = set()
        self.filesystem_options: dict[str, set[bytes]] = {}  # by device, of those that some mount may write to
        for line in filter(_STORAGE.search, (data or b"").splitlines(keepends=True)):
            for mount in parse.mountinfo(line) or ():
                self._by_device.setdefault(mount.device, []).append(mount)
                if mount.path in mount_paths.NODE_FOLDERS:
                    self.own_disks.add(mount.device)
                if volume := mount_paths.pod_volume(mount.path):
                    self._by_pod.setdefault(volume.pod_uid, []).append(mount)
                fields = line.split()
                if fields[5].startswith(b"rw"):
                    self.filesystem_options[mount.device] = set(fields[-1].split(b","))

    def volumes_of(self, uid: str) -> list[Mount]:
        return self._by_pod.get(uid, [])

    def counterpart(self, uid: str, mount: Mount) -> Mount | None:
        """The node's mount of the same filesystem: the pod's own where there is one, and never that of another pod."""
        if own := [other for other in self.volumes_of(uid) if other.device == mount.device]:
            return min(own, key=lambda other: (mount_key(other) != mount_key(mount), other.source != mount.source))

        def rank(other: Mount) -> tuple[bool, bool, int]:
            return not mount.source.startswith(other.source), other.root != "/", len(other.path)

        shared = (other for other in self._by_device.get(mount.device, ()) if not _KUBELETS_OWN.search(other.path))
        return min(shared, key=rank, default=None)

    def describe(self, uid: str, mount: Mount, path_in_container: str | None) -> PodMount:
        on_node = self.counterpart(uid, mount) or mount
        is_own = on_node in self.volumes_of(uid)
        volume = mount_paths.pod_volume(on_node.path) if is_own else None
        evidence = MountEvidence(
            clip(on_node.path, 400),
            clip(mount.type, 64),
            clip(mask_mount_source(mount.source), 200),
            mount.device,
            held=is_own,
            node_disk=mount.device in self.own_disks,
        )
        path = path_in_container and clip(path_in_container, 100)
        return PodMount(evidence, path, volume.name if volume else None, is_on_node=mount.device in self._by_device)


def mounts_of_process(tree: Tree, pid: int, tid: int) -> list[ContainerMount] | None:
    """Its mounts that have storage behind them, without other pods' volumes. None if the table cannot be read."""
    table = pod_mounts(tree, f"proc/{pid}/mountinfo") or pod_mounts(tree, f"proc/{pid}/task/{tid}/mountinfo")
    if table is None:
        return None
    visible = {mount.path: mount for mount in table}  # a later mount hides an earlier one at the same path
    node_disks = {mount.device for mount in table if mount.root.endswith("/etc-hosts")}
    storage = [
        mount
        for mount in visible.values()
        if mount.type.encode(errors="replace") not in _IN_MEMORY
        and mount.device not in node_disks
        and not _KUBELETS_OWN.search(mount.path)
    ]
    return [
        ContainerMount(mount, pid, is_nested=any(_is_below(mount.path, other) for other in visible if other != "/"))
        for mount in storage[:MAX_MOUNTS_PER_POD]
    ]
