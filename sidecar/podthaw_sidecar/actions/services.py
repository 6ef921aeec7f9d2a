"""The executors that ask another daemon to act: RemoveSandbox the container runtime, and RestartService systemd."""

import re
import threading
import time
from dataclasses import dataclass
from typing import Annotated

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.evidence import RuntimeReply
from podthaw.api.stuck import Harm, Outcome
from podthaw.errors import first_line
from podthaw.masking import clip_middle
from podthaw.node import cri
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CGROUP_ROOT, detect_layout
from podthaw.node.runtime import CRI_TIMEOUT_SECONDS, read_runtime
from podthaw.node.services import AGENT_UNITS, daemon_of, holds_the_kubelet, may_restart
from podthaw.node.threads import pod_of_process
from podthaw.node.tree import DeadlineTree, LiveTree, node_root
from podthaw.node.waits import CONMON, is_shim
from podthaw.remedy.bystanders import as_bystander
from podthaw.remedy.model import PodTarget, ServiceTarget
from podthaw.text import count, listing, short_id
from podthaw_sidecar.actions.children import systemctl
from podthaw_sidecar.actions.executor import ActionResult, Impossible, Permit, RecordedAction, SingleStep
from podthaw_sidecar.actions.processes import process_is_alive, signal_if, status_of

# Closing the connection cancels the runtime's network teardown. CRI-O then marks the network as stopped all the same,
# and the pod's address leaks (server/sandbox_network.go). So the calls run in a thread, and outlast our report of them.
_CALL_SECONDS = 3600
_WAIT_SECONDS = 5  # for this long it holds up the loop that serves every stuck pod of the node
_REPORT_SECONDS = 130  # CRI-O allows its teardown one minute, and the kubelet allows the whole call two

# The properties that list the units which systemd restarts along with a unit.
_RESTARTED_WITH_IT = ("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo")
_STOP_SECONDS = 8  # a daemon that hangs ignores SIGTERM, and systemd would wait 90 s
# crio writes clean.shutdown as the last step of its stop. Without that file it repairs or wipes its storage at the
# next start (internal/lib/container_server.go). So podthaw never kills it, and waits out systemd's own timeout.
# The same goes for an agent of k3s, RKE2 or k0s, which first has to stop the kubelet and the runtime.
_CLEAN_STOP_SECONDS = 120
_CHANGING = ("deactivating", "activating")
_MAX_UNITS = 20
_DOCKER_UNITS = ("docker.service", "snap.docker.dockerd.service")
# "live-restore": true
_LIVE_RESTORE = re.compile(rb'"live-restore"\s*:\s*true')
_DRAIN_FIRST = "Drain the node, and then restart it by hand."


@dataclass
class SandboxRequest(BaseMessage):
    pod_sandbox_id: Annotated[str, Field(1)] = ""


class RemoveSandbox(SingleStep[PodTarget]):
    """Has the runtime stop and remove the sandboxes of a pod that has no task left."""

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        runtime = permit.evidence.runtime
        if runtime is None or runtime.socket is None or runtime.reply != RuntimeReply.ANSWERED:
            raise Impossible("The runtime does not answer, or its socket was not found.")
        self._socket = node_root(tree.prefix) + runtime.socket.lstrip("/")
        try:
            self._ids = sorted(cri.sandboxes_of(self._socket, CRI_TIMEOUT_SECONDS, self.target.uid))
        except OSError as error:
            raise Impossible(f"The runtime does not list its sandboxes: {first_line(error)}.") from error
        if not self._ids:
            raise Impossible("The runtime lists no sandbox of the pod.")
        self._calls = threading.Thread(target=super().carry_out, name="remove-sandbox", daemon=True)

    def carry_out(self) -> None:
        self._calls.start()
        self._calls.join(_WAIT_SECONDS)

    def under_way(self) -> bool:
        return self._calls.is_alive() and time.monotonic() - self._began < _REPORT_SECONDS

    def verify(self, deadline: float) -> ActionResult:
        if self._calls.is_alive():
            return ActionResult(
                Outcome.FAILED,
                f"The runtime has not managed to {self.plan()} in {_REPORT_SECONDS} s. "
                "The call stays open, so it may yet finish.",
            )
        return super().verify(deadline)

    def plan(self) -> str:
        return f"stop and remove the sandbox {listing(map(short_id, self._ids))}"

    def act(self) -> str:
        for sandbox_id in self._ids:
            for method in ("StopPodSandbox", "RemovePodSandbox"):
                try:
                    cri.call(self._socket, _CALL_SECONDS, method, cri.Empty, SandboxRequest(sandbox_id))
                except TimeoutError:
                    raise OSError(f"{method} gave no answer in {_CALL_SECONDS} s") from None
                except OSError as error:
                    raise OSError(clip_middle(first_line(error), 400)) from error
        return f"Stopped and removed the sandbox {listing(map(short_id, self._ids))}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        reading = read_runtime(node_root(tree.prefix), ())
        if reading.runtime is None or reading.runtime.reply != RuntimeReply.ANSWERED:
            return "the runtime does not answer"
        return "the runtime still lists a sandbox of the pod" if begun.pod_uid in reading.pods else None


