"""A real API server accepts every patch that `recommend` prints, and the advice then stands."""

import json
import time

import pytest
import yaml

from podthaw.api.kinds import NODE, POD
from podthaw.history.model import NodeHistory
from podthaw_cli.backends.cluster import Cluster
from podthaw_cli.backends.history import HistoryResult
from tests.support.in_process import in_process
from tests.support.kube import dig, until
from tests.support.pasts import DAY, MIB, add_container, past_of, sizes

ROOMY = {"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "2", "memory": "2Gi"}}
TIGHT = {"requests": {"cpu": "10m", "memory": "20Mi"}, "limits": {"cpu": "15m", "memory": "30Mi"}}


def container(resources, name="app", **more):
    return {"name": name, "image": "none", "resources": resources, **more}


class Shop:
    """Real workloads, whose days of history are handed to the command in place of the nodes' answers."""

    def __init__(self, plane, monkeypatch):
        self.kube, self.now, self.pasts = plane.kube, int(time.time()), []
        self.namespace = self.kube.new_namespace()
        report = NodeHistory("node1", self.pasts, [(self.now - 15 * DAY, self.now + 600)])
        monkeypatch.setattr(Cluster, "past", lambda *_: HistoryResult([report]))

    def create(self, document):
        self.kube.kubectl("create", "-n", self.namespace, "-f", "-", stdin=json.dumps(document))

    def workload(self, kind, name, resources, seconds=DAY, **pod_spec):
        labels, is_batch = {"app": name}, kind in ("Job", "CronJob")
        pod_spec |= {"containers": [container(resources)], "nodeSelector": {"no": "node"}}
        template = {"metadata": {"labels": labels}, "spec": pod_spec | ({"restartPolicy": "Never"} if is_batch else {})}
        version, spec = {
            "Pod": ("v1", pod_spec),
            "Job": ("batch/v1", {"template": template, "suspend": True}),
            "CronJob": ("batch/v1", {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": {"template": template}}}),
            "DaemonSet": ("apps/v1", {"selector": {"matchLabels": labels}, "template": template}),
        }.get(kind, ("apps/v1", {"selector": {"matchLabels": labels}, "template": template, "replicas": 0}))
        self.create({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
        return self.history(kind, name, seconds)

    def history(self, kind, name, seconds=DAY):
        owner = {"Pod": None, "CronJob": f"Job/{name}-{self.now // 60}"}.get(kind, f"{kind}/{name}")
        self.pasts.append(past_of(owner, self.now, seconds, sizes(), namespace=self.namespace, name=name))
        return self.pasts[-1]

    def recommend(self, *arguments, **options):
        return in_process(
            "recommend", "--kubeconfig", self.kube.kubeconfig, "-n", self.namespace, *arguments, **options
        )

    def advice(self):
        items = json.loads(self.recommend("-o", "json").out)["items"]
        return {(item["workload"], item["container"]): item for item in items}

    def apply_patches(self, tmp_path):
        result, patched = self.recommend("-o", "patch"), {}
        for text in result.out.split("---\n"):
            (file := tmp_path / "patch.yaml").write_text(text)
            patch = yaml.safe_load(text)
            name = patch["metadata"]["name"]
            arguments = patch["kind"], name, "-n", self.namespace, "--patch-file", str(file), "-o", "json"
            spec = json.loads(self.kube.kubectl("patch", *arguments))["spec"]
            patched[name] = dig(spec, "jobTemplate.spec.template.spec") or dig(spec, "template.spec")
        return patched, result


@pytest.fixture
def shop(plane, monkeypatch):
    yield (shop := Shop(plane, monkeypatch))
    plane.kube.kubectl("delete", "all", "--all", "-n", shop.namespace, "--wait=false")


def test_every_patch_is_accepted_and_asking_again_changes_nothing(shop, tmp_path):
    kinds = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "CronJob")
    for kind in (*kinds, "Job", "Pod"):
        shop.workload(kind, kind.lower(), ROOMY)
    shop.workload("Deployment", "request-above-limit", TIGHT, seconds=60)
    shop.workload("Deployment", "limit-alone", {"limits": {"memory": "60M"}}, seconds=60)
    native = container(ROOMY, "proxy", restartPolicy="Always")
    past = shop.workload("Deployment", "native", {}, initContainers=[native])
    add_container(past, "proxy", sizes(is_init=True), 5, 20)
    add_container(past, "injected", sizes(), 5, 20)
    shop.history("Deployment", "deleted")
    shop.history("CronJob", "lookalike")

    first = shop.advice()
    patched, result = shop.apply_patches(tmp_path)
    assert patched.keys() == {*map(str.lower, kinds), "request-above-limit", "limit-alone", "native"}
    fitted = {"requests": {"cpu": "23m", "memory": "57Mi"}, "limits": {"cpu": "1", "memory": "65Mi"}}
    assert all(patched[kind.lower()]["containers"][0]["resources"] == fitted for kind in kinds)
    assert patched["request-above-limit"]["containers"][0]["resources"]["limits"] == {"cpu": "26m", "memory": "65Mi"}
    assert patched["limit-alone"]["containers"][0]["resources"]["requests"]["memory"] == "60M"
    [proxy], [app] = patched["native"]["initContainers"], patched["native"]["containers"]
    assert proxy["restartPolicy"] == "Always" and proxy["resources"]["limits"]["memory"] == "26Mi"
    assert app["resources"]["limits"] == {"memory": "65Mi"} and "for injected, requests.cpu" in result.err
    for workload in ("Job/job", "Pod/pod", "Deployment/deleted", "CronJob/lookalike"):
        assert f"{workload} gets no patch" in result.err

    for key, item in shop.advice().items():
        assert item.get("recommended", item["current"]) == first[key]["recommended"]
    again, _ = shop.apply_patches(tmp_path)
    assert again and all(spec == patched[name] for name, spec in again.items())


def test_a_limit_that_was_raised_since_the_last_run_is_not_lowered_by_a_raise(shop):
    past = shop.workload("CronJob", "report", ROOMY, seconds=60)
    past.run.sizes["app"] = sizes((10, 15), (20, 30))
    [item] = shop.advice().values()
    assert item["current"]["limitBytes"] == 2048 * MIB and "recommended" not in item


def test_the_patched_templates_pods_pass_the_namespaces_limit_range(shop, tmp_path):
    bounds = {"min": {"cpu": "100m"}, "max": {"memory": "60Mi", "cpu": "2"}, "maxLimitRequestRatio": {"cpu": "3"}}
    limits = [{"type": "Container", **bounds}]
    shop.create({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "x"}, "spec": {"limits": limits}})
    shop.workload("Deployment", "web", {})
    patched, result = shop.apply_patches(tmp_path)
    pod = POD.document({"name": "web"}, spec=patched["web"])

    def admitted():
        arguments = "create", "-n", shop.namespace, "--dry-run=server", "-o", "name", "-f", "-"
        return shop.kube.kubectl(*arguments, stdin=json.dumps(pod), check=False).stdout

    assert until(admitted, 20).strip() == "pod/web"
    assert "more memory than the namespace's LimitRange allows" in result.err


@pytest.mark.slow
def test_nothing_is_lowered_once_a_node_that_ran_one_of_its_pods_is_deleted(world, kube):
    def advice():
        result = kube.cli("recommend", "-A", "--min-span=3s", "-o", "json", status=(0, 2))
        return {item["workload"]: item for item in json.loads(result.stdout or '{"items": []}')["items"]}

    def owned_by(name):
        return {"ownerReferences": [NODE.reference(name, "1") | {"kind": "Fleet", "controller": True}]}

    world.start_operator()
    stays, goes = world.node("v2"), world.node("v2")
    stays.run("web-0", **owned_by("web"))
    stays.run("other", namespace=kube.new_namespace(), **owned_by("other"))
    heavy = goes.run("web-1", **owned_by("web"))
    heavy.set_memory(900 * MIB)
    until(lambda: dig(advice().get("Fleet/web"), "recommended.limitBytes") == 1200 * MIB, 90, advice)

    goes.sidecar.stop()
    goes.kubelet_alive = False
    kube.delete_pod(heavy.pod, grace=0)
    kube.request("DELETE", NODE.path(goes.name))
    found = until(lambda: (found := advice()) and "was deleted" in str(found["Fleet/web"]) and found, 120, advice)
    assert found["Fleet/web"]["raisesOnly"] and not dig(found["Fleet/web"], "recommended.limitBytes")
    assert dig(found["Fleet/other"], "recommended.limitBytes") == 16 * MIB
