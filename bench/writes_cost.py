"""API writes. Three real sidecars with 30 pods each are told the size of the cluster, and start at once with nothing
published: the worst case. Their writes are scaled to that size. Halfway through, a pod turns hot."""

import time
from contextlib import ExitStack

from bench.loads import Node
from bench.rig import SECONDS, claim_cluster_size, control_plane
from podthaw.usage.budget import MAX_URGENT_DEBT
from tests.support.kube import dig, until
from tests.support.metrics import metric
from tests.support.workloads import build_workloads


def _run(plane, binary, size):
    claim_cluster_size(plane.kube, size)
    with ExitStack() as stack:
        nodes = [stack.enter_context(Node(plane, f"of-{size}-{number}")) for number in range(3)]
        for node in nodes:
            for number in range(30):
                node.add_pod(str(number), [[binary, "idle"]])
        sidecars = [plane.sidecar(node.name, node.tree.root) for node in nodes]
        for sidecar in sidecars:
            stack.callback(sidecar.stop)
        began = time.monotonic()
        time.sleep(SECONDS / 2)
        routine = sum(metric(sidecar.get("/metrics"), "podthaw_sidecar_api_writes_total") for sidecar in sidecars)
        rate = routine / 3 * size / (time.monotonic() - began)
        hot, heated = nodes[0].add_pod("hot", [[binary, "spin"]], busy=True), time.monotonic()
        until(lambda: dig(plane.kube.usage(hot), "cpu.pattern") == "Spike")
        return f"{routine:.0f} writes, or {rate:.1f}/s in the cluster; the hot pod shows after {time.monotonic() - heated:.1f} s"


def measure():
    with control_plane() as plane:
        binary, plane.processes["operator"] = build_workloads(plane.folder), plane.operator()
        for size in (50, 500, 5000):
            yield (
                f"{size:,} nodes",
                _run(plane, binary, size),
                f"20/s and a burst of {MAX_URGENT_DEBT + 2} for each node; 15 s",
            )
