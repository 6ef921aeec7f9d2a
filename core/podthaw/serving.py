"""The HTTP server for /metrics and the probes. Any pod can reach it, so all that a client can make it hold is bounded.

TLS and plain HTTP share the port, and the first byte tells them apart. The probes answer on both, to anyone.
/metrics takes TLS and a token that the API server accepts, unless the user has opened it. The certificate is
self-signed and new at each start, and its key is never on a disk.

Each connection has a thread. A scraper's connection stays open, so it pays for one handshake. Every other connection
is closed after one answer.
"""

import io
import ipaddress
import logging
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Protocol

from podthaw import pem
from podthaw.errors import UnusableInput
from podthaw.text import clip

MAX_CONNECTIONS = 64
MAX_SCRAPES = 4  # each holds a whole answer, which can be megabytes
MAX_HEAD_BYTES = 32 << 10  # the request line and the headers. Some identity providers' tokens pass 8 KiB
_REQUEST_SECONDS = 10
_KEEP_ALIVE_SECONDS = 130  # outlasts a scrape interval of two minutes
_SLOT_POLL_SECONDS = 0.02
_SOCKET_BUFFER_BYTES = 64 << 10  # the kernel's buffers count against our memory limit too
_TLS_HANDSHAKE = b"\x16"
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_REFUSALS = {
    HTTPStatus.UNAUTHORIZED: "send a bearer token that the cluster's API server accepts",
    HTTPStatus.FORBIDDEN: "this user may not get /metrics: bind it to the ClusterRole podthaw-metrics",
    HTTPStatus.TOO_MANY_REQUESTS: "too many unknown tokens: try again in 10 s",
    HTTPStatus.SERVICE_UNAVAILABLE: "the API server could not check this token: see this pod's log",
}
# A child process, since a library that can write a certificate would stay in memory for good.
_OPENSSL_COMMAND = (
    "openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650"
    " -subj /CN=podthaw -addext subjectAltName=DNS:podthaw -keyout - -out -"
)


