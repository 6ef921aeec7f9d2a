"""The HTTP endpoint and the start-up that the sidecar and the operator share."""

import logging
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http.server import BaseHTTPRequestHandler

from podthaw.errors import UnusableInput

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_MOST_CLIENTS = 16

Response = tuple[int, str, bytes]


def probe(problem: str | None) -> Response:
    return 503 if problem else 200, "text/plain", f"{problem or 'ok'}\n".encode()


def configure_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")


def serve(address: str, routes: Mapping[str, Callable[[], Response]]) -> None:
    """Serves in the background."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]")
    if not (":" in address and port.isascii() and port.isdigit() and int(port) < 65536):
        raise UnusableInput(f"--listen takes HOST:PORT, not {address!r}")
    slots = threading.BoundedSemaphore(_MOST_CLIENTS)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route = routes.get(self.path.partition("?")[0])
            with slots:
                status, content_type, body = route() if route else (404, "text/plain", b"not found\n")
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        request_queue_size = 64
        address_family = (
            socket.AF_INET6 if ":" in host or (not host and socket.has_dualstack_ipv6()) else socket.AF_INET
        )

        def handle_error(self, request: object, client_address: object) -> None:
            logging.getLogger(__name__).debug("A request from %s failed", client_address, exc_info=True)

    try:
        server = Server((host, int(port)), Handler)
    except OSError as error:
        raise UnusableInput(f"cannot listen on {address}: {error.strerror}") from error
    # The default poll interval would wake an idle process twice a second.
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
