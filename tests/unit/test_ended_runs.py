"""Which runs a sequence of pod statuses tells of, and what is kept and reported of them."""

import json

from podthaw.api.ending import Ending
from podthaw.api.record import to_json
from podthaw.history import runs as history
from podthaw.history.model import HistoryMark
from podthaw_sidecar.endings.reports import EndedRun, EndingReports
from podthaw_sidecar.endings.runs import Runs
from podthaw_sidecar.trimming import trimmed_pod

RUNNING = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}
LOST = {"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown"}}
WAITING = {"waiting": {"reason": "CrashLoopBackOff"}}
AT = "2026-01-01T00:01:00Z"


def exited(key, code=1):
    return {"terminated": {"containerID": f"cri-o://{key}", "exitCode": code, "message": "hunter2"}}


def pod(key, state, last=None, container=None, uid="u", annotations=None, **status):
    own = {"name": "app", "containerID": f"cri-o://{key}", "state": state, "lastState": last or {}}
    return trimmed_pod(
        {
            "metadata": {"name": "web", "namespace": "shop", "uid": uid, "annotations": annotations or {}},
            "spec": {"containers": [{"name": "app", "image": "web:1"} | (container or {})]},
            "status": {"containerStatuses": [own], **status},
        }
    )


def handed_out(*versions):
    """Each version is seen long after the one before."""
    runs, found = Runs(), []
    for number, version in enumerate(versions):
        runs.see(version, 100 * number)
        for run in [run for run in runs.waiting.values() if run.is_settled(100 * number + 50)]:
            runs.hand_out(run, 100 * number)
            found.append(run)
        runs.forget_old([version], 100 * number)
    return found


def codes(*versions):
    return [(run.id, run.terminated.exit_code) for run in handed_out(*versions)]


def test_an_end_counts_once_however_long_the_status_repeats_it():
    again = [pod("b", RUNNING, exited("a"))] * 20
    assert codes(pod("a", RUNNING), pod("a", exited("a")), pod("a", WAITING, exited("a")), *again) == [("a", 1)]


def test_a_run_that_no_status_showed_ending_is_not_dropped():
    assert sorted(codes(pod("a", RUNNING), pod("c", RUNNING, exited("b")))) == [("a", None), ("b", 1)]


def test_a_lost_container_is_the_one_that_ran_and_no_other():
    [run] = handed_out(pod("a", RUNNING), pod("b", RUNNING, LOST), pod("b", RUNNING, LOST))
    assert run.id == run.terminated.container_id == "a" and run.terminated.was_lost and run.terminated.started_at
    # The kubelet also says this of a container that waited for its restart when its pod was deleted.
    assert codes(pod("a", WAITING, exited("a")), pod("a", LOST, exited("a"))) == [("a", 1)]
    assert codes(pod("a", LOST, exited("a"))) == [("a", 1)]


def test_only_a_change_that_restarts_the_container_counts_as_a_replacement():
    def was_replaced(before, after):
        [run] = handed_out(pod("a", RUNNING, container=before), pod("b", RUNNING, exited("a", 143), after))
        return run.was_replaced

    small, large = ({"resources": {"limits": {"memory": size}}} for size in ("1Gi", "2Gi"))
    policy = {"resizePolicy": [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]}
    assert was_replaced({}, {"image": "web:2"}) and was_replaced(small | policy, large | policy)
    assert not was_replaced(small, large) and not was_replaced(small | policy, small | policy)


def test_a_static_pod_runs_on_under_a_new_mirror():
    runs, mirror = Runs(), {"kubernetes.io/config.mirror": "hash"}
    runs.see(first := pod("a", RUNNING, annotations=mirror), 0)
    runs.pod_is_gone(first, 1)
    runs.see(pod("a", RUNNING, annotations=mirror, uid="second"), 2)
    assert not runs.waiting and [run.id for run in runs.of_pod("hash")] == ["a"]


def test_a_pod_that_claims_the_cgroup_of_a_gone_one_does_not_get_its_ending():
    runs = Runs()
    runs.see(victim := pod("a", RUNNING), 0)
    runs.pod_is_gone(victim, 1)
    metadata = {"name": "web", "namespace": "other", "uid": "x", "annotations": {"kubernetes.io/config.mirror": "u"}}
    runs.see(trimmed_pod({"metadata": metadata}), 2)
    assert runs.waiting["a"].pod is victim


def test_a_trimmed_pod_keeps_what_an_ending_needs_and_no_foreign_text():
    ports = [{"name": f"p{number}", "containerPort": number} for number in range(1, 500)]
    container = {"ports": ports, "livenessProbe": {"httpGet": {"port": "p400"}}}
    disruption = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": "hunter2"}
    kept = pod("a", exited("a"), container=container, conditions=[disruption], podIP="10.0.0.1")
    [spec] = kept.spec.containers
    assert len(spec.ports) == 17 and spec.ports[-1].container_port == 400 and spec.liveness_probe
    assert (kept.disruption.reason, kept.status.pod_ip) == ("PreemptionByScheduler", "10.0.0.1")
    assert not kept.has_details and "hunter2" not in json.dumps(to_json(kept))


def test_a_storm_is_counted_exactly_and_logged_within_bounds(capfd):
    reports = EndingReports("node")
    ended = EndedRun(pod("a", exited("a")), "a", Ending("app", AT, "Itself", 1, AT, message="two\nlines\x1b"))
    for _ in range(1000):
        reports.add(ended, 0)
    reports.add(ended, 60)
    lines = list(map(json.loads, capfd.readouterr().out.splitlines()))
    assert (reports.counts["Itself"], len(reports.for_history), len(lines)) == (1001, 500, 301)
    assert lines[-1]["skippedBefore"] == 700


def test_an_ending_is_listed_once_beside_its_restart_and_its_oom_kill():
    def marks_of(key, at, by):
        restart = HistoryMark("Restarted", key, at, at, "", container="app")
        return [history.ended_mark(key, at, Ending("app", AT, by, 1, AT)), restart]

    kill = HistoryMark("OOMKilled", "k", 999, 999, "", container="app")
    marks = [*marks_of("a", 100, "Fault"), marks_of("b", 500, "Itself")[1], kill, *marks_of("c", 1000, "OOMKiller")]
    listed = [(mark.type, mark.key) for mark in history.each_ending_once(marks)]
    assert listed == [("Ended", "a"), ("Restarted", "b"), ("OOMKilled", "k")]


def test_a_pod_that_obeyed_a_probe_is_no_success_even_if_it_was_first_stored_as_one():
    done = pod("a", exited("a", 0), phase="Succeeded")
    first, later = history.run_of(done, None, False), history.run_of(done, None, False, ended_badly=True)
    assert (first.ending, history.merge_runs(first, later, 0).ending) == ("Succeeded", "Failed")
    assert history.merge_runs(later, first, 0).ending == "Failed"