def server_context() -> ssl.SSLContext:
    try:
        result = subprocess.run(_OPENSSL_COMMAND.split(), stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise UnusableInput(f"cannot run openssl to make a certificate for /metrics: {error.strerror}") from error
    if result.returncode:
        stderr = clip(result.stderr.decode(errors="replace"), 400)
        raise UnusableInput(f"openssl made no certificate for /metrics (status {result.returncode}): {stderr}")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 or later
    context.options |= ssl.OP_NO_RENEGOTIATION
    with pem.as_file(result.stdout) as certificate_and_key:
        context.load_cert_chain(certificate_and_key)
    return context


class _Peer:
    """One connection."""

    def __init__(self, connection: socket.socket, address: str) -> None:
        self.connection = connection
        self.address = address
        self.waiting_since: float | None = time.monotonic()  # for the client. None while the client waits for us
        self.dropped = False

    @contextmanager
    def being_served(self) -> Iterator[None]:
        """Time spent in this block does not count as the client being slow."""
        self.waiting_since = None
        try:
            yield
        finally:
            self.waiting_since = time.monotonic()

    def drop(self) -> None:
        """Shuts the socket down, which fails the read or write that its thread is blocked in."""
        self.dropped = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class _Slots:
    """Limits how many clients are served at once. A slow one is dropped to make room, so it cannot keep others out."""

    def __init__(self, capacity: int, max_stall_seconds: float) -> None:
        self._capacity = capacity
        self._max_stall_seconds = max_stall_seconds
        self._holders: set[_Peer] = set()
        self._changed = threading.Condition()

    def acquire(self, peer: _Peer) -> None:
        """Waits for a slot. Raises ConnectionAbortedError if the peer is dropped meanwhile."""
        with self._changed:
            while len(self._holders) >= self._capacity:
                if peer.dropped:
                    raise ConnectionAbortedError
                self._make_room()
                self._changed.wait(_SLOT_POLL_SECONDS)
            self._holders.add(peer)
            peer.waiting_since = time.monotonic()

    def release(self, peer: _Peer) -> None:
        with self._changed:
            self._holders.discard(peer)
            self._changed.notify()

    def _make_room(self) -> None:
        """Drops the slowest connection of the address that has the most, so that a flood displaces only itself."""
        if any(peer.dropped and peer.waiting_since is not None for peer in self._holders):
            return  # its slot is about to be free
        waiting = [(peer, since) for peer in self._holders if (since := peer.waiting_since) is not None]
        if not waiting:
            return
        held = Counter(peer.address for peer, _ in waiting)
        slowest, since = min(waiting, key=lambda entry: (-held[entry[0].address], entry[1]))
        if time.monotonic() - since >= self._max_stall_seconds:
            slowest.drop()


class Access(Protocol):
    def is_open(self) -> bool:
        """Whether anyone may read /metrics."""

    def check(self, token: str, address: str) -> HTTPStatus:
        """OK, or the status to refuse with."""


@dataclass
class Endpoints:
    """Anyone can read the problem that a probe returns, so it must name nothing from the cluster."""

    metrics: Callable[[], bytes]
    dead: Callable[[], str | None]
    unready: Callable[[], str | None]
    access: Access | None  # None serves plain HTTP to anyone


class _Exchange(BaseHTTPRequestHandler):
    """One request, whose head has been read already."""

    server: "_Server"
    protocol_version = "HTTP/1.1"
    default_request_version = "HTTP/1.0"  # or a malformed request gets an answer with no status line

    def __init__(self, server: "_Server", peer: _Peer, stream: socket.socket, head: bytes) -> None:
        self._peer = peer
        self._head = head
        super().__init__(stream, peer.address, server)

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BytesIO(self._head)

    def handle(self) -> None:
        if len(self._head) <= MAX_HEAD_BYTES:
            self.handle_one_request()
            return
        self.request_version = self.protocol_version
        self._send_line(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"a request may have {MAX_HEAD_BYTES >> 10} KiB")

    def do_GET(self) -> None:
        endpoints = self.server.endpoints
        path = self.path.partition("?")[0]
        if "Transfer-Encoding" in self.headers or self.headers.get("Content-Length", "0") != "0":
            self._send_line(HTTPStatus.BAD_REQUEST, "a request may have no body")
        elif path in ("/healthz", "/readyz"):
            problem = endpoints.dead() if path == "/healthz" else endpoints.unready()
            self._send_line(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK, problem or "ok")
        elif path != "/metrics":
            self._send_line(HTTPStatus.NOT_FOUND, "not found")
        elif refusal := self._refusal(endpoints.access):
            self._send_line(*refusal)
        else:
            self._send_metrics()

    def _refusal(self, access: Access | None) -> tuple[HTTPStatus, str] | None:
        if access is None or access.is_open():
            return None
        if not isinstance(self.connection, ssl.SSLSocket):
            # Refused even with a good token. Otherwise a scrape job that sends it in the clear would never be fixed.
            return HTTPStatus.BAD_REQUEST, "/metrics takes HTTPS and a bearer token"
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        status = HTTPStatus.UNAUTHORIZED
        if scheme.lower() == "bearer":
            with self._peer.being_served():
                status = access.check(token.strip(), self._peer.address)
        return None if status == HTTPStatus.OK else (status, _REFUSALS[status])

    def _send_metrics(self) -> None:
        self.server.scrapes.acquire(self._peer)
        try:
            self._send(HTTPStatus.OK, _METRICS_TYPE, self._render())
        except OSError:  # caught here, or its traceback would hold the answer after the slot is free
            self.close_connection = True
        finally:
            self.server.scrapes.release(self._peer)

    def _render(self) -> bytes:
        with self._peer.being_served(), self.server.rendering:
            return self.server.endpoints.metrics()

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Replaces the library's error page, which repeats the request."""
        self._send_line(HTTPStatus(code), HTTPStatus(code).phrase.lower())

    def _send_line(self, status: HTTPStatus, line: str) -> None:
        self.close_connection = True
        self._send(status, "text/plain", f"{line}\n".encode())

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response_only(status)  # with no Server header, which would tell Python's version
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def _read_head(stream: socket.socket, pending: bytearray, seconds: float) -> bytes | None:
    """The next request up to its empty line, or more than MAX_HEAD_BYTES of it. None if the client has left."""
    deadline = time.monotonic() + seconds
    searched = 0
    while True:
        ends = [at + len(mark) for mark in (b"\n\r\n", b"\n\n") if (at := pending.find(mark, searched)) >= 0]
        if ends or len(pending) > MAX_HEAD_BYTES:
            head = bytes(pending[: min(ends, default=len(pending))])
            del pending[: len(head)]
            return head
        searched = max(0, len(pending) - 2)
        if (left := deadline - time.monotonic()) <= 0:
            return None
        stream.settimeout(left)
        if not (data := stream.recv(4096)):
            return None
        pending += data


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 512

    def __init__(self, host: str, port: int, endpoints: Endpoints) -> None:
        v6 = ":" in host or (not host and socket.has_dualstack_ipv6())
        self.address_family = socket.AF_INET6 if v6 else socket.AF_INET
        self.endpoints = endpoints
        self.scrapes = _Slots(MAX_SCRAPES, max_stall_seconds=1)
        self.rendering = threading.Lock()  # building an answer takes several times its size
        # With this limit, a full queue of silent clients delays a probe by two seconds.
        self._connections = _Slots(MAX_CONNECTIONS, max_stall_seconds=0.25)
        self._tls = server_context() if endpoints.access else None
        super().__init__((host, port), BaseHTTPRequestHandler)

    def server_bind(self) -> None:
        """Accepted sockets inherit these options."""
        for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            self.socket.setsockopt(socket.SOL_SOCKET, buffer, _SOCKET_BUFFER_BYTES)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Without this, the kernel keeps an unread answer for minutes after we have dropped its client.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _REQUEST_SECONDS)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        peer = _Peer(request, client_address[0])
        self._connections.acquire(peer)
        try:
            threading.Thread(target=self._serve, args=(peer,), name="http-client", daemon=True).start()
        except RuntimeError:  # the node is out of PIDs
            self._connections.release(peer)
            raise

    def _serve(self, peer: _Peer) -> None:
        try:
            with self._open_stream(peer.connection) as stream:
                self._answer_requests(peer, stream)
        except Exception:
            self.handle_error(peer.connection, peer.address)
        finally:
            self._connections.release(peer)
            self.shutdown_request(peer.connection)

    def _open_stream(self, connection: socket.socket) -> socket.socket:
        """A duplicate, since TLS takes a socket over, and another thread must be able to shut the connection down."""
        connection.settimeout(_REQUEST_SECONDS)
        if self._tls and connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            with connection.dup() as duplicate:
                return self._tls.wrap_socket(duplicate, server_side=True)
        return connection.dup()

    def _answer_requests(self, peer: _Peer, stream: socket.socket) -> None:
        pending = bytearray()
        seconds = _REQUEST_SECONDS
        while not peer.dropped and (head := _read_head(stream, pending, seconds)):
            stream.settimeout(_REQUEST_SECONDS)
            if _Exchange(self, peer, stream, head).close_connection:
                return
            seconds = _KEEP_ALIVE_SECONDS

    def handle_error(self, request: object, client_address: object) -> None:
        logging.getLogger(__name__).debug("A request from %s failed", client_address, exc_info=True)


def _split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (":" in address and port.isascii() and port.isdigit() and int(port) < 65536):
        raise UnusableInput(f"--listen takes HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    host, _ = _split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def serve(address: str, endpoints: Endpoints) -> None:
    """Serves in the background."""
    try:
        server = _Server(*_split_address(address), endpoints)
    except OSError as error:
        raise UnusableInput(f"cannot listen on {address}: {error.strerror}") from error
    # The default poll interval would wake an idle process twice a second.
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
