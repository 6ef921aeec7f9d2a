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
    UNKNOWN = "Unknown"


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
    """The instruction's place in that file, in hexadecimal."""


class FailedProbe(Record):
    request: str | None = None
    """What the probe asks, such as GET :8080/healthz."""
    port: int | None = None
    """Its port."""
    timeout_seconds: int | None = None
    """How long it waits for an answer."""
    symptom: str | None = None
    """How it failed according to the kubelet's Event, as one word. Its output is never kept."""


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
    """Itself, Fault, OOMKiller, LivenessProbe, StartupProbe, Eviction, Preemption, GracePeriod, Process, NodeRestart or Unknown."""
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
    started_at: str | None = None
    """When that run of the container began."""
    fault: Fault | None = None
    """For Fault: where, from the kernel's log."""
    probe: FailedProbe | None = None
    """For LivenessProbe and StartupProbe: that probe."""
    checkup: Checkup | None = None
    """The last look at the container while its probe failed."""
    shutdown: Shutdown | None = None
    """If it took its whole grace period: why."""
    recent: list[Occurrence] = []
    """The latest of the endings that count holds, the oldest first."""
