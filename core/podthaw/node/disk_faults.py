"""Finds the node's filesystems that have stopped working or lie on a device with errors, and the pods that use them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from podthaw.node import mount_paths, parse
from podthaw.node.block_devices import device_name, devices_under
from podthaw.node.cgroups import CgroupReader
from podthaw.node.dead_mounts import fault_in_options, shut_down_xfs
from podthaw.node.discovery import CgroupLayout, find_pods, list_pod
from podthaw.node.mount_tables import mounts_of_process
from podthaw.node.threads import read_status
from podthaw.node.tree import Tree
from podthaw.node.waits import is_shim
from podthaw.text import clip
from podthaw.usage.hangs import MountFault
from podthaw.usage.kernel import REPORT_SECONDS, TroubledFilesystem
from podthaw.usage.kernel_log import KernelReports, Kind
from podthaw.usage.processes import is_runtime_init
from podthaw.usage.samples import Mount

#   483 25 253:0 / /mnt/disk rw,relatime shared:187 - ext4 /dev/mapper/data ro,errors=remount-ro
#   512 25 0:5 /sdb /var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pvc-1234/UID rw - devtmpfs udev rw
_ON_A_DISK = re.compile(rb" - (?:ext[234]|xfs|btrfs|f2fs) |/volumeDevices/")
_MAY_BE_CLAIMED = re.compile(r"/kubernetes\.io~(?:csi|local-volume)/|/csi/volumeDevices/")
_RAW_BLOCK = "block device"
_RAW_BLOCK_POD = re.compile(r"/([0-9a-f-]{32,36})$")
_NODE_FOLDERS = (*mount_paths.NODE_FOLDERS, "/var/lib/containerd", "/var/lib/containers", "/var/lib/docker", "/var/log")
_FAULTS = {Kind.READ_ONLY: MountFault.READ_ONLY, Kind.SHUT_DOWN: MountFault.SHUT_DOWN}
_MAX_FILESYSTEMS = 128
_MAX_CONTAINERS = 16
_POD_TABLES_SECONDS = 300


class DiskFilesystem(NamedTuple):
    mounts: list[Mount]  # the oldest first
    options: set[bytes]  # of the filesystem, which errors change while its mounts still say rw
    is_mounted_writable: bool


def disk_filesystems(tree: Tree) -> list[DiskFilesystem] | None:
    """The node's filesystems on block devices, and its raw block volumes. None if the mount table cannot be read."""
    data = tree.read("proc/1/mountinfo", whole=True)
    if not data:
        return None
    found: dict[str, DiskFilesystem] = {}
    for line in filter(_ON_A_DISK.search, data.splitlines(keepends=True)):
        for mount in parse.mountinfo(line) or ():
            if mount.type == "devtmpfs":
                mount = Mount(mount.path, _RAW_BLOCK, f"/dev{mount.root}", mount.root, "/")
            fields = line.split()
            filesystem = DiskFilesystem([], set(fields[-1].split(b",")), fields[5].startswith(b"rw"))
            found.setdefault(mount.device, filesystem).mounts.append(mount)
    return list(found.values())


def one_pid_per_container(tree: Tree, layout: CgroupLayout, skip: set[str]) -> Iterator[tuple[str, list[int]]]:
    """Each pod's UID, with one process of each container that runs. runc and shims still see the node's mounts."""
    cgroups = CgroupReader(tree, layout)
    for uid, roots in find_pods(tree, layout).roots.items():
        if uid in skip:
            continue
        first_pids: dict[str, int] = {}
        for member in list_pod(tree, layout, uid, roots).members:
            is_wanted = member.container_id not in first_pids and len(first_pids) < _MAX_CONTAINERS
            if member.container_id and is_wanted and (pids := cgroups.members(member.path)):
                first_pids[member.container_id] = min(pids)
        statuses = {pid: read_status(tree, pid, pid) for pid in first_pids.values()}
        yield uid, [pid for pid, s in statuses.items() if s and not (is_runtime_init(s.command) or is_shim(s.command))]


def _volume_user(mount: Mount) -> str | None:
    if mount.type == _RAW_BLOCK:
        pod = _RAW_BLOCK_POD.search(mount.path)
        return pod[1] if pod else None
    volume = mount_paths.pod_volume(mount.path)
    return volume.pod_uid if volume else None


def _volume_name(mounts: list[Mount]) -> str | None:
    """None for a filesystem that holds several volumes."""
    names = {mount_paths.csi_volume(mount.path) for mount in mounts}
    names |= {volume.name for mount in mounts if (volume := mount_paths.pod_volume(mount.path))}
    names.discard(None)
    return names.pop() if len(names) == 1 else None


def _claimants(filesystems: list[DiskFilesystem]) -> dict[str, str]:
    """By a device's number, a pod for which that is the only CSI or local volume on a disk.

    A mount's path names the PersistentVolume and not the claim, so only such a pod's spec tells which claim it is.
    """
    devices_by_pod: dict[str, set[str]] = {}
    for mount in (mount for filesystem in filesystems for mount in filesystem.mounts):
        if _MAY_BE_CLAIMED.search(mount.path) and (uid := _volume_user(mount)):
            devices_by_pod.setdefault(uid, set()).add(mount.device)
    return {devices.pop(): uid for uid, devices in devices_by_pod.items() if len(devices) == 1}


