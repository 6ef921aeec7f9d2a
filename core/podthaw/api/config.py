"""PodthawConfig."""

from typing import Annotated, Literal

from msgspec import Meta, field

from podthaw.api.record import Condition, Json, Record, from_json

CONFIG_NAME = "default"
SETTINGS_NAME = "podthaw-sidecar"  # the ConfigMap through which the operator hands `Settings` to the sidecars
SETTINGS_KEY = "settings.json"

_DNS_NAME = r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"
Name = Annotated[str, Meta(pattern=_DNS_NAME, max_length=253)]
LabelValue = Annotated[str, Meta(pattern=r"^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$", max_length=63)]
Quantity = Annotated[int, Meta(ge=0)] | Annotated[str, Meta(pattern=r"^[0-9]+(\.[0-9]+)?([mkMGT]|[KMGT]i)?$")]
Count = Annotated[int, Meta(ge=1, le=10000)]
# The actions that reach nothing but the stuck pod. Without a PodRelease, ResumeProcess resumes only that pod's shim.
AutomaticAction = Literal[
    "ResumeProcess", "LiftLimits", "KillHook", "RemoveSandbox", "KillAndThaw", "Kill", "RemoveFinalizers", "ForceDelete"
]
Mode = Literal["Off", "DryRun", "Safe"]
Retention = Annotated[int, Meta(ge=1, le=30 * 86400)]


class PullSecret(Record):
    name: Name
    """A Secret in podthaw's namespace."""


class Toleration(Record):
    key: str | None = None
    """The taint's key. Absent, with Exists, matches every taint."""
    operator: Literal["Exists", "Equal"] | None = None
    """How the value is compared."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Absent matches all."""
    toleration_seconds: int | None = None
    """How long a NoExecute taint is tolerated."""


class Resources(Record):
    requests: dict[str, Quantity] | None = None
    """Requests, by resource name."""
    limits: dict[str, Quantity] | None = None
    """Limits, by resource name."""


class Intervals(Record):
    sample_seconds: Annotated[int, Meta(ge=1, le=60)] = 1
    """Time between samples."""
    window_seconds: Annotated[int, Meta(ge=2, le=300)] = 15
    """The span of published rates, and the least time between routine writes of one PodUsage."""
    heartbeat_seconds: Annotated[int, Meta(ge=5, le=86400)] = 300
    """How often an unchanged object is written. Stretched where the write budget demands it."""
    sustained_seconds: Annotated[int, Meta(ge=5, le=3600)] = 60
    """How long a pod or thread must stay hot to count as sustained or pinned. Throttling and stalls are flagged after half of it."""
    stuck_after_seconds: Annotated[int, Meta(ge=1, le=86400)] = 30
    """How long past its deletion deadline a pod gets a StuckPod."""


class Retentions(Record):
    resolved_seconds: Retention = 86400
    """How long a resolved StuckPod is kept."""
    inspection_seconds: Retention = 3600
    """How long a PodInspection is kept."""
    snapshot_seconds: Retention = 21600
    """How long a PodSnapshot is kept, unless it is of an ending."""
    snapshots_per_node: Annotated[int, Meta(ge=0, le=1000)] = 10
    """How many PodSnapshots of each reason but Ended a node keeps. 0 writes none."""
    release_seconds: Retention = 86400
    """How long a PodRelease is kept, from its creation. One that has not finished stays."""
    ending_seconds: Retention = 259200
    """How long the record of an ending is kept, from its last occurrence."""
    endings_per_cluster: Annotated[int, Meta(ge=0, le=20000)] = 1000
    """How many records of endings the cluster keeps. The namespace with the most loses its oldest. 0 keeps none, and posts no Event for them."""


class Publishing(Record):
    writes_per_second: Count = 20
    """The average rate of API writes, for all sidecars together."""
    namespaces: list[Name] = []
    """Write PodUsage only in these namespaces. Empty means all."""
    pods: Literal["All", "Notable"] = "All"
    """Notable writes PodUsage only for pods that are hot, throttled, near their memory limit or OOM-killed, or have a condition."""


class Remediation(Record):
    mode: Mode = "Safe"
    """Off only diagnoses, and refuses inspections. DryRun records what it would do. Safe kills and thaws frozen pods, and does what is approved. Quote "Off" in YAML. Default: the mode that podthaw was installed with."""
    kill_unkilled: bool = False
    """Also kill tasks that the kubelet failed to kill (causes NotKilled, HookRunning and NeverStarted)."""
    force_delete: bool = False
    """Also force-delete a pod once fresh evidence proves that nothing of it is left on its node."""
    removable_finalizers: list[str] = []
    """Finalizers that may be removed once nothing of the pod is left on its node."""
    max_attempts: Annotated[int, Meta(ge=1, le=10)] = 3
    """Tries per pod before podthaw gives up."""
    max_actions_per_node_per_minute: Count = 5
    """The limit on actions on one node. Dry runs are counted apart."""
    max_actions_per_minute: Count = 20
    """The limit on actions in the cluster. Dry runs are counted apart."""
    max_unhealthy_nodes_percent: Annotated[int, Meta(ge=0, le=100)] = 20
    """Actions pause while more than this share of nodes, and at least two, are not Ready."""
    automatic: list[AutomaticAction] = []
    """Actions that need no PodRelease. One that can reach a running pod or the whole node cannot be listed."""

    @property
    def kills_unkilled(self) -> bool:
        return self.kill_unkilled or "Kill" in self.automatic

    @property
    def force_deletes(self) -> bool:
        return self.force_delete or "ForceDelete" in self.automatic


