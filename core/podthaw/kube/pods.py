"""Pods, with the fields that explain them. `podthaw.kube.pod_spec` has the spec.

Foreign annotations are dropped, and free text is masked as it is decoded.
"""

from datetime import datetime
from typing import ClassVar

from msgspec import field

from podthaw.api.kinds import DAEMON_SET, POD, POD_USAGE, Kind
from podthaw.api.record import NODE_LABEL, REMEDIATION_ANNOTATION, Json, Record, from_json, node_label
from podthaw.api.usage import UsageSpec
from podthaw.kube.pod_spec import (
    MAX_VALUE_LENGTH,
    ContainerSpec,
    PodSpec,
    Requests,
    ResourceClaim,
    Volume,
    parse_quantity,
)
from podthaw.masking import clip_before_masking, mask

TEMPLATE_HASH_LABEL = "pod-template-hash"
REVISION_HASH_LABEL = "controller-revision-hash"
_MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
_HASH_ANNOTATION = "kubernetes.io/config.hash"
_KEPT_ANNOTATIONS = (_MIRROR_ANNOTATION, _HASH_ANNOTATION, REMEDIATION_ANNOTATION)
_LONGEST_MESSAGE = 1000
_SYSTEM_CRITICAL_PRIORITY = 2_000_000_000
_SANDBOX_READY, _READY = "PodReadyToStartContainers", "Ready"


def _masked_message(text: str | None) -> str | None:
    return text and mask(clip_before_masking(text), _LONGEST_MESSAGE)


def opted_out(annotations: dict[str, str]) -> bool:
    """Any value opts out: a typo must not get a pod killed."""
    return REMEDIATION_ANNOTATION in annotations


class Owner(Record):
    kind: str = ""
    name: str = ""
    controller: bool = False
    uid: str | None = None
    api_version: str | None = None


def controller_among(owners: list[Owner]) -> Owner | None:
    return next((owner for owner in owners if owner.controller), None)


class Metadata(Record):
    name: str
    uid: str
    namespace: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    finalizers: list[str] = []
    owner_references: list[Owner] = []
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    creation_timestamp: datetime | None = None

    def __post_init__(self) -> None:
        self.annotations = {
            key: mask(value, MAX_VALUE_LENGTH) for key, value in self.annotations.items() if key in _KEPT_ANNOTATIONS
        }


class Terminated(Record):
    reason: str | None = None
    exit_code: int | None = None
    container_id: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    signal: int | None = None
    message: str | None = None  # can be the end of the container's log

    def __post_init__(self) -> None:
        self.reason = self.reason and mask(self.reason)
        self.message = _masked_message(self.message)

    @property
    def seconds_run(self) -> float | None:
        """The runtime gives 1970 as the start of a container that never ran."""
        if self.started_at is None or self.finished_at is None or self.started_at.year <= 1970:
            return None
        return max(0, (self.finished_at - self.started_at).total_seconds())

    @property
    def is_oom_kill(self) -> bool:
        return self.reason == "OOMKilled"

    @property
    def is_start_error(self) -> bool:
        return self.reason in ("StartError", "ContainerCannotRun")

    @property
    def was_lost(self) -> bool:
        """The runtime found the container gone, as after a restart of the node."""
        return self.reason in ("Unknown", "ContainerStatusUnknown")


class Waiting(Record):
    reason: str | None = None
    message: str | None = None

    def __post_init__(self) -> None:
        self.reason = self.reason and mask(self.reason)
        self.message = _masked_message(self.message)


class Running(Record):
    started_at: datetime | None = None


class ContainerState(Record):
    running: Running | None = None
    waiting: Waiting | None = None
    terminated: Terminated | None = None


class ContainerStatus(Record):
    name: str
    container_id: str | None = None
    state: ContainerState = field(default_factory=ContainerState)
    last_state: ContainerState = field(default_factory=ContainerState)
    started: bool | None = None
    ready: bool | None = None
    restart_count: int = 0
    resources: Requests | None = None

    @property
    def waiting_reason(self) -> str | None:
        return getattr(self.state.waiting, "reason", None)

    @property
    def running_since(self) -> datetime | None:
        return self.state.running.started_at if self.state.running else None

    @property
    def ever_ran(self) -> bool:
        """The kubelet also calls a container terminated that it never created."""
        return bool(self.container_id) or self.state.running is not None or any(e.container_id for e in self.endings)

    @property
    def endings(self) -> list[Terminated]:
        return [state.terminated for state in (self.state, self.last_state) if state.terminated]


class PodCondition(Record):
    type: str = ""
    status: str = ""
    last_transition_time: datetime | None = None
    reason: str | None = None
    message: str | None = None

    def __post_init__(self) -> None:
        self.reason = _masked_message(self.reason)
        self.message = _masked_message(self.message)