class DiskFaultReader:
    def __init__(self) -> None:
        self._shut_down_paths: set[str] = set()
        self._devices_by_pod: dict[str, set[str]] = {}
        self._pods_read_at = 0.0

    def read(
        self, tree: Tree, layout: CgroupLayout, reports: KernelReports, now: float, log_has_gaps: bool
    ) -> list[TroubledFilesystem] | None:
        """None if the mount table cannot be read."""
        filesystems = disk_filesystems(tree)
        if filesystems is None:
            return None
        if log_has_gaps or self._shut_down_paths:  # only the log or a call tells that an XFS is shut down
            self._shut_down_paths = shut_down_xfs(
                tree, [f.mounts[0].path for f in filesystems if f.mounts[0].type == "xfs"]
            )
        errors = reports.of(Kind.IO_ERROR, Kind.CORRUPTION)
        failing = {report.about for report in errors if now - report.last_at < REPORT_SECONDS}
        logged = self._logged_faults(tree, filesystems, reports)
        troubled: list[tuple[DiskFilesystem, MountFault | None, list[str]]] = []
        for filesystem in filesystems:
            first = filesystem.mounts[0]
            fault = logged.get(first.device) or self._fault(tree, filesystem)
            if not (fault or failing):
                continue
            all_devices = devices_under(tree, first.device, first.source, through_redundancy=True)
            if (fault or failing.intersection(all_devices)) and len(troubled) < _MAX_FILESYSTEMS:
                troubled.append((filesystem, fault, all_devices))
        self._read_pods(tree, layout, now, is_needed=bool(troubled))
        claimants = _claimants(filesystems) if troubled else {}
        return [self._describe(tree, reports, claimants, *entry) for entry in troubled]

    def _logged_faults(
        self, tree: Tree, filesystems: list[DiskFilesystem], reports: KernelReports
    ) -> dict[str, MountFault]:
        """By the device's number. A report about a filesystem that is no longer mounted is forgotten."""
        stopped = reports.of(*_FAULTS)
        if not stopped:
            return {}
        mounts = (filesystem.mounts[0] for filesystem in filesystems)
        by_name = {device_name(tree, mount.device, mount.source): mount for mount in mounts}
        faults = {}
        for report in stopped:
            if (mount := by_name.get(report.about)) is None:
                reports.forget(report)
            elif mount.type != "btrfs":  # whose options always tell
                faults[mount.device] = _FAULTS[report.kind]
        return faults

    def _fault(self, tree: Tree, filesystem: DiskFilesystem) -> MountFault | None:
        first = filesystem.mounts[0]
        if first.path in self._shut_down_paths:
            return MountFault.SHUT_DOWN
        # Whoever remounts a filesystem read-only on purpose changes its first mount too.
        if first.type == _RAW_BLOCK or not filesystem.is_mounted_writable:
            return None
        return fault_in_options(tree, first, filesystem.options, was_writable=True)

    def _read_pods(self, tree: Tree, layout: CgroupLayout, now: float, is_needed: bool) -> None:
        """Only the containers' own tables show hostPaths. A pod that mounts a folder above a filesystem does not count."""
        if not is_needed or now - self._pods_read_at > _POD_TABLES_SECONDS:
            self._devices_by_pod = {}
            self._pods_read_at = now
        if not is_needed:
            return
        present = find_pods(tree, layout).roots
        self._devices_by_pod = {uid: devices for uid, devices in self._devices_by_pod.items() if uid in present}
        for uid, pids in one_pid_per_container(tree, layout, skip=set(self._devices_by_pod)):
            mounts = [seen for pid in pids for seen in mounts_of_process(tree, pid, pid) or ()]
            if pids:
                self._devices_by_pod[uid] = {seen.mount.device for seen in mounts if not seen.is_nested}

    def _describe(
        self,
        tree: Tree,
        reports: KernelReports,
        claimants: dict[str, str],
        filesystem: DiskFilesystem,
        fault: MountFault | None,
        all_devices: list[str],
    ) -> TroubledFilesystem:
        first = filesystem.mounts[0]
        devices = devices_under(tree, first.device, first.source)
        node_folders = [mount.path for mount in filesystem.mounts if mount.path in _NODE_FOLDERS]
        users = {uid for uid, mounted in self._devices_by_pod.items() if first.device in mounted}
        users.update(filter(None, map(_volume_user, filesystem.mounts)))
        return TroubledFilesystem(
            clip(node_folders[0] if node_folders else first.path, 400),
            first.type,
            devices,
            [name for name in all_devices if name not in devices],
            fault,
            reports.mounted_at.get(devices[0]) if devices else None,
            bool(node_folders),
            None if node_folders else _volume_name(filesystem.mounts),
            sorted(users),
            claimants.get(first.device),
        )
