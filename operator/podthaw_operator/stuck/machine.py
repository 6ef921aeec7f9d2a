"""The state machine of a StuckPod: its states, the ordered guards that choose one, and what each state writes.

How it works
------------
The state is stored nowhere. `next_transition` derives it at every step from the record, the cluster as just read, and
the time (see `observation.py`). It goes down `_RULES`, takes the first row whose guard holds, and runs that row's
`enter_` method, which fills in a `Transition`: the writes to make, and how long to wait. The reconciler makes the
writes. Nothing here reads a clock, calls the API or changes an argument.

It is built so because either program can die between any two writes, and a pod can vanish in any state. With stored
states, each would need an edge for each such accident. Here a new operator reads the same record and comes to the same
row. It loses only `InMemoryState`, and so probes again and waits a little longer. Any state can therefore follow any
other, and the picture shows only the usual paths.

     AWAITING_FIRST_EVIDENCE
           |
           v       a PodRelease names the record
       REPORTING ---------------------------------------+
        ^  |                                            |
        |  | the policy wants an action                 |
        |  v                                            v
        | CHECKING_NAMESPACE                   CHECKING_NAMESPACE
        |  |                                            |
        |  v                                            v
        | PAUSED, BACKING_OFF, RATE_LIMITED,   HOLDING_A_RELEASE,
        | AWAITING_FRESH_EVIDENCE,             while it must wait
        | while one of them holds   <------+            |
        |  |                               |            |
        |  v                               |            |
        | ACTING <-------------------------|------------+
        |  |                               |
        |  v                  it failed    |
        | AWAITING_OUTCOME ----------------+
        |  |
        |  | it worked
        |  v
        + AWAITING_CLEAN_UP  (back up if the pod is still there)

    From any of those, once the pod's object is gone:

     AWAITING_ORPHAN_NOTICE ---> RESOLVED ---> RETIRED
           |                      ^    |
           |     the tasks ended  |    | the node reports tasks after all
           |                      |    v
           +-------------------> ORPHANED  (only a PodRelease leads from here to ACTING)

    From anywhere, if the record misnames its pod: DISCARDED

Why the order matters
---------------------
The guards overlap, and each assumes that those above it failed. The numbers are those in `_RULES`.

- 1 is first, so that nothing is written or done for a record that misnames its pod.
- 2 is before 3, because its guard is a special case of 3's. The sidecar does not see a retired record, and could no
  longer write the outcome of an action that it has begun.
- 3 is before 4 and 5, because the pod of a resolved record is gone too. Row 5 would resolve it again for ever.
- 4 is before 5, because its guard is a special case of 5's. The node gets time to report orphans before the record
  says Resolved.
- 5 is before all the rest, which assume that there is something to release.
- 6 is before 7 to 20, so that one action runs at a time. Every state but AWAITING_OUTCOME withdraws `spec.request`.
- 7, 8 and 9 exclude each other, so their order is free. They are before 10 to 20, because a PodRelease waits neither
  for a backoff nor for the policy's own wishes. `releases/lifecycle.py` makes its checks: opt-out, fresh evidence,
  the pause and the rate limit.
- 10 and 11 are before 12 to 20, which can write a new diagnosis. The kubelet's last steps must not replace the cause
  that explains the case, and the cause after a PodRelease must not rest on evidence from before it. 10 is before 11,
  so that this evidence is taken after the clean-up.
- 12 is before 13 to 20, so that podthaw never acts on orphans by itself.
- 13 is before 14 to 20, or a pod would be diagnosed without evidence before its sidecar had time to answer.
- 14 is before 15 to 20, because until the namespace is read, the decision takes no account of its opt-out.
- 15 is before 16 to 20, which assume that the policy wants an action.
- 16, 17 and 18 each forbid the action, and their order decides which reason the user sees. 18 is last of them because
  the queue saves the rate limit for a frozen pod in that state, which is of use only if nothing else holds it back.
- 19 is after those three, because it probes at once, and evidence that is taken during a long wait goes stale again.
- 20 always holds, so it is last. Whatever can forbid an automatic action must stand above it.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from podthaw.api.record import Condition, format_time, keep_transition_times, parse_time
from podthaw.api.release import PodRelease, ReleaseStatus
from podthaw.api.stuck import ActionRecord, Outcome, Phase, Reason, Request, StuckStatus
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.remedy import policy
from podthaw.remedy.catalog import ACTIONS, NO_SAFE_ACTION, Component, operators_part
from podthaw.remedy.policy import ACTION_REQUEST_SECONDS, Decision
from podthaw.remedy.urgency import Urgency, awaits_an_action, urgency_of
from podthaw.text import clip, printable
from podthaw_operator.releases.lifecycle import Need, release_progress, with_offer_times
from podthaw_operator.stuck.observation import (
    MAX_PROBE_INTERVAL_SECONDS,
    PROBE_TIMEOUT_SECONDS,
    InMemoryState,
    Now,
    Observation,
    StepFacts,
)

_REMEDIATION_CONDITION = "Remediation"
_RECHECK_SECONDS = 10  # no event marks the end of a pause or a rate limit
_RECHECKS_PER_PROBE = 10
_UNSCHEDULED_SECONDS = 300  # with no node to ask, only a change of the pod brings news
_RETIRE_SECONDS = 1
_ESTIMATE_SLACK_SECONDS = 30  # actNotBefore is not rewritten for less
_MAX_REFUSALS = 16  # refused PodReleases that stay in status.actions


class State(Enum):
    DISCARDED = auto()  # the record misnames its pod, and is deleted
    RETIRED = auto()  # resolved, and labelled so that no watch sees it
    AWAITING_ORPHAN_NOTICE = auto()  # the object is gone, and its processes may not be
    RESOLVED = auto()  # nothing is left to release
    AWAITING_OUTCOME = auto()  # the sidecar was asked to act, and has not said how it ended
    CHECKING_NAMESPACE = auto()  # the caller reads the namespace's annotations, and asks again at once
    HOLDING_A_RELEASE = auto()  # an action is approved, and cannot begin yet
    AWAITING_CLEAN_UP = auto()  # the tasks are gone, and the kubelet is left to finish
    ORPHANED = auto()  # the object is gone, and its processes are not
    AWAITING_FIRST_EVIDENCE = auto()
    REPORTING = auto()  # the policy wants no action, or not yet
    PAUSED = auto()  # too many nodes are not Ready
    BACKING_OFF = auto()  # the last try did not release the pod
    RATE_LIMITED = auto()
    AWAITING_FRESH_EVIDENCE = auto()
    ACTING = auto()


class PodChange(NamedTuple):
    """An action for the operator itself to carry out."""

    id: str
    action: str
    target: tuple[str, ...]
    dry_run: bool
    release: PodRelease | None = None


class Transition(Struct, frozen=True):
    """The new state, and the writes that lead there, in the order of their fields."""

    state: State
    memory: InMemoryState
    withdraws_request: bool
    probe_id: str | None  # of a new probe to send
    status: StuckStatus  # the operator's part
    request: Request | None  # for the sidecar to carry out
    pod_change: PodChange | None
    wait_seconds: float  # until the next step, if nothing happens before
    urgency: Urgency
    release_status: ReleaseStatus | None = None  # written first, or last if it is final
    diagnosed: Examination | None = None  # what the status's diagnosis rests on, if this step has renewed it


class _Step:
    """Builds one Transition. Each `enter_` method does the work of one row of `_RULES`."""

    def __init__(self, facts: StepFacts) -> None:
        self.facts = facts
        self.status = operators_part(facts.status)
        self.probes = facts.memory.probes.copy()
        self.probe_id: str | None = None
        self.request: Request | None = None
        self.pod_change: PodChange | None = None
        self.diagnosed: Examination | None = None
        self.wait_seconds = 0.0
        self.release = facts.observation.release
        self.progress = release_progress(facts, self.release) if self.release else None

    def needs(self, *needs: Need) -> bool:
        """True if there is a PodRelease, and it needs one of these next."""
        return self.progress is not None and self.progress.need in needs

    @property
    def action_is_under_way(self) -> bool:
        return self.facts.request_seconds > 0 or self.needs(Need.OUTCOME)

    @property
    def _open_phase(self) -> Phase:
        return Phase.ORPHANED if self.facts.orphaned else Phase.STUCK

    def _set_phase(self, phase: Phase, reason: str, message: str) -> None:
        condition = Condition(
            _REMEDIATION_CONDITION, str(phase is Phase.RELEASING), reason, message, format_time(self.facts.now.wall)
        )
        self.status.phase = phase
        self.status.conditions = keep_transition_times([condition], self.status.conditions)

    def _probe_when_due(self, at_once: bool = False, max_wait: float = float("inf")) -> None:
        facts = self.facts
        wait = float(_UNSCHEDULED_SECONDS)
        if facts.spec.node_name is not None:
            wait = self.probes.seconds_to_next(
                facts.status.evidence, facts.now.monotonic, facts.observation.min_probe_interval, at_once
            )
        if wait == 0:
            self.probe_id = facts.observation.unused_id
            wait = PROBE_TIMEOUT_SECONDS
            self.probes.asked(self.probe_id, facts.now.monotonic)
        self.wait_seconds = min(wait, max_wait)

    def _check_again_soon(self) -> None:
        """Poll for the end of a wait. Where thousands wait, poll less often, or they would crowd out all other work."""
        self._probe_when_due(
            max_wait=max(_RECHECK_SECONDS, self.facts.observation.min_probe_interval / _RECHECKS_PER_PROBE)
        )

    def _record_diagnosis(self) -> None:
        """Put the new diagnosis in the status. Remedies get there only this way, since a PodRelease needs their times."""
        facts = self.facts
        self.diagnosed = facts.examination
        self.status.diagnosis = replace(
            facts.diagnosis,
            remedies=with_offer_times(facts.diagnosis.remedies, facts.status.diagnosis, facts.now.wall),
            deleted_claims=facts.case.facts.deleted_claims,
        )

    def _diagnose(self) -> None:
        """Renew the diagnosis, unless its cause is unconfirmed, and the estimate of when podthaw may act."""
        facts = self.facts
        status = self.status
        if status.diagnosis and status.diagnosis.cause != facts.diagnosis.cause and not facts.sidecar_is_behind:
            self.probes.reset_backoff()
        if facts.unconfirmed_seconds <= 0:
            self._record_diagnosis()
        if (wait := policy.seconds_to_wait(facts.case)) is None:
            status.act_not_before = None
            return
        estimate = facts.now.wall + wait
        written = float("inf") if status.act_not_before is None else parse_time(status.act_not_before)
        outdated = (abs(written - estimate) > _ESTIMATE_SLACK_SECONDS) if wait else (written > estimate)
        if outdated:
            status.act_not_before = format_time(estimate)

    def close_interrupted(self) -> None:
        """Close each of the operator's own actions that is still Started: the operator that began it has died."""
        outcome, result = (
            (Outcome.INTERRUPTED, "still there") if self.facts.observation.pod else (Outcome.SUCCEEDED, "gone")
        )
        detail = f"The operator restarted midway; the pod is {result}."
        self.status.actions = [
            replace(action, outcome=outcome, detail=detail) if action.outcome == Outcome.STARTED else action
            for action in self.status.actions
        ]

    def record_refusal(self) -> None:
        """Add a refused PodRelease to the actions, and drop the oldest refusals to make room."""
        if self.release is None or self.progress is None or not self.needs(Need.REFUSAL):
            return
        spec = self.release.spec
        actions = self.status.actions
        refusal = ActionRecord(
            self.release.action_id,
            spec.action,
            format_time(self.facts.now.wall),
            Outcome.REFUSED,
            clip(printable(self.progress.status.detail or ""), 600),
            spec.target,
            self.release.metadata.name,
            spec.requested_by,
            refused_by_operator=True,
            dry_run=spec.dry_run,
        )
        dropped = [action for action in actions if action.refused_by_operator][: 1 - _MAX_REFUSALS]
        self.status.actions = [*(action for action in actions if action not in dropped), refusal]

    def enter_with_no_work(self) -> None:
        pass

    def enter_awaiting_last_outcome(self) -> None:
        self.wait_seconds = self.facts.last_outcome_seconds

    def enter_resolved(self) -> None:
        if self.facts.observation.pod:
            self._set_phase(Phase.RESOLVED, Reason.NOT_TERMINATING, "The pod has not been deleted.")
        elif self.facts.released:
            self._set_phase(Phase.RESOLVED, Reason.RELEASED, "podthaw released the pod.")
        else:
            last = self.facts.last_action if self.facts.last_action_succeeded else None
            outlasted = f" It had outlasted podthaw's {last.action}." if last else ""
            self._set_phase(Phase.RESOLVED, Reason.POD_GONE, f"The pod is gone.{outlasted}")
            if not self.status.diagnosis or self.facts.unexplained:
                self.status.diagnosis = self.facts.last_diagnosis
        if self.status.diagnosis:
            self.status.diagnosis = replace(self.status.diagnosis, remedies=[])
        self.status.resolved_at = self.status.resolved_at or format_time(self.facts.now.wall)
        self.status.act_not_before = None
        self.wait_seconds = _RETIRE_SECONDS

    def enter_orphaned(self) -> None:
        if (evidence := self.facts.case.evidence) and evidence.task_count != 0:
            self._record_diagnosis()
        self.status.resolved_at = self.status.act_not_before = None
        if self.status.diagnosis and self.status.diagnosis.remedies:
            self._set_phase(Phase.ORPHANED, Reason.NEEDS_APPROVAL, policy.AWAITS_APPROVAL)
        else:
            self._set_phase(Phase.ORPHANED, Reason.REPORT_ONLY, NO_SAFE_ACTION)
        self._probe_when_due()

    def enter_awaiting_orphan_notice(self) -> None:
        self.wait_seconds = self.facts.orphan_notice_seconds

    def enter_awaiting_outcome(self) -> None:
        self.wait_seconds = self.facts.request_seconds or _RECHECK_SECONDS

    def enter_probing_after_a_release(self) -> None:
        self.probes.reset_backoff()
        self._probe_when_due(at_once=True)

    def enter_holding_a_release(self) -> None:
        assert self.progress is not None
        self._set_phase(self._open_phase, Reason.APPROVED, self.progress.status.detail or "")
        self.probes.reset_backoff()
        self._probe_when_due(at_once=self.needs(Need.EVIDENCE), max_wait=_RECHECK_SECONDS / 2)

    def enter_acting_on_a_release(self) -> None:
        assert self.progress is not None and self.progress.decision is not None
        self._record_diagnosis()
        self._act(self.progress.decision, self.release)

    def enter_awaiting_clean_up(self) -> None:
        self.wait_seconds = self.facts.clean_up_seconds

    def enter_awaiting_first_evidence(self) -> None:
        self.status.phase = self.status.phase or Phase.STUCK
        self._probe_when_due(max_wait=self.facts.first_evidence_seconds)

    def enter_reporting(self) -> None:
        self._diagnose()
        decision = self.facts.decision
        due_soon = (policy.seconds_to_wait(self.facts.case) or 0) < MAX_PROBE_INTERVAL_SECONDS
        if decision.reason == Reason.WAITING and due_soon:
            self.probes.reset_backoff()
        self._set_phase(Phase.STUCK, decision.reason, decision.message)
        unconfirmed = self.facts.unconfirmed_seconds
        self._probe_when_due(max_wait=unconfirmed if unconfirmed > 0 else float("inf"))

    def enter_paused(self) -> None:
        self._diagnose()
        self._set_phase(Phase.STUCK, Reason.PAUSED, "Too many nodes are not Ready, or their state is unknown.")
        self._check_again_soon()

    def enter_backing_off(self) -> None:
        self._diagnose()
        self._set_phase(Phase.STUCK, Reason.BACKING_OFF, "The last try has not released the pod; see status.actions.")
        self.wait_seconds = self.facts.backoff_seconds

    def enter_rate_limited(self) -> None:
        self._diagnose()
        self._set_phase(Phase.STUCK, Reason.RATE_LIMITED, "The limit of actions per minute is reached.")
        self._check_again_soon()

    def enter_awaiting_fresh_evidence(self) -> None:
        self._diagnose()
        self._probe_when_due(at_once=True)

    def enter_acting(self) -> None:
        self._diagnose()
        self._act(self.facts.decision, None)

    def _act(self, decision: Decision, release: PodRelease | None) -> None:
        facts = self.facts
        entry = ACTIONS[decision.action or ""]
        action_id = release.action_id if release else facts.observation.unused_id
        if decision.dry_run:
            self._set_phase(self._open_phase, Reason.DRY_RUN, decision.message)
        else:
            self._set_phase(Phase.ORPHANED if facts.orphaned else Phase.RELEASING, decision.reason, decision.message)
        match entry.carried_out_by:
            case Component.OPERATOR:
                target = decision.finalizers or (decision.target or "",)
                self.pod_change = PodChange(action_id, entry.action, target, decision.dry_run, release)
            case Component.SIDECAR:
                assert facts.case.evidence is not None
                self.request = Request(
                    action_id,
                    entry.action,
                    decision.dry_run,
                    facts.case.evidence.id,
                    format_time(facts.now.wall + ACTION_REQUEST_SECONDS),
                    decision.target,
                    release.metadata.name if release else None,
                )
                self.wait_seconds = ACTION_REQUEST_SECONDS


