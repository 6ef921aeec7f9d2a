"""The table of a node's checks. The sidecar, `capture --node` and a replay all work from it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from podthaw.api import node_health
from podthaw.api.disks import Filesystem
from podthaw.api.node_health import NodeFinding
from podthaw.api.stuck import NodeServices
from podthaw.explain.node_health.crowding import cpu_crowded
from podthaw.explain.node_health.daemons import daemon_findings
from podthaw.explain.node_health.disks import disks_filling
from podthaw.explain.node_health.kernel import KERNEL_TYPES, kernel_reports
from podthaw.explain.node_health.limits import file_handles, inotify, pids
from podthaw.explain.node_health.machine import clock_off, interfaces_down, rebooted
from podthaw.explain.node_health.memory import low_memory
from podthaw.explain.node_health.network import addresses, conntrack
from podthaw.reading import Unread
from podthaw.usage.crowding import Crowding
from podthaw.usage.daemons import DaemonFacts
from podthaw.usage.disks import DiskFacts
from podthaw.usage.kernel import ClockFacts, InterfaceFacts, KernelFacts, RebootFacts
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import AddressFacts, ConntrackFacts, Counted, InotifyFacts, MemoryFacts

FactsT = TypeVar("FactsT")


@dataclass(frozen=True)
class NodeCheck(Generic[FactsT]):
    name: str  # its reader has the same name in `bundle.node_readers`
    facts: type[FactsT]
    types: tuple[str, ...]  # the conditions that are unchecked without the facts
    # An Unread, whose `what` is a condition's type, says that this one could not be judged.
    analyze: Callable[[FactsT, NodeScene], Iterable[NodeFinding | Unread]]
    filesystems: Callable[[FactsT], list[Filesystem]] = lambda facts: []  # for the NodeUsage
    services: Callable[[FactsT], NodeServices | None] = lambda facts: None  # for every check's scene


CHECKS: list[NodeCheck[Any]] = [
    NodeCheck("crowding", Crowding, (node_health.CPU_CROWDED,), cpu_crowded),
    NodeCheck(
        "daemons",
        DaemonFacts,
        (node_health.KUBELET_UNHEALTHY, node_health.RUNTIME_UNHEALTHY),
        daemon_findings,
        services=lambda facts: facts.services,
    ),
    NodeCheck("kernel", KernelFacts, KERNEL_TYPES, kernel_reports),
    NodeCheck("interfaces", InterfaceFacts, (node_health.INTERFACE_DOWN,), interfaces_down),
    NodeCheck("clock", ClockFacts, (node_health.CLOCK_OFF,), clock_off),
    NodeCheck("reboot", RebootFacts, (node_health.REBOOTED,), rebooted),
    NodeCheck("memory", MemoryFacts, (node_health.LOW_MEMORY,), low_memory),
    NodeCheck("pids", Counted, (node_health.NEAR_PID_LIMIT,), pids),
    NodeCheck("file-handles", Counted, (node_health.NEAR_FILE_HANDLE_LIMIT,), file_handles),
    NodeCheck("inotify", InotifyFacts, (node_health.NEAR_INOTIFY_LIMIT,), inotify),
    NodeCheck("conntrack", ConntrackFacts, (node_health.NEAR_CONNTRACK_LIMIT,), conntrack),
    NodeCheck("addresses", AddressFacts, (node_health.POD_ADDRESSES_LEAKED,), addresses),
    NodeCheck(
        "disks",
        DiskFacts,
        (node_health.DISK_FILLING, node_health.INODES_FILLING),
        disks_filling,
        filesystems=lambda facts: facts.filesystems,
    ),
]
