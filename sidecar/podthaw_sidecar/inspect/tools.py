"""Runs the tools that parse a tenant's memory and binaries, each with a deadline, a memory cap and few rights.

A tool starts as confine.py, which sets the limits and the seccomp filter. That execs setpriv, which drops root and the
capabilities, and setpriv execs the tool.

The tools run in the sidecar's cgroup. On cgroup v2 the kubelet sets memory.oom.group there, so if they reached its limit,
the kernel would kill the sidecar with them, whatever their oom_score_adj. So the caps of all running tools add up to
less than the limit, and a tool that wants more than its cap gets ENOMEM instead.
"""

import fcntl
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import IO, NamedTuple

from podthaw.masking import mask
from podthaw.memory import MIB, own_cgroup_memory
from podthaw.text import clip

_MIN_CAP_MIB = 16  # perf and py-spy start in 12
_DEFAULT_LIMIT_MIB = 384  # for a sidecar that has no limit
_SIDECAR_RESERVE_MIB = 160  # the most that any input makes the sidecar take
_SIDECAR_GROWTH_MIB = 64  # on a large node the sidecar is above its reserve, and can still grow by this much
_OVERHEAD_MIB = 4  # a tool's stack and page tables, which RLIMIT_DATA does not count

_CONFINE = str(Path(__file__).with_name("confine.py"))
_NOBODY = 65534
_MAX_OUTPUT_BYTES = 1 << 20  # of output that is read whole
_LINE_END_BYTES = 16 << 10  # a long line is cut down to this much of each end
CUT = b"\0"  # stands for the middle of such a line
_CHUNK = 1 << 16
_EXIT_SECONDS = 2
# As libc, perf, Rust and Python say it.
_OUT_OF_MEMORY = re.compile(
    r"allocate memory|(?:out of|not enough) memory|memory allocation|MemoryError", re.IGNORECASE
)
_PEAK = re.compile(rb"\npeak KiB: (\d{1,12})\n$")  # as confine.py prints it
_MORE_MEMORY = "raise resources.limits.memory in the PodthawConfig"

_running_caps: dict[Popen[bytes], int] = {}  # in MiB. A tool that was killed counts until it has exited


class ToolFailed(Exception):
    """Its text is a clause, such as "perf did not finish in time"."""


class Rights(NamedTuple):
    mebibytes: int  # the tool gets less if the sidecar's own limit does not leave that much
    capabilities: tuple[str, ...] = ()
    as_root: bool = False
    sockets: bool = False
    measured: bool = False  # record its peak memory: for a tool that silently carries on after ENOMEM


def find_program(program: str) -> str:
    beside_python = os.path.dirname(sys.executable)
    if found := shutil.which(program) or shutil.which(program, path=beside_python):
        return found
    raise ToolFailed(f"{program} is not installed")


