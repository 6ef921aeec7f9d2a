"""The traps, and the causes that no test node can produce. test_recorded_cases.py has the real ones."""

import shlex

import pytest

from tests.support.fake_node import Cgroup, put
from tests.support.in_process import in_process


def one_task(scene, each=lambda index: {}, version="v2", **task):
    for index, node, _, app in scene.samples(version=version):
        app.set_pids(7)
        node.process(7, ppid=3, **task | each(index))
        node.process(3, "containerd-shim")
    scene.save("pods.json", scene.pod(overdue=300))


@pytest.mark.parametrize(
    ("state", "stack", "blocker"),
    [
        ("D", ["folio_wait_bit_common", "nfs_file_fsync.isra.0 [nfs]"], "NFS"),
        ("S", ["rpc_wait_bit_killable"], "NFS"),
        ("D", ["wait_for_response", "cifs_send_recv"], "CIFS"),
        ("D", ["ceph_mdsc_wait_request"], "Ceph"),
        ("S", ["request_wait_answer"], "FUSE"),
        ("R", ["uvm_spin_loop"], "GPU"),
        ("D", ["io_schedule", *["filler"] * 30, "nfs_write_end"], "NFS"),
        ("D", ["percpu_rwsem_wait", "cgroup_can_fork"], "Unknown"),
        ("D", [], "Unknown"),
    ],
)
def test_waits_are_matched_on_the_whole_stack(scene, state, stack, blocker):
    one_task(scene, state=state, stack=stack, kill=True)
    diagnosis = scene.diagnosis()
    assert (diagnosis["cause"], diagnosis["blocker"], diagnosis["forceDelete"]) == ("BlockedIO", blocker, "Unsafe")


@pytest.mark.parametrize(
    "each",
    [
        lambda index: {"state": "SD"[index], "wchan": "io_schedule"},
        lambda index: {"state": "D", "wchan": "io_schedule", "switches": 100 * index},
        lambda index: {"state": "D", "wchan": "io_schedule", "start": 100 + index},
        lambda index: {"stack": ["fuse_dev_do_read", "fuse_dev_read"]},
    ],
    ids=["one sample", "busy with I/O", "reused PID", "a FUSE server"],
)
def test_healthy_waits_are_not_blocked_io(scene, each):
    one_task(scene, each)
    assert scene.diagnosis()["cause"] == "NotKilled"


@pytest.mark.parametrize(
    ("task", "cause"), [({"dumping": 1, "state": "D"}, "CoreDump"), ({"state": "t", "tracer": 3}, "Traced")]
)
def test_simple_causes(scene, task, cause):
    one_task(scene, **task)
    assert scene.diagnosis()["cause"] == cause


@pytest.mark.parametrize("limit", ["CPU quota", "memory limit"])
def test_starved(scene, limit):
    one_task(scene, state="R", kill=True)
    for index, _, _, app in scene.samples():
        app.set_pids(7)
        app.set_cpu(1, 10 * index, 10 * index) if limit == "CPU quota" else app.set_memory(4096, limit=4096)
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "Starved" and limit in diagnosis["summary"]


@pytest.mark.parametrize("state", ["S", "D"])
def test_an_init_that_waits_for_its_namespace_is_a_symptom(scene, state):
    for _, node, _, app in scene.samples():
        app.set_pids(7)
        node.process(7, state=state, wchan="do_wait", stack=["do_wait", "zap_pid_ns_processes"], kill=True)
        node.process(8, "probe", state="Z", ppid=3)
        node.process(3, "nsenter", state="T")
        (node.root / "proc/8/cgroup").write_text(f"0::/{app.path}\n")
    scene.save("pods.json", scene.pod(overdue=300))
    assert (scene.diagnosis()["cause"], scene.diagnosis()["blocker"]) == ("Unreaped", "nsenter (PID 3)")


def test_a_zombie_leader_with_a_blocked_thread(scene):
    for _, node, _, app in scene.samples():
        app.set_pids(7)
        node.process(7, state="Z")
        node.process(7, tid=8, state="D", wchan="request_wait_answer")
        node.set_mounts(("/mnt/bucket", "fuse.s3fs", "s3fs"))
        put(node.root / "proc/7/task/8/mountinfo", (node.root / "proc/1/mountinfo").read_text())
    assert scene.diagnosis()["blocker"] == "FUSE" and "/mnt/bucket" in scene.diagnosis()["summary"]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    ("states", "cause"),
    [(("THAWED", "FROZEN"), None), (("FROZEN", "FROZEN"), "Frozen"), (("FREEZING", "FREEZING"), "Freezing")],
)
def test_a_freeze_takes_two_samples_whatever_the_tasks_state(scene, version, states, cause):
    for index, node, _, app in scene.samples(version=version):
        child = app.child("a b;$(reboot)")
        child.set_freezer(states[index])
        child.set_pids(7)
        node.process(7, state="R")
    found = [item["status"]["diagnosis"] for item in scene.items("why")]
    assert [diagnosis["cause"] for diagnosis in found] == [cause] * bool(cause)
    for diagnosis in found:
        assert shlex.split(diagnosis["remedies"][0]["byHand"])[1].endswith("/a b;$(reboot)")


