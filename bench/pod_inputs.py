"""The rows of `inputs` in which a pod is costly to a real sidecar. Its peak memory is its own, without its tools'.

The inspections need root and perf.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.rig import IMAGE_ENVIRONMENT, cpu_seconds, peak_mib
from podthaw.api.kinds import POD
from tests.support import costly_inputs
from tests.support.inspecting import PROGRAMS
from tests.support.kube import until
from tests.support.world import World

_SECONDS = 10


def _costly(kind):
    return lambda folder: [sys.executable, PROGRAMS / "costly.py", kind, folder]


_PROGRAMS = {
    "a recursion 120 deep, whose symbol is an emoji and 900 bytes of 0xff": lambda folder: [
        costly_inputs.build_recursion(folder)
    ],
    "a random path through 2,000 such functions": lambda folder: [costly_inputs.build_recursion(folder, 2000)],
    "a random path through 3,000 Python functions with long names": _costly("stacks"),
    "26 MB of memory mappings": _costly("mappings"),
    "1,000 threads that each watch 256 files with long paths": _costly("descriptors"),
}


@contextmanager
def _node(plane):
    with tempfile.TemporaryDirectory(prefix="podthaw-bench-") as folder:
        world = World(plane, Path(folder))
        try:
            world.start_operator()
            node = world.node("v2", untouched=True, env=IMAGE_ENVIRONMENT)
            node.sidecar.ready()
            yield node
        finally:
            world.stop()


def _figures(node, outcome):
    pid = node.sidecar.popen.pid
    if "Traceback" in node.sidecar.log.read_text():
        outcome = "FAILED: the sidecar logged a traceback"
    return f"{peak_mib(pid):.0f} MiB, {cpu_seconds(pid):.1f} s, {outcome}"


def _inspected(node, programs):
    """All are asked for at once, each from a namespace of its own."""
    kube, pods = node.kube, []
    for make_command in programs:
        command = list(map(str, make_command(Path(tempfile.mkdtemp(dir=node.world.folder)))))
        pods.append(node.run("costly", command, namespace=kube.new_namespace()).pod)
    until(lambda: all(map(kube.usage, pods)), 120)
    time.sleep(5)

    def why_no_profile(pod):
        options = f"--seconds={_SECONDS}", "--timeout=600", "-o", "json"
        result = kube.cli("inspect", "-n", pod["metadata"]["namespace"], "costly", *options, status=(0, 2), timeout=700)
        if result.returncode:
            return result.stderr.strip()
        profile = json.loads(result.stdout)["status"]["profile"]
        return None if profile["source"] == "perf" else profile["note"]

    with ThreadPoolExecutor(len(pods)) as pool:
        problems = set(pool.map(why_no_profile, pods)) - {None}
    return _figures(node, f"FAILED: {problems}" if problems else "answered")


def _stuffed(node):
    for number in range(110):
        document = costly_inputs.stuffed_pod(f"stuffed-{number}", 1000)
        document["spec"]["nodeName"] = node.name
        node.kube.create(POD, document)
    last = node.run("last")
    until(lambda: node.kube.usage(last.pod), 120)
    return _figures(node, "answered")


def pod_rows(plane, is_chosen):
    rows = {f"An inspection of {what}": partial(_inspected, programs=[make]) for what, make in _PROGRAMS.items()}
    rows["All of those inspections, asked for at once"] = partial(_inspected, programs=_PROGRAMS.values())
    rows["110 pods with 1,000 labels, owners, finalizers, containers and volumes each"] = _stuffed
    for what in filter(is_chosen, rows):
        with _node(plane) as node:
            yield f"The sidecar: {what[0].lower()}{what[1:]}", rows[what](node), "160 MiB, answered"
