"""NeverStarted: the pod was deleted while it waited to start, and the kubelet is still in that wait."""

from typing import NamedTuple

from podthaw.api.findings import Quote, Speaker
from podthaw.api.pods import Event, Pod
from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_not_done, name_process, name_processes, tells_of_starting
from podthaw.rules.stuck.offers import RELEASE
from podthaw.rules.stuck.progress import has_started
from podthaw.rules.stuck.quoting import gist, quote
from podthaw.rules.stuck.reports import device_failures, stop_failures, unmount_failures

STEPS = {
    "WaitsForImage": (
        "Wait for the pull to end or time out, or repair the way from {node} to the registry. This destroys nothing."
    ),
    "WaitsForVolume": (
        "Repair the volume's storage or its driver on {node}, or wait for the attempt to time out; "
        "`kubectl describe pod {pod} -n {namespace}` shows each attempt. This destroys nothing."
    ),
    "WaitsForInit": (
        "See what it is doing with `kubectl logs {pod} -n {namespace} -c {container}`, which destroys nothing. "
        f"Or kill it: {RELEASE}. This destroys its work."
    ),
    "WaitsToStart": (
        "Repair what `kubectl describe pod {pod} -n {namespace}` shows it waiting for, or wait for the attempt to "
        "time out. This destroys nothing."
    ),
}
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
_VOLUME_REASONS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume")


class Wait(NamedTuple):
    blocker: str
    what: str
    step: str
    said: Quote | None = None


def last_start_event(case: Case) -> Event | None:
    """None where the last word is that an image has arrived."""
    event = next((event for event in reversed(case.events) if tells_of_starting(event)), None)
    return None if event is None or event.reason == "Pulled" else event


def _reported_wait(case: Case, pod: Pod) -> Wait | None:
    event = last_start_event(case)
    said = quote(Speaker.EVENT, event.message, event.last_timestamp) if event else None
    helpers = case.evidence.mount_helpers if case.evidence else []
    if mounting := next((h for h in helpers if h.mount and h.command.startswith("mount")), None):
        volume = (mounting.mount or "").removesuffix("/mount").rpartition("/")[2]
        what = f"the volume {volume}, and {name_process(mounting)} is still trying to mount it"
        return Wait(volume, what, "WaitsForVolume", said)
    if event and event.reason in _VOLUME_REASONS:
        return Wait("volume", "a volume", "WaitsForVolume", said)
    if event and event.reason == "Pulling":
        return Wait("image", "an image, which the node is still pulling", "WaitsForImage", said)
    if event and event.reason in ("FailedCreatePodSandBox", "NetworkNotReady"):
        return Wait("sandbox", "its sandbox", "WaitsToStart", said)
    if event or any(status.waiting_reason in _PULL_ERRORS for status in pod.statuses):
        return Wait("image", "an image that cannot be pulled", "WaitsForImage", said)
    return None


def _running_init(case: Case, pod: Pod) -> Finding | None:
    """A native sidecar that lives on is NotKilled: nothing waits for it to end."""
    lasting = {container.name for container in pod.long_running_containers}
    running = [s.name for s in pod.status.init_container_statuses if s.state.running is not None]
    name = next((name for name in running if name not in lasting), None)
    tasks = [task for task in case.live_tasks if task.container == name]
    if name is None or (case.evidence and not tasks) or any(task.kill_pending for task in tasks):
        return None
    still = f", and {name_processes(tasks)} still runs" if tasks else ""
    summary = f"The pod never started: it was deleted while it waited for the init container {name}{still}."
    return Finding(
        name,
        summary,
        Stage.NOTICE,
        "WaitsForInit",
        {"container": name},
        may_be_slowness=True,
        step_without_remedy="WaitsToStart",
    )


def never_started(case: Case) -> Finding | None:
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
    if pod.finished and (wait is None or wait.step != "WaitsForVolume"):  # then only a mount can still be under way
        return None
    wait = wait or Wait("start", "something that no event names", "WaitsToStart")
    summary = f"The pod never started: it was deleted while it waited for {wait.what}. The node is not done with it"
    return Finding(
        wait.blocker,
        f"{summary}: {gist(wait.said)}" if wait.said else f"{summary}.",
        Stage.NOTICE,
        wait.step,
        quotes=[wait.said] if wait.said else [],
        may_be_slowness=wait.blocker == "start",
    )
