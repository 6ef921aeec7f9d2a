"""Reads and writes a folder or an archive of plain files. What is read is untrusted: it goes to memory, never to disk."""

import gzip
import io
import os
import re
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from podthaw.errors import UnusableInput, first_line

MOST_BYTES = 512 << 20
MOST_ENTRIES = 500_000
_MOST_WITH_LOGS = 4 << 30  # which are passed over, and cost only time
_LONGEST_PATH = 4096
_COPIES_OF_A_NAME = 2  # tarfile's, and ours
_LARGEST_HEADER = 1 << 20

_LOG = re.compile(r"(?:\.log(?:\.[\w.-]+)?|(?:^|/)logs\.txt)$")
_DAEMON_LOG = re.compile(r"(?:^|/)[^/]*(?:kubelet|containerd|crio|k3s|journal)[^/]*\.(?:log|txt)$")
_GZIP, _ZIP, _TAR = b"\x1f\x8b", b"PK", b"ustar"
_TAR_MARK_AT = 257
_SAVED_SUFFIXES = (".json", ".yaml", ".yml", ".txt")


class Skipped(NamedTuple):
    """Stands for a file whose content was not read."""

    reason: str


Entries = dict[str, bytes | None]  # None is a folder
Contents = Mapping[str, bytes | Skipped | None]
_Found = dict[str, bytes | Skipped | None]
_LINK = Skipped("is a link, which is not followed")


def is_daemon_log(name: str) -> bool:
    return bool(_DAEMON_LOG.search(name))


def is_other_log(name: str) -> bool:
    """Containers' logs are most of a dump's size. They are listed with no content."""
    return bool(_LOG.search(name)) and not is_daemon_log(name)


def _too_large(source: object) -> UnusableInput:
    return UnusableInput(
        f"{source} is too large: a recording holds at most {MOST_BYTES >> 20} MiB in {MOST_ENTRIES:,} files"
    )


def _walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    queue = [""]
    for prefix in queue:
        with os.scandir(folder / prefix) as entries:
            for entry in entries:
                info = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(info.st_mode):
                    queue.append(f"{prefix}{entry.name}/")
                # Pipes and devices are never opened, and hold nothing that was saved.
                if stat.S_ISDIR(info.st_mode) or stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                    yield prefix + entry.name, info


def _read_folder(folder: Path) -> _Found:
    found, size = {}, 0
    for name, info in _walk(folder):
        found[name] = info
        size += info.st_size if stat.S_ISREG(info.st_mode) and not is_other_log(name) else 0
        if size > MOST_BYTES or len(found) > MOST_ENTRIES:
            raise _too_large(folder)
    entries: _Found = {}
    for name, info in found.items():
        if stat.S_ISDIR(info.st_mode):
            entries[name] = None
            continue
        if stat.S_ISLNK(info.st_mode):
            entries[name] = _LINK
            continue
        try:
            with open(os.open(folder / name, os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0)), "rb") as file:
                entries[name] = file.read(0 if is_other_log(name) else info.st_size)
        except PermissionError:
            entries[name] = Skipped("cannot be opened: permission denied")
    return entries


class _Guarded(io.BufferedIOBase):
    """Refuses a huge read before making it: tar headers can announce any size."""

    def __init__(self, file: BinaryIO) -> None:
        compressed = file.read(len(_GZIP)) == _GZIP
        file.seek(0)
        self._file = gzip.GzipFile(fileobj=file, mode="rb") if compressed else file
        self.allowed = _LARGEST_HEADER
        self._last_read = b""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.allowed or self.tell() > _MOST_WITH_LOGS:
            raise _too_large("the archive")
        self._last_read = self._file.read(size)
        return self._last_read

    def require_end(self) -> None:
        """tarfile takes a cut or damaged header for the end. Reading on also makes gzip verify its checksum."""
        if self._last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
        while rest := self.read(_LARGEST_HEADER):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more data follows its end")

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if offset > _MOST_WITH_LOGS:
            raise _too_large("the archive")
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


