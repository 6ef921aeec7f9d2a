"""Finds the GPU use of each pod, beside the sampling loop. On a node with no GPU it looks at a few paths a minute."""

from collections.abc import Iterator
from typing import NamedTuple

from podthaw.kernel import drm
from podthaw.rules.usage.gpus import GpuUse
from podthaw_sidecar.gpus.holders import (
    LINKS_AT_ONCE,
    SEARCH_AGAIN_SECONDS,
    Holder,
    HolderSearch,
    Processes,
    open_files,
)
from podthaw_sidecar.gpus.nvidia import Nvidia
from podthaw_sidecar.sampling.sampler import Sampler, clock
from podthaw_sidecar.sampling.slow_collector import SlowCollector

SECONDS, _WITHOUT_A_GPU_SECONDS = 10, 60


class _Devices(NamedTuple):
    """The DRM devices that a process has open."""

    at: float
    start_ticks: int
    open_files: int | None
    drm: tuple[str, ...]


class GpuReader:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._tree = sampler, sampler.tree
        prefix = self._tree.prefix
        self.nvidia = Nvidia(self._tree, "/proc/1/root/" if prefix == "/" else prefix)
        self._holders = HolderSearch(self._tree)
        self._devices: dict[int, _Devices] = {}
        self._clients: dict[tuple[str, int], tuple[float, drm.DrmClient]] = {}

    def collector(self) -> SlowCollector[bool]:
        return SlowCollector("the GPUs", self.read, lambda any_gpu: SECONDS if any_gpu else _WITHOUT_A_GPU_SECONDS)

    def _search_drm(self, processes: Processes) -> None:
        """A few processes at a time, and each again when its number of descriptors has changed."""
        self._devices = {
            pid: known
            for pid, known in self._devices.items()
            if pid in processes and processes[pid][1].stat.start_ticks == known.start_ticks
        }
        now, left = clock(), LINKS_AT_ONCE
        for pid in sorted(processes, key=lambda pid: self._devices[pid].at if pid in self._devices else 0):
            process, known = processes[pid][1], self._devices.get(pid)
            if known and known.open_files == process.open_files and now - known.at < SEARCH_AGAIN_SECONDS:
                continue
            if left <= 0:
                return
            links = open_files(self._tree, pid)
            left -= len(links) + 1
            clients = tuple(number for number, link in links.items() if link.startswith(("/dev/dri/", "/dev/accel/")))
            self._devices[pid] = _Devices(now, process.stat.start_ticks, process.open_files, clients)

    def _nvidia_uses(self, processes: Processes) -> list[GpuUse]:
        def holders() -> list[Holder]:
            return [holder for holder in self._holders.all(processes, clock()) if not holder.is_manager]

        uses = self.nvidia.uses(holders)
        # Where the node is a container, the driver's PIDs are the machine's, and can be another process's here.
        named = (self._holders.one(processes[pid][1]) for pid in {use.pid for use in uses} if pid in processes)
        users = {holder.pid: holder for holder in named if holder}
        self.nvidia.stay_for([holder for holder in users.values() if not holder.is_manager])
        return [use for use in uses if use.pid in users]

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
        has_drm = any(name.startswith("renderD") for name in tree.names("sys/class/drm"))
        has_nvidia = tree.is_dir("proc/driver/nvidia")
        if not (has_drm or has_nvidia):
            self._nvidia_uses({})
            sampler.report_gpus({}, None)
            return False
        tables = [(uid, pod.history.tables[-1]) for uid, pod in sampler.view.pods.items() if pod.history.tables]
        processes = {pid: (uid, process) for uid, table in tables for pid, process in table.processes.items()}
        uses = self._nvidia_uses(processes if has_nvidia else {})
        self._search_drm(processes if has_drm else {})
        by_pod: dict[str, list[GpuUse]] = {}
        for use in (*uses, *self._drm_uses()):
            by_pod.setdefault(processes[use.pid][0], []).append(use)
        sampler.report_gpus(by_pod, self.nvidia.problem)
        return True
