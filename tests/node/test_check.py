"""What `check` learns from a real scheduler and kubelet about where a pod ran."""

from podthaw.api.kinds import CONFIG_MAP, EVENT
from podthaw.api.record import NAMESPACE
from podthaw.history import coverage
from podthaw_cli.backends.history import placements_from_events
from tests.support.kube import dig, until


def test_a_deleted_pod_is_in_the_operators_record_and_the_kubelets_events_and_passes(node, kube):
    pod = node.start("brief", ["/test/workloads", "idle"])
    until(lambda: kube.usage(pod), 180)
    kube.delete_pod(pod, grace=1)
    until(lambda: not kube.find(pod), 180)

    def recorded():
        record = coverage.decode_placements(
            dig(kube.get(CONFIG_MAP, "podthaw-placements", NAMESPACE), "data.placements")
        )
        return [item.node for item in record.items if item.namespace == node.namespace and item.until]

    assert until(recorded, 120) == [node.name]
    told = placements_from_events(kube.items(EVENT, node.namespace), (), kube.now() + 60)
    assert {(item.node, item.name) for item in told} == {(node.name, "brief")}
    assert "Checked 1 pod" in kube.cli("check", "-n", node.namespace, "--since=6h").stdout
