"""With no sidecar, the Node object tells which service runs the runtime."""

from podthaw.api.kinds import NODE, POD
from tests.support.kube import dig, until


def test_the_command_and_the_operator_name_the_distributions_unit(world, kube):
    name = f"{world.namespace}-k3s"
    down = {"type": "Ready", "status": "False", "reason": "KubeletNotReady", "message": "container runtime is down"}
    world.plane.add_node(name)
    try:
        status = {"conditions": [down], "nodeInfo": {"kubeletVersion": "v1.33.1+k3s1"}}
        kube.apply(NODE, NODE.document({"name": name}, status=status), "status")
        spec = {"nodeName": name, "terminationGracePeriodSeconds": 1, "containers": [{"name": "app", "image": "none"}]}
        pod = kube.create(POD, POD.document({"name": "db", "namespace": world.namespace}, spec=spec))
        running = {"name": "app", "containerID": "containerd://ab", "state": {"running": {}}}
        world.set_status(pod, phase="Running", containerStatuses=[running])
        kube.delete_pod(pod)
        [item] = until(lambda: kube.cli_items("why", "-n", world.namespace, "db"))
        assert dig(item, "status.diagnosis.remedies.0.target") == "k3s-agent.service"
        world.start_operator()
        record = kube.record_with(pod, "status.diagnosis.cause", "RuntimeDown")
        assert dig(record, "status.diagnosis.remedies.0.target") == "k3s-agent.service"
    finally:
        kube.request("DELETE", NODE.path(name))
