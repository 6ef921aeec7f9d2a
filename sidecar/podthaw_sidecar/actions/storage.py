"""The executors that act on mounts and block devices: AbortFuse, ResumeDevice, UnfreezeFilesystem and Unmount."""

import os
from contextlib import suppress

from podthaw.api.stuck import Evidence
from podthaw.node import parse
from podthaw.node.mount_paths import FUSE_CONNECTIONS
from podthaw.node.mounts import find_holders, mapped_device
from podthaw.node.scan import ProcessScan, read_helpers, scan_processes
from podthaw.node.tree import DeadlineTree, LiveTree, node_root, write_kernel_file
from podthaw.remedy.model import DeviceTarget, MountTarget, UnmountMethod, UnmountTarget
from podthaw.text import listing
from podthaw.usage.samples import Mount
from podthaw_sidecar.actions.children import system_call
from podthaw_sidecar.actions.executor import Impossible, Permit, RecordedAction, SingleStep
from podthaw_sidecar.actions.processes import signal_if

_DETACH_SECONDS = 5


def _mount_namespace_pids(evidence: Evidence) -> list[int]:
    """PID 1 and the node's daemons, since the kubelet and the runtime can have a mount namespace of their own."""
    return [1, *(daemon.pid for daemon in evidence.daemons)]


def _mount_table(tree: LiveTree, pid: int) -> list[Mount] | None:
    """The mounts as that process sees them. None if they cannot be read."""
    return parse.mountinfo(DeadlineTree(tree).read(f"proc/{pid}/mountinfo", whole=True))


def _is_mounted(tree: LiveTree, pid: int, path: str, device: str) -> bool:
    """True if that process sees this device as the topmost mount on the path."""
    table = _mount_table(tree, pid) or []
    topmost = next((mount for mount in reversed(table) if mount.path == path), None)
    return topmost is not None and topmost.device == device


class AbortFuse(SingleStep[MountTarget]):
    """Fails every request on one FUSE connection, which wakes the tasks that wait for its server."""

    leaves_a_trace = False

    def plan(self) -> str:
        return f"abort the FUSE connection of {self.target.path}"

    def act(self) -> str:
        connection = self.target.fuse_connection
        file = f"{node_root(self.tree.prefix)}{FUSE_CONNECTIONS}/{connection}/abort"
        if os.path.exists(file):
            write_kernel_file(file, b"1")
        else:
            system_call("abort_fuse", f"{self.tree.prefix}{FUSE_CONNECTIONS}", connection)
        return f"Aborted the FUSE connection of {self.target.path}"


class ResumeDevice(SingleStep[DeviceTarget]):
    """Resumes a suspended device-mapper device."""

    def plan(self) -> str:
        return f"resume the device {self.target.device}"

    def act(self) -> str:
        system_call("resume_device", f"{node_root(self.tree.prefix)}dev/mapper/control", self.target.device)
        return f"Resumed the device {self.target.device}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        folder = mapped_device(tree, begun.target)
        return "the device is still suspended" if folder and parse.number(tree.read(f"{folder}/dm/suspended")) else None


class UnfreezeFilesystem(SingleStep[MountTarget]):
    """Undoes an fsfreeze."""

    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        path, device = self.target.path, self.target.device
        self._pids = [pid for pid in _mount_namespace_pids(permit.evidence) if _is_mounted(tree, pid, path, device)]
        if not self._pids:
            raise Impossible(f"That filesystem is not mounted on {path} now, or its path is not text.")

    def plan(self) -> str:
        return f"unfreeze {self.target.path}"

    def act(self) -> str:
        system_call("unfreeze", f"{self.tree.prefix}proc/{self._pids[0]}", self.target.path, self.target.device)
        return f"Unfroze {self.target.path}"


def _search_umounts(tree: LiveTree, path: str, scan: ProcessScan) -> tuple[list[int], bool]:
    """The PIDs of the umount programs that were given this mount point, and whether the search was complete."""
    helpers, gaps = read_helpers(tree, scan)
    umounts = [helper for helper in helpers if helper.task.status.command.startswith("umount")]
    complete = scan.finished and not gaps and all(umount.target is not None for umount in umounts)
    return [umount.task.pid for umount in umounts if umount.target == path], complete


def _umount_pids(tree: LiveTree, path: str) -> list[int]:
    return _search_umounts(tree, path, scan_processes(tree))[0]


class Unmount(SingleStep[UnmountTarget]):
    """Takes away one of the pod's mounts that nothing holds, or ends an unmount that waits for a dead server."""

    verify_seconds = 10

    def plan(self) -> str:
        path = self.target.path
        match self.target.method:
            case UnmountMethod.PLAIN:
                return f"unmount {path}"
            case UnmountMethod.FORCE:
                return f"unmount {path} by force"
            case UnmountMethod.ABANDON:
                return f"kill the umount that waits for the server of {path}"

    def _require_that_nothing_holds_it(self, path: str) -> None:
        """A forced unmount, unlike a plain one, does not refuse a busy mount."""
        search = find_holders(self.tree, [mount for mount in self.permit.evidence.mounts if mount.path == path])
        sandbox = {task.pid for task in self.permit.evidence.tasks if task.sandbox}
        if not search.finished or any(holder.pid not in sandbox for holder in search.holders):
            raise Impossible(f"A process holds {path} now, or not all could be searched.")

    def _unmount(self, path: str, method: UnmountMethod) -> None:
        for pid in _mount_namespace_pids(self.permit.evidence):  # each in turn, since one unmount usually reaches all
            if _is_mounted(self.tree, pid, path, self.target.device):
                # The mount is gone from the table before the call waits for the server, which `verify` sees.
                with suppress(TimeoutError):
                    system_call("unmount", f"{self.tree.prefix}proc/{pid}", path, method, seconds=_DETACH_SECONDS)

    def act(self) -> str:
        path, method = self.target.path, self.target.method
        done = []
        if method is UnmountMethod.FORCE:
            self._require_that_nothing_holds_it(path)
        if method is not UnmountMethod.ABANDON:
            self._unmount(path, method)
            done.append(f"unmounted {path} by force" if method is UnmountMethod.FORCE else f"unmounted {path}")
        if method is not UnmountMethod.PLAIN:
            killed = signal_if(_umount_pids(self.tree, path), lambda: _umount_pids(self.tree, path))
            if killed:
                done.append(f"killed the umount (PID {listing(map(str, sorted(killed)))}) that waited for the server")
        if not done:
            raise Impossible(f"No umount of {path} was found any more. The next diagnosis tells whether it has ended.")
        sentence = " and ".join(done)
        return sentence[0].upper() + sentence[1:]

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        scan = scan_processes(tree)
        tables = [_mount_table(tree, pid) for pid in (1, *(daemon.pid for daemon in scan.daemons))]
        if any(mount.path == begun.target for table in tables for mount in table or ()):
            return "it is still mounted"
        umounts, complete = _search_umounts(tree, begun.target, scan)
        if umounts:
            return "an umount of it still hangs"
        if None in tables or not complete:
            return "not every process and mount table could be read, so it may still be mounted or hang"
        return None
