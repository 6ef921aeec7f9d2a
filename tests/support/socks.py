"""A SOCKS5 proxy on loopback. Whatever it is asked for, it connects only to the test's own API server."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Socks(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.names, self.logins = ("127.0.0.1", port), [], []
        self.url = f"socks5://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        if 2 in client.recv(64)[2:]:  # it offers a user name and a password
            client.sendall(b"\5\2")
            self.server.logins.append(client.recv(512))
            client.sendall(b"\1\0")
        else:
            client.sendall(b"\5\0")
        request = client.recv(512)
        self.server.names.append(request[5:-2].decode() if request[3] == 3 else "an address")
        client.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.target) as server, suppress(OSError):
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)
