"""Boils a pod's socket tables down to the few groups of sockets that can be in trouble.

Each scan streams its table, and is bounded in rows, memory and time. A capture keeps the result and not the table, which
can be huge and lists every client. A recording that has the table itself is scanned as a live node is.
"""

import ipaddress
import os
import re
import stat
import time
from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from itertools import islice
from typing import TypeVar

import msgspec

from podthaw.node import parse, sockets
from podthaw.node.mounts import can_be_reached, pod_mounts
from podthaw.node.network_namespace import in_network_namespace
from podthaw.node.sockets import SocketRow, host_of
from podthaw.node.threads import open_files
from podthaw.node.tree import LiveTree, Tree
from podthaw.usage.samples import ProcessSample
from podthaw.usage.sockets import (
    DEFAULT_PORT_RANGE,
    MANY_CLOSE_WAIT,
    GroupScan,
    PortSettings,
    SocketGroup,
    TcpScan,
    sampling_rank,
)

ScanT = TypeVar("ScanT", TcpScan, GroupScan)

_MAX_TCP_ROWS = 100_000  # more than one peer can have
_MAX_UDP_ROWS = 2000
_MAX_SECONDS = 0.8  # the sampler takes a read that spans two ticks for a hung one
_ROWS_PER_CLOCK_READ = 256
_MAX_PEERS = 2000  # rows come in the order of a hash, so a peer with many is among the first
_MAX_GROUPS = 3
_MAX_INODES = 16
_MAX_LINKS = 4000
_MAX_LINKS_PER_PROCESS = 1000
_MAX_THREADS = 64

_NO_RETRANSMITS = b"00000000"
_NO_INODE = b"0"
_NO_PORT = b"0000"
_DNS_PORT = 53
_FIRST_CLIENT_PORT = 1024
_MANY_RETRANSMITS = 4  # in a row, which the loss of a few packets does not explain
_MANY_PEERS = 20  # that answer
_PILED_UP = 3  # connections to one peer. A prober has one, or two while they overlap

# nameserver 10.96.0.10
_NAME_SERVER = re.compile(rb"^nameserver[ \t]+([0-9a-fA-F.:]{2,45})\s", re.MULTILINE)
# The wchan of a thread in poll(2), which is how musl waits for an answer. That of epoll is ep_poll.
_POLL_WAITS = ("do_sys_poll", "do_poll", "poll_schedule_timeout")


class _Sockets:
    """Some sockets of one peer or port."""

    __slots__ = ("count", "inodes", "retransmits")

    def __init__(self) -> None:
        self.count = self.retransmits = 0
        self.inodes: list[int] = []

    def add(self, row: SocketRow) -> None:
        self.count += 1
        self.retransmits = max(self.retransmits, int(row.retransmits, 16))
        insort(self.inodes, int(row.inode), key=sampling_rank)
        del self.inodes[_MAX_INODES:]

    def group(self, host: bytes, port: bytes) -> SocketGroup:
        address = host_of(host) if host else None
        return SocketGroup(address, int(port, 16), self.count, inodes=tuple(self.inodes), retransmits=self.retransmits)


class _Peer:
    """The connections that the pod has opened to one address and port."""

    __slots__ = ("count", "first_port", "last_port", "time_wait", "working")

    def __init__(self, port: bytes) -> None:
        self.count = self.time_wait = self.working = 0
        self.first_port = self.last_port = port


_Key = tuple[bytes, bytes]  # a peer's address and port, or no address and a listening port


def _add(groups: dict[_Key, _Sockets], key: _Key, row: SocketRow) -> None:
    if key not in groups and len(groups) < _MAX_PEERS:
        groups[key] = _Sockets()
    if key in groups:
        groups[key].add(row)


