"""Where on the node a mount is."""

from podthaw.api.stuck import Evidence
from podthaw.kernel import parse
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.tree import LiveTree
from podthaw.rules.samples import Mount


def namespace_holders(evidence: Evidence) -> list[int]:
    """The kubelet and the runtime can have a mount namespace of their own."""
    return [1, *(daemon.pid for daemon in evidence.daemons)]


def mount_table(tree: LiveTree, pid: int) -> list[Mount] | None:
    """As that process sees it. None if it cannot be read."""
    return parse.mountinfo(DeadlineTree(tree).read(f"proc/{pid}/mountinfo", whole=True))


def mount_at(tree: LiveTree, pid: int, path: str) -> Mount | None:
    """The topmost one, as that process sees it."""
    table = mount_table(tree, pid) or []
    return next((mount for mount in reversed(table) if mount.path == path), None)


def shows(tree: LiveTree, pid: int, path: str, device: str) -> bool:
    mount = mount_at(tree, pid, path)
    return mount is not None and mount.device == device
