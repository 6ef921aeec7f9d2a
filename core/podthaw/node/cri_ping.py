"""Tells whether a runtime answers on its CRI socket, for a fraction of the CPU and none of the memory that `cri` takes.

It writes one fixed gRPC call as HTTP/2 frames (RFC 9113), and reads only the headers of the frames that come back. A call
stays open until it is answered, so a slow runtime is not taken for one that hangs.
"""

import select
import socket
import struct
from enum import Enum, auto

from podthaw.node.grpc import DATA, END_STREAM, FRAME_HEADER_BYTES, GOAWAY, HEADERS, PREFACE, RESET, request_frames

_MAX_ANSWER_BYTES = 1 << 20
# As in the kubelet's own check, ListContainers takes the lock of each container. Version would take none.
_ROUTE = "/runtime.v1.RuntimeService/ListContainers"
# filter {state {state: CONTAINER_CREATED}}, which keeps the answer short. Docker refuses CONTAINER_UNKNOWN.
_CREATED_ONLY = bytes.fromhex("0a021200")


class Pong(Enum):
    ANSWERED = auto()
    SILENT = auto()
    REFUSED = auto()  # nothing listens, or the call ended with an error


_REQUEST = PREFACE + request_frames(1, _ROUTE, _CREATED_ONLY, {})


def _outcome(received: bytes) -> Pong:
    """A call that succeeds has a DATA frame. One that fails ends with its headers."""
    start = 0
    while start + FRAME_HEADER_BYTES <= len(received):
        kind, flags = received[start + 3], received[start + 4]
        if kind == DATA:
            return Pong.ANSWERED
        if kind in (RESET, GOAWAY) or (kind == HEADERS and flags & END_STREAM):
            return Pong.REFUSED
        start += FRAME_HEADER_BYTES + int.from_bytes(received[start : start + 3])
    return Pong.SILENT


class Ping:
    """One call. Raises a PermissionError if the socket is not ours to use."""

    def __init__(self, path: str) -> None:
        self.server_pid: int | None = None  # of the process that listens, even if it is stopped
        self._received = b""
        self._pong = Pong.SILENT
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._socket.connect(path)
            pid, _uid, _gid = struct.unpack("iII", self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            self.server_pid = pid or None
            self._socket.sendall(_REQUEST)
        except OSError as error:
            self.close()
            if isinstance(error, PermissionError):
                raise
            if not isinstance(error, BlockingIOError):  # that is a backlog full of calls that it has not accepted
                self._pong = Pong.REFUSED

    def wait(self, seconds: float) -> Pong:
        """Waits for up to `seconds` of silence. Call it again to see whether the answer has come since."""
        while self._pong is Pong.SILENT and self._socket.fileno() >= 0:
            poll = select.poll()
            poll.register(self._socket, select.POLLIN)
            if not poll.poll(1000 * seconds):
                return Pong.SILENT
            try:
                data = self._socket.recv(65536)
            except OSError:
                data = b""
            self._received += data
            is_broken = not data or len(self._received) > _MAX_ANSWER_BYTES
            self._pong = Pong.REFUSED if is_broken else _outcome(self._received)
        self.close()
        return self._pong

    def close(self) -> None:
        self._socket.close()
