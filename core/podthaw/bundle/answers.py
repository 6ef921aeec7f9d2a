"""What a cluster answered while `why` was asked, as a recording keeps it in answers.json.

Saved objects cannot say that something did not exist, or that a list was whole or forbidden. These answers can, so the
analyzers take the same path on a replay as they did live. A query that nobody made then has no answer, and is Unread.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from podthaw.api.evidence import Quote
from podthaw.api.kinds import POD
from podthaw.api.record import Json, Record, format_time, parse_time
from podthaw.api.stuck import StuckPod
from podthaw.api.usage import NodeStatus, NodeUsage, PodSnapshot, PodUsage, UsageStatus
from podthaw.bundle.model import (
    Get,
    GetNodeUsage,
    ListAll,
    ListEvents,
    ListEventsWithReason,
    ListNodeUsages,
    ListPlugins,
    ListRemaining,
    ListSnapshots,
    Query,
    ReadLog,
)
from podthaw.bundle.snapshots import checked_snapshot
from podthaw.kube.objects import ApiObject, Event
from podthaw.kube.pods import Pod
from podthaw.kube.records import RECORDS
from podthaw.masking import clip_before_masking, mask
from podthaw.reading import Reading, Unread

ANSWERS_FILE = "answers.json"
_TIME_ENDINGS = ("At", "Until", "Since", "Time", "Timestamp")
_FREE_TEXT = ("message", "summary", "nextStep", "detail", "byHand", "forceDeleteReason", "problem", "seen", "why")
_FREE_KEYS = ("labels", "annotations", "matchLabels", "selector", "nodeSelector", "template", "parameters")
_VALUE_TYPES: dict[str, Any] = {
    ListEvents.__name__: list[Event],
    ListEventsWithReason.__name__: list[Event],
    ReadLog.__name__: list[Quote],
    ListPlugins.__name__: list[Pod],
    ListRemaining.__name__: list[ApiObject],
    ListSnapshots.__name__: list[PodSnapshot],
    GetNodeUsage.__name__: NodeStatus | None,
    ListNodeUsages.__name__: dict[str, NodeStatus],
}


class QueryKey(msgspec.Struct, frozen=True, omit_defaults=True):
    """A Query as plain fields."""

    query: str
    kind: str | None = None
    namespace: str | None = None
    name: str | None = None
    selector: str | None = None
    node: str | None = None
    detail: str | None = None


def key_of(query: Query[Any]) -> QueryKey:
    name = type(query).__name__
    match query:
        case Get():
            return QueryKey(name, query.kind.name, query.namespace, query.name)
        case ListAll():
            selector = ",".join(sorted(map(str, query.selector.terms)))
            return QueryKey(name, query.kind.name, query.namespace, selector=selector or None, node=query.node)
        case ListEvents(subject):
            return QueryKey(name, subject.kind, subject.namespace, subject.name, detail=subject.uid)
        case ListEventsWithReason() | ListSnapshots():
            return QueryKey(name, namespace=query.namespace, detail=query.reason)
        case ReadLog():
            part = (
                f"{query.container} {'previous' if query.previous else 'last'} {'head' if query.from_start else 'tail'}"
            )
            return QueryKey(name, POD.name, query.namespace, query.pod, detail=part)
        case ListPlugins() | GetNodeUsage():
            return QueryKey(name, node=query.node)
        case ListRemaining():
            return QueryKey(name, namespace=query.namespace, detail=f"{query.resource}.{query.group}")
        case ListNodeUsages():
            return QueryKey(name, detail="sick" if query.only_sick else None)
    raise TypeError(query)


class StoredAnswer(Record):
    key: QueryKey
    value: Any = None
    unread: Unread | None = None

    @classmethod
    def of(cls, key: QueryKey, reading: Reading[Any]) -> "StoredAnswer":
        return cls(key, unread=reading) if isinstance(reading, Unread) else cls(key, reading)

    @property
    def reading(self) -> Reading[Any]:
        return self.value if self.unread is None else self.unread


class Cut(Record):
    """The part of a cluster that a recording is about. A field that is None rules nothing out."""

    namespace: str | None = None
    kind: str | None = None
    name: str | None = None
    node: str | None = None

    def __str__(self) -> str:
        what = f"{(self.kind or '').lower()}/{self.name} -n {self.namespace}"
        if self.name is None:
            what = f"the namespace {self.namespace}"
        return f"{what} on {self.node}" if self.node else what


class Answers(Record):
    cut: Cut
    at: float | None = None
    is_time_estimated: bool = False
    is_from_saved: bool = False  # they were read from saved files, whose lists can be partial
    is_team: bool = False
    home: str | None = None
    pods: list[Pod] | None = None  # those within the cut
    stuck: list[StuckPod] = []
    flagged: dict[str, UsageStatus] = {}  # by the pod's UID
    usages: list[PodUsage] = []
    nodes: list[NodeUsage] = []
    answers: list[StoredAnswer] = []
    missing: list[str] = []  # what `why` found live, or could not read, and a replay would pass over
    notices: list[str] = []

    def __post_init__(self) -> None:
        if self.at is not None and abs(parse_time(format_time(self.at)) - self.at) > 1:
            raise ValueError("its time is out of range")


def map_strings(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of a JSON value. `change` takes each string's nearest key, and the string."""
    if isinstance(value, dict):
        return {name: map_strings(inner, change, key if key in _FREE_KEYS else name) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(inner, change, key) for inner in value]
    return change(key, value) if isinstance(value, str) else value


def _checked(key: str, text: str) -> str:
    if text and (key in ("at", "since") or key.endswith(_TIME_ENDINGS)):
        parse_time(text)
    return mask(clip_before_masking(text)) if key in _FREE_TEXT else text


def _typed(answer: StoredAnswer) -> StoredAnswer:
    key = answer.key
    if answer.unread is not None:
        return answer
    if key.query in _VALUE_TYPES:
        value = msgspec.convert(answer.value, _VALUE_TYPES[key.query])
    elif key.query in (Get.__name__, ListAll.__name__) and (key.kind == POD.name or key.kind in RECORDS):
        record: Any = Pod if key.kind == POD.name else RECORDS[key.kind or ""]
        value = msgspec.convert(answer.value, record | None if key.query == Get.__name__ else list[record])
        for found in value if isinstance(value, list) else [value]:
            if isinstance(found, ApiObject):
                found.kind = found.KIND.name
    else:  # from a later release
        return StoredAnswer(key, unread=Unread(key.query, "this podthaw cannot read it"))
    if key.query == ListSnapshots.__name__:
        value = list(map(checked_snapshot, value))
    return StoredAnswer(key, value)


def answers_of(document: Json) -> Answers:
    """The file is anybody's input. Raises a ValueError or a DecodeError if it cannot be used."""
    answers = msgspec.convert(map_strings(document, _checked), Answers)
    answers.answers = list(map(_typed, answers.answers))
    return answers
