"""Parses the socket tables of a process's network namespace.

The tables are dear. To list the TCP connections of one namespace, the kernel walks the hash table of the whole machine,
even if the namespace has none. So they are streamed, and one that `sockstat` shows to be empty is not opened.
"""

import ipaddress
import re
import struct
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

from podthaw.api.checkup import Listener
from podthaw.node.tree import Tree

# The states, as the tables print them.
ESTABLISHED = b"01"
SYN_SENT = b"02"
TIME_WAIT = b"06"
CLOSE_WAIT = b"08"
LISTEN = b"0A"

MAX_LISTENERS = 2048

# net/tcp, net/tcp6, net/udp and net/udp6. An IPv6 address has 32 digits.
#   sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode
#    0: 0100007F:1F90 00000000:0000 0A 00000000:00000000 00:00000000 00000000     0        0 4711 1 ...
_ROW = re.compile(
    rb" *\d+: ((?:[0-9A-F]{8}|[0-9A-F]{32})):([0-9A-F]{4}) ((?:[0-9A-F]{8}|[0-9A-F]{32})):([0-9A-F]{4}) ([0-9A-F]{2}) "
    rb"([0-9A-F]{8}):([0-9A-F]{8}) ([0-9A-F]{2}):[0-9A-F]+ ([0-9A-F]{8}) +\d+ +-?\d+ +(\d{1,20})\b"
)


class SocketRow(NamedTuple):
    """One socket. The fields stay in the kernel's hexadecimal, since most rows are only counted."""

    local_host: bytes
    local_port: bytes
    peer_host: bytes
    peer_port: bytes
    state: bytes
    unacknowledged: bytes  # bytes that were sent or wait to be
    unread: bytes  # bytes; for a listener, connections that wait to be accepted
    timer: bytes
    retransmits: bytes  # timeouts since the peer last acknowledged anything
    inode: bytes  # in decimal. 0 if no process holds it: it is not accepted yet, or it is closed


def host_of(digits: bytes) -> str:
    """Such as 127.0.0.1 for 0100007F. The kernel prints each 32-bit word in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(address, "ipv4_mapped", None) or address)


def rows_in(lines: Iterable[bytes]) -> Iterator[SocketRow]:
    for line in lines:
        if found := _ROW.match(line):
            yield SocketRow._make(found.groups())


def socket_rows(tree: Tree, pid: int, protocol: str, limit: int) -> Iterator[SocketRow]:
    """Up to `limit` rows of the IPv4 table of tcp or udp, and as many of the IPv6 one."""
    for table in (protocol, f"{protocol}6"):
        yield from rows_in(islice(tree.lines(f"proc/{pid}/net/{table}"), limit))


def sockstat_count(sockstat: bytes | None, protocol: bytes, name: bytes) -> int | None:
    """Only inuse and tw are the namespace's own. tw also counts IPv6.

    TCP: inuse 12 orphan 0 tw 3 alloc 40 mem 2
    """
    found = re.search(rb"^%b:.* %b (\d{1,10})\b" % (protocol, name), sockstat or b"", re.MULTILINE)
    return int(found[1]) if found else None


def counters_in(data: bytes | None, group: bytes, *names: bytes) -> list[int] | None:
    """From net/snmp or net/netstat:

    Udp: InDatagrams NoPorts InErrors OutDatagrams
    Udp: 17 0 0 19
    """
    lines = [line for line in (data or b"").split(b"\n")[:-1] if line.startswith(group)]
    if len(lines) != 2:
        return None
    headings, values = lines[0].split(), lines[1].split()
    try:
        return [int(values[headings.index(name)]) for name in names]
    except (ValueError, IndexError):
        return None


def _tables_in_use(tree: Tree, pid: int, protocol: str, with_time_wait: bool) -> list[Iterator[bytes]] | None:
    """The lines of the IPv4 table and of the IPv6 one, without a table that is empty. None if one cannot be read."""
    tables = []
    has_time_wait = False
    for suffix in ("", "6"):
        name = f"{protocol}{suffix}"
        sockstat = tree.read(f"proc/{pid}/net/sockstat{suffix}")
        has_time_wait |= with_time_wait and bool(sockstat_count(sockstat, name.upper().encode(), b"tw"))
        if sockstat_count(sockstat, name.upper().encode(), b"inuse") == 0 and not has_time_wait:
            continue
        lines = tree.lines(f"proc/{pid}/net/{name}")
        if next(lines, None) is not None:  # the header
            tables.append(lines)
        elif not (suffix and sockstat is None and tree.is_dir(f"proc/{pid}/net")):  # else the kernel has no IPv6
            return None
    return tables


def rows_in_use(tree: Tree, pid: int, protocol: str) -> Iterator[SocketRow] | None:
    """All sockets of tcp or udp, for the caller to bound. None if they cannot be read."""
    tables = _tables_in_use(tree, pid, protocol, with_time_wait=True)
    return None if tables is None else rows_in(chain.from_iterable(tables))


def listening_rows(tree: Tree, pid: int) -> list[SocketRow] | None:
    """None if they cannot all be read. Listeners come first in a table, so the rest is not read."""
    if (tables := _tables_in_use(tree, pid, "tcp", with_time_wait=False)) is None:
        return None
    listening = (takewhile(lambda row: row.state == LISTEN, rows_in(lines)) for lines in tables)
    rows = list(islice(chain.from_iterable(listening), MAX_LISTENERS + 1))
    return rows if len(rows) <= MAX_LISTENERS else None


def listener_of(row: SocketRow) -> Listener:
    return Listener(host_of(row.local_host), int(row.local_port, 16), queued=int(row.unread, 16))
