"""What a user gets whose only role is bound in one namespace."""

import json

from podthaw.api.kinds import HISTORY_REQUEST
from tests.support.in_process import in_process
from tests.support.kube import dig, until


def team(kube, namespace, role):
    """Runs the command as a user with that role."""
    kube.kubectl("create", "rolebinding", role, "-n", namespace, f"--clusterrole={role}", f"--user={role}")
    user = "-n", namespace, f"--as={role}"
    until(lambda: kube.kubectl("auth", "can-i", "list", "podusages.podthaw.dev", *user, check=False).returncode == 0)
    return lambda *arguments, **options: in_process("--kubeconfig", kube.kubeconfig, *arguments, *user, **options)


def first_item(result):
    return dig(json.loads(result.out), "items.0")


def test_a_pod_with_no_podusage_has_figures_for_whoever_may_ask_even_with_the_history_off(world, kube):
    world.configure(publishing={"pods": "Notable"}, history={"maxMebibytes": 0})
    world.start_operator()
    node = world.node("v2")
    pod = node.run("idle").pod
    editor, viewer = team(kube, world.namespace, "edit"), team(kube, world.namespace, "view")
    node.sidecar.ready()
    until(lambda: dig(first_item(editor("top", "-o", "json")), "status.memory.workingSetBytes") == 10 << 20)
    assert kube.usage(pod) is None and not list(kube.items(HISTORY_REQUEST, world.namespace))
    assert "10Mi" in editor("describe", "idle").out

    refused = viewer("top", "-o", "json")
    assert not first_item(refused).get("status") and first_item(refused)["metadata"]["name"] == "idle"
    assert "No figures for 1 pod" in refused.err and f"the role podthaw-history in {world.namespace}" in refused.err
