"""Small inputs that could cost much, and large objects of which little is used. CPU and peak memory are one process's."""

import io
import json
import os
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

from bench.rig import IMAGE_ENVIRONMENT, control_plane, peak_mib
from podthaw.api.kinds import POD, POD_USAGE
from tests.support.fake_node import FakeNode
from tests.support.kube import BIN, TOP, items


def _cost(*arguments):
    """Exit status, lines of error, CPU seconds and peak MiB. GNU time, since a child of ours would inherit our peak."""
    command = ["time", "-f", "%x %U %S %M", BIN / "podthaw", *map(str, arguments)]
    *lines, figures = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ).stderr.splitlines()
    status, user, system, kib = map(float, figures.split())
    return int(status), [line for line in lines if "Command exited" not in line], user + system, kib / 1024


def _refusal(folder, files):
    path = folder / "hostile.tar.gz"
    with tarfile.open(path, "w:gz") as archive:
        for name, data in ({"0/proc/uptime": b"1 1\n"} | files).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    status, lines, seconds, mib = _cost("top", "--from", path)
    return f"{os.path.getsize(path) // 1000} kB: status {status}, {len(lines)} line, {seconds:.1f} s, {mib:.0f} MiB"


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
    (*_, plain, plain_mib), (*_, yaml, yaml_mib) = (
        _cost("top", "--kubeconfig", plane.kube.kubeconfig, "-o", output) for output in ("json", "yaml")
    )
    return (
        f"{yaml:.1f} s and {yaml_mib:.0f} MiB, against {plain:.1f} s and {plain_mib:.0f} MiB: {yaml / plain:.1f} times"
    )


def measure():
    with control_plane() as plane:
        for what, files in {
            "1,000 files, each 2,000 folders deep": {f"0/proc/{n}/{'a/' * 2000}x": b"" for n in range(1000)},
            "`a: ` and 20,000 `[`": {"pods.json": b"a: " + b"[" * 20000},
            "30 million `{}`": {"pods.json": b"[" + b"{}," * 30_000_000 + b"{}]"},
            "10 million `{}` as events": {"events.json": b"[" + b"{}," * 10_000_000 + b"{}]"},
            "10 million `{}` in one pod": {"pods.json": b'{"a": [' + b"{}," * 10_000_000 + b"{}]}"},
            "30 million YAML items": {"pods.json": b"- a\n" * 30_000_000},
        }.items():
            yield what, _refusal(plane.folder, files), "status 2, 1 line, 10 s, 1 GiB"
        yield "`top -o yaml` for 7,000 pods, against JSON", _yaml_against_json(plane), "2 times"
    with control_plane() as plane:
        plane.add_node("node")
        root = FakeNode(plane.folder / "node", real_proc=True).root
        sizes = []
        for large in (False, True):
            _pods(plane, 500 * large, "annotated", "other", metadata={"annotations": {"note": "x" * 250_000}})
            _pods(
                plane, 110 * large, "configured", "node", container={"env": [{"name": "A", "value": "x" * 1_000_000}]}
            )
            sizes.append(
                (
                    _peak(plane.operator(env=IMAGE_ENVIRONMENT)),
                    _peak(plane.sidecar("node", root, env=IMAGE_ENVIRONMENT)),
                )
            )
        yield (
            "The operator, and 500 pods with 250 kB of annotations",
            f"{sizes[1][0]}, and {sizes[0][0]} without",
            "flat",
        )
        yield "The sidecar, and 110 pods with 1 MB of environment", f"{sizes[1][1]}, and {sizes[0][1]} without", "flat"
