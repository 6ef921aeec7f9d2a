"""The life of a StuckPod. The state follows from the record and the world at each step, so a crash loses nothing."""

from collections.abc import Callable

from msgspec.structs import replace

from podthaw.api.record import Condition, format_time, keep_transition_times, parse_time
from podthaw.api.stuck import Outcome, Phase, Reason, Request
from podthaw.rules.actions import policy
from podthaw.rules.actions.table import ACTIONS, Program
from podthaw.rules.lifecycle.model import Now, Observation, PodChange, State, Timers, Transition, operators_part
from podthaw.rules.lifecycle.probes import ANSWER_SECONDS, SLOWEST_PROBE_SECONDS
from podthaw.rules.lifecycle.situation import REQUEST_SECONDS, Situation
from podthaw.rules.lifecycle.urgency import awaits_an_action, urgency_of

REMEDIATION = "Remediation"
_RECHECK_SECONDS = 10  # nothing tells when a pause or a rate limit ends
_RECHECKS_PER_PROBE = 10
_UNSCHEDULED_SECONDS = 300  # with no node to ask, only a change of the pod brings news
_RETIRE_SECONDS = 1
_ESTIMATE_SLACK_SECONDS = 30  # actNotBefore is not rewritten for less


class _Step:
    """Gathers one transition. Each `enter_` method is one state's work."""

    def __init__(self, situation: Situation) -> None:
        self.at = situation
        self.status = operators_part(situation.status)
        self.probes = situation.timers.probes.copy()
        self.probe_id: str | None = None
        self.request: Request | None = None
        self.pod_change: PodChange | None = None
        self.wait_seconds = 0.0

    def _explain(self, phase: Phase, reason: str, message: str) -> None:
        condition = Condition(
            REMEDIATION, str(phase is Phase.RELEASING), reason, message, format_time(self.at.now.wall)
        )
        self.status.phase, self.status.conditions = phase, keep_transition_times([condition], self.status.conditions)

    def _probe_when_due(self, at_once: bool = False, longest_wait: float = float("inf")) -> None:
        at, wait = self.at, float(_UNSCHEDULED_SECONDS)
        if at.spec.node_name is not None:
            wait = self.probes.seconds_to_next(
                at.status.evidence, at.now.monotonic, at.seen.least_probe_interval, at_once
            )
        if wait == 0:
            self.probe_id, wait = at.seen.unused_id, ANSWER_SECONDS
            self.probes.asked(self.probe_id, at.now.monotonic)
        self.wait_seconds = min(wait, longest_wait)

    def _check_again_soon(self) -> None:
        """Less often where thousands wait, or they would crowd out every other StuckPod."""
        self._probe_when_due(
            longest_wait=max(_RECHECK_SECONDS, self.at.seen.least_probe_interval / _RECHECKS_PER_PROBE)
        )

    def _diagnose(self) -> None:
        at, status = self.at, self.status
        if status.diagnosis and status.diagnosis.cause != at.diagnosis.cause:
            self.probes.hurry()
        if at.unconfirmed_seconds <= 0:
            status.diagnosis = at.diagnosis
        if (wait := policy.seconds_to_wait(at.case)) is None:
            status.act_not_before = None
            return
        estimate = at.now.wall + wait
        written = float("inf") if status.act_not_before is None else parse_time(status.act_not_before)
        outdated = abs(written - estimate) > _ESTIMATE_SLACK_SECONDS if wait else written > estimate
        if outdated:
            status.act_not_before = format_time(estimate)

    def close_interrupted(self) -> None:
        """An action of the operator's that is still open was begun by one that died."""
        outcome, result = (Outcome.INTERRUPTED, "still there") if self.at.seen.pod else (Outcome.SUCCEEDED, "gone")
        detail = f"The operator restarted midway; the pod is {result}."
        self.status.actions = [
            replace(action, outcome=outcome, detail=detail) if action.outcome == Outcome.STARTED else action
            for action in self.status.actions
        ]

    def enter_with_no_work(self) -> None:
        pass

    def enter_awaiting_last_outcome(self) -> None:
        self.wait_seconds = self.at.last_outcome_seconds

    def enter_resolved(self) -> None:
        if self.at.seen.pod:
            self._explain(Phase.RESOLVED, Reason.NOT_TERMINATING, "The pod has not been deleted.")
        elif self.at.released:
            self._explain(Phase.RESOLVED, Reason.RELEASED, "podthaw released the pod.")
        else:
            outlasted = (
                f" It had outlasted podthaw's {self.at.status.actions[-1].action}."
                if self.at.last_action_succeeded
                else ""
            )
            self._explain(Phase.RESOLVED, Reason.POD_GONE, f"The pod is gone.{outlasted}")
            if not self.status.diagnosis or self.at.unexplained:
                self.status.diagnosis = self.at.last_diagnosis
        self.status.resolved_at = self.status.resolved_at or format_time(self.at.now.wall)
        self.status.act_not_before, self.wait_seconds = None, _RETIRE_SECONDS

    def enter_orphaned(self) -> None:
        if (evidence := self.at.case.evidence) and evidence.task_count != 0:
            self.status.diagnosis = self.at.diagnosis
        self.status.resolved_at = self.status.act_not_before = None
        self._explain(Phase.ORPHANED, Reason.REPORT_ONLY, "podthaw acts only on a pod whose object it can check.")
        self._probe_when_due()

    def enter_awaiting_orphan_notice(self) -> None:
        self.wait_seconds = self.at.orphan_notice_seconds

    def enter_awaiting_outcome(self) -> None:
        self.wait_seconds = self.at.request_seconds

    def enter_awaiting_clean_up(self) -> None:
        self.wait_seconds = self.at.clean_up_seconds

    def enter_awaiting_first_evidence(self) -> None:
        self.status.phase = self.status.phase or Phase.STUCK
        self._probe_when_due(longest_wait=self.at.first_evidence_seconds)

    def enter_reporting(self) -> None:
        self._diagnose()
        decision = self.at.decision
        due_soon = (policy.seconds_to_wait(self.at.case) or 0) < SLOWEST_PROBE_SECONDS
        if decision.reason == Reason.WAITING and due_soon:
            self.probes.hurry()
        self._explain(Phase.STUCK, decision.reason, decision.message)
        unconfirmed = self.at.unconfirmed_seconds
        self._probe_when_due(longest_wait=unconfirmed if unconfirmed > 0 else float("inf"))

    def enter_paused(self) -> None:
        self._diagnose()
        self._explain(Phase.STUCK, Reason.PAUSED, "Too many nodes are not Ready, or their state is unknown.")
        self._check_again_soon()

    def enter_backing_off(self) -> None:
        self._diagnose()
        self._explain(Phase.STUCK, Reason.BACKING_OFF, "The last try did not release the pod; see status.actions.")
        self.wait_seconds = self.at.backoff_seconds

    def enter_rate_limited(self) -> None:
        self._diagnose()
        self._explain(Phase.STUCK, Reason.RATE_LIMITED, "The limit of actions per minute is reached.")
        self._check_again_soon()

    def enter_awaiting_fresh_evidence(self) -> None:
        self._diagnose()
        self._probe_when_due(at_once=True)

    def enter_acting(self) -> None:
        self._diagnose()
        at, decision = self.at, self.at.decision
        assert decision.action is not None
        if decision.dry_run:
            self._explain(Phase.STUCK, Reason.DRY_RUN, decision.message)
        else:
            self._explain(Phase.RELEASING, decision.reason, decision.message)
        entry = ACTIONS[decision.action]
        match entry.carried_out_by:
            case Program.OPERATOR:
                target = entry.target(at.case, at.seen.config.remediation)
                self.pod_change = PodChange(at.seen.unused_id, entry.action, target, decision.dry_run)
            case Program.SIDECAR:
                assert at.case.evidence is not None
                expires_at = format_time(at.now.wall + REQUEST_SECONDS)
                self.request = Request(
                    at.seen.unused_id, entry.action, decision.dry_run, at.case.evidence.id, expires_at
                )
                self.wait_seconds = REQUEST_SECONDS