def _inside(name: str, source: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or len(name) > _LONGEST_PATH:
        raise UnusableInput(f"{source} holds the path {name[:80]!r}, which leads outside the recording")
    return "/".join(parts)


def read_tar(file: BinaryIO, source: str) -> _Found:
    entries: _Found = {}
    size = 0
    try:
        with _Guarded(file) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            for number, member in enumerate(archive):
                name = _inside(member.name, source)
                size += abs(member.size) * (not is_other_log(name)) + len(member.name) * _COPIES_OF_A_NAME
                if size > MOST_BYTES or number >= MOST_ENTRIES:
                    raise _too_large(source)
                if member.isdir():
                    entries[name] = None
                elif member.islnk() and (target := entries.get(_inside(member.linkname, source))) is not None:
                    entries[name] = target
                elif member.islnk() or member.issym():
                    entries[name] = _LINK
                elif member.isreg() and is_other_log(name):
                    entries[name] = b""
                elif member.isreg() and (content := archive.extractfile(member)):
                    stream.allowed = max(member.size, _LARGEST_HEADER)
                    entries[name] = content.read()
                    stream.allowed = _LARGEST_HEADER
            stream.require_end()
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise UnusableInput(f"{source} is not a whole .tar or .tar.gz: {first_line(error)}") from error
    return entries


def _read_zip(file: BinaryIO, source: str) -> _Found:
    entries: _Found = {}
    size = 0
    try:
        with zipfile.ZipFile(file) as archive:
            for number, member in enumerate(archive.infolist()):
                path = member.filename.replace("\\", "/")  # as Windows PowerShell writes it
                name, is_link = _inside(path, source), stat.S_ISLNK(member.external_attr >> 16)
                length = 0 if is_other_log(name) else member.file_size
                if (size := size + length + len(name)) > MOST_BYTES or number >= MOST_ENTRIES:
                    raise _too_large(source)
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others expand unchecked
                    raise NotImplementedError("its compression is not the usual one")
                if path.endswith("/"):
                    entries[name] = None
                elif is_link:
                    entries[name] = _LINK
                else:
                    with archive.open(member) as content:
                        entries[name] = content.read(length)
    except (zipfile.BadZipFile, EOFError, zlib.error, ValueError, RuntimeError, NotImplementedError) as error:
        raise UnusableInput(f"{source} is not a whole .zip: {first_line(error)}") from error
    return entries


def _is_tar(start: bytes) -> bool:
    return start[_TAR_MARK_AT:].startswith(_TAR)


def _read_file(file: BinaryIO, path: Path) -> _Found:
    """By its content. What is no archive is taken for one file of saved objects."""
    start = file.read(len(_GZIP))
    file.seek(0)
    if start == _ZIP:
        return _read_zip(file, str(path))
    content = gzip.GzipFile(fileobj=file) if start == _GZIP else file
    try:
        if _is_tar(content.read(tarfile.BLOCKSIZE)):
            file.seek(0)
            return read_tar(file, str(path))
        content.seek(0)
        data = content.read(MOST_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UnusableInput(f"{path} is not a whole .gz or .tar.gz: {first_line(error)}") from error
    if len(data) > MOST_BYTES:
        raise _too_large(path)
    return {path.name.removesuffix(".gz"): data}


def _gunzip_members(entries: _Found) -> _Found:
    """Such as pods.json.gz in a folder. They share what the other files leave of the limit."""
    room = MOST_BYTES - sum(len(data) for data in entries.values() if isinstance(data, bytes))
    for name, data in list(entries.items()):
        plain_name = name.removesuffix(".gz")
        if plain_name in entries or not isinstance(data, bytes) or not plain_name.endswith(_SAVED_SUFFIXES):
            continue
        try:
            plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max(0, room) + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            entries[name] = Skipped(f"is not a whole .gz: {first_line(error)}")
            continue
        room -= len(plain)
        if room < 0:
            entries[name] = Skipped(f"does not fit into the {MOST_BYTES >> 20} MiB of a recording")
        else:
            del entries[name]
            entries[plain_name] = plain
    return entries


def read(path: Path) -> _Found:
    try:
        if path.is_dir():
            return _gunzip_members(_read_folder(path))
        if path.exists() and not path.is_file():
            raise UnusableInput(f"{path} is not a folder or a plain file")
        with path.open("rb") as file:
            return _gunzip_members(_read_file(file, path))
    except OSError as error:
        raise UnusableInput(f"cannot read {error.filename or path}: {error.strerror}") from error


def write_tar(entries: Mapping[str, bytes | None], file: BinaryIO) -> None:
    with gzip.GzipFile("", "wb", 6, file, mtime=0) as stream, tarfile.open(fileobj=stream, mode="w|") as archive:
        for name, data in sorted(entries.items()):
            member = tarfile.TarInfo(name)
            member.type, member.mode = (tarfile.DIRTYPE, 0o755) if data is None else (tarfile.REGTYPE, 0o644)
            member.size = len(data or b"")
            archive.addfile(member, io.BytesIO(data or b""))


def require_free(path: Path) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise UnusableInput(f"{path} already exists: choose another name")


def write(entries: Mapping[str, bytes | None], path: Path) -> None:
    require_free(path)
    try:
        if path.name.endswith((".tar.gz", ".tgz")):
            with path.open("xb") as file:
                write_tar(entries, file)
            return
        for name, data in entries.items():
            (path / name if data is None else (path / name).parent).mkdir(parents=True, exist_ok=True)
            if data is not None:
                (path / name).write_bytes(data)
    except OSError as error:
        raise UnusableInput(f"cannot write {path}: {error.strerror}") from error
