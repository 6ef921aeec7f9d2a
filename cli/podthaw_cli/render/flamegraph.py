"""Draws stacks as a flame graph: plain SVG with no script, in which a pod's names are only ever text."""

import zlib
from dataclasses import dataclass, field
from xml.etree import ElementTree

from podthaw.api.inspection import Stack
from podthaw.rules.text import clip, printable

_WIDTH, _MARGIN, _ROW, _CHARACTER = 1200, 10, 18, 7.3
_KERNEL_MARK = "_[k]"


@dataclass
class _Frame:
    samples: int = 0
    callees: dict[str, "_Frame"] = field(default_factory=dict)


def _colour(name: str) -> str:
    shade = zlib.crc32(name.encode()) % 60
    return (
        f"rgb({130 + shade},{180 + shade // 2},240)"
        if name.endswith(_KERNEL_MARK)
        else f"rgb(250,{140 + shade},{70 + shade})"
    )


def draw(stacks: list[Stack], title: str) -> str:
    root = _Frame(sum(stack.samples for stack in stacks))
    for stack in stacks:
        frame = root
        for name in stack.frames:
            frame = frame.callees.setdefault(printable(name), _Frame())
            frame.samples += stack.samples
    height = _ROW * (max(len(stack.frames) for stack in stacks) + 4) + _MARGIN
    attributes = {"font-family": "monospace", "font-size": "12", "viewBox": f"0 0 {_WIDTH} {height}"}
    svg = ElementTree.Element(
        "svg", attributes, xmlns="http://www.w3.org/2000/svg", width=str(_WIDTH), height=str(height)
    )
    ElementTree.SubElement(svg, "rect", width="100%", height="100%", fill="white")
    for row, text in enumerate(
        (clip(printable(title), 160), "Width is CPU time. Orange is user code, blue the kernel."), 1
    ):
        ElementTree.SubElement(svg, "text", x=str(_MARGIN), y=str(row * _ROW)).text = text
    scale = (_WIDTH - 2 * _MARGIN) / max(1, root.samples)
    queue = [("all", root, float(_MARGIN), height - _MARGIN - _ROW)]
    for name, frame, x, y in queue:
        width, label, box = frame.samples * scale, name.removesuffix(_KERNEL_MARK), ElementTree.SubElement(svg, "g")
        tip = f"{label}: {frame.samples} samples, {frame.samples / max(1, root.samples):.1%}"
        place = {"x": f"{x:.1f}", "y": str(y), "width": f"{width:.1f}", "height": str(_ROW)}
        ElementTree.SubElement(box, "title").text = tip
        ElementTree.SubElement(box, "rect", place, fill=_colour(name), stroke="white")
        if (room := int((width - 6) / _CHARACTER)) >= 3:
            ElementTree.SubElement(box, "text", x=f"{x + 3:.1f}", y=str(y + 13)).text = clip(label, room)
        for callee_name, callee in sorted(frame.callees.items()):
            queue.append((callee_name, callee, x, y - _ROW))
            x += callee.samples * scale
    return ElementTree.tostring(svg, encoding="unicode")
