"""`podthaw release` for a running pod and for a node, with the real operator and sidecar."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from podthaw.api.kinds import EVENT, NAMESPACES, NODE, NODE_USAGE, POD, RELEASE, STUCK_POD
from podthaw.api.record import NODE_LABEL, format_time
from podthaw.kube.client import ApiError, Client
from tests.cluster.test_crashes import crashed
from tests.cluster.test_releases import ALICE, alice_may_release, ended, on_a_terminal  # noqa: F401
from tests.support.fake_node import FakeNode
from tests.support.kube import dig, throughout, until
from tests.support.metrics import metric

OPT_OUT = {"podthaw.dev/remediation": "off"}


def frozen(node, name, **options):
    (workload := node.run(name, **options)).container.set_freezer("FROZEN")
    return workload


def is_frozen(workload):
    return (workload.container.folder("freezer") / "freezer.state").read_text().startswith("FROZEN")


def subject_of(workload):
    metadata = workload.pod["metadata"]
    names = {"namespace": metadata["namespace"], "podName": metadata["name"], "podUID": metadata["uid"]}
    return names | {"nodeName": workload.pod["spec"]["nodeName"]}


def post(kube, spec, labelled=True):
    metadata = {"generateName": "r-", "labels": {NODE_LABEL: spec.get("nodeName", "")} if labelled else {}}
    document = RELEASE.document(metadata, spec={"requestedBy": "admin"} | spec)
    return kube.request("POST", RELEASE.path(), document)["metadata"]["name"]


def offer_for(kube, subject):
    name = post(kube, subject)
    return until(lambda: dig(kube.get(RELEASE, name), "status.offer"))


def approval_of(kube, subject):
    remedy = offer_for(kube, subject)["remedies"][0]
    reach = {"wholeNode": remedy.get("wholeNode", False)}
    return subject | {"action": remedy["action"], "target": remedy["target"], "remedyID": remedy["id"], "reach": reach}


def let_go_ahead(kube, name, ago=0):
    """As an operator would that makes no check, or a thief of its token."""
    status = {"phase": "Running", "requestedAt": format_time(kube.now() - ago)}
    kube.request("PATCH", f"{RELEASE.path(name)}/status", {"status": status}, "application/merge-patch+json")


def outcome(kube, name):
    def recorded():
        action = dig(kube.get(RELEASE, name), "status.actions.0")
        return action and action["outcome"] != "Started" and (action["outcome"], action["detail"])

    return until(recorded)


@pytest.mark.slow
def test_the_command_thaws_a_running_pod_and_keeps_it(world, kube):
    world.start_operator()
    node = world.node()
    neighbour, workload = frozen(node, "neighbour"), frozen(node, "db-0")
    until(lambda: kube.usage(workload.pod))
    command = ("release", "db-0", "-n", world.namespace, f"--as={ALICE}")
    assert "give --yes to thaw container app" in kube.cli(*command, status=2, stdin=subprocess.DEVNULL).stderr
    assert "choose --action Thaw" in kube.cli(*command, "--action=Kill", "--yes", status=2).stderr
    declined = on_a_terminal(kube, b"\n", *command)
    assert declined.returncode == 1 and not list(kube.items(RELEASE))
    rehearsal = json.loads(kube.cli(*command, "--dry-run", "-o", "json").stdout)
    assert rehearsal["status"]["detail"].startswith("Would thaw container app") and is_frozen(workload)

    result = on_a_terminal(kube, b"y\n", *command)
    print(result.stdout, result.stderr)
    assert result.returncode == 0 and "A backup or a checkpoint may be in progress" in result.stdout
    assert f"{world.namespace}/db-0 runs again" in result.stdout
    assert workload.alive and not is_frozen(workload) and is_frozen(neighbour)
    assert "deletionTimestamp" not in kube.find(workload.pod)["metadata"] and not list(kube.items(STUCK_POD))
    told = {event["reason"] for event in kube.events(workload.pod) if ALICE in event["message"]}
    assert told == {"ThawDryRun", "ThawApproved", "ThawSucceeded"}
    labels = {"action": "Thaw", "outcome": "Succeeded", "requested_by": ALICE}
    assert metric(world.operator.get("/metrics"), "podthaw_releases_total", **labels) == 1
    [line] = kube.cli(*command, "--yes", status=2).stderr.splitlines()
    assert "has nothing to release. It is not frozen" in line

    assert len(list(kube.items(RELEASE))) == 2  # the questions are gone
    world.configure(retention={"releaseSeconds": 1})
    until(lambda: not list(kube.items(RELEASE)))


def test_admission_takes_only_a_pinned_repair_in_ones_own_name(world, kube):
    whole = {"nodeName": "n", "action": "Thaw", "target": "t", "remedyID": "i", "reach": {}}
    for spec, words in (
        *(
            ({k: v for k, v in whole.items() if k != left_out}, "remedyID")
            for left_out in ("target", "remedyID", "reach")
        ),
        (whole | {"requestedBy": ALICE}, "your own name"),
        (whole | {"stuckPod": "s", "podUID": "u"}, "either stuckPod or nodeName"),
        (whole | {"podName": "p", "namespace": "shop"}, "all of namespace, podName and podUID"),
        ({"stuckPod": "s", "podUID": "u"}, "needs podUID and action"),
    ):
        with pytest.raises(ApiError, match=words):
            post(kube, spec)
    with pytest.raises(ApiError, match=NODE_LABEL):
        post(kube, whole, labelled=False)

    world.plane.add_node("other")
    sidecar = Client(
        "podthaw-sidecar", str(world.plane.kubeconfig(world.plane.pod_token("podthaw-sidecar", "other")[0]))
    )
    for name in (post(kube, whole), post(kube, {"stuckPod": "s", "podUID": "u", "action": "Kill"})):
        with pytest.raises(ApiError, match="its own node"):
            let_go_ahead(sidecar, name)


@pytest.mark.slow
def test_the_sidecar_checks_for_itself_whatever_the_operator_says(world, kube):
    node = world.node()
    workload = frozen(node, "db-0")
    good = approval_of(kube, subject_of(workload))

    def answer(ago=0, **changes):
        let_go_ahead(kube, name := post(kube, good | changes), ago)
        return outcome(kube, name)

    def assert_refused(words, **changes):
        result, detail = answer(**changes)
        assert result == "Refused" and words in detail, detail

    unasked = post(kube, good)  # the operator never lets this one go ahead
    assert_refused("is not done to a node or a running pod", action="KillAndThaw")
    assert_refused("no longer on offer", target="1")
    assert_refused("would no longer do what was approved", remedyID="other")
    assert_refused("was replaced", podUID="0b6f12aa-1111-4222-8333-444455556666")
    assert_refused("too late", ago=100)
    for kind, name, namespace in ((POD, "db-0", world.namespace), (NAMESPACES, world.namespace, None)):
        kube.merge(kind, name, namespace, {"metadata": {"annotations": OPT_OUT}})
        assert_refused("has the annotation")
        kube.merge(kind, name, namespace, {"metadata": {"annotations": None}})
    world.configure(mode="Off")
    assert_refused("mode is Off")
    world.configure(mode="DryRun", maxActionsPerNodePerMinute=1)
    assert answer()[0] == "DryRun"
    assert_refused("limit of actions")
    world.configure()
    mirror = world.create_pod("mirror", node.name, annotations={"kubernetes.io/config.mirror": good["podUID"]})
    assert_refused("static pod", podName="mirror", podUID=mirror["metadata"]["uid"])
    kube.delete_pod(workload.pod)
    assert_refused("being deleted")
    assert is_frozen(workload) and workload.alive and "status" not in kube.get(RELEASE, unasked)


@pytest.mark.slow
def test_the_operator_pauses_and_limits_repairs_and_never_starts_one(world, kube):
    world.configure(maxActionsPerMinute=1, automatic=["ResumeProcess"])
    down = ["down-1", "down-2"]
    for name in down:
        world.plane.add_node(name, ready=False)
    operator = world.start_operator()
    node = world.node()
    first, second, exempt = frozen(node, "first"), frozen(node, "second"), frozen(node, "exempt", annotations=OPT_OUT)
    assert "annotation" in ended(kube, post(kube, approval_of(kube, subject_of(exempt))))[1]

    def waits(name, words):
        until(lambda: words in (dig(kube.get(RELEASE, name), "status.detail") or ""))
        assert kube.get(RELEASE, name)["status"]["phase"] == "Pending"

    waits(name := post(kube, approval_of(kube, subject_of(first))), "Paused")
    assert is_frozen(first)
    for each in down:
        kube.request("DELETE", NODE.path(each))
    assert ended(kube, name)[0] == "Succeeded" and not is_frozen(first)
    operator.stop()
    world.start_operator()  # which must count what the last one did
    waits(post(kube, approval_of(kube, subject_of(second))), "limit of actions")
    assert is_frozen(second) and is_frozen(exempt)


@pytest.mark.slow
def test_a_repair_is_not_carried_out_again_after_a_crash(world, kube):
    world.start_operator()
    node = world.node(faults={"after_write": ["podreleases", "Started"]})
    workload = frozen(node, "db-0")
    name = post(kube, approval_of(kube, subject_of(workload)))
    crashed(node.sidecar)
    node.start_sidecar()
    assert ended(kube, name) == ("Failed", "The sidecar restarted midway, and it is still frozen.")
    throughout(lambda: is_frozen(workload), 2)


@pytest.fixture
def kubelet(world, tmp_path):
    """A real process of that name, on a NotReady node whose /proc shows only it and the server of its CRI socket."""
    node = world.node(sidecar=False, witnesses=True)
    (node.tree.root / "proc").unlink()
    node.tree = FakeNode(node.tree.root, "v1")
    loop = "while :; do read _ < /proc/uptime; sleep 0.2; done"
    process = subprocess.Popen([shutil.copy("/bin/sh", tmp_path / "kubelet"), "-c", loop])
    for pid in (process.pid, os.getpid()):
        (folder := node.tree.root / f"proc/{pid}").mkdir()  # the scan follows no link to a folder
        for name in ("stat", "status", "io", "cgroup", "task"):
            (folder / name).symlink_to(f"/proc/{pid}/{name}")
    status = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    world.kube.request("PATCH", f"{NODE.path(node.name)}/status", {"status": status}, "application/merge-patch+json")
    node.start_sidecar()
    yield node, psutil.Process(process.pid)
    process.kill()
    process.wait()


@pytest.mark.slow
def test_the_command_resumes_the_kubelet_of_a_node_that_is_not_ready(world, kube, kubelet):
    node, process = kubelet
    world.start_operator()
    until(lambda: kube.get(NODE_USAGE, node.name))
    command = ("release", f"node/{node.name}", f"--as={ALICE}", "--yes")
    assert "has nothing to release. The kubelet runs" in kube.cli(*command, status=2).stderr
    assert "there is no node nowhere" in kube.cli("release", "node/nowhere", status=2).stderr

    process.send_signal(signal.SIGSTOP)
    kube.merge(NODE, node.name, None, {"metadata": {"annotations": OPT_OUT}})
    refused = kube.cli(*command, status=1).stdout
    assert "The node has the annotation" in refused and f"kill -CONT {process.pid}" in refused
    kube.merge(NODE, node.name, None, {"metadata": {"annotations": None}})
    too_narrow = approval_of(kube, {"nodeName": node.name}) | {"reach": {}}
    assert "whole node, which was not approved" in ended(kube, post(kube, too_narrow))[1]
    assert process.status() == psutil.STATUS_STOPPED

    result = kube.cli(*command)
    print(refused, result.stdout)
    assert f"Resumed kubelet (PID {process.pid})" in result.stdout and "works again" in result.stdout
    assert process.status() != psutil.STATUS_STOPPED and not list(kube.items(STUCK_POD))
    events = kube.items(EVENT, "kube-system", fieldSelector=f"involvedObject.kind=Node,involvedObject.name={node.name}")
    assert {"ResumeProcessApproved", "ResumeProcessSucceeded"} <= {e["reason"] for e in events if ALICE in e["message"]}
