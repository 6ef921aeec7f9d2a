"""Python's own stacks, from py-spy, which reads a process's memory while that runs on."""

import re
from collections import Counter
from collections.abc import Iterable

from podthaw.api.inspection import SAMPLES_PER_SECOND
from podthaw.rules.text import clip
from podthaw_sidecar.inspection.perf import SLACK_SECONDS
from podthaw_sidecar.inspection.samples import MAX_FRAMES, UNKNOWN, Frame, FrameTable, Samples, Trace, shortened
from podthaw_sidecar.inspection.tools import CUT, Rights, Run, ToolFailed, find

Stacks = Counter[tuple[Frame, ...]]
_RIGHTS = Rights(64, ("sys_ptrace", "dac_read_search"))  # to read memory: the ptrace call itself is forbidden
# A stack, the outermost frame first, and its count:  <module> (a.py:1);f (a.py:2) 20
_LINE = re.compile(rb"(.+\)) (\d{1,9})")
_PLACE = re.compile(r"(.*?)(?::(\d{1,9}))?\)")
_MAX_BYTES = 3 << 20  # of memory for one process's stacks. 30 s give 1,470 samples of at most 700 bytes
# Where a thread is while it runs Python. A sample in another library, such as NumPy's, keeps its own name.
_INTERPRETER = re.compile(
    r"(?:.*/)?(?:(?:lib)?python[23].*|uwsgi|lib[cm][.-].*|libpthread.*|ld-.*|\[.*)|.*/lib-dynload/.*"
)
LEAST_SAMPLES = 5


def start(pid: int, seconds: int, shares: int) -> Run:
    """Only the holder of the GIL: across PID namespaces py-spy cannot tell which other threads run."""
    options = ("--nonblocking", "--gil", "--format=raw", f"--rate={SAMPLES_PER_SECOND // 2}", f"--duration={seconds}")
    command = [find("py-spy"), "record", *options, f"--pid={pid}", "--output=/dev/stdout"]
    return Run("py-spy", command, _RIGHTS, seconds + SLACK_SECONDS, shares=shares)


def _frame(text: str) -> Frame:
    name, _, rest = text.partition(" (")
    place = _PLACE.fullmatch(rest)
    return Frame(shortened(name), file=clip(place[1], 200), line=int(place[2] or 0)) if place else UNKNOWN


def parse_stacks(lines: Iterable[bytes]) -> Stacks:
    stacks, table = Stacks(), FrameTable(_MAX_BYTES)
    for line in filter(None, map(_LINE.fullmatch, lines)):
        _, cut, inner = line[1].rpartition(CUT)
        texts = re.split(rb"(?<=\));", inner)
        if cut:
            texts[0] = b""  # only the end of a frame, so it reads as unknown
        frames = tuple(table.frame(text, _frame) for text in reversed(texts[-MAX_FRAMES - 1 :]))
        if frames not in stacks:
            table.charge(frames)
        stacks[frames] += int(line[2])
        if table.is_full:  # py-spy sorts its lines, so the first ones are no fair sample
            raise ToolFailed("its stacks are too varied")
    return stacks


def _is_python(trace: Trace, pid: int) -> bool:
    return trace.pid == pid and not trace.frames[0].kernel and bool(_INTERPRETER.fullmatch(trace.frames[0].binary))


def substituted(samples: Samples, pid: int, stacks: Stacks) -> Samples:
    """perf says how much CPU the interpreter had, and py-spy how that divides."""
    own = Samples({trace: times for trace, times in samples.items() if _is_python(trace, pid)})
    result, given, so_far = samples - own, 0, 0
    for frames, times in stacks.most_common() if own else ():
        so_far += times
        due = round(own.total() * so_far / stacks.total())
        result[Trace(pid, pid, frames)], given = due - given, due
    return +result
