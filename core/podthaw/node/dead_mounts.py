"""Finds the volumes whose mounts no longer work, whether or not a process waits for them.

    FUSE                      is read from fusectl, with no request to the server
    NFS, SMB, Ceph, Lustre    get one statfs a minute, which fails on a stale handle and hangs on a dead server
    ext4, XFS, Btrfs          are read from the mount table. The first two also get a call that fails after a shutdown

No other type is looked at, and neither is the node's own disk. A call is made once for each filesystem, however many pods
use it, and never while an earlier one is outstanding. It goes through a container's copy of the mount, so one that hangs
does not make the kubelet's unmount fail as busy. The waits of the network filesystems end on SIGKILL.
"""

import errno
import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from podthaw.api.stuck import MountEvidence
from podthaw.node import fuse, mount_paths, parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups
from podthaw.node.mounts import descriptor_field, pod_mounts
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import is_gone, read_status
from podthaw.node.tree import Tree
from podthaw.node.waits import is_runtime_init, is_shim
from podthaw.text import clip
from podthaw.usage.hangs import DeadMount, MountFault, PodMount
from podthaw.usage.samples import Mount

_NETWORK = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre")
_DISK = ("ext3", "ext4", "xfs", "btrfs")
_CALLED = (*_NETWORK, "ext3", "ext4", "xfs")
_FUSE = ("fuse", "fuseblk")
_IN_MEMORY = (b"tmpfs", b"overlay", b"nsfs", b"proc", b"sysfs", b"cgroup", b"cgroup2", b"devpts", b"mqueue")
#   483 25 253:0 / /mnt/disk rw,relatime shared:187 - ext4 /dev/mapper/data ro,errors=remount-ro
_STORAGE = re.compile(rb" - (?!(?:%s) )" % b"|".join(_IN_MEMORY))
_KUBELETS_OWN = re.compile(r"/pods/[0-9a-f-]{32,36}/|/kubernetes\.io/csi/")

_ASK_EVERY_SECONDS = 60
_ANSWER_SECONDS = 1
_MAX_MOUNTS_PER_POD = 64
_MAX_CONTAINERS = 16
_OK = b"ok"
_FAULTS: dict[bytes | None, MountFault] = {fault.encode(): fault for fault in MountFault}
_NETWORK_ERRORS = {
    errno.ESTALE: MountFault.STALE,
    **dict.fromkeys((errno.EIO, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH), MountFault.UNANSWERED),
}

MountKey = tuple[str, str, str]  # device, source and root: one folder of an export can be stale while the others work


def _key(mount: Mount) -> MountKey:
    return mount.device, mount.source, mount.root


def _bare(mount: Mount) -> MountEvidence:
    return MountEvidence(mount.path, mount.type, "", mount.device)


def _can_die(mount: Mount) -> bool:
    return mount.type.partition(".")[0] in (*_NETWORK, *_DISK, *_FUSE)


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

    def describe(self, uid: str, mount: Mount, path_in_container: str | None) -> PodMount:
        """With the pod's own mount point on the node where there is one, and never that of another pod."""
        everywhere = self._by_device.get(mount.device, [])
        own = [other for other in self.volumes_of(uid) if other.device == mount.device]
        own.sort(key=lambda other: _key(other) != _key(mount))
        shared = [other for other in everywhere if not _KUBELETS_OWN.search(other.path)]
        shared.sort(key=lambda other: (other.root != "/", len(other.path)))
        on_node = next(iter(own + shared), mount)
        volume = mount_paths.pod_volume(on_node.path) if own else None
        evidence = MountEvidence(
            clip(on_node.path, 400),
            clip(mount.type, 64),
            clip(mount.source, 200),
            mount.device,
            held=bool(own),
            node_disk=mount.device in self.own_disks,
        )
        path = path_in_container and clip(path_in_container, 100)
        return PodMount(evidence, path, volume.name if volume else None, is_on_node=bool(everywhere))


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
        for mount in storage[:_MAX_MOUNTS_PER_POD]
    ]


def _mount_id(tree: Tree, seen: ContainerMount) -> int | None:
    """None if the process has ended, or no longer has that mount. A mount's root is renamed when it is deleted."""
    wanted = seen.mount
    found = None
    for line in tree.lines(f"proc/{seen.pid}/mountinfo"):
        mounts = parse.mountinfo(line) if wanted.device.encode() in line else None
        if mounts and (mounts[0].path, mounts[0].device) == (wanted.path, wanted.device):
            found = int(line.split()[0])
    return found


