"""Reads which system call each thread sleeps in, and on what. Any of these reads can hang, and none stops a thread."""

import os
import re
import struct
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property

from podthaw.kernel import locks, parse
from podthaw.kernel.sockets import read_sockets
from podthaw.kernel.tree import Tree
from podthaw.rules.waiting.sleepers import COPIES, Call, Descriptor, Sleeper, Socket

_NUMBERS = {  # on x86-64, and on arm64
    Call.READ: ((0, 17, 19, 45, 47, 295, 299, 327), (63, 65, 67, 69, 207, 212, 243, 286)),
    Call.WRITE: ((1, 18, 20, 44, 46, 296, 307, 328), (64, 66, 68, 70, 206, 211, 269, 287)),
    Call.SENDFILE: ((40,), (71,)),
    Call.SPLICE: ((275, 326), (76, 285)),
    Call.TEE: ((276,), (77,)),
    Call.ACCEPT: ((43, 288), (202, 242)),
    Call.CONNECT: ((42,), (203,)),
    Call.FLOCK: ((73,), (32,)),
    Call.FCNTL: ((72,), (25,)),
    Call.FUTEX: ((202,), (98,)),
    Call.CHILD: ((61, 247), (260, 95)),
    Call.POLL: ((7, 271), (73,)),
    Call.SELECT: ((23, 270), (72,)),
    Call.EPOLL: ((232, 281, 441), (22, 441)),
    Call.SLEEP: ((34, 35, 128, 130, 230), (101, 115, 133, 137)),
}
_ON_ONE_DESCRIPTOR = (Call.READ, Call.WRITE, Call.ACCEPT, Call.CONNECT, Call.FLOCK, Call.FCNTL)
_MOST_WATCHED, _MOST_LINKS = 256, 20_000
_CONTENDED, _POLLOUT = 2, 4
# 36 35 0:52 / /data rw,relatime shared:1 - fuse.s3fs s3fs rw
_MOUNT_TYPE = re.compile(rb"^(\d+) .*? - (\S+) ", re.MULTILINE)


@cache
def _calls() -> dict[int, Call]:
    column = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
    return {} if column is None else {number: call for call, both in _NUMBERS.items() for number in both[column]}


def _field(text: bytes, name: bytes) -> list[bytes]:
    found = re.search(rb"^%b:(.*)" % name, text, re.MULTILINE)
    return found[1].split() if found else []


def read_sleeper(tree: Tree, pid: int, tid: int) -> Sleeper | None:
    folder = f"proc/{pid}/task/{tid}"
    raw, words = tree.read(f"{folder}/status"), (tree.read(f"{folder}/syscall") or b"").split()
    if not raw or not (status := parse.status(raw)) or status.state not in "SDTt":
        return None
    sleeper = Sleeper(pid, tid, status.command, status.state, status.switches)
    sleeper.container_tid = status.container_pid or tid
    sleeper.function = parse.wchan(tree.read(f"{folder}/wchan"))
    # A stack below 4 GiB is that of a 32-bit process, whose calls have other numbers.
    if len(words) == 9 and int(words[7], 16) >> 32 and _calls():
        sleeper.call = _calls().get(int(words[0]), Call.OTHER)
        sleeper.arguments = tuple(int(word, 16) for word in words[1:7])
    return sleeper


