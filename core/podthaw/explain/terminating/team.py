"""The diagnosis as the pod's own namespace may read it.

The administrator's summary is never reused, since it can name any process, pod, server or webhook, and quotes logs.
This one is built from an allow-list, and nothing is scrubbed. Enum values of the full diagnosis choose fixed sentences,
and `_own_names` fills their placeholders, only with names that belong to the pod. So a new detail in a summary, a quote
or a remedy cannot reach a tenant.
"""

import re
from typing import NamedTuple

from podthaw.api.evidence import Blocked
from podthaw.api.kinds import CLAIM, NAMESPACES, STATEFUL_SET
from podthaw.api.stuck import Cause, Safety, StuckSpec, TaskEvidence
from podthaw.api.usage import TeamDiagnosis
from podthaw.bundle.case import Case, name_processes
from podthaw.bundle.model import NodeState
from podthaw.explain.blockers import with_its_owner
from podthaw.explain.finding import Finding
from podthaw.explain.kernel_waits import known_wait
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.node.waits import WAITS
from podthaw.remedy.commands import fill
from podthaw.remedy.model import removal_patch
from podthaw.text import clip, listing, printable

_NODE_WIDE = (Cause.NODE_UNREACHABLE, Cause.RUNTIME_DOWN, Cause.NODE_OVERLOADED, Cause.NODE_DISK)
_SERVICE_ACCOUNT = "system:serviceaccount:"
_SHOW_THE_REST = "With their rights, `kubectl podthaw why {pod} -n {namespace}` gives the details and the remedy."
# /var/lib/kubelet/pods/UID/volumes/kubernetes.io~csi/NAME/mount, or .../pods/UID/volume-subpaths/NAME/app/0
_VOLUME_FOLDER = re.compile(r"/pods/([^/]+)/(?:volumes/[^/]+|volumeDevices/[^/]+|volume-subpaths)/([^/]+)")


class TeamMessage(NamedTuple):
    """What a team is told of one cause, with placeholders."""

    summary: str
    ask: str  # completes "Ask a cluster administrator to ..."; empty if none is needed
    own_step: str = ""  # needs no more than the role `view` in the namespace, or says which role it needs


_DESCRIBE = "`kubectl describe pod {pod} -n {namespace}`"
_EDITOR = "Whoever has the role edit in {namespace} can"
_RELEASE = "release the pod"
_REBOOT = "drain and reboot {node}"
_STILL_MOUNTED = "The pod's containers have ended, but {volume} is still mounted"
_NEVER_STARTED = "The pod never started: it was deleted while it waited for"
_WAIT_FOR_TIMEOUT = f"Wait for the attempt to time out; {_DESCRIBE} shows each one."
_REFUSED = "the request that would remove the pod's object, and force will not help."
_CHANGE_THE_RULE = "change the rule, or exempt the pod from it"

# For a cause with no row below.
FALLBACK_MESSAGE = TeamMessage("The node or the API server holds the pod up.", "look into it")

