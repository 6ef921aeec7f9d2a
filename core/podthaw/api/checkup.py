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
    backlog: int | None = None
    """How many may wait."""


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
