"""Finalizer: the node is done, and a controller is not."""

import json

from podthaw.api.stuck import Action, Stage
from podthaw.rules.stuck.case import Case, Finding, Offer
from podthaw.rules.stuck.causes.never_started import never_started
from podthaw.rules.stuck.offers import RELEASE
from podthaw.rules.stuck.progress import unconfirmed_volumes
from podthaw.rules.text import listing

STEPS = {
    "RemovableFinalizer": (
        f"Repair the finalizer's controller, or remove the finalizer: {RELEASE}. "
        "This destroys the chance of the clean-up that the finalizer stands for."
    ),
    "Finalizer": (
        "Repair the finalizer's controller, or: `kubectl patch pod {pod} -n {namespace} -p {patch}`. "
        "This destroys the chance of the clean-up that the finalizer stands for."
    ),
}
_USUAL_OWNERS = {
    "batch.kubernetes.io/job-tracking": "the Job controller",
    "foregroundDeletion": "the garbage collector",
    "orphan": "the garbage collector",
    "kueue.x-k8s.io/managed": "Kueue",
    "workflows.argoproj.io/status": "Argo Workflows",
}


def removal_patch(name: str) -> str:
    """A strategic merge patch that takes away this one finalizer."""
    return json.dumps({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}}, separators=(",", ":"))


def owner_of(name: str) -> str:
    return _USUAL_OWNERS.get(name) or f"the controller of {name.partition('/')[0]}"


def finalizer(case: Case) -> Finding | None:
    pod = case.pod
    if pod is None or not pod.metadata.finalizers or not all(task.sandbox for task in case.tasks):
        return None
    if never_started(case):
        return None
    if case.evidence and (case.evidence.task_count or 0) > len(case.tasks):
        return None
    if pod.running_containers and not (pod.finished or pod.mirror or case.no_task_left):
        return None
    if case.kubelet_away and not (pod.finished or pod.metadata.deletion_grace_period_seconds == 0):
        return None
    names = pod.metadata.finalizers
    owned = listing(f"{name} (usually removed by {owner_of(name)})" for name in names)
    is_clear = case.shows_nothing_left and not unconfirmed_volumes(case)
    done = is_clear if case.evidence else pod.finished
    lead = "The node is done with the pod, which waits" if done and pod.spec.node_name else "The pod waits"
    summary = f"{lead} for the finalizer{'s' * (len(names) > 1)} {owned}."
    return Finding(
        names[0],
        summary,
        Stage.OBJECT,
        "RemovableFinalizer",
        {"patch": removal_patch(names[0]), "target": names[0]},
        names[0],
        offers=[Offer(Action.REMOVE_FINALIZERS, name, {"patch": removal_patch(name)}) for name in names[:8]],
        step_without_remedy="Finalizer",
    )
