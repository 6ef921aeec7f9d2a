"""MERGED"""

import logging
from contextlib import suppress

from msgspec.structs import replace

from podthaw.api.kinds import POD, RELEASE, STUCK_POD
from podthaw.api.record import parse_time
from podthaw.api.release import BROKEN_BY_RELEASE, PodRelease, ReleasePhase, ReleaseStatus, release_of
from podthaw.api.stuck import StuckPod, stuck_pod_of
from podthaw.explain.terminating.team import requester_for
from podthaw.kube.client import ApiError, Client
from podthaw.kube.events import post_event
from podthaw.kube.watch import apart_from_the_others
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.offers import event_message, harmed_by
from podthaw.text import clip, printable
from podthaw_operator import metrics
from podthaw_operator.context import Context
from podthaw_operator.releases.lifecycle import without_an_open_record
from podthaw_operator.stuck import retention

# MERGED: Tells each pod that a remedy has harmed, with a Warning Event.
# MERGED:
# MERGED: The sidecar lists those pods in the StuckPod before it acts, so the Events follow even if either program dies midway.

log = logging.getLogger(__name__)


def tell_bystanders(client: Client, record: StuckPod, posted: set[str]) -> bool:
    """Returns False if an Event has to be tried again. `posted` is updated, and saves repeating a request."""
    all_told = True
    for action in record.status.actions:
        for bystander in harmed_by(action):
            key = f"{action.id}/{bystander.uid}"
            if key in posted:
                continue
            pod = POD.reference(bystander.name, bystander.uid) | {"namespace": bystander.namespace}
            shown = replace(action, requested_by=requester_for(bystander.namespace, action.requested_by))
            try:
                post_event(client, pod, action.id, BROKEN_BY_RELEASE, event_message(shown, bystander))
            except ApiError as error:
                if error.status not in (429, 500):  # 500 can be one namespace's webhook, so the others are still tried
                    raise
                log.warning("Cannot post an Event for %s/%s: %s", bystander.namespace, bystander.name, error)
                all_told = False
            else:
                posted.add(key)
    return all_told


# MERGED: Reads a PodRelease afresh, and writes its status with the Event and the metric that go with its end.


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


# MERGED: Ends each PodRelease that no StuckPod will take up, and removes those that have expired.


def end_strays(context: Context) -> None:
    for cached in context.releases.values() if context.leading else ():
        with apart_from_the_others(f"Tending the PodRelease {cached.metadata.name}"):
            document = context.client.get(STUCK_POD, cached.spec.stuck_pod)
            if (document is None or retention.retired(document)) and (
                release := read_unfinished(context.client, cached)
            ):
                record = stuck_pod_of(document) if document else None
                write_status(context.client, release, without_an_open_record(release, record))


def expire(context: Context) -> None:
    if not (context.leading and context.releases.current):
        return
    client = context.client
    oldest_kept = client.now_for_expiry() - context.config.retention.release_seconds
    for metadata in [document["metadata"] for document in client.items(RELEASE, metadata_only=True)]:
        if parse_time(metadata["creationTimestamp"]) < oldest_kept and not context.releases.get(metadata["uid"]):
            with apart_from_the_others(f"Tending the PodRelease {metadata['name']}"):
                client.delete(RELEASE, metadata["name"], None, metadata["uid"])
