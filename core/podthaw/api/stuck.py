"""StuckPod: why a pod will not terminate, and what podthaw did about it.

The operator and the node's sidecar talk through this object. The operator writes the spec, where `probeID` asks for
evidence and `request` for an action. The sidecar writes `status.evidence` and the outcomes of its own actions. The
operator writes the rest of the status, so each field, and each entry of `actions`, has one writer.
"""

from enum import StrEnum

from msgspec import field

from podthaw.api.config import Name
from podthaw.api.evidence import (
    Blocked,
    Holder,
    MountHelper,
    NodeFault,
    PluginProcess,
    Quote,
    RuntimeEvidence,
    Sharing,
    Tracer,
)
from podthaw.api.record import Condition, Identity, Json, Record, fit_name, from_json
from podthaw.masking import mask_mount_source


class Phase(StrEnum):
    STUCK = "Stuck"
    RELEASING = "Releasing"
    ORPHANED = "Orphaned"
    RESOLVED = "Resolved"


class Cause(StrEnum):
    FROZEN = "Frozen"
    FREEZING = "Freezing"
    BLOCKED_IO = "BlockedIO"
    TRACED = "Traced"
    UNREAPED = "Unreaped"
    STARVED = "Starved"
    CORE_DUMP = "CoreDump"
    HOOK_RUNNING = "HookRunning"
    NOT_KILLED = "NotKilled"
    VOLUME_UNMOUNT = "VolumeUnmount"
    NETWORK_TEARDOWN = "NetworkTeardown"
    RUNTIME_STUCK = "RuntimeStuck"
    DEVICE_UNPREPARE = "DeviceUnprepare"
    FINALIZER = "Finalizer"
    NODE_UNREACHABLE = "NodeUnreachable"
    RUNTIME_DOWN = "RuntimeDown"
    ADMISSION_BLOCKED = "AdmissionBlocked"
    NEVER_STARTED = "NeverStarted"
    STUCK_IN_KERNEL = "StuckInKernel"
    KUBELET_STUCK = "KubeletStuck"
    NODE_OVERLOADED = "NodeOverloaded"
    NODE_DISK = "NodeDisk"
    UNKNOWN = "Unknown"


class Stage(StrEnum):
    NOTICE = "KubeletNotice"
    HOOK = "Hook"
    STOP = "StopContainers"
    NETWORK = "TeardownNetwork"
    DEVICES = "UnprepareDevices"
    VOLUMES = "UnmountVolumes"
    OBJECT = "RemoveObject"


class Safety(StrEnum):
    """Whether it is safe to force-delete the pod."""

    SAFE = "Safe"
    UNSAFE = "Unsafe"
    REFUSED = "Refused"
    UNKNOWN = "Unknown"


class Freezer(StrEnum):
    THAWED = "THAWED"
    FREEZING = "FREEZING"
    FROZEN = "FROZEN"


FROZEN_STATES = (Freezer.FROZEN, Freezer.FREEZING)


class Action(StrEnum):
    KILL_AND_THAW = "KillAndThaw"
    KILL = "Kill"
    FORCE_DELETE = "ForceDelete"
    REMOVE_FINALIZERS = "RemoveFinalizers"
    RESUME_PROCESS = "ResumeProcess"
    LIFT_LIMITS = "LiftLimits"
    UNFREEZE_FILESYSTEM = "UnfreezeFilesystem"
    RESUME_DEVICE = "ResumeDevice"
    KILL_HOOK = "KillHook"
    KILL_TRACER = "KillTracer"
    KILL_HOLDER = "KillHolder"
    REMOVE_SANDBOX = "RemoveSandbox"
    RESTART_SERVICE = "RestartService"
    UNMOUNT = "Unmount"
    ABORT_FUSE = "AbortFuse"
    KILL_ORPHANS = "KillOrphans"
    THAW = "Thaw"


class Outcome(StrEnum):
    STARTED = "Started"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    REFUSED = "Refused"
    INTERRUPTED = "Interrupted"
    DRY_RUN = "DryRun"


class Harm(StrEnum):
    """What an action does to a pod other than the stuck one."""

    MOUNT_BROKEN = "MountBroken"
    REQUESTS_FAILED = "RequestsFailed"
    PROCESS_KILLED = "ProcessKilled"
    REJECTED_BY_KUBELET = "RejectedByKubelet"


