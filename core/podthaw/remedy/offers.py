"""MERGED"""

from collections.abc import Iterable, Sequence

from podthaw.api.stuck import (
    Action,
    ActionRecord,
    Bystander,
    Cause,
    Freezer,
    Harm,
    Outcome,
    RemedyRecord,
    Safety,
)
from podthaw.bundle.case import Case
from podthaw.kube.pods import Pod
from podthaw.node.mount_paths import csi_volume
from podthaw.node.services import AGENT_UNITS, Manager, daemon_of, holds_the_kubelet
from podthaw.remedy.catalog import ACTIONS, ActionEntry, Program
from podthaw.remedy.commands import fill, fits, pod_placeholders
from podthaw.remedy.model import PodTarget, Remedy, UnmountMethod, UnmountTarget
from podthaw.remedy.platforms import adapt_by_hand, from_a_pod, services_of, socket_of
from podthaw.text import clip, printable

# MERGED: What a remedy does to pods other than the stuck one, and how they recover.

# A forced unmount of these only fails the requests in flight. CephFS, FUSE and Lustre shut down for good.
_SURVIVE_A_FORCED_UNMOUNT = ("nfs", "cifs", "smb3")
_MAY_HAVE_TAKEN_EFFECT = (Outcome.SUCCEEDED, Outcome.FAILED, Outcome.INTERRUPTED)
_STATIC_OWNER = "Node/"

REMOUNT = "A CSI driver mounts it anew once no pod on the node uses the volume; a hostPath must be mounted anew by hand"


def harm_of(remedy: Remedy) -> Harm | None:
    """None for a remedy that leaves the pods that it reaches working, such as a thaw."""
    if remedy.action in (Action.KILL_HOLDER, Action.KILL_TRACER):
        return Harm.PROCESS_KILLED
    if remedy.action is Action.ABORT_FUSE:
        return Harm.MOUNT_BROKEN
    if isinstance(remedy.target, UnmountTarget) and remedy.target.method is UnmountMethod.FORCE:
        survives = remedy.target.filesystem.startswith(_SURVIVE_A_FORCED_UNMOUNT)
        return Harm.REQUESTS_FAILED if survives else Harm.MOUNT_BROKEN
    return None


def as_bystander(pod: Pod, harm: Harm) -> Bystander:
    metadata = pod.metadata
    return Bystander(
        metadata.namespace or "default", metadata.name, metadata.uid, harm, pod.workload, pod.deadline is not None
    )


def _only_serves(pod: Pod, path: str) -> bool:
    """A CSI node plugin sees every CSI volume. It is not broken with one, and restarting it could break the rest."""
    host_paths = [volume.host_path.path for volume in pod.spec.volumes if volume.host_path]
    return csi_volume(path) is not None and any("/kubelet/plugins/" in host_path for host_path in host_paths)


def bystanders_of(remedy: Remedy, pods: Iterable[Pod]) -> list[Bystander]:
    """Those of the node's pods that the remedy harms."""
    harm, reached = harm_of(remedy), set(remedy.affects or ())
    if harm is None:
        return []
    return [
        as_bystander(pod, harm)
        for pod in sorted(pods, key=lambda pod: pod.full_name)
        if (remedy.whole_node or pod.full_name in reached or pod.cgroup_uid in reached)
        and not _only_serves(pod, remedy.target.name)
    ]


def harmed_by(action: ActionRecord) -> list[Bystander]:
    """An action that failed or was interrupted may still have done its harm."""
    return action.bystanders if action.outcome in _MAY_HAVE_TAKEN_EFFECT else []


def how_to_restart(bystander: Bystander) -> str:
    if (bystander.workload or "").startswith(_STATIC_OWNER):
        return f"move the static manifest of {bystander.name} out of the kubelet's folder and back"
    names = f"pod {bystander.name} -n {bystander.namespace}"
    if bystander.workload is None:
        return f"kubectl get {names} -o yaml | kubectl replace --force -f -"  # no controller would recreate it
    return f"kubectl delete {names}"


def event_message(action: ActionRecord, bystander: Bystander) -> str:
    """For the bystander's own namespace. The stuck pod, its paths and its PodRelease are not named: they may be another tenant's."""
    match bystander.harm:
        case Harm.MOUNT_BROKEN:
            effect = "A filesystem that this pod has mounted was shut down, and every access to it fails from now on."
            step = f"{REMOUNT}. To recover, recreate this pod"
        case Harm.REQUESTS_FAILED:
            effect = (
                "Pending reads and writes failed on a network filesystem that this pod has mounted, so data may be lost. "
                "The mount works again once its server is back."
            )
            step = "If the application does not recover from the I/O errors, recreate this pod"
        case _:
            effect = f"A process of this pod (PID {action.target} on the node) was killed, and its unsaved state lost."
            step = "If the pod needs that process and has not started it again, recreate the pod"
    who = action.requested_by or "An unknown user"
    cause = f"{who} approved podthaw's {action.action} at {action.at}, to release another pod of this node."
    if action.outcome != Outcome.SUCCEEDED:
        cause += " The action did not finish cleanly, so check whether the following happened."
    if bystander.terminating:
        return f"{cause} {effect} This pod was already being deleted, so it needs no restart."
    return f"{cause} {effect} {step}: {how_to_restart(bystander)}"


