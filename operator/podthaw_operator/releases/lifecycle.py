"""The life of a PodRelease. As for a StuckPod, each step follows from what is on record, and nothing here does I/O.

`release_progress` gives the release's next status, and what it needs of the StuckPod's state machine. The phases are
Pending, Running, and then Succeeded, Failed or Refused. The release's UID is the ID of its action, so it is carried
out once at most.

The first step pins the release to the remedy that was on offer when it was created. The operator can reach a release
long after that: behind another release, after an outage, or through a watch that lags. By then the StuckPod may offer
to kill a different process. So each remedy on record says since when it has been offered, and when its action's offers
last changed. A release is compared with those times, and never with the moment at which the operator happened to see it.

`repair_status` does the same for a repair. Its spec must name the target, the reach and the id, so it is pinned from the start.
"""

from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import format_time, parse_time
from podthaw.api.release import REHEARSED, PodRelease, ReleasePhase, ReleaseStatus
from podthaw.api.stuck import ActionRecord, Diagnosis, Outcome, Reason, RemedyRecord, StuckPod
from podthaw.remedy.approval import (
    APPROVAL_VALID_SECONDS,
    LOOK_AGAIN,
    REPAIR_REQUEST_SECONDS,
    approval_in,
    decide_approved,
    pod_mismatch,
    reach_of,
    requested_remedy,
    unapproved_reach,
)
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.policy import Decision, objection, reaches_others
from podthaw_operator.stuck.observation import StepFacts

# A change is dated before it is written. This covers the API client's timeout of 15 s, and the error of its clock.
_WRITE_SECONDS = 20
_OUTCOME_SECONDS = 900  # for a sidecar that went down with its own action to come back and say how it ended
_PHASES: dict[str, ReleasePhase] = {
    Outcome.STARTED: ReleasePhase.RUNNING,
    Outcome.SUCCEEDED: ReleasePhase.SUCCEEDED,
    Outcome.REFUSED: ReleasePhase.REFUSED,
}


class Need(Enum):
    """What the StuckPod's state machine must do for the release."""

    NOTHING = auto()  # it has ended
    REFUSAL = auto()  # put its refusal on record
    OUTCOME = auto()  # wait for the outcome of its action
    EVIDENCE = auto()  # get fresh evidence
    NAMESPACE = auto()  # read the namespace's annotations
    WAIT = auto()  # wait for a grace period, a pause or the rate limit to end
    ACTION = auto()  # act now


class ReleaseProgress(NamedTuple):
    need: Need
    status: ReleaseStatus
    decision: Decision | None = None


def _offers_changed(before: list[RemedyRecord], after: list[RemedyRecord]) -> bool:
    """True if one action's remedies have other targets than before, or one reaches pods that it did not reach."""
    old = {remedy.id: remedy for remedy in before}
    if old.keys() != {remedy.id for remedy in after}:
        return True
    return any(not old[r.id].affects_unknown and unapproved_reach(r, reach_of(old[r.id])) for r in after)


def with_offer_times(remedies: list[RemedyRecord], on_record: Diagnosis | None, now: float) -> list[RemedyRecord]:
    """The remedies of a new diagnosis, dated by comparison with the diagnosis that it replaces."""
    dated = []
    for remedy in remedies:
        before = [r for r in on_record.remedies if r.action == remedy.action] if on_record else []
        after = [r for r in remedies if r.action == remedy.action]
        since = next((r.offered_since for r in before if r.id == remedy.id), None) or format_time(now)
        changed_at = None
        if before:
            changed_at = format_time(now) if _offers_changed(before, after) else before[0].changed_at
        dated.append(replace(remedy, offered_since=since, changed_at=changed_at))
    return dated


