"""What a capture can tell in a few seconds: how long a thread has waited, and who fills a disk."""

import os
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest

from podthaw.bundle import capture
from podthaw.bundle.recording import Recording
from podthaw.explain.node_health.disks import disks_filling
from podthaw.node import disks, hangs
from podthaw.node.discovery import detect_layout
from podthaw.node.last_run import seconds_asleep
from podthaw.node.tree import LiveTree, MemoryTree
from podthaw.reading import Unread
from podthaw.usage.disks import Bound, Gauge
from podthaw.usage.growth import Growth
from podthaw.usage.node_checks import NodeScene
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.scope import Scope
from tests.support.fake_node import BOOT_TIME, FakeNode, put
from tests.support.sampling import uid
from tests.unit.test_disks import MIB, Disk


@pytest.mark.skipif(not os.path.exists("/proc/self/sched"), reason="this kernel has no scheduler stamps")
def test_a_real_threads_sleep_is_never_overstated():
    allowed = os.sched_getaffinity(0)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:
        for pause in (0.6, 0):
            began = time.monotonic()
            cat.stdin.write(b"x")
            cat.stdout.read(1)
            time.sleep(pause)
            asleep = seconds_asleep(LiveTree(), cat.pid, cat.pid)
            assert pause / 3 <= asleep <= time.monotonic() - began + 0.002
    assert os.sched_getaffinity(0) == allowed
    assert seconds_asleep(LiveTree(), cat.pid, cat.pid) is None


@pytest.mark.parametrize(("wakes_at", "samples", "is_hung"), [(None, 3, True), (1004, 2, False)])
def test_a_capture_follows_a_young_wait_until_it_is_a_hang_or_ends(tmp_path, monkeypatch, wakes_at, samples, is_hung):
    node, clock = FakeNode(tmp_path), SimpleNamespace(now=1000)
    node.pod(uid(0)).container("app").set_pids(10)
    node.process(10, wchan="request_wait_answer", stack=["request_wait_answer", "fuse_simple_request"])
    node.set_mounts(("/data", "fuse.s3fs", "s3fs"), pid=10)

    def sleep(seconds):
        clock.now += seconds
        put(tmp_path / "proc/uptime", f"{clock.now:.2f} 0.00\n")
        if clock.now == wakes_at:
            node.process(10, wchan="ep_poll", switches=2)

    for module in (capture, hangs):
        monkeypatch.setattr(module, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock.now))
    monkeypatch.setattr("podthaw.bundle.checks.READERS", {})
    recording = Recording(capture.record_node(LiveTree(str(tmp_path)), 2, 1))
    [usage] = Replay(recording, Scope(all_namespaces=True)).usages()
    assert (len(recording.samples), clock.now) == (samples, wakes_at or 1009)
    assert [condition.type for condition in usage.status.conditions] == ["Hung"] * is_hung
    assert ("Hung" in usage.status.unchecked) != is_hung


def test_a_stamp_counts_only_for_a_wait_that_two_samples_saw(tmp_path, monkeypatch):
    """A thread that has just woken onto another CPU still has the stamp of the first, whose clock can be an hour behind."""
    node = FakeNode(tmp_path)
    node.pod(uid(0)).container("app").set_pids(10, 11)
    node.set_mounts(("/data", "fuse.s3fs", "s3fs"), pid=10)
    node.process(10, wchan="ep_poll")
    node.process(11, wchan="ep_poll")
    monkeypatch.setattr("podthaw.node.last_run._milliseconds_asleep", lambda live, folder: b"600000")
    reader, samples, verdicts = hangs.HangReader(is_thorough=True), [], []
    for uptime in (1000, 1002, 1004):
        put(tmp_path / "proc/uptime", f"{uptime}.00 0.00\n")
        samples.append(capture.keep_what_is_read(LiveTree(str(tmp_path)), False, reader))
        [usage] = Replay(Recording(list(samples)), Scope(all_namespaces=True)).usages()
        verdicts.append([condition.type for condition in usage.status.conditions])
        node.process(10, wchan="request_wait_answer", stack=["request_wait_answer", "fuse_simple_request"])
    assert verdicts == [[], [], ["Hung"]]


