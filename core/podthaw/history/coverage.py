"""Finds the holes in the history: where and when a pod can have run unseen.

Two things are compared. Each node's answer says when the node was watched. Placements say where pods were, and come from
the operator's record, the pods' own objects and the kubelets' Events. A time in which a node was not watched is a hole
if a pod was there, or if nobody can say whether one was. The time before a node's history began is a hole only if a pod
is known to have been there, since otherwise no new cluster and no new node could pass `check`.

A node's history is deleted with the node, so only the operator can say that there was one. It records which nodes had
pods of which namespace, and when, in a ConfigMap. It answers a HistoryRequest with the part that the request may see.

Times are Unix seconds.
"""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from podthaw.history.codec import UnreadableHistory
from podthaw.history.model import NodeHistory

PLACEMENT_RETENTION_SECONDS = 15 * 86400  # a day longer than a node's history
_MAX_CHARACTERS = 700_000  # a ConfigMap takes 1 MiB
_MAX_DECODED_BYTES = 64 << 20

_HARMLESS_SECONDS = 3  # no pod starts, runs and is removed in less
_NODE_LIFE_SECONDS = 600  # during a longer outage of the operator, a node can join, run pods and be deleted


class Placement(Struct, array_like=True, frozen=True):
    """One pod on a node or, without a name, all of a namespace's pods there."""

    node: str
    namespace: str
    at: int
    until: int | None = None  # None while it lasts
    name: str | None = None
    workload: str | None = None

    def overlaps(self, since: float, until: float) -> bool:
        return self.at <= until and (self.until is None or self.until >= since)


class Leak(Struct, array_like=True, frozen=True):
    """Processes that have outlived their pod."""

    pod_uid: str
    node: str | None
    namespace: str | None  # None if nobody saw the pod
    processes: int


class Placements(Struct, omit_defaults=True):
    """The operator's record of where pods ran."""

    began_at: int  # when the record was begun, which is when podthaw was installed
    items: list[Placement] = []
    deleted_nodes: dict[str, int] = {}  # when the operator noticed, by node
    outages: list[tuple[int, int]] = []  # spans in which no operator ran, or whose placements were dropped
    saved_at: int = 0
    # Only in an answer:
    namespace_created_at: int = 0
    leaks: list[Leak] = []


def visible_placements(record: Placements, namespace: str | None, since: int) -> Placements:
    """The part of the record that a request about one namespace may see. None stands for all namespaces."""
    items = [
        replace(item, at=max(item.at, since))
        for item in record.items
        if namespace in (None, item.namespace) and (item.until is None or item.until >= since)
    ]
    nodes = {item.node for item in items}

    def may_be_theirs(leak: Leak) -> bool:
        return namespace in (None, leak.namespace) or (leak.namespace is None and leak.node in nodes)

    return replace(
        record,
        items=items,
        deleted_nodes={node: at for node, at in record.deleted_nodes.items() if node in nodes},
        leaks=[leak for leak in record.leaks if may_be_theirs(leak)],
    )


def _without_the_oldest(record: Placements) -> Placements:
    """Drops the oldest quarter. That time becomes an outage, so that it does not read as a time without pods."""
    by_end = sorted(record.items, key=lambda item: item.until or record.saved_at)
    quarter = len(by_end) // 4 + 1
    dropped, remaining = by_end[:quarter], by_end[quarter:]
    outage = min(item.at for item in dropped), dropped[-1].until or record.saved_at
    return visible_placements(replace(record, items=remaining, outages=[*record.outages, outage]), None, 0)


def encode_placements(record: Placements) -> str:
    """Drops the oldest placements until the text fits into one API object."""
    while True:
        text = base64.b64encode(zlib.compress(msgspec.json.encode(record))).decode()
        if len(text) <= _MAX_CHARACTERS or not record.items:
            return text
        record = _without_the_oldest(record)


def decode_placements(text: str) -> Placements:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_DECODED_BYTES)
        return msgspec.json.decode(data, type=Placements)
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise UnreadableHistory(str(error)) from error


class HoleCause(Enum):
    GONE = auto()  # the node was deleted
    NO_SIDECAR = auto()
    SILENT = auto()
    NO_HISTORY = auto()  # the sidecar answered, but not from its store
    TRUNCATED = auto()
    DAMAGED = auto()
    NODES_UNKNOWN = auto()  # the operator did not say which nodes there were
    GAP = auto()
    LATE_START = auto()


@dataclass
class Hole:
    cause: HoleCause
    node: str | None  # None where the user cannot learn it
    at: int
    until: int
    pods: list[Placement] = field(default_factory=list)  # those that are known to have been there
    perhaps_others: bool = True  # False if `pods` is known to be complete
    reason: str | None = None  # what the sidecar or the operator's record gives
    deleted_at: int | None = None

    @property
    def is_missing_node(self) -> bool:
        """True if the node's history itself is missing, and not only a time in which the node was not watched."""
        return self.cause not in (HoleCause.GAP, HoleCause.LATE_START)

    def may_hide(self, namespace: str | None, workload: str | None = None) -> bool:
        return self.perhaps_others or any(
            pod.namespace == namespace and _may_belong(pod, workload) for pod in self.pods
        )


