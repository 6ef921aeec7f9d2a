"""Reads a PodRelease afresh, and writes its status with the Event and the metric that go with its end."""

from contextlib import suppress

from msgspec.structs import replace

from podthaw.api.kinds import RELEASE
from podthaw.api.release import PodRelease, ReleasePhase, ReleaseStatus, release_of
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.rules.actions.table import ACTIONS
from podthaw.rules.text import clip, printable
from podthaw_operator import metrics


def asked_by(requested_by: str | None) -> str:
    return f"Requested by {requested_by or 'an unknown user'}."


def read_unfinished(client: Client, cached: PodRelease) -> PodRelease | None:
    """A watch can lag behind the operator's own last write."""
    document = client.get(RELEASE, cached.metadata.name)
    release = release_of(document) if document else None
    return release if release and release.metadata.uid == cached.metadata.uid and not release.finished else None


def write_status(client: Client, release: PodRelease, status: ReleaseStatus) -> None:
    """Fails with a conflict if the release has changed since it was read."""
    status = replace(status, detail=status.detail and clip(printable(status.detail), 1000))
    if status == release.status:
        return
    identity, spec = release.metadata, release.spec
    metadata = {"name": identity.name, "uid": identity.uid, "resourceVersion": identity.resource_version}
    if not release_of(client.apply(RELEASE, RELEASE.document(metadata, status=status), "status")).finished:
        return
    action = spec.action if spec.action in ACTIONS else "Unknown"
    outcome = "DryRun" if spec.dry_run and status.phase == ReleasePhase.SUCCEEDED else status.phase
    metrics.RELEASES.labels(action, outcome, printable(spec.requested_by or "")).inc()
    with suppress(ApiError):  # the status has it too
        message = f"{spec.action} for {spec.stuck_pod}: {clip(status.detail or '', 600)} {asked_by(spec.requested_by)}"
        subject, warning = RELEASE.reference(identity.name, identity.uid), status.phase != ReleasePhase.SUCCEEDED
        post_event(client, subject, "end", f"Release{outcome}", message, warning)