class EvidenceSettings(Record):
    logs: bool = True
    """Quote known errors from the logs of the kubelet, the runtime and the kernel, and name OOM victims. A change restarts the sidecars."""
    signals: bool = True
    """Trace signals in the kernel, to name who killed a container. A change restarts the sidecars."""


class HistorySettings(Record):
    max_mebibytes: Annotated[int, Meta(ge=0, le=65536)] = 256
    """The most that a node's history takes on its disk; anything below 16 counts as 16. 0 turns it off and deletes it."""
    path: Annotated[str, Meta(pattern=r"^(/[-A-Za-z0-9_][-A-Za-z0-9_.]*){2,}$", max_length=200)] = "/var/lib/podthaw"
    """Its folder on each node. A change restarts the sidecars, and leaves the old folder as it is."""


class MetricsSettings(Record):
    unauthenticated: bool = False
    """Also serve /metrics over plain HTTP to any caller. It names the pods of every namespace."""


class InspectionSettings(Record):
    enabled: bool = True
    """Carry out inspections. False refuses every one, whoever asks, and so does the mode Off."""
    arguments: bool = False
    """Show masked command lines in the inspections of every namespace."""
    jvms: bool = False
    """In every namespace, let an inspection signal a JVM to have it write the names of its methods to its /tmp."""


class GpuSettings(Record):
    enabled: bool = True
    """Read GPU use. The sidecar has NVIDIA's driver open only while a pod's process has."""


class ConfigSpec(Record):
    image: Annotated[str, Meta(pattern=r"^\S+$")] | None = None
    """The sidecar's image. Default: the operator's."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The sidecar's pull policy. Default: the operator's."""
    image_pull_secrets: list[PullSecret] | None = None
    """The sidecar's pull secrets. Default: the operator's."""
    node_selector: dict[str, LabelValue] | None = None
    """Run sidecars only on Linux nodes with these labels."""
    tolerations: list[Toleration] | None = None
    """The sidecar's tolerations. Default: every taint."""
    resources: Resources | None = None
    """The sidecar's resources. Default: requests of 15m and 80Mi, and a limit of 384Mi, which leaves room for perf."""
    cpu_weight_millicores: Annotated[int, Meta(ge=0, le=4000)] = 250
    """Where CPUs are short, the sidecar and the operator compete as if each had requested this much. It reserves nothing. 0 leaves it to the request."""
    priority_class_name: Name = "system-node-critical"
    """The sidecar's priority class."""
    intervals: Intervals = field(default_factory=Intervals)
    """Timing."""
    retention: Retentions = field(default_factory=Retentions)
    """How long records are kept."""
    publishing: Publishing = field(default_factory=Publishing)
    """What the sidecars write to the API server, and how fast."""
    remediation: Remediation = field(default_factory=Remediation)
    """What podthaw may do to a stuck pod."""
    evidence: EvidenceSettings = field(default_factory=EvidenceSettings)
    """What a sidecar may read about a stuck pod."""
    history: HistorySettings = field(default_factory=HistorySettings)
    """What each node remembers."""
    inspection: InspectionSettings = field(default_factory=InspectionSettings)
    """Whether pods can be inspected, and what an inspection may do beyond the default."""
    gpus: GpuSettings = field(default_factory=GpuSettings)
    """Whether GPUs are read."""
    metrics: MetricsSettings = field(default_factory=MetricsSettings)
    """Who may read /metrics."""


class ConfigStatus(Record):
    observed_generation: int | None = None
    """The metadata.generation that this describes."""
    mode: str | None = None
    """The remediation mode in force."""
    desired_sidecars: int | None = None
    """Nodes that should run a sidecar."""
    ready_sidecars: int | None = None
    """Nodes that run a ready one."""
    conditions: list[Condition] = []
    """Ready, Progressing and Degraded."""
    kopf: Json | None = None
    """kopf's own notes: the spec that it last handled, and any retry that is pending."""


class Settings(Record):
    """What a sidecar needs to know of the configuration and the cluster."""

    config: ConfigSpec = field(default_factory=ConfigSpec)
    sidecars: int = 1


def config_of(resource: Json | None, default_mode: Mode = "Safe") -> ConfigSpec:
    """The configuration in force. `resource` is the PodthawConfig, or None if there is none."""
    spec = (resource or {}).get("spec") or {}
    config = from_json(spec, ConfigSpec)
    if "mode" not in spec.get("remediation", {}):
        config.remediation.mode = default_mode
    return config
