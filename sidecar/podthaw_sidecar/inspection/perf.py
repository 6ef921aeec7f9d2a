"""Samples stacks and counts system calls with Linux's perf, which neither stops nor attaches to its target."""

import os
import re
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from podthaw.api.inspection import SAMPLES_PER_SECOND, Syscall
from podthaw_sidecar.inspection.samples import Samples, parse_samples
from podthaw_sidecar.inspection.tools import Rights, Run, ToolFailed, find, memory_for

SLACK_SECONDS = 60  # for a tool to start and to load symbols on a loaded node
_MOST_DATA_BYTES = 32 << 20
_TRACEFS = Path("/sys/kernel/tracing")
_ALL_CALLS = "raw_syscalls:sys_enter"
# Counted by name, in the kernel. Each is a tracepoint to set up and tear down, so not all 350 are.
_NAMED_CALLS = (
    *("read", "write", "pread64", "pwrite64", "ioctl", "fsync", "openat", "futex", "nanosleep", "clock_nanosleep"),
    *("poll", "ppoll", "select", "pselect6", "epoll_wait", "epoll_pwait", "sched_yield", "wait4"),
    *("clone", "clone3", "fork", "vfork", "execve", "sendto", "recvfrom", "sendmsg", "recvmsg", "mmap"),
)
# Debian's kernels take sys_admin where others take perfmon.
_TO_RECORD = Rights(
    48, ("sys_admin", "sys_ptrace", "sys_chroot", "dac_read_search", "syslog", "ipc_lock"), as_root=True
)
_TO_COUNT = _TO_RECORD._replace(mebibytes=32)
# perf enters a pod's mount namespace to read its binaries.
_TO_NAME = Rights(256, ("sys_admin", "sys_ptrace", "sys_chroot", "dac_read_search", "syslog"), measured=True)


def _tracepoints() -> list[str]:
    """Empty without tracefs. perf mounts it, in this container alone, when it first needs it."""
    events = _TRACEFS / "events"
    if not events.is_dir():
        memory_for("perf", _TO_COUNT)  # or it fails: this run needs to mount, so it cannot be confined
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["perf", "list", _ALL_CALLS], capture_output=True, timeout=SLACK_SECONDS, check=False)
    names = [_ALL_CALLS, *(f"syscalls:sys_enter_{name}" for name in _NAMED_CALLS)]
    return [name for name in names if os.path.isdir(events / name.replace(":", "/"))]


def parse_counts(text: str) -> list[Syscall]:
    counts = {event: int(value) for value, event in re.findall(r"^(\d+),[^,]*,([\w:]+),", text, re.MULTILINE)}
    total = counts.pop(_ALL_CALLS, 0)
    calls = [Syscall(event.removeprefix("syscalls:sys_enter_"), count) for event, count in counts.items()]
    calls.append(Syscall("other", total - sum(counts.values())))
    return sorted((call for call in calls if call.count > 0), key=lambda call: -call.count)


class Recording:
    """Of the threads and whatever they start. Its tools are ended with `cleanup`."""

    def __init__(self, threads: Collection[int], seconds: int, cleanup: ExitStack) -> None:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="podthaw-perf-"))
        self._perf, self._data = find("perf"), f"{folder}/perf.data"
        # By thread and not by cgroup: a node-wide run reads every process's memory map, and hangs on a wedged one.
        target = ("-t", ",".join(map(str, threads)), "--", "sleep", str(seconds))
        options = (
            "--inherit",
            "--no-buildid",
            "--no-buildid-cache",
            "--no-bpf-event",
            f"--max-size={_MOST_DATA_BYTES}B",
            "-m",
            "64",
        )
        record = ("record", "-e", "cpu-clock", "-F", str(SAMPLES_PER_SECOND), "-g", *options, "-o", self._data)
        tracepoints = _tracepoints()

        def start(rights: Rights, *arguments: str, shares: int = 1) -> Run:
            run = Run("perf", [self._perf, *arguments, *target], rights, seconds + SLACK_SECONDS, shares=shares)
            cleanup.callback(run.end)
            return run

        self._record = start(_TO_RECORD, *record, shares=2)
        self.running = self._record.running
        self._stat: Run | None = None
        self._not_counted = "the kernel has no tracepoints for them"
        try:
            if tracepoints:
                self._stat = start(_TO_COUNT, "stat", "-x,", "-e", ",".join(tracepoints), "--log-fd", "1", shares=2)
        except ToolFailed as error:
            self._not_counted = str(error)

    def finish(self, notes: list[str]) -> list[Syscall]:
        self._record.output()
        if os.path.getsize(self._data) >= _MOST_DATA_BYTES:
            notes.append(
                f"perf stopped early, at {_MOST_DATA_BYTES >> 20} MiB of samples, so they cover only the start."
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
        run = Run("perf", command, _TO_NAME, SLACK_SECONDS, piped=True)
        try:
            samples = parse_samples(run.lines(), notes)
            if run.filled_its_memory():
                notes.append(f"Some functions may have no name, since perf used all of {run.memory_in_words()}.")
            return samples
        finally:
            run.end()

    def samples(self, notes: list[str]) -> Samples:
        try:
            return self._script("sym,dso", notes)
        except ToolFailed as error:
            notes.append(f"Only binaries are named, and no functions: {error}.")
            return self._script("dso", notes)
