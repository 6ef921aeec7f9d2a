"""`why --visit` on a cluster that has nothing of podthaw in it, so run this file alone, on a new lab.

    scripts/python-image && lab/lab up && lab/lab load python.tar
    PODTHAW_COMMAND=/path/to/venv/bin/podthaw lab/lab run .venv/bin/pytest -s tests/node/test_visit.py

PODTHAW_COMMAND names a fresh install outside the checkout, on the same minor version of Python. The lab has no route
out, so make it first. Without it, the checkout's command runs.
"""

import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from podthaw.api.kinds import CRD, JOB, NAMESPACES, POD, POD_USAGE
from podthaw_cli.visit.collector import DEFAULT_IMAGE
from podthaw_cli.visit.job import DEFAULT_NAMESPACE, NAME_PREFIX
from tests.support.kube import BIN, Kube, dig, until
from tests.support.real_node import FILES, SLOWDOWN, Node
from tests.support.workloads import build_workloads

BALLAST = "/var/ballast"
KIB_PER_SECOND = 1024
ROOM_SECONDS = 900
MAX_ADDED_SECONDS = 20
# The brackets keep pgrep from finding the shell that runs it.
PROCESSES = "pgrep -f '/dev/shm/[p]odthaw-visit|marshal.[l]oads'"
COLLECTORS_CGROUPS = "for pid in $(pgrep -f 'marshal.[l]oads'); do cat /proc/$pid/cgroup; done"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    if "LAB_SHARE" not in os.environ:
        pytest.skip("needs the lab")
    node = Node(Kube(os.environ["KUBECONFIG"]))
    if node.kube.get(CRD, POD_USAGE.crd_name):
        pytest.skip("needs a lab with nothing of podthaw in it: run this file alone, after lab/lab down")
    assert DEFAULT_IMAGE in node.sh("ctr -n k8s.io images ls -q"), (
        "run scripts/python-image and lab/lab load python.tar"
    )
    node.image = "lab.local/busybox:1"
    node.namespace = node.kube.new_namespace()
    folder = tmp_path_factory.mktemp("workloads")
    node.copy_workloads(folder)
    writer = build_workloads(folder, "disk_writer").read_bytes()
    node.run("sh", "-ec", f"cd {FILES}; rm -f go-*; cat > disk_writer; chmod +x disk_writer", stdin=writer)
    yield node
    node.clean_up()
    node.kube.request("DELETE", NAMESPACES.path(node.namespace))
    until(lambda: not list(node.kube.items(POD, node.namespace)), 180, "the test's pods are gone")


class Visit:
    """One run of the command, once it has said what it creates."""

    def __init__(self, node, *subject, kubeconfig=None):
        self.node, self.kube = node, node.kube
        command = [os.environ.get("PODTHAW_COMMAND", BIN / "podthaw"), "why", *(subject or [f"node/{node.name}"])]
        self.began = time.monotonic()
        self.process = subprocess.Popen(
            [*command, "--visit", f"--kubeconfig={kubeconfig or self.kube.kubeconfig}"],
            cwd="/",
            env={key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
        )
        self.said = ""
        while not (found := re.search(f"{NAME_PREFIX}\\w+", self.said)):
            line = self.process.stderr.readline()
            assert line, f"it made no visit:\n{self.said}{self.process.stdout.read()}"
            self.said += line
        self.name, self.uid = found[0], None

    def pod(self):
        pod = next(self.kube.items(POD, DEFAULT_NAMESPACE, labelSelector=f"job-name={self.name}"), None)
        self.uid = dig(pod, "metadata.uid") or self.uid
        return pod

    def is_announced(self):
        return True

    def is_starting(self):
        return dig(self.pod(), "status.containerStatuses")

    def is_running(self):
        return dig(self.pod(), "status.containerStatuses.0.state.running")

    def is_collecting(self):
        return self.is_running() and self.uid[-12:] in self.node.sh(COLLECTORS_CGROUPS, check=False)

    def is_being_removed(self):
        return dig(self.pod(), "metadata.deletionTimestamp")

    def reach(self, step):
        """False if the command ended before that step was seen."""
        until(lambda: step(self) or self.process.poll() is not None, 120 * SLOWDOWN, step.__name__)
        return self.process.poll() is None

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=180 * SLOWDOWN)
        self.said += stderr
        print(self.said + stdout)
        return stdout

    def objects_left(self):
        return [
            one["metadata"]["name"] for one in (self.kube.get(JOB, self.name, DEFAULT_NAMESPACE), self.pod()) if one
        ]

    def left_on_node(self):
        script = f"ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.pod.name\"~={self.name}'"
        if self.uid:
            script += f"; find /sys/fs/cgroup /var/lib/kubelet/pods -maxdepth 4 -name '*{self.uid[-12:]}*'"
        return self.node.sh(script, check=False).split()


class Cable:
    """Carries TCP from loopback to the API server until it is cut, and then tells neither end."""

    def __init__(self, kube, folder):
        server = urlsplit(kube.server)
        self._target = server.hostname, server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._is_cut = False
        self.kubeconfig = folder / "kubeconfig"
        address = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        self.kubeconfig.write_text(Path(kube.kubeconfig).read_text().replace(kube.server, address))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += ends
                threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, near, far):
        with suppress(OSError):
            while (ready := select.select([near, far], [], [])[0][0]) and not self._is_cut:
                other = far if ready is near else near
                if not (data := ready.recv(1 << 16)):
                    other.shutdown(socket.SHUT_RDWR)
                    return
                other.sendall(data)

    def cut(self):
        self._is_cut = True
        self._listener.shutdown(socket.SHUT_RDWR)

    def close(self):
        for one in (self._listener, *self._sockets):
            one.close()


