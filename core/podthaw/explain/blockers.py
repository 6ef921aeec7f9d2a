"""The two things that keep most objects from being deleted: a pod, and a finalizer."""

import json

from podthaw.api.stuck import Cause
from podthaw.bundle.model import Subject
from podthaw.explain.finding import CauseWord, Finding, Impact
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw.remedy.commands import fill
from podthaw.text import listing


class HoldCause(CauseWord):
    POD_TERMINATING = "PodTerminating"
    POD_NOT_DELETED = "PodNotDeleted"
    CLAIM_BOUND = "ClaimBound"
    SNAPSHOT_UNDER_WAY = "SnapshotUnderWay"
    COPY_UNDER_WAY = "CopyUnderWay"
    NOT_DETACHED = "VolumeNotDetached"
    CONVERSION_FAILS = "ConversionWebhookFails"
    API_UNAVAILABLE = "ApiUnavailable"
    CONTENT_UNREAD = "ContentUnread"
    CONTROLLER_ERROR = "ControllerError"
    CONTROLLER_LATE = "ControllerLate"


CHECK_CONTROLLERS = (
    "Check that kube-controller-manager runs, and that no admission webhook refuses its writes. This destroys nothing."
)
_REMOVE_FINALIZER = (
    "Repair the finalizer's controller, or: `kubectl patch {resource} {name} %s--type=json -p {patch}`. "
    "This destroys the chance of the clean-up that the finalizer stands for."
)
_WAIT = "Give it its grace period; `kubectl podthaw why {name} -n {namespace}` says more. This destroys nothing."
_DELETE = "`kubectl delete pod {name} -n {namespace}`, which destroys the pod."
_SCALE = "Scale down or delete {workload} in {namespace}, or it replaces the pod. This destroys the pod."
_USUAL_OWNERS = {
    "batch.kubernetes.io/job-tracking": "the Job controller",
    "foregroundDeletion": "the garbage collector",
    "orphan": "the garbage collector",
    "service.kubernetes.io/load-balancer-cleanup": "the cloud's controller, once it has deleted the load balancer",
    "resource.kubernetes.io/delete-protection": "kube-controller-manager, once no pod uses the devices",
    "external-provisioner.volume.kubernetes.io/finalizer": "the driver's csi-provisioner, once it has deleted the disk",
    "provisioner.storage.kubernetes.io/cloning-protection": "the driver's csi-provisioner",
    "snapshot.storage.kubernetes.io": "the snapshot-controller",
    "external-attacher": "the driver's csi-attacher",
    "kueue.x-k8s.io/managed": "Kueue",
    "workflows.argoproj.io/status": "Argo Workflows",
}


def with_its_owner(finalizer: str) -> str:
    domain = finalizer.partition("/")[0]
    owner = _USUAL_OWNERS.get(finalizer) or _USUAL_OWNERS.get(domain) or f"the controller of {domain}"
    return f"{finalizer} (usually removed by {owner})"


def name_finalizers(names: list[str]) -> str:
    noun = "finalizers" if len(names) > 1 else "finalizer"
    return f"the {noun} {listing(map(with_its_owner, names))}"


def held_by_pod(pod: Pod) -> Finding:
    """If the pod is stuck, the engine puts its cause in this finding's place."""
    if pod.deadline is not None:
        cause, summary, step = HoldCause.POD_TERMINATING, "The pod is terminating, and not overdue yet.", _WAIT
    elif pod.finished:
        cause, summary, step = (
            HoldCause.POD_NOT_DELETED,
            "The pod has not been deleted, though it has finished.",
            _DELETE,
        )
    else:
        cause, summary, step = (
            HoldCause.POD_NOT_DELETED,
            "The pod has not been deleted.",
            _SCALE if pod.workload else _DELETE,
        )
    subject = Subject.of_pod(pod)
    values = {"name": subject.name, "namespace": subject.namespace or "default", "workload": pod.workload or ""}
    stuck = None if pod.deadline is None else subject
    return Finding(subject, cause, summary, fill(step, values), caused_by=stuck, impact=Impact.BLOCKED)


def held_by_finalizers(found: ApiObject, resource: str, but: str | None = None) -> list[Finding]:
    """`resource` is what kubectl calls the object's kind."""
    metadata = found.metadata
    names = [name for name in metadata.finalizers if name != but]
    if not names:
        return []
    path = f"/metadata/finalizers/{metadata.finalizers.index(names[0])}"
    patch = [{"op": "test", "path": path, "value": names[0]}, {"op": "remove", "path": path}]
    values = {
        "resource": resource,
        "name": metadata.name,
        "namespace": metadata.namespace or "",
        "patch": json.dumps(patch, separators=(",", ":")),
    }
    step = fill(_REMOVE_FINALIZER % ("-n {namespace} " if metadata.namespace else ""), values)
    summary = f"It waits for {name_finalizers(names)}."
    return [Finding(Subject.of_object(found), Cause.FINALIZER, summary, step, finalizers=names)]
