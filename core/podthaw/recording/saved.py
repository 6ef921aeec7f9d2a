"""Reads Kubernetes objects as people save them: a List or one object, JSON or YAML, in any Unicode encoding."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml

from podthaw.errors import UnusableInput, first_line
from podthaw.json_stream import JsonStream
from podthaw.recording.yaml_stream import YamlStream

T = TypeVar("T")

_CHUNK = 1 << 18
# About what real objects come to in the 512 MiB that a recording may hold.
_MOST_OBJECTS = 500_000
_MOST_BRACKETS = 12_000_000
_MOST_COMMAS = 30_000_000


class EndOfList(NamedTuple):
    """Marks that a document was a list, which can be empty."""

    kind: str | None = None  # of its items, where it says


class Saved(NamedTuple):
    items: list[Any]
    is_list: bool


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None} if None in fields.values() else fields


def _list_or_object(fields: dict[str, Any]) -> object:
    kind = str(fields.get("kind") or "")
    return EndOfList(kind.removesuffix("List") or None) if "items" in fields or kind.endswith("List") else fields


def _from_json(stream: JsonStream) -> Iterator[Any]:
    while start := stream.peek():  # `jq '.items[]'` prints one object after another
        fields: dict[str, Any] = {}
        yield from stream.elements() if start == "[" else stream.items(fields)
        yield EndOfList() if start == "[" else _list_or_object(fields)


def _from_yaml(stream: YamlStream) -> Iterator[Any]:
    for start in stream.documents():
        fields: dict[str, Any] = {}
        if isinstance(start, yaml.SequenceStartEvent):
            yield from stream.elements()
            yield EndOfList()
        elif isinstance(start, yaml.MappingStartEvent):
            yield from stream.items(fields)
            yield _list_or_object(fields)
        elif (scalar := stream.value(start)) is not None:
            yield scalar


def _objects(name: str, data: bytes) -> Iterator[Any]:
    encoding = json.detect_encoding(data)
    try:
        stream = JsonStream((data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)), encoding, _without_nulls)
        if stream.peek() in ("{", "["):
            yield from _from_json(stream)
        else:
            yield from _from_yaml(YamlStream(data if encoding == "utf-8" else data.decode(encoding).encode()))
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UnusableInput(f"{name} is not valid JSON or YAML: {error.problem}{line}") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UnusableInput(f"{name} is not valid JSON or YAML: {first_line(error)}") from error


def documents(name: str, data: bytes) -> Iterator[Any]:
    """Each object of a file, one at a time, with a mark after the items of each list."""
    too_large = UnusableInput(f"{name} holds too many objects: save those of one node")
    if data.count(b"{") + data.count(b"[") > _MOST_BRACKETS or data.count(b",") > _MOST_COMMAS:
        raise too_large
    for number, item in enumerate(_objects(name, data)):
        if number > _MOST_OBJECTS:
            raise too_large
        yield item


def load_objects(name: str, data: bytes, kind: str, record: type[T]) -> Saved:
    """The objects of one kind, for a program that knows what a file holds."""
    wanted, is_list, others = [], False, False
    for item in documents(name, data):
        if isinstance(item, EndOfList):
            is_list = True
        elif isinstance(item, dict) and item.get("kind", kind) == kind:
            try:
                wanted.append(msgspec.convert(item, record, strict=False))
            except msgspec.ValidationError as error:
                raise UnusableInput(f"{name} holds a {kind} that cannot be read: {first_line(error)}") from error
        else:
            others = True
    if not wanted and (others or not is_list):
        raise UnusableInput(f"{name} holds no {kind}: save it with kubectl get {kind.lower()}s -o json")
    return Saved(wanted, is_list)