def still_true(check, seconds):
    """What `check` still returns when the time is up, or at once if that is empty."""
    deadline = time.monotonic() + seconds * SLOWDOWN
    while (found := check()) and time.monotonic() < deadline:
        time.sleep(1)
    return found


def leave_little_room(node):
    """The room is counted from 15%, where the kubelet would begin to evict, and to delete the image."""
    blocks, available, size = map(int, node.sh("stat -fc '%b %a %S' /").split())
    ballast = int(available - 0.15 * blocks) * size - ROOM_SECONDS * KIB_PER_SECOND * 1024
    node.sh(f"fallocate -l {ballast} {BALLAST}", f"rm -f {BALLAST}")


def seconds_for_a_plain_start(node):
    began = time.monotonic()
    pod = node.start("plain", ["python3", "-c", "import time; time.sleep(600)"], grace=1, image=DEFAULT_IMAGE)
    seconds = time.monotonic() - began
    node.kube.delete_pod(pod)
    until(lambda: not node.kube.find(pod), 120)
    return seconds


def test_one_command_names_a_hung_mount_a_throttled_pod_and_who_fills_the_disk(bare):
    node = bare
    try:
        fill = ["/test/disk_writer", "file", "/data/export", str(KIB_PER_SECOND), "/test/go-exporter"]
        pods = [
            node.create("thumbnails", ["cat", "/data/file"], volume=node.hung_fuse("read")),
            node.create("checkout", ["/test/workloads", "spin"], resources={"limits": {"cpu": "100m"}}),
            node.create("exporter", fill, volume={"emptyDir": {}}),
        ]
        leave_little_room(node)
        pods = list(map(node.running, pods))
        node.sh(f"touch {FILES}/go-exporter", f"rm -f {FILES}/go-exporter")
        plain = seconds_for_a_plain_start(node)

        visit = Visit(node, "-n", node.namespace)
        marks = {"announced": time.monotonic()}
        for step in (Visit.is_running, Visit.is_being_removed):
            visit.reach(step)
            marks[step.__name__] = time.monotonic()
        answer = visit.finish()
        seconds = time.monotonic() - visit.began
        left = visit.objects_left()
    finally:
        node.clean_up()
        node.kube.request("DELETE", POD.path(None, node.namespace))
    print(", ".join(f"{name} at {at - visit.began:.1f} s" for name, at in marks.items()))
    print(f"The command took {seconds:.1f} s and a plain pod's start {plain:.1f} s: it adds {seconds - plain:.1f} s.")

    findings = [" ".join(text.lower().split()) for text in re.split(r"\n(?=\S)", answer)]
    misses = [
        f"no finding has both {name} and {word}"
        for name, word in (("thumbnails", "fuse"), ("checkout", "throttled"), ("exporter", "emptydir"))
        if not any(name in finding and word in finding for finding in findings)
    ]
    if visit.process.returncode:
        misses.append(f"it exits {visit.process.returncode}")
    if NAME_PREFIX in answer:
        misses.append("the answer names the visit itself")
    if seconds - plain >= MAX_ADDED_SECONDS * SLOWDOWN:
        misses.append(f"the visit adds {seconds - plain:.1f} s")
    if left:
        misses.append(f"left: {left}")
    assert not misses, "\n".join(misses)


def test_nothing_is_left_after_an_interrupt_a_kill_or_a_cut(bare, tmp_path):
    node, misses, visits = bare, [], {}

    def bring_to(step, label, **options):
        print(f"--- {label}")
        visit = visits[label] = Visit(node, **options)
        if not visit.reach(step):
            misses.append(f"{label}: the command ended first")
        return visit

    # The cluster removes these by itself, which takes up to a minute. The interrupts go on meanwhile.
    cable = Cable(node.kube, tmp_path)
    cut_off = bring_to(Visit.is_collecting, "a cut connection", kubeconfig=cable.kubeconfig)
    cable.cut()
    for step in (Visit.is_starting, Visit.is_collecting):
        visit = bring_to(step, f"kill -9 when it {step.__name__}")
        visit.process.kill()
        visit.finish()

    for step in (Visit.is_announced, Visit.is_starting, Visit.is_running, Visit.is_collecting, Visit.is_being_removed):
        visit = bring_to(step, label := f"Ctrl-C when it {step.__name__}")
        began = time.monotonic()
        with suppress(ProcessLookupError):
            os.killpg(visit.process.pid, signal.SIGINT)  # a terminal signals kubectl too
        visit.finish()
        print(f"It ended {time.monotonic() - began:.1f} s later.")
        if visit.process.returncode != 130 or "Traceback" in visit.said:
            misses.append(f"{label}: exit {visit.process.returncode}, {visit.said}")
        if left := visit.objects_left():
            misses.append(f"{label}: {left} outlived the command")

    print("--- the command that was cut off")
    cut_off.finish()
    cable.close()
    if f"kubectl delete job -n {DEFAULT_NAMESPACE} {cut_off.name}" not in cut_off.said:
        misses.append(f"the command that was cut off does not say what is left: {cut_off.said}")
    for label, visit in visits.items():
        if left := still_true(visit.objects_left, 30):
            misses.append(f"{label}: {left} left")
    if left := still_true(lambda: node.sh(PROCESSES, check=False), 10):
        misses.append(f"processes left: {left}")
    # The kubelet removes the records of stopped sandboxes once a minute.
    if left := still_true(lambda: {label: left for label, one in visits.items() if (left := one.left_on_node())}, 90):
        misses.append(f"left on the node: {left}")
    for visit in visits.values():
        node.kube.kubectl("delete", "job", "-n", DEFAULT_NAMESPACE, visit.name, "--ignore-not-found", "--wait=false")
    assert not misses, "\n".join(misses)
