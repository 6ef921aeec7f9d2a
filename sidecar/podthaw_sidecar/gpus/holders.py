"""Finds the pods' processes that have an NVIDIA device open, from /proc alone, which does not touch the driver."""

import os
import select
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from podthaw.kernel.tree import Tree
from podthaw.rules.samples import ProcessSample

Processes = Mapping[int, tuple[str, ProcessSample]]  # each with its pod's UID

DEVICES = "/dev/nvidia"
LINKS_AT_ONCE = 1000
SEARCH_AGAIN_SECONDS = 300
# NVIDIA's own daemons and tools, which have a device open on a node where no GPU pod runs.
_MANAGERS = ("nvidia-", "nvidia_gpu", "nv-", "dcgm-", "gpu-feature-", "gpu-kubelet-")
_WITHOUT_PIDFD_SECONDS = 0.2


def open_files(tree: Tree, pid: int) -> dict[str, str]:
    """The targets of a process's lowest descriptors, by number."""
    links = {}
    for number in sorted(tree.names(f"proc/{pid}/fd"), key=len)[:LINKS_AT_ONCE]:
        with suppress(OSError):
            links[number] = os.readlink(f"{tree.prefix}proc/{pid}/fd/{number}")
    return links


class Holder(NamedTuple):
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
    holder: Holder | None


class HolderSearch:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._searches: dict[int, _Search] = {}
        self._references: bytes | None = None
        self._due_at = 0.0

    def _holder(self, process: ProcessSample, files: Mapping[str, str]) -> Holder | None:
        stat, folder = process.stat, f"{self._tree.prefix}proc/{process.stat.pid}/fd"
        links = tuple(f"{folder}/{number}" for number, target in files.items() if target.startswith(DEVICES))
        return Holder(stat.pid, stat.start_ticks, stat.command.startswith(_MANAGERS), links) if links else None

    def _search(self, processes: Processes, now: float) -> None:
        """A few processes at a time, the new ones first."""
        searches = self._searches = {pid: search for pid, search in self._searches.items() if pid in processes}
        left = LINKS_AT_ONCE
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

    def all(self, processes: Processes, now: float) -> list[Holder]:
        # Each open device counts as a reference to the module, so while that count stands there is little to find.
        before, self._references = self._references, self._tree.read("sys/module/nvidia/refcnt")
        if self._references != before or now >= self._due_at or processes.keys() != self._searches.keys():
            self._search(processes, now)
        return [search.holder for search in self._searches.values() if search.holder and search.holder.still_holds()]

    def one(self, process: ProcessSample) -> Holder | None:
        """For a process that NVML has named, which need not wait for its turn."""
        pid = process.stat.pid
        last = self._searches.get(pid)
        if last and last.holder and last.holder.start_ticks == process.stat.start_ticks and last.holder.still_holds():
            return last.holder
        holder = self._holder(process, open_files(self._tree, pid))
        if last:
            self._searches[pid] = last._replace(holder=holder)
        return holder
