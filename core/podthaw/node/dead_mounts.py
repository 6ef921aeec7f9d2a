"""Finds the volumes whose mounts no longer work, whether or not a process waits for them.

    FUSE                 is read from fusectl, with no request to the server
    ext4, XFS, Btrfs     are read from the mount table
    XFS                  also gets one stat a minute, which reads no disk and fails after a shutdown
    NFS                  gets one statfs a minute, which fails on a stale handle and hangs on a dead server
    SMB, Ceph, Lustre    stay unchecked: a call to one can wait where not even SIGKILL ends it

No other type is looked at, and neither is the node's own disk. A call is made once for each mount, however many pods use it.

A child process makes the calls, and is killed at a deadline, so nothing holds a mount for longer than that. It goes through
the node's mount point, since a pod controls the way to its own. And whoever lets go of a filesystem last has to write it
back, which can hang for good: through a container's copy that could be podthaw, once the kubelet has unmounted the volume.
"""

import errno
import os
import re
import signal
import subprocess
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from podthaw.api.stuck import MountEvidence
from podthaw.node import fuse, parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups
from podthaw.node.mount_tables import (
    MAX_MOUNTS_PER_POD,
    ContainerMount,
    MountKey,
    NodeMounts,
    mount_key,
    mounts_of_process,
)
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import read_status
from podthaw.node.tree import Tree, node_root
from podthaw.node.waits import is_shim
from podthaw.usage.hangs import DeadMount, MountFault
from podthaw.usage.processes import is_runtime_init
from podthaw.usage.samples import TICKS_PER_SECOND, Mount

_NFS = ("nfs", "nfs4")
_UNCHECKED = ("cifs", "smb3", "ceph", "lustre")
_DISK = ("ext3", "ext4", "xfs", "btrfs")
_CALLED = (*_NFS, "xfs")
_FUSE = ("fuse", "fuseblk")

_ASK_EVERY_SECONDS = 60
_ANSWER_SECONDS = 1  # a later answer counts in the next reading
_CALL_SECONDS = 10
_MAX_PATHS_PER_CALL = 32
_MAX_CONTAINERS = 16
_OK = b"ok"
_FAULTS: dict[bytes | None, MountFault] = {fault.encode(): fault for fault in MountFault}
_XFS_ERRORS = {errno.EIO: MountFault.SHUT_DOWN}
_NFS_ERRORS = {
    errno.ESTALE: MountFault.STALE,
    **dict.fromkeys((errno.EIO, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH), MountFault.UNANSWERED),
}


def _bare(mount: Mount) -> MountEvidence:
    return MountEvidence(mount.path, mount.type, "", mount.device)


def _can_die(mount: Mount) -> bool:
    return mount.type.partition(".")[0] in (*_NFS, *_UNCHECKED, *_DISK, *_FUSE)


def _call(paths: list[str], is_nfs: bool) -> dict[str, bytes] | None:
    """_OK or a fault's name, for each path whose call told anything. None if the calls did not end in time.

    `stat` prints each path that works, and an error line for each other, in order:

        stat: cannot read file system information for '/mnt/files': Stale file handle
    """
    stat = ["stat", "-f"] if is_nfs else ["stat"]
    command = [
        "timeout",
        "-s",
        "KILL",
        str(_CALL_SECONDS),
        *stat,
        "-c",
        "%n",
        *paths,
    ]  # which also holds if we end first
    environment = {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, check=False)
    except OSError:
        return {}
    if result.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return None
    working = set(os.fsdecode(result.stdout).split("\n"))
    answers = {path: _OK for path in paths if path in working}
    failed = [path for path in paths if path not in working]
    errors = os.fsdecode(result.stderr).splitlines()
    faults = {os.strerror(number): fault for number, fault in (_NFS_ERRORS if is_nfs else _XFS_ERRORS).items()}
    if len(errors) == len(failed):
        for path, error in zip(failed, errors, strict=True):
            if fault := faults.get(error.rpartition(": ")[2]):
                answers[path] = fault.encode()
    return answers


def _recorded_as(seen: ContainerMount) -> str:
    return f"proc/{seen.pid}/mount-{seen.mount.device.replace(':', '-')}"


