"""The stage `crashing`: why a container ends.

The way it ended comes first where that is no doing of the program's: an OOM kill, a signal from outside, a restart of the
node. The node's record of the ending says which it was, and without one the pod's status and the exit code must do.
Otherwise its log and its termination message decide, and the exit code alone is the last resort.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from podthaw.api.ending import EndedBy, EndingReason
from podthaw.api.evidence import Quote
from podthaw.api.kinds import JOB
from podthaw.bundle.container_logs import log_lines
from podthaw.explain.crashing.dependencies import address_in
from podthaw.explain.crashing.endings import (
    Course,
    Crash,
    course_in_words,
    crash_in_words,
    crashes_of,
    in_two_sentences,
)
from podthaw.explain.crashing.log_errors import LogError, deciding_error, last_message
from podthaw.explain.crashing.log_findings import log_finding
from podthaw.explain.crashing.log_patterns import CONNECTION_CAUSES, LogCause
from podthaw.explain.crashing.log_steps import MEANINGS_AND_STEPS, READ_THE_LOG, for_the_run_before
from podthaw.explain.endings.causes import ExitCause
from podthaw.explain.endings.findings import cause_of, record_in_words, what_a_record_would_add
from podthaw.explain.endings.records import EndingRecord
from podthaw.explain.endings.steps import ending_step
from podthaw.explain.engine import Result
from podthaw.explain.finding import Certainty, Finding
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.kills import is_no_probes_kill, last_kill
from podthaw.explain.running.published import oom_kill_in_words, without_memory_step
from podthaw.explain.workloads.jobs import job_trouble_is_over
from podthaw.kube.pod_spec import ContainerSpec, parse_quantity
from podthaw.reading import Reading, Unread, value_or
from podthaw.text import format_bytes
from podthaw.usage.oom import oom_step

_FAILED_POD_SECONDS = 86400  # after which a failed pod that nothing replaces is history
_REPLACED_POD_SECONDS = 600
_START_SECONDS = 30
_EARLY_SECONDS = 600
_SIGNAL_BASE = 128  # a signal shows as this exit code plus its number
_FAULTS = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error, as when /dev/shm or a mapped file's disk is full",
    "SIGABRT": "an abort by the program itself",
    "SIGFPE": "an arithmetic fault",
    "SIGTRAP": "a trap in the program",
    "SIGSYS": "a system call that its seccomp profile forbids",
}
# What a shell's exit code means, and which kinds of logged error are then only the same thing in other words.
_BY_EXIT_CODE = {
    126: (LogCause.PROGRAM_NOT_EXECUTABLE, LogCause.FILE_PERMISSION_DENIED),
    127: (LogCause.PROGRAM_NOT_FOUND, LogCause.FILE_NOT_FOUND),
    132: (LogCause.ILLEGAL_INSTRUCTION, LogCause.ILLEGAL_INSTRUCTION),
}

_RAISE_THE_LIMIT = (
    "Raise the memory limit: `kubectl set resources {owner} -n {namespace} -c {container} --limits=memory={limit}`."
)
_RAISE_IN_THE_SPEC = "Raise resources.limits.memory in the pod's spec, to {limit} for a start."
_OR_A_LEAK = " If it outgrows that too, look for a leak, or a heap setting above the limit."
_FOR_NO_LIMIT = "Set a memory request that covers what it uses, and a limit. See what else fills the node: `kubectl describe node {node}`."
_FOR_UNKNOWN_LIMIT = (
    "Compare its memory limit with what it needs, and raise it: `kubectl describe pod {pod} -n {namespace}`."
)
_TO_CONFIRM_AN_OOM_KILL = " The kernel log of {node} shows whether it was an OOM kill."
_FOR_COMPLETION = (
    "Give it a command that stays in the foreground, and does not daemonize. If it is meant to finish, run it as a Job."
)
_FOR_SIGKILL = "Look for an OOM kill in the kernel log of {node}, and for a failed probe in `kubectl describe pod {pod} -n {namespace}`."
_FOR_SIGTERM = "Find what stops it: a failed probe (`kubectl describe pod {pod} -n {namespace}`), a timeout in its own command, or an agent on {node}."
_FOR_A_FAULT = f"It is a bug in the program or a native library, or a build that does not suit the node. Try another version of the image, and read {READ_THE_LOG}."
_FOR_A_LOST_ONE = "Find out why {node} or its container runtime restarted: `kubectl describe node {node}`. A pod that has failed for good must be created again."
_FOR_NO_ERROR = "Check its command and args, and whether it logs to a file: `kubectl describe pod {pod} -n {namespace}`. To try it by hand: `kubectl debug {pod} -n {namespace} -it --copy-to=debug --container={container} -- sh`. That copy mounts the same volumes, and stays until you delete it."
_FOR_AN_UNREAD_LOG = f"Read its last output: {READ_THE_LOG}."


def _finding(
    context: PodContext,
    crash: Crash,
    cause: str,
    fact: str,
    step: str,
    quotes: Iterable[Quote] = (),
    detail: str = "",
    **values: str,
) -> Finding:
    step = for_the_run_before(step) if crash.runs_again else step
    name = crash.status.name
    summary = in_two_sentences(crash_in_words(context, crash), fact, detail)
    return context.finding(cause, summary, context.step(step, container=name, **values), quotes=quotes, variant=name)


def _likely(finding: Finding) -> Finding:
    return replace(finding, certainty=Certainty.LIKELY)


def _spec(context: PodContext, crash: Crash) -> ContainerSpec:
    return context.pod.spec.container(crash.status.name) or ContainerSpec(crash.status.name)


def _oom_killed(context: PodContext, crash: Crash, seen_on_the_node: str) -> Finding:
    pod, spec = context.pod, _spec(context, crash)
    own_limit = spec.limit("memory")
    whole = pod.spec.resources.limits if pod.spec.resources else None
    limit = own_limit or parse_quantity((whole or {}).get("memory", ""))
    if not limit and not pod.has_details:
        return _finding(
            context, crash, ExitCause.OOM_KILLED, "It ran out of memory.", _FOR_UNKNOWN_LIMIT, detail=seen_on_the_node
        )
    if not limit:
        room = parse_quantity(context.node.status.allocatable.get("memory", "")) if context.node else None
        size = f", which has {format_bytes(room)} for pods" if room else ""
        fact = f"It has no memory limit, so what ran out of memory is its node{size}."
        return _finding(context, crash, ExitCause.OOM_KILLED_BY_NODE, fact, _FOR_NO_LIMIT, detail=seen_on_the_node)
    ran = crash.ending.seconds_run
    is_at_start = ran is not None and ran < _START_SECONDS
    fact = f"It runs out of memory at {'its' if own_limit else 'the pod-level'} memory limit of {format_bytes(limit)}"
    fact += ", which is too low even to start." if is_at_start and not pod.finished else "."
    mounted = {mount.name for mount in spec.volume_mounts}
    detail = ""
    for volume in pod.spec.volumes:
        if volume.name in mounted and volume.is_in_memory:
            detail = f"Files in the memory emptyDir {volume.name} count towards it, and outlive a restart."
            break
    can_be_set = own_limit and context.owner.kind in ("Deployment", "StatefulSet", "DaemonSet")
    step = (_RAISE_THE_LIMIT if can_be_set else _RAISE_IN_THE_SPEC) + _OR_A_LEAK
    detail = f"{detail} {seen_on_the_node}".strip()
    raised = format_bytes(max(2 * limit, 128 << 20))
    return _finding(context, crash, ExitCause.OOM_KILLED, fact, step, detail=detail, limit=raised)


def _looks_like_an_oom_kill(context: PodContext, crash: Crash) -> bool:
    """A runtime can miss the kernel's notice, or the victim was a child. All that is left then is exit code 137."""
    spec, ran = _spec(context, crash), crash.ending.seconds_run
    if crash.signal_name != "SIGKILL" or not spec.limit("memory") or ran is None:
        return False
    if crash.course is Course.ENDED and ran >= _EARLY_SECONDS:
        return False
    return is_no_probes_kill(context, spec, crash.ending)


