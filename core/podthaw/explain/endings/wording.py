"""An ending in words: who ended the container, the deciding facts, and what of its last minute bears on it.

The text is stored, and read days later for a record that holds many endings. So it has no count and no relative time.
"""

from collections.abc import Callable

from podthaw.api.ending import EndedBy, Ending, EndingReason, Eviction, Fault, Origin, Sender
from podthaw.api.record import parse_time
from podthaw.api.usage import (
    DEAD_MOUNT,
    HUNG,
    NEAR_MEMORY_LIMIT,
    NEAR_OPEN_FILES_LIMIT,
    NEAR_PORT_LIMIT,
    NEAR_TASK_LIMIT,
    PEER_UNANSWERED,
    TMPFS_FULL,
    Oom,
    OomScope,
    UsageStatus,
)
from podthaw.explain.endings.run import signal_name, signal_of_exit_code
from podthaw.explain.endings.shutdown import shutdown_in_words
from podthaw.text import as_text, count, duration_in_words, format_byte_rate, format_bytes
from podthaw.usage.oom import describe_memory_parts, died_of_dirty_pages, outlives_restarts

_NULL_PAGE = 0x1000
_TRACED_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGABRT", "SIGSEGV")  # whoever sends them
_EARLIER_OOM_KILL = "One of its processes had been OOM-killed earlier in that run."
# The conditions under which a program gives up or crashes, each as the end of "At the time, ...".
_CONDITIONS_THAT_END_PROGRAMS = {
    DEAD_MOUNT: "one of the pod's mounts no longer worked",
    HUNG: "a process of the pod hung on a filesystem or a device",
    TMPFS_FULL: "a tmpfs of the pod, such as /dev/shm, was nearly full",
    NEAR_OPEN_FILES_LIMIT: "a process of the pod was running out of file descriptors",
    NEAR_TASK_LIMIT: "the pod was running out of PIDs",
    NEAR_PORT_LIMIT: "the pod was running out of local ports",
    PEER_UNANSWERED: "a peer or a DNS server did not answer the pod",
    NEAR_MEMORY_LIMIT: "the pod's memory was near a limit",
}
_FAULTS: dict[str | None, str] = {
    EndingReason.SEGFAULT: "a segmentation fault",
    EndingReason.BUS_ERROR: "a bus error",
    EndingReason.ILLEGAL_INSTRUCTION: "an illegal instruction",
    EndingReason.ARITHMETIC_ERROR: "an arithmetic fault",
    EndingReason.TRAP: "a trap",
    EndingReason.FORBIDDEN_SYSCALL: "a system call that its seccomp profile forbids",
}
_ACCESSES: dict[str | None, str] = {"Read": "read", "Write": "write to", "Execute": "execute"}
_SYMPTOMS: dict[str | None, str] = {
    "Refused": "was refused",
    "NoGrpcConnection": "got no connection",
    "Unreachable": "could not connect",
    "Closed": "was hung up on",
    "NotServing": "got NOT_SERVING",
    "UnknownPortName": "names a port that the container does not declare",
    "CommandNeedsAShell": "has a command that needs a shell",
    "CommandCannotRun": "has a command that cannot run",
    "AnswersInTls": "was answered in TLS",
    "AnswersWithoutTls": "was answered without TLS",
    "AnswersInHttp2": "was answered in HTTP/2",
    "AnswersInHttp1": "was answered in HTTP/1",
    "AnswersOtherwise": "was answered in another protocol",
    "TlsRefused": "failed the TLS handshake",
    "LoginRefused": "was refused its login",
    "NoHealthService": "found no gRPC health service",
    "RedirectLoop": "was redirected in a loop",
    "HostUnknown": "names a host that does not resolve",
}
_REMOVALS: dict[str | None, str] = {
    EndingReason.EVICTION_API: "was evicted through the Eviction API, as by a drain or an autoscaler",
    EndingReason.TAINT: "was evicted for a NoExecute taint that it did not tolerate",
    EndingReason.POD_GC: "was removed by the garbage collector, as when its node is gone or out of service",
    EndingReason.SCHEDULER: "was preempted by the scheduler, for a pod of higher priority",
    EndingReason.CRITICAL_POD: "was preempted by the kubelet, to make room for a critical pod",
    EndingReason.NODE_SHUTDOWN: "was ended for the shutdown of its node",
}


def _code(ending: Ending) -> str:
    return "" if ending.exit_code is None else f" (exit code {ending.exit_code})"


def _after(ending: Ending) -> str:
    try:
        seconds = parse_time(ending.at) - parse_time(ending.started_at or "")
    except ValueError:
        return ""
    return " within a second of its start" if seconds < 1 else f" after a run of {duration_in_words(seconds)}"


def _probably(ending: Ending) -> str:
    return "probably " if ending.is_likely else ""