BY_CAUSE = {
    Cause.FROZEN: TeamMessage("The pod is frozen, so {processes} cannot shut down.", _RELEASE),
    Cause.FREEZING: TeamMessage(
        "The pod is stuck halfway through being frozen, so {processes} cannot shut down.", _RELEASE
    ),
    Cause.BLOCKED_IO: TeamMessage(
        "The kernel keeps {processes} waiting for {wait}.",
        "bring that storage back, or to end the wait on {node} by force",
    ),
    Cause.TRACED: TeamMessage("A debugger or another tracer does not release {processes}.", "end the tracer"),
    Cause.UNREAPED: TeamMessage(
        "Only zombies are left, and their parent outside the pod does not reap {processes}.",
        "resume or end that parent on {node}",
    ),
    Cause.STARVED: TeamMessage("SIGKILL is pending, but a CPU quota keeps {processes} from exiting.", "lift the quota"),
    Cause.CORE_DUMP: TeamMessage(
        "The kernel is still writing a core dump of {processes}.", "end the dump on {node}", "Wait for the dump."
    ),
    Cause.STUCK_IN_KERNEL: TeamMessage(
        "SIGKILL has not ended {processes}, which the kernel does not let go.",
        _REBOOT,
        "Give a large process a few minutes to free its memory.",
    ),
    Cause.RUNTIME_DOWN: TeamMessage(
        "The container runtime on {node} is down or does not answer, so the pod cannot be stopped.",
        "bring the runtime on {node} back",
    ),
    Cause.HOOK_RUNNING: TeamMessage(
        "The {hook} has not returned.",
        "kill the hook",
        f"Let the hook finish, or end what it waits for; {_DESCRIBE} shows the pod's events.",
    ),
    Cause.NEVER_STARTED: TeamMessage(
        f"{_NEVER_STARTED} a step of its setup, and the node is not done with it.",
        "repair what it waits for on {node}",
        _WAIT_FOR_TIMEOUT,
    ),
    Cause.NOT_KILLED: TeamMessage("No SIGKILL has reached {processes}, long past the deadline.", _RELEASE),
    Cause.NETWORK_TEARDOWN: TeamMessage(
        "The pod's network cannot be torn down, so its sandbox still holds its address.",
        "repair the network plugin on {node}",
    ),
    Cause.RUNTIME_STUCK: TeamMessage(
        "The container runtime on {node} does not finish stopping the pod.", "remove the pod from the runtime"
    ),
    Cause.DEVICE_UNPREPARE: TeamMessage(
        "The pod's containers have ended, but its DRA driver has not released its devices.",
        "repair the DRA driver on {node}",
    ),
    Cause.VOLUME_UNMOUNT: TeamMessage(
        "The pod's containers have ended, but the unmount of {volume} has not finished.",
        "find what keeps it mounted on {node}",
    ),
    Cause.ADMISSION_BLOCKED: TeamMessage(f"An admission webhook refuses {_REFUSED}", _CHANGE_THE_RULE),
    Cause.KUBELET_STUCK: TeamMessage(
        "The kubelet on {node} does not finish cleaning up after the pod.", "restart the kubelet on {node}"
    ),
    Cause.FINALIZER: TeamMessage(
        "The pod waits for {finalizers}.",
        "",
        f"Have the finalizer's controller repaired. {_EDITOR} also remove the finalizer: "
        "`kubectl patch pod {pod} -n {namespace} -p {patch}`. "
        "This destroys the chance of the clean-up that the finalizer stands for.",
    ),
    Cause.NODE_UNREACHABLE: TeamMessage(
        "The node {node} is not Ready, so no kubelet stops the pod or confirms that it has stopped.",
        "bring {node} back, or to confirm that the machine is off",
    ),
    Cause.NODE_OVERLOADED: TeamMessage(
        "The pod's teardown is slow, and its node {node} is overloaded.", "take load off {node}", "Wait a few minutes."
    ),
    Cause.NODE_DISK: TeamMessage(
        "A disk of {node} has failed, so the node cannot finish with the pod.",
        "drain {node}, and to repair or replace it",
    ),
    Cause.UNKNOWN: TeamMessage(
        "No cause was found{unseen}.", "read the kubelet's log on {node}", f"Read the events in {_DESCRIBE}."
    ),
}

_HELD = TeamMessage(f"{_STILL_MOUNTED}: a process outside the pod holds it.", "end that process on {node}")
_DEAD_SERVER = TeamMessage(f"{_STILL_MOUNTED}, most likely since its server does not answer.", "bring the server back")
_UNMOUNT_HANGS = TeamMessage(
    "The pod's containers have ended, but the unmount of {volume} hangs on its storage.", "restore that storage"
)
_CSI_PLUGIN = TeamMessage(
    f"{_STILL_MOUNTED}, and its CSI driver has not unmounted it.", "repair the CSI driver on {node}"
)
_SUSPENDED = TeamMessage("A suspended block device keeps {processes} waiting.", "resume the device on {node}")
_FROZEN_FILESYSTEM = TeamMessage("A frozen filesystem keeps {processes} waiting.", "unfreeze the filesystem on {node}")
_LOST_VOLUME_DATA = TeamMessage(
    "The kubelet on {node} has lost its note of a volume of the pod, and cannot clean it up.",
    "clear the volume's folder on {node}",
)
_KUBELET_DOWN = TeamMessage(
    "The machine {node} is up, but its kubelet is down, so nothing stops the pod.", "bring the kubelet back"
)

