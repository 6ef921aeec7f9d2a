"""The repairs on offer for a node's daemon or a running pod. A repair is a remedy that keeps every pod.

`why` shows a daemon's repairs from its published finding. The sidecar works them out again from fresh evidence, when
`podthaw release` asks what is on offer, and once more before it acts.
"""

from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.release import Offer
from podthaw.api.stuck import Action, Evidence, NodeServices, RemedyRecord
from podthaw.bundle.case import Case, is_at_or_below, name_processes
from podthaw.explain.kernel_waits import blockage_of
from podthaw.explain.terminating.blocked_io import blocked_io
from podthaw.explain.terminating.suggestions import restart_a_daemon
from podthaw.kube.pods import Pod
from podthaw.node.services import AGENT_UNITS
from podthaw.node.waits import RUNTIMES
from podthaw.remedy.catalog import REPAIR_ACTIONS
from podthaw.remedy.description import describe_remedy
from podthaw.remedy.model import FrozenTarget, ProcessTarget, Remedy, ServiceTarget
from podthaw.text import clip, listing, printable

_CATCHES_UP = "The kubelet then stops the pods that were deleted or evicted meanwhile."


class SickDaemon(NamedTuple):
    command: str  # the kernel's short name, such as kubelet or containerd
    pid: int | None  # None if it does not run
    unit: str | None  # its service, as `node.services.kubelet_unit` or `runtime_unit` gives it
    is_stopped: bool = False  # by a signal. SIGCONT does not free it from a tracer
    frozen_cgroup: str | None = None  # the one that was frozen itself, such as /system.slice/kubelet.service
    is_cgroup_v2: bool = True
    restart_helps: bool = True  # False if it would only fail or hang again


class Repairs(NamedTuple):
    """What a look at a node or a running pod has found."""

    offer: Offer
    remedies: list[Remedy] = []  # those of the offer, with their whole targets


def daemon_repairs(services: NodeServices | None, daemon: SickDaemon) -> list[Remedy]:
    """The least destructive comes first."""
    name = f"{daemon.command} (PID {daemon.pid})"
    remedies = []
    if daemon.pid and daemon.frozen_cgroup:  # a frozen process takes no SIGCONT, so this is first
        frozen = FrozenTarget((daemon.frozen_cgroup,), daemon.is_cgroup_v2, name, unit=daemon.unit)
        remedies.append(Remedy(Action.THAW, frozen, whole_node=True))
    if daemon.pid and daemon.is_stopped:
        remedies.append(Remedy(Action.RESUME_PROCESS, ProcessTarget(daemon.pid, daemon.command, name), whole_node=True))
    if daemon.restart_helps and not daemon.frozen_cgroup:
        # The runtime of k3s, RKE2 or k0s can be dead while its unit, which is the kubelet's, still runs.
        is_down = daemon.pid is None and not (daemon.command in RUNTIMES and daemon.unit in AGENT_UNITS)
        for restart in restart_a_daemon(Case.of_node(services), daemon.command, daemon.unit).suggested:
            remedies.append(replace(restart, target=ServiceTarget(restart.target.name, is_down)))
    return remedies


def daemon_remedies(node: str, services: NodeServices | None, daemon: SickDaemon) -> list[RemedyRecord]:
    """The same for a NodeFinding. Empty where podthaw can do nothing, as on Talos for a restart."""
    records = [describe_remedy(Case.of_node(services, node), remedy) for remedy in daemon_repairs(services, daemon)]
    return [replace(record, destroys=f"{record.destroys} {_CATCHES_UP}") for record in records]


def _thaw(case: Case, pod: Pod) -> Remedy:
    cgroups = tuple(sorted(cgroup.path for cgroup in case.cold_cgroups if cgroup.self_frozen))
    ids = [key for key in pod.container_names if any(key in path.rpartition("/")[2] for path in cgroups)]
    names = [pod.container_names[key] for key in ids]
    description = f"the pod {pod.full_name}"
    if len(names) == len(cgroups):
        description = f"container {listing(names)} of {description}"
    under_containerd = any((status.container_id or "").startswith("containerd://") for status in pod.statuses)
    target = FrozenTarget(
        cgroups, case.is_cgroup_v2, description, case.uid, container_ids=tuple(ids) if under_containerd else ()
    )
    return Remedy(Action.THAW, target)


def _frozen(case: Case, pod: Pod) -> tuple[str, list[Remedy]] | None:
    held = [task for task in case.tasks if case.held_by_freezer(task)]
    if (origin := case.freezer_origin) is None:
        return None
    summary = f"The cgroup freezer holds {name_processes(held) or 'its processes'}."
    if above := next((cgroup for cgroup in case.cold_cgroups if cgroup.ancestor), None):
        return f"{summary} The frozen cgroup, {above.path}, lies above the pod, so podthaw leaves it alone.", []
    own = [cgroup for cgroup in case.cold_cgroups if cgroup.self_frozen]
    if not any(is_at_or_below(origin.path, cgroup.path) for cgroup in own):
        return f"{summary} Which cgroup was frozen could not be read.", []
    return f"{summary} A backup or a checkpoint may be in progress.", [_thaw(case, pod)]


def _hung(case: Case) -> tuple[str, list[Remedy]] | None:
    if (finding := blocked_io(case)) is None:
        return None
    remedies = [remedy for remedy in finding.remedies if remedy.action in REPAIR_ACTIONS]
    progress = " A backup or a snapshot may be in progress." if remedies else ""
    return f"{finding.summary}{progress}", remedies


def pod_repairs(pod: Pod, evidence: Evidence) -> Repairs:
    # With no pod in the Case, the rule for a blocked task takes no account of a deletion.
    case = Case.of_evidence(evidence, pod.metadata.uid, pod.spec.node_name)
    found = _frozen(case, pod) or _hung(case)
    if found is None:
        if case.no_task_left:
            return Repairs(Offer("No container of it runs."))
        if evidence.task_count is None or not evidence.complete:
            return Repairs(Offer(f"Nothing was seen to hold it, but {listing(evidence.gaps, 2)}."))
        return Repairs(Offer("It is not frozen, and waits for no filesystem or device.", well=True))
    summary, remedies = found
    blockage = blockage_of(case)
    held = [task for task in case.tasks if case.held_by_freezer(task) or (blockage and task in blockage.tasks)]
    killed = tuple(sorted({task.pid for task in held if task.kill_pending}))
    remedies = [replace(remedy, pending_kills=killed) for remedy in remedies]
    records = [describe_remedy(case, remedy) for remedy in remedies]
    return Repairs(Offer(clip(printable(summary), 1000), remedies=records), remedies)
