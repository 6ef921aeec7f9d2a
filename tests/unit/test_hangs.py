"""Hung and DeadMount. The sampler reads a real node's recorded files, with their stacks and mount tables, as if live."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import psutil
import pytest

from podthaw.api.record import Condition
from podthaw.api.usage import ConditionBlocker, UsageStatus
from podthaw.bundle import archive, capture
from podthaw.bundle.recording import Recording
from podthaw.explain.running.hang_steps import ADVICE
from podthaw.node import dead_mounts, parse
from podthaw.node.hangs import HangReader
from podthaw.node.threads import pod_of_process
from podthaw.node.tree import LiveTree
from podthaw.usage.status import pod_usage
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.scope import Scope
from podthaw_sidecar.sampler import loop
from tests.support.dump import ago, running, waiting
from tests.support.fake_node import FakeNode, put
from tests.support.in_process import in_process
from tests.support.sampling import uid

RECORDINGS = Path(__file__).parents[1] / "recordings"
OURS = {"Hung", "DeadMount"}
FROZEN_WRITE = {"state": "D", "wchan": "percpu_rwsem_wait", "stack": ["percpu_rwsem_wait", "vfs_write", "ksys_write"]}
RPC_WAIT = {"state": "D", "wchan": "rpc_wait_bit_killable", "stack": ["rpc_wait_bit_killable", "__rpc_execute"]}


class Watched:
    """A node under a sampler, whose clock the test turns."""

    def __init__(self, root, monkeypatch, pod_uid):
        self.root, self.uid, self.now = root, pod_uid, 1000.0
        monkeypatch.setattr(loop, "clock", lambda: self.now)
        monkeypatch.setattr(dead_mounts, "_ANSWER_SECONDS", 5)
        self.sampler = loop.Sampler(str(root))

    def wait(self, seconds, each_step=lambda: None):
        for _ in range(seconds // 5):
            self.now += 5
            each_step()
            self.sampler.tick()
            self.sampler.hangs.step()

    def status(self, pod_uid=None):
        return pod_usage(self.sampler.history(pod_uid or self.uid), None, 0, 15)

    def conditions(self, pod_uid=None):
        return {c.type: c for c in self.status(pod_uid).conditions if c.type in (*OURS, "IOStalled")}

    def unchecked(self):
        return OURS.intersection(self.status().unchecked)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    def recorded(name, pid):
        for path, data in archive.read_files(RECORDINGS / f"{name}.tar.gz").items():
            if (match := re.search(r"(?:^|/)1/((?:proc|sys)/.*)", path)) and isinstance(data, bytes):
                put(tmp_path / match[1], data)
        [procs, *_] = (path for path in tmp_path.rglob("cgroup.procs") if str(pid) in path.read_text().split())
        put(tmp_path / f"proc/{pid}/cgroup", f"0::{procs.parent}\n")
        return Watched(tmp_path, monkeypatch, pod_of_process(LiveTree(str(tmp_path)), pid))

    return recorded


@pytest.mark.parametrize(
    ("name", "pid", "reason", "blocker", "words"),
    [
        ("fsfreeze-v2", 13557, "FrozenFilesystem", "/mnt/disk", "for a frozen filesystem, in percpu_rwsem_wait"),
        ("fsfreeze-v1", 3084, "FrozenFilesystem", "/mnt/disk", "at /data (/dev/mapper/podthaw-test on /mnt/disk)"),
        ("suspended-device-v2", 15402, "SuspendedDevice", "podthaw-test", "the suspended block device podthaw-test"),
        ("nfs-v2", 22119, "NFS", "127.0.0.1", "the volume data at /data (127.0.0.1:/)"),
        ("fuse-v2", 17684, "FUSE", "/mnt/fuse", "for a FUSE server, in request_wait_answer"),
    ],
)
def test_a_recorded_wait_is_hung_once_it_has_lasted_and_clears(recorded, name, pid, reason, blocker, words):
    node = recorded(name, pid)
    node.wait(55)
    assert "Hung" not in node.conditions()
    node.wait(25)
    hung = node.conditions()["Hung"]
    print(hung.message)
    assert hung.reason == reason and words in hung.message and f"(PID {pid})" in hung.message
    assert node.status().blockers == [ConditionBlocker("Hung", blocker)]
    assert [other for other in node.sampler.view.pods if "Hung" in node.conditions(other)] == [
        node.uid
    ] or "nfs" in name
    FakeNode(node.root / "other").process(pid, wchan="hrtimer_nanosleep")
    shutil.copytree(node.root / f"other/proc/{pid}", node.root / f"proc/{pid}", dirs_exist_ok=True)
    node.wait(30)
    assert "Hung" not in node.conditions()


def replayed(name, pod):
    answer = in_process("top", "-A", "--from", RECORDINGS / f"{name}.tar.gz", "-o", "json")
    return next(item["status"] for item in json.loads(answer.out)["items"] if item["metadata"]["name"] == pod)


def test_a_short_recording_shows_a_freeze_and_leaves_a_slow_server_unchecked():
    assert [c["type"] for c in replayed("fsfreeze-v2", "fsfreeze")["conditions"]] == ["Hung"]
    fuse = replayed("fuse-v2", "fuse")
    assert "Hung" in fuse["unchecked"] and "Hung" not in [c["type"] for c in fuse.get("conditions", ())]


def volume_of(number):
    return f"var/lib/kubelet/pods/{uid(number)}/volumes/kubernetes.io~csi/data/mount"


class Scene(Watched):
    """One pod with one process, PID 10."""

    def __init__(self, root, monkeypatch):
        self.node = FakeNode(root)
        self.cgroups = self.add_pod(0, 10)
        self._cpu_seconds = 0
        super().__init__(root, monkeypatch, uid(0))

    def add_pod(self, number, pid):
        pod = self.node.pod(uid(number))
        app = pod.container(f"app{number}")
        app.set_pids(pid)
        self.node.process(pid, wchan="ep_poll")
        self.node.set_mounts(pid=pid)
        return pod, app

    def runs(self):
        self._cpu_seconds += 0.01
        for cgroup in self.cgroups:
            cgroup.set_cpu(self._cpu_seconds)

    def mount(self, kind, source, pids=(10,), options="rw", on_node=True):
        """The volume `data` at /data, of the pods 0, 1, … that have those processes. Calls on it reach a real folder."""
        root, rest = "1 0 254:1 / / rw - ext4 /dev/vda rw\n", f"rw - {kind} {source} {options}\n"
        volumes = ""
        for number, pid in enumerate(pids):
            put(self.root / f"proc/{pid}/mountinfo", f"{root}5 1 0:77 / /data {rest}")
            (self.root / volume_of(number)).mkdir(parents=True, exist_ok=True)
            volumes += f"9 1 0:77 / /{volume_of(number)} {rest}"
        put(self.root / "proc/1/mountinfo", root + (volumes if on_node else ""))

    def fuse_connection(self, waiting=0, max_background=12):
        put(self.root / "sys/fs/fuse/connections/77/waiting", f"{waiting}\n")
        put(self.root / "sys/fs/fuse/connections/77/max_background", f"{max_background}\n")


@pytest.fixture
def scene(tmp_path, monkeypatch):
    return Scene(tmp_path, monkeypatch)


class Server:
    """Stands in for a filesystem that fails or hangs, by a script in front of the real `stat`."""

    def __init__(self, folder):
        self.script, self.log, self.real = folder / "stat", folder / "calls", shutil.which("stat")
        put(self.log, "")
        self.works()

    def _does(self, command):
        put(self.script, f'#!/bin/sh\necho "$$ $*" >> {self.log}\n{command}\n')
        self.script.chmod(0o755)

    def works(self):
        self._does(f'exec {self.real} "$@"')

    def hangs(self):
        self._does("exec sleep 60")

    def fails(self, number):
        """For each path that does not exist."""
        reworded = f"sed 's,No such file or directory,{os.strerror(number)},' >&2"
        self._does(f'{{ {self.real} "$@" 2>&1 >&3 | {reworded}; }} 3>&1')

    @property
    def calls(self):
        return self.log.read_text().splitlines()


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    server = Server(folder)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return server


def test_one_hung_thread_among_many_is_found_within_the_budget_and_replaces_io_stalled(scene):
    scene.mount("ext4", "/dev/sdb")
    for tid in range(11, 261):
        scene.node.process(10, tid=tid, wchan="futex_wait_queue")
    scene.wait(20)
    assert not scene.conditions() and not scene.unchecked()
    scene.node.process(10, "flusher", tid=200, **FROZEN_WRITE)
    scene.runs()
    scene.wait(150, lambda: scene.cgroups[0].set_stall("io", scene.now))
    [hung] = scene.conditions().values()
    assert hung.message.startswith("Thread 200 (flusher) of app (PID 10) in container")


@pytest.mark.parametrize("is_suspect", [False, True])
def test_a_large_pod_is_swept_a_part_at_a_time_unless_it_is_under_suspicion(scene, monkeypatch, is_suspect):
    for tid in range(11, 111):
        scene.node.process(10, tid=tid, wchan="futex_wait_queue")
    scene.wait(30)
    reads, read = [], LiveTree.read
    monkeypatch.setattr(LiveTree, "read", lambda tree, path, whole=False: reads.append(path) or read(tree, path, whole))
    if is_suspect:
        scene.sampler.hangs.suspect(scene.uid)
    scene.wait(30, scene.runs)
    assert sum(path.endswith("/wchan") for path in reads) == (101 + 20 if is_suspect else 20 + 20)


def test_a_pod_that_has_not_run_costs_no_read(scene, monkeypatch):
    scene.wait(30)
    reads, read = [], LiveTree.read
    monkeypatch.setattr(scene.sampler.hangs._tree, "read", lambda path, whole=False: reads.append(path) or read(scene.sampler.tree, path))  # fmt: skip
    scene.wait(15)
    assert reads == ["proc/1/mountinfo"]


def test_the_open_file_tells_which_of_two_volumes_it_is(scene):
    volumes = [("/data", "ext4", "/dev/sdb"), ("/logs", "ext4", "/dev/sdc")]
    scene.node.set_mounts(*volumes, pid=10)
    scene.node.set_mounts(*((f"/mnt{path}", kind, source) for path, kind, source in volumes))
    scene.node.process(10, **FROZEN_WRITE)
    put(scene.root / "proc/10/task/10/syscall", "1 0x1a 0x55d0 0x1 0x0 0x0 0x0 0x7ffc 0x4411\n")
    (scene.root / "proc/10/fd").mkdir()
    (scene.root / "proc/10/fd/26").symlink_to("/logs/secret-name.log")
    scene.wait(80)
    assert scene.status().blockers == [ConditionBlocker("Hung", "/mnt/logs")]
    assert "secret-name" not in scene.conditions()["Hung"].message


@pytest.mark.parametrize("wait", [{"state": "D", "wchan": "jbd2_log_wait_commit"}, RPC_WAIT])
def test_a_thread_that_makes_progress_is_not_hung(scene, server, wait):
    scene.mount("nfs4", "files:/export")
    scene.wait(150, lambda: (scene.runs(), scene.node.process(10, switches=int(scene.now), **wait)))
    assert not scene.conditions() and not scene.unchecked()
    assert len(server.calls) == 3


@pytest.mark.parametrize(
    ("state", "stack"),
    [
        ("D", ["kernel_clone", "__do_sys_vfork"]),
        ("D", ["__refrigerator", "get_signal"]),
        ("D", ["mem_cgroup_handle_over_high"]),
        ("S", ["fuse_dev_do_read", "fuse_dev_read"]),
        ("S", ["request_wait_answer", "fuse_simple_request", "fuse_setlk", "fuse_file_flock", "__do_sys_flock"]),
        ("S", ["nfs4_proc_lock", "do_setlk", "nfs_lock", "fcntl_setlk"]),
    ],
)
def test_a_wait_that_is_no_fault_is_not_hung(scene, state, stack):
    scene.node.process(10, state=state, wchan=stack[0], stack=stack)
    scene.wait(90)
    assert not scene.conditions() and not scene.unchecked()


def test_threads_that_wait_for_a_file_lock_do_not_hide_one_that_hangs(scene):
    for tid in range(11, 23):
        scene.node.process(10, tid=tid, wchan="nfs4_proc_lock", stack=["nfs4_proc_lock", "fcntl_setlk"])
    scene.wait(20)
    scene.node.process(10, "flusher", tid=30, **FROZEN_WRITE)
    scene.runs()
    scene.wait(240)
    assert scene.conditions()["Hung"].message.startswith("Thread 30 (flusher)")


def test_an_interruptible_wait_names_the_stopped_fuse_server(scene):
    scene.mount("fuse.s3fs", "s3fs")
    scene.fuse_connection(waiting=2)
    scene.node.process(10, wchan="request_wait_answer", stack=["request_wait_answer", "fuse_simple_request"])
    scene.node.process(50, "s3fs", "T")
    (scene.root / "proc/50/fd").mkdir()
    (scene.root / "proc/50/fd/3").symlink_to("/dev/fuse")
    scene.wait(80)
    message = scene.conditions()["Hung"].message
    assert "The server, s3fs (PID 50), is stopped by a signal and has left 2 requests unanswered." in message


def test_a_stack_that_cannot_be_read_costs_one_thread_and_the_hang_is_still_told(scene, monkeypatch):
    monkeypatch.setattr("podthaw.node.hang_details._DETAILS_SECONDS", 0.1)
    scene.node.process(10, state="D", wchan="odd_driver_wait")
    with scene.node.hanging("proc/10/task/10/stack"):
        scene.wait(120)
        assert scene.conditions()["Hung"].reason == "UnknownWait"
        assert scene.sampler.hangs._reader._details._pool.workers == 1


def test_a_watch_that_has_stopped_leaves_both_unchecked(scene, monkeypatch):
    scene.wait(70)
    assert not scene.unchecked()
    monkeypatch.setattr(scene.sampler.hangs, "step", lambda: None)
    scene.wait(190)
    assert scene.unchecked() == OURS


def test_a_silent_server_makes_a_retrying_thread_hung_and_no_call_to_it_stays(scene, server, monkeypatch):
    monkeypatch.setattr(dead_mounts, "_CALL_SECONDS", 0.2)
    scene.add_pod(1, 20)
    scene.mount("nfs4", "files:/export", pids=(10, 20))
    server.hangs()
    scene.wait(40, lambda: (scene.runs(), scene.node.process(10, switches=int(scene.now), **RPC_WAIT)))
    assert not scene.conditions() and scene.unchecked() == {"DeadMount"}
    scene.wait(60, lambda: (scene.runs(), scene.node.process(10, switches=int(scene.now), **RPC_WAIT)))
    assert all(call.count("/volumes/") == 1 for call in server.calls)
    pids = {int(call.split()[0]) for call in server.calls}
    assert pids and not [one for one in psutil.process_iter() if one.pid in pids and one.status() != "zombie"]
    assert {kind: c.reason for kind, c in scene.conditions().items()} == {"Hung": "NFS", "DeadMount": "Unanswered"}
    [other] = scene.conditions(uid(1)).values()
    assert other.reason == "Unanswered" and uid(0) not in other.message
    server.works()
    monkeypatch.setattr(dead_mounts, "_CALL_SECONDS", 10)
    scene.wait(80)
    assert not scene.conditions(uid(1))


def lose(scene, server, error, number=0):
    (scene.root / volume_of(number)).rmdir()
    server.fails(error)


def test_a_stale_handle(scene, server):
    scene.mount("nfs4", "files:/export")
    lose(scene, server, errno.ESTALE)
    scene.wait(20)
    dead = scene.conditions()["DeadMount"]
    assert dead.message.startswith("The volume data at /data (files:/export) is no longer known to its server")
    assert "restart does not help" in dead.message
    (scene.root / volume_of(0)).mkdir()
    scene.wait(80)
    assert not scene.conditions()


def test_a_handle_is_found_stale_after_its_folder_was_deleted(scene, server):
    scene.mount("nfs4", "files:/export")
    scene.wait(20)
    for table in (scene.root / "proc/10/mountinfo", scene.root / "proc/1/mountinfo"):
        put(table, table.read_text().replace("0:77 / ", "0:77 /gone//deleted "))
    lose(scene, server, errno.ESTALE)
    scene.wait(70)
    assert scene.conditions()["DeadMount"].reason == "StaleHandle"


def captured(scene):
    """The pod's status from two samples of the scene, replayed."""
    samples, reader = [], HangReader(is_thorough=True)
    for uptime in (1000, 1012):
        put(scene.root / "proc/uptime", f"{uptime}.00 0.00\n")
        samples.append(capture.keep_what_is_read(LiveTree(str(scene.root)), False, reader))
    [usage] = Replay(Recording(samples), Scope(None, all_namespaces=True)).usages()
    return usage.status