# These take precedence over BY_CAUSE. The keys are the names of NextSteps, which a Finding has as its reason.
BY_STEP = {
    "FrozenAncestor": TeamMessage(
        "A cgroup above the pod is frozen, so {processes} cannot shut down.", "thaw that cgroup on {node}"
    ),
    "FrozenFilesystem": _FROZEN_FILESYSTEM,
    "SomeFrozenFilesystem": _FROZEN_FILESYSTEM,
    "SuspendedDevice": _SUSPENDED,
    "SomeSuspendedDevice": _SUSPENDED,
    "GPU": TeamMessage(BY_CAUSE[Cause.BLOCKED_IO].summary, _REBOOT),
    "UnknownWait": TeamMessage("The kernel keeps {processes} in a wait that podthaw does not know.", "look at {node}"),
    "TracerCycle": TeamMessage("{processes} trace each other, and each waits for the other to let it exit.", _REBOOT),
    "StarvedOfMemory": TeamMessage(
        "SIGKILL is pending, but a memory limit keeps {processes} from exiting.", "lift the limit"
    ),
    "CoreDumpHangs": TeamMessage(
        "The core dump of {processes} hangs, and SIGKILL has not ended it.", "repair what takes core dumps on {node}"
    ),
    "WaitsForImage": TeamMessage(
        f"{_NEVER_STARTED} an image.", "check the way from {node} to the registry", _WAIT_FOR_TIMEOUT
    ),
    "WaitsForVolume": TeamMessage(f"{_NEVER_STARTED} a volume.", "repair the storage or its driver", _WAIT_FOR_TIMEOUT),
    "WaitsForInit": TeamMessage(
        f"{_NEVER_STARTED} the init container {{container}}.",
        _RELEASE,
        "See what it is doing with `kubectl logs {pod} -n {namespace} -c {container}`.",
    ),
    "StoppedShim": TeamMessage(
        "The runtime's process for this pod is stopped, so no SIGKILL has reached {processes}.", _RELEASE
    ),
    "StopTimesOut": TeamMessage(
        "Stopping the pod times out, because of the runtime on {node} or of a process that cannot die.",
        "look at the runtime on {node}",
    ),
    "HeldByPod": TeamMessage(f"{_STILL_MOUNTED}: a pod of another namespace holds it.", "restart that pod"),
    "HeldByProcess": _HELD,
    "HeldByDaemon": _HELD,
    "DeadServer": _DEAD_SERVER,
    "UnmountWaitsForServer": _UNMOUNT_HANGS,
    "UnmountHangs": _UNMOUNT_HANGS,
    "CsiPluginGone": TeamMessage(
        f"{_STILL_MOUNTED}: its CSI driver is not running on the node.", "bring the CSI driver back to {node}"
    ),
    "CsiPluginFails": _CSI_PLUGIN,
    "CsiPlugin": _CSI_PLUGIN,
    "StaleSubPath": TeamMessage(f"{_STILL_MOUNTED}, through a subPath whose target is probably stale.", _RELEASE),
    "NodeDiskFull": TeamMessage(
        "A disk of {node} is full, so the node cannot finish with the pod.", "free space on {node}"
    ),
    "NetDeviceLeaked": TeamMessage(
        "The kernel of {node} cannot free a network interface, so the pod's network stays.", _REBOOT
    ),
    "FilesInMountPoint": TeamMessage(
        "Files lie in the folder of {volume} on {node}, though it is unmounted. They can be data that the pod meant to write to it.",
        "move them away, and to keep them for you",
    ),
    "DeviceFailed": TeamMessage(f"{_STILL_MOUNTED}, and the disk behind it has failed.", "restore that disk"),
    "CheckServer": _DEAD_SERVER,
    "WebhookDown": TeamMessage(
        f"An admission webhook cannot be called, which blocks {_REFUSED}", "bring its backend back"
    ),
    "PolicyDenies": TeamMessage(f"An admission policy refuses {_REFUSED}", _CHANGE_THE_RULE),
    "VolumeFolder": _LOST_VOLUME_DATA,
    "VolumeFolderOnly": _LOST_VOLUME_DATA,
    "NodeNotReady": TeamMessage("The kubelet on {node} is up, but calls its node not Ready.", "repair {node}"),
    "KubeletDown": _KUBELET_DOWN,
    "KubeletDownOnPurpose": _KUBELET_DOWN,
    "NodeGone": TeamMessage(
        "The node {node} no longer exists, so no kubelet confirms that the pod has stopped.",
        "confirm that the machine is off, and then to force the deletion",
    ),
    "SuspectAdmission": TeamMessage(
        "The pod's containers have ended, yet its object stays{unseen}.",
        "check whether admission refuses the delete, or a volume is stuck",
    ),
    "Unscheduled": TeamMessage(
        "The pod was never scheduled and has no finalizer, yet its object is still there.",
        "",
        f"{_EDITOR} delete it once more: `kubectl delete pod {{pod}} -n {{namespace}} --force`. "
        "This destroys only the object.",
    ),
}

