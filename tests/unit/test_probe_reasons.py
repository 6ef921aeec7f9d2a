"""What a checkup proves about a failing probe, and what `why` makes of it."""

import subprocess
import sys

import pytest

from podthaw.api.checkup import Checkup, Listener, ThreadWait
from podthaw.api.ending import FailedProbe
from podthaw.api.record import to_json
from podthaw.api.usage import Pressure, UsageStatus
from podthaw.explain.probes.node_view import probe_reason
from podthaw.kube.pods import pod_of
from podthaw_cli.backends.bundle import Replay
from podthaw_cli.render.checkups import print_checkups
from tests.support.dump import NOW, ago, assert_finding, container_status, running, waiting
from tests.unit.test_why_probes import HTTP, REFUSED, TIMEOUT, killed, unready

OPEN = [Listener("0.0.0.0", 8080, 0, is_own=True)]
QUEUED = [Listener("0.0.0.0", 8080, 3, is_own=True)]
ELSEWHERE = [Listener("0.0.0.0", 9090, 0, is_own=True)]
DEADLOCK = [ThreadWait(7, "app", 7, 2, "Futex", "Deadlocked", "a futex that no thread is left to wake")]
LOCK = [ThreadWait(7, "app", 7, 1, "FileLock", "Blocked", "a lock on /data/`id` that backup (PID 9) holds")]
SERVING = [ThreadWait(7, "app", 7, 1, "Socket", "WaitsForWork", "clients on TCP port 8080")]
SLEEP_LOOP = [
    ThreadWait(7, "sh", 7, 1, "Child", "Rests", "its child sleep (PID 8)"),
    ThreadWait(8, "sleep", 8, 1, "Other", "Rests", "a timer or a signal"),
]
THROTTLED = {"limit_millicores": 50, "throttled_time_percent": 95, "is_idle": False}


def checkup(container="app", since=5, **facts):
    return Checkup(container, ago(since), **({"is_idle": True, "millicores": 0} | facts))


def reason(taken, symptom=None, probe=HTTP, usage=None, killed_at=None, **container):
    spec = {"containers": [{"name": "app", "livenessProbe": probe, **container}]}
    pod = pod_of({"metadata": {"name": "web", "uid": "u"}, "spec": spec, "status": {"podIP": "10.244.0.7"}})
    failed = FailedProbe(port=probe.get("httpGet", {}).get("port"), symptom=symptom)
    settings = pod.spec.containers[0].liveness_probe
    return probe_reason(failed, taken, usage or UsageStatus(), pod, "app", settings, killed_at)


@pytest.mark.parametrize(
    ("facts", "options", "word"),
    [
        ({"listeners": QUEUED, "listen_overflows": 4} | THROTTLED, {}, "Throttled"),
        ({"listeners": QUEUED, "listen_overflows": 4, "waits": DEADLOCK}, {}, "Deadlocked"),
        ({"listeners": QUEUED, "memory_stall_percent": 60}, {}, "MemoryStalled"),
        ({"listeners": OPEN, "io_stall_percent": 90}, {}, "IOStalled"),
        ({"listeners": OPEN, "io_stall_percent": 90}, {"usage": UsageStatus(pressure=Pressure(io_uring=True))}, "NothingSeen"),
        ({"listeners": OPEN} | THROTTLED, {"symptom": "HttpStatus"}, None),
        ({"listeners": ELSEWHERE} | THROTTLED, {}, "Throttled"),
        ({"listeners": ELSEWHERE} | THROTTLED, {"ports": [{"containerPort": 9090}]}, "WrongPort"),
        ({"listeners": ELSEWHERE} | THROTTLED | {"is_idle": True}, {}, "WrongPort"),
        ({"listeners": ELSEWHERE}, {"ports": [{"containerPort": 9090}, {"containerPort": 8080}]}, "NotListening"),
        ({"listeners": [Listener("::", 8080, 0)]}, {}, "NothingSeen"),
        ({"listeners": [Listener("10.9.9.9", 8080, 0)]}, {}, "WrongAddress"),
        ({"listeners": []}, {"probe": {"exec": {}}}, "NothingSeen"),
        ({"listeners": []}, {"probe": {"httpGet": {"port": 8080, "host": "db"}}}, None),
        ({"waits": DEADLOCK}, {"probe": {"httpGet": {"port": 15020, "path": "/app-health/app/livez"}}, "symptom": "HttpStatus"}, "Deadlocked"),
        ({"listeners": [], "since": 30}, {"killed_at": NOW}, "NotListening"),
        ({"listeners": [], "since": 60}, {"killed_at": NOW}, None),
        ({"millicores": None}, {}, None),
    ],
)  # fmt: skip
def test_the_deciding_fact(facts, options, word):
    seen = reason(checkup(**facts), **options)
    assert (seen and seen.word) == word


def test_a_listener_that_a_prestop_hook_may_have_closed_is_only_likely_to_blame():
    assert not reason(checkup(listeners=[]), killed_at=NOW).is_likely
    assert reason(checkup(listeners=[]), killed_at=NOW, lifecycle={"preStop": {"exec": {}}}).is_likely


def test_a_path_cannot_pass_for_a_command():
    assert "/data/'id'" in reason(checkup(listeners=OPEN, waits=LOCK)).sentence


def test_the_sidecar_imports_no_analyzer_for_its_checkups():
    code = "import sys, podthaw_sidecar.checkups.watch; print('podthaw.explain.engine' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.fixture
def publish(monkeypatch):
    statuses = {}
    monkeypatch.setattr(Replay, "flagged", lambda self: statuses)
    return lambda pod, *checkups: statuses.update({pod["metadata"]["uid"]: UsageStatus(checkups=list(checkups))})


