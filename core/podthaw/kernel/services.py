"""Reads how the node runs its kubelet and its runtime, from PID 1's name and the daemons' cgroups."""

import re
from collections.abc import Sequence

from podthaw.api.stuck import DaemonUnit, NodeServices
from podthaw.kernel.scan import Daemon
from podthaw.kernel.tasks import read_status, unit_in
from podthaw.kernel.tree import Tree
from podthaw.rules.services import BOTTLEROCKET_UNIT, DISTRIBUTION_UNIT, Manager

# 0::/podruntime/kubelet, or from a cgroup namespace 0::/../../../../podruntime/runtime
_TALOS_CGROUP = re.compile(rb"(?m):(?:/\.\.)*/podruntime/(?:kubelet|runtime)$")


def _manager(tree: Tree, cgroups: list[bytes], units: list[DaemonUnit]) -> Manager:
    if any(daemon.unit == BOTTLEROCKET_UNIT for daemon in units):
        return Manager.BOTTLEROCKET
    init = read_status(tree, 1, 1)
    if init and init.command == "systemd":
        return Manager.SYSTEMD
    if any(map(_TALOS_CGROUP.search, cgroups)):
        return Manager.TALOS
    return Manager.OTHER if init else Manager.SYSTEMD  # older recordings lack PID 1


def read_services(tree: Tree, daemons: Sequence[Daemon], service_cgroups: Sequence[str]) -> NodeServices:
    """`service_cgroups` name a distribution whose process has died, since its shims keep its cgroup."""
    cgroups = [tree.read(f"proc/{daemon.pid}/cgroup") or b"" for daemon in daemons]
    units = [DaemonUnit(daemon.command, unit_in(cgroup)) for daemon, cgroup in zip(daemons, cgroups, strict=True)]
    names = [entry.unit for daemon, entry in zip(daemons, units, strict=True) if daemon.is_kubelet and entry.unit]
    if not names:
        names = [entry.unit for entry in units if entry.unit] + [path.rpartition("/")[2] for path in service_cgroups]
    return NodeServices(_manager(tree, cgroups, units), units, next(filter(DISTRIBUTION_UNIT.fullmatch, names), None))
