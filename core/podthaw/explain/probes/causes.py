"""The causes of a failing probe, and the form in which a rule gives one."""

from collections.abc import Sequence
from typing import NamedTuple

from podthaw.api import usage
from podthaw.api.evidence import Quote
from podthaw.explain.crashing.log_errors import LogError
from podthaw.explain.finding import CauseWord
from podthaw.explain.probes.node_view import ProbeReason

# How long a container that has not been killed must have been failing before a cause is told.
AT_ONCE = 0
SOON = 30  # the evidence is good, but the first seconds of a normal start can look the same
PATIENTLY = 180  # a slow start looks the same

BIND_ALL_ADDRESSES = (
    "Make it listen on 0.0.0.0 or [::], and not on loopback, by its flag or setting for the bind address."
)


class ProbeCause(CauseWord):
    WRONG_PORT = "ProbeWrongPort"
    WRONG_PROTOCOL = "ProbeWrongProtocol"
    WRONG_PATH = "ProbeWrongPath"
    WRONG_HOST = "ProbeWrongHost"
    UNAUTHORIZED = "ProbeUnauthorized"
    REJECTED = "ProbeRejected"
    TOO_EARLY = "ProbeKillsSlowStart"
    TOO_LATE = "ProbeDelayTooLong"
    TIMEOUT = "ProbeTimeout"
    UNREACHABLE = "ProbeCannotReachPod"
    COMMAND_MISSING = "ProbeCommandMissing"
    COMMAND_FAILS = "ProbeCommandFails"
    FAILS = "ProbeFails"
    LOOPBACK = "ListensOnLoopback"
    IPV4_ONLY = "ListensOnIPv4Only"
    NOT_LISTENING = "NotListening"
    OTHER_ADDRESS = "ListensOnOtherAddress"
    NOT_ACCEPTING = "NotAccepting"
    DEADLOCKED = "Deadlocked"
    BLOCKED = "Blocked"
    STOPPED = "Stopped"
    UNHEALTHY = "AppReportsUnhealthy"
    GATE = "ReadinessGateNotMet"
    MARKED_NOT_READY = "PodMarkedNotReady"


# Each with how long a container that has not been killed must have been failing. A condition keeps its name.
CAUSES_BY_NODE_VIEW: dict[str | None, tuple[str, int]] = {
    ProbeReason.FROZEN: (usage.FROZEN, AT_ONCE),
    ProbeReason.STOPPED: (ProbeCause.STOPPED, AT_ONCE),
    ProbeReason.DEADLOCKED: (ProbeCause.DEADLOCKED, AT_ONCE),
    ProbeReason.BLOCKED: (ProbeCause.BLOCKED, SOON),
    ProbeReason.THROTTLED: (usage.THROTTLED, SOON),
    ProbeReason.CPU_STALLED: (usage.CPU_CONTENDED, SOON),
    ProbeReason.MEMORY_STALLED: (usage.MEMORY_STALLED, SOON),
    ProbeReason.IO_STALLED: (usage.IO_STALLED, SOON),
    ProbeReason.QUEUE_FULL: (usage.LISTEN_OVERFLOW, SOON),
    ProbeReason.NOT_ACCEPTING: (ProbeCause.NOT_ACCEPTING, 2 * SOON),
    ProbeReason.NOT_LISTENING: (ProbeCause.NOT_LISTENING, PATIENTLY),
    ProbeReason.WRONG_PORT: (ProbeCause.WRONG_PORT, AT_ONCE),
    ProbeReason.LOOPBACK: (ProbeCause.LOOPBACK, AT_ONCE),
    ProbeReason.WRONG_FAMILY: (ProbeCause.IPV4_ONLY, AT_ONCE),
    ProbeReason.WRONG_ADDRESS: (ProbeCause.OTHER_ADDRESS, AT_ONCE),
}


class Verdict(NamedTuple):
    cause: str
    why: str  # follows a sentence that names the container and the probe
    step: str
    patience: int = AT_ONCE
    is_likely: bool = False
    quotes: Sequence[Quote] = ()
    error: LogError | None = None  # in the app's log. It brings its own words and step
