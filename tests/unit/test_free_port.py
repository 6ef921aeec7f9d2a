import errno
import socket

import pytest

from tests.support.control_plane import free_port


def test_the_kernel_gives_a_reserved_port_to_no_other_server():
    reserved = {free_port() for _ in range(20)}
    for _ in range(5000):  # about 14 of these would land on ports that were only found free
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved


def test_the_port_stays_reserved_before_and_between_its_servers():
    address = ("127.0.0.1", free_port())
    for _ in range(2):
        with socket.socket() as stranger, pytest.raises(OSError) as raised:
            stranger.bind(address)
        assert raised.value.errno == errno.EADDRINUSE
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address):
            socket.create_connection(address).close()
