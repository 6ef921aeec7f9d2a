"""Finds who uses a filesystem: the processes that keep a mount busy, and the pods that have it mounted.

Any access to a dead mount can hang, even a stat. So only mount tables and the targets of links under /proc are read, and
no link is followed. Mount tables are read with a limit, since in a user namespace a pod with no privileges can make its
own as long as it likes.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from podthaw.api.evidence import Holder
from podthaw.api.stuck import MountEvidence
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, CgroupSubtree, detect_layout, find_pods, list_pod
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import read_status, unit_or_pod_of
from podthaw.node.tree import LiveTree, Tree
from podthaw.text import clip
from podthaw.usage.samples import Mount

_MAX_MOUNTS = 10_000
_MAX_TABLE_BYTES = 4 << 20
_WIDEST_TEXT = 16  # a stray byte becomes four characters, of up to four bytes each
#   36 35 0:52 / /data rw,relatime shared:1 - fuse.s3fs s3fs rw
_DEVICE = re.compile(rb"\d+ \d+ (\d+:\d+) ")
# A lookup through any other filesystem can hang.
_LOCAL_FILESYSTEMS = {"overlay", "tmpfs", "devtmpfs", "ext4", "xfs", "btrfs"}

_HOLDERS_SECONDS = 4
_MAX_FILES = 20_000  # of one process
# A container's ID or a pod's UID, in a path such as /var/lib/kubelet/pods/0b5c2a1e-7f3d-4c8a-9e21-5d6f7a8b9c0d/volumes
_ID_OR_UID = re.compile(r"[0-9a-f]{64}|[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
# Separate pools, so that one search whose reads all hang cannot starve the other.
_holder_pool = DeadlinePool(8)
_sharing_pool = DeadlinePool(8)

_SHARING_SECONDS = 4
_TRIED_THREADS = 8  # of a cgroup, since one that is exiting has no mount table
#   /var/lib/kubelet/pods/UID/volumes/…, or …/volume-subpaths/…
_VOLUME = re.compile(r"/pods/([0-9a-f-]{32,36})/volume")
_BLOCK = "sys/devices/virtual/block"


def devices_seen_by(tree: Tree, pid: int) -> set[str]:
    """The devices in a process's mount table. Empty if the table cannot be read."""
    matches = map(_DEVICE.match, tree.lines(f"proc/{pid}/mountinfo"))
    return {parse.text(match[1]) for match in matches if match}


def pod_mounts(tree: Tree, path: str) -> list[Mount] | None:
    """None if the table cannot be read, or is too long."""
    lines = []
    size = 0
    for line in tree.lines(path):
        lines.append(line)
        size += len(line) if line.isascii() else _WIDEST_TEXT * len(line)
        if size > _MAX_TABLE_BYTES or len(lines) > _MAX_MOUNTS:
            return None
    return parse.mountinfo(b"".join(lines))


def can_be_reached(mount: Mount, table: list[Mount]) -> bool:
    """True if no other mount hides this one, and none on the way to it can hang."""
    on_the_way = [other for other in table if f"{mount.path}/".startswith(f"{other.path.rstrip('/')}/")]
    return on_the_way[-1] is mount and all(other.type in _LOCAL_FILESYSTEMS for other in on_the_way)


class MountHolderSearch(NamedTuple):
    holders: list[Holder]
    finished: bool  # every process was read


def _tail(path: str) -> str:
    """The path from the pod's UID or the container's ID on. A container can see the kubelet's folder anywhere."""
    own = _ID_OR_UID.search(path)
    return path[own.start() :] if own else path


def _paths(tree: LiveTree, pid: int) -> Iterator[tuple[str, str]]:
    """Each path that the process holds, after the way in which it holds it."""
    folder = f"{tree.prefix}proc/{pid}"
    links = [("WorkingDirectory", "cwd"), ("Root", "root"), ("Program", "exe")]
    links += [("OpenFile", f"fd/{number}") for number in tree.first_names(f"proc/{pid}/fd", _MAX_FILES)]
    for through, link in links:
        try:
            yield through, parse.path_text(os.readlink(f"{folder}/{link}"))
        except (FileNotFoundError, ProcessLookupError):
            continue
    #   7f2c4e600000-7f2c4e628000 r--p 00000000 00:34 1234    /data/index.db
    previous = b""
    for line in tree.lines(f"proc/{pid}/maps"):
        _, slash, path = line.removesuffix(b"\n").partition(b" /")
        if slash and path != previous:  # a file has several mappings in a row
            yield "Mapping", parse.text(b"/" + path)
        previous = path


def _holds(tree: LiveTree, pid: int, mounts: Mapping[str, MountEvidence]) -> list[Holder] | None:
    """The mounts that this process holds. None if we may not read its links."""
    found: dict[str, str] = {}
    try:
        for through, path in _paths(tree, pid):
            if _ID_OR_UID.search(path):
                found |= {tail: through for tail in mounts if tail not in found and f"{tail}/" in f"{path}/"}
    except PermissionError:
        return None
    if not found or (status := read_status(tree, pid, pid)) is None:
        return []
    # Anyone can make a folder of the same name, but not on the same device.
    devices = devices_seen_by(tree, pid)
    unit, uid = unit_or_pod_of(tree, pid)
    return [
        Holder(pid, clip(status.command, 64), mounts[tail].path, through, unit, uid)
        for tail, through in found.items()
        if mounts[tail].device in devices
    ]


