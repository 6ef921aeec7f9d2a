"""What the parts share: a control plane, a node of plain files with real processes, and meters."""

import os
import re
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from podthaw.api.kinds import DAEMON_SET, POD
from podthaw.api.record import NAMESPACE
from tests.support.control_plane import ControlPlane, fetch
from tests.support.fake_node import FakeNode, container_id
from tests.support.kube import TOP, until

SECONDS = int(os.environ.get("BENCH_SECONDS", 120))
MIB = 1 << 20
IMAGE_ENVIRONMENT = dict(re.findall(r"(GLIBC_TUNABLES)=(\S+)", (TOP / "Dockerfile").read_text()))
# The lines of a real cgroup's files that podthaw does not need, but has to get past.
_MEMORY_STAT = (
    "anon 5000000\nfile 900000\n"
    + "counter_of_no_interest 123456\n" * 18
    + "inactive_file 400000\n"
    + "another_counter 1\n" * 25
)
_PRESSURE = "some avg10=0.00 avg60=0.00 avg300=0.00 total=1\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=1\n"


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


class Node(ExitStack):
    """Pods with a sandbox and one container each. A thread copies the busy processes' CPU time into their cgroups."""

    def __init__(self, plane, name):
        super().__init__()
        self.kube, self.name, self._busy = plane.kube, name, []
        self.tree = FakeNode(plane.folder / name, real_proc=True)
        plane.add_node(name)
        every(self, 0.2, self._account)

    def _account(self):
        for cgroups, pid in list(self._busy):
            with suppress(psutil.Error):
                used = cpu_seconds(pid)
                for cgroup in cgroups:
                    cgroup.set_cpu(used)

    def _spawn(self, command):
        process = subprocess.Popen(list(map(str, command)))
        self.callback(process.wait)
        self.callback(process.kill)
        return process.pid

    def add_pod(self, name, commands, threads=1, busy=False):
        """The first command runs in the sandbox if there are several, and the last is the one that can be busy."""
        name, spec = f"{self.name}-{name}", {"nodeName": self.name, "containers": [{"name": "app", "image": "none"}]}
        pod = self.kube.create(POD, POD.document({"name": name, "namespace": "default"}, spec=spec))
        status = {
            "phase": "Running",
            "containerStatuses": [{"name": "app", "containerID": f"containerd://{container_id(name)}"}],
        }
        self.kube.request(
            "PATCH", POD.path(name, "default") + "/status", {"status": status}, "application/merge-patch+json"
        )
        pids, top = list(map(self._spawn, commands)), self.tree.pod(pod["metadata"]["uid"])
        sandbox, app = top.container(f"{name}/sandbox"), top.container(name)
        sandbox.set_pids(*pids[:-1][:1])
        app.set_pids(*pids[len(pids) > 1 :])
        for cgroup in (top, sandbox, app):
            cgroup.set_memory(6 * MIB)
            cgroup.write(
                "",
                memory_stat=_MEMORY_STAT,
                memory_swap_current="0\n",
                cpu_max="max 100000\n",
                pids_current=f"{threads}\n",
            )
            (cgroup.folder("") / "memory.swap_current").rename(cgroup.folder("") / "memory.swap.current")
            cgroup.write(
                "",
                cpu_pressure=_PRESSURE,
                memory_pressure=_PRESSURE,
                io_pressure=_PRESSURE,
                io_stat="254:0 rbytes=1 wbytes=1 rios=1 wios=1\n",
            )
        if busy:
            self._busy.append(((top, app), pids[-1]))
        return pod
