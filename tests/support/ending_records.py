"""Pods and endings for the tests of how endings are kept."""

import itertools
import time
from datetime import UTC, datetime

from podthaw.api.ending import Ending, Occurrence
from podthaw.api.record import format_time
from podthaw.api.usage import Cpu, Memory, UsageStatus
from podthaw.kube.pods import Metadata, Owner, Pod

_numbers = itertools.count()


def pod_of(name, owner=None, namespace="shop", created=None):
    """`owner` is such as StatefulSet/db."""
    owners = [Owner(*owner.split("/"), controller=True)] if owner else []
    created = datetime.fromtimestamp(created or time.time(), UTC)
    return Pod(Metadata(name, f"uid-{name}", namespace, owner_references=owners, creation_timestamp=created))


def ended(pod, node="node", by="Itself", at=None, exit_code=1, **details):
    """The status of one more ending of the pod's container `app`."""
    at = format_time(at or time.time())
    recent = [Occurrence(at, pod.metadata.name, node, f"{next(_numbers):012x}")]
    details.setdefault("message", f"Container app of {pod.metadata.name} ended.")
    ending = Ending("app", at, by, 1, at, exit_code=exit_code, recent=recent, **details)
    return UsageStatus(at, cpu=Cpu(millicores=900), memory=Memory(working_set_bytes=900 << 20), ending=ending)
