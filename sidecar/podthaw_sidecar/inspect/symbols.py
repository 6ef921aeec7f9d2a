"""Gives samples the names of the user's own code, where perf alone cannot.

A process's mappings tell its runtime. Python's stacks come from py-spy, which reads the process's memory while it runs on.
A JVM is asked through jattach to write the map that perf reads. A stripped Go binary is named by go_names.py.
Whatever fails leaves perf's names, and a note.
"""

import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from podthaw.api.inspection import JVMS_ANNOTATION, SAMPLES_PER_SECOND
from podthaw.node import parse
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import DeadlineTree, Tree
from podthaw.text import clip, listing
from podthaw_sidecar.inspect.perf import (
    JIT,
    MAX_FRAMES,
    SLACK_SECONDS,
    UNKNOWN_FRAME,
    FrameTable,
    Samples,
    StackFrame,
    Trace,
    short_path,
    shortened,
)
from podthaw_sidecar.inspect.tools import CUT, Rights, ToolFailed, ToolRun, find_program

_PY_SPY_RIGHTS = Rights(64, ("sys_ptrace", "dac_read_search"))  # to read memory: the ptrace call itself is forbidden
# A stack, the outermost frame first, and its count:  <module> (a.py:1);f (a.py:2) 20
_PY_SPY_LINE = re.compile(rb"(.+\)) (\d{1,9})")
_PLACE = re.compile(r"(.*?)(?::(\d{1,9}))?\)")
_MAX_PYTHON_BYTES = 3 << 20  # of memory for one process's stacks. 30 s give 1,470 samples of at most 700 bytes
# Where a thread is while it runs Python. A sample in another library, such as NumPy's, keeps its own name.
_INTERPRETER = re.compile(
    r"(?:.*/)?(?:(?:lib)?python[23].*|uwsgi|lib[cm][.-].*|libpthread.*|ld-.*|\[.*)|.*/lib-dynload/.*"
)
_MIN_PYTHON_SAMPLES = 5

_MAX_PER_RUNTIME = 4
_MAX_GO_OFFSETS = 10_000
_MAX_GO_BYTES = 4 << 20  # of memory for the names in one binary
_NOTABLE_SHARE = 0.2  # of the samples, from which missing names are worth a note
_GO_NAMES = str(Path(__file__).with_name("go_names.py"))
# jattach enters the JVM's namespaces, and then becomes its user.
_JATTACH_RIGHTS = Rights(
    32, ("sys_admin", "sys_chroot", "sys_ptrace", "setuid", "setgid", "dac_read_search"), as_root=True, sockets=True
)
_NODE_ADVICE = "runs JavaScript that has no names. Start it with --perf-basic-prof, which NODE_OPTIONS can carry"
_JVM_ADVICE = (
    "runs Java that has no names. For those, podthaw has to signal the JVM: annotate the namespace with "
    f"{JVMS_ANNOTATION}=true, or set inspection.jvms"
)
_MAPS_SECONDS = 6

_open_pool = DeadlinePool(4)
_maps_pool = DeadlinePool(16)

Stacks = Counter[tuple[StackFrame, ...]]


class Runtime(Enum):
    PYTHON = auto()
    JVM = auto()
    NODE = auto()
    NATIVE = auto()


_RUNTIME_FILES = {
    Runtime.JVM: re.compile(rb"/libjvm\.so$"),
    Runtime.PYTHON: re.compile(rb"/(?:lib)?python[23][.\d]*[dmtu]?(?:\.so[.\d]*)?$"),
    Runtime.NODE: re.compile(rb"/(?:node|nodejs|libnode\.so[.\d]*)$"),
}


class BusyProcess(NamedTuple):
    pid: int
    command: str
    runtime: Runtime

    def __str__(self) -> str:
        return f"{self.command} (PID {self.pid})"


def runtime_of(tree: Tree, pid: int) -> Runtime:
    """Reads the process's mappings, which can hang."""
    found = set()
    for line in tree.lines(f"proc/{pid}/maps"):
        name = line[line.rfind(b"/") :]
        found |= {kind for kind, sign in _RUNTIME_FILES.items() if sign.match(name)}
    return next((kind for kind in _RUNTIME_FILES if kind in found), Runtime.NATIVE)


def _catches_signal(tree: Tree, pid: int, signal: int) -> bool:
    # SigCgt:	0000000000004a02
    caught = re.search(r"^SigCgt:\s*([0-9a-f]+)$", parse.text(tree.read(f"proc/{pid}/status") or b""), re.MULTILINE)
    return bool(caught and int(caught[1], 16) >> (signal - 1) & 1)


