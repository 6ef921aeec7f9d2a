"""Finds the node's record of a container's last ending.

A record folds all endings of one workload, container and cause, and lists only the latest few by their container's ID. It
is also written late: in a crash loop, a minute or more after the ending. So a record either lists this very run, or it is
only a likely match.
"""

from collections import defaultdict
from typing import NamedTuple

from podthaw.api.ending import Ending, Occurrence
from podthaw.api.record import NAMESPACE, parse_time
from podthaw.api.usage import PodSnapshot, UsageStatus
from podthaw.bundle.model import Bundle, ListSnapshots
from podthaw.history.endings import fold, folded_workload
from podthaw.kube.pods import Pod, Terminated, bare_id
from podthaw.reading import Reading, value_or

_MAX_LAG_SECONDS = 900  # the longest back-off, a run, and the wait for a write
_SAME_MOMENT_SECONDS = 2


class EndingRecord(NamedTuple):
    snapshot: PodSnapshot
    ending: Ending
    covers_it: bool = True  # it lists this very run. Otherwise it is of a run that looked the same, and only likely
    is_latest: bool = True  # its details, such as the last minute, are of this run and not of a later one

    @property
    def status(self) -> UsageStatus:
        """The last minute before the record's latest ending."""
        return self.snapshot.status

    @property
    def is_likely(self) -> bool:
        return self.ending.is_likely or not self.covers_it


def records_among(snapshots: list[PodSnapshot], home: str = NAMESPACE) -> list[EndingRecord]:
    """`home` is podthaw's namespace, which keeps the records of a namespace that was being deleted."""
    return [EndingRecord(one, one.status.ending) for one in fold(snapshots, home) if one.status.ending]


def occurrences(record: EndingRecord) -> list[Occurrence]:
    """Those that it lists, the oldest first. There is always one."""
    spec = record.snapshot.spec
    return record.ending.recent or [Occurrence(record.ending.at, spec.pod_name, spec.node_name)]


def ended_snapshots(bundle: Bundle, namespace: str | None) -> Reading[list[PodSnapshot]]:
    """Costs a request, unless those of all namespaces have been read."""
    everywhere = bundle.answers.get(ListSnapshots(None))
    if namespace is None or not isinstance(everywhere, list):
        return bundle.answer(ListSnapshots(namespace))
    return [snapshot for snapshot in everywhere if snapshot.spec.namespace == namespace]


class _Index(NamedTuple):
    """One namespace's records, by the container's name and a pod or a workload."""

    by_pod: dict[tuple[str, str], list[EndingRecord]]
    by_workload: dict[tuple[str, str], list[EndingRecord]]


def _index_of(bundle: Bundle, namespace: str) -> _Index:
    def build() -> _Index:
        index = _Index(defaultdict(list), defaultdict(list))
        for record in records_among(value_or(ended_snapshots(bundle, namespace), [])):
            spec, container = record.snapshot.spec, record.ending.container
            if spec.namespace != namespace:
                continue
            index.by_workload[container, spec.workload or f"Pod/{spec.pod_name}"].append(record)
            for name in {occurrence.pod_name for occurrence in occurrences(record)}:
                index.by_pod[container, name].append(record)
        return index

    return bundle.derive((_Index, namespace), build)


def is_that_run(occurrence: Occurrence, pod: Pod, ended: Terminated) -> bool:
    if occurrence.pod_name != pod.metadata.name:
        return False
    if occurrence.container_id and ended.container_id:
        return bare_id(ended.container_id).startswith(occurrence.container_id)
    if ended.finished_at is None:
        return False
    return abs(parse_time(occurrence.at) - ended.finished_at.timestamp()) <= _SAME_MOMENT_SECONDS


def _covering(records: list[EndingRecord], pod: Pod, ended: Terminated) -> EndingRecord | None:
    for record in records:
        listed = occurrences(record)
        if any(is_that_run(occurrence, pod, ended) for occurrence in listed):
            return record._replace(is_latest=is_that_run(listed[-1], pod, ended))
    return None


def _may_hold(record: EndingRecord, pod: Pod, ended_at: float) -> bool:
    """Whether the ending can be one that the record no longer lists, or the next of a series that it does."""
    ending, listed = record.ending, occurrences(record)
    if not parse_time(ending.first_at) <= ended_at <= parse_time(ending.at) + _MAX_LAG_SECONDS:
        return False
    is_crowded = ending.count > len(listed)
    if ended_at <= parse_time(listed[0].at):
        return is_crowded
    created = pod.metadata.creation_timestamp
    lists_an_earlier_run = any(
        occurrence.pod_name == pod.metadata.name
        and (created.timestamp() if created else 0) <= parse_time(occurrence.at) < ended_at
        for occurrence in listed
    )
    return is_crowded or lists_an_earlier_run


def record_of(bundle: Bundle, pod: Pod, container: str, ended: Terminated) -> EndingRecord | None:
    """If records of several causes could hold the ending, there is no answer."""
    index = _index_of(bundle, pod.metadata.namespace or "default")
    if covering := _covering(index.by_pod.get((container, pod.metadata.name), []), pod, ended):
        return covering
    if ended.finished_at is None:
        return None
    alike = [
        record
        for record in index.by_workload.get((container, folded_workload(pod)), [])
        if record.ending.exit_code == ended.exit_code and _may_hold(record, pod, ended.finished_at.timestamp())
    ]
    return alike[0]._replace(covers_it=False, is_latest=False) if len(alike) == 1 else None
