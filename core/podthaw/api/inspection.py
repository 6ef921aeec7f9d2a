"""PodInspection."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from podthaw.api.checkup import ThreadWait
from podthaw.api.config import ConfigSpec, Name
from podthaw.api.record import GROUP, Identity, Record
from podthaw.api.usage import UsageStatus

MAX_INSPECTION_SECONDS = 30
SAMPLES_PER_SECOND = 99  # not 100, which would fall in step with timers
# A namespace opts in by setting these to "true".
ARGUMENTS_ANNOTATION = f"{GROUP}/inspect-arguments"
JVMS_ANNOTATION = f"{GROUP}/inspect-jvms"


class InspectionPhase(StrEnum):
    RUNNING = "Running"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Activity(StrEnum):
    IDLE = "Idle"
    FROZEN = "Frozen"
    POLLING = "Polling"
    SPINNING = "Spinning"
    FORKING = "Forking"
    IN_KERNEL = "InKernel"
    WAITING = "Waiting"
    CANNOT_TELL = "CannotTell"
    COMPUTING = "Computing"
    BLOCKED = "Blocked"
    DEADLOCKED = "Deadlocked"


class InspectionSpec(Record):
    pod_name: Name
    """A pod in the same namespace."""
    seconds: Annotated[int, Meta(ge=1, le=MAX_INSPECTION_SECONDS)] = 5
    """How long to watch it."""
    node_name: str | None = None
    """The pod's node. The operator fills this in."""


class Function(Record):
    name: str
    """The symbol, or the binary in brackets where it has no symbols."""
    kernel: bool
    """Whether it is in the kernel."""
    samples: int
    """CPU samples that landed in it."""
    file: str | None = None
    """Its source file, for Python and JavaScript."""
    line: int | None = None
    """For Python its hottest line, and for JavaScript its first."""
    caller: str | None = None
    """The function above it in most stacks, where that has a name. In compiled code it can be the caller's caller."""


class Stack(Record):
    frames: list[str]
    """The thread's name, then the functions, outermost first. Kernel functions end in _[k]."""
    samples: int
    """CPU samples with this stack."""


class Syscall(Record):
    name: str
    """The system call, or "other" for all that are not counted by name."""
    count: int
    """How often it was entered."""


class Wait(Record):
    function: str
    """The kernel function."""
    threads: int
    """Threads that were in uninterruptible sleep there."""
    blocker: str | None = None
    """What they waited for, where that is known: FUSE, NFS, CIFS, Ceph, FrozenFilesystem or BlockDevice."""


class Profile(Record):
    source: str
    """perf, or proc where perf is not available."""
    note: str | None = None
    """What is missing, and why."""
    samples: int | None = None
    """CPU samples taken, at 99 a second."""
    functions: list[Function] = []
    """Where the CPU went, hottest first."""
    stacks: list[Stack] = []
    """The same by call stack, for a flame graph."""
    syscalls: list[Syscall] = []
    """System calls, most frequent first."""
    waits: list[Wait] = []
    """Where threads spent most of the time in uninterruptible sleep."""
    truncated: bool = False
    """Whether rare stacks were left out."""
    thread_waits: list[ThreadWait] = []
    """What the threads that slept at the end waited for, the gravest first."""


class InspectionStatus(Record):
    phase: str | None = None
    """Running, Succeeded or Failed."""
    activity: str | None = None
    """Idle, Frozen, Polling, Spinning, Forking, Computing, InKernel, Waiting, Blocked, Deadlocked or CannotTell."""
    verdict: str | None = None
    """What the pod is doing, in words, or why the inspection failed."""
    usage: UsageStatus | None = None
    """The whole process tree, with every thread."""
    profile: Profile | None = None
    """Functions and system calls."""


class PodInspection(Record):
    metadata: Identity
    spec: InspectionSpec
    status: InspectionStatus = field(default_factory=InspectionStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in (InspectionPhase.SUCCEEDED, InspectionPhase.FAILED)


def why_inspections_are_off(config: ConfigSpec) -> str | None:
    """Why every inspection is refused, if it is. Whoever sets the mode Off expects podthaw to run nothing on a pod."""
    if not config.inspection.enabled:
        return "inspections are turned off in this cluster: the PodthawConfig has inspection.enabled: false"
    if config.remediation.mode == "Off":
        return "inspections are turned off in this cluster: remediation.mode is Off. The mode DryRun allows them"
    return None
