"""The runtime, the logs and the holders of a mount, each asked for real by a capture and then replayed."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podthaw.api.evidence import MAX_QUOTE_LENGTH, RuntimeEvidence
from podthaw.api.record import format_time
from podthaw.api.stuck import Evidence
from podthaw.bundle.from_node import read_sources
from podthaw.bundle.sources import WHOLE_NODE, PodOfInterest
from podthaw.node import cri, grpc, logs, mounts, runtime
from podthaw.node.log_lines import known_lines
from podthaw.node.tree import LiveTree
from podthaw.quotes import gist, quote
from podthaw_sidecar import evidence
from podthaw_sidecar.evidence import RuntimeWatch
from tests.support import grpc_server
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id, put
from tests.support.in_process import in_process
from tests.support.witnesses import Witnesses

UID = "0b6f3a52-1111-4222-8333-444455556666"
MOUNT = f"/var/lib/kubelet/pods/{UID}/volumes/kubernetes.io~csi/pvc-1/mount"
HEAD = "E1225 10:00:00.000000     812 file.go:12] "
UNMOUNT = (
    f'{HEAD}Operation for "{{volumeName:v podName:{UID} nodeName:}}" failed. No retries permitted until 2026 (durationBeforeRetry 2s). '
    f'Error: UnmountVolume.TearDown failed for volume "data" (UniqueName: "v") pod "{UID}" (UID: "{UID}") : unmount failed: exit status 32\n'
    f"Unmounting arguments: {MOUNT}\nOutput: umount: {MOUNT}: target is busy."
)


class Live:
    """A node of plain files under a short path, which a socket needs, with one deleted pod whose tasks are gone."""

    def __init__(self, scene, root):
        self.scene, self.root = scene, Path(root)
        self.node = FakeNode(root, uptime=time.time() - BOOT_TIME)
        self.node.pod(UID)
        self.node.process(1, "systemd")

    def diagnosis(self):
        shutil.rmtree(self.scene.folder, ignore_errors=True)
        in_process("capture", self.scene.folder, "--root", self.root, "--interval=0.1")
        pod = self.scene.pod(overdue=0, running=False, deletionTimestamp=format_time(time.time() - 300))
        self.scene.save("pods.json", pod)
        self.scene.save("node.json", self.scene.node())
        return self.scene.diagnosis()

    def recorded(self):
        return b"".join(
            path.read_bytes() for path in self.scene.folder.rglob("*") if path.is_file() and path.name != "pods.json"
        ).decode()

    def socket(self, path):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / path


@pytest.fixture
def live(scene, monkeypatch):
    monkeypatch.setattr(runtime, "CRI_TIMEOUT_SECONDS", 1.5)
    root = tempfile.mkdtemp()
    yield Live(scene, root)
    shutil.rmtree(root)


@pytest.fixture
def serve():
    with grpc_server.serving() as start:
        yield lambda path, **answers: start(
            path, {f"/runtime.v1.RuntimeService/{name}": (cri.Empty, lambda _, a=a: a) for name, a in answers.items()}
        )


def answers(ready=True):
    return {
        "Version": cri.Version("containerd"),
        "Status": cri.StatusResponse(
            cri.RuntimeStatus([cri.RuntimeCondition("RuntimeReady", ready, "Full", "the disk is full")])
        ),
        "ListPodSandbox": cri.Sandboxes([cri.Sandbox("5a" * 32, cri.SandboxMetadata(UID))]),
        "ListContainers": cri.Containers(
            [cri.ListedContainer(container_id("app"), "5a" * 32, cri.ContainerMetadata("app"), 1)]
        ),
    }


def test_time_in_which_we_do_not_run_is_not_the_runtimes_silence(live, serve, monkeypatch):
    serve(path := live.socket("run/containerd/containerd.sock"), **answers())
    wait = grpc.Channel._wait
    monkeypatch.setattr(grpc.Channel, "_wait", lambda channel: (time.sleep(0.4), wait(channel)))
    assert cri.list_everything(str(path), 1).name == "containerd"


def test_no_log_is_read_for_pods_that_the_kubelet_is_done_with(live):
    subjects = {UID: PodOfInterest(UID, {}, kubelet_is_done=True)}
    assert read_sources(LiveTree(live.root), subjects)["logs"] == {}
    assert WHOLE_NODE in read_sources(LiveTree(live.root), subjects | {"other": PodOfInterest("other", {})})["logs"]


@pytest.mark.parametrize("path", runtime.SOCKETS)
def test_the_runtime_is_found_wherever_a_distribution_keeps_it_and_not_taken_for_dockers(live, serve, path):
    serve(live.socket(path), **answers())
    if path != "run/containerd/containerd.sock":
        serve(live.socket("run/containerd/containerd.sock"))
    diagnosis = live.diagnosis()
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == ("RuntimeStuck", "Unknown")
    assert container_id("app")[:12] in diagnosis["summary"] and f'"/{path}"' in live.recorded()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("silent", "did not answer"),
        ("dead", "nothing listens"),
        ("gone", "no process and no socket"),
        ("unready", "the disk is full"),
    ],
)
def test_a_runtime_that_does_not_work(live, serve, fault, words):
    path = live.socket("run/crio/crio.sock")
    with socket.socket(socket.AF_UNIX) as listener:
        if fault == "unready":
            serve(path, **answers(ready=False))
        elif fault != "gone":
            listener.bind(str(path))
            listener.listen() if fault == "silent" else listener.close()
        diagnosis = live.diagnosis()
    assert (diagnosis["cause"], diagnosis["forceDelete"]) == ("RuntimeDown", "Unknown") and words in diagnosis[
        "summary"
    ]


def test_missing_sources_are_named_and_count_against_safe(live):
    diagnosis = live.diagnosis()
    assert diagnosis["forceDelete"] == "Unknown" and len(diagnosis["unasked"]) == 3
    assert "Not asked:    the runtime" in in_process("why", "--from", live.scene.folder).out


@pytest.fixture
def witnesses(live):
    yield (serving := Witnesses(live.root))
    serving.stop()


@pytest.mark.parametrize(("lines", "verdict"), [(10, "Safe"), (40_000, "Unknown")])
def test_a_log_that_is_cut_short_counts_against_safe(live, witnesses, lines, verdict):
    put(live.root / "var/log/kubelet.log", f"{HEAD}some chatter of a verbose kubelet\n" * lines)
    diagnosis = live.diagnosis()
    assert diagnosis["forceDelete"] == verdict and ("older lines" in str(diagnosis["unasked"])) == (verdict != "Safe")


def test_a_journal_that_is_cut_short_says_so(tmp_path, monkeypatch):
    put(tmp_path / "usr/bin/journalctl", "")
    slow = [sys.executable, "-c", "import time; print('newest', flush=True); time.sleep(60)"]
    popen = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: popen(slow, **options))
    monkeypatch.setattr(logs, "_JOURNAL_SECONDS", 1.5)
    entries = logs.journal_backwards(f"{tmp_path}/")
    assert next(entries) == (None, "newest")
    with pytest.raises(logs.CutShort):
        next(entries)


def test_a_log_that_hangs_is_named_and_counts_against_safe(live, witnesses, monkeypatch):
    monkeypatch.setattr("podthaw.bundle.sources._LOGS_SECONDS", 0.3)
    with live.node.hanging("var/log/kubelet.log"):
        diagnosis = live.diagnosis()
    assert diagnosis["forceDelete"] == "Unknown" and "the kubelet and the runtime: no answer in time" in str(
        diagnosis["unasked"]
    )


@pytest.mark.parametrize("switched_off", [False, True])
def test_only_known_errors_of_the_logs_are_kept_and_none_if_switched_off(live, monkeypatch, switched_off):
    monkeypatch.setenv("PODTHAW_LOGS", "off" if switched_off else "")
    live.node.set_mounts((MOUNT, "nfs4", "192.0.2.7:/export"))
    spec = f'{HEAD}"Unhandled Error" err="container &Container{{Env:[]EnvVar{{Name:P,Value:hunter2}}}} start failed in pod db-0_shop({UID})"'
    start = f'{HEAD}"Error syncing pod, skipping" err="failed to \\"StartContainer\\": P=hunter2" podUID="{UID}"'
    put(live.root / "var/lib/rancher/rke2/agent/logs/kubelet.log", "\n".join([spec, UNMOUNT, start, ""]))
    kernel = [
        "5,1,9,-;nfs: server 192.0.2.7 not responding, still trying",
        "6,2,9,-;audit: hunter2",
        "14,3,9,-;nfs: server 192.0.2.7 OK",
    ]
    put(live.root / "dev/kmsg", "\n".join([*kernel, ""]))
    diagnosis = live.diagnosis()
    assert [said["source"] for said in diagnosis.get("quotes", ())] == ([] if switched_off else ["kubelet", "kernel"])
    assert ("target is busy" in diagnosis["summary"]) != switched_off and "hunter2" not in live.recorded()
    assert ("evidence.logs is off" in str(diagnosis["unasked"])) == switched_off


def test_a_log_files_old_lines_are_left_whatever_its_time_zone(tmp_path):
    put(
        tmp_path / "log",
        "E1225 23:50:00.0 1 a.go:1] old\nE1225 23:59:50.0 1 a.go:1] new\nE1226 00:00:10.0 1 a.go:1] last\n",
    )
    written = (tmp_path / "log").stat().st_mtime
    assert [(round(written - at), line[-4:]) for at, line in logs.file_backwards(tmp_path / "log") if line] == [
        (0, "last"),
        (20, " new"),
    ]


KILL = 'failed to "KillPodSandbox" with an error: the reason'
STRUCTURED = f'{HEAD}"Error syncing pod, skipping" err={json.dumps(KILL)} pod="shop/db-0" podUID="{UID}"'


@pytest.mark.parametrize(
    ("lines", "about"),
    [
        ([STRUCTURED], UID),
        (
            [
                f'{HEAD}"Error syncing pod, skipping" err=<',
                '\tfailed to "KillContainer":',
                "\tthe reason",
                f' > podUID="{UID}"',
            ],
            UID,
        ),
        ([f'time="2026-12-25 10:00:00" level=info msg={json.dumps(STRUCTURED)} component=kubelet stream=stderr'], UID),
        ([json.dumps({"ts": 1, "msg": "Error syncing pod, skipping", "err": KILL, "podUID": UID})], UID),
        ([f'{HEAD}"Failed to delete status for pod" pod="shop/db-0" err="the reason"'], "shop/db-0"),
        ([f'{HEAD}"Failed to delete cgroup paths" cgroupName=["kubepods","pod{UID}"] err="the reason"'], UID),
        ([f'time="2026" level=error msg="StopPodSandbox for \\"{"5a" * 32}\\" failed" error="the reason"'], "5a" * 6),
    ],
    ids=["klog", "several lines", "k0s", "JSON", "by name", "cgroup", "containerd"],
)
def test_each_format_of_a_known_error(lines, about):
    [line] = known_lines((None, text) for text in lines)
    assert line.about == [about] and line.quote.text.endswith("the reason")


@given(st.text(max_size=30), st.sampled_from([STRUCTURED, UNMOUNT.split("\n")[0]]))
def test_text_that_a_pod_chose_cannot_pass_for_a_known_message(before, forged):
    one_line = f'{HEAD}"Unhandled Error" err={json.dumps(before + forged)}'
    assert (
        known_lines([(None, one_line), (None, f'{HEAD}"Unhandled Error" err=<'), (None, f"\t{forged}"), (None, " >")])
        == []
    )


@pytest.mark.parametrize(
    "text",
    [
        "mount -o user=a,password=hunter2,vers=3",
        'body {\\"token\\": \\"hunter2\\"}',
        "https://me:hunter2@registry/",
        "failed: &Container{Name:a,Env:[]EnvVar{hunter2",
        'invalid environment variable "P=hunter2"',
    ],
)
def test_a_known_error_is_scrubbed_as_well(text):
    assert "hunter2" not in quote("event", text).text


@given(st.text(max_size=50), st.integers(0, 3000))
def test_a_quote_is_bounded_printable_and_ends_with_the_reason(text, length):
    said = quote("event", f"{text}{'x' * length}: the reason")
    assert len(said.text) <= MAX_QUOTE_LENGTH and said.text.isprintable() and gist(said).endswith("the reason")


@pytest.mark.parametrize(
    ("link", "through"),
    [("cwd", "has its working directory"), ("fd/3", "has a file open"), ("maps", "has a file mapped")],
)
@pytest.mark.parametrize("same_device", [True, False])
def test_a_holder_is_named_with_its_unit_unless_only_the_path_is_alike(live, link, through, same_device):
    live.node.set_mounts((MOUNT, "ext4", "/dev/sdb"))
    live.node.process(90, "backup")
    live.node.set_mounts(*[(f"/host{MOUNT}", "ext4", "/dev/sdb")] * same_device, pid=90)
    put(live.root / "proc/90/cgroup", "0::/system.slice/backup.service\n")
    (live.root / "proc/90/fd").mkdir()
    if link == "maps":
        put(live.root / "proc/90/maps", f"1000-2000 r--p 00000000 00:32 12   /host{MOUNT}/hunter2\n")
    else:
        os.symlink(f"/host{MOUNT}/hunter2", live.root / "proc/90" / link)
    words = f"backup (PID 90) of backup.service {through}" if same_device else "no process holds it"
    assert words in live.diagnosis()["summary"] and "hunter2" not in live.recorded()


def test_searches_that_run_out_of_time_reach_the_holder_and_then_never_lose_it(live, monkeypatch):
    live.node.set_mounts((MOUNT, "ext4", "/dev/sdb"))
    for pid in range(80, 100):
        live.node.process(pid, "backup")
    live.node.set_mounts((MOUNT, "ext4", "/dev/sdb"), pid=90)
    os.symlink(MOUNT, live.root / "proc/90/cwd")
    monkeypatch.setattr(mounts, "_search_order", mounts._SearchOrder())
    monkeypatch.setattr(mounts._holder_pool, "run", lambda jobs, seconds: {key: jobs[key]() for key in list(jobs)[:4]})
    named = ["backup (PID 90)" in live.diagnosis()["summary"] for _ in range(9)]
    assert named == sorted(named) and not named[0] and named[5]


def test_the_wait_before_a_kill_starts_anew_when_the_runtime_is_back():
    watch, waits = RuntimeWatch(), []
    for now, problem in ((0, None), (100, "stopped"), (200, None), (230, None)):
        evidence = Evidence(
            "", True, kubelet_waited_seconds=500 + now, runtime=RuntimeEvidence("containerd", "", None, problem)
        )
        watch.shorten_waits([evidence], now)
        waits.append(evidence.kubelet_waited_seconds)
    assert waits == [500, 600, 0, 30]


@pytest.mark.parametrize(("cost", "reads"), [(0.01, 60), (1, 6), (4, 3)])
def test_slow_logs_are_read_less_often_and_never_kept_for_long(monkeypatch, cost, reads):
    now, taken = [0.0], []
    monkeypatch.setattr(evidence, "clock", lambda: now[0])

    def read(*_):
        taken.append(now[0])
        now[0] += cost
        return {"*": taken[-1]}

    reader = evidence.CachedRead(read)
    for now[0] in range(60):
        assert now[0] - reader(None, {})["*"] < 20
    assert len(taken) == reads