def _had_an_oom_kill(status: UsageStatus) -> bool:
    return status.oom is not None and status.ending is not None and status.oom.container == status.ending.container


def _last_minute(status: UsageStatus) -> str:
    raised = {condition.type for condition in status.conditions if condition.status == "True"}
    facts = [fact for kind, fact in _CONDITIONS_THAT_END_PROGRAMS.items() if kind in raised]
    if _had_an_oom_kill(status):
        return _EARLIER_OOM_KILL
    return f"At the time, {', and '.join(facts[:2])}." if facts else ""


def _how_it_stopped(ending: Ending) -> str:
    """For a container that the runtime stopped."""
    if ending.signal == "SIGKILL" and ending.killed_after_seconds is not None:
        waited = count(ending.killed_after_seconds, "second")
        return f"It did not stop when asked, and got SIGKILL {waited} later{_code(ending)}."
    if ending.signal == "SIGKILL":
        return f"It got SIGKILL{_code(ending)}."
    if ending.exit_code is None:
        return ""
    on_signal = f" on {ending.signal}" if ending.signal else ""
    return f"It exited with code {ending.exit_code}{on_signal}."


def _itself(ending: Ending, status: UsageStatus) -> list[str]:
    first = f"Container {ending.container} exited with code {ending.exit_code} by itself{_after(ending)}"
    first += ", though it is meant to keep running." if ending.exit_code == 0 else "."
    if ending.is_likely:
        second = "It may have obeyed a probe's SIGTERM: neither a trace of its signals nor the Events rule that out."
    elif number := signal_of_exit_code(ending.exit_code):
        name = signal_name(number)
        second = f"That code looks like {name}, but its first process called exit"
        second += ", and no such signal was seen." if name in _TRACED_SIGNALS else ", perhaps with the code of a child."
    else:
        second = ""
    return [first, second, _last_minute(status)]


def _is_near_null(address: str) -> bool:
    try:
        return int(address, 16) < _NULL_PAGE
    except ValueError:
        return False


def _fault_in_words(fault: Fault) -> str:
    if fault.address:
        null = " (a null pointer)" if _is_near_null(fault.address) else ""
        did = f"tried to {_ACCESSES.get(fault.access, 'reach')} address {as_text(fault.address)}{null}"
    else:
        did = f"faulted ({as_text(fault.kind)})" if fault.kind else "faulted"
    where = f", in {as_text(fault.library)}" if fault.library else ""
    if fault.offset:
        where += f" at offset {as_text(fault.offset)}"
    elif fault.mapping_offset:
        where += f" at offset {as_text(fault.mapping_offset)} of its code segment"
    return f"The thread {as_text(fault.command)} {did}{where}."


def _fault(ending: Ending, status: UsageStatus) -> list[str]:
    who = f"Container {ending.container}"
    if ending.reason == EndingReason.ABORT:
        first = f"{who} {_probably(ending)}aborted{_after(ending)}{_code(ending)}, as on a failed assertion or an uncaught exception."
        is_disguised = ending.signal not in (None, "SIGABRT")
        second = f"The kernel drops a PID 1's SIGABRT, so it died of {ending.signal}." if is_disguised else ""
        return [first, second, _last_minute(status)]
    what = _FAULTS.get(ending.reason, "a fault")
    first = f"{who} {_probably(ending)}crashed with {what}{_after(ending)}{_code(ending)}."
    if ending.fault:
        second = _fault_in_words(ending.fault)
    elif ending.reason in (EndingReason.BUS_ERROR, EndingReason.FORBIDDEN_SYSCALL):  # not logged as a rule
        second = ""
    else:
        second = "The kernel's log gave no address: it is rate-limited, skips a fault that the program catches, and is off on arm64."
    return [first, second, _last_minute(status)]


def _whose_memory(oom: Oom) -> str:
    limit = f" of {format_bytes(oom.limit_bytes)}" if oom.limit_bytes else ""
    if oom.scope == OomScope.CONTAINER:
        return f" at its memory limit{limit}"
    if oom.scope == OomScope.POD:
        return f" at its pod's memory limit{limit}"
    if oom.scope == OomScope.NODE and limit:
        return f" because the node's pods together reached their limit{limit}"
    return " because the node ran out of memory" if oom.scope == OomScope.NODE else ""


