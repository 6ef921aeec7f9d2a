import json
import re
import subprocess
from urllib.parse import urlencode

from podthaw.rules.usage.gpus import GpuUse
from podthaw.serving import METRICS_TYPE, serve
from podthaw_sidecar.publishing.metrics import Exposition
from scripts import tools
from tests.support.control_plane import Process, fetch, free_port
from tests.support.fake_node import put
from tests.support.kube import TOP, until
from tests.support.sampling import Rig, uid


def serve_a_troubled_pod(folder, monkeypatch):
    """One that leaks, stalls, has traffic and uses a GPU, which takes minutes on a clock that is not turned by hand."""
    rig, port = Rig(folder, monkeypatch), free_port()
    rig.node.process(100)
    rig.app.set_pids(100)
    rig.node.set_network(1, 1)
    rig.node.set_network(100, 7)
    for resource in ("memory", "io"):
        rig.pod.set_stall(resource, 1)
    for second in range(200):
        for cgroup in (rig.pod, rig.app):
            cgroup.set_parts(anon=(200 + second) << 20, limit=512 << 20)
        rig.sampler.report_gpus({uid(0): [GpuUse("GPU-0", 100, 50, 1 << 30)]}, None)
        rig.tick()
    text = Exposition(rig.sampler).render()
    serve(f"127.0.0.1:{port}", {"/metrics": lambda: (200, METRICS_TYPE, text)})
    return port


def test_every_query_of_the_dashboard_finds_series_in_a_real_prometheus(world, kube, tmp_path, monkeypatch):
    operator, node = world.start_operator(), world.node("v2")
    busy, released = node.run("busy"), node.run("released")
    busy.set_memory(1 << 20, limit=2 << 20)
    busy.cgroup.write("", cpu_pressure="some avg10=0.00 total=1\n")
    released.freeze()
    for pod in (released.pod, world.create_pod("held", None, finalizers=["example.com/hold"])):
        kube.delete_pod(pod)
    busy.cleaned_up = True  # the test writes this pod's counters itself

    programs, port = tools.ensure("checks"), free_port()
    targets = [
        {"targets": [f"127.0.0.1:{program.port}"], "labels": {"node": node.name}}
        for program in (operator, node.sidecar)
    ]
    targets.append({"targets": [f"127.0.0.1:{serve_a_troubled_pod(tmp_path / 'troubled', monkeypatch)}"]})
    put(
        tmp_path / "prometheus.yaml",
        json.dumps({"scrape_configs": [{"job_name": "podthaw", "scrape_interval": "1s", "static_configs": targets}]}),
    )
    flags = (
        f"--config.file={tmp_path}/prometheus.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    world.keep(Process(tmp_path / "prometheus.log", programs / "prometheus", *flags))

    dashboard = json.loads((TOP / "manifests/monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries.append(
        re.sub(r"label_values\((\w+), (\w+)\)", r"count by (\2) (\1)", dashboard["templating"]["list"][1]["query"])
    )
    beats = iter(range(10**6))

    def empty():
        beat = next(beats)
        for cgroup in (busy.cgroup, busy.container):
            cgroup.set_cpu(beat / 10, periods=10 * beat, throttled=beat)
        expanded = (
            query.replace("$namespace", f"{world.namespace}|").replace("$__rate_interval", "1m") for query in queries
        )
        answers = {
            query: fetch(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") for query in expanded
        }
        return [query for query, answer in answers.items() if not answer or not json.loads(answer)["data"]["result"]]

    until(lambda: not empty(), 120, empty)
    for program in (operator, node.sidecar):
        subprocess.run(
            [programs / "promtool", "check", "metrics"], input=program.get("/metrics"), text=True, check=True
        )
