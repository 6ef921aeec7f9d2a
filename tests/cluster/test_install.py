"""Installing, upgrading and removing podthaw, by the commands of docs/install.md."""

import gzip
import json
import os
import re
import shutil
import subprocess

import pytest

from podthaw.api.kinds import CONFIG, CONFIG_MAP, CRD, DAEMON_SET, DEPLOYMENT, LEASE, NAMESPACES, NODE_USAGE, POD
from podthaw.api.record import NAMESPACE
from podthaw_sidecar.history import store
from scripts import tools
from tests.support.contract import RELEASED
from tests.support.control_plane import ControlPlane
from tests.support.kube import INSTALL, TOP, dig, podthaw, throughout, until
from tests.support.kubelet import MISSING_IMAGE, cluster_that_runs_pods

IMAGE, NEXT_IMAGE = "example.test/podthaw:1", "example.test/podthaw:2"


@pytest.fixture
def kubelets(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tools.ensure('cluster')}:{tools.ensure('checks')}:{os.environ['PATH']}")
    with cluster_that_runs_pods(tmp_path) as kubelets:
        kubelets.add_node("a")
        yield kubelets


def pod_spec(kube, kind, namespace=NAMESPACE):
    name = "podthaw-operator" if kind is DEPLOYMENT else "podthaw-sidecar"
    return dig(kube.get(kind, name, namespace), "spec.template.spec")


def images(kube, namespace=NAMESPACE):
    return [dig(pod_spec(kube, kind, namespace), "containers.0.image") for kind in (DEPLOYMENT, DAEMON_SET)]


def mode(kube):
    return dig(json.loads(kube.cli("status", "-o", "json", status=(0, 1)).stdout), "items.0.mode")


def leave_history(kubelets, node, path="/var/lib/podthaw"):
    folder = kubelets.root(node) / path.lstrip("/")
    folder.mkdir(parents=True, exist_ok=True)
    for file in (*store.files_in(folder), folder / store.MARKER_FILE):
        file.touch()
    return folder


def objects_named_podthaw(kube):
    kinds = set(kube.kubectl("api-resources", "--verbs=list", "-o", "name").split())
    kinds -= {"events", "events.events.k8s.io"}
    listed = kube.kubectl("get", ",".join(kinds), "-A", "-o", "name")
    return [line for line in listed.splitlines() if "podthaw" in line]


@pytest.mark.slow
def test_an_upgrade_keeps_the_image_and_the_mode_and_a_bad_image_breaks_nothing(kubelets):
    kube = kubelets.kube
    assert "give --image" in kube.cli("install", status=2).stderr
    assert "kubectl podthaw install --image" in kube.cli("top", status=2).stderr
    first = kube.cli("install", "--image", IMAGE, "--mode", "DryRun", "--image-pull-secret", "pull").stdout
    assert "the mode DryRun" in first and "podthaw is ready" in first and images(kube) == [IMAGE, IMAGE]
    until(lambda: mode(kube) == "DryRun")

    kube.configure(intervals={"sampleSeconds": 2})  # which names no mode
    assert until(lambda: dig(kube.get(CONFIG, "default"), "status.mode")) == "DryRun"
    kube.merge(LEASE, "podthaw-operator", NAMESPACE, {"spec": {"holderIdentity": "podthaw-operator-gone_0"}})
    assert "That is the image that it had" in kube.cli("install").stdout and images(kube) == [IMAGE, IMAGE]
    assert dig(kube.get(LEASE, "podthaw-operator", NAMESPACE), "spec.holderIdentity") != "podthaw-operator-gone_0"

    failed = kube.cli("install", "--image", MISSING_IMAGE, status=1).stdout
    assert f"cannot get {MISSING_IMAGE}" in failed
    throughout(lambda: images(kube) == [MISSING_IMAGE, IMAGE], 3)
    kubelets.restart_operators()
    throughout(lambda: images(kube) == [MISSING_IMAGE, IMAGE], 8)

    assert "the mode DryRun" in kube.cli("install", "--image", NEXT_IMAGE).stdout
    assert images(kube) == [NEXT_IMAGE, NEXT_IMAGE] and pod_spec(kube, DAEMON_SET)["imagePullSecrets"] == [
        {"name": "pull"}
    ]
    until(lambda: mode(kube) == "DryRun")
    kube.configure(remediation={"mode": "Safe"})
    until(lambda: "The mode is Safe" in kube.cli("status", status=(0, 1)).stdout)
    kube.cli("install", "--mode", "Off")
    until(lambda: mode(kube) == "Off")


