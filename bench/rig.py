"""What the parts share: a control plane, a node of plain files with real processes, and meters."""

import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

import psutil

from podthaw.api.kinds import DAEMON_SET
from podthaw.api.record import NAMESPACE
from tests.support.control_plane import ControlPlane
from tests.support.kube import BIN, TOP, until
from tests.support.metrics import Scraper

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
        # In nanoseconds. The times in stat come in steps of 10 ms, which is all that a light thread uses in a minute.
        used[names.get(thread.id)] += int(Path(f"/proc/{pid}/task/{thread.id}/schedstat").read_text().split()[0]) / 1e9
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


def scrape(stack, port, seconds, token=None):
    """As Prometheus does: on one connection, and with a token over TLS. A scrape that failed fails the run."""
    scraper, failures = Scraper(port, token, tls=bool(token)), []

    def once():
        try:
            if (answer := scraper.get()).status != 200:
                failures.append(answer)
        except (OSError, HTTPException) as error:
            failures.append(error)
            scraper.close()

    def check():
        scraper.close()
        assert not failures, f"{len(failures)} scrapes failed, the first with {failures[0]!r}"

    until(lambda: _accepts(port))
    stack.callback(check)
    every(stack, seconds, once)


def _accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