class _Question(NamedTuple):
    seen: ContainerMount
    path: str  # on the node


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
        self._asked_at: dict[MountKey, float] = {}  # the workers write these three
        self._answers: dict[MountKey, bytes] = {}
        self._silent_since: dict[str, float] = {}  # by an NFS filesystem's device: no call has ended in time since then
        self._was_writable: set[str] = set()
        self._dead_since: dict[MountKey, float] = {}

    def read(
        self, cgroups: CgroupReader, node: NodeMounts, pods: Mapping[str, PodCgroups], now: float, patience: float
    ) -> dict[str, MountsReading]:
        """By the pod's UID. A server has `patience` seconds to answer."""
        tree = cgroups.tree
        self._tables = {uid: table for uid, pod in pods.items() if (table := self._table(cgroups, pod)) is not None}
        used = {uid: self._used_by(uid, node) for uid in pods}
        self._ask(tree, node, used, now)
        verdicts: dict[MountKey, bytes | None] = {}
        busy_fuse = set()
        found = {}
        for uid, mounts in used.items():
            dead = []
            is_checked = node.is_read and uid in self._tables
            for seen in mounts:
                key = mount_key(seen.mount)
                if key not in verdicts:
                    verdicts[key] = self._verdict(tree, node, seen, now, patience)
                    if fuse.waiting_requests(tree, _bare(seen.mount)):
                        busy_fuse.add(key)
                if fault := _FAULTS.get(verdicts[key]):
                    since = self._dead_since.setdefault(key, self._silent_since.get(seen.mount.device, now))
                    path = seen.mount.path if seen.pid else None
                    dead.append(DeadMount(node.describe(uid, seen.mount, path), fault, since))
                is_checked &= verdicts[key] is not None
            # A driver can mount a dead volume anew, and that can propagate into the running containers.
            if dead:
                self._tables.pop(uid, None)
            found[uid] = MountsReading(
                dead, is_checked, bool(mounts), any(mount_key(s.mount) in busy_fuse for s in mounts)
            )
        self._forget_all_but(verdicts)
        return found

    def _forget_all_but(self, verdicts: Mapping[MountKey, bytes | None]) -> None:
        self._dead_since = {key: at for key, at in self._dead_since.items() if verdicts.get(key) in _FAULTS}
        self._was_writable &= {device for device, _, _ in verdicts}
        for key in self._asked_at.copy().keys() - verdicts.keys():
            del self._asked_at[key]
        for key in self._answers.copy().keys() - verdicts.keys():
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
            mount_key(seen.mount): seen
            for seen in (table.mounts if table else ())
            if not seen.is_nested or seen.mount.device in own_devices
        }
        in_containers = {device for device, _, _ in used}
        used |= {mount_key(m): ContainerMount(m, 0, False) for m in volumes if m.device not in in_containers}
        return [seen for seen in used.values() if seen.mount.device not in node.own_disks][:MAX_MOUNTS_PER_POD]

    def _ask(self, tree: Tree, node: NodeMounts, used: Mapping[str, list[ContainerMount]], now: float) -> None:
        """One child for each NFS filesystem, and one for all of XFS. A volume that no container has is about to be
        unmounted, or was just mounted, so it is left alone."""
        due: dict[str, dict[MountKey, _Question]] = {}
        for uid, mounts in used.items():
            for seen in mounts:
                if not (seen.pid and seen.mount.type in _CALLED and self._is_due(tree, seen.mount, now)):
                    continue
                if on_node := node.counterpart(uid, seen.mount):
                    batch = seen.mount.device if seen.mount.type in _NFS else "xfs"
                    due.setdefault(batch, {}).setdefault(mount_key(seen.mount), _Question(seen, on_node.path))
        for device in self._silent_since.copy().keys() - due.keys():
            self._silent_since.pop(device, None)
        jobs = {}
        for batch, questions in due.items():
            oldest_first = sorted(questions, key=lambda key: self._asked_at.get(key, 0))
            # A server that is only slow must not look silent because it has many mounts.
            limit = 1 if batch in self._silent_since else _MAX_PATHS_PER_CALL
            jobs[batch] = partial(self._ask_batch, tree, [questions[key] for key in oldest_first[:limit]], now)
        self._pool.run(jobs, _ANSWER_SECONDS)

    def _is_due(self, tree: Tree, mount: Mount, now: float) -> bool:
        key = mount_key(mount)
        if not tree.is_live or mount.device in self._silent_since or self._answers.get(key) in _FAULTS:
            return True
        return key not in self._asked_at or now - self._asked_at[key] >= _ASK_EVERY_SECONDS

    def _ask_batch(self, tree: Tree, questions: list[_Question], now: float) -> None:
        """On a worker's thread."""
        first = questions[0].seen.mount
        is_nfs = first.type in _NFS
        root = node_root(tree.prefix).rstrip("/")
        if is_nfs:
            self._silent_since.setdefault(first.device, now)
        answers = _call([root + question.path for question in questions], is_nfs) if tree.is_live else {}
        if answers is None:
            return
        for seen, path in questions:
            key = mount_key(seen.mount)
            answer = tree.measure(_recorded_as(seen), partial(answers.get, root + path))
            if answer is None and not tree.is_live:  # a capture does not ask in every sample
                continue
            self._asked_at[key] = now
            if answer:
                self._answers[key] = answer
            else:
                self._answers.pop(key, None)
        self._silent_since.pop(first.device, None)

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
        answer = self._answers.get(mount_key(mount))
        if mount.type in _DISK and node.filesystem_options.get(mount.device) == {b"-"}:  # a recording leaves them out
            return answer if answer in _FAULTS else None
        if mount.type not in _CALLED:
            return None if mount.type in _UNCHECKED else _OK
        if (silent_since := self._silent_since.get(mount.device)) is not None:
            if now - silent_since >= patience:
                return MountFault.UNANSWERED.encode()
            return answer if answer in _FAULTS else None
        is_old = now - self._asked_at.get(mount_key(mount), now) > 3 * _ASK_EVERY_SECONDS
        return None if is_old else answer

    def _fault_in_options(self, tree: Tree, node: NodeMounts, mount: Mount) -> MountFault | None:
        options = node.filesystem_options.get(mount.device, set())
        if b"rw" in options:
            self._was_writable.add(mount.device)
        return fault_in_options(tree, mount, options, mount.device in self._was_writable)


