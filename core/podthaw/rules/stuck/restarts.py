"""How the kubelet or the runtime is restarted on this node: by the remedy where that can run, and otherwise by hand."""

from typing import NamedTuple

from podthaw.api.stuck import Action
from podthaw.rules.services import Manager, kubelet_unit, may_restart, runtime_unit
from podthaw.rules.stuck.case import Case, Offer
from podthaw.rules.stuck.offers import KUBELET_READMITS, RESTART_COST
from podthaw.rules.stuck.platforms import in_the_admin_container, services_of, socket_of

STEPS = {
    "RestartService": "Use `--action RestartService`.",
    "RestartUnit": (
        "Run `systemctl restart {unit}` as root on {node}. That also restarts whatever else the service runs, which on "
        "a server node is the control plane. It destroys open exec and log streams, and unless the service has "
        f"KillMode=process, as those of k3s, RKE2 and k0s do, any container that it holds. {KUBELET_READMITS}"
    ),
    "RestartOnBottlerocket": (
        f"Run {in_the_admin_container('systemctl restart {unit}')}. {RESTART_COST} {KUBELET_READMITS}"
    ),
    "RestartKubeletOnTalos": (
        f"Restart the kubelet: `talosctl -n {{node}} service kubelet restart`. {RESTART_COST} {KUBELET_READMITS}"
    ),
    # Its API restarts only the kubelet and extensions.
    "RestartRuntimeOnTalos": (
        "Reboot the node, since Talos does not restart its runtime alone: `talosctl -n {node} reboot`. "
        "This destroys every running container on it."
    ),
    "RestartSomehow": (
        "Restart whatever starts the {daemon} on {node}. "
        f"This can destroy running containers where they do not outlive it. {KUBELET_READMITS}"
    ),
}
_COMMANDS = {"containerd": "containerd", "cri-o": "crio"}  # by the runtime's name in CRI


class Restart(NamedTuple):
    offers: list[Offer]  # the remedy, if podthaw can carry it out
    step: str  # a key of STEPS
    values: dict[str, str]


def _restart(case: Case, daemon: str, unit: str | None) -> Restart:
    manager, values = services_of(case).manager, {"daemon": daemon, "unit": unit or ""}
    if manager == Manager.TALOS:
        return Restart([], "RestartKubeletOnTalos" if daemon == "kubelet" else "RestartRuntimeOnTalos", values)
    if unit is None:
        return Restart([], "RestartSomehow", values)
    if manager == Manager.BOTTLEROCKET:
        return Restart([], "RestartOnBottlerocket", values)
    if not may_restart(unit):
        return Restart([], "RestartUnit", values)
    return Restart([Offer(Action.RESTART_SERVICE, unit, {"unit": unit}, whole_node=True)], "RestartService", values)


def restart_the_kubelet(case: Case) -> Restart:
    return _restart(case, "kubelet", kubelet_unit(services_of(case)))


def restart_the_runtime(case: Case, name: str | None) -> Restart:
    command = _COMMANDS.get(name or "")
    return _restart(case, "runtime", runtime_unit(services_of(case), command, socket_of(case)) if command else None)


def restart_a_daemon(case: Case, command: str, unit: str | None) -> Restart:
    """For a process that is known to be a kubelet or a runtime, with the unit that its cgroup names."""
    service = unit if unit and unit.endswith(".service") else None
    return _restart(case, "runtime" if command in _COMMANDS.values() else "kubelet", service)
