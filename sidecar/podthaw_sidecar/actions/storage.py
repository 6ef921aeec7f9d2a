"""MERGED"""

import os
from contextlib import suppress

from podthaw.api.stuck import Evidence
from podthaw.node import parse
from podthaw.node.mount_paths import FUSE_CONNECTIONS
from podthaw.node.mounts import find_holders, mapped_device
from podthaw.node.scan import Scan, read_helpers, scan_processes
from podthaw.node.tree import DeadlineTree, LiveTree, node_root
from podthaw.remedy.model import DeviceTarget, MountTarget, UnmountTarget
from podthaw.text import listing
from podthaw.usage.samples import Mount
from podthaw_sidecar.actions.children import system_call
from podthaw_sidecar.actions.executor import Begun, Impossible, Permit, SingleStep
from podthaw_sidecar.actions.pod_tasks import write_kernel_file
from podthaw_sidecar.actions.processes import signal_if

# MERGED: Where on the node a mount is.


def namespace_holders(evidence: Evidence) -> list[int]:
    """The kubelet and the runtime can have a mount namespace of their own."""
    return [1, *(daemon.pid for daemon in evidence.daemons)]


def mount_table(tree: LiveTree, pid: int) -> list[Mount] | None:
    """As that process sees it. None if it cannot be read."""
    return parse.mountinfo(DeadlineTree(tree).read(f"proc/{pid}/mountinfo", whole=True))


def mount_at(tree: LiveTree, pid: int, path: str) -> Mount | None:
    """The topmost one, as that process sees it."""
    table = mount_table(tree, pid) or []
    return next((mount for mount in reversed(table) if mount.path == path), None)


def shows(tree: LiveTree, pid: int, path: str, device: str) -> bool:
    mount = mount_at(tree, pid, path)
    return mount is not None and mount.device == device


# MERGED: AbortFuse: fails every request on one FUSE connection, which wakes the tasks that wait for its server.


class AbortFuse(SingleStep[MountTarget]):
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


# MERGED: ResumeDevice: resumes a suspended device-mapper device.


class ResumeDevice(SingleStep[DeviceTarget]):
    def plan(self) -> str:
        return f"resume the device {self.target.device}"

    def act(self) -> str:
        system_call("resume_device", f"{node_root(self.tree.prefix)}dev/mapper/control", self.target.device)
        return f"Resumed the device {self.target.device}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        folder = mapped_device(tree, begun.target)
        return "the device is still suspended" if folder and parse.number(tree.read(f"{folder}/dm/suspended")) else None


# MERGED: UnfreezeFilesystem: undoes an fsfreeze.


class UnfreezeFilesystem(SingleStep[MountTarget]):
    leaves_a_trace = False

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._path, self._device = self.target.path, self.target.device
        self._pids = [pid for pid in namespace_holders(permit.evidence) if shows(tree, pid, self._path, self._device)]
        if not self._pids:
            raise Impossible(f"That filesystem is not mounted on {self._path} now, or its path is not text.")

    def plan(self) -> str:
        return f"unfreeze {self._path}"

    def act(self) -> str:
        system_call("unfreeze", f"{self.tree.prefix}proc/{self._pids[0]}", self._path, self._device)
        return f"Unfroze {self._path}"


# MERGED: Unmount: takes away one of the pod's mounts that nothing holds, and ends an unmount that waits for a dead server.

_DETACH_SECONDS = 5


def _search_umounts(tree: LiveTree, path: str, scan: Scan) -> tuple[list[int], bool]:
    """The umount programs that were given this mount point, and whether the search can have missed none."""
    helpers, gaps = read_helpers(tree, scan)
    umounts = [helper for helper in helpers if helper.task.status.command.startswith("umount")]
    complete = scan.finished and not gaps and all(umount.target is not None for umount in umounts)
    return [umount.task.pid for umount in umounts if umount.target == path], complete


def _unmounting(tree: LiveTree, path: str) -> list[int]:
    return _search_umounts(tree, path, scan_processes(tree))[0]


class Unmount(SingleStep[UnmountTarget]):
    verify_seconds = 10

    def plan(self) -> str:
        path = self.target.path
        return {"plain": f"unmount {path}", "force": f"unmount {path} by force"}.get(
            self.target.method, f"kill the umount that waits for the server of {path}"
        )

    def _require_that_nothing_holds_it(self, path: str) -> None:
        """A forced unmount, unlike a plain one, does not refuse a busy mount."""
        search = find_holders(self.tree, [mount for mount in self.permit.evidence.mounts if mount.path == path])
        sandbox = {task.pid for task in self.permit.evidence.tasks if task.sandbox}
        if not search.finished or any(holder.pid not in sandbox for holder in search.holders):
            raise Impossible(f"A process holds {path} now, or not all could be searched.")

    def _unmount(self, path: str, how: str) -> None:
        for pid in namespace_holders(self.permit.evidence):  # each in turn, since one unmount usually reaches all
            if shows(self.tree, pid, path, self.target.device):
                # The mount is gone from the table before the call waits for the server, which `verify` sees.
                with suppress(TimeoutError):
                    system_call("unmount", f"{self.tree.prefix}proc/{pid}", path, how, seconds=_DETACH_SECONDS)

    def act(self) -> str:
        path, how, done = self.target.path, self.target.method, []
        if how == "force":
            self._require_that_nothing_holds_it(path)
        if how != "abandon":
            self._unmount(path, how)
            done.append(f"unmounted {path}{' by force' * (how == 'force')}")
        if how != "plain" and (pids := signal_if(_unmounting(self.tree, path), lambda: _unmounting(self.tree, path))):
            done.append(f"killed the umount (PID {listing(map(str, sorted(pids)))}) that waited for the server")
        if not done:
            raise Impossible(f"No umount of {path} was found any more. The next diagnosis tells whether it has ended.")
        sentence = " and ".join(done)
        return sentence[0].upper() + sentence[1:]

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        scan = scan_processes(tree)
        tables = [mount_table(tree, pid) for pid in (1, *(daemon.pid for daemon in scan.daemons))]
        if any(mount.path == begun.target for table in tables for mount in table or ()):
            return "it is still mounted"
        umounts, complete = _search_umounts(tree, begun.target, scan)
        if umounts:
            return "an umount of it still hangs"
        if None in tables or not complete:
            return "not every process and mount table could be read, so it may still be mounted or hang"
        return None