# The first row whose condition holds is the state.
_STATES: tuple[tuple[State, Callable[[Situation], bool], Callable[[_Step], None]], ...] = (
    (State.DISCARDED, lambda at: at.misnames_its_pod, _Step.enter_with_no_work),
    (State.AWAITING_OUTCOME, lambda at: at.settled and at.last_outcome_seconds > 0, _Step.enter_awaiting_last_outcome),
    (State.RETIRED, lambda at: at.settled, _Step.enter_with_no_work),
    (State.ORPHANED, lambda at: at.seen.pod is None and at.seen.orphaned, _Step.enter_orphaned),
    (State.AWAITING_ORPHAN_NOTICE, lambda at: at.orphan_notice_seconds > 0, _Step.enter_awaiting_orphan_notice),
    (State.RESOLVED, lambda at: not at.terminating, _Step.enter_resolved),
    # From here on the pod is there, and terminating.
    (State.AWAITING_OUTCOME, lambda at: at.request_seconds > 0, _Step.enter_awaiting_outcome),
    (State.AWAITING_CLEAN_UP, lambda at: at.clean_up_seconds > 0, _Step.enter_awaiting_clean_up),
    (State.AWAITING_FIRST_EVIDENCE, lambda at: at.first_evidence_seconds > 0, _Step.enter_awaiting_first_evidence),
    (State.CHECKING_NAMESPACE, lambda at: at.needs_namespace, _Step.enter_with_no_work),
    (State.REPORTING, lambda at: at.decision.action is None, _Step.enter_reporting),
    # From here on the policy wants an action.
    (State.PAUSED, lambda at: not at.seen.nodes_healthy, _Step.enter_paused),
    (State.BACKING_OFF, lambda at: at.backoff_seconds > 0, _Step.enter_backing_off),
    (State.RATE_LIMITED, lambda at: not at.seen.within_rate_limit, _Step.enter_rate_limited),
    (State.AWAITING_FRESH_EVIDENCE, lambda at: at.evidence_too_old_to_act, _Step.enter_awaiting_fresh_evidence),
    (State.ACTING, lambda at: True, _Step.enter_acting),
)


def advance(timers: Timers, seen: Observation, now: Now) -> Transition:
    """Changes none of its arguments."""
    situation = Situation(timers, seen, now)
    state, enter = next((state, enter) for state, holds, enter in _STATES if holds(situation))
    step = _Step(situation)
    step.close_interrupted()
    if situation.terminating and not situation.settled:
        step.status.resolved_at = None
    enter(step)
    wanted = state is State.ACTING or (awaits_an_action(step.status) and state is not State.AWAITING_CLEAN_UP)
    return Transition(
        state,
        replace(situation.timers, probes=step.probes),
        withdraws_request=seen.record.spec.request is not None and state is not State.AWAITING_OUTCOME,
        probe_id=step.probe_id,
        status=step.status,
        request=step.request,
        pod_change=step.pod_change,
        wait_seconds=step.wait_seconds,
        urgency=urgency_of(step.status, situation.case, seen.config.remediation, wanted, seen.reported_frozen),
    )
