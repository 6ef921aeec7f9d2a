"""Busy programs that are costly to inspect: `python costly.py KIND FOLDER`. None needs a privilege."""

import mmap
import os
import random
import resource
import select
import socket
import sys
import threading

NAME = "😀" + "x" * 200


def deep_folder(top):
    """Its path is nearly as long as a path can be."""
    folder = os.path.join(top, *[NAME] * 18)
    os.makedirs(folder, exist_ok=True)
    return folder


def spin():
    while True:
        pass


def stacks(top):
    """A random path of 200 calls, through 3,000 functions with long names."""
    functions, scope = [], {"random": random}
    for number in range(3000):
        source = "def f(depth, others): return random.choice(others)(depth - 1, others) if depth else sum(range(9999))"
        exec(compile(source, f"/{NAME * 4}{number}.py", "exec"), scope)
        scope["f"].__code__ = scope["f"].__code__.replace(co_name=f"{NAME}{number}")
        functions.append(scope["f"])
    while True:
        functions[0](200, functions)


def mappings(top):
    """7,000 mappings of a file with a long path, which make /proc/PID/maps 26 MB."""
    with open(f"{deep_folder(top)}/file", "w+b") as file:
        file.truncate(4096)
        kept = [mmap.mmap(file.fileno(), 4096) for _ in range(7000)]
    spin()
    return kept


def descriptors(top):
    """1,000 threads that each watch 256 files with long paths, and 8,000 sockets."""
    path = f"{deep_folder(top)}/file"
    os.mkfifo(path)
    files = [os.open(path, os.O_RDWR) for _ in range(8000)]
    kept = [socket.socketpair() for _ in range(4000)]
    threading.stack_size(1 << 18)
    for _ in range(1000):
        poller = select.poll()
        for file in random.sample(files, 256):
            poller.register(file, select.POLLIN)
        threading.Thread(target=poller.poll).start()
    spin()
    return kept


if __name__ == "__main__":
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    globals()[sys.argv[1]](sys.argv[2])
