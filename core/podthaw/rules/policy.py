"""Whether podthaw may act on a pod. The operator asks before it requests, and the sidecar again before it kills."""

from collections.abc import Sequence

from msgspec import Struct

from podthaw.api.config import Remediation
from podthaw.api.pods import opted_out
from podthaw.api.record import REMEDIATION_ANNOTATION
from podthaw.api.stuck import Action, ActionRecord, Cause, Diagnosis, Outcome, Verdict
from podthaw.rules.case import Case, NodeState, within

FRESH_SECONDS = 30  # the oldest evidence that the operator acts on


class Decision(Struct, frozen=True):
    reason: str
    message: str
    action: Action | None = None
    dry_run: bool = False
    finalizers: tuple[str, ...] = ()


def _thawable(case: Case) -> bool:
    """podthaw thaws only what lies at or below the pod, which does no good under a frozen ancestor."""
    cold = case.cold_cgroups
    own = [cgroup for cgroup in cold if cgroup.self_frozen and not cgroup.ancestor]
    return bool(own) and all(any(within(cgroup.path, top.path) for top in own) for cgroup in cold)


def _wanted(case: Case, diagnosis: Diagnosis, config: Remediation) -> Decision:
    finalizers = case.pod.metadata.finalizers if case.pod else []
    if diagnosis.cause in (Cause.FROZEN, Cause.FREEZING):
        if _thawable(case):
            return Decision("Releasing", "Killing the pod's tasks, then thawing its cgroups.", Action.KILL_AND_THAW)
        return Decision("ReportOnly", "The frozen cgroup lies above the pod and holds others too.")
    if diagnosis.cause in (Cause.NOT_KILLED, Cause.HOOK_RUNNING) and case.live_tasks:
        if config.kill_unkilled:
            return Decision("Releasing", "Killing the tasks that the kubelet has not killed.", Action.KILL)
        return Decision("NotEnabled", "remediation.killUnkilled is off.")
    if diagnosis.force_delete != Verdict.SAFE:
        return Decision("ReportOnly", "podthaw has no safe action for this cause.")
    if diagnosis.cause == Cause.FINALIZER:
        if removable := tuple(name for name in finalizers if name in config.removable_finalizers):
            return Decision(
                "Releasing", "Removing allow-listed finalizers.", Action.REMOVE_FINALIZERS, False, removable
            )
        return Decision("NotEnabled", "No finalizer of the pod is in remediation.removableFinalizers.")
    if config.force_delete:
        return Decision("Releasing", "Force-deleting the pod, of which nothing is left.", Action.FORCE_DELETE)
    return Decision("NotEnabled", "remediation.forceDelete is off.")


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
        return Decision("ModeOff", "remediation.mode is Off.")
    if pod is None:
        return Decision("ReportOnly", "podthaw acts only on a pod whose object it can check.")
    if pod.deadline is None or case.overdue_seconds is None or case.overdue_seconds < 0:
        return Decision("NotDue", "The pod is not past a deletion deadline.")
    if pod.mirror:
        return Decision("MirrorPod", "A static pod is meant to outlive its mirror.")
    if opted_out(pod.metadata.annotations) or opted_out(namespace_annotations):
        return Decision("OptedOut", f"The pod or its namespace has the annotation {REMEDIATION_ANNOTATION}.")
    wanted = _wanted(case, diagnosis, config)
    if wanted.action is None:
        return wanted
    if seconds_to_wait(case) != 0 or (case.node is NodeState.GONE and pod.spec.node_name):
        return Decision(
            "Waiting", "Waiting for the kubelet's SIGKILL, or for twice the grace period with a live kubelet."
        )
    return Decision(wanted.reason, wanted.message, wanted.action, config.mode == "DryRun", wanted.finalizers)


def after_earlier_tries(decision: Decision, actions: Sequence[ActionRecord], config: Remediation) -> Decision:
    """Bounds the tries. A refusal did nothing, so it counts for less."""
    outcomes = [record.outcome for record in actions if record.action == decision.action]
    if decision.action is None:
        return decision
    if decision.dry_run and Outcome.DRY_RUN in outcomes:
        return Decision("DryRun", "remediation.mode is DryRun; status.actions says what would have been done.")
    refused = outcomes.count(Outcome.REFUSED)
    tries = len(outcomes) - refused - outcomes.count(Outcome.DRY_RUN)
    if tries >= config.max_attempts or refused >= 3 * config.max_attempts:
        return Decision("GaveUp", f"podthaw stopped after {tries or refused} tries; see status.actions.")
    return decision


def backoff_seconds(actions: Sequence[ActionRecord]) -> float:
    tried = sum(record.outcome != Outcome.DRY_RUN for record in actions)
    return min(300, 5 * 2**tried) if tried else 0


def too_many_unhealthy(nodes: int, unhealthy: int, config: Remediation) -> bool:
    """Many nodes down at once points at the network or the control plane, where evidence misleads."""
    return unhealthy >= 2 and 100 * unhealthy > config.max_unhealthy_nodes_percent * nodes


class ActionLimiter:
    """A sliding minute of actions."""

    def __init__(self) -> None:
        self._taken: list[tuple[float, str | None]] = []

    def record(self, at: float, node: str | None) -> None:
        self._taken.append((at, node))

    def allows(self, now: float, node: str | None, config: Remediation) -> bool:
        self._taken = [entry for entry in self._taken if entry[0] > now - 60]
        on_node = sum(where == node for _, where in self._taken)
        return len(self._taken) < config.max_actions_per_minute and on_node < config.max_actions_per_node_per_minute