def _unit_properties(tree: LiveTree, unit: str) -> dict[str, str]:
    """Parses the output of `systemctl show`, which has lines such as `ActiveState=active`."""
    names = "LoadState,ActiveState,FreezerState,KillMode,ControlGroup,MainPID,ActiveEnterTimestampMonotonic"
    output = systemctl(tree, "show", f"--property={names},{','.join(_RESTARTED_WITH_IT)}", "--", unit)
    return {name: value for name, _, value in (line.partition("=") for line in output.splitlines())}


def _monitors_a_container(tree: LiveTree, pid: int) -> bool:
    """CRI-O also starts a conmon for each probe and hook, which stays in crio's cgroup. Its end stops no container."""
    status = status_of(tree, pid)
    if status is None or not is_shim(status.command):
        return False
    if status.command != CONMON:
        return True
    arguments = (DeadlineTree(tree).read(f"proc/{pid}/cmdline") or b"").split(b"\0")
    return b"--exec-process-spec" not in arguments and process_is_alive(tree, pid)


def _holds_containers(tree: LiveTree, cgroup: str) -> bool:
    """True if a container or its shim is in this cgroup or below it, or if that cannot be told."""
    layout = detect_layout(tree, every_hierarchy=True)
    reader = CgroupReader(DeadlineTree(tree), layout)
    paths = [(layout.mount_of("systemd") or CGROUP_ROOT) + cgroup]
    for path in paths:
        pids = reader.members(path)
        below = tree.subdirs(path)
        if pids is None or below is None:
            return True
        if any(_monitors_a_container(tree, pid) or pod_of_process(DeadlineTree(tree), pid) for pid in pids):
            return True
        paths += [f"{path}/{name}" for name in below]
    return False


def _docker_stops_its_containers(tree: LiveTree, unit: str, state: dict[str, str]) -> bool:
    """dockerd does so itself as it ends, whatever its KillMode, unless it is seen to have live-restore."""
    if unit not in _DOCKER_UNITS or not (pid := int(state.get("MainPID") or 0)):
        return False
    files = DeadlineTree(tree)
    arguments = (files.read(f"proc/{pid}/cmdline") or b"").split(b"\0")
    if b"--live-restore" in arguments or b"--live-restore=true" in arguments:
        return False
    has_another_file = any(argument.startswith(b"--config-file") for argument in arguments)
    return has_another_file or not _LIVE_RESTORE.search(files.read(f"proc/{pid}/root/etc/docker/daemon.json") or b"")


