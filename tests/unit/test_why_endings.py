"""`why` with the nodes' records of endings: for pods in trouble, for pods that are gone, and from hostile files."""

import json

import pytest
import yaml

from podthaw.bundle import archive
from podthaw.bundle.recording import pack_recording, unpack_recording
from podthaw_cli.times import local_time
from tests.support.dump import HASH, NOW, ago, assert_finding, condition, ended, waiting
from tests.support.in_process import in_process

API = "Deployment/api"
LIMITED = {"resources": {"limits": {"memory": "256Mi"}}}
BY_CRON = {
    "exitCode": 137,
    "signal": "SIGKILL",
    "reason": "FromNode",
    "sender": {"pid": 4242, "command": "pkill", "origin": "Node", "unit": "cron.service"},
}
OOM = {
    "oom": {
        "scope": "Container",
        "limitBytes": 256 << 20,
        "victims": [{"pid": 7, "command": "java", "rssBytes": 1 << 27}],
    }
}


def looping(dump, code=137, reason="Error", name="api-x2k9p", owner=None, run="ab12", **options):
    last = ended(code, reason, containerID=f"containerd://{run}")
    return dump.pod(name, waiting("CrashLoopBackOff"), owner=owner, restarts=5, last=last, **options)


def test_the_sender_decides_over_the_guess_of_an_oom_kill(dump):
    pod = looping(dump, container=LIMITED)
    guess = dump.finding()
    assert (guess["cause"], guess["certainty"]) == ("OOMKilled", "Likely")
    assert "DaemonSet records who ended it" in guess["nextStep"]
    dump.ending(pod, "Process", **BY_CRON)
    answer = dump.answer()
    [finding] = answer["findings"]
    assert_finding(finding, "KilledByProcess", "SIGKILL from pkill (PID 4242) on the node, in cron.service")
    assert finding["certainty"] == "Confirmed" and "5 restarts" in finding["summary"]
    assert "DaemonSet" not in finding["nextStep"] and "timeline" not in answer


@pytest.mark.parametrize(("code", "signal"), [(137, "SIGKILL"), (139, "SIGSEGV"), (132, "SIGILL")])
def test_a_program_that_exits_with_a_signals_code_is_explained_by_its_log(dump, code, signal):
    pod = looping(dump, code, container=LIMITED)
    dump.log(pod, "FATAL: the licence has expired")
    dump.ending(pod, "Itself", exitCode=code)
    finding = dump.finding()
    assert_finding(finding, "ApplicationError", "the licence has expired")
    assert f"chose that code itself, and got no {signal}" in finding["summary"]
    assert f"({signal})" not in finding["summary"]


def test_a_fault_has_its_address_and_library(dump):
    fault = {"command": "worker", "address": "0x10", "access": "Read", "library": "libssl.so.3"}
    dump.ending(looping(dump, 139), "Fault", exitCode=139, signal="SIGSEGV", reason="Segfault", fault=fault)
    assert_finding(dump.finding(), "ProgramFault", "read address 0x10 (a null pointer), in libssl.so.3")


def test_an_oom_kill_that_the_runtime_missed_is_confirmed_with_a_limit_to_try(dump):
    dump.ending(looping(dump, container=LIMITED), "OOMKiller", exitCode=137, reason="ContainerLimit", status=OOM)
    finding = dump.finding()
    assert_finding(finding, "OOMKilled", "The kernel chose java")
    assert finding["certainty"] == "Confirmed" and "512Mi" in finding["nextStep"]


def test_the_record_decides_over_an_event_of_an_earlier_probe_kill(dump):
    pod = looping(dump, container={"livenessProbe": {"httpGet": {"port": 8080}}})
    dump.event(pod, "Killing", "Container app failed liveness probe, will be restarted", 32, container="app")
    dump.ending(pod, "Process", **BY_CRON)
    assert dump.causes() == ["KilledByProcess"]


def test_a_pod_that_is_well_again_and_its_gone_siblings_are_one_finding(dump):
    _, replica_set = dump.deployment(ready=1, age=86400)
    pod = dump.pod(owner=replica_set, age=7000, restarts=1, last=ended(137, ran=9000, since=7000))
    dump.ending(pod, "Process", 7000, workload=API, earlier=[(9000, "api-gone")], **BY_CRON)
    assert_finding(dump.finding("--since", "12h"), "KilledByProcess", "That happened 2 times")


