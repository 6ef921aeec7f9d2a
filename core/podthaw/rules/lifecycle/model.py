"""What the state machine is given, and what it answers."""

from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from podthaw.api.config import ConfigSpec
from podthaw.api.objects import ApiFacts
from podthaw.api.pods import Event, NodeCondition, Pod
from podthaw.api.record import parse_time
from podthaw.api.release import PodRelease, ReleaseStatus
from podthaw.api.stuck import ActionRecord, Request, StuckPod, StuckStatus
from podthaw.rules.actions.table import NODE_ACTIONS
from podthaw.rules.lifecycle.probes import Probes
from podthaw.rules.lifecycle.urgency import Urgency
from podthaw.rules.stuck.case import Case, NodeState


class State(Enum):
    DISCARDED = auto()  # the record misnames its pod, and is deleted
    RETIRED = auto()  # resolved, and labelled so that no watch sees it
    RESOLVED = auto()
    ORPHANED = auto()
    AWAITING_ORPHAN_NOTICE = auto()  # the object is gone, and its processes may not be
    AWAITING_OUTCOME = auto()  # of an action by the sidecar
    AWAITING_CLEAN_UP = auto()  # by the kubelet, now that the tasks are gone
    AWAITING_FIRST_EVIDENCE = auto()
    CHECKING_NAMESPACE = auto()  # ask again at once, with the namespace's annotations
    REPORTING = auto()  # the policy wants no action, or not yet
    PAUSED = auto()
    BACKING_OFF = auto()
    RATE_LIMITED = auto()
    AWAITING_FRESH_EVIDENCE = auto()
    ACTING = auto()
    HOLDING_A_RELEASE = auto()  # it is approved, and cannot begin yet


class Now(NamedTuple):
    monotonic: float  # times every wait
    wall: float  # the API server's clock, for what is written and for deadlines


class Observation(Struct, frozen=True, kw_only=True):
    """The world, as the operator has just read it."""

    record: StuckPod
    config: ConfigSpec
    unused_id: str  # for a probe or an action, should one be needed
    pod: Pod | None = None  # only if it has the record's UID
    terminating_as: tuple[str, str] | None = None  # namespace and name of the terminating pod with that UID
    orphaned: bool = False
    reported_frozen: bool = False  # by its node, which may know before any evidence does
    node: NodeState = NodeState.UNKNOWN
    events: list[Event] = []
    namespace_annotations: dict[str, str] | None = None  # None until read, which only an action is worth
    nodes_healthy: bool = True
    within_rate_limit: bool = True
    least_probe_interval: float = 0  # keeps all StuckPods together within the write budget
    node_troubles: list[NodeCondition] = []
    facts: ApiFacts | None = None
    release: PodRelease | None = None  # the oldest unfinished one that names this record


class Timers(Struct, frozen=True):
    """All that is kept outside the record. A new operator starts without it, and only waits a little longer."""

    probes: Probes = field(default_factory=Probes)
    ended_actions: int = 0
    acted_at: float = float("-inf")
    emptied_at: float | None = None
    gone_at: float | None = None
    rival: "Rival | None" = None
    silent_at: float = float("-inf")  # when a probe was last seen overdue


class Rival(NamedTuple):
    """A cause other than the one on record, and when and on which evidence it first appeared."""

    cause: str
    since: float
    evidence_id: str | None


class PodChange(NamedTuple):
    """An action for the operator itself to carry out."""

    id: str
    action: str
    target: tuple[str, ...]
    dry_run: bool
    release: PodRelease | None = None


class Transition(Struct, frozen=True):
    """The new state, and the writes that lead there, in the order of their fields."""

    state: State
    timers: Timers
    withdraws_request: bool
    probe_id: str | None
    status: StuckStatus  # the operator's part
    request: Request | None
    pod_change: PodChange | None
    wait_seconds: float  # until the next step, if nothing happens before
    urgency: Urgency
    release_status: ReleaseStatus | None = None  # written before all else, or where it is final, after
    diagnosed: Case | None = None  # what the status's diagnosis rests on, if this step has renewed it


def _is_the_sidecars(action: ActionRecord) -> bool:
    return action.action in NODE_ACTIONS and not action.refused_by_operator


def operators_part(status: StuckStatus) -> StuckStatus:
    return replace(status, evidence=None, actions=[a for a in status.actions if not _is_the_sidecars(a)])


def sidecars_part(status: StuckStatus) -> StuckStatus:
    return StuckStatus(evidence=status.evidence, actions=[a for a in status.actions if _is_the_sidecars(a)])


def resolved_at(record: StuckPod) -> float:
    return parse_time(record.status.resolved_at or record.metadata.creation_timestamp or "")