def _setpriv_command(rights: Rights) -> list[str]:
    if os.geteuid() != 0:
        return []
    capabilities = ",".join(["-all", *(f"+{name}" for name in rights.capabilities)])
    command = [find_program("setpriv"), f"--bounding-set={capabilities}", f"--inh-caps={capabilities}"]
    if not rights.as_root:
        command += [f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", f"--ambient-caps={capabilities}"]
    return command


def _scratch_file() -> IO[bytes]:
    """An unnamed file in append mode: a tool may reopen it as /dev/stdout, and write through both descriptors."""
    file = tempfile.TemporaryFile(prefix="podthaw-")  # noqa: SIM115
    os.fchmod(file.fileno(), 0o622)
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def _cut_middle(line: bytes) -> bytes:
    return line if len(line) <= 2 * _LINE_END_BYTES else line[:_LINE_END_BYTES] + CUT + line[-_LINE_END_BYTES:]


def _lines_of(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = map(_cut_middle, (rest + chunk).split(b"\n"))
        yield from lines
    if rest:
        yield rest


def _spare_mebibytes() -> int:
    for process in list(_running_caps):
        if process.poll() is not None:
            del _running_caps[process]
    limit = _DEFAULT_LIMIT_MIB
    reserve = _SIDECAR_RESERVE_MIB
    if memory := own_cgroup_memory():
        limit = memory.limit // MIB
        reserve = max(reserve, memory.held // MIB + _SIDECAR_GROWTH_MIB)
    return limit - reserve - sum(cap + _OVERHEAD_MIB for cap in _running_caps.values())


def memory_cap_for(name: str, rights: Rights, shares: int = 1) -> int:
    """The cap in MiB for the next of `shares` tools that will run side by side. Fails if too little is left to start it."""
    spare = _spare_mebibytes()
    if spare - _OVERHEAD_MIB < _MIN_CAP_MIB:
        raise ToolFailed(f"the sidecar's memory limit leaves no room for {name}; {_MORE_MEMORY}")
    return min(rights.mebibytes, max(_MIN_CAP_MIB, spare // shares - _OVERHEAD_MIB))


class ToolRun:
    """One confined process, which starts at once."""

    def __init__(
        self,
        name: str,
        command: list[str],
        rights: Rights,
        seconds: float,
        stdin: int | None = None,
        piped: bool = False,
        shares: int = 1,
    ) -> None:
        """A piped tool blocks until `lines` reads it. `shares` counts this tool and those that will start beside it."""
        self._name = name
        self._rights = rights
        self._deadline = time.monotonic() + seconds
        self._mebibytes = memory_cap_for(name, rights, shares)
        limits = map(str, (self._mebibytes, round(seconds) + 1, rights.sockets, rights.measured))
        confined = [sys.executable, "-I", "-S", _CONFINE, *limits, *_setpriv_command(rights), *command]
        self._out, self._errors = _scratch_file(), _scratch_file()
        self._process = subprocess.Popen(
            confined,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=subprocess.PIPE if piped else self._out,
            stderr=self._errors,
            env={"PATH": os.environ.get("PATH", ""), "HOME": "/nonexistent", "LC_ALL": "C", "MALLOC_ARENA_MAX": "1"},
            cwd="/",
            start_new_session=True,
        )
        _running_caps[self._process] = self._mebibytes

    def running(self) -> bool:
        return self._process.poll() is None and time.monotonic() < self._deadline

    def end(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # so that the next tool can have its memory
                self._process.wait(_EXIT_SECONDS)
        if self._process.stdout:
            self._process.stdout.close()
        self._out.close()
        self._errors.close()

    def filled_its_memory(self) -> bool:
        """Whether a measured tool reached its cap before it ended. The peak includes mapped files, so this is a hint."""
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 64))
        peak = _PEAK.search(self._errors.read(64))
        return peak is not None and int(peak[1]) >> 10 >= self._mebibytes

    def describe_cap(self) -> str:
        advice = f"; {_MORE_MEMORY}" if self._mebibytes < self._rights.mebibytes else ""
        return f"its {self._mebibytes} MiB of memory{advice}"

    def _failure(self, status: int) -> ToolFailed:
        self._errors.seek(0)
        errors = self._errors.read(4096).decode(errors="replace")
        if _OUT_OF_MEMORY.search(errors) or self.filled_its_memory():
            return ToolFailed(f"{self._name} ran out of {self.describe_cap()}")
        lines = (line.strip().removeprefix("Error:").strip() for line in errors.splitlines())
        ending = f"it was ended by signal {-status}" if status < 0 else f"status {status}"
        message = next(filter(None, lines), ending)
        return ToolFailed(f"{self._name} failed: {clip(mask(message), 200).rstrip('.')}")

    def _too_slow(self) -> ToolFailed:
        return ToolFailed(f"{self._name} did not finish in time")

    def _await_success(self) -> None:
        try:
            status = self._process.wait(max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise self._too_slow() from None
        if status:
            raise self._failure(status)

    def output(self) -> str:
        try:
            self._await_success()
            if self._out.seek(0, os.SEEK_END) > _MAX_OUTPUT_BYTES:
                raise ToolFailed(f"{self._name} printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
            self._out.seek(0)
            return self._out.read(_MAX_OUTPUT_BYTES).decode(errors="backslashreplace")
        finally:
            self.end()

    def _chunks_from(self, pipe: int) -> Iterator[bytes]:
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        while True:
            left = self._deadline - time.monotonic()
            if left <= 0 or not poller.poll(1000 * left):
                raise self._too_slow()
            if not (chunk := os.read(pipe, _CHUNK)):
                break
            yield chunk
        self._await_success()

    def lines(self) -> Iterator[bytes]:
        """Streams the output, so that its size costs no memory. The caller must `end` the run."""
        if self._process.stdout:
            return _lines_of(self._chunks_from(self._process.stdout.fileno()))
        self._await_success()
        self._out.seek(0)
        return _lines_of(iter(partial(self._out.read, _CHUNK), b""))
