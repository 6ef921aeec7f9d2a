"""The Bundle: all that was collected to answer one question.

Collectors fill a Bundle, from the API server, a node or a recording. Analyzers then read it and nothing else, so they
give the same answer in the operator, in the sidecar, in the command and for a recording that someone has mailed.

A read that failed stays in the Bundle as an `Unread`. Asking for what nobody has read yet raises `NotCollected`, on which
the engine has it collected and runs the analyzer again. Secrets are masked before they get here, by the records that
decode the text.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, cast

from msgspec import Struct

from podthaw.api.evidence import Blocked, Quote
from podthaw.api.kinds import NODE, POD, Kind
from podthaw.api.node_health import NodeFinding
from podthaw.api.record import Record, parse_time
from podthaw.api.stuck import DeletedClaim, Evidence, NodeServices, Phase, StuckPod
from podthaw.kube.nodes import Node
from podthaw.kube.objects import ApiObject, Event, ObjectCondition
from podthaw.kube.pods import Pod
from podthaw.kube.selectors import EVERYTHING, Selector
from podthaw.masking import mask
from podthaw.node.services import services_by_node_object
from podthaw.reading import Reading, Unread, unread_among, value_or

if TYPE_CHECKING:  # the operator has no use for these modules
    from podthaw.api.usage import NodeStatus, PodSnapshot, UsageStatus
    from podthaw.history.model import PodPast
    from podthaw.usage.frame import PodFrame

T = TypeVar("T")
ObjectT = TypeVar("ObjectT", bound=ApiObject | Pod)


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
    def of_node(cls, name: str) -> "Subject":
        return cls(NODE.name, name)

    @classmethod
    def of_object(cls, found: ApiObject | Pod) -> "Subject":
        if isinstance(found, Pod):
            return cls.of_pod(found)
        return cls(found.kind, found.metadata.name, found.metadata.namespace)


class Query(Struct, Generic[T], frozen=True):
    """One read of the API's objects, whose answer is a T. As a string, it completes "Could not read …"."""


class Get(Query[ApiObject | Pod | None], frozen=True):
    """The answer is None if the object does not exist."""

    kind: Kind
    name: str
    namespace: str | None = None

    def __str__(self) -> str:
        return f"the {self.kind.name} {self.name}"


class ListAll(Query[list[ApiObject | Pod]], frozen=True):
    kind: Kind
    namespace: str | None = None  # None for all
    selector: Selector = EVERYTHING
    node: str | None = None  # only for pods

    def __str__(self) -> str:
        return f"the {self.kind.plural} of {self.node or self.namespace or 'the cluster'}"


class ListEvents(Query[list[Event]], frozen=True):
    """Of one object, oldest first, and without podthaw's own. A UID rules out those of a predecessor of the same name."""

    subject: Subject

    def __str__(self) -> str:
        return f"the Events of {self.subject.namespace or 'the cluster'}"


class ListEventsWithReason(Query[list[Event]], frozen=True):
    """Oldest first. It finds the Events of objects that are gone, whose names nobody knows."""

    reason: str
    namespace: str | None  # None for all

    def __str__(self) -> str:
        return f"the Events of {self.namespace or 'the cluster'}"


class ReadLog(Query[list[Quote]], frozen=True):
    """The last lines of a container's log. Of a container that waits to be restarted, that is the run that ended."""

    namespace: str
    pod: str
    container: str
    previous: bool = False  # the run before the one that is running
    from_start: bool = False  # the first lines, where a program says what it listens on

    def __str__(self) -> str:
        return f"the logs in {self.namespace}"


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


class ListStuck(Query[list[StuckPod]], frozen=True):
    """The namespace's stuck pods, as podthaw has recorded them, or else as diagnosed from the API alone."""

    namespace: str | None

    def __str__(self) -> str:
        return f"the stuck pods of {self.namespace}"


class ListSnapshots(Query[list["PodSnapshot"]], frozen=True):
    """Those with one reason. Without podthaw, or the right to them, a question is still answered, from the API alone."""

    namespace: str | None  # None for all
    reason: str = "Ended"

    def __str__(self) -> str:
        return f"the PodSnapshots of {self.namespace or 'the cluster'}"