def _unreported_oom_kill(context: PodContext, crash: Crash) -> Finding:
    limit = format_bytes(_spec(context, crash).limit("memory") or 0)
    fact = (
        f"It probably runs out of memory at its memory limit of {limit}: no probe killed it, and a runtime does not "
        "report every OOM kill."
    )
    step = _oom_killed(context, crash, "").next_step + context.step(_TO_CONFIRM_AN_OOM_KILL)
    return _likely(replace(_finding(context, crash, ExitCause.OOM_KILLED, fact, ""), next_step=step))


def _killed(context: PodContext, crash: Crash) -> Finding:
    if _looks_like_an_oom_kill(context, crash):
        return _unreported_oom_kill(context, crash)
    spec = _spec(context, crash)
    suspects = ["its liveness or startup probe"] if spec.liveness_probe or spec.startup_probe else []
    if crash.signal_name != "SIGKILL":
        perhaps = f", perhaps {suspects[0]}" if suspects else ""
        fact = f"Something tells it to stop{perhaps}."
        return _likely(_finding(context, crash, ExitCause.KILLED, fact, _FOR_SIGTERM))
    limit = spec.limit("memory")
    at_limit = f" at the memory limit of {format_bytes(limit)}" if limit else ""
    suspects.append(f"the OOM kill of a child process{at_limit}")
    fact = f"The runtime reports no OOM kill, so it could be {', '.join(suspects)}, or a process on the node."
    return _likely(_finding(context, crash, ExitCause.KILLED, fact, _FOR_SIGKILL))


