"""The search for the pods that share a filesystem."""

import pytest

from podthaw.node.mounts import mounted_devices
from podthaw.node.tree import LiveTree
from tests.support.fake_node import FakeNode

UID = "aaaaaaaa-1111-4222-8333-444455556666"


@pytest.mark.parametrize("unreadable", ["the node's mounts", "a container's tasks"])
def test_what_could_not_be_read_makes_the_reach_unknown_and_not_smaller(tmp_path, unreadable):
    node = FakeNode(tmp_path)
    container = node.pod(UID).container("app")
    container.set_pids(7)
    node.set_mounts(("/data", "ceph", "192.0.2.9:/"), pid=7)
    assert "0:50" in mounted_devices(LiveTree(str(tmp_path)))[UID]
    if unreadable == "the node's mounts":
        (tmp_path / "proc/1/mountinfo").unlink()
    else:
        for name in ("cgroup.procs", "cgroup.threads"):
            (container.folder("") / name).unlink(missing_ok=True)
    assert mounted_devices(LiveTree(str(tmp_path))) is None
