"""MERGED"""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from podthaw.errors import UnusableInput

# MERGED: Keeps the memory of a program that runs for months close to what it uses.

_PR_SET_THP_DISABLE = 41
COLLECTION_SECONDS = 120


def refuse_huge_pages() -> None:
    """Where transparent huge pages are set to `always`, the kernel can give 2 MiB to a thread's stack that needs 12 KiB,
    and khugepaged fills in what the heaps have not used. Should the call fail, that costs only memory."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def collect_regularly() -> None:
    """Python keeps up to 2,000 freed tuples of each size, and only a full collection gives them back.
    A program that makes few cycles does not set one off by itself for hours."""

    def collect() -> None:
        while True:
            time.sleep(COLLECTION_SECONDS)
            gc.collect()

    gc.freeze()  # what was imported never becomes garbage, so collections need not walk it
    threading.Thread(target=collect, name="collections", daemon=True).start()


# MERGED: How much memory our own cgroup allows, and a cap on this process that ends in an error instead of an OOM kill.

MIB = 1 << 20
COMMAND_MEBIBYTES = 500  # the most that the command takes for a recording
COMMAND_GROWTH = 450 * MIB  # the rest is Python and its libraries
_NO_LIMIT = 1 << 60  # cgroup v1 shows "no limit" as a number near 2**63
_STACK_BYTES = 1 * MIB  # a thread's whole stack counts against the cap, and the default is 8 MiB
_NEAR_THE_CAP = 4 * MIB


class CgroupMemory(NamedTuple):
    limit: int
    held: int  # anonymous and shared memory, which the kernel cannot reclaim


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _own_cgroup(root: Path, top: Path) -> Path | None:
    """In a cgroup namespace, /proc/self/cgroup does not give the path under the node's mount, so it is searched for."""
    pid = str(os.getpid())
    for line in _words(root / "proc/self/cgroup"):
        folder = top / line.split(":", 2)[-1].lstrip("/")
        if pid in _words(folder / "cgroup.procs"):
            return folder
    folders = (Path(folder) for folder, _, _ in os.walk(top))
    return next((folder for folder in folders if pid in _words(folder / "cgroup.procs")), None)


def own_cgroup_memory(root: str = "/") -> CgroupMemory | None:
    """Of this process's cgroup, or the one above it that has the least to spare. None if no limit is found."""
    top = Path(root, "sys/fs/cgroup")
    limit_file, held_keys = "memory.max", ("anon", "shmem")
    if not (top / "cgroup.controllers").exists():
        top, limit_file, held_keys = top / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
    found = []
    folder = _own_cgroup(Path(root), top)
    while folder and folder.is_relative_to(top):
        limit, stat = "".join(_words(folder / limit_file)), _words(folder / "memory.stat")
        if limit.isdecimal() and int(limit) < _NO_LIMIT:
            held = sum(int(value) for key, value in zip(stat[::2], stat[1::2], strict=False) if key in held_keys)
            found.append(CgroupMemory(int(limit), held))
        folder = folder.parent
    return min(found, key=lambda memory: memory.limit - memory.held, default=None)


def _data_bytes() -> int | None:
    """What RLIMIT_DATA limits. Only Linux counts all of the heap in it."""
    status = _words(Path("/proc/self/status")) if sys.platform == "linux" else []
    return int(status[status.index("VmData:") + 1]) << 10 if "VmData:" in status else None


@contextmanager
def memory_cap(extra_bytes: int, refusal: str) -> Iterator[None]:
    """Lets the process grow by that much, and raises UnusableInput(refusal) if it needs more. Only on Linux."""
    if (used := _data_bytes()) is None:
        yield
        return
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = used + max(0, extra_bytes)
    if soft != resource.RLIM_INFINITY:
        cap = min(cap, soft)
    uncapped, stack_bytes = (soft, hard), threading.stack_size(_STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, uncapped)
            threading.stack_size(stack_bytes)
    except Exception as error:
        # zlib, threads and imports report a lack of memory as errors of their own.
        if isinstance(error, MemoryError) or (_data_bytes() or 0) > cap - _NEAR_THE_CAP:
            raise UnusableInput(refusal) from None
        raise
