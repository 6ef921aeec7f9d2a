"""Encodes history reports as JSON for a recording, and as compressed parts that fit into API objects.

Decoding takes untrusted input, so it also checks that every time and number is in a range that the queries can handle.
"""

import base64
import zlib
from collections.abc import Iterable

import msgspec

from podthaw.history.model import FORMAT, NodeHistory, PodPast
from podthaw.json_input import JsonLimits

_PART_CHARACTERS = 700_000  # etcd takes 1.5 MB
LIMITS = JsonLimits(mebibytes=64, containers=1_000_000)  # a node answers with at most 10,000 pods and 40,000 steps
_END_OF_TIME = 1 << 35
_MAX_NUMBER = 1 << 64
_MAX_BUCKET = 1200  # of a distribution. _MAX_NUMBER falls into bucket 1,132


class UnreadableHistory(Exception):
    """Stored data that cannot be decoded. The message is a clause that says why."""


def encode_reports(reports: list[NodeHistory]) -> bytes:
    return b'{"format":%d,"reports":%b}' % (FORMAT, msgspec.json.encode(reports))


class _Envelope(msgspec.Struct):
    format: int
    reports: msgspec.Raw


def _numbers_in_range(values: Iterable[object]) -> bool:
    """JSON's numbers have no bounds, and arithmetic on a huge one fails."""
    for value in values:
        if isinstance(value, int | float):
            in_range = abs(value) < _MAX_NUMBER
        elif isinstance(value, msgspec.Struct):
            in_range = _numbers_in_range(msgspec.structs.astuple(value))
        elif isinstance(value, dict):
            in_range = _numbers_in_range(value.values())
        elif isinstance(value, list | tuple):
            in_range = _numbers_in_range(value)
        else:
            in_range = True
        if not in_range:
            return False
    return True


def _buckets_in_range(past: PodPast) -> bool:
    for distribution in past.distributions.values():
        for bucket, seconds in (*distribution.millicores.items(), *distribution.kib.items()):
            if not 0 <= bucket <= _MAX_BUCKET or seconds < 0:
                return False
    return True


def _times_in_range(report: NodeHistory) -> bool:
    times: list[int | None] = [time for span in (*report.recorded, *report.lost) for time in span]
    for past in report.pasts:
        times += past.run.started_at, past.run.created_at, past.run.ready_at
        for step in (step for series in past.steps.values() for step in series):
            if not (0 < step.at < step.until and step.seconds > 0):
                return False
            times += step.until, step.cpu_peak_at, step.memory_peak_at
        for mark in past.marks:
            if not 0 < mark.at <= mark.until:
                return False
            times.append(mark.until)
    return all(time is None or 0 <= time < _END_OF_TIME for time in times)


def decode_reports(data: bytes) -> list[NodeHistory]:
    if excess := LIMITS.excess(data):
        raise UnreadableHistory(excess)
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format != FORMAT:
            raise UnreadableHistory(f"it has format {envelope.format}, and this podthaw reads format {FORMAT}")
        reports = msgspec.json.decode(envelope.reports, type=list[NodeHistory])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UnreadableHistory(str(error)) from error
    if not all(map(_times_in_range, reports)):
        raise UnreadableHistory("it has a time that cannot be")
    if not (_numbers_in_range(reports) and all(_buckets_in_range(past) for report in reports for past in report.pasts)):
        raise UnreadableHistory("it has a number that is out of range")
    return reports


def report_to_parts(report: NodeHistory) -> list[str]:
    text = base64.b64encode(zlib.compress(encode_reports([report]), 3)).decode()
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)]


def report_from_parts(parts: list[str]) -> NodeHistory:
    try:
        compressed = base64.b64decode("".join(parts))
        [report] = decode_reports(zlib.decompressobj().decompress(compressed, LIMITS.max_bytes + 1))
    except (ValueError, zlib.error) as error:
        raise UnreadableHistory(str(error)) from error
    return report