class RestartService(SingleStep[ServiceTarget]):
    """Has systemd restart the runtime or the kubelet, if the containers outlive that."""

    verify_seconds = 25

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._unit = self.target.unit
        if not may_restart(self._unit):
            raise Impossible(f"{self._unit} may run more than the kubelet and the runtime, so podthaw leaves it alone.")
        self._needs_a_clean_stop = self._unit in AGENT_UNITS or daemon_of(self._unit) == "crio"
        try:
            self._state = _unit_properties(tree, self._unit)
            if self._state.get("LoadState") != "loaded":
                raise Impossible(f"systemd cannot start {self._unit}, which is {self._state.get('LoadState')}.")
            self._units = self._units_that_restart()
        except OSError as error:
            raise Impossible(f"The node's systemd cannot be asked: {first_line(error)}.") from error
        self._old_pid = int(self._state.get("MainPID") or 0)
        if self.target.is_down and self._old_pid:
            raise Impossible(f"{self._unit} runs again, and only its start was approved.")
        if any(map(holds_the_kubelet, self._units)):
            self._require_that_the_kubelet_keeps_every_pod()

    def _require_that_the_kubelet_keeps_every_pod(self) -> None:
        if rejected := self.permit.rejected_after_a_restart():
            raise Impossible(
                f"The restarted kubelet would kill {count(len(rejected), 'running pod')} whose node selector, "
                "affinity or tolerations no longer match the node; status.actions names them. Restore the node's labels "
                "and taints, or delete those pods yourself, and then ask again.",
                [as_bystander(pod, Harm.REJECTED_BY_KUBELET) for pod in rejected],
            )

    def _units_that_restart(self) -> list[str]:
        """The unit, and those that systemd restarts with it. Raises Impossible if one would take containers down."""
        units = [self._unit]
        for unit in units:
            state = self._state if unit == self._unit else _unit_properties(self.tree, unit)
            cgroup = state.get("ControlGroup")
            mode = state.get("KillMode")
            if cgroup and mode not in ("process", "none") and _holds_containers(self.tree, cgroup):
                raise Impossible(
                    f"The restart would kill running containers: {unit} holds them, with KillMode={mode}. {_DRAIN_FIRST}"
                )
            if _docker_stops_its_containers(self.tree, unit, state):
                raise Impossible(
                    f"The restart would kill running containers: {unit} restarts with it, and is not seen to have "
                    f"live-restore. {_DRAIN_FIRST}"
                )
            units += sorted({name for key in _RESTARTED_WITH_IT for name in state.get(key, "").split()} - set(units))
            if len(units) > _MAX_UNITS:
                raise Impossible(f"More than {_MAX_UNITS} units would be restarted with {self._unit}.")
        return units

    def _names(self) -> str:
        kubelet = next(filter(holds_the_kubelet, self._units[1:]), None)
        return f"{self._unit}, and with it {kubelet}" if kubelet else self._unit

    def plan(self) -> str:
        return f"restart {self._names()}"

    def under_way(self) -> bool:
        if not self._needs_a_clean_stop or self._error or time.monotonic() - self._began >= _CLEAN_STOP_SECONDS:
            return False
        if self._old_pid and process_is_alive(self.tree, self._old_pid):
            return True
        try:  # an agent becomes active only once it has started the kubelet and the runtime
            return self._unit in AGENT_UNITS and _unit_properties(self.tree, self._unit).get("ActiveState") in _CHANGING
        except OSError:
            return False

    def act(self) -> str:
        if self._state.get("FreezerState", "running") != "running":
            systemctl(self.tree, "thaw", "--", self._unit)
        if self._state.get("ActiveState") == "failed":  # or systemd's limit on starts could refuse it
            systemctl(self.tree, "reset-failed", "--", self._unit)
        old = self._old_pid
        systemctl(self.tree, "restart", "--no-block", "--", self._unit)
        deadline = time.monotonic() + _STOP_SECONDS
        while old and not self._needs_a_clean_stop and process_is_alive(self.tree, old):
            if time.monotonic() > deadline:
                if signal_if([old], lambda: [int(_unit_properties(self.tree, self._unit).get("MainPID") or 0)]):
                    return f"Restarted {self._names()}; its old process had to be killed"
                break
            time.sleep(0.2)
        return f"Restarted {self._names()}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        try:
            state = _unit_properties(tree, begun.target)
        except OSError as error:
            return f"systemd cannot be asked: {first_line(error)}"
        if state.get("ActiveState") != "active":
            return f"{begun.target} is {state.get('ActiveState')}"
        up_for = time.monotonic() - int(state.get("ActiveEnterTimestampMonotonic") or 0) / 1e6  # systemd's clock too
        return f"{begun.target} has not been started anew" if up_for > begun.seconds_ago else None
