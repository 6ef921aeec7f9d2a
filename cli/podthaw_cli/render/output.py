"""MERGED"""

import json
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from io import StringIO

import click
import yaml

from podthaw.api.kinds import Kind
from podthaw.api.record import Json, Record, parse_time, to_json
from podthaw.text import amount, printable

# MERGED: Writes a document as YAML by feeding the emitter directly. `yaml.dump` first builds a graph of every value.

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_RESOLVER = yaml.resolver.Resolver()
_MAPPING = yaml.MappingStartEvent(None, None, True, flow_style=False), yaml.MappingEndEvent()
_SEQUENCE = yaml.SequenceStartEvent(None, None, True, flow_style=False), yaml.SequenceEndEvent()


def _encodable(text: str) -> str:
    """Python holds a file name's stray byte as a lone surrogate, which YAML cannot. It is written as an escape."""
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=4096, typed=True)
def _scalar(value: str | int | None) -> yaml.ScalarEvent:
    if not isinstance(value, str):
        return yaml.ScalarEvent(None, None, (True, False), str(value) if type(value) is int else json.dumps(value))
    reads_as_text = _RESOLVER.resolve(yaml.ScalarNode, value, (True, False)) == _RESOLVER.DEFAULT_SCALAR_TAG  # type: ignore[no-untyped-call]
    return yaml.ScalarEvent(None, None, (reads_as_text, True), _encodable(value))


def _emit(value: object, emit: Callable[[yaml.Event], None]) -> None:
    if isinstance(value, dict):
        emit(_MAPPING[0])
        for key, item in value.items():
            emit(_scalar(key))
            _emit(item, emit)
        emit(_MAPPING[1])
    elif isinstance(value, list | tuple):
        emit(_SEQUENCE[0])
        for item in value:
            _emit(item, emit)
        emit(_SEQUENCE[1])
    else:
        emit(_scalar(value))


def as_yaml(document: object) -> str:
    text = StringIO()
    emit = _DUMPER(text).emit
    emit(yaml.StreamStartEvent())
    emit(yaml.DocumentStartEvent())
    _emit(document, emit)
    emit(yaml.DocumentEndEvent())
    emit(yaml.StreamEndEvent())
    return text.getvalue()


# MERGED: Tables, units and documents. Everything that is printed passes through `printable` here.

UNKNOWN = "-"
_COLOURS = {
    "Sustained": "red",
    "Spike": "yellow",
    "Unsafe": "red",
    "Safe": "green",
    "Frozen": "cyan",
    "Stalled": "red",
    "stale": "magenta",
    "behind": "magenta",
    "Degraded": "red",
    "Healthy": "green",
}

Row = Sequence[object]


def cores(millicores: int | None) -> str:
    return UNKNOWN if millicores is None else f"{millicores}m"


def size(value: int | None) -> str:
    return UNKNOWN if value is None else amount(value)


def share(part: int | None, whole: int | None) -> str:
    return UNKNOWN if part is None or not whole else f"{100 * part / whole:.0f}%"


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def age(stamp: str | None, now: float | None) -> str:
    return UNKNOWN if stamp is None or now is None else duration(now - parse_time(stamp))


def cell(value: object) -> str:
    return UNKNOWN if value is None or value == "" else printable(str(value))


def paint(text: str) -> str:
    colour = _COLOURS.get(text.partition(" ")[0])
    return click.style(text, fg=colour) if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def notify(*notices: str) -> None:
    for notice in notices:
        click.echo(printable(notice), err=True)


def print_table(header: Row, rows: Iterable[Row], indent: str = "") -> None:
    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (paint(text) + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True))
        click.echo(indent + "  ".join(padded).rstrip())


def print_document(document: Json, output: str) -> None:
    if output == "yaml":
        click.echo(as_yaml(document), nl=False)
    else:
        click.echo(json.dumps(document, indent=2))


def as_document(kind: Kind, record: Record) -> Json:
    document = {"apiVersion": kind.api_version, "kind": kind.name, **to_json(record)}
    return document | {"status": document.get("status", {})}


def print_items(kind: Kind, records: Iterable[Record], output: str) -> None:
    print_document({"items": [as_document(kind, record) for record in records]}, output)
