"""`why` with a node's own findings, from saved objects. tests/cluster has the rights and the requests."""

import json
from types import SimpleNamespace

import pytest

from podthaw.api.ending import Eviction
from podthaw.api.node_health import NODE_CONDITIONS, NodeFinding
from podthaw.api.record import from_json, to_json
from podthaw.bundle.batching import BatchCollector
from podthaw.bundle.model import GetNodeUsage, ListNodeUsages
from podthaw.explain.node_health.roles import with_heaviest_user
from podthaw.kube.pods import pod_of
from podthaw_sidecar.publish.node_faults import NodeFaults
from tests.support.dump import NOW, Dump, ago, condition, ended, waiting
from tests.support.in_process import in_process

LOW_ON_DISK = (
    "The node was low on resource: ephemeral-storage. Threshold quantity: 2Gi, available: 1843Mi. "
    "Container app was using 64Ki, request is 0, has larger consumption of ephemeral-storage."
)
NO_ADDRESS = 'Failed to create pod sandbox: plugin type="bridge" failed (add): failed to allocate for range 0: no IP addresses available in range set: 10.244.0.1-10.244.0.254'
HOG = {"pod": {"name": "hog", "namespace": "batch", "uid": "uid-of-hog"}, "detail": "9Gi in the emptyDir cache"}
RESTART = {"action": "RestartKubelet", "target": "kubelet.service", "summary": "Restart kubelet.service"}
RESTART |= {"destroys": "Nothing.", "wholeNode": True, "byHand": "systemctl restart kubelet"}


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path)


def found(kind, reason="Full", **fields):
    base = {"type": kind, "reason": reason, "summary": f"The node has {kind}.", "nextStep": f"Mend {kind}."}
    return base | {"since": ago(900), "wholeNode": True} | fields


def report(dump, *findings, node="node1", age=0, problems=(), **status):
    sidecar = {"version": "1", "reportedAt": ago(age), "samples": 300, "missedSamples": 0, "failedSamples": 0}
    base = {"sampledAt": ago(age), "validUntil": ago(age - 360), "sidecar": sidecar | {"problems": list(problems)}}
    status = base | {"findings": list(findings), "unchecked": []} | status
    parts = {"apiVersion": "podthaw.dev/v1", "spec": {"nodeName": node}, "status": status}
    return dump.add("NodeUsage", node, {"namespace": None}, **parts)


def name_of(pod):
    return {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}


def crashing(dump, log, **options):
    pod = dump.pod("api", waiting("CrashLoopBackOff"), restarts=5, last=ended(1), **options)
    dump.log(pod, log)
    return pod


def evicted(dump, name="api", since=120):
    disruption = condition("DisruptionTarget", True, "TerminationByKubelet", LOW_ON_DISK, since)
    status = {"phase": "Failed", "reason": "Evicted", "message": LOW_ON_DISK, "conditions": [disruption]}
    return dump.pod(name, ended(137, since=since), status=status)


def test_the_root_comes_first_and_takes_the_place_of_the_apis_guess(dump):
    dump.silent_node("node2")
    pod = dump.pod(node="node2", status={"conditions": [condition("Ready", False)]})
    findings = [found("Rebooted", warning=True), found("DiskFilling", warning=True)]
    report(dump, *findings, found("KubeletUnhealthy", "Dead", remedies=[RESTART]), found("DiskFailing"), node="node2")
    for question in (["node/node2"], ["nodes"], ["-A"]):
        assert dump.causes(*question) == ["DiskFailing", "KubeletUnhealthy", "DiskFilling", "Rebooted"]
    assert dump.causes(pod["metadata"]["name"]) == ["DiskFailing", "KubeletUnhealthy"]
    assert [finding["affects"] for finding in dump.findings("-A")[2:]] == [[], []]
    printed = dump.run("node/node2").out
    print(printed)
    assert "RestartKubelet: Restart kubelet.service." in printed and "systemctl restart kubelet" in printed


