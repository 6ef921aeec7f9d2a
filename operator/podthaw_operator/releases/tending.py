"""Ends each PodRelease that no StuckPod will take up, and removes those that have expired."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from podthaw.api.kinds import RELEASE, STUCK_POD
from podthaw.api.record import parse_time
from podthaw.api.stuck import stuck_pod_of
from podthaw.kube.client import ApiError
from podthaw.rules.lifecycle.release import without_an_open_record
from podthaw_operator.context import Context
from podthaw_operator.releases.status import read_unfinished, write_status
from podthaw_operator.stuck import retention

log = logging.getLogger(__name__)


@contextmanager
def _apart_from_the_others(name: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if not error.about_one_object:
            raise
        log.warning("Tending the PodRelease %s failed: %s", name, error)


def end_strays(context: Context) -> None:
    for cached in context.releases.values() if context.leading else ():
        with _apart_from_the_others(cached.metadata.name):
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
    oldest_kept = client.now() - context.config.retention.release_seconds
    for metadata in [document["metadata"] for document in client.items(RELEASE, metadata_only=True)]:
        if parse_time(metadata["creationTimestamp"]) < oldest_kept and not context.releases.get(metadata["uid"]):
            with _apart_from_the_others(metadata["name"]):
                client.delete(RELEASE, metadata["name"], None, metadata["uid"])
