"""Python's own stacks, from py-spy, which reads a process's memory while that runs on."""

import re
from collections import Counter

from podthaw.api.inspection import SAMPLES_PER_SECOND
from podthaw.rules.text import clip
from podthaw_sidecar.inspection.perf import SLACK_SECONDS
from podthaw_sidecar.inspection.samples import UNKNOWN, Frame, Samples, Trace, shortened
from podthaw_sidecar.inspection.tools import Rights, Run, find

Stacks = Counter[tuple[Frame, ...]]
_RIGHTS = Rights(64, ("sys_ptrace", "dac_read_search"))  # to read memory: the ptrace call itself is forbidden
# A stack, the outermost frame first, and its count:  <module> (a.py:1);f (a.py:2) 20
_LINE = re.compile(r"(.+\)) (\d{1,9})")
_PLACE = re.compile(r"(.*?)(?::(\d{1,9}))?\)")
_MOST_FRAMES = 100
# Where a thread is while it runs Python. A sample in another library, such as NumPy's, keeps its own name.
_INTERPRETER = re.compile(
    r"(?:.*/)?(?:(?:lib)?python[23].*|uwsgi|lib[cm][.-].*|libpthread.*|ld-.*|\[.*)|.*/lib-dynload/.*"
)
LEAST_SAMPLES = 5


def start(pid: int, seconds: int) -> Run:
    """Only the holder of the GIL: across PID namespaces py-spy cannot tell which other threads run."""
    options = ("--nonblocking", "--gil", "--format=raw", f"--rate={SAMPLES_PER_SECOND // 2}", f"--duration={seconds}")
    command = [find("py-spy"), "record", *options, f"--pid={pid}", "--output=/dev/stdout"]
    return Run("py-spy", command, _RIGHTS, seconds + SLACK_SECONDS)


def _frame(text: str) -> Frame:
    name, _, rest = text.partition(" (")
    place = _PLACE.fullmatch(rest)
    return Frame(shortened(name), file=clip(place[1], 200), line=int(place[2] or 0)) if place else UNKNOWN


def parse_stacks(text: str) -> Stacks:
    stacks = Stacks()
    for line in filter(None, map(_LINE.fullmatch, text.split("\n"))):
        frames = re.split(r"(?<=\));", line[1])[-_MOST_FRAMES:]
        stacks[tuple(map(_frame, reversed(frames)))] += int(line[2])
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
