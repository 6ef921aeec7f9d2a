"""What a user gets whose only role is bound in one namespace."""

import json

import pytest

from podthaw.api.kinds import CLAIM, EVENT, HISTORY_REQUEST, NAMESPACES, POD, POD_USAGE, RELEASE
from tests.support.in_process import in_process
from tests.support.kube import dig, throughout, until


def team(kube, namespace, role):
    """Runs the command as a user with that role."""
    name = f"{role}-in-{namespace}"  # another test gives the user `role` that role across the cluster
    kube.kubectl("create", "rolebinding", role, "-n", namespace, f"--clusterrole={role}", f"--user={name}")
    user = "-n", namespace, f"--as={name}"
    until(lambda: kube.kubectl("auth", "can-i", "list", "podusages.podthaw.dev", *user, check=False).returncode == 0)
    return lambda *arguments, **options: in_process("--kubeconfig", kube.kubeconfig, *arguments, *user, **options)


def first_item(result):
    return dig(json.loads(result.out), "items.0")


def test_a_pod_with_no_podusage_has_figures_for_whoever_may_ask_even_with_the_history_off(world, kube):
    world.configure(publishing={"pods": "Notable"}, history={"maxMebibytes": 0})
    world.start_operator()
    node = world.node("v2")
    pod = node.run("idle").pod
    editor, viewer = team(kube, world.namespace, "edit"), team(kube, world.namespace, "view")
    node.sidecar.ready()
    until(lambda: dig(first_item(editor("top", "-o", "json")), "status.memory.workingSetBytes") == 10 << 20)
    assert kube.usage(pod) is None and not list(kube.items(HISTORY_REQUEST, world.namespace))
    assert "10Mi" in editor("describe", "idle").out

    refused = viewer("top", "-o", "json")
    assert not first_item(refused).get("status") and first_item(refused)["metadata"]["name"] == "idle"
    assert "No figures for 1 pod" in refused.err and f"the role podthaw-history in {world.namespace}" in refused.err


def published(kube, pod):
    return dig(kube.get(POD_USAGE, pod["metadata"]["name"], pod["metadata"]["namespace"]), "diagnosis")


def diagnosis(user, pod):
    return dig(first_item(user("why", pod, "-o", "json")), "status.diagnosis") or {}


def test_a_viewer_gets_the_diagnosis_from_every_command_whatever_is_published(world, kube):
    world.configure(publishing={"namespaces": ["elsewhere"]}, mode="Off")
    world.start_operator()
    node, viewer = world.node(), team(kube, world.namespace, "view")
    pod = node.run_stuck("db").pod
    until(lambda: dig(published(kube, pod), "cause") == "Frozen")
    stuck = published(kube, pod)
    assert "sleep (PID" in stuck["summary"] and stuck["forceDelete"] == "Unsafe"
    assert stuck["nextStep"].startswith("Ask a cluster administrator to release the pod")
    [event] = until(lambda: [e for e in kube.events(pod) if e["message"].startswith("Frozen")])
    assert event["message"] == f"Frozen: {stuck['summary']}"
    # The StuckPod's own Events have the full text, so they must not be where a team that owns `default` reads them.
    record = kube.record(pod)
    assert {event["metadata"]["namespace"] for event in until(lambda: kube.events(record))} == {"kube-system"}
    assert (
        "podthaw-operator" in kube.kubectl("describe", "stuckpod", record["metadata"]["name"]).partition("\nEvents:")[2]
    )
    kube.request("DELETE", EVENT.path(namespace=world.namespace))  # as an hour does

    told = {key: stuck[key] for key in ("cause", "summary", "forceDelete", "forceDeleteReason", "nextStep")}
    assert told.items() <= diagnosis(viewer, "db").items()
    assert first_item(viewer("describe", "db", "-o", "json"))["diagnosis"] == stuck
    for command in (("why",), ("why", "db"), ("describe", "db")):
        result = viewer(*command)
        assert all(words in result.out for words in told.values()) and "You may not read StuckPods" in result.err
        assert "kubectl debug" not in result.out and "none from the node" not in result.out
    assert f"Frozen: {stuck['summary']}" in viewer("check", status=1).out
    throughout(lambda: published(kube, pod), 4)  # the sidecar wants no PodUsage here, and leaves this one
    assert "you may not read the records" in viewer("why", "gone", status=2).err

    old = {"forceDelete": "Safe", "validUntil": "2020-01-01T00:00:00Z"}
    world.operator.stop()
    kube.merge(POD_USAGE, "db", world.namespace, {"diagnosis": old})
    for stale in (diagnosis(viewer, "db"), first_item(viewer("describe", "db", "-o", "json"))["diagnosis"]):
        assert stale["forceDelete"] == "Unknown" and "not confirmed since" in stale["summary"]


