"""Replays the sick nodes that tests/node recorded.

kubelet-dead, containerd-hung and plugins-stopped are captures, whose facts go through the analyzers. The others hold the
Node, its pods and the NodeUsage that the sidecar wrote.
"""

import json
from pathlib import Path

import pytest

from tests.support.in_process import in_process

FOLDER = Path(__file__).parents[1] / "recordings/sick-nodes"
NODE = "node/node1"
# The recording, what is asked about, the cause, and words of its summary and its next step.
CASES = [
    (
        "kubelet-dead",
        NODE,
        "KubeletUnhealthy",
        "The kubelet is not running. It was stopped through",
        "release node/node1",
    ),
    ("kubelet-dead", "bystander", "KubeletUnhealthy", "1 pod waits to stop", "systemctl restart kubelet.service"),
    ("kubelet-loop", NODE, "KubeletUnhealthy", "unknown flag: --go-faster", "Another restart will not help"),
    ("containerd-hung", NODE, "RuntimeUnhealthy", "a pipe or socket that nobody reads", "release node/node1"),
    ("containerd-stopped", NODE, "RuntimeUnhealthy", "is stopped by a signal", "--action ResumeProcess"),
    ("disk-inodes", NODE, "DiskFilling", "/log has 33Mi in the log of container app", "log less"),
    ("disk-inodes", "inodes", "InodesFilling", "The pod inodes is the one that causes", "empties its emptyDir"),
    ("disk-deleted", NODE, "DiskFilling", "deleted file /tmp/spool", "Make the process close the file"),
    ("disk-deleted", "log", "DiskFilling", "That concerns the pod log.", "/deleted"),
    ("disk-evicted", NODE, "DiskFilling", "/empty-dir had 68Mi in the emptyDir data", "The files are gone"),
    ("disk-evicted", "empty-dir", "EvictedForOwnUse", "The heaviest user was this pod itself (68Mi", "write less"),
    ("kernel-reports", NODE, "DiskFailing", "/data, returns I/O errors", "Restarting a pod does not mend it"),
    ("kernel-reports", "scanner", "NeighborTableFull", "holds 95 of the 100 entries", "scans its network"),
    ("kernel-reports", "writer", "TasksHung", "the suspended block device podthaw-test", "how to release it"),
    ("conntrack-full", NODE, "NearInotifyLimit", "/instances, with 70", "max_user_instances=280"),
    ("conntrack-full", "flows", "NearConntrackLimit", "97% of them come from", "keep-alive"),
    ("addresses-leaked", "waiting", "PodAddressesLeaked", "248 of the 253", "Release them on the node"),
    ("low-memory", NODE, "LowMemory", "/hog, with 3015Mi and no request", "Set a memory limit"),
    ("plugins-stopped", "db", "VolumeUnmount", "(PID 6176) is stopped by a signal", "kill -CONT 6176"),
    ("plugins-stopped", "files", "VolumeUnmount", "files lie in its mount point", "Move them away"),
]


def run(command, name, *arguments, status=0):
    return in_process(command, "--from", FOLDER / f"{name}.tar.gz", *arguments, status=status)


@pytest.mark.parametrize(("name", "subject", "cause", "summary", "step"), CASES)
def test_the_first_finding_says_what_is_wrong_and_what_to_do(name, subject, cause, summary, step):
    first = json.loads(run("why", name, subject, "-o", "json").out)["findings"][0]
    assert first["cause"] == cause and summary in first["summary"] and step in first["nextStep"], first


def test_a_capture_does_not_say_that_the_fault_began_with_it():
    assert run("why", "containerd-hung", NODE).out.splitlines()[0] == "node/node1: RuntimeUnhealthy"


def test_saved_nodeusages_count_as_evidence():
    assert "no evidence from any node" not in run("why", "kubelet-loop", NODE).err


def test_a_pod_that_is_stuck_for_a_dead_kubelet_is_not_laid_to_the_runtime():
    [item] = json.loads(run("why", "kubelet-dead", "bystander", "-o", "json").out)["items"]
    diagnosis = item["status"]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == ("NodeUnreachable", "Unsafe")
    assert diagnosis["summary"].endswith("has no kubelet process.")


def test_a_pod_is_not_safe_to_force_while_the_kubelets_second_try_to_stop_it_hangs():
    """The capture lacks the CNI plugin's call, so only the timeout of the first try tells."""
    [item] = json.loads(run("why", "plugins-stopped", "network", "-o", "json").out)["items"]
    diagnosis = item["status"]["diagnosis"]
    assert (diagnosis["cause"], diagnosis["forceDelete"], diagnosis.get("remedies")) == (
        "NetworkTeardown",
        "Unsafe",
        None,
    )


def test_check_passes_a_forecast_and_fails_the_disk_pressure_that_follows():
    assert "node/node1 (DiskFilling)" in run("check", "disk-deleted", "-A").err
    items = json.loads(run("check", "disk-evicted", "-A", "-o", "json", status=1).out)["items"]
    assert ("DiskFilling", NODE) in [(item["problem"], item["pod"]) for item in items]