def _why_ambiguous(release: PodRelease, remedy: RemedyRecord) -> str | None:
    """Why the release's author may have meant something other than this remedy."""
    spec = release.spec
    name = f"{remedy.action} of {remedy.target}"
    if spec.remedy_id is not None and spec.reach is not None:
        return None  # the spec leaves nothing to fill in
    if remedy.offered_since is None:
        if spec.target is not None and spec.reach is not None:
            return None
        return f"The StuckPod does not say since when {name} has been on offer, so it may not be what was approved."
    if release.created_at < parse_time(remedy.offered_since):
        return f"{name} came on offer at {remedy.offered_since}, after this PodRelease was created."
    target_is_open = spec.target is None and spec.remedy_id is None
    reach_is_open = spec.reach is None and reaches_others(remedy)
    changed = remedy.changed_at is not None and release.created_at < parse_time(remedy.changed_at) + _WRITE_SECONDS
    if changed and (target_is_open or reach_is_open):
        return (
            f"The target or reach of {remedy.action} changed at {remedy.changed_at}, after or just before this "
            f"PodRelease was created, and it has no {'spec.target' if target_is_open else 'spec.reach'}."
        )
    return None


def _pin(release: PodRelease, record: StuckPod) -> ReleaseStatus | str:
    """The first status of a release, which fills in what its spec left open, or the reason to refuse it."""
    remedy = requested_remedy(release.spec, record.status.diagnosis)
    if isinstance(remedy, str):
        return f"{remedy} {LOOK_AGAIN}"
    if ambiguity := _why_ambiguous(release, remedy):
        return f"{ambiguity} {LOOK_AGAIN}"
    return ReleaseStatus(
        target=remedy.target,
        reach=release.spec.reach or reach_of(remedy),
        stuck_pod_uid=record.metadata.uid,
        remedy_id=remedy.id,
    )


def _status(release: PodRelease, phase: ReleasePhase, detail: str) -> ReleaseStatus:
    return replace(release.status, phase=phase, detail=detail)


def _outcome_on_record(release: PodRelease, record: StuckPod | None) -> ActionRecord | None:
    return next((a for a in record.status.actions if a.id == release.action_id), None) if record else None


def _status_from_outcome(release: PodRelease, action: ActionRecord) -> ReleaseStatus:
    if action.outcome == Outcome.DRY_RUN and not release.spec.dry_run:
        return _status(release, ReleasePhase.REFUSED, f"remediation.mode is DryRun. {action.detail}")
    if action.outcome == Outcome.DRY_RUN:
        return replace(_status(release, ReleasePhase.SUCCEEDED, action.detail), rehearsal=REHEARSED)
    return _status(release, _PHASES.get(action.outcome, ReleasePhase.FAILED), action.detail)


def _status_without_outcome(release: PodRelease, why: str) -> ReleaseStatus:
    """The final status of a release with no outcome. It is Failed if the node was asked, since it may have acted."""
    if release.status.phase == ReleasePhase.RUNNING:
        return _status(release, ReleasePhase.FAILED, f"{why} No outcome was reported, so it may have been carried out.")
    return _status(release, ReleasePhase.REFUSED, why)


def status_of_stray(release: PodRelease, record: StuckPod | None) -> ReleaseStatus:
    """The final status of a release whose StuckPod is missing or retired."""
    if (action := _outcome_on_record(release, record)) and action.outcome != Outcome.STARTED:
        return _status_from_outcome(release, action)
    if record is None:
        return _status_without_outcome(release, f"There is no StuckPod named {release.spec.stuck_pod}.")
    return _status_without_outcome(release, pod_mismatch(release, record) or "The pod is gone, or was replaced.")


def _end(release: PodRelease, why: str) -> ReleaseProgress:
    status = _status_without_outcome(release, why)
    return ReleaseProgress(Need.REFUSAL if status.phase == ReleasePhase.REFUSED else Need.NOTHING, status)


def _refuse(release: PodRelease, why: str) -> ReleaseProgress:
    return ReleaseProgress(Need.REFUSAL, _status(release, ReleasePhase.REFUSED, why))


def _hold(release: PodRelease, need: Need, why: str) -> ReleaseProgress:
    asked = release.status.phase == ReleasePhase.RUNNING
    return ReleaseProgress(need, _status(release, ReleasePhase.RUNNING if asked else ReleasePhase.PENDING, why))


def _cluster_wide_wait(nodes_healthy: bool, within_rate_limit: bool) -> str | None:
    if not nodes_healthy:
        return "Paused: more nodes are not Ready than remediation.maxUnhealthyNodesPercent allows, or their state is unknown."
    return None if within_rate_limit else "Waiting, since the limit of actions per minute is reached."


