"""Tells who a traced task was: its name, its parent and its cgroup.

/proc answers while the task lives, and the tracer's record of exits once it has ended.
"""

import os
from collections import OrderedDict
from typing import NamedTuple

from podthaw.node import parse
from podthaw.node.discovery import CGROUP_ROOT, owner_of_path
from podthaw.node.tree import LiveTree
from podthaw.node.waits import RUNTIMES, is_shim
from podthaw.text import clip
from podthaw.usage.signals import SignalSender
from podthaw_sidecar.tracing.tracer import Sent, Task, Tracer

_MAX_CGROUPS = 4000
_LONGEST_PATH = 400
_MACHINES_PID_NAMESPACE = 0xEFFFFFFC  # PROC_PID_INIT_INO
_RUNTIME_PROGRAMS = ("runc", "crun", "dockerd", *RUNTIMES)
_RUNTIME_SERVICES = ("containerd.service", "crio.service", "docker.service")


class Cgroup(NamedTuple):
    path: str
    pod_uid: str | None
    container_id: str | None

    @classmethod
    def at(cls, path: str) -> "Cgroup":
        return cls(clip(path, _LONGEST_PATH), *owner_of_path(path))


class Target(NamedTuple):
    pid: int
    cgroup: Cgroup | None
    is_pid_1: bool = False  # known only while it lives


def _is_runtime(command: str | None, parent: str | None, cgroup: str | None) -> bool:
    """The program that the runtime calls to send a signal can have any name. crun's is 3, once it has executed its own copy."""
    if any(name in _RUNTIME_PROGRAMS or is_shim(name) for name in (command, parent)):
        return True
    return command is None and cgroup is not None and cgroup.endswith(_RUNTIME_SERVICES)


class Identities:
    def __init__(self, tree: LiveTree, tracer: Tracer) -> None:
        self._tree = tree
        self._tracer = tracer
        self._has_kernel_pids = os.stat(f"{tree.prefix}proc/self/ns/pid").st_ino == _MACHINES_PID_NAMESPACE
        is_v1 = tree.is_dir(f"{CGROUP_ROOT}/perf_event")
        self._mount = f"{CGROUP_ROOT}/perf_event" if is_v1 else CGROUP_ROOT  # perf knows only this hierarchy
        self._cgroups: OrderedDict[int, Cgroup] = OrderedDict()  # by ID, the least recently used first
        self._walk()
        self.older_containers = {cgroup.container_id for cgroup in self._cgroups.values()}  # than the tracer

    def _walk(self) -> None:
        """A cgroup's ID is the inode of its folder."""
        mount = self._mount
        queue = [""]
        for path in queue:
            try:
                self._remember(os.stat(f"{self._tree.prefix}{mount}{path}").st_ino, parse.path_text(path) or "/")
            except OSError:
                continue
            names = self._tree.subdirs(mount + path) or []
            queue += [f"{path}/{name}" for name in names[: _MAX_CGROUPS - len(queue)]]

    def add_cgroup(self, cgroup_id: int, path: str) -> None:
        """Where the node is a container, the kernel's path begins above our root, which may itself be in a pod.

        The cgroup can be gone already, so our root is told by the two levels below it, which stay.
        """
        if self._has_kernel_pids:
            self._remember(cgroup_id, path)
            return
        parts = path.strip("/").split("/")
        for start in range(len(parts)):
            if self._tree.is_dir("/".join([self._mount, *parts[start : start + 2]])):
                self._remember(cgroup_id, "/".join(["", *parts[start:]]))
                return

    def _remember(self, cgroup_id: int, path: str) -> None:
        self._cgroups[cgroup_id] = Cgroup.at(path)
        if len(self._cgroups) > _MAX_CGROUPS:
            self._cgroups.popitem(last=False)

    def traced_cgroup(self, task: Task) -> Cgroup | None:
        """This reads no file."""
        if task.cgroup_id is None or task.cgroup_id not in self._cgroups:
            return None
        self._cgroups.move_to_end(task.cgroup_id)
        return self._cgroups[task.cgroup_id]

    def has_processes(self, cgroup: Cgroup) -> bool:
        """A container with cgroups of its own counts as running until the runtime removes them."""
        folder = self._mount + cgroup.path
        return bool(self._tree.read(f"{folder}/cgroup.procs") or self._tree.subdirs(folder))

    def _cgroup_now(self, pid: int) -> Cgroup | None:
        """From lines such as `0::/system.slice/cron.service`. On v1 a task that is ending is in `/` of each hierarchy."""
        lines = parse.text(self._tree.read(f"proc/{pid}/cgroup") or b"").splitlines()
        paths = {line.split(":", 2)[-1].removesuffix(" (deleted)") for line in lines} - {"/"}
        return Cgroup.at(max(paths, key=len)) if paths else None

    def cgroup(self, task: Task) -> Cgroup | None:
        traced = self.traced_cgroup(task)
        if traced and traced.path != "/":  # on v1, systemd leaves its services in the root of perf's hierarchy
            return traced
        return (self._cgroup_now(task.pid) if task.pid else None) or traced

    def _name_and_parent(self, pid: int, since: float) -> tuple[str | None, int | None]:
        if status := parse.status(self._tree.read(f"proc/{pid}/status")):
            return status.command, status.ppid
        exited = self._tracer.process_exit(pid, since)
        return exited and exited.command, self._tracer.parent_at_exit(pid, since)

    def sender(self, sent: Sent) -> SignalSender:
        pid = sent.sender.pid
        if not pid:
            return SignalSender(None)
        command, ppid = self._name_and_parent(pid, sent.at)
        parent = self._name_and_parent(ppid, sent.at)[0] if ppid else None
        cgroup = self.cgroup(sent.sender)
        if ppid and (cgroup is None or cgroup.path == "/"):
            cgroup = self._cgroup_now(ppid) or cgroup
        path, pod_uid, container_id = cgroup or (None, None, None)
        # CRI-O's conmon can be in the pod's cgroup. A container's process is not the runtime, whatever its name.
        is_runtime = container_id is None and _is_runtime(command, parent, path)
        return SignalSender(pid, command, parent, path, None if is_runtime else pod_uid, container_id, is_runtime)

    def target(self, sent: Sent) -> Target | None:
        """None if it is not known yet. Where the node is a container, it is known only once the target has ended."""
        pid = sent.target_kernel_pid
        status = parse.status(self._tree.read(f"proc/{pid}/status")) if self._has_kernel_pids else None
        if status and status.pid and (cgroup := self._cgroup_now(pid)):
            return Target(status.pid, cgroup, status.container_pid == 1)
        if exited := self._tracer.thread_exit(pid, sent.at):
            return Target(exited.task.pid, self.traced_cgroup(exited.task))
        if status and status.state not in "ZX":
            return Target(status.pid or pid, None)
        return None
