"""Finds the pods that have a filesystem mounted. Only mount tables are read, so a dead mount holds nothing up."""

import re
from collections.abc import Iterable
from functools import partial

from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import Layout, Root, detect_layout, find_pods, list_pod
from podthaw.kernel.pod_mounts import devices_seen_by
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tree import Tree

_SECONDS = 4
_TRIED_THREADS = 8  # of a cgroup, since one that is exiting has no mount table
_VOLUME = re.compile(r"/pods/([0-9a-f-]{32,36})/volume")
_BLOCK = "sys/devices/virtual/block"
_pool = DeadlinePool(8)


def _devices_of(tree: Tree, layout: Layout, uid: str, roots: list[Root]) -> set[str] | None:
    pod, reader, devices = list_pod(tree, layout, uid, roots), CgroupReader(tree, layout), set[str]()
    for member in (member for member in pod.members if member.mount == roots[0].mount):
        tids = reader.threads(member.path) or reader.members(member.path)
        if tids is None and tree.is_dir(member.path):
            return None
        seen = (devices_seen_by(tree, tid) for tid in (tids or [])[:_TRIED_THREADS])
        devices |= next(filter(None, seen), set())
    return devices if pod.whole else None


def mounted_devices(tree: Tree, daemon_pids: Iterable[int] = ()) -> dict[str, set[str]] | None:
    """By pod UID: what its containers see, and its volumes, which count before it runs. None unless all were read.

    A device number stands for a superblock, whatever the path, source or subfolder of each mount. The kubelet can
    have a mount namespace of its own, so volumes are also looked for in the daemons' tables.
    """
    layout = detect_layout(tree)
    pods = find_pods(tree, layout)
    jobs = {(tree.prefix, uid): partial(_devices_of, tree, layout, uid, roots) for uid, roots in pods.roots.items()}
    found = {uid: devices for (_, uid), devices in _pool.run(jobs, _SECONDS).items() if devices is not None}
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


def mapped_device(tree: Tree, name: str) -> str | None:
    """The folder of the device-mapper device with that name."""
    folders = (f"{_BLOCK}/{entry}" for entry in tree.names(_BLOCK) if entry.startswith("dm-"))
    return next((f for f in folders if parse.text(tree.read(f"{f}/dm/name") or b"").strip() == name), None)


def devices_on(tree: Tree, name: str) -> set[str]:
    """The major:minor of a device-mapper device, and of all that are stacked on it."""
    folders = list(filter(None, [mapped_device(tree, name)]))
    for folder in folders:
        folders += [above for entry in tree.names(f"{folder}/holders") if (above := f"{_BLOCK}/{entry}") not in folders]
    return {parse.text(number).strip() for folder in folders if (number := tree.read(f"{folder}/dev"))}
