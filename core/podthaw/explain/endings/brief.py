"""An ending in one line, for lists: who ended the container, and the one fact that decides what to do."""

from podthaw.api.ending import EndedBy, Ending, EndingReason, Origin
from podthaw.api.shutdown import ShutdownReason
from podthaw.api.usage import UsageStatus
from podthaw.explain.probes.node_view import ProbeReason
from podthaw.text import format_bytes

# The gravest first: what nobody asked for, then what the program did, and last what every rollout can bring.
ENDED_BY: dict[str, str] = {
    EndedBy.PROCESS: "was killed by a process",
    EndedBy.OOM_KILLER: "was OOM-killed",
    EndedBy.FAULT: "crashed",
    EndedBy.NODE_RESTART: "was lost in a restart of its node",
    EndedBy.LIVENESS_PROBE: "was killed by its liveness probe",
    EndedBy.STARTUP_PROBE: "was killed by its startup probe",
    EndedBy.EVICTION: "was evicted",
    EndedBy.PREEMPTION: "was preempted",
    EndedBy.DEADLINE: "ran past its deadline",
    EndedBy.UNKNOWN: "ended",
    EndedBy.ITSELF: "exited by itself",
    EndedBy.GRACE_PERIOD: "was killed at the end of its grace period",
}
# These say it all.
_BY_REASON: dict[str | None, str] = {
    EndingReason.SEGFAULT: "crashed with a segmentation fault",
    EndingReason.ABORT: "aborted",
    EndingReason.BUS_ERROR: "crashed with a bus error",
    EndingReason.ILLEGAL_INSTRUCTION: "crashed on an illegal instruction",
    EndingReason.ARITHMETIC_ERROR: "crashed with an arithmetic fault",
    EndingReason.TRAP: "crashed on a trap",
    EndingReason.FORBIDDEN_SYSCALL: "was killed for a system call that seccomp forbids",
    EndingReason.CONTAINER_LIMIT: "was OOM-killed at its memory limit",
    EndingReason.POD_LIMIT: "was OOM-killed at its pod's memory limit",
    EndingReason.NODE_MEMORY: "was OOM-killed because its node ran out of memory",
    EndingReason.NODE_PRESSURE: "was evicted because its node ran short",
    EndingReason.STORAGE_LIMIT: "was evicted over a storage limit",
    EndingReason.EVICTION_API: "was evicted on request, as by a drain",
    EndingReason.TAINT: "was evicted for a taint",
    EndingReason.POD_GC: "was removed by the garbage collector",
    EndingReason.THROUGH_RUNTIME: "was stopped through the container runtime",
    EndingReason.POST_START_HOOK: "was stopped because its postStart hook failed",
    EndingReason.SANDBOX_CHANGED: "was stopped because its sandbox died or changed",
    EndingReason.NODE_SHUTDOWN: "was stopped for the shutdown of its node",
    EndingReason.CONTAINER_LOST: "was lost by the container runtime",
    EndingReason.STOPPED_BY_KUBELET: "was stopped by the kubelet, which gave no reason",
}
# These follow the words for who ended it.
_BECAUSE: dict[str | None, str] = {
    ProbeReason.FROZEN: "it was frozen",
    ProbeReason.STOPPED: "its process was stopped",
    ProbeReason.DEADLOCKED: "it was deadlocked",
    ProbeReason.BLOCKED: "it was blocked in a wait",
    ProbeReason.THROTTLED: "it was throttled by its CPU limit",
    ProbeReason.CPU_STALLED: "it waited for a CPU",
    ProbeReason.MEMORY_STALLED: "it waited for memory",
    ProbeReason.IO_STALLED: "it waited for a disk",
    ProbeReason.QUEUE_FULL: "its accept queue was full",
    ProbeReason.NOT_ACCEPTING: "it accepted no connections",
    ProbeReason.NOT_LISTENING: "nothing listened on the probe's port",
    ProbeReason.WRONG_PORT: "it listened on another port",
    ProbeReason.LOOPBACK: "it listened only on loopback",
    ProbeReason.WRONG_FAMILY: "it listened in the other IP family",
    ProbeReason.WRONG_ADDRESS: "it listened on another address",
    ShutdownReason.NO_HANDLER: "it has no handler for its stop signal",
    ShutdownReason.IGNORED: "it ignores its stop signal",
    ShutdownReason.BLOCKED: "it blocks its stop signal",
    ShutdownReason.NOT_PASSED_ON: "PID 1 does not pass the stop signal on",
    ShutdownReason.HOOK: "its preStop hook took the time",
    ShutdownReason.STOPPED_LAST: "the other containers took the time",
    ShutdownReason.CANNOT_RUN: "it could not run",
    ShutdownReason.SLOW: "it was still shutting down",
}
_SENT_FROM: dict[str | None, str] = {
    Origin.CONTAINER: " in the same container",
    Origin.POD: " in another container of its pod",
    Origin.OTHER_POD: " in another pod",
    Origin.NODE: " on the node",
}


