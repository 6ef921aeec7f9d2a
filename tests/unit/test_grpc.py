"""The blocking gRPC client, against grpclib's server and against servers that misbehave."""

import socket
import threading
from tempfile import TemporaryDirectory

import pytest
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from podthaw.node import cri
from tests.support.grpc_server import serving

ROUTE = "/runtime.v1.RuntimeService/Version"


@pytest.fixture
def path():
    with TemporaryDirectory() as folder:  # a socket's path has at most 108 bytes
        yield f"{folder}/cri.sock"


def test_an_answer_can_be_larger_than_the_default_window(path):
    with serving() as serve:
        serve(path, {ROUTE: (cri.Empty, lambda _: cri.Version("x" * 3_000_000))})
        assert len(cri.call(path, 5, "Version", cri.Version).runtime_name) == 3_000_000


def test_an_error_keeps_its_message_and_a_missing_service_is_told_apart(path):
    def fail(request):
        raise GRPCError(Status.UNAVAILABLE, "100% über")

    with serving() as serve:
        serve(path, {ROUTE: (cri.Empty, fail)})
        with pytest.raises(OSError, match=r"^100% über$"):
            cri.call(path, 5, "Version", cri.Version)
        with pytest.raises(cri.NotServed):
            cri.call(path, 5, "Status", cri.StatusResponse)


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        bytes.fromhex("000004 03 00 00000001 00000008"),  # a reset
        bytes.fromhex("000001 01 05 00000001 ff"),  # headers that do not decode
        bytes.fromhex("000005 00 01 00000001 0000000000"),  # a message with no status
    ],
)
def test_a_broken_answer_is_an_error_and_never_an_empty_message(path, answer):
    def reply():
        with server.accept()[0] as client:
            client.recv(65536)
            client.sendall(answer)

    with socket.create_server(path, family=socket.AF_UNIX) as server:
        threading.Thread(target=reply).start()
        with pytest.raises(OSError, match="its answer broke off"):
            cri.call(path, 5, "Version", cri.Version)


def test_a_full_listen_queue_is_no_answer_and_not_a_refusal(path):
    """A remedy takes any other error for "the runtime knows no such task", and goes on."""
    with socket.create_server(path, family=socket.AF_UNIX, backlog=0), socket.socket(socket.AF_UNIX) as waiting:
        waiting.connect(path)
        with pytest.raises(TimeoutError):
            cri.call(path, 0.2, "Version", cri.Version)
