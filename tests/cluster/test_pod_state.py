"""The pod's own state, from the API server through the sidecar to kubectl and the commands."""

from podthaw.api.kinds import POD_USAGE
from tests.support.fake_node import container_id
from tests.support.kube import dig, until


def test_kubectl_top_and_describe_flag_crashing_stuck_pending_and_evicted_pods(world, kube):
    world.start_operator()
    node, here = world.node("v2"), ("-n", world.namespace)
    well, crashing, stuck = (node.run(name) for name in ("well", "crashing", "stuck"))
    until(lambda: all(kube.usage(workload.pod) for workload in (well, crashing, stuck)))
    container = {
        "name": "app",
        "containerID": f"containerd://{container_id(crashing.key)}",
        "restartCount": 57,
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "reason": "Error"}},
    }
    world.set_status(crashing.pod, containerStatuses=[container], conditions=[{"type": "Ready", "status": "False"}])
    kube.delete_pod(stuck.pod)
    world.create_pod("pending", None)
    world.set_status(world.create_pod("evicted", node.name), phase="Failed", reason="Evicted")
    held = world.create_pod("held", node.name, finalizers=["example.test/hold"])
    world.set_status(held, phase="Succeeded")
    kube.delete_pod(held)

    def flags():
        usages = kube.items(POD_USAGE, world.namespace)
        return {usage["metadata"]["name"]: dig(usage, "status.conditions.0.type") for usage in usages}

    expected = {"well": None, "crashing": "CrashLooping", "stuck": "StuckTerminating", "held": "StuckTerminating"}
    until(lambda: flags() == expected, what=flags)
    for table in (kube.kubectl("get", "podusages", *here), kube.cli("top", *here).stdout):
        rows = {row.split()[0]: row for row in table.splitlines()}
        assert "CrashLooping" in rows["crashing"] and "StuckTerminating" in rows["stuck"]
    for name, words in {
        "crashing": "Running, not ready, 57 restarts",
        "pending": "The pod is not scheduled to a node.",
        "evicted": "Failed (Evicted)",
    }.items():
        text = kube.cli("describe", *here, name).stdout
        assert words in text and "is wrong" not in text
    kube.kubectl("create", "rolebinding", "figures", *here, "--clusterrole=podthaw-view", "--user=figures-only")
    until(lambda: kube.kubectl("get", "podusages", *here, "--as=figures-only", check=False).returncode == 0)
    refused = kube.cli("describe", *here, "well", "--as=figures-only", status=2)
    assert "pods" in refused.stderr and "forbidden" in refused.stderr and not refused.stdout
