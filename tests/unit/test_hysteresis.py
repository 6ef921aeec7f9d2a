"""Conditions as the sampler follows them: when they come and go, and what they cost in writes."""

import os
import resource
import subprocess
import sys

import pytest

from podthaw.node.parse import stat
from podthaw.node.processes import add_open_files
from podthaw.node.tree import LiveTree
from podthaw.usage.samples import ProcessSample
from podthaw_sidecar.publish.changes import ChangeTracker, summarise_frame
from podthaw_sidecar.publish.metrics import Exposition
from tests.support.metrics import metric
from tests.support.sampling import Rig, uid

MIB = 1 << 20


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.node.process(100, "server")
    rig.app.set_pids(100)
    return rig


def stall(rig, shares):
    """Yields after each second, whether the pod is flagged."""
    total = 0
    for second, share in enumerate(shares):
        total += share
        rig.pod.set_stall("memory", total)
        rig.tick(cpu_seconds=0.001 * second)
        yield "MemoryStalled" in rig.sampler.history(uid(0)).conditions.raised


def test_a_stall_at_start_up_raises_nothing(rig):
    assert not any(stall(rig, [1] * 8 + [0] * 100))


def test_a_stall_that_wobbles_around_the_threshold_is_written_once_when_it_comes_and_once_when_it_goes(rig):
    changes, writes = ChangeTracker(inherited=False), []
    for flagged in stall(rig, [0] * 300 + [0.3] * 80 + ([0.12] * 30 + [0.3] * 30 + [0] * 20) * 3 + [0] * 120):
        changes.see(summarise_frame(rig.sampler.view.frame(uid(0))))
        if changes.due:
            writes.append((rig.now, flagged, changes.urgent))
            changes.written()
    assert [write[1:] for write in writes if write[0] > 1300] == [(True, True), (False, False)]


def test_a_condition_is_a_series_only_while_it_lasts(rig):
    scrapes = {
        flagged: Exposition(rig.sampler).render().decode()
        for second, flagged in enumerate(stall(rig, [1] * 90 + [0] * 110))
        if second in (89, 199)
    }
    assert metric(scrapes[True], "podthaw_pod_condition", condition="MemoryStalled") == 1
    assert metric(scrapes[False], "podthaw_pod_condition", condition="MemoryStalled") is None


def test_a_leak_names_the_process_that_grows_and_not_the_largest(rig):
    rig.app.set_pids(100, 101)
    rig.node.process(100, "server", rss=200 * MIB)
    for second in range(200):
        rig.node.process(101, "leaker", rss=second * MIB // 2)
        for cgroup in (rig.pod, rig.app):
            cgroup.set_parts(anon=200 * MIB + second * MIB // 2, limit=512 * MIB)
        rig.tick(cpu_seconds=0.001 * second)
    [condition] = rig.usage().conditions
    assert (
        "has grown by 30Mi a minute" in condition.message and "The growth is in leaker (PID 101)" in condition.message
    )


def test_a_leak_whose_process_was_killed_between_two_readings_is_not_said_to_be_in_no_single_process(rig):
    rig.app.set_pids()
    for second in range(200):
        for cgroup in (rig.pod, rig.app):
            cgroup.set_parts(anon=200 * MIB + second * MIB // 2, limit=512 * MIB)
        rig.tick(cpu_seconds=0.001 * second)
    assert "The growth is in anonymous memory. At" in rig.usage().conditions[0].message


def test_the_traffic_of_a_pod_that_has_gone_quiet_falls_to_zero(rig):
    rig.node.set_network(1, 1)
    for second in range(40):
        rig.node.set_network(100, 7, received=1000 * second)
        rig.tick(cpu_seconds=0.1 * second)
    assert rig.usage().network.receive_bytes_per_second == pytest.approx(1000, rel=0.1)
    for _ in range(150):
        rig.tick()
    assert rig.usage().network.receive_bytes_per_second == 0


def test_a_real_processs_descriptors_and_limit():
    script = "import os; held = [os.open('/dev/null', 0) for _ in range(40)]; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        resource.prlimit(child.pid, resource.RLIMIT_NOFILE, (50, 60))
        tree = LiveTree()
        sample = ProcessSample(stat(tree.read(f"proc/{child.pid}/stat"), 4096), None)
        add_open_files(tree, sample, None)
        assert (sample.open_files, sample.open_files_limit) == (len(os.listdir(f"/proc/{child.pid}/fd")), 50)
        child.communicate(b"\n")


def test_a_condition_that_still_shows_is_not_also_called_unchecked(rig):
    assert list(stall(rig, [1] * 60))[-1]
    (rig.pod.folder("") / "memory.pressure").unlink()
    for second in range(60, 85):
        rig.tick(cpu_seconds=0.001 * second)
    assert [c.reason for c in rig.usage().conditions] == ["Easing"] and "MemoryStalled" not in rig.usage().unchecked