def test_a_capture_holds_what_a_replay_needs_for_both_conditions(scene, server):
    scene.mount("nfs4", "files:/export")
    scene.node.process(10, **RPC_WAIT)
    lose(scene, server, errno.ESTALE)
    assert [(c.type, c.reason) for c in captured(scene).conditions] == [("Hung", "NFS"), ("DeadMount", "StaleHandle")]


def test_a_capture_asks_a_healthy_server_once_and_its_replay_counts_that_answer(scene, server):
    scene.mount("nfs4", "files:/export")
    assert "DeadMount" not in captured(scene).unchecked and len(server.calls) == 1


def test_a_recording_does_not_call_a_disk_checked_whose_options_it_left_out(scene):
    scene.mount("ext4", "/dev/sdb", options="rw,emergency_ro")
    assert "DeadMount" in captured(scene).unchecked


def test_a_mount_table_that_hangs_does_not_hang_a_capture(scene, monkeypatch):
    monkeypatch.setattr(capture, "_READ_SECONDS", 0.2)
    with scene.node.hanging("proc/1/mountinfo"):
        assert "DeadMount" in captured(scene).unchecked


def test_no_call_takes_a_path_that_the_pod_controls(scene, server):
    scene.mount("nfs4", "files:/export", on_node=False)
    scene.wait(70)
    assert not server.calls and scene.unchecked() == {"DeadMount"}
    scene.mount("nfs4", "files:/export")
    scene.wait(80)
    assert {call.split()[-1] for call in server.calls} == {str(scene.root / volume_of(0))} and not scene.unchecked()