def test_a_frozen_ancestor_is_named(scene):
    for _, node, pod, app in scene.samples(version="v1"):
        Cgroup(node, "kubepods.slice").set_freezer("FROZEN")
        for cgroup in (pod, app):
            cgroup.set_freezer("FROZEN", own=False)
        app.set_pids(7)
        node.process(7, state="D")
    diagnosis = scene.diagnosis()
    assert (diagnosis["blocker"], "otherCauses" in diagnosis) == (
        "/kubepods.slice",
        False,
    ) and "every pod below" in diagnosis["nextStep"]
    for pod in (scene.pod(), scene.pod(overdue=5)):
        scene.save("pods.json", pod)
        assert scene.items("why") == []
    assert "1 terminating pod not yet 30 s overdue" in in_process("why", "--from", scene.folder).err


@pytest.mark.parametrize(
    "gap", [None, "PID 0", "unreadable task", "no mount table", "garbled list", "one sample", "other node"]
)
def test_force_deletion_is_safe_only_on_complete_evidence(scene, gap):
    for _, node, _, app in scene.samples(1 if gap == "one sample" else 2):
        app.write("", cgroup_procs={"PID 0": "0\n", "unreadable task": "7\n", "garbled list": "x\n"}.get(gap, ""))
        if gap == "no mount table":
            (node.root / "proc/1/mountinfo").unlink()
    elsewhere = {"uid": "f" * 8 + scene.uid[8:], "node": "node2"} if gap == "other node" else {}
    scene.save(
        "pods.json",
        scene.pod(overdue=300, running=False, finalizers=["foregroundDeletion"], **elsewhere),
        *[scene.pod()] * bool(elsewhere),
    )
    scene.witnesses()
    diagnosis = scene.diagnosis()
    assert (diagnosis["forceDelete"] == "Safe") == (gap is None)
    assert gap or "the garbage collector" in diagnosis["summary"]


@pytest.mark.parametrize(
    ("event", "cause"), [(None, "RuntimeStuck"), ("failed to destroy network for sandbox", "NetworkTeardown")]
)
def test_an_earlier_stage_explains_why_volumes_are_still_mounted(scene, event, cause):
    for _, node, _, _ in scene.samples():
        node.set_mounts((f"/var/lib/kubelet/pods/{scene.uid}/volumes/x", "tmpfs", "tmpfs"))
    scene.save("pods.json", scene.pod(overdue=300))
    scene.save(
        "events.json",
        *[{"involvedObject": {"uid": scene.uid}, "reason": "FailedKillPod", "message": event}] * bool(event),
    )
    diagnosis = scene.diagnosis()
    assert (diagnosis["cause"], diagnosis["otherCauses"][-1], diagnosis["forceDelete"]) == (
        cause,
        "VolumeUnmount",
        "Unsafe",
    )


def test_only_a_list_of_pods_can_make_orphans(scene):
    one_task(scene)
    scene.save("pods.json")
    assert scene.items("why")[0]["status"]["phase"] == "Orphaned"
    (scene.folder / "pods.json").write_text('{"kind": "Pod", "metadata": {"name": "other", "uid": "u"}}')
    assert scene.items("why") == []


def test_a_pods_names_stay_text_in_the_terminal(scene):
    one_task(scene, name="\x1b[2J\n\u202e", state="D", wchan="io_schedule")
    for command in (["why"], ["top", "--processes"], ["top", "--threads"], ["top", "-o", "wide"]):
        out = in_process(*command, "--from", scene.folder).out
        assert r"\x1b[2J\n\u202e" in out and out.replace("\n", "").isprintable()


def on_a_volume(scene, kind, source, stack, state="D", others=()):
    path = f"/var/lib/kubelet/pods/{scene.uid}/volumes/kubernetes.io~csi/pvc-1/mount"
    one_task(scene, state=state, stack=stack, kill=True)
    for index in "01":
        lines = f"1 0 254:1 / / rw - ext4 /dev/vda rw\n50 1 0:50 / {path} rw - {kind} {source} rw\n{''.join(others)}"
        put(scene.folder / index / "proc/1/mountinfo", lines)
        put(scene.folder / index / "proc/7/mountinfo", lines)
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "BlockedIO" and path in diagnosis["summary"]
    return diagnosis


