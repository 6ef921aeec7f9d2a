"""--visit for why, describe and top, on a real API server. A recording or the real collector takes the pod's place."""

import gzip
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from podthaw.api.kinds import NODE, POD
from podthaw.api.record import format_time
from podthaw.bundle import archive
from podthaw.bundle.capture import pack_samples, record_node
from podthaw.bundle.recording import Recording, pack_recording, unpack_recording
from podthaw.errors import UnusableInput
from podthaw.node import disks
from podthaw.node.tree import LiveTree
from podthaw_cli.backends.visit import MAX_NODES
from podthaw_cli.visit import node as visit_module
from podthaw_cli.visit.collector import VisitRequest
from podthaw_cli.visit.job import DEFAULT_NAMESPACE, LABELS
from tests.support.apps import create_app, pod_status
from tests.support.control_plane import ControlPlane
from tests.support.fake_node import FakeNode, container_id, put
from tests.support.in_process import in_process
from tests.support.kube import until

RECORDINGS = Path(__file__).parent.parent / "recordings"
UNMARKED = re.compile(r"podthaw (release|inspect|history)\b(?![^.]*once podthaw is installed)")


class Nodes:
    """Answers each visit with a lab's recording, in which the pods have the UIDs that this API server gave them."""

    def __init__(self, plane, namespace):
        self.plane, self.kube, self.namespace = plane, plane.kube, namespace
        self.answers, self.visited = {}, []

    def run_on_node(self, cluster, scope, node, call):
        self.visited.append(node)
        answer = self.answers.get(node, UnusableInput(f"cannot visit {node}: Pod Security allows no privileged pod"))
        if isinstance(answer, Exception):
            raise answer
        return answer(call) if callable(answer) else answer

    def pod(self, name, node, namespace=None, container=None, **metadata):
        spec = {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [{"name": "app", "image": "none"}]}
        namespace = namespace or self.namespace
        pod = self.kube.create(POD, POD.document({"name": name, "namespace": namespace, **metadata}, spec=spec))
        status = pod_status(self.kube, is_broken=False)
        if container:
            status["containerStatuses"][0]["containerID"] = f"containerd://{container}"
        path = POD.path(name, namespace) + "/status"
        self.kube.request("PATCH", path, {"status": status}, "application/merge-patch+json")
        return pod

    def delete(self, pod):
        """It is overdue when this returns."""
        self.kube.delete_pod(pod)
        time.sleep(2)

    def replay(self, node, file, without=()):
        """Creates the node and the recorded pods, all running and ready. Returns them by name."""
        self.plane.add_node(node)
        recorded = unpack_recording(archive.read_files(RECORDINGS / f"{file}.tar.gz"), file)
        entries = pack_recording(Recording(recorded.samples))
        pods = {}
        for old in recorded.pods:
            if (name := old.metadata.name) in without:
                continue
            name = f"{node}-{name}".replace("podthaw", "other")
            pods[old.metadata.name] = self.pod(name, node, container=next(iter(old.current_container_names), None))
            for dash in "-_":
                was, now = (
                    u.replace("-", dash) for u in (old.metadata.uid, pods[old.metadata.name]["metadata"]["uid"])
                )
                entries = {
                    path.replace(was, now): data and data.replace(was.encode(), now.encode())
                    for path, data in entries.items()
                }
        self.answers[node] = packed(entries)
        return pods

    def ask(self, *arguments, status=0):
        self.visited.clear()
        where = () if "-A" in arguments else ("-n", self.namespace)
        return in_process("--kubeconfig", self.kube.kubeconfig, *arguments, *where, status=status)

    def json(self, *arguments):
        return json.loads(self.ask(*arguments, "-o", "json").out)


@pytest.fixture(scope="module")
def bare_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("bare"), controllers=False) as plane:
        yield plane


