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


def as_of_now(for_team: TeamDiagnosis, now: float) -> TeamDiagnosis:
    """Marks a diagnosis that the operator has not renewed. One that is expired or rests on old evidence is never Safe."""
    is_expired = for_team.valid_until is None or parse_time(for_team.valid_until) < now
    has_old_evidence = for_team.evidence_sampled_at and now - parse_time(for_team.evidence_sampled_at) > TRUSTED_SECONDS
    if for_team.force_delete == Safety.SAFE and (is_expired or has_old_evidence):
        reason = "The evidence is stale, and proves nothing of the present."
        for_team = replace(for_team, force_delete=Safety.UNKNOWN, force_delete_reason=reason)
    if not is_expired:
        return for_team
    return replace(
        for_team,
        summary=f"As of {for_team.diagnosed_at}, and not confirmed since: {for_team.summary}",
        next_step="Ask a cluster administrator to look at the pod, and to check that podthaw's operator runs.",
    )


def published_record(usage: PodUsage, for_team: TeamDiagnosis) -> StuckPod:
    """A PodUsage's diagnosis as a StuckPod, so that every command and program reads one shape."""
    spec = StuckSpec(usage.metadata.name, usage.spec.pod_uid, usage.metadata.namespace, usage.spec.node_name)
    diagnosis = Diagnosis(
        for_team.cause,
        for_team.summary,
        for_team.force_delete,
        for_team.force_delete_reason,
        for_team.next_step,
        stage=for_team.stage,
        group=for_team.group,
        other_causes=for_team.other_causes,
        blocks=for_team.blocks,
    )
    status = StuckStatus(Phase.STUCK, diagnosis=diagnosis)
    if for_team.evidence_sampled_at:
        status.evidence = Evidence("", complete=False, sampled_at=for_team.evidence_sampled_at, gaps=[_NOT_SHOWN])
    return StuckPod(Identity(stuck_pod_name(spec.namespace, spec.pod_name, spec.pod_uid)), spec, status)


def with_team_steps(record: StuckPod, examination: Examination) -> StuckPod:
    """Gives a team's steps to a diagnosis that was made here, with the user's own rights. Its facts stay."""
    diagnosis = examination.diagnosis
    for_team = for_the_team(examination, record.spec)
    unasked = list(diagnosis.unasked)
    if record.spec.node_name:
        unasked.append(_NOT_PUBLISHED)
    record.status.diagnosis = replace(
        diagnosis,
        summary=for_team.summary if diagnosis.cause == Cause.UNKNOWN else diagnosis.summary,
        next_step=for_team.next_step,
        remedies=[],
        unasked=unasked,
    )
    return record
