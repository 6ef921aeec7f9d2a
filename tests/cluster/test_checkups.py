"""A checkup on its way from a real process, through the sidecar and the API server, to `why` and `describe`."""

import json
import time

from podthaw.api.kinds import POD, POD_USAGE
from podthaw.api.record import format_time
from tests.support.fake_node import container_id
from tests.support.kube import dig, until
from tests.support.probe_faults import build_probe_faults
from tests.support.world import Workload


def test_an_unready_containers_checkup_reaches_why_and_goes_once_it_is_ready(world, tmp_path):
    kube = world.kube
    world.configure(intervals={"sustainedSeconds": 100}, publishing={"pods": "Notable"})  # so NotReady comes later
    world.start_operator()
    node = world.node()
    container = {"name": "app", "image": "none", "readinessProbe": {"tcpSocket": {"port": 1}}}
    spec = {"nodeName": node.name, "containers": [container]}
    pod = kube.create(POD, POD.document({"name": "web", "namespace": world.namespace}, spec=spec))
    command = [build_probe_faults(tmp_path), "serve", "0.0.0.0", "0"]
    with node.lock:
        node.workloads.append(workload := Workload(node, pod, command, pod["metadata"]["uid"]))
    began = format_time(time.time() - 55)

    def set_ready(ready):
        status = {
            "name": "app",
            "containerID": f"containerd://{container_id(workload.key)}",
            "state": {"running": {"startedAt": began}},
            "started": True,
            "ready": ready,
        }
        conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": began}]
        world.set_status(pod, phase="Running", startTime=began, conditions=conditions, containerStatuses=[status])

    def checkups():
        return dig(kube.get(POD_USAGE, "web", world.namespace), "status.checkups")

    set_ready(False)
    [checkup] = until(checkups, 40)
    [port] = [listener["port"] for listener in checkup["listeners"] if listener.get("isOwn")]
    findings = json.loads(kube.cli("why", "web", "-n", world.namespace, "-o", "json").stdout)["findings"]
    [finding] = [finding for finding in findings if finding["subject"]["name"] == "web"]
    assert (finding["cause"], finding["certainty"]) == ("ProbeWrongPort", "Confirmed")
    assert f"readinessProbe to {port}" in finding["nextStep"]
    described = kube.cli("describe", "web", "-n", world.namespace).stdout
    print(finding["summary"], finding["nextStep"], described, sep="\n")
    assert f"waited for clients on TCP port {port}" in described
    set_ready(True)
    until(lambda: not checkups(), 20)
