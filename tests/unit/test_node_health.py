"""How the findings of a node's checks are held, bounded, written, recorded and replayed."""

import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from podthaw.api.node_health import (
    CLOCK_OFF,
    DISK_FILLING,
    KUBELET_UNHEALTHY,
    MAX_VICTIMS,
    NODE_CONDITIONS,
    TASKS_HUNG,
    Culprit,
    NodeFinding,
    PodName,
)
from podthaw.api.record import Condition, format_time
from podthaw.api.stuck import RemedyRecord
from podthaw.api.usage import NodeStatus
from podthaw.bundle import checks
from podthaw.explain.node_health.report import MAX_PRESENT_FINDINGS, CheckResult, gravest_first, run_analyzer
from podthaw.node.pool import DeadlinePool
from podthaw.usage.node_checks import NodeScene
from podthaw_cli.backends import node_checks
from podthaw_sidecar.node_health import events
from podthaw_sidecar.node_health.changes import findings_changed
from podthaw_sidecar.node_health.tracker import FindingTracker
from tests.support import scripted_checks
from tests.support.fake_node import FakeNode
from tests.support.in_process import in_process
from tests.support.scripted_checks import Script, script

RESTART = RemedyRecord("RestartKubelet", "kubelet.service", "Restart it.", "nothing")
DEAD = NodeFinding(KUBELET_UNHEALTHY, "Dead", "No kubelet runs.", "Start it.", about="kubelet", remedies=[RESTART])
FILLING = NodeFinding(DISK_FILLING, "Forecast", "/ fills.", "Free space.", about="/", warning=True, seconds_left=600)


def read(tracker, now, *findings, unchecked=False):
    """Each finding after that read: its since and its endedAt."""
    result = CheckResult(findings, {KUBELET_UNHEALTHY: "no answer"} if unchecked else {})
    tracker.update("check", (KUBELET_UNHEALTHY, DISK_FILLING), result, now)
    return [(finding.since, finding.ended_at) for finding in tracker.findings(now)]


def span(since, ended=None):
    return format_time(since), ended and format_time(ended)


def test_a_finding_keeps_its_since_ends_at_once_and_is_forgotten_after_an_hour():
    tracker = FindingTracker()
    assert read(tracker, 100, DEAD) == [span(100)]
    assert read(tracker, 110, replace(DEAD, since=format_time(99))) == [span(100)]
    assert read(tracker, 120) == [span(100, 110)]
    assert tracker.findings(120)[0].remedies == [] and not tracker.raised
    assert read(tracker, 1000, DEAD) == [span(1000), span(100, 110)]
    assert read(tracker, 3711, DEAD) == [span(1000)]


def test_a_finding_that_comes_straight_back_is_held_without_its_remedies():
    tracker = FindingTracker()
    read(tracker, 100, DEAD)
    read(tracker, 110)
    for now in range(120, 300, 20):
        assert read(tracker, now, DEAD) == read(tracker, now + 10) == [span(100)]
    assert tracker.findings(290)[0].remedies == []
    assert read(tracker, 340) == [span(100, 280)]


def test_a_finding_that_could_not_be_judged_for_a_while_keeps_its_since():
    tracker = FindingTracker()
    read(tracker, 100, DEAD)
    assert read(tracker, 110, unchecked=True) == [span(100, 100)]
    assert tracker.raised == {KUBELET_UNHEALTHY} and tracker.findings(110)[0].interrupted
    assert read(tracker, 900, DEAD) == [span(100)]
    read(tracker, 1000)
    read(tracker, 1010, unchecked=True)
    assert [finding.interrupted for finding in tracker.findings(1010)] == [False]


def test_a_hung_task_is_seen_to_run_again_though_it_has_used_up_the_kernels_reports():
    tracker = FindingTracker()
    for now, findings in ((100, [replace(DEAD, type=TASKS_HUNG)]), (110, [])):
        tracker.update("kernel", (TASKS_HUNG, CLOCK_OFF), CheckResult(findings, {TASKS_HUNG: "used up"}), now)
    assert [(bool(one.ended_at), one.interrupted) for one in tracker.findings(110)] == [(True, False)]