HELD_BY_OWN_POD = TeamMessage(
    f"{_STILL_MOUNTED}: the pod {{holder}} holds it.",
    "",
    f"{_EDITOR} restart the holder: `kubectl delete pod {{holder}} -n {{namespace}}`. "
    "This destroys that pod's unsaved state.",
)
_ORPHANED = TeamMessage("The pod's object is gone, but {processes} still runs.", _RELEASE)
_MIRROR = TeamMessage(
    "This is the mirror of a static pod: deleting it stops nothing, and the kubelet has not replaced it yet.",
    BY_CAUSE[Cause.UNKNOWN].ask,
)
_IN_GRACE_PERIOD = TeamMessage("The pod is still in its grace period.", "", "Wait until that is over.")


def requester_for(namespace: str | None, user: str | None) -> str | None:
    """The user's name as that namespace may see it. A service account's name would give away its own namespace."""
    if user and user.startswith(_SERVICE_ACCOUNT) and not user.startswith(f"{_SERVICE_ACCOUNT}{namespace}:"):
        return "a service account of another namespace"
    return user


def _own_holder(finding: Finding, namespace: str | None) -> str:
    """The pod that holds the mount, if it is of that namespace."""
    holder = finding.caused_by
    return holder.name if holder and holder.namespace == namespace else ""


def _message_for(case: Case, cause: str, finding: Finding, namespace: str | None) -> TeamMessage:
    if _own_holder(finding, namespace):
        return HELD_BY_OWN_POD
    if cause == Cause.UNKNOWN:
        if case.pod is None:
            return _ORPHANED
        if case.pod.mirror:
            return _MIRROR
        if (case.overdue_seconds or 0) < 0:
            return _IN_GRACE_PERIOD
    return BY_STEP.get(finding.reason) or BY_CAUSE.get(Cause(cause), FALLBACK_MESSAGE)


def _tasks_at_fault(case: Case, cause: str) -> list[TaskEvidence]:
    tasks = []
    if cause == Cause.BLOCKED_IO:
        tasks = [task for task in case.tasks if task.steady and (task.state == "D" or known_wait(case, task))]
    elif cause == Cause.TRACED:
        tasks = [task for task in case.tasks if task.state == "t" or task.tracer]
    elif cause == Cause.CORE_DUMP:
        tasks = [task for task in case.tasks if task.core_dumping]
    elif cause in (Cause.STARVED, Cause.STUCK_IN_KERNEL):
        tasks = [task for task in case.live_tasks if task.kill_pending]
    return tasks or case.live_tasks or case.tasks


def _volume(case: Case, finding: Finding) -> str:
    """Names the blocking volume only if its folder lies in the pod's own."""
    match = _VOLUME_FOLDER.search(finding.blocker)
    if match and case.pod and match[1] == case.pod.cgroup_uid:
        return f"the volume {match[2]}"
    return "one of its filesystems"


def _missing_evidence(case: Case) -> str:
    if case.evidence:
        return ""
    node_state = ", and the node's state could not be read" if case.node is NodeState.UNKNOWN else ""
    return f"; there is no fresh evidence from the node{node_state}"


