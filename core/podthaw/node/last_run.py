"""Tells how long a sleeping thread has not run.

The scheduler stamps a thread with its CPU's task clock each time that it runs. Each CPU has its own such clock, which
leaves out interrupts and stolen time, so a stamp cannot be compared with the uptime. The reader moves itself to that CPU
for a moment, and compares the stamp with its own. The task clock is never faster than time, so the result is a lower bound.

That does not hold for a thread that is just waking: it can be on a new CPU, and still have the old one's stamp. So ask
only about a thread that has stayed in its wait since an earlier sample.
"""

import os
import re
from functools import partial

from podthaw.node import parse
from podthaw.node.tree import LiveTree, Tree

# In /proc/PID/task/TID/sched, in milliseconds. Before Linux 6.15 the file needs CONFIG_SCHED_DEBUG.
#   se.exec_start                                :      25138652.253716
_STAMP = re.compile(rb"(?m)^se\.exec_start +: +(\d+)\.")
_PROCESSOR = 36  # in a thread's stat, counted from the field after its name


def _stamp(sched: bytes | None) -> int | None:
    """A thread's name opens the file, and is too short to forge the line. A migration can reset the stamp to 0."""
    match = _STAMP.search(sched or b"")
    return (int(match[1]) or None) if match else None


def _processor(tree: Tree, folder: str) -> int | None:
    fields = (tree.read(f"{folder}/stat") or b"").rpartition(b") ")[2].split()
    return parse.number(fields[_PROCESSOR]) if len(fields) > _PROCESSOR else None


def _task_clock(cpu: int) -> int | None:
    """Raises an OSError if our cpuset lacks that CPU."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})  # of the calling thread
    try:
        return _stamp(LiveTree().read("proc/thread-self/sched"))
    finally:
        os.sched_setaffinity(0, allowed)


def _milliseconds_asleep(live: LiveTree, folder: str) -> bytes | None:
    if live.read(f"{folder}/sched") is None or (cpu := _processor(live, folder)) is None:
        return None
    # The clock comes first, so a thread that runs meanwhile can only seem to have slept less.
    now = _task_clock(cpu)
    last_run = _stamp(live.read(f"{folder}/sched"))
    if now is None or last_run is None or _processor(live, folder) != cpu:
        return None
    return b"%d\n" % max(0, now - last_run)


def seconds_asleep(tree: Tree, pid: int, tid: int) -> float | None:
    """None if the kernel does not tell, or the recording is from before this was read."""
    folder = f"proc/{pid}/task/{tid}"
    asleep = parse.number(
        tree.measure(f"{folder}/asleep-ms", partial(_milliseconds_asleep, LiveTree(tree.prefix), folder))
    )
    return None if asleep is None else asleep / 1000