@pytest.fixture
def bare(bare_plane, monkeypatch):
    nodes = Nodes(bare_plane, bare_plane.kube.new_namespace())
    monkeypatch.setattr(visit_module, "run_on_node", nodes.run_on_node)
    yield nodes
    for pod in nodes.kube.items(POD):
        nodes.kube.delete_pod(pod, grace=0)
    nodes.kube.request("DELETE", NODE.path())


def causes(answer):
    return {(finding["subject"]["name"], finding["cause"]) for finding in answer["findings"]}


def packed(entries):
    file = io.BytesIO()
    archive.write_tar(entries, file)
    return file.getvalue()


@contextmanager
def running(node, step):
    """Moves the fake node's clock, and calls `step` with the seconds so far."""
    ended, began = threading.Event(), time.monotonic()

    def run():
        while not ended.wait(0.05):
            seconds = time.monotonic() - began
            put(node.root / "proc/uptime", f"{1000 + seconds:.2f} 0.00\n")
            step(seconds)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def record_a_filling_disk(bare, name, folder, monkeypatch):
    """The real readers on a real file that grows. Only the disk's size is made up, and it is not yet short."""
    bare.plane.add_node(name)
    uid = bare.pod("filler", name)["metadata"]["uid"]
    node = FakeNode(folder)
    node.pod(uid).container("app").set_pids(42)
    node.process(42)
    put(folder / "proc/1/mountinfo", "1 0 254:1 / / rw - ext4 /dev/vda rw\n")
    data = folder / f"var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/cache/data"
    put(data, "")

    def statvfs(root, mount):
        free = (350 << 20) - data.stat().st_size
        return os.statvfs_result((1, 1, 1000 << 20, free, free, 20_000, 19_000, 19_000, 0, 255))

    def write(seconds):
        with data.open("ab") as file:
            file.write(bytes(int(seconds * (4 << 20)) - file.tell()))

    monkeypatch.setattr(disks, "_statvfs", statvfs)
    with running(node, write):
        bare.answers[name] = packed(pack_samples(record_node(LiveTree(str(folder)), 2, 1.5)))


def test_one_command_names_a_hung_mount_a_throttled_pod_and_the_pod_that_fills_the_disk(bare, tmp_path, monkeypatch):
    bare.replay("n1", "fuse-shared-v2")
    bare.replay("n2", "pinned-thread-v2")
    record_a_filling_disk(bare, "n3", tmp_path, monkeypatch)
    for scope in ((), ("-A",)):
        findings = bare.json("why", "--visit", *scope)["findings"]
        assert sorted(bare.visited) == ["n1", "n2", "n3"]
        told = {}
        for finding in findings:
            told[finding["cause"]] = told.get(finding["cause"], "") + json.dumps(finding)
        assert "FUSE" in told["Hung"] and "n1-a" in told["Hung"]
        assert "n2-burn" in told["Throttled"]
        assert "filler" in told["DiskFilling"]
        assert not [finding for finding in findings if finding["cause"] == "Throttled" and "since" in finding]

        text = bare.ask("why", "--visit", *scope)
        print(text.out, text.err)
        assert not UNMARKED.search(" ".join(text.out.split()))
        assert "not installed" not in text.err and "a visit sees a few seconds" in text.err

    assert ("n2-burn", "Throttled") in causes(bare.json("why", "node/n2", "--visit")) and bare.visited == ["n2"]
    assert ("n2-burn", "Throttled") in causes(bare.json("why", "n2-burn", "--visit")) and bare.visited == ["n2"]


def test_a_stuck_pod_gets_evidence_a_verdict_and_the_remedy_by_hand(bare):
    bare.delete(bare.replay("n1", "fuse-shared-v2")["a"])
    [record] = bare.json("why", "n1-a", "--visit")["items"]
    diagnosis = record["status"]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == ("BlockedIO", "Unsafe")
    assert "as root on n1, `echo 1 > /sys/fs/fuse/connections/" in diagnosis["nextStep"]
    for command in ("why", "describe"):
        result = bare.ask(command, "n1-a", "--visit")
        print(result.out, result.err)
        assert bare.visited == ["n1"] and "Unsafe" in result.out and not UNMARKED.search(result.out)
        assert "none from the node" not in result.out and "not installed" not in result.err


