"""A Kustomize overlay that moves podthaw to another namespace."""

import os
import subprocess

import pytest
import yaml

from podthaw.api.kinds import DAEMON_SET, LEASE, NODE_USAGE, POD
from podthaw.api.record import NAMESPACE
from podthaw.kube.client import Client
from scripts import tools
from tests.support.access import refused
from tests.support.control_plane import ControlPlane
from tests.support.fake_node import FakeNode
from tests.support.kube import TOP, dig, until


@pytest.fixture
def overlay(tmp_path):
    folder = tmp_path / "overlay"
    folder.mkdir()
    kustomization = {"namespace": "ops", "resources": [os.path.relpath(TOP / "manifests/base", folder)]}
    (folder / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    return folder


def test_an_overlay_leaves_nothing_behind_in_the_default_namespace(overlay):
    command = [tools.ensure("cluster") / "kubectl", f"--kubeconfig={os.devnull}", "kustomize", overlay]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    documents = [d for d in yaml.safe_load_all(result.stdout) if d["kind"] != "CustomResourceDefinition"]
    assert documents and not [(d["kind"], d["metadata"]["name"]) for d in documents if NAMESPACE in str(d)]


@pytest.mark.slow
def test_podthaw_works_and_is_confined_in_the_namespace_of_an_overlay(tmp_path, overlay):
    with ControlPlane(tmp_path, controllers=False) as plane:
        kube, plane.home = plane.kube, "ops"
        kube.kubectl("apply", "-k", overlay)
        kube.kubectl("wait", "--for=condition=Established", "crd", "--all")
        plane.add_node("node")
        plane.processes["operator"] = plane.operator()
        plane.processes["sidecar"] = plane.sidecar("node", FakeNode(tmp_path / "node", real_proc=True).root)
        until(lambda: dig(kube.get(NODE_USAGE, "node"), "status.sidecar"))
        until(lambda: kube.get(DAEMON_SET, "podthaw-sidecar", "ops"))
        assert 'dispatched_requests_total{flow_schema="podthaw-usage"' in kube.kubectl("get", "--raw", "/metrics")

        sidecar = Client("s", str(plane.kubeconfig(plane.pod_token("podthaw-sidecar", "node")[0])))
        kube.create(LEASE, LEASE.document({"name": "node", "namespace": "kube-node-lease"}))
        assert sidecar.get(LEASE, "node", "kube-node-lease")
        theirs = NODE_USAGE.document({"name": "theirs"}, spec={"nodeName": "theirs"})
        assert "own node" in refused(lambda: sidecar.create(NODE_USAGE, theirs))

        operator = Client("o", str(plane.kubeconfig(plane.token("podthaw-operator"))))
        kube.kubectl("run", "running", "--image=none")
        uid = kube.get(POD, "running", "default")["metadata"]["uid"]
        assert "already terminating" in refused(lambda: operator.delete(POD, "running", "default", uid))
