"""Python's own stacks, from py-spy, which reads a process's memory while that runs on."""

import re
from collections import Counter

from podthaw.api.inspection import SAMPLES_PER_SECOND
from podthaw_sidecar.inspection.perf import SLACK_SECONDS
from podthaw_sidecar.inspection.samples import Frame, Samples, Trace
from podthaw_sidecar.inspection.tools import Rights, Run, find

Stacks = Counter[tuple[Frame, ...]]
_RIGHTS = Rights(64, ("sys_ptrace", "dac_read_search"))  # to read memory: the ptrace call itself is forbidden
_LINE = re.compile(r"(.+\)) (\d+)")
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d{1,9}))?\)")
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


def parse_stacks(text: str) -> Stacks:
    stacks = Stacks()
    for line in filter(None, (_LINE.fullmatch(line[-20_000:]) for line in text.splitlines())):
        found = filter(None, (_FRAME.fullmatch(frame[:500]) for frame in reversed(line[1].split(";"))))
        if frames := tuple(Frame(f[1], file=f[2], line=int(f[3] or 0)) for f in found):
            stacks[frames] += int(line[2])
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