def test_samples_from_before_a_pod_was_deleted_are_no_evidence_that_it_has_stopped(bare):
    bare.replay("n1", "pinned-thread-v2")
    late, answer = bare.pod("late", "n1"), bare.answers["n1"]

    def delete_meanwhile(call):
        time.sleep(2)
        bare.delete(late)
        return answer

    bare.answers["n1"] = delete_meanwhile
    [record] = bare.json("why", "late", "--visit")["items"]
    assert record["status"]["diagnosis"]["forceDelete"] == "Unknown" and "evidence" not in record["status"]


def test_samples_from_before_a_container_started_are_no_evidence_that_it_has_stopped(bare):
    """A pull that outlasts the pod's deletion still ends in a start."""
    bare.replay("n1", "pinned-thread-v2")
    bare.delete(bare.pod("slow", "n1"))
    answer = bare.answers["n1"]

    def start_meanwhile(call):
        status = pod_status(bare.kube, is_broken=False)
        status["containerStatuses"][0]["state"]["running"]["startedAt"] = format_time(bare.kube.now() + 2)
        bare.kube.merge(POD, "slow/status", bare.namespace, {"status": status})
        return answer

    assert "evidence" in bare.json("why", "slow", "--visit")["items"][0]["status"]
    bare.answers["n1"] = start_meanwhile
    [record] = bare.json("why", "slow", "--visit")["items"]
    assert record["status"]["diagnosis"]["forceDelete"] == "Unknown" and "evidence" not in record["status"]


def test_what_the_samples_leave_open_about_a_pod_is_told(bare):
    bare.replay("n1", "pinned-thread-v2")
    bare.pod("unsampled", "n1")
    assert bare.ask("why", "unsampled", "--visit").out.startswith("It is not known whether all is well")
    entries = dict(archive.read_tar(io.BytesIO(bare.answers["n1"]), "n1"))
    bare.answers["n1"] = packed({path: data for path, data in entries.items() if not path.endswith("/wchan")})
    told = bare.ask("why", "n1-burst", "--visit").err
    assert f"Not checked: a hang in {bare.namespace}/n1-burst" in told and "Not checked: the disks of node/n1" in told


def test_a_node_tells_nothing_of_another_nodes_pod(bare):
    theirs = bare.replay("n1", "pinned-thread-v2")["burn"]["metadata"]["uid"]
    bare.plane.add_node("n2")
    bare.pod("quiet", "n2")
    bare.answers["n2"] = bare.answers.pop("n1")
    assert theirs.replace("-", "_").encode() in gzip.decompress(bare.answers["n2"]).replace(b"-", b"_")
    assert causes(bare.json("why", "--visit")) == set()
    assert "Throttled" not in bare.ask("top", "--visit").out


def test_an_orphan_is_one_that_is_older_than_the_visit(bare):
    bare.replay("n1", "pinned-thread-v2", without=["burst"])
    [record] = bare.json("why", "-A", "--visit")["items"]
    assert record["status"]["phase"] == "Orphaned" and not UNMARKED.search(record["status"]["diagnosis"]["nextStep"])


