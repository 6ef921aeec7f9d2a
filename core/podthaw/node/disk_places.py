"""Finds where a pod, or the node apart from its pods, takes up the node's disks, and which process writes there.

Only the node's own disks are walked, through the node's mounts. An open file gets a stat only once the mount table has
shown that it lies on one of them, so no call goes to a server that may be dead.
"""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.masking import mask
from podthaw.node import mount_paths, parse
from podthaw.node.disk_walk import Size, folder_size
from podthaw.node.kubelet_config import KubeletConfig
from podthaw.node.threads import unit_in
from podthaw.node.tree import Tree, node_root
from podthaw.text import as_text
from podthaw.usage.disks import Kind, Place, Writer, is_within
from podthaw.usage.samples import Mount

# A statfs of these is answered by the kernel itself.
LOCAL_TYPES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs")
_IMAGE_FOLDERS = ("/var/lib/rancher/k3s/agent/containerd", "/var/lib/containerd", "/var/lib/containers")
_NODE_FOLDERS = ("/var/log", "/tmp", "/var/tmp", "/var/crash", "/var/lib/systemd", "/var/cache", "/root", "/home")
#   612 25 0:52 / /run/containerd/…/rootfs rw,relatime shared:301 - overlay overlay rw,lowerdir=…,upperdir=/var/lib/…/fs,…
_UPPER = re.compile(rb",upperdir=(/[^,\s]+)")
# In /proc/PID/fdinfo/N:   flags:	0102001\nmnt_id:	612
_FDINFO = re.compile(rb"flags:\s+([0-7]+)\nmnt_id:\s+(\d+)")
_NOT_ON_DISK = ("/dev/", "/proc/", "/sys/", "/memfd:")
_MAX_MOUNTS = 5000
_MAX_DESCRIPTORS = 4096  # of one process
_MAX_OPEN_FILES = 1000  # of one owner, and as many again of the large ones
_MAX_FOLDERS = 64  # of one kind in one pod
_MAX_FILES = 8  # that become places of their own
_NOTABLE_BYTES = 1 << 20
_WALK_SECONDS = 3
_SCAN_SECONDS = 3


class MountLine(NamedTuple):
    id: int
    mount: Mount
    is_writable: bool
    upper_dir: str | None


def _mount_lines(tree: Tree, pid: int) -> Iterator[MountLine]:
    for _, line in zip(range(_MAX_MOUNTS), tree.lines(f"proc/{pid}/mountinfo"), strict=False):
        for mount in parse.mountinfo(line) or ():
            fields = line.split()
            upper = _UPPER.search(line) if mount.type == "overlay" else None
            yield MountLine(int(fields[0]), mount, fields[5].startswith(b"rw"), upper and os.fsdecode(upper[1]))


def _resolve(root: str, path: str, links_left: int = 8) -> str:
    """Follows the node's own symlinks, such as a /var/lib/kubelet that was moved. The kernel would start at our root."""
    done = ""
    for name in filter(None, os.path.normpath(path).split("/")):
        done += f"/{name}"
        with suppress(OSError):
            target = os.readlink(root + done[1:])
            if links_left:
                done = _resolve(root, os.path.join(os.path.dirname(done), target), links_left - 1)
    return done or "/"


