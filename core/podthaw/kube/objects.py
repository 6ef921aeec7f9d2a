"""Events, and what the records of all other kinds of object share. `podthaw.kube.records` lists those."""

import re
from datetime import datetime
from typing import ClassVar

from msgspec import field

from podthaw.api.kinds import Kind
from podthaw.api.record import Json, Record
from podthaw.kube.pod_spec import MAX_VALUE_LENGTH
from podthaw.kube.pods import Owner
from podthaw.masking import MASK, clip_before_masking, mask

# Kubernetes' own annotations are kept, but for two that can hold a whole object or a command line.
_OWN_ANNOTATION = re.compile(r"(?:[^/]*\.)?kubernetes\.io/(?!last-applied-configuration|change-cause)")
# These quote a probe's or a hook's URL, in whose query a secret can have any name:
# Readiness probe failed: Get "http://10.244.0.31:8080/healthz?k=hunter2": context deadline exceeded
_QUOTE_A_URL = ("Unhealthy", "ProbeWarning", "FailedPostStartHook", "FailedPreStopHook")
_QUERY = re.compile(r'(?<=\?)[\w%.-]{1,100}=[^\s")\\]*')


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
    reporting_component: str | None = None  # such as kubelet or default-scheduler
    reporting_instance: str | None = None  # for a kubelet or a sidecar, its node

    def __post_init__(self) -> None:
        self.reason = mask(self.reason)
        self.message = mask(_QUERY.sub(MASK, self.message) if self.reason in _QUOTE_A_URL else self.message)

    @property
    def container(self) -> str | None:
        """The name of the container that the Event is about."""
        return (self.involved_object.field_path or "").partition("{")[2].removesuffix("}") or None

    @property
    def last_seen(self) -> float:
        """For sorting. An Event with no time comes first."""
        return self.last_timestamp.timestamp() if self.last_timestamp else 0


def in_core_terms(event: Json) -> Json:
    """An Event of events.k8s.io has other names for the same fields, and a series keeps its time and count elsewhere."""

    def first_of(*names: str) -> object:
        return next(filter(None, map(event.get, names)), None)

    series = event["series"] if isinstance(event.get("series"), dict) else {}
    source = first_of("source", "deprecatedSource")
    source = source if isinstance(source, dict) else {}
    last_time = first_of("lastTimestamp", "deprecatedLastTimestamp", "eventTime", "firstTimestamp")
    return {
        "involvedObject": first_of("involvedObject", "regarding") or {},
        "reason": event.get("reason") or "",
        "message": first_of("message", "note") or "",
        "lastTimestamp": series.get("lastObservedTime") or last_time,
        "firstTimestamp": first_of("firstTimestamp", "deprecatedFirstTimestamp", "eventTime"),
        "type": event.get("type"),
        "count": series.get("count") or first_of("count", "deprecatedCount"),
        "reportingComponent": first_of("reportingComponent", "reportingController") or source.get("component"),
        "reportingInstance": source.get("host") or first_of("reportingInstance"),
    }


class ObjectCondition(Record):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    last_update_time: datetime | None = None
    last_heartbeat_time: datetime | None = None

    def __post_init__(self) -> None:
        self.reason = mask(self.reason)
        self.message = mask(self.message)


class ObjectStatus(Record):
    conditions: list[ObjectCondition] = []

    def condition(self, name: str) -> ObjectCondition | None:
        return next((condition for condition in self.conditions if condition.type == name), None)


class ObjectMetadata(Record):
    name: str = ""
    namespace: str | None = None
    uid: str | None = None
    generation: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    owner_references: list[Owner] = []

    def __post_init__(self) -> None:
        self.annotations = {
            key: mask(clip_before_masking(value), MAX_VALUE_LENGTH)
            for key, value in self.annotations.items()
            if _OWN_ANNOTATION.match(key)
        }


class ApiObject(Record):
    """Any object but a pod or an Event. A kind whose spec or status matters has a subclass, which sets KIND."""

    KIND: ClassVar[Kind]

    metadata: ObjectMetadata = field(default_factory=ObjectMetadata)
    api_version: str = ""
    kind: str = ""

    @property
    def terminating(self) -> bool:
        return self.metadata.deletion_timestamp is not None
