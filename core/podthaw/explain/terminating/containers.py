"""Rules for containers that the kubelet has not stopped yet: NeverStarted, HookRunning and NotKilled."""

from itertools import takewhile
from typing import NamedTuple

from podthaw.api.evidence import Quote, QuoteSource
from podthaw.api.stuck import Action, Cause, Stage, TaskEvidence
from podthaw.bundle.case import (
    Case,
    kubelet_at_work,
    kubelet_not_done,
    name_process,
    name_processes,
    past_twice_the_grace,
)
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import has_started, last_start_event
from podthaw.explain.terminating.known_errors import STOP_ERRORS
from podthaw.explain.terminating.reports import (
    as_reported,
    device_failures,
    only_timeouts,
    stop_failures,
    unmount_failures,
)
from podthaw.explain.terminating.steps import RELEASE_COMMAND, STOPPED_SHIM, NextStep, stuck_because
from podthaw.explain.terminating.suggestions import resume_process
from podthaw.kube.pod_spec import ContainerSpec, Lifecycle
from podthaw.kube.pods import ContainerStatus, Pod
from podthaw.quotes import gist, quote
from podthaw.remedy.model import HookTarget, Remedy

# NeverStarted

_WAITS_FOR_IMAGE = NextStep(
    "WaitsForImage",
    "Wait for the pull to end or time out, or repair the way from {node} to the registry. This destroys nothing.",
)
_WAITS_FOR_VOLUME = NextStep(
    "WaitsForVolume",
    "Repair the volume's storage or its driver on {node}, or wait for the attempt to time out; "
    "`kubectl describe pod {pod} -n {namespace}` shows each attempt. This destroys nothing.",
)
_WAITS_FOR_INIT = NextStep(
    "WaitsForInit",
    "See what it is doing with `kubectl logs {pod} -n {namespace} -c {container}`, which destroys nothing. "
    f"Or kill it: {RELEASE_COMMAND}. This destroys its work.",
)
_WAITS_TO_START = NextStep(
    "WaitsToStart",
    "Repair what `kubectl describe pod {pod} -n {namespace}` shows it waiting for, or wait for the attempt to "
    "time out. This destroys nothing.",
)
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
_VOLUME_REASONS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")


class _StartupWait(NamedTuple):
    """What a pod was waiting for to start when it was deleted."""

    blocker: str
    what: str  # completes "it waited for"
    step: NextStep
    said: Quote | None = None


def _reported_wait(case: Case, pod: Pod) -> _StartupWait | None:
    event = last_start_event(case)
    said = quote(QuoteSource.EVENT, event.message, event.last_timestamp) if event else None
    if mounting := next((h for h in case.mount_helpers if h.mount and h.command.startswith("mount")), None):
        volume = (mounting.mount or "").removesuffix("/mount").rpartition("/")[2]
        what = f"the volume {volume}, and {name_process(mounting)} is still trying to mount it"
        return _StartupWait(volume, what, _WAITS_FOR_VOLUME, said)
    if event and event.reason in _VOLUME_REASONS:
        return _StartupWait("volume", "a volume", _WAITS_FOR_VOLUME, said)
    if event and event.reason == "Pulling":
        return _StartupWait("image", "an image, which the node is still pulling", _WAITS_FOR_IMAGE, said)
    if event and event.reason in ("FailedCreatePodSandBox", "NetworkNotReady"):
        return _StartupWait("sandbox", "its sandbox", _WAITS_TO_START, said)
    if event or any(status.waiting_reason in _PULL_ERRORS for status in pod.statuses):
        return _StartupWait("image", "an image that cannot be pulled", _WAITS_FOR_IMAGE, said)
    return None


def _running_init(case: Case, pod: Pod) -> Finding | None:
    """An init container still runs. A native sidecar does not count, since nothing waits for it: that is NotKilled."""
    long_running = {container.name for container in pod.long_running_containers}
    running = [s.name for s in pod.status.init_container_statuses if s.state.running is not None]
    name = next((name for name in running if name not in long_running), None)
    tasks = [task for task in case.live_tasks if task.container == name]
    if name is None or (case.evidence and not tasks) or any(task.kill_pending for task in tasks):
        return None
    still = f", and {name_processes(tasks)} still runs" if tasks else ""
    summary = f"The pod never started: it was deleted while it waited for the init container {name}{still}."
    return stuck_because(
        case,
        Cause.NEVER_STARTED,
        name,
        summary,
        Stage.NOTICE,
        _WAITS_FOR_INIT,
        values={"container": name},
        may_be_slowness=True,
        step_without_remedy=_WAITS_TO_START,
    )


def never_started(case: Case) -> Finding | None:
    """The pod was deleted while it waited to start, and the kubelet is still in that wait."""
    pod = kubelet_not_done(case)
    if pod is None or has_started(pod) is not False:
        return None
    if pod.metadata.deletion_grace_period_seconds == 0 and not case.tasks:  # its object no longer waits for the node
        return None
    teardown_fails = stop_failures(case) or device_failures(case) or unmount_failures(case)
    if teardown_fails or (case.evidence and case.evidence.holders) or case.stopped_shim:
        return None
    if case.live_tasks or pod.running_containers:
        return _running_init(case, pod)
    wait = _reported_wait(case, pod)
    if pod.finished and (wait is None or wait.step != _WAITS_FOR_VOLUME):  # then only a mount can still be under way
        return None
    wait = wait or _StartupWait("start", "something that no event names", _WAITS_TO_START)
    summary = f"The pod never started: it was deleted while it waited for {wait.what}. The node is not done with it"
    return stuck_because(
        case,
        Cause.NEVER_STARTED,
        wait.blocker,
        f"{summary}: {gist(wait.said)}" if wait.said else f"{summary}.",
        Stage.NOTICE,
        wait.step,
        quotes=[wait.said] if wait.said else [],
        may_be_slowness=wait.blocker == "start",
    )


