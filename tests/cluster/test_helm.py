"""The chart on a real API server, with Helm 3 and Helm 4."""

import json
import subprocess

import pytest

from podthaw.api.kinds import DAEMON_SET, DEPLOYMENT, NAMESPACES, NODE_USAGE
from podthaw.api.record import NAMESPACE
from scripts import tools
from tests.support.contract import RELEASED
from tests.support.control_plane import ControlPlane
from tests.support.fake_node import FakeNode
from tests.support.kube import TOP, dig, until

HELMS = pytest.mark.parametrize("tool_set", ["helm3", "checks"], ids=["Helm 3", "Helm 4"])
CHART = TOP / "charts/podthaw"


def helm_on(plane, tool_set):
    def helm(*arguments):
        command = [tools.ensure(tool_set) / "helm", f"--kubeconfig={plane.kube.kubeconfig}", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return helm


@HELMS
@pytest.mark.slow
def test_podthaw_works_in_whatever_namespace_helm_creates(tmp_path, tool_set):
    with ControlPlane(tmp_path, controllers=False) as plane:
        helm, kube = helm_on(plane, tool_set), plane.kube
        helm("install", "podthaw", CHART, "-n", NAMESPACE, "--create-namespace")
        helm("upgrade", "podthaw", CHART, "-n", NAMESPACE)
        assert kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE)
        helm("uninstall", "podthaw", "-n", NAMESPACE)

        notes = helm("install", "podthaw", CHART, "-n", "ops", "--create-namespace", "--set=networkPolicy.enabled=true")
        kube.kubectl(*next(line for line in notes.splitlines() if "kubectl label" in line).split()[1:])
        plane.home = "ops"
        plane.add_node("node")
        plane.processes["operator"] = plane.operator()
        plane.processes["sidecar"] = plane.sidecar("node", FakeNode(tmp_path / "node", real_proc=True).root)
        until(lambda: dig(kube.get(NODE_USAGE, "node"), "status.sidecar"))
        assert "PODTHAW_NAMESPACE" in json.dumps(kube.get(DAEMON_SET, "podthaw-sidecar", "ops"))
        assert dig(json.loads(kube.cli("status", "-o", "json", status=(0, 1)).stdout), "items.0.state") == "Healthy"


@HELMS
@pytest.mark.parametrize("release_namespace", ["default", "kube-public"])
@pytest.mark.slow
def test_an_upgrade_from_the_released_chart_keeps_the_namespace_and_the_operator(tmp_path, tool_set, release_namespace):
    archive = subprocess.run(
        ["git", "archive", (RELEASED / "commit").read_text().strip(), "charts"], cwd=TOP, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone does not have the released commit")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    with ControlPlane(tmp_path, controllers=False) as plane:
        helm, kube = helm_on(plane, tool_set), plane.kube

        def identities():
            found = kube.get(NAMESPACES, NAMESPACE), kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE)
            return [(dig(document, "metadata.uid"), dig(document, "metadata.deletionTimestamp")) for document in found]

        helm("upgrade", "--install", "podthaw", tmp_path / "charts/podthaw", "-n", release_namespace)
        before = identities()
        for options in (["--reuse-values"], []):
            helm("upgrade", "--install", "podthaw", CHART, "-n", release_namespace, *options)
            assert identities() == before
            pod = dig(kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE), "spec.template.spec")
            assert (pod["priorityClassName"], dig(pod, "containers.0.resources.limits.memory")) == (
                "system-cluster-critical",
                "512Mi",
            )
