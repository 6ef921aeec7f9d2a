"""Events, Nodes and the other objects around a pod, stripped as `podthaw.kube.pods` strips pods."""

import re
from datetime import datetime

from msgspec import field

from podthaw.api.kinds import API_SERVICE, ATTACHMENT, CLAIM, CSI_NODE, NAMESPACES, STATEFUL_SET, VOLUME
from podthaw.api.record import Json, Record, from_json
from podthaw.kube.pods import NfsSource
from podthaw.masking import mask

# The kinds whose spec fits `ObjectSpec`.
READ_KINDS = {kind.name for kind in (API_SERVICE, ATTACHMENT, CLAIM, CSI_NODE, NAMESPACES, STATEFUL_SET, VOLUME)}
# Conditions that tell of trouble when they are True. One whose name ends in Ready does so when it is not.
_NODE_TROUBLE = re.compile("Pressure|Unavailable|Deadlock|Read[Oo]nly|Unhealthy|Problem|Frequent|Corrupt")


class ObjectReference(Record):
    uid: str | None = None
    name: str | None = None
    namespace: str | None = None


class InvolvedObject(ObjectReference):
    kind: str | None = None
    field_path: str | None = None  # such as spec.containers{app}


class Event(Record):
    involved_object: InvolvedObject = field(default_factory=InvolvedObject)
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None
    first_timestamp: datetime | None = None
    type: str | None = None  # Normal or Warning
    count: int | None = None

    def __post_init__(self) -> None:
        self.reason = mask(self.reason)
        self.message = mask(self.message)

    @property
    def last_seen(self) -> float:
        """For sorting. An Event with no time comes first."""
        return self.last_timestamp.timestamp() if self.last_timestamp else 0


def in_core_terms(event: Json) -> Json:
    """An Event of events.k8s.io has other names for the same fields, and a series keeps its time and count elsewhere."""

    def first_of(*names: str) -> object:
        return next(filter(None, map(event.get, names)), None)

    series = event["series"] if isinstance(event.get("series"), dict) else {}
    last_time = first_of("lastTimestamp", "deprecatedLastTimestamp", "eventTime", "firstTimestamp")
    return {
        "involvedObject": first_of("involvedObject", "regarding") or {},
        "reason": event.get("reason") or "",
        "message": first_of("message", "note") or "",
        "lastTimestamp": series.get("lastObservedTime") or last_time,
        "firstTimestamp": first_of("firstTimestamp", "deprecatedFirstTimestamp", "eventTime"),
        "type": event.get("type"),
        "count": series.get("count") or first_of("count", "deprecatedCount"),
    }


class ObjectCondition(Record):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None

    def __post_init__(self) -> None:
        self.reason = mask(self.reason)
        self.message = mask(self.message)


class NodeInfo(Record):
    kubelet_version: str = ""
    os_image: str = ""


class ObjectStatus(Record):
    conditions: list[ObjectCondition] = []
    node_info: NodeInfo | None = None


class NodeLabels(Record):
    """The few that tell which service runs the kubelet."""

    control_plane: str | None = field(default=None, name="node-role.kubernetes.io/control-plane")
    etcd: str | None = field(default=None, name="node-role.kubernetes.io/etcd")
    microk8s: str | None = field(default=None, name="microk8s.io/cluster")


class NodeMetadata(ObjectReference):
    labels: NodeLabels | None = None


class Node(Record):
    metadata: NodeMetadata = field(default_factory=NodeMetadata)
    status: ObjectStatus = field(default_factory=ObjectStatus)

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)

    @property
    def troubles(self) -> list[ObjectCondition]:
        return [condition for condition in self.status.conditions if _is_node_trouble(condition)]


def _is_node_trouble(condition: ObjectCondition) -> bool:
    if condition.type.endswith("Ready"):
        return condition.status != "True"
    return condition.status == "True" and _NODE_TROUBLE.search(condition.type) is not None


class ObjectMetadata(Record):
    name: str
    namespace: str | None = None
    finalizers: list[str] = []
    deletion_timestamp: datetime | None = None
    owner_references: list[ObjectReference] = []


class CsiVolume(Record):
    driver: str = ""
    volume_handle: str = ""


class Ordinals(Record):
    start: int = 0


class ObjectSpec(Record):
    """The fields of all of READ_KINDS together."""

    volume_name: str | None = None
    access_modes: list[str] = []
    csi: CsiVolume | None = None
    nfs: NfsSource | None = None
    drivers: list[ObjectReference] | None = None
    replicas: int | None = None
    ordinals: Ordinals | None = None
    finalizers: list[str] = []
    service: ObjectReference | None = None
    persistent_volume_reclaim_policy: str | None = None


class ApiObject(Record):
    metadata: ObjectMetadata
    api_version: str = ""
    kind: str = ""
    spec: ObjectSpec = field(default_factory=ObjectSpec)
    status: ObjectStatus = field(default_factory=ObjectStatus)

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None


def stripped(document: Json, kind: str) -> Json:
    """Of a kind whose shape is not known, only the metadata is read."""
    parts = ["apiVersion", "metadata"]
    if kind in READ_KINDS:
        parts += ["spec", "status"]
    return {part: document[part] for part in parts if part in document} | {"kind": kind}


def object_of(document: Json, kind: str) -> ApiObject:
    return from_json(stripped(document, kind), ApiObject)