class Surveyor:
    """Adds what one pod's sleepers wait on. Of a process's memory it reads only the numbers that a call points to."""

    def __init__(self, tree: Tree, pids: Collection[int]) -> None:
        self._tree, self._pids = tree, pids
        self._mount_types: dict[int, dict[bytes, bytes]] = {}  # by PID, and then by the mount's ID

    def _link(self, pid: int, number: int | str) -> str:
        try:
            return parse.path_text(os.readlink(f"{self._tree.prefix}proc/{pid}/fd/{number}"))
        except OSError:
            return ""

    def _info(self, pid: int, number: int | str) -> bytes:
        return self._tree.read(f"proc/{pid}/fdinfo/{number}", whole=True) or b""

    def _memory(self, pid: int, address: int, length: int) -> bytes:
        try:
            with open(f"{self._tree.prefix}proc/{pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), length, address).ljust(length, b"\0")
        except (OSError, OverflowError):
            return bytes(length)

    @cached_property
    def _open(self) -> Mapping[str, list[tuple[int, str]]]:
        """Who in the pod has each thing open."""
        found: dict[str, list[tuple[int, str]]] = {}
        left = _MOST_LINKS
        for pid in self._pids:
            for number in (numbers := self._tree.names(f"proc/{pid}/fd")[:left]):
                found.setdefault(self._link(pid, number), []).append((pid, number))
            left -= len(numbers)
        return found

    @cached_property
    def _sockets(self) -> Mapping[int, Socket]:
        return next(filter(None, (read_sockets(self._tree, pid) for pid in list(self._pids)[:3])), {})

    @cached_property
    def _by_ends(self) -> Mapping[tuple[str, str | None], int]:
        return {(socket.local, socket.peer): inode for inode, socket in self._sockets.items()}

    @cached_property
    def _locks(self) -> bytes:
        return self._tree.read("proc/locks", whole=True) or b""

    def _mode(self, pid: int, number: int | str) -> int:
        return int(next(iter(_field(self._info(pid, number), b"flags")), b"0"), 8) & os.O_ACCMODE

    def _filesystem(self, pid: int, number: int) -> str | None:
        """From /proc alone, since a call to a filesystem that hangs would hang too."""
        if pid not in self._mount_types:
            self._mount_types[pid] = dict(
                _MOUNT_TYPE.findall(self._tree.read(f"proc/{pid}/mountinfo", whole=True) or b"")
            )
        mount_id = _field(self._info(pid, number), b"mnt_id")
        kind = self._mount_types[pid].get(mount_id[0]) if mount_id else None
        return parse.text(kind) if kind else None

    def _descriptor(self, pid: int, number: int) -> Descriptor:
        target = self._link(pid, number)
        if inode := re.fullmatch(r"socket:\[(\d+)\]", target):
            socket = self._sockets.get(int(inode[1]))
            other = self._by_ends.get((socket.peer, socket.local)) if socket and socket.peer else None
            holders = self._open.get(f"socket:[{other}]", ()) if other else ()
            return Descriptor(target, socket, next((holder for holder, _ in holders), None))
        if target.startswith("pipe:"):
            mode = self._mode(pid, number)
            others = (p for p, n in self._open.get(target, ()) if p != pid and self._mode(p, n) != mode)
            return Descriptor(target, other_end=next(others, None))
        return Descriptor(target, filesystem=self._filesystem(pid, number) if target.startswith("/") else None)

    def _watched(self, sleeper: Sleeper) -> Iterator[int]:
        pid, (first, second, *_) = sleeper.pid, sleeper.arguments
        if sleeper.call in _ON_ONE_DESCRIPTOR:
            yield first
        elif sleeper.call == Call.EPOLL:
            yield from map(int, re.findall(rb"^tfd: +(\d+)", self._info(pid, first), re.MULTILINE))
        elif sleeper.call == Call.POLL and second:
            polled = list(struct.iter_unpack("ihh", self._memory(pid, first, 8 * min(second, _MOST_WATCHED))))
            if len(polled) == 1 and polled[0][1] & _POLLOUT:  # a send or a connect with a timeout
                sleeper.call = Call.WRITE
            yield from (number for number, events, _ in polled if events)
        elif sleeper.call == Call.SELECT and second:
            bits = int.from_bytes(self._memory(pid, second, (min(first, 1024) + 7) // 8), "little")
            yield from (number for number in range(min(first, 1024)) if bits >> number & 1)

    def _lock_holder(self, sleeper: Sleeper) -> int | None:
        """The process that took a lock may have ended, and left it to one that shares the open file."""
        inode = _field(self._info(sleeper.pid, sleeper.arguments[0]), b"ino")
        if not (lock := locks.blocking_lock(self._locks, sleeper.pid, int(inode[0]) if inode else None)):
            return None
        taker, file = lock
        sharers = self._open.get(sleeper.descriptors[0].target, ()) if sleeper.descriptors else ()
        holders = [pid for pid, number in sharers if locks.holds(self._info(pid, number), file)]
        return taker if taker in holders else next(iter(holders), taker if taker > 0 else None)

    def complete(self, sleeper: Sleeper) -> None:
        sleeper.stack = parse.stack(self._tree.read(f"proc/{sleeper.pid}/task/{sleeper.tid}/stack"))
        if sleeper.call is None:
            return
        if sleeper.call in COPIES:
            sleeper.descriptors = tuple(
                self._descriptor(sleeper.pid, sleeper.arguments[n]) for n in COPIES[sleeper.call]
            )
            return
        numbers = sorted(self._watched(sleeper))[:_MOST_WATCHED]
        sleeper.descriptors = tuple(d for number in numbers if (d := self._descriptor(sleeper.pid, number)).target)
        if sleeper.waits_for_a_file_lock:
            sleeper.holder = self._lock_holder(sleeper)
        elif sleeper.call == Call.FUTEX and sleeper.arguments[2] == _CONTENDED and not sleeper.arguments[1] & 0x7F:
            # glibc's mutex has its owner two words behind its futex.
            state, _, owner = struct.unpack("iIi", self._memory(sleeper.pid, sleeper.arguments[0], 12))
            sleeper.holder = owner if state == _CONTENDED and owner > 0 else None
