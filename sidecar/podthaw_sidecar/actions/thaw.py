"""The executor that thaws a running pod or a daemon, and kills nothing: Thaw.

Whoever froze it is asked first. After a thaw behind its back, containerd would go on refusing every exec, probes
included, and systemd would go on taking the unit for frozen.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.evidence import RuntimeReply
from podthaw.node import cri
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout
from podthaw.node.runtime import CRI_TIMEOUT_SECONDS, read_runtime
from podthaw.node.tree import DeadlineTree, LiveTree, node_root, write_kernel_file
from podthaw.remedy.model import FrozenTarget
from podthaw_sidecar.actions.children import systemctl
from podthaw_sidecar.actions.executor import Impossible, Permit, RecordedAction, SingleStep
from podthaw_sidecar.actions.pod_tasks import PodKiller

# The field numbers are those of containerd's services/tasks/v1/tasks.proto and types/task/task.proto.
_UNKNOWN, _PAUSED, _PAUSING = 0, 4, 5


@dataclass
class TaskRequest(BaseMessage):
    container_id: Annotated[str, Field(1)] = ""


@dataclass
class Task(BaseMessage):
    status: Annotated[int, Field(4)] = 0


@dataclass
class TaskResponse(BaseMessage):
    process: Annotated[Task, Field(1)] = field(default_factory=Task)


def _is_frozen(tree: LiveTree, cgroup: str) -> bool | None:
    """Whether it was frozen itself. None if that cannot be read."""
    layout = detect_layout(tree, every_hierarchy=True)
    return CgroupReader(DeadlineTree(tree), layout).freezer(f"{layout.mount_of('freezer')}{cgroup}")[1]


def _is_paused(socket: str, container_id: str) -> bool:
    """The shim does not answer during a checkpoint. containerd gives up on it after 2 s, and calls the task unknown."""
    request = TaskRequest(container_id)
    try:
        status = cri.call_tasks(socket, CRI_TIMEOUT_SECONDS, "Get", TaskResponse, request).process.status
    except TimeoutError:
        status = _UNKNOWN
    except OSError:  # it knows no such task
        return False
    if status in (_UNKNOWN, _PAUSING):
        raise Impossible("containerd is still busy with it, as while it takes a checkpoint.")
    return status == _PAUSED


class Thaw(SingleStep[FrozenTarget]):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        if not any(_is_frozen(tree, cgroup) for cgroup in self.target.cgroups):
            raise Impossible("It is no longer frozen, or its cgroup cannot be read.")
        self._socket = ""
        self._paused: list[str] = []
        self._remark = self._ask_containerd() if self.target.container_ids else ""

    def _ask_containerd(self) -> str:
        """Finds the containers that it has paused, and returns the end of the outcome's sentence."""
        root = node_root(self.tree.prefix)
        runtime = read_runtime(root, self.permit.evidence.daemons).runtime
        if runtime is None or runtime.socket is None or runtime.reply != RuntimeReply.ANSWERED:
            return "; containerd could not be asked, and if it had paused it, it will go on refusing exec"
        self._socket = root + runtime.socket.lstrip("/")
        self._paused = [key for key in self.target.container_ids if _is_paused(self._socket, key)]
        return ", which containerd had paused" if self._paused else ""

    def plan(self) -> str:
        return f"thaw {self.target.description}"

    def act(self) -> str:
        target = self.target
        for key in self._paused:
            try:
                cri.call_tasks(self._socket, CRI_TIMEOUT_SECONDS, "Resume", cri.Empty, TaskRequest(key))
            except TimeoutError:
                raise OSError("containerd did not resume it in time") from None
        if target.unit:
            with suppress(OSError):  # it was not systemd that froze it, or the node has none
                systemctl(self.tree, "thaw", "--", target.unit)
        layout = detect_layout(self.tree, every_hierarchy=True)
        file, value = ("cgroup.freeze", b"0") if layout.v2 else ("freezer.state", b"THAWED")
        for cgroup in target.cgroups:
            if _is_frozen(self.tree, cgroup):
                write_kernel_file(f"{self.tree.prefix}{layout.mount_of('freezer')}{cgroup}/{file}", value)
        return f"Thawed {target.description}{self._remark}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        if begun.pod_uid:
            return "it is still frozen" if PodKiller(tree, begun.pod_uid).frozen_cgroups() else None
        frozen = _is_frozen(tree, begun.target)
        if frozen is None:
            return "its cgroup cannot be read"
        return "it is still frozen" if frozen else None
