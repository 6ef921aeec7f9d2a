"""Nodes, and the Leases by which they and the control plane show that they are alive."""

import re
from datetime import datetime
from typing import ClassVar

from msgspec import field

from podthaw.api.kinds import (
    LEASE,
    NODE,
    Kind,
)
from podthaw.api.record import Record
from podthaw.kube.objects import (
    ApiObject,
    ObjectCondition,
    ObjectMetadata,
    ObjectStatus,
)
from podthaw.kube.pod_spec import Quantities

CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"
ETCD_LABEL = "node-role.kubernetes.io/etcd"
MICROK8S_LABEL = "microk8s.io/cluster"
ZONE_LABEL = "topology.kubernetes.io/zone"
UNSCHEDULABLE_TAINT = "node.kubernetes.io/unschedulable"
NOT_READY_TAINT = "node.kubernetes.io/not-ready"
UNREACHABLE_TAINT = "node.kubernetes.io/unreachable"
SHUTDOWN_TAINT = "node.cloudprovider.kubernetes.io/shutdown"
UNINITIALIZED_TAINT = "node.cloudprovider.kubernetes.io/uninitialized"
# Cluster Autoscaler and Karpenter set these before they drain a node and remove it.
REMOVAL_TAINTS = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted", "karpenter.sh/disruption")
_PLATFORM_LABELS = (CONTROL_PLANE_LABEL, ETCD_LABEL, MICROK8S_LABEL)
# Conditions that tell of trouble when they are True. One whose name ends in Ready does so when it is not.
_NODE_TROUBLE = re.compile("Pressure|Unavailable|Deadlock|Read[Oo]nly|Unhealthy|Problem|Frequent|Corrupt")


class Taint(Record):
    key: str = ""
    value: str = ""
    effect: str = ""
    time_added: datetime | None = None


class NodeObjectSpec(Record):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Record):
    kubelet_version: str = ""
    os_image: str = ""
    architecture: str = ""
    operating_system: str = ""
    container_runtime_version: str = ""
    boot_id: str = ""


class NodeObjectStatus(ObjectStatus):
    node_info: NodeInfo | None = None
    allocatable: Quantities = {}


class Node(ApiObject):
    KIND: ClassVar[Kind] = NODE

    spec: NodeObjectSpec = field(default_factory=NodeObjectSpec)
    status: NodeObjectStatus = field(default_factory=NodeObjectStatus)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def ready_condition(self) -> ObjectCondition | None:
        return self.status.condition("Ready")

    def taint(self, key: str) -> Taint | None:
        return next((taint for taint in self.spec.taints if taint.key == key), None)

    @property
    def is_being_removed(self) -> bool:
        return self.terminating or any(taint.key in REMOVAL_TAINTS for taint in self.spec.taints)

    @property
    def has_heartbeat(self) -> bool:
        return any(condition.last_heartbeat_time for condition in self.status.conditions)

    @property
    def troubles(self) -> list[ObjectCondition]:
        return [condition for condition in self.status.conditions if _is_node_trouble(condition)]


def _is_node_trouble(condition: ObjectCondition) -> bool:
    if condition.type.endswith("Ready"):
        return condition.status != "True"
    return condition.status == "True" and _NODE_TROUBLE.search(condition.type) is not None


def node_by_name(name: str) -> Node:
    """Stands in for a node whose own evidence was saved without its object."""
    return Node(ObjectMetadata(name), NODE.api_version, NODE.name)


def bare_node(node: Node) -> Node:
    """For a recording, which people pass on: its conditions, and what tells which service runs the kubelet."""
    labels = {key: value for key, value in node.metadata.labels.items() if key in _PLATFORM_LABELS}
    metadata = ObjectMetadata(node.metadata.name, uid=node.metadata.uid, labels=labels)
    return Node(metadata, status=NodeObjectStatus(node.status.conditions, node.status.node_info))


class LeaseSpec(Record):
    renew_time: datetime | None = None


class Lease(ApiObject):
    KIND: ClassVar[Kind] = LEASE

    spec: LeaseSpec = field(default_factory=LeaseSpec)
