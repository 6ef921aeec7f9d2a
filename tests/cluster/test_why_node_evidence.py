"""`why` with NodeUsages on a real API server: what it requests, and what a namespace's team is told."""

import json
from types import SimpleNamespace

import pytest

from podthaw.api.kinds import NAMESPACES, NODE, NODE_USAGE, POD, POD_USAGE, SNAPSHOT
from podthaw.api.node_health import Culprit, NodeFinding, PodName
from podthaw.api.record import SICK_LABEL, format_time, to_json
from podthaw.explain.node_health.roles import faults_to_publish
from podthaw.explain.nodes import evidence
from podthaw.kube.pods import pod_of
from tests.cluster.test_why import requests  # noqa: F401
from tests.support.access import can
from tests.support.apps import create_app
from tests.support.dump import HASH
from tests.support.in_process import in_process
from tests.support.kube import dig, until
from tests.support.scripted_checks import script

WEB = f"web-{HASH}-0"


@pytest.fixture
def shop(plane, kube):
    """A namespace with one pod, on a node of the same name."""
    name = kube.new_namespace()
    plane.add_node(name)
    create_app(kube, name, "web", [name])
    pod = pod_of(kube.get(POD, WEB, name))

    def times():
        return {"sampledAt": format_time(kube.now()), "validUntil": format_time(kube.now() + 300)}

    def report(*findings):
        labels = {SICK_LABEL: "true"} if findings else {}
        kube.apply(NODE_USAGE, NODE_USAGE.document({"name": name, "labels": labels}, spec={"nodeName": name}))
        status = times() | {"findings": list(map(to_json, findings)), "unchecked": []}
        kube.apply(NODE_USAGE, NODE_USAGE.document({"name": name}, status=status), "status")
        metadata = {"name": WEB, "namespace": name}
        kube.apply(POD_USAGE, POD_USAGE.document(metadata, spec={"podUID": pod.metadata.uid, "nodeName": name}))
        status = times() | {"nodeFaults": list(map(to_json, faults_to_publish(findings, pod, False)))}
        kube.apply(POD_USAGE, POD_USAGE.document(metadata, status=status), "status")

    def why(*arguments):
        return in_process("--kubeconfig", kube.kubeconfig, "why", *arguments)

    yield SimpleNamespace(name=name, why=why, report=report, web=PodName(WEB, name, pod.metadata.uid))
    kube.request("DELETE", POD.path(namespace=name), {"gracePeriodSeconds": 0})
    kube.request("DELETE", NAMESPACES.path(name))
    kube.request("DELETE", NODE.path(name))
    kube.kubectl("delete", "nodeusage", name, "--ignore-not-found")


def filling(culprit, *victims):
    summary = f"/ is 85% full. {culprit.namespace}/{culprit.name} has 9Gi."
    culprits = [Culprit(culprit, detail="9Gi in the emptyDir cache")]
    return NodeFinding(
        "DiskFilling", "Growing", summary, "Stop it.", seconds_left=600, culprits=culprits, victims=list(victims)
    )


def test_a_node_with_no_report_is_not_passed_as_well_and_a_sick_one_is_answered_first(shop):
    answer = shop.why(f"node/{shop.name}")
    assert "has checked" not in answer.out and "no sidecar has reported" in answer.err
    shop.report()
    answer = shop.why(f"node/{shop.name}")
    assert "has checked its kubelet" in answer.out and "NodeUsage" not in answer.err
    shop.report(filling(shop.web))
    printed = shop.why(f"node/{shop.name}").out
    print(printed)
    assert printed.startswith(f"node/{shop.name}: DiskFilling") and "about 10 minutes from now" in printed


def test_pods_and_a_large_cluster_cost_one_list_of_the_sick_nodes(shop, requests, monkeypatch):  # noqa: F811
    shop.report(filling(shop.web))
    monkeypatch.setattr(evidence, "MAX_NODES_READ_IN_FULL", 0)
    for question in (["-n", shop.name], ["deploy/web", "-n", shop.name], ["nodes", "--node", shop.name]):
        requests.clear()
        assert "DiskFilling" in shop.why(*question).out
        [request] = [request for request in requests if "/nodeusages" in request]
        assert SICK_LABEL in request


def test_a_team_learns_its_part_and_no_name_of_another_namespace(kube, shop):
    kube.kubectl("create", "role", "team", "--verb=get,list", "--resource=pods,podusages", "-n", shop.name)
    kube.kubectl("create", "rolebinding", "team", "--role=team", "--user=dev", "-n", shop.name)
    until(lambda: can(kube, "dev", "list", "podusages.podthaw.dev", shop.name))

    def answer():
        return shop.why(WEB, "-n", shop.name, "--as=dev", "-o", "json").out

    shop.report(filling(PodName("secret-job", "secret-team", "other-uid"), shop.web))
    [finding] = until(lambda: json.loads(answer())["findings"])
    print(finding)
    assert (finding["subject"]["kind"], finding["cause"]) == ("Node", "DiskFilling")
    assert "secret" not in answer() and "9Gi" not in answer() and "administrator" in finding["nextStep"]
    assert "secret-team/secret-job" in shop.why(WEB, "-n", shop.name).out
    shop.report(filling(shop.web))
    until(lambda: f"causes DiskFilling on node {shop.name}: 9Gi in the emptyDir cache" in answer(), what=answer)


def test_the_sidecar_tells_a_culprit_and_an_evicted_pod_in_their_own_namespaces(world, kube):
    world.configure(intervals={"windowSeconds": 5}, publishing={"pods": "Notable"})
    world.start_operator()
    node = world.node("v2", faults={"scripted_checks": True})
    elsewhere = kube.new_namespace()
    hog, victim = node.run("hog", namespace=elsewhere).pod, node.run("victim").pod
    node.run("bystander")
    finding = filling(PodName("hog", elsewhere, hog["metadata"]["uid"]))
    finding.whole_node = True
    script(node.tree.root, "disk", finding)

    def faults():
        return dig(kube.get(POD_USAGE, "hog", elsewhere), "status.nodeFaults")

    [fault] = until(faults, 30)
    assert (fault["role"], fault["detail"]) == ("Culprit", "9Gi in the emptyDir cache")
    assert kube.get(POD_USAGE, "bystander", world.namespace) is None

    [status] = kube.get(POD, "victim", world.namespace)["status"]["containerStatuses"]
    ended = {"exitCode": 137, "containerID": status["containerID"], "finishedAt": format_time(kube.now())}
    message = "The node was low on resource: ephemeral-storage. Threshold quantity: 2Gi, available: 1843Mi."
    statuses = [status | {"state": {"running": None, "terminated": ended}, "ready": False}]
    world.set_status(victim, phase="Failed", reason="Evicted", message=message, containerStatuses=statuses)

    def endings():
        return [one["status"]["ending"] for one in kube.items(SNAPSHOT, world.namespace) if dig(one, "status.ending")]

    [ending] = until(endings, 30)
    assert "The heaviest user was a pod of another namespace." in ending["message"] and elsewhere not in str(ending)
    printed = kube.cli("why", "victim", "-n", world.namespace).stdout
    print(printed)
    assert f"{elsewhere}/hog has 9Gi" in printed
    script(node.tree.root, "disk")
    until(lambda: not faults(), 20)
