"""Folds endings into one record for each workload, container and cause.

A sidecar may write only its own node's objects, so it only creates. The first sidecar to see a key creates the *record*,
whose name follows from the key. Later endings are created as *parts*, which the operator adds to the record and deletes.

Both are PodSnapshots with the reason Ended. `spec.parts` names the writes that one holds, so a part that has been added
and not yet deleted is not counted again. Anyone who lists them calls `fold`, and needs no operator.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from podthaw.api.ending import EndedBy, Ending, Occurrence
from podthaw.api.record import GROUP, NAMESPACE, digest, fit_name, unix_seconds
from podthaw.api.usage import PodSnapshot, SnapshotReason, SnapshotSpec
from podthaw.history.model import PodRun
from podthaw.history.runs import workload_of
from podthaw.kube.pods import Pod

REASON_LABEL = f"{GROUP}/reason"
KEY_LABEL = f"{GROUP}/ending"  # the same on a record and its parts
PART_LABEL = f"{GROUP}/part"  # on a part: its ID
WORKLOAD_LABEL = f"{GROUP}/workload"
NAMESPACE_LABEL = f"{GROUP}/namespace"  # the pod's, also where the record is kept in podthaw's
ENDED = f"{REASON_LABEL}={SnapshotReason.ENDED}"

# Stands for the workload where more of one namespace's workloads ended than a node could write records for.
MANY_WORKLOADS = "*/*"
MAX_RECENT = 10
MAX_PARTS = 64

# Job/import-x7k2p. generateName adds five characters of this alphabet. Five digits are more likely someone's numbering.
_GENERATED_JOB = re.compile(r"(Job/.+-)(?!\d{5})[bcdfghjklmnpqrstvwxz2456789]{5}")
_NOT_IN_A_NAME = re.compile(r"[^a-z0-9]+")


def job_family(workload: str) -> str:
    """Job/import-* for a Job whose name looks generated. Any other workload stays as it is."""
    generated = _GENERATED_JOB.fullmatch(workload)
    return f"{generated[1]}*" if generated else workload


def folded_workload(pod: Pod) -> str:
    """What a pod's endings are recorded under: Deployment/web, CronJob/backup, Job/import-* or Pod/debug."""
    metadata = pod.metadata
    created_at = unix_seconds(metadata.creation_timestamp)
    run = PodRun(
        uid=metadata.uid,
        namespace=metadata.namespace,
        name=metadata.name,
        workload=None if pod.mirror else pod.workload,  # a static pod's controller is its Node
        created_at=None if created_at is None else int(created_at),
    )
    return job_family(workload_of(run))


def workload_label(workload: str) -> str:
    """Such as Deployment.web. A name that no label can hold gets a digest."""
    label = workload.replace("/", ".", 1)
    if len(label) <= 63 and re.fullmatch(r"[A-Za-z0-9][-A-Za-z0-9.]*[A-Za-z0-9]", label):
        return label
    return digest(workload)


def _cause(ending: Ending) -> list[object]:
    """What two endings must share for the newer one's sentence to be true of both."""
    cause: list[object] = [ending.by, ending.reason]
    if ending.by in (EndedBy.ITSELF, EndedBy.UNKNOWN):
        cause += [ending.exit_code, ending.signal]
    elif ending.by == EndedBy.FAULT:
        cause += [ending.signal]
    elif ending.by == EndedBy.PROCESS:
        cause += [ending.signal, ending.sender and ending.sender.origin, ending.sender and ending.sender.command]
    return cause


def key_of(spec: SnapshotSpec, ending: Ending) -> str:
    """Twenty hexadecimal digits: with ten, a tenant could search for a name whose key is another's."""
    if spec.workload == MANY_WORKLOADS:
        fields: list[object] = [spec.namespace, MANY_WORKLOADS, ending.by]
    else:
        fields = [spec.namespace, spec.workload or f"Pod/{spec.pod_name}", ending.container, *_cause(ending)]
    text = "\0".join(map(str, fields))
    return digest(text) + digest(f"\0{text}")


