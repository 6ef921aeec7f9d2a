"""The life of a visit's pod: check, announce, create, wait, exec, remove.

Three things remove it, each for when the one before cannot:

1. This command deletes the Job, after success, an error or a signal, and waits until the pod is gone.
2. If the command is killed or cut off, the container ends by itself (lifeline.py), and the cluster deletes a finished Job.
3. If the container never starts, the Job's deadline finishes the Job.
"""

import math
import secrets
import shutil
import time
from contextlib import closing, suppress

from podthaw.api.kinds import JOB
from podthaw.errors import first_line
from podthaw.kube.client import ApiError, Client
from podthaw.text import duration_in_words
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.render.output import notify
from podthaw_cli.scope import Scope
from podthaw_cli.visit.collector import DEFAULT_IMAGE, Call
from podthaw_cli.visit.interrupts import deferred_interrupts, is_interrupted_twice, raise_if_interrupted
from podthaw_cli.visit.job import DEFAULT_NAMESPACE, NAME_PREFIX, VisitJob
from podthaw_cli.visit.lifeline import SILENCE_SECONDS
from podthaw_cli.visit.preflight import CannotVisit, explain_refusal, fit_to_cluster
from podthaw_cli.visit.startup import REQUEST_SECONDS, START_SECONDS, PodWatch, await_running
from podthaw_cli.visit.stream import run_in_pod

_DELETE_SECONDS = 8
_REMOVAL_SECONDS = 20
_IN_FLIGHT_SECONDS = 2  # for a create, ours or the Job controller's, that lands after the deletion


def _tell(notice: str) -> None:
    with suppress(OSError):  # after SIGHUP the terminal is gone, and the clean-up must go on
        notify(notice)


def _delete_job(client: Client, job: VisitJob, may_be_in_flight: bool) -> ApiError | None:
    """Returns the last error if the Job may still be there."""
    began = time.monotonic()
    options = {"propagationPolicy": "Background"}  # by default, a Job's pods outlive it
    while True:
        try:
            client.slow_request(
                "DELETE", JOB.path(job.name, job.namespace), options, "application/json", REQUEST_SECONDS
            )
            return None
        except ApiError as error:
            seconds = time.monotonic() - began
            if error.status == 404:
                if not may_be_in_flight or seconds > _IN_FLIGHT_SECONDS:
                    return None
            elif error.about_one_object or seconds > _DELETE_SECONDS or is_interrupted_twice():
                return error
        time.sleep(0.5)


def _await_no_pod(watch: PodWatch) -> bool:
    began = time.monotonic()
    while not is_interrupted_twice() and (seconds := time.monotonic() - began) < _REMOVAL_SECONDS:
        with suppress(ApiError):
            if not watch.pods() and (watch.last_seen or seconds > _IN_FLIGHT_SECONDS):
                return True
        watch.wait()
    return False


def _remove(client: Client, job: VisitJob, watch: PodWatch, may_be_in_flight: bool) -> None:
    if error := _delete_job(client, job, may_be_in_flight):
        _tell(
            f"The Job {job.namespace}/{job.name} may be left ({first_line(error).rstrip('.')}). The cluster removes it "
            f"and its pod within about a minute, or {duration_in_words(job.deadline_seconds)} if the pod does not start. "
            f"To do it now: kubectl delete job -n {job.namespace} {job.name}"
        )
    elif not _await_no_pod(watch):
        _tell(
            f"The Job {job.namespace}/{job.name} is deleted, but its pod may be left until the kubelet of {job.node} has "
            f"stopped it. To check: kubectl get pods -n {job.namespace} -l {job.selector}"
        )


def _run(client: Client, scope: Scope, job: VisitJob, call: Call) -> bytes:
    is_created = False
    is_refused = False
    with closing(PodWatch(client, job)) as watch:
        try:
            try:
                client.request("POST", JOB.path(None, job.namespace), job.document(), fieldManager=client.agent)
            except ApiError as error:
                is_refused = 400 <= error.status < 500  # after any other error, the Job may exist
                if error.may_be_about_one_object:
                    raise explain_refusal(job, str(error)) from error
                raise
            is_created = True
            return run_in_pod(scope, job, await_running(client, job, watch, _tell), call)
        except KeyboardInterrupt:
            _tell(f"Removing the Job {job.namespace}/{job.name}. Press Ctrl-C again not to wait for its pod to go.")
            raise
        finally:
            if not is_refused:
                _remove(client, job, watch, may_be_in_flight=not is_created)


def run_on_node(cluster: Cluster, scope: Scope, node: str, call: Call) -> bytes:
    """Runs the call in a new privileged pod on the node, and returns its output. From threads, see interrupts.py."""
    job = VisitJob(
        name=NAME_PREFIX + secrets.token_hex(4),  # not generateName: a create's answer can get lost
        namespace=scope.visit_namespace or DEFAULT_NAMESPACE,
        node=node,
        image=scope.visit_image or DEFAULT_IMAGE,
        deadline_seconds=START_SECONDS + SILENCE_SECONDS + math.ceil(call.seconds),
    )
    raise_if_interrupted()
    if not shutil.which("kubectl"):
        raise CannotVisit(job, "a visit needs kubectl, which is not on the PATH")
    with cluster.explaining("edit"):
        job = fit_to_cluster(cluster.client, job)
        with deferred_interrupts():
            raise_if_interrupted()
            priority = f", as {job.priority_class} since the node is under pressure" if job.priority_class else ""
            _tell(
                f"Visiting {node}: creating the Job {job.namespace}/{job.name}, with one privileged pod of {job.image}"
                f"{priority}. It only reads, and is removed afterwards."
            )
            return _run(cluster.client, scope, job, call)
