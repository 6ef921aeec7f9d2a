"""PodRelease: approves one remedy, once.

One that names a StuckPod is carried out through that record. One that names a node is a *repair*: a remedy for the
node's kubelet or runtime, or for a running pod, that keeps every pod. Nothing is stuck then, so the PodRelease is its own
record. The sidecar writes `status.actions`, and the operator the rest. One with no action only asks what is on offer,
and the sidecar writes its whole status.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from podthaw.api.config import Name
from podthaw.api.record import Identity, Json, Record, from_json, parse_time
from podthaw.api.stuck import ActionRecord, RemedyRecord

BROKEN_BY_RELEASE = "BrokenByRelease"  # the reason of the Event on a pod that another pod's remedy has harmed
REHEARSED = "Rehearsed"

Text = Annotated[str, Meta(max_length=1024)]


class ReleasePhase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    REFUSED = "Refused"


class Reach(Record):
    affects: Annotated[list[Text], Meta(max_length=1024)] = []
    """The other pods that it may reach."""
    affects_unknown: bool = False
    """Whether it was approved although the search for those pods had not finished."""
    whole_node: bool = False
    """Whether it may reach every pod of the node."""


class ReleaseSpec(Record):
    stuck_pod: Name = ""
    """The name of the StuckPod. Give either this or nodeName."""
    pod_uid: Name = ""
    """The pod's UID, so that a successor of the same name is never touched."""
    action: Annotated[str, Meta(pattern=r"^[A-Za-z]+$", max_length=63)] = ""
    """The action of one of the remedies on offer. With nodeName and no action, it only asks for status.offer."""
    target: Text | None = None
    """That remedy's target. It may be left out where the action is offered for only one."""
    dry_run: bool = False
    """Whether to make every check, and say what would be done."""
    requested_by: Text | None = None
    """Your name in the API, as `kubectl auth whoami` shows it. An admission policy refuses any other, and none."""
    reach: Reach | None = None
    """Whom the remedy may reach. Default: whom the StuckPod named when this was created."""
    remedy_id: Text | None = None
    """That remedy's id. Default: the id that it had when this was created."""
    node_name: Name | None = None
    """The node whose daemon or running pod is to be repaired. The label podthaw.dev/node must name it too."""
    namespace: Name | None = None
    """The running pod's namespace."""
    pod_name: Name | None = None
    """The running pod's name. Absent for the node's kubelet and runtime."""

    @property
    def subject(self) -> str:
        if self.pod_name:
            return f"{self.namespace}/{self.pod_name}"
        return self.stuck_pod or f"node/{self.node_name}"


class Offer(Record):
    summary: str
    """What holds the running pod, or what is wrong with the node's kubelet or runtime, or that nothing is."""
    well: bool = False
    """Whether everything was read, and nothing was found."""
    in_doubt: bool = False
    """Whether it is too early to tell, as while a daemon restarts. Ask again."""
    remedies: list[RemedyRecord] = []
    """What a PodRelease can ask for, least destructive first."""
    next_step: str | None = None
    """What to do where there is no remedy."""


class ReleaseStatus(Record):
    phase: str | None = None
    """Pending, Running, Succeeded, Failed or Refused. Succeeded is said of the action: the StuckPod tells when the pod is gone."""
    detail: str | None = None
    """What it waits for, what was done, or why not."""
    target: str | None = None
    """The target that was approved."""
    reach: Reach | None = None
    """Whom it was approved to reach. It is refused if it would reach more."""
    stuck_pod_uid: str | None = None
    """The UID of the StuckPod, whose list of actions keeps the request from being carried out twice."""
    remedy_id: str | None = None
    """The id of the remedy that was approved."""
    rehearsal: str | None = None
    """Rehearsed, once a dry run has succeeded. kubectl get shows it in place of the phase."""
    requested_at: str | None = None
    """When the operator let the node go ahead with a repair."""
    offer: Offer | None = None
    """The node's answer to a PodRelease with no action."""
    actions: list[ActionRecord] = []
    """The node's record of a repair, which keeps it from being carried out twice."""

    def seconds_since_request(self, now: float) -> float:
        """Infinite unless `requested_at` is a time. A sidecar's token can write any text there, or a time in the future."""
        try:
            return abs(now - parse_time(self.requested_at or ""))
        except ValueError:
            return float("inf")

    @property
    def finished(self) -> bool:
        return self.phase not in (None, ReleasePhase.PENDING, ReleasePhase.RUNNING)


class PodRelease(Record):
    metadata: Identity
    spec: ReleaseSpec
    status: ReleaseStatus = field(default_factory=ReleaseStatus)

    @property
    def finished(self) -> bool:
        return self.status.finished

    @property
    def is_repair(self) -> bool:
        return self.spec.node_name is not None

    @property
    def action_id(self) -> str:
        """The id of its request and of its entry in the actions, so that it is carried out once at most."""
        return self.metadata.uid

    @property
    def created_at(self) -> float:
        return parse_time(self.metadata.creation_timestamp or "")


def release_of(document: Json) -> PodRelease:
    return from_json(document, PodRelease)
