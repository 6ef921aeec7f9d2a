"""What must be true before a pod is called safe to force, or its grace period is taken to be over."""

import subprocess
import time

import pytest

from podthaw.node import scan, tree
from podthaw.node.teardown import StateReader
from podthaw.node.tree import LiveTree
from podthaw.remedy.commands import fill
from tests.support.coherence import STEPS
from tests.support.fake_node import Cgroup, FakeNode, container_id

OTHER = "99999999-1111-4222-8333-444455556666"


def held_by_a_finalizer(scene):
    scene.save("pods.json", scene.pod(overdue=300, running=False, finalizers=["example.com/hold"]))
    scene.witnesses()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_process_whose_last_thread_hangs_while_exiting(scene, version):
    for _, node, _, app in scene.samples(version=version):
        (app.folder("freezer") / ("cgroup.threads" if version == "v2" else "tasks")).write_text("8\n")
        node.process(3, "containerd-shim")
        node.process(7, state="Z", ppid=3, threads=2)
        node.process(7, tid=8, state="D", ppid=3, stack=["nfs_wb_all", "do_exit"], kill=True)
        (node.root / "proc/8").mkdir()
        (node.root / "proc/8/status").write_bytes((node.root / "proc/7/task/8/status").read_bytes())
    scene.save("pods.json", scene.pod(overdue=300))
    diagnosis = scene.diagnosis()
    assert (diagnosis["cause"], diagnosis["blocker"], diagnosis["forceDelete"]) == ("BlockedIO", "NFS", "Unsafe")


@pytest.mark.parametrize("level", ["pod", "container"])
@pytest.mark.parametrize(
    ("version", "mount", "file"),
    [
        ("v2", "", {"cgroup_events": "populated 1\nfrozen 0\n"}),
        ("v2", "", {"pids_current": "1\n"}),
        ("v2", "", {"cgroup_threads": "7\n"}),
        ("v1", "pids", {"pids_current": "1\n"}),
        ("hybrid", "unified", {"cgroup_events": "populated 1\n", "cgroup_procs": ""}),
    ],
)
def test_a_task_that_only_one_file_knows_of_is_not_safe(scene, level, version, mount, file):
    for _, _, pod, app in scene.samples(version=version):
        pod.write(mount, cgroup_procs="")
        (pod if level == "pod" else app).write(mount, **file)
    held_by_a_finalizer(scene)
    diagnosis = scene.diagnosis()
    assert diagnosis["forceDelete"] == "Unsafe" and "done with the pod" not in diagnosis["summary"]


@pytest.mark.parametrize(
    ("daemon", "in_a_pod", "safety"),
    [
        ("kubelet", False, "Unsafe"),
        ("k3s-server", False, "Unsafe"),
        ("crio", False, "Unsafe"),
        ("kubelet", True, "Safe"),
    ],
)
def test_a_volume_in_a_daemons_own_mount_namespace(scene, daemon, in_a_pod, safety):
    for _, node, _, _ in scene.samples():
        node.process(800, daemon)
        (node.root / "proc/800/cgroup").write_text(f"0::/{node.pod(OTHER).path if in_a_pod else 'system.slice'}\n")
        node.set_mounts((f"/var/lib/kubelet/pods/{scene.uid}/volumes/x", "ext4", "/dev/sdf"), pid=800)
    held_by_a_finalizer(scene)
    assert scene.items("why", "db-0")[0]["status"]["diagnosis"]["forceDelete"] == safety


def test_a_kubelet_whose_mounts_cannot_be_read_proves_nothing(scene):
    for _, node, _, _ in scene.samples():
        node.process(800, "kubelet")
    held_by_a_finalizer(scene)
    assert "kubelet's mount table" in scene.diagnosis()["forceDeleteReason"]


def test_a_volume_that_is_reported_as_stuck_is_not_safe_though_no_mount_shows(scene):
    list(scene.samples())
    held_by_a_finalizer(scene)
    assert scene.diagnosis()["forceDelete"] == "Safe"
    scene.save("events.json", {"involvedObject": {"uid": scene.uid}, "message": "UnmountVolume failed: busy"})
    assert (scene.diagnosis()["cause"], scene.diagnosis()["forceDelete"]) == ("VolumeUnmount", "Unknown")


