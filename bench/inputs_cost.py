"""Small inputs that could cost much, and large objects of which little is used. Peak memory and CPU time are one
process's. It fails if a row is over its memory, or is not answered or refused as it should be.
BENCH_ROWS is a regular expression that chooses among the rows."""

import json
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from bench.file_inputs import cost, file_rows
from bench.pod_inputs import pod_rows
from bench.port_cost import port_rows
from bench.rig import IMAGE_ENVIRONMENT, control_plane, peak_mib
from podthaw.api.kinds import POD, POD_USAGE
from tests.support.fake_node import FakeNode
from tests.support.kube import TOP, items

_is_chosen = re.compile(os.environ.get("BENCH_ROWS", ""), re.IGNORECASE).search


def _pods(plane, count, name, node, **parts):
    def create(number):
        spec = {"nodeName": node, "containers": [{"name": "app", "image": "none", **parts.get("container", {})}]}
        metadata = {"name": f"{name}-{number}", "namespace": "default", **parts.get("metadata", {})}
        return plane.kube.create(POD, POD.document(metadata, spec=spec))["metadata"]["uid"]

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(create, range(count)))


def _peak(program):
    try:
        program.ready()
        time.sleep(5)
        return f"{peak_mib(program.popen.pid):.0f} MiB"
    finally:
        program.stop()


def _yaml_against_json(plane):
    status = items("top", "--from", TOP / "tests/recordings/nfs-v2.tar.gz", "nfs-a")[0]["status"]

    def publish(numbered):
        metadata = {"name": f"small-{numbered[0]}", "namespace": "default"}
        plane.kube.create(POD_USAGE, POD_USAGE.document(metadata, spec={"podUID": numbered[1]}))
        own = json.loads(
            json.dumps(status)
            .replace('"pid": ', f'"pid": {numbered[0] + 1}')
            .replace('"id": "', f'"id": "{numbered[0]}')
        )
        plane.kube.apply(POD_USAGE, POD_USAGE.document(metadata, status=own), "status")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(publish, enumerate(_pods(plane, 7000, "small", "node"))))
    plain, yaml = (cost("top", "--kubeconfig", plane.kube.kubeconfig, "-o", output) for output in ("json", "yaml"))
    against = f"against {plain.mib:.0f} MiB and {plain.seconds:.1f} s: {yaml.seconds / plain.seconds:.1f} times"
    return f"{yaml.mib:.0f} MiB and {yaml.seconds:.1f} s, {against}"


def _large_objects(plane):
    plane.add_node("node")
    root = FakeNode(plane.folder / "node", real_proc=True).root

    def peaks():
        return _peak(plane.operator(env=IMAGE_ENVIRONMENT)), _peak(plane.sidecar("node", root, env=IMAGE_ENVIRONMENT))

    bare_operator, bare_sidecar = peaks()
    _pods(plane, 500, "annotated", "other", metadata={"annotations": {"note": "x" * 250_000}})
    _pods(plane, 110, "configured", "node", container={"env": [{"name": "A", "value": "x" * 1_000_000}]})
    operator, sidecar = peaks()
    yield (
        "The operator: 500 pods with 250 kB of annotations",
        f"{operator}, and {bare_operator} without",
        "160 MiB, flat",
    )
    yield "The sidecar: 110 pods with 1 MB of environment", f"{sidecar}, and {bare_sidecar} without", "160 MiB, flat"


def _rows():
    with tempfile.TemporaryDirectory(prefix="podthaw-bench-") as folder:
        yield from file_rows(folder, _is_chosen)
    with control_plane() as plane:
        yield from pod_rows(plane, _is_chosen)
    if _is_chosen("the sidecar's port"):
        with control_plane() as plane:
            yield from port_rows(plane)
    if _is_chosen(what := "`top -o yaml` for 7,000 pods, against JSON"):
        with control_plane() as plane:
            yield what, _yaml_against_json(plane), "500 MiB, 2 times"
    if _is_chosen("annotations and environment"):
        with control_plane() as plane:
            yield from _large_objects(plane)


def measure():
    """Each row's figures, and its target, begin with the MiB."""
    failed = []
    for what, measured, target in _rows():
        yield what, measured, target
        if "FAILED" in measured or int(measured.split()[0]) > int(target.split()[0]):
            failed.append(what)
    if failed:
        sys.exit(f"bench: over the bound, or wrongly answered: {'; '.join(failed)}")
