"""MERGED"""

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

# MERGED: Divides among the tools the memory that the sidecar's own limit leaves.
# MERGED:
# MERGED: The tools run in the sidecar's cgroup. On cgroup v2 the kubelet sets memory.oom.group there, so if they reached its limit,
# MERGED: the kernel would kill the sidecar with them, whatever their oom_score_adj. So the caps of all tools that run add up to
# MERGED: less than the limit, and a tool that wants more than its cap gets ENOMEM instead.

# All in MiB.
LEAST_CAP = 16  # perf and py-spy start in 12
_DEFAULT_LIMIT = 384  # for a sidecar that has no limit
_SIDECAR_RESERVE = 160  # the most that any input makes the sidecar take
_SIDECAR_GROWTH = 64  # a sidecar that is larger for its node's size can still grow by this much
_BESIDE_THE_CAP = 4  # a tool's stack and page tables, which RLIMIT_DATA does not count

_caps: dict[Popen[bytes], int] = {}  # a tool that was killed counts until it has exited


def _spare() -> int:
    for process in [process for process in _caps if process.poll() is not None]:
        del _caps[process]
    limit, reserve = _DEFAULT_LIMIT, _SIDECAR_RESERVE
    if memory := own_cgroup_memory():
        limit, reserve = memory.limit // MIB, max(reserve, memory.held // MIB + _SIDECAR_GROWTH)
    return limit - reserve - sum(cap + _BESIDE_THE_CAP for cap in _caps.values())


def cap_for(wanted: int, shares: int = 1) -> int | None:
    """For the next of `shares` tools that will run side by side. None if there is too little for it to start."""
    spare = _spare()
    if spare - _BESIDE_THE_CAP < LEAST_CAP:
        return None
    return min(wanted, max(LEAST_CAP, spare // shares - _BESIDE_THE_CAP))


def charge(process: Popen[bytes], cap: int) -> None:
    _caps[process] = cap


# MERGED: Runs the programs that parse a tenant's memory and binaries, each with a deadline, a memory cap and few rights.

_CONFINE = str(Path(__file__).with_name("confine.py"))
_NOBODY = 65534
_MOST_OUTPUT_BYTES = 1 << 20  # of output that is read whole
_LINE_END_BYTES = 16 << 10  # what is kept of each end of a longer line
CUT = b"\0"  # stands for the middle of such a line
_CHUNK = 1 << 16
_EXIT_SECONDS = 2
# As libc, perf, Rust and Python say it.
_OUT_OF_MEMORY = re.compile(
    r"allocate memory|(?:out of|not enough) memory|memory allocation|MemoryError", re.IGNORECASE
)
_PEAK = re.compile(rb"\npeak KiB: (\d{1,12})\n$")  # as confine.py prints it
_MORE_MEMORY = "raise resources.limits.memory in the PodthawConfig"


class ToolFailed(Exception):
    """Its text is a clause, such as "perf did not finish in time"."""


class Rights(NamedTuple):
    mebibytes: int  # at most: it gets less if the sidecar's own limit does not leave that much
    capabilities: tuple[str, ...] = ()
    as_root: bool = False
    sockets: bool = False
    measured: bool = False  # for a tool that goes on without a word when it gets no memory


def find(program: str) -> str:
    beside_python = os.path.dirname(sys.executable)
    if found := shutil.which(program) or shutil.which(program, path=beside_python):
        return found
    raise ToolFailed(f"{program} is not installed")


def _setpriv_command(rights: Rights) -> list[str]:
    if os.geteuid() != 0:
        return []
    kept = ",".join(["-all", *(f"+{name}" for name in rights.capabilities)])
    user = [f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", f"--ambient-caps={kept}"]
    return [find("setpriv"), f"--bounding-set={kept}", f"--inh-caps={kept}", *([] if rights.as_root else user)]


def _scratch() -> IO[bytes]:
    """It has no name. A tool may open it again as /dev/stdout, and its other lines must not overwrite those."""
    file = tempfile.TemporaryFile(prefix="podthaw-")  # noqa: SIM115
    os.fchmod(file.fileno(), 0o622)
    fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
    return file


def _both_ends(line: bytes) -> bytes:
    return line if len(line) <= 2 * _LINE_END_BYTES else line[:_LINE_END_BYTES] + CUT + line[-_LINE_END_BYTES:]


def _lines_of(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = map(_both_ends, (rest + chunk).split(b"\n"))
        yield from lines
    if rest:
        yield rest


def memory_for(name: str, rights: Rights, shares: int = 1) -> int:
    if (mebibytes := cap_for(rights.mebibytes, shares)) is None:
        raise ToolFailed(f"the sidecar's memory limit leaves no room for {name}; {_MORE_MEMORY}")
    return mebibytes


class Run:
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
        """Read a piped tool at once, with `lines`. `shares` counts it and the tools that will start beside it."""
        self._name, self._deadline = name, time.monotonic() + seconds
        self._rights, self._mebibytes = rights, memory_for(name, rights, shares)
        limits = map(str, (self._mebibytes, round(seconds) + 1, rights.sockets, rights.measured))
        confined = [sys.executable, "-I", "-S", _CONFINE, *limits, *_setpriv_command(rights), *command]
        self._out, self._errors = _scratch(), _scratch()
        self._process = subprocess.Popen(
            confined,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=subprocess.PIPE if piped else self._out,
            stderr=self._errors,
            env={"PATH": os.environ.get("PATH", ""), "HOME": "/nonexistent", "LC_ALL": "C", "MALLOC_ARENA_MAX": "1"},
            cwd="/",
            start_new_session=True,
        )
        charge(self._process, self._mebibytes)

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
        """Of a measured tool that has ended. The peak includes mapped files, so it may still have had enough."""
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 64))
        peak = _PEAK.search(self._errors.read(64))
        return peak is not None and int(peak[1]) >> 10 >= self._mebibytes

    def memory_in_words(self) -> str:
        advice = f"; {_MORE_MEMORY}" if self._mebibytes < self._rights.mebibytes else ""
        return f"its {self._mebibytes} MiB of memory{advice}"

    def _failure(self, status: int) -> ToolFailed:
        self._errors.seek(0)
        errors = self._errors.read(4096).decode(errors="replace")
        if _OUT_OF_MEMORY.search(errors) or self.filled_its_memory():
            return ToolFailed(f"{self._name} ran out of {self.memory_in_words()}")
        lines = (line.strip().removeprefix("Error:").strip() for line in errors.splitlines())
        ending = f"it was ended by signal {-status}" if status < 0 else f"status {status}"
        said = next(filter(None, lines), ending)
        return ToolFailed(f"{self._name} failed: {clip(mask(said), 200).rstrip('.')}")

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
            if self._out.seek(0, os.SEEK_END) > _MOST_OUTPUT_BYTES:
                raise ToolFailed(f"{self._name} printed more than {_MOST_OUTPUT_BYTES >> 20} MiB")
            self._out.seek(0)
            return self._out.read(_MOST_OUTPUT_BYTES).decode(errors="backslashreplace")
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
        """One at a time, so that output of any size takes no memory. The caller must `end` the run."""
        if self._process.stdout:
            return _lines_of(self._chunks_from(self._process.stdout.fileno()))
        self._await_success()
        self._out.seek(0)
        return _lines_of(iter(partial(self._out.read, _CHUNK), b""))