class Reason(StrEnum):
    """The reason of the condition Remediation."""

    MODE_OFF = "ModeOff"
    REPORT_ONLY = "ReportOnly"
    NOT_DUE = "NotDue"
    MIRROR_POD = "MirrorPod"
    OPTED_OUT = "OptedOut"
    NOT_ENABLED = "NotEnabled"
    WAITING = "Waiting"
    PAUSED = "Paused"
    BACKING_OFF = "BackingOff"
    RATE_LIMITED = "RateLimited"
    DRY_RUN = "DryRun"
    RELEASING = "Releasing"
    GAVE_UP = "GaveUp"
    RELEASED = "Released"
    POD_GONE = "PodGone"
    NOT_TERMINATING = "NotTerminating"
    NEEDS_APPROVAL = "NeedsApproval"
    APPROVED = "Approved"
    NOT_OFFERED = "NotOffered"


class Request(Record):
    id: str
    """Names the request. Its outcome carries the same id."""
    action: str
    """An action that the sidecar carries out, such as KillAndThaw. It refuses one that it does not know."""
    dry_run: bool
    """Whether to record the action without doing it."""
    evidence_id: str
    """The evidence it rests on. The sidecar refuses evidence that it did not take within the last minute."""
    expires_at: str
    """When the operator withdraws it."""
    target: str | None = None
    """The remedy's target. The sidecar refuses one that its own evidence does not offer."""
    release: str | None = None
    """The PodRelease that approves it, which the sidecar reads for itself."""


class StuckSpec(Record):
    pod_name: Name
    """The pod's name, or its UID where the name is unknown."""
    pod_uid: Name
    """The pod's UID."""
    namespace: Name | None = None
    """The pod's namespace."""
    node_name: Name | None = None
    """The pod's node. Absent if it was never scheduled."""
    probe_id: str | None = None
    """The operator changes this to ask for new evidence, and times the answer on its own clock."""
    request: Request | None = None
    """What the operator asks the sidecar to do."""


class CgroupEvidence(Record):
    path: str
    """The path within its hierarchy."""
    freezer: str | None = None
    """THAWED, FREEZING or FROZEN."""
    self_frozen: bool | None = None
    """Whether this cgroup was frozen itself, and not only through its parent."""
    ancestor: bool = False
    """Whether it lies above the pod."""
    steady: bool = False
    """Whether it was frozen or freezing in both samples."""


class Neighbour(Record):
    pid: int
    """The process ID on the node."""
    command: str | None = None
    """The kernel's short name."""
    state: str | None = None
    """The kernel's state letter."""


class TaskEvidence(Record):
    pid: int
    """The process ID on the node."""
    tid: int
    """The thread ID on the node."""
    command: str
    """The kernel's short name."""
    state: str
    """The kernel's state letter."""
    wchan: str | None = None
    """The kernel function it waits in."""
    stack: list[str] = []
    """Its kernel stack, innermost first."""
    kill_pending: bool | None = None
    """Whether SIGKILL was sent and has not finished it."""
    cgroup: str | None = None
    """Its cgroup, in the freezer's hierarchy where there is one."""
    container: str | None = None
    """Its container's name or short ID."""
    container_init: bool = False
    """Whether it belongs to its container's first process."""
    sandbox: bool = False
    """Whether it belongs to the pod's sandbox, which is stopped last."""
    steady: bool = False
    """Whether it was in the same state and wait in both samples."""
    ran: bool | None = None
    """Whether it was scheduled between the samples."""
    core_dumping: bool = False
    """Whether it is writing a core dump."""
    tracer: Neighbour | None = None
    """The process that traces it."""
    outside_parent: Neighbour | None = None
    """Its parent, where that is outside the pod."""
    modules: list[str] = []
    """The kernel modules on its stack."""
    outlived_kill: bool = False
    """Whether SIGKILL was pending in both samples."""
    from_exec: bool = False
    """Whether the runtime started it, or an ancestor, in a running container, as it does a hook or a probe."""


class DiskFault(StrEnum):
    READ_ONLY = "ReadOnly"
    GONE = "Gone"
    OFFLINE = "Offline"


class MountEvidence(Record):
    path: str
    """The mount point on the node."""
    type: str
    """The filesystem type."""
    source: str
    """The device or the remote export, with any login masked."""
    device: str
    """major:minor."""
    held: bool = False
    """Whether it is a volume or container root of the pod, which must be unmounted before the pod is gone."""
    node_disk: bool = False
    """Whether its device also holds the node's root or the kubelet's folder."""
    disks: list[str] = []
    """The block devices under it, as the kernel's log names them."""
    fault: str | None = None
    """Gone or Offline if one of those is. ReadOnly if it is a disk of the node that takes no writes."""

    def __post_init__(self) -> None:
        self.source = mask_mount_source(self.source)  # a stored object or recording may hold it unmasked


