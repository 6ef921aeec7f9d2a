"""Memory under churn, against a real API server. Each half second a pod starts and another is deleted. It ends 4 s
late, so it gets a StuckPod, which is resolved and kept. Both programs are scraped as often. The run lasts ten times
BENCH_SECONDS, and the figures are the resident size after each fifth of it."""

import time
from collections import deque

import psutil

from bench.rig import IMAGE_ENVIRONMENT, MIB, SECONDS, control_plane
from podthaw.api.kinds import STUCK_POD
from tests.support.world import World


def measure():
    with control_plane(controllers=True) as plane:
        world = World(plane, plane.folder)
        try:
            plane.kube.configure(intervals={"stuckAfterSeconds": 1})
            node = world.node("v2", env=IMAGE_ENVIRONMENT)
            programs = {"sidecar": node.sidecar, "operator": world.start_operator(env=IMAGE_ENVIRONMENT)}
            running, dying, sizes = deque(), deque(), {name: [] for name in programs}
            for _ in range(5):
                end = time.monotonic() + 2 * SECONDS
                while time.monotonic() < end:
                    running.append(node.run(f"pod-{len(node.workloads)}"))
                    if len(running) > 12:
                        dying.append(running.popleft())
                        plane.kube.delete_pod(dying[-1].pod)
                    if len(dying) > 8:
                        dying.popleft().process.kill()
                    for program in programs.values():
                        program.get("/metrics")
                    time.sleep(0.5)
                for name, program in programs.items():
                    sizes[name].append(psutil.Process(program.popen.pid).memory_info().rss / MIB)
            load = f"{len(node.workloads):,} pods and {len(list(plane.kube.items(STUCK_POD, None, True))):,} StuckPods"
            for name, readings in sizes.items():
                yield f"The {name}, over {load}", ", ".join(f"{size:.1f}" for size in readings) + " MiB", "flat"
        finally:
            world.end()
