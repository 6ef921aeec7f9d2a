"""Finds the pod addresses that the host-local plugin has reserved for sandboxes that are gone.

The plugin keeps a folder for each network, with a file for each address. The file holds the sandbox's ID and the interface:

    /var/lib/cni/networks/cbr0/10.244.1.17      5a5a…5a5a\\r\\neth0

Routinely the names are compared with the pods' addresses. The runtime is asked only about what that leaves. Podman and
nerdctl use the same plugin, so a network counts only if a pod has an address in it. An address is not leaked while a process
has the ID in its cgroup, whatever the runtime lists, or if its file holds something else than an ID.
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from podthaw.api.evidence import RuntimeReply
from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout
from podthaw.node.runtime import read_runtime
from podthaw.node.tree import LiveTree, Tree, node_root
from podthaw.reading import Reading, Unread
from podthaw.text import short_id
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import AddressFacts, AddressRange

_DATA_FOLDERS = ("var/lib/cni/networks", "run/cni-ipam-state")  # the default, and kind's
_CONFIG_FOLDERS = ("etc/cni/net.d", "var/lib/rancher/k3s/agent/etc/cni/net.d")
_SETTLED_SECONDS = 300  # the kubelet gives up on a new sandbox after 4 minutes
_RECHECK_SECONDS = 600
_MAX_FILES = 5000
_MAX_NETWORKS = 20
_ADDRESS = re.compile(r"[\d.]{7,15}|[0-9a-f]{0,4}:[0-9a-f:]{1,38}")
_ID = re.compile(rb"[0-9a-f]{64}")
# /run/flannel/subnet.env
#   FLANNEL_SUBNET=10.244.1.1/24
_FLANNEL_SUBNET = re.compile(rb"(?m)^FLANNEL_(?:IPV6_)?SUBNET=(\S+)")
_OTHER_IPAM = "only the host-local IPAM plugin is checked, and no pod here has an address from it"


class _Reservation(NamedTuple):
    address: str
    sandbox: str | None  # its short ID. None if the address was set aside in another way
    age_seconds: float


def _reservations(node: LiveTree, folder: str, addresses: frozenset[str]) -> Iterator[_Reservation]:
    for address in sorted(addresses):
        with suppress(OSError):
            age = time.time() - os.stat(f"{node.prefix}{folder}/{address}").st_mtime
            if (content := node.read(f"{folder}/{address}")) is not None:
                found = _ID.match(content)
                yield _Reservation(address, short_id(found[0].decode()) if found else None, age)


def _running_ids(tree: Tree) -> set[str]:
    cgroups = (tree.glance(f"proc/{pid}/cgroup") or b"" for pid in tree.pids())
    return {short_id(found.decode()) for cgroup in cgroups for found in _ID.findall(cgroup)}


def _configured_ranges(node: LiveTree, network: str) -> Iterator[dict[str, Any]]:
    """From the CNI configuration of that name:

    {"name": "lab", "plugins": [{"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.244.0.0/24"}]]}}]}
    """
    for folder in _CONFIG_FOLDERS:
        for name in sorted(node.first_names(folder, _MAX_NETWORKS)):
            with suppress(ValueError, TypeError, AttributeError):
                config = json.loads(node.read(f"{folder}/{name}", whole=True) or b"")
                for plugin in config.get("plugins", [config]) if config.get("name") == network else ():
                    if plugin.get("type") == "flannel":
                        subnets = _FLANNEL_SUBNET.findall(node.read("run/flannel/subnet.env") or b"")
                        yield from ({"subnet": parse.text(subnet)} for subnet in subnets)
                    ipam = plugin.get("ipam", {})
                    yield from (ipam, *(one for group in ipam.get("ranges", ()) for one in group))


def _add_size(found: AddressRange, node: LiveTree, reserved: list[str]) -> None:
    """It stays unknown unless the configured ranges hold every reserved address."""
    spans = {}
    for one in _configured_ranges(node, found.folder.rpartition("/")[2]):
        with suppress(ValueError, KeyError, TypeError, IndexError):  # such as Calico's "usePodCidr"
            subnet = ip_network(one["subnet"], strict=False)
            if (subnet.version == 6) == found.is_ipv6:
                first = int(ip_address(one.get("rangeStart") or subnet[1]))
                last = int(ip_address(one.get("rangeEnd") or subnet[-1 if found.is_ipv6 else -2]))
                gateway = int(ip_address(one.get("gateway") or subnet[1]))
                spans[first, last] = str(subnet), last - first + 1 - (first <= gateway <= last)
    with suppress(ValueError):
        if all(any(first <= int(ip_address(address)) <= last for first, last in spans) for address in reserved):
            found.subnet = ", ".join(dict.fromkeys(subnet for subnet, _ in spans.values()))[:200]
            found.size = min(sum(size for _, size in spans.values()), 1 << 62)


def _leaks(node: LiveTree, files: dict[str, list[_Reservation]], live: set[str], now: float) -> Iterator[AddressRange]:
    for folder, listed in files.items():
        for is_ipv6 in (False, True):
            family = [file for file in listed if (":" in file.address) == is_ipv6]
            leaked = [f for f in family if f.sandbox and f.sandbox not in live and f.age_seconds >= _SETTLED_SECONDS]
            if leaked:
                found = AddressRange(f"/{parse.path_text(folder)}", is_ipv6, len(family), len(leaked))
                found.examples = [file.address for file in leaked[:3]]
                found.before_boot = sum(file.age_seconds > now for file in leaked)
                _add_size(found, node, [file.address for file in family])
                yield found


class AddressReader:
    seconds: float = 60

    def __init__(self) -> None:
        self._listed: dict[str, frozenset[str]] = {}  # the addresses whose change calls for a closer look
        self._recheck_at = 0.0
        self._facts = AddressFacts()

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[AddressFacts]:
        node = LiveTree(node_root(tree.prefix))
        pods = [pod for pod in scene.pods.values() if not (pod.spec.host_network or pod.finished)]
        in_use = {pod.status.pod_ip for pod in pods if pod.status.pod_ip}
        networks = {}
        for parent in _DATA_FOLDERS:
            for name in node.first_names(parent, _MAX_NETWORKS):
                addresses = frozenset(filter(_ADDRESS.fullmatch, node.first_names(f"{parent}/{name}", _MAX_FILES)))
                if addresses & in_use or (thorough and addresses):
                    networks[f"{parent}/{name}"] = addresses
        if not networks:
            return Unread(_OTHER_IPAM)
        unexplained = {folder: addresses - in_use for folder, addresses in networks.items()}
        if not any(unexplained.values()):
            self._facts = AddressFacts()
        elif (networks if self._facts.ranges else unexplained) != self._listed or scene.at >= self._recheck_at:
            facts = self._look_closer(tree, node, networks, in_use, scene.at)
            if isinstance(facts, Unread):
                self._listed = {}
                return facts
            self._facts = facts
        self._listed = networks if self._facts.ranges else unexplained
        return self._facts

    def _look_closer(
        self, tree: Tree, node: LiveTree, networks: dict[str, frozenset[str]], in_use: set[str], now: float
    ) -> Reading[AddressFacts]:
        files = {folder: list(_reservations(node, folder, addresses)) for folder, addresses in networks.items()}
        every = [file for listed in files.values() for file in listed]
        # By ID, which covers a pod's second address.
        live = {file.sandbox for file in every if file.sandbox and file.address in in_use}
        doubtful = [file for file in every if file.sandbox and file.sandbox not in live]
        waits = [_SETTLED_SECONDS - file.age_seconds for file in doubtful if file.age_seconds < _SETTLED_SECONDS]
        self._recheck_at = now + min([_RECHECK_SECONDS, *waits])
        if len(waits) == len(doubtful):
            return AddressFacts()
        sample = read_runtime(node.prefix, [])
        if sample.runtime is None or sample.runtime.reply != RuntimeReply.ANSWERED or not sample.pods:
            return Unread("some addresses belong to no pod, and the runtime does not list its sandboxes")
        live |= {sandbox.id for pod in sample.pods.values() for sandbox in pod.sandboxes}
        ours = {folder: listed for folder, listed in files.items() if any(file.sandbox in live for file in listed)}
        if not ours:
            return Unread(_OTHER_IPAM)
        ranges = list(_leaks(node, ours, live, now))
        if any(found.is_notable for found in ranges):
            ranges = list(_leaks(node, ours, live | _running_ids(tree), now))
        return AddressFacts(ranges, sample.runtime.socket)
