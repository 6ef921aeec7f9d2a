"""Samples stacks and counts system calls with Linux's perf, which neither stops nor attaches to its target.

`PerfRecording` runs `perf record` and `perf stat` side by side, and `perf script` afterwards. `parse_samples` counts the
stacks that it prints, and `summarise` reduces them to a Profile that fits into an API object.

The pod controls the names and the stacks, so each step has a limit on memory, and adds a note when it reaches that.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from podthaw.api.inspection import SAMPLES_PER_SECOND, Function, Profile, Stack, Syscall
from podthaw.text import clip
from podthaw_sidecar.inspect.tools import Rights, ToolFailed, ToolRun, find_program, memory_cap_for

SLACK_SECONDS = 60  # for a tool to start and to load symbols on a loaded node
_MAX_DATA_BYTES = 32 << 20
_TRACEFS = Path("/sys/kernel/tracing")
_ALL_CALLS = "raw_syscalls:sys_enter"
# Counted by name, in the kernel. Each is a tracepoint to set up and tear down, so not all 350 are.
_NAMED_CALLS = (
    *("read", "write", "pread64", "pwrite64", "ioctl", "fsync", "openat", "futex", "nanosleep", "clock_nanosleep"),
    *("poll", "ppoll", "select", "pselect6", "epoll_wait", "epoll_pwait", "sched_yield", "wait4"),
    *("clone", "clone3", "fork", "vfork", "execve", "sendto", "recvfrom", "sendmsg", "recvmsg", "mmap"),
)
# Debian's kernels take sys_admin where others take perfmon.
_RECORD_RIGHTS = Rights(
    48, ("sys_admin", "sys_ptrace", "sys_chroot", "dac_read_search", "syslog", "ipc_lock"), as_root=True
)
_STAT_RIGHTS = _RECORD_RIGHTS._replace(mebibytes=32)
# perf enters a pod's mount namespace to read its binaries.
_SCRIPT_RIGHTS = Rights(256, ("sys_admin", "sys_ptrace", "sys_chroot", "dac_read_search", "syslog"), measured=True)

MAX_FRAMES = 48
_MAX_FUNCTIONS = 30
_MAX_STACKS = 300
_MAX_STACKS_JSON_BYTES = 250_000
_LONGEST_NAME = 120
_LONGEST_PATH = 300
_MAX_BYTES = 24 << 20  # of memory, for the frames and the stacks of all samples
_ENTRY_BYTES = 120  # a key's place in a dict, which doubles as it grows
# perf script prints a sample as PID/TID, then a line for each frame, the innermost first, and then an empty line:
#      7/8
#   \t            4010 f(int) const (/app/server (deleted))
_HEADER = re.compile(rb" *(?:(-?\d{1,10})/)?(-?\d{1,10}) *")
_FRAME = re.compile(r"\s+([0-9a-f]+)( .*)\)", re.DOTALL)
_JIT_MAP = re.compile(r"/tmp/perf-\d+\.map")
JIT = "JIT code"
# JS:*parseInvoice /app/billing.js:1:22
_NODE_NAME = re.compile(
    r"(?:JS|LazyCompile|Function|Script|Eval|InterpretedFunction):[*~^+]?'?(.*?) (\S+?):(\d{1,9})(?::\d+)?"
)
# long shop.Billing.parseInvoice(int)
_JAVA_NAME = re.compile(r"[\w.$\[\]]+ ([\w.$<>/]+)\(.*\)")
# The JVM's and V8's own glue stands in for a caller that is not compiled.
_GLUE = re.compile(r"Interpreter$|StubRoutines|call_stub$|I2C/C2I|Builtins?[_:]")
# hot::parse::h0123456789abcdef, or hot[0123456789abcdef]::parse
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$|(?<=\w)\[[0-9a-f]{12,16}\]")


def shortened(name: str) -> str:
    """Long names, such as those of C++ templates, often differ only near the end, so a checksum keeps them apart."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}…{zlib.crc32(name.encode(errors='replace')):08x}"


class StackFrame(NamedTuple):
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
        kernel_mark = "_[k]" if self.kernel else ""
        return self.function + place + kernel_mark


class Trace(NamedTuple):
    pid: int
    tid: int
    frames: tuple[StackFrame, ...]  # the innermost first


Samples = Counter[Trace]


# Stands for a frame that cannot be read. To leave it out would blame its caller.
UNKNOWN_FRAME = StackFrame(None, "[unknown]")


def short_path(path: str) -> str:
    """Keeps the end, which tells what the file is, and a checksum of the whole."""
    if len(path) <= _LONGEST_PATH:
        return path
    return f"{zlib.crc32(path.encode(errors='replace')):08x}…{path[9 - _LONGEST_PATH :]}"