def _call(tree: Tree, seen: ContainerMount) -> bytes | None:
    """Makes the call that tells whether the mount works, and can hang. None if it tells nothing."""
    mount = seen.mount
    if (mount_id := _mount_id(tree, seen)) is None:
        return None
    descriptor = None
    try:
        # O_PATH opens no file and triggers no automount.
        descriptor = os.open(f"{tree.prefix}proc/{seen.pid}/root{mount.path}", os.O_PATH | os.O_NOFOLLOW)
        with open(f"/proc/self/fdinfo/{descriptor}", "rb") as info:
            if descriptor_field(info.read(), b"mnt_id") != mount_id:  # the pod has put something else in the way
                return None
        if mount.type in _NETWORK:
            os.fstatvfs(descriptor)
        elif mount.type == "xfs":
            os.fstat(descriptor)
        else:  # a stat still works on an ext4 that was shut down
            os.getxattr(f"/proc/self/fd/{descriptor}", "user.podthaw")
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return _OK
        errors = _NETWORK_ERRORS if mount.type in _NETWORK else {errno.EIO: MountFault.SHUT_DOWN}
        fault = errors.get(error.errno or 0)
        return fault.encode() if fault else None
    finally:
        if descriptor is not None:
            os.close(descriptor)
    return _OK


def _recorded_as(seen: ContainerMount) -> str:
    return f"proc/{seen.pid}/mount-{seen.mount.device.replace(':', '-')}"


class _PodTable(NamedTuple):
    container_ids: frozenset[str]
    mounts: list[ContainerMount]


class MountsReading(NamedTuple):
    """Of one pod."""

    dead: list[DeadMount]
    is_checked: bool  # all its mounts were
    has_volumes: bool  # of a type that can die
    has_waiting_requests: bool  # for the server of one of its FUSE mounts


