"""The rule for a task that waits in the kernel for a filesystem or a device, and for what it waits.

A terminating pod's cause BlockedIO and a running pod's condition Hung both rest on it. They differ in what they advise.
"""

import re
from typing import NamedTuple

from podthaw.api.stuck import MountEvidence, TaskEvidence
from podthaw.bundle.case import Case
from podthaw.node import mount_paths
from podthaw.node.waits import WaitKind, awaits_its_namespace, in_the_refrigerator, starved_of_memory, wait_of


def _wait_by_module(case: Case, task: TaskEvidence) -> WaitKind | None:
    """A filesystem with no row in WAITS is known by its module, or where it is built in, by its functions' prefix."""
    for mount in case.evidence.mounts if case.evidence else ():
        kind = mount.type
        if kind in task.modules or any(frame.startswith(f"{kind}_") for frame in task.stack):
            name = kind.capitalize() if len(kind) > 5 else kind.upper()
            return WaitKind(name, re.compile(re.escape(kind)), (kind,), f"the {name} filesystem")
    return None


def known_wait(case: Case, task: TaskEvidence) -> WaitKind | None:
    """What the task waits for. Any filesystem can wait for a page, so that means a disk only if the filesystem is on one."""
    by_stack = wait_of(task.wchan, task.stack)
    by_module = _wait_by_module(case, task)
    if by_stack and by_stack.blocker == "BlockDevice" and by_module:
        is_on_a_disk = by_module.filesystems[0].startswith(by_stack.filesystems)
        return by_stack if is_on_a_disk else by_module
    return by_stack or by_module


def _is_blocked(case: Case, task: TaskEvidence) -> bool:
    wait = known_wait(case, task)
    if not task.steady or task.state in "ZXtT" or awaits_its_namespace(task.wchan, task.stack):
        return False
    if wait and wait.spins:
        return task.state != "S" or bool(task.kill_pending)
    # A task that ran in between is doing ordinary I/O, unless it keeps retrying while it should be dying.
    if task.ran and not task.kill_pending:
        return False
    if wait:
        return task.state == "D" or (task.state == "S" and wait.blocker != "BlockDevice")
    frozen = case.held_by_freezer(task) or in_the_refrigerator(task.wchan, task.stack)
    dumping = task.core_dumping or any(other.core_dumping for other in case.tasks if other.pid == task.pid)
    return task.state == "D" and not (dumping or frozen or starved_of_memory(task.wchan, task.stack))


def _suspect_mounts(mounts: list[MountEvidence], wait: WaitKind) -> list[MountEvidence]:
    """The pod's mounts of the type that the task waits for, one for each device."""
    fitting = {m.device: m for m in reversed(mounts) if wait.filesystems and m.type.startswith(wait.filesystems)}
    # Every pod sees the node's own disk through /etc/hosts; were that blocked, the node would be too.
    found = [mount for mount in reversed(fitting.values()) if mount.path not in mount_paths.NODE_FOLDERS]
    return [mount for mount in found if not mount.node_disk] or found


class Blockage(NamedTuple):
    """The tasks that are in one kind of wait, and what they can be waiting for."""

    wait: WaitKind | None  # None if the wait is of no known kind
    tasks: list[TaskEvidence]
    mounts: list[MountEvidence]
    suspended: list[str]  # the suspended devices that explain the wait
    is_seen_below: bool = False  # they lie below one of the pod's filesystems, and are not merely on its node

    @property
    def function(self) -> str:
        first = self.tasks[0]
        return first.wchan or next(iter(first.stack), "an unknown function")

    @property
    def waiting_for(self) -> str:
        """Such as "an NFS server"."""
        if self.suspended:
            return f"the suspended block device {' or '.join(self.suspended)}"
        if self.mounts and all(mount.type == "virtiofs" for mount in self.mounts):
            return "a virtiofs server"
        return self.wait.waiting_for if self.wait else "the kernel"

    @property
    def server(self) -> str | None:
        """The one server of all its mounts. A CSI driver's tunnel on loopback does not count."""
        servers = {None if mount_paths.is_tunnel(mount) else mount_paths.server_of(mount) for mount in self.mounts}
        return servers.pop() if len(servers) == 1 else None


def blockage_of(case: Case) -> Blockage | None:
    blocked = [task for task in case.tasks if _is_blocked(case, task)]
    if not blocked or (evidence := case.evidence) is None:
        return None
    wait = next(filter(None, (known_wait(case, task) for task in blocked)), None)
    blocked = [task for task in blocked if known_wait(case, task) == wait]
    if wait is None:
        return Blockage(None, blocked, [], [])
    # A FUSE connection with no waiting request is not the one that hangs.
    idle = {entry.device for entry in evidence.sharing if entry.waiting_requests == 0}
    mounts = [mount for mount in _suspect_mounts(evidence.mounts, wait) if mount.device not in idle]
    shared = {entry.device for entry in evidence.sharing}
    below = [
        name
        for name in evidence.suspended_devices
        if name in shared or any(mount.source.endswith(f"/{name}") for mount in mounts)
    ]
    # Suspending a device freezes its filesystem too, and resuming it undoes both.
    if wait.blocker == "BlockDevice" or (wait.blocker == "FrozenFilesystem" and below):
        return Blockage(wait, blocked, mounts, below or evidence.suspended_devices, is_seen_below=bool(below))
    return Blockage(wait, blocked, mounts, [])
