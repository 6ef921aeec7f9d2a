"""Which nodes a visit can help with, by what the API says of them."""

from collections.abc import Sequence

from podthaw.api.kinds import NODE, can_run_a_sidecar
from podthaw.api.usage import NodeStatus
from podthaw.bundle.model import Get, GetNodeUsage, ListNodeUsages
from podthaw.kube.nodes import Node
from podthaw.reading import value_or
from podthaw_cli.backends.base import Backend
from podthaw_cli.freshness import is_stale

_MAX_READ_ONE_BY_ONE = 5


def why_no_visit(backend: Backend, name: str) -> str | None:
    """None if a pod may start there. That includes a Node that the user may not read."""
    [node] = backend.collect([Get(NODE, name)])
    if node is None:
        return "it no longer exists"
    if not isinstance(node, Node):
        return None
    if not can_run_a_sidecar(node.metadata.labels):
        return "only a Linux machine can be visited"
    return None if node.ready else "it is not Ready, so no pod starts there"


def nodes_with_a_sidecar(backend: Backend, names: Sequence[str]) -> set[str]:
    """Those of them whose sidecar has reported in time."""
    statuses: dict[str, object]
    if len(names) > _MAX_READ_ONE_BY_ONE:
        statuses = value_or(backend.collect([ListNodeUsages()])[0], {})
    else:
        statuses = dict(zip(names, backend.collect(list(map(GetNodeUsage, names))), strict=True))
    return {
        name
        for name in names
        if isinstance(status := statuses.get(name), NodeStatus)
        and (status.sampled_at or status.sidecar)
        and not is_stale(status, backend.now())
    }
