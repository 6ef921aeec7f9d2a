import time
from urllib.parse import unquote

import pytest

from podthaw.api.kinds import EVENT, NODE, NODE_USAGE, POD, STUCK_POD
from podthaw.api.record import NAMESPACE, RESOLVED_LABEL, SIDECAR_LABELS, format_time
from podthaw.api.stuck import stuck_pod_name
from podthaw.kube.client import Client
from tests.support.fake_node import put
from tests.support.kube import BIN, dig, items, throughout, until
from tests.support.metrics import metric


def outcomes(kube, workload):
    return [action["outcome"] for action in dig(kube.record(workload.pod), "status.actions") or []]


def held_back(kube, pod, reason):
    return kube.record_with(pod, "status.conditions.0.reason", reason)


def test_a_frozen_pod_through_off_dry_run_and_safe(world, kube):
    world.configure(mode="Off")
    world.start_operator()
    node = world.node()
    bystander, workload = node.run("bystander"), node.run_stuck("f" * 253)
    bystander.freeze()
    status = kube.record_with(workload.pod, "status.diagnosis.cause", "Frozen")["status"]
    assert (
        status["diagnosis"]["blocker"] == f"/{workload.cgroup.path}" and status["diagnosis"]["forceDelete"] == "Unsafe"
    )
    assert [task["pid"] for task in status["evidence"]["tasks"]] == [workload.process.pid]
    assert status["conditions"][0]["reason"] == "ModeOff"
    assert f"sleep (PID {workload.process.pid})" in kube.cli("why", "-n", world.namespace).stdout
    assert "Stuck" in kube.cli("check", "-n", world.namespace, status=1).stdout
    until(lambda: metric(world.operator.get("/metrics"), "podthaw_stuck_pods", cause="Frozen") == 1)
    kube.kubectl("delete", "stuckpods", "--all")

    world.configure(mode="DryRun")
    until(lambda: outcomes(kube, workload) == ["DryRun"])
    assert (
        dig(kube.record(workload.pod), "status.actions.0.detail")
        == f"Would kill 1 process and thaw /{workload.cgroup.path}."
    )
    throughout(lambda: workload.alive and workload.frozen and outcomes(kube, workload) == ["DryRun"], 3)

    world.configure()
    record = kube.record_with(workload.pod, "status.phase", "Resolved")
    assert sorted(outcomes(kube, workload)) == ["DryRun", "Succeeded"] and workload.process.returncode == -9
    assert record["status"]["diagnosis"]["cause"] == "Frozen" and "request" not in record["spec"]
    assert bystander.alive and bystander.frozen and kube.record(bystander.pod) is None
    until(
        lambda: (
            sorted(e["reason"] for e in kube.events(workload.pod))
            == ["KillAndThawDryRun", "KillAndThawSucceeded", "StuckTerminating"]
        )
    )
    assert dig(kube.cli_items("why", "-n", world.namespace, "f" * 253), "0.status.phase") == "Resolved"
    label = until(lambda: kube.record(workload.pod)["metadata"]["labels"].get(RESOLVED_LABEL))
    assert format_time(int(label)) == record["status"]["resolvedAt"]
    world.configure(retention={"resolvedSeconds": 600})
    throughout(lambda: kube.record(workload.pod), 2)
    world.configure(retention={"resolvedSeconds": 1})
    until(lambda: not kube.record(workload.pod))


def test_the_diagnosis_is_kept_while_the_kubelet_cleans_up(world, kube):
    world.configure(mode="Off")
    world.start_operator()
    node = world.node()
    node.finishes_pods = False
    workload = node.run_stuck("freed-by-hand")
    kube.record_with(workload.pod, "status.diagnosis.cause", "Frozen")
    workload.process.kill()
    workload.cgroup.set_freezer("THAWED")
    kube.record_with(workload.pod, "status.evidence.taskCount", 0)
    time.sleep(1)
    kube.delete_pod(workload.pod, grace=0)
    assert kube.record_with(workload.pod, "status.phase", "Resolved")["status"]["diagnosis"]["cause"] == "Frozen"


