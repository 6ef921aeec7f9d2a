"""RestartService: has systemd restart the runtime or the kubelet, if the containers outlive that."""

import time

from podthaw.api.stuck import Harm
from podthaw.errors import first_line
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import CGROUP_ROOT, detect_layout
from podthaw.kernel.tasks import pod_of_process
from podthaw.kernel.tree import LiveTree
from podthaw.rules.actions.harm import as_bystander
from podthaw.rules.text import count
from podthaw.rules.waits import DAEMON_UNITS, is_shim
from podthaw_sidecar.remediation.children import systemctl
from podthaw_sidecar.remediation.executor import Begun, Impossible, Permit, SingleStep
from podthaw_sidecar.remediation.signals import lives, signal_if, status_of

_RESTARTED_WITH_IT = ("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf", "PropagatesStopTo")
_STOP_SECONDS = 8  # a daemon that hangs ignores SIGTERM, and systemd would wait 90 s
# crio writes clean.shutdown as the last step of its stop. Without that file it repairs or wipes its storage at the
# next start (internal/lib/container_server.go). So podthaw never kills it, and waits out systemd's own timeout.
_CRIO, _CRIO_STOP_SECONDS = "crio.service", 120
_KUBELET = "kubelet.service"
_MOST_UNITS = 20


def _show(tree: LiveTree, unit: str) -> dict[str, str]:
    names = "LoadState,ActiveState,FreezerState,KillMode,ControlGroup,MainPID,ActiveEnterTimestampMonotonic"
    output = systemctl(tree, "show", f"--property={names},{','.join(_RESTARTED_WITH_IT)}", "--", unit)
    return {name: value for name, _, value in (line.partition("=") for line in output.splitlines())}


def _holds_containers(tree: LiveTree, cgroup: str) -> bool:
    """Also where that cannot be told."""
    layout = detect_layout(tree, every_hierarchy=True)
    reader, paths = CgroupReader(DeadlineTree(tree), layout), [(layout.mount_of("systemd") or CGROUP_ROOT) + cgroup]
    for path in paths:
        pids, below = reader.members(path), tree.subdirs(path)
        if pids is None or below is None:
            return True
        commands = (status.command for pid in pids if (status := status_of(tree, pid)))
        if any(map(is_shim, commands)) or any(pod_of_process(DeadlineTree(tree), pid) for pid in pids):
            return True
        paths += [f"{path}/{name}" for name in below]
    return False


class RestartService(SingleStep):
    verify_seconds = 25

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self._unit = self.values["unit"]
        if self._unit not in DAEMON_UNITS:
            raise Impossible(f"podthaw restarts only {', '.join(DAEMON_UNITS)}.")
        try:
            self._state = _show(tree, self._unit)
            if self._state.get("LoadState") != "loaded":
                raise Impossible(f"systemd cannot start {self._unit}, which is {self._state.get('LoadState')}.")
            self._units = self._units_that_restart()
        except OSError as error:
            raise Impossible(f"The node's systemd cannot be asked: {first_line(error)}.") from error
        self._old_pid = int(self._state.get("MainPID") or 0)
        if _KUBELET in self._units:
            self._require_that_the_kubelet_keeps_every_pod()

    def _require_that_the_kubelet_keeps_every_pod(self) -> None:
        if rejected := self.permit.rejected_after_a_restart():
            raise Impossible(
                f"The restarted kubelet would kill {count(len(rejected), 'running pod')} whose node selector or "
                "affinity no longer matches the node; the StuckPod's actions name them. Restore the node's labels, "
                "or delete those pods yourself, and then ask again.",
                [as_bystander(pod, Harm.REJECTED_BY_KUBELET) for pod in rejected],
            )

    def _units_that_restart(self) -> list[str]:
        """The unit, and those that systemd restarts with it. Raises Impossible if one would take containers down."""
        units = [self._unit]
        for unit in units:
            state = self._state if unit == self._unit else _show(self.tree, unit)
            cgroup, mode = state.get("ControlGroup"), state.get("KillMode")
            if cgroup and mode not in ("process", "none") and _holds_containers(self.tree, cgroup):
                raise Impossible(f"The restart would kill running containers: {unit} holds them, with KillMode={mode}.")
            units += sorted({name for key in _RESTARTED_WITH_IT for name in state.get(key, "").split()} - set(units))
            if len(units) > _MOST_UNITS:
                raise Impossible(f"More than {_MOST_UNITS} units would be restarted with {self._unit}.")
        return units

    def _names(self) -> str:
        return f"{self._unit}, and with it {_KUBELET}" if _KUBELET in self._units[1:] else self._unit

    def plan(self) -> str:
        return f"restart {self._names()}"

    def under_way(self) -> bool:
        if self._unit != _CRIO or self._error or not self._old_pid:
            return False
        return lives(self.tree, self._old_pid) and time.monotonic() - self._began < _CRIO_STOP_SECONDS

    def act(self) -> str:
        if self._state.get("FreezerState", "running") != "running":
            systemctl(self.tree, "thaw", "--", self._unit)
        if self._state.get("ActiveState") == "failed":  # or systemd's limit on starts could refuse it
            systemctl(self.tree, "reset-failed", "--", self._unit)
        old = self._old_pid
        systemctl(self.tree, "restart", "--no-block", "--", self._unit)
        deadline = time.monotonic() + _STOP_SECONDS
        while old and self._unit != _CRIO and lives(self.tree, old):
            if time.monotonic() > deadline:
                if signal_if([old], lambda: [int(_show(self.tree, self._unit).get("MainPID") or 0)]):
                    return f"Restarted {self._names()}; its old process had to be killed"
                break
            time.sleep(0.2)
        return f"Restarted {self._names()}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        try:
            state = _show(tree, begun.target)
        except OSError as error:
            return f"systemd cannot be asked: {first_line(error)}"
        if state.get("ActiveState") != "active":
            return f"{begun.target} is {state.get('ActiveState')}"
        up_for = time.monotonic() - int(state.get("ActiveEnterTimestampMonotonic") or 0) / 1e6  # systemd's clock too
        return f"{begun.target} has not been started anew" if up_for > begun.seconds_ago else None


EXECUTOR = RestartService
