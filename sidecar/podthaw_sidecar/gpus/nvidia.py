"""NVIDIA's GPUs, through a helper process that loads the node's own NVML."""

import os
import re
import select
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.usage.gpus import GpuUse

ANSWER_SECONDS = 20
RETRY_SECONDS = 300  # starting NVML can take seconds of CPU
_HELPER = str(Path(__file__).with_name("nvml_helper.py"))
# Those of distributions, and then of the GPU Operator's driver container, GKE and Talos.
_FOLDERS = [
    f"{top}{folder}"
    for top in ("", "run/nvidia/driver/")
    for folder in ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib")
] + ["usr/lib/x86_64-linux-gnu/nvidia/current", "home/kubernetes/bin/nvidia/lib64", "usr/local/glibc/usr/lib"]


class _Answer(msgspec.Struct):
    uses: list[tuple[str, int, int | None, int | None]] = []
    problem: str | None = None


class Nvidia:
    def __init__(self, tree: Tree, machine: str) -> None:
        """`machine` is the folder under which the node's own files are."""
        self._tree, self._machine = tree, machine
        self._helper: subprocess.Popen[bytes] | None = None
        self._retry_at = float("-inf")
        self.problem: str | None = None

    def _library(self, driver: str) -> str | None:
        """Only the one of the driver's own version works with it."""
        version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", driver)
        paths = (f"{self._machine}{folder}/libnvidia-ml.so.{version[1]}" for folder in _FOLDERS) if version else ()
        return next(filter(os.path.isfile, paths), None)

    def stop(self) -> None:
        """One that hangs in the driver stays until that lets it go, and no other is started beside it."""
        if self._helper:
            self._helper.kill()
            with suppress(subprocess.TimeoutExpired, OSError):
                self._helper.communicate(timeout=1)
            self._helper = self._helper if self._helper.poll() is None else None

    def _give_up(self, problem: str) -> list[GpuUse]:
        self.stop()
        self.problem, self._retry_at = problem, time.monotonic() + RETRY_SECONDS
        return []

    def _ask(self, helper: subprocess.Popen[bytes]) -> list[GpuUse]:
        assert helper.stdin and helper.stdout
        with suppress(OSError):  # it has said why it ended
            helper.stdin.write(b"\n")
        line, deadline, poller = b"", time.monotonic() + ANSWER_SECONDS, select.poll()
        poller.register(helper.stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if not poller.poll(1000 * max(0, deadline - time.monotonic())):
                return self._give_up(f"NVIDIA's driver has not answered for {ANSWER_SECONDS} s")
            if not (more := helper.stdout.read(65536)):
                return self._give_up("NVML crashed")
            line += more
        try:
            answer = msgspec.json.decode(line.splitlines()[-1], type=_Answer)
        except msgspec.DecodeError:
            return self._give_up("NVML gave an answer that cannot be read")
        if answer.problem and not answer.uses and "does not start" in answer.problem:
            return self._give_up(answer.problem)
        self.problem = answer.problem
        return [GpuUse(*use) for use in answer.uses]

    def uses(self) -> list[GpuUse]:
        if (driver := self._tree.read("proc/driver/nvidia/version")) is None:
            self.stop()
            self.problem = None
            return []
        if time.monotonic() < self._retry_at:
            return []
        if self._helper is None:
            if (library := self._library(parse.text(driver))) is None:
                return self._give_up("the node has NVIDIA's driver, and its libnvidia-ml.so is in no known folder")
            pipe, command = subprocess.PIPE, [sys.executable, "-I", _HELPER, library]
            self._helper = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        elif self._helper.stdin is None or self._helper.stdin.closed:  # it was killed, and had not gone
            self._give_up(self.problem or "NVML hangs")
            self._retry_at = self._retry_at if self._helper else 0
            return []
        return self._ask(self._helper)