def test_what_is_never_touched(world, kube):
    world.configure(killUnkilled=True, forceDelete=True)
    world.start_operator()
    node, silent = world.node(), world.node()
    silent.kubelet_alive = False
    exempt = kube.new_namespace(annotations={"podthaw.dev/remediation": "off"})
    static = "a" * 32
    cases = [
        (node.run_stuck("pod-opt-out", annotations={"podthaw.dev/remediation": "off"}), "OptedOut"),
        (node.run_stuck("namespace-opt-out", namespace=exempt), "OptedOut"),
        (
            node.run_stuck(
                "mirror",
                uid=static,
                annotations={"kubernetes.io/config.mirror": static},
                finalizers=["example.com/x"],
            ),
            "MirrorPod",
        ),
        (silent.run_stuck("kubelet-away"), "Waiting"),
    ]
    for workload, reason in cases:
        held_back(kube, workload.pod, reason)
    throughout(lambda: all(w.alive and w.frozen and not outcomes(kube, w) for w, _ in cases), 8)
    silent.kubelet_alive = True
    until(lambda: outcomes(kube, cases[-1][0]) == ["Succeeded"])


def test_a_forged_request_kills_nothing(world, kube):
    world.configure(killUnkilled=True)
    world.start_operator().ready()
    node = world.node()
    healthy, victim = node.run("healthy"), node.run("victim")
    healthy.freeze()
    until(lambda: kube.usage(healthy.pod))
    world.operator.stop()  # so that the sidecar alone stands in the way
    stuck = node.run_stuck("stuck", grace=600)
    forgeries = [
        ("healthy", healthy, "not past a deletion deadline"),
        ("stuck", victim, "No pod with this name and UID"),
        ("stuck", stuck, "not past a deletion deadline"),
    ]
    for number, (name, workload, refusal) in enumerate(forgeries):
        spec = {
            "namespace": world.namespace,
            "podName": name,
            "podUID": workload.pod["metadata"]["uid"],
            "nodeName": node.name,
            "probeID": "p",
        }
        kube.create(
            STUCK_POD,
            STUCK_POD.document({"name": f"forged-{number}", "labels": {"podthaw.dev/node": node.name}}, spec=spec),
        )
        evidence = kube.record_with(workload.pod, "status.evidence.probeID", "p")["status"]["evidence"]["id"]
        for index, (evidence_id, words) in enumerate(((evidence, refusal), ("made-up", "did not take"))):
            request = {
                "id": f"r{index}",
                "action": "KillAndThaw",
                "dryRun": False,
                "evidenceID": evidence_id,
                "expiresAt": format_time(time.time() + 60),
            }
            kube.merge(STUCK_POD, f"forged-{number}", None, {"spec": {"request": request}})
            record = kube.record_with(workload.pod, f"status.actions.{index}.outcome", "Refused")
            assert words in dig(record, f"status.actions.{index}.detail")
    world.start_operator()
    held_back(kube, healthy.pod, "NotTerminating")
    assert healthy.alive and victim.alive and stuck.alive


def test_a_sidecar_that_was_installed_in_the_mode_off_refuses_a_request_by_itself(world, kube):
    world.start_operator(env={"PODTHAW_DEFAULT_MODE": "Off"})
    stuck = world.node().run_stuck("stuck")
    record = kube.record_with(stuck.pod, "status.diagnosis.cause", "Frozen")
    world.operator.stop()
    request = {
        "id": "forged",
        "action": "KillAndThaw",
        "dryRun": False,
        "evidenceID": dig(kube.record(stuck.pod), "status.evidence.id"),
        "expiresAt": format_time(time.time() + 60),
    }
    kube.merge(STUCK_POD, record["metadata"]["name"], None, {"spec": {"request": request}})
    record = kube.record_with(stuck.pod, "status.actions.0.outcome", "Refused", 20)
    assert "remediation.mode is Off" in dig(record, "status.actions.0.detail") and stuck.alive


@pytest.mark.parametrize("wrong", [{"podName": "other"}, {"nodeName": "elsewhere"}])
def test_a_record_that_misnames_a_stuck_pod_is_replaced(world, kube, wrong):
    pod = world.create_pod("held", "here")
    spec = {"namespace": world.namespace, "podName": "held", "podUID": pod["metadata"]["uid"], "nodeName": "here"}
    kube.create(STUCK_POD, STUCK_POD.document({"name": "forged"}, spec=spec | wrong))
    kube.delete_pod(pod)
    world.start_operator()
    assert spec.items() <= kube.record_with(pod, "status.diagnosis.cause", "NodeUnreachable")["spec"].items()


