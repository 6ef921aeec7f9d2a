"""Who may inspect, and the switches that stop every inspection."""

import gzip
import json

import pytest

from podthaw.api.config import SETTINGS_KEY, SETTINGS_NAME
from podthaw.api.kinds import CONFIG, CONFIG_MAP, INSPECTION
from podthaw.api.record import NAMESPACE, NODE_LABEL
from tests.support.access import can
from tests.support.contract import RELEASED
from tests.support.control_plane import ControlPlane
from tests.support.kube import dig, until

SWITCHES = [({"inspection": {"enabled": False}}, "inspection.enabled"), ({"remediation": {"mode": "Off"}}, "mode")]


def test_the_operator_refuses_while_a_switch_is_off(world, kube):
    world.create_pod("pod", "a-node-with-no-sidecar")
    world.start_operator()
    for spec, setting in SWITCHES:
        kube.configure(**spec)
        until(lambda: dig(c := kube.get(CONFIG, "default"), "status.observedGeneration") == c["metadata"]["generation"])
        line = kube.cli("inspect", "-n", world.namespace, "pod", "--timeout=20", status=2).stderr
        assert "turned off" in line and setting in line and line.count("\n") == 1


def test_the_sidecar_refuses_by_itself_whatever_its_config_map_says(world, kube):
    forget_settings = ("delete", "configmap", SETTINGS_NAME, "-n", NAMESPACE, "--ignore-not-found")
    kube.kubectl(*forget_settings)
    node = world.node()
    node.run("pod")

    def inspect():
        """It is addressed to the node already, so no operator is needed."""
        metadata = {"generateName": "a-", "namespace": world.namespace, "labels": {NODE_LABEL: node.name}}
        request = INSPECTION.document(metadata, spec={"podName": "pod", "nodeName": node.name, "seconds": 1})
        name = kube.create(INSPECTION, request)["metadata"]["name"]
        return until(lambda: dig(s := dig(kube.get(INSPECTION, name, world.namespace), "status"), "verdict") and s)

    def write_settings(**config):
        metadata = {"name": SETTINGS_NAME, "namespace": NAMESPACE}
        kube.apply(CONFIG_MAP, CONFIG_MAP.document(metadata, data={SETTINGS_KEY: json.dumps({"config": config})}))

    try:
        kube.configure()
        assert "no settings" in inspect()["verdict"]
        write_settings(remediation={"mode": "Off"})  # the mode that podthaw was installed with
        until(lambda: "mode is Off" in inspect()["verdict"], 20)

        write_settings(inspection={"enabled": True, "arguments": True})
        kube.configure(remediation={"mode": "DryRun"})
        allowed = until(lambda: (status := inspect())["phase"] == "Succeeded" and status)
        assert dig(allowed, "usage.processes.0.command") == "sleep" and not dig(allowed, "usage.processes.0.arguments")
        for spec, setting in SWITCHES:
            kube.configure(**spec)
            status = inspect()
            assert status["phase"] == "Failed" and setting in status["verdict"] and "usage" not in status
        kube.configure(inspection={"arguments": True})
        assert dig(inspect(), "usage.processes.0.arguments") == ["sleep", "600"]
    finally:
        kube.kubectl(*forget_settings)


@pytest.mark.slow
def test_an_upgrade_takes_inspecting_out_of_edit_and_admin_and_keeps_a_deliberate_grant(tmp_path):
    with ControlPlane(tmp_path) as plane:
        kube, roles = plane.kube, ("edit", "admin", "podthaw-edit")
        kube.kubectl("apply", "-f", "-", stdin=gzip.decompress((RELEASED / "install.yaml.gz").read_bytes()).decode())
        plane.start_controllers()
        for role in roles:
            kube.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")

        def inspectors():
            return [role for role in roles if can(kube, role, "create", "podinspections.podthaw.dev", "default")]

        until(lambda: inspectors() == list(roles))
        kube.install()
        until(lambda: inspectors() == ["podthaw-edit"], 20, inspectors)