@pytest.mark.parametrize(("kind", "is_checked"), [("ext4", True), ("cifs", False), ("ceph", False), ("lustre", False)])
def test_a_filesystem_whose_waits_cannot_be_killed_gets_no_call(scene, server, kind, is_checked):
    scene.mount(kind, "somewhere")
    scene.wait(70)
    assert not server.calls and not scene.conditions() and bool(scene.unchecked()) != is_checked


def test_one_call_tells_which_of_two_xfs_volumes_was_shut_down(scene, server):
    scene.add_pod(1, 20)
    scene.mount("xfs", "/dev/sdb", pids=(10, 20))
    for table in (scene.root / "proc/20/mountinfo", scene.root / "proc/1/mountinfo"):
        put(table, " 0:78 ".join(table.read_text().rsplit(" 0:77 ", 1)))
    lose(scene, server, errno.EIO, number=1)
    scene.wait(20)
    assert server.calls[0].count("/volumes/") == 2 and not scene.conditions() and not scene.unchecked()
    assert scene.conditions(uid(1))["DeadMount"].reason == "ShutDown"


def test_a_password_in_a_mounts_source_is_masked(scene):
    scene.mount("fuse", "curlftpfs#ftp://me:hunter2@files/")
    scene.fuse_connection(max_background=4294967295)
    scene.wait(20)
    assert "(curlftpfs#ftp://***@files/)" in scene.conditions()["DeadMount"].message


