"""What is recorded, and what the commands make of it."""

import csv
import json
import random
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podthaw.api.record import format_time, parse_time
from podthaw.errors import UnusableInput
from podthaw.history import codec
from podthaw.history.model import (
    WHOLE,
    CgroupSeconds,
    HistoryStep,
    NodeHistory,
    PodPast,
    PodRun,
    PodSeconds,
    RecordedProcess,
)
from podthaw.history.steps import Downsampler, add_to_distribution, merge_steps, percentile, steps_of
from podthaw.usage.status import pod_usage
from podthaw_cli.times import parse_moment
from podthaw_sidecar.history import answers
from tests.support.in_process import in_process
from tests.support.kube import TOP
from tests.support.simulation import MIB, SimulatedNode


@pytest.fixture
def node(tmp_path):
    with SimulatedNode(tmp_path) as node:
        yield node


def items(command, recording, *arguments):
    return json.loads(in_process(command, "--from", recording, *arguments, "-o", "json").out)["items"]


def burst(node, pod, name="reindex", seconds=5):
    process, began = pod.spawn(name, millicores=900, memory=200 * MIB), node.wall
    node.run(seconds)
    pod.end(process)
    return began


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_burst_is_found_to_the_second_with_its_process_after_the_sidecar_was_replaced(tmp_path, version):
    with SimulatedNode(tmp_path, version) as node:
        pod = node.pod("web")
        pod.main.millicores = 30
        node.run(67)
        began = burst(node, pod)
        node.run(20)
        node.stop_sidecar()
        node.run(8)
        node.start_sidecar()
        node.run(30)
        recording = node.save()
    [item] = items("history", recording, "web")
    hot = [point for point in item["points"] if point.get("millicores", 0) > 100]
    assert [parse_time(point["at"]) - began for point in hot] == [0, 1, 2, 3, 4]
    assert {(p["millicores"], p["workingSetBytes"]) for p in hot} == {(930, 210 * MIB)}
    assert {(p["busiestProcesses"][0]["command"], p["largestProcess"]["command"]) for p in hot} == {("reindex",) * 2}
    assert max(point.get("millicores", 0) for point in item["containers"][0]["points"]) == 930
    result = in_process("history", "--from", recording, "web")
    assert "930m" in result.out and "reindex (PID 101) in app, 900m" in result.out
    assert "node1 was not watched for" in result.err
    [then] = items("top", recording, "--at", format_time(began + 10))
    assert (then["status"]["cpu"]["millicores"], then["status"]["cpu"]["peakMillicores"]) == (330, 930)
    assert "reindex" in in_process("top", "--from", recording, "--processes", "--at", format_time(began + 10)).out


def test_seconds_in_which_nobody_watched_are_absent_and_not_zero(node):
    node.pod("web").main.millicores = 30
    node.run(50)
    node.stop_sidecar()
    stopped = node.wall
    node.run(60)
    node.start_sidecar()
    node.run(20)
    steps = node.past("web").steps[WHOLE]
    assert {step.millicores for step in steps} <= {30, None}
    assert not [step for step in steps if stopped <= step.at < stopped + 59]
    assert stopped - max(step.until for step in steps if step.until <= stopped) <= 15


def test_steps_have_the_length_that_was_asked_for_also_of_a_young_pod_and_in_a_recording(node):
    node.pod("web").main.millicores = 30
    node.run(400)
    from_the_node = [step.seconds for step in node.past("web", points=40, step_seconds=90).steps[WHOLE]]
    table = in_process("history", "web", "--from", node.save(), "--since=1h", "--step=90s", "-o", "csv").out
    recorded = [int(row["seconds"]) for row in csv.DictReader(table.splitlines()) if not row["container"]]
    assert recorded == from_the_node and set(recorded[1:-1]) == {90}


def test_a_restart_keeps_a_burn_sustained_and_the_highest_values_but_only_if_it_burned_on(node):
    steady, paused = node.pod("steady"), node.pod("paused")
    steady.main.millicores = paused.main.millicores = 1000
    steady.main.memory = 500 * MIB
    node.run(40)
    steady.main.memory = 20 * MIB
    node.run(120)
    node.stop_sidecar()
    paused.main.millicores = 0
    node.run(40)
    paused.main.millicores = 1000
    node.start_sidecar()
    node.run(4)
    usages = [pod_usage(node.sampler.history(pod.uid), None, 0, 15) for pod in (steady, paused)]
    assert [usage.cpu.pattern for usage in usages] == ["Sustained", "Spike"]
    assert usages[0].memory.highest_working_set_bytes == 500 * MIB


