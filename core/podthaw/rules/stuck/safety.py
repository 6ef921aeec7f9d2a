"""Whether force deletion is safe."""

from podthaw.api.findings import Reply
from podthaw.api.stuck import Cause, Evidence, Safety
from podthaw.rules.stuck.case import Case
from podthaw.rules.stuck.causes.admission_blocked import refusal_of_the_delete
from podthaw.rules.stuck.reports import stop_failures, unmount_failures
from podthaw.rules.text import count, listing

Verdict = tuple[Safety, str]


def _what_is_left(case: Case, cause: Cause, evidence: Evidence) -> str | None:
    if case.tasks and case.no_task_left:
        return "The pod's sandbox still runs, and holds its address."
    if left := evidence.task_count or len(evidence.tasks):
        return f"The node still has {count(left, 'task')} of the pod, and a replacement could start beside it."
    if held := [mount.path for mount in case.held_mounts]:
        return f"The node still has {listing(held, 1)} mounted, and a replacement could mount it too."
    if hung := case.hung_unmount:
        return f"The unmount of {hung.mount} has not finished, and may yet write to the volume."
    return "The sandbox still holds the pod's address." if cause is Cause.NETWORK_TEARDOWN else None


def _doubt(case: Case, cause: Cause, evidence: Evidence) -> str | None:
    runtime = evidence.runtime
    if unmount_failures(case):
        return "No mount of the pod was found on the node, but a volume is reported as stuck."
    if not evidence.complete or evidence.task_count is None:
        return f"The evidence is incomplete: {listing(evidence.gaps, 2)}."
    if cause is Cause.RUNTIME_DOWN or (runtime and runtime.reply != Reply.ANSWERED):
        return "The kernel shows nothing of the pod, but the runtime cannot confirm that it has stopped."
    if runtime and any(
        found.state not in ("NotReady", "Exited", "Created") for found in runtime.sandboxes + runtime.containers
    ):
        return "The kernel shows nothing of the pod, but the runtime does not list it as stopped."
    if stop_failures(case):
        return "The kernel shows nothing of the pod, but the runtime fails to stop it, and may still hold its address."
    if cause is Cause.NEVER_STARTED:
        return (
            "Nothing of the pod runs, but the kubelet is still setting it up, and could yet mount or start something."
        )
    if case.node_down:
        return "Nothing of the pod is left on the node, but the node is not Ready and may not know of the deletion."
    return None


def _on_the_node(case: Case, cause: Cause) -> Verdict:
    pod, evidence = case.pod, case.evidence
    if pod and not pod.spec.node_name and evidence is None:
        return Safety.SAFE, "The pod was never scheduled, so it has no processes."
    if cause is Cause.NODE_UNREACHABLE and case.kubelet_away:
        seen = " Its tasks were alive at the last look." if case.tasks else ""
        return Safety.UNKNOWN, f"No kubelet confirms that the pod has stopped, and its processes may still run.{seen}"
    if evidence is None:
        return (
            Safety.UNKNOWN,
            "There is no fresh evidence from the node, and age is no proof that the processes are gone.",
        )
    if left := _what_is_left(case, cause, evidence):
        return Safety.UNSAFE, left
    if doubt := _doubt(case, cause, evidence):
        return Safety.UNKNOWN, doubt
    agrees = ", and the runtime agrees" if evidence.runtime else "; the runtime was not asked"
    return Safety.SAFE, f"No task, mount or sandbox of the pod is left on the node{agrees}."


def force_deletion(case: Case, cause: Cause) -> Verdict:
    safety, reason = _on_the_node(case, cause)
    if safety is not Safety.UNSAFE and refusal_of_the_delete(case):
        return Safety.REFUSED, "It will not help: a forced delete passes through the same admission."
    if case.pod and case.pod.metadata.finalizers:
        reason += " Force deletion will not remove the pod while it has a finalizer."
    return safety, reason
