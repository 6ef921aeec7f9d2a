"""Prints tables, units and documents. All text that is printed passes through `printable` here."""

import json
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, NamedTuple

import click

from podthaw.api.kinds import Kind
from podthaw.api.record import Json, Record, parse_time, to_json
from podthaw.text import format_bytes, printable

UNKNOWN_CELL = "-"
_FIELD_INDENT = 16
_MIN_FIELD_WIDTH = 40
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


class LineKind(Enum):
    TEXT = auto()
    HEADING = auto()
    FIELD = auto()
    COMMAND = auto()  # a field that is one command
    EVIDENCE = auto()  # a quote, a stack, figures or a table's row, whose spacing counts
    NOTICE = auto()


class Line(NamedTuple):
    kind: LineKind
    text: str
    label: str = ""  # of a field


_collected: ContextVar[list[Line] | None] = ContextVar("collected", default=None)


@contextmanager
def collected_lines() -> Iterator[list[Line]]:
    """What would be printed goes into the list, for another layout of the same words."""
    lines: list[Line] = []
    token = _collected.set(lines)
    try:
        yield lines
    finally:
        _collected.reset(token)


def _is_collected(kind: LineKind, text: str, label: str = "") -> bool:
    if (lines := _collected.get()) is not None:
        lines.append(Line(kind, printable(text), label))
    return lines is not None


def cores(millicores: int | None) -> str:
    return UNKNOWN_CELL if millicores is None else f"{millicores}m"


def size(value: int | None) -> str:
    return UNKNOWN_CELL if value is None else format_bytes(value)


def share(part: int | None, whole: int | None) -> str:
    return UNKNOWN_CELL if part is None or not whole else f"{100 * part / whole:.0f}%"


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def format_age(stamp: str | None, now: float | None) -> str:
    return UNKNOWN_CELL if stamp is None or now is None else duration(now - parse_time(stamp))


def cell(value: object) -> str:
    return UNKNOWN_CELL if value is None or value == "" else printable(str(value))


def paint(text: str) -> str:
    colour = _COLOURS.get(text.partition(" ")[0])
    if colour and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        return click.style(text, fg=colour)
    return text


def _width(text: str) -> int:
    """In columns of a terminal."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def say(text: str = "", kind: LineKind = LineKind.TEXT) -> None:
    if not _is_collected(kind, text):
        click.echo(printable(text))


def _wrapped(text: str, width: int) -> list[str]:
    """Breaks at spaces, and never inside a `command`."""
    lines = [""]
    for word in re.findall(r"(?:`[^`]*`|\S)+", text):
        if lines[-1] and _width(lines[-1]) + 1 + _width(word) > width:
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return lines


def print_field(label: str, text: str, kind: LineKind = LineKind.FIELD) -> None:
    """On a terminal the text is wrapped. Into a pipe it stays one line, for grep."""
    if _is_collected(kind, text, label):
        return
    lines = [text]
    if sys.stdout.isatty():
        lines = _wrapped(printable(text), max(_MIN_FIELD_WIDTH, shutil.get_terminal_size().columns - _FIELD_INDENT))
    say(f"  {label}:".ljust(_FIELD_INDENT) + lines[0])
    for line in lines[1:]:
        say(" " * _FIELD_INDENT + line)


def print_verdict(label: str, verdict: str, reason: str) -> None:
    # The verdict is coloured, so it bypasses `printable`, and must not carry a control character.
    verdict = verdict if verdict.isalpha() else "?"
    if not _is_collected(LineKind.FIELD, f"{verdict}. {reason}", label):
        click.echo(f"  {label}: {paint(verdict)}. {printable(reason)}")


def notify(*notices: str) -> None:
    for notice in notices:
        if not _is_collected(LineKind.NOTICE, notice):
            click.echo(printable(notice), err=True)


def print_table(header: Row, rows: Iterable[Row], indent: str = "") -> None:
    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        if _is_collected(LineKind.EVIDENCE, "  ".join(map(str.ljust, line, widths)).rstrip()):
            continue
        padded = (paint(text) + " " * (width - _width(text)) for text, width in zip(line, widths, strict=True))
        click.echo(indent + "  ".join(padded).rstrip())


def _yaml_dumper() -> Callable[[object], str]:
    import yaml  # slow to import, and other output does without

    base: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)

    class Dumper(base):  # type: ignore[misc]
        def ignore_aliases(self, data: object) -> bool:
            return True

        def represent_data(self, data: object) -> Any:
            if isinstance(data, str):  # or an enum of ours, which PyYAML would refuse
                # A file name's stray byte is a lone surrogate, which YAML cannot hold. It is written as an escape.
                return yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, data.encode(errors="backslashreplace").decode())
            return super().represent_data(data)

    return lambda value: yaml.dump(value, Dumper=Dumper, sort_keys=False)


def as_yaml(document: Json) -> str:
    """A list is dumped one item at a time, since PyYAML first builds a graph that is many times the size of the data."""
    dump = _yaml_dumper()
    parts = []
    for key, value in document.items():
        if key == "items" and value and isinstance(value, list):
            parts.append("items:\n")
            parts.extend(dump([item]) for item in value)
        else:
            parts.append(dump({key: value}))
    return "".join(parts) or dump({})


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