# MERGED: Which remedies a finding leads to, and in what words.

_FREEZER_STATES = {Cause.FROZEN: Freezer.FROZEN, Cause.FREEZING: Freezer.FREEZING}
_UNCLEAN_CRIO = (
    "If crio does not stop in time, systemd kills it; from 1.31 it then checks its storage, and wipes all images and "
    "containers if it cannot repair it."
)


def _applies(entry: ActionEntry, case: Case) -> bool:
    if entry.action is Action.KILL_ORPHANS:
        return case.orphaned and "-" in case.uid  # a static pod's UID is a hash, and it needs no object
    if case.orphaned:
        return entry.target is None
    if case.pod is None:  # a recording without objects
        return entry.carried_out_by is Program.SIDECAR
    # Where a finalizer holds the pod, force deletion would do nothing.
    return not (case.pod.mirror or (entry.action is Action.FORCE_DELETE and case.pod.metadata.finalizers))


def _whole_pod(case: Case, cause: Cause) -> PodTarget:
    origin = case.freezer_origin
    is_the_cause = origin is not None and origin.freezer == _FREEZER_STATES.get(cause)
    pids = tuple(sorted({task.pid for task in case.live_tasks}))
    return PodTarget(case.uid, pids, origin.path if origin and is_the_cause else None, case.is_cgroup_v2)


def remedies_on_offer(case: Case, cause: Cause, verdict: Safety, suggested: Sequence[Remedy]) -> list[Remedy]:
    """Those that the catalog allows for the cause, least destructive first: the suggested ones, and any for the whole pod."""
    offered: list[Remedy] = []
    for entry in ACTIONS.values():
        if cause not in entry.causes or not _applies(entry, case) or not entry.proof.holds(case, verdict):
            continue
        if named := [remedy for remedy in suggested if remedy.action is entry.action]:
            offered += named
        elif entry.target:
            offered.append(Remedy(entry.action, _whole_pod(case, cause)))
    return offered


def _destroys(remedy: Remedy) -> str:
    """The table's sentence, and what this target adds to it."""
    sentences = [ACTIONS[remedy.action].destroys]
    if remedy.action is Action.RESTART_SERVICE:
        if remedy.target.name in AGENT_UNITS:
            sentences.append("The kubelet and the runtime both restart with it.")
        elif not holds_the_kubelet(remedy.target.name):
            sentences.append("On some systems, such as OpenShift, the kubelet restarts with it.")
        sentences.append(
            "A restarted kubelet before 1.35 takes pods with a readiness probe out of their Services for a moment. "
            "It also kills pods whose node selector or affinity no longer matches; podthaw refuses if there is one."
        )
        if daemon_of(remedy.target.name) == "crio":
            sentences.append(_UNCLEAN_CRIO)
    elif remedy.action is Action.UNMOUNT and harm_of(remedy) is Harm.MOUNT_BROKEN:
        sentences.append(
            "The filesystem is shut down for every pod that shares it, and stays so after its server is back, "
            "until it is mounted anew and those pods are recreated."
        )
    elif remedy.action is Action.UNMOUNT and harm_of(remedy) is Harm.REQUESTS_FAILED:
        sentences.append("The pending reads and writes of every pod that shares the filesystem fail.")
    return " ".join(sentences)


def _by_hand(case: Case, remedy: Remedy, values: dict[str, str]) -> str | None:
    entry = ACTIONS[remedy.action]
    if entry.by_hand is None:
        return None
    usual = entry.by_hand if isinstance(entry.by_hand, str) else entry.by_hand[remedy.target.identity.how]
    command, values = adapt_by_hand(usual, remedy, case), values | {"endpoint": f"unix://{socket_of(case)}"}
    if command is None or not fits(command, values):
        return None
    filled = fill(command, values, is_a_command=True)
    if entry.carried_out_by is Program.SIDECAR and services_of(case).manager == Manager.TALOS:
        return from_a_pod(filled, values["node"])
    return filled


def as_record(case: Case, remedy: Remedy) -> RemedyRecord:
    entry, uid = ACTIONS[remedy.action], case.uid
    in_cgroups = {
        "uid_pattern": f"*pod{uid.replace('-', '?')}*",
        "uid_start": f"pod{uid[:8]}",
    }  # systemd writes _ for -
    values = pod_placeholders(case) | remedy.target.placeholders | in_cgroups | {"target": remedy.target.name}
    return RemedyRecord(
        remedy.action,
        remedy.target.name,
        clip(printable(entry.remedy.format_map(values)), 700),
        _destroys(remedy),
        remedy.affects or [],
        affects_unknown=remedy.affects is None,
        whole_node=remedy.whole_node,
        by_hand=_by_hand(case, remedy, values),
        id=remedy.id,
    )
