"""tests/released holds the manifests and objects of the oldest supported release, and its commit."""

import gzip
import json

import pytest

from podthaw.api.crds import DEFINITIONS
from podthaw.api.kinds import CONFIG
from tests.support.contract import RELEASED
from tests.support.control_plane import ControlPlane
from tests.support.kube import dig, podthaw, throughout, until
from tests.support.released import environment_of

KINDS = {definition.kind.name: definition.kind for definition in DEFINITIONS}


def test_why_works_before_podthaw_is_installed_and_stored_objects_survive_the_upgrade(tmp_path):
    stored = json.loads((RELEASED / "objects.json").read_text())
    later_kinds = {"PodRelease", "HistoryRequest", "HistoryAnswer"}
    assert {document["kind"] for document in stored} == KINDS.keys() - later_kinds
    with ControlPlane(tmp_path, controllers=False) as plane:
        kube = plane.kube
        kube.kubectl("run", "held", "--image=none", '--overrides={"metadata": {"finalizers": ["example.com/hold"]}}')
        kube.kubectl("delete", "pod", "held", "--wait=false")
        result = until(lambda: (result := kube.cli("why", "held")).stdout and result)
        assert "example.com/hold" in result.stdout and "podthaw is not installed" in result.stderr
        assert "podthaw is not installed" in kube.cli("top", status=2).stderr

        kube.kubectl("apply", "-f", "-", stdin=gzip.decompress((RELEASED / "install.yaml.gz").read_bytes()).decode())
        kube.kubectl("wait", "--for=condition=Established", "crd", "--all")
        for document in stored:
            kube.apply(KINDS[document["kind"]], document)
            if document["kind"] != "PodSnapshot":
                kube.apply(KINDS[document["kind"]], document, "status")
        kube.install()
        for document in stored:
            found = kube.get(
                KINDS[document["kind"]], document["metadata"]["name"], document["metadata"].get("namespace")
            )
            assert holds(found, document)
            kube.replace(KINDS[document["kind"]], found)
        assert kube.cli_items("snapshots")

        kube.kubectl("create", "serviceaccount", "nobody")
        nobody = plane.kubeconfig(plane.token("nobody", namespace="default"))
        assert "access denied" in podthaw("top", "--kubeconfig", nobody, status=2).stderr


def holds(found, stored):
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    return all(map(holds, found, stored)) and len(found) == len(stored) if isinstance(stored, list) else found == stored


def test_a_released_sidecar_works_with_this_operator(world, kube, tmp_path):
    if not (released := environment_of((RELEASED / "commit").read_text().strip(), tmp_path)):
        pytest.skip("this clone does not have the released commit")
    world.start_operator()
    workload = world.node(env=released, untouched=True).run("pod")
    until(lambda: kube.usage(workload.pod))
    assert (tmp_path / "sidecar/podthaw_sidecar/__pycache__").exists()
    workload.freeze()
    kube.delete_pod(workload.pod)
    kube.record_with(workload.pod, "status.conditions.0.reason", "Released")


def test_the_operator_works_before_the_crds_are_upgraded(tmp_path):
    with ControlPlane(tmp_path, controllers=False) as plane:
        kube = plane.kube
        kube.kubectl("apply", "-f", "-", stdin=gzip.decompress((RELEASED / "install.yaml.gz").read_bytes()).decode())
        kube.kubectl("wait", "--for=condition=Established", "crd", "--all")
        plane.processes["operator"] = plane.operator().ready()
        for generation in (1, 2):
            kube.configure(intervals={"sampleSeconds": generation})
            until(lambda: dig(kube.get(CONFIG, "default"), "status.observedGeneration") == generation)  # noqa: B023
        version = kube.get(CONFIG, "default")["metadata"]["resourceVersion"]
        throughout(lambda: kube.get(CONFIG, "default")["metadata"]["resourceVersion"] == version, 2)
