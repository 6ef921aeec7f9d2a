"""The life of a StuckPod. The state follows from the record and the world at each step, so a crash loses nothing."""

from collections.abc import Callable

from msgspec.structs import replace

from podthaw.api.record import Condition, format_time, keep_transition_times, parse_time
from podthaw.api.release import PodRelease
from podthaw.api.stuck import ActionRecord, Outcome, Phase, Reason, Request
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.remedy import policy
from podthaw.remedy.catalog import ACTIONS, NO_SAFE_ACTION, Program, operators_part
from podthaw.remedy.policy import REQUEST_SECONDS, Decision
from podthaw.remedy.urgency import Urgency, awaits_an_action, urgency_of
from podthaw.text import clip, printable
from podthaw_operator.releases.lifecycle import Need, progress_of, with_offer_times
from podthaw_operator.stuck.observation import (
    ANSWER_SECONDS,
    SLOWEST_PROBE_SECONDS,
    Now,
    Observation,
    PodChange,
    Situation,
    State,
    Timers,
    Transition,
)

REMEDIATION = "Remediation"
_RECHECK_SECONDS = 10  # nothing tells when a pause or a rate limit ends
_RECHECKS_PER_PROBE = 10
_UNSCHEDULED_SECONDS = 300  # with no node to ask, only a change of the pod brings news
_RETIRE_SECONDS = 1
_ESTIMATE_SLACK_SECONDS = 30  # actNotBefore is not rewritten for less
_MOST_REFUSALS = 16


class _Step:
    """Gathers one transition. Each `enter_` method is one state's work."""

    def __init__(self, situation: Situation) -> None:
        self.at = situation
        self.status = operators_part(situation.status)
        self.probes = situation.timers.probes.copy()
        self.probe_id: str | None = None
        self.request: Request | None = None
        self.pod_change: PodChange | None = None
        self.diagnosed: Examination | None = None
        self.wait_seconds = 0.0
        self.release = situation.seen.release
        self.progress = progress_of(situation, self.release) if self.release else None

    def needs(self, *needs: Need) -> bool:
        return self.progress is not None and self.progress.need in needs

    @property
    def _open_phase(self) -> Phase:
        return Phase.ORPHANED if self.at.orphaned else Phase.STUCK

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

    def _record_diagnosis(self) -> None:
        """The only way by which a remedy gets on record, since a PodRelease is pinned by the remedy's times."""
        at = self.at
        self.diagnosed = at.examination
        self.status.diagnosis = replace(
            at.diagnosis,
            remedies=with_offer_times(at.diagnosis.remedies, at.status.diagnosis, at.now.wall),
            deleted_claims=at.case.facts.deleted_claims,
        )

    def _diagnose(self) -> None:
        at, status = self.at, self.status
        if status.diagnosis and status.diagnosis.cause != at.diagnosis.cause and not at.sidecar_is_behind:
            self.probes.hurry()
        if at.unconfirmed_seconds <= 0:
            self._record_diagnosis()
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

    def record_refusal(self) -> None:
        if self.release is None or self.progress is None or not self.needs(Need.REFUSAL):
            return
        spec, actions = self.release.spec, self.status.actions
        refusal = ActionRecord(
            self.release.action_id,
            spec.action,
            format_time(self.at.now.wall),
            Outcome.REFUSED,
            clip(printable(self.progress.status.detail or ""), 600),
            spec.target,
            self.release.metadata.name,
            spec.requested_by,
            refused_by_operator=True,
            dry_run=spec.dry_run,
        )
        dropped = [action for action in actions if action.refused_by_operator][: 1 - _MOST_REFUSALS]
        self.status.actions = [*(action for action in actions if action not in dropped), refusal]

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
            last = self.at.last_action if self.at.last_action_succeeded else None
            outlasted = f" It had outlasted podthaw's {last.action}." if last else ""
            self._explain(Phase.RESOLVED, Reason.POD_GONE, f"The pod is gone.{outlasted}")
            if not self.status.diagnosis or self.at.unexplained:
                self.status.diagnosis = self.at.last_diagnosis
        if self.status.diagnosis:
            self.status.diagnosis = replace(self.status.diagnosis, remedies=[])
        self.status.resolved_at = self.status.resolved_at or format_time(self.at.now.wall)
        self.status.act_not_before, self.wait_seconds = None, _RETIRE_SECONDS

    def enter_orphaned(self) -> None:
        if (evidence := self.at.case.evidence) and evidence.task_count != 0:
            self._record_diagnosis()
        self.status.resolved_at = self.status.act_not_before = None
        if self.status.diagnosis and self.status.diagnosis.remedies:
            self._explain(Phase.ORPHANED, Reason.NEEDS_APPROVAL, policy.AWAITS_APPROVAL)
        else:
            self._explain(Phase.ORPHANED, Reason.REPORT_ONLY, NO_SAFE_ACTION)
        self._probe_when_due()

    def enter_awaiting_orphan_notice(self) -> None:
        self.wait_seconds = self.at.orphan_notice_seconds

    def enter_awaiting_outcome(self) -> None:
        self.wait_seconds = self.at.request_seconds or _RECHECK_SECONDS

    def enter_awaiting_a_look(self) -> None:
        self.probes.hurry()
        self._probe_when_due(at_once=True)

    def enter_holding_a_release(self) -> None:
        assert self.progress is not None
        self._explain(self._open_phase, Reason.APPROVED, self.progress.status.detail or "")
        self.probes.hurry()
        self._probe_when_due(at_once=self.needs(Need.EVIDENCE), longest_wait=_RECHECK_SECONDS / 2)

    def enter_acting_on_a_release(self) -> None:
        assert self.progress is not None and self.progress.decision is not None
        self._record_diagnosis()
        self._act(self.progress.decision, self.release)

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
        self._explain(Phase.STUCK, Reason.BACKING_OFF, "The last try has not released the pod; see status.actions.")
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
        self._act(self.at.decision, None)

    def _act(self, decision: Decision, release: PodRelease | None) -> None:
        at, entry = self.at, ACTIONS[decision.action or ""]
        action_id = release.action_id if release else at.seen.unused_id
        if decision.dry_run:
            self._explain(self._open_phase, Reason.DRY_RUN, decision.message)
        else:
            self._explain(Phase.ORPHANED if at.orphaned else Phase.RELEASING, decision.reason, decision.message)
        match entry.carried_out_by:
            case Program.OPERATOR:
                target = decision.finalizers or (decision.target or "",)
                self.pod_change = PodChange(action_id, entry.action, target, decision.dry_run, release)
            case Program.SIDECAR:
                assert at.case.evidence is not None
                self.request = Request(
                    action_id,
                    entry.action,
                    decision.dry_run,
                    at.case.evidence.id,
                    format_time(at.now.wall + REQUEST_SECONDS),
                    decision.target,
                    release.metadata.name if release else None,
                )
                self.wait_seconds = REQUEST_SECONDS


