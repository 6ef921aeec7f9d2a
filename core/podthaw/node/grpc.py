"""A blocking gRPC client for unary calls on a Unix socket, as HTTP/2 frames (RFC 9113).

It is pure Python and quick to import, so a visit can stream it to a node, which rules out the usual clients. It makes one
call at a time, sends only requests that fit into one frame, and opens its windows so wide that no answer has to wait.
"""

import math
import select
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, _ACK, _END_HEADERS, _PADDED, _PRIORITY = 1, 1, 4, 8, 32
FRAME_HEADER_BYTES = 9
_MESSAGE_HEADER_BYTES = 5  # whether it is compressed, and its length
_INITIAL_WINDOW_SIZE = 4
_WINDOW_BYTES = 1 << 30
_MAX_ANSWER_BYTES = 32 << 20  # twice what the kubelet accepts
_OK, _UNIMPLEMENTED = "0", "12"
_WAIT_SECONDS = 0.1


class NotServed(OSError):
    """The server lacks the service, as the containerd that Docker runs lacks CRI."""


class _Frame(NamedTuple):
    kind: int
    flags: int
    stream: int
    payload: bytes

    @property
    def content(self) -> bytes:
        """Of a DATA or HEADERS frame."""
        payload = self.payload
        if self.flags & _PADDED:
            payload = payload[1 : len(payload) - int.from_bytes(payload[:1])]
        return payload[5:] if self.kind == HEADERS and self.flags & _PRIORITY else payload


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes((kind, flags)) + stream.to_bytes(4) + payload


PREFACE = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    + _frame(SETTINGS, 0, 0, _INITIAL_WINDOW_SIZE.to_bytes(2) + _WINDOW_BYTES.to_bytes(4))
    + _frame(WINDOW_UPDATE, 0, 0, _WINDOW_BYTES.to_bytes(4))
)


def request_frames(stream: int, route: str, message: bytes, metadata: Mapping[str, str]) -> bytes:
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": route,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        **metadata,
    }
    # HPACK's plainest form, for ASCII of under 127 characters: a zero, then the name and the value, each after its length.
    headers = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items())
    body = b"\0" + len(message).to_bytes(4) + message
    return _frame(HEADERS, _END_HEADERS, stream, headers.encode()) + _frame(DATA, END_STREAM, stream, body)


def _broken(why: object) -> OSError:
    return OSError(f"its answer broke off ({why})")


def _message(headers: Mapping[str, str], body: bytes) -> bytes:
    status = headers.get("grpc-status")
    if status is None:
        raise _broken("it has no gRPC status")
    if status != _OK:
        from urllib.parse import unquote  # on use: few calls fail

        problem = unquote(headers.get("grpc-message", "")) or f"gRPC status {status}"
        raise NotServed(problem) if status == _UNIMPLEMENTED else OSError(problem)
    message = body[_MESSAGE_HEADER_BYTES:]
    if body[:_MESSAGE_HEADER_BYTES] != b"\0" + len(message).to_bytes(4):
        raise _broken("its message is not whole")
    return message


class Channel:
    """One connection. Its calls raise an OSError if they fail, and a TimeoutError once they have waited for `seconds`."""

    def __init__(self, path: str, seconds: float) -> None:
        import hpack  # on use: `cri_ping` needs only the frames

        self._headers = hpack.Decoder()
        self._header_error = hpack.HPACKError
        # Counting short waits keeps time in which this process got no CPU from being blamed on the server.
        self._waits_left = math.ceil(seconds / _WAIT_SECONDS)
        self._received = bytearray()
        self._bytes_left = _MAX_ANSWER_BYTES
        self._stream = -1
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            self._socket.connect(path)
        except OSError as error:
            self._socket.close()
            if isinstance(error, BlockingIOError):
                raise TimeoutError("its listen queue is full") from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    def call(self, route: str, message: bytes, metadata: Mapping[str, str]) -> bytes:
        self._stream += 2
        opening = PREFACE if self._stream == 1 else b""
        self._socket.sendall(opening + request_frames(self._stream, route, message, metadata))
        headers: dict[str, str] = {}
        body = bytearray()
        while True:
            frame = self._next_frame()
            if frame.kind in (SETTINGS, PING) and not frame.flags & _ACK:
                self._acknowledge(frame)
            elif frame.kind == GOAWAY and int.from_bytes(frame.payload[:4]) < self._stream:
                raise _broken("the server is going away")
            elif frame.kind == RESET and frame.stream == self._stream:
                raise _broken("the server reset the call")
            elif frame.kind == DATA:
                body += frame.content
            elif frame.kind == HEADERS:
                headers |= self._read_headers(frame)
            if frame.kind in (DATA, HEADERS) and frame.flags & END_STREAM:
                return _message(headers, bytes(body))

    def _acknowledge(self, frame: _Frame) -> None:
        with suppress(ConnectionError):  # the answer may be here already
            self._socket.sendall(_frame(frame.kind, _ACK, 0, frame.payload if frame.kind == PING else b""))

    def _read_headers(self, frame: _Frame) -> dict[str, str]:
        block = frame.content
        while not frame.flags & _END_HEADERS:
            frame = self._next_frame()
            block += frame.payload
        try:
            return {str(name): str(value) for name, value in self._headers.decode(block)}
        except self._header_error as error:
            raise _broken(error) from error

    def _next_frame(self) -> _Frame:
        header = self._take(FRAME_HEADER_BYTES)
        return _Frame(header[3], header[4], int.from_bytes(header[5:]), self._take(int.from_bytes(header[:3])))

    def _take(self, size: int) -> bytes:
        while len(self._received) < size:
            self._wait()
            data = self._socket.recv(65536)
            self._bytes_left -= len(data)
            if not data or self._bytes_left < 0:
                raise _broken("it is too large" if data else "the connection was closed")
            self._received += data
        taken = bytes(self._received[:size])
        del self._received[:size]
        return taken

    def _wait(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while not poll.poll(1000 * _WAIT_SECONDS):
            self._waits_left -= 1
            if self._waits_left <= 0:
                raise TimeoutError