class DeadMountReader:
    """Use it from one thread, for every sample of one node."""

    def __init__(self) -> None:
        self._pool = DeadlinePool(16)
        self._tables: dict[str, _PodTable] = {}  # by the pod's UID. Read again when its containers change
        self._asked_at: dict[MountKey, float] = {}
        self._answers: dict[MountKey, bytes] = {}  # the workers write these two
        self._outstanding: dict[str, float] = {}  # when the call was made, by device
        self._was_writable: set[str] = set()
        self._dead_since: dict[MountKey, float] = {}

    def read(
        self, cgroups: CgroupReader, node: NodeMounts, pods: Mapping[str, PodCgroups], now: float, patience: float
    ) -> dict[str, MountsReading]:
        """By the pod's UID. A server has `patience` seconds to answer."""
        tree = cgroups.tree
        self._tables = {uid: table for uid, pod in pods.items() if (table := self._table(cgroups, pod)) is not None}
        used = {uid: self._used_by(uid, node) for uid in pods}
        self._ask(tree, (seen for mounts in used.values() for seen in mounts), now)
        verdicts: dict[MountKey, bytes | None] = {}
        busy_fuse = set()
        found = {}
        for uid, mounts in used.items():
            dead = []
            is_checked = node.is_read and uid in self._tables
            for seen in mounts:
                key = _key(seen.mount)
                if key not in verdicts:
                    verdicts[key] = self._verdict(tree, node, seen, now, patience)
                    if fuse.waiting_requests(tree, _bare(seen.mount)):
                        busy_fuse.add(key)
                if fault := _FAULTS.get(verdicts[key]):
                    since = self._dead_since.setdefault(key, self._outstanding.get(seen.mount.device, now))
                    path = seen.mount.path if seen.pid else None
                    dead.append(DeadMount(node.describe(uid, seen.mount, path), fault, since))
                is_checked &= verdicts[key] is not None
            # A driver can mount a dead volume anew, and that can propagate into the running containers.
            if dead or (not is_checked and any(seen.pid and is_gone(tree, seen.pid) for seen in mounts)):
                self._tables.pop(uid, None)
            found[uid] = MountsReading(dead, is_checked, bool(mounts), any(_key(s.mount) in busy_fuse for s in mounts))
        self._forget_all_but(verdicts)
        return found

    def _forget_all_but(self, verdicts: Mapping[MountKey, bytes | None]) -> None:
        self._dead_since = {key: at for key, at in self._dead_since.items() if verdicts.get(key) in _FAULTS}
        self._was_writable &= {device for device, _, _ in verdicts}
        for key in self._asked_at.keys() - verdicts.keys():
            del self._asked_at[key]
        for key in [key for key in list(self._answers) if key not in verdicts]:
            self._answers.pop(key, None)

    def _table(self, cgroups: CgroupReader, pod: PodCgroups) -> _PodTable | None:
        """None if a container's mounts cannot be read yet."""
        known = self._tables.get(pod.uid)
        if known and known.container_ids == pod.containers.keys():
            return known
        tree = cgroups.tree
        first_pids: dict[str, int] = {}
        for member in pod.members:
            is_wanted = member.container_id not in first_pids and len(first_pids) < _MAX_CONTAINERS
            if member.container_id and is_wanted and (pids := cgroups.members(member.path)):
                first_pids[member.container_id] = min(pids)
        mounts: list[ContainerMount] = []
        for pid in first_pids.values():
            status = read_status(tree, pid, pid)
            if status is None or is_runtime_init(status.command):  # which still has the node's mounts
                return None
            if is_shim(status.command):
                continue
            if (own := mounts_of_process(tree, pid, pid)) is None:
                return None
            mounts += [seen for seen in own if _can_die(seen.mount) and seen.mount.path != "/"]
        # A container that has no process yet is left out of the IDs, so that it is read the next time.
        is_cut = len(first_pids) == _MAX_CONTAINERS
        return _PodTable(frozenset(pod.containers if is_cut else first_pids), mounts)

    def _used_by(self, uid: str, node: NodeMounts) -> list[ContainerMount]:
        """Its containers' volumes, and with PID 0 those that only the kubelet has mounted for it."""
        table = self._tables.get(uid)
        volumes = [mount for mount in node.volumes_of(uid) if _can_die(mount)]
        if not (volumes or (table and table.mounts)):
            return []
        own_devices = {mount.device for mount in volumes}
        used = {
            _key(seen.mount): seen
            for seen in (table.mounts if table else ())
            if not seen.is_nested or seen.mount.device in own_devices
        }
        in_containers = {device for device, _, _ in used}
        used |= {_key(m): ContainerMount(m, 0, False) for m in volumes if m.device not in in_containers}
        return [seen for seen in used.values() if seen.mount.device not in node.own_disks][:_MAX_MOUNTS_PER_POD]

    def _ask(self, tree: Tree, mounts: Iterable[ContainerMount], now: float) -> None:
        due: dict[MountKey, ContainerMount] = {}
        for seen in mounts:
            key = _key(seen.mount)
            is_fresh = self._answers.get(key) == _OK and now - self._asked_at.get(key, now) < _ASK_EVERY_SECONDS
            is_fresh &= tree.is_live
            if seen.pid and seen.mount.type in _CALLED and not is_fresh:
                due.setdefault(key, seen)
        by_device: dict[str, list[ContainerMount]] = {}
        for key, seen in due.items():
            if seen.mount.device not in self._outstanding:
                self._asked_at[key] = now
                by_device.setdefault(seen.mount.device, []).append(seen)
        if by_device:
            jobs = {device: partial(self._ask_filesystem, tree, seen, now) for device, seen in by_device.items()}
            self._pool.run(jobs, _ANSWER_SECONDS)

    def _ask_filesystem(self, tree: Tree, mounts: list[ContainerMount], now: float) -> None:
        """On a worker's thread."""
        device = mounts[0].mount.device
        self._outstanding[device] = now
        try:
            for seen in mounts:
                if answer := tree.measure(_recorded_as(seen), partial(_call, tree, seen)):
                    self._answers[_key(seen.mount)] = answer
                else:
                    self._answers.pop(_key(seen.mount), None)
        finally:
            del self._outstanding[device]

    def _verdict(self, tree: Tree, node: NodeMounts, seen: ContainerMount, now: float, patience: float) -> bytes | None:
        """A fault's name, or _OK. None if it cannot be told."""
        mount = seen.mount
        if mount.type.partition(".")[0] in _FUSE:
            is_dead = fuse.is_disconnected(tree, _bare(mount))
            if is_dead is None:
                return None
            return MountFault.DISCONNECTED.encode() if is_dead else _OK
        if mount.type in _DISK and (fault := self._fault_in_options(tree, node, mount)):
            return fault.encode()
        answer = self._answers.get(_key(mount))
        if mount.type in _DISK and node.filesystem_options.get(mount.device) == {b"-"}:  # a recording leaves them out
            return answer if answer in _FAULTS else None
        if mount.type not in _CALLED:
            return _OK
        if (asked_at := self._outstanding.get(mount.device)) is not None:
            if mount.type in _NETWORK and now - asked_at >= patience:
                return MountFault.UNANSWERED.encode()
            return answer if answer in _FAULTS else None
        is_old = now - self._asked_at.get(_key(mount), now) > 3 * _ASK_EVERY_SECONDS
        return None if is_old else answer

    def _fault_in_options(self, tree: Tree, node: NodeMounts, mount: Mount) -> MountFault | None:
        """After errors the filesystem is read-only, while its mounts still say rw. Recent ext4 has flags instead."""
        options = node.filesystem_options.get(mount.device, set())
        if b"shutdown" in options:
            return MountFault.SHUT_DOWN
        if b"emergency_ro" in options:
            return MountFault.READ_ONLY
        if b"rw" in options:
            self._was_writable.add(mount.device)
        elif b"ro" in options and (mount.device in self._was_writable or _has_ext4_errors(tree, mount)):
            return MountFault.READ_ONLY
        return None


def _has_ext4_errors(tree: Tree, mount: Mount) -> bool:
    """The device's uevent file has a line such as `DEVNAME=dm-0`."""
    name = re.search(rb"(?m)^DEVNAME=([\w-]+)$", tree.read(f"sys/dev/block/{mount.device}/uevent") or b"")
    return bool(name and parse.number(tree.read(f"sys/fs/ext4/{name[1].decode()}/errors_count")))
