"""What clients of its port can make a sidecar hold. Each row floods a new sidecar on loopback, whose node has 110 pods
of 5 containers, and meanwhile probes and scrapes it from the same address."""

import socket
import threading
import time
from contextlib import ExitStack, suppress

from bench.rig import IMAGE_ENVIRONMENT, peak_mib
from tests.support.fake_node import FakeNode
from tests.support.metrics import UNVERIFIED
from tests.support.sampling import uid

_SECONDS = 6
_HELLO_BYTES = 131_000  # OpenSSL takes a ClientHello of up to 128 KiB


def _unfinished_handshake():
    hello = b"\x01" + _HELLO_BYTES.to_bytes(3) + b"\x03\x03" + bytes(_HELLO_BYTES - 3)
    parts = (hello[at : at + 16384] for at in range(0, len(hello), 16384))
    return b"".join(b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in parts)


def _floods(token):
    """The number of clients, whether they use TLS, and what each sends before it falls silent."""
    request = b"GET /metrics HTTP/1.1\r\n"
    headers = request + (b"A: " + b"a" * 65_000 + b"\r\n") * 99

    def bearer(text):
        return request + f"Authorization: Bearer {text}\r\n\r\n".encode()

    return {
        "16 requests with 99 headers of 65 kB": (16, False, lambda: headers),
        "200 such requests over TLS": (200, True, lambda: headers),
        "200 requests that stop just short of the limit": (200, True, lambda: request + b"A: " + b"a" * 32_000),
        "200 TLS handshakes of 128 KiB that never end": (200, False, _unfinished_handshake),
        "200 clients with made-up tokens of 30 kB": (200, True, lambda: bearer(f"{time.time_ns()}{'a' * 30_000}")),
        "16 scrapers with a token that never read": (16, True, lambda: bearer(token) * 50),
    }


def _repeat(port, tls, message, ended):
    while not ended.is_set():
        with suppress(OSError), ExitStack() as stack:
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=_SECONDS))
            if tls:
                client = stack.enter_context(UNVERIFIED.wrap_socket(client))
            client.sendall(message())
            ended.wait(2)


def _under_flood(sidecar, clients, tls, message):
    assert sidecar.ready().get("/metrics")
    before, ended = peak_mib(sidecar.popen.pid), threading.Event()
    threads = [threading.Thread(target=_repeat, args=(sidecar.port, tls, message, ended)) for _ in range(clients)]
    for thread in threads:
        thread.start()
    slowest, failed, end = 0, 0, time.monotonic() + _SECONDS
    while time.monotonic() < end:
        for path in ("/healthz", "/metrics"):
            began = time.monotonic()
            failed += sidecar.get(path) is None
            slowest = max(slowest, time.monotonic() - began)
        time.sleep(0.2)
    ended.set()
    for thread in threads:
        thread.join()
    memory = f"{peak_mib(sidecar.popen.pid):.0f} MiB, and {before:.0f} before"
    outcome = f"{failed} probes or scrapes FAILED" if failed else "every probe and scrape was answered"
    return f"{memory}; {outcome}, the slowest in {slowest:.1f} s"


def port_rows(plane):
    plane.add_node("flooded")
    node = FakeNode(plane.folder / "flooded", "v2", real_proc=True)
    for number in range(110):
        pod = node.pod(uid(number))
        for cgroup in (pod, *(pod.container(f"{number}/{name}") for name in "abcde")):
            cgroup.set_memory(1 << 20)
    for what, flood in _floods(plane.scraper_token).items():
        sidecar = plane.sidecar("flooded", node.root, env=IMAGE_ENVIRONMENT)
        try:
            yield f"The sidecar's port, and {what}", _under_flood(sidecar, *flood), "160 MiB, all answered"
        finally:
            sidecar.stop()
