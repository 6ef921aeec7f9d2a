"""Inspects real processes of this machine, as a pod whose cgroups are plain files."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from podthaw.kube.pods import Metadata, Pod
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pods
from podthaw.node.tree import LiveTree
from podthaw_sidecar.inspect.inspector import Inspection, OptIns
from tests.support.fake_node import FakeNode
from tests.support.kube import TOP
from tests.support.sampling import uid

PROGRAMS = TOP / "tests/programs"
_PERF_CAPABILITIES = {
    "dac_read_search": 2,
    "ipc_lock": 14,
    "sys_chroot": 18,
    "sys_ptrace": 19,
    "sys_admin": 21,
    "syslog": 34,
}


@cache
def _why_perf_cannot_run():
    if os.geteuid() != 0 or not shutil.which("perf"):
        return "needs root and perf"
    effective = int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    if missing := [name for name, bit in _PERF_CAPABILITIES.items() if not effective >> bit & 1]:
        return f"needs the capabilities {', '.join(missing)}"
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "perf",
            "record",
            "-e",
            "cpu-clock",
            "--no-buildid",
            "--no-bpf-event",
            "-o",
            f"{folder}/data",
            "true",
        ]
        result = subprocess.run(command, capture_output=True, text=True)
    return f"perf cannot record on this machine: {result.stderr.strip()}" if result.returncode else None


def require_perf():
    """Skips the test for what the machine lacks. The probe uses none of podthaw, so a fault of podthaw's fails the test."""
    if reason := _why_perf_cannot_run():
        pytest.skip(reason)


class LocalPod:
    def __init__(self, folder, process):
        self.process, self._node = psutil.Process(process.pid), FakeNode(folder / "node", real_proc=True)
        self._cgroups = (top := self._node.pod(uid(0)), top.container("app"))
        self._lock = threading.Lock()

    @property
    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def account(self):
        with self._lock, suppress(psutil.Error):
            processes = self.processes
            self._cgroups[1].set_pids(*(process.pid for process in processes))
            used = sum(sum(process.cpu_times()[:2]) for process in processes)
            for cgroup in self._cgroups:
                cgroup.set_cpu(used)

    def inspect(self, seconds=2, **opt_ins):
        self.account()
        layout = detect_layout(tree := LiveTree(self._node.root))
        pod, roots = Pod(Metadata("pod", uid(0), "shop")), find_pods(tree, layout).roots[uid(0)]
        return Inspection(CgroupReader(tree, layout), pod, roots, 0, OptIns(**opt_ins)).run(seconds)


@contextmanager
def local_pod(folder, *command, **options):
    process, ended = subprocess.Popen(list(map(str, command)), start_new_session=True, **options), threading.Event()
    pod = LocalPod(folder, process)
    pod.stdout = process.stdout

    def keep_account():
        while not ended.wait(0.1):
            pod.account()

    (thread := threading.Thread(target=keep_account)).start()
    try:
        yield pod
    finally:
        ended.set()
        thread.join()
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