def _oom_killer(ending: Ending, status: UsageStatus) -> list[str]:
    oom = status.oom or Oom()
    who = f"Container {ending.container}"
    if ending.is_likely:
        first = f"{who} probably ended{_code(ending)} because one of its processes was OOM-killed{_whose_memory(oom)}."
    else:
        first = f"{who} was OOM-killed{_whose_memory(oom)}{_after(ending)}{_code(ending)}."
    if not oom.victims:
        limit = status.memory.limit_bytes if status.memory else None
        return [first, f"Its memory limit was {format_bytes(limit)}." if limit else ""]
    victim = oom.victims[0]
    second = (
        f"The kernel chose {as_text(victim.command)} (PID {victim.pid}), which held {format_bytes(victim.rss_bytes)}."
    )
    facts = []
    if oom.memory and (parts := describe_memory_parts(oom.memory)):
        facts.append(f"was {parts}")
    if oom.memory_volumes:
        return [first, f"The memory {facts[0]}." if facts else second, outlives_restarts(oom.memory_volumes)]
    if died_of_dirty_pages(oom):  # the growth leaves the cache out, and would mislead
        facts.append("most of it was dirty pages that waited to be written")
    elif oom.grew_from_bytes is not None and oom.grew_in_seconds:
        facts.append(
            f"had grown from {format_bytes(oom.grew_from_bytes)} within {duration_in_words(oom.grew_in_seconds)}"
        )
    elif oom.memory and oom.memory.growth_bytes_per_second:
        facts.append(f"had been growing by {format_byte_rate(oom.memory.growth_bytes_per_second)}")
    return [first, second, f"The memory {', and '.join(facts)}." if facts else ""]


def _probe(ending: Ending, status: UsageStatus) -> list[str]:
    role = "startup" if ending.by == EndedBy.STARTUP_PROBE else "liveness"
    first = f"Container {ending.container} was {_probably(ending)}killed by its {role} probe"
    probe = ending.probe
    if probe is None:
        return [f"{first}.", _how_it_stopped(ending)]
    if probe.request:
        first += f" ({as_text(probe.request)})"
    if probe.status:
        first += f", which got status {probe.status}"
    elif probe.symptom == "Timeout":
        first += f", which got no answer in {count(probe.timeout_seconds or 1, 'second')}"
    elif probe.symptom in _SYMPTOMS:
        first += f", which {_SYMPTOMS[probe.symptom]}"
    if _had_an_oom_kill(status):
        return [f"{first}.", _EARLIER_OOM_KILL, probe.seen or _how_it_stopped(ending)]
    return [f"{first}.", probe.seen or "", _how_it_stopped(ending)]


def _eviction_in_words(eviction: Eviction) -> tuple[str, str]:
    """Why the kubelet evicted, as a clause, and a sentence on the pod's own share."""
    if eviction.limit_bytes is not None:
        limit = format_bytes(eviction.limit_bytes)
        if eviction.volume:
            return f"the emptyDir {as_text(eviction.volume)} outgrew its sizeLimit of {limit}", ""
        whose = f"container {as_text(eviction.container)}" if eviction.container else "the pod"
        return f"{whose} outgrew its ephemeral-storage limit of {limit}", ""
    why = f"the node was low on {as_text(eviction.resource or 'a resource')}"
    if eviction.available_bytes is not None and eviction.threshold_bytes is not None:
        why += f", with {format_bytes(eviction.available_bytes)} left of the {format_bytes(eviction.threshold_bytes)} that must stay free"
    heaviest = f"The heaviest user was {as_text(eviction.heaviest_user)}." if eviction.heaviest_user else ""
    if eviction.used_bytes is None:
        return why, heaviest
    who = f"Container {as_text(eviction.container)}" if eviction.container else "The pod"
    request = f"a request of {format_bytes(eviction.request_bytes)}" if eviction.request_bytes else "no request"
    return why, f"{who} used {format_bytes(eviction.used_bytes)}, with {request}. {heaviest}".rstrip()


def _removal(ending: Ending, status: UsageStatus) -> list[str]:
    share = ""
    if ending.eviction:
        why, share = _eviction_in_words(ending.eviction)
        what = f"was evicted by the kubelet: {why}"
    elif ending.by == EndedBy.DEADLINE:
        limit = f" of {ending.deadline_seconds:,}" if ending.deadline_seconds else ""
        what = f"ran longer than its activeDeadlineSeconds{limit}"
    else:
        what = _REMOVALS.get(ending.reason, "was evicted by the kubelet")
    stop = _how_it_stopped(ending)
    if share:  # its subject can be another container
        return [f"Container {ending.container} was stopped{_code(ending)} because its pod {what}.", share]
    held = shutdown_in_words(ending.shutdown)[0] if ending.shutdown and ending.shutdown.reason else ""
    return [f"Container {ending.container} was stopped because its pod {what}.", stop, held]


def _node_restart(ending: Ending, status: UsageStatus) -> list[str]:
    if ending.reason == EndingReason.NODE_SHUTDOWN:
        return _removal(ending, status)
    if ending.is_likely:
        return [f"Container {ending.container} ended around a reboot of its node{_code(ending)}, probably for that."]
    return [
        f"Container {ending.container} was running when its node went down, and the node has booted since.",
        "The time of this ending is when the runtime noticed.",
    ]


