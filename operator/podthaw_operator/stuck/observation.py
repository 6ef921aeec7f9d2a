"""The inputs of the StuckPod's state machine, and the facts that its guards derive from them.

- `Observation` is the record and the cluster, as the reconciler has just read them.
- `InMemoryState` is the little that is carried from one step to the next outside the record.
- `StepFacts` joins the two at one moment, and answers each question that a row of the table in `machine.py` asks.

The age of evidence is never taken from the node's clock. The operator writes a new `spec.probeID`, and the sidecar
copies that ID into its next evidence. Evidence cannot be older than the probe that it answers, so `Probes` dates it by
the operator's own monotonic clock.
"""

import dataclasses
from copy import copy
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from podthaw.api.config import ConfigSpec
from podthaw.api.record import parse_time
from podthaw.api.release import PodRelease
from podthaw.api.stuck import (
    ActionRecord,
    Cause,
    Diagnosis,
    Evidence,
    Outcome,
    Phase,
    Reason,
    StuckPod,
)
from podthaw.bundle.case import case_of
from podthaw.bundle.model import Bundle
from podthaw.explain.terminating.diagnosis import KERNEL_CAUSES, Examination, diagnose_departed, examine
from podthaw.kube.pods import Pod
from podthaw.remedy import policy
from podthaw.remedy.catalog import NODE_ACTIONS
from podthaw.remedy.policy import ACTION_REQUEST_SECONDS, MAX_EVIDENCE_AGE_SECONDS, Decision

_FIRST_PROBE_INTERVAL_SECONDS = 5
MAX_PROBE_INTERVAL_SECONDS = 60
PROBE_TIMEOUT_SECONDS = MAX_EVIDENCE_AGE_SECONDS + 0.1  # a sidecar that has not answered by then counts as silent

_CLOCK_SLACK_SECONDS = 5
_CLEAN_UP_SECONDS = 20  # for the kubelet's last steps, which must not replace the diagnosis that explains the case
_FIRST_EVIDENCE_SECONDS = 14  # lets the sidecar wait out a silent runtime. After it, the pod is diagnosed without
_CONFIRM_SECONDS = 10  # how long a new cause must last, unless a second piece of evidence confirms it sooner
_BEHIND_SECONDS = 120  # how long the sidecar counts as overloaded after a probe was overdue
_MAX_ACTION_SECONDS = 180  # the sidecar reports every outcome within this, unless it has died
_RUNNING_ACTION_POLL_SECONDS = 10
_ORPHAN_NOTICE_SECONDS = 10  # for the sidecar to say that processes have outlived the object


