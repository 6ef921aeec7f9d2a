import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from podthaw.serving import MOST_CLIENTS
from tests.support.control_plane import Program
from tests.support.fake_node import FakeNode


@pytest.fixture
def sidecar(tmp_path):
    program = Program(tmp_path, "sidecar", "--standalone", f"--root={FakeNode(tmp_path / 'node').root}")
    yield program.ready()
    program.stop()


def test_clients_that_say_nothing_cost_few_threads_and_fail_no_probe(sidecar):
    process = psutil.Process(sidecar.popen.pid)
    threads = process.num_threads()
    with ExitStack() as stack:
        for _ in range(3 * MOST_CLIENTS):
            newest = stack.enter_context(socket.create_connection(("127.0.0.1", sidecar.port)))
        assert sidecar.get("/healthz") == "ok\n"
        assert process.num_threads() <= threads + MOST_CLIENTS + 1
        newest.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert newest.recv(100).startswith(b"HTTP/1.0 200"), "the probe must not wait until they time out"


def test_more_scrapers_than_threads_are_all_answered(sidecar):
    with ThreadPoolExecutor(2 * MOST_CLIENTS) as pool:
        assert all(pool.map(sidecar.get, ["/metrics"] * 200))