class _TcpTally:
    def __init__(self) -> None:
        self.rows = 0
        self._listening: set[bytes] = set()
        self._peers: dict[_Key, _Peer] = {}
        self._close_wait: dict[_Key, _Sockets] = {}
        self._connecting: dict[_Key, _Sockets] = {}
        self._resending: dict[_Key, _Sockets] = {}

    def add(self, row: SocketRow) -> None:
        self.rows += 1
        state, port = row.state, row.local_port
        # One that waits in an accept queue has no inode yet, and its process cannot close it.
        is_left_open = state == sockets.CLOSE_WAIT and row.inode != _NO_INODE
        if state == sockets.LISTEN:
            self._listening.add(port)
        elif port not in self._listening:
            self._add_outgoing(row)
            if is_left_open:
                _add(self._close_wait, (row.peer_host, row.peer_port), row)
        elif is_left_open:  # nothing else counts of a client, since any server has some that vanish
            _add(self._close_wait, (b"", port), row)

    def _add_outgoing(self, row: SocketRow) -> None:
        key = row.peer_host, row.peer_port
        if (peer := self._peers.get(key)) is None:
            if len(self._peers) >= _MAX_PEERS:
                return
            peer = self._peers[key] = _Peer(row.local_port)
        peer.count += 1
        if row.local_port < peer.first_port:
            peer.first_port = row.local_port
        elif row.local_port > peer.last_port:
            peer.last_port = row.local_port
        if row.state == sockets.TIME_WAIT:
            peer.time_wait += 1
        elif row.state == sockets.ESTABLISHED:
            if row.retransmits != _NO_RETRANSMITS and int(row.retransmits, 16) >= _MANY_RETRANSMITS:
                _add(self._resending, key, row)
            else:
                peer.working += 1
        elif row.state == sockets.SYN_SENT and row.retransmits != _NO_RETRANSMITS:
            _add(self._connecting, key, row)

    def _unanswered(self) -> Iterator[SocketGroup]:
        """A peer that answers other connections has to leave more unanswered before it counts."""
        for key, found in self._connecting.items():
            peer = self._peers[key]
            if found.retransmits >= _MANY_RETRANSMITS or not (peer.working or peer.time_wait):
                yield msgspec.structs.replace(found.group(*key), is_connecting=True)
        for key, found in self._resending.items():
            if found.count >= self._peers[key].working and key not in self._connecting:
                yield found.group(*key)

    def _add_most_ports(self, scan: TcpScan) -> None:
        tw_reuse = (scan.ports or PortSettings()).tw_reuse
        for (host, port), peer in sorted(self._peers.items(), key=lambda entry: -entry[1].count)[:_MAX_GROUPS]:
            group = SocketGroup(host_of(host), int(port, 16), peer.count, time_wait=peer.time_wait)
            if tw_reuse == 1 or (tw_reuse == 2 and group.is_loopback):
                group.count -= group.time_wait
                group.time_wait = 0
            if scan.most_ports is None or group.count > scan.most_ports.count:
                scan.most_ports = group
                first, last = DEFAULT_PORT_RANGE
                scan.fits_default_range = first <= int(peer.first_port, 16) and int(peer.last_port, 16) <= last

    def scan(self, is_complete: bool, ports: PortSettings | None) -> TcpScan:
        scan = TcpScan(self.rows, is_complete, ports=ports)
        self._add_most_ports(scan)
        largest = max(self._close_wait.items(), key=lambda entry: entry[1].count, default=None)
        if largest and largest[1].count >= MANY_CLOSE_WAIT:
            scan.close_wait = largest[1].group(*largest[0])
        # A prober, a scraper or a crawler talks to many peers, and it is well although some are always down.
        has_many_peers = sum(bool(peer.working or peer.time_wait) for peer in self._peers.values()) >= _MANY_PEERS
        unanswered = (group for group in self._unanswered() if group.count >= _PILED_UP or not has_many_peers)
        worst_first = sorted(unanswered, key=lambda group: (-group.count, -group.retransmits))
        scan.unanswered = tuple(worst_first[:_MAX_GROUPS])
        return scan


def _read_port_settings(process: str) -> bytes | None:
    """/proc/sys/net shows the network namespace of the thread that reads it."""

    def read() -> bytes:
        names = ("ip_local_port_range", "tcp_tw_reuse")
        return b"".join(LiveTree().read(f"proc/sys/net/ipv4/{name}") or b"" for name in names)

    return in_network_namespace(f"{process}/ns/net", read, _MAX_SECONDS) or None


def port_settings(tree: Tree, pid: int) -> PortSettings | None:
    """The range's two ends, and tcp_tw_reuse:

    32768   60999
    2
    """
    data = tree.measure(f"proc/{pid}/net/port-settings", partial(_read_port_settings, f"{tree.prefix}proc/{pid}"))
    found = re.fullmatch(rb"(\d{1,5})\s+(\d{1,5})\s+(\d)\s*", data or b"")
    return PortSettings(*map(int, found.groups())) if found else None