def test_a_job_of_three_seconds_fails_check_long_after_it_and_many_others_were_deleted(node, tmp_path):
    node.run(20)
    job = node.pod("import-x", job="import")
    job.main.millicores = 500
    node.run(1)
    job.touch_memory(1024 * MIB)
    node.run(2)
    job.finish()
    node.run(2)
    job.delete()
    for number in range(12):
        harmless = node.pod(f"harmless-{number}")
        node.run(3)
        harmless.delete()
    node.run(300)
    junit, summary = tmp_path / "junit.xml", tmp_path / "summary.md"
    check = ("check", "--from", node.save(), "--junit", junit, "--markdown", summary)
    result = in_process(*check, "--max-memory=256Mi", status=1)
    assert "Checked 13 pods" in result.out and "1 problem" in result.out and "used 1024Mi of 256Mi" in result.out
    assert "server" not in result.out  # it held 10Mi, and whatever took the rest was never seen
    suite = ElementTree.parse(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("13", "1")
    assert suite.find("testcase[@name='import-x']/failure").get("type") == "OverMemoryBudget"
    assert "| OverMemoryBudget | shop | import-x |" in summary.read_text()
    assert "Checked 0 pods" in in_process(*check, "--max-memory=256Mi", "--since=4m", "--allow-empty").out
    in_process(*check, "--max-memory=2Gi")


def test_a_peak_is_laid_at_no_small_processs_door_and_a_sandbox_is_no_container(node):
    pod = node.pod("web")
    pod.main.millicores = 100
    pod.cgroup.container("sandbox").set_memory(MIB)
    node.run(20)
    pod.touch_memory(900 * MIB)
    node.run(20)
    assert node.past("web").steps.keys() == {WHOLE, "app"}
    lines = in_process("history", "--from", node.save(), "web").out.splitlines()
    assert [line.split()[2:] for line in lines if line.startswith("  memory")] == [["900Mi", "-"]]


def test_the_highest_second_of_memory_names_a_process_that_ended_in_it():
    kib = [1000, 300_000, 300_000, 302_000, 1000, 1000, 250_000]
    largest = {1: [RecordedProcess(7, "import", None, 290 * MIB)], 3: [RecordedProcess(1, "pause", None, MIB)]}
    largest[6] = [RecordedProcess(8, "later", None, 295 * MIB)]
    [(_, step)] = steps_of(PodSeconds(0, 7, {WHOLE: CgroupSeconds([0], kib)}, largest), 10)
    assert (step.memory_peak_at, step.largest.command) == (3, "import")


def test_recommend_gives_the_same_span_in_its_table_and_its_note(node):
    node.pod("web").main.millicores = 100
    node.run(230)
    text = in_process("recommend", "--from", node.save()).out
    assert " 3m " in text and "run well for 3 minutes" in text


def test_what_was_not_measured_fails(node):
    node.run(20)
    unseen = node.pod("blink", job="blink")
    unseen.finish()
    node.run(20)
    unseen.delete()
    node.run(20)
    node.stop_sidecar()
    node.run(60)
    node.start_sidecar()
    node.run(30)
    recording = node.save()
    assert "blink" in in_process("check", "--from", recording, "--max-memory=1Gi", status=1).out
    assert "0 problems" in in_process("check", "--from", recording).out
    assert "node1 was not watched for" in in_process("check", "--from", recording, "--since=10m", status=1).out
    in_process("check", "--from", recording, "--since=20s", "--allow-empty")
    assert "was never sampled" in in_process("history", "--from", recording, "blink", status=2).err


def test_kills_restarts_and_conditions_are_marked_and_a_pods_text_stays_text(node):
    pod = node.pod("web")
    pod.limit_bytes, pod.main.millicores, pod.main.memory = 100 * MIB, 100, 50 * MIB
    for cgroup in (pod.cgroup, pod.app):
        cgroup.set_quota(100)
    node.run(30)
    pod.throttled_share = 0.9
    node.run(90)
    pod.throttled_share = 0
    burst(node, pod, "=cmd|\x1b[2J")
    pod.oom_kills = 1
    node.run(15)
    pod.restart("OOMKilled")
    node.run(90)
    recording = node.save()
    marks = {mark["type"]: mark for mark in items("history", recording, "web")[0]["marks"]}
    assert {"Throttled", "OOMKilled", "Restarted"} <= marks.keys() and "until" in marks["Throttled"]
    text = in_process("history", "--from", recording, "web").out
    assert "\x1b" not in text and all(f"\n  {symbol} " in text for symbol in "~KR")
    rows = list(csv.DictReader(in_process("history", "--from", recording, "web", "-o", "csv").out.splitlines()))
    assert {row["busiestProcess"][:5] for row in rows} == {"", "serve", "'=cmd"}
    assert any("OOMKilled" in row["marks"] for row in rows)
    failed = in_process("check", "--from", recording, "--fail-on=Throttled", status=1).out
    assert "Throttled" in failed and "OOMKilled" in failed


def test_a_workload_has_all_its_pods_and_a_cron_job_all_its_jobs(node):
    for number in range(3):
        job = node.pod(f"report-{number}", job=f"report-2946000{number}")
        job.main.millicores, job.main.memory = 400, (80 + 10 * number) * MIB
        node.run(20)
        job.finish()
        node.run(4)
    node.pod("other")
    node.run(20)
    recording = node.save()
    assert [item["ending"] for item in items("history", recording, "cj/report")] == ["Succeeded"] * 3
    assert len(items("history", recording, "job/report-29460001")) == 1
    assert "cronjob/report, 3 pods" in in_process("history", "--from", recording, "cronjob/report").out
    [advice] = items("recommend", recording, "cronjob/report")
    assert advice["recommended"]["requestMillicores"] == 460 and advice["recommended"]["limitBytes"] == 130 * MIB
    assert "jobTemplate:" in in_process("recommend", "--from", recording, "cj/report", "-o", "patch").out
    assert "has no history" in in_process("history", "--from", recording, "deploy/report", status=2).err


def test_recommend_fits_known_use_allows_for_throttling_and_kills_and_lowers_nothing_early(node):
    pods = {name: node.pod(name, requests={"cpu": "2", "memory": "400Mi"}) for name in ("steady", "held", "killed")}
    for pod in pods.values():
        pod.main.millicores, pod.main.memory = 200, 100 * MIB
    pods["held"].throttled_share, pods["killed"].limit_bytes = 0.5, 400 * MIB
    for cgroup in (pods["held"].cgroup, pods["held"].app):
        cgroup.set_quota(200)
    node.run(300)
    burst(node, pods["steady"], seconds=2)
    pods["killed"].oom_kills = 1
    node.run(120)
    recording = node.save()
    early = {item["workload"]: item for item in items("recommend", recording)}
    assert len(early) == 3 and all(i["raisesOnly"] and "takes 24 hours" in i["notes"][-1] for i in early.values())
    assert "recommended" not in early["Pod/steady"]
    assert "nothing to patch" in in_process("recommend", "--from", recording, "-o", "patch", status=2).err
    found = {item["workload"]: item for item in items("recommend", recording, "--min-span=5m")}
    steady, held, killed = (found[f"Pod/{name}"] for name in pods)
    assert steady["observedSeconds"] == pytest.approx(422, abs=2) and steady["current"]["requestMillicores"] == 2000
    assert 230 <= steady["recommended"]["requestMillicores"] <= 240
    assert steady["recommended"]["requestBytes"] == 120 * MIB and steady["recommended"]["limitBytes"] == 390 * MIB
    assert held["recommended"]["limitMillicores"] == 400 and "throttled it in 50%" in held["notes"][0]
    assert killed["recommended"]["limitBytes"] == 600 * MIB and "OOM-killed 1 time" in killed["notes"][0]
    patch = in_process("recommend", "--from", recording, "steady", "--min-span=5m", "-o", "patch", status=2).err
    assert patch.count("cpu:") == 1 and "memory: 390Mi" in patch


def test_a_recording_of_history_format_1_is_read():
    [item] = items("history", TOP / "tests/released/history-1.tar.gz", "web")
    assert max(point.get("peakMillicores", 0) for point in item["points"]) == 930


_COLUMN = st.lists(st.none() | st.integers(0, 10**6), min_size=15, max_size=15)


@given(st.lists(st.tuples(_COLUMN, _COLUMN), min_size=1, max_size=12), st.sampled_from([1, 2, 10, 60, 3600]))
def test_downsampling_keeps_every_peak_and_its_second(batches, length):
    downsampler = Downsampler(length)
    for number, columns in enumerate(batches):
        at = 7007 + 15 * number
        for key, step in steps_of(PodSeconds(at, at + 15, {WHOLE: CgroupSeconds(*columns)}), length):
            downsampler.add(key, step)
    cpu, kib = ([value for batch in batches for value in batch[index]] for index in (0, 1))
    whole = merge_steps(downsampler.steps().get(WHOLE) or [HistoryStep(0, 0, 0)])
    for column, peak, at, unit in (
        (cpu, whole.peak_millicores, whole.cpu_peak_at, 1),
        (kib, whole.peak_working_set_bytes, whole.memory_peak_at, 1024),
    ):
        assert peak == max((value * unit for value in column if value is not None), default=None)
        assert peak is None or column[at - 7007] * unit == peak


@pytest.mark.parametrize("percent", [50, 90, 99])
def test_a_percentile_is_within_two_percent(percent):
    chance, distribution = random.Random(percent), {}
    values = sorted(round(chance.lognormvariate(8, 1.5)) for _ in range(2000))
    add_to_distribution(distribution, [*values, None])
    assert percentile(distribution, percent) == pytest.approx(values[20 * percent - 1], rel=0.021)
    assert percentile({}, percent) is None


def test_a_large_answer_goes_in_parts_and_a_bad_one_is_refused():
    noise = random.Random(0)
    steps = [HistoryStep(at, at + 1, 1, noise.random(), noise.getrandbits(60)) for at in range(1, 40_000)]
    report = NodeHistory("node1", [PodPast(PodRun("u", "shop", "web"), {WHOLE: steps})])
    parts = codec.report_to_parts(report)
    assert len(parts) > 1 and codec.report_from_parts(parts) == report
    steps[0].until = 1 << 60
    for bad in (parts[:1], ["?"], codec.report_to_parts(report)):
        with pytest.raises(codec.UnreadableHistory):
            codec.report_from_parts(bad)
    with pytest.raises(codec.UnreadableHistory, match="format 2"):
        codec.decode_reports(b'{"format": 2, "reports": 7}')


def test_times():
    now = parse_time("2026-01-31T02:00:00Z")
    assert parse_moment("--at", "1h30m", now) == now - 5400
    assert format_time(parse_moment("--at", "3:10Z", now)) == "2026-01-30T03:10:00Z"
    assert format_time(parse_moment("--at", "2026-01-31T02:30+01:00", now)) == "2026-01-31T01:30:00Z"
    for text in ("", "soon", "25:00", "-5m", "2026-02-01T00:00Z", "99999-01-01"):
        with pytest.raises(UnusableInput, match="--at"):
            parse_moment("--at", text, now)


@pytest.mark.parametrize("command", [("history", "x"), ("recommend",), ("top", "--at=1m"), ("check", "--since=1m")])
def test_a_recording_without_a_history_says_how_to_get_one(command):
    result = in_process(*command, "--from", TOP / "tests/recordings/frozen-v1.tar.gz", status=2)
    assert "capture --node --since" in result.err


def test_a_namespace_that_asks_too_often_is_told_so_then_ignored_and_costs_others_nothing(node, monkeypatch):
    written, asking = [], answers.HistoryResponder(node.context, node.pods, node.recorder, lambda: None)
    monkeypatch.setattr(answers, "time", SimpleNamespace(monotonic=lambda: node.now, sleep=lambda _: None))
    monkeypatch.setattr(node.api, "create", lambda kind, document: written.append(document))
    node.context.settings.sidecars = 5000
    for number, namespace in enumerate(["greedy"] * 8 + ["shop"]):
        metadata = {
            "name": "r",
            "namespace": namespace,
            "uid": str(number),
            "creationTimestamp": format_time(node.wall),
        }
        asking.cache._store(str(number), {"metadata": metadata, "spec": {}})
    asking.step()
    told = [(d["metadata"]["namespace"], codec.report_from_parts([d["status"]["data"]]).problem) for d in written]
    refusals = [("greedy", f"this namespace has asked too often: try again in {wait} s") for wait in (150, 150, 150)]
    assert told == [("greedy", None)] * 3 + refusals + [("shop", None)]


@pytest.mark.parametrize("nodes", [200, 5000])
def test_a_namespace_that_waits_as_long_as_it_was_told_is_answered(node, monkeypatch, nodes):
    written, asking = [], answers.HistoryResponder(node.context, node.pods, node.recorder, lambda: None)
    monkeypatch.setattr(answers, "time", SimpleNamespace(monotonic=lambda: node.now, sleep=lambda _: None))
    monkeypatch.setattr(node.api, "create", lambda kind, document: written.append(document))
    node.context.settings.sidecars = nodes

    def refusal():
        uid = str(len(written))
        metadata = {"name": "r", "namespace": "shop", "uid": uid, "creationTimestamp": format_time(node.wall)}
        asking.cache._store(uid, {"metadata": metadata, "spec": {}})
        asking.step()
        return codec.report_from_parts([written[int(uid)]["status"]["data"]]).problem

    for _ in range(3):
        told = next(filter(None, (refusal() for _ in range(100))))
        node.now += int(told.split()[-2])
        assert refusal() is None
