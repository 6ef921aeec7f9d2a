import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from podthaw.api.kinds import NODE
from podthaw.api.record import NAMESPACE
from tests.support.action import CHECK_STEP, INSTALL_STEP, run_step
from tests.support.kube import BIN, INSTALL, TOP, dig, until


def test_the_operator_is_not_root_and_the_nodes_cgroup_mount_is_as_it_was(node):
    assert node.kube.kubectl("exec", "-n", NAMESPACE, "deploy/podthaw-operator", "--", "id", "-u") == "65532\n"
    if node.v2 and "LAB_SHARE" in os.environ:  # systemd's option, which a fresh cgroup2 mount would drop
        assert "nsdelegate" in node.sh("findmnt -no OPTIONS /sys/fs/cgroup")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_top_local_works_when_installed_outside_the_checkout(lab, source, tmp_path):
    pod = lab.start("spin", ["/test/workloads", "spin"], resources={"limits": {"cpu": "200m"}})
    # The lab has no route out, so the dependencies are this environment's, handed over through the share.
    share = Path(os.environ["LAB_SHARE"])
    for name in ("click", "ijson", "msgspec", "yaml"):
        shutil.copytree(
            Path(importlib.import_module(name).__file__).parent, share / "dependencies" / name, dirs_exist_ok=True
        )
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-qw", "--no-isolation", "-o", tmp_path, TOP], check=True)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+file://{TOP}"
    options = ["-q", "--upgrade", "--no-index", "--no-deps", "--no-build-isolation", "--target", share / source]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True, cwd=tmp_path)
    output = lab.sh(
        f"cd /; PYTHONPATH=/share/{source}:/share/dependencies python3 /share/{source}/bin/podthaw top --local -o json"
    )
    usage = next(item for item in json.loads(output)["items"] if item["metadata"]["name"] == pod["metadata"]["uid"])
    assert dig(usage, "status.processes.0.command") == "spinner"
    assert dig(usage, "status.cpu.millicores") == pytest.approx(200, rel=0.15)


def test_uninstalling_leaves_nothing_even_with_a_stuck_pod(own_shell, kube):
    pod = own_shell.start("held", ["/test/workloads", "idle"], metadata={"finalizers": ["example.com/hold"]})
    kube.delete_pod(pod)
    kube.record_with(pod, "status.diagnosis.cause", "Finalizer")
    try:
        until(lambda: own_shell.sh("ls /var/lib/podthaw/history.db", check=False))
        cgroup_options = own_shell.sh("findmnt -no OPTIONS /sys/fs/cgroup")
        told = kube.cli("uninstall", "--yes").stdout
        print(told)
        assert own_shell.sh("findmnt -no OPTIONS /sys/fs/cgroup") == cgroup_options
        assert "its history is deleted on" in told and not own_shell.sh("ls -d /var/lib/podthaw", check=False)
        kinds = set(kube.kubectl("api-resources", "--verbs=list", "-o", "name").split()) - {
            "events",
            "events.events.k8s.io",
        }
        left = kube.kubectl(
            "get", ",".join(kinds), "-A", "-o", "custom-columns=A:.kind,B:.metadata.namespace,C:.metadata.name"
        )
        nodes = [node["metadata"]["name"] for node in kube.items(NODE)]  # kind names them after the cluster
        assert [line for line in left.splitlines() if "podthaw" in re.sub("|".join(nodes), "", line)] == []
        until(lambda: not own_shell.sh("pgrep -x 'podthaw-sidecar|podthaw-operato'", check=False))
        assert "podthaw" not in json.dumps(kube.find(pod)["metadata"].get("annotations"))
    finally:
        print(kube.cli("install", "--image", own_shell.image).stdout)
        own_shell.install()


def test_the_example_workflow_installs_podthaw_and_fails_on_a_stuck_pod(own_shell, kube, tmp_path):
    if not kube.kubectl("config", "current-context").startswith("kind-"):
        pytest.skip("the action is for kind")
    kinds_folder = os.path.dirname(shutil.which(os.environ.get("KIND", "kind")))  # the lab's is the guest's
    environment = {"RUNNER_TEMP": str(tmp_path), "PATH": f"{kinds_folder}:{os.environ['PATH']}:{BIN}"}
    try:
        kube.kubectl("delete", "--ignore-not-found", "-f", INSTALL, "--timeout=300s")
        result = run_step(INSTALL_STEP, environment, image=own_shell.image)
        assert result.returncode == 0, result.stdout + result.stderr
    finally:
        own_shell.install()
    pod = own_shell.start("held", ["/test/workloads", "idle"], metadata={"finalizers": ["example.com/hold"]})
    # Nobody watched the node while podthaw was uninstalled, for which a longer span would fail.
    until(lambda: run_step(CHECK_STEP, environment, namespace=own_shell.namespace, since="30s").returncode == 0, 180)
    kube.delete_pod(pod)
    kube.record_with(pod, "status.diagnosis.cause", "Finalizer", 240)
    result = run_step(CHECK_STEP, environment, namespace=own_shell.namespace)
    print(result.stdout)
    assert result.returncode == 1 and "Stuck" in result.stdout and "Next step" in result.stdout