def test_a_suspended_device_that_the_pod_does_not_use_is_neither_blamed_nor_named(scene):
    scene.mount("ext4", "/dev/sdb")
    for name, text in (("dm/name", "vg-payroll"), ("dm/suspended", "1"), ("dev", "253:4")):
        put(scene.root / f"sys/devices/virtual/block/dm-4/{name}", f"{text}\n")
    scene.node.process(10, state="D", wchan="jbd2_log_wait_commit")
    scene.wait(80)
    hung = scene.conditions()["Hung"]
    assert hung.reason == "BlockDevice" and "payroll" not in hung.message


@pytest.mark.parametrize(
    ("on_node", "words"), [(True, "restart does not help"), (False, "restarting the container helps")]
)
def test_a_fuse_mount_without_its_server_is_dead_and_gets_no_request(scene, server, on_node, words):
    scene.mount("fuse.s3fs", "s3fs", on_node=on_node)
    scene.wait(20)
    assert scene.unchecked() == {"DeadMount"}  # fusectl is not mounted
    scene.fuse_connection()
    scene.wait(80)
    assert not scene.conditions() and not scene.unchecked()
    scene.fuse_connection(max_background=4294967295)
    scene.wait(30)
    message = scene.conditions()["DeadMount"].message
    assert "Transport endpoint is not connected" in message and words in message and not server.calls


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("rw", "ro", "ReadOnly"),
        ("rw", "rw,emergency_ro", "ReadOnly"),
        ("rw", "rw,shutdown", "ShutDown"),
        ("ro", "ro", None),
    ],
)
def test_a_filesystem_after_errors(scene, before, after, reason):
    scene.mount("ext4", "/dev/sdb", options=before)
    scene.wait(20)
    scene.mount("ext4", "/dev/sdb", options=after)
    scene.wait(30)
    assert [c.reason for c in scene.conditions().values()] == ([reason] if reason else [])


