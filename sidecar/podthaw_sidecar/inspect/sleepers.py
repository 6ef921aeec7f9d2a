"""Reads from /proc which system call each thread sleeps in, and on what. waits.py puts that into words.

`read_sleeper` takes a thread's state and call. `WaitReader` adds the costly part: its kernel stack, the files and sockets
that it waits on, and who holds its lock. Any of these reads can hang, and none stops a thread.
"""

import heapq
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import cache, cached_property
from itertools import islice

from msgspec import Struct

from podthaw.node import parse
from podthaw.node.sockets import LISTEN, host_of, socket_rows
from podthaw.node.tree import Tree
from podthaw.text import clip
from podthaw.usage.sockets import endpoint

_MAX_WATCHED = 256  # descriptors of one poll, select or epoll
_MAX_DESCRIPTORS = 10_000  # of all sleepers together
_MAX_LINKS = 20_000
_MAX_FDINFO_LINES = 100
_MAX_LOCK_LINES = 20_000
_MAX_SOCKET_LINES = {"tcp": 20_000, "udp": 5000, "unix": 10_000}  # of each table
_LONGEST_TARGET = 200
_PAGE_PRESENT = 1 << 63  # in a page's entry of /proc/PID/pagemap
_LONGEST_SOCKET_PATH = 108

_UNIX_LISTEN = "00010000"
_POLLOUT = 4
_BLOCKING_FCNTLS = (7, 38)  # F_SETLKW and F_OFD_SETLKW
_MUTEX_CONTENDED = 2  # the value of a glibc mutex that has waiters

# In /proc/locks, a waiter is listed below the lock that blocks it, under the same number:
#   1: FLOCK  ADVISORY  WRITE 8 08:01:4711 0 EOF
#   1: -> FLOCK  ADVISORY  WRITE 7 08:01:4711 0 EOF
_LOCK = re.compile(rb"^(\d+): +(-> +)?\w+ +\w+ +\w+ +(-?\d+) +([0-9a-f]+:[0-9a-f]+:(\d+)) ", re.MULTILINE)
# 36 35 0:52 / /data rw,relatime shared:1 - fuse.s3fs s3fs rw
_MOUNT_TYPE = re.compile(rb" - (\S+) ")
# tfd:        5 events:       19 data:                5  pos:0 ino:2f1 sdev:8
_EPOLL_TARGET = re.compile(rb"tfd: +(\d+)")


class Call(Enum):
    """System calls, by what they wait for."""

    READ = auto()
    WRITE = auto()
    SENDFILE = auto()
    SPLICE = auto()  # and copy_file_range, whose descriptors are the same arguments
    TEE = auto()
    ACCEPT = auto()
    CONNECT = auto()
    FLOCK = auto()
    FCNTL = auto()
    FUTEX = auto()
    CHILD = auto()
    POLL = auto()
    SELECT = auto()
    EPOLL = auto()
    SLEEP = auto()
    OTHER = auto()


# The calls that wait on either of two descriptors, and which arguments are their source and their destination.
COPIES = {Call.SENDFILE: (1, 0), Call.SPLICE: (0, 2), Call.TEE: (0, 1)}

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


class Socket(Struct, frozen=True):
    protocol: str  # tcp, udp or unix
    local: str
    peer: str | None = None
    listens: bool = False
    accepted: bool = False  # so the pod is the server


class Descriptor(Struct, frozen=True):
    target: str  # of its link in /proc/PID/fd
    socket: Socket | None = None
    other_end: int | None = None  # the PID at the other end of a pipe or a socket, if it is in the pod
    filesystem: str | None = None  # its type, for a file


class Sleeper(Struct):
    pid: int
    tid: int
    name: str
    state: str
    switches: int | None
    container_tid: int | None = None
    call: Call | None = None  # None where it could not be read
    arguments: tuple[int, ...] = ()
    function: str | None = None  # in the kernel
    stack: tuple[str, ...] = ()  # in the kernel, the innermost first
    descriptors: tuple[Descriptor, ...] = ()  # those that it waits on; of a copy, its source and its destination
    holder: int | None = None  # of a file lock, a PID; of a mutex, a thread's ID in the container
    woke: bool = True  # while it was watched

    @property
    def frames(self) -> tuple[str, ...]:
        """Its kernel stack, or where that cannot be read, only the innermost function."""
        if self.stack or not self.function:
            return self.stack
        return (self.function,)

    @property
    def waits_for_a_file_lock(self) -> bool:
        return self.call == Call.FLOCK or (self.call == Call.FCNTL and self.arguments[1] in _BLOCKING_FCNTLS)

    @property
    def waits_without_end(self) -> bool:
        """Whether it waits on a futex with no timeout, and never woke."""
        return self.call == Call.FUTEX and not self.arguments[3] and not self.woke