def test_the_opt_ins_and_what_they_wait_for(world, kube):
    world.start_operator()
    node, other = world.node(witnesses=True), world.node()
    node.finishes_pods = False
    unkilled, dead = node.run("unkilled"), node.run("dead")
    held = other.run("held", finalizers=["example.com/a", "example.com/b"])
    for workload in (unkilled, dead, held):
        kube.delete_pod(workload.pod)
    dead.process.kill()
    held.process.kill()
    for workload, cause in ((unkilled, "NotKilled"), (dead, "Unknown"), (held, "Finalizer")):
        kube.record_with(workload.pod, "status.diagnosis.cause", cause)
        held_back(kube, workload.pod, "NotEnabled")
    world.configure(forceDelete=True, removableFinalizers=["example.com/a"])
    until(lambda: not kube.find(dead.pod) and kube.find(held.pod)["metadata"]["finalizers"] == ["example.com/b"])
    assert unkilled.alive and kube.find(unkilled.pod)
    world.configure(killUnkilled=True)
    until(lambda: outcomes(kube, unkilled) == ["Succeeded"])
    assert dig(kube.record(dead.pod), "status.actions.0.action") == "ForceDelete"


def test_actions_are_limited_and_pause_when_many_nodes_are_down(world, kube):
    world.configure(maxActionsPerNodePerMinute=1)
    for name in ("down-1", "down-2"):
        world.plane.add_node(name, ready=False)
    world.start_operator()
    node = world.node()
    workloads = [node.run_stuck(name) for name in ("a", "b")]
    for workload in workloads:
        held_back(kube, workload.pod, "Paused")
    world.plane.add_node("down-2", ready=True)
    until(lambda: sum(workload.alive for workload in workloads) == 1)
    held_back(kube, next(workload.pod for workload in workloads if workload.alive), "RateLimited")


@pytest.mark.slow
def test_a_cgroup_that_will_not_thaw_is_retried_and_then_given_up(world, kube):
    world.configure(maxAttempts=2)
    world.start_operator()
    node = world.node()
    workload = node.run("immortal")
    workload.freeze()
    workload.container.child("unlistable").write("memory", cgroup_procs="garbled\n")
    workload.cleaned_up = True  # its PID stays listed, like that of a task that will not die
    kube.delete_pod(workload.pod)
    record = held_back(kube, workload.pod, "GaveUp")
    assert outcomes(kube, workload) == ["Failed", "Failed"] and workload.frozen
    assert "thawed nothing" in record["status"]["actions"][0]["detail"] and node.sidecar.alive


def test_causes_that_need_no_sidecar(world, kube):
    world.configure(forceDelete=True)
    world.plane.add_node("down", ready=False)
    world.plane.add_node("up")
    world.plane.add_node("removed")
    pods = {
        name: world.create_pod(name, node)
        for name, node in (("a", "down"), ("b", "down"), ("gone", "removed"), ("network", "up"), ("plain", "up"))
    }
    subject = {"kind": "Pod", **{key: pods["network"]["metadata"][key] for key in ("name", "namespace", "uid")}}
    event = {
        "involvedObject": subject,
        "type": "Warning",
        "reason": "FailedKillPod",
        "message": "failed to destroy network for sandbox",
    }
    kube.create(EVENT, EVENT.document({"name": "e", "namespace": world.namespace}) | event)
    kube.request("DELETE", NODE.path("removed"))
    for pod in pods.values():
        kube.delete_pod(pod)
    causes = {
        "a": "NodeUnreachable",
        "b": "NodeUnreachable",
        "gone": "NodeUnreachable",
        "network": "NetworkTeardown",
        "plain": "Unknown",
    }
    assert (
        dig(until(lambda: kube.cli_items("why", "-n", world.namespace, "network")), "0.status.diagnosis.cause")
        == "NetworkTeardown"
    )
    world.start_operator()
    for name, cause in causes.items():
        status = kube.record_with(pods[name], "status.diagnosis.cause", cause)["status"]
        assert status["diagnosis"]["forceDelete"] == "Unknown" and "actions" not in status
    assert kube.cli("why", "-n", world.namespace).stdout.startswith("2 pods, NodeUnreachable: down")


