"""A profile in the formats of speedscope and pprof."""

import gzip
import json
import re
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.inspection import SAMPLES_PER_SECOND, Stack
from podthaw.rules.text import printable

_NANOSECONDS = 1_000_000_000 // SAMPLES_PER_SECOND  # that one sample stands for
_PLACED = re.compile(r"(.+) \(([^()]+):(\d{1,9})\)")


class _Place(NamedTuple):
    name: str
    file: str = ""
    line: int = 0


def _place(label: str) -> _Place:
    found = _PLACED.fullmatch(text := printable(label))
    return _Place(found[1], found[2], int(found[3])) if found else _Place(text)


def _numbered(stacks: list[Stack]) -> dict[str, int]:
    return {label: n for n, label in enumerate(dict.fromkeys(label for stack in stacks for label in stack.frames))}


def as_speedscope(stacks: list[Stack], title: str) -> bytes:
    numbers, weights = _numbered(stacks), [stack.samples * _NANOSECONDS for stack in stacks]
    frames = [{key: value for key, value in _place(label)._asdict().items() if value} for label in numbers]
    profile = {
        "type": "sampled",
        "name": printable(title),
        "unit": "nanoseconds",
        "startValue": 0,
        "endValue": sum(weights),
        "samples": [[numbers[label] for label in stack.frames] for stack in stacks],
        "weights": weights,
    }
    schema = "https://www.speedscope.app/file-format-schema.json"
    document = {"$schema": schema, "exporter": "podthaw", "shared": {"frames": frames}, "profiles": [profile]}
    return json.dumps(document).encode()


@dataclass
class _ValueType(BaseMessage):
    type: Annotated[int, Field(1)] = 0
    unit: Annotated[int, Field(2)] = 0


@dataclass
class _Sample(BaseMessage):
    locations: Annotated[list[int], Field(1)] = field(default_factory=list)
    values: Annotated[list[int], Field(2)] = field(default_factory=list)


@dataclass
class _Line(BaseMessage):
    function: Annotated[int, Field(1)] = 0
    line: Annotated[int, Field(2)] = 0


@dataclass
class _Location(BaseMessage):
    id: Annotated[int, Field(1)] = 0
    lines: Annotated[list[_Line], Field(4)] = field(default_factory=list)


@dataclass
class _Function(BaseMessage):
    id: Annotated[int, Field(1)] = 0
    name: Annotated[int, Field(2)] = 0
    file: Annotated[int, Field(4)] = 0


@dataclass
class _Profile(BaseMessage):
    """Text is an index into `strings`, and IDs begin at 1."""

    sample_types: Annotated[list[_ValueType], Field(1)] = field(default_factory=list)
    samples: Annotated[list[_Sample], Field(2)] = field(default_factory=list)
    locations: Annotated[list[_Location], Field(4)] = field(default_factory=list)
    functions: Annotated[list[_Function], Field(5)] = field(default_factory=list)
    strings: Annotated[list[str], Field(6)] = field(default_factory=list)
    comment: Annotated[int, Field(13)] = 0


def as_pprof(stacks: list[Stack], title: str) -> bytes:
    numbers, strings, profile = _numbered(stacks), {"": 0}, _Profile()

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    profile.sample_types = [_ValueType(text("samples"), text("count")), _ValueType(text("cpu"), text("nanoseconds"))]
    for label, number in numbers.items():
        place = _place(label)
        profile.functions.append(_Function(number + 1, text(place.name), text(place.file)))
        profile.locations.append(_Location(number + 1, [_Line(number + 1, place.line)]))
    for stack in stacks:
        innermost_first = [numbers[label] + 1 for label in reversed(stack.frames)]
        profile.samples.append(_Sample(innermost_first, [stack.samples, stack.samples * _NANOSECONDS]))
    profile.comment, profile.strings = text(printable(title)), list(strings)
    return gzip.compress(bytes(profile))