def _parse_frame(line: str) -> StackFrame:
    if not (match := _FRAME.fullmatch(line)):
        return UNKNOWN_FRAME
    address, rest = match.groups()
    # Both the symbol and the binary can hold brackets.
    binary_at = max(rest.rfind(" (/"), rest.rfind(" (["))
    if binary_at < 0 and (binary_at := rest.rfind(" (")) < 0:
        return UNKNOWN_FRAME
    symbol, binary = rest[:binary_at].strip(), rest[binary_at + 2 :]
    binary = JIT if _JIT_MAP.fullmatch(binary) else short_path(binary)
    kernel = len(address) == 16 and address.startswith("ffff")
    if symbol in ("", "[unknown]"):
        return StackFrame(None, binary, kernel, int(address, 16))
    if binary == JIT and (script := _NODE_NAME.fullmatch(symbol)):
        file = clip(script[2].removeprefix("file://"), 200)
        return StackFrame(shortened(script[1]) or "(anonymous)", binary, file=file, line=int(script[3]))
    if binary == JIT and (method := _JAVA_NAME.fullmatch(symbol)):
        return StackFrame(shortened(method[1]), binary)
    return StackFrame(shortened(_RUST_HASH.sub("", symbol)), binary, kernel)


class FrameTable:
    """Keeps one copy of each frame, and counts the memory of the frames and the stacks, whose number a pod controls."""

    def __init__(self, max_bytes: int) -> None:
        self._bytes_left = max_bytes
        self._by_text: dict[int, StackFrame] = {}  # by the text's hash, since the text itself can be long
        self._frames: dict[StackFrame, StackFrame] = {}
        self._strings: dict[str, str] = {}

    @property
    def is_full(self) -> bool:
        return self._bytes_left < 0

    def charge(self, value: object) -> None:
        self._bytes_left -= sys.getsizeof(value) + _ENTRY_BYTES

    def _intern(self, text: str) -> str:
        if text not in self._strings:
            self.charge(text)
        return self._strings.setdefault(text, text)

    def frame(self, text: bytes, parse: Callable[[str], StackFrame]) -> StackFrame:
        if (known := self._by_text.get(key := hash(text))) is not None:
            return known
        frame = parse(text.decode(errors="backslashreplace"))
        if frame not in self._frames:
            name = frame.name and self._intern(frame.name)
            file = frame.file and self._intern(frame.file)
            frame = frame._replace(name=name, file=file, binary=self._intern(frame.binary))
            self.charge(frame)
        self._bytes_left -= _ENTRY_BYTES
        self._by_text[key] = self._frames.setdefault(frame, frame)
        return self._by_text[key]


def parse_samples(lines: Iterable[bytes], notes: list[str]) -> Samples:
    samples = Samples()
    table = FrameTable(_MAX_BYTES)
    ids: tuple[int, int] | None = None
    frames: list[StackFrame] = []
    for line in chain(lines, [b"0"]):  # one more header ends the last sample
        if header := _HEADER.fullmatch(line):
            if ids:
                trace = Trace(*ids, tuple(frames) or (UNKNOWN_FRAME,))
                distinct = len(samples)
                samples[trace] += 1
                if len(samples) > distinct:
                    table.charge(trace)
                    table.charge(trace.frames)
            ids = int(header[1] or header[2]), int(header[2])
            frames = []
            if table.is_full:
                notes.append(f"Only the first {samples.total():,} samples are used: their stacks are too varied.")
                break
        elif ids and line and len(frames) <= MAX_FRAMES:  # one extra frame marks a stack that is cut
            frames.append(table.frame(line, _parse_frame))
    return samples


def _functions(samples: Samples) -> list[Function]:
    """The hottest functions, each with its most frequent line and caller."""
    found: dict[tuple[str, bool, str | None], Counter[tuple[int | None, str | None]]] = {}
    for trace, times in samples.items():
        top = trace.frames[0]
        caller = next(
            (frame.function for frame in trace.frames[1:2] if frame.name and not _GLUE.match(frame.name)), None
        )
        found.setdefault((top.function, top.kernel, top.file), Counter())[top.line, caller] += times
    hottest = sorted(found.items(), key=lambda entry: -entry[1].total())[:_MAX_FUNCTIONS]
    return [
        Function(name, kernel, places.total(), file and clip(file, 200), *places.most_common(1)[0][0])
        for (name, kernel, file), places in hottest
    ]


@lru_cache(maxsize=4096)
def _label(frame: StackFrame) -> str:
    return frame.label


def _stack(trace: Trace, thread_names: Mapping[int, str]) -> tuple[str, ...]:
    labels = [_label(frame) for frame in trace.frames[:MAX_FRAMES]]
    known = [labels[0], *(label for label in labels[1:] if label != "[unknown]")]
    if len(trace.frames) > MAX_FRAMES:
        known.append("(outer frames left out)")
    return thread_names.get(trace.tid, "(short-lived)"), *reversed(known)