class Probes:
    """The last two probes of one StuckPod, and when the next is due. The interval doubles at every second probe."""

    def __init__(self) -> None:
        self._asked: dict[str, float] = {}
        self._count = 0
        self.latest: str | None = None

    def copy(self) -> "Probes":
        return copy(self)  # every attribute is replaced, and none changed in place

    def asked(self, probe_id: str, at: float) -> None:
        """Record that a probe was sent."""
        self._asked = dict([*self._asked.items(), (probe_id, at)][-2:])
        self.latest = probe_id
        self._count += 1

    @property
    def sent_only_one(self) -> bool:
        return len(self._asked) == 1

    def reset_backoff(self) -> None:
        """Go back to the shortest interval."""
        self._count = min(self._count, 1)

    def asked_at(self, evidence: Evidence | None) -> float | None:
        """The earliest that the evidence can have been taken. None if it answers no recent probe of this process."""
        return self._asked.get(evidence.probe_id or "") if evidence else None

    def unanswered_for(self, evidence: Evidence | None, now: float) -> float | None:
        """Seconds since the latest probe was sent. None if it has been answered, or none was sent."""
        if self.latest is None or (evidence and evidence.probe_id == self.latest):
            return None
        return now - self._asked[self.latest]

    def is_overdue(self, evidence: Evidence | None, now: float) -> bool:
        return (self.unanswered_for(evidence, now) or 0) > MAX_EVIDENCE_AGE_SECONDS

    def current(self, evidence: Evidence | None, now: float) -> Evidence | None:
        """The evidence, if it answers a recent probe and the sidecar has not fallen silent since."""
        if self.is_overdue(evidence, now) or self.asked_at(evidence) is None:
            return None
        return evidence

    def seconds_to_next(
        self, evidence: Evidence | None, now: float, min_interval: float, at_once: bool = False
    ) -> float:
        """Seconds until the next probe, or 0 if it is due. No probe is sent until the last is answered or times out."""
        if self.latest is None:
            return 0
        waiting = self.unanswered_for(evidence, now)
        if waiting is not None and waiting <= MAX_EVIDENCE_AGE_SECONDS:
            return PROBE_TIMEOUT_SECONDS - waiting
        if at_once:
            return 0
        backoff = min(MAX_PROBE_INTERVAL_SECONDS, _FIRST_PROBE_INTERVAL_SECONDS * 2.0 ** min(self._count // 2, 8))
        return max(0, self._asked[self.latest] + max(min_interval, backoff) - now)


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
    reported_frozen: bool = False  # in its node's NodeUsage, which can come before any evidence
    namespace_annotations: dict[str, str] | None = None  # None until read. They are read only before an action
    nodes_healthy: bool = True
    within_rate_limit: bool = True
    min_probe_interval: float = 0  # keeps all StuckPods together within the write budget
    release: PodRelease | None = None  # the oldest unfinished one that names this record

    @property
    def pod(self) -> Pod | None:
        """The pod with the record's UID, and so never a successor of the same name."""
        return self.bundle.pods.get(self.record.spec.pod_uid)


class PendingCause(NamedTuple):
    """A cause that differs from the one on record and is not confirmed yet."""

    cause: str
    since: float
    evidence_id: str | None  # of the evidence that first showed it


class InMemoryState(Struct, frozen=True):
    """All that is kept outside the record. A new operator starts without it, and only waits a little longer.

    The times are monotonic.
    """

    probes: Probes = field(default_factory=Probes)
    ended_actions: int = 0  # how many of the record's actions had ended at the last step
    action_ended_at: float = float("-inf")
    tasks_gone_at: float | None = None  # since when no task is left of a pod that had a kernel cause
    pod_gone_at: float | None = None  # since when the object is gone, with no orphans reported
    pending_cause: PendingCause | None = None
    probe_overdue_at: float = float("-inf")  # when a probe was last seen overdue


def resolved_at(record: StuckPod) -> float:
    return parse_time(record.status.resolved_at or record.metadata.creation_timestamp or "")


class StepFacts:
    """What is true at one step. Each `…_seconds` is the rest of a wait, which is over at 0 or less."""

    def __init__(self, memory: InMemoryState, observation: Observation, now: Now) -> None:
        self.observation = observation
        self.now = now
        self.spec = observation.record.spec
        self.status = observation.record.status
        # The two programs' entries are merged in no order. A refused PodRelease changed nothing, and delays nothing.
        self._actions = sorted((a for a in self.status.actions if not a.refused_by_operator), key=lambda a: a.at)
        self._ended = [action for action in self._actions if action.outcome != Outcome.STARTED]
        evidence = memory.probes.current(self.status.evidence, now.monotonic)
        uid = self.spec.pod_uid
        bundle = dataclasses.replace(
            observation.bundle,
            now=now.wall,
            evidence={uid: evidence} if evidence else {},
            orphans={uid} if observation.pod is None else set(),
        )
        self.case = case_of(uid, bundle)
        self.memory = self._updated(memory)

    def _updated(self, memory: InMemoryState) -> InMemoryState:
        now = self.now.monotonic

        def true_since(earlier: float | None, is_true: bool) -> float | None:
            if not is_true:
                return None
            return now if earlier is None else earlier

        diagnosis = self.status.diagnosis
        tasks_gone = diagnosis is not None and diagnosis.cause in KERNEL_CAUSES and self.case.no_task_left
        pod_gone = self.observation.pod is None and not self.observation.orphaned
        an_action_ended = bool(self._ended) and len(self._ended) != memory.ended_actions
        probe_overdue = memory.probes.is_overdue(self.status.evidence, now)
        return replace(
            memory,
            ended_actions=len(self._ended),
            action_ended_at=now if an_action_ended else memory.action_ended_at,
            tasks_gone_at=true_since(memory.tasks_gone_at, tasks_gone),
            pod_gone_at=true_since(memory.pod_gone_at, pod_gone),
            pending_cause=self._pending_cause(memory.pending_cause),
            probe_overdue_at=now if probe_overdue else memory.probe_overdue_at,
        )

    def _pending_cause(self, earlier: PendingCause | None) -> PendingCause | None:
        written = self.status.diagnosis
        if written is None or not self.terminating or written.cause == self.diagnosis.cause:
            return None
        if earlier and earlier.cause == self.diagnosis.cause:
            return earlier
        evidence = self.case.evidence
        return PendingCause(self.diagnosis.cause, self.now.monotonic, evidence.id if evidence else None)

    @property
    def unconfirmed_seconds(self) -> float:
        """How long a new cause is still held back, so that one odd piece of evidence does not replace the diagnosis.

        A cause that changes the verdict on force deletion, or leads to an action, is never held back.
        """
        pending = self.memory.pending_cause
        written = self.status.diagnosis
        if pending is None or written is None or written.cause == Cause.UNKNOWN:
            return 0
        if self._policy_decision.action is not None or written.force_delete != self.diagnosis.force_delete:
            return 0
        if self._was_releasing:  # an action is expected to change the cause
            return 0
        if self.case.evidence and self.case.evidence.id != pending.evidence_id:  # a second piece confirms it
            return 0
        return pending.since + _CONFIRM_SECONDS - self.now.monotonic

    @property
    def sidecar_is_behind(self) -> bool:
        """True if a probe was overdue lately.

        The cause then changes as evidence lapses and returns, and more probes would only keep the sidecar behind.
        """
        return self.now.monotonic - self.memory.probe_overdue_at < _BEHIND_SECONDS

    @property
    def misnames_its_pod(self) -> bool:
        """True if the spec has the wrong name or node for its UID.

        Such a record would keep the pod from getting its own, or show evidence from the wrong node.
        """
        wrong_name = self.observation.terminating_as not in (None, (self.spec.namespace, self.spec.pod_name))
        return wrong_name or (
            self.observation.pod is not None and self.observation.pod.spec.node_name != self.spec.node_name
        )

    @property
    def settled(self) -> bool:
        """True if the record is resolved, and no watch reports its pod as terminating or orphaned."""
        return (
            self.status.phase == Phase.RESOLVED
            and not self.observation.orphaned
            and not self.observation.terminating_as
        )

    @property
    def settled_but_for_an_outcome(self) -> bool:
        return self.settled and self.last_outcome_seconds > 0

    @property
    def terminating(self) -> bool:
        return self.observation.pod is not None and self.observation.pod.deadline is not None

    @property
    def orphaned(self) -> bool:
        return self.observation.pod is None and self.observation.orphaned

    @property
    def present(self) -> bool:
        """True if there is something to release."""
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
    def evidence_predates_release(self) -> bool:
        """True if the evidence is older than the end of a PodRelease's action.

        The release's author is told the next cause, which must not rest on evidence from before the action.
        """
        taken_at = self.memory.probes.asked_at(self.case.evidence)
        was_approved = self.last_action is not None and self.last_action.release is not None
        return was_approved and self._was_releasing and taken_at is not None and taken_at < self.memory.action_ended_at

    @property
    def released(self) -> bool:
        """True if podthaw's last action is what freed the pod.

        A pod that outlasts an action is diagnosed again, which ends the reason Releasing. Something else freed that pod.
        """
        reasons = {condition.reason for condition in self.status.conditions}
        return self.last_action_succeeded and not reasons.isdisjoint((Reason.RELEASING, Reason.RELEASED))

    @property
    def last_outcome_seconds(self) -> float:
        """How long a resolved record is kept from retirement because one of its actions has no outcome.

        The sidecar does not see a retired record, and so could not write the outcome.
        """
        if len(self._ended) == len(self._actions):
            return 0
        return resolved_at(self.observation.record) + self.observation.config.retention.resolved_seconds - self.now.wall

    @property
    def orphan_notice_seconds(self) -> float:
        """How long the node may still take to report that the tasks of a deleted object live on."""
        had_tasks = self.status.evidence is not None and bool(self.status.evidence.tasks)
        if self.memory.pod_gone_at is None or self.last_action_succeeded or not had_tasks:
            return 0
        return self.memory.pod_gone_at + _ORPHAN_NOTICE_SECONDS - self.now.monotonic

    @property
    def request_seconds(self) -> float:
        """How long `spec.request` still waits for its outcome."""
        request = self.spec.request
        if request is None or any(action.id == request.id for action in self._ended):
            return 0
        left = parse_time(request.expires_at) - self.now.wall
        # A request that expires later than any that the operator writes is not the operator's.
        ours = left <= ACTION_REQUEST_SECONDS + _CLOCK_SLACK_SECONDS
        return left if ours and self.observation.config.remediation.mode != "Off" else 0

    @property
    def clean_up_seconds(self) -> float:
        """How long the kubelet is still left to finish, after an action worked or the blocked tasks went."""
        last = self._ended[-1] if self._ended else None
        acted = last is not None and last.outcome == Outcome.SUCCEEDED and last.action in NODE_ACTIONS
        starts = []
        if acted:
            starts.append(self.memory.action_ended_at)
        if self.memory.tasks_gone_at is not None and not self.orphaned:
            starts.append(self.memory.tasks_gone_at)
        return max(starts) + _CLEAN_UP_SECONDS - self.now.monotonic if starts else 0

    @property
    def first_evidence_seconds(self) -> float:
        """How long the diagnosis still waits for the answer to this operator's first probe."""
        probes = self.memory.probes
        earlier_evidence = self.status.evidence
        if self.spec.node_name is None or self.case.evidence or self.case.node_down:
            return 0
        timeout = MAX_EVIDENCE_AGE_SECONDS if earlier_evidence else _FIRST_EVIDENCE_SECONDS
        if probes.latest is None:
            return timeout
        waited = probes.unanswered_for(earlier_evidence, self.now.monotonic)
        return timeout - waited if probes.sent_only_one and waited is not None else 0

    @cached_property
    def examination(self) -> Examination:
        return examine(self.case)

    @property
    def diagnosis(self) -> Diagnosis:
        return self.examination.diagnosis

    @property
    def unexplained(self) -> bool:
        """True if the diagnosis on record says nothing. An orphan's cause is Unknown too, but it names a blocker."""
        diagnosis = self.status.diagnosis
        return diagnosis is not None and diagnosis.cause == Cause.UNKNOWN and not diagnosis.blocker

    @property
    def last_diagnosis(self) -> Diagnosis:
        """The diagnosis of a pod that went before a cause was found. It also uses evidence that came too late for a step."""
        return diagnose_departed(self.status.evidence, self.spec.node_name, self.spec.pod_uid)

    @cached_property
    def decision(self) -> Decision:
        """What the policy wants, given how often it has tried already."""
        config = self.observation.config.remediation
        return policy.after_earlier_tries(self._policy_decision, self.status.actions, config)

    @cached_property
    def _policy_decision(self) -> Decision:
        annotations = self.observation.namespace_annotations or {}
        return policy.decide(self.case, self.diagnosis, self.observation.config.remediation, annotations)

    @property
    def needs_namespace(self) -> bool:
        return self._policy_decision.action is not None and self.observation.namespace_annotations is None

    @property
    def backoff_seconds(self) -> float:
        """How long the next try must wait for the last one."""
        started = [parse_time(a.at) for a in self._actions if a.outcome == Outcome.STARTED and a.action in NODE_ACTIONS]
        if any(self.now.wall - at < _MAX_ACTION_SECONDS for at in started):  # it can outlast its request
            return _RUNNING_ACTION_POLL_SECONDS
        return self.memory.action_ended_at + policy.backoff_seconds(self.status.actions) - self.now.monotonic

    @property
    def rate_limited(self) -> bool:
        return not self.observation.within_rate_limit

    @property
    def evidence_too_old_to_act(self) -> bool:
        if self.spec.node_name is None:  # a pod that was never scheduled has none
            return False
        taken_at = self.memory.probes.asked_at(self.case.evidence)
        return taken_at is None or taken_at < max(
            self.now.monotonic - MAX_EVIDENCE_AGE_SECONDS, self.memory.action_ended_at
        )