def contended_locks(lines: Iterable[bytes]) -> bytes:
    """Only the locks that something waits for, with their waiters. A pod can hold any number of others."""
    contended: list[bytes] = []
    held: list[bytes] = []
    for line in lines:
        if b"->" not in line:
            held = [line]
        elif len(contended) < _MAX_LOCK_LINES:
            contended += [*held, line]
            held = []
    return b"".join(contended)


def blocking_lock(locks: bytes, pid: int, inode: int | None) -> tuple[int, bytes] | None:
    """The lock that `pid` waits for: its owner's PID, and its file as device:inode. The PID of an OFD lock is -1."""
    rows = _LOCK.findall(locks)  # the lock's number, the waiter's arrow, the PID, the file and its inode
    waiting = [row for row in rows if row[1] and int(row[2]) in (pid, -1)]
    own = [row for row in waiting if int(row[4]) == inode] or [row for row in waiting if int(row[2]) == pid]
    if len({row[3] for row in own}) != 1:
        return None
    held = (row for row in rows if not row[1] and row[0] == own[0][0])
    return next(((int(row[2]), row[3]) for row in held), None)


def _holds_lock(fdinfo: bytes, file: bytes) -> bool:
    # lock:	1: FLOCK  ADVISORY  WRITE 8 08:01:4711 0 EOF
    return any(line.startswith(b"lock:") and b" %b " % file in line for line in fdinfo.splitlines())


def _unix_rows(tree: Tree, pid: int, limit: int) -> Iterator[list[str]]:
    lines = islice(tree.lines(f"proc/{pid}/net/unix"), 1, min(limit, _MAX_SOCKET_LINES["unix"]))
    return (parse.text(line).split() for line in lines)


def read_sockets(tree: Tree, pid: int, limit: int = _MAX_LINKS) -> dict[int, Socket]:
    """The sockets of the process's network namespace, by inode, from up to `limit` rows of each table.

    net/unix:  0000000000000000: 00000002 00000000 00010000 0001 01 4712 /run/app.sock
    """
    found = {}
    host = cache(host_of)  # few addresses differ, and parsing one costs more than the rest of its row
    for protocol in ("tcp", "udp"):
        served = set()
        for row in socket_rows(tree, pid, protocol, min(limit, _MAX_SOCKET_LINES[protocol])):
            if row.inode == b"0":  # no process holds it, as in TIME-WAIT
                continue
            port, peer_port = int(row.local_port, 16), int(row.peer_port, 16)
            if row.state == LISTEN:  # listeners come first
                served.add(port)
            local = endpoint(host(row.local_host), port) if peer_port else f"{protocol.upper()} port {port}"
            listens = row.state == LISTEN if protocol == "tcp" else not peer_port
            peer = endpoint(host(row.peer_host), peer_port) if peer_port else None
            found[int(row.inode)] = Socket(protocol, local, peer, listens, not listens and port in served)
    for words in _unix_rows(tree, pid, limit):
        if (
            len(words) > 6 and words[6].isascii() and words[6].isdigit() and len(words[6]) <= 20
        ):  # a path can hold a newline
            path = clip(" ".join(words[7:]), _LONGEST_SOCKET_PATH)
            listens = words[3] == _UNIX_LISTEN
            found.setdefault(int(words[6]), Socket("unix", path, None, listens, bool(path) and not listens))
    return found


@cache
def _calls() -> dict[int, Call]:
    column = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
    return {} if column is None else {number: call for call, both in _NUMBERS.items() for number in both[column]}


def _field(text: bytes, name: bytes) -> list[bytes]:
    found = re.search(rb"^%b:(.*)" % name, text, re.MULTILINE)
    return found[1].split() if found else []


