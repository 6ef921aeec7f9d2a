"""The timeline of `why --since`."""

import pytest

from podthaw.api.ending import Ending
from podthaw.history import codec
from podthaw.history.model import WHOLE, HistoryMark, HistoryStep, NodeHistory, PodPast, PodRun
from podthaw.history.runs import ended_mark
from tests.support.dump import HASH, NOW, ago, condition, ended, merged

API = "Deployment/api"
REVISION = "deployment.kubernetes.io/revision"


def lines(dump, *arguments):
    return [
        (entry["at"], entry["subject"]["name"], entry["summary"], entry["count"])
        for entry in dump.answer(*arguments, "--since", "12h")["timeline"]
    ]


def past(name, ended_since, ending="Deleted", marks=(), workload=API, labels=None):
    run = PodRun(f"uid-of-{name}", "shop", name, workload, labels or {"app": "api"}, ending=ending, marks_endings=True)
    return PodPast(run, {WHOLE: [HistoryStep(NOW - 40000, NOW - ended_since, 1)]}, list(marks))


def killed(since, by="LivenessProbe"):
    ending = Ending("app", ago(since), by, 1, ago(since), message=f"Container app was killed {since} s ago.")
    ending.exit_code = 137
    return ended_mark(f"run-{since}", NOW - since, ending)


def with_history(dump, *pasts):
    report = NodeHistory("node1", list(pasts), [(NOW - 86400, NOW)])
    (dump.write() / "history.json").write_bytes(codec.encode_reports([report]))


@pytest.fixture
def rolled_out(dump):
    """Revision 2 came five hours ago."""
    deployment, first = dump.deployment(ready=1, age=86400)
    deployment["metadata"] |= {"generation": 2, "annotations": {REVISION: "2"}}
    template = dump.template("api", {"image": "example.com/api:2"})
    spec = merged(first["spec"], {"template": {"spec": template["spec"]}})
    metadata = {key: first["metadata"][key] for key in ("labels", "ownerReferences")} | {"annotations": {REVISION: "2"}}
    second = dump.add("ReplicaSet", "api-5d8f7c6b9", metadata, 5 * 3600, spec=spec)
    return deployment, first, second


def test_the_night_is_told_in_order(dump, rolled_out, monkeypatch):
    _, _, second = rolled_out
    dump.pod("api-now", owner=second)
    dump.node1["status"]["conditions"][0]["lastTransitionTime"] = ago(3000)
    dump.event(dump.node1, "Rebooted", "Node node1 has been rebooted", 3060)
    throttled = HistoryMark("Throttled", "k", NOW - 17000, NOW - 15000, "Container app is throttled.")
    kills = [killed(since) for since in (16500, 16200, 15900, 7200)]
    with_history(dump, past("api-old", 17900), past("api-slow", 7000, marks=[throttled, *kills]))
    dump.ending("api-slow", "LivenessProbe", 7200, workload=API, exitCode=137, count=4, firstAt=ago(16500))
    probe_kill = "container app was killed by its liveness probe"
    assert lines(dump, "-n", "shop") == [
        (ago(18000), "api", "rolled out revision 2: image api:1 → api:2", 1),
        (ago(17900), "api", "a pod was deleted", 1),
        (ago(17000), "api", "Throttled (the pod's own CPU limit holds it back)", 1),
        (ago(16500), "api", probe_kill, 3),
        (ago(7200), "api", probe_kill, 1),
        (ago(7000), "api", "a pod was deleted", 1),
        (ago(3060), "node1", "was rebooted", 1),
        (ago(3000), "node1", "became Ready again", 1),
    ]
    text = dump.run("-n", "shop", "--since", "12h").out
    print(text, dump.run("-n", "shop", "--since", "12h", "-o", "wide"))
    assert text.index("Next step") < text.index("Timeline since") and "3 times until" in text and "for 33m" in text


def test_a_rollback_is_dated_by_its_pods_and_not_by_its_replica_set(dump, rolled_out):
    deployment, first, _ = rolled_out
    deployment["metadata"]["annotations"][REVISION] = "3"
    first["metadata"]["annotations"] = {REVISION: "3", f"{REVISION}-history": "1"}
    dump.pod(f"api-{HASH}-new", owner=first, age=900)
    back = "rolled back to revision 1, as revision 3: image api:2 → api:1"
    assert [line[::2] for line in lines(dump)][1:] == [(ago(900), back)]


def test_a_rollback_whose_time_is_lost_is_listed_as_not_covered(dump, rolled_out):
    deployment, first, _ = rolled_out
    deployment["metadata"]["annotations"][REVISION] = "3"
    first["metadata"]["annotations"] = {REVISION: "3", f"{REVISION}-history": "1"}
    dump.pod(f"api-{HASH}-old", owner=first, age=80000)
    assert "when deployment/api was rolled back as revision 3" in dump.run("--since", "12h").err


