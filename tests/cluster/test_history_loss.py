"""`status` tells of a history that was lost while no sidecar ran, and of a wrong clock."""

import shutil

import pytest

from podthaw.api.kinds import NODE_USAGE
from tests.support.kube import dig, until


@pytest.mark.slow
def test_status_tells_of_a_folder_that_was_emptied_between_two_sidecars_and_of_a_wrong_clock(world, kube):
    def health():
        return dig(kube.get(NODE_USAGE, node.name), "status.sidecar") or {}

    def reasons():
        return {problem["reason"] for problem in health().get("problems", ())} - {"MissedSamples"}

    def has_history():
        return kube.cli("history", "-n", world.namespace, "web", status=(0, 2)).returncode == 0

    world.start_operator()
    node = world.node("v2")
    web = node.run("web")
    until(lambda: kube.usage(web.pod) and health())
    until(has_history)
    kube.request("DELETE", NODE_USAGE.path(node.name))  # so that it is written again now, and not at its heartbeat
    until(lambda: health().get("historyBytes"))
    assert not reasons()

    node.sidecar.stop()
    shutil.rmtree(folder := node.tree.root / "history")
    folder.mkdir()
    node.start_sidecar(faults={"skew": -30 * 86400}).ready()
    until(has_history)
    until(lambda: reasons() == {"HistoryDamaged", "ClockWrong"}, 60, reasons)
    text = " ".join(kube.cli("status", status=1).stdout.split())
    assert "has begun anew" in text and "clock is 30 days ahead of the node's" in text
