"""MERGED"""

import dataclasses
from copy import copy
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from podthaw.api.config import ConfigSpec
from podthaw.api.record import parse_time
from podthaw.api.release import PodRelease, ReleaseStatus
from podthaw.api.stuck import (
    ActionRecord,
    Cause,
    Diagnosis,
    Evidence,
    Outcome,
    Phase,
    Reason,
    Request,
    StuckPod,
    StuckStatus,
)
from podthaw.bundle.case import case_of
from podthaw.bundle.model import Bundle
from podthaw.explain.terminating.diagnosis import KERNEL_CAUSES, Examination, diagnose_departed, examine
from podthaw.kube.pods import Pod
from podthaw.remedy import policy
from podthaw.remedy.catalog import NODE_ACTIONS
from podthaw.remedy.policy import FRESH_SECONDS, REQUEST_SECONDS, Decision
from podthaw.remedy.urgency import Urgency

# MERGED: Knows how old a StuckPod's evidence is, by the operator's own clock: it cannot be older than the probe it answers.

_FIRST_INTERVAL = 5
SLOWEST_PROBE_SECONDS = 60
ANSWER_SECONDS = FRESH_SECONDS + 0.1  # by then a sidecar that has not answered counts as silent


class Probes:
    def __init__(self) -> None:
        self._asked: dict[str, float] = {}
        self._count = 0
        self.latest: str | None = None

    def copy(self) -> "Probes":
        return copy(self)  # every attribute is replaced, and none changed in place

    def asked(self, probe_id: str, at: float) -> None:
        self._asked = dict([*self._asked.items(), (probe_id, at)][-2:])
        self.latest = probe_id
        self._count += 1

    @property
    def first(self) -> bool:
        return len(self._asked) == 1

    def hurry(self) -> None:
        self._count = min(self._count, 1)

    def asked_at(self, evidence: Evidence | None) -> float | None:
        """The earliest that the evidence can have been taken. None if it answers no recent probe of this process."""
        return self._asked.get(evidence.probe_id or "") if evidence else None

    def unanswered_for(self, evidence: Evidence | None, now: float) -> float | None:
        if self.latest is None or (evidence and evidence.probe_id == self.latest):
            return None
        return now - self._asked[self.latest]

    def current(self, evidence: Evidence | None, now: float) -> Evidence | None:
        """The evidence, unless the sidecar has fallen silent since."""
        silent = (self.unanswered_for(evidence, now) or 0) > FRESH_SECONDS
        return None if silent or self.asked_at(evidence) is None else evidence

    def seconds_to_next(
        self, evidence: Evidence | None, now: float, least_interval: float, at_once: bool = False
    ) -> float:
        """0 if a probe is due. One that is unanswered is first given its time."""
        if self.latest is None:
            return 0
        waiting = self.unanswered_for(evidence, now)
        if waiting is not None and waiting <= FRESH_SECONDS:
            return ANSWER_SECONDS - waiting
        interval = max(least_interval, min(SLOWEST_PROBE_SECONDS, _FIRST_INTERVAL * 2.0 ** min(self._count // 2, 8)))
        return 0 if at_once else max(0, self._asked[self.latest] + interval - now)


# MERGED: What the state machine is given, and what it answers.


class State(Enum):
    DISCARDED = auto()  # the record misnames its pod, and is deleted
    RETIRED = auto()  # resolved, and labelled so that no watch sees it
    RESOLVED = auto()
    ORPHANED = auto()
    AWAITING_ORPHAN_NOTICE = auto()  # the object is gone, and its processes may not be
    AWAITING_OUTCOME = auto()  # of an action by the sidecar
    AWAITING_CLEAN_UP = auto()  # by the kubelet, now that the tasks are gone
    AWAITING_FIRST_EVIDENCE = auto()
    CHECKING_NAMESPACE = auto()  # ask again at once, with the namespace's annotations
    REPORTING = auto()  # the policy wants no action, or not yet
    PAUSED = auto()
    BACKING_OFF = auto()
    RATE_LIMITED = auto()
    AWAITING_FRESH_EVIDENCE = auto()
    ACTING = auto()
    HOLDING_A_RELEASE = auto()  # it is approved, and cannot begin yet


class Now(NamedTuple):
    monotonic: float  # times every wait
    wall: float  # the API server's clock, for what is written and for deadlines


class Observation(Struct, frozen=True, kw_only=True):
    """The world, as the operator has just read it."""

    record: StuckPod
    config: ConfigSpec
    unused_id: str  # for a probe or an action, should one be needed
    bundle: Bundle  # without the time and the evidence, which each step adds
    terminating_as: tuple[str, str] | None = None  # namespace and name of the terminating pod with that UID
    orphaned: bool = False
    reported_frozen: bool = False  # by its node, which may know before any evidence does
    namespace_annotations: dict[str, str] | None = None  # None until read, which only an action is worth
    nodes_healthy: bool = True
    within_rate_limit: bool = True
    least_probe_interval: float = 0  # keeps all StuckPods together within the write budget
    release: PodRelease | None = None  # the oldest unfinished one that names this record

    @property
    def pod(self) -> Pod | None:
        """Never a successor of the same name."""
        return self.bundle.pods.get(self.record.spec.pod_uid)


class Timers(Struct, frozen=True):
    """All that is kept outside the record. A new operator starts without it, and only waits a little longer."""

    probes: Probes = field(default_factory=Probes)
    ended_actions: int = 0
    acted_at: float = float("-inf")
    emptied_at: float | None = None
    gone_at: float | None = None
    rival: "Rival | None" = None
    silent_at: float = float("-inf")  # when a probe was last seen overdue


class Rival(NamedTuple):
    """A cause other than the one on record, and when and on which evidence it first appeared."""

    cause: str
    since: float
    evidence_id: str | None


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
    timers: Timers
    withdraws_request: bool
    probe_id: str | None
    status: StuckStatus  # the operator's part
    request: Request | None
    pod_change: PodChange | None
    wait_seconds: float  # until the next step, if nothing happens before
    urgency: Urgency
    release_status: ReleaseStatus | None = None  # written before all else, or where it is final, after
    diagnosed: Examination | None = None  # what the status's diagnosis rests on, if this step has renewed it


def resolved_at(record: StuckPod) -> float:
    return parse_time(record.status.resolved_at or record.metadata.creation_timestamp or "")


# MERGED: The facts by which the state machine chooses a state.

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
        uid = self.spec.pod_uid
        bundle = dataclasses.replace(
            seen.bundle,
            now=now.wall,
            evidence={uid: evidence} if evidence else {},
            orphans={uid} if seen.pod is None else set(),
        )
        self.case = case_of(uid, bundle)
        self.timers = self._brought_up_to_date(timers)

    def _brought_up_to_date(self, timers: Timers) -> Timers:
        def since(earlier: float | None, true_now: bool) -> float | None:
            return None if not true_now else self.now.monotonic if earlier is None else earlier

        diagnosis = self.status.diagnosis
        blocker_left = diagnosis is not None and diagnosis.cause in KERNEL_CAUSES and self.case.no_task_left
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
    def examination(self) -> Examination:
        return examine(self.case)

    @property
    def diagnosis(self) -> Diagnosis:
        return self.examination.diagnosis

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
        return self.timers.acted_at + policy.backoff_seconds(self.status.actions) - self.now.monotonic

    @property
    def evidence_too_old_to_act(self) -> bool:
        if self.spec.node_name is None:  # a pod that was never scheduled has none
            return False
        taken_at = self.timers.probes.asked_at(self.case.evidence)
        return taken_at is None or taken_at < max(self.now.monotonic - FRESH_SECONDS, self.timers.acted_at)