def _may_belong(pod: Placement, workload: str | None) -> bool:
    if workload is None or pod.workload is None:
        return True
    kind, _, name = workload.partition("/")
    return pod.workload == workload or (kind == "CronJob" and pod.workload.startswith(f"Job/{name}-"))


def _gaps(report: NodeHistory, since: float, until: float) -> list[tuple[int, int]]:
    """The times in which the node was not watched, between the start of its history and its last second."""
    between = ((earlier[1], later[0]) for earlier, later in pairwise(sorted(report.recorded)))
    return [(at, end) for at, end in between if min(end, until) - max(at, since) > _HARMLESS_SECONDS]


def history_begins_at(report: NodeHistory) -> int | None:
    return min((span[0] for span in report.recorded), default=None)


@dataclass
class Coverage:
    reports: list[NodeHistory] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)  # the nodes that did not answer
    more_silent: int | None = 0  # how many more, whose names the user may not learn. None if that is unknown
    placed: list[Placement] = field(default_factory=list)  # the pods in scope, from every source
    record: Placements | None = None  # the operator's answer
    record_is_missing: bool = False  # it was asked for, and did not come
    recorded_from: dict[str, int] = field(default_factory=dict)  # by node, where a recording lacks older history

    def holes(self, since: float, until: float) -> list[Hole]:
        start = max(int(since), self.record.namespace_created_at if self.record else 0)
        end = int(until)
        by_node: defaultdict[str | None, list[Placement]] = defaultdict(list)
        for pod in self.placed:
            if pod.overlaps(start, end):
                by_node[pod.node].append(pod)
        found = [*self._unanswered(by_node, start, end)]
        for report in self.reports:
            found += self._in_report(report, by_node[report.node], start, end)
        found += self._outages(start, end)
        return [hole for hole in found if hole.pods or hole.perhaps_others]

    def _hole(self, cause: HoleCause, node: str | None, at: int, until: int, pods: list[Placement]) -> Hole:
        record = self.record
        is_recorded = (
            record is not None
            and record.began_at <= at
            and not any(first < until and last > at for first, last in record.outages)
        )
        return Hole(
            cause, node, at, until, [pod for pod in pods if pod.overlaps(at, until)], perhaps_others=not is_recorded
        )

    def _unanswered(self, by_node: dict[str | None, list[Placement]], start: int, end: int) -> Iterator[Hole]:
        deleted = self.record.deleted_nodes if self.record else {}
        answered = {report.node for report in self.reports}
        for node in sorted({*filter(None, by_node), *self.silent} - answered):
            pods = by_node.get(node, [])
            if node in deleted:
                yield Hole(HoleCause.GONE, node, start, end, pods, perhaps_others=False, deleted_at=deleted[node])
            elif node in self.silent or self.more_silent != 0:
                yield self._hole(HoleCause.SILENT, node, start, end, pods)
            else:
                yield Hole(HoleCause.NO_SIDECAR, node, start, end, pods, perhaps_others=False)
        if self.more_silent != 0:
            yield self._hole(HoleCause.SILENT, None, start, end, [])

    def _in_report(self, report: NodeHistory, pods: list[Placement], start: int, end: int) -> Iterator[Hole]:
        node = report.node
        if report.problem:
            hole = self._hole(HoleCause.NO_HISTORY, node, start, end, pods)
            hole.reason = report.problem
            yield hole
            return
        if report.truncated:
            yield Hole(HoleCause.TRUNCATED, node, start, end)
        lost = [(max(at, start), min(until, end)) for at, until in report.lost if at <= end and until > start]
        for at, until in lost:
            yield self._hole(HoleCause.DAMAGED, node, at, until, pods)
        for at, until in _gaps(report, start, end):
            yield self._hole(HoleCause.GAP, node, at, until, pods)
        begin = min(history_begins_at(report) or end, end)
        if (first := self.recorded_from.get(node, 0)) > start:
            yield Hole(HoleCause.LATE_START, node, start, min(first, end))
        elif begin - start > _HARMLESS_SECONDS and not any(at == start for at, _ in lost):
            earlier = [pod for pod in pods if pod.at < begin - _HARMLESS_SECONDS]
            yield Hole(HoleCause.LATE_START, node, start, begin, earlier, perhaps_others=False)

    def _outages(self, start: int, end: int) -> Iterator[Hole]:
        if self.record_is_missing:
            yield Hole(HoleCause.NODES_UNKNOWN, None, start, end, reason="did not answer")
        if self.record is None:
            return
        for at, until in self.record.outages:
            if min(until, end) - max(at, start) > _NODE_LIFE_SECONDS:
                yield Hole(HoleCause.NODES_UNKNOWN, None, max(at, start), min(until, end))
