"""MERGED"""

import errno
import io
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from podthaw.node.pool import DeadlinePool

# MERGED: A tree of kernel files: live under a root, or recorded in memory. Paths are relative to the root.

_CHUNK, _LATER_CHUNK = 16384, 65536  # for a buffer of 128 KiB, malloc would map and unmap memory at each read
_LARGEST_FILE = 32 << 20
_LONGEST_LINE = 65536  # a longer one comes in pieces
_VANISHED = (errno.ENOENT, errno.ESRCH, errno.ENODEV, errno.ENOTDIR)
_MOST_HELD = 700  # below the usual soft limit of 1,024 descriptors


class Tree(ABC):
    page_size = 4096
    is_live = False
    prefix = ""  # a live tree's folder, with a slash at its end

    @abstractmethod
    def read(self, path: str, whole: bool = False) -> bytes | None:
        """None if it cannot be read. `whole` is for files with long lines, where a short read is not the end."""

    @abstractmethod
    def subdirs(self, path: str) -> list[str] | None:
        """Without links. Empty if the folder is gone, None if it is there and cannot be listed."""

    @abstractmethod
    def is_dir(self, path: str) -> bool: ...

    def names(self, path: str) -> list[str]:
        """As `subdirs`, but a live tree also lists links and files, which is quicker than telling them apart."""
        return self.subdirs(path) or []

    def first_names(self, path: str, most: int) -> list[str]:
        """As `names`, for a folder whose size a pod controls."""
        return self.names(path)[:most]

    def lines(self, path: str) -> Iterator[bytes]:
        """Each with its newline, and none if it cannot be read. For a table whose size a pod controls."""
        return io.BytesIO(self.read(path, whole=True) or b"")

    def process_cpu_ns(self, pid: int) -> int | None:
        """Exact, so it tells that a process has not run at all. None where it cannot be asked."""
        return None

    def glance(self, path: str) -> bytes | None:
        """As `read`, but a capture leaves the file out."""
        return self.read(path)

    def keep(self, path: str, data: bytes) -> None:  # noqa: B027
        """Adds a file to the capture, if this tree is being captured."""

    def measure(self, path: str, ask: Callable[[], bytes | None]) -> bytes | None:
        """What no file holds, and only a live machine can be asked. A capture keeps the answer as `path`."""
        if not self.is_live:
            return self.read(path)
        try:
            data = ask()
        except OSError:
            return None
        if data is not None:
            self.keep(path, data)
        return data


class LiveTree(Tree):
    page_size = os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 4096
    is_live = True

    def __init__(self, root: str = "/") -> None:
        self.prefix = os.path.join(os.path.abspath(root), "")

    def read(self, path: str, whole: bool = False) -> bytes | None:
        try:
            descriptor = os.open(self.prefix + path, os.O_RDONLY)
        except OSError:
            return None
        try:
            chunk = os.read(descriptor, _CHUNK)
            if len(chunk) < 2048 and not whole:
                return chunk
            data = io.BytesIO()  # it grows in place, where joining would hold the file twice
            while chunk:
                data.write(chunk)
                if data.tell() > _LARGEST_FILE:
                    return None
                chunk = os.read(descriptor, _LATER_CHUNK)
            return data.getvalue()
        except OSError:
            return None
        finally:
            os.close(descriptor)

    def subdirs(self, path: str) -> list[str] | None:
        # A cgroup holds some 60 files, and its link count tells without listing them that it has no child.
        if path.startswith("sys/") and self.link_count(path) == 2:
            return []
        try:
            with os.scandir(self.prefix + path) as entries:
                return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError as error:
            return [] if error.errno in _VANISHED else None

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self.prefix + path)
        except OSError:
            return []

    def first_names(self, path: str, most: int) -> list[str]:
        try:
            with os.scandir(self.prefix + path) as entries:
                return [entry.name for entry in islice(entries, most)]
        except OSError:
            return []

    def lines(self, path: str) -> Iterator[bytes]:
        with suppress(OSError), open(self.prefix + path, "rb", _CHUNK) as file:
            left = _LARGEST_FILE
            while left > 0 and (line := file.readline(_LONGEST_LINE)):
                left -= len(line)
                yield line

    def is_dir(self, path: str) -> bool:
        return os.path.isdir(self.prefix + path)

    def link_count(self, path: str) -> int | None:
        try:
            return os.stat(self.prefix + path).st_nlink
        except OSError:
            return None


