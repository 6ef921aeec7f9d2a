"""The collector, in a real Python with no site-packages, on a fake node."""

import io
import json
import marshal
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from podthaw.api.record import POD_UID_VARIABLE
from podthaw.bundle import archive
from podthaw.bundle.recording import pack_recording
from podthaw.errors import UnusableInput
from podthaw.kube.pods import pod_of
from podthaw.node import cri
from podthaw.node.discovery import pod_uids
from podthaw_cli.visit import payload
from podthaw_cli.visit.collector import VisitRequest, collector_call, recording_of
from tests.support.fake_node import ROOT_MOUNT, FakeNode, container_id, put
from tests.support.grpc_server import serving
from tests.support.in_process import in_process
from tests.support.sampling import uid

# Other interpreters to try, separated by colons. Each may be a command with arguments, such as one under qemu-user.
OTHER_PYTHONS = [one.split() for one in os.environ.get("VISIT_PYTHONS", "").split(":") if one]
HUNG, THROTTLED, FILLER, VISITOR = range(4)
FUSE_WAIT = {"wchan": "request_wait_answer", "stack": ["request_wait_answer", "fuse_simple_request"]}


def api_pod(number, name):
    status = {"name": "app", "containerID": f"containerd://{container_id(str(number))}", "state": {"running": {}}}
    spec = {
        "nodeName": "node1",
        "containers": [{"name": "app", "image": "app"}],
        "volumes": [{"name": "cache", "emptyDir": {"sizeLimit": "1Mi"}}],
    }
    metadata = {"name": name, "namespace": "shop", "uid": uid(number), "creationTimestamp": "2026-01-05T08:00:00Z"}
    return pod_of({"metadata": metadata, "spec": spec, "status": {"phase": "Running", "containerStatuses": [status]}})


def pods():
    return [api_pod(HUNG, "hung"), api_pod(THROTTLED, "throttled"), api_pod(FILLER, "filler")]


class Scene:
    """A pod that has waited three minutes for a FUSE server, a throttled one, one over its sizeLimit, and the visit's."""

    def __init__(self, root):
        self.root, self.node = root, FakeNode(root)
        self.cgroups = {}
        for number in range(4):
            pod = self.node.pod(uid(number))
            self.cgroups[number] = pod, pod.container(str(number))
            self.cgroups[number][1].set_pids(10 + number)
            self.node.process(10 + number, **FUSE_WAIT if number == HUNG else {"wchan": "ep_poll"})
            self.node.set_mounts(pid=10 + number)
        self.cgroups[THROTTLED][1].set_quota(100)
        volume = f"/var/lib/kubelet/pods/{uid(HUNG)}/volumes/kubernetes.io~csi/data/mount"
        put(root / "proc/1/mountinfo", f"{ROOT_MOUNT}9 1 0:77 / {volume} rw - fuse.s3fs s3fs rw,key=hunter2\n")
        put(root / "proc/10/mountinfo", f"{ROOT_MOUNT}5 1 0:77 / /data rw - fuse.s3fs s3fs rw\n")
        put(root / "sys/fs/fuse/connections/77/waiting", "1\n")
        put(root / "sys/fs/fuse/connections/77/max_background", "12\n")
        self.node.process(50, "s3fs", "T")
        (root / "proc/50/fd").mkdir()
        (root / "proc/50/fd/3").symlink_to("/dev/fuse")
        self.node.daemon(7, "kubelet", "system.slice/kubelet.service")
        put(root / "proc/7/cmdline", "kubelet\0--config\0/etc/kubelet.yaml\0")
        put(root / "etc/kubelet.yaml", "evictionHard: {nodefs.available: 7Mi}")
        put(root / f"var/lib/kubelet/pods/{uid(FILLER)}/volumes/kubernetes.io~empty-dir/cache/data", bytes(2 << 20))

    def _tick(self, seconds):
        self._hang_for(180 + seconds)
        for cgroup in self.cgroups[THROTTLED]:
            cgroup.set_cpu(seconds / 10, round(seconds * 10), round(seconds * 10), seconds * 0.9)
        put(self.root / "proc/uptime", f"{1000 + seconds:.2f} 0.00\n")
        put(self.root / "proc/7/io", f"syscr: {round(100 * seconds) + 1}\nsyscw: 1\n")

    def _hang_for(self, seconds):
        """The stamp is by the real clock of a CPU of this machine, since the collector compares it with its own."""
        cpu = min(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpu})  # of the ticking thread
        now = float(re.search(r"se.exec_start +: +(\S+)", Path("/proc/thread-self/sched").read_text())[1])
        put(self.root / "proc/10/task/10/sched", f"app (10)\nse.exec_start    :   {now - 1000 * seconds:.6f}\n")
        stat = (self.root / "proc/10/stat").read_text().split()
        put(self.root / "proc/10/task/10/stat", " ".join([*stat, *"0" * (38 - len(stat)), str(cpu), "0\n"]))

    @contextmanager
    def running(self):
        stop, has_ticked, began = threading.Event(), threading.Event(), time.monotonic()

        def tick():
            while not stop.wait(0.05):
                self._tick(time.monotonic() - began)
                has_ticked.set()

        thread = threading.Thread(target=tick)
        thread.start()
        assert has_ticked.wait(30)
        try:
            yield
        finally:
            stop.set()
            thread.join()


