"""What the sampler leaves unread or puts off changes no figure."""

import os
import random
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pod, is_as_listed
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import PollingTree
from podthaw.usage.recent import PodHistory
from podthaw_sidecar.sampler.loop import clock
from podthaw_sidecar.sampler.tracked import TrackedPod
from tests.support.fake_node import FakeNode, put
from tests.support.kube import until
from tests.support.sampling import Rig, uid
from tests.support.simulation import MIB, SimulatedNode

OBEDIENT = "import os, sys\nfor line in sys.stdin: exec(line); print(flush=True)"


def statuses_of_a_changing_pod(folder, seed):
    with SimulatedNode(folder) as node:
        chance, pod, statuses = random.Random(seed), node.pod("web"), []
        worker, level = pod.spawn("worker", memory=40 * MIB), 45
        for _ in range(200):
            level = chance.choice([0, 3, 45, 150, 700]) if chance.random() < 0.05 else level
            worker.millicores = level * chance.uniform(0.8, 1.2) * (chance.random() > 0.1)
            if chance.random() < 0.1:
                worker.memory = round(worker.memory * chance.choice([0.8, 0.995, 1.005, 1.03, 1.3])) & ~4095
            node.run(1)
            statuses.append(node.context.usage(node.sampler.history(pod.uid), None))
        return statuses


@pytest.mark.parametrize("seed", range(4))
def test_a_pod_that_is_only_polled_has_the_status_that_it_would_have_if_looked_at_each_second(
    tmp_path, monkeypatch, seed
):
    poll, skipped = TrackedPod.poll, []

    def counting(pod, *arguments):
        needed = poll(pod, *arguments)
        skipped.append(bool(pod.view and pod.view.later_cpu))
        return needed

    def never_calm(pod, *arguments):
        pod._is_calm = False
        return poll(pod, *arguments)

    monkeypatch.setattr(TrackedPod, "poll", counting)
    quick = statuses_of_a_changing_pod(tmp_path / "quick", seed)
    monkeypatch.setattr(TrackedPod, "poll", never_calm)
    assert sum(skipped) > 20 and quick == statuses_of_a_changing_pod(tmp_path / "slow", seed)


@pytest.mark.parametrize("wait", range(5))
def test_a_pod_that_takes_the_place_of_another_is_found_at_once(tmp_path, monkeypatch, wait):
    rig = Rig(tmp_path, monkeypatch)
    for _ in range(5 + wait):
        rig.tick()
    rig.pod.remove()
    rig.node.pod(uid(1))
    rig.tick()
    assert list(rig.sampler.view.pods) == [uid(1)]


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("change", ["added", "nested", "replaced", "removed"])
def test_a_listing_of_cgroups_holds_until_any_of_them_changes(tmp_path, version, change):
    pod = FakeNode(tmp_path, version).pod(uid(0))
    app, tree = pod.container("app"), PollingTree(str(tmp_path))
    listed = find_pod(tree, detect_layout(tree), uid(0))
    assert is_as_listed(tree, listed) == (tree.link_count("sys") == 3)  # btrfs counts no links
    if change in ("replaced", "removed"):
        shutil.rmtree(app.folder("memory"))
    if change != "removed":
        ((app if change == "nested" else pod).folder("memory") / "new").mkdir()
    assert not is_as_listed(tree, listed)