def read_sleeper(tree: Tree, pid: int, tid: int) -> Sleeper | None:
    folder = f"proc/{pid}/task/{tid}"
    raw = tree.read(f"{folder}/status")
    # The call's number, its six arguments, the stack pointer and the program counter:
    #   0 0x3 0x7ffc00001000 0x1000 0x0 0x0 0x0 0x7ffc00000f00 0x7f0000001000
    words = (tree.read(f"{folder}/syscall") or b"").split()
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


class WaitReader:
    """Adds what one pod's sleepers wait on. Of a process's memory it reads only the numbers that a call points to."""

    def __init__(self, tree: Tree, pids: Collection[int], limit: int = _MAX_LINKS) -> None:
        """`limit` bounds the rows of each socket table, and the descriptors that are searched for another end."""
        self._tree = tree
        self._limit = limit
        self.known_sockets: Mapping[int, Socket] = {}  # by inode. If they are all that is awaited, no table is read
        self.sockets_read = 0
        self._pids = pids
        self._filesystems: dict[tuple[int, bytes], str | None] = {}  # by the PID and the mount's ID
        self._descriptors: dict[tuple[int, int], Descriptor] = {}  # by the PID and the number

    def _link(self, pid: int, number: int | str) -> str:
        try:
            return clip(parse.path_text(os.readlink(f"{self._tree.prefix}proc/{pid}/fd/{number}")), _LONGEST_TARGET)
        except OSError:
            return ""

    def _fdinfo(self, pid: int, number: int | str) -> bytes:
        return b"".join(islice(self._tree.lines(f"proc/{pid}/fdinfo/{number}"), _MAX_FDINFO_LINES))

    def _memory(self, pid: int, address: int, length: int) -> bytes:
        """Zeros unless it is all in RAM. To fault a page in can hang on a mount, with the process's memory map locked."""
        first, last = address // self._tree.page_size, (address + length - 1) // self._tree.page_size
        try:
            with open(f"{self._tree.prefix}proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
                entries = os.pread(pagemap.fileno(), 8 * (last - first + 1), 8 * first)
            if not all(entry & _PAGE_PRESENT for (entry,) in struct.iter_unpack("Q", entries)):
                return bytes(length)
            with open(f"{self._tree.prefix}proc/{pid}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), length, address).ljust(length, b"\0")
        except (OSError, OverflowError):
            return bytes(length)

    @cached_property
    def _open_descriptors(self) -> Mapping[int, list[tuple[int, str]]]:
        """The pod's descriptors as (PID, number), by the hash of their target, since a target can be long."""
        found: dict[int, list[tuple[int, str]]] = {}
        left = self._limit
        for pid in self._pids:
            for number in (numbers := self._tree.first_names(f"proc/{pid}/fd", left)):
                found.setdefault(hash(self._link(pid, number)), []).append((pid, number))
            left -= len(numbers)
        return found

    def _openers(self, target: str) -> list[tuple[int, str]]:
        return self._open_descriptors.get(hash(target), [])

    @cached_property
    def _sockets(self) -> Mapping[int, Socket]:
        tables = (read_sockets(self._tree, pid, self._limit) for pid in list(self._pids)[:3])
        sockets = next(filter(None, tables), {})
        self.sockets_read = len(sockets)
        return sockets

    @cached_property
    def _inodes_by_addresses(self) -> Mapping[tuple[str, str | None], int]:
        return {(socket.local, socket.peer): inode for inode, socket in self._sockets.items()}

    @cached_property
    def _locks(self) -> bytes:
        return contended_locks(self._tree.lines("proc/locks"))

    def _mode(self, pid: int, number: int | str) -> int:
        return int(next(iter(_field(self._fdinfo(pid, number), b"flags")), b"0"), 8) & os.O_ACCMODE

    def _filesystem(self, pid: int, number: int) -> str | None:
        """The filesystem's type. It comes from /proc alone, since a call to a filesystem that hangs would hang too."""
        if not (fields := _field(self._fdinfo(pid, number), b"mnt_id")):
            return None
        key = pid, fields[0]
        if key not in self._filesystems:
            own = (line for line in self._tree.lines(f"proc/{pid}/mountinfo") if line.startswith(fields[0] + b" "))
            kind = _MOUNT_TYPE.search(next(own, b""))
            self._filesystems[key] = clip(parse.text(kind[1]), 64) if kind else None
        return self._filesystems[key]

    def _descriptor(self, pid: int, number: int) -> Descriptor:
        if (pid, number) not in self._descriptors:
            self._descriptors[pid, number] = self._read_descriptor(pid, number)
        return self._descriptors[pid, number]

    def _read_descriptor(self, pid: int, number: int) -> Descriptor:
        target = self._link(pid, number)
        if inode := re.fullmatch(r"socket:\[(\d+)\]", target):
            socket = self.known_sockets.get(int(inode[1])) or self._sockets.get(int(inode[1]))
            other = self._inodes_by_addresses.get((socket.peer, socket.local)) if socket and socket.peer else None
            holders = self._openers(f"socket:[{other}]") if other else ()
            return Descriptor(target, socket, next((holder for holder, _ in holders), None))
        if target.startswith("pipe:"):
            mode = self._mode(pid, number)
            others = (p for p, n in self._openers(target) if p != pid and self._mode(p, n) != mode)
            return Descriptor(target, other_end=next(others, None))
        return Descriptor(target, filesystem=self._filesystem(pid, number) if target.startswith("/") else None)

    def _watched(self, sleeper: Sleeper) -> Iterator[int]:
        """The numbers of the descriptors that its call waits on."""
        pid = sleeper.pid
        first, second, *_ = sleeper.arguments
        if sleeper.call in _ON_ONE_DESCRIPTOR:
            yield first
        elif sleeper.call == Call.EPOLL:
            targets = map(_EPOLL_TARGET.match, self._tree.lines(f"proc/{pid}/fdinfo/{first}"))
            yield from (int(target[1]) for target in targets if target)
        elif sleeper.call == Call.POLL and second:
            polled = list(struct.iter_unpack("ihh", self._memory(pid, first, 8 * min(second, _MAX_WATCHED))))
            if len(polled) == 1 and polled[0][1] & _POLLOUT:  # a send or a connect with a timeout
                sleeper.call = Call.WRITE
            yield from (number for number, events, _ in polled if events)
        elif sleeper.call == Call.SELECT and second:
            bits = int.from_bytes(self._memory(pid, second, (min(first, 1024) + 7) // 8), "little")
            yield from (number for number in range(min(first, 1024)) if bits >> number & 1)

    def _lock_holder(self, sleeper: Sleeper) -> int | None:
        """The process that took a lock may have ended, and left it to one that shares the open file."""
        inode = _field(self._fdinfo(sleeper.pid, sleeper.arguments[0]), b"ino")
        if not (lock := blocking_lock(self._locks, sleeper.pid, int(inode[0]) if inode else None)):
            return None
        taker, file = lock
        sharers = self._openers(sleeper.descriptors[0].target) if sleeper.descriptors else ()
        holders = [pid for pid, number in sharers if _holds_lock(self._fdinfo(pid, number), file)]
        if holders:
            return taker if taker in holders else holders[0]
        return taker if taker > 0 else None

    def complete(self, sleeper: Sleeper) -> None:
        sleeper.stack = parse.stack(self._tree.read(f"proc/{sleeper.pid}/task/{sleeper.tid}/stack"))
        if len(self._descriptors) >= _MAX_DESCRIPTORS:
            sleeper.call = None  # so its wait counts as not read
        if sleeper.call is None:
            return
        if sleeper.call in COPIES:
            sleeper.descriptors = tuple(
                self._descriptor(sleeper.pid, sleeper.arguments[n]) for n in COPIES[sleeper.call]
            )
            return
        numbers = heapq.nsmallest(_MAX_WATCHED, self._watched(sleeper))
        sleeper.descriptors = tuple(d for number in numbers if (d := self._descriptor(sleeper.pid, number)).target)
        if sleeper.waits_for_a_file_lock:
            sleeper.holder = self._lock_holder(sleeper)
        elif (
            sleeper.call == Call.FUTEX and sleeper.arguments[2] == _MUTEX_CONTENDED and not sleeper.arguments[1] & 0x7F
        ):
            # glibc's mutex has its owner two words behind its futex.
            state, _, owner = struct.unpack("iIi", self._memory(sleeper.pid, sleeper.arguments[0], 12))
            sleeper.holder = owner if state == _MUTEX_CONTENDED and owner > 0 else None