def _log_of(context: PodContext, crash: Crash) -> Reading[list[Quote]]:
    """Saved files have only the log of the present run, which may have come to the same error by now."""
    lines = context.log(crash.status.name, previous=crash.runs_again)
    if isinstance(lines, Unread) and crash.runs_again and context.bundle.is_saved:
        present = value_or(context.log(crash.status.name), [])
        if (error := deciding_error(present)) and error.is_known:
            return present
    return lines


def _error_of(crash: Crash, lines: list[Quote]) -> LogError | None:
    """A termination message is written to be the reason, so only a known error in the log goes before it."""
    message = log_lines(crash.ending.message or "", from_start=False)
    errors = [error for error in (deciding_error(message), deciding_error(lines)) if error]
    known = [error for error in errors if error.is_known]
    if known:
        return min(known, key=lambda error: error.is_doubtful)
    return deciding_error(message) or (last_message(message) if len(message) == 1 else None) or deciding_error(lines)


def _last_words(lines: Reading[list[Quote]]) -> tuple[str, list[Quote]]:
    if isinstance(lines, Unread):
        return "Its log could not be read.", []
    if last := last_message(lines):
        return f'Its log ends with "{last.gist}".', [last.line]
    return "Its log is empty.", []


def _from_the_log(context: PodContext, crash: Crash, error: LogError) -> Finding:
    lead = crash_in_words(context, crash)
    return log_finding(context, crash.status.name, error, lead, previous=crash.runs_again)