def test_a_limit_is_not_blamed_when_the_node_ran_out_of_memory(dump):
    pod = looping(dump, reason="OOMKilled", container=LIMITED)
    dump.ending(pod, "OOMKiller", exitCode=137, reason="NodeMemory", status={"oom": {"scope": "Node"}})
    finding = dump.finding()
    assert_finding(finding, "OOMKilledForNodeMemory", "the node ran out of memory")
    assert "512Mi" not in finding["nextStep"]


def test_a_restart_of_the_node_is_confirmed(dump):
    pod = dump.pod(state=ended(255, "Unknown"), spec={"restartPolicy": "Never"}, status={"phase": "Failed"})
    dump.ending(pod, "NodeRestart", exitCode=255, reason="Reboot")
    finding = dump.finding()
    assert (finding["cause"], finding["certainty"]) == ("EndedByNodeRestart", "Confirmed")


@pytest.mark.parametrize(
    ("of", "since", "fields", "expected"),
    [
        ("api-x2k9p", 120, {}, ("KilledByProcess", "Likely")),  # the record lags behind the loop
        ("api-x2k9p", 7200, {}, ("KilledBySignal", "Likely")),
        ("api-x2k9p", 120, {"exitCode": 143}, ("KilledBySignal", "Likely")),
        ("api-sibling", 30, {}, ("KilledBySignal", "Likely")),
        ("api-sibling", 10, {"count": 40, "firstAt": ago(900)}, ("KilledByProcess", "Likely")),  # pushed out
    ],
)
def test_a_record_that_does_not_list_the_run_is_never_confirmed(dump, of, since, fields, expected):
    _, replica_set = dump.deployment()
    looping(dump, owner=replica_set)
    dump.ending(of, "Process", since, workload=API, containerID="ffff", **BY_CRON | fields)
    finding = dump.finding()
    assert (finding["cause"], finding["certainty"]) == expected


def test_siblings_with_one_exit_code_and_two_causes_are_told_apart(dump):
    _, replica_set = dump.deployment(replicas=5)
    pods = [looping(dump, name=f"api-{number}", owner=replica_set, run=f"c{number}") for number in range(5)]
    record = dump.ending(pods[3], "OOMKiller", workload=API, exitCode=137, containerID="c3", reason="ContainerLimit")
    recent = record["status"]["ending"]["recent"]
    recent[:0] = [recent[0] | {"podName": f"api-{number}", "containerID": f"c{number}"} for number in range(3)]
    dump.ending(pods[4], "Process", workload=API, containerID="c4", **BY_CRON)
    assert sorted(dump.causes()) == ["KilledByProcess", "OOMKilled"]


def test_an_eviction_that_the_status_has_lost_comes_from_the_record(dump):
    pod = dump.pod(state=ended(0, "Completed"), status={"phase": "Succeeded"}, spec={"restartPolicy": "Always"})
    assert dump.findings() == []
    dump.ending(pod, "Eviction", exitCode=0, reason="NodePressure", eviction={"resource": "memory"})
    assert_finding(dump.finding(), "Evicted", "the node was low on memory")


def test_the_last_minute_tells_the_culprit_of_an_eviction_where_the_kubelet_names_none(dump):
    status = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory. "}
    pod = dump.pod(state=ended(137), status=status)
    assert dump.causes() == ["NodeMemoryPressure"]
    dump.ending(pod, "Eviction", exitCode=137, status={"memory": {"workingSetBytes": 3 << 30}})
    assert_finding(dump.finding(), "EvictedForOwnUse", "3072Mi")
    assert "3072Mi working set" in dump.run("-o", "wide").out


@pytest.fixture
def well(dump):
    """A Deployment that is well, after a pod of it was killed three hours ago."""
    _, replica_set = dump.deployment(ready=1, age=86400)
    dump.pod(f"api-{HASH}-now", owner=replica_set)
    return dump.ending(f"api-{HASH}-gone", "Process", 3 * 3600, workload=API, **BY_CRON)