def _gone_stale(release: PodRelease) -> ReleaseProgress:
    held_by = f" {release.status.detail}" if release.status.phase == ReleasePhase.PENDING else ""
    return _end(
        release, f"It has gone stale: it could not begin within {APPROVAL_VALID_SECONDS} s of its approval.{held_by}"
    )


def _after_the_start(release: PodRelease, action: ActionRecord, age: float) -> ReleaseProgress:
    if action.outcome == Outcome.STARTED and age > APPROVAL_VALID_SECONDS + _OUTCOME_SECONDS:
        return _end(release, "The sidecar began it, and fell silent.")
    need = Need.OUTCOME if action.outcome == Outcome.STARTED else Need.NOTHING
    return ReleaseProgress(need, _status_from_outcome(release, action))


def _check_before_acting(facts: StepFacts, release: PodRelease) -> ReleaseProgress:
    """Make each check that stands between a pinned release and its action."""
    observation = facts.observation
    config = observation.config.remediation
    approval = approval_in(release)
    if approval is None:
        return _end(release, f"Its status does not say which remedy was on offer when it was created. {LOOK_AGAIN}")
    if observation.namespace_annotations is None:
        return _hold(release, Need.NAMESPACE, "Reading the pod's namespace.")
    if forbidden := objection(observation.pod, facts.case.overdue_seconds, config, observation.namespace_annotations):
        return _end(release, forbidden.message)
    if facts.evidence_too_old_to_act:
        return _hold(release, Need.EVIDENCE, f"Waiting for fresh evidence from the sidecar on {facts.spec.node_name}.")
    decision = decide_approved(facts.case, facts.diagnosis, config, observation.namespace_annotations, approval)
    if decision.reason == Reason.WAITING:
        return _hold(release, Need.WAIT, decision.message)
    if decision.action is None:
        return _end(release, decision.message)
    if why := _cluster_wide_wait(observation.nodes_healthy, observation.within_rate_limit):
        return _hold(release, Need.WAIT, why)
    return ReleaseProgress(Need.ACTION, _status(release, ReleasePhase.RUNNING, decision.message), decision)


def release_progress(facts: StepFacts, release: PodRelease) -> ReleaseProgress:
    record = facts.observation.record
    age = facts.now.wall - release.created_at
    request = facts.spec.request
    if action := _outcome_on_record(release, record):
        return _after_the_start(release, action, age)
    if request and request.id == release.action_id and facts.request_seconds > 0 and facts.present:
        return ReleaseProgress(Need.OUTCOME, release.status)
    if why := pod_mismatch(release, record):
        return _end(release, why)
    if not facts.present:
        return _end(
            release, "The pod is not terminating." if facts.observation.pod else "The pod is gone, or was replaced."
        )
    if age > APPROVAL_VALID_SECONDS:
        return _gone_stale(release)
    if release.status.phase is None:
        pinned = _pin(release, record)
        if isinstance(pinned, str):
            return _refuse(release, pinned)
        release = replace(release, status=pinned)
    return _check_before_acting(facts, release)


def repair_status(
    release: PodRelease, now: float, forbidden: str | None, nodes_healthy: bool, within_rate_limit: bool
) -> ReleaseStatus:
    """The next status of a PodRelease that names a node. Its `requested_at` lets the sidecar go ahead."""
    spec, status = release.spec, release.status
    age = now - release.created_at
    if status.actions:
        return _after_the_start(release, status.actions[0], age).status
    if status.requested_at:
        if status.seconds_since_request(now) > REPAIR_REQUEST_SECONDS + 2 * _WRITE_SECONDS:
            return _end(release, f"The sidecar on {spec.node_name} did not answer.").status
        return status
    if age > APPROVAL_VALID_SECONDS:
        return _gone_stale(release).status
    if not spec.action:  # a question, which the sidecar answers by itself
        return status
    if forbidden:
        return _end(release, forbidden).status
    if why := _cluster_wide_wait(nodes_healthy, within_rate_limit):
        return _hold(release, Need.WAIT, why).status
    running = _status(release, ReleasePhase.RUNNING, ACTIONS[spec.action].doing)
    return replace(
        running, target=spec.target, reach=spec.reach, remedy_id=spec.remedy_id, requested_at=format_time(now)
    )
