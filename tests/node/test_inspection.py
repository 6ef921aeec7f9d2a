import json
from xml.etree import ElementTree

import pytest

from tests.support.kube import dig, until

WORK = "/test/workloads"


def inspect(node, name, *options):
    status = json.loads(node.kube.cli("inspect", "-n", node.namespace, name, "-o", "json", *options).stdout)["status"]
    print(status["verdict"], dig(status, "profile.note") or "")
    return status


def assert_perf_was_used(node, status):
    """The image brings perf and the sidecar is privileged, so only the kernel can be lacking."""
    if node.sh("test -e /proc/sys/kernel/perf_event_paranoid || echo absent") == "absent":
        assert status["verdict"].startswith("cannot tell")
        pytest.skip("the node's kernel is built without perf events")
    assert status["profile"]["source"] == "perf", dig(status, "profile.note")


def test_one_spinning_thread_among_fifty(node, tmp_path):
    node.start("spin", [WORK, "threads", "50", "1000"])
    status = inspect(node, "spin", "--flamegraph", tmp_path / "out.svg")
    threads = status["usage"]["processes"][0]["threadList"]
    assert (
        len(threads) == 50 and threads[0]["name"] == "queue" and not any(thread["millicores"] for thread in threads[1:])
    )
    assert_perf_was_used(node, status)
    assert status["verdict"].startswith("spinning in user code in `queue_poll`")
    assert "queue_poll" in "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())


def test_a_spinning_child(node):
    node.start("family", [WORK, "child"])
    status = inspect(node, "family")
    assert status["usage"]["processes"][0]["command"] == "spinner"
    assert_perf_was_used(node, status)
    assert status["activity"] == "Spinning"


def test_an_ioctl_polling_loop(node):
    node.start("poller", [WORK, "ioctl"])
    status = inspect(node, "poller")
    assert_perf_was_used(node, status)
    calls = {call["name"]: call["count"] for call in status["profile"]["syscalls"]}
    assert status["verdict"] == f"polling: {calls['ioctl']:,} ioctl calls for {calls['clock_nanosleep']:,} sleeps"
    assert calls["ioctl"] == pytest.approx(5000 * calls["clock_nanosleep"], abs=10000)


def test_a_shell_that_forks_for_ever(node):
    node.start("forker", "while :; do /bin/true; done")
    assert inspect(node, "forker")["verdict"].startswith("forking: short-lived children of sh")


def test_a_frozen_pod_is_flagged_inspected_and_left_alone(node, kube):
    pod = node.start("paused", [WORK, "spin"])
    node.freeze(node.cgroup(pod))
    until(lambda: dig(kube.usage(pod), "conditions.0.type") == "Frozen", 90)
    assert inspect(node, "paused")["activity"] == "Frozen"
    assert kube.record(pod) is None and len(node.pids(pod)) == 1
    assert dig(kube.usage(pod), "conditions.0.type") == "Frozen"


def test_a_pod_that_waits_on_disk(lab):
    pod = lab.start("writer", [WORK, "write", "/data/file"], volume=lab.block_device())
    lab.sh("dmsetup suspend --nolockfs --noflush podthaw-test", "dmsetup resume podthaw-test")
    lab.await_blocked(lab.pids(pod)[0], "fsync")
    assert inspect(lab, "writer")["verdict"].startswith("waiting on disk")
