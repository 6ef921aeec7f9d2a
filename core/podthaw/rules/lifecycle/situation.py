"""The facts by which the state machine chooses a state."""

from functools import cached_property

from msgspec.structs import replace

from podthaw.api.record import parse_time
from podthaw.api.stuck import ActionRecord, Cause, Diagnosis, Outcome, Phase, Reason
from podthaw.rules.actions import limits, policy
from podthaw.rules.actions.policy import FRESH_SECONDS, Decision
from podthaw.rules.actions.table import NODE_ACTIONS
from podthaw.rules.lifecycle.model import Now, Observation, Rival, Timers, resolved_at
from podthaw.rules.stuck.case import build_case
from podthaw.rules.stuck.causes.table import KERNEL_RULES
from podthaw.rules.stuck.diagnosis import diagnose, diagnose_departed

REQUEST_SECONDS = 45  # then a request is withdrawn
_CLOCK_SLACK_SECONDS = 5
_CLEAN_UP_SECONDS = 20  # for the kubelet's last steps, which must not replace the diagnosis that explains the case
_FIRST_EVIDENCE_SECONDS = 14  # enough for a look that waits out a silent runtime; then the pod is diagnosed without
CONFIRM_SECONDS = 10  # for which a new cause must last, where no second look confirms it sooner
_BEHIND_SECONDS = 120  # after an overdue probe, in which the sidecar is taken to have too much to do
_LONGEST_ACTION_SECONDS = 180  # the sidecar reports every outcome within this, unless it has died
_UNDER_WAY_SECONDS = 10
_ORPHAN_NOTICE_SECONDS = 10  # for the sidecar to say that processes have outlived the object


