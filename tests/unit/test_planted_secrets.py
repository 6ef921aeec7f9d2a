"""Plants secrets of every form in each source of text, and searches all that the command prints and records."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from podthaw.api.record import format_time, from_json, to_json
from podthaw.api.stuck import Evidence
from podthaw.errors import UnusableInput
from podthaw.kube.kubeconfig import run_credential_plugin
from podthaw.node import cri
from podthaw_sidecar.actions import children
from tests.support import grpc_server, log_samples
from tests.support.fake_node import BOOT_TIME, FakeNode, container_id, put
from tests.support.in_process import in_process
from tests.support.log_samples import UID
from tests.support.secrets import PLANTED, SECRET

VOLUME = f"/var/lib/kubelet/pods/{UID}/volumes/kubernetes.io~csi/pvc-1/mount"
SOURCES = [
    f"curlftpfs#ftp://backup:{SECRET}@ftp.example.com/",
    f"curlftpfs#backup:a\\040{SECRET}@ftp.example.com",
    f":s3,provider=AWS,secret_access_key={SECRET}:bucket",
    f"JuiceFS:redis://:{SECRET}@meta:6379/1",
    f"https://a.blob.example/c?sv=2024&sig={SECRET}",
    f"https://me:{SECRET * 40}@dav.example/",  # longer than the evidence keeps
]
PEM = f"the key -----BEGIN PRIVATE KEY-----\nA\nB\nC\n{SECRET}"  # only its first line tells what the last is
# A secret that ends the text hides those after it, so each group has only one of these, at its end.
OPEN_ENDED = [text for text in PLANTED if any(mark in text for mark in ("nv", "BEGIN PRIVATE"))]
CLOSED = [text for text in PLANTED if text not in OPEN_ENDED]
GROUPS = ["\n".join([*CLOSED[index :: len(OPEN_ENDED)], last]) for index, last in enumerate(OPEN_ENDED)]


def files_of(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


def all_that_is_written(recording, *more_commands):
    """What each command prints of a recording, and the recording that `capture` makes of it."""
    copy = recording.with_name("copy")
    commands = [["why", "-A", *output] for output in ([], ["-o", "json"], ["-o", "yaml"])]
    commands += [["top", "-A", "-o", "json"], ["describe", "db-0", "-n", "shop"], ["capture", copy]]
    results = [in_process(*command, "--from", recording) for command in (*commands, *more_commands)]
    results.append(in_process("check", "-A", "--from", recording, status=1))
    return "".join(result.out + result.err for result in results) + files_of(copy)


@pytest.mark.parametrize("source", SOURCES)
def test_the_source_of_a_mount(scene, source):
    for _, node, _, container in scene.samples():
        container.set_pids(4100)
        node.process(4100, state="D", wchan="request_wait_answer", stack=["request_wait_answer"], kill=True)
        for pid in (1, 4100):
            node.set_mounts((VOLUME, "fuse", source), pid=pid)
    scene.save("pods.json", scene.pod(overdue=300))
    assert SECRET not in all_that_is_written(scene.folder)
    diagnosis = scene.diagnosis()
    assert f"A FUSE server ({source[:8]}" in diagnosis["summary"]
    assert [remedy["action"] for remedy in diagnosis["remedies"]] == ["AbortFuse"]


def _in_an_event(scene, text):
    scene.save("events.json", scene.event("FailedKillPod", f"error killing pod: {text}"))


def _in_a_nodes_condition(scene, text):
    scene.save("node.json", scene.node("False", "KubeletNotReady", text))


def _in_saved_logs(scene, text):
    stop = f'StopContainer for "{container_id("app")}" failed'
    lines = [log_samples.klog(f"mounted volumes=[a]: {text}"), log_samples.klog(text), log_samples.logfmt(stop, text)]
    put(scene.folder / "kubelet.log", "\n".join(lines))


def _in_an_older_recordings_sources(scene, text):
    lines = [{"quote": {"source": "kubelet", "text": text}, "about": [about]} for about in (UID, text)]
    scene.answer("logs", {"lines": lines})
    scene.answer("runtime", {"runtime": {"name": "containerd", "reply": "Refused", "problem": text}})
    put(scene.folder / "1/sources/holders.json", json.dumps({"problem": text}))


def _in_an_older_recordings_facts(scene, text):
    refusal = f'admission webhook "guard.example.com" denied the request: {text}'
    facts = {"dryRun": {"refusal": refusal}, "quotes": [{"source": "kubelet", "text": text}]}
    put(scene.folder / "facts.json", json.dumps({UID: facts}))


def _in_the_pod(scene, text):
    ended = {"terminated": {"exitCode": 1, "reason": text, "message": text}}
    status = {"reason": text, "message": text, "conditions": [{"type": "Ready", "status": "False", "message": text}]}
    status["containerStatuses"] = [{"name": "app", "state": {"waiting": {"reason": text}}, "lastState": ended}]
    annotations = {"podthaw.dev/remediation": text, "example.com/note": text}
    scene.save("pods.json", scene.pod(overdue=300, status=status, annotations=annotations))


@pytest.mark.parametrize("group", range(len(GROUPS)))
@pytest.mark.parametrize(
    "plant",
    [
        _in_an_event,
        _in_a_nodes_condition,
        _in_saved_logs,
        _in_an_older_recordings_sources,
        _in_an_older_recordings_facts,
        _in_the_pod,
    ],
)
def test_saved_files(scene, plant, group):
    list(scene.samples())
    scene.save("pods.json", scene.pod(overdue=300, running=False))
    plant(scene, f"the error {GROUPS[group]}")
    written = all_that_is_written(scene.folder)
    assert SECRET not in written and "the error" in written


@pytest.mark.parametrize("text", GROUPS, ids=range(len(GROUPS)))
def test_a_namespaces_condition(scene, text):
    list(scene.samples())
    scene.save("pods.json", scene.pod(overdue=300))
    failure = {"type": "NamespaceDeletionContentFailure", "status": "True", "message": f"the error {text}"}
    metadata = {"name": "gone", "deletionTimestamp": scene.ago(300)}
    scene.save("ns.json", {"kind": "Namespace", "metadata": metadata, "status": {"conditions": [failure]}})
    written = all_that_is_written(scene.folder, ["why", "namespace/gone"])
    assert SECRET not in written and "Its controller reports: the error" in written


def test_the_errors_of_a_remedys_child_and_of_a_credential_plugin():
    script = f"import sys; sys.exit({PEM!r})"
    with pytest.raises(OSError, match=r"^the key \*\*\*$"):
        children._run([sys.executable, "-c", script])
    with pytest.raises(UnusableInput, match=r"status 1: the key \*\*\*$"):
        run_credential_plugin({"command": sys.executable, "args": ["-c", script]}, {})


def test_the_evidence_of_an_older_sidecar():
    mount = {"path": VOLUME, "type": "fuse", "source": SOURCES[0], "device": "0:50"}
    quotes = [{"source": "kubelet", "text": text} for text in PLANTED]
    evidence = from_json({"id": "1", "complete": True, "mounts": [mount], "quotes": quotes}, Evidence)
    assert SECRET not in str(to_json(evidence))


@pytest.fixture
def root():
    """A socket needs a short path."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    shutil.rmtree(folder)


