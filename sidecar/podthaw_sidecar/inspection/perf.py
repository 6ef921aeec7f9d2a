"""Samples stacks and counts system calls with Linux's perf, which neither stops nor attaches to its target."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from podthaw.api.inspection import Function, Profile, Stack, Syscall
from podthaw.rules.text import clip

_HERTZ = 99
_SLACK_SECONDS = 60  # for perf to start and to load symbols on a loaded node
_MOST_FUNCTIONS, _MOST_STACKS, _MOST_FRAMES, _STACK_CHARACTERS = 30, 300, 48, 200_000
_TRACEFS = Path("/sys/kernel/tracing")
_ALL_CALLS = "raw_syscalls:sys_enter"
# Counted by name, in the kernel. Each is a tracepoint to set up and tear down, so not all 350 are.
_NAMED_CALLS = (
    *("read", "write", "pread64", "pwrite64", "ioctl", "fsync", "openat", "futex", "nanosleep", "clock_nanosleep"),
    *("poll", "ppoll", "select", "pselect6", "epoll_wait", "epoll_pwait", "sched_yield", "wait4"),
    *("clone", "clone3", "fork", "vfork", "execve", "sendto", "recvfrom", "sendmsg", "recvmsg", "mmap"),
)
_FRAME = re.compile(r"\s+([0-9a-f]+) (.*) \((.*)\)")


class PerfUnavailable(Exception):
    pass


class _Run:
    def __init__(self, folder: str, *arguments: str) -> None:
        self._out, self._errors = Path(folder, f"{arguments[0]}.out"), Path(folder, f"{arguments[0]}.err")
        environment = {"PATH": os.environ.get("PATH", ""), "HOME": folder, "LC_ALL": "C"}
        with self._out.open("wb") as out, self._errors.open("wb") as errors:
            self._process = subprocess.Popen(
                ["perf", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                env=environment,
                start_new_session=True,
            )

    def running(self) -> bool:
        return self._process.poll() is None

    def output(self, deadline: float) -> str:
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            raise PerfUnavailable("perf did not finish in time") from None
        if self._process.returncode:
            lines = [line.strip() for line in self._errors.read_text(errors="replace").splitlines()]
            reason = next((line for line in lines if line and line != "Error:"), f"status {self._process.returncode}")
            raise PerfUnavailable(f"perf failed: {clip(reason, 200)}")
        return self._out.read_text(errors="backslashreplace")


def _tracepoints() -> list[str]:
    """Empty without tracefs. perf mounts it, in this container alone, when it first needs it."""
    events = _TRACEFS / "events"
    if not events.is_dir():
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["perf", "list", _ALL_CALLS], capture_output=True, timeout=_SLACK_SECONDS, check=False)
    names = [_ALL_CALLS, *(f"syscalls:sys_enter_{name}" for name in _NAMED_CALLS)]
    return [name for name in names if os.path.isdir(events / name.replace(":", "/"))]


def parse_counts(text: str) -> list[Syscall]:
    counts = {event: int(value) for value, event in re.findall(r"^(\d+),[^,]*,([\w:]+),", text, re.MULTILINE)}
    total = counts.pop(_ALL_CALLS, 0)
    calls = [Syscall(event.removeprefix("syscalls:sys_enter_"), count) for event, count in counts.items()]
    calls.append(Syscall("other", total - sum(counts.values())))
    return sorted((call for call in calls if call.count > 0), key=lambda call: -call.count)


def parse_stacks(text: str, thread_names: Mapping[int, str]) -> Profile:
    stacks: Counter[tuple[str, ...]] = Counter()
    functions: Counter[tuple[str, bool]] = Counter()
    for block in text.split("\n\n"):
        header, *lines = block.strip("\n").split("\n")
        frames = []
        for match in filter(None, map(_FRAME.fullmatch, lines)):
            address, symbol, binary = match.groups()
            name = f"[{binary.rpartition('/')[2].strip('[]')}]" if symbol == "[unknown]" else symbol
            frames.append((clip(name, 120), len(address) == 16 and address.startswith("ffff")))
        if frames and header.strip().isdigit():
            functions[frames[0]] += 1
            named = [
                name + "_[k]" * kernel
                for name, kernel in frames[:_MOST_FRAMES]
                if name != "[unknown]" or not frames[1:]
            ]
            stacks[thread_names.get(int(header), "(short-lived)"), *reversed(named)] += 1
    kept, room = [], _STACK_CHARACTERS
    for stack, samples in stacks.most_common(_MOST_STACKS):
        if (room := room - sum(map(len, stack))) >= 0:
            kept.append(Stack(list(stack), samples))
    return Profile(
        source="perf",
        samples=functions.total(),
        functions=[Function(name, kernel, n) for (name, kernel), n in functions.most_common(_MOST_FUNCTIONS)],
        stacks=kept,
        truncated=len(kept) < len(stacks),
    )


def profile(threads: Mapping[int, str], seconds: int, meanwhile: Callable[[Callable[[], bool]], None]) -> Profile:
    """Profiles the threads and whatever they start. `meanwhile` is called with a test of whether perf still runs."""
    if shutil.which("perf") is None:
        raise PerfUnavailable("perf is not installed")
    # By thread and not by cgroup: a node-wide run reads every process's memory map, and hangs on a wedged one.
    target = ("-t", ",".join(map(str, threads)))
    sleep = ("--", "sleep", str(seconds))
    with tempfile.TemporaryDirectory(prefix="podthaw-perf-") as folder:
        data, counts, tracepoints = f"{folder}/perf.data", Path(folder, "counts"), _tracepoints()
        deadline = time.monotonic() + seconds + _SLACK_SECONDS
        options = ("--inherit", "--no-buildid", "--no-buildid-cache", "--no-bpf-event", "--max-size=32M", "-m", "64")
        record = _Run(
            folder, "record", "-e", "cpu-clock", "-F", str(_HERTZ), "-g", *options, "-o", data, *target, *sleep
        )
        stat = (
            _Run(folder, "stat", "-x,", "-e", ",".join(tracepoints), "-o", str(counts), *target, *sleep)
            if tracepoints
            else None
        )
        meanwhile(lambda: record.running() and time.monotonic() < deadline)
        syscalls, note = [], "System calls are not counted: the kernel has no tracepoints for them."
        try:
            if stat:
                stat.output(deadline)
                syscalls, note = parse_counts(counts.read_text()), ""
        except PerfUnavailable as error:
            note = f"System calls are not counted: {error}."
        record.output(deadline)
        script = _Run(folder, "script", "-i", data, "--no-inline", "-F", "tid,ip,sym,dso")
        result = parse_stacks(script.output(time.monotonic() + _SLACK_SECONDS), threads)
    result.syscalls, result.note = syscalls, note or None
    return result
