"""The sockets of a network namespace, from /proc/PID/net."""

import ipaddress
import struct
from collections.abc import Iterator
from itertools import islice

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.text import clip
from podthaw.rules.waiting.sleepers import Socket

_MOST_LINES = {"tcp": 20_000, "udp": 5000, "unix": 10_000}  # of each table
_LONGEST_PATH = 108
_TCP_LISTEN, _UNIX_LISTEN = "0A", "00010000"


def _address(text: str) -> tuple[str, int]:
    """The kernel prints each 32-bit word in the machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    return f"[{address}]" if address.version == 6 else str(address), int(port, 16)


def _rows(tree: Tree, pid: int, table: str) -> Iterator[list[str]]:
    lines = islice(tree.lines(f"proc/{pid}/net/{table}"), 1, _MOST_LINES[table.removesuffix("6")])
    return (parse.text(line).split() for line in lines)


def _ip_rows(tree: Tree, pid: int, protocol: str) -> Iterator[list[str]]:
    return (row for table in (protocol, f"{protocol}6") for row in _rows(tree, pid, table) if len(row) > 9)


def read_sockets(tree: Tree, pid: int) -> dict[int, Socket]:
    """By inode."""
    found = {}
    for protocol in ("tcp", "udp"):
        served = {row[1][-4:] for row in _ip_rows(tree, pid, protocol) if row[3] == _TCP_LISTEN}
        for row in _ip_rows(tree, pid, protocol):
            (host, port), (peer, peer_port) = _address(row[1]), _address(row[2])
            local = f"{protocol.upper()} port {port}" if not peer_port else f"{host}:{port}"
            listens = row[3] == _TCP_LISTEN if protocol == "tcp" else not peer_port
            peer_address = f"{peer}:{peer_port}" if peer_port else None
            found[int(row[9])] = Socket(protocol, local, peer_address, listens, not listens and row[1][-4:] in served)
    for row in _rows(tree, pid, "unix"):
        if len(row) > 6 and row[6].isascii() and row[6].isdigit() and len(row[6]) <= 20:  # a path can hold a newline
            path, listens = clip(" ".join(row[7:]), _LONGEST_PATH), row[3] == _UNIX_LISTEN
            found.setdefault(int(row[6]), Socket("unix", path, None, listens, bool(path) and not listens))
    return found
