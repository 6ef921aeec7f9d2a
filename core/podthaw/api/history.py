"""HistoryRequest and HistoryAnswer. Being objects, they let the API server's RBAC decide who reads which pods' past."""

from typing import Annotated

from msgspec import Meta, field

from podthaw.api.config import Name
from podthaw.api.record import GROUP, Identity, Record

REQUEST_LABEL = f"{GROUP}/request"  # on an answer: its request's UID
PLACEMENTS_LABEL = f"{GROUP}/placements"  # the same, on the operator's answer
HISTORY_REQUEST_SECONDS = 120  # how long a request is answered. The operator deletes it after twice as long
MAX_NAMED_NODES = 50
MAX_HISTORY_POINTS = 5000
MAX_CAPTURE_BYTES = 8 << 20  # compressed. They lie in etcd until the command has fetched them
MAX_CAPTURE_SECONDS = 120


class CaptureSpec(Record):
    samples: Annotated[int, Meta(ge=1, le=600)]
    """How many samples to take."""
    interval_milliseconds: Annotated[int, Meta(ge=100, le=600_000)]
    """The time between them."""


class HistorySpec(Record):
    since: str | None = None
    """The start of the span, as an RFC 3339 time. Absent asks for nothing of the past."""
    until: str | None = None
    """Its end. Absent means now."""
    points: Annotated[int, Meta(ge=1, le=MAX_HISTORY_POINTS)] = 1
    """About how many steps each pod's span is cut into."""
    pod_name: Name | None = None
    """Only pods of this name."""
    workload: Annotated[str, Meta(max_length=320)] | None = None
    """Only the pods of this workload, such as Deployment/web."""
    node_names: Annotated[list[Name], Meta(max_length=MAX_NAMED_NODES)] = []
    """Only these nodes answer. Empty means all."""
    percentiles: bool = False
    """Also tell how each container's use was distributed."""
    current: bool = False
    """Also give the present usage of the pods that run."""
    namespaces: Annotated[list[str], Meta(max_length=1)] = []
    """Another namespace than the request's, or "*" for all. Heeded only in podthaw's own namespace."""
    services: bool = False
    """Also the node itself, and its services. Heeded only in podthaw's own namespace."""
    step_seconds: Annotated[int, Meta(ge=1)] | None = None
    """The length of a step, in place of points, unless that would make the answer too large."""
    placements: bool = False
    """The operator answers too: which nodes had pods, deleted nodes included, and which pods leaked processes."""
    capture: CaptureSpec | None = None
    """Answer with a recording of the one named node instead. Only in podthaw's own namespace, for those who may exec there."""


class HistoryStatus(Record):
    nodes: int | None = None
    """How many nodes should answer a request that names none."""


class HistoryRequest(Record):
    metadata: Identity
    spec: HistorySpec
    status: HistoryStatus = field(default_factory=HistoryStatus)


class AnswerSpec(Record):
    node_name: str
    """The node that answers. Empty for the operator."""
    part: int
    """Which part of its answer this is, from 1. Part 0 says that a capture has begun."""
    parts: int
    """How many parts there are."""


class AnswerStatus(Record):
    data: str = ""
    """The part, compressed. podthaw history -o json gives it in a form that is meant for programs."""
    problem: str | None = None
    """Why a capture failed."""


class HistoryAnswer(Record):
    metadata: Identity
    spec: AnswerSpec
    status: AnswerStatus = field(default_factory=AnswerStatus)