def test_an_old_ending_is_one_line_without_since_and_fails_no_check(dump, well):
    assert dump.findings() == [] and dump.findings("--since", "2h") == []
    assert dump.run().out.splitlines()[1:] == [
        "The last 24 hours had 1 bad ending (deployment/api): container app got SIGKILL from pkill on the node "
        "(cron.service). Add --since 24h to see more."
    ]
    checked = in_process("check", "--ignore", "history", "-o", "json", "--from", dump.write())
    assert "KilledByProcess" not in checked.out


@pytest.mark.parametrize(
    "subject",
    [(), ("-n", "shop"), ("-A",), ("deploy/api",), ("api",), ("deployments",), ("node/node1",), ("-l", "app=api")],
)
def test_since_tells_the_ending_of_a_pod_that_is_gone(dump, well, subject):
    finding = dump.finding(*subject, "--since", "12h")
    assert_finding(finding, "KilledByProcess", f"That was at {ago(3 * 3600)}, in pod api-{HASH}-gone on node1.")
    assert finding["subject"] == {"kind": "Deployment", "name": "api", "namespace": "shop"} and finding["over"]


@pytest.mark.parametrize("subject", [("deploy/other",), ("node/node2",), ("-l", "app=other"), (f"api-{HASH}-now",)])
def test_since_keeps_to_what_was_asked_about(dump, well, subject):
    dump.node("node2")
    dump.pod("other-1", owner=dump.deployment("other", ready=1, age=86400)[1])
    answer = dump.answer(*subject, "--since", "12h")
    assert answer["findings"] == [] and answer["timeline"] == []


def test_a_pod_that_is_gone_is_answered_from_its_ending(dump, well):
    assert_finding(dump.finding(f"api-{HASH}-gone"), "KilledByProcess", "pkill")


def test_a_gone_pod_is_not_given_a_later_pods_details_as_its_own(dump):
    dump.pod()
    dump.ending("api-late", "Process", 60, workload=API, earlier=[(600, "api-early")], **BY_CRON)
    summary = dump.finding("api-early")["summary"]
    assert "Those details are of the latest such ending, in pod api-late" in summary
    assert f"That was at {ago(600)}, in pod api-early" in summary


def test_a_routine_snapshot_tells_a_deletion_and_does_not_claim_how_it_stopped(dump):
    dump.pod()
    spec = {"namespace": "shop", "podName": "old", "podUID": "u", "nodeName": "node1", "reason": "Deleted"}
    dump.add("PodSnapshot", "old-deleted", spec=spec, status={"sampledAt": ago(500)})
    expected = f"pod/old -n shop was deleted at {ago(500)} on node1, and no bad ending of it is on record."
    assert dump.run("old").out.splitlines() == [expected.replace(ago(500), local_time(NOW - 500))]
    assert dump.answer("old")["gone"] == expected


@pytest.mark.parametrize("subject", ["deploy/removed", "removed", "node/removed-node"])
def test_a_workload_or_a_node_that_is_gone_is_answered_with_since(dump, subject):
    dump.pod()
    dump.ending("removed-1", "Process", 3600, workload="Deployment/removed", node="removed-node", **BY_CRON)
    answer = dump.answer(subject, "--since", "2h")
    assert [finding["cause"] for finding in answer["findings"]] == ["KilledByProcess"]
    assert answer["gone"].endswith("no longer exists.")


def test_present_trouble_comes_first_and_is_not_doubled(dump):
    _, replica_set = dump.deployment()
    pod = looping(dump, 1, owner=replica_set)
    dump.log(pod, "FATAL: no licence")
    dump.ending(pod, "Itself", workload=API, exitCode=1, earlier=[(900, "api-gone")])
    shutdown = {"container": "app", "reason": "NoSignalHandler", "command": "sh", "graceSeconds": 30}
    earlier = [(9000, "api-a"), (5000, "api-b")]
    dump.ending("api-c", "GracePeriod", 1000, workload=API, earlier=earlier, exitCode=137, shutdown=shutdown)
    now, before = dump.findings("--since", "12h")
    assert now["cause"] == "ApplicationError" and "over" not in now and "That happened 2 times" in now["summary"]
    assert_finding(before, "KilledAfterGracePeriod", "That happened 3 times")


