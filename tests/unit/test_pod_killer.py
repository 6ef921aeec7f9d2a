"""Kills real processes, listed in a cgroup tree of plain files."""

import errno
import os
import random
import subprocess

import pytest

from podthaw.api.stuck import Evidence
from podthaw.kube.pods import ContainerStatus, Metadata, Pod, PodStatus
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import PodTarget, Remedy
from podthaw_sidecar.actions.executor import Permit
from podthaw_sidecar.actions.pod_tasks import PodKiller
from podthaw_sidecar.actions.runner import executor_of
from tests.support.fake_node import Cgroup, FakeNode, container_id

UID, OTHER = "aaaaaaaa-1111-4222-8333-444455556666", "bbbbbbbb-1111-4222-8333-444455556666"


@pytest.fixture
def spawn():
    processes = []
    yield lambda: processes.append(subprocess.Popen(["sleep", "60"])) or processes[-1]
    for process in processes:
        process.kill()
        process.wait()


def died(process):
    try:
        return process.wait(0.05) == -9
    except subprocess.TimeoutExpired:
        return False


def files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(12))
def test_nothing_outside_the_pods_cgroups_is_touched(tmp_path, spawn, seed):
    dice = random.Random(seed)
    node = FakeNode(tmp_path, dice.choice(["v1", "v2", "hybrid"]), dice.choice(["systemd", "cgroupfs"]))
    pod, other = node.pod(UID), node.pod(OTHER)
    ours, theirs = [pod], [other, Cgroup(node, "system.slice"), Cgroup(node, pod.path.rpartition("/")[0])]
    ours.append(pod.container("a").child(other.path.rpartition("/")[2]))  # each poses as the other pod
    theirs.append(other.container("b").child(pod.path.rpartition("/")[2]))
    ours += [dice.choice(ours).child(f"nested-{n}") for n in range(3)]
    members = {}
    for cgroup in ours + theirs:
        members[cgroup] = spawn()
        cgroup.set_pids(members[cgroup].pid)
        cgroup.set_freezer(dice.choice(["FROZEN", "THAWED"]))
    before, release = files(tmp_path), PodKiller(LiveTree(tmp_path), UID)
    assert release.kill() == {members[cgroup].pid for cgroup in ours}
    release.thaw()
    assert all(members[cgroup].wait(10) == -9 for cgroup in ours) and not any(
        died(members[cgroup]) for cgroup in theirs
    )
    assert not release.frozen_cgroups()
    assert all(
        path.is_relative_to(pod.folder("freezer")) for path, data in files(tmp_path).items() if before[path] != data
    )


def after_each_pidfd(monkeypatch, action):
    original = os.pidfd_open
    monkeypatch.setattr(os, "pidfd_open", lambda pid: (original(pid), action())[0])


def test_a_pid_that_is_reused_after_it_was_listed_is_not_signalled(tmp_path, spawn, monkeypatch):
    pod, stranger = FakeNode(tmp_path, "v1").pod(UID), spawn()
    pod.set_pids(stranger.pid)
    after_each_pidfd(monkeypatch, pod.set_pids)
    PodKiller(LiveTree(tmp_path), UID).kill()
    assert not died(stranger)


def test_tasks_that_are_forked_meanwhile_are_killed_too(tmp_path, spawn, monkeypatch):
    pod, family = FakeNode(tmp_path, "v1").pod(UID), [spawn()]

    def fork():
        family.extend([spawn()] if len(family) < 6 else [])
        pod.set_pids(*(process.pid for process in family))

    fork()
    after_each_pidfd(monkeypatch, fork)
    assert len(PodKiller(LiveTree(tmp_path), UID).kill()) == 6 and all(process.wait(10) == -9 for process in family)


@pytest.mark.parametrize(("code", "problems"), [(errno.EBUSY, 1), (errno.ENODEV, 0)])
def test_a_failed_thaw_is_recorded_and_the_others_go_on(tmp_path, monkeypatch, code, problems):
    pod = FakeNode(tmp_path, "v1").pod(UID)
    child = pod.child("child")
    for cgroup in (pod, child):
        cgroup.set_freezer("FROZEN")
    original = PodKiller._write

    def write(self, path, value):
        if "child" not in path:
            raise OSError(code, os.strerror(code))
        original(self, path, value)

    monkeypatch.setattr(PodKiller, "_write", write)
    release = PodKiller(LiveTree(tmp_path), UID)
    assert (
        release.thaw() == [f"/{child.path}"]
        and ["EBUSY" in problem for problem in release.problems] == [True] * problems
    )


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(("action", "spared"), [("Kill", {"pause", "conmon"}), ("KillAndThaw", {"conmon"})])
def test_the_runtimes_own_processes_are_spared_however_many_threads_the_pod_has(
    tmp_path, spawn, version, action, spared
):
    node = FakeNode(tmp_path, version)
    pod, processes = node.pod(UID), {name: spawn() for name in ("app", "pause", "conmon", "unnamed")}
    homes = {name: pod.container(name) for name in processes} | {"conmon": pod.child("crio-conmon-x.scope")}
    for name, process in processes.items():
        homes[name].set_pids(process.pid)
        node.process(process.pid, "pause" if name == "app" else name)
    for tid in range(100, 140):
        node.process(processes["app"].pid, tid=tid)
    executor_for(action, tmp_path).carry_out()
    assert all(processes[name].wait(10) == -9 for name in processes.keys() - spared)
    assert not any(died(processes[name]) for name in spared) and not list(tmp_path.rglob("cgroup.kill"))


def executor_for(action, root):
    status = PodStatus(container_statuses=[ContainerStatus("app", container_id("app"))])
    permit = Permit(
        UID, Pod(Metadata("db", UID), status=status), Remedy(action, PodTarget(UID)), Evidence("", True), list, []
    )
    return executor_of(action)(LiveTree(root), permit)


def test_nothing_is_killed_beside_a_process_that_may_be_the_runtimes_and_cannot_be_read(tmp_path, spawn):
    node, app, unknown = FakeNode(tmp_path, "v1"), spawn(), spawn()
    pod = node.pod(UID)
    pod.container("app").set_pids(app.pid)
    pod.container("sandbox").set_pids(unknown.pid)
    with node.hanging(f"proc/{unknown.pid}/status"):
        executor = executor_for("Kill", tmp_path)
        executor.carry_out()
    outcome, detail = executor.verify(0)
    assert outcome == "Failed" and "could not be read" in detail and not died(app) and not died(unknown)


def test_a_thread_that_outlives_the_kill_is_no_success(tmp_path):
    FakeNode(tmp_path).pod(UID).container("app").write("", cgroup_threads="8\n")
    executor = executor_for("Kill", tmp_path)
    executor.carry_out()
    assert executor.verify(0) == ("Failed", "Killed 0 processes; still there: PID 8.")
