"""The readers of a node's checks, by the check's name."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from podthaw.node.clock import ClockReader
from podthaw.node.crowding import CrowdingReader
from podthaw.node.daemons import DaemonReader
from podthaw.node.discovery import CgroupLayout
from podthaw.node.disks import DiskReader
from podthaw.node.interfaces import InterfaceReader
from podthaw.node.kernel_reports import KernelReader
from podthaw.node.limits.addresses import AddressReader
from podthaw.node.limits.conntrack import ConntrackReader
from podthaw.node.limits.counters import FileHandleReader, PidReader
from podthaw.node.limits.inotify import InotifyReader
from podthaw.node.limits.memory import MemoryReader
from podthaw.node.reboot import RebootReader
from podthaw.node.tree import Tree
from podthaw.reading import Reading
from podthaw.usage.node_checks import NodeScene

FactsT = TypeVar("FactsT", covariant=True)


class NodeReader(Protocol[FactsT]):
    """It may remember its earlier reads, and it may block: the sidecar runs it apart from the sampler and the others."""

    seconds: float  # until the next read. A reader shortens this while something is wrong

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[FactsT]:
        """`thorough` is for a capture, which reads once: it makes the dear reads even with no sign of trouble."""


READERS: dict[str, Callable[[], NodeReader[Any]]] = {
    "crowding": CrowdingReader,
    "daemons": DaemonReader,
    "disks": DiskReader,
    "kernel": KernelReader,
    "interfaces": InterfaceReader,
    "clock": ClockReader,
    "reboot": RebootReader,
    "memory": MemoryReader,
    "pids": PidReader,
    "file-handles": FileHandleReader,
    "inotify": InotifyReader,
    "conntrack": ConntrackReader,
    "addresses": AddressReader,
}
