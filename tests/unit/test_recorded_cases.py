"""Replays what tests/node recorded on a real kubelet and kernel."""

import json
from pathlib import Path

import pytest

from podthaw.api.record import to_json
from podthaw.bundle import archive
from podthaw.bundle.capture import survey
from podthaw.bundle.recording import unpack_recording
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.scope import Scope
from tests.support.coherence import assert_coherent
from tests.support.in_process import in_process

FOLDER = Path(__file__).parents[1] / "recordings"
# The recording, its pod, the cause, words of the summary, and whether force deletion is safe.
CASES = [
    ("frozen-v1", "frozen", "Frozen", "is frozen", "Unsafe"),
    ("frozen-child-v1", "nested", "Frozen", "/outer is frozen", "Unsafe"),
    ("kubelet-mounts-v2", "own-mounts", "VolumeUnmount", "empty-dir/data", "Unsafe"),
    ("runtime-stopped-v2", "app", "RuntimeDown", "containerd, is not running", "Unsafe"),
    ("runtime-hung-v2", "app", "RuntimeDown", "is stopped by a signal", "Unsafe"),
    ("runtime-frozen-v2", "app", "RuntimeDown", "did not answer", "Unsafe"),
    ("cni-fails-v2", "network", "NetworkTeardown", "connection is unauthorized", "Unsafe"),
    ("webhook-v2", "guarded", "AdmissionBlocked", "guard.example.com", "Refused"),
    ("held-volume-v2", "volume", "VolumeUnmount", "of podthaw-test-holder.service", "Unsafe"),
    ("overloaded-v2", "slow-0", "NodeOverloaded", "short of CPU", "Unknown"),
    ("csi-gone-v2", "db", "VolumeUnmount", "disk.podthaw.test is not running", "Unsafe"),
    ("csi-fails-v2", "db", "VolumeUnmount", "quota of logouts exceeded", "Unsafe"),
    ("lost-vol-data-v2", "db", "KubeletStuck", "vol_data.json", "Unsafe"),
    ("nfs-unmount-v2", "nfs", "VolumeUnmount", "its server 127.0.0.1 does not answer", "Unsafe"),
    ("nfs-unmount-starved-v2", "nfs", "VolumeUnmount", "is still being unmounted", "Unsafe"),
    ("dra-gone-v2", "trainer", "DeviceUnprepare", "driver gpu.podthaw.test is not running", "Unsafe"),
    ("waits-for-volume-v2", "db", "NeverStarted", "waited for a volume", "Unknown"),
    ("last-thread-v2", "linger", "BlockedIO", "A FUSE server (Hung on /mnt/fuse)", "Unsafe"),
    ("fuse-shared-v2", "a", "BlockedIO", "A FUSE server (Hung on /mnt/fuse)", "Unsafe"),
    (
        "nfs-still-mounted-v2",
        "nfs",
        "VolumeUnmount",
        "is still mounted: its server 127.0.0.1 does not answer",
        "Unsafe",
    ),
    ("suspended-and-frozen-v2", "suspended", "BlockedIO", "suspended block device podthaw-test", "Unsafe"),
    ("starved-v2", "starved", "Starved", "CPU quota", "Unsafe"),
    ("core-dump-v2", "dumping", "CoreDump", "SIGKILL has not ended it", "Unsafe"),
    *(
        (f"{name}-{version}", *expected)
        for version in ("v1", "v2")
        for name, *expected in (
            ("freezing", "freezing", "Freezing", "held up by workloads", "Unsafe"),
            (
                "fsfreeze",
                "fsfreeze",
                "BlockedIO",
                "A frozen filesystem (/dev/mapper/podthaw-test on /mnt/disk)",
                "Unsafe",
            ),
            ("suspended-device", "suspended", "BlockedIO", "suspended block device podthaw-test", "Unsafe"),
            ("fuse", "fuse", "BlockedIO", "A FUSE server (Hung on /mnt/fuse)", "Unsafe"),
            ("nfs", "nfs-b", "BlockedIO", "An NFS server (127.0.0.1:/", "Unsafe"),
            ("traced", "traced", "Traced", "The tracer workloads", "Unsafe"),
            ("prestop", "prestop", "HookRunning", "preStop hook of container app", "Unsafe"),
            ("poststart", "poststart", "HookRunning", "postStart hook of container app", "Unsafe"),
            ("stopped-shim", "shim", "NotKilled", "is stopped", "Unsafe"),
            ("killed-under-stopped-shim", "shim", "Unreaped", "containerd-shim", "Unsafe"),
            ("busy-volume", "volume", "VolumeUnmount", "empty-dir/data", "Unsafe"),
            ("finalizer", "finalizer", "Finalizer", "example.com/backup", "Safe"),
            ("stopped-kubelet", "slow", "NodeUnreachable", "node1 is not Ready", "Unsafe"),
        )
    ),
]


