"""How a container ended: `status.ending` of a PodSnapshot with the reason Ended.

The rest of that status is the pod's last minute, with `oom` for an OOM kill.
"""

from enum import StrEnum

from podthaw.api.checkup import Checkup
from podthaw.api.record import Record
from podthaw.api.shutdown import Shutdown


class EndedBy(StrEnum):
    ITSELF = "Itself"
    FAULT = "Fault"
    OOM_KILLER = "OOMKiller"
    LIVENESS_PROBE = "LivenessProbe"
    STARTUP_PROBE = "StartupProbe"
    EVICTION = "Eviction"
    PREEMPTION = "Preemption"
    GRACE_PERIOD = "GracePeriod"
    PROCESS = "Process"
    NODE_RESTART = "NodeRestart"
    DEADLINE = "Deadline"
    UNKNOWN = "Unknown"


class EndingReason(StrEnum):
    """The narrower words. Those of a probe's kill come from its checkup, and those of GracePeriod are ShutdownReasons."""

    # Itself
    COMPLETED = "Completed"
    ERROR = "Error"
    # Fault
    SEGFAULT = "Segfault"
    ABORT = "Abort"
    BUS_ERROR = "BusError"
    ILLEGAL_INSTRUCTION = "IllegalInstruction"
    ARITHMETIC_ERROR = "ArithmeticError"
    TRAP = "Trap"
    FORBIDDEN_SYSCALL = "ForbiddenSyscall"
    # OOMKiller
    CONTAINER_LIMIT = "ContainerLimit"
    POD_LIMIT = "PodLimit"
    NODE_MEMORY = "NodeMemory"
    # Eviction
    NODE_PRESSURE = "NodePressure"
    STORAGE_LIMIT = "StorageLimit"
    EVICTION_API = "EvictionAPI"
    TAINT = "Taint"
    POD_GC = "PodGC"
    # Preemption
    SCHEDULER = "Scheduler"
    CRITICAL_POD = "CriticalPod"
    # Process
    FROM_CONTAINER = "FromContainer"
    FROM_POD = "FromPod"
    FROM_OTHER_POD = "FromOtherPod"
    FROM_NODE = "FromNode"
    THROUGH_RUNTIME = "ThroughRuntime"
    POST_START_HOOK = "PostStartHook"
    SANDBOX_CHANGED = "SandboxChanged"
    # NodeRestart
    REBOOT = "Reboot"
    NODE_SHUTDOWN = "NodeShutdown"
    # Unknown
    CONTAINER_LOST = "ContainerLost"
    STOPPED_BY_KUBELET = "StoppedByKubelet"
    NOT_TRACED = "NotTraced"
    NO_SENDER = "NoSender"


class Origin(StrEnum):
    """Where the sender of a signal ran."""

    CONTAINER = "Container"
    POD = "Pod"
    OTHER_POD = "OtherPod"
    RUNTIME = "Runtime"
    NODE = "Node"


class Sender(Record):
    pid: int | None = None
    """Its process ID on the node."""
    command: str | None = None
    """The kernel's short name. Absent, as is pid, for a process of another namespace's pod."""
    origin: str | None = None
    """Where it ran: Container (the same one), Pod, OtherPod, Runtime or Node."""
    parent: str | None = None
    """Its parent's short name."""
    unit: str | None = None
    """For a process on the node, its service or login session, such as cron.service."""
    pod: str | None = None
    """For OtherPod, that pod's name, if it is in the same namespace."""


class Fault(Record):
    command: str
    """The short name of the thread that faulted."""
    kind: str | None = None
    """As the kernel logged it, such as segfault or invalid opcode."""
    address: str | None = None
    """The address that it tried to reach, in hexadecimal."""
    access: str | None = None
    """Read, Write or Execute."""
    library: str | None = None
    """The file of the code that faulted."""
    offset: str | None = None
    """The instruction's place in that file, in hexadecimal. Only newer kernels log it."""
    mapping_offset: str | None = None
    """Otherwise its place in that file's mapping, which often begins some pages into the file."""


class Eviction(Record):
    resource: str | None = None
    """What ran short, such as memory or ephemeral-storage."""
    volume: str | None = None
    """The emptyDir that outgrew its sizeLimit."""
    container: str | None = None
    """The container that outgrew its limit, or that used most. Absent where that is said of the pod."""
    limit_bytes: int | None = None
    """The limit that was passed."""
    used_bytes: int | None = None
    """What that container or the pod used."""
    request_bytes: int | None = None
    """What it had requested."""
    available_bytes: int | None = None
    """What the node had left."""
    threshold_bytes: int | None = None
    """The kubelet evicts when less than this is left."""
    heaviest_user: str | None = None
    """Who had taken the most of it, in words. A pod of another namespace is not named."""
    is_heaviest_user: bool | None = None
    """Whether that was the evicted pod itself."""


class FailedProbe(Record):
    request: str | None = None
    """What the probe asks, such as HTTP GET /healthz on port 8080."""
    port: int | None = None
    """Its port."""
    timeout_seconds: int | None = None
    """How long it waits for an answer."""
    symptom: str | None = None
    """How it failed according to the kubelet's Event, as one word. Its output is never kept."""
    status: int | None = None
    """The HTTP status, if the program answered with one."""
    seen: str | None = None
    """What the node saw while it failed, in words. The ending's reason is the same as one word."""
    is_likely: bool = False
    """True if what was seen may not be why it failed."""


class Occurrence(Record):
    at: str
    """When the container ended."""
    pod_name: str
    """Its pod."""
    node_name: str
    """That pod's node."""
    container_id: str | None = None
    """The start of the runtime's ID."""


class Ending(Record):
    container: str
    """The container's name."""
    at: str
    """When it last ended this way. The details are those of that time."""
    by: str
    """Itself, Fault, OOMKiller, LivenessProbe, StartupProbe, Eviction, Preemption, GracePeriod, Process, NodeRestart, Deadline or Unknown."""
    count: int
    """How often this container of the workload has ended this way."""
    first_at: str
    """When it first did."""
    reason: str | None = None
    """A narrower word, such as Deadlocked for a probe's kill."""
    message: str | None = None
    """The same for people."""
    is_likely: bool = False
    """True if the evidence fits, and would fit another cause too."""
    exit_code: int | None = None
    """As the runtime reports it."""
    signal: str | None = None
    """The signal that ended it or asked it to end, such as SIGKILL. Absent if the program only exited with such a code."""
    sender: Sender | None = None
    """The process that sent that signal."""
    child: str | None = None
    """The short name of the process that got that signal, if it was not the container's first."""
    killed_after_seconds: int | None = None
    """If it was asked to stop and then got SIGKILL: the time between the two."""
    started_at: str | None = None
    """When that run of the container began."""
    fault: Fault | None = None
    """For Fault: where, from the kernel's log."""
    eviction: Eviction | None = None
    """For an eviction by the kubelet: the facts of its message."""
    deadline_seconds: int | None = None
    """For Deadline: the pod's activeDeadlineSeconds."""
    probe: FailedProbe | None = None
    """For LivenessProbe and StartupProbe: that probe."""
    checkup: Checkup | None = None
    """The last look at the container while its probe failed."""
    shutdown: Shutdown | None = None
    """If it took its whole grace period: why."""
    recent: list[Occurrence] = []
    """The latest of the endings that count holds, the oldest first."""
