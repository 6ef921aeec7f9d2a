"""KillOrphans: as KillAndThaw, for processes whose pod is gone from the API."""

from contextlib import suppress

from podthaw.api.findings import Reply
from podthaw.kernel.tree import LiveTree
from podthaw.node import cri
from podthaw.node.root import node_root
from podthaw.node.runtime import ANSWER_SECONDS, read_runtime
from podthaw.rules.text import count
from podthaw_sidecar.remediation.executor import Impossible, Permit
from podthaw_sidecar.remediation.executors.kill_and_thaw import KillAndThaw


def _is_static(tree: LiveTree, permit: Permit) -> bool | None:
    """A manifest can give a static pod a UID that looks like any other's. Only its sandbox then tells what it is."""
    root = node_root(tree.prefix)
    runtime = permit.evidence.runtime or read_runtime(root, permit.evidence.daemons).runtime
    if runtime is None:
        return False
    if runtime.socket and runtime.reply == Reply.ANSWERED:
        with suppress(OSError):
            sources = cri.sandboxes_of(root + runtime.socket.lstrip("/"), ANSWER_SECONDS, permit.pod_uid).values()
            return any(source not in (None, "api") for source in sources)
    return None


class KillOrphans(KillAndThaw):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        if permit.pod is None and (static := _is_static(tree, permit)) is not False:
            raise Impossible(
                "The runtime knows it as a static pod, which needs no object."
                if static
                else "This sidecar never saw the pod, and the runtime cannot confirm that it is no static pod."
            )
        super().__init__(tree, permit)

    def plan(self) -> str:
        return (
            super().plan() if self._release.frozen_cgroups() else f"kill {count(len(self._release.pids()), 'process')}"
        )


EXECUTOR = KillOrphans