class DiskMap:
    """The node's mounts at one moment, and which of them hold the kubelet's files, the logs and the images."""

    def __init__(self, tree: Tree, config: KubeletConfig) -> None:
        self.root = root = node_root(tree.prefix)
        lines = list(_mount_lines(tree, 1))
        self.mounts = {line.mount.path: line.mount for line in lines}
        self._upper_dirs = {line.mount.device: line.upper_dir for line in lines if line.upper_dir}
        self.kubelet_dir = _resolve(root, config.root_dir)
        self.logs_dir = _resolve(root, config.logs_dir)
        layers = (line.upper_dir for line in lines if line.upper_dir and mount_paths.is_rootfs(line.mount.path))
        # Two levels up is the folder of all layers, which outlasts any one container.
        folders = [os.path.dirname(os.path.dirname(layer)) for layer in layers][-1:]
        folders += [folder for folder in _IMAGE_FOLDERS if os.path.lexists(root + folder[1:])]
        self.images_dir = _resolve(root, folders[0]) if folders else self.kubelet_dir
        self.nodefs = self.mount_of(self.kubelet_dir)
        self.imagefs = self.mount_of(self.images_dir)
        writable = {line.mount.device for line in lines if line.is_writable and line.mount.type in LOCAL_TYPES}
        others = filter(None, map(self.mount_of, ("/", "/var/log", self.logs_dir)))
        self.disks: dict[str, Mount] = {}  # by device
        for mount in (self.nodefs, self.imagefs, *(other for other in others if other.device in writable)):
            if mount:
                self.disks.setdefault(mount.device, mount)
        # By pod: those with a filesystem of their own, by name. One that is not local gets no statvfs, and is unchecked.
        self.volumes: dict[str, list[tuple[str, Mount]]] = {}
        self._by_device: dict[str, list[Mount]] = {}
        for _, mount, is_writable, _ in lines:
            if volume := mount_paths.pod_volume(mount.path):
                if is_writable and mount.type not in _IN_MEMORY and mount.device not in self.disks:
                    self.volumes.setdefault(volume.pod_uid, []).append((volume.name, mount))
            elif not mount_paths.is_sub_path(mount.path) and (mount.type in LOCAL_TYPES or mount.device in self.disks):
                self._by_device.setdefault(mount.device, []).append(mount)

    def mount_of(self, path: str) -> Mount | None:
        while path not in self.mounts and path != "/":
            path = os.path.dirname(path)
        return self.mounts.get(path)

    def own_device(self, path: str) -> str | None:
        """None unless the path is on one of the node's own disks."""
        mount = self.mount_of(path)
        return mount.device if mount and mount.device in self.disks else None

    def path_on_node(self, mount: Mount) -> str | None:
        """Of a container's mount. Only the node's table is trusted for a layer, since a pod can make mounts of its own."""
        if upper_dir := self._upper_dirs.get(mount.device):
            return _resolve(self.root, upper_dir)
        found = [own for own in self._by_device.get(mount.device, ()) if is_within(mount.root, own.root)]
        own = max(found, key=lambda one: (len(one.root), -len(one.path)), default=None)
        if own is None:
            return None
        return os.path.normpath(os.path.join(own.path, os.path.relpath(mount.root, own.root)))

    def is_managed(self, path: str) -> bool:
        """Whether it is in a folder of the kubelet's or the runtime's."""
        folders = (self.kubelet_dir, self.logs_dir, self.images_dir, *_IMAGE_FOLDERS, "/run")
        return any(is_within(path, folder) for folder in folders)

    def holds_the_nodes_files(self, path: str) -> bool:
        return any(is_within(folder, path) for folder in (self.kubelet_dir, self.logs_dir, self.images_dir))


class _OpenFile(NamedTuple):
    pid: int
    name: str  # as the process sees it
    path: str  # on the node
    device: str
    bytes: int
    is_deleted: bool
    is_written: bool


class _Written(NamedTuple):
    """In bytes, from /proc/PID/io."""

    anywhere: int  # to sockets too, and to the pipe that ends in the container's log
    to_disk: int


class Activity(NamedTuple):
    """What the next measurement of the same owner is compared with, to tell who writes."""

    file_bytes: Mapping[tuple[str, int], int] = {}  # by device and inode
    written: Mapping[int, _Written] = {}  # by PID
    place_bytes: Mapping[str, int] = {}  # by path


class Measurement(NamedTuple):
    places: list[Place]
    activity: Activity
    has_layers: bool  # each container's writable layer was found
    has_all_files: bool  # each process's open files were seen
    other_disks: list[tuple[str, Mount]]  # the hostPaths with a filesystem of their own, by their path in the pod
    is_pulling: bool