@pytest.mark.parametrize("main_is_pid_1", [True, False], ids=["own PID namespace", "shared"])
@pytest.mark.parametrize("killed", ["main", "nested", "exec"])
def test_only_the_true_init_ends_the_grace_period(scene, main_is_pid_1, killed):
    for _, node, _, app in scene.samples():
        app.set_pids(5, 6, 7)
        node.process(7, "main", ppid=3, inner=1 if main_is_pid_1 else 20, kill=killed == "main")
        node.process(5, "nested", ppid=7, start=101, inner=21, nested=1, kill=killed == "nested")
        node.process(6, "exec", ppid=3, start=102, inner=22, kill=killed == "exec")
    scene.save("pods.json", scene.pod(overdue=300))
    assert scene.items("why")[0]["status"]["evidence"].get("killDelivered", False) == (killed == "main")


@pytest.fixture
def live(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_SCAN_SECONDS", 0.5)
    monkeypatch.setattr(tree, "_READ_SECONDS", 0.5)
    node = FakeNode(tmp_path)
    Cgroup(node, "system.slice/kubelet.service").set_pids(900)
    node.process(1, "systemd")
    node.process(900, "kubelet")
    node.set_mounts(pid=900)
    return node


def test_a_search_for_zombies_that_runs_out_of_time_blinds_no_other_pod(live, scene):
    noisy, unreaped, empty = live.pod(OTHER).container("noisy"), live.pod(scene.uid), "e" * 8 + OTHER[8:]
    noisy.set_pids(10)
    live.process(10)
    live.zombies(10, range(100, 600), noisy)
    unreaped.container("sandbox").set_pids(20)
    live.process(20, "pause", ppid=3)
    live.process(3, "containerd-shim", "T")
    live.zombies(3, [700], unreaped)
    live.pod(empty)
    with live.hanging(*(f"proc/{pid}/cgroup" for pid in range(100, 600))):
        states = StateReader(LiveTree(live.root)).read({scene.uid: (), empty: ()})
    assert [state.gaps for state in states.values()] == [[], []]
    assert [(task.pid, task.status.state) for task in states[scene.uid].tasks] == [(20, "S"), (700, "Z")]


@pytest.mark.parametrize("path", ["1/mountinfo", "900/mountinfo", "7/mountinfo", "3/task/3/status", "9/status"])
def test_no_read_of_proc_can_hang_a_look(live, scene, path):
    app = live.pod(scene.uid).container("app")
    app.set_pids(7)
    threaded = app.child("threaded")
    (threaded.folder("") / "cgroup.procs").unlink()
    threaded.write("", cgroup_threads="9\n")
    live.process(7, state="D", ppid=3)
    for pid in (3, 9):
        live.process(pid)
    with live.hanging(f"proc/{path}"):
        began = time.monotonic()
        state = StateReader(LiveTree(live.root)).read({scene.uid: [container_id("app")]})[scene.uid]
        assert time.monotonic() - began < 60 and 7 in [task.pid for task in state.tasks]
    assert bool(state.gaps) == (path in ("1/mountinfo", "900/mountinfo", "9/status"))


@pytest.mark.parametrize("name", ["a\tb", "a\nb`reboot`", "it's \\t", "é\u202e\x7f1", "\x1b" * 390])
def test_a_next_step_names_the_very_path_and_is_never_cut(name):
    step = fill(STEPS["NFS"], {"node": "n", "server": "s", "mount": f"/mnt/{name}"})
    command = "printf %s " + step.split("`")[1].partition("umount -f ")[2]
    assert subprocess.check_output(["bash", "-c", command]).decode() == f"/mnt/{name}"
    assert step.isprintable() and step.endswith("every user of that mount.")


@pytest.mark.parametrize("name", ["/".join(["d" * 200] * 3), "not-\udcff-text"])
def test_a_path_that_the_evidence_cannot_hold_is_not_put_into_a_command(scene, name):
    for _, node, _, app in scene.samples():
        child = app.child(name)
        child.set_freezer("FROZEN")
        child.set_pids(7)
        node.process(7)
    step = scene.diagnosis()["remedies"][0]["byHand"]
    assert "find FOLDER " in step and step.endswith(
        " # Fill in FOLDER and FILE yourself: the name is too long, or not text."
    )
