"""Reads what the threads that `hangs` has found are waiting for: their stacks, mounts, devices and FUSE server.

A stack or a mount table can take a lock that a hung task holds, so a pool reads them.
"""

import os
import re
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.evidence import Sharing
from podthaw.api.stuck import Evidence, TaskEvidence
from podthaw.node import fuse, parse
from podthaw.node.mount_tables import ContainerMount, NodeMounts, mounts_of_process
from podthaw.node.mounts import devices_on, suspended_devices
from podthaw.node.pool import DeadlinePool
from podthaw.node.threads import read_status, read_waits
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.hangs import FuseServer, Hang, PodMount
from podthaw.usage.processes import is_runtime_init
from podthaw.usage.samples import TaskSample

_DETAILS_SECONDS = 2
_FUSE_SEARCH_SECONDS = 300
# The system calls whose first argument is the descriptor that they wait for, as a stack names them.
_ON_A_DESCRIPTOR = re.compile(
    r"(?:ksys|__\w+?_sys)_(?:p?(?:read|write)(?:64|v2?)?|f(?:data)?sync|fallocate|ftruncate|getdents64|syncfs)$"
)


class ThreadDetails(NamedTuple):
    task: TaskSample  # with its stack
    mounts: list[ContainerMount]  # those that it can be waiting for


def _open_file(tree: Tree, task: TaskSample) -> str | None:
    """The file that the thread waits for. `syscall` has the call's number and arguments: `74 0x3 0x0 0x1 …`."""
    if not (tree.is_live and any(map(_ON_A_DESCRIPTOR.match, task.stack))):
        return None
    call = re.match(rb"\d+ 0x([0-9a-f]{1,8}) ", tree.glance(f"proc/{task.pid}/task/{task.tid}/syscall") or b"")
    try:
        return call and parse.path_text(os.readlink(f"{tree.prefix}proc/{task.pid}/fd/{int(call[1], 16)}"))
    except OSError:
        return None


def _read_details(tree: Tree, tasks: list[TaskSample]) -> list[ThreadDetails]:
    """Of threads of one process. These reads can hang."""
    tasks = [replace(task) for task in tasks]
    mounts = mounts_of_process(tree, tasks[0].pid, tasks[0].tid) or []
    details = []
    for task, (_, _, stack) in zip(tasks, read_waits(tree, tasks), strict=True):
        task.stack = stack
        possible = mounts
        if (path := _open_file(tree, task)) and path.startswith("/"):
            above = [seen for seen in mounts if f"{path}/".startswith(f"{seen.mount.path.rstrip('/')}/")]
            possible = sorted(above, key=lambda seen: len(seen.mount.path))[-1:]
        details.append(ThreadDetails(task, possible))
    return details


def _suspended_below(tree: Tree, mounts: list[PodMount]) -> list[str]:
    """Any other suspended device is not to blame, and its name can be another tenant's."""
    devices = {mount.on_node.device for mount in mounts}
    names = {mount.on_node.source.rpartition("/")[2] for mount in mounts}
    return [name for name in suspended_devices(tree) if name in names or devices & devices_on(tree, name)][:8]


def _as_evidence(task: TaskSample) -> TaskEvidence:
    return TaskEvidence(
        task.pid,
        task.tid,
        clip(task.status.command, 64),
        task.status.state,
        task.wchan,
        list(task.stack),
        steady=True,
        ran=False,
        core_dumping=task.status.core_dumping,
        modules=list(task.modules[:8]),
    )


def _pod_mounts(node: NodeMounts, uid: str, details: list[ThreadDetails]) -> list[PodMount]:
    """One for each filesystem. The runtime's init has the node's mounts, and no path in a container yet."""
    mounts: dict[str, PodMount] = {}
    for task, possible in details:
        if is_runtime_init(task.status.command):
            on_node = [*node.volumes_of(uid), *(seen.mount for seen in possible)]
            mounts = {mount.device: node.describe(uid, mount, None) for mount in reversed(on_node)} | mounts
        else:
            mounts = {s.mount.device: node.describe(uid, s.mount, s.mount.path) for s in reversed(possible)} | mounts
    return list(mounts.values())


class HangDetails:
    def __init__(self) -> None:
        self._pool = DeadlinePool(8)
        self._fuse_servers: dict[str, tuple[float, FuseServer | None]] = {}  # by device, with the time of the search

    def read(self, tree: Tree, tasks: list[TaskSample]) -> list[ThreadDetails]:
        """A thread whose stack cannot be read in time is still told, by its wchan."""
        by_pid: dict[int, list[TaskSample]] = {}
        for task in tasks:
            by_pid.setdefault(task.pid, []).append(task)
        jobs = {pid: partial(_read_details, tree, own) for pid, own in by_pid.items()}
        results = self._pool.run(jobs, _DETAILS_SECONDS) if tree.is_live else {pid: job() for pid, job in jobs.items()}
        return [
            found for pid, own in by_pid.items() for found in results.get(pid) or [ThreadDetails(t, []) for t in own]
        ]

    def describe(
        self,
        tree: Tree,
        node: NodeMounts,
        uid: str,
        details: list[ThreadDetails],
        since: float,
        is_brief: bool,
        now: float,
    ) -> Hang:
        mounts = _pod_mounts(node, uid, details)
        tasks = [found.task for found in details]
        suspended = _suspended_below(tree, mounts)
        sharing = [Sharing(m.on_node.device, None, fuse.waiting_requests(tree, m.on_node)) for m in mounts]
        sharing += [Sharing(name) for name in suspended]
        evidence = Evidence(
            "",
            complete=False,
            tasks=list(map(_as_evidence, tasks)),
            mounts=[mount.on_node for mount in mounts],
            suspended_devices=suspended,
            sharing=sharing,
        )
        leaders = {task.pid: read_status(tree, task.pid, task.pid) for task in tasks}
        return Hang(
            since,
            evidence,
            mounts,
            {task.tid: task.container_id for task in tasks},
            {pid: clip(status.command, 64) for pid, status in leaders.items() if status},
            None if is_brief else self._fuse_server(tree, evidence, now),
            is_brief,
        )

    def _fuse_server(self, tree: Tree, evidence: Evidence, now: float) -> FuseServer | None:
        """Of the one FUSE mount that has requests waiting. The search is dear, so its result is cached."""
        busy = {entry.device for entry in evidence.sharing if entry.waiting_requests}
        mounts = [mount for mount in evidence.mounts if mount.device in busy]
        if len(mounts) != 1:
            return None
        self._fuse_servers = {
            d: found for d, found in self._fuse_servers.items() if now - found[0] < _FUSE_SEARCH_SECONDS
        }
        if mounts[0].device not in self._fuse_servers:
            self._fuse_servers[mounts[0].device] = now, fuse.find_server(tree, mounts[0])
        _, server = self._fuse_servers[mounts[0].device]
        status = server and read_status(tree, server.pid, server.pid)
        return replace(server, state=status.state) if server and status else None
