"""Tables, units and documents. Everything that is printed passes through `printable` here."""

import json
import os
import sys
import unicodedata
from collections.abc import Iterable, Sequence

import click

from podthaw.api.kinds import Kind
from podthaw.api.record import Json, Record, parse_time, to_json
from podthaw.rules.text import amount, printable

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
        from podthaw_cli.render.yaml_text import as_yaml

        click.echo(as_yaml(document), nl=False)
    else:
        click.echo(json.dumps(document, indent=2))


def as_document(kind: Kind, record: Record) -> Json:
    document = {"apiVersion": kind.api_version, "kind": kind.name, **to_json(record)}
    return document | {"status": document.get("status", {})}


def print_items(kind: Kind, records: Iterable[Record], output: str) -> None:
    print_document({"items": [as_document(kind, record) for record in records]}, output)