def test_processes_that_outlive_their_pod_are_reported_and_a_successor_is_left_alone(world, kube):
    world.configure(mode="Off")
    world.start_operator()
    node = world.node()
    old = node.run_stuck("db-0")
    kube.record_with(old.pod, "status.diagnosis.cause", "Frozen")
    kube.delete_pod(old.pod, grace=0)
    new = node.run("db-0")
    world.configure(killUnkilled=True, forceDelete=True)
    kube.record_with(old.pod, "status.phase", "Orphaned")
    assert dig(kube.get(NODE_USAGE, node.name), "status.orphans.0.podName") == "db-0"
    assert metric(node.sidecar.get("/metrics"), "podthaw_node_orphaned_processes") == 1
    assert "LeakedProcesses" in kube.cli("check", "-n", world.namespace, status=1).stdout
    until(lambda: dig(kube.usage(new.pod), "processes.0.pid") == new.process.pid)
    old.cgroup.set_freezer("THAWED")
    old.process.kill()
    kube.record_with(old.pod, "status.phase", "Resolved", 120)
    assert new.alive and kube.find(new.pod) and not outcomes(kube, old)


def test_a_resolved_record_is_read_no_more_until_its_pod_is_stuck_again(world, kube):
    pod = world.create_pod("held", None, finalizers=["example.com/hold"])
    uid = pod["metadata"]["uid"]
    name = stuck_pod_name(world.namespace, "held", uid)
    spec = {"namespace": world.namespace, "podName": "held", "podUID": uid}
    kube.create(STUCK_POD, STUCK_POD.document({"name": name}, spec=spec))
    status = {"phase": "Resolved", "resolvedAt": format_time(time.time())}
    earlier_operator = Client("podthaw-operator", kube.kubeconfig)  # of a release that set no label
    earlier_operator.apply(STUCK_POD, STUCK_POD.document({"name": name}, status=status), "status")
    world.start_operator()
    until(lambda: RESOLVED_LABEL in kube.record(pod)["metadata"].get("labels", {}))
    assert kube.record(pod)["status"] == status
    world.operator.stop()

    proxy = world.proxy()
    world.start_operator(server=proxy.url).ready()
    node = world.node(server=proxy.url)
    until(lambda: kube.get(NODE_USAGE, node.name))
    reads = [path for _, _, path, _ in proxy.requests if "/stuckpods" in path]
    assert len(reads) >= 4 and all(RESOLVED_LABEL in unquote(path) for path in reads)

    kube.delete_pod(pod)
    record = kube.record_with(pod, "status.diagnosis.cause", "Finalizer")
    assert record["status"]["phase"] == "Stuck" and RESOLVED_LABEL not in record["metadata"].get("labels", {})


def test_an_orphan_keeps_its_name_however_many_pods_come_and_go(world, kube):
    world.configure(intervals={"stuckAfterSeconds": 600})
    world.start_operator()
    node = world.node()
    orphan = node.run("orphan")
    until(lambda: kube.usage(orphan.pod))
    kube.delete_pod(orphan.pod, grace=0)
    for number in range(260):
        kube.delete_pod(world.create_pod(f"brief-{number}", node.name), grace=0)
    world.configure()
    assert kube.record_with(orphan.pod, "status.phase", "Orphaned")["spec"]["podName"] == "orphan"


def test_a_capture_holds_what_the_sidecar_knows_of_the_kubelet(world, kube, tmp_path):
    world.start_operator()
    node = world.node("v2")
    workload = node.run("unkilled")
    kube.delete_pod(workload.pod)
    kube.record_with(workload.pod, "status.diagnosis.cause", "NotKilled")
    [sidecar] = kube.items(POD, NAMESPACE, fieldSelector=f"spec.nodeName={node.name}")
    kube.merge(POD, sidecar["metadata"]["name"], NAMESPACE, {"metadata": {"labels": SIDECAR_LABELS}})
    world.set_status(sidecar, phase="Running")
    # No kubelet is here to serve `kubectl exec`, so this runs its command on the node's tree.
    put(tmp_path / "bin/kubectl", f"#!/bin/sh\nexec {BIN}/podthaw capture - --interval=0.1 --root {node.tree.root}\n")
    (tmp_path / "bin/kubectl").chmod(0o755)
    kube.cli("capture", tmp_path / "r.tar.gz", "--node", node.name, env={"PATH": str(tmp_path / "bin")})
    [replayed] = items("why", "unkilled", "--from", tmp_path / "r.tar.gz")
    assert replayed["status"]["evidence"]["kubeletWaitedSeconds"] >= 2
