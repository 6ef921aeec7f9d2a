"""Reads how full the table of tracked connections is, and whose connections fill it.

The sidecar has a network namespace of its own, so it reads the node's through PID 1. A pod's namespace can fill up too, as
with a mesh's proxy, and a few of those are read in turn. Kernels built without NF_CONNTRACK_PROCFS, such as Ubuntu's, have
none of the files, and the node's table is then read through netlink.
"""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from ipaddress import IPv6Address, ip_address
from itertools import islice, takewhile
from typing import NamedTuple

from podthaw.api.node_health import NEAR_CONNTRACK_LIMIT
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, find_pods
from podthaw.node.limits.conntrack_netlink import Connection, Counters, NetlinkTable
from podthaw.node.limits.holders import SCAN_SECONDS, RestedScan
from podthaw.node.totals import cgroup_pids
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.node_checks import NodeScene
from podthaw.usage.node_limits import ConntrackFacts, ConntrackTable, Flows, is_near

_SAMPLED_ENTRIES = 4000  # the table is in the order of a hash, so its start is a fair sample
_MAX_FLOWS = 3
_PODS_PER_READ = 2
_MAX_WATCHED_PODS = 4
_MAX_TRIED_PROCESSES = 8
_FULL_SHARE = 0.99
# /proc/net/nf_conntrack. The second half is the expected reply, whose source is the pod behind a Service.
#   ipv4 2 udp 17 29 src=10.244.0.5 dst=10.96.0.10 sport=40000 dport=53 [UNREPLIED] src=10.244.1.7 dst=10.244.0.5 sport=53 …
_ENTRY = re.compile(rb"\w+ +\d+ (\w+) .*?src=(\S+) dst=(\S+) (?:sport=\d+ dport=(\d+) )?.*?src=(\S+) ")
# /proc/net/fib_trie, without loopback:
#      |-- 10.244.0.5
#         /32 host LOCAL
_LOCAL_V4 = re.compile(rb"-- (?!127\.)([\d.]{7,15})\n +/32 host LOCAL")
# /proc/net/if_inet6, with the scope 00 for a global address:
#   fd000010024400000000000000000005 02 40 00 80     eth0
_LOCAL_V6 = re.compile(rb"(?m)^([0-9a-f]{32}) \w+ \w+ 00 ")


class _Earlier(NamedTuple):
    at: float
    counters: Counters
    was_near: bool


def parse_counters(data: bytes | None) -> Counters | None:
    """/proc/net/stat/nf_conntrack has a line for each CPU, in hex. `entries` is the same in all.

    entries  clashres found new invalid ignore delete chainlength insert insert_failed drop early_drop icmp_error …
    000001f4  00000000 00000000 00000000 00000002 00000000 00000000 00000000 00000000 00000000 0000001b 00000003 00000000 …
    """
    try:
        header, *rows = (line.split() for line in (data or b"").splitlines())
        columns = [header.index(name) for name in (b"drop", b"insert_failed", b"early_drop")]
        return Counters(int(rows[0][0], 16), *(sum(int(row[column], 16) for row in rows) for column in columns))
    except (ValueError, IndexError):
        return None


def _listed(tree: Tree, pid: int) -> Iterator[Connection]:
    """Not through `tree.lines`, which would put the whole table into a capture."""
    with suppress(OSError), open(f"{tree.prefix}proc/{pid}/net/nf_conntrack", "rb") as table:
        for found in filter(None, map(_ENTRY.match, table)):
            protocol, source, destination, port, replier = (parse.text(part or b"") for part in found.groups())
            yield Connection(protocol, source, destination, int(port or 0), replier)


def _short(address: str) -> str:
    """The kernel writes every digit of an IPv6 address, and Kubernetes does not."""
    return str(ip_address(address)) if ":" in address else address


def _destination(connection: Connection) -> str:
    host = _short(connection.destination)
    if connection.port:
        host = f"[{host}]:{connection.port}" if ":" in host else f"{host}:{connection.port}"
    return f"{host} ({connection.protocol.upper()})"


def _heaviest(connections: Iterable[Connection], by_sender: bool) -> list[Flows]:
    groups = defaultdict(list)
    for connection in connections:
        groups[connection.source if by_sender else connection.replier].append(connection)
    flows = []
    for address, group in sorted(groups.items(), key=lambda item: -len(item[1]))[:_MAX_FLOWS]:
        peers = Counter(_destination(one) if by_sender else _short(one.source) for one in group)
        flows.append(Flows(_short(address), len(group), *peers.most_common(1)[0]))
    return flows


def _first_in_own_network(tree: Tree, pids: Iterable[int]) -> int | None:
    """A pod on the host's network has no such process, and a runtime's helper in any pod is not one."""
    for pid in islice(pids, _MAX_TRIED_PROCESSES):
        with suppress(OSError):
            if os.readlink(f"{tree.prefix}proc/{pid}/ns/net") != os.readlink(f"{tree.prefix}proc/1/ns/net"):
                return pid
    return None


def _pod_networks(tree: Tree, layout: CgroupLayout) -> dict[str, int]:
    """A process in the namespace of each pod that has one."""
    cgroups = CgroupReader(tree, layout)
    return {
        uid: pid
        for uid, roots in find_pods(tree, layout).roots.items()
        if (pid := _first_in_own_network(tree, cgroup_pids(cgroups, roots[0].path, with_children=True)))
    }


