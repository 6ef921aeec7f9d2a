"""Whether podthaw may act on a pod. The operator asks before it requests, and the sidecar again before it kills."""

from collections.abc import Sequence

from msgspec import Struct

from podthaw.api.config import Remediation
from podthaw.api.pods import opted_out
from podthaw.api.record import REMEDIATION_ANNOTATION
from podthaw.api.stuck import Action, ActionRecord, Diagnosis, Outcome, Reason
from podthaw.rules.actions.table import ACTIONS, NO_SAFE_ACTION
from podthaw.rules.stuck.case import Case, NodeState

FRESH_SECONDS = 30  # the oldest evidence that the operator acts on


class Decision(Struct, frozen=True):
    reason: str
    message: str
    action: Action | None = None
    dry_run: bool = False
    finalizers: tuple[str, ...] = ()  # the target of RemoveFinalizers


def _wanted(case: Case, diagnosis: Diagnosis, config: Remediation) -> Decision:
    candidates = [entry for entry in ACTIONS.values() if diagnosis.cause in entry.causes]
    entry = next((entry for entry in candidates if entry.proof.holds(case, diagnosis)), None)
    if entry is None:
        return Decision(Reason.REPORT_ONLY, candidates[0].proof.otherwise if candidates else NO_SAFE_ACTION)
    if entry.opt_in and not entry.opt_in.given(case, config):
        return Decision(Reason.NOT_ENABLED, entry.opt_in.otherwise)
    finalizers = entry.target(case, config) if entry.action is Action.REMOVE_FINALIZERS else ()
    return Decision(Reason.RELEASING, entry.doing, entry.action, config.mode == "DryRun", finalizers)


def seconds_to_wait(case: Case) -> float | None:
    """Until no kubelet can still be granting the pod its grace period. None while that cannot be told."""
    pod, evidence = case.pod, case.evidence
    if pod is None or not pod.spec.node_name or (evidence and evidence.kill_delivered):
        return 0
    if evidence is None or evidence.kubelet_waited_seconds is None or case.node_down:
        return None
    # The kubelet starts its timer when it sees the deletion, and a preStop hook can use it up once more.
    return max(0, max(2 * pod.grace_seconds, 1) - evidence.kubelet_waited_seconds)


def decide(case: Case, diagnosis: Diagnosis, config: Remediation, namespace_annotations: dict[str, str]) -> Decision:
    """`case.evidence` must be fresh or absent."""
    pod = case.pod
    if config.mode == "Off":
        return Decision(Reason.MODE_OFF, "remediation.mode is Off.")
    if pod is None:
        return Decision(Reason.REPORT_ONLY, "podthaw acts only on a pod whose object it can check.")
    if pod.deadline is None or case.overdue_seconds is None or case.overdue_seconds < 0:
        return Decision(Reason.NOT_DUE, "The pod is not past a deletion deadline.")
    if pod.mirror:
        return Decision(Reason.MIRROR_POD, "A static pod is meant to outlive its mirror.")
    if opted_out(pod.metadata.annotations) or opted_out(namespace_annotations):
        return Decision(Reason.OPTED_OUT, f"The pod or its namespace has the annotation {REMEDIATION_ANNOTATION}.")
    wanted = _wanted(case, diagnosis, config)
    if wanted.action is None:
        return wanted
    if seconds_to_wait(case) != 0 or (case.node is NodeState.GONE and pod.spec.node_name):
        return Decision(
            Reason.WAITING, "Waiting for the kubelet's SIGKILL, or for twice the grace period with a live kubelet."
        )
    return wanted


def after_earlier_tries(decision: Decision, actions: Sequence[ActionRecord], config: Remediation) -> Decision:
    """Bounds the tries. A refusal did nothing, so it counts for less."""
    outcomes = [record.outcome for record in actions if record.action == decision.action]
    if decision.action is None:
        return decision
    if decision.dry_run and Outcome.DRY_RUN in outcomes:
        return Decision(Reason.DRY_RUN, "remediation.mode is DryRun; status.actions says what would have been done.")
    refused = outcomes.count(Outcome.REFUSED)
    tries = len(outcomes) - refused - outcomes.count(Outcome.DRY_RUN)
    if tries >= config.max_attempts or refused >= 3 * config.max_attempts:
        return Decision(Reason.GAVE_UP, f"podthaw stopped after {tries or refused} tries; see status.actions.")
    return decision
