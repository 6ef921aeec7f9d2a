"""What a pod controls takes little of the sidecar's memory, and the tools together stay below its limit."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import msgspec
import pytest

from podthaw.api.record import to_json
from podthaw.memory import MIB, CgroupMemory, own_cgroup_memory
from podthaw.node.mounts import devices_seen_by, pod_mounts
from podthaw.node.tree import LiveTree
from podthaw_sidecar.history.answers import HistoryResponder
from podthaw_sidecar.inspect import perf, sleepers, symbols, tools
from podthaw_sidecar.inspect.sleepers import Call, Sleeper, WaitReader, read_sockets
from podthaw_sidecar.inspect.symbols import Runtime, runtime_of
from podthaw_sidecar.inspect.tools import Rights, ToolFailed, ToolRun
from podthaw_sidecar.trimming import trimmed_pod
from tests.support import costly_inputs
from tests.support.costly_inputs import peak_of, perf_output
from tests.support.fake_node import put
from tests.support.inspecting import local_pod, require_perf

WIDE = "😀".encode() + b"x" * 4000  # Python holds it in 16 kB


def python(script, mebibytes=64, **options):
    return ToolRun("it", [sys.executable, "-I", "-c", script], Rights(mebibytes), 30, **options)


@pytest.mark.parametrize(
    "frame",
    [
        lambda n: b"f (/%b%d)" % (WIDE, n),
        lambda n: b"%b%d (/app)" % (WIDE[:200], n),
        lambda n: b"JS:*%b %b:%d (/tmp/perf-7.map)" % (WIDE[:200], WIDE[:200], n % 100),
    ],
    ids=["binaries", "symbols", "stacks"],
)
def test_perfs_output_takes_bounded_memory_and_gives_a_status_that_etcd_takes(monkeypatch, frame):
    monkeypatch.setattr(perf, "_MAX_BYTES", MIB)
    profile, peak = peak_of(lambda: perf.summarise_samples(perf.parse_samples(perf_output(150, frame), []), {}))
    assert profile.functions and profile.stacks and peak < 4 * MIB
    assert len(json.dumps(to_json(profile))) < 500_000


def test_names_made_of_emoji_give_a_status_that_etcd_takes():
    output = perf_output(40, lambda n: f"{'😀' * 110}{n} (/app)".encode())
    profile = perf.summarise_samples(perf.parse_samples(output, []), {})
    assert profile.truncated and len(json.dumps(to_json(profile))) < 500_000


def test_python_stacks_that_are_too_varied_are_refused_whole():
    lines = (b";".join(b"%b%d.%d (a.py:1)" % (WIDE[:200], n, m) for m in range(48)) + b" 1" for n in range(1500))
    with pytest.raises(ToolFailed, match="too varied"):
        symbols.parse_stacks(lines)


def test_a_very_deep_python_stack_keeps_its_innermost_frames_and_invents_none():
    run = python("print(*(f'f{n:04}' + 'x' * 1000 + ' (a.py:1)' for n in range(5000)), sep=';', end=' 7')")
    [(frames, times)] = symbols.parse_stacks(run.lines()).items()
    run.end()
    *named, outermost = frames
    assert [frame.name[:5] for frame in named] == [f"f{n}" for n in range(4999, 4983, -1)]
    assert outermost == perf.UNKNOWN_FRAME and times == 7


def limit_the_sidecar(monkeypatch, mebibytes, held=65):
    monkeypatch.setattr(tools, "own_cgroup_memory", lambda: CgroupMemory(mebibytes * MIB, held * MIB))


@pytest.mark.parametrize(("limit", "held", "started"), [(384, 65, 6), (256, 65, 4), (384, 280, 2), (128, 65, 0)])
def test_the_caps_of_the_tools_that_run_leave_the_sidecar_its_share(monkeypatch, limit, held, started):
    limit_the_sidecar(monkeypatch, limit, held)
    script = "import resource, time; print(resource.getrlimit(resource.RLIMIT_DATA)[1], flush=True); time.sleep(60)"
    caps = []
    with ExitStack() as cleanup:
        for number in range(started):
            run = python(script, 128, piped=True, shares=6 - number)
            cleanup.callback(run.end)
            caps.append(int(next(run.lines())) // MIB)
        with pytest.raises(ToolFailed, match=r"memory limit leaves no room for it; raise resources.limits.memory"):
            python("")
    assert sum(caps) <= max(0, limit - max(160, held + 64))
    if started:  # they have given it back
        assert python("print(1)").output() == "1\n"


def test_a_tool_that_runs_out_of_memory_says_so(monkeypatch):
    with pytest.raises(ToolFailed, match=r"^it ran out of its 64 MiB of memory$"):
        python("bytearray(100 << 20)").output()
    limit_the_sidecar(monkeypatch, 200)
    with pytest.raises(ToolFailed, match=r"ran out of its 36 MiB of memory; raise resources.limits.memory"):
        python("bytearray(50 << 20)").output()


@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
def test_with_no_room_for_perf_an_inspection_answers_from_proc_and_says_why(tmp_path, monkeypatch):
    limit_the_sidecar(monkeypatch, 128)
    with local_pod(tmp_path, "sleep", "60") as pod:
        status = pod.inspect(1)
    assert status.phase == "Succeeded" and status.profile.source == "proc"
    assert "the sidecar's memory limit leaves no room for perf" in status.profile.note


def test_it_is_told_when_perf_drops_names_for_lack_of_memory(tmp_path, monkeypatch):
    require_perf()
    limit_the_sidecar(monkeypatch, 224)
    with local_pod(
        tmp_path, sys.executable, "-c", costly_inputs.JIT_WITH_A_HUGE_MAP, 80, stdout=subprocess.PIPE
    ) as pod:
        try:
            pod.stdout.readline()
            status = pod.inspect(1)
        finally:
            pod.stdout.close()
            os.unlink(f"/tmp/perf-{pod.process.pid}.map")
    assert "its 60 MiB of memory; raise resources.limits.memory" in status.profile.note


@pytest.mark.parametrize(
    ("v2", "own_line"), [(True, "0::/pod/app"), (True, "0::/"), (False, "5:cpu:/other\n4:memory:/pod/app")]
)
def test_the_tightest_limit_on_our_cgroup_is_found_also_from_a_cgroup_namespace(tmp_path, v2, own_line):
    top = tmp_path / "sys/fs/cgroup" / ("" if v2 else "memory")
    limit = "memory.max" if v2 else "memory.limit_in_bytes"
    stat = "anon {}\nfile 900\nshmem 1\n" if v2 else "rss 7\ntotal_cache 900\ntotal_rss {}\ntotal_shmem 1\n"
    if v2:
        put(top / "cgroup.controllers", "memory")
    put(tmp_path / "proc/self/cgroup", own_line)
    put(top / "pod/app/cgroup.procs", f"1\n{os.getpid()}\n")
    put(top / "pod/app" / limit, "max\n" if v2 else "9223372036854771712\n")
    assert own_cgroup_memory(tmp_path) is None
    for folder, most, held in (("pod/app", 400, 50), ("pod", 500, 60)):
        put(top / folder / limit, f"{most}\n")
        put(top / folder / "memory.stat", stat.format(held))
    assert own_cgroup_memory(tmp_path) == (400, 51)
    put(top / "pod" / limit, "300\n")
    assert own_cgroup_memory(tmp_path) == (300, 61)


def test_long_tables_of_the_kernel_are_never_held_whole(tmp_path):
    folder, tree = tmp_path / "proc/7", LiveTree(tmp_path)
    put(folder / "maps", b"0-1 r-xp 0 0:1 2 /%b\n" % WIDE * 2000 + b"0-1 r-xp 0 0:1 2 /lib/libjvm.so\n")
    put(folder / "mountinfo", b"9 1 0:5 / /%b rw - tmpfs none rw\n" % WIDE * 2000 + b"2 1 8:1 / / rw - ext4 a rw\n")
    put(folder / "net/unix", b"Num\n" + b"0: 2 0 00010000 1 01 77 /%b\n" % WIDE * 2000)
    held = b"".join(b"%d: POSIX  ADVISORY  WRITE 8 08:01:%d 0 EOF\n" % (n, n) for n in range(1, 50_000))
    put(tmp_path / "proc/locks", held + b"49999: -> POSIX  ADVISORY  WRITE 7 08:01:49999 0 EOF\n")
    for work, expected in (
        (lambda: runtime_of(tree, 7), Runtime.JVM),
        (lambda: devices_seen_by(tree, 7), {"0:5", "8:1"}),
        (lambda: pod_mounts(tree, "proc/7/mountinfo"), None),
        (lambda: read_sockets(tree, 7)[77].listens, True),
        (
            lambda: sleepers.blocking_lock(sleepers.contended_locks(tree.lines("proc/locks")), 7, None),
            (8, b"08:01:49999"),
        ),
    ):
        result, peak = peak_of(work)
        assert result == expected and peak < MIB


def test_threads_that_watch_files_with_long_names_share_what_is_read_of_them(tmp_path):
    put(tmp_path / "proc/7/fdinfo/3", "".join(f"tfd: {n:8} events: 19 data: 0\n" for n in range(4, 1000)))
    (tmp_path / "proc/7/fd").mkdir()
    for number in range(4, 300):
        os.symlink(b"/" + WIDE, tmp_path / f"proc/7/fd/{number}")
    reader, sleepers = WaitReader(LiveTree(tmp_path), [7]), [Sleeper(7, tid, "app", "S", 1) for tid in range(10)]
    for sleeper in sleepers:
        sleeper.call, sleeper.arguments = Call.EPOLL, (3, 0, 0, 0, 0, 0)
    _, peak = peak_of(lambda: list(map(reader.complete, sleepers)))
    assert len(sleepers[-1].descriptors) == 256 and peak < MIB


def test_a_pod_that_is_stuffed_is_kept_small_and_still_known():
    document = costly_inputs.stuffed_pod("web-5d-x", 2000)
    document["metadata"] |= {"uid": "u"}
    document["metadata"]["labels"]["pod-template-hash"] = "5d"
    document["status"] = {"containerStatuses": [{"name": f"c{n}"} for n in range(2000)]}
    document["status"]["containerStatuses"][-1]["containerID"] = "containerd://abc"
    pod = trimmed_pod(document)
    assert len(msgspec.json.encode(pod)) < 10_000
    assert pod.workload == "Deployment/web" and pod.container_names == {"abc": "c1999"}
    assert pod.spec.containers[-1].request("cpu") == 0.001


def test_a_history_request_that_is_stuffed_is_kept_small():
    answers, long = HistoryResponder(SimpleNamespace(client=None, node="n"), None, None, lambda: None), "x" * 100_000
    spec = {"since": long, "until": long, "namespaces": [long], "nodeNames": ["n", *["x" * 253] * 49]}
    answers.cache._store("u", {"metadata": {"name": "r", "uid": "u"}, "spec": spec})
    [request] = answers.cache.values()
    assert len(msgspec.json.encode(request)) < 1000 and len(request.spec.node_names) == 50
