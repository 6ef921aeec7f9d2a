"""Finds the GPU use of each pod, beside the sampling loop. On a node with no GPU it looks at two paths a minute."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from podthaw.kernel import drm
from podthaw.rules.samples import ProcessSample
from podthaw.rules.usage.gpus import GpuUse
from podthaw_sidecar.gpus.nvidia import Nvidia
from podthaw_sidecar.sampling.sampler import Sampler, clock
from podthaw_sidecar.sampling.slow_collector import SlowCollector

SECONDS, _WITHOUT_A_GPU_SECONDS = 10, 60
_LINKS_AT_ONCE, _SEARCH_AGAIN_SECONDS = 1000, 300

Processes = Mapping[int, tuple[str, ProcessSample]]  # each with its pod's UID


class _Devices(NamedTuple):
    """Those that a process has open."""

    at: float
    start_ticks: int
    open_files: int | None
    nvidia: bool
    drm: tuple[str, ...]


class GpuReader:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._tree = sampler, sampler.tree
        prefix = self._tree.prefix
        self.nvidia = Nvidia(self._tree, "/proc/1/root/" if prefix == "/" else prefix)
        self._devices: dict[int, _Devices] = {}
        self._clients: dict[tuple[str, int], tuple[float, drm.DrmClient]] = {}

    def collector(self) -> SlowCollector[bool]:
        return SlowCollector("the GPUs", self.read, lambda any_gpu: SECONDS if any_gpu else _WITHOUT_A_GPU_SECONDS)

    def _search(self, pids: list[int], processes: Processes) -> None:
        """A few processes at a time, and each again when its number of descriptors has changed."""
        now, left = clock(), _LINKS_AT_ONCE
        for pid in sorted(pids, key=lambda pid: self._devices[pid].at if pid in self._devices else 0):
            process, known = processes[pid][1], self._devices.get(pid)
            if known and known.open_files == process.open_files and now - known.at < _SEARCH_AGAIN_SECONDS:
                continue
            if left <= 0:
                return
            links = {}
            for number in sorted(self._tree.names(f"proc/{pid}/fd"), key=len)[:_LINKS_AT_ONCE]:
                with suppress(OSError):
                    links[number] = os.readlink(f"{self._tree.prefix}proc/{pid}/fd/{number}")
            left -= len(links) + 1
            nvidia = any(link.startswith("/dev/nvidia") for link in links.values())
            clients = tuple(number for number, link in links.items() if link.startswith(("/dev/dri/", "/dev/accel/")))
            self._devices[pid] = _Devices(now, process.stat.start_ticks, process.open_files, nvidia, clients)

    def _drm_uses(self) -> Iterator[GpuUse]:
        """A client that several descriptors or processes share counts once."""
        before, self._clients = self._clients, {}
        for pid, devices in sorted(self._devices.items()):
            for number in devices.drm:
                client, now = drm.parse_client(self._tree.read(f"proc/{pid}/fdinfo/{number}", whole=True)), clock()
                if client and (key := (client.device, client.id)) not in self._clients:
                    was = before.get(key)
                    self._clients[key] = now, drm.at_its_highest(was[1], client) if was else client
                    percent = drm.percent_between(was[1], client, now - was[0]) if was else None
                    yield GpuUse(client.device, pid, percent, client.memory_bytes)

    def read(self) -> bool:
        """Tells whether the node has a GPU."""
        sampler, tree = self._sampler, self._tree
        if not sampler.reads_gpus:
            self.nvidia.stop()
            sampler.report_gpus({}, None)
            return False
        of_nvidia = self.nvidia.uses()
        has_drm = any(name.startswith("renderD") for name in tree.names("sys/class/drm"))
        has_nvidia = tree.is_dir("proc/driver/nvidia")
        if not (has_drm or has_nvidia):
            sampler.report_gpus({}, None)
            return False
        tables = [(uid, pod.history.tables[-1]) for uid, pod in sampler.view.pods.items() if pod.history.tables]
        processes = {pid: (uid, process) for uid, table in tables for pid, process in table.processes.items()}
        self._devices = {
            pid: known
            for pid, known in self._devices.items()
            if pid in processes and processes[pid][1].stat.start_ticks == known.start_ticks
        }
        named = [pid for pid in {use.pid for use in of_nvidia} if pid in processes]
        for pid in (pid for pid in named if pid in self._devices and not self._devices[pid].nvidia):
            del self._devices[pid]
        self._search(named, processes)
        self._search(list(processes) if has_drm else [], processes)
        # Where the node is a container, the driver's PIDs are the machine's, and can be another process's here.
        uses = [use for use in of_nvidia if use.pid in self._devices and self._devices[use.pid].nvidia]
        by_pod: dict[str, list[GpuUse]] = {}
        for use in (*uses, *self._drm_uses()):
            by_pod.setdefault(processes[use.pid][0], []).append(use)
        sampler.report_gpus(by_pod, self.nvidia.problem)
        return True
