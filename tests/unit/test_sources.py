"""Sources of evidence: asked with a deadline, recorded, and replayed."""

import json
import re
import threading

import pytest

from podthaw.api.stuck import Evidence
from podthaw.bundle import from_node
from podthaw.bundle.sources import EvidenceSource, PodOfInterest
from podthaw.node.tree import LiveTree
from tests.support.fake_node import put
from tests.support.in_process import in_process
from tests.support.kube import TOP


@pytest.fixture
def unkilled(scene):
    for _, node, _, app in scene.samples():
        app.set_pids(7)
        node.process(7)
    scene.save("pods.json", scene.pod(overdue=300))
    (scene.folder / "1/sources").mkdir()
    return scene


@pytest.mark.parametrize(("waited", "cause"), [(5, "Unknown"), (60, "NotKilled")])
def test_what_is_no_file_is_replayed_and_survives_a_copy_that_strips_the_rest(unkilled, tmp_path, waited, cause):
    (unkilled.folder / "1/sources/kubelet.json").write_text(
        f'{{"pods": {{"{unkilled.uid}": {waited}}}, "x": "hunter2"}}'
    )
    in_process("capture", tmp_path / "copy", "--from", unkilled.folder)
    assert "hunter2" not in (tmp_path / "copy/1/sources/kubelet.json").read_text()
    for folder in (unkilled.folder, tmp_path / "copy"):
        assert f"on node1: {cause}" in in_process("why", "--from", folder).out


@pytest.mark.parametrize(
    "content", [b"{", b'{"pods": {"a": "b"}}', b"\xff", b"[" * 100000], ids=lambda data: str(data[:9])
)
def test_a_garbled_answer_is_named_and_costs_only_its_own_evidence(unkilled, content):
    (unkilled.folder / "1/sources/kubelet.json").write_bytes(content)
    evidence = unkilled.items("why")[0]["status"]["evidence"]
    assert (evidence["complete"], evidence["taskCount"]) == (False, 1) and "sources/kubelet.json" in evidence["gaps"][0]


def test_a_recorded_failure_is_a_gap_and_is_copied_without_its_secret(unkilled, tmp_path):
    (unkilled.folder / "1/sources/kubelet.json").write_text('{"problem": "refused: password=hunter2"}')
    evidence = unkilled.items("why")[0]["status"]["evidence"]
    (gap,) = [gap for gap in evidence["gaps"] if gap.startswith("refused: ")]
    assert not evidence["complete"] and "hunter2" not in gap
    in_process("capture", tmp_path / "copy", "--from", unkilled.folder)
    assert json.loads((tmp_path / "copy/1/sources/kubelet.json").read_text()) == {"problem": gap}


def test_a_source_that_hangs_or_fails_costs_only_its_own_evidence(unkilled, monkeypatch):
    ended = threading.Event()

    def refuse(*_):
        raise ConnectionRefusedError(111, "Connection refused")

    added = [
        EvidenceSource(name, read, lambda *_: Evidence("", True), recorded_as=int)
        for name, read in (("hung", lambda *_: ended.wait()), ("down", refuse))
    ]
    monkeypatch.setattr(from_node, "SOURCES", (*from_node.SOURCES, *added))
    monkeypatch.setattr(from_node, "_TIMEOUT_SECONDS", 1)
    for number in "01":  # on a live node, a process with no status is a gap
        put(unkilled.folder / number / "proc/1/status", "Name:\tsystemd\nState:\tS (sleeping)\n")
    subject = PodOfInterest(unkilled.uid, {})
    looks = [from_node.read_sources(LiveTree(unkilled.folder / n), {"pod": subject}, from_node.SOURCES) for n in "01"]
    ended.set()
    evidence = from_node.evidence_of("id", "pod", subject, *looks)
    assert evidence.gaps == ["the source hung did not answer", "the source down could not be read: Connection refused"]
    assert (evidence.complete, evidence.task_count) == (False, 1)


def test_a_case_is_built_in_one_place():
    sources = [path for top in ("core", "sidecar", "operator", "cli") for path in (TOP / top).rglob("*.py")]
    assert [path.name for path in sources if re.search(r"\bCase\(", path.read_text())] == ["case.py"]
