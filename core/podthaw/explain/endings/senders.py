"""Endings by a signal that the runtime did not send: another process's, or the kernel's for a fault."""

from typing import NamedTuple

from podthaw.api.ending import EndingReason, Fault, Origin, Sender
from podthaw.explain.endings.run import SIGABRT, SIGINT, SIGKILL, SIGQUIT, SIGTERM, SLACK_SECONDS, Run
from podthaw.kube.pods import bare_id
from podthaw.reading import value_or
from podthaw.text import clip
from podthaw.usage.signals import FatalSignal, SentSignal, SignalSender

FAULT_REASONS = {
    4: EndingReason.ILLEGAL_INSTRUCTION,
    5: EndingReason.TRAP,
    6: EndingReason.ABORT,
    7: EndingReason.BUS_ERROR,
    8: EndingReason.ARITHMETIC_ERROR,
    11: EndingReason.SEGFAULT,
    31: EndingReason.FORBIDDEN_SYSCALL,
}
_AT_ONCE_SECONDS = 2  # in which a wrapper follows its child
_CORE_DUMP_SECONDS = 120
_MAX_UNIT = 80


class Kill(NamedTuple):
    signal: SentSignal
    is_likely: bool


class Crash(NamedTuple):
    reason: EndingReason
    number: int
    fault: Fault | None
    is_likely: bool = False


def origin_of(run: Run, sender: SignalSender) -> Origin:
    if sender.is_runtime:
        return Origin.RUNTIME
    if sender.pod_uid is None:
        return Origin.NODE
    if sender.pod_uid != run.pod.cgroup_uid:
        return Origin.OTHER_POD
    own_id = bare_id(run.evidence.terminated.container_id or "")
    return Origin.CONTAINER if sender.container_id in (None, own_id) else Origin.POD


def _unit_of(cgroup: str | None) -> str | None:
    """Such as cron.service of /system.slice/cron.service, or session-4.scope."""
    units = [part for part in (cgroup or "").split("/") if part.endswith((".service", ".scope"))]
    return clip(units[-1], _MAX_UNIT) if units else None


def sender_record(run: Run, sender: SignalSender) -> Sender:
    """With nothing of a process in another namespace's pod, or in a pod or a cgroup that is not known."""
    origin = origin_of(run, sender)
    record = Sender(sender.pid, sender.command, origin, sender.parent)
    if origin == Origin.NODE:
        if sender.cgroup is None:
            return Sender(origin=origin)
        record.unit = _unit_of(sender.cgroup)
    elif origin == Origin.OTHER_POD:
        other = run.evidence.pod_of(sender.pod_uid or "")
        if other is None or other.metadata.namespace != run.pod.metadata.namespace:
            return Sender(origin=origin)
        record.pod = other.metadata.name
    return record


def _is_the_programs_own(run: Run, signal: SentSignal) -> bool:
    """abort() and raise() send signals too, and a shutdown passes the runtime's signal on."""
    if origin_of(run, signal.sender) != Origin.CONTAINER:
        return False
    is_shutdown = run.stop_signal is not None and signal.at >= run.stop_signal.at
    is_to_itself = signal.pid is not None and signal.pid == signal.sender.pid
    return is_shutdown or is_to_itself or signal.number in FAULT_REASONS


