"""The objects around a stuck pod, stripped as `podthaw.api.pods` strips pods, and what follows from them."""

from datetime import datetime

from msgspec import field

from podthaw.api.findings import Blocked, Quote
from podthaw.api.kinds import API_SERVICE, ATTACHMENT, CLAIM, CSI_NODE, NAMESPACES, STATEFUL_SET, VOLUME
from podthaw.api.pods import NfsSource, NodeConditions, Subject
from podthaw.api.record import Json, Record, from_json
from podthaw.api.stuck import DeletedClaim, NodeServices
from podthaw.masking import mask

READ_KINDS = {kind.name for kind in (API_SERVICE, ATTACHMENT, CLAIM, CSI_NODE, NAMESPACES, STATEFUL_SET, VOLUME)}


class ObjectMetadata(Record):
    name: str
    namespace: str | None = None
    finalizers: list[str] = []
    deletion_timestamp: datetime | None = None
    owner_references: list[Subject] = []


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
    drivers: list[Subject] | None = None
    replicas: int | None = None
    ordinals: Ordinals | None = None
    finalizers: list[str] = []
    service: Subject | None = None
    persistent_volume_reclaim_policy: str | None = None


class ApiObject(Record):
    metadata: ObjectMetadata
    api_version: str = ""
    kind: str = ""
    spec: ObjectSpec = field(default_factory=ObjectSpec)
    status: NodeConditions = field(default_factory=NodeConditions)

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None


def stripped(document: Json, kind: str) -> Json:
    """Of a kind whose shape is not known, only the metadata is read."""
    parts = ("apiVersion", "metadata", *(("spec", "status") if kind in READ_KINDS else ()))
    return {part: document[part] for part in parts if part in document} | {"kind": kind}


def object_of(document: Json, kind: str) -> ApiObject:
    return from_json(stripped(document, kind), ApiObject)


class CsiDriver(Record):
    volume: str  # as the kubelet names its folder
    name: str
    registered: bool | None = None  # with the pod's node
    pod: str | None = None  # its node plugin, as namespace/name


class DryRun(Record):
    """Of the request that would remove the pod's object: the last delete, or else the removal of its finalizers."""

    removes_finalizers: bool = False
    refusal: str | None = None  # by admission
    at: str | None = None

    def __post_init__(self) -> None:
        self.refusal = self.refusal and mask(self.refusal)


class ApiFacts(Record):
    """What the API says of one stuck pod, beyond its own object, its events and its node."""

    blocks: list[Blocked] = []
    drivers: list[CsiDriver] = []
    network_pods: list[str] = []  # the network plugins on its node, as namespace/name
    dry_run: DryRun | None = None
    quotes: list[Quote] = []  # from logs that were saved beside the objects
    unasked: list[str] = []
    servers: dict[str, str] = {}  # of its NFS volumes, by the name of each one's folder
    deleted_claims: list[DeletedClaim] = []
    node_services: NodeServices | None = None  # as its Node object suggests them, for when there is no evidence


class Blocker(Record):
    """One thing that holds a namespace or a claim."""

    kind: str
    name: str
    summary: str
    next_step: str
    namespace: str | None = None
    finalizers: list[str] = []
