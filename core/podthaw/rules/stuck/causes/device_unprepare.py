"""DeviceUnprepare: a DRA driver has not released the pod's devices, so the kubelet does not go on to its volumes."""

import re

from podthaw.api.pods import Pod
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_not_done
from podthaw.rules.stuck.progress import may_hold_devices, may_still_start
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import device_failures, stop_failures, unmount_failures
from podthaw.rules.text import listing

_PODS_HERE = "`kubectl get pods -A -o wide --field-selector spec.nodeName={node}`"
_THEN = "This destroys nothing, and the kubelet then finishes by itself."
STEPS = {
    "DraDriverGone": (
        "Bring the node plugin of the driver {driver} back to {node}, also if you meant to uninstall it: "
        f"`kubectl get daemonsets -A` shows whether it is still deployed. {_THEN}"
    ),
    "DraDriverFails": (
        "Find the driver with `kubectl describe resourceclaim {claim} -n {namespace}`, and its node plugin among "
        f"{_PODS_HERE}. Read that plugin's log, and restart it or bring it back. {_THEN}"
    ),
    "SomeDraDriverFails": (
        "Find the driver with `kubectl describe resourceclaims -n {namespace}`, and its node plugin among "
        f"{_PODS_HERE}. Read that plugin's log, and restart it or bring it back. {_THEN}"
    ),
}
# DRA driver gpu.example.com is not registered
# plugin name gpu.example.com not found in the list of registered DRA plugins
_UNREGISTERED = re.compile(r"DRA driver ([\w.-]+) is not registered|plugin name ([\w.-]+) not found in the list")


def _claim_names(pod: Pod) -> list[str]:
    """A claim that was made from a template has its name in the pod's status."""
    claims = [*pod.spec.resource_claims, *pod.status.resource_claim_statuses, pod.status.extended_resource_claim_status]
    return list(dict.fromkeys(claim.resource_claim_name for claim in claims if claim and claim.resource_claim_name))


def _stopped_short_of_its_last_phase(case: Case, pod: Pod) -> bool:
    """Between stopping the sandbox and setting that phase, the kubelet does nothing but unprepare the devices."""
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and (runtime.problem or any(sandbox.state != "NotReady" for sandbox in runtime.sandboxes)):
        return False
    if pod.running_containers or may_still_start(pod) or stop_failures(case) or unmount_failures(case):
        return False
    return may_hold_devices(pod)


def device_unprepare(case: Case) -> Finding | None:
    pod = kubelet_not_done(case)
    if pod is None or case.tasks:
        return None
    errors = device_failures(case)
    if not errors and not _stopped_short_of_its_last_phase(case, pod):
        return None
    claims = _claim_names(pod)
    devices = f"the devices of the ResourceClaim {listing(claims)}" if claims else "its devices"
    lead = "The pod's containers have ended, but"
    if errors and (match := _UNREGISTERED.search(errors[0].text)):
        driver = match[1] or match[2]
        summary = f"{lead} the DRA driver {driver} is not running on the node, and only it can release {devices}."
        shared_by = f"{driver} on {pod.spec.node_name}"
        return Finding(driver, summary, Stage.DEVICES, "DraDriverGone", {"driver": driver}, shared_by, errors[:1])
    if errors:
        summary = f"{lead} its DRA driver fails to release {devices}: {gist(errors[0])}"
    else:
        summary = (
            f"{lead} the kubelet has not called it finished. It first has the DRA driver release {devices}, "
            "so suspect that driver. No error of it was seen."
        )
    step, values = ("DraDriverFails", {"claim": claims[0]}) if len(claims) == 1 else ("SomeDraDriverFails", {})
    blocker = claims[0] if claims else "devices"
    return Finding(blocker, summary, Stage.DEVICES, step, values, quotes=errors[:1], may_be_slowness=not errors)