def kill_by_a_process(run: Run) -> Kill | None:
    """The signal of another process that ended the container. The surest sign comes first."""
    signals = [s for s in run.sent if not (s.sender.is_runtime or s.was_dropped or _is_the_programs_own(run, s))]
    from_outside = [s for s in signals if origin_of(run, s.sender) != Origin.CONTAINER]

    def within(seconds: float, signal: SentSignal) -> bool:
        return run.seconds_before_end(signal.at) <= seconds

    # The first process died of it. One in state D takes its time over SIGKILL.
    for signal in signals:
        is_deadly = signal.number == SIGKILL or within(_CORE_DUMP_SECONDS, signal)
        came_first = run.runtime_kill is None or signal.at < run.runtime_kill.at
        if signal.to_init and is_deadly and came_first and run.died_of(signal.number):
            return Kill(signal, is_likely=run.trace.init_was_killed is None)
    if run.runtime_signal or run.trace.init_was_killed:
        return None
    # The first process took it as a request to stop.
    for signal in signals:
        is_request = signal.to_init and signal.number in (SIGTERM, SIGINT, SIGQUIT)
        if is_request and within(max(run.pod.grace_seconds, SLACK_SECONDS), signal):
            return Kill(signal, is_likely=not within(SLACK_SECONDS, signal))
    # A child got it, and a wrapper passed on the exit code. A program also kills children in its daily work.
    for signal in from_outside + signals[::-1]:
        if signal.number == run.code_signal and within(SLACK_SECONDS, signal):
            return Kill(signal, is_likely=signal not in from_outside)
    # A child got it, and the container ended at once with another code.
    if not run.is_unwanted:
        return None
    for signal in from_outside:
        if signal.number in (SIGKILL, SIGTERM, SIGINT) and within(_AT_ONCE_SECONDS, signal):
            return Kill(signal, is_likely=True)
    return None


def _deciding_fatal_signal(run: Run) -> FatalSignal | None:
    """The first process's own, or else that of a child whose exit code a wrapper has passed on."""
    fatal = [signal for signal in reversed(run.trace.fatal) if signal.number in FAULT_REASONS]
    for signal in fatal:
        if signal.to_init and run.died_of(signal.number):
            return signal
    for signal in fatal:
        if signal.number == run.code_signal and -1 <= run.seconds_before_end(signal.at) <= _CORE_DUMP_SECONDS:
            return signal
    if run.runtime_signal is None and run.is_unwanted:
        # A launcher such as npm exits with a code of its own.
        return next((s for s in fatal if not s.to_init and 0 <= run.seconds_before_end(s.at) <= _AT_ONCE_SECONDS), None)
    return None


def _aborted_before(run: Run, fatal: FatalSignal) -> bool:
    """The kernel drops the SIGABRT that a PID 1 sends itself, so abort() goes on to an instruction that faults."""
    return fatal.to_init and any(
        signal.number == SIGABRT
        and signal.to_init
        and origin_of(run, signal.sender) == Origin.CONTAINER
        and 0 <= fatal.at - signal.at <= _AT_ONCE_SECONDS
        for signal in run.sent
    )


def crash_of(run: Run) -> Crash | None:
    logged = list(reversed(value_or(run.evidence.faults, [])))
    if fatal := _deciding_fatal_signal(run):
        if _aborted_before(run, fatal):  # the logged fault would lay the blame on libc
            return Crash(EndingReason.ABORT, fatal.number, None)
        lines = (x for x in logged if x.kernel_pid == fatal.kernel_pid and abs(x.at - fatal.at) <= SLACK_SECONDS)
        is_likely = not fatal.to_init and fatal.number != run.code_signal
        return Crash(FAULT_REASONS[fatal.number], fatal.number, next((x.fault for x in lines), None), is_likely)
    number = run.code_signal
    if number is None or number not in FAULT_REASONS:
        return None
    if run.is_traced and not run.trace.init_was_killed:
        return None
    # A line is never joined by its time alone: it could be another tenant's.
    threads = {
        thread.tid for p in run.evidence.usage.processes if p.pid in run.evidence.pids for thread in p.thread_list
    }
    for line in logged:
        is_ours = line.kernel_pid in run.evidence.pids or line.kernel_pid in threads
        if is_ours and -SLACK_SECONDS <= run.seconds_before_end(line.at) <= _CORE_DUMP_SECONDS:
            return Crash(FAULT_REASONS[number], number, line.fault)
    if run.trace.init_was_killed:
        return Crash(FAULT_REASONS[number], number, None, is_likely=not run.is_traced)
    return None