def _grace_period(ending: Ending, status: UsageStatus) -> list[str]:
    shutdown = ending.shutdown
    seconds = (shutdown.grace_seconds if shutdown else None) or ending.killed_after_seconds
    period = f" of {count(seconds, 'second')}" if seconds else ""
    first = f"Container {ending.container} did not stop within its grace period{period}, and was {_probably(ending)}killed with SIGKILL."
    return [first, shutdown_in_words(shutdown)[0] if shutdown and shutdown.reason else ""]


def _sender_in_words(sender: Sender) -> str:
    ids = [f"PID {sender.pid}" if sender.pid else "", f"child of {as_text(sender.parent)}" if sender.parent else ""]
    details = ", ".join(filter(None, ids))
    who = as_text(sender.command) if sender.command else "a process"
    if details:
        who += f" ({details})"
    if sender.origin == Origin.CONTAINER:
        return f"{who} in the same container"
    if sender.origin == Origin.POD:
        return f"{who} in another container of its pod"
    if sender.origin == Origin.OTHER_POD:
        return f"{who} in the pod {sender.pod}" if sender.pod else f"{who} in a pod that is not known in this namespace"
    return f"{who} on the node, in {as_text(sender.unit)}" if sender.unit else f"{who} on the node"


def _process(ending: Ending, status: UsageStatus) -> list[str]:
    who = f"Container {ending.container}"
    if ending.reason == EndingReason.POST_START_HOOK:
        return [f"{who} was stopped by the kubelet because its postStart hook failed.", _how_it_stopped(ending)]
    if ending.reason == EndingReason.SANDBOX_CHANGED:
        return [
            f"{who} was stopped by the kubelet because its pod's sandbox had died or changed.",
            _how_it_stopped(ending),
        ]
    if ending.reason == EndingReason.THROUGH_RUNTIME:
        first = f"{who} was stopped through the container runtime, as by crictl stop, and no probe, deletion or eviction was seen to ask for that."
        return [first, _how_it_stopped(ending)]
    signal = f"{ending.signal or 'a signal'} from {_sender_in_words(ending.sender or Sender())}"
    if ending.child:
        return [
            f"{who} {_probably(ending)}ended{_code(ending)} because its process {as_text(ending.child)} got {signal}."
        ]
    return [f"{who} was {_probably(ending)}ended{_code(ending)} by {signal}."]


def _unknown(ending: Ending, status: UsageStatus) -> list[str]:
    who = f"Container {ending.container}"
    if ending.reason == EndingReason.CONTAINER_LOST:
        return [f"{who} was lost by the container runtime, as when that or its shim dies.", "No reboot was seen."]
    if ending.reason == EndingReason.STOPPED_BY_KUBELET:
        return [f"{who} was stopped by the kubelet, which ended its pod and gave no reason.", _how_it_stopped(ending)]
    if ending.reason == EndingReason.NO_SENDER:
        first = f"{who} was killed by {ending.signal}{_after(ending)}{_code(ending)}."
        return [first, "No process was seen to send it, so it probably came from the kernel.", _last_minute(status)]
    number = signal_of_exit_code(ending.exit_code)
    if ending.signal:
        first = f"{who} was killed by {ending.signal}{_after(ending)}{_code(ending)}."
    elif number:
        first = f"{who} ended with code {ending.exit_code}{_after(ending)}: it got {signal_name(number)}, or exited with that code itself."
    else:
        return [f"{who} ended{_after(ending)}{_code(ending)}.", _last_minute(status)]
    return [first, "Its signals were not traced at that time, so who ended it is unknown.", _last_minute(status)]


_WORDINGS: dict[str, Callable[[Ending, UsageStatus], list[str]]] = {
    EndedBy.ITSELF: _itself,
    EndedBy.FAULT: _fault,
    EndedBy.OOM_KILLER: _oom_killer,
    EndedBy.LIVENESS_PROBE: _probe,
    EndedBy.STARTUP_PROBE: _probe,
    EndedBy.EVICTION: _removal,
    EndedBy.PREEMPTION: _removal,
    EndedBy.DEADLINE: _removal,
    EndedBy.GRACE_PERIOD: _grace_period,
    EndedBy.PROCESS: _process,
    EndedBy.NODE_RESTART: _node_restart,
    EndedBy.UNKNOWN: _unknown,
}


def ending_in_words(status: UsageStatus) -> str:
    """Empty for a status with no ending."""
    ending = status.ending
    if ending is None:
        return ""
    if ending.by not in _WORDINGS:  # from a newer podthaw
        return ending.message or f"Container {ending.container} was ended by {as_text(ending.by)}{_code(ending)}."
    return " ".join(filter(None, _WORDINGS[ending.by](ending, status)))
