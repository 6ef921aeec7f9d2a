"""`podthaw top nodes`: a table of whole nodes, with their services and the kernel."""

from collections.abc import Callable
from typing import Any

from podthaw.api.kinds import NODE, NODE_USAGE
from podthaw.api.usage import NodeStatus, NodeUsage
from podthaw.errors import NotFound, UnusableInput
from podthaw_cli.backends import NO_USAGE
from podthaw_cli.backends.base import Backend
from podthaw_cli.render.node_health import node_flags
from podthaw_cli.render.output import Row, cores, print_items, print_table, share, size
from podthaw_cli.render.tables import freshness
from podthaw_cli.scope import Scope


def _millicores(status: NodeStatus) -> int | None:
    return status.cpu.millicores if status.cpu else None


NODE_SORT_KEYS: dict[str, Callable[[NodeStatus], Any]] = {
    "cpu": lambda status: -(_millicores(status) or 0),
    "memory": lambda status: -(status.memory_working_set_bytes or 0),
    "name": lambda status: 0,
}


def _row(node: NodeUsage, now: float | None) -> Row:
    status = node.status
    cpu, memory = _millicores(status), status.memory_working_set_bytes
    figures = cores(cpu), share(cpu, 1000 * (status.cpus or 0)), size(memory), share(memory, status.memory_total_bytes)
    return node.metadata.name, freshness(status, now), *figures, status.pods, node_flags(status)


def node_usages(backend: Backend, scope: Scope) -> list[NodeUsage]:
    """At least one."""
    if nodes := backend.nodes():
        return nodes
    if backend.is_saved and backend.now() is None and backend.names(NODE, None, scope.node):
        raise UnusableInput(NO_USAGE)
    which = f"the node {scope.node}" if scope.node else "any node"
    why = "" if backend.is_saved else ": no sidecar reports, or you may not read NodeUsages"
    raise NotFound(f"there are no figures of {which} {backend.where}{why}")


def print_nodes(nodes: list[NodeUsage], output: str | None, sort_by: str, now: float | None) -> None:
    nodes = sorted(nodes, key=lambda node: (NODE_SORT_KEYS[sort_by](node.status), node.metadata.name))
    if output in ("json", "yaml"):
        print_items(NODE_USAGE, nodes, output)
    else:
        header = ("NODE", "AGE", "CPU", "CPU/ALL", "MEMORY", "MEM/ALL", "PODS", "FLAG")
        print_table(header, [_row(node, now) for node in nodes])
