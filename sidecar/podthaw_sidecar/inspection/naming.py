"""Gives samples the names of the user's own code. Whatever fails leaves perf's names, and a note."""

import os
import signal
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec

from podthaw.api.inspection import JVMS_ANNOTATION
from podthaw.kernel import parse
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tree import Tree
from podthaw.rules.text import listing
from podthaw_sidecar.inspection import python_stacks
from podthaw_sidecar.inspection.perf import SLACK_SECONDS
from podthaw_sidecar.inspection.runtimes import Program, Runtime, catches, runtime_of
from podthaw_sidecar.inspection.samples import JIT, Frame, FrameTable, Samples, short_path, shortened
from podthaw_sidecar.inspection.tools import Rights, Run, ToolFailed, find

_MOST_OF_A_RUNTIME, _MOST_OFFSETS = 4, 10_000
_MAX_GO_BYTES = 4 << 20  # of memory for the names in one binary
_NOTABLE_SHARE = 0.2  # of the samples, from which missing names are worth a note
_GO_NAMES = str(Path(__file__).with_name("go_names.py"))
# jattach enters the JVM's namespaces, and then becomes its user.
_TO_ATTACH = Rights(32, ("sys_admin", "sys_chroot", "sys_ptrace", "setuid", "setgid", "dac_read_search"), True, True)
_NODE_ADVICE = "runs JavaScript that has no names. Start it with --perf-basic-prof, which NODE_OPTIONS can carry"
_JVM_ADVICE = (
    "runs Java that has no names. For those, podthaw has to signal the JVM: annotate the namespace with "
    f"{JVMS_ANNOTATION}=true, or set inspection.jvms"
)
_MAPS_SECONDS = 6
_pool, _maps_pool = DeadlinePool(4), DeadlinePool(16)


