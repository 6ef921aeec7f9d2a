"""Exports a profile: as a flame graph, or in the formats of speedscope and pprof."""

import gzip
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple
from xml.etree import ElementTree

from pure_protobuf.annotations import Field
from pure_protobuf.message import BaseMessage

from podthaw.api.inspection import SAMPLES_PER_SECOND, Stack
from podthaw.text import clip, printable

# The flame graph's sizes, in pixels.
_WIDTH = 1200
_MARGIN = 10
_ROW_HEIGHT = 18
_CHARACTER_WIDTH = 7.3
_KERNEL_MARK = "_[k]"

_NANOSECONDS = 1_000_000_000 // SAMPLES_PER_SECOND  # that one sample stands for
# handle (app/views.py:42)
_NAME_FILE_LINE = re.compile(r"(.+) \(([^()]+):(\d{1,9})\)")


@dataclass
class _Frame:
    samples: int = 0
    callees: dict[str, "_Frame"] = field(default_factory=dict)


def _colour(name: str) -> str:
    shade = zlib.crc32(name.encode()) % 60
    if name.endswith(_KERNEL_MARK):
        return f"rgb({130 + shade},{180 + shade // 2},240)"
    return f"rgb(250,{140 + shade},{70 + shade})"


def draw_flame_graph(stacks: list[Stack], title: str) -> str:
    """Plain SVG with no script, in which a name from a pod is only ever text."""
    root = _Frame(sum(stack.samples for stack in stacks))
    for stack in stacks:
        frame = root
        for name in stack.frames:
            frame = frame.callees.setdefault(printable(name), _Frame())
            frame.samples += stack.samples
    height = _ROW_HEIGHT * (max(len(stack.frames) for stack in stacks) + 4) + _MARGIN
    attributes = {"font-family": "monospace", "font-size": "12", "viewBox": f"0 0 {_WIDTH} {height}"}
    svg = ElementTree.Element(
        "svg", attributes, xmlns="http://www.w3.org/2000/svg", width=str(_WIDTH), height=str(height)
    )
    ElementTree.SubElement(svg, "rect", width="100%", height="100%", fill="white")
    headings = clip(printable(title), 160), "Width is CPU time. Orange is user code, blue the kernel."
    for row, text in enumerate(headings, 1):
        ElementTree.SubElement(svg, "text", x=str(_MARGIN), y=str(row * _ROW_HEIGHT)).text = text
    scale = (_WIDTH - 2 * _MARGIN) / max(1, root.samples)
    queue = [("all", root, float(_MARGIN), height - _MARGIN - _ROW_HEIGHT)]
    for name, frame, x, y in queue:
        width = frame.samples * scale
        label = name.removesuffix(_KERNEL_MARK)
        box = ElementTree.SubElement(svg, "g")
        tip = f"{label}: {frame.samples} samples, {frame.samples / max(1, root.samples):.1%}"
        place = {"x": f"{x:.1f}", "y": str(y), "width": f"{width:.1f}", "height": str(_ROW_HEIGHT)}
        ElementTree.SubElement(box, "title").text = tip
        ElementTree.SubElement(box, "rect", place, fill=_colour(name), stroke="white")
        if (room := int((width - 6) / _CHARACTER_WIDTH)) >= 3:
            ElementTree.SubElement(box, "text", x=f"{x + 3:.1f}", y=str(y + 13)).text = clip(label, room)
        for callee_name, callee in sorted(frame.callees.items()):
            queue.append((callee_name, callee, x, y - _ROW_HEIGHT))
            x += callee.samples * scale
    return ElementTree.tostring(svg, encoding="unicode")


class _SourceLine(NamedTuple):
    name: str
    file: str = ""
    line: int = 0


def _source_line(label: str) -> _SourceLine:
    text = printable(label)
    found = _NAME_FILE_LINE.fullmatch(text)
    return _SourceLine(found[1], found[2], int(found[3])) if found else _SourceLine(text)


def _numbered(stacks: list[Stack]) -> dict[str, int]:
    return {label: n for n, label in enumerate(dict.fromkeys(label for stack in stacks for label in stack.frames))}


def as_speedscope(stacks: list[Stack], title: str) -> bytes:
    numbers = _numbered(stacks)
    weights = [stack.samples * _NANOSECONDS for stack in stacks]
    frames = [{key: value for key, value in _source_line(label)._asdict().items() if value} for label in numbers]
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


# The messages of pprof's profile.proto, with only the fields that podthaw writes.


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
    numbers = _numbered(stacks)
    strings = {"": 0}
    profile = _Profile()

    def text(value: str) -> int:
        return strings.setdefault(value, len(strings))

    profile.sample_types = [_ValueType(text("samples"), text("count")), _ValueType(text("cpu"), text("nanoseconds"))]
    for label, number in numbers.items():
        place = _source_line(label)
        profile.functions.append(_Function(number + 1, text(place.name), text(place.file)))
        profile.locations.append(_Location(number + 1, [_Line(number + 1, place.line)]))
    for stack in stacks:
        innermost_first = [numbers[label] + 1 for label in reversed(stack.frames)]
        profile.samples.append(_Sample(innermost_first, [stack.samples, stack.samples * _NANOSECONDS]))
    profile.comment = text(printable(title))
    profile.strings = list(strings)
    return gzip.compress(bytes(profile))
