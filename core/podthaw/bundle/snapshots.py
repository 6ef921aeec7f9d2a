"""Checks PodSnapshots, NodeUsages and saved PodUsages on their way into a Bundle, so that an analyzer can trust their times, counts and sizes.

One from a saved file is anybody's input: a field can be absent, huge or hostile.
"""

from typing import Any, TypeVar

import msgspec

from podthaw.api.ending import Ending
from podthaw.api.record import Json, format_time, parse_time
from podthaw.api.usage import NodeStatus, NodeUsage, PodSnapshot, PodUsage, SnapshotReason
from podthaw.masking import clip_before_masking, mask
from podthaw.text import as_text, clip, printable

RecordT = TypeVar("RecordT", PodSnapshot, PodUsage, NodeUsage)

_MAX_TEXT = 320  # a workload's kind and name
_MAX_MESSAGE = 1000
_MAX_ITEMS = 64
_MAX_NUMBER = 1 << 62
_FREE_TEXT = ("message", "waitsFor", "request", "seen", "summary", "nextStep", "text", "byHand")
_TIMES = ("at", "firstAt", "startedAt", "sampledAt", "validUntil", "lastTransitionTime", "reportedAt")


def _checked_time(text: str) -> str:
    try:
        return format_time(parse_time(text))
    except (ValueError, OverflowError):
        raise msgspec.ValidationError(f"{clip(printable(text), 40)} is not a time") from None


def _bounded(value: Any, key: str = "") -> Any:
    """Of what a record has encoded, so the keys are podthaw's own."""
    if isinstance(value, dict):
        return {name: _bounded(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_bounded(inner) for inner in (value[-_MAX_ITEMS:] if key == "recent" else value[:_MAX_ITEMS])]
    if isinstance(value, str):
        if key in _TIMES:
            return _checked_time(value)
        if key in _FREE_TEXT:
            return clip(printable(mask(clip_before_masking(value), _MAX_MESSAGE)), _MAX_MESSAGE)
        return clip(as_text(value[: _MAX_TEXT + 1]), _MAX_TEXT)
    if type(value) is int:
        return max(-_MAX_NUMBER, min(value, _MAX_NUMBER))
    return value


def _make_consistent(ending: Ending) -> None:
    ending.at = _checked_time(ending.at)
    ending.first_at = min(_checked_time(ending.first_at), ending.at)
    for occurrence in ending.recent:
        occurrence.at = _checked_time(occurrence.at)
    ending.recent.sort(key=lambda occurrence: occurrence.at)
    ending.count = max(ending.count, len(ending.recent), 1)


def checked_snapshot(snapshot: PodSnapshot) -> PodSnapshot:
    """Works in place. Raises ValidationError for a time that is none, and for the reason Ended with no ending."""
    status = snapshot.status
    if status.ending:
        _make_consistent(status.ending)
    elif snapshot.spec.reason == SnapshotReason.ENDED:
        raise msgspec.ValidationError("it has no status.ending")
    if status.sampled_at is not None:
        status.sampled_at = _checked_time(status.sampled_at)
    return snapshot


def checked_node_status(status: NodeStatus) -> NodeStatus:
    """Raises ValidationError for a time that is none."""
    times = [status.sampled_at, status.valid_until, status.sidecar.reported_at if status.sidecar else None]
    for finding in status.findings:
        times += [finding.since, finding.ended_at, *(quote.at for quote in finding.quotes)]
    for time in times:
        if time is not None:
            _checked_time(time)
    return status


def _saved(document: Json, record: type[RecordT]) -> RecordT:
    return msgspec.convert(_bounded(msgspec.to_builtins(msgspec.convert(document, record, strict=False))), record)


def saved_usage(document: Json) -> PodUsage:
    """Raises ValidationError for one that cannot be used."""
    return _saved(document | {"diagnosis": None}, PodUsage)


def saved_node_usage(document: Json) -> NodeUsage:
    """Raises ValidationError for one that cannot be used."""
    usage = _saved(document, NodeUsage)
    checked_node_status(usage.status)
    return usage


def saved_snapshot(document: Json) -> PodSnapshot:
    """Raises ValidationError for one that cannot be used."""
    status = document.get("status")
    if isinstance(status, dict) and isinstance(ending := status.get("ending"), dict):
        document = document | {"status": status | {"ending": {"count": 1, "firstAt": ending.get("at")} | ending}}
    return checked_snapshot(_saved(document, PodSnapshot))