def _name_pods(tree: Tree, layout: CgroupLayout, scene: NodeScene, flows: list[Flows]) -> None:
    """A capture has no pod objects, and an object's podIP is of one family. The pods' own routes tell the rest."""
    pods = {uid: pod for uid, pod in scene.pods.items() if not (pod.spec.host_network or pod.finished)}
    owners = {pod.status.pod_ip: uid for uid, pod in pods.items() if pod.status.pod_ip}
    families = {":" in address for address in owners}
    if any((":" in flow.address) not in families for flow in flows):
        for uid, pid in _pod_networks(tree, layout).items():
            v4 = _LOCAL_V4.findall(tree.glance(f"proc/{pid}/net/fib_trie") or b"")
            v6 = _LOCAL_V6.findall(tree.glance(f"proc/{pid}/net/if_inet6") or b"")
            for address in (*map(parse.text, v4), *(str(IPv6Address(int(digits, 16))) for digits in v6)):
                owners.setdefault(address, uid)
    for flow in flows:
        flow.pod_uid = owners.get(flow.address)


class ConntrackReader:
    seconds: float = 20

    def __init__(self) -> None:
        self._netlink: NetlinkTable | None = None
        self._earlier: dict[str | None, _Earlier] = {}  # by the pod, with None for the node
        self._samples: dict[str | None, RestedScan[tuple[int, list[Flows], list[Flows]]]] = {}
        self._waiting: list[str] = []
        self._limit = 0

    def read(
        self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False
    ) -> Reading[ConntrackFacts]:
        limit = parse.number(tree.read("proc/sys/net/netfilter/nf_conntrack_max"))
        if limit is None and not tree.is_dir("proc/sys/net"):
            return Unread("/proc/sys/net cannot be read")
        if not limit:  # the module is not loaded, or has no limit
            return ConntrackFacts()
        counters = None if self._netlink else parse_counters(tree.read("proc/1/net/stat/nf_conntrack", whole=True))
        if counters is None:
            try:
                self._netlink = self._netlink or NetlinkTable(f"{tree.prefix}proc/1/ns/net")
                counters = self._netlink.counters()
            except OSError as error:
                self._netlink = None
                return Unread("the node's count of tracked connections", error.strerror or str(error))
        namespaces: dict[str | None, tuple[int, Counters]] = {None: (1, counters)}
        if self._netlink is None:
            for uid, pid in (_pod_networks(tree, layout) if thorough else self._pods_due(tree, scene)).items():
                if own := parse_counters(tree.read(f"proc/{pid}/net/stat/nf_conntrack", whole=True)):
                    namespaces[uid] = pid, own
        earlier = self._earlier if limit <= self._limit else {}  # drops under a lower limit are over
        self._earlier, self._limit = {}, limit
        facts = ConntrackFacts(limit)
        for key, (pid, counted) in namespaces.items():
            table = self._judge(key, counted, earlier.get(key), limit, scene)
            if table and (table.confirmed or thorough):
                table.confirmed = True
                scan = self._samples.setdefault(key, RestedScan())
                sample = partial(self._sample, tree, layout, scene, pid)
                table.sampled, table.senders, table.receivers = scan.get(limit, scene.at, sample)
                facts.tables.append(table)
        self._samples = {table.pod_uid: self._samples[table.pod_uid] for table in facts.tables}
        return facts

    def _pods_due(self, tree: Tree, scene: NodeScene) -> dict[str, int]:
        """A process of each pod whose table is half full, and of the next few of the others."""
        self._waiting = self._waiting or list(scene.pods)
        watched = [uid for uid in self._earlier if uid][:_MAX_WATCHED_PODS]
        due = {}
        for uid in watched + [self._waiting.pop() for _ in self._waiting[:_PODS_PER_READ]]:
            frame = scene.frame_of(uid)
            if frame and frame.table and (pid := _first_in_own_network(tree, frame.table.processes)):
                due[uid] = pid
        return due

    def _judge(
        self, uid: str | None, now: Counters, earlier: _Earlier | None, limit: int, scene: NodeScene
    ) -> ConntrackTable | None:
        """None unless the table is nearly full."""
        table = ConntrackTable(now.entries, uid, overflowed=now.entries >= _FULL_SHARE * limit)
        near = is_near(now.entries, limit, NEAR_CONNTRACK_LIMIT in scene.raised and bool(earlier and earlier.was_near))
        if earlier:
            before = earlier.counters
            # A clash of two packets counts as a drop and as a failed insert. An early drop happens only in a full table.
            dropped = (now.dropped - before.dropped) - (now.failed_inserts - before.failed_inserts)
            table.overflowed |= now.evicted > before.evicted or (near and dropped > 0)
            table.dropped = max(0, dropped) if table.overflowed else 0
            table.seconds = scene.at - earlier.at
            table.confirmed = earlier.was_near or now.evicted > before.evicted
        near |= table.overflowed
        if uid is None or near or 2 * now.entries >= limit:
            self._earlier[uid] = _Earlier(scene.at, now, near)
        return table if near else None

    def _sample(
        self, tree: Tree, layout: CgroupLayout, scene: NodeScene, pid: int
    ) -> tuple[int, list[Flows], list[Flows]]:
        deadline = time.monotonic() + SCAN_SECONDS
        connections = self._netlink.connections() if self._netlink else _listed(tree, pid)
        sample = list(takewhile(lambda _: time.monotonic() < deadline, islice(connections, _SAMPLED_ENTRIES)))
        senders, receivers = _heaviest(sample, by_sender=True), _heaviest(sample, by_sender=False)
        _name_pods(tree, layout, scene, senders + receivers)
        return len(sample), senders, receivers
