"""Runs the programs that parse a tenant's memory and binaries, each with a deadline, a memory cap and few rights."""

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
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from podthaw.rules.text import clip

_CONFINE = str(Path(__file__).with_name("confine.py"))
_NOBODY = 65534
_MOST_OUTPUT_BYTES = 24 << 20
_LINE_END_BYTES = 16 << 10  # what is kept of each end of a longer line


class ToolFailed(Exception):
    """Its text is a clause, such as "perf did not finish in time"."""


class Rights(NamedTuple):
    mebibytes: int  # the sidecar's own limit leaves 300 for all that run at once
    capabilities: tuple[str, ...] = ()
    as_root: bool = False
    sockets: bool = False


def find(program: str) -> str:
    beside_python = os.path.dirname(sys.executable)
    if found := shutil.which(program) or shutil.which(program, path=beside_python):
        return found
    raise ToolFailed(f"{program} is not installed")


def _dropping(rights: Rights) -> list[str]:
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
    return line if len(line) <= 2 * _LINE_END_BYTES else line[:_LINE_END_BYTES] + line[-_LINE_END_BYTES:]


class Run:
    def __init__(
        self,
        name: str,
        command: list[str],
        rights: Rights,
        seconds: float,
        stdin: int | None = None,
        piped: bool = False,
    ) -> None:
        """Read a piped tool with `lines`, and any other with `output`."""
        self._name, self._deadline = name, time.monotonic() + seconds
        limits = map(str, (rights.mebibytes, round(seconds) + 1, rights.sockets))
        confined = [sys.executable, "-I", "-S", _CONFINE, *limits, *_dropping(rights), *command]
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

    def running(self) -> bool:
        return self._process.poll() is None and time.monotonic() < self._deadline

    def end(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        if self._process.stdout:
            self._process.stdout.close()
        self._out.close()
        self._errors.close()

    def _reason(self, status: int) -> str:
        self._errors.seek(0)
        lines = self._errors.read(4096).decode(errors="replace").splitlines()
        said = next(filter(None, (re.sub("^Error:", "", line.strip()).strip() for line in lines)), None)
        return clip(said or (f"it was ended by signal {-status}" if status < 0 else f"status {status}"), 200).rstrip(
            "."
        )

    def _too_slow(self) -> ToolFailed:
        return ToolFailed(f"{self._name} did not finish in time")

    def _await_success(self) -> None:
        try:
            status = self._process.wait(max(0, self._deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise self._too_slow() from None
        if status:
            raise ToolFailed(f"{self._name} failed: {self._reason(status)}")

    def output(self) -> str:
        try:
            self._await_success()
            if self._out.seek(0, os.SEEK_END) > _MOST_OUTPUT_BYTES:
                raise ToolFailed(f"{self._name} printed more than {_MOST_OUTPUT_BYTES >> 20} MiB")
            self._out.seek(0)
            return self._out.read(_MOST_OUTPUT_BYTES).decode(errors="backslashreplace")
        finally:
            self.end()

    def lines(self) -> Iterator[bytes]:
        """As the tool prints them, so that output of any size takes no memory. The caller must `end` the run."""
        assert self._process.stdout
        pipe, poller, rest = self._process.stdout.fileno(), select.poll(), b""
        poller.register(pipe, select.POLLIN)
        while True:
            left = self._deadline - time.monotonic()
            if left <= 0 or not poller.poll(1000 * left):
                raise self._too_slow()
            if not (more := os.read(pipe, 1 << 16)):
                break
            *lines, rest = map(_both_ends, (rest + more).split(b"\n"))
            yield from lines
        self._await_success()
        if rest:
            yield rest