def test_the_size_of_a_process_is_that_of_statm_where_there_is_one(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.app.set_pids(100, 101)
    for pid in (100, 101):
        put(tmp_path / f"proc/{pid}/stat", f"{pid} (app) S 1 {'0 ' * 14}0 1 0 5 4096000 300 0\n")
    put(tmp_path / "proc/100/statm", "1000 387 10 1 0 50 0\n")
    rig.tick()
    pages = {process.pid: process.rss_bytes // PollingTree.page_size for process in rig.usage().processes}
    assert pages == {100: 387, 101: 300}


def test_statm_is_read_after_a_page_fault_and_in_a_thorough_read_but_not_for_cpu_time_alone(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.app.set_pids(100)

    def tick(second, ticks, faults, pages):
        """The size in stat stays as it is, since the change is less than a CPU's batch."""
        put(
            tmp_path / "proc/100/stat",
            f"100 (app) S 1 0 0 0 0 0 {faults} 0 0 0 {ticks} 0 0 0 20 0 1 0 5 4096000 300 0\n",
        )
        put(tmp_path / "proc/100/statm", f"1000 {pages} 10 1 0 50 0\n")
        rig.tick(second)
        return rig.usage().processes[0].rss_bytes // PollingTree.page_size

    for second in range(3):
        assert tick(second, 100 * second, 7, 387) == 387
    assert tick(3, 300, 8, 388) == 388
    reads = []
    for second in range(4, 24):
        assert tick(second, 100 * second, 8, 388) == 388
        reads += rig.reads
    assert reads.count("proc/100/stat") == 20 and reads.count("proc/100/statm") <= 4
    # It gives back a few pages, which leaves no trace in stat.
    assert [tick(second, 2300, 8, 350) for second in range(24, 40)][-1] == 350


def test_the_clocks_of_this_machines_processes_are_not_asked_about_another_proc(tmp_path):
    FakeNode(tmp_path / "files"), FakeNode(tmp_path / "real", real_proc=True)
    assert PollingTree(str(tmp_path / "files")).process_cpu_ns(os.getpid()) is None
    assert PollingTree(str(tmp_path / "real")).process_cpu_ns(os.getpid()) > 0


class Sleeper:
    """A real process that runs only when it is told to."""

    def __init__(self, folder, process):
        self.process, self.cgroup = process, FakeNode(folder, real_proc=True).pod(uid(0))
        self.cgroup.set_pids(process.pid)
        tree, self.reads = PollingTree(str(folder)), []
        read, layout = tree.read, detect_layout(tree)
        tree.read = lambda path, whole=False: (self.reads.append(path), read(path, whole))[1]
        self._reader = ProcessReader(CgroupReader(tree, layout), clock, 256, every_thread=False)
        self._pod = find_pod(tree, layout, uid(0))
        self.do("pass")

    def do(self, code):
        print(code, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        until(lambda: psutil.Process(self.process.pid).status() == "sleeping")
        return answer

    def read(self, thorough, pid=None):
        self.reads.clear()
        return self._reader.read(self._pod, thorough).processes[pid or self.process.pid]


@pytest.fixture
def sleeper(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OBEDIENT], text=True, **pipes) as process:
        yield Sleeper(tmp_path, process)
        process.kill()


def test_a_process_that_has_not_run_is_not_read_again_and_keeps_its_figures(sleeper):
    first = sleeper.read(thorough=True)
    assert sleeper.read(thorough=False).stat == first.stat
    assert not [path for path in sleeper.reads if path.startswith("proc/")]
    assert sleeper.read(thorough=True) == first and first.open_files and first.io_bytes
    assert not [path for path in sleeper.reads if path.endswith("/io")]


def test_what_a_process_does_in_less_than_a_clock_tick_is_seen(sleeper):
    before = sleeper.read(thorough=True).open_files
    sleeper.do("os.dup(0)")
    sleeper.read(thorough=False)
    assert sleeper.read(thorough=True).open_files == before + 1
    sleeper.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(sleeper.process.pid).status() == "stopped")
    assert sleeper.read(thorough=False).stat.state == "T"


def test_a_sleeping_process_that_loses_its_parent_is_read_again(sleeper):
    child = psutil.Process(int(sleeper.do("print(os.posix_spawnp('sleep', ['sleep', '60'], {}), end='')")))
    try:
        until(lambda: child.name() == "sleep" and child.status() == "sleeping")
        sleeper.cgroup.set_pids(sleeper.process.pid, child.pid)
        assert sleeper.read(True, child.pid).stat.ppid == sleeper.process.pid
        sleeper.process.kill()
        sleeper.process.wait()
        sleeper.cgroup.set_pids(child.pid)
        assert sleeper.read(False, child.pid).stat.ppid == child.ppid() != sleeper.process.pid
    finally:
        child.kill()


@pytest.mark.parametrize("seed", range(20))
def test_readings_added_together_give_what_they_give_one_by_one(seed):
    chance, together, singly, at, cpu_ns = random.Random(seed), PodHistory(4, 30), PodHistory(4, 30), 0, 0
    for _ in range(150):
        readings = []
        for _ in range(chance.randint(1, 5)):
            at += chance.choice([*[1] * 30, 3, 40]) + chance.uniform(-0.05, 0.05)
            cpu_ns += round(1e6 * chance.choice([*[45] * 30, 0, 0, 200, 900, -5]) * chance.uniform(0.8, 1.2))
            readings.append((at, cpu_ns := max(0, cpu_ns)))
            singly.add_cpu(at, cpu_ns)
        together.add_cpu_readings(readings)
        assert (together.cpu.points, together.highest_millicores) == (singly.cpu.points, singly.highest_millicores)
        assert together.cpu.burn.hot_seconds == singly.cpu.burn.hot_seconds
