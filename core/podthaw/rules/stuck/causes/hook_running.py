"""HookRunning: a lifecycle hook has not returned."""

from itertools import takewhile

from podthaw.api.pods import ContainerSpec, ContainerStatus, Lifecycle, Pod
from podthaw.api.stuck import Action, Stage
from podthaw.rules.stuck.case import Case, Finding, Offer, kubelet_at_work, past_twice_the_grace
from podthaw.rules.stuck.causes.never_started import last_start_event
from podthaw.rules.stuck.offers import RELEASE

STEPS = {
    "ExecHookRunning": (
        f"Let the hook finish, or kill it: {RELEASE}. This destroys the hook's work; the application still gets its SIGTERM."
    ),
    "HookRunning": (
        f"Let the hook finish, or kill the pod's tasks: {RELEASE}. This destroys the hook's work and the graceful shutdown."
    ),
    "HookOutOfSight": (
        "Let the hook finish, or end what it waits for; `kubectl describe pod {pod} -n {namespace}` shows the pod's "
        "events. This destroys nothing."
    ),
}
_KUBELET_SLACK_SECONDS = 30
_WHILE_CREATING = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def _turn_has_come(pod: Pod, container: ContainerSpec) -> bool:
    """Each init container before it has ended, or if it is a native sidecar, has started."""
    statuses = {status.name: status for status in pod.status.init_container_statuses}
    for earlier in takewhile(lambda other: other is not container, pod.spec.init_containers):
        status = statuses.get(earlier.name)
        up = status and status.state.running is not None and status.started is not False
        if not (status and (up if earlier.restart_policy == "Always" else status.state.terminated)):
            return False
    return True


def _in_post_start(case: Case, pod: Pod, container: ContainerSpec, status: ContainerStatus) -> bool:
    if not _turn_has_come(pod, container) or status.waiting_reason not in _WHILE_CREATING:
        return False
    if case.evidence is None:
        return last_start_event(case) is None
    # The kubelet publishes no ID until the hook returns, so the container's tasks have no name yet.
    others = {other.name for other in pod.statuses} - {container.name}
    return any(task.container not in others for task in case.live_tasks)


def _running_hook(case: Case, pod: Pod, container: ContainerSpec) -> str | None:
    hooks = container.lifecycle
    status = next((status for status in pod.statuses if status.name == container.name), None)
    tasks = [task for task in case.live_tasks if task.container == container.name]
    if hooks is None or status is None or status.state.terminated or any(task.kill_pending for task in tasks):
        return None
    if hooks.post_start and status.state.running is None:
        return "postStart" if _in_post_start(case, pod, container, status) else None
    if hooks.pre_stop and status.state.running is not None and (tasks or case.evidence is None):
        exec_running = hooks.pre_stop.exec is not None and any(t.outside_parent and not t.container_init for t in tasks)
        return "preStop" if exec_running or not past_twice_the_grace(case, pod, _KUBELET_SLACK_SECONDS) else None
    return None


def _kill_hook(case: Case, pod: Pod, container: ContainerSpec, hook: str) -> list[Offer]:
    """Only a hook that runs a command has a process of its own, which the executor finds by the same rule."""
    hooks = container.lifecycle or Lifecycle()
    handler = hooks.post_start if hook == "postStart" else hooks.pre_stop
    others = {other.name for other in pod.statuses} - {container.name}
    execs = [t for t in case.live_tasks if t.container not in others and t.outside_parent and t.from_exec]
    containers = {task.container for task in execs}
    if handler is None or handler.exec is None or len(containers) != 1 or not (name := containers.pop()):
        return []
    values = {"hook": hook, "container": container.name, "known_as": name, "pid": str(min(t.pid for t in execs))}
    return [Offer(Action.KILL_HOOK, f"{container.name}/{hook}", values)]


def hook_running(case: Case) -> Finding | None:
    if (pod := kubelet_at_work(case)) is None:
        return None
    for container in pod.long_running_containers:
        if hook := _running_hook(case, pod, container):
            effect = "holds back every signal" if hook == "postStart" else "can double the grace period"
            summary = f"The {hook} hook of container {container.name} has not returned, which {effect}."
            offers = _kill_hook(case, pod, container, hook)
            return Finding(
                f"{container.name}/{hook}",
                summary,
                Stage.HOOK,
                "ExecHookRunning" if offers else "HookRunning",
                offers=offers,
                step_without_remedy="HookOutOfSight",
            )
    return None
