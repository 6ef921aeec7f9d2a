"""The files of a recording in memory, and the limits on them.

Files of equal content share one copy, since most kernel files are the same in each sample. Once a fair amount is held,
saved objects and logs are held compressed. So a dump can be much larger than the memory that reading it takes.
"""

import io
import re
import zlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

from podthaw.errors import UnusableInput
from podthaw.evidence.collect import FOLDER
from podthaw.recording.text import Compressed, Content, size_of

MAX_BYTES = 512 << 20
MAX_ENTRIES = 500_000
_MAX_HELD_BYTES = 256 << 20
_MAX_KERNEL_FILE_BYTES = 32 << 20  # a capture has never read a larger one
_COMPRESS_BEYOND_BYTES = 32 << 20
_CHUNK = 1 << 20
_GZIP_FORMAT = 31  # as zlib's `wbits`

# A sample's file, as the folder that holds the samples, the sample's number and the path: node1/0/proc/uptime
SAMPLE = re.compile(rf"((?:[^/]+/)*?)([0-9]{{1,6}})/((?:proc|sys|{FOLDER})(?:/.*)?)", re.DOTALL)
_LOG = re.compile(r"(?:\.log(?:\.[\w.-]+)?|(?:^|/)logs\.txt)$")
_DAEMON_LOG = re.compile(r"(?:^|/)[^/]*(?:kubelet|containerd|crio|k3s|journal)[^/]*\.(?:log|txt)$|(?:^|/)cri\.log$")


class Skipped(NamedTuple):
    """Stands for a file whose content was not read."""

    reason: str


Entries = dict[str, bytes | None]  # None is a folder
Contents = Mapping[str, Content | Skipped | None]
Read = Callable[[int], bytes]


def is_daemon_log(name: str) -> bool:
    return bool(_DAEMON_LOG.search(name))


def is_other_log(name: str) -> bool:
    """Containers' logs are most of a dump's size. They are listed with no content."""
    return bool(_LOG.search(name)) and not is_daemon_log(name)


def too_large(source: object) -> UnusableInput:
    return UnusableInput(
        f"{source} is too large: a recording holds at most {MAX_BYTES >> 20} MiB in {MAX_ENTRIES:,} files"
    )


class ContentsBuilder:
    """Raises UnusableInput as soon as a limit is passed."""

    def __init__(self, source: object) -> None:
        self.entries: dict[str, Content | Skipped | None] = {}
        self._source = source
        self._count = self._size = self._held = 0
        self._distinct: dict[Content, Content] = {}

    @property
    def room(self) -> int:
        return MAX_BYTES - self._size

    def add(self, name: str, content: Content | Skipped | None) -> None:
        """A folder, a skipped file, or a file that is in memory already. Each hard link counts as a whole file."""
        self._count += 1
        self._size += len(name)
        self._hold(len(name))
        if isinstance(content, bytes | Compressed):
            self._size += size_of(content)
            if content not in self._distinct:
                self._hold(len(content.gzipped if isinstance(content, Compressed) else content))
            content = self._distinct.setdefault(content, content)
        if self.room < 0 or self._count > MAX_ENTRIES:
            raise too_large(self._source)
        self.entries[name] = content

    def add_file(self, name: str, read: Read, size: int) -> None:
        if is_other_log(name):
            self.add(name, b"")
        elif not 0 <= size <= self.room:
            raise too_large(self._source)
        elif SAMPLE.fullmatch(name):
            if size > _MAX_KERNEL_FILE_BYTES:
                limit = f"a sample's file has at most {_MAX_KERNEL_FILE_BYTES >> 20} MiB"
                raise UnusableInput(f"{name[:200]} in {self._source} is too large: {limit}")
            self.add(name, read(size))
        else:
            self.add(name, self.load(read, size))

    def load(self, read: Read, max_bytes: int) -> Content:
        """Reads at most that much, and compresses it if it is large or much is held already."""
        plain_bytes = min(max_bytes, max(0, _COMPRESS_BEYOND_BYTES - self._held))
        chunk = read(min(max_bytes, plain_bytes + 1))
        if len(chunk) <= plain_bytes:
            return chunk
        compressor, gzipped, size = zlib.compressobj(1, wbits=_GZIP_FORMAT), io.BytesIO(), 0
        while chunk:
            gzipped.write(compressor.compress(chunk))
            self._require_room_to_hold(gzipped.tell())
            size += len(chunk)
            chunk = read(min(_CHUNK, max_bytes - size))
        gzipped.write(compressor.flush())
        return Compressed(gzipped.getvalue(), size)

    def _hold(self, size: int) -> None:
        self._require_room_to_hold(size)
        self._held += size

    def _require_room_to_hold(self, size: int) -> None:
        if self._held + size > _MAX_HELD_BYTES:
            limit = f"its files would take more than {_MAX_HELD_BYTES >> 20} MiB of memory"
            raise UnusableInput(f"{self._source} is too large: {limit}")