@pytest.mark.parametrize(("boot", "age", "counts"), [("old", 120, False), ("new", 120, True), ("old", 10, True)])
def test_a_report_from_before_a_reboot_does_not_pass_for_a_check(dump, boot, age, counts):
    ready = condition("Ready", True, "KubeletReady", since=30) | {"lastHeartbeatTime": ago(0)}
    dump.node("node2", status={"conditions": [ready], "nodeInfo": {"bootID": "new"}})
    report(dump, node="node2", age=age, bootID=boot)
    answer = dump.run("node/node2")
    assert ("podthaw has checked" in answer.out) is counts
    assert ("has rebooted since its sidecar's last report" in answer.out + answer.err) is not counts


def test_a_well_node_says_what_was_checked_and_what_was_not(dump):
    unavailable = [{"value": "NearConntrackLimit", "reason": "the module is not loaded"}]
    report(dump, unchecked=["NearConntrackLimit"], unavailable=unavailable)
    answer = dump.run("node/node1")
    assert "has checked its kubelet, runtime, disk space" in answer.out and "conntrack" not in answer.out
    assert "Not checked: NearConntrackLimit (the module is not loaded)" in answer.err


def test_an_ipam_that_is_never_checked_is_mentioned_only_to_who_asks_about_the_node(dump):
    dump.pod("api", waiting("ContainerCreating"))
    report(dump, unchecked=["PodAddressesLeaked"])
    assert "PodAddressesLeaked" in dump.run("node/node1").err
    assert "node/node1" not in dump.run("api").err and "node/node1" not in dump.run("nodes").err
    assert checked(dump, "--fail-on", "nodes", "--ignore", "why") == []


def test_a_stale_report_is_no_evidence(dump):
    report(dump, found("DiskFailing"), age=3000)
    dump.pod("api")
    answer = dump.run("node/node1")
    assert "has checked" not in answer.out and "next report was due by" in answer.err
    dump.node("node2")
    report(dump, node="node2", age=4000)
    assert "the NodeUsage of node1, the NodeUsage of node2 (stale" in dump.run("nodes").err
    assert "it had DiskFailing when its sidecar stopped reporting" in dump.run("api").err


@pytest.mark.parametrize(("age", "words"), [(5, "has reported since, so the machine"), (700, "has not reported since")])
def test_the_sidecars_report_tells_a_silent_kubelet_from_a_lost_machine(dump, age, words):
    dump.silent_node("node2", since=600)
    report(dump, node="node2", age=age)
    assert words in dump.finding("node/node2")["summary"]


def test_a_starved_sidecar_is_told_of_for_the_node_and_for_its_pods(dump):
    report(dump, problems=[{"reason": "Starved", "message": "…"}])
    dump.pod("api")
    assert all("its sidecar is starved" in dump.run(question).err for question in ("node/node1", "api"))


def test_time_left_counts_from_now_and_a_warning_becomes_the_pressure_that_it_foretold(dump):
    report(dump, found("DiskFilling", warning=True, secondsLeft=300, culprits=[HOG]), age=100)
    finding = dump.finding("node/node1")
    assert (finding["secondsLeft"], finding["warning"], finding["culprits"]) == (200, True, [HOG])
    dump.node1["status"]["conditions"].append(condition("DiskPressure", True))
    assert "has DiskPressure, so its kubelet evicts" in dump.finding("node/node1")["summary"]


