"""Whether force deletion is safe.

The verdict comes from the evidence alone, and never from the cause that was diagnosed. Anything of the pod that is seen
makes it Unsafe. Otherwise it is Safe only if every doubt below is ruled out, so that a read which fails, or one more
trouble on the node, can only move the verdict away from Safe.
"""

from podthaw.api.evidence import RuntimeReply
from podthaw.api.stuck import FROZEN_STATES, Evidence, Safety
from podthaw.bundle.case import Case, name_process
from podthaw.bundle.model import NodeState
from podthaw.explain.terminating import reports
from podthaw.explain.terminating.clues import (
    may_hold_devices,
    may_still_start,
    refusal_of_the_delete,
    unconfirmed_volumes,
)
from podthaw.kube.pods import Pod
from podthaw.node.waits import RUNTIMES
from podthaw.text import count, listing

_STOPPED_STATES = ("NotReady", "Exited", "Created")


def _what_is_left(case: Case, evidence: Evidence) -> str | None:
    if case.tasks and case.no_task_left:
        return "The pod's sandbox still runs, and holds its address."
    if left := evidence.task_count or len(evidence.tasks):
        return f"The node still has {count(left, 'task')} of the pod, and a replacement could start beside it."
    if held := [mount.path for mount in case.held_mounts]:
        return f"The node still has {listing(held, 1)} mounted, and a replacement could mount it too."
    if hung := case.hung_unmount:
        return f"The unmount of {hung.mount} has not finished, and may yet write to the volume."
    if any(reports.NETWORK_ERROR.search(said.text) for said in reports.stop_failures(case)):
        return "The sandbox still holds the pod's address."
    if reports.device_failures(case):
        return "The pod's devices are still prepared for it, and would be given to another pod as they are."
    return None


def _doubt_of_the_kernel(case: Case, evidence: Evidence) -> str | None:
    if not evidence.complete or evidence.task_count is None:
        return f"The evidence is incomplete: {listing(evidence.gaps, 2)}."
    if helper := case.mount_program:
        if helper.mount:
            return f"{name_process(helper)} is still at work on {helper.mount}, and could yet mount it."
        return f"{name_process(helper)} hangs, and its mount could not be read. It may be one of the pod's."
    if calls := case.network_calls:
        return f"The network plugin {name_process(calls[0])} has not finished, and may still hold the pod's address."
    return None


def _doubt_of_the_runtime(evidence: Evidence) -> str | None:
    runtime = evidence.runtime
    if runtime is None:
        is_stopped = any(daemon.command in RUNTIMES and daemon.state in ("T", "t") for daemon in evidence.daemons)
        was_skipped = any(
            cgroup.freezer in FROZEN_STATES for cgroup in evidence.cgroups
        )  # nobody asks it about a frozen pod
        cannot_confirm = is_stopped or was_skipped
    else:
        cannot_confirm = runtime.reply != RuntimeReply.ANSWERED or runtime.problem is not None
    if cannot_confirm:
        return "The kernel shows nothing of the pod, but the runtime cannot confirm that it has stopped."
    if runtime and any(found.state not in _STOPPED_STATES for found in runtime.sandboxes + runtime.containers):
        return "The kernel shows nothing of the pod, but the runtime does not list it as stopped."
    return None


def _doubt_of_the_node(case: Case) -> str | None:
    if case.node_down:
        return "The kernel shows nothing of the pod, but the node is not Ready and may not know of the deletion."
    if case.kubelet_fault:
        return "The kernel shows nothing of the pod, but the kubelet does not work and may not know of the deletion."
    if case.node is NodeState.UNKNOWN:
        return "The kernel shows nothing of the pod, but whether its node is Ready is not known."
    return None


def _reported_doubt(case: Case) -> str | None:
    if reports.volume_failures(case):
        return "No mount of the pod was found on the node, but a volume is reported as stuck."
    if reports.stop_failures(case):
        return "The kernel shows nothing of the pod, but the runtime fails to stop it, and may still hold its address."
    if reports.runtime_conditions(case):
        return "The kernel shows nothing of the pod, but the node reports that its runtime is not healthy."
    if unrecognised := reports.unrecognised_failures(case):
        return f"The kernel shows nothing of the pod, but {reports.as_reported(unrecognised[-1], 300)}"
    return None


def _doubt_of_the_kubelet(case: Case, pod: Pod, evidence: Evidence) -> str | None:
    """The doubts that remain until the kubelet says that it has finished with the pod."""
    # The kubelet makes a pod's cgroup before it mounts or starts anything for it.
    was_dropped_before_setup = pod.metadata.deletion_grace_period_seconds == 0 and not evidence.leftover_cgroups
    if may_still_start(pod) and not was_dropped_before_setup:
        return (
            "Nothing of the pod runs, but the kubelet is still setting it up, and could yet mount or start something."
        )
    if may_hold_devices(pod):
        return "Nothing of the pod runs, but the kubelet has not confirmed that its devices were released."
    if volumes := unconfirmed_volumes(case):
        return f"No mount of the pod is listed, but the kubelet has not confirmed the unmount of {listing(volumes)}."
    if evidence.mount_helpers:
        return "The kernel shows nothing of the pod, but the kubelet hangs on a filesystem, which may be the pod's."
    if evidence.runtime is None:
        return (
            "The kernel shows nothing of the pod, but the kubelet is not done with it, and the runtime was not asked."
        )
    if not evidence.logs_read:
        return (
            "The kernel shows nothing of the pod, but the kubelet is not done with it, and its log was not read whole."
        )
    return None


def _doubt(case: Case, evidence: Evidence) -> str | None:
    pod = case.pod
    if doubt := _doubt_of_the_kernel(case, evidence) or _doubt_of_the_runtime(evidence):
        return doubt
    if pod is None:
        return "The kernel shows nothing of the pod, but its object is not at hand."
    if not pod.kubelet_is_done and (doubt := _reported_doubt(case) or _doubt_of_the_kubelet(case, pod, evidence)):
        return doubt
    return _doubt_of_the_node(case)


def _verdict_by_evidence(case: Case) -> tuple[Safety, str]:
    pod, evidence = case.pod, case.evidence
    if evidence is None:
        if pod and not pod.spec.node_name:
            return Safety.SAFE, "The pod was never scheduled, so it has no processes."
        if case.kubelet_away:
            return Safety.UNKNOWN, "No kubelet confirms that the pod has stopped, and its processes may still run."
        return (
            Safety.UNKNOWN,
            "There is no fresh evidence from the node, and age is no proof that the processes are gone.",
        )
    if left := _what_is_left(case, evidence):
        return Safety.UNSAFE, left
    if doubt := _doubt(case, evidence):
        return Safety.UNKNOWN, doubt
    witness = "the runtime agrees" if evidence.runtime else "the kubelet is done with it; the runtime was not asked"
    return Safety.SAFE, f"No task, mount or sandbox of the pod is left on the node, and {witness}."


def force_deletion(case: Case) -> tuple[Safety, str]:
    """The verdict, and the reason for it."""
    safety, reason = _verdict_by_evidence(case)
    if safety is not Safety.UNSAFE and refusal_of_the_delete(case):
        return Safety.REFUSED, "It will not help: a forced delete passes through the same admission."
    if case.pod and case.pod.metadata.finalizers:
        reason += " Force deletion will not remove the pod while it has a finalizer."
    return safety, reason