@pytest.mark.parametrize(
    ("options", "function", "error_after", "is_dead"),
    [
        ("rw,errors=remount-ro", "trigger_test_error", 50, True),
        ("rw", "ext4_journal_check_start", 50, True),
        ("rw", "ext4_lookup", 50, False),
        ("rw,errors=remount-ro", "trigger_test_error", -50, False),
    ],
)
def test_an_ext4_that_still_says_rw_after_errors(scene, options, function, error_after, is_dead):
    scene.mount("ext4", "/dev/sdb", options=options)
    scene.node.process(900, "jbd2/sdb-8", start=100)
    device = next(line for line in (scene.root / "proc/1/mountinfo").read_text().splitlines() if "/dev/sdb" in line)
    put(scene.root / f"sys/dev/block/{device.split()[2]}/uevent", "DEVNAME=sdb\n")
    error_at = parse.boot_time((scene.root / "proc/stat").read_bytes()) + 100 + error_after
    files = {"errors_count": 1, "last_error_func": function, "last_error_time": error_at, "journal_task": 900}
    for name, value in files.items():
        put(scene.root / f"sys/fs/ext4/sdb/{name}", f"{value}\n")
    scene.wait(30)
    assert [c.reason for c in scene.conditions().values()] == (["ReadOnly"] if is_dead else [])


