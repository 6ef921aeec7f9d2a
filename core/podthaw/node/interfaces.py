"""The reader of the check of the node's network interfaces.

It watches loopback, and each physical interface that it has seen up and in use. A spare port with no cable is no fault, and
virtual interfaces come and go with pods. The node's own sysfs is read, since the sidecar's shows only its own interfaces.
"""

from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout
from podthaw.node.tree import Tree, node_root
from podthaw.reading import Reading, Unread
from podthaw.usage.kernel import DownInterface, InterfaceFacts
from podthaw.usage.node_checks import NodeScene

_LIST_SECONDS = 600
_DOWN = (b"down\n", b"lowerlayerdown\n")
_IFF_UP = 1


class InterfaceReader:
    seconds = 30.0

    def __init__(self) -> None:
        self._sys = ""
        self._watched: set[str] = set()
        self._listed_at = float("-inf")
        self._down_since: dict[str, float] = {}

    def read(
        self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False
    ) -> Reading[InterfaceFacts]:
        if scene.at - self._listed_at >= _LIST_SECONDS:
            self._sys = node_root(tree.prefix).removeprefix(tree.prefix) + "sys"
            names = tree.names(f"{self._sys}/class/net")
            if not names:
                return Unread("the node's network interfaces cannot be listed")
            self._watched = self._in_use(tree, names) | (self._down_since.keys() & names)
            self._listed_at = scene.at
        down = [name for name in sorted(self._watched) if self._is_down(tree, name)]
        self._down_since = {name: self._down_since.get(name, scene.at) for name in down}
        return InterfaceFacts([self._describe(tree, name) for name in down])

    def _is_down(self, tree: Tree, name: str) -> bool:
        return tree.read(f"{self._sys}/class/net/{name}/operstate") in _DOWN

    def _in_use(self, tree: Tree, names: list[str]) -> set[str]:
        """Those with a route, or with a bond, bridge or VLAN on top. A line of /proc/net/route begins with its interface."""
        physical = set(names) - set(tree.names(f"{self._sys}/devices/virtual/net"))
        routed = (
            {parse.text(line.partition(b"\t")[0]) for line in tree.lines("proc/1/net/route")} if physical else set()
        )
        used = {"lo"}
        for name in physical:
            entries = tree.names(f"{self._sys}/class/net/{name}")
            has_upper = any(entry.startswith("upper_") for entry in entries)
            if (name in routed or has_upper) and not self._is_down(tree, name):
                used.add(name)
        return used

    def _describe(self, tree: Tree, name: str) -> DownInterface:
        folder = f"{self._sys}/class/net/{name}"
        flags = tree.read(f"{folder}/flags")  # such as 0x1003
        interface = DownInterface(name, self._down_since[name], bool(flags and not int(flags, 16) & _IFF_UP))
        entries = tree.names(folder)
        uppers = [entry.removeprefix("upper_") for entry in entries if entry.startswith("upper_")]
        if "bonding_slave" in entries and uppers:
            interface.bond = uppers[0]
            interface.is_bond_up = not self._is_down(tree, uppers[0])
        return interface
