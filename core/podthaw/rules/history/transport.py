"""A node's answer as text that fits into API objects, and back."""

import base64
import zlib

import msgspec

from podthaw.rules.history.model import FORMAT, Report

_PART_CHARACTERS = 700_000  # etcd takes 1.5 MB
MOST_BYTES = 256 << 20


class Unreadable(Exception):
    pass


def encode(reports: list[Report]) -> bytes:
    return b'{"format":%d,"reports":%b}' % (FORMAT, msgspec.json.encode(reports))


class _Envelope(msgspec.Struct):
    format: int
    reports: msgspec.Raw


def decode(data: bytes) -> list[Report]:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.format != FORMAT:
            raise Unreadable(f"it has format {envelope.format}, and this podthaw reads format {FORMAT}")
        reports = msgspec.json.decode(envelope.reports, type=list[Report])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(str(error)) from error
    steps = (step for report in reports for past in report.pasts for series in past.steps.values() for step in series)
    marks = (mark for report in reports for past in report.pasts for mark in past.marks)
    if not all(0 < step.at < step.until < 1 << 35 and step.seconds > 0 for step in steps) or not all(
        0 < mark.at <= mark.until < 1 << 35 for mark in marks
    ):
        raise Unreadable("it has a time that cannot be")
    return reports


def to_parts(report: Report) -> list[str]:
    text = base64.b64encode(zlib.compress(encode([report]), 3)).decode()
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)]


def from_parts(parts: list[str]) -> Report:
    try:
        [report] = decode(zlib.decompressobj().decompress(base64.b64decode("".join(parts)), MOST_BYTES))
    except (ValueError, zlib.error) as error:
        raise Unreadable(str(error)) from error
    return report