class PodStatus(Record):
    phase: str | None = None
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    ephemeral_container_statuses: list[ContainerStatus] = []
    conditions: list[PodCondition] = []
    start_time: datetime | None = None
    reason: str | None = None  # such as Evicted
    resource_claim_statuses: list[ResourceClaim] = []
    extended_resource_claim_status: ResourceClaim | None = None
    resources: Requests | None = None
    allocated_resources: dict[str, str | float] | None = None
    message: str | None = None
    pod_ip: str | None = field(default=None, name="podIP")
    nominated_node_name: str | None = None

    def __post_init__(self) -> None:
        self.reason = self.reason and mask(self.reason)
        self.message = _masked_message(self.message)


def bare_id(container_id: str) -> str:
    return container_id.rpartition("//")[2]


class Pod(Record):
    KIND: ClassVar[Kind] = POD

    metadata: Metadata
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

    def __post_init__(self) -> None:
        """Moves the requests in force from the status into the spec, so that no reader can take the wrong ones.

        While an in-place resize is deferred or infeasible, the API's spec holds only what was asked for.
        """
        for status in self.statuses:
            if status.resources is not None:
                for container in self.spec.containers + self.spec.init_containers:
                    if container.name == status.name:
                        container.resources = status.resources
                status.resources = None
        if whole := self.spec.resources:
            whole.requests = {name: self._in_force(name, asked) for name, asked in whole.requests.items()}
        self.status.resources = self.status.allocated_resources = None

    def _in_force(self, resource: str, asked: str | float) -> str | float:
        """Of a request for the whole pod. The kubelet reads status.resources back from the coarse cpu.weight."""
        allocated = parse_quantity((self.status.allocated_resources or {}).get(resource, ""))
        if allocated is not None:
            overhead = parse_quantity((self.spec.overhead or {}).get(resource, "")) or 0
            return round(max(0, allocated - overhead), 3)
        return self.status.resources.requests.get(resource, asked) if self.status.resources else asked

    @property
    def mirror(self) -> bool:
        return _MIRROR_ANNOTATION in self.metadata.annotations

    @property
    def cgroup_uid(self) -> str:
        """A static pod's cgroup carries its config hash, not the mirror's UID."""
        annotations = self.metadata.annotations
        if self.mirror:
            return annotations.get(_HASH_ANNOTATION) or annotations[_MIRROR_ANNOTATION]
        return self.metadata.uid

    @property
    def controller(self) -> Owner | None:
        return controller_among(self.metadata.owner_references)

    @property
    def is_critical(self) -> bool:
        """The kubelet never evicts such a pod."""
        return self.mirror or (self.spec.priority or 0) >= _SYSTEM_CRITICAL_PRIORITY

    @property
    def is_daemon(self) -> bool:
        return self.controller is not None and self.controller.kind == DAEMON_SET.name

    @property
    def is_live(self) -> bool:
        """It has not finished, and is not being deleted."""
        return self.deadline is None and not self.finished

    @property
    def deadline(self) -> float | None:
        stamp = self.metadata.deletion_timestamp
        return stamp.timestamp() if stamp else None

    @property
    def grace_seconds(self) -> int:
        """A force deletion sets the grace period to 0, yet the kubelet still grants the spec's."""
        return self.metadata.deletion_grace_period_seconds or self.spec.termination_grace_period_seconds

    @property
    def statuses(self) -> list[ContainerStatus]:
        status = self.status
        return status.container_statuses + status.init_container_statuses + status.ephemeral_container_statuses

    @property
    def running_containers(self) -> list[ContainerStatus]:
        return [status for status in self.statuses if status.state.running is not None]

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def finished_at(self) -> float | None:
        """Of a finished pod, when its last container ended."""
        times = [e.finished_at.timestamp() for status in self.statuses for e in status.endings if e.finished_at]
        return max(times) if times and self.finished else None

    @property
    def kubelet_is_done(self) -> bool:
        """Its last step is a delete with no grace period, after which only finalizers keep the object."""
        return self.finished and self.metadata.deletion_grace_period_seconds == 0

    @property
    def sandbox_stopped(self) -> PodCondition | None:
        return next((c for c in self.status.conditions if c.type == _SANDBOX_READY and c.status == "False"), None)

    @property
    def ready_condition(self) -> PodCondition | None:
        return self.condition(_READY)

    @property
    def ready_changed_at(self) -> datetime | None:
        return ready.last_transition_time if (ready := self.ready_condition) else None

    @property
    def disruption(self) -> PodCondition | None:
        """Set once something has begun to evict or preempt it."""
        condition = self.condition("DisruptionTarget")
        return condition if condition and condition.status == "True" else None

    @property
    def sandbox_ready_at(self) -> datetime | None:
        condition = self.condition(_SANDBOX_READY)
        return condition.last_transition_time if condition and condition.status == "True" else None

    def condition(self, name: str) -> PodCondition | None:
        return next((condition for condition in self.status.conditions if condition.type == name), None)

    @property
    def has_details(self) -> bool:
        """False after `drop_details`, as in a node's recording. A limit or a probe that is absent is then unknown."""
        return any(container.image for container in self.spec.containers)

    @property
    def claims(self) -> list[str]:
        """The names of its PersistentVolumeClaims."""
        return [name for volume in self.spec.volumes if (name := self.claim_of(volume)) is not None]

    def claim_of(self, volume: Volume) -> str | None:
        if volume.persistent_volume_claim:
            return volume.persistent_volume_claim.claim_name
        return None if volume.ephemeral is None else f"{self.metadata.name}-{volume.name}"

    @property
    def full_name(self) -> str:
        return f"{self.metadata.namespace or 'default'}/{self.metadata.name}"

    @property
    def container_names(self) -> dict[str, str]:
        """Names by the runtime's ID, for present and previous instances."""
        return {
            bare_id(container_id): status.name
            for status in self.statuses
            for container_id in (status.container_id, *(ending.container_id for ending in status.endings))
            if container_id
        }

    @property
    def current_container_names(self) -> dict[str, str]:
        return {bare_id(status.container_id): status.name for status in self.statuses if status.container_id}

    @property
    def oom_killed(self) -> set[str]:
        """IDs of container instances that the runtime reports as OOM-killed."""
        endings = [ending for status in self.statuses for ending in status.endings]
        return {bare_id(ending.container_id or "") for ending in endings if ending.is_oom_kill}

    @property
    def long_running_containers(self) -> list[ContainerSpec]:
        return self.spec.containers + [c for c in self.spec.init_containers if c.restart_policy == "Always"]

    def request(self, resource: str) -> float | None:
        """A request for the whole pod takes the place of its containers' sum."""
        whole = self.spec.resources.of(resource) if self.spec.resources else None
        return whole or sum(spec.request(resource) or 0 for spec in self.long_running_containers) or None

    @property
    def workload(self) -> str | None:
        owner = self.controller
        if owner is None:
            return None
        suffix = f"-{self.metadata.labels.get(TEMPLATE_HASH_LABEL)}"
        if owner.kind == "ReplicaSet" and owner.name.endswith(suffix):
            return f"Deployment/{owner.name.removesuffix(suffix)}"
        return f"{owner.kind}/{owner.name}"


