"""Reads what the sidecar reads of each busy pod every second, and does nothing with it: `bare_loop.py ROOT`."""

import glob
import os
import sys
import time

pods = glob.glob(f"{sys.argv[1]}/sys/fs/cgroup/*/*/*-pod*.slice")
paths = [f"{pod}/{name}" for pod in pods for name in ("cpu.stat", "memory.current", "memory.peak")]
while paths:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.read(descriptor, 1024)
        os.close(descriptor)
    time.sleep(1 - time.monotonic() % 1)
