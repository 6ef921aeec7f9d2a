"""Why a pod is stuck, and whether force deletion is safe."""

import json
from collections.abc import Callable

from podthaw.api.pods import Event
from podthaw.api.stuck import Cause, Diagnosis, Stage, Verdict
from podthaw.rules import kernel_causes, kubelet_causes
from podthaw.rules.case import Case, Finding, name_processes
from podthaw.rules.steps import render
from podthaw.rules.text import clip, count, listing, printable

Rule = Callable[[Case], Finding | None]

# Deepest first. The kubelet unmounts volumes last, so they are also still there when an earlier stage hangs.
KERNEL_RULES: dict[Cause, Rule] = {
    Cause.FROZEN: kernel_causes.frozen,
    Cause.FREEZING: kernel_causes.freezing,
    Cause.BLOCKED_IO: kernel_causes.blocked_io,
    Cause.TRACED: kernel_causes.traced,
    Cause.UNREAPED: kernel_causes.unreaped,
    Cause.STARVED: kernel_causes.starved,
    Cause.CORE_DUMP: kernel_causes.core_dump,
}
RULES = KERNEL_RULES | {
    Cause.HOOK_RUNNING: kubelet_causes.hook_running,
    Cause.NOT_KILLED: kubelet_causes.not_killed,
    Cause.NETWORK_TEARDOWN: kubelet_causes.network_teardown,
    Cause.RUNTIME_STUCK: kubelet_causes.runtime_stuck,
    Cause.VOLUME_UNMOUNT: kubelet_causes.volume_unmount,
    Cause.FINALIZER: kubelet_causes.finalizer,
    Cause.NODE_UNREACHABLE: kubelet_causes.node_unreachable,
}


def bears_on_termination(event: Event) -> bool:
    """The events that rules read. Others, such as a failed hook's, can quote commands."""
    return event.reason == "FailedKillPod" or ("unmount" in event.message.lower() and "Hook" not in event.reason)


def _unknown(case: Case, orphaned: bool) -> Finding:
    evidence, pod = case.evidence, case.pod
    running = name_processes(case.live_tasks or case.tasks)
    if orphaned:
        return Finding(
            running, f"The pod's object is gone, but {running or 'a task'} still runs.", Stage.STOP, "Orphaned"
        )
    if pod and pod.mirror:
        summary = (
            "This is the mirror of a static pod: deleting it stops nothing, and the kubelet has not replaced it yet."
        )
    elif case.overdue_seconds is not None and case.overdue_seconds < 0:
        summary = f"The pod is still in its grace period, which has {-case.overdue_seconds:.0f} s to go."
    elif evidence is None:
        summary = "Finalizers, the node's state and the kubelet's events explain nothing, and there is no evidence from the node."
    elif pod and case.live_tasks and not kubelet_causes.past_twice_the_grace(case, pod):
        summary = (
            f"Nothing blocks {running}; the kubelet may still be counting the grace period of {pod.grace_seconds} s."
        )
    else:
        gap = f", but {evidence.gaps[0]}" if evidence.gaps else ""
        summary = f"The freezer, {count(len(case.tasks), 'task')}, mounts, finalizers and events explain nothing{gap}."
    return Finding("", summary, Stage.STOP if case.tasks else Stage.OBJECT, "Unknown")


def _force_delete(case: Case, cause: Cause) -> tuple[Verdict, str]:
    pod, evidence = case.pod, case.evidence
    if pod and not pod.spec.node_name and evidence is None:
        return Verdict.SAFE, "The pod was never scheduled, so it has no processes."
    if cause is Cause.NODE_UNREACHABLE:
        seen = " Its tasks were alive at the last look." if case.tasks else ""
        return Verdict.UNKNOWN, f"No kubelet confirms that the pod has stopped, and its processes may still run.{seen}"
    if evidence is None:
        return (
            Verdict.UNKNOWN,
            "There is no fresh evidence from the node, and age is no proof that the processes are gone.",
        )
    if left := evidence.task_count or len(evidence.tasks):
        return (
            Verdict.UNSAFE,
            f"The node still has {count(left, 'task')} of the pod, and a replacement could start beside it.",
        )
    if held := [mount.path for mount in evidence.mounts if mount.held]:
        return Verdict.UNSAFE, f"The node still has {listing(held, 1)} mounted, and a replacement could mount it too."
    if cause is Cause.NETWORK_TEARDOWN:
        return Verdict.UNSAFE, "The sandbox still holds the pod's address."
    if not evidence.complete or evidence.task_count is None:
        return Verdict.UNKNOWN, f"The evidence is incomplete: {listing(evidence.gaps, 2)}."
    if case.node_down:
        return (
            Verdict.UNKNOWN,
            "Nothing of the pod is left on the node, but its kubelet is away and may not know of the deletion.",
        )
    return Verdict.SAFE, "No task, mount or sandbox of the pod is left on the node."


def diagnose(case: Case, node: str | None, uid: str, orphaned: bool = False) -> Diagnosis:
    findings = {cause: finding for cause, rule in RULES.items() if (finding := rule(case))}
    cause, finding = next(iter(findings.items()), None) or (Cause.UNKNOWN, _unknown(case, orphaned))
    values = {"node": node or "", "uid": uid, **finding.values}
    if case.pod:
        values |= {"pod": case.pod.metadata.name, "namespace": case.pod.metadata.namespace or "default"}
    if "finalizer" in values:
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [values["finalizer"]]}}
        values["patch"] = json.dumps(patch, separators=(",", ":"))
    verdict, reason = _force_delete(case, cause)
    shared = finding.shared_by or (f"{finding.blocker} on {node}" if cause is Cause.BLOCKED_IO else node)
    return Diagnosis(
        cause=cause,
        summary=clip(printable(finding.summary), 1000),
        force_delete=verdict,
        force_delete_reason=clip(printable(reason), 700),
        next_step=clip(printable(render(finding.step, values)), 1500),
        blocker=clip(printable(finding.blocker), 400) or None,
        stage=finding.stage,
        group=clip(printable(f"{cause}: {shared}"), 300) if shared and cause is not Cause.UNKNOWN else None,
        other_causes=[other for other in findings if other is not cause],
    )