@pytest.mark.parametrize(
    ("said", "facts", "cause", "words"),
    [
        (REFUSED, {"listeners": ELSEWHERE}, "ProbeWrongPort", "readinessProbe to 9090"),
        (None, {"listeners": [Listener("127.0.0.1", 8080, 0)]}, "ListensOnLoopback", "127.0.0.1:8080"),
        (REFUSED, {"listeners": []}, "NotListening", "5 seconds ago, nothing listened on port 8080. It was idle."),
        (TIMEOUT, {"listeners": QUEUED, "listen_overflows": 2}, "ListenOverflow", "queue of port 8080 was full"),
        (TIMEOUT, {"listeners": QUEUED, "waits": DEADLOCK}, "Deadlocked", "2 threads of app (PID 7)"),
        (TIMEOUT, {"listeners": OPEN, "waits": LOCK}, "Blocked", "backup (PID 9)"),
        (TIMEOUT, {"listeners": OPEN} | THROTTLED, "Throttled", "95% of the time"),
        (TIMEOUT, {"listeners": OPEN, "waits": SERVING}, "ProbeTimeout", "saw nothing wrong: port 8080 was open"),
        ("HTTP probe failed with statuscode: 500", {"listeners": OPEN} | THROTTLED, "AppReportsUnhealthy", "500"),
    ],
)
def test_why_tells_what_the_node_saw(dump, publish, said, facts, cause, words):
    publish(unready(dump, said), checkup(**facts))
    finding = dump.finding()
    print(finding["summary"], finding["nextStep"])
    assert (finding["cause"], finding["certainty"]) == (cause, "Confirmed")
    assert words in f"{finding['summary']} {finding['nextStep']}"


@pytest.mark.parametrize("log", ["Listening on 127.0.0.1:8080", "Listening on 0.0.0.0:9090"])
def test_the_log_never_contradicts_the_kernel(dump, publish, log):
    pod = unready(dump, REFUSED, log=log)
    assert dump.causes()[0] in ("ListensOnLoopback", "ProbeWrongPort")
    publish(pod, checkup(listeners=OPEN, waits=SERVING))
    assert_finding(dump.finding(), "ProbeFails", "app (PID 7) waited for clients on TCP port 8080")
    publish(pod, checkup(listeners=[]))
    assert dump.causes() == ["NotListening"]


def test_a_checkup_of_an_earlier_run_is_not_used(dump, publish):
    publish(unready(dump, TIMEOUT, age=400), checkup(since=450, waits=DEADLOCK))
    assert dump.causes() == ["ProbeTimeout"]


def test_a_kill_is_explained_by_its_record_when_the_events_are_gone(dump):
    pod = killed(dump, said=None, kill_at=None)
    taken = checkup(listeners=QUEUED, waits=DEADLOCK)
    probe = {"port": 8080, "seen": reason(taken).sentence}
    dump.ending(pod, "LivenessProbe", 34, exitCode=143, reason="Deadlocked", probe=probe, checkup=to_json(taken))
    finding = dump.finding()
    print(finding["summary"], finding["nextStep"])
    assert_finding(finding, "Deadlocked", "is killed by its liveness probe")
    assert finding["certainty"] == "Confirmed"


def test_a_strangers_signal_is_not_taken_for_a_probes_kill(dump):
    pod = killed(dump, said=None, kill_at=None)
    assert "liveness probe" in dump.finding()["summary"]
    dump.ending(pod, "Process", 34, exitCode=143, signal="SIGTERM", sender={"command": "pkill", "origin": "Node"})
    assert "liveness probe" not in dump.finding()["summary"]


def initialising(dump, age):
    status = {"phase": "Pending", "initContainerStatuses": [container_status(running(age), "setup")]}
    spec = {"initContainers": [{"name": "setup", "image": "busybox"}]}
    return dump.pod(state=waiting("PodInitializing"), spec=spec, status=status, age=age)


@pytest.mark.parametrize(
    ("facts", "age", "words"),
    [
        ({"peers": ["10.96.0.12:5432"]}, 70, "waited for an answer from the Service db (10.96.0.12:5432)"),
        ({"peers": ["[fd00::1]:53"]}, 70, "the DNS server [fd00::1]:53"),
        ({"waits": LOCK}, 70, "that backup (PID 9) holds"),
        ({"waits": SLEEP_LOOP}, 130, "as a script does between two tries"),
        ({"waits": SLEEP_LOOP}, 70, None),
        ({"peers": ["10.96.0.12:5432"], "is_idle": False}, 130, None),
    ],
)
def test_an_init_container_says_what_it_waits_for(dump, publish, facts, age, words):
    dump.pod("db-0", metadata={"labels": {"app": "db"}})
    dump.add("Service", "db", spec={"clusterIP": "10.96.0.12", "selector": {"app": "db"}, "ports": [{"port": 5432}]})
    publish(initialising(dump, age), checkup("setup", **facts))
    if words is None:
        assert dump.causes() == []
    else:
        assert_finding(dump.finding(), "InitContainerWaits", words)


def test_a_pod_that_nothing_explains_says_what_its_threads_wait_for(dump, publish):
    publish(dump.pod(state=running(600)), checkup(waits=SLEEP_LOOP))
    assert_finding(dump.finding(), "Unexplained", "sleep (PID 8) waited for a timer")


def test_describe_keeps_unread_apart_from_none(capsys):
    print_checkups([checkup(listeners=[], waits=LOCK), checkup("proxy")], NOW)
    first, second = capsys.readouterr().out.split("container proxy")
    assert "on no TCP port" in first and "backup (PID 9)" in first
    assert second.count("not read") == 2