def pod_of(document: Json) -> Pod:
    return from_json(document, Pod)


def _without_limits(resources: Requests | None) -> Requests | None:
    return resources and Requests(resources.requests)


def _bare_container(spec: ContainerSpec, memory_volumes: list[str]) -> ContainerSpec:
    bare = ContainerSpec(spec.name, spec.lifecycle, _without_limits(spec.resources), spec.restart_policy)
    bare.volume_mounts = tuple(mount for mount in spec.volume_mounts if mount.name in memory_volumes)
    return bare


def drop_details(pod: Pod) -> Pod:
    """Keeps, in place, only what bears on usage and on termination.

    A recording is spared the text of the rest: images, probes, limits and messages.
    """
    for owner in pod.metadata.owner_references:
        owner.uid = owner.api_version = None
    spec = pod.spec
    in_memory = spec.memory_volumes()
    pod.spec = PodSpec(
        spec.node_name,
        spec.termination_grace_period_seconds,
        [_bare_container(container, in_memory) for container in spec.containers],
        [_bare_container(container, in_memory) for container in spec.init_containers],
        _without_limits(spec.resources),
        [volume for volume in spec.volumes if volume.telling or volume.is_in_memory],
        spec.resource_claims,
        spec.overhead,
    )
    for status in pod.statuses:
        for state in (status.state, status.last_state):
            if state.running:
                state.running.started_at = None
            if state.waiting:
                state.waiting.message = None
            if state.terminated:
                state.terminated.signal = state.terminated.message = None
    pod.status.message = pod.status.pod_ip = pod.status.nominated_node_name = None
    pod.status.conditions = [c for c in pod.status.conditions if c.type in (_SANDBOX_READY, _READY)]
    for condition in pod.status.conditions:
        condition.reason = condition.message = None
    return pod


def new_pod_usage(pod: Pod) -> Json:
    """It goes with the pod. The label is how the node's sidecar finds it."""
    metadata, node = pod.metadata, pod.spec.node_name
    return POD_USAGE.document(
        {
            "name": metadata.name,
            "namespace": metadata.namespace,
            "labels": {NODE_LABEL: node_label(node)} if node else {},
            "ownerReferences": [POD.reference(metadata.name, metadata.uid)],
        },
        spec=UsageSpec(metadata.uid, node, pod.workload),
    )
