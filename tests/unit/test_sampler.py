import os
import random
import subprocess
import sys
import threading

import psutil
import pytest

from podthaw.api.kinds import POD_USAGE, STUCK_POD
from podthaw.node.pool import MAX_WORKERS
from podthaw.node.processes import ProcessReader
from podthaw.node.threads import list_threads
from podthaw.usage.budget import WriteBudget
from podthaw.usage.status import pod_usage
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.publish import metrics as metrics_module
from podthaw_sidecar.publish.changes import is_material, summarise_frame
from podthaw_sidecar.publish.metrics import Exposition
from podthaw_sidecar.sampler import node as node_module
from podthaw_sidecar.sampler.loop import Sampler
from podthaw_sidecar.sampler.node import NodeReader, SlowCollector
from tests.support.control_plane import Program
from tests.support.fake_node import Cgroup, FakeNode, put
from tests.support.kube import until
from tests.support.metrics import metric
from tests.support.sampling import Rig, uid


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, monkeypatch)


def test_an_idle_pod_costs_one_read_and_its_processes_add_up_when_it_wakes_and_sleeps(rig):
    rig.app.set_pids(7)
    rig.node.process(7)
    reads = []
    for _ in range(110):
        rig.tick()
        reads.append(len(rig.reads))
    assert sorted(reads)[70] == 1
    for second in range(1, 4):
        rig.node.process(7, user=second)
        rig.tick(second)
    for _ in range(2):
        usage = rig.usage()
        assert usage.cpu.millicores == usage.containers[0].cpu.millicores == usage.processes[0].millicores == 200
        assert (usage.cpu.pattern, usage.cpu.peak_millicores) == ("Spike", 1000)
        for _ in range(4):
            rig.tick()


def test_a_container_that_rests_beside_a_busy_one_is_listed_but_not_read_until_it_runs(rig):
    sandbox = rig.pod.container("sandbox")
    sandbox.set_pids(5)
    rig.app.set_pids(7)
    rig.node.process(5, "pause")
    for second in range(1, 5):
        rig.node.process(7, user=second)
        rig.tick(second)
    rig.tick(4.1)
    assert [p.pid for p in rig.usage().processes] == [7, 5] and rig.usage().tasks.processes == 2
    rig.node.process(5, "pause", state="T")
    sandbox.set_cpu(0.001)
    rig.tick(4.2)
    assert rig.usage().tasks.stopped == 1
    reads = []
    for tenth in range(3, 9):
        rig.tick(4 + tenth / 10)
        reads += rig.reads
    assert reads.count("proc/5/stat") <= 1 < reads.count("proc/7/stat")


def test_work_is_bounded_and_the_hot_thread_and_process_are_still_found(rig, monkeypatch):
    # A busy machine must not cut reads short.
    monkeypatch.setattr("podthaw_sidecar.sampler.loop._PROCESS_SHARE", 60)
    rig.app.set_pids(*range(7, 700))
    for pid in range(8, 700):
        rig.node.process(pid)
    for tid in range(1000, 2000):
        rig.node.process(7, tid=tid)
    gists = []
    for second in range(1, 40):
        rig.node.process(7, user=second, threads=1001)
        rig.node.process(7, tid=7)
        rig.node.process(7, "hot", tid=1500, user=second)
        rig.tick(second)
        assert len(rig.reads) < 4 * 256 + 50
        gists.append(summarise_frame(rig.sampler.view.frame(uid(0))))
    assert is_material(gists[-1]._replace(threads_found=gists[0].threads_found), gists[-1]), (
        "the find must be published"
    )
    assert all(seen.threads_found for seen in gists[-15:]), "a thorough read must not lose the busy process"
    usage = rig.usage()
    assert (usage.processes[0].hottest_thread.name, usage.processes[0].hottest_thread.millicores) == ("hot", 1000)
    assert usage.truncated and (usage.tasks.processes, usage.tasks.threads) == (693, None)
    assert sum("/task/" in path and path.endswith("/stat") for path in rig.reads) < 10