class PollingTree(LiveTree):
    """Keeps polled cgroup files open, which makes a read several times cheaper."""

    def __init__(self, root: str = "/") -> None:
        super().__init__(root)
        self._held: dict[str, int] = {}
        # A plain file can be replaced under an open descriptor; the kernel's have no size and cannot.
        probes = [f"{self.prefix}sys/fs/cgroup/{name}cgroup.procs" for name in ("", "memory/")]
        self._holds = any(
            os.path.isfile(probe) and os.stat(probe).st_size == 0 and os.statvfs(probe).f_blocks == 0
            for probe in probes
        )
        self._has_our_pids = os.path.basename(os.path.realpath(f"{self.prefix}proc/self")) == str(os.getpid())

    def process_cpu_ns(self, pid: int) -> int | None:
        if not self._has_our_pids:
            return None
        try:
            return time.clock_gettime_ns(~pid << 3 | 2)  # the clock that clock_getcpuclockid(3) gives
        except (OSError, OverflowError):
            return None

    def poll(self, path: str) -> bytes | None:
        """As `read`, for a small file that one thread reads again and again."""
        if not self._holds:
            return self.read(path)
        descriptor = self._held.get(path)
        try:
            if descriptor is None:
                if len(self._held) >= _MOST_HELD:
                    return self.read(path)
                descriptor = self._held[path] = os.open(self.prefix + path, os.O_RDONLY)
            return os.pread(descriptor, 1024, 0)
        except OSError:
            self.release(path)
            return None

    def release(self, path: str) -> None:
        if (descriptor := self._held.pop(path, None)) is not None:
            os.close(descriptor)


class MemoryTree(Tree):
    """Its paths are interned, since all samples of a recording have the same ones."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.folders: defaultdict[str, set[str]] = defaultdict(set)

    def add_folder(self, path: str) -> None:
        self.folders[sys.intern(path)]
        while path:
            path, _, name = path.rpartition("/")
            path, name = sys.intern(path), sys.intern(name)
            if name in self.folders[path]:
                break
            self.folders[path].add(name)

    def add_file(self, path: str, data: bytes) -> None:
        self.files[sys.intern(path)] = data
        self.add_folder(path.rpartition("/")[0])

    def read(self, path: str, whole: bool = False) -> bytes | None:
        return self.files.get(path)

    def subdirs(self, path: str) -> list[str] | None:
        return sorted(self.folders.get(path, ()))

    def is_dir(self, path: str) -> bool:
        return path in self.folders


# MERGED: A tree in which a file under /proc that hangs reads as one that cannot be read.

_READ_SECONDS = 2
_PATIENCE_SECONDS = 6  # for all the reads that hang; after that no more are tried
_pool = DeadlinePool(16)


class DeadlineTree(Tree):
    """For one piece of work, and a few reads: each passes through another thread."""

    def __init__(self, source: Tree) -> None:
        self._source, self.page_size, self.is_live = source, source.page_size, source.is_live
        self._lost_seconds = 0.0

    def read(self, path: str, whole: bool = False) -> bytes | None:
        if not (self.is_live and path.startswith("proc/")):
            return self._source.read(path, whole)
        if self._lost_seconds >= _PATIENCE_SECONDS:
            return None
        key, began = (id(self._source), path), time.monotonic()
        results = _pool.run({key: partial(self._source.read, path, whole)}, _READ_SECONDS)
        if key not in results:
            self._lost_seconds += time.monotonic() - began
        return results.get(key)

    def subdirs(self, path: str) -> list[str] | None:
        return self._source.subdirs(path)

    def is_dir(self, path: str) -> bool:
        return self._source.is_dir(path)


# MERGED: Where the node's own files are.

_FIRST_PROCESS = "/proc/1/root/"


def node_root(prefix: str) -> str:
    """With hostPID, PID 1 leads to the node's files, and so the sidecar mounts none. Another --root stands for itself."""
    return _FIRST_PROCESS if prefix == "/" and os.access(_FIRST_PROCESS, os.X_OK) else prefix
