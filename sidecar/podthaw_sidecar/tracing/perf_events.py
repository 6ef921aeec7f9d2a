"""perf_event_open(2) for tracepoints: their formats, events, and ring buffers.

An event belongs to its descriptor, so it ends with this process however that ends. Nothing in tracefs is changed.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntFlag
from typing import NamedTuple

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432  # on both
_FSCONFIG_CMD_CREATE = 6
_CLOEXEC = 1  # of fsopen and fsmount
_PERF_FLAG_FD_CLOEXEC = 8
_PERF_TYPE_TRACEPOINT = 2
_IOC_ENABLE, _IOC_SET_OUTPUT, _IOC_SET_FILTER = 0x2400, 0x2405, 0x40082406
_SAMPLE_TID, _SAMPLE_TIME, _SAMPLE_RAW, _SAMPLE_CGROUP = 1 << 1, 1 << 2, 1 << 10, 1 << 21
# type, size, config, sample_period, sample_type, read_format, flags, wakeup_events, and later clockid
_ATTRIBUTES = struct.Struct("=IIQQQQQI40xi")
_DATA_HEAD, _DATA_TAIL = 1024, 1032  # in a ring's first page
_POSITION = struct.Struct("=Q")

HEADER = struct.Struct("=IHH")  # of each record: its type, flags and size
RECORD_EXIT, RECORD_SAMPLE, RECORD_CGROUP = 4, 9, 19
# After the header: the running task's PID and TID in our PID namespace, the time, and the size of the tracepoint's data.
_SAMPLE = struct.Struct("=IIQI")
SAMPLE_DATA = HEADER.size + _SAMPLE.size

# 	field:char comm[16];	offset:20;	size:16;	signed:1;
_FIELD = re.compile(r"field:(?!__data_loc)[^;]*?(\w+)(?:\[\w+\])?;\s*offset:(\d+);")

_libc = ctypes.CDLL(None, use_errno=True)


class Option(IntFlag):
    NONE = 0
    DISABLED = 1 << 0
    INHERIT = 1 << 1
    TASKS = 1 << 13  # also records each fork and exit, with the parent
    USE_CLOCK = 1 << 25
    # Also records each new cgroup. The kernel sends those only to an event that asks for some other side record as
    # well (is_sb_event), and new kernel symbols are the rarest.
    NEW_CGROUPS = 1 << 32 | 1 << 29


class Tracepoint(NamedTuple):
    id: int
    offsets: dict[str, int]  # of its fields, which differ between kernels


class Sample(NamedTuple):
    pid: int  # 0 for a task outside our PID namespace
    at: float  # by the monotonic clock
    data: bytes
    cgroup_id: int | None


def _syscall(number: int, *arguments: int | bytes | None) -> int:
    result: int = _libc.syscall(number, *(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@contextmanager
def tracefs(node_root: str) -> Iterator[str]:
    """The folder of the kernel's tracepoints. Where the node has not mounted it, the mount is attached nowhere."""
    for folder in (f"{node_root}sys/kernel/tracing", f"{node_root}sys/kernel/debug/tracing"):
        if os.path.isdir(f"{folder}/events"):
            yield folder
            return
    with os.fdopen(_syscall(_FSOPEN, b"tracefs", _CLOEXEC), "rb") as context:
        _syscall(_FSCONFIG, context.fileno(), _FSCONFIG_CMD_CREATE, None, None, 0)
        mount = _syscall(_FSMOUNT, context.fileno(), _CLOEXEC, 0)
    try:
        yield f"/proc/self/fd/{mount}"
    finally:
        os.close(mount)


def read_tracepoint(folder: str, name: str, fields: tuple[str, ...]) -> Tracepoint:
    """`name` is such as signal/signal_generate."""
    with open(f"{folder}/events/{name}/format") as file:
        text = file.read()
    offsets = {field: int(offset) for field, offset in _FIELD.findall(text)}
    number = re.search(r"(?m)^ID: (\d+)$", text)
    if number is None or not offsets.keys() >= set(fields):
        raise OSError(errno.ENOTSUP, f"the tracepoint {name} has an unknown format")
    return Tracepoint(int(number[1]), offsets)