class Situation:
    """One observation, with the timers brought up to it. Each `…_seconds` is a wait that is over at 0 or less."""

    def __init__(self, timers: Timers, seen: Observation, now: Now) -> None:
        self.seen, self.now, self.spec, self.status = seen, now, seen.record.spec, seen.record.status
        # The two programs' entries are merged in no order. A refused PodRelease changed nothing, and delays nothing.
        self._actions = sorted((a for a in self.status.actions if not a.refused_by_operator), key=lambda a: a.at)
        self._ended = [action for action in self._actions if action.outcome != Outcome.STARTED]
        evidence = timers.probes.current(self.status.evidence, now.monotonic)
        self.case = build_case(seen.pod, evidence, seen.node, seen.events, now.wall, seen.node_troubles, seen.facts)
        self.timers = self._brought_up_to_date(timers)

    def _brought_up_to_date(self, timers: Timers) -> Timers:
        def since(earlier: float | None, true_now: bool) -> float | None:
            return None if not true_now else self.now.monotonic if earlier is None else earlier

        diagnosis = self.status.diagnosis
        blocker_left = diagnosis is not None and diagnosis.cause in KERNEL_RULES and self.case.no_task_left
        an_action_ended = bool(self._ended) and len(self._ended) != timers.ended_actions
        is_silent = (timers.probes.unanswered_for(self.status.evidence, self.now.monotonic) or 0) > FRESH_SECONDS
        return replace(
            timers,
            ended_actions=len(self._ended),
            acted_at=self.now.monotonic if an_action_ended else timers.acted_at,
            emptied_at=since(timers.emptied_at, blocker_left),
            gone_at=since(timers.gone_at, self.seen.pod is None and not self.seen.orphaned),
            rival=self._rival(timers.rival),
            silent_at=self.now.monotonic if is_silent else timers.silent_at,
        )

    def _rival(self, earlier: Rival | None) -> Rival | None:
        written, evidence = self.status.diagnosis, self.case.evidence
        if written is None or not self.terminating or written.cause == self.diagnosis.cause:
            return None
        if earlier and earlier.cause == self.diagnosis.cause:
            return earlier
        return Rival(self.diagnosis.cause, self.now.monotonic, evidence.id if evidence else None)

    @property
    def unconfirmed_seconds(self) -> float:
        """One odd look does not replace a cause. Nothing is held back that changes the verdict or leads to an action."""
        rival, written, evidence = self.timers.rival, self.status.diagnosis, self.case.evidence
        if rival is None or written is None or written.cause == Cause.UNKNOWN or self._wanted.action is not None:
            return 0
        if self._was_releasing:  # then a change is to be expected
            return 0
        if written.force_delete != self.diagnosis.force_delete or (evidence and evidence.id != rival.evidence_id):
            return 0
        return rival.since + CONFIRM_SECONDS - self.now.monotonic

    @property
    def sidecar_is_behind(self) -> bool:
        """Then the cause changes as evidence lapses and returns, and more probes would only keep the sidecar behind."""
        return self.now.monotonic - self.timers.silent_at < _BEHIND_SECONDS

    @property
    def misnames_its_pod(self) -> bool:
        """Such a record would keep the pod from getting its own, or show evidence from the wrong node."""
        wrong_name = self.seen.terminating_as not in (None, (self.spec.namespace, self.spec.pod_name))
        return wrong_name or (self.seen.pod is not None and self.seen.pod.spec.node_name != self.spec.node_name)

    @property
    def settled(self) -> bool:
        return self.status.phase == Phase.RESOLVED and not self.seen.orphaned and not self.seen.terminating_as

    @property
    def terminating(self) -> bool:
        return self.seen.pod is not None and self.seen.pod.deadline is not None

    @property
    def orphaned(self) -> bool:
        return self.seen.pod is None and self.seen.orphaned

    @property
    def present(self) -> bool:
        """Whether there is something to release."""
        return self.terminating or self.orphaned

    @property
    def last_action(self) -> ActionRecord | None:
        return self._actions[-1] if self._actions else None

    @property
    def last_action_succeeded(self) -> bool:
        return self.last_action is not None and self.last_action.outcome == Outcome.SUCCEEDED

    @property
    def _was_releasing(self) -> bool:
        return any(condition.reason == Reason.RELEASING for condition in self.status.conditions)

    @property
    def has_not_looked_since_a_release(self) -> bool:
        """Whoever asked is told the next cause, which must not rest on evidence from before the action."""
        taken_at = self.timers.probes.asked_at(self.case.evidence)
        asked_for = self.last_action is not None and self.last_action.release is not None
        return asked_for and self._was_releasing and taken_at is not None and taken_at < self.timers.acted_at

    @property
    def released(self) -> bool:
        """A pod that outlasts an action is diagnosed anew, which ends the reason Releasing. Then something else freed it."""
        reasons = {condition.reason for condition in self.status.conditions}
        return self.last_action_succeeded and not reasons.isdisjoint((Reason.RELEASING, Reason.RELEASED))

    @property
    def last_outcome_seconds(self) -> float:
        """The sidecar must still see a resolved record to write the outcome of an action that it has begun."""
        if len(self._ended) == len(self._actions):
            return 0
        return resolved_at(self.seen.record) + self.seen.config.retention.resolved_seconds - self.now.wall

    @property
    def orphan_notice_seconds(self) -> float:
        had_tasks = self.status.evidence is not None and bool(self.status.evidence.tasks)
        if self.timers.gone_at is None or self.last_action_succeeded or not had_tasks:
            return 0
        return self.timers.gone_at + _ORPHAN_NOTICE_SECONDS - self.now.monotonic

    @property
    def request_seconds(self) -> float:
        request = self.spec.request
        if request is None or any(action.id == request.id for action in self._ended):
            return 0
        left = parse_time(request.expires_at) - self.now.wall
        ours = left <= REQUEST_SECONDS + _CLOCK_SLACK_SECONDS
        return left if ours and self.seen.config.remediation.mode != "Off" else 0

    @property
    def clean_up_seconds(self) -> float:
        last = self._ended[-1] if self._ended else None
        acted = last is not None and last.outcome == Outcome.SUCCEEDED and last.action in NODE_ACTIONS
        starts = [self.timers.acted_at if acted else None, None if self.orphaned else self.timers.emptied_at]
        ends = [start + _CLEAN_UP_SECONDS for start in starts if start is not None]
        return max(ends, default=self.now.monotonic) - self.now.monotonic

    @property
    def first_evidence_seconds(self) -> float:
        probes, earlier_evidence = self.timers.probes, self.status.evidence
        if self.spec.node_name is None or self.case.evidence or self.case.node_down:
            return 0
        patience = FRESH_SECONDS if earlier_evidence else _FIRST_EVIDENCE_SECONDS
        if probes.latest is None:
            return patience
        waited = probes.unanswered_for(earlier_evidence, self.now.monotonic)
        return patience - waited if probes.first and waited is not None else 0

    @cached_property
    def diagnosis(self) -> Diagnosis:
        return diagnose(self.case, self.spec.node_name, self.spec.pod_uid, orphaned=self.seen.pod is None)

    @property
    def unexplained(self) -> bool:
        """An orphan's cause is Unknown too, but its diagnosis names what outlived the pod."""
        diagnosis = self.status.diagnosis
        return diagnosis is not None and diagnosis.cause == Cause.UNKNOWN and not diagnosis.blocker

    @property
    def last_diagnosis(self) -> Diagnosis:
        """For a pod that went before a cause was found. Evidence that came too late for a step still counts."""
        return diagnose_departed(self.status.evidence, self.spec.node_name, self.spec.pod_uid)

    @cached_property
    def decision(self) -> Decision:
        config = self.seen.config.remediation
        return policy.after_earlier_tries(self._wanted, self.status.actions, config)

    @cached_property
    def _wanted(self) -> Decision:
        annotations = self.seen.namespace_annotations or {}
        return policy.decide(self.case, self.diagnosis, self.seen.config.remediation, annotations)

    @property
    def needs_namespace(self) -> bool:
        return self._wanted.action is not None and self.seen.namespace_annotations is None

    @property
    def backoff_seconds(self) -> float:
        started = [parse_time(a.at) for a in self._actions if a.outcome == Outcome.STARTED and a.action in NODE_ACTIONS]
        if any(self.now.wall - at < _LONGEST_ACTION_SECONDS for at in started):  # a slow action outlasts its request
            return _UNDER_WAY_SECONDS
        return self.timers.acted_at + limits.backoff_seconds(self.status.actions) - self.now.monotonic

    @property
    def evidence_too_old_to_act(self) -> bool:
        if self.spec.node_name is None:  # a pod that was never scheduled has none
            return False
        taken_at = self.timers.probes.asked_at(self.case.evidence)
        return taken_at is None or taken_at < max(self.now.monotonic - FRESH_SECONDS, self.timers.acted_at)
