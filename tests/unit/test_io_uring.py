"""Linux counts a wait in io_uring as a wait for I/O, even one for a socket that is quiet."""

import subprocess
from pathlib import Path

import pytest

from podthaw.usage.status import pod_usage
from podthaw_sidecar.sampler import loop as sampler_module
from tests.support.fake_node import FakeNode
from tests.support.in_process import in_process
from tests.support.kube import until
from tests.support.sampling import Rig, uid
from tests.support.workloads import build_workloads

# The kernel has inlined the wait into its system call in some builds, and split it up in others.
WAITS = ("io_cqring_wait", "io_cqring_wait_schedule", "__do_sys_io_uring_enter")


def server(scene, wchan, second_thread="S", read_per_second=0):
    scene.folder.mkdir()
    scene.save("pods.json", scene.pod())
    for index, node, pod, app in scene.samples():
        node.process(100, "server", threads=3, wchan="futex_wait_queue")
        node.process(100, "ring", threads=3, tid=101, wchan=wchan)
        node.process(100, "logger", second_thread, threads=3, tid=102, wchan="folio_wait_bit", switches=1 + index)
        app.set_pids(100)
        pod.set_stall("io", 10 * index)
        pod.write("", io_stat=f"8:0 rbytes={5000 + read_per_second * 10 * index} wbytes=0 rios=1\n")
        (node.root / "proc/pressure").mkdir()
        (node.root / "proc/pressure/io").write_bytes((pod.folder("") / "io.pressure").read_bytes())
    usage = scene.usage()
    return [condition["type"] for condition in usage.get("conditions", ())], "IOStalled" in usage["unchecked"]


def describe(scene, name="db-0"):
    return in_process("describe", name, "--from", scene.folder).out


@pytest.mark.parametrize("wchan", WAITS)
def test_a_server_that_idles_in_io_uring_does_not_wait_for_a_disk(scene, wchan):
    assert server(scene, wchan) == ([], False)
    for text in (describe(scene), describe(scene, "node/node1")):
        assert "disk I/O" not in text and "io_uring" in text


def test_a_thread_that_waits_for_the_disk_beside_it_is_still_flagged_without_the_false_share(scene):
    assert server(scene, WAITS[0], second_thread="D") == (["IOStalled"], False)
    assert "logger" in describe(scene) and "disk I/O 100%" not in describe(scene)


def test_with_traffic_to_the_disk_the_wait_cannot_be_judged(scene):
    assert server(scene, WAITS[0], read_per_second=400_000) == ([], True)


@pytest.mark.parametrize("wchan", ["do_epoll_wait", "0"])
def test_without_a_sign_of_io_uring_the_pressure_is_believed(scene, wchan):
    assert server(scene, wchan) == (["IOStalled"], False)


def stalled_for_two_minutes(rig, each_second=lambda second: None):
    flags = set()
    for second in range(120):
        rig.pod.set_stall("io", second)
        each_second(second)
        rig.tick(0.03 * second)
        flags |= {condition.type for condition in rig.usage().conditions}
    return flags


def test_the_sidecar_finds_the_wait_among_many_threads_and_remembers_it_while_the_server_is_busy(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.app.set_pids(100)
    rig.pod.write("", io_stat="")
    rig.node.process(100, threads=101)
    for tid in range(101, 201):
        rig.node.process(100, threads=101, tid=tid, wchan=WAITS[0] if tid == 190 else "futex_wait_queue")

    def busy_later(second):
        if second == 40:
            rig.node.process(100, state="R", threads=101, tid=190)

    assert not stalled_for_two_minutes(rig, busy_later) and rig.usage().pressure.io_uring


def test_the_sidecar_reads_no_wait_channel_of_a_pod_without_pressure(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.app.set_pids(100)
    rig.node.process(100)
    rig.pod.set_stall("io", 50)
    for second in range(70):
        rig.tick(0.1 * second)
        assert not [path for path in rig.reads if path.endswith("wchan")]


def test_a_real_wait_in_io_uring_is_recognised(tmp_path, monkeypatch):
    with subprocess.Popen([build_workloads(tmp_path), "uring"]) as child:
        try:
            wchan = Path(f"/proc/{child.pid}/wchan")
            until(lambda: child.poll() is not None or "(ring) S" in wchan.with_name("stat").read_text())
            if child.poll() is not None or not wchan.exists() or wchan.read_text() == "0":
                pytest.skip("this machine forbids io_uring, or hides wait channels")
            (pod := FakeNode(tmp_path / "node", real_proc=True).pod(uid(0))).set_pids(child.pid)
            sampler = sampler_module.Sampler(str(tmp_path / "node"))
            for _ in range(2):
                pod.set_stall("io", sampler_module.clock())
                sampler.tick()
            assert pod_usage(sampler.history(uid(0)), None, 0).pressure.io_uring
        finally:
            child.kill()
