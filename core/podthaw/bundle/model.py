"""The Bundle: all that was collected to answer one question.

Collectors fill a Bundle, from the API server, a node or a recording. Analyzers then read it and nothing else, so they
give the same answer in the operator, in the sidecar, in the command and for a recording that someone has mailed.

A read that failed stays in the Bundle as an `Unread`, and so does whatever nobody asked for. Secrets are masked before
they get here, by the records that decode the text.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from podthaw.api.evidence import Blocked, Quote
from podthaw.api.kinds import POD, Kind
from podthaw.api.record import Record
from podthaw.api.stuck import DeletedClaim, Diagnosis, Evidence, NodeServices
from podthaw.kube.objects import ApiObject, Event, Node, ObjectCondition
from podthaw.kube.pods import Pod
from podthaw.masking import mask
from podthaw.node.services import services_by_node_object
from podthaw.reading import Reading, Unread, unread_among

if TYPE_CHECKING:  # the operator has no use for these modules
    from podthaw.api.usage import PodSnapshot, UsageStatus
    from podthaw.history.model import PodPast
    from podthaw.usage.frame import PodFrame

T = TypeVar("T")


class Subject(NamedTuple):
    """The object that a question or a finding is about."""

    kind: str
    name: str
    namespace: str | None = None
    uid: str | None = None  # only for a pod

    @classmethod
    def of_pod(cls, pod: Pod) -> "Subject":
        return cls(POD.name, pod.metadata.name, pod.metadata.namespace, pod.metadata.uid)

    @classmethod
    def of_object(cls, found: ApiObject) -> "Subject":
        return cls(found.kind, found.metadata.name, found.metadata.namespace)


class Query(Struct, Generic[T], frozen=True):
    """One read of the API's objects, whose answer is a T. As a string, it completes "Could not read …"."""


class Get(Query[ApiObject | None], frozen=True):
    """The answer is None if the object does not exist."""

    kind: Kind
    name: str
    namespace: str | None = None

    def __str__(self) -> str:
        return f"the {self.kind.name} {self.name}"


class ListAll(Query[list[ApiObject]], frozen=True):
    kind: Kind
    namespace: str | None = None  # None for all

    def __str__(self) -> str:
        return f"the {self.kind.plural} of {self.namespace or 'the cluster'}"


class ListPods(Query[list[Pod]], frozen=True):
    namespace: str

    def __str__(self) -> str:
        return f"the pods of {self.namespace}"


class ListPlugins(Query[list[Pod]], frozen=True):
    """The node's DaemonSet pods that mount the folder of a CSI or network plugin."""

    node: str

    def __str__(self) -> str:
        return f"the pods on {self.node}"


class ListRemaining(Query[list[ApiObject]], frozen=True):
    """The metadata of some objects of a resource that only discovery knows, such as a custom one."""

    resource: str
    group: str
    namespace: str

    def __str__(self) -> str:
        return f"the {self.resource} of {self.namespace}"


class NodeState(Enum):
    READY = "Ready"
    NOT_READY = "NotReady"
    GONE = "Gone"
    UNKNOWN = "Unknown"


class NodeSummary(NamedTuple):
    state: NodeState = NodeState.UNKNOWN
    troubles: list[ObjectCondition] = []
    services: NodeServices | None = None  # as the Node object suggests them

    @classmethod
    def of(cls, node: Node) -> "NodeSummary":
        state = NodeState.READY if node.ready else NodeState.NOT_READY
        return cls(state, node.troubles, services_by_node_object(node))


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
    """What the API says of one stuck pod, beyond its own object, its Events and its node. Recordings store it."""

    blocks: list[Blocked] = []
    drivers: list[CsiDriver] = []
    network_pods: list[str] = []  # the network plugins on its node, as namespace/name
    dry_run: DryRun | None = None
    quotes: list[Quote] = []  # from logs that were saved beside the objects
    unasked: list[str] = []
    servers: dict[str, str] = {}  # of its NFS volumes, by the name of each one's folder
    deleted_claims: list[DeletedClaim] = []


class ObjectReader(Protocol):
    """The API server, or saved files."""

    def read(self, query: Query[T]) -> Reading[T]: ...


class PodReader(Protocol):
    """Reads what surrounds one pod."""

    def node(self, name: str | None) -> Reading[NodeSummary]: ...

    def events(self, pod: Pod) -> Reading[list[Event]]: ...

    def facts(self, pod: Pod, events: list[Event]) -> ApiFacts: ...


@dataclass
class Bundle:
    now: float | None = None  # by the API server's clock, or the recording's
    answers: dict[Query[Any], Any] = field(default_factory=dict)
    nodes: dict[str | None, Reading[NodeSummary]] = field(default_factory=dict)  # by name
    evidence_node: str | None = None  # the node that the evidence is from
    boot_time: float | None = None  # of the node that the frames are from; their times are seconds since then
    orphans: set[str] = field(default_factory=set)  # UIDs of pods whose processes have outlived their object

    # The rest is by the pod's UID.
    pods: dict[str, Pod] = field(default_factory=dict)
    events: dict[str, Reading[list[Event]]] = field(default_factory=dict)
    facts: dict[str, ApiFacts] = field(default_factory=dict)
    evidence: dict[str, Evidence] = field(default_factory=dict)  # only what is fresh
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)  # those that are on record already
    frames: dict[str, "PodFrame"] = field(default_factory=dict)  # as a sampler has just derived them
    usage: dict[str, "UsageStatus"] = field(default_factory=dict)  # as published
    snapshots: dict[str, list["PodSnapshot"]] = field(default_factory=dict)
    pasts: dict[str, "PodPast"] = field(default_factory=dict)

    def answer(self, query: Query[T]) -> Reading[T]:
        if query not in self.answers:
            return Unread(str(query), "it was not collected")
        reading: Reading[T] = self.answers[query]
        return reading

    @property
    def unread(self) -> list[str]:
        """The queries that failed, in words."""
        return unread_among(self.answers.values())

    def collect(self, reader: ObjectReader, query: Query[T]) -> Reading[T]:
        """Reads at most once."""
        if query not in self.answers:
            self.answers[query] = reading = reader.read(query)
            if isinstance(query, ListPods) and isinstance(reading, list):
                self.pods |= {pod.metadata.uid: pod for pod in reading}
        return self.answer(query)

    def collect_pod(self, reader: PodReader, pod: Pod) -> None:
        """Adds the pod with its node, its Events and the objects around it."""
        uid, node = pod.metadata.uid, pod.spec.node_name
        self.pods[uid] = pod
        if node not in self.nodes:
            self.nodes[node] = reader.node(node)
        self.events[uid] = events = reader.events(pod)
        self.facts[uid] = reader.facts(pod, [] if isinstance(events, Unread) else events)
