"""Kills real processes, listed in a cgroup tree of plain files."""

import errno
import os
import random
import subprocess

import pytest

from podthaw.kernel.tree import LiveTree
from podthaw_sidecar.remediation.release import Release
from tests.support.fake_node import Cgroup, FakeNode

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
    before, release = files(tmp_path), Release(LiveTree(tmp_path), UID)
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
    Release(LiveTree(tmp_path), UID).kill()
    assert not died(stranger)


def test_tasks_that_are_forked_meanwhile_are_killed_too(tmp_path, spawn, monkeypatch):
    pod, family = FakeNode(tmp_path, "v1").pod(UID), [spawn()]

    def fork():
        family.extend([spawn()] if len(family) < 6 else [])
        pod.set_pids(*(process.pid for process in family))

    fork()
    after_each_pidfd(monkeypatch, fork)
    assert len(Release(LiveTree(tmp_path), UID).kill()) == 6 and all(process.wait(10) == -9 for process in family)


@pytest.mark.parametrize(("code", "problems"), [(errno.EBUSY, 1), (errno.ENODEV, 0)])
def test_a_failed_thaw_is_recorded_and_the_others_go_on(tmp_path, monkeypatch, code, problems):
    pod = FakeNode(tmp_path, "v1").pod(UID)
    child = pod.child("child")
    for cgroup in (pod, child):
        cgroup.set_freezer("FROZEN")
    original = Release._write

    def write(self, path, value):
        if "child" not in path:
            raise OSError(code, os.strerror(code))
        original(self, path, value)

    monkeypatch.setattr(Release, "_write", write)
    release = Release(LiveTree(tmp_path), UID)
    assert (
        release.thaw() == [f"/{child.path}"]
        and ["EBUSY" in problem for problem in release.problems] == [True] * problems
    )
