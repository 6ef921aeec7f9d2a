"""Polls the counters that the sidecar polls of each busy pod, as often, and does nothing with them: `bare_loop.py ROOT`."""

import glob
import os
import sys
import time

pods = glob.glob(f"{sys.argv[1]}/sys/fs/cgroup/*/*/*-pod*.slice")
each_second = [f"{pod}/{name}" for pod in pods for name in ("cpu.stat", "memory.current")]
each_fifth = [*each_second, *(f"{pod}/memory.peak" for pod in pods)]
while pods:
    for path in each_second if int(time.monotonic()) % 5 else each_fifth:
        descriptor = os.open(path, os.O_RDONLY)
        os.read(descriptor, 1024)
        os.close(descriptor)
    time.sleep(1 - time.monotonic() % 1)
