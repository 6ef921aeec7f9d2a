"""From trouble on a node to the page: the shipped PodMonitor and rules, on a real Prometheus and Alertmanager."""

import json
import shlex
import time

import pytest
import yaml

from podthaw.api.kinds import DAEMON_SET, DEPLOYMENT, POD
from podthaw.api.node_health import DISK_FILLING, Culprit, NodeFinding, PodName
from podthaw.api.record import NAMESPACE, format_time
from tests.cluster.test_ending_watch import crash, ended, status, told
from tests.cluster.test_prometheus import stand_for
from tests.support.fake_node import put
from tests.support.kube import TOP, until
from tests.support.prometheus import Alertmanager, Prometheus, job_of
from tests.support.scripted_checks import script

SCRIPTED = {"scripted_checks": True}
SHORTENED = ("PodStuckTerminating", "PodFrozen", "PodNearMemoryLimit", "PodProcessesOrphaned")
LOW_ON_DISK = "The node was low on resource: ephemeral-storage. Threshold quantity: 2Gi, available: 1843Mi. "
OVER_ITS_LIMIT = 'Usage of EmptyDir volume "cache" exceeds the limit "500Mi". '


def create_owner(kube, namespace, kind, name, **metadata):
    """A real one, or the garbage collector would delete its pods. No controller acts on it here."""
    api, labels = "batch/v1" if kind == "Job" else "apps/v1", {"app": name.partition("-")[0]}
    pod = {"containers": [{"name": "app", "image": "none"}], "restartPolicy": "Never" if kind == "Job" else "Always"}
    spec = {"template": {"metadata": {"labels": labels}, "spec": pod}}
    if kind != "Job":
        spec["selector"] = {"matchLabels": labels}
    document = {"apiVersion": api, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}
    uid = kube.request("POST", f"/apis/{api}/namespaces/{namespace}/{kind.lower()}s", document)["metadata"]["uid"]
    owner = {"apiVersion": api, "kind": kind, "name": name, "uid": uid, "controller": True}
    return {"ownerReferences": [owner], "labels": labels | {"pod-template-hash": "78c4"}}


def create_deployment(kube, namespace, name):
    owned = create_owner(kube, namespace, "Deployment", name)
    return create_owner(kube, namespace, "ReplicaSet", f"{name}-78c4", **owned)


def start_monitoring(world, node, folder):
    """The shipped rules, except that those in SHORTENED do not wait for minutes."""
    rules = yaml.safe_load((TOP / "manifests/monitoring/alerts.yaml").read_text())
    for rule in rules["groups"][0]["rules"]:
        if rule["alert"] in SHORTENED:
            rule["for"] = "5s"
    put(folder / "rules.yaml", json.dumps(rules))
    stand_for(world.operator, DEPLOYMENT, "podthaw-operator", world, node)
    stand_for(node.sidecar, DAEMON_SET, "podthaw-sidecar", world, node)
    *credentials, monitor = yaml.safe_load_all((TOP / "manifests/monitoring/pod-monitor.yaml").read_text())
    world.kube.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(credentials))
    job = job_of(monitor, world.kube)
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = world.kube.kubeconfig
    alertmanager = world.keep(Alertmanager(folder))
    settings = {
        "global": {"evaluation_interval": "1s"},
        "rule_files": [f"{folder}/rules.yaml"],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [f"127.0.0.1:{alertmanager.port}"]}]}]},
    }
    prometheus = world.keep(Prometheus(folder, [job], **settings))
    until(lambda: len(prometheus.query("up == 1")) == 2, 90, lambda: prometheus.query("up"))
    return prometheus, alertmanager.pages


def evict(world, workload, message):
    end = status(workload.key, ended(workload.key, 137))
    world.set_status(workload.pod, phase="Failed", reason="Evicted", message=message, containerStatuses=end)


def run_its_command(kube, summary):
    return kube.cli(*shlex.split(summary.partition("Run: kubectl podthaw ")[2])).stdout