def test_a_capture_of_a_live_node(scene, root):
    node = FakeNode(root, uptime=time.time() - BOOT_TIME)
    node.pod(UID)
    node.process(1, "systemd")
    node.set_mounts(*((f"{VOLUME}{number}", "fuse", source) for number, source in enumerate(SOURCES)))
    forms = (log_samples.klog, log_samples.kubelet_json, lambda text: log_samples.klog(text, "It failed"))
    lines = [form(f"error {number}: {text}") for number, text in enumerate(PLANTED) for form in forms[number % 2 :: 2]]
    put(root / "var/log/kubelet.log", "\n".join(line.replace("1790766762", str(int(time.time()))) for line in lines))
    lines = [log_samples.logfmt(log_samples.STOP_FAILED, f"error {n}: {text}") for n, text in enumerate(PLANTED)]
    put(root / "var/log/cri.log", "\n".join(lines))
    put(root / "dev/kmsg", f"3,1,9,-;CIFS: VFS: \\x5c\\x5cme:{SECRET}@files has not responded in 180 seconds\n")
    unready = cri.RuntimeCondition("RuntimeReady", False, "Failing", f"the runtime's error {CLOSED[0]}")
    answers = {
        "Version": cri.Version("containerd"),
        "Status": cri.StatusResponse(cri.RuntimeStatus([unready])),
        "ListPodSandbox": cri.Sandboxes(),
        "ListContainers": cri.Containers(),
    }
    (root / "run/containerd").mkdir(parents=True)
    with grpc_server.serving() as serve:
        routes = {f"/runtime.v1.RuntimeService/{name}": (cri.Empty, lambda _, a=a: a) for name, a in answers.items()}
        serve(root / "run/containerd/containerd.sock", routes)
        in_process("capture", scene.folder, "--root", root, "--interval=0.1")
    recorded = files_of(scene.folder)
    assert SECRET not in recorded and "has not responded" in recorded and "the runtime's error" in recorded
    assert all(recorded.count(f"error {number}: ") >= 2 for number in range(len(PLANTED)))
    scene.save("pods.json", scene.pod(overdue=0, running=False, deletionTimestamp=format_time(time.time() - 300)))
    assert SECRET not in all_that_is_written(scene.folder)