class Surveyor:
    """Measures one owner: a pod, or the node apart from its pods. Any call can hang."""

    def __init__(self, tree: Tree, disks: DiskMap, uid: str | None, max_entries: int) -> None:
        self._tree = tree
        self._disks = disks
        self._uid = uid
        self._max_entries = max_entries
        self._places: dict[str, Place] = {}  # by path
        self._files: dict[tuple[str, int], _OpenFile] = {}
        self._written: dict[int, _Written] = {}
        self._container_of: dict[int, str] = {}
        self._tables: dict[str, dict[int, MountLine]] = {}  # by mount namespace
        self._other_disks: dict[str, tuple[str, Mount]] = {}
        self._has_layers = self._has_all_files = True
        self._deadline = time.monotonic() + 2 * _WALK_SECONDS

    def pod(self, containers: Mapping[str, list[int]], log_folder: str | None, before: Activity) -> Measurement:
        """`containers` has the PIDs by the container's name."""
        disks = self._disks
        self._container_of = {pid: name for name, pids in containers.items() for pid in pids}
        self._scan(self._container_of)
        if log_folder:
            self._add_each(Kind.LOG, f"{disks.logs_dir}/{log_folder}")
        self._add_each(Kind.EMPTY_DIR, f"{disks.kubelet_dir}/pods/{self._uid}/volumes/kubernetes.io~empty-dir")
        for name, pids in containers.items():
            self._add_mounts(name, next(filter(None, map(self._table, pids)), {}).values())
        return self._result(before)

    def node(self, pids: Iterable[int], pod_folders: Iterable[str], before: Activity) -> Measurement:
        self._scan(pids)
        skipped = frozenset((*pod_folders, self._disks.logs_dir, self._disks.kubelet_dir))
        for folder in _NODE_FOLDERS:
            self._add(Kind.FOLDER, folder, folder, skipped)
        return self._result(before)

    def _add(self, kind: Kind, name: str, path: str, skipped: frozenset[str] = frozenset()) -> None:
        disks = self._disks
        if path in self._places or (device := disks.own_device(path)) is None:
            return
        # A large folder must leave time for the small ones after it.
        seconds = max(0.1, min(_WALK_SECONDS, self._deadline - time.monotonic()))
        not_entered = skipped.union(disks.mounts) if skipped else disks.mounts
        size: Size | None = folder_size(disks.root, path, not_entered, self._max_entries, seconds)
        if size:
            self._places[path] = Place(kind, _shown(name), device, *size[:2], self._uid, path, size.is_partial)

    def _add_each(self, kind: Kind, folder: str) -> None:
        with suppress(OSError):
            for name in sorted(os.listdir(self._disks.root + folder[1:]))[:_MAX_FOLDERS]:
                self._add(kind, name, f"{folder}/{name}")

    def _add_mounts(self, container: str, table: Iterable[MountLine]) -> None:
        disks = self._disks
        has_layer = False
        lines = [line for line in table if line.mount.path == "/" or line.is_writable]
        for _, mount, _, upper_dir in lines[: 4 * _MAX_FOLDERS]:
            if (path := disks.path_on_node(mount)) is None:
                continue
            if upper_dir and mount.path == "/":
                has_layer = True
                self._add(Kind.LAYER, container, path)
            elif upper_dir or disks.is_managed(path) or disks.holds_the_nodes_files(path):
                continue
            elif any(
                mount.path != other.mount.path != "/" and is_within(mount.path, other.mount.path) for other in lines
            ):
                continue  # as are all of the node's mounts in a pod that mounts the node's root
            elif mount.device in disks.disks:
                self._add(Kind.VOLUME, mount.path, path)
            elif on_node := disks.mount_of(path):
                self._other_disks[mount.device] = (f"at {_shown(mount.path)}", on_node)
        self._has_layers &= has_layer

    def _table(self, pid: int) -> dict[int, MountLine]:
        try:
            namespace = os.readlink(f"{self._tree.prefix}proc/{pid}/ns/mnt")
        except OSError:
            return {}
        if not self._tables.get(namespace):
            if sum(map(len, self._tables.values())) > _MAX_MOUNTS:  # each process can have a namespace of its own
                self._tables.clear()
            self._tables[namespace] = {line.id: line for line in _mount_lines(self._tree, pid)}
        return self._tables[namespace]

    def _scan(self, pids: Iterable[int]) -> None:
        tree = self._tree
        deadline = time.monotonic() + _SCAN_SECONDS
        for pid in pids:
            if self._uid and (io := tree.read(f"proc/{pid}/io")):
                self._written[pid] = _Written(parse.keyed(io, b"wchar:") or 0, parse.keyed(io, b"write_bytes:") or 0)
            names = tree.first_names(f"proc/{pid}/fd", _MAX_DESCRIPTORS)
            self._has_all_files &= len(names) < _MAX_DESCRIPTORS
            for name in names:
                if time.monotonic() > deadline:
                    self._has_all_files = False
                    return
                try:
                    self._add_open_file(pid, name)
                except PermissionError:
                    self._has_all_files = False
                except OSError:
                    continue

    def _add_open_file(self, pid: int, descriptor: str) -> None:
        link = f"{self._tree.prefix}proc/{pid}/fd/{descriptor}"
        target = os.readlink(link)
        if not target.startswith("/") or target.startswith(_NOT_ON_DISK):
            return
        if (info := _FDINFO.search(self._tree.read(f"proc/{pid}/fdinfo/{descriptor}") or b"")) is None:
            return
        is_written = int(info[1], 8) & os.O_ACCMODE != os.O_RDONLY
        name = target.removesuffix(" (deleted)")
        if (name == target and not is_written) or (line := self._table(pid).get(int(info[2]))) is None:
            return
        folder = self._disks.path_on_node(line.mount)
        if folder is None or (device := self._disks.own_device(folder)) is None:
            return
        status = os.stat(link)
        known = self._files.get((device, status.st_ino))
        if not stat.S_ISREG(status.st_mode) or (known and known.is_written):
            return
        size, is_deleted = status.st_blocks * 512, status.st_nlink == 0
        if len(self._files) >= _MAX_OPEN_FILES * (2 if size >= _NOTABLE_BYTES else 1):
            self._has_all_files &= not is_deleted
            return
        path = os.path.normpath(os.path.join(folder, os.path.relpath(name, line.mount.path)))
        self._files[device, status.st_ino] = _OpenFile(pid, name, path, device, size, is_deleted, is_written)

    def _writer(self, pid: int) -> Writer | None:
        process = parse.stat(self._tree.read(f"proc/{pid}/stat"), self._tree.page_size)
        unit = None if self._uid else unit_in(self._tree.read(f"proc/{pid}/cgroup") or b"")
        return Writer(pid, as_text(process.command), unit) if process else None

    def _writer_in(self, place: Place, before: Activity) -> Writer | None:
        """Whose open files grew there. For a log, or files that are closed at once, the only process that wrote enough."""
        gained = place.bytes - before.place_bytes.get(place.path, place.bytes)
        by_pid: dict[int, int] = {}
        for key, file in self._files.items():
            if file.is_written and not file.is_deleted and is_within(file.path, place.path):
                by_pid[file.pid] = by_pid.get(file.pid, 0) + file.bytes - before.file_bytes.get(key, file.bytes)
        if by_pid and max(by_pid.values()) > max(0, gained / 3):
            return self._writer(max(by_pid, key=by_pid.__getitem__))
        in_any_container = place.kind in (Kind.EMPTY_DIR, Kind.VOLUME)
        pids = [pid for pid in self._written if in_any_container or self._container_of[pid] == place.name]
        busy = []
        for pid in pids:
            now = self._written[pid]
            then = before.written.get(pid, now)
            wrote = now.anywhere - then.anywhere if place.kind == Kind.LOG else now.to_disk - then.to_disk
            if wrote >= gained / 2:
                busy.append(pid)
        if gained > 0 and len(busy) == 1:
            return self._writer(busy[0])
        return self._writer(pids[0]) if len(pids) == 1 and place.kind != Kind.VOLUME else None

    def _file_places(self) -> Iterator[Place]:
        """A process's deleted files are one place, which is named after the largest."""
        deleted: dict[tuple[int, str], list[_OpenFile]] = {}
        others = []
        for file in sorted(self._files.values(), key=lambda file: -file.bytes):
            if file.is_deleted:
                deleted.setdefault((file.pid, file.device), []).append(file)
            elif file.is_written and file.bytes >= _NOTABLE_BYTES and not self._disks.is_managed(file.path):
                # A folder that was cut off shows no growth, while a file in it can.
                whole = (path for path, place in self._places.items() if not place.is_partial)
                if not any(is_within(file.path, path) for path in whole):
                    others.append([file])
        for kind, groups in ((Kind.DELETED, list(deleted.values())), (Kind.FILE, others[:_MAX_FILES])):
            for files in groups[:_MAX_FOLDERS]:
                first = files[0]
                is_a_pods = any(is_within(first.path, f) for f in (self._disks.logs_dir, self._disks.kubelet_dir))
                is_foreign = self._uid is not None and is_a_pods and self._uid not in first.path
                name = "of another pod" if is_foreign else _shown(first.name)
                path = _shown(first.path) if kind == Kind.FILE else ""
                size = sum(file.bytes for file in files)
                yield Place(kind, name, first.device, size, len(files), self._uid, path, False, self._writer(first.pid))

    def _result(self, before: Activity) -> Measurement:
        places = [replace(place, writer=self._writer_in(place, before)) for place in self._places.values()]
        activity = Activity(
            {key: file.bytes for key, file in self._files.items()},
            self._written,
            {path: place.bytes for path, place in self._places.items()},
        )
        is_pulling = any(
            file.is_written and ("/ingest/" in file.path or is_within(file.path, self._disks.images_dir))
            for file in self._files.values()
            if not self._uid and not file.path.endswith((".db", ".lock"))
        )
        return Measurement(
            [*places, *self._file_places()],
            activity,
            self._has_layers,
            self._has_all_files,
            list(self._other_disks.values()),
            is_pulling,
        )


def _shown(name: str) -> str:
    return as_text(mask(parse.path_text(name), 120))