def _by_what_it_said(context: PodContext, crash: Crash) -> Finding:
    code = crash.ending.exit_code
    lines = _log_of(context, crash)
    error = _error_of(crash, value_or(lines, []))
    by_code, same_thing = (None, None)
    if code in _BY_EXIT_CODE and not (crash.called_exit and code > _SIGNAL_BASE):
        by_code, same_thing = _BY_EXIT_CODE[code]
    if error and by_code and (error.is_doubtful or error.cause in (same_thing, LogCause.APPLICATION_ERROR)):
        error = error._replace(cause=by_code, is_doubtful=False)
    is_stopped = crash.signal_name in ("SIGKILL", "SIGTERM")
    # .NET aborts after an unhandled exception, which ends PID 1 with SIGSEGV.
    is_unhandled = error is not None and error.message.lower().startswith("unhandled exception")
    is_fault = crash.signal_name in _FAULTS and not is_unhandled
    if error and error.is_known and not (error.is_doubtful and (is_stopped or is_fault or code == 0)):
        finding = _from_the_log(context, crash, error)
        return _likely(finding) if is_stopped or code == 0 else finding
    if is_stopped:
        return _killed(context, crash)
    words, quotes = (f'It logged "{error.gist}".', [error.line]) if error else _last_words(lines)
    if code == 0:
        fact = "Its command finishes, and restartPolicy Always starts it again."
        return _finding(context, crash, ExitCause.COMPLETES, fact, _FOR_COMPLETION, quotes, words)
    if is_fault:
        fact = f"That is {_FAULTS[crash.signal_name or '']}."
        return _finding(context, crash, ExitCause.FAULT, fact, _FOR_A_FAULT, quotes, words)
    if error:
        return _from_the_log(context, crash, error)
    if by_code:
        meaning, step = MEANINGS_AND_STEPS[by_code]
        return _likely(_finding(context, crash, by_code, f"That code means that it {meaning}.", step, quotes, words))
    if isinstance(lines, Unread):
        return _finding(context, crash, ExitCause.FAILS, words, _FOR_AN_UNREAD_LOG)
    fact = "It logs no error, so podthaw does not know why."
    return _finding(context, crash, ExitCause.FAILS, fact, _FOR_NO_ERROR, quotes, words)


def _as_recorded(context: PodContext, crash: Crash, record: EndingRecord) -> Finding:
    name = crash.status.name
    return context.finding(
        cause_of(record),
        f"{record_in_words(record)} {course_in_words(crash)}".strip(),
        context.step(ending_step(record.status, crash.status), container=name),
        is_likely=record.is_likely or record.ending.by == EndedBy.UNKNOWN,
        variant=name,
    )


def _recorded_oom_kill(context: PodContext, crash: Crash, record: EndingRecord) -> Finding:
    """The pod's spec gives the figure for a higher limit, where that is the answer."""
    finding, by_its_spec = _as_recorded(context, crash, record), _oom_killed(context, crash, "")
    has_own_step = record.status.oom is not None and oom_step(record.status.oom) is not None
    is_at_a_limit = record.ending.reason in (None, EndingReason.CONTAINER_LIMIT)
    if by_its_spec.cause == ExitCause.OOM_KILLED_BY_NODE and record.ending.reason in (None, EndingReason.NODE_MEMORY):
        finding = replace(finding, cause=by_its_spec.cause, next_step=by_its_spec.next_step)
    elif is_at_a_limit and not has_own_step and by_its_spec.cause == ExitCause.OOM_KILLED:
        finding = replace(finding, next_step=by_its_spec.next_step)
    return replace(finding, certainty=Certainty.CONFIRMED) if crash.ending.is_oom_kill else finding


def _recorded_fault(context: PodContext, crash: Crash, record: EndingRecord) -> Finding:
    """An error in its log can be why it aborted, and then says more than the fault."""
    said = _by_what_it_said(context, crash)
    if isinstance(said.cause, LogCause) and said.cause != LogCause.APPLICATION_ERROR:
        return replace(said, summary=f"{said.summary} {record_in_words(record)}")
    return replace(_as_recorded(context, crash, record), quotes=said.quotes)


def _recorded_exit(context: PodContext, crash: Crash, record: EndingRecord) -> Finding:
    finding = _by_what_it_said(context, crash._replace(called_exit=True))
    if crash.signal_name is None:
        return finding
    probably = "probably " if record.is_likely else ""
    fact = f"By its node's record the program {probably}chose that code itself, and got no {crash.signal_name}."
    finding = replace(finding, summary=f"{finding.summary} {fact}")
    return _likely(finding) if record.is_likely else finding


