"""Today's sidecar against that of the commit BENCH_BASELINE, during the same seconds. Each has a node of its own with
the headline load of the part `sidecar`, or with BENCH_LOADS=crashloop that load. They swap nodes halfway."""

import os
import time
from contextlib import ExitStack

from bench.loads import Node, at_work, crash_loop
from bench.rig import IMAGE_ENVIRONMENT, SECONDS, control_plane, cpu_seconds, peak_mib, scrape
from bench.sidecar_cost import WARM_UP_SECONDS
from tests.support.released import environment_of
from tests.support.workloads import build_workloads


def _side_by_side(plane, nodes, environments):
    """Each sidecar's millicores and peak MiB."""
    with ExitStack() as stack:
        pids = []
        for node, environment in zip(nodes, environments, strict=True):
            sidecar = plane.sidecar(node.name, node.tree.root, env=IMAGE_ENVIRONMENT | environment)
            stack.callback(sidecar.stop)
            takes_tokens = sidecar.ready().get("/metrics") is not None  # an older commit serves only plain HTTP
            scrape(stack, sidecar.port, 15, sidecar.token if takes_tokens else None)
            pids.append(sidecar.popen.pid)
        time.sleep(WARM_UP_SECONDS)
        before = list(map(cpu_seconds, pids))
        time.sleep(SECONDS)
        return [
            (1000 * (cpu_seconds(pid) - start) / SECONDS, peak_mib(pid))
            for pid, start in zip(pids, before, strict=True)
        ]


def measure():
    commit = os.environ.get("BENCH_BASELINE", "HEAD")
    with control_plane() as plane, Node(plane, "a") as a, Node(plane, "b") as b:
        if not (baseline := environment_of(commit, plane.folder)):
            raise SystemExit(f"bench: this clone has no commit {commit}")
        binary, plane.processes["operator"] = build_workloads(plane.folder), plane.operator()
        load = crash_loop if os.environ.get("BENCH_LOADS") == "crashloop" else at_work
        for node in (a, b):
            load(node, binary)
        runs = [_side_by_side(plane, nodes, ({}, baseline)) for nodes in ((a, b), (b, a))]
        for index, name in enumerate(("Today", commit)):
            figures = [f"{run[index][0]:.1f} millicores and {run[index][1]:.1f} MiB" for run in runs]
            yield name, ", then ".join(figures), "" if index else "no worse"
