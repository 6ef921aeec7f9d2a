import json
import re
import subprocess
from urllib.parse import urlencode

from scripts import tools
from tests.support.control_plane import Process, fetch, free_port
from tests.support.fake_node import put
from tests.support.kube import TOP, until


def test_every_query_of_the_dashboard_finds_series_in_a_real_prometheus(world, kube, tmp_path):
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
        expanded = (query.replace("$namespace", world.namespace).replace("$__rate_interval", "1m") for query in queries)
        answers = {
            query: fetch(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': query})}") for query in expanded
        }
        return [query for query, answer in answers.items() if not answer or not json.loads(answer)["data"]["result"]]

    until(lambda: not empty(), 120, empty)
    for program in (operator, node.sidecar):
        subprocess.run(
            [programs / "promtool", "check", "metrics"], input=program.get("/metrics"), text=True, check=True
        )
