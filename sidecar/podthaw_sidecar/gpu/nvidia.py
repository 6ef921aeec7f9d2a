"""Reads NVIDIA's GPUs, through a helper process that loads the node's own NVML.

The helper has the driver's devices open and its library mapped, so while it lives the driver cannot be unloaded. To
upgrade the driver, the GPU Operator evicts the GPU pods and its own, and then tries to unload it at once. It does not
evict the sidecar. So the helper starts only when a pod's process has a device open, stays only while NVML names such
a process, and is killed the moment that the last of them ends.

`HolderSearch` finds those processes from /proc alone, which does not touch the driver.
"""

import os
import re
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from podthaw.node import parse
from podthaw.node.tree import Tree
from podthaw.usage.gpus import GpuUse
from podthaw.usage.samples import ProcessSample

Processes = Mapping[int, tuple[str, ProcessSample]]  # each with its pod's UID

DEVICES = "/dev/nvidia"
LINKS_PER_SEARCH = 1000
SEARCH_AGAIN_SECONDS = 300
# NVIDIA's own daemons and tools, which have a device open on a node where no GPU pod runs.
_MANAGERS = ("nvidia-", "nvidia_gpu", "nv-", "dcgm-", "gpu-feature-", "gpu-kubelet-")
_WITHOUT_PIDFD_SECONDS = 0.2