def _start_py_spy(pid: int, seconds: int, shares: int) -> ToolRun:
    """Samples only the holder of the GIL: across PID namespaces py-spy cannot tell which other threads run."""
    options = ("--nonblocking", "--gil", "--format=raw", f"--rate={SAMPLES_PER_SECOND // 2}", f"--duration={seconds}")
    command = [find_program("py-spy"), "record", *options, f"--pid={pid}", "--output=/dev/stdout"]
    return ToolRun("py-spy", command, _PY_SPY_RIGHTS, seconds + SLACK_SECONDS, shares=shares)


def _python_frame(text: str) -> StackFrame:
    name, _, rest = text.partition(" (")
    place = _PLACE.fullmatch(rest)
    return StackFrame(shortened(name), file=clip(place[1], 200), line=int(place[2] or 0)) if place else UNKNOWN_FRAME


def parse_stacks(lines: Iterable[bytes]) -> Stacks:
    stacks = Stacks()
    table = FrameTable(_MAX_PYTHON_BYTES)
    for line in filter(None, map(_PY_SPY_LINE.fullmatch, lines)):
        _, cut, inner = line[1].rpartition(CUT)
        texts = re.split(rb"(?<=\));", inner)
        if cut:
            texts[0] = b""  # only the end of a frame, so it reads as unknown
        frames = tuple(table.frame(text, _python_frame) for text in reversed(texts[-MAX_FRAMES - 1 :]))
        if frames not in stacks:
            table.charge(frames)
        stacks[frames] += int(line[2])
        if table.is_full:  # py-spy sorts its lines, so the first ones are no fair sample
            raise ToolFailed("its stacks are too varied")
    return stacks


def _is_python(trace: Trace, pid: int) -> bool:
    return trace.pid == pid and not trace.frames[0].kernel and bool(_INTERPRETER.fullmatch(trace.frames[0].binary))


def with_python_stacks(samples: Samples, pid: int, stacks: Stacks) -> Samples:
    """Replaces the interpreter's samples. perf says how much CPU it had, and py-spy's stacks how that divides."""
    interpreter = Samples({trace: times for trace, times in samples.items() if _is_python(trace, pid)})
    result = samples - interpreter
    if not interpreter:
        return result
    # Rounding the running total keeps the sum exact.
    seen = assigned = 0
    for frames, times in stacks.most_common():
        seen += times
        due = round(interpreter.total() * seen / stacks.total())
        result[Trace(pid, pid, frames)] = due - assigned
        assigned = due
    return +result