@pytest.fixture
def scene():
    if not os.path.exists("/proc/thread-self/sched") or time.monotonic() < 600:
        pytest.skip("it takes the scheduler's stamps, and a machine that has been up for longer than the wait")
    runtime = {
        "Version": cri.Version("containerd"),
        "Status": cri.StatusResponse(),
        "ListPodSandbox": cri.Sandboxes([cri.Sandbox("5a" * 32, cri.SandboxMetadata(uid(HUNG)))]),
        "ListContainers": cri.Containers(),
    }
    with TemporaryDirectory() as folder, serving() as serve:  # a socket's path has at most 108 bytes
        (Path(folder) / "run/containerd").mkdir(parents=True)
        routes = {f"/runtime.v1.RuntimeService/{name}": (cri.Empty, lambda _, a=a: a) for name, a in runtime.items()}
        serve(f"{folder}/run/containerd/containerd.sock", routes)
        yield Scene(Path(folder))


def run(call, python=(sys.executable,), stdin=None):
    environment = {POD_UID_VARIABLE: uid(VISITOR), "PATH": os.environ["PATH"]}
    command = [*python, *call.command[1:]]
    return subprocess.run(command, input=stdin or call.stdin, capture_output=True, env=environment, timeout=100)


def visit(scene, python=(sys.executable,), change=lambda call: call):
    with scene.running():
        done = run(change(collector_call(VisitRequest(2, 1, pods(), str(scene.root)))), python)
    assert (done.returncode, done.stderr) == (0, b"")
    return recording_of(done.stdout, "node1")


def saved(recording, path):
    recording.pods = pods()
    archive.write_files(pack_recording(recording), path)
    return path


def conditions_in(path):
    items = json.loads(in_process("top", "pods", "-A", "--from", path, "-o", "json").out)["items"]
    return {
        (item["spec"]["podUID"], condition["type"]): condition["message"]
        for item in items
        for condition in item["status"].get("conditions", ())
    }


def assert_names_all_three(recording, path):
    found = conditions_in(saved(recording, path))
    assert found.keys() == {(uid(HUNG), "Hung"), (uid(THROTTLED), "Throttled"), (uid(FILLER), "DiskFilling")}
    assert re.search(r"has waited [23] minutes or more for a FUSE server", found[uid(HUNG), "Hung"])
    assert "The server, s3fs (PID 50), is stopped" in found[uid(HUNG), "Hung"]
    assert "of its sizeLimit of 1Mi" in found[uid(FILLER), "DiskFilling"]
    files = recording.samples[-1].files
    assert (
        b'"Answered"' in files["sources/runtime.json"] and b"nodefs.available<7Mi" in files["sources/check-disks.json"]
    )
    assert not any(b"hunter2" in data or b"gave no answer" in data for data in files.values())


def files_under(root):
    return {path for path in root.rglob("*") if not path.name.endswith(".draft")}


def test_one_visit_names_a_hung_mount_a_throttled_pod_and_a_full_volume_and_not_itself(scene, tmp_path):
    with scene.running():
        before = files_under(scene.root)
    recording = visit(scene)
    assert_names_all_three(recording, tmp_path / "visit.tar.gz")
    assert len(recording.samples) == 2
    assert sorted(pod_uids(recording.samples[-1])) == [uid(HUNG), uid(THROTTLED), uid(FILLER)]
    assert files_under(scene.root) == before


@pytest.mark.slow
def test_a_visit_brings_back_what_a_capture_does(scene, tmp_path):
    visited = visit(scene)
    for cgroup in scene.cgroups[VISITOR]:
        cgroup.remove()
    with scene.running():
        in_process("capture", tmp_path / "capture", "--root", scene.root, "--samples=2", "--interval=1")
    captured = {name: data for name, data in archive.read_files(tmp_path / "capture").items() if data is not None}
    brought = {name: data for name, data in pack_recording(visited).items() if data is not None}
    assert brought.keys() == captured.keys()
    differing = {name.rpartition("/")[2] for name in brought if brought[name] != captured[name]}
    assert {name for name in differing if not name.startswith("check-")} <= {"uptime", "cpu.stat", "asleep-ms"}
    assert conditions_in(tmp_path / "capture").keys() == {(uid(HUNG), "Hung"), (uid(THROTTLED), "Throttled")}


