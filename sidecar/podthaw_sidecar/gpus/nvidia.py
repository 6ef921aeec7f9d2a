"""NVIDIA's GPUs, through a helper process that loads the node's own NVML.

The helper has the driver's devices open and its library mapped, so while it lives the driver cannot be unloaded. To
upgrade the driver, the GPU Operator evicts the GPU pods and its own, and then tries to unload it at once. It does not
evict the sidecar. So the helper starts only when a pod's process has a device open, stays only while NVML names such
a process, and is killed the moment that the last of them ends.
"""

import os
import re
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.usage.gpus import GpuUse
from podthaw_sidecar.gpus.holders import Holder

ANSWER_SECONDS = 20
RETRY_SECONDS = 300  # starting NVML can take seconds of CPU
_GUARD_SECONDS = 10  # within which the guard notices a process that closes its devices and lives on
_HELPER = str(Path(__file__).with_name("nvml_helper.py"))
# Those of distributions, on the node and in the GPU Operator's driver container.
_FOLDERS = [
    f"{top}{folder}"
    for top in ("", "run/nvidia/driver/")
    for folder in ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib")
] + [
    "usr/lib/x86_64-linux-gnu/nvidia/current",  # Debian
    "home/kubernetes/bin/nvidia/lib64",  # GKE
    "usr/local/lib",  # Talos
    "usr/local/glibc/usr/lib",  # Talos 1.8 to 1.12
    "usr/lib/nvidia/tesla",  # Bottlerocket
]


class _Answer(msgspec.Struct):
    uses: list[tuple[str, int, int | None, int | None]] | None = None  # None if NVML did not start
    problem: str | None = None


class _Helper:
    """The process, and a thread that kills it when none of `holders` has a device open, also in the middle of a call."""

    def __init__(self, library: str, holders: Sequence[Holder]) -> None:
        self.holders = holders  # replaced whole, since the thread reads it
        self.released = False
        pipe, command = subprocess.PIPE, [sys.executable, "-I", _HELPER, library]
        self.process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        threading.Thread(target=self._guard, name="nvml-guard", daemon=True).start()

    def _guard(self) -> None:
        while not self.released:
            if holder := next(filter(Holder.still_holds, self.holders), None):
                holder.wait(_GUARD_SECONDS)
            else:
                self.release()

    def release(self) -> None:
        self.released = True
        self.process.kill()


class Nvidia:
    def __init__(self, tree: Tree, machine: str) -> None:
        """`machine` is the folder under which the node's own files are."""
        self._tree, self._machine = tree, machine
        self._helper: _Helper | None = None
        self._driver: bytes | None = None
        self._retry_at = float("-inf")  # after a failure
        self._failure: str | None = None
        self._passed_over: dict[Holder, float] = {}  # those of which NVML knew nothing, with when to ask again
        self.problem: str | None = None

    def _library(self, driver: str) -> str | None:
        """Only the one of the driver's own version works with it."""
        version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", driver)
        paths = (f"{self._machine}{folder}/libnvidia-ml.so.{version[1]}" for folder in _FOLDERS) if version else ()
        return next(filter(os.path.isfile, paths), None)

    def stop(self) -> None:
        """One that hangs in the driver stays until that lets it go, and no other is started beside it."""
        if self._helper:
            self._helper.release()
            with suppress(subprocess.TimeoutExpired, OSError, ValueError):
                self._helper.process.communicate(timeout=1)
            if self._helper.process.poll() is not None:
                self._helper = None

    def _give_up(self, problem: str) -> list[GpuUse]:
        self.stop()
        self.problem = self._failure = problem
        self._retry_at = time.monotonic() + RETRY_SECONDS
        return []

    def _ask(self, helper: _Helper) -> list[GpuUse]:
        stdin, stdout = helper.process.stdin, helper.process.stdout
        assert stdin and stdout
        with suppress(OSError):  # it has said why it ended
            stdin.write(b"\n")
        line, deadline, poller = b"", time.monotonic() + ANSWER_SECONDS, select.poll()
        poller.register(stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if not poller.poll(1000 * max(0, deadline - time.monotonic())):
                return self._give_up(f"NVIDIA's driver has not answered for {ANSWER_SECONDS} s")
            if not (more := stdout.read(65536)):
                return [] if helper.released else self._give_up("NVML crashed")
            line += more
        try:
            answer = msgspec.json.decode(line.splitlines()[-1], type=_Answer)
        except msgspec.DecodeError:
            return self._give_up("NVML gave an answer that cannot be read")
        if answer.uses is None:
            return self._give_up(answer.problem or "NVML does not start")
        self.problem = answer.problem
        return [GpuUse(*use) for use in answer.uses]

    def _start(self, driver: bytes, holders: Sequence[Holder]) -> _Helper | None:
        now = time.monotonic()
        self._passed_over = {holder: at for holder, at in self._passed_over.items() if now < at}
        if not holders:
            self.problem = None
            return None
        if now < self._retry_at:
            self.problem = self._failure
            return None
        if all(holder in self._passed_over for holder in holders):
            return None
        # Looked for at each start: the GPU Operator mounts a new driver's files only after it has loaded the module.
        if (library := self._library(parse.text(driver))) is None:
            self.problem = "the node has NVIDIA's driver, and its libnvidia-ml.so is in no known folder"
            return None
        return _Helper(library, holders)

    def uses(self, find_holders: Callable[[], Sequence[Holder]]) -> list[GpuUse]:
        """`find_holders` gives the pods' processes that may be using a GPU. Follow this with `stay_for`."""
        driver = self._tree.read("proc/driver/nvidia/version")
        if driver != self._driver:
            self.stop()
            self._driver = driver
            self._retry_at = float("-inf")
            self._passed_over = {}
        if self._helper and self._helper.released:
            self.stop()
        if self._helper and self._helper.released:
            self.problem = self.problem or "NVML hangs"
            return []
        if driver is None:
            self.problem = None
            return []
        if self._helper is None:
            self._helper = self._start(driver, find_holders())
        return self._ask(self._helper) if self._helper else []

    def stay_for(self, users: Sequence[Holder]) -> None:
        """`users` are the holders that NVML has just named. With none, the driver is let go."""
        if self._helper is None or self._helper.released:
            return
        if users:
            self._helper.holders = users
        else:
            self._passed_over = dict.fromkeys(self._helper.holders, time.monotonic() + RETRY_SECONDS)
            self.stop()
