"""The HTTP endpoint of the sidecar and of the operator."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from podthaw.errors import UnusableInput

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_CLIENTS = 16
_PATIENCE_SECONDS = 0.05  # with a slow client, once others wait

Response = tuple[int, str, bytes]
Routes = Mapping[str, Callable[[], Response]]


def probe(problem: str | None) -> Response:
    return 503 if problem else 200, "text/plain", f"{problem or 'ok'}\n".encode()


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 10

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        self.server.waiting_for.pop(self.connection, None)
        status, content_type, body = route() if route else (404, "text/plain", b"not found\n")
        self.server.waiting_for[self.connection] = None
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    """Any pod can connect, so threads are bounded, and a client that dawdles gives way to the next, such as a probe."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        v6 = ":" in host or (not host and socket.has_dualstack_ipv6())
        self.address_family = socket.AF_INET6 if v6 else socket.AF_INET
        self.routes = routes
        self.waiting_for: dict[socket.socket, None] = {}  # clients that have yet to ask or to read, oldest first
        self._slots = threading.BoundedSemaphore(MOST_CLIENTS)
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        while not self._slots.acquire(timeout=_PATIENCE_SECONDS):
            for slowest in list(self.waiting_for)[:1]:
                with suppress(OSError):
                    slowest.shutdown(socket.SHUT_RDWR)
        self.waiting_for[request] = None
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self.waiting_for.pop(request, None)
        super().shutdown_request(request)
        self._slots.release()

    def handle_error(self, request: object, client_address: object) -> None:
        logging.getLogger(__name__).debug("A request from %s failed", client_address, exc_info=True)


def serve(address: str, routes: Routes) -> None:
    """Serves in the background."""
    host, _, port = address.rpartition(":")
    if not (":" in address and port.isascii() and port.isdigit() and int(port) < 65536):
        raise UnusableInput(f"--listen takes HOST:PORT, not {address!r}")
    try:
        server = _Server(host.strip("[]"), int(port), routes)
    except OSError as error:
        raise UnusableInput(f"cannot listen on {address}: {error.strerror}") from error
    # The default poll interval would wake an idle process twice a second.
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