def test_a_check_that_waits_does_so_between_the_last_two_samples(tmp_path, monkeypatch):
    FakeNode(tmp_path)
    order = []

    def reader(name):
        return lambda: SimpleNamespace(read=lambda *_, thorough: order.append(name) or {})

    monkeypatch.setattr("podthaw.bundle.checks.READERS", {name: reader(name) for name in ("daemons", "inotify")})
    monkeypatch.setattr(capture, "keep_what_is_read", lambda *_: order.append("sample") or MemoryTree())
    *_, last = capture.record_node(LiveTree(str(tmp_path)), 3, 0.2)
    assert order == ["sample", "sample", "daemons", "sample", "inotify"]
    assert all(b"facts" in last.read(f"sources/check-{name}.json") for name in ("daemons", "inotify"))


@pytest.fixture
def disk(tmp_path, monkeypatch):
    made = Disk(tmp_path, monkeypatch)
    made.add_pod(0, "writer")
    made.add_pod(1, "large")
    yield made
    made.end()


def captured(disk, monkeypatch, *writes, write=None):
    """The node's findings. `writes` are the writer's, in MiB, during each wait."""
    write = write or partial(disk.write, 0, "emptyDir")
    steps = iter(writes)

    def sleep(seconds):
        disk.now += seconds
        write(int(next(steps) * MIB))

    monkeypatch.setattr(disks, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: disk.now, thread_time=lambda: 0))
    tree, scene = LiveTree(str(disk.root)), NodeScene("node1", disk.now, BOOT_TIME, disk.pods)
    disk.reader.read(tree, detect_layout(tree), scene, thorough=True)
    disk.facts = disk.reader.read_growth(tree, detect_layout(tree), scene)
    assert next(steps, None) is None
    return list(disks_filling(disk.facts, scene))


def test_a_disk_that_is_filling_names_the_writer_and_says_how_brief_the_look_was(disk, monkeypatch):
    disk.write(0, "emptyDir", 20 * MIB)
    disk.write(1, "emptyDir", 40 * MIB)
    [finding] = captured(disk, monkeypatch, 1, 1, 2)
    assert (finding.reason, finding.likely, finding.since) == ("Filling", True, None)
    assert [(culprit.pod.name, culprit.pid) for culprit in finding.culprits] == [("writer", disk.writers[0].pid)]
    assert "That pace was measured over only 4 seconds." in finding.summary


@pytest.mark.parametrize("writes", [(0,), (0.01,), (30, 0, 0)], ids=["still", "a trickle", "one burst"])
def test_a_disk_with_room_is_not_filling_without_steady_growth(disk, monkeypatch, writes):
    disk.write(0, "emptyDir", 20 * MIB)
    assert captured(disk, monkeypatch, *writes) == []


@pytest.mark.parametrize(("writer_holds", "large_holds", "blamed"), [(60, 0, "writer"), (17, 100, "large")])
def test_on_a_short_disk_a_writer_is_blamed_only_if_it_holds_much_of_the_excess(
    disk, monkeypatch, writer_holds, large_holds, blamed
):
    disk.write(0, "emptyDir", writer_holds * MIB)
    disk.write(1, "emptyDir", large_holds * MIB)
    disk.used = 900 * MIB
    [finding] = captured(disk, monkeypatch, 1, 1, 2)
    assert finding.reason == "PastThreshold" and [culprit.pod.name for culprit in finding.culprits] == [blamed]


@pytest.mark.parametrize("by", ["a pod", "the runtime", "nobody that is seen"])
def test_a_download_on_a_roomy_disk_is_left_open_and_raises_nothing(disk, monkeypatch, by):
    """At this pace the disk would be short in 6 minutes, but what is written is small beside the room, or an image."""
    monkeypatch.setattr("tests.unit.test_disks.SIZE", 3000 * MIB)
    disk.add_writer("runtime")
    write = {
        "a pod": partial(disk.write, 0, "emptyDir"),
        "the runtime": partial(disk.write, "runtime", disk.root / "var/lib/containerd/content/ingest/5a5a/data"),
        "nobody that is seen": lambda size: setattr(disk, "used", disk.used + size),
    }[by]
    write((60 if by == "the runtime" else 1) * MIB)
    [left_open] = captured(disk, monkeypatch, 5, 5, 10, write=write)
    assert isinstance(left_open, Unread) and left_open.what == "DiskFilling"
    assert "300Mi a minute" in left_open.why
    assert not any(gauge.is_short() for pod in disk.facts.pods.values() for gauge in pod.gauges)


@pytest.mark.parametrize(("used", "is_short"), [(50, False), (90, True)])
def test_a_burst_on_a_volume_counts_only_once_it_is_nearly_full(used, is_short):
    growth = Growth(50 * MIB, 4, is_brief=True)
    gauge = Gauge(Bound.VOLUME, "data", False, used << 30, 100 << 30, (100 - used) << 30, growth)
    assert gauge.is_short() == is_short