class _SearchOrder:
    """On a starved node a search runs out of time.

    So the next starts with the known holders, and then with the PIDs it missed.
    """

    def __init__(self) -> None:
        self._holders: frozenset[int] = frozenset()
        self._places: dict[int, int] = {}  # the position of each missed PID

    def in_order(self, pids: Iterable[int]) -> list[int]:
        return sorted(pids, key=lambda pid: (pid not in self._holders, self._places.get(pid, math.inf), -pid))

    def note(self, holders: Iterable[int], missed: Iterable[int]) -> None:
        self._holders = frozenset(holders)
        self._places = {pid: place for place, pid in enumerate(missed)}


_search_order = _SearchOrder()


def find_holders(tree: LiveTree, mounts: list[MountEvidence], among: list[int] | None = None) -> MountHolderSearch:
    """The processes that keep these mounts busy, `among` these PIDs or else of the whole node."""
    by_tail = {_tail(mount.path): mount for mount in mounts}
    pids = among or _search_order.in_order(tree.pids())
    jobs = {(tree.prefix, pid): partial(_holds, tree, pid, by_tail) for pid in pids}
    results = _holder_pool.run(jobs, _HOLDERS_SECONDS)
    holders = [holder for key in sorted(results) for holder in results[key] or ()]
    if not among:
        _search_order.note((holder.pid for holder in holders), (key[1] for key in jobs if key not in results))
    return MountHolderSearch(holders, len(results) == len(jobs) and None not in results.values())


def _devices_of(tree: Tree, layout: CgroupLayout, uid: str, roots: list[CgroupSubtree]) -> set[str] | None:
    """The devices that one pod's containers have mounted. None unless all its cgroups were read."""
    pod = list_pod(tree, layout, uid, roots)
    reader = CgroupReader(tree, layout)
    devices: set[str] = set()
    for member in pod.members:
        if member.mount != roots[0].mount:
            continue
        tids = reader.threads(member.path) or reader.members(member.path)
        if tids is None and tree.is_dir(member.path):
            return None
        seen = (devices_seen_by(tree, tid) for tid in (tids or [])[:_TRIED_THREADS])
        devices |= next(filter(None, seen), set())
    return devices if pod.whole else None


def mounted_devices(tree: Tree, daemon_pids: Iterable[int] = ()) -> dict[str, set[str]] | None:
    """By pod UID, the devices of its containers' mounts and of its volumes, which count before it runs.

    None unless all were read. A device number stands for a superblock, whatever the path, source or subfolder of each
    mount. The kubelet can have a mount namespace of its own, so volumes are also looked for in the daemons' tables.
    """
    layout = detect_layout(tree)
    pods = find_pods(tree, layout)
    jobs = {(tree.prefix, uid): partial(_devices_of, tree, layout, uid, roots) for uid, roots in pods.roots.items()}
    results = _sharing_pool.run(jobs, _SHARING_SECONDS)
    found = {uid: devices for (_, uid), devices in results.items() if devices is not None}
    if pods.unreadable or len(found) < len(jobs):
        return None
    for pid in (1, *daemon_pids):
        table = parse.mountinfo(tree.read(f"proc/{pid}/mountinfo", whole=True))
        if table is None and pid == 1:
            return None
        for mount in table or ():
            if volume := _VOLUME.search(mount.path):
                found.setdefault(volume[1], set()).add(mount.device)
    return found


def descriptor_field(fdinfo: bytes | None, name: bytes) -> int | None:
    """One number from /proc/PID/fdinfo/N, whose lines are a name, a colon, a tab and a value."""
    return parse.keyed((fdinfo or b"").replace(b":\t", b" "), name)


def suspended_devices(tree: Tree) -> list[str]:
    """The names of the device-mapper devices that are suspended."""
    return [
        parse.text(tree.read(f"{_BLOCK}/{name}/dm/name") or name.encode()).strip()
        for name in tree.subdirs(_BLOCK) or ()
        if name.startswith("dm-") and parse.number(tree.read(f"{_BLOCK}/{name}/dm/suspended"))
    ]


def mapped_device(tree: Tree, name: str) -> str | None:
    """The folder of the device-mapper device with that name."""
    folders = (f"{_BLOCK}/{entry}" for entry in tree.names(_BLOCK) if entry.startswith("dm-"))
    return next((f for f in folders if parse.text(tree.read(f"{f}/dm/name") or b"").strip() == name), None)


def devices_on(tree: Tree, name: str) -> set[str]:
    """The major:minor of a device-mapper device, and of all that are stacked on it."""
    if (bottom := mapped_device(tree, name)) is None:
        return set()
    folders = [bottom]
    for folder in folders:
        folders += [above for entry in tree.names(f"{folder}/holders") if (above := f"{_BLOCK}/{entry}") not in folders]
    return {parse.text(number).strip() for folder in folders if (number := tree.read(f"{folder}/dev"))}