@pytest.mark.parametrize("among", ["threads", "processes"])
def test_a_search_for_the_busy_one_goes_on_each_second_in_a_quiet_pod_and_then_ends(rig, monkeypatch, among):
    monkeypatch.setattr("podthaw_sidecar.sampler.loop._PROCESS_SHARE", 60)
    crowd = range(1000, 3000 if among == "threads" else 1900)

    def write(number, **use):
        rig.node.process(7, tid=number, **use) if among == "threads" else rig.node.process(number, **use)

    rig.app.set_pids(*([7] if among == "threads" else crowd))
    for number in crowd:
        write(number)
    busy = list_threads(rig.sampler.tree, 7)[0] if among == "threads" else 1800  # near the end of the search
    read_at = []
    for second in range(1, 51):
        if among == "threads":
            rig.node.process(7, user=second / 10, threads=len(crowd) + 1)
            rig.node.process(7, tid=7)
        write(busy, user=second / 10)
        rig.tick(second / 10)
        read_at.append(rig.sampler.history(uid(0)).tables[-1].at)
        if second >= 25:
            found = rig.usage().processes[0].hottest_thread
            assert found and (found.tid, found.millicores) == (busy, pytest.approx(100, abs=5))
    assert len(set(read_at[-20:])) <= 5


def test_load_that_no_process_explains_is_searched_for_once_and_a_new_busy_process_again(rig, monkeypatch):
    monkeypatch.setattr("podthaw_sidecar.sampler.loop._PROCESS_SHARE", 60)
    rig.app.set_pids(*range(1000, 1300))
    for pid in range(1000, 1300):
        rig.node.process(pid)
    read_at = []
    for second in range(1, 61):
        rig.tick(second / 20)
        read_at.append(rig.sampler.history(uid(0)).tables[-1].at)
    assert len(set(read_at[-20:])) <= 5
    for second in range(1, 16):
        rig.node.process(1150, user=second / 8)
        rig.tick(3 + second / 20 + second / 8)
    assert rig.usage().processes[0].pid == 1150


def test_reads_that_hang_cost_a_bounded_number_of_workers_and_no_cgroup_sample(rig):
    rig.app.set_pids(7, 8)
    rig.node.process(7)
    pipes = [rig.node.root / f"proc/{pid}/stat" for pid in (8, *range(100, 120))]
    for pipe in pipes:
        pipe.parent.mkdir()
        os.mkfifo(pipe)
    for pid in range(100, 120):
        rig.node.pod(uid(pid)).set_pids(pid)
    for second in range(1, 12):
        rig.node.process(7, user=second)
        rig.tick(second)
    usage = rig.usage()
    assert usage.cpu.millicores == 1000 and [(p.pid, p.millicores) for p in usage.processes] == [(7, 1000)]
    assert 21 <= rig.sampler.pool.workers <= MAX_WORKERS and usage.tasks.threads is None
    for pipe in pipes:
        os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))


def test_a_reader_that_hangs_is_never_given_a_second_job(rig, monkeypatch):
    rig.app.set_pids(7, 8)
    rig.node.process(8)
    (rig.node.root / "proc/7").mkdir()
    os.mkfifo(pipe := rig.node.root / "proc/7/stat")
    at_work, shared, read = [], [], ProcessReader.read

    def watched(reader, *arguments):
        shared.extend([reader] * (reader in at_work))
        at_work.append(reader)
        table = read(reader, *arguments)
        at_work.remove(reader)
        return table

    monkeypatch.setattr(ProcessReader, "read", watched)
    for second in range(1, 6):
        rig.tick(second)
    assert not shared and [process.pid for process in rig.usage().processes] == [8]
    assert rig.sampler.view.hung_processes == 1
    os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))


def test_processes_that_can_no_longer_be_read_are_dropped_and_containers_follow_their_cgroup(rig):
    rig.app.set_pids(7, 8, 9)
    for second in range(1, 20):
        for pid in (7, 8, 9):
            rig.node.process(pid, user=second * (pid == 9))
        rig.tick(second)
    assert rig.usage().containers[0].cpu.millicores == 1000
    with rig.node.hanging("proc/7/stat", "proc/8/stat"):
        for tenth in range(1, 60):
            rig.tick(19 + tenth / 10)
        usage = rig.usage()
    assert (usage.cpu.millicores, usage.containers[0].cpu.millicores) == (100, 100)
    assert not usage.processes and usage.tasks is usage.containers[0].tasks is None


