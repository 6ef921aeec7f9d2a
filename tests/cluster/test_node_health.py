"""From a check's finding to the NodeUsage, the Event, the metrics and the commands."""

import json

from podthaw.api.disks import Filesystem
from podthaw.api.kinds import NODE, NODE_USAGE
from podthaw.api.node_health import DISK_FILLING, KUBELET_UNHEALTHY, Culprit, NodeFinding, PodName
from podthaw.api.record import SICK_LABEL
from tests.support.kube import dig, until
from tests.support.metrics import metric
from tests.support.scripted_checks import script

SCRIPTED = {"scripted_checks": True}
DEAD = NodeFinding(KUBELET_UNHEALTHY, "Dead", "No kubelet runs.", "Start it.", about="kubelet")
FILLING = NodeFinding(
    DISK_FILLING, "Forecast", "shop/uploads fills /.", "Limit its emptyDir.", about="/", warning=True,
    seconds_left=600, culprits=[Culprit(PodName("uploads", "shop"))],
)  # fmt: skip
ROOT = Filesystem("/", 9 << 30, 12 << 30, 1000, 4000)


def test_a_finding_is_published_survives_a_restart_and_ends(world, kube):
    world.start_operator()
    node = world.node("v2", faults=SCRIPTED)
    root = node.tree.root
    node.run("web")

    def status():
        return dig(kube.get(NODE_USAGE, node.name), "status") or {}

    def raised():
        return [condition["type"] for condition in status().get("conditions", ())]

    def events():
        return sorted(kube.events(kube.get(NODE, node.name)), key=lambda event: event["reason"])

    def check(*words):
        options = ["-n", world.namespace, "--ignore", "history,why", "-o", "json"]
        result = kube.cli("check", *options, "--fail-on", ",".join(words), status=(0, 1))
        return [(item["problem"], item["pod"]) for item in json.loads(result.stdout)["items"]]

    until(lambda: KUBELET_UNHEALTHY not in status().get("unchecked", [KUBELET_UNHEALTHY]), 30, status)
    assert SICK_LABEL not in kube.get(NODE_USAGE, node.name)["metadata"]["labels"]

    script(root, "disk", FILLING, filesystems=[ROOT])
    script(root, "kubelet", DEAD)
    until(lambda: raised() == [KUBELET_UNHEALTHY, DISK_FILLING], 10, status)
    since = status()["findings"][0]["since"]
    assert kube.get(NODE_USAGE, node.name)["metadata"]["labels"][SICK_LABEL] == "true"
    assert KUBELET_UNHEALTHY in kube.kubectl("get", "nodeusage", node.name)

    until(lambda: len(events()) == 2, 10, events)
    assert [(e["reason"], e["metadata"]["namespace"]) for e in events()] == [
        ("NodeDiskFilling", "kube-system"),  # and not default, where a tenant could read shop/uploads
        ("NodeKubeletUnhealthy", "kube-system"),
    ]
    assert FILLING.summary in kube.kubectl("describe", "node", node.name)

    series = node.sidecar.get("/metrics")
    assert metric(series, "podthaw_node_condition", condition=KUBELET_UNHEALTHY) == 1
    assert metric(series, "podthaw_node_condition", condition="ClockOff") is None
    assert 590 < metric(series, "podthaw_node_seconds_to_limit", condition=DISK_FILLING) <= 600
    assert metric(series, "podthaw_node_filesystem_used_bytes", path="/") == ROOT.used_bytes

    described = kube.cli("describe", f"node/{node.name}").stdout
    print(described)
    assert described.splitlines()[1].strip().startswith("KubeletUnhealthy (") and "75%" in described
    assert "KubeletUnhealthy,DiskFilling" in kube.cli("top", "nodes").stdout
    told = kube.cli("status", "--node", node.name, status=(0, 1)).stdout
    print(told)
    assert f"podthaw why node/{node.name}" in told
    assert check("NodeDiskFilling", "clockoff") == [
        (DISK_FILLING, f"node/{node.name}"),
        ("NotMeasured", f"node/{node.name}"),
    ]

    # A check that hangs becomes unchecked, and the other goes on.
    script(root, "disk", hangs=True)
    until(lambda: DISK_FILLING in status()["unchecked"], 15, status)
    assert raised() == [KUBELET_UNHEALTHY] and "filesystems" not in status()
    assert {"value": DISK_FILLING, "reason": "the check of disk has stopped answering"} in status()["unavailable"]

    node.sidecar.stop()
    script(root, "disk")
    node.start_sidecar(faults=SCRIPTED)
    until(lambda: DISK_FILLING not in status()["unchecked"] and raised(), 30, status)
    dead, filled = status()["findings"]
    assert (dead["since"], "endedAt" in dead, filled["type"], "endedAt" in filled) == (since, False, DISK_FILLING, True)

    script(root, "kubelet")
    until(lambda: not raised(), 10, status)
    assert len(events()) == 2
    assert metric(node.sidecar.get("/metrics"), "podthaw_node_condition", condition=KUBELET_UNHEALTHY) == 0
    assert check("KubeletUnhealthy") == [(KUBELET_UNHEALTHY, f"node/{node.name}")]  # it was within the span


def test_findings_are_published_while_the_sampler_gives_nothing(world, kube):
    world.start_operator()
    node = world.node("v2", sidecar=False)
    script(node.tree.root, "kubelet", DEAD)
    node.start_sidecar(faults=SCRIPTED | {"broken_sampler": True})
    status = until(lambda: dig(usage := kube.get(NODE_USAGE, node.name), "status.conditions") and usage["status"], 30)
    assert status["conditions"][0]["reason"] == "Dead" and "cpu" not in status