@pytest.mark.parametrize(
    ("first", "oldest_listed", "expected"),
    [
        (3000, 200, "That happened 50 times since"),
        (90000, 200, "That happened at least 3 times since"),
        (90000, 80000, "That happened 2 times since"),
    ],
)
def test_a_count_that_reaches_back_before_since_is_not_passed_off_as_the_spans(dump, first, oldest_listed, expected):
    dump.pod("other")
    earlier = [(oldest_listed, "api-a"), (100, "api-b")]
    dump.ending("api-c", "Itself", 50, workload=API, earlier=earlier, count=50, firstAt=ago(first), exitCode=1)
    summary = dump.finding("--since", "1h")["summary"]
    assert expected in summary and ("counts 50 in all" in summary) == (first > 3600)


def test_generated_jobs_are_one_finding_about_a_job_that_can_be_named(dump):
    dump.pod()
    earlier = [(900, "import-bbbbb-x2k9p")]
    dump.ending("import-ccccc-q7k9p", "Itself", 60, workload="Job/import-*", earlier=earlier, exitCode=2)
    finding = dump.finding("--since", "1h")
    assert finding["subject"]["name"] == "import-ccccc" and "all Jobs named import-*" in finding["summary"]
    assert f"That was at {ago(900)}" in dump.finding("job/import-bbbbb", "--since", "1h")["summary"]


@pytest.mark.parametrize(
    ("state", "last", "expected"),
    [
        (None, None, "in your log store"),  # a namesake, as in a StatefulSet
        (None, ended(0, since=7000), "`kubectl logs db-0 -n shop -c app --previous`"),
        (ended(139, since=7000), None, "`kubectl logs db-0 -n shop -c app`"),
    ],
)
def test_a_step_offers_the_log_only_where_kubectl_has_that_run(dump, state, last, expected):
    dump.pod("db-0", state, last=last, age=9000, status=state and {"phase": "Failed"})
    dump.ending("db-0", "Fault", 7000, exitCode=139, reason="Segfault")
    dump.ending("gone", "Fault", 7000, exitCode=139, reason="Segfault")
    steps = {finding["subject"]["name"]: finding["nextStep"] for finding in dump.findings("--since", "12h")}
    assert expected in steps["db-0"] and "kubectl" not in steps["gone"]


def test_floods_of_exits_and_oom_kills_do_not_hide_one_strangers_kill(dump):
    dump.pod()
    for number in range(20):
        often = {"count": 50, "firstAt": ago(900)}
        dump.ending(f"exits-{number}", "Itself", exitCode=1, **often)
        dump.ending(f"grows-{number}", "OOMKiller", reason="ContainerLimit", status=OOM, **often)
    dump.ending("victim", "Process", 3000, **BY_CRON)
    assert dump.causes("--since", "1h")[:3] == ["KilledByProcess", "OOMKilled", "ExitsWithError"]
    findings, timeline = dump.run("--since", "1h").out.split("Timeline since")
    assert "in the past: container app was OOM-killed at its memory limit of 256Mi." in findings
    assert "pod/victim -n shop: container app got SIGKILL from pkill on the node (cron.service)" in timeline
    assert local_time(NOW - 3000) in findings and ago(3000) not in findings


def test_other_trouble_of_the_same_container_does_not_swallow_its_ending(dump):
    pod = dump.pod(state=waiting("ImagePullBackOff", "not found"), age=9000, last=ended(137, since=7000), restarts=1)
    dump.ending(pod, "Process", 7000, **BY_CRON)
    assert dump.causes("--since", "12h")[1:] == ["KilledByProcess"]


@pytest.mark.parametrize(
    "command", [("why", "-o", "wide"), ("why", "--since", "1h", "-o", "wide"), ("describe",), ("snapshots",)]
)
@pytest.mark.parametrize("is_gone", [True, False])
def test_the_last_minute_is_shown(dump, command, is_gone):
    last_minute = {
        "cpu": {"millicores": 99, "limitMillicores": 100, "throttledPercent": 96},
        "memory": {"workingSetBytes": 9 << 20, "limitBytes": 1 << 30, "cacheBytes": 1 << 29, "dirtyBytes": 1 << 29},
        "pressure": {"ioPercent": 41},
    }
    dump.ending("api-x2k9p" if is_gone else looping(dump), "Process", status=last_minute, **BY_CRON)
    text = in_process(*command, "api-x2k9p", "--from", dump.write()).out.partition("The last minute")[2]
    for fact in ("limit 100m, throttled 96%", "limit 1024Mi", "512Mi dirty pages", "for I/O 41%"):
        assert fact in text


