"""Why a container that was asked to stop has not."""

from enum import StrEnum

from podthaw.api.record import Record


class ShutdownReason(StrEnum):
    NO_HANDLER = "NoSignalHandler"
    IGNORED = "SignalIgnored"
    NOT_PASSED_ON = "SignalNotPassedOn"
    HOOK = "PreStopHook"
    SLOW = "SlowShutdown"


class Shutdown(Record):
    container: str
    """The container's name."""
    reason: str | None = None
    """NoSignalHandler, SignalIgnored, SignalNotPassedOn, PreStopHook or SlowShutdown. Absent if that could not be read."""
    command: str | None = None
    """The short name of its PID 1."""
    child: str | None = None
    """For SignalNotPassedOn: the process that should have got the signal."""
    grace_seconds: int | None = None
    """How long it is given."""
