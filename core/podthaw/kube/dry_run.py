"""Asks whether admission would let a terminating pod's object go. Nothing is changed."""

from podthaw.api.kinds import POD
from podthaw.api.objects import DryRun
from podthaw.api.pods import Pod
from podthaw.api.record import format_time
from podthaw.kube.client import ApiError, Client
from podthaw.rules.chain.objects import Unreadable
from podthaw.rules.stuck.causes.admission_blocked import is_by_admission
from podthaw.rules.stuck.quoting import quote

ANSWER_SECONDS = 35  # a webhook may take 30


def worth_a_dry_run(pod: Pod) -> bool:
    """The kubelet reports the pod as finished before its last delete."""
    return pod.deadline is not None and (pod.finished or not pod.spec.node_name)


def _send(client: Client, pod: Pod, removes_finalizers: bool) -> None:
    path, uid = POD.path(pod.metadata.name, pod.metadata.namespace), pod.metadata.uid
    if removes_finalizers:
        patch = {"metadata": {"uid": uid, "finalizers": None}}
        client.slow_request("PATCH", path, patch, "application/merge-patch+json", ANSWER_SECONDS, dryRun="All")
    else:
        # A delete that has a body takes its options from there, and ignores the query.
        options = {"dryRun": ["All"], "gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        client.slow_request("DELETE", path, options, "application/json", ANSWER_SECONDS, dryRun="All")


def dry_run(client: Client, pod: Pod) -> DryRun:
    """Raises Unreadable where the answer is not admission's."""
    result = DryRun(bool(pod.metadata.finalizers) and pod.metadata.deletion_grace_period_seconds == 0)
    try:
        _send(client, pod, result.removes_finalizers)
    except ApiError as error:
        if not is_by_admission(str(error)):
            why = "access denied" if error.status == 403 else f"HTTP {error.status}" if error.status else "no answer"
            raise Unreadable("" if error.status in (404, 409) else f"admission, by a dry run: {why}") from error
        result.refusal, result.at = quote("", str(error)).text, format_time(client.now())
    return result
