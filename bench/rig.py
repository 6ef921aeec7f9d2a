"""What the parts share: a control plane, a node of plain files with real processes, and meters."""

import json
import os
import re
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil

from podthaw.api.kinds import DAEMON_SET
from podthaw.api.record import NAMESPACE
from tests.support.control_plane import ControlPlane, fetch
from tests.support.kube import BIN, TOP, until

SECONDS = int(os.environ.get("BENCH_SECONDS", 120))
MIB = 1 << 20
IMAGE_ENVIRONMENT = dict(re.findall(r"(GLIBC_TUNABLES)=(\S+)", (TOP / "Dockerfile").read_text()))


@contextmanager
def control_plane(controllers=False):
    with (
        tempfile.TemporaryDirectory(prefix="podthaw-bench-") as folder,
        ControlPlane(folder, controllers) as plane,
    ):
        plane.install()
        yield plane


def claim_cluster_size(kube, nodes):
    """The operator divides the write budget by the DaemonSet's size, which no controller sets here."""
    until(lambda: kube.get(DAEMON_SET, "podthaw-sidecar", NAMESPACE))
    status = dict.fromkeys(("currentNumberScheduled", "desiredNumberScheduled", "numberReady"), nodes) | {
        "numberMisscheduled": 0
    }
    kube.apply(
        DAEMON_SET, DAEMON_SET.document({"name": "podthaw-sidecar", "namespace": NAMESPACE}, status=status), "status"
    )


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:4])


def cpu_seconds_by_thread(pid):
    """By the names that Python knows them by. Threads that have ended are left out."""
    dump = [BIN / "py-spy", "dump", "--json", "--pid", str(pid)]
    names = {one["os_thread_id"]: one["thread_name"] for one in json.loads(subprocess.check_output(dump))}
    used = Counter()
    for thread in psutil.Process(pid).threads():
        used[names.get(thread.id)] += thread.user_time + thread.system_time
    return used


def peak_mib(pid):
    line = next(line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1024


def every(stack, seconds, action):
    ended = threading.Event()

    def repeat():
        due = time.monotonic()
        while not ended.wait(max(0, (due := due + seconds) - time.monotonic())):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    stack.callback(thread.join)
    stack.callback(ended.set)


def scrape(stack, port, seconds):
    every(stack, seconds, lambda: fetch(f"http://127.0.0.1:{port}/metrics"))