@pytest.mark.slow
def test_uninstall_deletes_every_folder_and_object_and_names_the_nodes_that_it_missed(kubelets):
    kube = kubelets.kube
    for name in ("left-out-since", "silent", "busy"):
        kubelets.add_node(name, pool="other" if name == "left-out-since" else "main")
    kubelets.add_node("down", ready=False, pool="main")
    kubelets.add_node("never-had-one")
    kube.kubectl("label", "node", "a", "pool=main")
    kube.kubectl("apply", "-f", "-", stdin=gzip.decompress((RELEASED / "install.yaml.gz").read_bytes()).decode())
    kube.cli("install", "--image", IMAGE)
    kube.kubectl("create", "clusterrolebinding", "podthaw-scraper", "--clusterrole=podthaw-metrics", "--user=a")
    kube.apply(NODE_USAGE, NODE_USAGE.document({"name": "left-out-since"}, spec={"nodeName": "left-out-since"}))
    kube.configure(history={"path": "/mnt/data"}, nodeSelector={"pool": "main"})
    until(lambda: "/mnt/data" in json.dumps(pod_spec(kube, DAEMON_SET)))
    old, new = leave_history(kubelets, "a"), leave_history(kubelets, "a", "/mnt/data")
    (new / "not-ours").touch()
    others = {node: leave_history(kubelets, node) for node in ("left-out-since", "silent", "busy", "down")}
    (others["busy"] / "history.db").unlink()
    (others["busy"] / "history.db").mkdir()
    kubelets.silent = {"silent"}

    assert "add --yes" in kube.cli("uninstall", status=2, input="").stderr and old.exists()
    told = kube.cli("uninstall", "--yes", "--timeout=8", status=1).stdout
    print(told)
    assert not old.exists() and not others["left-out-since"].exists() and os.listdir(new) == ["not-ours"]
    assert "deleted on 2 of 5 nodes" in told and "down: it is not Ready" in told
    assert "silent: not done after 8 s" in told and "busy: cannot delete /var/lib/podthaw/history.db" in told
    assert ("never-had-one", "cleanup") not in kubelets.ran
    assert objects_named_podthaw(kube) == []

    kubelets.silent = set()
    kubelets.plane.add_node("down")
    (others["busy"] / "history.db").rmdir()
    assert "give its --image" in kube.cli("uninstall", "--yes", status=2).stderr
    again = told.rpartition("run: kubectl podthaw ")[2].split()
    assert "deleted on 6 of 6 nodes" in kube.cli(*again, "--yes").stdout
    assert [folder for folder in others.values() if folder.exists()] == [] and objects_named_podthaw(kube) == []


@pytest.mark.slow
def test_the_example_overlay_starts_in_dry_run_and_an_uninstall_that_is_refused_stops_nothing(kubelets, tmp_path):
    kube = kubelets.kube
    for folder in ("docs/examples/overlay", "manifests"):
        shutil.copytree(TOP / folder, tmp_path / folder)
    overlay = tmp_path / "docs/examples/overlay/kustomization.yaml"
    overlay.write_text(overlay.read_text().replace("namespace: podthaw-system", "namespace: ops"))
    kube.kubectl("apply", "-k", overlay.parent)
    until(lambda: images(kube, "ops") == ["example.com/podthaw:0.1.0-0123456789ab"] * 2)
    until(lambda: mode(kube) == "DryRun")

    kube.kubectl("create", "serviceaccount", "nobody")
    nobody = kubelets.plane.kubeconfig(kubelets.plane.token("nobody", namespace="default"))
    for command in (["install"], ["uninstall", "--yes"]):
        assert "takes the role cluster-admin" in podthaw(*command, "--kubeconfig", nobody, status=2).stderr
    kube.kubectl("label", "--overwrite", "namespace", "ops", "pod-security.kubernetes.io/enforce=baseline")
    assert "add --keep-history" in kube.cli("uninstall", "--yes", status=2).stderr
    assert dig(kube.get(DEPLOYMENT, "podthaw-operator", "ops"), "spec.replicas") == 1

    folder = leave_history(kubelets, "a")
    kube.cli("uninstall", "--yes", "--keep-history")
    until(lambda: objects_named_podthaw(kube) == [], what=lambda: objects_named_podthaw(kube))
    assert folder.exists() and kube.get(NAMESPACES, "ops")