def _first_name_server(tree: Tree, pid: int) -> str | None:
    """Only from the file that the runtime has mounted. The pod controls the path, so no link is followed, and nothing is
    opened for reading until it is known to be a plain file."""
    table = pod_mounts(tree, f"proc/{pid}/mountinfo") or []
    if not any(mount.path == "/etc/resolv.conf" and can_be_reached(mount, table) for mount in table):
        return None
    with suppress(OSError, ValueError), ExitStack() as stack:
        folder = os.open(f"{tree.prefix}proc/{pid}/root/etc", os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
        stack.callback(os.close, folder)
        unopened = os.open("resolv.conf", os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        stack.callback(os.close, unopened)
        if not stat.S_ISREG(os.fstat(unopened).st_mode):
            return None
        file = os.open(f"/proc/self/fd/{unopened}", os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, file)
        if found := _NAME_SERVER.search(os.read(file, 4096) + b"\n"):
            return str(ipaddress.ip_address(found[1].decode()))
    return None


class SocketScanner:
    """Scans the tables of one pod, through its process `pid`. Each scan is None if its table cannot be read."""

    def __init__(
        self,
        tree: Tree,
        pid: int,
        processes: Iterable[ProcessSample],
        guard: Callable[[int], AbstractContextManager[object]],
    ) -> None:
        self._tree = tree
        self._source = LiveTree(tree.prefix) if tree.is_live else tree  # which a capture does not record
        self._pid = pid
        own = (process for process in processes if not process.is_infra)
        self._processes = sorted(own, key=lambda process: -(process.open_files or 0))
        self._guard = guard
        self._deadline = time.monotonic() + _MAX_SECONDS if tree.is_live else float("inf")

    def tcp(self) -> TcpScan | None:
        return self._recorded("tcp", TcpScan, self._scan_tcp)

    def dns(self) -> GroupScan | None:
        return self._recorded("dns", GroupScan, self._scan_dns)

    def listeners(self) -> GroupScan | None:
        return self._recorded("listeners", GroupScan, self._scan_listeners)

    def _recorded(self, name: str, kind: type[ScanT], scan: Callable[[], ScanT | None]) -> ScanT | None:
        path = f"proc/{self._pid}/net/{name}-scan"
        if not self._tree.is_live and (data := self._tree.read(path)):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                return msgspec.json.decode(data, type=kind)
        if found := scan():
            self._tree.keep(path, msgspec.json.encode(found))
        return found

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _scan_tcp(self) -> TcpScan | None:
        tally = _TcpTally()
        is_complete = True
        with self._guard(self._pid):
            if (rows := sockets.rows_in_use(self._source, self._pid, "tcp")) is None:
                return None
            for row in rows:
                tally.add(row)
                if tally.rows >= _MAX_TCP_ROWS or (tally.rows % _ROWS_PER_CLOCK_READ == 0 and self._is_late()):
                    is_complete = False
                    break
            scan = tally.scan(is_complete, port_settings(self._tree, self._pid))
        self._find_holders(list(filter(None, (scan.close_wait, *scan.unanswered))))
        return scan

    def _scan_listeners(self) -> GroupScan | None:
        with self._guard(self._pid):
            if (rows := sockets.listening_rows(self._source, self._pid)) is None:
                return None
        by_port: dict[int, SocketGroup] = {}  # with SO_REUSEPORT a port has several queues, and the longest counts
        for row in sorted(rows, key=lambda row: row.unread, reverse=True):
            port = int(row.local_port, 16)
            by_port.setdefault(port, SocketGroup(None, port, int(row.unread, 16), inodes=(int(row.inode),)))
        groups = list(by_port.values())[: _MAX_GROUPS + 1]
        self._find_holders(groups[:1])
        return GroupScan(len(rows), tuple(groups))

    def _scan_dns(self) -> GroupScan | None:
        with self._guard(self._pid):
            if (table := sockets.rows_in_use(self._source, self._pid, "udp")) is None:
                return None
            rows = list(islice(table, _MAX_UDP_ROWS))
        asked: dict[_Key, _Sockets] = {}
        unconnected = _Sockets()
        for row in rows:
            if int(row.peer_port, 16) == _DNS_PORT:
                _add(asked, (row.peer_host, row.peer_port), row)
            elif row.peer_port == _NO_PORT and int(row.local_port, 16) >= _FIRST_CLIENT_PORT:
                unconnected.add(row)
        groups = [found.group(*key) for key, found in islice(asked.items(), _MAX_GROUPS)]
        self._find_holders(groups)
        for group in groups:
            group.is_resolver = group.address == self._name_server(group.pid)
        return GroupScan(len(rows), tuple(groups or self._lookups_among(unconnected)))

    def _lookups_among(self, unconnected: _Sockets) -> list[SocketGroup]:
        """musl does not connect its socket. A client of statsd does not either, but it waits for no answer."""
        lookups = SocketGroup(None, _DNS_PORT, 1, inodes=tuple(unconnected.inodes), is_resolver=True, is_guess=True)
        if not lookups.inodes:
            return []
        self._find_holders([lookups])
        if lookups.pid is None or not self._waits_in_poll(lookups.pid):
            return []
        lookups.address = self._name_server(lookups.pid)
        return [lookups] if lookups.address else []

    def _waits_in_poll(self, pid: int) -> bool:
        with self._guard(pid):
            tids = self._source.first_names(f"proc/{pid}/task", _MAX_THREADS)
            waits = (parse.wchan(self._source.read(f"proc/{pid}/task/{tid}/wchan")) or "" for tid in tids)
            return any(wait.startswith(_POLL_WAITS) for wait in waits)

    def _name_server(self, pid: int | None) -> str | None:
        pid = pid or next((process.stat.pid for process in self._processes), None)
        if pid is None or not self._tree.is_live:
            return None
        with self._guard(pid):
            return _first_name_server(self._source, pid)

    def _find_holders(self, groups: list[SocketGroup]) -> None:
        """Sets the `pid` of each group whose process is found among a bounded number of descriptors."""
        wanted = {f"socket:[{inode}]": group for group in groups for inode in group.inodes}
        links_left = _MAX_LINKS if self._tree.is_live else 0
        for process in self._processes:
            if links_left <= 0 or self._is_late() or all(group.pid for group in groups):
                return
            with self._guard(process.stat.pid):
                for _, target in open_files(self._source, process.stat.pid, min(links_left, _MAX_LINKS_PER_PROCESS)):
                    links_left -= 1
                    if (group := wanted.get(target)) and group.pid is None:
                        group.pid = process.stat.pid
                        if all(group.pid for group in groups):
                            return