def fault_in_options(tree: Tree, mount: Mount, options: set[bytes], was_writable: bool) -> MountFault | None:
    """After errors the filesystem is read-only, while its mounts still say rw. Recent ext4 has flags instead.

    Stable kernels such as 6.1.176 show neither, so there the time of ext4's last error tells.
    """
    if b"shutdown" in options:
        return MountFault.SHUT_DOWN
    if b"emergency_ro" in options:
        return MountFault.READ_ONLY
    if b"rw" in options:
        if _has_aborted_its_journal(tree, mount, options):
            return MountFault.READ_ONLY
    elif b"ro" in options and (was_writable or _ext4_with_errors(tree, mount)):
        return MountFault.READ_ONLY
    return None


def shut_down_xfs(tree: Tree, paths: list[str]) -> set[str]:
    """Those of the node's XFS mount points whose filesystem has shut down."""
    root = node_root(tree.prefix).rstrip("/")
    answers = _call([root + path for path in paths], is_nfs=False) if paths and tree.is_live else None
    return {path for path in paths if answers and answers.get(root + path) in _FAULTS}


def _ext4_with_errors(tree: Tree, mount: Mount) -> str | None:
    """Its folder in sysfs. The device's uevent file has a line such as `DEVNAME=dm-0`."""
    if not mount.type.startswith("ext"):
        return None
    name = re.search(rb"(?m)^DEVNAME=([\w-]+)$", tree.read(f"sys/dev/block/{mount.device}/uevent") or b"")
    folder = name and f"sys/fs/ext4/{name[1].decode()}"
    return folder if folder and parse.number(tree.read(f"{folder}/errors_count")) else None


def _has_aborted_its_journal(tree: Tree, mount: Mount, options: set[bytes]) -> bool:
    """The count of errors stays until an fsck, so the last must be younger than the mount, which began the journal's thread."""
    if (folder := _ext4_with_errors(tree, mount)) is None:
        return False
    found_it_aborted = (tree.read(f"{folder}/last_error_func") or b"").strip() == b"ext4_journal_check_start"
    if not (b"errors=remount-ro" in options or found_it_aborted):
        return False
    journal = parse.stat(tree.read(f"proc/{parse.number(tree.read(f'{folder}/journal_task'))}/stat"), tree.page_size)
    boot_time = parse.boot_time(tree.read("proc/stat", whole=True))
    error_at = parse.number(tree.read(f"{folder}/last_error_time"))
    if journal is None or boot_time is None or error_at is None:
        return False
    return error_at > boot_time + journal.start_ticks / TICKS_PER_SECOND
