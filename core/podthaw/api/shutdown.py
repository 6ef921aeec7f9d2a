"""Why a container that was asked to stop has not, and pods whose processes outlive a force deletion."""

from enum import StrEnum

from podthaw.api.record import Record

# The reasons of the Events about a pod whose object is gone.
PROCESSES_STILL_RUN = "ProcessesStillRun"
PROCESSES_ENDED = "ProcessesEnded"


class ShutdownReason(StrEnum):
    NO_HANDLER = "NoSignalHandler"
    IGNORED = "SignalIgnored"
    BLOCKED = "SignalBlocked"
    NOT_PASSED_ON = "SignalNotPassedOn"
    HOOK = "PreStopHook"
    STOPPED_LAST = "StoppedLast"
    CANNOT_RUN = "CannotRun"
    SLOW = "SlowShutdown"


class Hindrance(StrEnum):
    FROZEN = "Frozen"
    STOPPED = "Stopped"
    UNINTERRUPTIBLE = "Uninterruptible"


class Shutdown(Record):
    container: str
    """The container's name."""
    reason: str | None = None
    """NoSignalHandler, SignalIgnored, SignalBlocked, SignalNotPassedOn, PreStopHook, StoppedLast, CannotRun or SlowShutdown. Absent if that could not be read."""
    command: str | None = None
    """The short name of the process that the reason is about: PID 1, or one to which PID 1 passed the signal."""
    child: str | None = None
    """For SignalNotPassedOn: the process that should have got the signal. For SlowShutdown: one that may not have."""
    grace_seconds: int | None = None
    """How long it is given."""
    signal: str | None = None
    """The signal that asks it to stop. Where none was seen, the spec's stopSignal or SIGTERM is assumed."""
    is_pid_1: bool | None = None
    """Whether command is PID 1 of its PID namespace, for which the kernel drops a signal that has no handler."""
    has_handler: bool | None = None
    """Whether command catches the signal, or waits for it."""
    hindrance: str | None = None
    """For CannotRun: Frozen, Stopped or Uninterruptible."""
    delay_seconds: int | None = None
    """How much of the grace period had passed when the signal came, if a hook or the other containers held it back."""
    millicores: int | None = None
    """For SlowShutdown: the container's CPU use since the look before."""
    is_likely: bool = False
    """True if the evidence fits, and would fit another reason too."""


class ForceDeleted(Record):
    pod_uid: str
    """The pod's UID."""
    pod_name: str
    """The pod's name."""
    processes: int
    """How many processes still run in its containers."""
    deleted_at: str
    """When its object was found gone."""
    killed_by: str
    """When the kubelet should have killed them at the latest."""
    namespace: str | None = None
    """The pod's namespace."""