NVML_TIMEOUT_SECONDS = 20
RETRY_SECONDS = 300  # starting NVML can take seconds of CPU
_GUARD_SECONDS = 10  # within which the guard notices a process that closes its devices and lives on
_HELPER = str(Path(__file__).with_name("nvml_helper.py"))
# Where distributions put libnvidia-ml.so, on the node and in the GPU Operator's driver container.
_LIBRARY_FOLDERS = [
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


def open_files(tree: Tree, pid: int) -> dict[str, str]:
    """The targets of a process's lowest descriptors, by number."""
    links = {}
    for number in sorted(tree.names(f"proc/{pid}/fd"), key=len)[:LINKS_PER_SEARCH]:
        with suppress(OSError):
            links[number] = os.readlink(f"{tree.prefix}proc/{pid}/fd/{number}")
    return links


class DeviceHolder(NamedTuple):
    """A process that has an NVIDIA device open."""

    pid: int
    start_ticks: int
    is_manager: bool
    links: tuple[str, ...]  # the paths in /proc of its descriptors of the devices

    def still_holds(self) -> bool:
        for link in self.links:
            with suppress(OSError):
                if os.readlink(link).startswith(DEVICES):
                    return True
        return False

    def wait(self, seconds: float) -> None:
        """Returns early when the process ends."""
        try:
            pidfd = os.pidfd_open(self.pid)
        except OSError:  # before Linux 5.3, or it has just ended
            time.sleep(_WITHOUT_PIDFD_SECONDS)
            return
        try:
            poller = select.poll()
            poller.register(pidfd, select.POLLIN)
            poller.poll(1000 * seconds)
        finally:
            os.close(pidfd)


class _Search(NamedTuple):
    at: float
    references: bytes | None
    holder: DeviceHolder | None


class HolderSearch:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._searches: dict[int, _Search] = {}
        self._references: bytes | None = None
        self._due_at = 0.0

    def _holder(self, process: ProcessSample, files: Mapping[str, str]) -> DeviceHolder | None:
        stat = process.stat
        folder = f"{self._tree.prefix}proc/{process.stat.pid}/fd"
        links = tuple(f"{folder}/{number}" for number, target in files.items() if target.startswith(DEVICES))
        return DeviceHolder(stat.pid, stat.start_ticks, stat.command.startswith(_MANAGERS), links) if links else None

    def _search(self, processes: Processes, now: float) -> None:
        """Reads the descriptors of a few processes in each call, the new processes first."""
        searches = self._searches = {pid: search for pid, search in self._searches.items() if pid in processes}
        left = LINKS_PER_SEARCH
        for pid in sorted(processes, key=lambda pid: searches[pid].at if pid in searches else 0):
            last = searches.get(pid)
            if last and last.references == self._references and now - last.at < SEARCH_AGAIN_SECONDS:
                continue
            if left <= 0:
                self._due_at = now
                return
            # Few containers are given the devices, and one look at /dev costs less than a look at every descriptor.
            has_devices = os.access(f"{self._tree.prefix}proc/{pid}/root/dev/nvidiactl", os.F_OK, follow_symlinks=False)
            files = open_files(self._tree, pid) if has_devices else {}
            searches[pid] = _Search(now, self._references, self._holder(processes[pid][1], files))
            left -= len(files) + 1
        self._due_at = min((search.at for search in searches.values()), default=now) + SEARCH_AGAIN_SECONDS

    def all(self, processes: Processes, now: float) -> list[DeviceHolder]:
        # Each open device counts as a reference to the module, so while that count is unchanged there is little to find.
        before = self._references
        self._references = self._tree.read("sys/module/nvidia/refcnt")
        if self._references != before or now >= self._due_at or processes.keys() != self._searches.keys():
            self._search(processes, now)
        return [search.holder for search in self._searches.values() if search.holder and search.holder.still_holds()]

    def one(self, process: ProcessSample) -> DeviceHolder | None:
        """Checks a process that NVML has named, without waiting for its turn in the search."""
        pid = process.stat.pid
        last = self._searches.get(pid)
        if last and last.holder and last.holder.start_ticks == process.stat.start_ticks and last.holder.still_holds():
            return last.holder
        holder = self._holder(process, open_files(self._tree, pid))
        if last:
            self._searches[pid] = last._replace(holder=holder)
        return holder


class _HelperReply(msgspec.Struct):
    uses: list[tuple[str, int, int | None, int | None]] | None = None  # None if NVML did not start
    problem: str | None = None


class _Helper:
    """The process, and a thread that kills it when none of `holders` has a device open, also in the middle of a call."""

    def __init__(self, library: str, holders: Sequence[DeviceHolder]) -> None:
        self.holders = holders  # replaced whole, since the thread reads it
        self.released = False
        command = [sys.executable, "-I", _HELPER, library]
        self.process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        threading.Thread(target=self._guard, name="nvml-guard", daemon=True).start()

    def _guard(self) -> None:
        while not self.released:
            if holder := next(filter(DeviceHolder.still_holds, self.holders), None):
                holder.wait(_GUARD_SECONDS)
            else:
                self.release()

    def release(self) -> None:
        self.released = True
        self.process.kill()


class Nvidia:
    def __init__(self, tree: Tree, machine: str) -> None:
        """`machine` is the folder under which the node's own files are."""
        self._tree = tree
        self._machine = machine
        self._helper: _Helper | None = None
        self._driver: bytes | None = None
        self._retry_at = float("-inf")  # after a failure
        self._failure: str | None = None
        self._unknown_to_nvml: dict[DeviceHolder, float] = {}  # holders that NVML did not name, with when to ask again
        self.problem: str | None = None

    def _library(self, driver: str) -> str | None:
        """The path of libnvidia-ml.so. Only the library of the driver's own version works with it."""
        # NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5 22:23:56 UTC 2024
        version = re.search(r"\s(\d{3,}\.\d+(?:\.\d+)?)\s", driver)
        if version is None:
            return None
        paths = (f"{self._machine}{folder}/libnvidia-ml.so.{version[1]}" for folder in _LIBRARY_FOLDERS)
        return next(filter(os.path.isfile, paths), None)

    def stop(self) -> None:
        """Kills the helper. If it hangs in the driver it stays in `_helper`, so that no second one is started."""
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
        with suppress(OSError):  # if the helper has ended, its last line says why
            stdin.write(b"\n")
        line = b""
        deadline = time.monotonic() + NVML_TIMEOUT_SECONDS
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if not poller.poll(1000 * max(0, deadline - time.monotonic())):
                return self._give_up(f"NVIDIA's driver has not answered for {NVML_TIMEOUT_SECONDS} s")
            if not (more := stdout.read(65536)):
                return [] if helper.released else self._give_up("NVML crashed")
            line += more
        try:
            answer = msgspec.json.decode(line.splitlines()[-1], type=_HelperReply)
        except msgspec.DecodeError:
            return self._give_up("NVML gave an answer that cannot be read")
        if answer.uses is None:
            return self._give_up(answer.problem or "NVML does not start")
        self.problem = answer.problem
        return [GpuUse(*use) for use in answer.uses]

    def _start(self, driver: bytes, holders: Sequence[DeviceHolder]) -> _Helper | None:
        now = time.monotonic()
        self._unknown_to_nvml = {holder: at for holder, at in self._unknown_to_nvml.items() if now < at}
        if not holders:
            self.problem = None
            return None
        if now < self._retry_at:
            self.problem = self._failure
            return None
        if all(holder in self._unknown_to_nvml for holder in holders):
            return None
        # Looked for at each start: the GPU Operator mounts a new driver's files only after it has loaded the module.
        if (library := self._library(parse.text(driver))) is None:
            self.problem = "the node has NVIDIA's driver, and its libnvidia-ml.so is in no known folder"
            return None
        return _Helper(library, holders)

    def uses(self, find_holders: Callable[[], Sequence[DeviceHolder]]) -> list[GpuUse]:
        """`find_holders` gives the pods' processes that may be using a GPU. Follow this with `keep_running_for`."""
        driver = self._tree.read("proc/driver/nvidia/version")
        if driver != self._driver:
            self.stop()
            self._driver = driver
            self._retry_at = float("-inf")
            self._unknown_to_nvml = {}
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

    def keep_running_for(self, users: Sequence[DeviceHolder]) -> None:
        """`users` are the holders that NVML has just named. With none, the helper is stopped."""
        if self._helper is None or self._helper.released:
            return
        if users:
            self._helper.holders = users
        else:
            self._unknown_to_nvml = dict.fromkeys(self._helper.holders, time.monotonic() + RETRY_SECONDS)
            self.stop()
