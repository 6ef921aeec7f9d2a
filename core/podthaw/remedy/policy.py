"""Whether podthaw may act on a pod by itself, and how often.

The operator asks before it requests an action, and the sidecar again, from its own evidence, before it acts. `decide`
goes through these in order: nothing forbids all actions (`objection`), a remedy is opted in and reaches no other pod,
and the grace period that the kubelet grants is over (`must_wait`). The limits on tries and on the rate come on top.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from podthaw.api.config import Remediation
from podthaw.api.record import REMEDIATION_ANNOTATION
from podthaw.api.stuck import Action, ActionRecord, Diagnosis, Outcome, Reason, RemedyRecord
from podthaw.bundle.case import Case
from podthaw.bundle.model import NodeState
from podthaw.kube.pods import Pod, opted_out
from podthaw.remedy.catalog import ACTIONS, NO_SAFE_ACTION, ActionEntry, removable_finalizers

MAX_EVIDENCE_AGE_SECONDS = 30  # the oldest evidence that the operator acts on
ACTION_REQUEST_SECONDS = 45  # an unanswered request is then withdrawn
AWAITS_APPROVAL = "The remedy waits for a PodRelease."
WAITING_FOR_GRACE = "Waiting for the kubelet's SIGKILL, or for twice the grace period with a live kubelet."


class Decision(Struct, frozen=True):
    reason: str
    message: str
    action: Action | None = None
    dry_run: bool = False
    finalizers: tuple[str, ...] = ()  # the target of RemoveFinalizers
    target: str | None = None  # the name of the remedy's target


def reaches_others(remedy: RemedyRecord) -> bool:
    return bool(remedy.affects) or remedy.affects_unknown or remedy.whole_node


def _is_automatic(entry: ActionEntry, remedy: RemedyRecord, case: Case, config: Remediation) -> bool:
    if entry.action is Action.REMOVE_FINALIZERS and remedy.target not in config.removable_finalizers:
        return False
    return (entry.opt_in is None or entry.opt_in.given(case, config)) and not reaches_others(remedy)


def _why_not_by_itself(case: Case, diagnosis: Diagnosis) -> Decision:
    entries = [ACTIONS[remedy.action] for remedy in diagnosis.remedies]
    if opt_in := next((entry.opt_in for entry in entries if entry.acts_on_whole_pod and entry.opt_in), None):
        return Decision(Reason.NOT_ENABLED, f"{opt_in.otherwise} {AWAITS_APPROVAL}")
    if entries:
        return Decision(Reason.NEEDS_APPROVAL, AWAITS_APPROVAL)
    unproven = (entry.proof.otherwise for entry in ACTIONS.values() if diagnosis.cause in entry.causes)
    return Decision(Reason.REPORT_ONLY, next(unproven, NO_SAFE_ACTION))


def _first_automatic_remedy(case: Case, diagnosis: Diagnosis, config: Remediation) -> Decision:
    for remedy in diagnosis.remedies:
        entry = ACTIONS[remedy.action]
        if _is_automatic(entry, remedy, case, config):
            finalizers = removable_finalizers(case, config) if entry.action is Action.REMOVE_FINALIZERS else ()
            dry_run = config.mode == "DryRun"
            return Decision(Reason.RELEASING, entry.doing, entry.action, dry_run, finalizers, remedy.target)
    return _why_not_by_itself(case, diagnosis)


def seconds_to_wait(case: Case) -> float | None:
    """How long a kubelet can still be granting the pod its grace period. None while that cannot be told."""
    pod, evidence = case.pod, case.evidence
    if pod is None or not pod.spec.node_name or (evidence and evidence.kill_delivered):
        return 0
    if evidence is None or evidence.kubelet_waited_seconds is None or case.node_down:
        return None
    # The kubelet starts its timer when it sees the deletion, and a preStop hook can use it up once more.
    return max(0, max(2 * pod.grace_seconds, 1) - evidence.kubelet_waited_seconds)


def objection(
    pod: Pod | None, overdue: float | None, config: Remediation, annotations: dict[str, str]
) -> Decision | None:
    """What forbids every action, whoever asks. The pod is None for an orphan, and `annotations` are its namespace's."""
    if config.mode == "Off":
        return Decision(Reason.MODE_OFF, "remediation.mode is Off.")
    if pod and (pod.deadline is None or overdue is None or overdue < 0):
        return Decision(Reason.NOT_DUE, "The pod is not past a deletion deadline.")
    if pod and pod.mirror:
        return Decision(Reason.MIRROR_POD, "A static pod is meant to outlive its mirror.")
    if (pod and opted_out(pod.metadata.annotations)) or opted_out(annotations):
        return Decision(Reason.OPTED_OUT, f"The pod or its namespace has the annotation {REMEDIATION_ANNOTATION}.")
    return None


