"""Reads Kubernetes objects as people save them: lists or single objects, JSON or YAML, with or without logs between."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from podthaw.errors import UnusableInput, first_line
from podthaw.json_stream import JsonStream
from podthaw.recording.text import Content, as_text
from podthaw.recording.yaml_stream import YamlStream

_CHUNK = 1 << 18
# About what real objects come to in the 512 MiB that a recording may hold.
MAX_OBJECTS = 500_000
_MOST_BRACKETS = 12_000_000
_MOST_COMMAS = 30_000_000
# `kubectl cluster-info dump` prints each container's log between its lists:
#   ==== START logs for container app of pod shop/db-0 ====
#   the log, whose last line may have no newline==== END logs for container app of pod shop/db-0 ====
_LOG_START = "==== START logs for "
_DUMP_END = "Cluster info dumped to "  # the last line, from an older kubectl
_OBJECTS_START = re.compile(r'[\s\[-]*(?:\{\s*")?(?:apiVersion|kind|items)"?:')


class EndOfList(NamedTuple):
    """Marks that a document was a list, which can be empty."""

    kind: str | None = None  # of its items, where it says
    missing: str | None = None  # why it does not hold all of its items


def starts_with_objects(data: Content) -> bool:
    return bool(_OBJECTS_START.match(as_text(data).read(200)))


def _too_many(name: str) -> UnusableInput:
    return UnusableInput(f"{name} holds too many objects: save those of one node")


class _WithoutLogs:
    """A file's text in chunks. The lines of containers' logs are left empty, so that line numbers stay true."""

    def __init__(self, data: Content) -> None:
        self._data = data
        self.open_log: str | None = None  # the container whose log has begun and not ended

    def _outside_logs(self, chunk: str, before: str) -> Iterator[str]:
        """`before` is the text that precedes the chunk, which can begin in the middle of a very long line."""
        for line in io.StringIO(chunk):
            starts_a_line = before.endswith("\n")
            if self.open_log is not None:
                # Only this container's mark counts, since a log can quote another dump.
                whole = line if starts_a_line else before + line
                if whole.rstrip().endswith(f"==== END logs for {self.open_log} ===="):
                    self.open_log = None
                if line.endswith("\n"):
                    yield "\n"
            elif starts_a_line and line.startswith(_LOG_START):
                self.open_log = line.removeprefix(_LOG_START).rstrip().removesuffix(" ====")
                yield "\n"
            elif not (starts_a_line and line.startswith(_DUMP_END)):
                yield line
            before = line

    def __iter__(self) -> Iterator[str]:
        text, before = as_text(self._data), "\n"
        while chunk := text.read(_CHUNK) + text.readline(_CHUNK):
            if self.open_log is None and _LOG_START not in chunk and _DUMP_END not in chunk:
                yield chunk
            elif kept := "".join(self._outside_logs(chunk, before)):
                yield kept
            before = chunk


def _refuse_too_many_values(name: str, data: Content) -> None:
    brackets = commas = 0
    for chunk in _WithoutLogs(data):
        brackets += chunk.count("{") + chunk.count("[")
        commas += chunk.count(",")
        if brackets > _MOST_BRACKETS or commas > _MOST_COMMAS:
            raise _too_many(name)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None} if None in fields.values() else fields


def _list_or_object(fields: dict[str, Any]) -> object:
    kind, metadata = str(fields.get("kind") or ""), fields.get("metadata")
    if "items" not in fields and not kind.endswith("List"):
        return fields
    missing = None
    if isinstance(metadata, dict) and metadata.get("continue"):
        missing = "holds only one page of a longer list"
    elif "apiVersion" in fields and not kind:  # in YAML, kubectl prints a list's kind after its items
        missing = "is cut short in the middle of a list"
    return EndOfList(kind.removesuffix("List") or None, missing)


def _unnested(elements: Iterator[Any]) -> Iterator[Any]:
    """`jq -s .` puts whole lists into an array."""
    for element in elements:
        if isinstance(element, dict) and isinstance(element.get("items"), list):
            yield from element["items"]
            yield _list_or_object(element)
        else:
            yield element


def _from_json(stream: JsonStream) -> Iterator[Any]:
    while start := stream.peek():  # `jq '.items[]'` prints one object after another
        if start == "[":
            yield from _unnested(stream.elements())
            yield EndOfList()
        else:
            fields: dict[str, Any] = {}
            yield from stream.items(fields)
            yield _list_or_object(fields)


def _from_yaml_mapping(stream: YamlStream) -> Iterator[Any]:
    fields: dict[str, Any] = {}
    for key, start in stream.fields():
        if key in fields:  # `kubectl get -o yaml >> FILE` appends with no --- between
            yield _list_or_object(fields)
            fields = {}
            stream.next_object()
        if key == "items" and isinstance(start, yaml.SequenceStartEvent):
            fields[key] = []
            yield from stream.elements()
        elif (value := stream.value(start)) is not None:
            fields[key] = value
    yield _list_or_object(fields)


def _from_yaml(stream: YamlStream) -> Iterator[Any]:
    for start in stream.documents():
        if isinstance(start, yaml.SequenceStartEvent):
            yield from _unnested(stream.elements())
            yield EndOfList()
        elif isinstance(start, yaml.MappingStartEvent):
            yield from _from_yaml_mapping(stream)
        elif (scalar := stream.value(start)) is not None:
            yield scalar


def _objects(name: str, data: Content) -> Iterator[Any]:
    text = _WithoutLogs(data)
    try:
        if JsonStream(_WithoutLogs(data)).peek() in ("{", "["):
            yield from _from_json(JsonStream(text, _without_nulls))
        else:
            yield from _from_yaml(YamlStream(text))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UnusableInput(f"{name} is not valid JSON or YAML: {error.problem}{line}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UnusableInput(f"{name} is not valid JSON or YAML: {first_line(error)}") from error
    if text.open_log is not None:
        raise UnusableInput(f"{name} is cut short in the log of {text.open_log[:200]}")


def documents(name: str, data: Content) -> Iterator[Any]:
    """Each object of a file, one at a time, with a mark after the items of each list."""
    _refuse_too_many_values(name, data)
    for number, item in enumerate(_objects(name, data)):
        if number > MAX_OBJECTS:
            raise _too_many(name)
        yield item