def open_event(tracepoint: Tracepoint, cpu: int, pid: int, options: Option, with_cgroup: bool, wakes: bool) -> int:
    """A descriptor that records nothing until `start_event`. A `pid` of -1 stands for every process.

    `with_cgroup` adds the running task's cgroup to each sample. It and NEW_CGROUPS take Linux 5.7.
    Without `wakes`, its reader is woken only when the ring is half full.
    """
    if (number := _PERF_EVENT_OPEN.get(os.uname().machine)) is None:
        raise OSError(errno.ENOTSUP, f"{os.uname().machine} is not supported")
    wanted = _SAMPLE_TID | _SAMPLE_TIME | _SAMPLE_RAW | (_SAMPLE_CGROUP if with_cgroup else 0)
    flags = options | Option.DISABLED | Option.USE_CLOCK
    attributes = _ATTRIBUTES.pack(
        _PERF_TYPE_TRACEPOINT, _ATTRIBUTES.size, tracepoint.id, 1, wanted, 0, flags, wakes, time.CLOCK_MONOTONIC
    )
    return _syscall(number, attributes, pid, cpu, -1, _PERF_FLAG_FD_CLOEXEC)


def start_event(event: int, condition: str | None = None, into: int | None = None) -> None:
    """The kernel tests `condition` before it records. `into` is another event of that CPU, whose ring this one shares."""
    if into is not None:
        fcntl.ioctl(event, _IOC_SET_OUTPUT, into)
    if condition:
        fcntl.ioctl(event, _IOC_SET_FILTER, condition.encode() + b"\0")
    fcntl.ioctl(event, _IOC_ENABLE, 0)


def parse_sample(record: bytes) -> Sample:
    pid, _, nanoseconds, size = _SAMPLE.unpack_from(record, HEADER.size)
    end = SAMPLE_DATA + size
    cgroup_id = _POSITION.unpack_from(record, end)[0] if len(record) >= end + _POSITION.size else None
    return Sample(pid, nanoseconds / 1e9, record[SAMPLE_DATA:end], cgroup_id)


def _map_ring(event: int, size: int, protection: int) -> mmap.mmap:
    """The kernel wants one page of its own, and then a power of two of them."""
    pages = 1 << (max(size // mmap.PAGESIZE, 1).bit_length() - 1)
    return mmap.mmap(event, (1 + pages) * mmap.PAGESIZE, prot=protection)


class Queue:
    """A ring that keeps each record until it is read. When it is full, the kernel counts what it drops."""

    def __init__(self, event: int, size: int) -> None:
        self.memory = _map_ring(event, size, mmap.PROT_READ | mmap.PROT_WRITE)
        self._size = len(self.memory) - mmap.PAGESIZE
        self._tail = 0

    def take(self) -> tuple[list[tuple[int, bytes]], bool]:
        """The type and the bytes of each new record, and whether the ring was so full that some may have been dropped.

        The kernel's own record of a loss comes only with the next record, which can be much later.
        """
        (head,) = _POSITION.unpack_from(self.memory, _DATA_HEAD)
        length = head - self._tail
        if not length:
            return [], False
        start = mmap.PAGESIZE + self._tail % self._size
        data = self.memory[start : start + length]
        data += self.memory[mmap.PAGESIZE : mmap.PAGESIZE + length - len(data)]
        self._tail = head
        _POSITION.pack_into(self.memory, _DATA_TAIL, head)
        records = []
        offset = 0
        while offset < length:
            kind, _, size = HEADER.unpack_from(data, offset)
            records.append((kind, data[offset : offset + size]))
            offset += size
        return records, length > self._size * 15 // 16


class FlightRecorder:
    """A ring that the kernel overwrites. It costs this process nothing until it is searched."""

    _LONGEST_RECORD = 128

    def __init__(self, event: int, size: int) -> None:
        self.memory = _map_ring(event, size, mmap.PROT_READ)

    def find(self, kind: int, offset: int, value: bytes) -> Iterator[bytes]:
        """The records of that type which have `value` at `offset`."""
        ring = self.memory[mmap.PAGESIZE :]
        ring += ring[: self._LONGEST_RECORD]  # a record can go on at the start
        found = ring.find(value, offset)
        while found >= 0:
            start = found - offset
            own_kind, _, size = HEADER.unpack_from(ring, start)
            is_whole = offset < size <= min(self._LONGEST_RECORD, len(ring) - start)
            if own_kind == kind and start % 8 == 0 and is_whole:
                yield ring[start : start + size]
            found = ring.find(value, found + 1)
