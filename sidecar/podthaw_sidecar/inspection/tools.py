"""Runs the programs that parse a tenant's memory and binaries, each with a deadline, a memory cap and few rights."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from podthaw.rules.text import clip

_CONFINE = str(Path(__file__).with_name("confine.py"))
_NOBODY = 65534
_MOST_OUTPUT_BYTES = 24 << 20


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


class Run:
    def __init__(self, name: str, command: list[str], rights: Rights, seconds: float, stdin: int | None = None) -> None:
        self._name, self._deadline = name, time.monotonic() + seconds
        limits = map(str, (rights.mebibytes, round(seconds) + 1, rights.sockets))
        confined = [sys.executable, "-I", "-S", _CONFINE, *limits, *_dropping(rights), *command]
        self._out, self._errors = _scratch(), _scratch()
        self._process = subprocess.Popen(
            confined,
            stdin=subprocess.DEVNULL if stdin is None else stdin,
            stdout=self._out,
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
        self._out.close()
        self._errors.close()

    def _reason(self, status: int) -> str:
        self._errors.seek(0)
        lines = self._errors.read(4096).decode(errors="replace").splitlines()
        said = next(filter(None, (re.sub("^Error:", "", line.strip()).strip() for line in lines)), None)
        return clip(said or (f"it was ended by signal {-status}" if status < 0 else f"status {status}"), 200).rstrip(
            "."
        )

    def output(self) -> str:
        try:
            if status := self._process.wait(max(0, self._deadline - time.monotonic())):
                raise ToolFailed(f"{self._name} failed: {self._reason(status)}")
            self._out.seek(0)
            return self._out.read(_MOST_OUTPUT_BYTES).decode(errors="backslashreplace")
        except subprocess.TimeoutExpired:
            raise ToolFailed(f"{self._name} did not finish in time") from None
        finally:
            self.end()