def _stacks(samples: Samples, thread_names: Mapping[int, str]) -> tuple[list[Stack], bool]:
    """The most frequent stacks, and whether any is left out. They are counted by hash: their text can take gigabytes."""
    counts: Counter[int] = Counter()
    examples: dict[int, Trace] = {}
    for trace, times in samples.items():
        key = hash(_stack(trace, thread_names))
        counts[key] += times
        examples[key] = trace
    stacks = []
    room = _MAX_STACKS_JSON_BYTES
    for key, times in counts.most_common(_MAX_STACKS):
        stack = list(_stack(examples[key], thread_names))
        if (room := room - len(json.dumps(stack))) >= 0:  # as JSON, an emoji takes 12 bytes
            stacks.append(Stack(stack, times))
    _label.cache_clear()
    return stacks, len(stacks) < len(counts)


def summarise_samples(samples: Samples, thread_names: Mapping[int, str]) -> Profile:
    stacks, truncated = _stacks(samples, thread_names)
    return Profile("perf", None, samples.total(), _functions(samples), stacks, truncated=truncated)


def _tracepoints() -> list[str]:
    """The tracepoints that the kernel has; none without tracefs. perf mounts that, in this container alone, when it first needs it."""
    events = _TRACEFS / "events"
    if not events.is_dir():
        # This run has to mount, so it cannot be confined. It starts only if there is memory for it.
        memory_cap_for("perf", _STAT_RIGHTS)
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["perf", "list", _ALL_CALLS], capture_output=True, timeout=SLACK_SECONDS, check=False)
    names = [_ALL_CALLS, *(f"syscalls:sys_enter_{name}" for name in _NAMED_CALLS)]
    return [name for name in names if os.path.isdir(events / name.replace(":", "/"))]


def parse_counts(text: str) -> list[Syscall]:
    # perf stat -x, prints lines such as:  9,,syscalls:sys_enter_ioctl,1,100.00,,
    counts = {event: int(value) for value, event in re.findall(r"^(\d+),[^,]*,([\w:]+),", text, re.MULTILINE)}
    total = counts.pop(_ALL_CALLS, 0)
    calls = [Syscall(event.removeprefix("syscalls:sys_enter_"), count) for event, count in counts.items()]
    calls.append(Syscall("other", total - sum(counts.values())))
    return sorted((call for call in calls if call.count > 0), key=lambda call: -call.count)


class PerfRecording:
    """Records these threads and whatever they start. `cleanup` ends its perf processes."""

    def __init__(self, threads: Collection[int], seconds: int, cleanup: ExitStack) -> None:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="podthaw-perf-"))
        self._perf = find_program("perf")
        self._data = f"{folder}/perf.data"
        # By thread and not by cgroup: a node-wide run reads every process's memory map, and hangs on a wedged one.
        target = ("-t", ",".join(map(str, threads)), "--", "sleep", str(seconds))
        options = (
            "--inherit",
            "--no-buildid",
            "--no-buildid-cache",
            "--no-bpf-event",
            f"--max-size={_MAX_DATA_BYTES}B",
            "-m",
            "64",
        )
        record = ("record", "-e", "cpu-clock", "-F", str(SAMPLES_PER_SECOND), "-g", *options, "-o", self._data)
        tracepoints = _tracepoints()

        def start(rights: Rights, *arguments: str, shares: int = 1) -> ToolRun:
            run = ToolRun("perf", [self._perf, *arguments, *target], rights, seconds + SLACK_SECONDS, shares=shares)
            cleanup.callback(run.end)
            return run

        self._record = start(_RECORD_RIGHTS, *record, shares=2)
        self.running = self._record.running
        self._stat: ToolRun | None = None
        self._not_counted = "the kernel has no tracepoints for them"
        try:
            if tracepoints:
                self._stat = start(_STAT_RIGHTS, "stat", "-x,", "-e", ",".join(tracepoints), "--log-fd", "1", shares=2)
        except ToolFailed as error:
            self._not_counted = str(error)

    def finish(self, notes: list[str]) -> list[Syscall]:
        self._record.output()
        if os.path.getsize(self._data) >= _MAX_DATA_BYTES:
            notes.append(
                f"perf stopped early, at {_MAX_DATA_BYTES >> 20} MiB of samples, so they cover only the start."
            )
        try:
            if self._stat is None:
                raise ToolFailed(self._not_counted)
            return parse_counts(self._stat.output())
        except ToolFailed as error:
            notes.append(f"System calls are not counted: {error}.")
            return []

    def _script(self, fields: str, notes: list[str]) -> Samples:
        command = [self._perf, "script", "--force", "-i", self._data, "--no-inline", "-F", f"pid,tid,ip,{fields}"]
        run = ToolRun("perf", command, _SCRIPT_RIGHTS, SLACK_SECONDS, piped=True)
        try:
            samples = parse_samples(run.lines(), notes)
            if run.filled_its_memory():
                notes.append(f"Some functions may have no name, since perf used all of {run.describe_cap()}.")
            return samples
        finally:
            run.end()

    def samples(self, notes: list[str]) -> Samples:
        try:
            return self._script("sym,dso", notes)
        except ToolFailed as error:
            notes.append(f"Only binaries are named, and no functions: {error}.")
            return self._script("dso", notes)
