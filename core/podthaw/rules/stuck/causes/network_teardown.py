"""NetworkTeardown: the network plugin fails to remove the sandbox."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work
from podthaw.rules.text import clip

STEPS = {
    "NetworkTeardown": (
        "Repair or restart the network plugin on {node}, which destroys nothing; the kubelet retries. "
        "Force deletion can leak the pod's address."
    ),
}


def network_teardown(case: Case) -> Finding | None:
    pod, event = kubelet_at_work(case), case.event("FailedKillPod", "network", "cni")
    if pod is None or event is None or (case.evidence and not case.no_task_left):
        return None
    summary = f"The sandbox's network cannot be torn down: {clip(event.message, 300)}"
    return Finding("network", summary, Stage.NETWORK, "NetworkTeardown")
