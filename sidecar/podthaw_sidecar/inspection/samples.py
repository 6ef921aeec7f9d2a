"""CPU samples, as perf prints them, and their summary."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from podthaw.api.inspection import Function, Profile, Stack
from podthaw.rules.text import clip

_MOST_FUNCTIONS, _MOST_STACKS, _MOST_FRAMES, _STACK_CHARACTERS = 30, 300, 48, 200_000
_HEADER = re.compile(r"\s*(?:(\d+)/)?(\d+)\s*")
_FRAME = re.compile(r"\s+([0-9a-f]+) (?:(.*) )?\((.*)\)")
_JIT_MAP = re.compile(r"/tmp/perf-\d+\.map")
JIT = "JIT code"
_NODE_NAME = re.compile(
    r"(?:JS|LazyCompile|Function|Script|Eval|InterpretedFunction):[*~^+]?'?(.*?) (\S+?):(\d+)(?::\d+)?"
)
_JAVA_NAME = re.compile(r"[\w.$\[\]]+ ([\w.$<>/]+)\(.*\)")
# The JVM's and V8's own glue stands in for a caller that is not compiled.
_GLUE = re.compile(r"Interpreter$|StubRoutines|call_stub$|I2C/C2I|Builtins?[_:]")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$|(?<=\w)\[[0-9a-f]{12,16}\]")


class Frame(NamedTuple):
    name: str | None  # None where it has no symbol
    binary: str = ""
    kernel: bool = False
    offset: int = 0  # in the binary; only of a frame with no name
    file: str | None = None
    line: int | None = None

    @property
    def function(self) -> str:
        return clip(self.name or f"[{self.binary.rpartition('/')[2].strip('[]')}]", 120)

    @property
    def label(self) -> str:
        place = f" ({clip(self.file, 80)}:{self.line})" if self.file else ""
        return self.function + place + "_[k]" * self.kernel


class Trace(NamedTuple):
    pid: int
    tid: int
    frames: tuple[Frame, ...]  # the innermost first


Samples = Counter[Trace]


def _frame(address: str, symbol: str | None, binary: str) -> Frame:
    kernel, binary = len(address) == 16 and address.startswith("ffff"), JIT if _JIT_MAP.fullmatch(binary) else binary
    if symbol is None or symbol == "[unknown]":
        return Frame(None, binary, kernel, int(address, 16))
    if binary == JIT and (script := _NODE_NAME.fullmatch(symbol)):
        return Frame(script[1] or "(anonymous)", binary, file=script[2].removeprefix("file://"), line=int(script[3]))
    if binary == JIT and (method := _JAVA_NAME.fullmatch(symbol)):
        return Frame(method[1], binary)
    return Frame(_RUST_HASH.sub("", symbol), binary, kernel)


def parse_samples(text: str) -> Samples:
    samples = Samples()
    for block, times in Counter(block.strip("\n") for block in text.split("\n\n")).items():
        header, *lines = block.split("\n")
        matches = filter(None, (_FRAME.fullmatch(line[:1000]) for line in lines))
        if (ids := _HEADER.fullmatch(header)) and (frames := tuple(_frame(*match.groups()) for match in matches)):
            samples[Trace(int(ids[1] or ids[2]), int(ids[2]), frames)] += times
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
        known = [label for label in labels if label != "[unknown]"] or labels[:1]
        stacks[thread_names.get(trace.tid, "(short-lived)"), *reversed(known)] += times
    kept, room = [], _STACK_CHARACTERS
    for stack, times in stacks.most_common(_MOST_STACKS):
        if (room := room - sum(map(len, stack))) >= 0:
            kept.append(Stack(list(stack), times))
    return Profile("perf", None, samples.total(), _functions(samples), kept, truncated=len(kept) < len(stacks))