class DaemonUnit(Record):
    command: str
    """The kernel's short name of a kubelet or a runtime."""
    unit: str | None = None
    """The systemd service or scope that its cgroup names. Absent if it names none."""


class NodeServices(Record):
    manager: str
    """What starts the node's daemons: Systemd, Bottlerocket (a systemd that no pod may control), Talos or Other."""
    daemons: list[DaemonUnit] = []
    """The kubelet and the runtimes that run."""
    distribution_unit: str | None = None
    """The service of k3s, RKE2, k0s or MicroK8s that holds the kubelet."""


class Evidence(Record):
    id: str
    """Names this pair of samples."""
    complete: bool
    """Whether everything could be read. Incomplete evidence proves nothing absent."""
    sampled_at: str | None = None
    """When the second sample was taken."""
    probe_id: str | None = None
    """The spec.probeID that this answers."""
    gaps: list[str] = []
    """What could not be read."""
    cgroup_version: str | None = None
    """v1, v2 or hybrid."""
    cgroups: list[CgroupEvidence] = []
    """The pod's cgroups, frozen ones first, and any frozen ancestor."""
    tasks: list[TaskEvidence] = []
    """Its threads, the most telling first."""
    task_count: int | None = None
    """All its threads, zombies included. Absent if a cgroup could not be listed."""
    mounts: list[MountEvidence] = []
    """Its mounts, and the filesystems that its blocked tasks can see."""
    shims: list[Neighbour] = []
    """The runtime's processes that are parents of its containers."""
    suspended_devices: list[str] = []
    """Suspended device-mapper devices on the node."""
    throttled: bool = False
    """Whether its CPU quota throttled it between the samples."""
    memory_exhausted: bool = False
    """Whether one of its cgroups is at its memory limit."""
    kill_delivered: bool = False
    """Whether every container that still has tasks has been sent SIGKILL."""
    kubelet_waited_seconds: int | None = None
    """How long the sidecar has seen both the deletion and a live kubelet."""
    truncated: bool = False
    """Whether a list was cut."""
    daemons: list[Neighbour] = []
    """The node's kubelet and runtime. A state that differed between the samples is absent."""
    leftover_cgroups: list[str] = []
    """The folders of its cgroups, once they have no task."""
    mount_helpers: list[MountHelper] = []
    """Programs outside the pod that hang while they mount or unmount what may be its volume."""
    overload: str | None = None
    """What the whole node is short of, with the figures. Absent if nothing."""
    runtime: RuntimeEvidence | None = None
    """What the container runtime says of the pod."""
    holders: list[Holder] | None = None
    """The processes that keep its mounts busy. Absent unless one was found or every process was searched."""
    quotes: list[Quote] = []
    """Errors about it in the logs of the kubelet, the runtime and the kernel, oldest first."""
    unasked: list[str] = []
    """Each source that is missing, switched off or silent, and whose silence proves nothing either way."""
    logs_read: bool = False
    """Whether the last minutes of the kubelet's and the runtime's logs were read whole."""
    sharing: list[Sharing] = []
    """Which other pods use the filesystems and suspended devices that it may wait for. One that is not listed was not searched."""
    tracers: list[Tracer] = []
    """Where the processes that trace it belong."""
    services: NodeServices | None = None
    """How the kubelet and the runtime are run. Absent if nothing tells."""
    failed_node_disks: list[MountEvidence] = []
    """The filesystems with the kubelet's or the runtime's state that have a fault."""
    network_calls: list[PluginProcess] = []
    """The CNI plugins that were tearing down its network in both samples, or that wait for a network device."""
    halted_plugins: list[PluginProcess] = []
    """Processes in the pods of CSI, CNI and DRA plugins that stay stopped, blocked or frozen."""
    node_faults: list[NodeFault] = []
    """What the node's own checks find that can hold it up, the gravest first."""


class RemedyRecord(Record):
    action: str
    """What podthaw can do, such as AbortFuse."""
    target: str
    """What it acts on: a mount, a device, a PID, a unit, a cgroup, a hook, a finalizer or the pod's UID."""
    summary: str
    """The same in words."""
    destroys: str
    """What is lost by it."""
    affects: list[str] = []
    """The other pods that it reaches, as namespace/name, or by UID where the name is unknown."""
    affects_unknown: bool = False
    """Whether it may reach pods that are not listed, since the search for them did not finish."""
    whole_node: bool = False
    """Whether it reaches every pod of the node."""
    by_hand: str | None = None
    """The same as a command on the node."""
    id: str | None = None
    """Names this action on this target, done in this way. It changes if, say, a plain unmount becomes a forced one."""
    offered_since: str | None = None
    """When it was first put on record. A PodRelease that is older is not taken to mean it."""
    changed_at: str | None = None
    """When the targets on offer for this action last changed, or one came to reach more pods."""


