"""Beside a noisy neighbour, with the shipped resources and intervals, the sidecar names it and can still act."""

import time

from podthaw.api.kinds import NODE_USAGE
from tests.support.kube import until
from tests.support.real_node import ON_CALL, SLOWDOWN

WORK = "/test/workloads"


def test_the_neighbour_is_named_within_a_minute_and_a_frozen_pod_is_still_freed(node, kube):
    def status():
        return kube.get(NODE_USAGE, node.name)["status"]

    def crowded():
        return next((f for f in status().get("findings", ()) if f["type"] == "CPUCrowded" and "endedAt" not in f), None)

    def missed():
        return float(node.metrics().partition("\npodthaw_sidecar_missed_ticks_total ")[2].split()[0])

    node.configure(intervals={})
    victim = node.create("victim", [WORK, "threads", "2", "400"], resources={"requests": {"cpu": "20m"}})
    frozen = node.create("frozen", "sleep 1d")
    wait_then_spin = f"trap 'exec {WORK} crowd 16' USR1; sleep 1d & wait"
    hog = node.create("hog", wait_then_spin, resources={"requests": {"cpu": "600m"}})
    victim, frozen, hog = map(node.running, (victim, frozen, hog))
    node.freeze(node.cgroup(frozen))
    until(lambda: kube.usage(hog) and status()["cpu"]["millicores"] < 1400, 180, "the node has calmed down")
    missed_before = missed()

    node.sh(f"kill -USR1 {node.pids(hog)[0]}")
    began = time.monotonic()
    blamed = []

    def named():
        blamed.extend(c["message"] for c in kube.usage(victim).get("conditions", ()) if c["type"] == "CPUContended")
        return crowded()

    finding = until(named, 240 * SLOWDOWN, "the neighbour is named")
    seconds = time.monotonic() - began
    print(f"Named after {seconds:.0f} s", said := kube.cli("why", f"node/{node.name}").stdout)
    print(kube.cli("why", "-n", node.namespace, "victim").stdout)
    assert [culprit["pod"]["name"] for culprit in finding["culprits"]] == ["hog"] and f"{node.namespace}/hog" in said
    assert "victim" in [pod["name"] for pod in finding["victims"]]
    assert not any("this pod itself" in message for message in blamed), blamed
    assert seconds < 60 * SLOWDOWN

    asked = time.monotonic()
    print(kube.cli("release", "frozen", "-n", node.namespace, "--yes", f"--as={ON_CALL}").stderr)
    print(f"Thawed after {time.monotonic() - asked:.0f} s")
    assert node.pids(frozen) and crowded()
    print(f"Missed {missed() - missed_before:.0f} samples in {time.monotonic() - began:.0f} s")
    node.sh(f"kill -KILL {node.pids(hog)[0]}")
