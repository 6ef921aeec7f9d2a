"""Ends each PodRelease that no StuckPod will take up, and removes those that have expired."""

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.api.record import parse_time
from podthaw.api.stuck import stuck_pod_of
from podthaw.kube.loops import apart_from_the_others
from podthaw.rules.lifecycle.release import without_an_open_record
from podthaw_operator.context import Context
from podthaw_operator.releases.status import read_unfinished, write_status
from podthaw_operator.stuck import retention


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