def test_an_ended_finding_shows_only_with_since_unless_its_check_went_blind(dump):
    usage = report(dump, found("LowMemory", endedAt=ago(300), culprits=[HOG]))
    assert "It had LowMemory lately" in dump.run("node/node1").out
    answer = dump.answer("node/node1", "--since", "1h")
    assert [(finding["cause"], finding["over"]) for finding in answer["findings"]] == [("LowMemory", True)]
    assert [(entry["until"], "batch/hog" in entry["summary"]) for entry in answer["timeline"]] == [(ago(300), True)]
    usage["status"]["findings"][0]["interrupted"] = True
    assert "could not be checked since" in dump.finding("node/node1")["summary"]


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("DiskFilling", "fatal: write /tmp/x: no space left on device"),
        ("InodesFilling", "fatal: open /tmp/x: no space left on device"),
        ("FilesystemReadOnly", "fatal: open /tmp/x: read-only file system"),
        ("DiskFailing", "fatal: read /app/x: input/output error"),
        ("NearInotifyLimit", "fatal: failed to create fsnotify watcher: too many open files"),
        ("NearFileHandleLimit", "fatal: open /etc/x: too many open files in system"),
        ("NearPIDLimit", "runtime: failed to create new OS thread (have 2 already; errno=11)"),
        (
            "ClockOff",
            "fatal: x509: certificate has expired or is not yet valid: current time 2026-01-01T00:00:00Z is before 2026-09-01T00:00:00Z",
        ),
    ],
)
def test_a_crash_with_the_faults_own_error_points_to_the_node_and_not_while_it_is_a_warning(dump, kind, log):
    crashing(dump, log)
    usage = report(dump, found(kind))
    finding = dump.finding("api")
    assert (finding["subject"]["name"], finding["cause"]) == ("node1", kind) and "why the pod api" in finding["summary"]
    usage["status"]["findings"][0]["warning"] = True
    assert dump.finding("api")["subject"]["name"] == "api"


@pytest.mark.parametrize(
    ("kind", "log"),
    [
        ("DiskFailing", "panic: assignment to entry in nil map"),
        ("DiskFilling", "fatal: write /data/x: no space left on device"),
        ("DiskFilling", "fatal: write /dev/shm/x: no space left on device"),
        ("NearFileHandleLimit", "fatal: accept: too many open files"),
        (
            "ClockOff",
            "fatal: x509: certificate has expired or is not yet valid: current time 2026-09-01T00:00:00Z is after 2026-01-01T00:00:00Z",
        ),
    ],
)
def test_a_crash_that_the_fault_does_not_explain_stays_its_own(dump, kind, log):
    volumes = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    crashing(dump, log, spec=volumes, container={"volumeMounts": [{"name": "data", "mountPath": "/data"}]})
    report(dump, found(kind))
    assert dump.finding("api")["subject"]["name"] == "api"
    assert f"it has {kind}, and nothing ties" in dump.run("api").err


def test_a_pod_that_gets_no_address_is_told_once_with_its_node(dump):
    pod = dump.pod("api", waiting("ContainerCreating"))
    dump.event(pod, "FailedCreatePodSandBox", NO_ADDRESS, first=500, count=30)
    report(dump, found("PodAddressesLeaked"))
    assert [dump.causes(question) for question in ("api", "node/node1", "-A")] == [["PodAddressesLeaked"]] * 3


def test_the_culprit_is_told_so_and_its_victim_is_pointed_to_the_node(dump):
    hog, victim, _ = dump.pod("hog"), dump.pod("victim"), dump.pod("other")
    culprits = [{"pod": name_of(hog), "detail": "1900m with no request"}]
    report(dump, found("CPUCrowded", culprits=culprits, victims=[name_of(victim)], wholeNode=False))
    assert "hog is the one that causes CPUCrowded on node node1: 1900m" in dump.finding("hog")["summary"]
    assert dump.finding("victim")["subject"]["name"] == "node1"
    assert dump.findings("other") == []
    assert [one["name"] for one in dump.finding("-A")["affects"]] == ["victim"]


def test_an_eviction_says_who_filled_the_disk_also_when_that_is_over(dump):
    pod = evicted(dump)
    usage = report(dump, found("DiskFilling", summary="batch/hog has 9Gi.", culprits=[HOG], endedAt=ago(100)))
    for question in ("api", "node/node1", "-A"):
        assert (
            "batch/hog has 9Gi" in (summary := dump.finding(question)["summary"]) and "evicted pods such as" in summary
        )
    usage["status"]["findings"][0]["culprits"] = [HOG | {"pod": name_of(pod)}]
    assert "heaviest user was this pod itself (9Gi" in dump.finding("api")["summary"]
    usage["status"]["findings"][0] |= {"since": ago(3000), "endedAt": ago(2000)}  # another shortage, long before
    assert dump.finding("api")["cause"] == "NodeDiskPressure"