def test_a_terminating_pod_with_a_finding_is_not_also_called_left_out(dump):
    pod = dump.pod(metadata={"deletionTimestamp": ago(-20), "deletionGracePeriodSeconds": 30})
    assert "Left out: 1 terminating pod" in dump.run().err
    status = {"validUntil": ago(-60), "shutdowns": [{"container": "app", "reason": "SignalIgnored"}]}
    dump.add("PodUsage", "api-x2k9p", spec={"podUID": pod["metadata"]["uid"]}, status=status)
    assert dump.causes() == ["SignalIgnored"] and "Left out" not in dump.run().err


def test_a_saved_checkup_counts_without_a_condition(dump):
    pod = dump.pod(ready=False, container={"readinessProbe": {"httpGet": {"port": 8080}}})
    checkup = {"container": "app", "at": ago(5), "listeners": [{"address": "127.0.0.1", "port": 8080}]}
    status = {"validUntil": ago(-60), "checkups": [checkup]}
    dump.add("PodUsage", "api-x2k9p", spec={"podUID": pod["metadata"]["uid"]}, status=status)
    assert dump.causes() == ["ListensOnLoopback"]


def test_a_last_minute_is_not_passed_off_as_an_earlier_pods(dump):
    dump.ending("late", "Process", workload=API, earlier=[(600, "early")], status={"cpu": {"millicores": 7}}, **BY_CRON)
    assert "The last minute of container app in late" in dump.run("early", "-o", "wide").out
    text = in_process("describe", "early", "--from", dump.write()).out
    assert "got SIGKILL from pkill on the node." in text and "last minute" not in text


def probed_job(dump, code, failed_since=32):
    """As a real kubelet tells it: under restartPolicy Never, the Killing Event names no probe."""
    probe = {"livenessProbe": {"httpGet": {"path": "/", "port": 8080}}}
    job = dump.add("Job", "report", spec={"template": dump.template("report", probe, {"restartPolicy": "Never"})})
    state = ended(code, "Error" if code else "Completed", ran=500)
    pod = dump.pod("report-x2k9p", state, owner=job, status={"phase": "Failed" if code else "Succeeded"})
    dump.event(pod, "Started", "Started container app", 530, container="app")
    failure = "Liveness probe failed: HTTP probe failed with statuscode: 500"
    dump.event(pod, "Unhealthy", failure, failed_since, failed_since + 20, count=3, container="app")
    dump.event(pod, "Killing", "Stopping container app", 31, container="app")


@pytest.mark.parametrize("subject", [(), ("report-x2k9p",)])
@pytest.mark.parametrize("code", [0, 1, 137, 143])
def test_a_job_that_its_liveness_probe_killed_is_told_by_the_api_alone(dump, subject, code):
    probed_job(dump, code)
    summary = dump.finding(*subject)["summary"]
    assert "was killed by its liveness probe" in summary and "500" in summary
    assert ("counts as Succeeded" in summary) == (code == 0)


@pytest.mark.parametrize(("uid", "is_its_own"), [("hash", True), ("hash-of-the-file-before", False)])
def test_a_static_pods_events_are_found_by_its_config_hash(dump, uid, is_its_own):
    mirror = {"annotations": {"kubernetes.io/config.mirror": "hash"}}
    pod = dump.pod(ready=False, container={"readinessProbe": {"httpGet": {"port": 8080}}}, metadata=mirror)
    event = dump.event(pod, "Unhealthy", "Readiness probe failed: HTTP probe failed with statuscode: 503", count=9)
    event["involvedObject"]["uid"] = uid
    assert ("503" in dump.finding()["summary"]) == is_its_own


def test_a_probe_that_failed_long_before_a_job_ended_is_not_blamed(dump):
    probed_job(dump, 0, failed_since=300)
    assert dump.findings("report-x2k9p") == []


