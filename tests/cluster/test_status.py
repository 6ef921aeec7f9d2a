"""podthaw says when it is not well, and why."""

import json
import signal
import time
from contextlib import contextmanager

import pytest

from podthaw.api.kinds import CONFIG, NODE_USAGE
from tests.support.kube import dig, podthaw, until
from tests.support.metrics import metric


def status(kube, *options):
    result = kube.cli("status", "-o", "json", *options, status=(0, 1))
    items = json.loads(result.stdout)["items"]
    assert result.returncode == any(item["state"] != "Healthy" for item in items)
    return {item.get("node", "operator"): item for item in items}


def problem(kube, component, reason):
    def found():
        return next((p["message"] for p in status(kube)[component].get("problems", ()) if p["reason"] == reason), None)

    return until(found, 90, lambda: status(kube))


def healthy(kube, seconds=60):
    return until(
        lambda: {item["state"] for item in status(kube).values()} == {"Healthy"}, seconds, lambda: status(kube)
    )


def degraded(kube):
    conditions = dig(kube.get(CONFIG, "default"), "status.conditions") or []
    return next((c["message"] for c in conditions if (c["type"], c["status"]) == ("Degraded", "True")), "")


@contextmanager
def refusing(kube, *resources):
    rule = {
        "apiGroups": ["podthaw.dev"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": resources,
    }
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": "false", "message": "needs an owner label"}],
    }
    documents = [
        {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "strict"}, "spec": spec}
        for kind, spec in (
            ("ValidatingAdmissionPolicy", policy),
            ("ValidatingAdmissionPolicyBinding", {"policyName": "strict", "validationActions": ["Deny"]}),
        )
    ]
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": documents})
    kube.kubectl("apply", "-f", "-", stdin=text)
    time.sleep(2)  # the API server compiles policies once a second
    try:
        yield
    finally:
        kube.kubectl("delete", "-f", "-", stdin=text)


@pytest.mark.slow
def test_with_no_config_from_healthy_to_missed_samples_and_a_dead_operator(world, kube):
    kube.kubectl("delete", "podthawconfig", "default")
    world.plane.free_the_lease()
    assert "No operator has held the Lease" in kube.cli("status", status=1).stdout
    world.start_operator()
    node = world.node("v2")
    workload = node.run("pod")
    healthy(kube)
    assert "podthaw is healthy on 1 node." in (out := kube.cli("status", "-o", "wide").stdout) and "swap" in out
    assert status(kube)[node.name]["version"] == podthaw("--version").stdout.split()[-1]

    node.sidecar.popen.send_signal(signal.SIGSTOP)
    time.sleep(9)
    node.sidecar.popen.send_signal(signal.SIGCONT)
    assert "It missed" in problem(kube, node.name, "MissedSamples")
    until(lambda: metric(world.operator.get("/metrics"), "podthaw_degraded") == 1)
    assert metric(node.sidecar.get("/metrics"), "podthaw_sidecar_degraded") == 1
    world.configure()
    until(lambda: f"The sidecar on {node.name}: It missed" in degraded(kube))

    world.plane.add_node("bare")
    assert problem(kube, "bare", "NoSidecar") and list(status(kube, "--node", "bare")) == ["operator", "bare"]
    kube.kubectl("create", "serviceaccount", "-n", world.namespace, "viewer")
    kube.kubectl(
        "create",
        "clusterrolebinding",
        world.namespace,
        "--clusterrole=view",
        f"--serviceaccount={world.namespace}:viewer",
    )
    viewer = world.plane.kubeconfig(world.plane.token("viewer", namespace=world.namespace))
    until(lambda: "The sidecar on bare" in podthaw("status", "--kubeconfig", viewer, status=1).stdout)

    world.operator.stop()
    world.plane.free_the_lease()
    kube.delete_pod(workload.pod)
    assert "The operator: No operator has held" in kube.cli("why", "-n", world.namespace, "pod").stderr
    assert "No operator has held" in kube.cli("inspect", "-n", world.namespace, "pod", "--timeout=1", status=2).stderr


def test_a_sampler_whose_every_tick_fails(world, kube):
    world.start_operator()
    node = world.node(faults={"broken_sampler": True})
    node.run("pod")
    assert "ZeroDivisionError" in problem(kube, node.name, "SamplesFail") and problem(kube, node.name, "NotSampling")
    assert "cpu" not in kube.get(NODE_USAGE, node.name)["status"]
    assert "No sample has worked" in kube.cli("check", "-n", world.namespace, "--max-cpu=1", status=1).stderr


@pytest.mark.slow
def test_a_policy_that_refuses_our_objects_shows_with_its_reason_until_it_is_gone(world, kube):
    with refusing(kube, "podusages", "nodeusages", "stuckpods"):
        world.start_operator()
        node = world.node()
        workload = node.run("pod")
        kube.delete_pod(world.create_pod("held", None, finalizers=["example.com/hold"]))
        assert "needs an owner label" in problem(kube, node.name, "CannotReport")
        assert "refuses stuckpods" in problem(kube, "operator", "WritesRefused")
        until(lambda: "needs an owner label" in degraded(kube))
        assert "needs an owner label" in kube.cli("why", "-n", world.namespace, "held").stderr
    until(lambda: kube.usage(workload.pod), 90)
    healthy(kube, 90)
    until(lambda: not degraded(kube))