def test_an_endings_record_keeps_who_filled_the_disk_and_no_name_of_another_namespace(dump):
    pod, finding = evicted(dump), from_json(found("DiskFilling", culprits=[HOG]), NodeFinding)
    eviction = with_heaviest_user(Eviction("ephemeral-storage"), [finding], pod_of(pod), NOW - 120)
    dump.ending(pod, "Eviction", 120, reason="NodePressure", exitCode=137, eviction=to_json(eviction))
    assert "The heaviest user was a pod of another namespace." in dump.finding("api")["summary"]
    assert "hog" not in str(eviction) and "cache" not in str(eviction)


def test_a_fault_of_the_whole_node_costs_writes_only_for_its_culprit_and_the_pods_in_trouble(dump):
    documents = [dump.pod(f"pod-{number}") for number in range(110)]
    pods = {document["metadata"]["uid"]: pod_of(document) for document in documents}
    culprit, troubled = list(pods)[:2]
    faults = NodeFaults()

    def update(detail):
        finding = found("NearPIDLimit", culprits=[{"pod": name_of(documents[0]), "detail": detail}])
        return set(faults.update([from_json(finding, NodeFinding)], pods, lambda uid: uid == troubled))

    assert update("30,000 threads") == {culprit, troubled}
    assert update("31,000 threads") == set()
    assert [(fault.role, fault.detail) for fault in faults.of_pod[troubled]] == [("Bystander", None)]
    assert set(faults.update([], pods, lambda uid: True)) == {culprit, troubled}


def test_nodeusages_alone_are_enough_and_their_text_stays_text(dump, tmp_path):
    usage = report(dump, found("DiskFailing", summary="sda \x1b[2Jfails.", secondsLeft=10**30))
    (saved := tmp_path / "usages.json").write_text(json.dumps({"kind": "List", "items": [usage]}))
    for question in ([], ["nodes"], ["node/node1"]):
        printed = in_process("why", *question, "--from", saved).out
        assert printed.startswith("node/node1: DiskFailing") and "\x1b" not in printed