def gravity(by: str) -> int:
    """For sorting: 0 is the gravest. Any other word counts as Unknown."""
    return list(ENDED_BY).index(by if by in ENDED_BY else EndedBy.UNKNOWN)


def _what_happened(ending: Ending) -> str:
    if ending.reason in _BY_REASON:
        return _BY_REASON[ending.reason]
    what = ENDED_BY.get(ending.by, "ended")
    if ending.reason in _BECAUSE:
        return f"{what}: {_BECAUSE[ending.reason]}"
    if ending.by == EndedBy.PROCESS and (sender := ending.sender):
        return (
            f"got {ending.signal or 'a signal'} from {sender.command or 'a process'}{_SENT_FROM.get(sender.origin, '')}"
        )
    if ending.by == EndedBy.UNKNOWN and ending.signal:
        return f"was killed by {ending.signal} from an unknown sender"
    if ending.by in (EndedBy.ITSELF, EndedBy.UNKNOWN) and ending.exit_code is not None:
        return f"{what} with code {ending.exit_code}"
    return what


def cause_in_brief(ending: Ending) -> str:
    """Only what is true of every ending that a record counts. It starts in lower case, and has no full stop."""
    return f"container {ending.container} {'probably ' if ending.is_likely else ''}{_what_happened(ending)}"


def _deciding_fact(ending: Ending, status: UsageStatus) -> str:
    """Follows `cause_in_brief`."""
    if ending.reason in (EndingReason.CONTAINER_LIMIT, EndingReason.POD_LIMIT):
        return f" of {format_bytes(status.oom.limit_bytes)}" if status.oom and status.oom.limit_bytes else ""
    if ending.reason == ProbeReason.THROTTLED:
        return f" of {status.cpu.limit_millicores}m" if status.cpu and status.cpu.limit_millicores else ""
    if ending.fault and ending.fault.library:
        return f" in {ending.fault.library}"
    if ending.by == EndedBy.PROCESS and ending.sender and (place := ending.sender.unit or ending.sender.pod):
        return f" ({place})"
    if eviction := ending.eviction:
        if eviction.limit_bytes is None:
            return f" of {eviction.resource}" if eviction.resource else ""
        volume = f" on the emptyDir {eviction.volume}" if eviction.volume else ""
        return f" of {format_bytes(eviction.limit_bytes)}{volume}"
    if ending.probe and ending.reason not in _BECAUSE:
        if ending.probe.status:
            return f", which got status {ending.probe.status}"
        return ", which timed out" if ending.probe.symptom == "Timeout" else ""
    return ""


def ending_in_brief(ending: Ending, status: UsageStatus) -> str:
    """Of a record's latest ending, whose limit, library or unit the earlier ones need not share."""
    return cause_in_brief(ending) + _deciding_fact(ending, status)
