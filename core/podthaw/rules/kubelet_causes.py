"""Causes that take the pod's object to see. One rule each; those that can, work with no evidence from the node."""

from podthaw.api.pods import ContainerSpec, Pod, bare_id
from podthaw.api.stuck import Stage
from podthaw.rules.case import Case, Finding, NodeState, name_process, name_processes
from podthaw.rules.text import clip, listing, short_id

_USUAL_OWNERS = {
    "batch.kubernetes.io/job-tracking": "the Job controller",
    "foregroundDeletion": "the garbage collector",
    "orphan": "the garbage collector",
    "kueue.x-k8s.io/managed": "Kueue",
    "workflows.argoproj.io/status": "Argo Workflows",
}
_KUBELET_SLACK_SECONDS = 30


def _kubelet_at_work(case: Case) -> Pod | None:
    """The pod, if a kubelet should be stopping it. Deleting a mirror pod stops nothing."""
    return None if case.pod is None or case.pod.mirror or case.node_down else case.pod


def past_twice_the_grace(case: Case, pod: Pod, slack: float = 0) -> bool:
    waited = case.evidence.kubelet_waited_seconds if case.evidence else None
    if waited is not None:
        return waited >= 2 * pod.grace_seconds + slack
    return case.overdue_seconds is not None and case.overdue_seconds >= pod.grace_seconds + slack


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
    if (pod := _kubelet_at_work(case)) is None:
        return None
    for container in pod.long_running_containers:
        if hook := _running_hook(case, pod, container):
            effect = "holds back every signal" if hook == "postStart" else "can double the grace period"
            summary = f"The {hook} hook of container {container.name} has not returned, which {effect}."
            return Finding(f"{container.name}/{hook}", summary, Stage.HOOK, "HookRunning")
    return None


def not_killed(case: Case) -> Finding | None:
    pod, tasks = _kubelet_at_work(case), case.live_tasks
    if pod is None or not past_twice_the_grace(case, pod) or any(task.kill_pending for task in tasks):
        return None
    killable = [task for task in tasks if task.kill_pending is False and not case.held_by_freezer(task)]
    if not killable or case.evidence is None:
        return None
    who = name_processes(killable)
    if shim := next((shim for shim in case.evidence.shims if shim.state in ("T", "t", "D")), None):
        summary = f"The shim {name_process(shim)} is {'blocked' if shim.state == 'D' else 'stopped'}, so no SIGKILL has reached {who}."
        return Finding(name_process(shim), summary, Stage.STOP, "StoppedShim", {"pid": str(shim.pid)})
    event = case.event("FailedKillPod", "")
    reported = f"; the kubelet reports: {clip(event.message, 200)}" if event else ""
    summary = f"No SIGKILL has reached {who}, long past the deadline{reported}."
    return Finding(who, summary, Stage.STOP, "NotKilled", {"pid": str(killable[0].pid)})


def _tasks_gone(case: Case, pod: Pod) -> bool:
    return case.no_task_left if case.evidence else not pod.running_containers


def network_teardown(case: Case) -> Finding | None:
    pod, event = _kubelet_at_work(case), case.event("FailedKillPod", "network", "cni")
    if pod is None or event is None or (case.evidence and not case.no_task_left):
        return None
    summary = f"The sandbox's network cannot be torn down: {clip(event.message, 300)}"
    return Finding("network", summary, Stage.NETWORK, "NetworkTeardown")


def runtime_stuck(case: Case) -> Finding | None:
    pod = _kubelet_at_work(case)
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


def volume_unmount(case: Case) -> Finding | None:
    pod = _kubelet_at_work(case)
    if pod is None or not _tasks_gone(case, pod):
        return None
    mounts = case.evidence.mounts if case.evidence else []
    if volumes := [mount.path for mount in mounts if mount.held and f"/{pod.cgroup_uid}/" in mount.path]:
        summary = f"No task is left, but the node still has {listing(volumes, 2)} mounted."
        return Finding(volumes[0], summary, Stage.VOLUMES, "VolumeUnmount", {"mount": volumes[0]})
    if event := case.event("", "unmount"):
        summary = f"A volume cannot be unmounted: {clip(event.message, 300)}"
        return Finding("volume", summary, Stage.VOLUMES, "VolumeUnmount")
    return None


def finalizer(case: Case) -> Finding | None:
    pod = case.pod
    if pod is None or not pod.metadata.finalizers or not all(task.sandbox for task in case.tasks):
        return None
    if pod.running_containers and not (pod.finished or pod.mirror or case.no_task_left):
        return None
    if case.node_down and not (pod.finished or pod.metadata.deletion_grace_period_seconds == 0):
        return None
    names = pod.metadata.finalizers
    owned = listing(f"{name} (usually removed by {_owner(name)})" for name in names)
    summary = f"The node is done with the pod, which waits for the finalizer{'s' * (len(names) > 1)} {owned}."
    return Finding(names[0], summary, Stage.OBJECT, "Finalizer", {"finalizer": names[0]}, names[0])


def _owner(name: str) -> str:
    return _USUAL_OWNERS.get(name) or f"the controller of {name.partition('/')[0]}"


def node_unreachable(case: Case) -> Finding | None:
    if case.pod is None or not case.node_down or not (node := case.pod.spec.node_name):
        return None
    state = "no longer exists" if case.node is NodeState.GONE else "is not Ready"
    summary = f"The node {node} {state}, so no kubelet stops the pod or confirms that it has stopped."
    return Finding(node, summary, Stage.NOTICE, "NodeGone" if case.node is NodeState.GONE else "NodeUnreachable")