def test_top_and_describe_in_each_form(bare):
    bare.replay("n1", "pinned-thread-v2")
    bare.replay("n2", "memory-high-v2")
    bare.pod("podthaw-visit-1", "n1", DEFAULT_NAMESPACE, labels=LABELS)
    bare.pod("impostor", "n1", labels=LABELS)
    for arguments, visited, words in (
        (("top",), ["n1", "n2"], ["n1-burn", "Throttled", "n2-high"]),
        (("top", "-A"), ["n1", "n2"], ["n1-burn", "impostor"]),
        (("top", f"ns/{bare.namespace}", "--node", "n2"), ["n2"], ["n2-high"]),
        (("top", "n1-burn", "--processes"), ["n1"], ["PID"]),
        (("top", "nodes"), ["n1", "n2"], ["MEM/ALL", "n1", "n2"]),
        (("top", "node/n2", "--containers"), ["n2"], ["n2-high"]),
        (("describe", "n1-burn"), ["n1"], ["is throttled"]),
        (("describe", "node/n1"), ["n1"], ["The node uses", "n1-burn"]),
    ):
        result = bare.ask(*arguments, "--visit")
        print(result.out, result.err)
        assert sorted(bare.visited) == visited and all(word in result.out for word in words), arguments
        assert "podthaw-visit" not in result.out and "not installed" not in result.err
    [usage] = bare.json("top", "n1-burn", "--visit")["items"]
    assert usage["status"]["cpu"]["millicores"] > 0 and usage["spec"]["nodeName"] == "n1"


def test_a_workload_costs_only_its_own_nodes_and_a_typo_costs_none(bare):
    for node in ("n1", "n2"):
        bare.replay(node, "host-process-v2")
    create_app(bare.kube, bare.namespace, "web", ["n2"])
    for command, subject in (("why", "deploy/web"), ("why", "svc/web"), ("top", "deploy/web")):
        bare.ask(command, subject, "--visit")
        assert bare.visited == ["n2"], subject
    for command in ("why", "top", "describe"):
        for subject in ("nothing", "node/nothing"):
            assert "nothing" in bare.ask(command, subject, "--visit", status=2).err and bare.visited == []


def test_troubled_nodes_come_first_and_the_rest_are_named(bare):
    names = [f"n{number}" for number in range(MAX_NODES + 2)]
    for name in names:
        bare.plane.add_node(name)
        bare.pod(f"on-{name}", name)
    create_app(bare.kube, bare.namespace, "web", [names[-1]], is_broken=True)
    answer = bare.json("why", "--visit")
    assert sorted(bare.visited) == [*names[: MAX_NODES - 1], names[-1]]
    [rest] = [gap for gap in answer["unchecked"] if "--node" in gap["why"]]
    assert rest["what"] == f"node/{names[-3]}, node/{names[-2]}"
    assert causes(answer) == {("web", "ImageNotFound")}
    bare.ask("why", "--visit", "--node", names[-2])
    assert bare.visited == [names[-2]]


def test_a_visit_that_fails_is_one_line_and_no_all_clear(bare):
    bare.plane.add_node("n1")
    bare.pod("db", "n1")
    for subject in ((), ("db",), ("node/n1",), ("-A",)):
        result = bare.ask("why", *subject, "--visit")
        print(result.out, result.err)
        assert result.out.startswith("It is not known whether all is well") and result.err.count("Pod Security") == 1
    for command in ("top", "describe"):
        assert "Pod Security" in bare.ask(command, "db", "--visit", status=2).err
    bare.replay("n2", "pinned-thread-v2")
    result = bare.ask("top", "--visit")
    assert "n2-burn" in result.out and "No figures from node/n1" in result.err


def test_the_offer_repeats_the_question_once_and_only_where_a_pod_could_start(bare):
    bare.plane.add_node("n1")
    bare.plane.add_node("down", ready=False)
    bare.plane.add_node("win")
    bare.kube.kubectl("label", "node", "win", "kubernetes.io/os=windows")
    pods = {node: bare.pod(f"on-{node}", node) for node in ("n1", "down", "win")}
    options = f"--kubeconfig {bare.kube.kubeconfig} -n {bare.namespace}"
    assert bare.ask("why", "on-n1").err.endswith(f"podthaw why on-n1 {options} --visit\n")
    assert bare.ask("top", "--threads", status=2).err.endswith(f"podthaw top {options} --threads --visit\n")
    assert bare.ask("describe", "on-n1", status=2).err.endswith(f"podthaw describe on-n1 {options} --visit\n")
    assert bare.ask("top", "nodes", status=2).err.endswith(f"podthaw top nodes {options} --visit\n")
    for pod in pods.values():
        bare.kube.delete_pod(pod)
    time.sleep(2)
    stuck = bare.ask("why", "on-n1")
    print(stuck.out, stuck.err)
    assert "kubectl debug" not in stuck.out and (stuck.out + stuck.err).count(f"why on-n1 {options} --visit") == 1
    for name in ("on-down", "on-win"):
        result = bare.ask("why", name)
        assert "--visit" not in result.out + result.err
        assert "--visit" not in bare.ask("describe", name, status=2).err
        bare.ask("why", name, "--visit")
        assert bare.visited == []


