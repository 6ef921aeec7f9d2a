"""HookRunning: a lifecycle hook has not returned."""

from podthaw.api.pods import ContainerSpec, Pod
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, past_twice_the_grace

STEPS = {
    "HookRunning": (
        "Let the hook finish, or set `remediation.killUnkilled` to have podthaw kill the pod's tasks. "
        "Killing destroys the hook's work and the graceful shutdown."
    ),
}
_KUBELET_SLACK_SECONDS = 30


def _running_hook(case: Case, pod: Pod, container: ContainerSpec) -> str | None:
    hooks = container.lifecycle
    status = next((status for status in pod.statuses if status.name == container.name), None)
    tasks = [task for task in case.live_tasks if task.container == container.name]
    if hooks is None or status is None or status.state.terminated or any(task.kill_pending for task in tasks):
        return None
    if hooks.post_start and status.state.running is None:
        # The kubelet publishes no ID until the hook returns, so the container's tasks have no name yet.
        return "postStart" if case.evidence is None or case.live_tasks else None
    if hooks.pre_stop and status.state.running is not None and (tasks or case.evidence is None):
        exec_running = hooks.pre_stop.exec is not None and any(t.outside_parent and not t.container_init for t in tasks)
        return "preStop" if exec_running or not past_twice_the_grace(case, pod, _KUBELET_SLACK_SECONDS) else None
    return None


def hook_running(case: Case) -> Finding | None:
    if (pod := kubelet_at_work(case)) is None:
        return None
    for container in pod.long_running_containers:
        if hook := _running_hook(case, pod, container):
            effect = "holds back every signal" if hook == "postStart" else "can double the grace period"
            summary = f"The {hook} hook of container {container.name} has not returned, which {effect}."
            return Finding(f"{container.name}/{hook}", summary, Stage.HOOK, "HookRunning")
    return None
