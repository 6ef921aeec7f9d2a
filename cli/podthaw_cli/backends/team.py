"""Stuck pods for a user who may not read StuckPods, such as a namespace's own team."""

from msgspec.structs import replace

from podthaw.api.record import Identity, parse_time
from podthaw.api.stuck import (
    Cause,
    Diagnosis,
    Evidence,
    Phase,
    Safety,
    StuckPod,
    StuckSpec,
    StuckStatus,
    stuck_pod_name,
)
from podthaw.api.usage import PodUsage, TeamDiagnosis
from podthaw.explain.terminating.diagnosis import Examination
from podthaw.explain.terminating.team import for_the_team

TRUSTED_SECONDS = 600  # the operator renews evidence well within this, unless it is down
LIMITED_VIEW = (
    "You may not read StuckPods, so this leaves out the node's logs, what belongs to other namespaces, "
    "and pods whose object is gone."
)
_NOT_SHOWN = "the rest takes the right to read StuckPods"
_NOT_PUBLISHED = "podthaw on the node, since no diagnosis of this pod is published in its namespace"


def as_of_now(told: TeamDiagnosis, now: float) -> TeamDiagnosis:
    """One that the operator has not renewed says so, and is never Safe."""
    is_expired = told.valid_until is None or parse_time(told.valid_until) < now
    has_old_evidence = told.evidence_sampled_at and now - parse_time(told.evidence_sampled_at) > TRUSTED_SECONDS
    if told.force_delete == Safety.SAFE and (is_expired or has_old_evidence):
        reason = "The evidence is stale, and proves nothing of the present."
        told = replace(told, force_delete=Safety.UNKNOWN, force_delete_reason=reason)
    if not is_expired:
        return told
    return replace(
        told,
        summary=f"As of {told.diagnosed_at}, and not confirmed since: {told.summary}",
        next_step="Ask a cluster administrator to look at the pod, and to check that podthaw's operator runs.",
    )


def published_record(usage: PodUsage, told: TeamDiagnosis) -> StuckPod:
    """In the form of a StuckPod, so that every command and program reads one shape."""
    spec = StuckSpec(usage.metadata.name, usage.spec.pod_uid, usage.metadata.namespace, usage.spec.node_name)
    diagnosis = Diagnosis(
        told.cause,
        told.summary,
        told.force_delete,
        told.force_delete_reason,
        told.next_step,
        stage=told.stage,
        group=told.group,
        other_causes=told.other_causes,
        blocks=told.blocks,
    )
    status = StuckStatus(Phase.STUCK, diagnosis=diagnosis)
    if told.evidence_sampled_at:
        status.evidence = Evidence("", complete=False, sampled_at=told.evidence_sampled_at, gaps=[_NOT_SHOWN])
    return StuckPod(Identity(stuck_pod_name(spec.namespace, spec.pod_name, spec.pod_uid)), spec, status)


def with_team_steps(record: StuckPod, examination: Examination) -> StuckPod:
    """For a diagnosis that was made with the user's own rights: its facts stay, and its steps become ones for a team."""
    diagnosis = examination.diagnosis
    told = for_the_team(examination, record.spec)
    record.status.diagnosis = replace(
        diagnosis,
        summary=told.summary if diagnosis.cause == Cause.UNKNOWN else diagnosis.summary,
        next_step=told.next_step,
        remedies=[],
        unasked=[*diagnosis.unasked, *([_NOT_PUBLISHED] if record.spec.node_name else [])],
    )
    return record
