"""A checkup: one cheap look at a container from its node. It reads /proc and the cgroup, and runs no tool."""

from enum import StrEnum

from podthaw.api.record import Record


class WaitObject(StrEnum):
    FILE_LOCK = "FileLock"
    SOCKET = "Socket"
    PIPE = "Pipe"
    CHILD = "Child"
    FUTEX = "Futex"
    DISK = "Disk"
    OTHER = "Other"


class Standstill(StrEnum):
    """Why a thread is not running, the gravest first."""

    DEADLOCKED = "Deadlocked"
    BLOCKED = "Blocked"
    UNCLEAR = "Unclear"
    WAITS_FOR_WORK = "WaitsForWork"
    RESTS = "Rests"


class ThreadWait(Record):
    pid: int
    """The process, by its ID on the node."""
    command: str
    """Its short name."""
    tid: int
    """The first of the threads."""
    threads: int
    """How many of its threads wait for the same thing."""
    kind: str
    """FileLock, Socket, Pipe, Child, Futex, Disk or Other."""
    standstill: str
    """Deadlocked, Blocked, WaitsForWork, Rests, or Unclear where a fault and a wait for work look the same."""
    waits_for: str
    """What they wait for, in words, with its holder or its peer."""


class Listener(Record):
    address: str
    """The address that it is bound to, such as 0.0.0.0, :: or 127.0.0.1."""
    port: int
    """Its TCP port."""
    queued: int | None = None
    """Connections that wait to be accepted."""
    is_own: bool | None = None
    """In a checkup: whether a process of that container holds it. Absent if that could not be read."""


class Checkup(Record):
    container: str
    """The container's name."""
    at: str
    """When it was taken."""
    listeners: list[Listener] | None = None
    """The TCP listeners in the pod's network. Absent if they could not be read."""
    waits: list[ThreadWait] | None = None
    """What its sleeping threads waited for, the gravest first. Absent if they were not read."""
    frozen: bool | None = None
    """Whether its cgroup was frozen."""
    millicores: int | None = None
    """Its CPU use in the seconds before."""
    limit_millicores: int | None = None
    """Its CPU limit. Absent when there is none."""
    throttled_percent: int | None = None
    """The share of its quota periods that were throttled in those seconds."""
    throttled_time_percent: int | None = None
    """The share of those seconds in which it was throttled."""
    is_idle: bool | None = None
    """Whether it used next to no CPU during the look itself."""
    cpu_stall_percent: int | None = None
    """The share of those seconds in which one of its tasks waited for a CPU. Absent without cgroup v2 and PSI."""
    memory_stall_percent: int | None = None
    """The share in which one waited for memory."""
    io_stall_percent: int | None = None
    """The share in which one waited for I/O."""
    stopped: str | None = None
    """The short name of a process of it that a signal or a tracer had stopped."""
    listen_overflows: int | None = None
    """Connections that full accept queues in the pod's network dropped since the look before."""
    peers: list[str] = []
    """The addresses, with their ports, that its threads were connecting to or awaited an answer from."""
    is_stopping: bool = False
    """True if it had been sent its stop signal, so that it may have closed listeners."""