def test_a_node_with_a_sidecar_is_not_visited_and_the_operators_record_gains_evidence(plane, world, monkeypatch):
    nodes = Nodes(plane, world.namespace)
    monkeypatch.setattr(visit_module, "run_on_node", nodes.run_on_node)
    world.start_operator()
    watched = world.node("v2")
    pod = watched.run("watched").pod
    until(lambda: world.kube.usage(pod))
    stuck = nodes.replay("n1", "fuse-shared-v2")["a"]
    assert nodes.ask("top").err.count("--visit") == 1 and "--visit" not in nodes.ask("top", "watched").err
    nodes.delete(stuck)
    until(lambda: world.kube.record(stuck))

    result = nodes.ask("top", "--visit")
    assert nodes.visited == ["n1"] and f"Not visited, since a sidecar reports from there: {watched.name}" in result.err
    assert "No figures" not in result.err and "10Mi" in result.out and "Hung" in result.out
    [record] = nodes.json("why", "n1-a", "--visit")["items"]
    assert record["status"]["diagnosis"]["cause"] == "BlockedIO"
    assert "a sidecar reports" in nodes.ask("why", "watched", "--visit").err and nodes.visited == []


def test_the_real_collector_finds_a_throttled_pod(bare, tmp_path, monkeypatch):
    bare.plane.add_node("n1")
    uid = bare.pod("burn", "n1", container=container_id("burn"))["metadata"]["uid"]
    node = FakeNode(tmp_path)
    pod = node.pod(uid)
    app = pod.container("burn")
    app.set_quota(100)
    app.set_pids(42)
    node.process(42, "burn", "R")

    def burn(seconds):
        for cgroup in (pod, app):
            cgroup.set_cpu(seconds / 10, int(10 * seconds), int(10 * seconds), 0.9 * seconds)

    def collect(call):
        return subprocess.run([sys.executable, *call.command[1:]], input=call.stdin, capture_output=True).stdout

    monkeypatch.setattr(visit_module, "VisitRequest", lambda **given: VisitRequest(**given, root=str(tmp_path)))
    bare.answers["n1"] = collect
    with running(node, burn):
        [finding] = bare.json("why", "--visit")["findings"]
    assert finding["cause"] == "Throttled" and "Container app" in finding["summary"] and "100m" in finding["summary"]


def test_a_user_who_may_read_one_namespace_gets_the_answer_and_no_offer(bare):
    bare.delete(bare.replay("n1", "fuse-shared-v2", without=["bystander"])["a"])
    bare.kube.kubectl("create", "role", "pods", "--verb=get,list", "--resource=pods", "-n", bare.namespace)
    bare.kube.kubectl("create", "rolebinding", "pods", "--role=pods", "--user=dev", "-n", bare.namespace)
    can_list = "auth", "can-i", "list", "pods", "--as=dev", "-n", bare.namespace
    until(lambda: bare.kube.kubectl(*can_list, check=False).returncode == 0)
    assert causes(bare.json("why", "--as=dev", "--visit")) >= {("n1-b", "Hung")}
    assert "Unsafe" in bare.ask("why", "n1-a", "--as=dev", "--visit").out
    assert "Hung" in bare.ask("top", "--as=dev", "--visit").out
    assert "--visit" not in bare.ask("why", "n1-a", "--as=dev").err