def test_the_api_alone_gives_a_timeline_and_says_what_is_missing(dump):
    _, replica_set = dump.deployment(ready=1, age=86400)
    dump.pod(f"api-{HASH}-now", owner=replica_set, age=80000, restarts=1, last=ended(137, "OOMKilled", 9000, 7200))
    gone = {"kind": "Pod", "metadata": {"name": f"api-{HASH}-gone", "namespace": "shop", "uid": "g"}}
    dump.event(gone, "Killing", "Container app failed liveness probe, will be restarted", 1500, 2400, count=4)
    dump.event(gone, "Killing", "Stopping container app", 1400)
    failed = condition("Failed", True, "BackoffLimitExceeded", since=600)
    dump.add("Job", "report", spec={"template": dump.template("report")}, status={"conditions": [failed]})
    assert lines(dump) == [
        (ago(7200), "api", "container app was OOM-killed", 1),
        (ago(2400), "api", "container app was killed by its liveness probe", 4),
        (ago(600), "report", "failed (BackoffLimitExceeded)", 1),
    ]
    err = dump.run("--since", "12h").err
    assert "the endings of pods that are gone (not saved: add kubectl get podsnapshots" in err
    assert "endings whose records have expired or passed the cap" in err


def test_an_ending_that_every_source_knows_is_told_once(dump):
    pod = dump.pod(age=80000, restarts=1, last=ended(137, since=900))
    dump.event(pod, "Killing", "Container app failed liveness probe, will be restarted", 930)
    dump.ending(pod, "LivenessProbe", 900, exitCode=137)
    restarted = HistoryMark("Restarted", "run-897", NOW - 897, NOW - 897, "", "Error", "app")
    with_history(dump, past("api-x2k9p", 0, None, [killed(897), restarted], workload=None))
    assert [line[3] for line in lines(dump)] == [1]


def test_the_history_answers_for_gone_pods_that_no_record_lists(dump):
    dump.pod("other")
    done = past("report-1", 500, "Succeeded", workload="Job/report", labels={"app": "report"})
    with_history(dump, past("api-killed", 600, marks=[killed(700, "GracePeriod")]), past("api-clean", 900), done)
    assert dump.finding("api-killed")["summary"].startswith("Container app was killed 700 s ago.")
    assert dump.answer("api-clean")["gone"].startswith(
        f"pod/api-clean -n shop was deleted at {ago(900)} on node1, and stopped in time"
    )
    assert f"completed at {ago(500)}" in dump.answer("report-1")["gone"]
    assert [line[2] for line in lines(dump, "-l", "app=report")] == ["a pod completed"]


def test_an_older_sidecars_history_does_not_say_that_a_pod_stopped_in_time(dump):
    old = past("api-old", 900)
    old.run.marks_endings = False
    with_history(dump, old)
    assert dump.answer("api-old")["gone"].endswith("before its node recorded how containers end.")


@pytest.mark.parametrize(
    ("by", "fields", "words"),
    [
        ("Fault", {"reason": "Abort", "signal": "SIGSEGV"}, "aborted"),
        (
            "Fault",
            {"reason": "Segfault", "fault": {"command": "a", "library": "libz.so.1"}},
            "crashed with a segmentation fault in libz.so.1",
        ),
        (
            "LivenessProbe",
            {"reason": "Throttled", "status": {"cpu": {"limitMillicores": 50}}},
            "was killed by its liveness probe: it was throttled by its CPU limit of 50m",
        ),
        ("StartupProbe", {"probe": {"status": 500}}, "was killed by its startup probe, which got status 500"),
        (
            "Eviction",
            {"reason": "NodePressure", "eviction": {"resource": "memory"}},
            "was evicted because its node ran short of memory",
        ),
        ("FromANewerPodthaw", {"reason": "NewWord"}, "ended"),
    ],
)
def test_a_line_has_the_deciding_fact_in_words(dump, by, fields, words):
    dump.ending("gone", by, **fields)
    assert [line[2] for line in lines(dump)] == [f"container app {words}"]


def test_the_latest_endings_limit_is_not_given_for_one_hours_before(dump):
    oom = {"oom": {"limitBytes": 1 << 29}}
    earlier = [(9000, "api-a"), (90, "api-b")]
    dump.ending("api-c", "OOMKiller", workload=API, earlier=earlier, reason="ContainerLimit", status=oom)
    killed_at = "container app was OOM-killed at its memory limit"
    assert [line[2:] for line in lines(dump)] == [(killed_at, 1), (f"{killed_at} of 512Mi", 2)]


def test_a_long_night_is_cut_to_what_tells_the_most(dump, rolled_out):
    dump.pod("api-now", owner=rolled_out[2])
    with_history(dump, *(past(f"db{n}-0", 100 + n, workload=f"StatefulSet/db{n}") for n in range(60)))
    text = dump.run("--since", "12h").out
    assert text.count("was deleted") == 24 and "rolled out revision 2" in text and "And 36 more" in text
    assert dump.run("--since", "12h", "-o", "wide").out.count("was deleted") == 60