@pytest.mark.parametrize(("charged", "findable", "zombies"), [(516, True, 515), (None, True, 515), (516, False, None)])
def test_zombies_are_counted_in_full_or_not_at_all(rig, charged, findable, zombies):
    rig.app.set_pids(7)
    rig.node.process(7)
    rig.node.zombies(7, range(100, 615) if findable else (), rig.app)
    if charged:
        rig.pod.write("", pids_current=f"{charged}\n")
    for second in range(1, 25):
        rig.tick(second)
        usage = rig.usage()
        assert usage.tasks.zombie == usage.containers[0].tasks.zombie == zombies and len(rig.reads) < 300
    assert usage.tasks.processes == 1 + (zombies or 0)


@pytest.mark.parametrize("burns_meanwhile", [True, False])
def test_a_burn_is_not_begun_anew_each_time_a_starved_sidecar_misses_the_processes(rig, monkeypatch, burns_meanwhile):
    rig.app.set_pids(7)
    used, read = 0, ProcessReader.read
    for second in range(1, 100):
        missed = second % 30 in range(20, 27)
        monkeypatch.setattr(ProcessReader, "read", (lambda *_: None) if missed else read)
        used += burns_meanwhile or not missed
        rig.node.process(7, user=used)
        rig.tick(second)
        assert second != 86 or not (rig.usage().conditions or rig.usage().processes)  # unknown, while they are missed
    assert [condition.type for condition in rig.usage().conditions] == ["ThreadPinned"] * burns_meanwhile


def test_processes_that_are_always_read_too_late_for_their_tick_are_taken_by_the_next(rig, monkeypatch):
    """As on a crowded node, where the reading is needed most."""
    monkeypatch.setattr("podthaw_sidecar.sampler.loop._PROCESS_SHARE", 0.05)
    rig.app.set_pids(7)
    may_end, read = threading.Semaphore(0), ProcessReader.read
    monkeypatch.setattr(ProcessReader, "read", lambda *arguments: (read(*arguments), may_end.acquire())[0])
    for second in range(1, 12):
        rig.node.process(7, user=second)
        rig.tick(second)
        may_end.release()
        until(lambda: not rig.sampler.pool._running)
    assert [(process.pid, process.millicores) for process in rig.usage().processes] == [(7, 1000)]


def test_a_child_born_while_its_pod_is_being_read_does_not_hide_the_short_lived_ones(rig):
    for second in range(1, 6):
        rig.app.set_pids(7, 100 + second)
        rig.node.process(7, children=second)
        rig.node.process(100 + second, ppid=7, start=int(rig.now) + 2)  # a second after the tick began
        rig.tick(second)
    assert rig.usage().cpu.short_lived_millicores == rig.usage().processes[0].short_lived_millicores == 1000


def test_a_thread_is_no_longer_pinned_soon_after_its_pod_goes_idle(rig):
    rig.app.set_pids(7)
    pinned = []
    for second in range(1, 80):
        rig.node.process(7, user=min(second, 70))
        rig.tick(min(second, 70))
        pinned.append(metric(Exposition(rig.sampler).render().decode(), "podthaw_pod_thread_pinned"))
    assert pinned[69] == 1 and pinned[-3:] == [0, 0, 0] and not rig.usage().conditions


@pytest.mark.parametrize(
    ("start", "seconds", "highest"), [*((start, 15, 1000) for start in range(20, 30, 3)), (1, 9, 600)]
)
@pytest.mark.parametrize("seed", range(3))
def test_the_highest_average_does_not_depend_on_when_the_burst_falls(rig, monkeypatch, start, seconds, highest, seed):
    monkeypatch.setattr("podthaw_sidecar.sampler.tracked.random", random.Random(seed))  # when full reads fall
    for second in range(1, 110):
        rig.tick(min(max(0, second - start), seconds))
    assert rig.usage().cpu.highest_millicores == highest


