"""What a client can do to the port. tests/cluster/test_secure_metrics.py has who may read it."""

import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http import HTTPStatus

import psutil
import pytest

from podthaw import serving
from podthaw.errors import UnusableInput
from podthaw.serving import MAX_CONNECTIONS, MAX_HEAD_BYTES, MAX_SCRAPES, Endpoints, serve
from podthaw_sidecar.main import _address
from tests.support.control_plane import Program, free_port
from tests.support.fake_node import FakeNode
from tests.support.kube import BIN, until
from tests.support.metrics import UNVERIFIED, Scraper, ask

ELSEWHERE = "127.0.0.2"
BODY = b"# a line of an answer that no socket's buffer holds\n" * 40_000


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    program = Program(folder, "sidecar", "--standalone", f"--root={FakeNode(folder / 'node').root}")
    yield program.ready()
    program.stop()


class OneToken:
    def is_open(self):
        return False

    def check(self, token, address):
        return HTTPStatus.OK if token == "good" else HTTPStatus.UNAUTHORIZED


def serve_with_tls(metrics=lambda: BODY):
    serve(f"127.0.0.1:{(port := free_port())}", Endpoints(metrics, lambda: None, lambda: "not yet", OneToken()))
    return port


def connect(port, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), timeout=20, source_address=(source, 0))


def read_to_the_end(client):
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while data := client.recv(1 << 16):
            received += data
    return received


def answer_to(port, request):
    with connect(port) as client:
        with suppress(ConnectionError):  # the refusal comes before the request is whole
            client.sendall(request)
        return read_to_the_end(client)


def test_clients_that_say_nothing_cost_few_threads_and_fail_no_probe(sidecar):
    process = psutil.Process(sidecar.popen.pid)
    threads = process.num_threads()
    with ExitStack() as stack:
        for _ in range(3 * MAX_CONNECTIONS):
            newest = stack.enter_context(connect(sidecar.port))
        assert sidecar.get("/healthz") == "ok\n"
        assert process.num_threads() <= threads + MAX_CONNECTIONS + 1
        newest.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert newest.recv(100).startswith(b"HTTP/1.1 200"), "the probe must not wait until they time out"


def test_many_scrapers_at_once_are_all_answered(sidecar):
    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(sidecar.get, ["/metrics"] * 200))


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /healthz HTTP/1.1\r\n" + (b"A: " + b"a" * 65_000 + b"\r\n") * 99 + b"\r\n", 431),
        (b"GET /healthz HTTP/1.1\r\nA: " + b"a" * MAX_HEAD_BYTES, 431),
        (b"GET /" + b"a" * MAX_HEAD_BYTES, 431),
        (b"GET /healthz HTTP/1.1\r\n" + b"A: a\r\n" * 200 + b"\r\n", 431),
        (b"GET /healthz HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n", 400),
        (b"GET /metrics HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n", 501),
        (b"<script> \xff\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.1\r\nA: " + b"a" * 30_000 + b"\r\n\r\n", 200),
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_a_request_gets_one_line_and_is_not_read_past_the_limit(sidecar, sent, status):
    head, _, body = answer_to(sidecar.port, sent).partition(b"\r\n\r\n")
    assert head.split()[1:2] == [b"%d" % status]
    assert b"Python" not in head
    assert body.count(b"\n") == 1 and len(body) < 100 and b"script" not in body


def test_a_scraper_keeps_its_connection_and_nobody_else_does():
    port = serve_with_tls(lambda: b"a 1\n")
    with closing(Scraper(port, "good")) as scraper:
        assert scraper.get() == (200, "a 1\n")
        first = scraper.connection.sock
        assert scraper.get() == (200, "a 1\n") and first is scraper.connection.sock is not None
        scraper.headers.clear()
        assert scraper.get().status == 401, "each request needs the token"
        assert scraper.connection.sock is None
    assert ask(port, "/readyz") == ask(port, "/readyz", tls=False) == (503, "not yet\n")


def test_a_client_that_drips_its_request_is_cut_off(monkeypatch):
    monkeypatch.setattr(serving, "_REQUEST_SECONDS", 1)
    with connect(serve_with_tls()) as client, pytest.raises(ConnectionError):
        until(lambda: not client.send(b"G"), 15)


@pytest.mark.parametrize("sent", [b"GET /metr", b"\x16\x03\x01\x40\x00\x01"], ids=["request", "handshake"])
def test_a_flood_of_unfinished_requests_displaces_only_itself(sent):
    port = serve_with_tls(lambda: b"a 1\n")
    with ExitStack() as stack:
        scraper = stack.enter_context(closing(Scraper(port, "good")))
        assert scraper.get().status == 200
        slow_probe = stack.enter_context(connect(port))
        for _ in range(3 * MAX_CONNECTIONS):
            stack.enter_context(connect(port, ELSEWHERE)).sendall(sent)
        assert ask(port, token="good").status == 200
        assert scraper.get().status == 200
        slow_probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert read_to_the_end(slow_probe).endswith(b"ok\n")


def test_scrapers_that_do_not_read_hold_few_answers_and_keep_nobody_out():
    held, most_held, lock = set(), [0], threading.Lock()

    class Counted(bytes):
        def __del__(self):
            held.discard(id(self))

    def render():
        with lock:
            held.add(id(body := Counted(BODY)))
            most_held[0] = max(most_held[0], len(held))
        return body

    port = serve_with_tls(render)
    with ExitStack() as stack:
        for _ in range(2 * MAX_SCRAPES):
            client = stack.enter_context(UNVERIFIED.wrap_socket(connect(port, ELSEWHERE)))
            client.sendall(b"GET /metrics HTTP/1.1\r\nAuthorization: Bearer good\r\n\r\n")
        until(lambda: most_held[0] >= MAX_SCRAPES)
        assert ask(port, token="good") == (200, BODY.decode())
        assert most_held[0] == MAX_SCRAPES


def test_each_start_has_a_certificate_of_its_own():
    assert len({ssl.get_server_certificate(("127.0.0.1", serve_with_tls())) for _ in range(2)}) == 2


def test_a_missing_openssl_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(UnusableInput, match="cannot run openssl"):
        serving.server_context()


@pytest.mark.parametrize(
    ("listen", "standalone", "unauthenticated", "address"),
    [
        (None, False, False, ":9753"),
        (None, True, False, "127.0.0.1:9753"),
        (None, True, True, ":9753"),
        ("[::1]:1", True, False, "[::1]:1"),
        ("localhost:1", True, False, "localhost:1"),
        ("192.0.2.1:1", True, True, "192.0.2.1:1"),
    ],
)
def test_where_the_sidecar_listens(listen, standalone, unauthenticated, address):
    assert _address(listen, standalone, unauthenticated) == address


@pytest.mark.parametrize("listen", [":1", "0.0.0.0:1", "[::]:1", "example.invalid:1"])
def test_standalone_leaves_loopback_only_when_told_to(listen):
    with pytest.raises(UnusableInput, match="add --unauthenticated"):
        _address(listen, standalone=True, unauthenticated=False)


def test_the_flag_does_not_open_a_sidecar_in_a_cluster(tmp_path):
    flags = ("--node=a", "--unauthenticated", f"--root={FakeNode(tmp_path).root}", f"--kubeconfig={tmp_path}/none")
    result = subprocess.run([BIN / "podthaw-sidecar", *flags], capture_output=True, text=True)
    assert result.returncode == 2 and "set metrics.unauthenticated" in result.stderr
