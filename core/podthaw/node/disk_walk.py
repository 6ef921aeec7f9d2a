"""Adds up what a folder takes on its disk, within a budget. A pod controls all that is in it, and can change it meanwhile."""

import os
import stat
import sys
import time
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

_MAX_DEPTH = 48  # each level holds two descriptors
_MAX_HARD_LINKS = 20_000
_IOPRIO_SET = {"x86_64": 251, "aarch64": 30}
_LOWEST_BEST_EFFORT = 2 << 13 | 7  # in the idle class a walk could wait for ever, with a folder's lock held


class Size(NamedTuple):
    bytes: int
    inodes: int
    is_partial: bool


def lower_io_priority() -> None:
    """Of the calling thread."""
    if sys.platform == "linux" and (number := _IOPRIO_SET.get(os.uname().machine)):
        import ctypes

        ctypes.CDLL(None).syscall(number, 1, 0, _LOWEST_BEST_EFFORT)


def _open_child(parent: int, name: str) -> int:
    """It keeps the folder's atime where it may, since systemd-tmpfiles spares a folder that was read lately."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    try:
        return os.open(name, flags | getattr(os, "O_NOATIME", 0), dir_fd=parent)
    except PermissionError:
        return os.open(name, flags, dir_fd=parent)


def _open_folder(root: str, path: str) -> int:
    """No part of `path` may be a symlink."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in filter(None, path.split("/")):
        parent = descriptor
        try:
            descriptor = _open_child(parent, name)
        finally:
            os.close(parent)
    return descriptor


class _Walk:
    def __init__(self, skipped: Container[str], max_entries: int, deadline: float, top: os.stat_result) -> None:
        self._skipped = skipped
        self._entries_left = max_entries
        self._deadline = deadline
        self._device = top.st_dev
        self._linked: set[int] = set()
        self.bytes = top.st_blocks * 512
        self.inodes = 1
        self.is_partial = False

    def add_folder(self, descriptor: int, path: str, depth: int) -> None:
        with os.scandir(descriptor) as entries:
            for entry in entries:
                self._entries_left -= 1
                if self._entries_left < 0 or time.monotonic() > self._deadline:
                    self.is_partial = True
                    return
                below = f"{path}/{entry.name}"
                if below in self._skipped:  # even the stat of a mount point can hang
                    continue
                try:
                    self._add(entry.stat(follow_symlinks=False), descriptor, entry.name, below, depth)
                except FileNotFoundError:
                    continue
                except OSError:
                    self.is_partial = True

    def _add(self, status: os.stat_result, parent: int, name: str, path: str, depth: int) -> None:
        is_folder = stat.S_ISDIR(status.st_mode)
        if status.st_dev != self._device:
            return
        if status.st_nlink > 1 and not is_folder:
            if status.st_ino in self._linked:
                return
            if len(self._linked) >= _MAX_HARD_LINKS:
                self.is_partial = True
                return
            self._linked.add(status.st_ino)
        self.bytes += status.st_blocks * 512
        self.inodes += 1
        if is_folder and depth >= _MAX_DEPTH:
            self.is_partial = True
        elif is_folder:
            descriptor = _open_child(parent, name)
            try:
                self.add_folder(descriptor, path, depth + 1)
            finally:
                os.close(descriptor)


def folder_size(root: str, path: str, skipped: Container[str], max_entries: int, seconds: float) -> Size | None:
    """None if there is no such folder. `path` and `skipped` are paths on the node, whose files are under `root`."""
    try:
        descriptor = _open_folder(root, path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return Size(0, 0, True)
    try:
        walk = _Walk(skipped, max_entries, time.monotonic() + seconds, os.fstat(descriptor))
        with suppress(OSError):
            walk.add_folder(descriptor, path, 0)
            return Size(walk.bytes, walk.inodes, walk.is_partial)
        return Size(walk.bytes, walk.inodes, True)
    finally:
        os.close(descriptor)
