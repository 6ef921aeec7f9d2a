"""A pod that podthaw can release, among 2,000 that a finalizer holds, with the default intervals and budget. It has 15 s
of grace, so it is due 45 s after its deletion. The figure is how much later its process died. One frozen pod is deleted
with the last of the crowd, one a minute later, and then one that was never killed, with killUnkilled on."""

import time
from concurrent.futures import ThreadPoolExecutor

from bench.rig import IMAGE_ENVIRONMENT, control_plane, peak_mib
from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import parse_time
from tests.support.kube import dig, until
from tests.support.world import World

_STUCK_AFTER_SECONDS = 30


def _lateness(kube, workload):
    kube.delete_pod(workload.pod)
    due = parse_time(kube.find(workload.pod)["metadata"]["deletionTimestamp"]) + _STUCK_AFTER_SECONDS
    end = time.monotonic() + 300
    while workload.alive and time.monotonic() < end:
        time.sleep(0.1)
    return "never" if workload.alive else f"{time.time() - due:.1f} s"


def _run(size, on_its_node):
    with control_plane() as plane, ThreadPoolExecutor(4) as pool:
        world, kube = World(plane, plane.folder), plane.kube
        try:
            kube.configure(remediation={"killUnkilled": True})
            node = world.node("v1", env=IMAGE_ENVIRONMENT)
            homes = [node.name] if on_its_node else [f"other-{number}" for number in range(20)]
            for name in homes:
                plane.add_node(name)
            operator = world.start_operator(env=IMAGE_ENVIRONMENT).ready()
            held = [f"held-{number}" for number in range(size)]
            crowd = list(
                pool.map(
                    lambda n: world.create_pod(held[n], homes[n % len(homes)], 15, finalizers=["example.com/hold"]),
                    range(size),
                )
            )
            first, second, unkilled = (node.run(name, grace=15) for name in ("zz-first", "zz-second", "zz-unkilled"))
            first.freeze()
            second.freeze()
            list(pool.map(kube.delete_pod, crowd))
            began, results = time.monotonic(), []
            for workload in (first, second, unkilled):
                results.append(pool.submit(_lateness, kube, workload))
                time.sleep(0 if workload is unkilled else 60)
            late = [result.result() for result in results]

            def all_diagnosed():
                time.sleep(10)
                return sum(bool(dig(record, "status.diagnosis")) for record in kube.items(STUCK_POD)) >= size

            until(all_diagnosed, 900)
            return f"{', '.join(late)}; all diagnosed within {time.monotonic() - began - 45:.0f} s; operator {peak_mib(operator.popen.pid):.0f} MiB"
        finally:
            world.stop()


def measure():
    yield "2,000 on 20 other nodes", _run(2000, on_its_node=False), "15 s each"
    yield "2,000 on its own node", _run(2000, on_its_node=True), "15 s each"
