"""Admission, what a pod holds up, and what holds a namespace or a claim, against a real API server."""

import hashlib
import json
import shlex

import pytest

from podthaw.api.kinds import API_SERVICE, ATTACHMENT, CLAIM, CONFIG_MAP, CSI_NODE, NAMESPACES, POD, STATEFUL_SET
from tests.support.chain import apply, csi_claim, webhook_with_no_backend
from tests.support.control_plane import ControlPlane
from tests.support.kube import dig, podthaw, throughout, until

CLAIMED = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


def create_pod(kube, namespace, node, volumes=(), **metadata):
    spec = {"nodeName": node, "containers": [{"name": "app", "image": "none"}], "volumes": list(volumes)}
    return kube.create(POD, POD.document({"name": "db-0", "namespace": namespace, **metadata}, spec=spec))


@pytest.fixture
def guard(world, kube):
    def put_up(operation):
        apply(kube, webhook_with_no_backend(world.namespace, operation))

    yield put_up
    kube.kubectl("delete", "--ignore-not-found", "validatingwebhookconfiguration", world.namespace)


@pytest.mark.parametrize(("operation", "finalizers"), [("DELETE", []), ("UPDATE", ["example.com/hold"])])
def test_a_dry_run_changes_nothing_and_finds_the_webhook(world, kube, guard, operation, finalizers):
    world.node("v2")
    pod = world.create_pod("done", world.nodes[0].name, finalizers=finalizers)
    kube.delete_pod(pod)
    world.set_status(pod, phase="Succeeded")
    if finalizers:
        kube.delete_pod(pod, grace=0)
    before = kube.find(pod)

    def alone():
        """It has a diagnosis once its second of grace is over."""
        return until(lambda: kube.cli_items("why", "-n", world.namespace, "done"))[0]["status"]["diagnosis"]

    assert alone()["cause"] != "AdmissionBlocked" and kube.find(pod) == before
    guard(operation)
    until(lambda: alone()["cause"] == "AdmissionBlocked")
    world.configure(forceDelete=True, removableFinalizers=finalizers)
    world.start_operator()
    record = kube.record_with(pod, "status.diagnosis.cause", "AdmissionBlocked")
    diagnosis = record["status"]["diagnosis"]
    assert (diagnosis["blocker"], diagnosis["quotes"][0]["source"]) == ("guard.example.com", "admission")
    assert 'service "guard" not found' in diagnosis["summary"] and "force will not help" in diagnosis["summary"]
    throughout(lambda: kube.find(pod) == before and "actions" not in kube.record(pod)["status"], 2)


def test_a_diagnosis_lists_what_waits_for_the_pod_under_the_shipped_roles(world, kube):
    node, namespace, driver = world.node("v2"), world.namespace, "disk.example.com"
    volume = f"{namespace}-data"
    attachment = f"csi-{hashlib.sha256(f'{volume}{driver}{node.name}'.encode()).hexdigest()}"
    labels = {"app": "db"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "none"}]}}
    apply(
        kube,
        *csi_claim(namespace, driver),
        CSI_NODE.document({"name": node.name}, spec={"drivers": []}),
        ATTACHMENT.document(
            {"name": attachment},
            spec={"attacher": driver, "nodeName": node.name, "source": {"persistentVolumeName": volume}},
        ),
        STATEFUL_SET.document(
            {"name": "db", "namespace": namespace}, spec={"selector": {"matchLabels": labels}, "template": template}
        ),
    )
    owner = STATEFUL_SET.reference("db", kube.get(STATEFUL_SET, "db", namespace)["metadata"]["uid"]) | {
        "controller": True
    }
    pod = create_pod(kube, namespace, node.name, CLAIMED, ownerReferences=[owner])
    kube.delete_pod(pod, grace=1)
    kube.request("DELETE", CLAIM.path("data", namespace))
    world.start_operator()
    diagnosis = until(lambda: dig(kube.record(pod), "status.diagnosis"))
    kinds = [blocked["kind"] for blocked in diagnosis["blocks"]]
    assert kinds == ["PersistentVolumeClaim", "VolumeAttachment", "StatefulSet"]
    assert not [what for what in diagnosis.get("unasked", ()) if "denied" in what]
    answer = json.loads(kube.cli("why", "pvc/data", "-n", namespace, "-o", "json").stdout)
    assert [(blocker["kind"], blocker["name"]) for blocker in answer["blockers"]] == [("Pod", "db-0")]
    assert answer["items"][0]["metadata"]["uid"] == kube.record(pod)["metadata"]["uid"]


@pytest.mark.slow
def test_what_holds_a_namespace_where_podthaw_is_not_installed_and_for_a_user_with_few_rights(tmp_path):
    """On its own API server, since a dead APIService keeps every namespace from being deleted."""
    with ControlPlane(tmp_path) as plane:
        kube, name = plane.kube, plane.kube.new_namespace()
        plane.start_controllers()
        dead = {
            "group": "metrics.example.com",
            "version": "v1",
            "service": {"namespace": "kube-system", "name": "gone"},
        }
        dead |= {"groupPriorityMinimum": 100, "versionPriority": 100, "insecureSkipTLSVerify": True}
        held = CONFIG_MAP.document({"name": "keep", "namespace": name, "finalizers": ["example.com/keep"]})
        apply(kube, held, API_SERVICE.document({"name": "v1.metrics.example.com"}, spec=dead))
        assert json.loads(kube.cli("why", f"ns/{name}", "-o", "json").stdout)["blockers"] == []
        kube.request("DELETE", NAMESPACES.path(name))

        def blockers(*options):
            answer = json.loads(kube.cli("why", f"namespace/{name}", "-o", "json", *options).stdout)
            return {blocker["kind"]: blocker for blocker in answer["blockers"]}

        found = until(lambda: (found := blockers()).keys() == {"APIService", "ConfigMap"} and found, 90, blockers)
        assert "kube-system/gone" in found["APIService"]["summary"] and found["ConfigMap"]["name"] == "keep"
        assert f"podthaw why namespace/{name}" in kube.cli("why", "-A").stderr

        assert (
            "access denied"
            in podthaw("--kubeconfig", kube.kubeconfig, "--as=dev", "why", f"ns/{name}", status=2).stderr
        )
        kube.kubectl("create", "clusterrole", "see", "--verb=get", "--resource=namespaces")
        kube.kubectl("create", "clusterrolebinding", "see", "--clusterrole=see", "--user=dev")
        until(lambda: kube.kubectl("auth", "can-i", "get", "namespaces", "--as=dev", check=False).returncode == 0)
        assert "example.com/keep" in blockers("--as=dev")["configmaps"]["summary"]

        for blocker in found.values():
            kube.kubectl(*shlex.split(blocker["nextStep"].split("`")[1])[1:])
        assert not kube.get(CONFIG_MAP, "keep", name) and not kube.get(API_SERVICE, "v1.metrics.example.com")
