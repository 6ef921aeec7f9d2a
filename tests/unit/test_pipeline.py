"""The Bundle and the engine, apart from any one analyzer."""

import json
import tarfile

import msgspec

from podthaw.api.kinds import CLAIM, POD, Kind
from podthaw.bundle import archive
from podthaw.bundle.case import case_of
from podthaw.bundle.model import Bundle, Get, ListPods, Subject
from podthaw.bundle.recording import Recording, RecordingReader, unpack_recording
from podthaw.explain.engine import Engine, KindAnalyzers, in_groups
from podthaw.explain.finding import Finding
from podthaw.reading import Unread
from tests.support.in_process import in_process

SECRET = "hunter2"
LAST_WORDS = "panic: no such table"


def save_a_crashing_pod(scene):
    probe = {"path": f"/healthz?token={SECRET}", "port": "http", "httpHeaders": [{"name": "X", "value": SECRET}]}
    container = {
        "image": "shop/db:7",
        "args": ["--password", SECRET],
        "ports": [{"name": "http", "containerPort": 8080}],
        "livenessProbe": {"httpGet": probe, "failureThreshold": 1},
        "readinessProbe": {"exec": {"command": ["check", SECRET]}},
        "resources": {"limits": {"cpu": "50m"}},
    }
    status = {
        "name": "app",
        "restartCount": 4,
        "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 40s"}},
        "lastState": {"terminated": {"exitCode": 2, "message": f"{LAST_WORDS} at postgres://db:{SECRET}@host/shop"}},
    }
    disrupted = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}
    owner = {"kind": "StatefulSet", "name": "db", "uid": "owner", "controller": True}
    pod = scene.pod(
        60,
        container=container,
        status={"containerStatuses": [status], "conditions": [disrupted]},
        ownerReferences=[owner],
    )
    scene.folder.mkdir()
    scene.save("pods.json", pod)
    scene.save("events.json", scene.event("Unhealthy", "Liveness probe failed: refused") | {"count": 12})


def test_a_bundle_keeps_what_explains_a_pod_and_none_of_its_secrets(scene):
    save_a_crashing_pod(scene)
    recording, bundle = unpack_recording(archive.read_files(scene.folder), "saved"), Bundle()
    bundle.collect_pod(RecordingReader(recording), recording.pods[0])

    pod, [event] = bundle.pods[scene.uid], bundle.events[scene.uid]
    [container], [status] = pod.spec.containers, pod.statuses
    assert (container.image, container.ports[0].container_port) == ("shop/db:7", 8080)
    assert (container.liveness_probe.http_get.port, container.liveness_probe.failure_threshold) == ("http", 1)
    assert container.readiness_probe.exec is not None and container.resources.limits == {"cpu": "50m"}
    assert (status.restart_count, status.state.waiting.message) == (4, "back-off 40s")
    assert status.last_state.terminated.message.startswith(LAST_WORDS)
    assert (pod.status.conditions[0].reason, pod.metadata.owner_references[0].uid) == ("PreemptionByScheduler", "owner")
    assert (event.reason, event.count) == ("Unhealthy", 12)
    assert SECRET.encode() not in msgspec.json.encode([pod, event])
    assert case_of(scene.uid, bundle).events == []  # a failed probe says nothing of termination


def test_a_recording_leaves_out_a_containers_last_words_and_its_image(scene, tmp_path):
    save_a_crashing_pod(scene)
    in_process("capture", tmp_path / "copy.tar.gz", "--from", scene.folder)
    with tarfile.open(tmp_path / "copy.tar.gz") as copy:
        files = {member.name.rpartition("/")[2]: copy.extractfile(member).read() for member in copy if member.isfile()}
    assert json.loads(files["pods.json"])["items"][0]["status"]["containerStatuses"][0]["restartCount"] == 4
    everything = b"".join(files.values()).decode()
    assert [text for text in (LAST_WORDS, "shop/db:7", "healthz", "Liveness probe") if text in everything] == []


def test_what_was_not_collected_or_not_saved_is_unread_and_not_empty():
    bundle, reader = Bundle(), RecordingReader(Recording([]))
    assert isinstance(bundle.answer(ListPods("shop")), Unread)
    assert isinstance(bundle.collect(reader, ListPods("shop")), Unread)
    assert isinstance(bundle.collect(reader, Get(CLAIM, "data", "shop")), Unread)
    assert bundle.unread == ["the pods, which were not saved"]


def engine_of(**findings_by_kind):
    return Engine(
        KindAnalyzers(Kind("v1", kind), kind, [lambda subject, bundle, findings=findings: findings])
        for kind, findings in findings_by_kind.items()
    )


def test_the_engine_follows_a_chain_to_its_root_and_stops_at_a_circle():
    first, second, third = (Subject(kind, "x") for kind in "ABC")
    engine = engine_of(
        A=[Finding(first, "Waits", "", caused_by=second), Finding(first, "Own", "", caused_by=Subject(POD.name, "x"))],
        B=[Finding(second, "Waits", "", caused_by=third)],
        C=[Finding(third, "Root", "", caused_by=first)],
    )
    found = [(finding.subject, finding.cause, finding.affects) for finding in engine.explain(first, Bundle())]
    assert found == [(third, "Root", (first, second)), (first, "Own", ())]


def test_a_finding_is_superseded_only_by_one_about_the_same_subject():
    one, other = Subject("A", "one"), Subject("A", "other")
    late = [Finding(subject, "Late", "", superseded_by=("Overloaded",)) for subject in (one, other)]
    found = engine_of(A=[*late, Finding(one, "Overloaded", "")]).explain(one, Bundle())
    assert [(finding.subject, finding.cause) for finding in found] == [(other, "Late"), (one, "Overloaded")]


def test_the_largest_group_comes_first_and_findings_without_one_stand_alone():
    groups = [None, "disk", None, "nfs", "nfs"]
    findings = [Finding(Subject(POD.name, str(number)), "", "", group=group) for number, group in enumerate(groups)]
    assert ["".join(finding.subject.name for finding in group) for group in in_groups(findings)] == [
        "34",
        "0",
        "1",
        "2",
    ]
