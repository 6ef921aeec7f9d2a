"""Rules for a pod whose object the API server does not let go: AdmissionBlocked and Finalizer."""

from podthaw.api.stuck import Action, Cause, Stage
from podthaw.bundle.case import POLICY_DENIES, WEBHOOK_DENIES, WEBHOOK_DOWN, Case
from podthaw.explain.blockers import name_finalizers
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import refusal_of_the_delete, refused_dry_run, unconfirmed_volumes
from podthaw.explain.terminating.steps import RELEASE_COMMAND, NextStep, stuck_because
from podthaw.quotes import gist
from podthaw.remedy.model import FinalizerTarget, Remedy, removal_patch

# AdmissionBlocked

_LIST_WEBHOOKS = "`kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations -o custom-columns=KIND:.kind,NAME:.metadata.name,WEBHOOKS:.webhooks[*].name`"
_WEBHOOK_DOWN = NextStep(
    "WebhookDown",
    f"Bring the backend of the webhook {{name}} back, which destroys nothing. If it is gone for good, find its "
    f"configuration with {_LIST_WEBHOOKS}, and delete that. This destroys the checks that the webhook stood for.",
)
_WEBHOOK_DENIES = NextStep(
    "WebhookDenies",
    f"Change the rule by which the webhook {{name}} refuses, or exempt the pod from it; {_LIST_WEBHOOKS} shows whose it is. "
    "This destroys the protection that the rule gave.",
)
_POLICY_DENIES = NextStep(
    "PolicyDenies",
    "Exempt the pod from the policy: `kubectl edit validatingadmissionpolicy {name}`. "
    "This destroys the protection that the policy gave it.",
)
REFUSERS = (
    (WEBHOOK_DOWN, _WEBHOOK_DOWN, "The admission webhook {} cannot be called"),
    (WEBHOOK_DENIES, _WEBHOOK_DENIES, "The admission webhook {} refuses"),
    (POLICY_DENIES, _POLICY_DENIES, "The admission policy {} refuses"),
)


def admission_blocked(case: Case) -> Finding | None:
    """A webhook or a policy refuses the request that would remove the pod's object."""
    if (pod := case.pod) is None:
        return None
    if said := refusal_of_the_delete(case):
        request = "the kubelet's last delete of the pod"
    elif pod.metadata.finalizers and (said := refused_dry_run(case, of_finalizers=True)):
        request = f"the removal of the finalizer {pod.metadata.finalizers[0]}"
    else:
        return None
    for pattern, step, subject in REFUSERS:
        if match := pattern.search(said.text):
            summary = f"{subject.format(match[1])}, which blocks {request}, and force will not help: {gist(said)}"
            return stuck_because(
                case,
                Cause.ADMISSION_BLOCKED,
                match[1],
                summary,
                Stage.OBJECT,
                step,
                values={"name": match[1]},
                shared_by=match[1],
                quotes=[said],
            )
    return None


# Finalizer

_REMOVABLE_FINALIZER = NextStep(
    "RemovableFinalizer",
    f"Repair the finalizer's controller, or remove the finalizer: {RELEASE_COMMAND}. "
    "This destroys the chance of the clean-up that the finalizer stands for.",
)
_FINALIZER = NextStep(
    "Finalizer",
    "Repair the finalizer's controller, or: `kubectl patch pod {pod} -n {namespace} -p {patch}`. "
    "This destroys the chance of the clean-up that the finalizer stands for.",
)


def finalizer(case: Case) -> Finding | None:
    """The node is done with the pod, but a finalizer's controller is not."""
    pod = case.pod
    if pod is None or not pod.metadata.finalizers or not all(task.sandbox for task in case.tasks):
        return None
    if case.evidence and (case.evidence.task_count or 0) > len(case.tasks):
        return None
    if pod.running_containers and not (pod.finished or pod.mirror or case.no_task_left):
        return None
    if case.kubelet_away and not (pod.finished or pod.metadata.deletion_grace_period_seconds == 0):
        return None
    names = pod.metadata.finalizers
    is_clear = case.shows_nothing_left and not unconfirmed_volumes(case)
    done = is_clear if case.evidence else pod.finished
    lead = "The node is done with the pod, which waits" if done and pod.spec.node_name else "The pod waits"
    summary = f"{lead} for {name_finalizers(names)}."
    return stuck_because(
        case,
        Cause.FINALIZER,
        names[0],
        summary,
        Stage.OBJECT,
        _REMOVABLE_FINALIZER,
        values={"patch": removal_patch(names[0]), "target": names[0]},
        shared_by=names[0],
        suggested=[Remedy(Action.REMOVE_FINALIZERS, FinalizerTarget(name)) for name in names[:8]],
        step_without_remedy=_FINALIZER,
        superseded_by=(Cause.NEVER_STARTED,),
    )
