"""What the causes share when they point to a remedy."""

from podthaw.api.findings import Holder, Sharing, Tracer
from podthaw.api.stuck import Action, MountEvidence, Neighbour
from podthaw.rules.stuck.case import Case, Offer, name_process
from podthaw.rules.stuck.platforms import DEBUG_PREFIX
from podthaw.rules.waits import KUBELETS, RUNTIMES, is_part_of_the_node

POD_TO_RELEASE = "release {pod} -n {namespace}"
RELEASE = f"`kubectl podthaw {POD_TO_RELEASE}`"
RESTART_COST = (
    "Running containers outlive that, but it destroys open exec and log streams, and a restarted kubelet can briefly "
    "mark pods not Ready."
)
# The remedy RestartService checks for this and refuses. A restart by hand does not.
KUBELET_READMITS = "A restarted kubelet kills running pods whose node selector or affinity no longer matches the node."


def on_the_node(command: str) -> str:
    """For what podthaw has no remedy for. It needs a kubelet and a runtime that can still start a pod."""
    return f"`{DEBUG_PREFIX}{command}`"


def sharing_of(case: Case, device: str) -> Sharing | None:
    return next((entry for entry in case.evidence.sharing if entry.device == device), None) if case.evidence else None


def other_users(case: Case, device: str) -> list[str] | None:
    sharing = sharing_of(case, device)
    return sharing.pods if sharing else None


def on_a_mount(case: Case, action: Action, mount: MountEvidence, **values: str) -> Offer:
    values |= {"mount": mount.path, "device": mount.device, "type": mount.type}
    return Offer(
        action, mount.path, values, [] if mount.node_disk else other_users(case, mount.device), mount.node_disk
    )


def resume(process: Neighbour) -> Offer:
    values = {"pid": str(process.pid), "command": process.command or "", "process": name_process(process)}
    return Offer(Action.RESUME_PROCESS, str(process.pid), values, whole_node=process.command in (*RUNTIMES, *KUBELETS))


def kill_outsider(case: Case, action: Action, process: Holder | Tracer, **values: str) -> list[Offer]:
    """Nothing for PID 1, the kubelet or the runtime."""
    if is_part_of_the_node(process.pid, process.command):
        return []
    pod = process.pod or process.pod_uid
    if any(task.pid == process.pid for task in case.tasks):
        home, pod = " of the pod itself", None
    else:
        home = f" of the pod {pod}" if pod else f" of {process.unit}" if process.unit else ""
    values |= {"pid": str(process.pid), "command": process.command, "process": f"{name_process(process)}{home}"}
    return [Offer(action, str(process.pid), values, [pod] if pod else [])]