@pytest.mark.parametrize(
    ("subject", "is_told"),
    [
        (("-l", "app=api"), True),
        (("-l", "app=other"), False),
        (("--node", "node1"), True),
        (("--node", "node2"), False),
        (("node/node1",), True),
        (("deploy/api",), True),
        (("deploy/other",), False),
    ],
)
def test_a_force_deleted_pod_is_told_in_every_scope_that_held_it(dump, subject, is_told):
    dump.node("node2")
    for name in ("api", "other"):
        dump.pod(f"{name}-{HASH}-now", owner=dump.deployment(name, ready=1)[1])
    gone = {"kind": "Pod", "metadata": {"name": f"api-{HASH}-gone", "namespace": "shop", "uid": "g"}}
    dump.event(gone, "ProcessesStillRun", "Node node1 still runs 2 processes of it.")["source"] = {"host": "node1"}
    assert dump.causes(*subject) == (["ProcessesStillRun"] if is_told else [])


def test_records_are_read_from_kubectls_yaml_and_survive_a_recording(dump, tmp_path):
    record = dump.ending(looping(dump), "Process", **BY_CRON)
    dump.objects.remove(record)
    usage = {"apiVersion": "podthaw.dev/v1", "kind": "PodUsage", "metadata": {"name": "a"}, "spec": {"podUID": "u"}}
    (dump.write() / "podthaw.yaml").write_text(yaml.safe_dump({"kind": "List", "items": [record, usage]}))
    assert dump.causes() == ["KilledByProcess"] and "podthaw.yaml" not in dump.run().err
    entries = pack_recording(unpack_recording(archive.read_files(dump.folder), "dump"))
    [snapshot] = unpack_recording(entries, "copy").snapshots
    assert snapshot.status.ending.sender.unit == "cron.service"


@pytest.mark.parametrize(("valid_until", "causes"), [(-60, ["Frozen"]), (60, [])])
def test_a_saved_pod_usage_counts_while_it_is_fresh(dump, valid_until, causes):
    spec = {"podUID": dump.pod()["metadata"]["uid"]}
    status = {"validUntil": ago(valid_until), "conditions": [condition("Frozen", True, "Frozen", "The pod is frozen.")]}
    dump.add("PodUsage", "api-x2k9p", spec=spec, status=status)
    assert dump.causes() == causes


@pytest.mark.parametrize(
    "fields",
    [
        {"at": "yesterday"},
        {"at": "0001-01-01T00:00:00+14:00", "firstAt": "9999-12-31T23:59:59-14:00"},
        {"count": 10**400, "exitCode": -(10**400)},
        {"count": -1, "recent": None},
        {"count": None, "firstAt": None, "recent": None},
        {"by": "{owner.__class__}", "reason": "{0}", "container": "`reboot`\x1b[2J"},
        {"message": "\x1b]0;title\x07 password=hunter2hunter2 " + "x" * 200_000},
        {"recent": [{"at": ago(9), "podName": "p" * 5000, "nodeName": "$(reboot)"}] * 500},
        {"by": "GracePeriod", "shutdown": {"container": "app", "reason": "SignalNotPassedOn", "command": "{x}"}},
        {"by": "Fault", "fault": {"command": "a", "address": "zz"}, "startedAt": "never"},
        {"sender": []},
        {"by": "GracePeriod", "shutdown": {"container": "app", "reason": "SignalIgnored", "signal": "`reboot`"}},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_hostile_record_neither_breaks_the_answer_nor_reaches_the_terminal(dump, fields):
    record = dump.ending(looping(dump), "Process", **BY_CRON)
    ending = record["status"]["ending"] | fields
    record["status"]["ending"] = {key: value for key, value in ending.items() if value is not None}
    text = dump.run("--since", "12h", "-o", "wide")
    document = json.dumps(dump.answer("--since", "12h"))
    assert "api-x2k9p" in text.out and len(text.out) < 10_000 and len(document) < 20_000
    others = [in_process(command, "api-x2k9p", "--from", dump.folder).out for command in ("describe", "snapshots")]
    for printed in (text.out + text.err, document, *others):
        assert not any(bad in printed for bad in ("\x1b", "hunter2", "`reboot`"))
