"""Finds what keeps a pod from getting a volume: a mount program that does not finish, or a thread of the kubelet.

Both run outside the pod, so finding them takes a pass over all of the node's processes. That is made only while some
pod has a cgroup and no container, and less and less often. What it has found is then followed by its PID.
"""

import re
from collections.abc import Collection

from podthaw.node import mount_paths, parse
from podthaw.node.mount_tables import NodeMounts
from podthaw.node.scan import ProcessScan, read_helpers, scan_processes
from podthaw.node.threads import read_status
from podthaw.node.tree import DeadlineTree, LiveTree, Tree
from podthaw.node.waits import KUBELETS, wait_of
from podthaw.usage.hangs import HungMount
from podthaw.usage.samples import TICKS_PER_SECOND, HelperSample, TaskSample

_MAX_PATIENCE_SECONDS = 30  # well before the kubelet's own timeout of two minutes
_MAX_BACKOFF_SECONDS = 300
# Among a mount program's arguments: 10.0.0.5:/export, [fd00::5]:/export or //files.example.com/share, but not s3://bucket
_SOURCE = re.compile(rb"([\w.-]{1,253}|\[[0-9a-f:]{2,45}\]):/(?!/).*|//([\w.-]{1,253})/.*")


def _server_in_arguments(tree: Tree, pid: int) -> str | None:
    """The other arguments can hold a password, so only the server's name is kept."""

    def ask() -> bytes | None:
        unrecorded = DeadlineTree(LiveTree(tree.prefix))
        arguments = (unrecorded.read(f"proc/{pid}/cmdline") or b"").split(b"\0")
        return next((match[1] or match[2] for match in map(_SOURCE.fullmatch, arguments) if match), None)

    server = tree.measure(f"proc/{pid}/mount-server", ask)
    return parse.text(server[:255]) if server else None


def _function(task: TaskSample) -> str | None:
    return task.wchan or next(iter(task.stack), None)


class HungMountReader:
    """Use it from one thread, for every sample of one node."""

    def __init__(self) -> None:
        self._waiting_since: dict[str, float] = {}  # by the pod's UID
        self._scanned_at = float("-inf")
        self._known = ProcessScan([], [], True)  # the processes worth following
        self._followed_pods: set[str] = set()
        self._kubelet_waits: dict[tuple[int, int | None], float] = {}  # since when, by TID and context switches

    def read(
        self, tree: Tree, node: NodeMounts, waiting: Collection[str], now: float, patience: float, at_once: bool
    ) -> dict[str, HungMount]:
        """`waiting` are the pods that have no container. Without `at_once`, a new one is given time to start."""
        self._waiting_since = {uid: self._waiting_since.get(uid, now) for uid in waiting}
        self._followed_pods &= self._waiting_since.keys()
        if waiting and (at_once or self._is_scan_due(now)):
            self._known = scan_processes(tree)
            self._scanned_at = now
        elif self._followed_pods:
            alive = [task for task in self._known.helpers if read_status(tree, task.pid, task.pid)]
            self._known = self._known._replace(zombies=[], helpers=alive)
        else:
            return {}
        helpers, _ = read_helpers(tree, self._known)
        threads = [helper.task for helper in helpers if helper.task.status.command in KUBELETS]
        keys = [(task.tid, task.status.switches) for task in threads]
        self._kubelet_waits = {key: self._kubelet_waits.get(key, now) for key in keys}
        found = {}
        for uid in waiting:
            if hung := self._mount_program(tree, uid, helpers) or self._kubelet_thread(node, uid, threads):
                found[uid] = hung
        for uid in self._followed_pods - found.keys():  # the kubelet will try again, so the search starts over
            self._waiting_since[uid] = now
        self._followed_pods = set(found)
        return {uid: hung for uid, hung in found.items() if now - hung.since >= min(patience, _MAX_PATIENCE_SECONDS)}

    def _is_scan_due(self, now: float) -> bool:
        """Each pod gets a scan when its wait has doubled since the last one."""
        return any(
            since < now and now - self._scanned_at >= min(self._scanned_at - since, _MAX_BACKOFF_SECONDS)
            for uid, since in self._waiting_since.items()
            if uid not in self._followed_pods
        )

    def _mount_program(self, tree: Tree, uid: str, helpers: list[HelperSample]) -> HungMount | None:
        own = []
        for helper in helpers:
            volume = mount_paths.pod_volume(helper.target or "")
            task = helper.task
            if volume and volume.pod_uid == uid and task.status.command.startswith("mount") and task.start_ticks:
                own.append((task, volume, task.start_ticks / TICKS_PER_SECOND))
        # mount only waits for its child, such as mount.nfs.
        parents = {task.status.ppid for task, _, _ in own}
        innermost = [entry for entry in own if entry[0].pid not in parents]
        if not innermost:
            return None
        task, volume, since = min(innermost, key=lambda entry: entry[2])
        server = _server_in_arguments(tree, task.pid)
        return HungMount(
            since, task.pid, task.status.command, volume.name, _function(task), server, is_of_a_csi_driver=volume.is_csi
        )

    def _kubelet_thread(self, node: NodeMounts, uid: str, threads: list[TaskSample]) -> HungMount | None:
        """The path that a thread waits for cannot be read, so it must wait for the type of one of the pod's volumes."""
        for task in threads:
            wait = wait_of(task.wchan, task.stack)
            fitting = [mount for mount in node.volumes_of(uid) if wait and mount.type.startswith(wait.filesystems)]
            fitting = [mount for mount in fitting if mount.device not in node.own_disks]
            if len({mount.device for mount in fitting}) == 1:
                mount = node.describe(uid, fitting[0], None)
                since = self._kubelet_waits[task.tid, task.status.switches]
                server = mount_paths.server_of(mount.on_node)
                return HungMount(
                    since, task.pid, task.status.command, mount.volume, _function(task), server, is_kubelet=True
                )
        return None