def _own_names(case: Case, cause: str, finding: Finding, spec: StuckSpec) -> dict[str, str]:
    """Every value that a sentence can hold. A finding's value is taken only if the pod's own object has it too."""
    pod = case.pod
    finalizers = pod.metadata.finalizers if pod else []
    containers = {status.name for status in pod.statuses} if pod else set()
    container, _, hook = finding.blocker.partition("/")
    container = container if container in containers else ""
    waits = {wait.blocker: wait.waiting_for for wait in WAITS}
    return {
        "pod": spec.pod_name,
        "namespace": spec.namespace or "",
        "node": spec.node_name or "",
        "processes": name_processes(_tasks_at_fault(case, cause)) or "its processes",
        "container": container,
        "hook": f"{hook} hook of container {container}" if container and hook in ("preStop", "postStart") else "hook",
        "volume": _volume(case, finding),
        "holder": _own_holder(finding, spec.namespace),
        "wait": waits.get(finding.blocker, "a filesystem"),
        "finalizers": listing(f"the finalizer {with_its_owner(name)}" for name in finalizers),
        "patch": removal_patch(finalizers[0]) if finalizers else "",
        "unseen": _missing_evidence(case),
    }


def _next_step(case: Case, message: TeamMessage, names: dict[str, str], podthaw_will_act: bool) -> str:
    own_step = "Wait: podthaw will try to release it." if podthaw_will_act else message.own_step
    sentences = [fill(own_step, names)] if own_step else []
    if message.ask:
        lead = "If it stays, ask" if own_step else "Ask"
        sentences += [
            f"{lead} a cluster administrator to {message.ask.format_map(names)}.",
            fill(_SHOW_THE_REST, names),
        ]
    if claims := [claim.name for claim in case.facts.deleted_claims]:
        sentences.append(f"The claim {listing(claims)} may be deleted with the pod, and its data with it.")
    return " ".join(sentences)


def _force_delete_reason(case: Case, verdict: str) -> str:
    if verdict == Safety.REFUSED:
        return "It will not help: a forced delete passes through the same admission."
    if verdict == Safety.SAFE:
        reason = "Nothing of the pod is left on the node." if case.evidence else "The pod was never scheduled."
    elif case.evidence is None:
        reason = "There is no fresh evidence from the node, so the pod's processes may still run."
    elif verdict != Safety.UNSAFE:
        reason = "podthaw cannot rule out that something of the pod is left on the node."
    elif case.evidence.task_count != 0 and not case.no_task_left:
        reason = "Processes of the pod are still on the node, and a replacement could start beside them."
    else:
        reason = "The node still holds the pod's sandbox, mounts or devices, which a replacement could collide with."
    if case.pod and case.pod.metadata.finalizers:
        reason += " Force deletion will not remove the pod while it has a finalizer."
    return reason


def _is_own(blocked: Blocked, namespace: str | None) -> bool:
    if blocked.kind == NAMESPACES.name:
        return blocked.name == namespace
    return blocked.kind in (CLAIM.name, STATEFUL_SET.name) and blocked.namespace == namespace


def _group(case: Case, cause: str, node: str | None) -> str | None:
    if cause == Cause.FINALIZER and case.pod:
        return f"{cause}: {case.pod.metadata.finalizers[0]}"
    return f"{cause}: {node}" if cause in _NODE_WIDE else None


def for_the_team(examination: Examination, spec: StuckSpec, podthaw_will_act: bool = False) -> TeamDiagnosis:
    case, finding, diagnosis = examination
    cause = finding.cause
    message = _message_for(case, cause, finding, spec.namespace)
    names = _own_names(case, cause, finding, spec)
    return TeamDiagnosis(
        cause=cause,
        summary=clip(printable(message.summary.format_map(names)), 1000),
        force_delete=diagnosis.force_delete,
        force_delete_reason=_force_delete_reason(case, diagnosis.force_delete),
        next_step=_next_step(case, message, names, podthaw_will_act),
        stage=diagnosis.stage,
        group=_group(case, cause, spec.node_name),
        other_causes=diagnosis.other_causes,
        blocks=[blocked for blocked in diagnosis.blocks if _is_own(blocked, spec.namespace)],
        evidence_sampled_at=case.evidence.sampled_at if case.evidence else None,
    )