def test_a_condition_that_keeps_coming_back_has_one_event_in_ten_minutes(monkeypatch):
    clock, posted = SimpleNamespace(now=0), []
    monkeypatch.setattr(events, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(events, "post_event", lambda *arguments, host: posted.append(clock.now))
    poster = events.NodeEvents(SimpleNamespace(may_write=lambda **_: True, client=None, node_owner=dict, node="n"))
    for clock.now in range(0, 3000, 10):
        poster.post([Condition(DISK_FILLING, "True", "Full", "It is full.", format_time(min(clock.now, 1000)))])
    assert posted == [0, 600, 1200]


@pytest.mark.parametrize(("booted_at", "expected"), [(0, [span(100)]), (510, [span(520), span(100, 500)])])
def test_a_finding_outlasts_a_restart_of_the_sidecar_but_not_of_the_node(booted_at, expected):
    tracker = FindingTracker()
    tracker.recall([replace(DEAD, since=format_time(100))], 500, booted_at)
    assert read(tracker, 520, DEAD) == expected


def test_the_time_left_counts_down_between_reads():
    tracker = FindingTracker()
    read(tracker, 100, FILLING)
    assert [tracker.findings(now)[0].seconds_left for now in (90, 130, 900)] == [610, 570, 0]


def test_many_findings_of_one_type_push_out_no_other():
    many = [replace(DEAD, about=str(number)) for number in range(100)]
    kept = gravest_first([*many, FILLING])
    assert len(kept) == MAX_PRESENT_FINDINGS and kept[-1] == FILLING
    tracker = FindingTracker()
    read(tracker, 100, FILLING)
    for number, finding in enumerate(many):
        read(tracker, 101 + number, finding)
    assert len(tracker.findings(200)) < 20 and tracker.findings(200)[-1].type == DISK_FILLING


def test_a_finding_is_bounded_and_printable():
    huge = replace(DEAD, summary="\x1b[2J" * 9999, victims=[PodName("a")] * 110, culprits=[Culprit()] * 99)
    [finding] = run_analyzer(scripted_checks.CHECKS[0], Script([huge]), NodeScene("n", 0, 0)).findings
    assert finding.summary.isprintable() and len(finding.summary) <= 1500 and len(finding.culprits) == 5
    assert (len(finding.victims), finding.omitted_victims) == (MAX_VICTIMS, 110 - MAX_VICTIMS)


@pytest.mark.parametrize(
    ("change", "age", "is_written"),
    [
        ({"summary": "Other figures."}, 100, False),
        ({"reason": "Full"}, 1, True),
        ({"culprits": [Culprit(PodName("web", "shop"))]}, 1, True),
        ({"remedies": [RESTART]}, 1, True),
        ({"ended_at": format_time(1)}, 1, True),
        ({"seconds_left": 570}, 30, False),
        ({"seconds_left": 500}, 100, True),
        ({"seconds_left": 300}, 2, False),
        ({"seconds_left": 300}, 10, True),
    ],
)
def test_what_is_written_at_once(change, age, is_written):
    latest = NodeStatus(findings=[replace(FILLING, **change)])
    assert findings_changed(NodeStatus(findings=[FILLING]), latest, age) == is_written


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(node_checks, "CHECKS", scripted_checks.CHECKS)
    monkeypatch.setattr(checks, "READERS", scripted_checks.READERS)
    monkeypatch.setattr(checks, "_pool", DeadlinePool())  # another test's check may still hang in the shared one
    monkeypatch.setattr("podthaw_cli.backends.bundle._LOCAL_SECONDS", 0)
    return FakeNode(tmp_path / "node", "v2").root


def capture(root):
    path = root.parent / "recording"
    in_process("capture", path, "--local", "--root", root, "--samples", 1)
    return path


def status_in(*source):
    [node] = json.loads(in_process("top", "nodes", *source, "-o", "json").out)["items"]
    return node["status"]


def test_a_capture_its_stripped_copy_and_this_machine_give_the_same_findings(root):
    script(root, "kubelet", DEAD)
    script(root, "disk", unread="statfs hangs")
    recording, copy = capture(root), root.parent / "copy.tar.gz"
    in_process("capture", copy, "--from", recording)
    for source in (("--from", recording), ("--from", copy), ("--local", "--root", root)):
        status = status_in(*source)
        assert [(c["type"], c["message"]) for c in status["conditions"]] == [(KUBELET_UNHEALTHY, DEAD.summary)]
        assert {"value": DISK_FILLING, "reason": "statfs hangs"} in status["unavailable"]
        assert KUBELET_UNHEALTHY not in status["unchecked"] and CLOCK_OFF in status["unchecked"]
        assert "KubeletUnhealthy" in (told := in_process("why", *source).out).splitlines()[0] and DEAD.summary in told


def test_a_check_that_hangs_costs_a_capture_only_its_own_facts(root, monkeypatch):
    monkeypatch.setattr(checks, "CHECKS_SECONDS", 0.5)
    script(root, "kubelet", hangs=True)
    script(root, "disk", FILLING)
    try:
        status = status_in("--from", capture(root))
    finally:
        script(root, "kubelet")
    assert KUBELET_UNHEALTHY in status["unchecked"] and status["conditions"][0]["type"] == DISK_FILLING


@pytest.mark.parametrize("damage", ['{"facts": {"find', '{"facts": 7}', "{}", '{"facts": {"divisor": 0}}'])
def test_damaged_facts_give_one_line_and_are_unchecked(root, damage):
    recording = capture(root)
    (recording / "0/sources/check-kubelet.json").write_text(damage)
    lines = in_process("describe", "node/node1", "--from", recording).out.splitlines()
    [line] = [line for line in lines if "check-kubelet.json" in line]
    assert "Not checked: kubelet" in line and "checked: disk space." in lines[1]


def test_a_recording_with_no_facts_is_unchecked_and_not_well(scene):
    list(scene.samples())
    assert status_in("--from", scene.folder)["unchecked"] == list(NODE_CONDITIONS)
    described = in_process("describe", "node/node1", "--from", scene.folder).out
    assert "(the recording was made without it)" in described and "Nothing is wrong" not in described
    assert "unchecked" in in_process("top", "nodes", "--from", scene.folder).out


def test_why_answers_from_a_capture_and_from_this_machine(root):
    script(root, "kubelet", DEAD)
    recording = capture(root)
    (recording / "node.json").write_text(json.dumps({"kind": "Node", "metadata": {"name": "node1"}}))
    for arguments in (("node/node1", "--from", recording), ("--from", recording), ("--local", "--root", root)):
        findings = json.loads(in_process("why", *arguments, "-o", "json").out)["findings"]
        assert [finding["cause"] for finding in findings] == [KUBELET_UNHEALTHY], arguments