_Row = tuple[State, Callable[[_Step], bool], Callable[[_Step], None]]

# The first row whose condition holds is the state.
_STATES: tuple[_Row, ...] = (
    (State.DISCARDED, lambda s: s.at.misnames_its_pod, _Step.enter_with_no_work),
    (
        State.AWAITING_OUTCOME,
        lambda s: s.at.settled and s.at.last_outcome_seconds > 0,
        _Step.enter_awaiting_last_outcome,
    ),
    (State.RETIRED, lambda s: s.at.settled, _Step.enter_with_no_work),
    (State.AWAITING_ORPHAN_NOTICE, lambda s: s.at.orphan_notice_seconds > 0, _Step.enter_awaiting_orphan_notice),
    (State.RESOLVED, lambda s: not s.at.present, _Step.enter_resolved),
    # From here on the pod is terminating, or its processes have outlived it.
    (State.AWAITING_OUTCOME, lambda s: s.at.request_seconds > 0 or s.needs(Need.OUTCOME), _Step.enter_awaiting_outcome),
    (State.CHECKING_NAMESPACE, lambda s: s.needs(Need.NAMESPACE), _Step.enter_with_no_work),
    (State.HOLDING_A_RELEASE, lambda s: s.needs(Need.EVIDENCE, Need.PATIENCE), _Step.enter_holding_a_release),
    (State.ACTING, lambda s: s.needs(Need.ACTION), _Step.enter_acting_on_a_release),
    # From here on no PodRelease waits.
    (State.AWAITING_CLEAN_UP, lambda s: s.at.clean_up_seconds > 0, _Step.enter_awaiting_clean_up),
    (State.AWAITING_FRESH_EVIDENCE, lambda s: s.at.has_not_looked_since_a_release, _Step.enter_awaiting_a_look),
    (State.ORPHANED, lambda s: s.at.orphaned, _Step.enter_orphaned),
    (State.AWAITING_FIRST_EVIDENCE, lambda s: s.at.first_evidence_seconds > 0, _Step.enter_awaiting_first_evidence),
    (State.CHECKING_NAMESPACE, lambda s: s.at.needs_namespace, _Step.enter_with_no_work),
    (State.REPORTING, lambda s: s.at.decision.action is None, _Step.enter_reporting),
    # From here on the policy wants an action.
    (State.PAUSED, lambda s: not s.at.seen.nodes_healthy, _Step.enter_paused),
    (State.BACKING_OFF, lambda s: s.at.backoff_seconds > 0, _Step.enter_backing_off),
    (State.RATE_LIMITED, lambda s: not s.at.seen.within_rate_limit, _Step.enter_rate_limited),
    (State.AWAITING_FRESH_EVIDENCE, lambda s: s.at.evidence_too_old_to_act, _Step.enter_awaiting_fresh_evidence),
    (State.ACTING, lambda s: True, _Step.enter_acting),
)


def advance(timers: Timers, seen: Observation, now: Now) -> Transition:
    """Changes none of its arguments."""
    situation = Situation(timers, seen, now)
    step = _Step(situation)
    state, enter = next((state, enter) for state, holds, enter in _STATES if holds(step))
    step.close_interrupted()
    step.record_refusal()
    if situation.terminating and not situation.settled:
        step.status.resolved_at = None
    enter(step)
    wanted = state is State.ACTING or (awaits_an_action(step.status) and state is not State.AWAITING_CLEAN_UP)
    urgency = urgency_of(step.status, situation.case, seen.config.remediation, wanted, seen.reported_frozen)
    return Transition(
        state,
        replace(situation.timers, probes=step.probes),
        withdraws_request=seen.record.spec.request is not None and state is not State.AWAITING_OUTCOME,
        probe_id=step.probe_id,
        status=step.status,
        request=step.request,
        pod_change=step.pod_change,
        wait_seconds=step.wait_seconds,
        urgency=Urgency.DEFAULT_ACTION if seen.release else urgency,
        release_status=step.progress.status if step.progress else None,
        diagnosed=step.diagnosed,
    )
