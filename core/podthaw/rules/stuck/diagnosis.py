"""Why a pod is stuck, and whether force deletion is safe."""

import json

from podthaw.api.stuck import Cause, Diagnosis, Evidence, Safety
from podthaw.rules.stuck.case import Case, build_case
from podthaw.rules.stuck.causes.table import RULES
from podthaw.rules.stuck.causes.unknown import unknown
from podthaw.rules.stuck.steps import render
from podthaw.rules.text import clip, count, listing, printable


def _force_delete(case: Case, cause: Cause) -> tuple[Safety, str]:
    pod, evidence = case.pod, case.evidence
    if pod and not pod.spec.node_name and evidence is None:
        return Safety.SAFE, "The pod was never scheduled, so it has no processes."
    if cause is Cause.NODE_UNREACHABLE:
        seen = " Its tasks were alive at the last look." if case.tasks else ""
        return Safety.UNKNOWN, f"No kubelet confirms that the pod has stopped, and its processes may still run.{seen}"
    if evidence is None:
        return (
            Safety.UNKNOWN,
            "There is no fresh evidence from the node, and age is no proof that the processes are gone.",
        )
    if left := evidence.task_count or len(evidence.tasks):
        return (
            Safety.UNSAFE,
            f"The node still has {count(left, 'task')} of the pod, and a replacement could start beside it.",
        )
    if held := [mount.path for mount in evidence.mounts if mount.held]:
        return Safety.UNSAFE, f"The node still has {listing(held, 1)} mounted, and a replacement could mount it too."
    if cause is Cause.NETWORK_TEARDOWN:
        return Safety.UNSAFE, "The sandbox still holds the pod's address."
    if case.event("", "unmount"):
        return Safety.UNKNOWN, "No mount of the pod was found on the node, but a volume is reported as stuck."
    if not evidence.complete or evidence.task_count is None:
        return Safety.UNKNOWN, f"The evidence is incomplete: {listing(evidence.gaps, 2)}."
    if case.node_down:
        return (
            Safety.UNKNOWN,
            "Nothing of the pod is left on the node, but its kubelet is away and may not know of the deletion.",
        )
    return Safety.SAFE, "No task, mount or sandbox of the pod is left on the node."


def diagnose(case: Case, node: str | None, uid: str, orphaned: bool = False) -> Diagnosis:
    findings = {cause: finding for cause, rule in RULES.items() if (finding := rule(case))}
    cause, finding = next(iter(findings.items()), None) or (Cause.UNKNOWN, unknown(case, orphaned))
    values = {"node": node or "", "uid": uid, **finding.values}
    if case.pod:
        values |= {"pod": case.pod.metadata.name, "namespace": case.pod.metadata.namespace or "default"}
    if "finalizer" in values:
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [values["finalizer"]]}}
        values["patch"] = json.dumps(patch, separators=(",", ":"))
    safety, reason = _force_delete(case, cause)
    shared = finding.shared_by or (f"{finding.blocker} on {node}" if cause is Cause.BLOCKED_IO else node)
    return Diagnosis(
        cause=cause,
        summary=clip(printable(finding.summary), 1000),
        force_delete=safety,
        force_delete_reason=clip(printable(reason), 700),
        next_step=render(finding.step, values),
        blocker=clip(printable(finding.blocker), 400) or None,
        stage=finding.stage,
        group=clip(printable(f"{cause}: {shared}"), 300) if shared and cause is not Cause.UNKNOWN else None,
        other_causes=[other for other in findings if other is not cause],
    )


def diagnose_departed(evidence: Evidence | None, node: str | None, uid: str) -> Diagnosis:
    """Of a pod that is gone, from the last evidence of it."""
    diagnosis = diagnose(build_case(None, evidence), node, uid)
    if diagnosis.cause == Cause.UNKNOWN:
        if evidence is None:
            seen = "before its node had answered"
        else:
            seen = f"and the last look at its node showed nothing that blocked it{', though it was incomplete' * (not evidence.complete)}"
        diagnosis.summary, diagnosis.stage = f"The pod went late, {seen}. It may only have been slow.", None
    diagnosis.force_delete, diagnosis.force_delete_reason = Safety.UNKNOWN, "The pod is gone."
    diagnosis.next_step = "None: the pod is gone."
    return diagnosis