def test_with_the_node_down_a_team_learns_what_holds_its_pod_and_its_claim(world, kube):
    world.plane.add_node("down", ready=False)
    editor = team(kube, world.namespace, "edit")
    size = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    kube.create(CLAIM, CLAIM.document({"name": "data", "namespace": world.namespace}, spec=size))
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    containers = [{"name": "app", "image": "none"}]
    spec = {"nodeName": "down", "terminationGracePeriodSeconds": 1, "containers": containers, "volumes": volumes}
    pod = kube.create(POD, POD.document({"name": "db", "namespace": world.namespace}, spec=spec))
    kube.delete_pod(pod)

    alone = until(
        lambda: "No cause" in (found := diagnosis(editor, "db")).get("summary", "") and found
    )  # no operator runs
    assert "the node's state could not be read" in alone["summary"] and "is published" in alone["unasked"][-1]
    assert "ask a cluster administrator" in alone["nextStep"] and "kubectl debug" not in alone["nextStep"]

    world.start_operator()
    until(lambda: diagnosis(editor, "db")["cause"] == "NodeUnreachable")
    assert "The node down is not Ready" in editor("why", "pvc/data").out
    [blocker] = json.loads(editor("why", "pvc/data", "-o", "json").out)["blockers"]
    assert blocker["nextStep"].startswith("Ask a cluster administrator to bring down back")


@pytest.mark.slow
def test_a_team_learns_what_holds_its_namespace_and_not_whose_service_account_asked(world, kube):
    world.configure(mode="DryRun")
    world.start_operator()
    node, namespace = world.node(), kube.new_namespace(finalizers=["example.com/keep"])
    viewer, workload = team(kube, namespace, "view"), node.run("db", namespace=namespace)
    until(lambda: kube.usage(workload.pod))
    workload.freeze()
    kube.delete_pod(workload.pod)
    record = kube.record_with(workload.pod, "status.diagnosis.cause", "Frozen")

    account = "system:serviceaccount:rival:bot"
    kube.kubectl("create", "clusterrolebinding", namespace, "--clusterrole=podthaw-release", f"--user={account}")
    spec = {"stuckPod": record["metadata"]["name"], "podUID": workload.pod["metadata"]["uid"], "action": "KillHolder"}
    release = RELEASE.document({"name": namespace}, spec=spec | {"requestedBy": account, "target": "rival-tool"})
    until(
        lambda: not kube.kubectl("create", "-f-", f"--as={account}", stdin=json.dumps(release), check=False).returncode
    )
    until(lambda: any(account in event["message"] for event in kube.events(record)))
    assert "a service account of another namespace" in (events := json.dumps(kube.events(workload.pod)))
    assert "rival" not in events + json.dumps(published(kube, workload.pod))
    # The sidecar and the operator both write the PodUsage, and neither removes the other's part.
    until(lambda: dig(kube.usage(workload.pod), "conditions.0.type") == "StuckTerminating")
    assert published(kube, workload.pod)["cause"] == "Frozen"

    kube.request("DELETE", NAMESPACES.path(namespace))
    until(lambda: dig(kube.get(NAMESPACES, namespace), "status.conditions"))  # its controller has had its turn
    answer = json.loads(viewer("why", f"namespace/{namespace}", "-o", "json").out)
    steps = {blocker["kind"]: blocker["nextStep"] for blocker in answer["blockers"]}
    assert dig(answer, "items.0.status.diagnosis.cause") == "Frozen"
    assert all(steps[kind].startswith("Ask a cluster administrator") for kind in ("Pod", "Namespace"))
