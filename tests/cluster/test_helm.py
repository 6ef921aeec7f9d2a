"""The chart on a real API server, with Helm 3 and Helm 4."""

import json
import os
import subprocess

import pytest

from podthaw.api.kinds import CONFIG, CRD, DAEMON_SET, DEPLOYMENT, NAMESPACES, NODE_USAGE
from podthaw.api.record import NAMESPACE
from scripts import tools
from tests.support.contract import RELEASED
from tests.support.control_plane import ControlPlane
from tests.support.fake_node import FakeNode
from tests.support.kube import TOP, dig, until
from tests.support.kubelet import MISSING_IMAGE, cluster_that_runs_pods

HELMS = pytest.mark.parametrize("tool_set", ["helm3", "checks"], ids=["Helm 3", "Helm 4"])
CHART = TOP / "charts/podthaw"


def helm_on(plane, tool_set):
    def helm(*arguments, status=0):
        command = [tools.ensure(tool_set) / "helm", f"--kubeconfig={plane.kube.kubeconfig}", *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout

    return helm


def released_chart(folder):
    archive = subprocess.run(
        ["git", "archive", (RELEASED / "commit").read_text().strip(), "charts"], cwd=TOP, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone does not have the released commit")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "charts/podthaw"


@HELMS
@pytest.mark.slow
def test_podthaw_works_in_whatever_namespace_helm_creates(tmp_path, tool_set):
    with ControlPlane(tmp_path, controllers=False) as plane:
        helm, kube = helm_on(plane, tool_set), plane.kube
        helm("install", "podthaw", CHART, "-n", NAMESPACE, "--create-namespace")
        helm("upgrade", "podthaw", CHART, "-n", NAMESPACE, "--no-hooks")  # no pod runs here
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
    released = released_chart(tmp_path)
    with cluster_that_runs_pods(tmp_path) as kubelets:
        helm, kube = helm_on(kubelets.plane, tool_set), kubelets.kube

        def identities():
            found = kube.get(NAMESPACES, NAMESPACE), kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE)
            return [(dig(document, "metadata.uid"), dig(document, "metadata.deletionTimestamp")) for document in found]

        helm("upgrade", "--install", "podthaw", released, "-n", release_namespace)
        before = identities()
        for options in (["--reuse-values"], []):
            helm("upgrade", "--install", "podthaw", CHART, "-n", release_namespace, *options)
            assert identities() == before
            pod = dig(kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE), "spec.template.spec")
            assert (pod["priorityClassName"], dig(pod, "containers.0.resources.limits.memory")) == (
                "system-cluster-critical",
                "512Mi",
            )


@HELMS
@pytest.mark.slow
def test_one_command_upgrades_the_crds_and_keeps_the_values_and_one_removes_all(tmp_path, tool_set):
    with cluster_that_runs_pods(tmp_path) as kubelets:
        helm, kube = helm_on(kubelets.plane, tool_set), kubelets.kube
        kubelets.add_node("a")

        def upgrade(values, *options, status=0):
            command = ("upgrade", "--install", "podthaw", CHART, "--reset-then-reuse-values")
            helm(*command, f"--set={values}", *options, status=status)

        def sidecar_image():
            return dig(kube.get(DAEMON_SET, "podthaw-sidecar", NAMESPACE), "spec.template.spec.containers.0.image")

        values = "--set=image.repository=example.test/podthaw,config.remediation.mode=DryRun"
        helm("install", "podthaw", released_chart(tmp_path), values)
        assert kube.get(CRD, "podreleases.podthaw.dev") is None
        repository, tag = MISSING_IMAGE.split(":")
        upgrade(f"image.repository={repository},image.tag={tag}", "--timeout=5s", status=1)
        assert kube.get(CRD, "podreleases.podthaw.dev") is None
        assert MISSING_IMAGE not in json.dumps(kube.get(DEPLOYMENT, "podthaw-operator", NAMESPACE))

        upgrade("image.tag=2,config.inspection.enabled=false")
        spec = kube.get(CONFIG, "default")["spec"]
        assert (spec["remediation"]["mode"], spec["inspection"]["enabled"]) == ("DryRun", False)
        assert kube.get(CRD, "podreleases.podthaw.dev")
        assert "podthaw-crds" not in kube.kubectl("get", "clusterroles,clusterrolebindings,serviceaccounts", "-A")
        until(lambda: sidecar_image() == "example.test/podthaw:2")

        env = os.environ | {"PATH": f"{tools.ensure('cluster')}:{tools.ensure(tool_set)}:{os.environ['PATH']}"}
        assert "upgrade it with helm" in kube.cli("install", status=2, env=env).stderr
        assert "deleted on 1 of 1 node" in kube.cli("uninstall", "--yes", env=env).stdout
        assert helm("list", "-Aq") == "" and list(kube.items(CRD)) == []
