"""Reads a network namespace's tracked connections through netlink. The numbers are those of linux/netfilter/nfnetlink_conntrack.h.

a message     length:4 type:2 flags:2 sequence:4 port:4, family:1 version:1 id:2, and attributes
an attribute  length:2 type:2, and a value that is padded to 4 bytes. A value is big-endian, or more attributes
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple

from podthaw.node.network_namespace import in_network_namespace

_NETLINK_NETFILTER = 12
_SECONDS = 5
_GET, _GET_STATS_BY_CPU, _GET_STATS = 0x101, 0x104, 0x105
_REQUEST, _DUMP = 0x1, 0x300
_ERROR, _DONE = 2, 3
_ENTRIES = 1
_INSERT_FAILED, _DROP, _EARLY_DROP = 9, 10, 11
_ORIGINAL, _REPLY = 1, 2
_ADDRESSES, _PROTOCOL = 1, 2
_V4_SOURCE, _V4_DESTINATION, _V6_SOURCE, _V6_DESTINATION = 1, 2, 3, 4
_PROTOCOL_NUMBER, _DESTINATION_PORT = 1, 3
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp", 58: "icmpv6", 132: "sctp"}


class Counters(NamedTuple):
    entries: int
    dropped: int
    failed_inserts: int
    evicted: int  # entries that made room for new ones


class Connection(NamedTuple):
    protocol: str
    source: str
    destination: str
    port: int  # the destination's, or 0
    replier: str  # the destination after NAT


def _attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    start = 0
    while start + 4 <= len(data):
        length, kind = struct.unpack_from("HH", data, start)
        found[kind & 0x3FFF] = data[start + 4 : start + length]
        start += max(4, (length + 3) & ~3)
    return found


def _socket_in(namespace: str) -> socket.socket:
    """A socket stays in the namespace in which it was made."""
    make = partial(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER)
    if (link := in_network_namespace(namespace, make, _SECONDS)) is None:
        raise OSError("no netlink socket can be opened in its network namespace")
    link.settimeout(_SECONDS)
    return link


def _ask(link: socket.socket, kind: int, dump: bool) -> Iterator[dict[int, bytes]]:
    link.send(struct.pack("IHHII4x", 20, kind, _REQUEST | (_DUMP if dump else 0), 0, 0))
    while True:
        data = link.recv(65536)
        start = 0
        while start < len(data):
            length, answer = struct.unpack_from("IH", data, start)
            if answer == _ERROR:
                code = -struct.unpack_from("i", data, start + 16)[0]
                raise OSError(code, os.strerror(code))
            if answer == _DONE:
                return
            yield _attributes(data[start + 20 : start + length])
            start += (length + 3) & ~3
        if not dump:
            return


def _connection(entry: dict[int, bytes]) -> Connection:
    original = _attributes(entry[_ORIGINAL])
    sent, protocol = _attributes(original[_ADDRESSES]), _attributes(original[_PROTOCOL])
    reply = _attributes(_attributes(entry[_REPLY])[_ADDRESSES])
    source, destination = (_V4_SOURCE, _V4_DESTINATION) if _V4_SOURCE in sent else (_V6_SOURCE, _V6_DESTINATION)
    number = protocol[_PROTOCOL_NUMBER][0]
    return Connection(
        _PROTOCOLS.get(number, f"protocol {number}"),
        str(ip_address(sent[source])),
        str(ip_address(sent[destination])),
        int.from_bytes(protocol.get(_DESTINATION_PORT, b"")),
        str(ip_address(reply[source])),
    )


class NetlinkTable:
    """Raises an OSError where it cannot be read."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._link = _socket_in(namespace)

    def counters(self) -> Counters:
        [totals] = _ask(self._link, _GET_STATS, dump=False)
        cpus = list(_ask(self._link, _GET_STATS_BY_CPU, dump=True))
        sums = (sum(int.from_bytes(cpu.get(key, b"")) for cpu in cpus) for key in (_DROP, _INSERT_FAILED, _EARLY_DROP))
        return Counters(int.from_bytes(totals[_ENTRIES]), *sums)

    def connections(self) -> Iterator[Connection]:
        """On a socket of its own, since only closing that ends a dump early. It stops at an error."""
        with suppress(OSError, RuntimeError), _socket_in(self._namespace) as link:
            yield from map(_connection, _ask(link, _GET, dump=True))