# HookRunning

_EXEC_HOOK_RUNNING = NextStep(
    "ExecHookRunning",
    f"Let the hook finish, or kill it: {RELEASE_COMMAND}. This destroys the hook's work; the application still gets its SIGTERM.",
)
_HOOK_RUNNING = NextStep(
    "HookRunning",
    f"Let the hook finish, or kill the pod's tasks: {RELEASE_COMMAND}. This destroys the hook's work and the graceful shutdown.",
)
_HOOK_OUT_OF_SIGHT = NextStep(
    "HookOutOfSight",
    "Let the hook finish, or end what it waits for; `kubectl describe pod {pod} -n {namespace}` shows the pod's "
    "events. This destroys nothing.",
)
_KUBELET_SLACK_SECONDS = 30
_WHILE_CREATING = (None, "ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def _earlier_containers_are_done(pod: Pod, container: ContainerSpec) -> bool:
    """True if each init container before this one has ended, or if it is a native sidecar, has started."""
    statuses = {status.name: status for status in pod.status.init_container_statuses}
    for earlier in takewhile(lambda other: other is not container, pod.spec.init_containers):
        status = statuses.get(earlier.name)
        if status is None:
            return False
        if earlier.restart_policy == "Always":
            is_done = status.state.running is not None and status.started is not False
        else:
            is_done = bool(status.state.terminated)
        if not is_done:
            return False
    return True


def _in_post_start(case: Case, pod: Pod, container: ContainerSpec, status: ContainerStatus) -> bool:
    if not _earlier_containers_are_done(pod, container) or status.waiting_reason not in _WHILE_CREATING:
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


def _kill_hook(case: Case, pod: Pod, container: ContainerSpec, hook: str) -> list[Remedy]:
    """Only a hook that runs a command has a process of its own, which the executor finds by the same rule."""
    hooks = container.lifecycle or Lifecycle()
    handler = hooks.post_start if hook == "postStart" else hooks.pre_stop
    others = {other.name for other in pod.statuses} - {container.name}
    execs = [t for t in case.live_tasks if t.container not in others and t.outside_parent and t.from_exec]
    containers = {task.container for task in execs}
    if handler is None or handler.exec is None or len(containers) != 1 or not (name := containers.pop()):
        return []
    return [Remedy(Action.KILL_HOOK, HookTarget(container.name, hook, name, min(task.pid for task in execs)))]


def hook_running(case: Case) -> Finding | None:
    """A lifecycle hook has not returned."""
    if (pod := kubelet_at_work(case)) is None:
        return None
    for container in pod.long_running_containers:
        if hook := _running_hook(case, pod, container):
            effect = "holds back every signal" if hook == "postStart" else "can double the grace period"
            summary = f"The {hook} hook of container {container.name} has not returned, which {effect}."
            suggested = _kill_hook(case, pod, container, hook)
            return stuck_because(
                case,
                Cause.HOOK_RUNNING,
                f"{container.name}/{hook}",
                summary,
                Stage.HOOK,
                _EXEC_HOOK_RUNNING if suggested else _HOOK_RUNNING,
                suggested=suggested,
                step_without_remedy=_HOOK_OUT_OF_SIGHT,
            )
    return None


# NotKilled

_NOT_KILLED = NextStep("NotKilled", f"Kill the pod's tasks: {RELEASE_COMMAND}. This destroys their unsaved state.")


def _native_sidecar(pod: Pod, tasks: list[TaskEvidence]) -> str | None:
    """The native sidecar to which all of the tasks belong, if there is one."""
    names = {task.container for task in tasks}
    return next((c.name for c in pod.spec.init_containers if c.restart_policy == "Always" and names == {c.name}), None)


def not_killed(case: Case) -> Finding | None:
    """The SIGKILL that is long due has not arrived."""
    pod = kubelet_at_work(case)
    tasks = case.live_tasks
    if pod is None or not past_twice_the_grace(case, pod) or any(task.kill_pending for task in tasks):
        return None
    killable = [task for task in tasks if task.kill_pending is False and not case.held_by_freezer(task)]
    if not killable:
        return None
    who = name_processes(killable)
    errors = stop_failures(case)
    if shim := case.stopped_shim:
        state = "blocked" if shim.state == "D" else "stopped"
        summary = f"The shim {name_process(shim)} is {state}, so no SIGKILL has reached {who}."
        if shim.state != "D":
            return stuck_because(
                case,
                Cause.NOT_KILLED,
                name_process(shim),
                summary,
                Stage.STOP,
                STOPPED_SHIM,
                suggested=[resume_process(shim)],
            )
        return stuck_because(case, Cause.NOT_KILLED, name_process(shim), summary, Stage.STOP, _NOT_KILLED)
    ending = f"; {as_reported(errors[0])}" if errors else "."
    summary = f"No SIGKILL has reached {who}, long past the deadline{ending}"
    if meaning := next(filter(None, (STOP_ERRORS.find(said.text) for said in errors)), None):
        summary = f"No SIGKILL has reached {who}, since {meaning.clause}{ending}"
    if sidecar := _native_sidecar(pod, killable):
        early = (
            ", since the pod was deleted before its other containers had started" if has_started(pod) is False else ""
        )
        summary = f"The native sidecar {sidecar} was never stopped{early}. {summary}"
    return stuck_because(
        case,
        Cause.NOT_KILLED,
        who,
        summary,
        Stage.STOP,
        _NOT_KILLED,
        quotes=errors[:1],
        may_be_slowness=only_timeouts(errors),
        further_step=("To keep it from happening again,", meaning.step) if meaning else None,
    )
