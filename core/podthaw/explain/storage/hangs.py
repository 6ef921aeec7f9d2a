"""The stage of `why` for a pod that its node has found Hung, or with a DeadMount.

Either explains a pod that does not start, a probe that times out and errors in a log, so it is asked before those stages.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from podthaw.api.record import Condition
from podthaw.api.usage import DEAD_MOUNT, HUNG, UsageStatus
from podthaw.bundle.model import Bundle, NodeSummary, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.pod_context import PodContext
from podthaw.explain.running.hang_steps import ADVICE
from podthaw.explain.running.published import condition_finding, may_be_repaired
from podthaw.remedy.commands import adapt_step
from podthaw.text import printable
from podthaw.usage.hangs import MountFault


def _current(status: UsageStatus) -> Iterator[tuple[Condition, str]]:
    """Its Hung and DeadMount, each with its blocker. One with a newer sidecar's reason is left to a later stage."""
    blockers = {entry.condition: entry.name for entry in status.blockers}
    for condition in status.conditions:
        if condition.type in (HUNG, DEAD_MOUNT) and condition.status == "True" and condition.reason in ADVICE:
            yield condition, blockers.get(condition.type, "")


def _pods_hung_on_servers(bundle: Bundle) -> dict[str, Subject]:
    """One pod for each server."""
    return {
        blocker: Subject.of_pod(pod)
        for uid, status in bundle.usage.items()
        if (pod := bundle.pods.get(uid)) and pod.deadline is None
        for condition, blocker in _current(status)
        if condition.type == HUNG and ADVICE[condition.reason].is_shared
    }


def _finding(context: PodContext, condition: Condition, blocker: str) -> Finding:
    advice = ADVICE[condition.reason]
    services = NodeSummary.of(context.node).services if context.node else None
    text = advice.repair if advice.repair and may_be_repaired(context.pod) else advice.step or advice.brief
    step = context.step(adapt_step(text, services), blocker=blocker)
    facts = printable(condition.message).removesuffix(f" {advice.brief}")
    finding = replace(condition_finding(context, condition, facts, step), variant=condition.reason)
    if blocker:
        finding = replace(finding, group=blocker if advice.is_shared else f"{blocker} on {context.pod.spec.node_name}")
    if condition.reason == MountFault.UNANSWERED:  # a pod that hangs on the same server tells more
        hung_pods = context.bundle.derive(_pods_hung_on_servers, lambda: _pods_hung_on_servers(context.bundle))
        finding = replace(finding, caused_by=hung_pods.get(blocker), only_by=(HUNG,))
    return finding


def hung_or_dead_mount(context: PodContext) -> Iterator[Finding]:
    status = context.bundle.usage.get(context.pod.metadata.uid)
    if status is None or context.pod.finished:
        return
    told = set()
    for condition, blocker in _current(status):
        if blocker not in told:
            told.add(blocker)
            yield _finding(context, condition, blocker)