@pytest.mark.slow
def test_a_page_has_the_cause_and_a_command_that_answers(world, kube, tmp_path):
    world.start_operator()
    node, shop, other = world.node("v2", faults=SCRIPTED), world.namespace, kube.new_namespace()
    node.finishes_pods = False
    web = node.run("web-78c4-a", **create_deployment(kube, shop, "web"))
    api = node.run("api-78c4-a", **create_deployment(kube, shop, "api"))
    cache, typo, drained, late = (node.run(name) for name in ("cache", "typo", "drained", "late"))
    calm = create_owner(kube, shop, "StatefulSet", "calm")
    replicas = [node.run(f"calm-{number}", **calm) for number in range(3)]
    job = node.run("job-a", restart_policy="Never", **create_owner(kube, shop, "Job", "job"))
    hog = node.run("uploads-0", namespace=other, **create_owner(kube, other, "StatefulSet", "uploads")).pod["metadata"]
    prometheus, pages = start_monitoring(world, node, tmp_path)
    of_trouble = prometheus.query('{__name__=~"podthaw_(workload_.+|(pod|node)_condition_info|stuck_pod_info)"}')
    assert not of_trouble, json.dumps(of_trouble)

    # None of this pages: a restart of each replica, a Job that completes, and a drain.
    for replica in replicas:
        crash(world, replica.pod, replica.key, 1)
    world.set_status(job.pod, phase="Succeeded", containerStatuses=status(job.key, ended(job.key, 0)))
    drain = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
    world.set_status(drained.pod, conditions=[drain | {"lastTransitionTime": format_time(time.time() - 1)}])
    kube.delete_pod(drained.pod, grace=30)
    world.set_status(drained.pod, phase="Failed", containerStatuses=status(drained.key, ended(drained.key, 143)))
    drained.process.kill()
    kube.delete_pod(drained.pod, grace=0)

    culprit = Culprit(PodName(hog["name"], other, hog["uid"]), command="hunter2", detail="9Gi in /hunter2")
    filling = NodeFinding(
        DISK_FILLING, "Filling", "uploads-0 fills /.", "Limit it.", about="/", seconds_left=600, culprits=[culprit]
    )
    script(node.tree.root, "disk", filling)
    kube.delete_pod(world.create_pod("held", None, finalizers=["example.com/hold"]))
    for number in range(3):
        crash(world, web.pod, f"web-{number}" if number else web.key, 3)
        crash(world, typo.pod, f"typo-{number}" if number else typo.key, 128, reason="StartError")
    until(lambda: prometheus.query("podthaw_node_condition_info"), 30)
    evict(world, api, LOW_ON_DISK)
    evict(world, cache, OVER_ITS_LIMIT)

    def summaries():
        return sorted(page["annotations"]["summary"] for page in pages)

    until(lambda: len(pages) >= 6, 60, summaries)
    print(*summaries(), sep="\n")
    since = f"-n {shop} --since 1h"
    expected = {
        f"Deployment/web in {shop} keeps crashing, at least 3 times so far. On {node.name}, container app exited by "
        f"itself with code 3. Run: kubectl podthaw why Deployment/web {since}": "code 3",
        f"Pod/typo in {shop} keeps crashing, at least 3 times so far. On {node.name}, the runtime could not start "
        f"container app. Run: kubectl podthaw why Pod/typo {since}": "start",
        f"The kubelet has evicted one or more pods of Deployment/api in {shop}. On {node.name}, the node ran short of "
        "disk space, and the heaviest user was a pod of another namespace. "
        f"Run: kubectl podthaw why Deployment/api {since}": "evicted",
        f"The kubelet has evicted one or more pods of Pod/cache in {shop}. On {node.name}, the pod passed an emptyDir's "
        f"sizeLimit of 500Mi. Run: kubectl podthaw why Pod/cache {since}": "500Mi",
        f"A pod in {shop} will not terminate (Finalizer). held: a finalizer holds it. "
        f"Run: kubectl podthaw why pod/held -n {shop}": "example.com/hold",
    }
    [disk] = [summary for summary in summaries() if summary not in expected]
    assert disk.startswith(
        f"A disk of {node.name} is filling up: it will soon reach the kubelet's eviction threshold (/). "
        f"The culprit is the pod {other}/uploads-0 of StatefulSet/uploads. Time left: "
    )
    assert not [page for page in pages if "namespace" in page["labels"] and other in json.dumps(page)]
    assert "hunter2" not in node.sidecar.get("/metrics") and ("drained", "Eviction") in told(node.sidecar)

    # The cause changes, the pods go, and the sidecar is replaced. It missed an eviction in between.
    crash(world, web.pod, "web-3", 4)
    until(lambda: prometheus.query('podthaw_workload_crashes{detail=~".*code 4"}'), 30)
    for gone in (web, api):
        gone.process.kill()
        kube.delete_pod(gone.pod, grace=0)
    for summary, answer in (expected | {disk: "uploads-0 fills /."}).items():
        answered = run_its_command(kube, summary)
        print(summary, answered, sep="\n")
        assert answer in answered
    node.sidecar.popen.terminate()
    node.sidecar.popen.wait()
    evict(world, late, OVER_ITS_LIMIT)
    kube.delete_pod(kube.get(POD, "podthaw-sidecar-scraped", NAMESPACE), grace=0)
    stand_for(node.start_sidecar(faults=SCRIPTED), DAEMON_SET, "podthaw-sidecar", world, node)

    def about_workloads():
        return sorted((page["labels"]["workload"], page["status"]) for page in pages if "workload" in page["labels"])

    until(lambda: ("Pod/late", "firing") in about_workloads(), 60, summaries)
    time.sleep(3)
    workloads = ["Deployment/api", "Deployment/web", "Pod/cache", "Pod/late", "Pod/typo"]
    assert about_workloads() == [(workload, "firing") for workload in workloads]
    assert len(prometheus.query('ALERTS{alertname=~"Workload.+",alertstate="firing"}')) == len(workloads)