class FrameNamer:
    def __init__(self, tree: Tree, busy: Mapping[int, str], may_attach: bool, notes: list[str]) -> None:
        """`busy` has the commands by PID, the busiest first."""
        self._prefix, self._tree, self._may_attach, self._notes = tree.prefix, DeadlineTree(tree), may_attach, notes
        runtimes = _maps_pool.run({pid: partial(runtime_of, tree, pid) for pid in busy}, _MAPS_SECONDS)
        self._programs = [Program(pid, command, runtimes.get(pid, Runtime.NATIVE)) for pid, command in busy.items()]
        self._spies: dict[Program, Run] = {}
        self._stacks: dict[int, python_stacks.Stacks] = {}

    def _of(self, runtime: Runtime) -> list[Program]:
        return [program for program in self._programs if program.runtime == runtime]

    def start(self, seconds: int, cleanup: ExitStack) -> None:
        pythons = self._of(Runtime.PYTHON)
        if rest := pythons[_MOST_OF_A_RUNTIME:]:
            self._notes.append(
                f"Only the {_MOST_OF_A_RUNTIME} busiest Python processes are named, not {listing(map(str, rest))}."
            )
        named = pythons[:_MOST_OF_A_RUNTIME]
        for number, program in enumerate(named):
            try:
                self._spies[program] = python_stacks.start(program.pid, seconds, shares=len(named) - number)
            except ToolFailed as error:
                self._notes.append(
                    f"The Python functions of {listing(map(str, named[number:]))} are not named: {error}."
                )
                break
            cleanup.callback(self._spies[program].end)

    def finish(self) -> None:
        """After the recording, so that a JVM's map has all that was compiled meanwhile."""
        self._collect_python_stacks()
        for program in self._of(Runtime.JVM)[:_MOST_OF_A_RUNTIME] if self._may_attach else ():
            try:
                if not catches(self._tree, program.pid, signal.SIGQUIT):
                    raise ToolFailed("it does not handle SIGQUIT, which would end it")
                command = [find("jattach"), str(program.pid), "jcmd", "Compiler.perfmap"]
                Run("jattach", command, _TO_ATTACH, SLACK_SECONDS / 2).output()
            except ToolFailed as error:
                self._notes.append(f"The methods of {program} are not named, which takes Java 17 or later: {error}.")

    def _collect_python_stacks(self) -> None:
        for program, spy in self._spies.items():
            try:
                stacks = python_stacks.parse_stacks(spy.lines())
                if stacks.total() < python_stacks.LEAST_SAMPLES:
                    raise ToolFailed("it hardly held the GIL")
                self._stacks[program.pid] = stacks
            except ToolFailed as error:
                self._notes.append(f"The Python functions of {program} are not named: {error}.")
            finally:
                spy.end()

    def _add_go_names(self, samples: Samples, pid: int) -> None:
        """In place, since a copy of the samples would double their memory."""
        path = f"{self._prefix}proc/{pid}/exe"
        binary = short_path(parse.path_text(os.readlink(path)))
        traces = [trace for trace in samples if trace.pid == pid]
        nameless: Counter[Frame] = Counter()
        for trace in traces:
            for frame in trace.frames:
                if frame.name is None and frame.binary == binary:
                    nameless[frame] += samples[trace]
        if not nameless:
            return
        by_offset = _go_frames(path, binary, [frame.offset for frame, _ in nameless.most_common(_MOST_OFFSETS)])
        names = {frame: by_offset[frame.offset] for frame in nameless if frame.offset in by_offset}
        while names and traces:
            trace = traces.pop()
            times = samples.pop(trace)
            samples[trace._replace(frames=tuple(names.get(frame, frame) for frame in trace.frames))] += times

    def _note_what_has_no_name(self, samples: Samples) -> None:
        nameless: Counter[tuple[int, bool]] = Counter()
        for trace, times in samples.items():
            nameless[trace.pid, trace.frames[0].binary == JIT] += times * (trace.frames[0].name is None)
        for runtime, advice in ((Runtime.NODE, _NODE_ADVICE), (Runtime.JVM, "" if self._may_attach else _JVM_ADVICE)):
            programs = self._of(runtime)
            if advice and sum(nameless[p.pid, True] for p in programs) > _NOTABLE_SHARE * samples.total():
                self._notes.append(f"{programs[0]} {advice}.")
        jvms = {program.pid for program in self._of(Runtime.JVM)}
        java = [trace for trace in samples if trace.pid in jvms and trace.frames[0].binary == JIT]
        if self._may_attach and java and not any(frame.name for trace in java for frame in trace.frames[2:]):
            self._notes.append("For the callers of Java methods, start the JVM with -XX:+PreserveFramePointer.")

    def named(self, samples: Samples) -> Samples:
        for pid, stacks in self._stacks.items():
            samples = python_stacks.substituted(samples, pid, stacks)
        for program in self._of(Runtime.NATIVE)[:_MOST_OF_A_RUNTIME]:
            try:
                self._add_go_names(samples, program.pid)
            except OSError:
                continue  # it has ended
            except (ToolFailed, msgspec.DecodeError) as error:
                self._notes.append(f"If {program} is written in Go, its functions are not named: {error}.")
        self._note_what_has_no_name(samples)
        return samples


def _go_frames(path: str, binary: str, offsets: list[int]) -> dict[int, Frame]:
    if (descriptor := _pool.run({path: partial(_open, path)}, 2).get(path)) is None:
        return {}
    with ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor)
        command = [sys.executable, "-I", _GO_NAMES, *map(str, offsets)]
        run = Run("reading its table", command, Rights(128), SLACK_SECONDS / 2, descriptor, piped=True)
        cleanup.callback(run.end)
        frames, table = {}, FrameTable(_MAX_GO_BYTES)
        for line in run.lines():
            offset, name = msgspec.json.decode(line, type=tuple[int, str])
            if name:
                frames[offset] = table.frame(name.encode(), lambda text: Frame(shortened(text), binary))
            if table.is_full:
                raise ToolFailed("their names are too many")
        return frames


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return None
