"""The remedies that several causes suggest, and how the kubelet or the runtime is restarted on each platform."""

from typing import NamedTuple

from podthaw.api.evidence import Holder, Sharing, Tracer
from podthaw.api.stuck import Action, MountEvidence, Neighbour
from podthaw.bundle.case import Case, name_process
from podthaw.explain.terminating.steps import KUBELET_READMITS, RESTART_COST, NextStep
from podthaw.node.services import Manager, kubelet_unit, may_restart, runtime_unit
from podthaw.node.waits import KUBELETS, RUNTIMES, is_part_of_the_node
from podthaw.remedy.commands import in_the_admin_container, services_of, socket_of
from podthaw.remedy.model import ProcessTarget, Remedy, RemedyTarget, ServiceTarget

_RESTART_SERVICE = NextStep("RestartService", "Use `--action RestartService`.")
_RESTART_UNIT = NextStep(
    "RestartUnit",
    "Run `systemctl restart {unit}` as root on {node}. That also restarts whatever else the service runs, which on "
    "a server node is the control plane. It destroys open exec and log streams, and unless the service has "
    f"KillMode=process, as those of k3s, RKE2 and k0s do, any container that it holds. {KUBELET_READMITS}",
)
_RESTART_ON_BOTTLEROCKET = NextStep(
    "RestartOnBottlerocket",
    f"Run {in_the_admin_container('systemctl restart {unit}')}. {RESTART_COST} {KUBELET_READMITS}",
)
_RESTART_KUBELET_ON_TALOS = NextStep(
    "RestartKubeletOnTalos",
    f"Restart the kubelet: `talosctl -n {{node}} service kubelet restart`. {RESTART_COST} {KUBELET_READMITS}",
)
# Talos's API restarts only the kubelet and extensions.
_RESTART_RUNTIME_ON_TALOS = NextStep(
    "RestartRuntimeOnTalos",
    "Reboot the node, since Talos does not restart its runtime alone: `talosctl -n {node} reboot`. "
    "This destroys every running container on it.",
)
_RESTART_SOMEHOW = NextStep(
    "RestartSomehow",
    "Restart whatever starts the {daemon} on {node}. "
    f"This can destroy running containers where they do not outlive it. {KUBELET_READMITS}",
)
_COMMANDS = {"containerd": "containerd", "cri-o": "crio"}  # by the runtime's name in CRI


class RestartAdvice(NamedTuple):
    """How to restart the kubelet or the runtime on this node."""

    suggested: list[Remedy]  # the remedy, if podthaw can carry it out
    step: NextStep
    values: dict[str, str]


def _restart(case: Case, daemon: str, unit: str | None) -> RestartAdvice:
    manager = services_of(case).manager
    values = {"daemon": daemon, "unit": unit or ""}
    if manager == Manager.TALOS:
        return RestartAdvice(
            [], _RESTART_KUBELET_ON_TALOS if daemon == "kubelet" else _RESTART_RUNTIME_ON_TALOS, values
        )
    if unit is None:
        return RestartAdvice([], _RESTART_SOMEHOW, values)
    if manager == Manager.BOTTLEROCKET:
        return RestartAdvice([], _RESTART_ON_BOTTLEROCKET, values)
    if not may_restart(unit):
        return RestartAdvice([], _RESTART_UNIT, values)
    return RestartAdvice(
        [Remedy(Action.RESTART_SERVICE, ServiceTarget(unit), whole_node=True)], _RESTART_SERVICE, values
    )


def restart_the_kubelet(case: Case) -> RestartAdvice:
    return _restart(case, "kubelet", kubelet_unit(services_of(case)))


def restart_the_runtime(case: Case, name: str | None) -> RestartAdvice:
    command = _COMMANDS.get(name or "")
    return _restart(case, "runtime", runtime_unit(services_of(case), command, socket_of(case)) if command else None)


def restart_a_daemon(case: Case, command: str, unit: str | None) -> RestartAdvice:
    """For a process that is known to be a kubelet or a runtime, with the unit that its cgroup names."""
    service = unit if unit and unit.endswith(".service") else None
    return _restart(case, "runtime" if command in _COMMANDS.values() else "kubelet", service)


def sharing_of(case: Case, device: str) -> Sharing | None:
    return next((entry for entry in case.evidence.sharing if entry.device == device), None) if case.evidence else None


def other_users(case: Case, device: str) -> list[str] | None:
    sharing = sharing_of(case, device)
    return sharing.pods if sharing else None


def on_a_mount(case: Case, action: Action, mount: MountEvidence, target: RemedyTarget) -> Remedy:
    """A remedy that reaches every pod that shares the mount's filesystem."""
    if mount.node_disk:
        return Remedy(action, target, whole_node=True)
    return Remedy(action, target, other_users(case, mount.device))


def resume_process(process: Neighbour) -> Remedy:
    target = ProcessTarget(process.pid, process.command or "", name_process(process))
    return Remedy(Action.RESUME_PROCESS, target, whole_node=process.command in (*RUNTIMES, *KUBELETS))


def kill_outsider(
    case: Case, action: Action, process: Holder | Tracer, held: MountEvidence | None = None
) -> list[Remedy]:
    """The remedy that kills a holder or a tracer. There is none for PID 1, the kubelet or the runtime."""
    if is_part_of_the_node(process.pid, process.command):
        return []
    description = name_process(process)
    affects = []
    if any(task.pid == process.pid for task in case.tasks):
        description += " of the pod itself"
    elif pod := process.pod or process.pod_uid:
        description += f" of the pod {pod}"
        affects.append(pod)
    elif process.unit:
        description += f" of {process.unit}"
    path, device = (held.path, held.device) if held else (None, "")
    return [Remedy(action, ProcessTarget(process.pid, process.command, description, path, device), affects)]