def test_a_sampler_whose_ticks_fail_looks_stalled_and_exports_no_old_figure(rig, monkeypatch):
    monkeypatch.setattr(metrics_module, "clock", lambda: rig.now)
    rig.tick(1)
    monkeypatch.setattr(rig.sampler.tree, "poll", lambda path: 1 / 0)
    for _ in range(40):
        rig.now += 1
        rig.sampler.try_tick()
    text = Exposition(rig.sampler).render().decode()
    assert (
        metric(text, "podthaw_sidecar_last_tick_age_seconds")
        == metric(text, "podthaw_sidecar_failed_ticks_total")
        == 40
    )
    assert metric(text, "podthaw_pod_cpu_usage_seconds_total") is None


def test_a_view_never_changes_and_is_read_while_a_cgroup_read_hangs(rig):
    rig.app.set_pids(7)
    for second in range(1, 4):
        rig.node.process(7, user=second)
        rig.tick(second)
    view, usage = rig.sampler.view, rig.usage()
    (counter := rig.pod.folder("") / "cpu.stat").unlink()
    os.mkfifo(counter)
    tick = threading.Thread(target=rig.tick)
    tick.start()
    with counter.open("w") as pipe:  # opens once the tick waits at the other end
        assert metric(Exposition(rig.sampler).render().decode(), "podthaw_pod_cpu_usage_seconds_total") == 3
        counter.unlink()
        pipe.write("usage_usec 4000000\n")
    tick.join()
    rig.sampler.report_oom_killed(uid(0), {"gone"})
    for second in range(5, 80):
        rig.node.process(7, user=second)
        rig.tick(second)
    assert pod_usage(view.history(uid(0)), None, 0, 15) == usage and rig.usage().memory.oom_kills == 1
    with pytest.raises(AttributeError):
        view.history(uid(0)).note_oom_killed({"other"})


def test_a_slow_collector_keeps_its_last_result_through_a_failure_and_a_hang():
    answers, hung = (
        iter([lambda: "first", lambda: 1 / 0, lambda: hung.set() or threading.Event().wait()]),
        threading.Event(),
    )
    collector = SlowCollector("test", lambda: next(answers)(), lambda _: 0)
    collector.start()
    assert hung.wait(10) and collector.latest == "first"


