"""Follows the pod of a visit until it runs, and says why if it will not."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from podthaw.api.kinds import EVENT, POD
from podthaw.api.record import Json
from podthaw.kube.client import ApiError, Client, if_allowed
from podthaw.masking import mask
from podthaw.text import clip
from podthaw_cli.visit.interrupts import POLL_SECONDS, raise_if_interrupted
from podthaw_cli.visit.job import CONTAINER, VisitJob
from podthaw_cli.visit.preflight import CannotVisit, explain_refusal, usable_node

START_SECONDS = 180  # with the pull of the image
REQUEST_SECONDS = 5  # short, since an interrupt waits for the request that is under way
_CONTROLLER_SECONDS = 20
_KUBELET_SECONDS = 30
_RUNTIME_SECONDS = 60
_RETRY_SECONDS = 10  # a sandbox that fails once often works at the kubelet's next try
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "ImageInspectError")
_RUNTIME_FAILURES = ("CreateContainerError", "CreateContainerConfigError", "RunContainerError")
_SANDBOX_FAILURES = ("FailedCreatePodSandBox", "NetworkNotReady", "FailedMount")
_LOG_IN = "Log in to the node, and check the kubelet and the runtime"


def list_quickly(client: Client, path: str, **selectors: object) -> list[Json]:
    return list(client.slow_request("GET", path, None, "application/json", REQUEST_SECONDS, **selectors)["items"])


class PodWatch:
    """Lists are the truth, and the watch says when to list. So a watch that is forbidden or dead costs only a second."""

    def __init__(self, client: Client, job: VisitJob) -> None:
        self._client = client
        self._job = job
        self._changed = threading.Event()
        self._is_closed = False
        self.last_seen: Json | None = None  # the cluster deletes a failed pod at once, and with it the reason
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        job = self._job
        while not self._is_closed:
            with suppress(ApiError):
                for event in self._client.watch(POD, job.namespace, False, "", 60, labelSelector=job.selector):
                    if event["type"] != "BOOKMARK":
                        self.last_seen = event["object"]
                        self._changed.set()
            time.sleep(1)

    def close(self) -> None:
        self._is_closed = True

    def pods(self) -> list[Json]:
        self._changed.clear()
        return list_quickly(self._client, POD.path(None, self._job.namespace), labelSelector=self._job.selector)

    def wait(self) -> None:
        """Returns at a change, or after half a second."""
        self._changed.wait(5 * POLL_SECONDS)


def _quoted(part: Json) -> str:
    return clip(" ".join(mask(part.get("message") or part.get("reason") or "no reason given").split()), 400).rstrip(".")


def _state(pod: Json) -> Json:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status.get("state", {}) for status in statuses if status["name"] == CONTAINER), {})


def failure_of(job: VisitJob, pod: Json) -> str | None:
    """Why the pod will never run, or no longer does, by its own status."""
    status = pod["status"]
    waiting = _state(pod).get("waiting", {})
    terminated = _state(pod).get("terminated", {})
    if waiting.get("reason") in _PULL_FAILURES:
        return (
            f"it cannot pull the image {job.image} ({_quoted(waiting)}). With --visit-image, name a Python image that "
            "it has or can pull"
        )
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"its kubelet turned the pod away ({_quoted(status)}). Try again: a visit adapts to the node's state"
    failed = waiting if waiting.get("reason") in _RUNTIME_FAILURES else terminated
    message = failed.get("message", "")
    if "python3" in message and "not found" in message:  # so say runc and crun
        return f"the image {job.image} has no python3 on its PATH. With --visit-image, name one that has"
    if "exec format error" in message.lower():
        return f"the image {job.image} is for another architecture. With --visit-image, name one for this node's"
    if failed is waiting or failed.get("reason") == "StartError":
        return f"its runtime cannot start the container ({_quoted(failed)}). {_LOG_IN}"
    if pod["metadata"].get("deletionTimestamp") and not terminated:
        return "its pod was deleted. Try again"
    if terminated:
        return f"its container ended with exit code {terminated.get('exitCode')} ({_quoted(terminated)})"
    return None


def _events(client: Client, job: VisitJob, name: str) -> dict[str, Json] | None:
    """By reason. None if the user may not list them."""
    path = EVENT.path(None, job.namespace)
    events = if_allowed(lambda: list_quickly(client, path, fieldSelector=f"involvedObject.name={name}"))
    return None if events is None else {event.get("reason", ""): event for event in events}


def _require_progress_of_job(client: Client, job: VisitJob, seconds: float) -> None:
    # The dry run had the user's name, and a policy may treat the Job controller differently.
    if refusal := (_events(client, job, job.name) or {}).get("FailedCreate"):
        raise explain_refusal(job, _quoted(refusal))
    if seconds > _CONTROLLER_SECONDS:
        raise CannotVisit(
            job,
            f"the Job got no pod in {seconds:.0f} s. Check that kube-controller-manager runs, and that no queue holds "
            f"Jobs in {job.namespace} back",
        )


def _require_progress_of_pod(client: Client, job: VisitJob, pod: Json, seconds: float) -> bool:
    """Returns whether the node is pulling the image."""
    usable_node(client, job)
    events = _events(client, job, pod["metadata"]["name"])
    if events and "Pulling" in events and "Pulled" not in events:
        if seconds > START_SECONDS:
            raise CannotVisit(
                job, f"it has not pulled {job.image} in {seconds:.0f} s. Try again, or name another with --visit-image"
            )
        return True
    has_sandbox = events is not None and "Pulled" in events
    if not has_sandbox and seconds > _RETRY_SECONDS:
        for reason in _SANDBOX_FAILURES:
            if events and reason in events:
                raise CannotVisit(job, f"it cannot set up a pod ({_quoted(events[reason])}). {_LOG_IN}")
    if not pod["status"].get("startTime") and not events and seconds > _KUBELET_SECONDS:
        raise CannotVisit(job, f"its kubelet has not taken up the pod in {seconds:.0f} s. {_LOG_IN}")
    may_have_pulled = events is None or "Pulling" in events
    if seconds > (START_SECONDS if may_have_pulled else _RUNTIME_SECONDS):
        raise CannotVisit(job, f"its runtime has not started the pod in {seconds:.0f} s. {_LOG_IN}")
    return False


def await_running(client: Client, job: VisitJob, watch: PodWatch, tell: Callable[[str], None]) -> str:
    """Returns the pod's name."""
    began = time.monotonic()
    checked_at = 0.0
    has_told = False
    while True:
        raise_if_interrupted()
        last_seen = watch.last_seen  # taken before the list, so that a pod that is just new does not pass for gone
        pod = next(iter(watch.pods()), None)
        if pod is None and last_seen:
            raise CannotVisit(job, failure_of(job, watch.last_seen or last_seen) or "its pod was deleted. Try again")
        if pod and (failure := failure_of(job, pod)):
            raise CannotVisit(job, failure)
        if pod and "running" in _state(pod):
            return str(pod["metadata"]["name"])
        seconds = time.monotonic() - began
        if seconds > checked_at + 1:
            checked_at = seconds
            if pod is None:
                _require_progress_of_job(client, job, seconds)
            elif _require_progress_of_pod(client, job, pod, seconds) and not has_told:
                tell(f"{job.node} is pulling {job.image}.")
                has_told = True
        watch.wait()