DATA = {
    "spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]},
    "container": {"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
}
READ_ONLY_ROOT = DATA | {"container": DATA["container"] | {"securityContext": {"readOnlyRootFilesystem": True}}}
TIMED_OUT = "fatal: dial tcp 203.0.113.7:5432: i/o timeout"


@pytest.mark.parametrize(
    ("kind", "whole_node", "log", "options", "is_the_nodes"),
    [
        ("DiskFilling", True, "write /data/x: no space left on device", DATA, False),
        ("FilesystemReadOnly", False, "open /tmp/x: read-only file system", READ_ONLY_ROOT, False),
        ("DiskFailing", True, "open /tmp/x: read-only file system", READ_ONLY_ROOT, False),
        ("FilesystemReadOnly", False, "open /data/x: read-only file system", READ_ONLY_ROOT, True),
        ("DiskFailing", False, "read /data/x: input/output error", DATA, True),
    ],
)
def test_a_victims_file_error_is_the_nodes_only_if_that_fault_can_give_it(
    dump, kind, whole_node, log, options, is_the_nodes
):
    pod = crashing(dump, f"fatal: {log}", **options)
    report(dump, found(kind, wholeNode=whole_node, victims=[name_of(pod)]))
    about = [finding["subject"]["name"] for finding in dump.findings("api")]
    assert about == (["node1"] if is_the_nodes else ["api", "node1"])


def test_a_timeout_keeps_its_own_finding_beside_a_full_conntrack_table_that_reaches_the_pod(dump):
    crashing(dump, TIMED_OUT)
    [finding] = report(dump, found("NearConntrackLimit"))["status"]["findings"]
    own, nodes = dump.findings("api")
    assert (own["cause"], nodes["certainty"]) == ("ConnectionTimedOut", "Likely")
    assert "probably why the pod api has ConnectionTimedOut" in nodes["summary"]
    assert sorted(dump.causes("-A")) == ["ConnectionTimedOut", "NearConntrackLimit"]
    for change in ({"since": ago(5)}, {"since": ago(900), "wholeNode": False, "victims": [HOG["pod"]]}):
        finding |= change  # it began long after the timeouts, or is the table of another pod's network namespace
        assert dump.causes("api") == ["ConnectionTimedOut"]


def with_condition(dump, pod, kind, reason, since=100):
    status = {"sampledAt": ago(0), "validUntil": ago(-300), "conditions": [condition(kind, True, reason, "So.", since)]}
    spec = {"podUID": pod["metadata"]["uid"], "nodeName": "node1"}
    return dump.add("PodUsage", pod["metadata"]["name"], apiVersion="podthaw.dev/v1", spec=spec, status=status)


@pytest.mark.parametrize(("reason", "findings"), [("NodeDisk", 1), ("EmptyDirLimit", 2)])
@pytest.mark.parametrize("question", [["api"], [], ["-A"]])
def test_a_pod_that_fills_its_nodes_disk_is_told_of_once(dump, question, reason, findings):
    pod = dump.pod("api")
    with_condition(dump, pod, "DiskFilling", reason)
    report(dump, found("DiskFilling", warning=True, culprits=[HOG | {"pod": name_of(pod)}]))
    assert dump.causes(*question) == ["DiskFilling"] * findings


def test_a_hung_pod_keeps_the_finding_that_says_what_it_waits_for(dump):
    pod = dump.pod("api")
    with_condition(dump, pod, "Hung", "NFS")
    usage = report(dump, found("TasksHung", wholeNode=False, victims=[name_of(pod)]))
    assert dump.causes("api") == ["Hung"]
    usage["status"]["findings"] = [found("DiskFailing", victims=[name_of(pod)])]
    assert dump.causes("api") == ["Hung", "DiskFailing"]


def test_an_oom_kill_is_laid_to_the_shortage_of_its_own_time(dump):
    pod = dump.pod("api")
    with_condition(dump, pod, "OOMKilled", "NodeOutOfMemory", since=1500)
    usage = report(dump, found("LowMemory", "BelowThreshold", since=ago(60), culprits=[HOG]))
    assert dump.causes("api") == ["OOMKilled"]
    kill = {"since": ago(1500), "endedAt": ago(1200), "wholeNode": False, "victims": [name_of(pod)]}
    usage["status"]["findings"] = [found("LowMemory", "OOMKill", culprits=[HOG], **kill)]
    assert dump.finding("api")["culprits"] == [HOG]
    assert "LowMemory" in checked(dump)


def test_a_monitoring_agents_condition_gives_way_only_to_a_finding_of_the_same_thing(dump):
    dump.node1["status"]["conditions"].append(condition("ReadonlyFilesystem", True, "FilesystemIsReadOnly"))
    usage = report(dump, found("FilesystemReadOnly"))
    assert dump.causes("node/node1") == ["FilesystemReadOnly"]
    usage["status"]["findings"] = [found("ClockOff")]
    assert sorted(dump.causes("node/node1")) == ["ClockOff", "NodeProblem"]


def test_a_finding_that_was_seen_to_end_stays_over_when_its_check_goes_blind_later(dump):
    pod = dump.pod("api")
    hung = found("TasksHung", endedAt=ago(300), wholeNode=False, victims=[name_of(pod)])
    report(dump, hung, unchecked=["TasksHung"])
    assert dump.findings("node/node1") == [] and "TasksHung" not in dump.run("api").err
    hung["interrupted"] = True
    assert "it had TasksHung when that could last be checked" in dump.run("api").err
    assert checked(dump, "--fail-on", "nodes", "--ignore", "why") == ["TasksHung"]


def test_a_culprit_that_is_only_suspected_is_not_called_the_heaviest_user_for_sure(dump):
    pod = evicted(dump)
    suspected = found("DiskFilling", likely=True, culprits=[HOG | {"pod": name_of(pod)}])
    report(dump, suspected)
    eviction = with_heaviest_user(Eviction("ephemeral-storage"), [from_json(suspected, NodeFinding)], pod_of(pod), NOW)
    assert eviction.heaviest_user.startswith("probably this pod")
    assert "was probably this pod itself" in dump.finding("api")["summary"]


def test_a_fault_that_explains_nothing_hides_no_other_finding(dump):
    dump.node1["spec"] = {"unschedulable": True}
    scheduled = condition(
        "PodScheduled", False, "Unschedulable", "0/1 nodes are available: 1 node(s) were unschedulable."
    )
    dump.pod("api", node=None, status={"conditions": [scheduled]})
    before = dump.causes("api")
    report(dump, found("ClockOff"))
    assert dump.causes("api") == before != []


def test_a_pod_that_a_nodes_pressure_keeps_away_is_led_to_who_causes_it(dump):
    dump.node1["spec"] = {"taints": [{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]}
    dump.node1["status"]["conditions"].append(condition("DiskPressure", True))
    message = "0/1 nodes are available: 1 node(s) had untolerated taint {node.kubernetes.io/disk-pressure: }."
    dump.pod("api", node=None, status={"conditions": [condition("PodScheduled", False, "Unschedulable", message)]})
    report(dump, found("DiskFilling", culprits=[HOG]), found("ClockOff"))
    assert dump.causes("api") == ["DiskFilling"]


def checked(dump, *options):
    answer = in_process("check", "-A", "--from", dump.write(), "-o", "json", *options, status=None)
    dump.notices = answer.err
    return [item["problem"] for item in json.loads(answer.out)["items"]]


@pytest.mark.parametrize("kind", NODE_CONDITIONS)
def test_check_passes_well_pods_beside_a_fault_that_a_ci_runner_can_have_all_along(dump, kind):
    pod = dump.pod("api")
    [finding] = report(dump, found(kind, culprits=[{"pod": name_of(pod)}]))["status"]["findings"]
    is_grave = kind in ("DiskFailing", "FilesystemReadOnly", "KubeletUnhealthy", "RuntimeUnhealthy")
    assert checked(dump) == ([kind] if is_grave else [])
    assert is_grave or f"node/node1 ({kind})" in dump.notices
    finding["warning"] = True
    assert checked(dump) == [] and checked(dump, "--fail-on", "nodes") == [kind]


@pytest.mark.parametrize("trouble", ["pressure", "eviction", "no address"])
def test_check_fails_on_a_nodes_finding_where_it_failed_without_it(dump, trouble):
    kind = "DiskFilling"
    dump.pod("well")
    if trouble == "pressure":
        dump.node1["status"]["conditions"].append(condition("DiskPressure", True))
    elif trouble == "eviction":
        evicted(dump)
    else:
        pod = dump.pod("api", waiting("ContainerCreating"))
        dump.event(pod, "FailedCreatePodSandBox", NO_ADDRESS, first=500, count=30)
        kind = "PodAddressesLeaked"
    [before] = checked(dump)
    report(dump, found(kind))
    assert checked(dump) == [kind] and checked(dump, "--ignore", before) == []


def test_many_nodes_usages_are_read_with_one_list():
    asked = []

    def read(query):
        asked.append(query)
        return {"node0": "its status"}

    queries = [GetNodeUsage(f"node{number}") for number in range(50)]
    assert BatchCollector(SimpleNamespace(read=read))(queries) == ["its status", *[None] * 49]
    assert asked == [ListNodeUsages()]
