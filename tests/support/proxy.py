"""A proxy on loopback, in front of the test's API server, that can fail in the ways a control plane does."""

import http.client
import json
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Proxy:
    def __init__(self, plane):
        self.fault = None  # an HTTP status, or "down"
        self.only = ""  # the fault is for the paths that hold this
        self.clock_lead = 0  # seconds by which the Date of its answers is ahead
        self.requests = []  # time, method, path, and whether it was refused
        self._era, self._muted_era = 0, -1
        proxy, context = self, ssl.create_default_context(cafile=plane.ca)

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def forward(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                fault, era, self.close_connection = proxy.fault if proxy.only in self.path else None, proxy._era, True
                proxy.requests.append((time.monotonic(), self.command, self.path, fault is not None))
                if fault == "down":
                    return
                if fault:
                    status = json.dumps({"kind": "Status", "code": fault, "message": "injected"}).encode()
                    self.begin(
                        fault, {"Content-Type": "application/json"} | ({"Retry-After": "4"} if fault == 429 else {})
                    )
                    self.wfile.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(status), status))
                    return
                upstream = http.client.HTTPSConnection("127.0.0.1", plane.port, context=context)
                with suppress(OSError, http.client.HTTPException):
                    upstream.request(
                        self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Accept-Encoding"}
                    )
                    response = upstream.getresponse()
                    self.begin(response.status, {"Content-Type": response.getheader("Content-Type", "")})
                    while (chunk := response.read1()) and (era == proxy._era or "watch=" not in self.path):
                        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                    if era == proxy._muted_era and "watch=" in self.path:
                        time.sleep(120)
                    elif not chunk:
                        self.wfile.write(b"0\r\n\r\n")
                upstream.close()

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

            def begin(self, status, headers):
                self.send_response(status)
                for key, value in (headers | {"Transfer-Encoding": "chunked", "Connection": "close"}).items():
                    self.send_header(key, value)
                self.end_headers()

            def date_time_string(self, timestamp=None):
                return super().date_time_string(time.time() + proxy.clock_lead)

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server.request_queue_size, self.server.handle_error = 128, lambda *_: None
        self.server.server_bind()
        self.server.server_activate()
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, daemon=True).start()

    def fail(self, fault):
        """Open watches break at their next event."""
        self.fault, self._era = fault, self._era + 1

    def mute_watches(self):
        """Open watches stay open, and say nothing more."""
        self._muted_era, self._era = self._era, self._era + 1

    def stop(self):
        self.server.shutdown()
