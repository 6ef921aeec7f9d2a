"""The bad endings in a span of time: one series for each workload, container and cause.

Two sources know them. A PodSnapshot outlives its node, has the details of its latest ending, and counts all of them, but
lists only the last few. The history has a mark for each, without details, and goes with its node.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.ending import Ending, Occurrence
from podthaw.api.kinds import NAMESPACES
from podthaw.api.record import Identity, format_time, parse_time
from podthaw.api.usage import PodSnapshot, SnapshotReason, SnapshotSpec, UsageStatus
from podthaw.bundle.model import Subject
from podthaw.explain.endings.brief import gravity
from podthaw.explain.endings.records import EndingRecord, occurrences
from podthaw.explain.past.focus import Focus, NodePasts, has_many_workloads, owner_named, owner_of_run
from podthaw.history.endings import key_of
from podthaw.history.model import ENDED_MARK, HistoryMark, PodRun


class Series(NamedTuple):
    owner: Subject
    record: EndingRecord  # with the details of one ending, as a rule the latest
    listed: list[Occurrence]  # those in the span and in focus that are known one by one, the oldest first
    times: int  # in the span and in focus
    is_at_least: bool  # the record also counts endings whose time or pod is not known
    first_at: float
    stored: EndingRecord | None  # None if only the history knows them

    @property
    def subject(self) -> Subject:
        return Subject(NAMESPACES.name, self.owner.namespace or "") if has_many_workloads(self.owner) else self.owner

    @property
    def last_at(self) -> float:
        return parse_time(self.listed[-1].at)

    @property
    def pod_names(self) -> list[str]:
        """The latest first."""
        return list(dict.fromkeys(occurrence.pod_name for occurrence in reversed(self.listed)))


def _record_of_mark(mark: HistoryMark, run: PodRun, node: str) -> EndingRecord:
    at = format_time(mark.at)
    ending = Ending(mark.container or "", at, mark.reason, 1, at, mark.detail, mark.message, mark.is_likely)
    ending.exit_code = mark.exit_code
    ending.signal = mark.signal
    owner = owner_of_run(run)
    workload = f"{owner.kind}/{owner.name}"
    spec = SnapshotSpec(run.namespace or "", run.name, run.uid, node, SnapshotReason.ENDED, workload)
    return EndingRecord(PodSnapshot(Identity(""), spec, UsageStatus(at, ending=ending)), ending)


def _owner_of(record: EndingRecord) -> Subject:
    spec = record.snapshot.spec
    return owner_named(spec.namespace, spec.workload, spec.pod_name)


def _key_of(record: EndingRecord) -> str:
    """A mark does not have the sender, so records that differ only in that have one key here."""
    return key_of(record.snapshot.spec, replace(record.ending, sender=None))


def _nearest(stored: list[EndingRecord], marked: EndingRecord) -> int:
    """Which of the records of several senders holds the mark's ending."""

    def distance(index: int) -> tuple[bool, float]:
        pod, at = marked.snapshot.spec.pod_name, parse_time(marked.ending.at)
        return min((one.pod_name != pod, abs(parse_time(one.at) - at)) for one in occurrences(stored[index]))

    return min(range(len(stored)), key=distance)


def _each_once(*sources: list[Occurrence]) -> list[Occurrence]:
    """The sources have different clocks and IDs. So each pod's endings are taken from the source that knows the most."""
    fullest: dict[str, list[Occurrence]] = {}
    for source in sources:
        by_pod = defaultdict(list)
        for occurrence in source:
            by_pod[occurrence.pod_name].append(occurrence)
        fullest |= {pod: own for pod, own in by_pod.items() if len(own) > len(fullest.get(pod, ()))}
    return sorted((occurrence for own in fullest.values() for occurrence in own), key=lambda one: one.at)


def _series(stored: EndingRecord | None, marked: list[EndingRecord], focus: Focus, since: str) -> Series | None:
    owner = _owner_of(stored or marked[0])

    def counts(occurrence: Occurrence) -> bool:
        return occurrence.at >= since and focus.has(owner, occurrence.pod_name, occurrence.node_name)

    own = occurrences(stored) if stored else []
    marked = [record for record in marked if counts(occurrences(record)[0])]
    listed = _each_once(list(filter(counts, own)), [occurrences(record)[0] for record in marked])
    if not listed:
        return None
    times, first_at, is_at_least = len(listed), listed[0].at, False
    if stored and stored.ending.count > len(own):
        if stored.ending.first_at >= since and focus.has_all_of(owner):
            times, first_at = max(times, stored.ending.count), min(first_at, stored.ending.first_at)
        else:
            is_at_least = own[0].at >= since
    # A stored record's details are of its latest ending, which may be another pod's.
    if stored and (counts(own[-1]) or not marked):
        record = stored._replace(is_latest=counts(own[-1]))
    else:
        record = max(marked, key=lambda record: record.ending.at)
    return Series(owner, record, listed, times, is_at_least, parse_time(first_at), stored)


def series_in(records: list[EndingRecord], pasts: NodePasts, focus: Focus, since: float) -> list[Series]:
    """The latest first."""
    marked: dict[str, list[EndingRecord]] = defaultdict(list)
    for node, past in pasts:
        for record in (_record_of_mark(mark, past.run, node) for mark in past.marks if mark.type == ENDED_MARK):
            marked[_key_of(record)].append(record)
    marked_pods = {(own.snapshot.spec.namespace, own.snapshot.spec.pod_name) for one in marked.values() for own in one}
    stored: dict[str, list[EndingRecord]] = defaultdict(list)
    for record in records:
        pods = {(record.snapshot.spec.namespace, occurrence.pod_name) for occurrence in occurrences(record)}
        if not (has_many_workloads(_owner_of(record)) and pods <= marked_pods):  # the marks tell those apart
            stored[_key_of(record)].append(record)
    start = format_time(since)
    found = [_series(None, own, focus, start) for key, own in marked.items() if key not in stored]
    for key, alike in stored.items():
        shares: list[list[EndingRecord]] = [[] for _ in alike]
        for record in marked.get(key, ()):
            shares[_nearest(alike, record) if len(alike) > 1 else 0].append(record)
        found += [_series(record, share, focus, start) for record, share in zip(alike, shares, strict=True)]
    return sorted(filter(None, found), key=lambda series: -series.last_at)


def gravest_first(series: list[Series]) -> list[Series]:
    """The most frequent of each way to end, then the second of each, and so on: no flood of one kind hides another."""
    seen: Counter[str] = Counter()
    ranked = []
    for one in sorted(series, key=lambda one: -one.times):
        by = one.record.ending.by
        ranked.append(((seen[by], gravity(by)), one))
        seen[by] += 1
    return [one for _, one in sorted(ranked, key=lambda pair: pair[0])]