def test_concurrent_readers_never_mix_two_moments(rig):
    """At second n the pod and its container have each used n seconds, and hold n pages."""
    exposition, mixed, seen, done = Exposition(rig.sampler), [], set(), threading.Event()

    def read():
        while not done.is_set():
            text = exposition.render().decode()
            values = {metric(text, f"podthaw_{level}_memory_working_set_bytes") for level in ("pod", "container")}
            values.add((metric(text, "podthaw_pod_cpu_usage_seconds_total") or 0) * 4096)
            (mixed.append if len(values) > 1 else seen.update)(values)

    readers, interval = [threading.Thread(target=read) for _ in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    rig.tick()
    try:
        for reader in readers:
            reader.start()
        for second in range(1, 60):
            for cgroup in (rig.pod, rig.app):
                cgroup.set_memory(4096 * second)
            rig.now += 10
            rig.tick(second)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for reader in readers:
            reader.join()
    assert not mixed and len(seen) > 10


def test_process_figures_agree_with_psutil_on_a_real_process(tmp_path):
    script = "import os, sys, time; os.nice(5); sum(range(9**7)); os.fork() or os._exit(0); print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            theirs = psutil.Process(child.pid)
            until(lambda: theirs.status() == "sleeping" and theirs.children()[0].status() == "zombie")
            FakeNode(tmp_path, real_proc=True).pod(uid(0)).set_pids(child.pid)
            sampler = Sampler(str(tmp_path))
            sampler.tick()
            usage = pod_usage(sampler.history(uid(0)), None, 0)
            ours = usage.processes[0]
            assert (ours.user_milliseconds, ours.nice, ours.vms_bytes, ours.ppid) == (
                round(theirs.cpu_times().user * 1000),
                theirs.nice(),
                theirs.memory_info().vms,
                os.getpid(),
            )
            assert ours.rss_bytes == theirs.memory_info().rss
            assert usage.tasks.zombie == int(os.path.exists(f"/proc/{child.pid}/task/{child.pid}/children"))
        finally:
            child.kill()


def test_standalone_serves_metrics_that_follow_the_tree(tmp_path):
    node = FakeNode(tmp_path / "node", "v1")
    sidecar = Program(tmp_path, "sidecar", "--standalone", f"--root={node.root}").ready()
    try:
        pod = node.pod(uid(1))
        pod.set_cpu(2.5)
        until(lambda: metric(sidecar.get("/metrics"), "podthaw_pod_cpu_usage_seconds_total", pod=uid(1)) == 2.5, 20)
        pod.set_memory(8192)
        until(lambda: metric(sidecar.get("/metrics"), "podthaw_pod_memory_working_set_bytes", pod=uid(1)) == 8192, 20)
        pod.remove()
        until(lambda: uid(1) not in sidecar.get("/metrics"), 20)
        assert sidecar.get("/healthz") and not sidecar.get("/other")
    finally:
        sidecar.stop()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_strange_node_reports_what_it_can_and_says_why_not_the_rest(tmp_path, monkeypatch, version):
    monkeypatch.setattr(psutil, "PROCFS_PATH", psutil.PROCFS_PATH)
    node = FakeNode(tmp_path, version)
    pod = node.pod(uid(0))
    pod.set_memory(4096)
    pod.container("gvisor").set_pids(7, 0)
    node.process(7, "exe")
    (tmp_path / "proc/7/cmdline").write_bytes(b"runsc-sandbox\0--root=/run/containerd/runsc/k8s.io\0boot\0")
    for path in list(tmp_path.rglob("*")):
        if path.name in ("freezer.state", "cgroup.events"):
            path.unlink()
    sampler = Sampler(str(tmp_path))
    sampler.tick()
    status = NodeReader(sampler).status(0)
    assert {entry.value for entry in status.unavailable} == {
        "swap",
        "io",
        "pressure",
        "freezer",
        "processes",
        "sandboxedProcesses",
    }
    assert (status.pods, status.cpus, status.memory_total_bytes, status.cgroup_version) == (1, 4, None, version)
    assert pod_usage(sampler.history(uid(0)), None, 0).memory.working_set_bytes == 4096


def test_evidence_does_not_use_up_a_nodes_write_budget(rig):
    context = SidecarContext(None, "node", rig.sampler, budget=WriteBudget(0, 0, 1))
    for _ in range(100):
        context.count_write(STUCK_POD.path("stuck") + "/status")
    assert context.may_write()
    context.count_write(POD_USAGE.path("pod", "default") + "/status")
    assert not context.may_write()


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("in_a_container", [True, False])
def test_a_node_that_is_a_container_reports_its_own_use_and_not_its_hosts(
    tmp_path, monkeypatch, version, in_a_container
):
    monkeypatch.setattr(psutil, "PROCFS_PATH", psutil.PROCFS_PATH)
    node = FakeNode(tmp_path, version, kind=in_a_container)
    put(tmp_path / "proc/meminfo", "MemTotal: 1000 kB\nMemFree: 50 kB\nMemAvailable: 100 kB\n")
    root = Cgroup(node, "")
    root.set_memory(300 << 10, inactive=100 << 10)
    if not in_a_container:
        (root.folder("") / "memory.current").unlink() if node.v2 else put(root.folder("memory") / "release_agent", "")
    reader = NodeReader(Sampler(str(tmp_path)))
    for second in (10, 20):
        monkeypatch.setattr(node_module, "clock", lambda second=second: second)
        root.set_cpu(second / 2)
        root.write("", cpu_pressure=f"some total={second * 100_000}\n")
        status = reader.status(0)
    assert (status.cpu.millicores, status.memory_available_bytes >> 10) == ((500, 800) if in_a_container else (0, 100))
    assert (status.pressure and status.pressure.cpu_percent) == (10 if in_a_container and node.v2 else None)
