"""Finds the GPU use of each pod, on a thread beside the sampling loop.

NVIDIA's GPUs are read through nvidia.py. Other drivers report each client in the fdinfo of its descriptor, as the kernel's
drm-usage-stats.rst describes. On a node with no GPU the reader looks at a few paths a minute.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from podthaw.usage.gpus import GpuUse
from podthaw_sidecar.gpu.nvidia import (
    LINKS_PER_SEARCH,
    SEARCH_AGAIN_SECONDS,
    DeviceHolder,
    HolderSearch,
    Nvidia,
    Processes,
    open_files,
)
from podthaw_sidecar.sampler.loop import Sampler, clock
from podthaw_sidecar.sampler.node import SlowCollector

READ_INTERVAL_SECONDS = 10
_WITHOUT_A_GPU_SECONDS = 60

# drm-driver:	amdgpu
# drm-client-id:	7
# drm-engine-gfx:	1200000 ns
# drm-memory-vram:	4096 KiB
_KEY = re.compile(rb"^drm-([\w-]+):\s*(\S+)(?: (\w+))?$", re.MULTILINE)
_UNITS = {b"KiB": 1 << 10, b"MiB": 1 << 20}
_ON_THE_CARD = ("vram", "local")


class DrmClient(NamedTuple):
    device: str
    id: int
    busy: dict[str, int]  # by engine: nanoseconds, or cycles where `elapsed` has that engine
    elapsed: dict[str, int]
    capacity: dict[str, int]  # how many engines of that kind there are
    memory_bytes: int | None


def parse_client(fdinfo: bytes | None) -> DrmClient | None:
    found = _KEY.findall(fdinfo or b"")
    words = {key.decode(): value.decode(errors="replace") for key, value, _ in found}
    numbers = {key.decode(): int(value) * _UNITS.get(unit, 1) for key, value, unit in found if value.isdigit()}
    if "client-id" not in numbers or "driver" not in words:
        return None

    def group(prefix: str) -> dict[str, int]:
        return {key.removeprefix(prefix): value for key, value in numbers.items() if key.startswith(prefix)}

    elapsed = group("total-cycles-")
    engines = {name: ns for name, ns in group("engine-").items() if not name.startswith("capacity-")}
    regions = group("resident-") or group("memory-")
    own = [size for name, size in regions.items() if name.startswith(_ON_THE_CARD)] or list(regions.values())
    return DrmClient(
        "-".join(filter(None, [words["driver"], words.get("pdev")])),
        numbers["client-id"],
        group("cycles-") if elapsed else engines,
        elapsed,
        group("engine-capacity-"),
        sum(own) if own else None,
    )


def percent_between(before: DrmClient, after: DrmClient, seconds: float) -> int | None:
    """The load of the client's busiest kind of engine. None if a counter went backwards, which the kernel allows."""
    shares = []
    for engine in after.busy.keys() & before.busy.keys():
        whole = after.elapsed[engine] - before.elapsed.get(engine, 0) if engine in after.elapsed else seconds * 1e9
        if whole <= 0 or (used := after.busy[engine] - before.busy[engine]) < 0:
            return None
        shares.append(used / whole / (after.capacity.get(engine) or 1))
    return min(100, round(100 * max(shares))) if shares else None


def _with_highest_counters(before: DrmClient, after: DrmClient) -> DrmClient:
    """The base for the next reading. The kernel asks readers to keep a counter's highest value until it catches up."""
    return after._replace(busy={engine: max(used, before.busy.get(engine, 0)) for engine, used in after.busy.items()})


class _OpenDevices(NamedTuple):
    """The DRM devices that a process has open."""

    at: float
    start_ticks: int
    open_files: int | None
    drm: tuple[str, ...]


class GpuReader:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._tree = sampler.tree
        prefix = self._tree.prefix
        self.nvidia = Nvidia(self._tree, "/proc/1/root/" if prefix == "/" else prefix)
        self._holders = HolderSearch(self._tree)
        self._devices: dict[int, _OpenDevices] = {}
        self._clients: dict[tuple[str, int], tuple[float, DrmClient]] = {}

    def collector(self) -> SlowCollector[bool]:
        return SlowCollector(
            "the GPUs", self.read, lambda any_gpu: READ_INTERVAL_SECONDS if any_gpu else _WITHOUT_A_GPU_SECONDS
        )

    def _search_drm(self, processes: Processes) -> None:
        """Searches a few processes in each call, and a process again when its number of descriptors has changed."""
        self._devices = {
            pid: known
            for pid, known in self._devices.items()
            if pid in processes and processes[pid][1].stat.start_ticks == known.start_ticks
        }
        now = clock()
        left = LINKS_PER_SEARCH
        for pid in sorted(processes, key=lambda pid: self._devices[pid].at if pid in self._devices else 0):
            process = processes[pid][1]
            known = self._devices.get(pid)
            if known and known.open_files == process.open_files and now - known.at < SEARCH_AGAIN_SECONDS:
                continue
            if left <= 0:
                return
            links = open_files(self._tree, pid)
            left -= len(links) + 1
            clients = tuple(number for number, link in links.items() if link.startswith(("/dev/dri/", "/dev/accel/")))
            self._devices[pid] = _OpenDevices(now, process.stat.start_ticks, process.open_files, clients)

    def _nvidia_uses(self, processes: Processes) -> list[GpuUse]:
        def holders() -> list[DeviceHolder]:
            return [holder for holder in self._holders.all(processes, clock()) if not holder.is_manager]

        uses = self.nvidia.uses(holders)
        # Where the node is a container, the driver's PIDs are the machine's, and can be another process's here.
        named = (self._holders.one(processes[pid][1]) for pid in {use.pid for use in uses} if pid in processes)
        users = {holder.pid: holder for holder in named if holder}
        self.nvidia.keep_running_for([holder for holder in users.values() if not holder.is_manager])
        return [use for use in uses if use.pid in users]

    def _drm_uses(self) -> Iterator[GpuUse]:
        """A client that several descriptors or processes share counts once."""
        before = self._clients
        self._clients = {}
        for pid, devices in sorted(self._devices.items()):
            for number in devices.drm:
                client = parse_client(self._tree.read(f"proc/{pid}/fdinfo/{number}", whole=True))
                now = clock()
                if client and (key := (client.device, client.id)) not in self._clients:
                    was = before.get(key)
                    self._clients[key] = now, _with_highest_counters(was[1], client) if was else client
                    percent = percent_between(was[1], client, now - was[0]) if was else None
                    yield GpuUse(client.device, pid, percent, client.memory_bytes)

    def read(self) -> bool:
        """Reports each pod's use to the sampler. Returns whether the node has a GPU."""
        sampler = self._sampler
        tree = self._tree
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