def _by_the_record(context: PodContext, crash: Crash) -> Finding | None:
    """None if there is none, or it knows no more than the pod's status."""
    record = context.ending_of(crash.status)
    if record is None:
        return None
    by = record.ending.by
    if by == EndedBy.OOM_KILLER:
        return _recorded_oom_kill(context, crash, record)
    if crash.ending.is_oom_kill and not record.covers_it:
        return None
    if by == EndedBy.ITSELF:
        return _recorded_exit(context, crash, record)
    if by == EndedBy.FAULT:
        return _recorded_fault(context, crash, record)
    if by == EndedBy.UNKNOWN and record.ending.reason in (None, EndingReason.NOT_TRACED):
        return None
    return _as_recorded(context, crash, record)


def _with_what_a_record_adds(context: PodContext, crash: Crash, finding: Finding) -> Finding:
    if finding.cause == ExitCause.FAULT:
        what = "where it faulted"
    elif finding.cause in (ExitCause.KILLED, ExitCause.OOM_KILLED) and not crash.ending.is_oom_kill:
        what = "who ended it"
    else:
        return finding
    return replace(finding, next_step=f"{finding.next_step} {what_a_record_would_add(context, what)}".strip())


def _without_a_record(context: PodContext, crash: Crash) -> Finding:
    seen_on_the_node = oom_kill_in_words(context)
    is_about_it = f"ontainer {crash.status.name} " in seen_on_the_node
    if crash.ending.is_oom_kill or (is_about_it and crash.signal_name == "SIGKILL"):
        facts, step = without_memory_step(seen_on_the_node if is_about_it else "")
        finding = _oom_killed(context, crash, facts)
        finding = replace(finding, next_step=step or finding.next_step)
    elif crash.ending.was_lost:
        fact = "The program did not fail: the runtime found it gone, as it does after a restart of the node."
        finding = _likely(_finding(context, crash, ExitCause.LOST, fact, _FOR_A_LOST_ONE))
    else:
        finding = _with_what_a_record_adds(context, crash, _by_what_it_said(context, crash))
    return finding


def _explain(context: PodContext, crash: Crash) -> Finding:
    finding = _by_the_record(context, crash) or _without_a_record(context, crash)
    finding = replace(finding, record=context.ending_of(crash.status))
    if crash.course is Course.READY_AGAIN and crash.ending.finished_at:
        return replace(finding, since=crash.ending.finished_at.timestamp())
    return finding


def failure_is_over(context: PodContext) -> bool:
    """For a pod that has failed."""
    pod, bundle = context.pod, context.bundle
    owner = pod.controller
    if owner and owner.kind == JOB.name:
        return job_trouble_is_over(pod, bundle)
    if context.is_named:
        return False
    ends = [ending.finished_at for status in pod.statuses for ending in status.endings if ending.finished_at]
    is_replaced = owner is not None and owner.kind in ("ReplicaSet", "ReplicationController")
    return not bundle.is_recent(max(ends, default=None), _REPLACED_POD_SECONDS if is_replaced else _FAILED_POD_SECONDS)


def _was_ended_from_outside(context: PodContext) -> bool:
    """Evicted, preempted, past its deadline or shut down with its node. Its containers' exit codes then say nothing."""
    return bool(context.pod.status.reason) or context.pod.disruption is not None


def _calls_its_own_pod(finding: Finding) -> bool:
    address = address_in(quote.text for quote in finding.quotes) if finding.cause in CONNECTION_CAUSES else None
    return address is not None and address.is_own_pod


def endings_do_not_count(context: PodContext) -> bool:
    return context.pod.finished and (_was_ended_from_outside(context) or failure_is_over(context))


def crashing(context: PodContext) -> list[Result]:
    if endings_do_not_count(context):
        return []
    # A kill by a probe has a stage of its own, which also decides when it is over.
    crashes = [crash for crash in crashes_of(context) if not last_kill(context, _spec(context, crash), crash.status)]
    findings = [_explain(context, crash) for crash in crashes]
    # A container that cannot reach another of its pod fails because that one does.
    independent = [finding for finding in findings if not _calls_its_own_pod(finding)]
    return list(independent or findings)