def with_other_magic(call):
    stdin = marshal.dumps(marshal.loads(call.stdin) | {"magic": b"none", "bytecode": b""})
    return call._replace(command=[*call.command[:-2], str(len(stdin)), call.command[-1]], stdin=stdin)


@pytest.mark.slow
@pytest.mark.parametrize("python", [[sys.executable], *OTHER_PYTHONS], ids=" ".join)
def test_another_version_of_python_runs_the_source(scene, tmp_path, python):
    assert_names_all_three(visit(scene, python, with_other_magic), tmp_path / "visit.tar.gz")


@pytest.mark.slow
@pytest.mark.parametrize("python", OTHER_PYTHONS, ids=" ".join)
def test_another_build_of_python_runs_the_call_as_it_is(scene, tmp_path, python):
    assert_names_all_three(visit(scene, python), tmp_path / "visit.tar.gz")


def test_the_payload_has_every_import_and_no_analyzer():
    files = payload.module_files()
    assert not [name for name in files if name.startswith(("podthaw.explain", "podthaw_sidecar"))]
    for name, path in files.items():
        if name.startswith("podthaw"):
            imported = set(re.findall(r"(?m)^ *(?:import (\w+)|from (\w+)[\w.]* import )", path.read_text()))
            assert {"".join(pair) for pair in imported} <= sys.stdlib_module_names | files.keys(), name
            assert not re.search(r"(?m)^ *(import podthaw|from \.)", path.read_text()), name


@pytest.fixture(scope="module")
def quick_call(tmp_path_factory):
    return collector_call(VisitRequest(root=str(tmp_path_factory.mktemp("empty"))))


def problem_of(stdout):
    with pytest.raises(UnusableInput) as refused:
        recording_of(stdout, "node1")
    assert "node1" in str(refused.value) and "\n" not in str(refused.value)
    return str(refused.value)


def test_each_failure_on_the_node_is_one_line(quick_call):
    assert "has no readable proc/uptime" in problem_of(run(quick_call).stdout)
    assert "did not arrive whole" in problem_of(run(quick_call, stdin=quick_call.stdin[:-1]).stdout)
    assert "cannot run the collector" in problem_of(run(quick_call, stdin=bytes(len(quick_call.stdin))).stdout)
    command = list(quick_call.command)
    command[-3] = f"import sys; sys.version_info = (3, 9, 2)\n{command[-3]}"
    assert "has Python 3.9, and a visit needs 3.11" in problem_of(run(quick_call._replace(command=command)).stdout)


def test_an_answer_that_is_cut_empty_or_foreign_is_one_line():
    whole = (Path(__file__).parents[1] / "recordings/fuse-v2.tar.gz").read_bytes()
    assert recording_of(whole, "node1").samples
    for size in (20, len(whole) // 2, len(whole) - 4):
        assert "not a whole" in problem_of(whole[:size])
    assert "no answer" in problem_of(b"")
    foreign = problem_of(b"\x1b[2JWelcome, password=hunter2\nmore")
    assert "Welcome" in foreign and "\x1b" not in foreign and "hunter2" not in foreign


def test_only_the_samples_of_an_answer_are_believed():
    """A node that was broken into must not put objects into an answer or into a recording."""
    entries = dict(archive.read_files(Path(__file__).parents[1] / "recordings/fuse-v2.tar.gz"))

    def packed(entries):
        archive.write_tar(entries, file := io.BytesIO())
        return file.getvalue()

    recording = recording_of(packed(entries), "node1")
    assert "pods.json" in entries and recording.samples
    assert (recording.pods, recording.nodes, recording.facts) == (None, [], {})
    assert "has no samples" in problem_of(packed({"pods.json": entries["pods.json"]}))


@contextmanager
def stuck_collector(root, seconds):
    """Yields the collector's processes, once the one that reads has been forked."""
    node = FakeNode(root)
    call = collector_call(VisitRequest(root=str(root)))
    with node.hanging("proc/uptime"):
        command = [sys.executable, *call.command[1:-1], str(seconds)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdin.write(call.stdin)
            process.stdin.flush()  # and it stays open
            while not (children := psutil.Process(process.pid).children()):
                assert process.poll() is None
                time.sleep(0.01)
            yield process, children[0]


def assert_ends(child):
    for _ in range(200):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    pytest.fail("the child still runs")


def test_it_ends_when_its_stdout_is_closed(tmp_path):
    with stuck_collector(tmp_path, 60) as (process, child):
        process.stdout.close()
        process.wait(5)
        assert_ends(child)


@pytest.mark.slow
def test_it_ends_at_its_deadline_and_says_so(tmp_path):
    with stuck_collector(tmp_path, 4) as (process, child):
        assert "ran out of time" in problem_of(process.stdout.read())
        assert process.wait(5) == 0
        assert_ends(child)