class _Rule(NamedTuple):
    state: State
    guard: Callable[[_Step], bool]
    enter: Callable[[_Step], None]


# The first row whose guard holds is the state. Read "Why the order matters" above before you add or move one.
# fmt: off
_RULES = (
    _Rule(State.DISCARDED,               lambda s: s.facts.misnames_its_pod,               _Step.enter_with_no_work),               # 1
    _Rule(State.AWAITING_OUTCOME,        lambda s: s.facts.settled_but_for_an_outcome,     _Step.enter_awaiting_last_outcome),      # 2
    _Rule(State.RETIRED,                 lambda s: s.facts.settled,                        _Step.enter_with_no_work),               # 3
    _Rule(State.AWAITING_ORPHAN_NOTICE,  lambda s: s.facts.orphan_notice_seconds > 0,      _Step.enter_awaiting_orphan_notice),     # 4
    _Rule(State.RESOLVED,                lambda s: not s.facts.present,                    _Step.enter_resolved),                   # 5
    # From here on the pod is terminating, or its processes have outlived it.
    _Rule(State.AWAITING_OUTCOME,        lambda s: s.action_is_under_way,                  _Step.enter_awaiting_outcome),           # 6
    _Rule(State.CHECKING_NAMESPACE,      lambda s: s.needs(Need.NAMESPACE),                _Step.enter_with_no_work),               # 7
    _Rule(State.HOLDING_A_RELEASE,       lambda s: s.needs(Need.EVIDENCE, Need.WAIT),      _Step.enter_holding_a_release),          # 8
    _Rule(State.ACTING,                  lambda s: s.needs(Need.ACTION),                   _Step.enter_acting_on_a_release),        # 9
    # From here on no PodRelease waits.
    _Rule(State.AWAITING_CLEAN_UP,       lambda s: s.facts.clean_up_seconds > 0,           _Step.enter_awaiting_clean_up),          # 10
    _Rule(State.AWAITING_FRESH_EVIDENCE, lambda s: s.facts.evidence_predates_release,      _Step.enter_probing_after_a_release),    # 11
    _Rule(State.ORPHANED,                lambda s: s.facts.orphaned,                       _Step.enter_orphaned),                   # 12
    _Rule(State.AWAITING_FIRST_EVIDENCE, lambda s: s.facts.first_evidence_seconds > 0,     _Step.enter_awaiting_first_evidence),    # 13
    _Rule(State.CHECKING_NAMESPACE,      lambda s: s.facts.needs_namespace,                _Step.enter_with_no_work),               # 14
    _Rule(State.REPORTING,               lambda s: s.facts.decision.action is None,        _Step.enter_reporting),                  # 15
    # From here on the policy wants an action.
    _Rule(State.PAUSED,                  lambda s: not s.facts.observation.nodes_healthy,  _Step.enter_paused),                     # 16
    _Rule(State.BACKING_OFF,             lambda s: s.facts.backoff_seconds > 0,            _Step.enter_backing_off),                # 17
    _Rule(State.RATE_LIMITED,            lambda s: s.facts.rate_limited,                   _Step.enter_rate_limited),               # 18
    _Rule(State.AWAITING_FRESH_EVIDENCE, lambda s: s.facts.evidence_too_old_to_act,        _Step.enter_awaiting_fresh_evidence),    # 19
    _Rule(State.ACTING,                  lambda s: True,                                   _Step.enter_acting),                     # 20
)
# fmt: on


def next_transition(memory: InMemoryState, observation: Observation, now: Now) -> Transition:
    """Choose the state, and the writes that lead to it. No argument is changed."""
    facts = StepFacts(memory, observation, now)
    step = _Step(facts)
    state, _, enter = next(rule for rule in _RULES if rule.guard(step))
    step.close_interrupted()
    step.record_refusal()
    if facts.terminating and not facts.settled:
        step.status.resolved_at = None
    enter(step)
    wants_action = state is State.ACTING or (awaits_an_action(step.status) and state is not State.AWAITING_CLEAN_UP)
    urgency = urgency_of(
        step.status, facts.case, observation.config.remediation, wants_action, observation.reported_frozen
    )
    return Transition(
        state,
        replace(facts.memory, probes=step.probes),
        withdraws_request=observation.record.spec.request is not None and state is not State.AWAITING_OUTCOME,
        probe_id=step.probe_id,
        status=step.status,
        request=step.request,
        pod_change=step.pod_change,
        wait_seconds=step.wait_seconds,
        urgency=Urgency.DEFAULT_ACTION if observation.release else urgency,
        release_status=step.progress.status if step.progress else None,
        diagnosed=step.diagnosed,
    )
