"""The sockets of a network namespace, from /proc/PID/net."""

import ipaddress
import struct

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.waiting.sleepers import Socket

_MOST_LINES = 20_000
_TCP_LISTEN, _UNIX_LISTEN = "0A", "00010000"


def _address(text: str) -> tuple[str, int]:
    """The kernel prints each 32-bit word in the machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    address = getattr(address, "ipv4_mapped", None) or address
    return f"[{address}]" if address.version == 6 else str(address), int(port, 16)


def _rows(tree: Tree, path: str) -> list[list[str]]:
    return [line.split() for line in parse.text(tree.read(path, whole=True) or b"").splitlines()[1:_MOST_LINES]]


def read_sockets(tree: Tree, pid: int) -> dict[int, Socket]:
    """By inode."""
    found = {}
    for protocol in ("tcp", "udp"):
        rows = [row for six in ("", "6") for row in _rows(tree, f"proc/{pid}/net/{protocol}{six}") if len(row) > 9]
        served = {row[1][-4:] for row in rows if row[3] == _TCP_LISTEN}
        for row in rows:
            (host, port), (peer, peer_port) = _address(row[1]), _address(row[2])
            local = f"{protocol.upper()} port {port}" if not peer_port else f"{host}:{port}"
            listens = row[3] == _TCP_LISTEN if protocol == "tcp" else not peer_port
            peer_address = f"{peer}:{peer_port}" if peer_port else None
            found[int(row[9])] = Socket(protocol, local, peer_address, listens, not listens and row[1][-4:] in served)
    for row in _rows(tree, f"proc/{pid}/net/unix"):
        if len(row) > 6 and row[6].isdigit():  # a path can hold a newline
            path, listens = " ".join(row[7:]), row[3] == _UNIX_LISTEN
            found.setdefault(int(row[6]), Socket("unix", path, None, listens, bool(path) and not listens))
    return found
