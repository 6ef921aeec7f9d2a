"""Controls this process's own memory.

The sidecar and the operator run for months, and keep their resident memory close to what they use. A command or a tool
that could grow without bound asks what its cgroup allows, and caps itself, so that it ends in an error and not an OOM kill.
"""

import ctypes
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from podthaw.errors import UnusableInput

MIB = 1 << 20
COMMAND_MEBIBYTES = 500  # the most that the command takes for a recording
COMMAND_GROWTH = 450 * MIB  # the rest is Python and its libraries
COLLECTION_SECONDS = 120
_PR_SET_THP_DISABLE = 41
_NO_LIMIT = 1 << 60  # cgroup v1 shows "no limit" as a number near 2**63
_STACK_BYTES = 1 * MIB  # a thread's whole stack counts against the cap, and the default is 8 MiB
_NEAR_THE_CAP = 4 * MIB


def refuse_huge_pages() -> None:
    """Where transparent huge pages are set to `always`, the kernel can give 2 MiB to a thread's stack that needs 12 KiB,
    and khugepaged fills in what the heaps have not used. Should the call fail, that costs only memory."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def collect_regularly() -> None:
    """Python keeps up to 2,000 freed tuples of each size, and only a full collection gives them back.
    A program that makes few cycles does not trigger one by itself for hours."""

    def collect() -> None:
        while True:
            time.sleep(COLLECTION_SECONDS)
            gc.collect()

    gc.freeze()  # what was imported never becomes garbage, so collections need not walk it
    threading.Thread(target=collect, name="collections", daemon=True).start()


class CgroupMemory(NamedTuple):
    limit: int
    held: int  # anonymous and shared memory, which the kernel cannot reclaim


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


@cache
def _own_cgroup(root: Path, top: Path) -> Path | None:
    """In a cgroup namespace, /proc/self/cgroup does not give the path under the node's mount, so it is searched for.

    The answer is cached: the search can walk the whole tree, and a process stays in its cgroup.
    """
    pid = str(os.getpid())
    for line in _words(root / "proc/self/cgroup"):
        folder = top / line.split(":", 2)[-1].lstrip("/")
        if pid in _words(folder / "cgroup.procs"):
            return folder
    folders = (Path(folder) for folder, _, _ in os.walk(top))
    return next((folder for folder in folders if pid in _words(folder / "cgroup.procs")), None)


def own_cgroup_memory(root: str = "/") -> CgroupMemory | None:
    """The limit and use of whichever has the least to spare: our cgroup or an ancestor. None if none has a limit."""
    top = Path(root, "sys/fs/cgroup")
    if (top / "cgroup.controllers").exists():
        limit_file = "memory.max"
        held_keys = ("anon", "shmem")
    else:
        top /= "memory"
        limit_file = "memory.limit_in_bytes"
        held_keys = ("total_rss", "total_shmem")
    found = []
    folder = _own_cgroup(Path(root), top)
    while folder and folder.is_relative_to(top):
        limit = "".join(_words(folder / limit_file))
        stat = _words(folder / "memory.stat")  # anon 1048576 file 4096 shmem 0 …
        if limit.isdecimal() and int(limit) < _NO_LIMIT:
            held = sum(int(value) for key, value in zip(stat[::2], stat[1::2], strict=False) if key in held_keys)
            found.append(CgroupMemory(int(limit), held))
        folder = folder.parent
    return min(found, key=lambda memory: memory.limit - memory.held, default=None)


def _data_bytes() -> int | None:
    """What RLIMIT_DATA limits. Only Linux counts all of the heap in it."""
    if sys.platform != "linux":
        return None
    status = _words(Path("/proc/self/status"))  # … VmData: 20480 kB …
    return int(status[status.index("VmData:") + 1]) << 10 if "VmData:" in status else None


@contextmanager
def memory_cap(extra_bytes: int, refusal: str) -> Iterator[None]:
    """Lets the process grow by `extra_bytes`, and raises UnusableInput(refusal) if it needs more. Only on Linux."""
    if (used := _data_bytes()) is None:
        yield
        return
    import resource  # Windows has none

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = used + max(0, extra_bytes)
    if soft != resource.RLIM_INFINITY:
        cap = min(cap, soft)
    stack_bytes = threading.stack_size(_STACK_BYTES)
    resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))
    try:
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
            threading.stack_size(stack_bytes)
    except Exception as error:
        # zlib, threads and imports report a lack of memory as errors of their own.
        if isinstance(error, MemoryError) or (_data_bytes() or 0) > cap - _NEAR_THE_CAP:
            raise UnusableInput(refusal) from None
        raise
