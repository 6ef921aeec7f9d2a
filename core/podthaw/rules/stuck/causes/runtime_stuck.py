"""RuntimeStuck: the runtime does not finish stopping a container."""

from podthaw.api.pods import bare_id
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, name_process
from podthaw.rules.text import clip, short_id

STEPS = {
    "RuntimeStuck": (
        "On {node}: `crictl rm --force {container}`, and restart the runtime if that hangs. "
        "This destroys the container's record and its writable layer."
    ),
}


def runtime_stuck(case: Case) -> Finding | None:
    pod = kubelet_at_work(case)
    if pod is None or not pod.running_containers or case.event("", "unmount"):
        return None
    container = pod.running_containers[0]
    container_id = short_id(bare_id(container.container_id or ""))
    if case.evidence is None and (event := case.event("FailedKillPod", "deadline", "timeout", "timed out")):
        summary = f"The runtime does not stop container {container.name} ({container_id}): {clip(event.message, 300)}"
    elif case.evidence and case.no_task_left:
        shim = f", whose shim is {name_process(case.evidence.shims[0])}," if case.evidence.shims else ""
        summary = f"No task is left, yet the runtime still reports container {container.name} ({container_id}){shim} as running."
    else:
        return None
    return Finding(container.name, summary, Stage.STOP, "RuntimeStuck", {"container": container_id})