def replay(command, name, *arguments):
    return json.loads(in_process(command, "--from", FOLDER / f"{name}.tar.gz", *arguments, "-o", "json").out)["items"]


IN_GRACE = ("prestop-v1", "prestop-v2")
OVERDUE = [case for case in CASES if case[0] not in IN_GRACE]


@pytest.mark.parametrize("name", IN_GRACE)
def test_a_hook_within_the_grace_period_is_named_and_not_stuck(name):
    answer = json.loads(in_process("why", "prestop", "--from", FOLDER / f"{name}.tar.gz", "-o", "json").out)
    assert not answer["items"] and [finding["cause"] for finding in answer["findings"]] == ["PreStopHook"]


@pytest.mark.parametrize(("name", "pod", "cause", "words", "verdict"), OVERDUE, ids=[case[0] for case in OVERDUE])
def test_diagnosis(name, pod, cause, words, verdict):
    [item] = replay("why", name, pod)
    diagnosis = item["status"]["diagnosis"]
    assert_coherent(item["status"])
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == (cause, verdict) and words in diagnosis["summary"]
    assert not [other for other in replay("why", name) if other["spec"].get("namespace") == "podthaw-system"]


@pytest.mark.parametrize(
    ("name", "pod", "action", "affects", "by_hand"),
    [
        ("fuse-shared-v2", "a", "AbortFuse", ["b", "web"], "echo 1 > /sys/fs/fuse/connections/"),
        (
            "fuse-v2",
            "fuse",
            "AbortFuse",
            None,
            "echo 1 > /sys/fs/fuse/connections/115/abort",
        ),  # nobody was searched for
        ("suspended-and-frozen-v2", "suspended", "ResumeDevice", [], "dmsetup resume podthaw-test"),
        ("nfs-unmount-v2", "nfs", "Unmount", [], "kill -9 7208"),
        ("poststart-v1", "poststart", "KillHook", [], "kill -9 "),
    ],
)
def test_the_first_remedy_and_whom_it_reaches(name, pod, action, affects, by_hand):
    diagnosis = replay("why", name, pod)[0]["status"]["diagnosis"]
    remedy = diagnosis["remedies"][0]
    reached = None if remedy.get("affectsUnknown") else [other.partition("/")[2] for other in remedy.get("affects", ())]
    assert (remedy["action"], reached) == (action, affects) and f"--action {action}`" in diagnosis["nextStep"]
    assert f"By hand:      {by_hand}" in in_process("why", "--from", FOLDER / f"{name}.tar.gz", pod).out


def test_nothing_is_unmounted_while_the_search_for_holders_is_unfinished():
    diagnosis = replay("why", "nfs-still-mounted-v2", "nfs")[0]["status"]["diagnosis"]
    assert "could hold a mount" in diagnosis["unasked"][0] and "remedies" not in diagnosis


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_orphan(version):
    assert [item["status"]["phase"] for item in replay("why", f"stopped-kubelet-{version}")].count("Orphaned") == 1


def test_the_sandbox_is_not_an_idle_pods_top_process():
    assert replay("top", "nfs-v1", "nfs-a")[0]["status"]["processes"][0]["command"] == "workloads"


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_pinned_thread(version):
    [item] = replay("top", f"pinned-thread-{version}", "burn")
    process = item["status"]["processes"][0]
    assert (process["hottestThread"]["name"], len(process["threadList"])) == ("queue", 50)
    assert item["status"]["cpu"]["millicores"] == pytest.approx(600, rel=0.1)


def test_io_through_a_volume_on_a_loop_device_counts_once():
    recording = unpack_recording(archive.read_files(FOLDER / "fsfreeze-v2.tar.gz"), "")
    assert max(sample.pod.write_bytes for _, sample, _ in survey(recording.samples[-1])) == 19456


def test_a_killed_init_of_a_nested_pid_namespace_is_not_the_kubelets_kill():
    recorded = Replay.of_file(FOLDER / "nested-pid-namespace-v1.tar.gz", Scope(pod="nest"))
    uid = recorded.pods()[0].cgroup_uid
    evidence = to_json(recorded.evidence([uid])[uid])  # in its grace period it has no StuckPod to show that
    assert [task["command"] for task in evidence["tasks"] if task["killPending"]] == ["nested"]
    assert "killDelivered" not in evidence


@pytest.mark.parametrize(
    ("name", "pod", "words"),
    [
        ("full-shm-v2", "shm", "The tmpfs /dev/shm holds 64Mi of 64Mi"),
        ("memory-high-v2", "high", "against a memory.high of 24Mi"),
        ("descriptors-v2", "files", "has 256 of its 256 file descriptors open"),
        ("host-process-v2", "node/node1", "of it in spinner"),
    ],
)
def test_what_is_wrong_with_a_running_pod_or_its_node(name, pod, words):
    assert words in in_process("describe", "--from", FOLDER / f"{name}.tar.gz", pod).out