@pytest.mark.parametrize("removed", [f"namespace/{NAMESPACE}", "crd/podthawconfigs.podthaw.dev"])
@pytest.mark.slow
def test_an_operator_that_is_being_removed_does_not_fall_back_to_the_defaults(tmp_path, removed):
    with ControlPlane(tmp_path, controllers=False) as plane:  # so that what is in the namespace stays
        kube = plane.kube

        def history():
            settings = dig(kube.get(CONFIG_MAP, "podthaw-sidecar", NAMESPACE), "data") or {}
            return dig(json.loads(settings.get("settings.json", "{}")), "config.history.maxMebibytes")

        kube.install()
        kube.configure(history={"maxMebibytes": 0}, remediation={"mode": "Off"})
        plane.processes["operator"] = plane.operator()
        until(lambda: history() == 0 and mode(kube) == "Off")
        kube.kubectl("delete", "--wait=false", removed)
        kube.kubectl("delete", "podthawconfig", "default", check=False)
        throughout(lambda: history() == 0, 8)
        assert mode(kube) == "Off"


@pytest.mark.slow
def test_no_sidecar_is_sent_to_or_missed_on_a_node_that_cannot_run_one(kubelets):
    kube = kubelets.kube
    kubelets.add_node("fargate", **{"eks.amazonaws.com/compute-type": "fargate"})
    kubelets.add_node("virtual", type="virtual-kubelet")
    kubelets.silent = {"fargate", "virtual"}
    kube.cli("install", "--image", IMAGE, "--timeout=60")
    assert len(list(kube.items(POD, NAMESPACE, labelSelector="app.kubernetes.io/component=sidecar"))) == 1
    listed = json.loads(kube.cli("status", "-o", "json", status=(0, 1)).stdout)["items"]
    assert [item.get("node") for item in listed] == [None, "a"]
    assert "deleted on 1 of 1 node." in kube.cli("uninstall", "--yes").stdout
    assert kube.get(CRD, "podusages.podthaw.dev") is None


def test_the_documented_command_turns_the_history_off_whoever_set_its_size(world, kube):
    world.configure(history={"maxMebibytes": 64})
    section = (TOP / "docs/history.md").read_text().partition("### Removing it")[2]
    env = os.environ | {"PATH": f"{tools.ensure('cluster')}:{os.environ['PATH']}", "KUBECONFIG": kube.kubeconfig}
    subprocess.run(["bash", "-ec", re.search(r"(?s)```sh\n(.*?)```", section)[1]], env=env, check=True)
    assert dig(kube.get(CONFIG, "default"), "spec.history.maxMebibytes") == 0
    kube.kubectl("delete", "podthawconfig", "default")


def test_both_pods_meet_what_openshift_asks_of_them(kube):
    """By openshift/apiserver-library-go, sccmatching/matcher.go, and the SCC restricted-v2, which picks the UID."""

    def may_use_privileged(account):
        attributes = {"group": "security.openshift.io", "resource": "securitycontextconstraints", "name": "privileged"}
        spec = {
            "user": f"system:serviceaccount:{NAMESPACE}:{account}",
            "resourceAttributes": attributes | {"verb": "use", "namespace": NAMESPACE},
        }
        review = kube.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"]

    assert may_use_privileged("podthaw-sidecar") and not may_use_privileged("podthaw-operator")
    for manifest in (INSTALL, TOP / "manifests/helm-hook.yaml"):
        assert "runAsUser:" not in manifest.read_text() and "runAsNonRoot: true" in manifest.read_text()
