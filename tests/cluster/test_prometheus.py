import json
import re
import subprocess

import pytest
import yaml

from podthaw.api.disks import Filesystem
from podthaw.api.kinds import DAEMON_SET, DEPLOYMENT, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import ApiError, Client
from podthaw.serving import Endpoints, serve
from podthaw.usage.gpus import GpuUse
from podthaw_sidecar.publish.metrics import Exposition
from scripts import tools
from tests.cluster.test_ending_watch import crash, ended, status
from tests.support.control_plane import free_port
from tests.support.fake_node import put
from tests.support.kube import TOP, until
from tests.support.metrics import account_token
from tests.support.prometheus import Prometheus, job_of
from tests.support.sampling import Rig, uid
from tests.support.scripted_checks import script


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
    serve(f"127.0.0.1:{port}", Endpoints(lambda: text, dead=lambda: None, unready=lambda: None, access=None))
    return port


def test_every_query_of_the_dashboard_finds_series_in_a_real_prometheus(world, kube, tmp_path, monkeypatch):
    operator, node = world.start_operator(), world.node("v2", faults={"scripted_checks": True})
    script(node.tree.root, "disk", filesystems=[Filesystem("/", 1 << 30, 2 << 30, 10, 20)])
    busy, released = node.run("busy"), node.run("released")
    busy.set_memory(1 << 20, limit=2 << 20)
    busy.cgroup.write("", cpu_pressure="some avg10=0.00 total=1\n")
    released.freeze()
    for pod in (released.pod, world.create_pod("held", None, finalizers=["example.com/hold"])):
        kube.delete_pod(pod)
    crashing, evicted = node.run("crashing"), node.run("evicted")
    crash(world, crashing.pod, crashing.key, 1)
    end = status(evicted.key, ended(evicted.key, 137))
    world.set_status(evicted.pod, phase="Failed", reason="Evicted", containerStatuses=end)
    busy.cleaned_up = True  # the test writes this pod's counters itself

    ours = {
        "job_name": "podthaw",
        "scheme": "https",
        "tls_config": {"insecure_skip_verify": True},
        "authorization": {"credentials": world.plane.scraper_token},
        "static_configs": [
            {"targets": [f"127.0.0.1:{program.port}"], "labels": {"node": node.name}}
            for program in (operator, node.sidecar)
        ],
    }
    troubled = f"127.0.0.1:{serve_a_troubled_pod(tmp_path / 'troubled', monkeypatch)}"
    standalone = {"job_name": "standalone", "static_configs": [{"targets": [troubled]}]}
    prometheus = world.keep(Prometheus(tmp_path, [ours, standalone]))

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
        return [query for query in expanded if not prometheus.query(query)]

    until(lambda: not empty(), 120, empty)
    for program in (operator, node.sidecar):
        subprocess.run(
            [tools.ensure("checks") / "promtool", "check", "metrics"],
            input=program.get("/metrics"),
            text=True,
            check=True,
        )


def stand_for(program, kind, name, world, node):
    """A pod made from the shipped template, whose address is that of the running program."""
    template = until(lambda: world.kube.get(kind, name, NAMESPACE))["spec"]["template"]
    template["spec"]["nodeName"] = node.name
    template["spec"].pop("priorityClassName", None)
    template["spec"]["containers"][0]["ports"][0]["containerPort"] = program.port
    metadata = {"name": f"{name}-scraped", "namespace": NAMESPACE, "labels": template["metadata"]["labels"]}
    pod = world.kube.create(POD, POD.document(metadata, spec=template["spec"]))
    world.set_status(pod, phase="Running", podIP="127.0.0.1")


def documented_job(world, tmp_path):
    """The job of docs/metrics.md, with the token that the page's volume would hold."""
    blocks = re.findall(r"```yaml\n(.*?)```", (TOP / "docs/metrics.md").read_text(), re.DOTALL)
    page = {key: value for block in blocks for key, value in yaml.safe_load(block).items()}
    [job], [volume], [mount] = page["scrape_configs"], page["volumes"], page["volumeMounts"]
    source = volume["projected"]["sources"][0]["serviceAccountToken"]
    assert mount["name"] == volume["name"]
    token = account_token(world.kube, "prometheus", "podthaw-metrics", world.namespace, audiences=[source["audience"]])
    with pytest.raises(ApiError, match="Unauthorized"):
        Client("tests", str(world.plane.kubeconfig(token))).request("GET", "/api")
    put(tmp_path / f"pod{mount['mountPath']}" / source["path"], token)
    job["authorization"]["credentials_file"] = f"{tmp_path}/pod{job['authorization']['credentials_file']}"
    return job


def test_the_pod_monitor_and_the_documented_job_scrape_both_programs(world, kube, tmp_path):
    operator, node = world.start_operator(), world.node()
    node.run("web")
    stand_for(operator, DEPLOYMENT, "podthaw-operator", world, node)
    stand_for(node.sidecar, DAEMON_SET, "podthaw-sidecar", world, node)
    *credentials, monitor = yaml.safe_load_all((TOP / "manifests/monitoring/pod-monitor.yaml").read_text())
    kube.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(credentials))
    jobs = [job_of(monitor, kube), documented_job(world, tmp_path)]
    for job in jobs:  # in a pod, Prometheus finds the API server by itself
        job["kubernetes_sd_configs"][0]["kubeconfig_file"] = kube.kubeconfig
    anonymous = {key: value for key, value in jobs[1].items() if key != "authorization"} | {"job_name": "anonymous"}
    prometheus = world.keep(Prometheus(tmp_path, [*jobs, anonymous]))

    def jobs_with(series):
        return sorted(found["metric"]["job"] for found in prometheus.query(series))

    both = ["podthaw", "podthaw-system/podthaw"]
    labels = f'namespace="{world.namespace}",pod="web",container="app",node="{node.name}"'
    for series, expected in {
        f"podthaw_container_memory_working_set_bytes{{{labels}}}": both,
        "podthaw_operator_leader == 1": both,
        "up == 1": sorted(2 * both),
        "up == 0": 2 * ["anonymous"],
    }.items():
        until(lambda: jobs_with(series) == expected, 90, lambda: (series, prometheus.query("up")))  # noqa: B023
    rules = yaml.safe_load((TOP / "manifests/monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    [alert] = [rule["expr"] for rule in rules if rule["alert"] == "PodthawNotScraped"]
    assert jobs_with(alert) == [] and jobs_with(alert.replace("== 0", "== 1")) == both
