import os
import time

import pytest

from podthaw.api.kinds import POD, POD_USAGE, SNAPSHOT, STUCK_POD
from podthaw.api.record import NAMESPACE
from tests.support.kube import dig, until

MINUTES = float(os.environ.get("SOAK_MINUTES", 0))
CHURN = [
    "trap exit TERM; sleep 1000 & wait",
    "while :; do /bin/true; sleep 0.1; done",
    "exec /test/workloads threads 20 50",
    "sleep 8",
]


@pytest.mark.skipif(not MINUTES, reason="set SOAK_MINUTES")
def test_churn_leaks_nothing_and_signals_no_healthy_pod(node, kube):
    node.configure(intervals={}, killUnkilled=True, forceDelete=True)
    witness = node.start("witness", ["/test/workloads", "idle"])
    pids = {name: node.sh(f"pgrep -x {name}") for name in ("podthaw-sidecar", "podthaw-operato")}

    def footprint():
        read = "awk '/VmRSS/ {{print $2}}' /proc/{0}/status; ls /proc/{0}/fd | wc -l"
        return {name: list(map(int, node.sh(read.format(pid)).split())) for name, pid in pids.items()}

    def restarts():
        return {
            p["metadata"]["uid"]: dig(p, "status.containerStatuses.0.restartCount")
            for p in [*kube.items(POD, NAMESPACE), kube.find(witness)]
        }

    before, readings, alive, number = restarts(), [], [], 0
    end = time.monotonic() + 60 * MINUTES
    while time.monotonic() < end:
        alive.append(node.create(f"churn-{number}", CHURN[number % len(CHURN)], resources={"limits": {"cpu": "200m"}}))
        number += 1
        if len(alive) > 3:
            kube.delete_pod(alive.pop(0))
        time.sleep(8)
        readings.append(footprint())
    for pod in alive:
        kube.delete_pod(pod)
    until(lambda: [u["metadata"]["name"] for u in kube.items(POD_USAGE, node.namespace)] == ["witness"], 120)
    print(f"{number} pods; KiB and descriptors by sixth of the run:", readings[:: len(readings) // 6], readings[-1])
    assert restarts() == before
    third = len(readings) // 3
    for name in pids:
        middle, last = (
            [max(reading[name][i] for reading in part) for i in (0, 1)]
            for part in (readings[third:-third], readings[-third:])
        )
        assert last[0] < middle[0] + 2048 and last[1] <= middle[1] + 6
    assert not [
        r for r in kube.items(STUCK_POD) if r["spec"].get("namespace") == node.namespace and dig(r, "status.actions")
    ]
    assert len(list(kube.items(SNAPSHOT, node.namespace))) <= 30
