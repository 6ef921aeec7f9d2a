"""What a mount's path and source say about it."""

import re
from typing import NamedTuple

from podthaw.api.stuck import MountEvidence

NODE_FOLDERS = ("/", "/var", "/var/lib", "/var/lib/kubelet")  # where the node's own disks are mounted
FUSE_CONNECTIONS = "sys/fs/fuse/connections"
_REMOTE = ("nfs", "cifs", "smb3", "ceph", "lustre", "fuse.glusterfs", "fuse.sshfs")
#   /var/lib/kubelet/pods/UID/volumes/kubernetes.io~csi/pvc-1234/mount
#   /var/lib/kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pvc-1234/UID
_CSI_VOLUME = re.compile(r"/kubernetes\.io~csi/([^/]+)|/kubernetes\.io/csi/volumeDevices/(?:publish/)?([^/]+)")
#   /var/lib/kubelet/pods/UID/volumes/kubernetes.io~nfs/data
_POD_VOLUME = re.compile(r"/pods/([0-9a-f-]{32,36})/volumes/([^/]+)/([^/]{1,253})")
_LOOPBACK = re.compile(r"127\.[\d.]+|localhost|\[::1\]")


class VolumePath(NamedTuple):
    pod_uid: str
    name: str  # the pod's name for the volume, or for a claim that of its PersistentVolume
    is_csi: bool


def pod_volume(path: str) -> VolumePath | None:
    match = _POD_VOLUME.search(path)
    return VolumePath(match[1], match[3], match[2] == "kubernetes.io~csi") if match else None


def is_loopback(server: str) -> bool:
    return _LOOPBACK.fullmatch(server) is not None


def server_of(mount: MountEvidence) -> str | None:
    """From host:/export, //host/share or Lustre's host@net:/name. None for a local filesystem."""
    if not mount.type.startswith(_REMOTE):
        return None
    return mount.source.lstrip("/").partition("/")[0].rstrip(":") or None


def fuse_connection(mount: MountEvidence) -> str:
    """The mount's name in fusectl, which is the kernel's own form of its device number. Only fuseblk has a major."""
    major, _, minor = mount.device.partition(":")
    return str(int(major) << 20 | int(minor)) if major.isdecimal() and minor.isdecimal() else ""


def csi_volume(path: str) -> str | None:
    """The PersistentVolume's name, or an inline volume's."""
    match = _CSI_VOLUME.search(path)
    return match and (match[1] or match[2])


def is_tunnel(mount: MountEvidence) -> bool:
    """True for a CSI volume whose server is on loopback.

    Drivers such as EFS's run a proxy there, which encrypts the traffic.
    """
    return csi_volume(mount.path) is not None and is_loopback(server_of(mount) or "")


def is_rootfs(path: str) -> bool:
    return path.endswith(("/rootfs", "/merged"))


def is_raw_block(path: str) -> bool:
    return "/volumeDevices/" in path


def is_sub_path(path: str) -> bool:
    return "/volume-subpaths/" in path
