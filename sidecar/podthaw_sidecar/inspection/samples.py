"""CPU samples, as perf prints them, and their summary."""

import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from podthaw.api.inspection import Function, Profile, Stack
from podthaw.rules.text import clip

_MOST_FUNCTIONS, _MOST_STACKS, _MOST_FRAMES, _STACK_CHARACTERS = 30, 300, 48, 200_000
_LONGEST_NAME = 120
_MOST_ADDRESSES = 100_000  # each takes about 300 bytes
# perf script prints a sample as PID/TID, then a line for each frame, the innermost first, and then an empty line:
#      7/8
#   \t            4010 f(int) const (/app/server (deleted))
_HEADER = re.compile(rb" *(?:(-?\d{1,10})/)?(-?\d{1,10}) *")
_FRAME = re.compile(r"\s+([0-9a-f]+)( .*)\)", re.DOTALL)
_JIT_MAP = re.compile(r"/tmp/perf-\d+\.map")
JIT = "JIT code"
_NODE_NAME = re.compile(
    r"(?:JS|LazyCompile|Function|Script|Eval|InterpretedFunction):[*~^+]?'?(.*?) (\S+?):(\d{1,9})(?::\d+)?"
)
_JAVA_NAME = re.compile(r"[\w.$\[\]]+ ([\w.$<>/]+)\(.*\)")
# The JVM's and V8's own glue stands in for a caller that is not compiled.
_GLUE = re.compile(r"Interpreter$|StubRoutines|call_stub$|I2C/C2I|Builtins?[_:]")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$|(?<=\w)\[[0-9a-f]{12,16}\]")


def shortened(name: str) -> str:
    """Long names, such as those of C++ templates, often differ only far behind, so a checksum keeps them apart."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}…{zlib.crc32(name.encode(errors='replace')):08x}"


class Frame(NamedTuple):
    name: str | None  # None where it has no symbol
    binary: str = ""
    kernel: bool = False
    offset: int = 0  # in the binary; only of a frame with no name
    file: str | None = None
    line: int | None = None

    @property
    def function(self) -> str:
        return shortened(self.name or f"[{self.binary.rpartition('/')[2].strip('[]')}]")

    @property
    def label(self) -> str:
        place = f" ({clip(self.file, 80)}:{self.line})" if self.file else ""
        return self.function + place + "_[k]" * self.kernel


class Trace(NamedTuple):
    pid: int
    tid: int
    frames: tuple[Frame, ...]  # the innermost first


Samples = Counter[Trace]


# Stands for a frame that cannot be read. To leave it out would blame its caller.
UNKNOWN = Frame(None, "[unknown]")


def _frame(line: str) -> Frame:
    if not (match := _FRAME.fullmatch(line)):
        return UNKNOWN
    address, rest = match.groups()
    # Both the symbol and the binary can hold brackets.
    binary_at = max(rest.rfind(" (/"), rest.rfind(" (["))
    if binary_at < 0 and (binary_at := rest.rfind(" (")) < 0:
        return UNKNOWN
    symbol, binary = rest[:binary_at].strip(), rest[binary_at + 2 :]
    binary = JIT if _JIT_MAP.fullmatch(binary) else sys.intern(binary)
    kernel = len(address) == 16 and address.startswith("ffff")
    if symbol in ("", "[unknown]"):
        return Frame(None, binary, kernel, int(address, 16))
    if binary == JIT and (script := _NODE_NAME.fullmatch(symbol)):
        file = clip(script[2].removeprefix("file://"), 200)
        return Frame(shortened(script[1]) or "(anonymous)", binary, file=file, line=int(script[3]))
    if binary == JIT and (method := _JAVA_NAME.fullmatch(symbol)):
        return Frame(shortened(method[1]), binary)
    return Frame(shortened(_RUST_HASH.sub("", symbol)), binary, kernel)


def parse_samples(lines: Iterable[bytes], notes: list[str]) -> Samples:
    samples = Samples()
    known: dict[int, Frame] = {}  # by the line's hash, since the line itself can be long
    ids: tuple[int, int] | None = None
    frames: list[Frame] = []
    for line in chain(lines, [b"0"]):  # one more header ends the last sample
        if header := _HEADER.fullmatch(line):
            if ids:
                samples[Trace(*ids, tuple(frames) or (UNKNOWN,))] += 1
            ids, frames = (int(header[1] or header[2]), int(header[2])), []
            if len(known) > _MOST_ADDRESSES:
                notes.append(f"Only the first {samples.total():,} samples are used: their stacks are too varied.")
                break
        elif line and len(frames) <= _MOST_FRAMES:  # the one more tells that the stack goes on
            if (key := hash(line)) not in known:
                known[key] = _frame(line.decode(errors="backslashreplace"))
            frames.append(known[key])
    return samples


def _functions(samples: Samples) -> list[Function]:
    """Each with its hottest line, and its most frequent caller."""
    found: dict[tuple[str, bool, str | None], Counter[tuple[int | None, str | None]]] = {}
    for trace, times in samples.items():
        top = trace.frames[0]
        caller = next(
            (frame.function for frame in trace.frames[1:2] if frame.name and not _GLUE.match(frame.name)), None
        )
        found.setdefault((top.function, top.kernel, top.file), Counter())[top.line, caller] += times
    hottest = sorted(found.items(), key=lambda entry: -entry[1].total())[:_MOST_FUNCTIONS]
    return [
        Function(name, kernel, places.total(), file and clip(file, 200), *places.most_common(1)[0][0])
        for (name, kernel, file), places in hottest
    ]


def summarise(samples: Samples, thread_names: Mapping[int, str]) -> Profile:
    stacks: Counter[tuple[str, ...]] = Counter()
    for trace, times in samples.items():
        labels = [frame.label for frame in trace.frames[:_MOST_FRAMES]]
        known = [labels[0], *(label for label in labels[1:] if label != "[unknown]")]
        if len(trace.frames) > _MOST_FRAMES:
            known.append("(outer frames left out)")
        stacks[thread_names.get(trace.tid, "(short-lived)"), *reversed(known)] += times
    kept, room = [], _STACK_CHARACTERS
    for stack, times in stacks.most_common(_MOST_STACKS):
        if (room := room - sum(map(len, stack))) >= 0:
            kept.append(Stack(list(stack), times))
    return Profile("perf", None, samples.total(), _functions(samples), kept, truncated=len(kept) < len(stacks))
