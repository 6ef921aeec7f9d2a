"""AdmissionBlocked: a webhook or a policy refuses the request that would remove the pod's object."""

import re

from msgspec.structs import replace

from podthaw.api.findings import Quote, Speaker
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding
from podthaw.rules.stuck.quoting import gist, quote
from podthaw.rules.stuck.reports import last_step_failures

_FIND_IT = "`kubectl get validatingwebhookconfigurations,mutatingwebhookconfigurations -o custom-columns=KIND:.kind,NAME:.metadata.name,WEBHOOKS:.webhooks[*].name`"
STEPS = {
    "WebhookDown": (
        f"Bring the backend of the webhook {{name}} back, which destroys nothing. If it is gone for good, find its "
        f"configuration with {_FIND_IT}, and delete that. This destroys the checks that the webhook stood for."
    ),
    "WebhookDenies": (
        f"Change the rule by which the webhook {{name}} refuses, or exempt the pod from it; {_FIND_IT} shows whose it is. "
        "This destroys the protection that the rule gave."
    ),
    "PolicyDenies": (
        "Exempt the pod from the policy: `kubectl edit validatingadmissionpolicy {name}`. "
        "This destroys the protection that the policy gave it."
    ),
}
_REFUSERS = (
    (re.compile(r'failed calling webhook \\*"([^"\\]+)'), "WebhookDown", "The admission webhook {} cannot be called"),
    (re.compile(r'admission webhook \\*"([^"\\]+)\\*" denied'), "WebhookDenies", "The admission webhook {} refuses"),
    (re.compile(r"ValidatingAdmissionPolicy '([^']+)'"), "PolicyDenies", "The admission policy {} refuses"),
)


def is_by_admission(message: str) -> bool:
    return any(pattern.search(message) for pattern, _, _ in _REFUSERS)


def _refused_dry_run(case: Case, of_finalizers: bool) -> Quote | None:
    dry_run = case.facts.dry_run
    if dry_run is None or not dry_run.refusal or dry_run.removes_finalizers != of_finalizers:
        return None
    return replace(quote(Speaker.ADMISSION, dry_run.refusal), at=dry_run.at)


def refusal_of_the_delete(case: Case) -> Quote | None:
    """A dry run is made under our name, which a rule can treat differently, so it counts once only the delete is left."""
    evidence = case.evidence
    logged = next((said for said in last_step_failures(case) if is_by_admission(said.text)), None)
    only_the_delete_is_left = (
        case.nothing_runs and not case.held_mounts and not (evidence and evidence.leftover_cgroups)
    )
    if only_the_delete_is_left and (said := _refused_dry_run(case, of_finalizers=False)):
        return said
    return logged


def admission_blocked(case: Case) -> Finding | None:
    if (pod := case.pod) is None:
        return None
    if said := refusal_of_the_delete(case):
        request = "the kubelet's last delete of the pod"
    elif pod.metadata.finalizers and (said := _refused_dry_run(case, of_finalizers=True)):
        request = f"the removal of the finalizer {pod.metadata.finalizers[0]}"
    else:
        return None
    for pattern, step, subject in _REFUSERS:
        if match := pattern.search(said.text):
            summary = f"{subject.format(match[1])}, which blocks {request}, and force will not help: {gist(said)}"
            return Finding(match[1], summary, Stage.OBJECT, step, {"name": match[1]}, match[1], [said])
    return None
