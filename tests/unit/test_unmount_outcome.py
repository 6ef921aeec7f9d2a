"""An unmount counts as done only if the node could be seen to be rid of it."""

import pytest

from podthaw.node.scan import scan_processes
from podthaw.node.tree import LiveTree
from podthaw_sidecar.actions import storage
from podthaw_sidecar.actions.executor import RecordedAction
from tests.support.fake_node import FakeNode


@pytest.mark.parametrize("unread", ["mount table", "processes", "umount's arguments"])
def test_what_could_not_be_read_is_no_success(tmp_path, monkeypatch, unread):
    node, tree, begun = FakeNode(tmp_path), LiveTree(str(tmp_path)), RecordedAction("uid", "/mnt/data", 1)
    node.process(1, "systemd")
    assert storage.Unmount.resume(tree, begun).outcome == "Succeeded"
    if unread == "mount table":
        (tmp_path / "proc/1/mountinfo").unlink()
    elif unread == "processes":
        monkeypatch.setattr(storage, "scan_processes", lambda tree: scan_processes(tree)._replace(finished=False))
    else:
        node.process(9, "umount.nfs4", state="D")
        (tmp_path / "proc/9/cmdline").write_bytes(b"")
    assert storage.Unmount.resume(tree, begun).outcome == "Interrupted"
