"""The node's files, live or recorded, behind one interface.

The readers in this package take a `Tree` and paths relative to its root, such as `proc/1/status`. So the same code reads
a live node, a fake node in a test's folder, and a recording. A capture is only a Tree that remembers what the readers
read: a new reader is recorded and replayed with no further work.

    LiveTree      a folder, usually /
    PollingTree   a LiveTree that keeps open the few cgroup files that are read every second
    MemoryTree    one sample of a recording
    DeadlineTree  wraps another Tree, and gives up on a read under /proc that hangs

Processes and cgroups vanish at any moment, so a failed read is ordinary. It returns None and does not raise, and the
reader must keep that apart from an empty file. A pod controls the size of some files and folders, so reads have a limit
on size, and `lines` and `first_names` let a reader stop early.

People pass recordings on, so a reader decides what goes into one. `read` is recorded. `glance` is not, and suits a file
that can hold a secret, such as a command line; `keep` then records the harmless part. `measure` records the answer of a
system call as if it were a file.
"""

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

from podthaw.node import parse
from podthaw.node.pool import DeadlinePool

_CHUNK = 16384
_LATER_CHUNK = 65536  # for a buffer of 128 KiB, malloc would map and unmap memory at each read
_MAX_FILE_BYTES = 32 << 20
_MAX_LINE_BYTES = 65536  # a longer line comes in pieces
_VANISHED = (errno.ENOENT, errno.ESRCH, errno.ENODEV, errno.ENOTDIR)
_MAX_OPEN_FILES = 700  # below the usual soft limit of 1,024 descriptors

_READ_SECONDS = 2
_MAX_LOST_SECONDS = 6  # for all the reads that hang; after that no more are tried
_pool = DeadlinePool(16)

_INIT_ROOT = "/proc/1/root/"


class Tree(ABC):
    page_size = 4096
    is_live = False
    prefix = ""  # a live tree's folder, with a slash at its end

    @abstractmethod
    def read(self, path: str, whole: bool = False) -> bytes | None:
        """None if it cannot be read. `whole` is for files with long lines, where a short read is not the end."""

    @abstractmethod
    def subdirs(self, path: str) -> list[str] | None:
        """The subfolders, without symlinks. Empty if the folder is gone, None if it is there and cannot be listed."""

    @abstractmethod
    def is_dir(self, path: str) -> bool: ...

    def names(self, path: str) -> list[str]:
        """As `subdirs`, but a live tree also lists links and files, which is quicker than telling them apart."""
        return self.subdirs(path) or []

    def first_names(self, path: str, limit: int) -> list[str]:
        """As `names`, for a folder whose size a pod controls."""
        return self.names(path)[:limit]

    def pids(self) -> list[int]:
        return [int(name) for name in self.names("proc") if name.isascii() and name.isdigit()]

    def lines(self, path: str) -> Iterator[bytes]:
        """The lines with their newlines, and none if the file cannot be read. For a table whose size a pod controls."""
        return io.BytesIO(self.read(path, whole=True) or b"")

    def process_cpu_ns(self, pid: int) -> int | None:
        """A process's exact CPU time, which can prove that it has not run. None if this tree cannot tell."""
        return None

    def glance(self, path: str) -> bytes | None:
        """As `read`, but a capture leaves the file out."""
        return self.read(path)

    def keep(self, path: str, data: bytes) -> None:  # noqa: B027
        """Adds a file to the capture, if this tree is being captured."""

    def measure(self, path: str, ask: Callable[[], bytes | None]) -> bytes | None:
        """Calls `ask` on a live node, and a capture stores the answer as `path`. In a recording, reads `path`."""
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
                if data.tell() > _MAX_FILE_BYTES:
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

    def first_names(self, path: str, limit: int) -> list[str]:
        try:
            with os.scandir(self.prefix + path) as entries:
                return [entry.name for entry in islice(entries, limit)]
        except OSError:
            return []

    def lines(self, path: str) -> Iterator[bytes]:
        with suppress(OSError), open(self.prefix + path, "rb", _CHUNK) as file:
            left = _MAX_FILE_BYTES
            while left > 0 and (line := file.readline(_MAX_LINE_BYTES)):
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
        self._descriptors: dict[str, int] = {}
        # A plain file can be replaced under an open descriptor. The kernel's files, which have no size, cannot.
        probes = [f"{self.prefix}sys/fs/cgroup/{name}cgroup.procs" for name in ("", "memory/")]
        self._is_cgroupfs = any(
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
        if not self._is_cgroupfs:
            return self.read(path)
        descriptor = self._descriptors.get(path)
        try:
            if descriptor is None:
                if len(self._descriptors) >= _MAX_OPEN_FILES:
                    return self.read(path)
                descriptor = self._descriptors[path] = os.open(self.prefix + path, os.O_RDONLY)
            return os.pread(descriptor, 1024, 0)
        except OSError:
            self.release(path)
            return None

    def release(self, path: str) -> None:
        if (descriptor := self._descriptors.pop(path, None)) is not None:
            os.close(descriptor)


class MemoryTree(Tree):
    """One sample of a recording. Its paths are interned, since all samples have the same ones."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.folders: defaultdict[str, set[str]] = defaultdict(set)

    def add_folder(self, path: str) -> None:
        self.folders[sys.intern(path)]  # the lookup creates it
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


class DeadlineTree(Tree):
    """A file under /proc that hangs reads as one that cannot be read.

    Make a new one for each piece of work, and use it for few reads: each passes through another thread.
    """

    def __init__(self, source: Tree) -> None:
        self._source = source
        self.page_size = source.page_size
        self.is_live = source.is_live
        self._lost_seconds = 0.0

    def read(self, path: str, whole: bool = False) -> bytes | None:
        if not (self.is_live and path.startswith("proc/")):
            return self._source.read(path, whole)
        if self._lost_seconds >= _MAX_LOST_SECONDS:
            return None
        key = (id(self._source), path)
        began = time.monotonic()
        results = _pool.run({key: partial(self._source.read, path, whole)}, _READ_SECONDS)
        if key not in results:
            self._lost_seconds += time.monotonic() - began
        return results.get(key)

    def subdirs(self, path: str) -> list[str] | None:
        return self._source.subdirs(path)

    def is_dir(self, path: str) -> bool:
        return self._source.is_dir(path)


def node_root(prefix: str) -> str:
    """The folder that holds the node's own files, such as its logs and sockets.

    With hostPID they can be reached through PID 1, so the sidecar mounts none. Any --root other than / is used as it is.
    """
    return _INIT_ROOT if prefix == "/" and os.access(_INIT_ROOT, os.X_OK) else prefix


def write_kernel_file(path: str, value: bytes) -> None:
    """Writes to a file that exists. It never creates one."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, value)
    finally:
        os.close(descriptor)


def uptime_of(tree: Tree) -> float:
    """The tree's clock, in seconds since boot. 0 if it has none."""
    return parse.uptime(tree.read("proc/uptime")) or 0.0
