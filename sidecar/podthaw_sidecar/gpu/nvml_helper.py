"""Asks NVIDIA's driver, as a program of its own, since a call can hang or crash: `nvml_helper.py LIBRARY`.

For each line on its standard input it prints one line of JSON: a list of [UUID, PID, percent, bytes], or an error.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import pynvml

_ABSENT = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _unless_unsupported(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_FOUND:  # no process has used it since then
            return []
        if error.value in _ABSENT:
            return None
        raise


class _Device:
    def __init__(self, index: int) -> None:
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._uuid = pynvml.nvmlDeviceGetUUID(self._handle)
        self._asked_at: int | None = None
        # Under MIG the driver can have no sample of a busy process, which would read as idle.
        mode = _unless_unsupported(pynvml.nvmlDeviceGetMigMode, self._handle)
        self._is_partitioned = bool(mode) and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE

    def _percents(self, since: int | None) -> dict[int, list[int]] | None:
        """Each PID's utilisation samples. None on the first call: the driver's buffer then holds samples from long before this program began."""
        if not since:
            return None
        samples = _unless_unsupported(pynvml.nvmlDeviceGetProcessUtilization, self._handle, since)
        if samples is None:
            return None
        found: dict[int, list[int]] = {}
        for sample in samples:
            if sample.timeStamp > since:
                found.setdefault(sample.pid, []).append(max(sample.smUtil, sample.encUtil, sample.decUtil))
        return found

    def uses(self) -> list[tuple[str, int, int | None, int | None]]:
        since = self._asked_at
        self._asked_at = time.time_ns() // 1000
        calls = pynvml.nvmlDeviceGetComputeRunningProcesses, pynvml.nvmlDeviceGetGraphicsRunningProcesses
        held = {p.pid: p.usedGpuMemory for call in calls for p in _unless_unsupported(call, self._handle) or ()}
        percents = self._percents(since) if held and not self._is_partitioned else None
        # The work of an MPS client can be charged to its server.
        shared = _unless_unsupported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, self._handle) if held else None
        clients = {process.pid: process.usedGpuMemory for process in shared or ()}

        def percent(pid: int) -> int | None:
            if percents is None or (pid in clients and pid not in percents):
                return None
            own = percents.get(pid, [0])
            return None if max(own) > 100 else round(fmean(own))

        return [(self._uuid, pid, percent(pid), size) for pid, size in (clients | held).items()]


def main(library: str) -> None:
    ctypes.CDLL(library)  # pynvml asks for it by its soname, and so finds this one
    pynvml.nvmlInit()
    devices: dict[int, _Device] = {}
    indices = range(pynvml.nvmlDeviceGetCount())
    for _ in sys.stdin:
        uses = []
        problem = None
        for index in indices:  # a GPU that has fallen off the bus must not hide the others
            try:
                devices[index] = devices.get(index) or _Device(index)
                uses += devices[index].uses()
            except pynvml.NVMLError as error:
                problem = f"NVML fails for GPU {index}: {error}"
        print(json.dumps({"uses": uses, "problem": problem}), flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (OSError, pynvml.NVMLError) as error:
        print(json.dumps({"problem": f"NVML does not start: {error}"}), flush=True)