def must_wait(case: Case, decision: Decision, approved: bool) -> bool:
    """Whether the action could still cut short the grace period that a kubelet grants."""
    pod = case.pod
    entry = ACTIONS[decision.action or ""]
    if pod and pod.spec.node_name and case.node is NodeState.GONE:
        return True
    # The kubelet grants no grace until a postStart hook has returned.
    before_the_grace = entry.action is Action.KILL_HOOK and (decision.target or "").endswith("/postStart")
    nothing_to_cut_short = before_the_grace or (approved and case.no_task_left)
    return entry.awaits_grace and not nothing_to_cut_short and seconds_to_wait(case) != 0


def decide(case: Case, diagnosis: Diagnosis, config: Remediation, namespace_annotations: dict[str, str]) -> Decision:
    """What podthaw does by itself. `case.evidence` must be fresh or absent."""
    if case.pod is None and config.mode != "Off":
        return Decision(Reason.REPORT_ONLY, "By itself podthaw acts only on a pod whose object it can check.")
    if forbidden := objection(case.pod, case.overdue_seconds, config, namespace_annotations):
        return forbidden
    wanted = _first_automatic_remedy(case, diagnosis, config)
    if wanted.action is not None and must_wait(case, wanted, approved=False):
        return Decision(Reason.WAITING, WAITING_FOR_GRACE)
    return wanted


def after_earlier_tries(decision: Decision, actions: Sequence[ActionRecord], config: Remediation) -> Decision:
    """Gives up after the configured number of tries. A refusal changed nothing, so three times as many are allowed."""
    outcomes = [record.outcome for record in actions if record.action == decision.action and not record.release]
    if decision.action is None:
        return decision
    if decision.dry_run and Outcome.DRY_RUN in outcomes:
        return Decision(Reason.DRY_RUN, "remediation.mode is DryRun; status.actions says what would have been done.")
    refused = outcomes.count(Outcome.REFUSED)
    tries = len(outcomes) - refused - outcomes.count(Outcome.DRY_RUN)
    if tries >= config.max_attempts or refused >= 3 * config.max_attempts:
        return Decision(Reason.GAVE_UP, f"podthaw stopped after {tries or refused} tries; see status.actions.")
    return decision


def is_dry_run(action: ActionRecord) -> bool:
    return action.dry_run or action.outcome == Outcome.DRY_RUN


def backoff_seconds(actions: Sequence[ActionRecord]) -> float:
    tried = sum(not is_dry_run(record) and not record.refused_by_operator for record in actions)
    return min(300, 5 * 2**tried) if tried else 0


def too_many_unhealthy(nodes: int, unhealthy: int, config: Remediation) -> bool:
    """Many nodes down at once points at the network or the control plane, where evidence misleads."""
    return unhealthy >= 2 and 100 * unhealthy > config.max_unhealthy_nodes_percent * nodes


class _TakenAction(NamedTuple):
    at: float
    node: str | None
    dry_run: bool


class ActionLimiter:
    """A rate limit over a sliding minute. Dry runs have the same limits but their own count, so they delay no real action."""

    def __init__(self) -> None:
        self._taken: list[_TakenAction] = []

    def record(self, at: float, node: str | None, dry_run: bool) -> None:
        self._taken.append(_TakenAction(at, node, dry_run))

    def allows(self, now: float, node: str | None, config: Remediation, dry_run: bool) -> bool:
        self._taken = [taken for taken in self._taken if taken.at > now - 60]
        nodes = [taken.node for taken in self._taken if taken.dry_run == dry_run]
        return len(nodes) < config.max_actions_per_minute and nodes.count(node) < config.max_actions_per_node_per_minute