class DeletedClaim(Record):
    name: str
    """A PersistentVolumeClaim in the pod's namespace."""
    reason: str
    """Terminating (it is being deleted), OwnedByPod (as an ephemeral volume's is) or Unread (so either may hold)."""
    volume: str | None = None
    """Its PersistentVolume."""
    reclaim_policy: str | None = None
    """That volume's: with Delete or Recycle the data goes too. Absent if it could not be read."""


class ClaimFate(StrEnum):
    TERMINATING = "Terminating"
    OWNED_BY_POD = "OwnedByPod"
    UNREAD = "Unread"


class Diagnosis(Record):
    cause: str
    """The deepest cause that the evidence supports. The runbook has an entry for each."""
    summary: str
    """One sentence that names the blocker."""
    force_delete: str
    """Whether force deletion is Safe, Unsafe or Unknown, or would be Refused by admission."""
    force_delete_reason: str
    """Why."""
    next_step: str
    """One command or action, and what it destroys."""
    blocker: str | None = None
    """The cgroup, mount, process, finalizer or node. For BlockedIO the kind of wait, such as NFS."""
    stage: str | None = None
    """What is held up: KubeletNotice, Hook, StopContainers, TeardownNetwork, UnprepareDevices, UnmountVolumes or RemoveObject."""
    group: str | None = None
    """The same for all pods that one thing blocks."""
    other_causes: list[str] = []
    """Shallower causes that the evidence also supports."""
    quotes: list[Quote] = []
    """What others report about it, the most telling first."""
    blocks: list[Blocked] = []
    """The objects that wait for the pod to be gone."""
    unasked: list[str] = []
    """What could not be asked, on the node or in the API."""
    remedies: list[RemedyRecord] = []
    """What a PodRelease can ask for, least destructive first. Empty where podthaw can do nothing."""
    deleted_claims: list[DeletedClaim] = []
    """The claims that are deleted once the pod is gone, and so by any remedy."""


class Bystander(Record):
    namespace: str
    """The pod's namespace."""
    name: str
    """The pod's name."""
    uid: str
    """The pod's UID."""
    harm: str
    """MountBroken, RequestsFailed, ProcessKilled or RejectedByKubelet."""
    workload: str | None = None
    """Its controller, as kind/name. Absent if nothing would recreate it."""
    terminating: bool = False
    """Whether it was being deleted already."""


class ActionRecord(Record):
    id: str
    """The request's id."""
    action: str
    """The action, such as KillAndThaw or ForceDelete."""
    at: str
    """When it began."""
    outcome: str
    """Started, Succeeded, Failed, Refused, Interrupted or DryRun."""
    detail: str
    """What was done, or would have been."""
    target: str | None = None
    """The remedy's target."""
    release: str | None = None
    """The PodRelease that asked for it. Absent if podthaw acted by itself."""
    requested_by: str | None = None
    """The API user who created that PodRelease."""
    refused_by_operator: bool = False
    """Whether the operator refused the PodRelease, so that the node was never asked."""
    dry_run: bool = False
    """Whether it was only a rehearsal."""
    bystanders: list[Bystander] = []
    """The other pods that it harmed. With the outcome DryRun or Refused, those that it would have harmed."""
    bystanders_unknown: bool = False
    """Whether there may be more, since the search for them did not finish."""


class StuckStatus(Record):
    phase: str | None = None
    """Stuck, Releasing, Orphaned (the object is gone, its processes are not) or Resolved."""
    act_not_before: str | None = None
    """When twice the grace period will have passed with a live kubelet. A pending SIGKILL ends the wait sooner."""
    resolved_at: str | None = None
    """When the pod was found gone."""
    diagnosis: Diagnosis | None = None
    """Why the pod is stuck."""
    evidence: Evidence | None = None
    """What the sidecar saw."""
    actions: list[ActionRecord] = []
    """What podthaw did."""
    conditions: list[Condition] = []
    """Remediation: whether podthaw is acting, and if not, why."""


class StuckPod(Record):
    metadata: Identity
    spec: StuckSpec
    status: StuckStatus = field(default_factory=StuckStatus)


def new_id() -> str:
    """For a probe, a piece of evidence or an action."""
    import uuid  # on use: a visit would have to compile it

    return uuid.uuid4().hex[:12]


def stuck_pod_of(document: Json) -> StuckPod:
    return from_json(document, StuckPod)


def stuck_pod_name(namespace: str | None, name: str, uid: str) -> str:
    return fit_name(f"{namespace}.{name}" if namespace else name, uid[:8])