def test_a_pod_that_mounts_the_nodes_root_is_not_blamed_for_the_mounts_in_it(scene, server):
    scene.node.set_mounts(("/host", "tmpfs", "tmpfs"), ("/host/mnt/nfs", "nfs4", "files:/export"), pid=10)
    scene.wait(70)
    assert not server.calls and not scene.conditions() and not scene.unchecked()


def test_a_hung_mount_program_is_told_of_the_pod_that_has_no_container(scene):
    scene.node.pod(uid(1))
    scene.node.pod(uid(2))
    target = f"/var/lib/kubelet/pods/{uid(1)}/volumes/kubernetes.io~nfs/data"
    scene.node.process(60, "mount", start=1000, wchan="do_wait")
    scene.node.process(61, "mount.nfs", ppid=60, start=1000, **RPC_WAIT)
    for pid in (60, 61):
        put(
            scene.root / f"proc/{pid}/cmdline", f"mount\0s3://key\x0010.0.0.5:/export\0{target}\0-o\0password=hunter2\0"
        )
    scene.wait(45)
    hung = scene.conditions(uid(1))["Hung"]
    assert hung.message.startswith(
        "The pod cannot start: mount.nfs (PID 61) has been mounting the volume data from 10.0.0.5 for 35 seconds or more, and "
        "waits in rpc_wait_bit_killable."
    )
    assert not scene.conditions(uid(2)) and not scene.conditions()
    for pid in (60, 61):
        shutil.rmtree(scene.root / f"proc/{pid}")
    scene.wait(80)
    assert not scene.conditions(uid(1))