@pytest.mark.parametrize(
    ("kind", "source", "state", "stack", "blocker"),
    [
        ("lustre", "192.0.2.7@tcp:/scratch", "S", ["ptlrpc_set_wait [ptlrpc]", "ll_xattr_list [lustre]"], "Lustre"),
        ("lustre", "192.0.2.7@tcp:/scratch", "D", ["folio_wait_bit_common", "ll_fsync [lustre]"], "Lustre"),
        ("gfs2", "/dev/sdc", "D", ["gfs2_glock_wait"], "GFS2"),
        ("xfs", "/dev/sdc", "D", ["io_schedule", "xfs_file_fsync [xfs]"], "BlockDevice"),
    ],
)
def test_any_filesystem_is_named_by_its_module(scene, kind, source, state, stack, blocker):
    diagnosis = on_a_volume(scene, kind, source, stack, state)
    assert diagnosis["blocker"] == blocker and source in diagnosis["summary"] and "otherCauses" not in diagnosis


def test_a_fuse_mount_that_only_the_pod_sees_can_be_aborted(scene):
    for _, node, _, app in scene.samples():
        app.set_pids(7)
        node.process(7, state="D", stack=["request_wait_answer"], kill=True)
        node.set_mounts(("/data", "fuse.s3fs", "s3fs"), pid=7)
    [remedy] = scene.diagnosis()["remedies"]
    assert (remedy["target"], remedy["byHand"]) == ("/data", "echo 1 > /sys/fs/fuse/connections/50/abort")


def test_virtiofs_has_no_connection_to_abort(scene):
    assert "abort" not in on_a_volume(scene, "virtiofs", "share", ["fuse_simple_request"])["nextStep"]


def test_a_csi_volumes_server_on_loopback_is_the_drivers_tunnel(scene):
    diagnosis = on_a_volume(scene, "nfs4", "127.0.0.1:/", ["nfs_wb_all"])
    assert "tunnel" in diagnosis["summary"] and "node plugin" in diagnosis["nextStep"]


def test_the_disk_of_the_kubelets_folder_is_not_the_one_to_unfreeze(scene):
    disk = ["60 1 8:1 / /mnt/data rw - ext4 /dev/sda1 rw\n", "61 1 8:1 /k /var/lib/kubelet rw - ext4 /dev/sda1 rw\n"]
    [remedy] = on_a_volume(scene, "ext4", "/dev/sdf", ["percpu_rwsem_wait"], others=disk)["remedies"]
    assert remedy["target"].endswith("pvc-1/mount")


@pytest.mark.parametrize("stack", [["request_wait_answer"], ["nfs_wb_all"], ["percpu_rwsem_wait"], ["io_schedule"]])
def test_a_wait_whose_mount_is_not_known_has_a_step_with_no_placeholder(scene, stack):
    one_task(scene, state="D", stack=stack, kill=True)
    (scene.folder / "pods.json").unlink()
    assert "does not answer the node" in scene.diagnosis()["nextStep"]


@pytest.mark.parametrize(("killed", "cause"), [((True, True), "StuckInKernel"), ((False, True), "Unknown")])
@pytest.mark.parametrize("state", ["R", "S"])
def test_a_task_that_outlives_sigkill_in_two_samples(scene, state, killed, cause):
    one_task(scene, lambda index: {"kill": killed[index], "switches": index}, state=state)
    assert scene.diagnosis()["cause"] == cause


def test_two_that_trace_each_other_are_not_to_be_killed_again(scene):
    for _, node, _, app in scene.samples():
        app.set_pids(7, 8)
        for pid, other in ((7, 8), (8, 7)):
            node.process(pid, "strace", "t", tracer=other, kill=True)
    diagnosis = scene.diagnosis()
    assert "trace each other" in diagnosis["summary"] and "kill -9" not in diagnosis["nextStep"]


def test_a_frozen_task_in_a_thawed_cgroup(scene):
    one_task(scene, version="v1", state="D", stack=["__refrigerator"], kill=True)
    diagnosis = scene.diagnosis()
    assert diagnosis["cause"] == "Frozen" and "although its cgroup" in diagnosis["summary"]
    assert "otherCauses" not in diagnosis and "echo THAWED" in diagnosis["nextStep"]
