"""Reads and writes PodReleases: their status, the Event and the metric at their end, and their expiry.

The reconciler of a StuckPod handles the releases that name it. `end_strays` ends those that no reconciler will take up.
"""

from contextlib import suppress

from msgspec.structs import replace

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.api.record import parse_time
from podthaw.api.release import PodRelease, ReleasePhase, ReleaseSpec, ReleaseStatus, release_of
from podthaw.api.stuck import stuck_pod_of
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.kube.watch import log_object_errors
from podthaw.remedy.catalog import ACTIONS
from podthaw.text import clip, printable
from podthaw_operator import metrics
from podthaw_operator.context import OperatorContext
from podthaw_operator.releases.lifecycle import status_of_stray
from podthaw_operator.stuck import retention


def asked_by(requested_by: str | None) -> str:
    return f"Requested by {requested_by or 'an unknown user'}."


def outcome_of(spec: ReleaseSpec, status: ReleaseStatus) -> str | None:
    return "DryRun" if spec.dry_run and status.phase == ReleasePhase.SUCCEEDED else status.phase


def read_unfinished(client: Client, cached: PodRelease) -> PodRelease | None:
    """Read the release again, since a watch can lag behind the operator's own last write. None if it has ended."""
    document = client.get(RELEASE, cached.metadata.name)
    release = release_of(document) if document else None
    return release if release and release.metadata.uid == cached.metadata.uid and not release.finished else None


def write_status(client: Client, release: PodRelease, status: ReleaseStatus) -> None:
    """Fails with a conflict if the release has changed since it was read."""
    status = replace(status, detail=status.detail and clip(printable(status.detail), 1000))
    if status == release.status:
        return
    identity = release.metadata
    spec = release.spec
    metadata = {"name": identity.name, "uid": identity.uid, "resourceVersion": identity.resource_version}
    own_part = replace(status, offer=None, actions=[])  # those two are the sidecar's
    written = client.apply(RELEASE, RELEASE.document(metadata, status=own_part), "status")
    if not release_of(written).finished or not spec.action:
        return
    action = spec.action if spec.action in ACTIONS else "Unknown"
    outcome = outcome_of(spec, status)
    metrics.RELEASES_TOTAL.labels(action, outcome, printable(spec.requested_by or "")).inc()
    with suppress(ApiError):  # the Event only repeats the status
        message = f"{spec.action} for {spec.subject}: {clip(status.detail or '', 600)} {asked_by(spec.requested_by)}"
        subject = RELEASE.reference(identity.name, identity.uid)
        warning = status.phase != ReleasePhase.SUCCEEDED
        post_event(client, subject, "end", f"Release{outcome}", message, warning)


def end_strays(context: OperatorContext) -> None:
    """End each PodRelease whose StuckPod is missing or retired."""
    if not context.leading:
        return
    for cached in context.releases.values():
        if cached.is_repair:
            continue
        with log_object_errors(f"Tending the PodRelease {cached.metadata.name}"):
            document = context.client.get(STUCK_POD, cached.spec.stuck_pod)
            if document is not None and not retention.retired(document):
                continue
            if release := read_unfinished(context.client, cached):
                record = stuck_pod_of(document) if document else None
                write_status(context.client, release, status_of_stray(release, record))


def delete_expired_releases(context: OperatorContext) -> None:
    """Delete the finished PodReleases that are past their retention."""
    if not (context.leading and context.releases.current):
        return
    client = context.client
    cutoff = client.now_for_expiry() - context.config.retention.release_seconds
    for metadata in [document["metadata"] for document in client.items(RELEASE, metadata_only=True)]:
        if parse_time(metadata["creationTimestamp"]) < cutoff and not context.releases.get(metadata["uid"]):
            with log_object_errors(f"Tending the PodRelease {metadata['name']}"):
                client.delete(RELEASE, metadata["name"], None, metadata["uid"])