def test_a_kubelet_that_hangs_on_the_volume_of_a_pod_with_no_container(scene):
    scene.node.pod(uid(1))
    scene.node.daemon(5, "kubelet", "system.slice/kubelet.service")
    scene.node.process(5, "kubelet", tid=6, **RPC_WAIT)
    scene.node.set_mounts((f"/var/lib/kubelet/pods/{uid(1)}/volumes/kubernetes.io~nfs/data", "nfs4", "files:/export"))
    scene.wait(70)
    assert "probably for the volume data from files" in scene.conditions(uid(1))["Hung"].message


def test_the_runtimes_init_that_hangs_on_a_mount_names_no_other_pods_volume(scene):
    own, other = (f"/var/lib/kubelet/pods/{uid(n)}/volumes/kubernetes.io~nfs/data" for n in (0, 1))
    for pid in (1, 10):
        scene.node.set_mounts((own, "nfs4", "files:/export"), (other, "nfs4", "private:/export"), pid=pid)
    scene.node.process(10, "runc:[2:INIT]", **RPC_WAIT)
    scene.wait(80)
    message = scene.conditions()["Hung"].message
    assert "cannot start: the runtime's runc:[2:INIT] (PID 10)" in message
    assert "the volume data (files:/export)" in message and "private" not in message


@pytest.fixture
def publish(monkeypatch):
    statuses = {}
    monkeypatch.setattr(Replay, "flagged", lambda _: statuses)

    def publish(pod, kind, reason, blocker):
        status = statuses.setdefault(pod["metadata"]["uid"], UsageStatus())
        status.conditions.append(Condition(kind, "True", reason, f"It is so. {ADVICE[reason].brief}", ago(90)))
        status.blockers.append(ConditionBlocker(kind, blocker))

    return publish


def test_why_puts_a_hang_before_the_probe_that_it_fails(dump, publish):
    pod = dump.pod(state=running(600), container={"readinessProbe": {"httpGet": {"port": 80}}})
    dump.event(pod, "Unhealthy", "Readiness probe failed: context deadline exceeded", count=5)
    publish(pod, "Hung", "FrozenFilesystem", "/mnt/my disk")
    finding = dump.finding("-n", "shop")
    assert (finding["cause"], finding["summary"]) == ("Hung", "It is so.")
    assert "-- fsfreeze -u '/mnt/my disk'`" in finding["nextStep"]


def test_why_tells_all_pods_of_one_dead_server_once(dump, publish):
    idle, busy = dump.pod("idle"), dump.pod("busy")
    publish(idle, "DeadMount", "Unanswered", "files")
    publish(busy, "Hung", "NFS", "files")
    publish(busy, "DeadMount", "Unanswered", "files")
    publish(dump.pod("new", waiting("ContainerCreating"), age=40), "Hung", "MountFromServer", "files")
    finding = dump.finding("-n", "shop")
    assert finding["cause"] == "Hung"
    assert {found["name"] for found in (finding["subject"], *finding["affects"])} >= {"idle", "busy", "new"}


@pytest.mark.parametrize(
    ("kind", "reason", "annotation", "is_offered"),
    [
        ("Hung", "FrozenFilesystem", None, True),
        ("Hung", "SuspendedDevice", None, True),
        ("Frozen", "FUSE", None, True),
        ("Hung", "FUSE", None, False),
        ("Hung", "FrozenFilesystem", "podthaw.dev/remediation", False),
        ("Frozen", "FUSE", "kubernetes.io/config.mirror", False),
    ],
)
def test_a_step_offers_a_release_only_where_it_can_work(dump, publish, kind, reason, annotation, is_offered):
    pod = dump.pod("db", state=running(600))
    pod["metadata"]["annotations"] = {annotation: "x"} if annotation else {}
    publish(pod, kind, reason, "/mnt/data")
    step = dump.finding("-n", "shop")["nextStep"]
    assert ("`kubectl podthaw release db -n shop`" in step, "may be in progress" in step) == (is_offered, is_offered)