@pytest.mark.slow
def test_the_pages_about_running_pods_and_leaked_processes(world, kube, tmp_path):
    world.start_operator()
    node, shop = world.node("v2", faults=SCRIPTED), world.namespace
    frozen, leaked, greedy = (node.run(name) for name in ("frozen", "leaked", "greedy"))
    full = node.run("db-0", **create_owner(kube, shop, "StatefulSet", "db"))
    _, pages = start_monitoring(world, node, tmp_path)
    frozen.freeze()
    for cgroup in (full.cgroup, full.container):
        cgroup.set_parts(anon=500 << 20, limit=512 << 20)
    kube.delete_pod(leaked.pod, grace=0)
    for number in range(3):
        crash(world, greedy.pod, f"greedy-{number}" if number else greedy.key, 137, reason="OOMKilled")

    expected = {  # what the page says, and what its command answers
        "PodFrozen": (f"Pod {shop}/frozen is frozen and does no work (Pod/frozen on {node.name}).", "Frozen"),
        "PodNearMemoryLimit": (f"near its memory limit (StatefulSet/db on {node.name}).", "512Mi"),
        "PodProcessesOrphaned": (f"have outlived their pod. {shop}/leaked: it was removed while they ran.", "leaked"),
        "PodOOMKilled": (f"Pod {shop}/greedy had a process OOM-killed", "OOM"),
        "WorkloadCrashLooping": (f"On {node.name}, container app was OOM-killed.", "OOMKilled"),
    }

    def summaries():
        return {page["labels"]["alertname"]: page["annotations"]["summary"] for page in pages}

    until(lambda: summaries().keys() == expected.keys(), 90, summaries)
    for alert, summary in summaries().items():
        answered = run_its_command(kube, summary)
        print(summary, answered, sep="\n")
        assert expected[alert][0] in summary and expected[alert][1] in answered