class GetNodeUsage(Query["NodeStatus | None"], frozen=True):
    """The answer is None if the node has no NodeUsage."""

    node: str

    def __str__(self) -> str:
        return f"the NodeUsage of {self.node}"


class ListNodeUsages(Query[dict[str, "NodeStatus"]], frozen=True):
    """By the node's name."""

    only_sick: bool = False  # those that their sidecars have labelled, which are few even in a large cluster

    def __str__(self) -> str:
        return "the NodeUsages"


class NotCollected(Exception):
    def __init__(self, query: Query[Any]) -> None:
        self.query = query


# Answers queries in their order. It gets many at once, so that it can merge requests or send them side by side.
Collector = Callable[[Sequence[Query[Any]]], Iterable[Reading[Any]]]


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
    device_drivers: dict[str, str | None] = {}  # its DRA drivers, each with its node plugin as namespace/name
    plugins_down: dict[str, str] = {}  # for each of the plugins named here whose pod does not run, its state in words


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
    since: float | None = None  # trouble that is over counts if it lasted beyond this time
    asked_about: Subject | None = None  # the object that the user named
    asked_nodes: frozenset[str] = frozenset()  # the nodes that the question is about, and not only leads to
    is_saved: bool = False  # then a list can hold only some of its kind, and the time can be an estimate
    now_may_lag: bool = False  # the files hold no heartbeat, so they can be much younger than their last timestamp
    looks_closer: bool = False  # all else is well in a small scope, so the logs of Ready pods are worth reading
    answers: dict[Query[Any], Any] = field(default_factory=dict)
    derived: dict[Hashable, Any] = field(default_factory=dict)  # see `derive`
    nodes: dict[str | None, Reading[NodeSummary]] = field(default_factory=dict)  # by name
    evidence_node: str | None = None  # the node that the evidence is from
    boot_time: float | None = None  # of the node that the frames are from; their times are seconds since then
    orphans: set[str] = field(default_factory=set)  # UIDs of pods whose processes have outlived their object

    # The rest is by the pod's UID.
    pods: dict[str, Pod] = field(default_factory=dict)
    events: dict[str, Reading[list[Event]]] = field(default_factory=dict)
    facts: dict[str, ApiFacts] = field(default_factory=dict)
    evidence: dict[str, Evidence] = field(default_factory=dict)  # only what is fresh
    stuck: dict[str, StuckPod] = field(default_factory=dict)  # those that are diagnosed already, and not resolved
    frames: dict[str, "PodFrame"] = field(default_factory=dict)  # as a sampler has just derived them
    usage: dict[str, "UsageStatus"] = field(default_factory=dict)  # as published
    snapshots: dict[str, list["PodSnapshot"]] = field(default_factory=dict)
    pasts: dict[str, "PodPast"] = field(default_factory=dict)

    def answer(self, query: Query[T]) -> Reading[T]:
        if query not in self.answers:
            raise NotCollected(query)
        reading: Reading[T] = self.answers[query]
        return reading

    def get(self, record: type[ObjectT], name: str, namespace: str | None = None) -> Reading[ObjectT | None]:
        """None if the object does not exist."""
        return cast("Reading[ObjectT | None]", self.answer(Get(record.KIND, name, namespace)))

    def find(self, record: type[ObjectT], name: str | None, namespace: str | None = None) -> ObjectT | None:
        """For an object that only adds detail, so that one that could not be read is the same as none."""
        found = self.get(record, name, namespace) if name else None
        return None if isinstance(found, Unread) else found

    def all(
        self,
        record: type[ObjectT],
        namespace: str | None = None,
        selector: Selector = EVERYTHING,
        node: str | None = None,
    ) -> Reading[list[ObjectT]]:
        return cast("Reading[list[ObjectT]]", self.answer(ListAll(record.KIND, namespace, selector, node)))

    def events_of(self, found: ApiObject | Pod) -> Reading[list[Event]]:
        """Oldest first."""
        metadata = found.metadata
        uid = None if isinstance(found, Node) else metadata.uid  # the kubelet gives the node's name as its UID
        if isinstance(found, Pod) and found.mirror:  # the kubelet gives the config hash, and others the mirror's UID
            events = self.answer(ListEvents(Subject(found.KIND.name, metadata.name, metadata.namespace)))
            own = (None, uid, found.cgroup_uid)
            return events if isinstance(events, Unread) else [one for one in events if one.involved_object.uid in own]
        return self.answer(ListEvents(Subject(found.KIND.name, metadata.name, metadata.namespace, uid)))

    def events_with(self, found: ApiObject | Pod, *reasons: str) -> list[Event]:
        """Newest first. Empty if they could not be read, which the answer then lists."""
        return [event for event in reversed(value_or(self.events_of(found), [])) if event.reason in reasons]

    def is_stale(self, status: "NodeStatus") -> bool:
        """Whether the node's sidecar has missed a heartbeat."""
        return status.valid_until is not None and self.now is not None and parse_time(status.valid_until) < self.now

    def node_status(self, node: str) -> "Reading[NodeStatus]":
        """The status of the node's NodeUsage. One that is missing or stale is Unread, and never a well node."""
        status = self.answer(query := GetNodeUsage(node))
        if isinstance(status, Unread):
            return status
        if status is None or not (status.sampled_at or status.sidecar or self.is_saved):
            return Unread(str(query), "no sidecar has reported from there")
        if self.is_stale(status):
            return Unread(str(query), f"its sidecar's next report was due by {status.valid_until}")
        return status

    def node_findings(self, node: str) -> Reading[list[NodeFinding]]:
        """What is wrong with the node now, by its own evidence. It takes the query GetNodeUsage."""
        status = self.node_status(node)
        return status if isinstance(status, Unread) else [one for one in status.findings if one.ended_at is None]

    def derive(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes once what many analyzers need from the same answers, such as the pods of each claim."""
        if key not in self.derived:
            self.derived[key] = compute()
        value: T = self.derived[key]
        return value

    def seconds_since(self, moment: datetime | None) -> float | None:
        """None if either time is unknown."""
        return None if moment is None or self.now is None else self.now - moment.timestamp()

    def has_lasted(self, since: datetime | None, seconds: float) -> bool:
        """True if either time is unknown, since less evidence must not make trouble look harmless."""
        elapsed = self.seconds_since(since)
        return elapsed is None or elapsed >= seconds

    def is_after_since(self, moment: datetime | None) -> bool:
        """False without --since, or if the time is unknown."""
        return moment is not None and self.since is not None and moment.timestamp() >= self.since

    def is_recent(self, moment: datetime | None, seconds: float) -> bool:
        """Whether something that is over still counts: it is that recent, or later than --since, or has no time."""
        if self.is_after_since(moment):
            return True
        elapsed = self.seconds_since(moment)
        return elapsed is None or elapsed < seconds

    @property
    def unread(self) -> list[str]:
        """The queries that failed, in words."""
        return unread_among(self.answers.values())

    def add_stuck(self, records: Iterable[StuckPod]) -> None:
        self.stuck |= {record.spec.pod_uid: record for record in records if record.status.phase != Phase.RESOLVED}

    def store(self, query: Query[T], reading: Reading[T]) -> None:
        self.answers[query] = reading
        found: list[Any] = reading if isinstance(reading, list) else [reading]
        if isinstance(query, Get | ListAll) and query.kind == POD:
            self.pods |= {pod.metadata.uid: pod for pod in found if isinstance(pod, Pod)}
        elif isinstance(query, ListStuck):
            self.add_stuck(record for record in found if isinstance(record, StuckPod))

    def collect_all(self, collect: Collector, queries: Sequence[Query[Any]]) -> None:
        missing = [query for query in queries if query not in self.answers]
        for query, reading in zip(missing, collect(missing), strict=True):
            self.store(query, reading)

    def collect(self, reader: ObjectReader, query: Query[T]) -> Reading[T]:
        """Reads at most once."""
        if query not in self.answers:
            self.store(query, reader.read(query))
        return self.answer(query)

    def collect_pod(self, reader: PodReader, pod: Pod) -> None:
        """Adds the pod with its node, its Events and the objects around it."""
        uid, node = pod.metadata.uid, pod.spec.node_name
        self.pods[uid] = pod
        if node not in self.nodes:
            self.nodes[node] = reader.node(node)
        self.events[uid] = events = reader.events(pod)
        self.facts[uid] = reader.facts(pod, [] if isinstance(events, Unread) else events)