class FrameNamer:
    def __init__(self, tree: Tree, busy: Mapping[int, str], may_attach: bool, notes: list[str]) -> None:
        """`busy` has the commands by PID, the busiest first."""
        self._prefix = tree.prefix
        self._tree = DeadlineTree(tree)
        self._may_attach = may_attach
        self._notes = notes
        runtimes = _maps_pool.run({pid: partial(runtime_of, tree, pid) for pid in busy}, _MAPS_SECONDS)
        self._programs = [BusyProcess(pid, command, runtimes.get(pid, Runtime.NATIVE)) for pid, command in busy.items()]
        self._spies: dict[BusyProcess, ToolRun] = {}
        self._stacks: dict[int, Stacks] = {}

    def _programs_of(self, runtime: Runtime) -> list[BusyProcess]:
        return [program for program in self._programs if program.runtime == runtime]

    def start(self, seconds: int, cleanup: ExitStack) -> None:
        pythons = self._programs_of(Runtime.PYTHON)
        if rest := pythons[_MAX_PER_RUNTIME:]:
            self._notes.append(
                f"Only the {_MAX_PER_RUNTIME} busiest Python processes are named, not {listing(map(str, rest))}."
            )
        named = pythons[:_MAX_PER_RUNTIME]
        for number, program in enumerate(named):
            try:
                self._spies[program] = _start_py_spy(program.pid, seconds, shares=len(named) - number)
            except ToolFailed as error:
                self._notes.append(
                    f"The Python functions of {listing(map(str, named[number:]))} are not named: {error}."
                )
                break
            cleanup.callback(self._spies[program].end)

    def finish(self) -> None:
        """Call it after the recording, so that a JVM's map has all that was compiled meanwhile."""
        self._collect_python_stacks()
        if self._may_attach:
            self._write_jvm_maps()

    def _write_jvm_maps(self) -> None:
        for program in self._programs_of(Runtime.JVM)[:_MAX_PER_RUNTIME]:
            try:
                if not _catches_signal(self._tree, program.pid, signal.SIGQUIT):
                    raise ToolFailed("it does not handle SIGQUIT, which would end it")
                command = [find_program("jattach"), str(program.pid), "jcmd", "Compiler.perfmap"]
                ToolRun("jattach", command, _JATTACH_RIGHTS, SLACK_SECONDS / 2).output()
            except ToolFailed as error:
                self._notes.append(f"The methods of {program} are not named, which takes Java 17 or later: {error}.")

    def _collect_python_stacks(self) -> None:
        for program, spy in self._spies.items():
            try:
                stacks = parse_stacks(spy.lines())
                if stacks.total() < _MIN_PYTHON_SAMPLES:
                    raise ToolFailed("it hardly held the GIL")
                self._stacks[program.pid] = stacks
            except ToolFailed as error:
                self._notes.append(f"The Python functions of {program} are not named: {error}.")
            finally:
                spy.end()

    def _add_go_names(self, samples: Samples, pid: int) -> None:
        """Changes `samples` in place, since a copy of the samples would double their memory."""
        path = f"{self._prefix}proc/{pid}/exe"
        binary = short_path(parse.path_text(os.readlink(path)))
        traces = [trace for trace in samples if trace.pid == pid]
        nameless: Counter[StackFrame] = Counter()
        for trace in traces:
            for frame in trace.frames:
                if frame.name is None and frame.binary == binary:
                    nameless[frame] += samples[trace]
        if not nameless:
            return
        by_offset = _go_frames(path, binary, [frame.offset for frame, _ in nameless.most_common(_MAX_GO_OFFSETS)])
        names = {frame: by_offset[frame.offset] for frame in nameless if frame.offset in by_offset}
        while names and traces:
            trace = traces.pop()
            times = samples.pop(trace)
            samples[trace._replace(frames=tuple(names.get(frame, frame) for frame in trace.frames))] += times

    def _note_missing_names(self, samples: Samples) -> None:
        nameless: Counter[int] = Counter()  # samples in JIT code, by PID
        for trace, times in samples.items():
            if trace.frames[0].binary == JIT and trace.frames[0].name is None:
                nameless[trace.pid] += times
        advice_for = {Runtime.NODE: _NODE_ADVICE}
        if not self._may_attach:
            advice_for[Runtime.JVM] = _JVM_ADVICE
        for runtime, advice in advice_for.items():
            programs = self._programs_of(runtime)
            if sum(nameless[p.pid] for p in programs) > _NOTABLE_SHARE * samples.total():
                self._notes.append(f"{programs[0]} {advice}.")
        jvms = {program.pid for program in self._programs_of(Runtime.JVM)}
        java = [trace for trace in samples if trace.pid in jvms and trace.frames[0].binary == JIT]
        if self._may_attach and java and not any(frame.name for trace in java for frame in trace.frames[2:]):
            self._notes.append("For the callers of Java methods, start the JVM with -XX:+PreserveFramePointer.")

    def add_names(self, samples: Samples) -> Samples:
        for pid, stacks in self._stacks.items():
            samples = with_python_stacks(samples, pid, stacks)
        for program in self._programs_of(Runtime.NATIVE)[:_MAX_PER_RUNTIME]:
            try:
                self._add_go_names(samples, program.pid)
            except OSError:
                continue  # it has ended
            except (ToolFailed, msgspec.DecodeError) as error:
                self._notes.append(f"If {program} is written in Go, its functions are not named: {error}.")
        self._note_missing_names(samples)
        return samples


def _go_frames(path: str, binary: str, offsets: list[int]) -> dict[int, StackFrame]:
    if (descriptor := _open_pool.run({path: partial(_open, path)}, 2).get(path)) is None:
        return {}
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        command = [sys.executable, "-I", _GO_NAMES, *map(str, offsets)]
        run = ToolRun("reading its table", command, Rights(128), SLACK_SECONDS / 2, descriptor, piped=True)
        cleanup.callback(run.end)
        frames = {}
        table = FrameTable(_MAX_GO_BYTES)
        for line in run.lines():
            offset, name = msgspec.json.decode(line, type=tuple[int, str])
            if name:
                frames[offset] = table.frame(name.encode(), lambda text: StackFrame(shortened(text), binary))
            if table.is_full:
                raise ToolFailed("their names are too many")
        return frames


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return None