def record_name(spec: SnapshotSpec, ending: Ending) -> str:
    name = (spec.workload or f"Pod/{spec.pod_name}").partition("/")[2]
    stem = _NOT_IN_A_NAME.sub("-", name.lower()).strip("-") or "many"
    return fit_name(stem, f"ended-{key_of(spec, ending)}", 100)


def record_labels(spec: SnapshotSpec, ending: Ending) -> dict[str, str]:
    return {
        REASON_LABEL: SnapshotReason.ENDED,
        KEY_LABEL: key_of(spec, ending),
        WORKLOAD_LABEL: workload_label(spec.workload or f"Pod/{spec.pod_name}"),
        NAMESPACE_LABEL: spec.namespace,
    }


def is_genuine(snapshot: PodSnapshot, home: str) -> bool:
    """False for one that tells of another namespace than it is in. Only podthaw's own namespace holds such."""
    return snapshot.status.ending is not None and snapshot.metadata.namespace in (None, snapshot.spec.namespace, home)


def _is_among(occurrence: Occurrence, known: list[Occurrence]) -> bool:
    """A new sidecar can report an ending that the one before it has reported."""
    if occurrence.container_id is None:
        return occurrence in known
    return any(
        (other.container_id, other.pod_name) == (occurrence.container_id, occurrence.pod_name) for other in known
    )


def may_count(record: Ending, occurrence: Occurrence) -> bool:
    """A record lists only its latest endings. One that falls before those, and within its span, is taken as counted."""
    is_cut = 0 < len(record.recent) < record.count
    return (is_cut and record.first_at <= occurrence.at <= record.recent[0].at) or _is_among(occurrence, record.recent)


def add(record: PodSnapshot, part: PodSnapshot) -> PodSnapshot:
    """The record with the part's endings, and with the details of whichever ended last."""
    old, new = record.status.ending, part.status.ending
    assert old is not None and new is not None, "only endings are folded"
    if not set(part.spec.parts).isdisjoint(record.spec.parts):
        return record
    fresh = [occurrence for occurrence in new.recent if not _is_among(occurrence, old.recent)]
    count = old.count + new.count - (len(new.recent) - len(fresh))
    is_newer = count > old.count and new.at >= old.at
    latest = part if is_newer else record
    ending = replace(
        new if is_newer else old,
        count=count,
        first_at=min(old.first_at, new.first_at),
        recent=sorted(old.recent + fresh, key=lambda occurrence: occurrence.at)[-MAX_RECENT:],
    )
    spec = replace(latest.spec, parts=record.spec.parts + part.spec.parts)
    return PodSnapshot(record.metadata, spec, replace(latest.status, ending=ending))


def fold(snapshots: Iterable[PodSnapshot], home: str = NAMESPACE) -> list[PodSnapshot]:
    """One snapshot for each record and its parts. Those of other reasons pass through. `home` is podthaw's namespace."""
    folded = []
    by_key: defaultdict[str, list[PodSnapshot]] = defaultdict(list)
    for snapshot in snapshots:
        if snapshot.spec.reason != SnapshotReason.ENDED:
            folded.append(snapshot)
        elif snapshot.status.ending and is_genuine(snapshot, home):
            by_key[key_of(snapshot.spec, snapshot.status.ending)].append(snapshot)
    for group in by_key.values():
        # A record that holds any part names more writes than a part does, and its name is the shorter.
        record, *parts = sorted(group, key=lambda one: (-len(one.spec.parts), len(one.metadata.name)))
        for part in parts:
            record = add(record, part)
        folded.append(record)
    return folded


def occurrences_of(snapshot: PodSnapshot, pod_name: str) -> list[Occurrence]:
    """The pod's endings among the record's latest, the oldest first."""
    ending = snapshot.status.ending
    return [occurrence for occurrence in ending.recent if occurrence.pod_name == pod_name] if ending else []
