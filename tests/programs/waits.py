"""Waits for ever, in the way that its argument names."""

import ctypes
import fcntl
import os
import selectors
import socket
import sys
import tempfile
import threading
import time


def _fork(name, body):
    if not os.fork():
        ctypes.CDLL(None).prctl(15, name.encode())
        body()
        time.sleep(1e6)


def _connected():
    server = socket.create_server(("127.0.0.1", 0))
    _fork("database", lambda: (server.accept(), time.sleep(1e6)))
    address = server.getsockname()
    server.close()
    return socket.create_connection(address)


def _locked(lock, path):
    taken, told = os.pipe()
    _fork("holder", lambda: (lock(os.open(path, os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX), os.write(told, b".")))
    os.read(taken, 1)
    lock(os.open(path, os.O_RDWR), fcntl.LOCK_EX)


def _crosswise(first, second):
    both_have_one = threading.Barrier(2)
    threading.Thread(target=lambda: (second(), both_have_one.wait(), first())).start()
    first(), both_have_one.wait(), second()


def flock(path):
    _locked(fcntl.flock, path)


def lockf(path):
    _locked(fcntl.lockf, path)


def recv():
    _connected().recv(1)


def recv_with_timeout():
    (connection := _connected()).settimeout(1e6)
    connection.recv(1)


def send():
    _connected().sendall(bytes(64 << 20))


def accept():
    socket.create_server(("127.0.0.1", 0)).accept()


def event_loop():
    (selector := selectors.EpollSelector()).register(socket.create_server(("127.0.0.1", 0)), selectors.EVENT_READ)
    threading.Thread(target=threading.Event().wait).start()
    selector.select()


def full_pipe():
    reading, writing = os.pipe()
    _fork("reader", lambda: os.close(writing))
    os.close(reading)
    os.write(writing, bytes(1 << 20))


def _sends_for_ever(destination):
    with tempfile.TemporaryFile() as file:
        file.truncate(1 << 30)
        while True:
            os.sendfile(destination, file.fileno(), 0, 1 << 30)


def _pipe_with(name, keeps_end):
    """The end that the other process does not keep."""
    ends = os.pipe()
    _fork(name, lambda: os.close(ends[1 - keeps_end]))
    os.close(ends[keeps_end])
    return ends[1 - keeps_end]


def sendfile_to_pipe():
    _sends_for_ever(_pipe_with("reader", 0))


def sendfile_to_socket():
    _sends_for_ever(_connected().detach())


def splice_from_socket():
    os.splice(_connected().detach(), os.pipe()[1], 1)


def splice_from_pipe():
    os.splice(_pipe_with("writer", 1), _connected().detach(), 1)


def tee_to_pipe():
    reading, writing = os.pipe()
    os.write(writing, bytes(4096))
    destination = _pipe_with("reader", 0)
    while True:
        ctypes.CDLL(None).tee(reading, destination, ctypes.c_size_t(4096), 0)


def sendfile_from(path):
    os.sendfile(_pipe_with("reader", 0), os.open(path, os.O_RDONLY), 0, 9)
    time.sleep(1e6)


def child():
    _fork("worker", lambda: None)
    os.wait()


def python_locks():
    _crosswise(threading.Lock().acquire, threading.Lock().acquire)


def mutexes():
    lock, one, other = ctypes.CDLL(None).pthread_mutex_lock, *(ctypes.create_string_buffer(64) for _ in range(2))
    threading.Thread(target=time.sleep, args=[1e6]).start()
    _crosswise(lambda: lock(one), lambda: lock(other))


def one_future():
    threading.Thread(target=time.sleep, args=[1e6]).start()
    threading.Event().wait()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
