"""Decides who ended a container, from what the kernel, the runtime and the kubelet saw.

The API gives one exit code for several causes, so the code alone decides nothing. The rules run in this order:

1. The runtime lost the container: a reboot, or no one knows.
2. The kernel killed it for memory.
3. Another process's signal ended it.
4. Its pod was evicted, preempted, out of time, or on a node that shut down.
5. The kubelet's Events blame a probe.
6. It faulted.
7. It was stopped on purpose, as for a deletion. That is bad only if it had a grace period, and took SIGKILL.
8. The runtime stopped it for no reason that the pod shows: probably a probe whose Event was dropped.
9. It exited. Only the kernel's trace can tell exit(137) from SIGKILL, so without that such a code is Unknown.

A container that never ran has no ending: the pod's status says why, and the node saw nothing more.
"""

from msgspec.structs import replace

from podthaw.api.ending import EndedBy, Ending, EndingReason, Origin
from podthaw.api.record import format_time, parse_time
from podthaw.api.usage import Oom, OomScope
from podthaw.explain.endings import probe_kills
from podthaw.explain.endings.evidence import EndingEvidence
from podthaw.explain.endings.removal import (
    deleted_at,
    is_sidecar_at_pods_end,
    removal_of,
    was_deleted,
    was_restarted_with_its_pod,
)
from podthaw.explain.endings.run import SIGKILL, SIGTERM, SLACK_SECONDS, Run, signal_name
from podthaw.explain.endings.senders import FAULT_REASONS, crash_of, kill_by_a_process, origin_of, sender_record
from podthaw.explain.probes.messages import Role
from podthaw.explain.probes.node_view import probe_reason
from podthaw.explain.probes.settings import failed_probe, probe_of

_OOM_SECONDS = 10  # from the kill to the end, in which a large process gives back its memory
_NEAR_THE_BOOT_SECONDS = 180
_LOST_CODE = 255  # CRI-O's for a container that it finds gone, with no reason that says so
_PROBES = (EndedBy.LIVENESS_PROBE, EndedBy.STARTUP_PROBE)
_OOM_REASONS: dict[str | None, EndingReason] = {
    OomScope.CONTAINER: EndingReason.CONTAINER_LIMIT,
    OomScope.POD: EndingReason.POD_LIMIT,
    OomScope.NODE: EndingReason.NODE_MEMORY,
}
_PROCESS_REASONS = {
    Origin.CONTAINER: EndingReason.FROM_CONTAINER,
    Origin.POD: EndingReason.FROM_POD,
    Origin.OTHER_POD: EndingReason.FROM_OTHER_POD,
    Origin.NODE: EndingReason.FROM_NODE,
}
# Container app definition changed, will be restarted
# Container app resize requires restart
_REPLACED_WORDS = ("definition changed", "resize requires restart")


def _ending(run: Run, by: EndedBy, reason: str | None = None, is_likely: bool = False) -> Ending:
    evidence = run.evidence
    at = format_time(run.ended_at or evidence.boot_time + evidence.noticed_at)
    if run.ended_at is None and evidence.usage.sampled_at:
        at = evidence.usage.sampled_at
    return Ending(
        container=run.spec.name,
        at=at,
        by=by,
        count=1,
        first_at=at,
        reason=reason,
        is_likely=is_likely,
        exit_code=run.code,
        started_at=format_time(run.started_at) if run.started_at else None,
    )


def _stopped(run: Run, by: EndedBy, reason: str | None = None, is_likely: bool = False) -> Ending:
    """An ending that came through the runtime, with its last signal, and why the first was not enough."""
    ending = _ending(run, by, reason, is_likely)
    if signal := run.runtime_kill or run.stop_signal:
        ending.signal = signal_name(signal.number)
        ending.sender = sender_record(run, signal.sender)
    if run.runtime_kill and run.stop_signal:
        ending.killed_after_seconds = round(run.runtime_kill.at - run.stop_signal.at)
    if run.runtime_kill or (not run.is_traced and run.died_of(SIGKILL)):
        ending.shutdown = run.evidence.shutdown
    return ending


def _by_a_reboot(run: Run) -> Ending | None:
    boot_time = run.evidence.boot_time
    if run.started_at is None or run.started_at >= boot_time or removal_of(run):
        return None
    if run.trace.ended_at is not None:  # it died since the boot, so the clock was set forward
        return None
    if run.evidence.terminated.was_lost:
        return _ending(run, EndedBy.NODE_RESTART, EndingReason.REBOOT)
    # systemd stops the containers of a kubelet that has no graceful shutdown.
    looks_stopped = run.code_signal in (SIGKILL, SIGTERM) or (run.code == 0 and run.is_restarted_after_success)
    # A long way from the boot, it only seems older: the clock was set, or the machine was paused.
    is_near = run.ended_at is not None and abs(boot_time - run.ended_at) <= _NEAR_THE_BOOT_SECONDS
    if not is_near or run.evidence.terminated.is_oom_kill or was_deleted(run):
        return None
    if looks_stopped or run.code == _LOST_CODE:
        return _ending(run, EndedBy.NODE_RESTART, EndingReason.REBOOT, is_likely=True)
    return None


def _own_oom(run: Run) -> Oom | None:
    oom = run.evidence.usage.oom
    if oom is None or oom.container == run.spec.name:
        return oom
    is_alone = len(run.pod.long_running_containers) == 1
    return oom if oom.container is None and (is_alone or run.evidence.terminated.is_oom_kill) else None


def _by_the_oom_killer(run: Run) -> Ending | None:
    """The runtime says OOMKilled after any kill in the container, even of a child hours ago, and misses some kills."""
    oom, is_flagged = _own_oom(run), run.evidence.terminated.is_oom_kill
    if oom is None and not is_flagged:
        return None
    kill = kill_by_a_process(run)
    if run.runtime_kill or (kill and not kill.is_likely):
        return None
    seconds_before = run.ended_at - parse_time(oom.at) if oom and oom.at and run.ended_at else None
    is_recent = seconds_before is not None and -SLACK_SECONDS <= seconds_before <= _OOM_SECONDS
    has_its_code = run.code_signal == SIGKILL or (run.code is None and is_recent and run.died_of(SIGKILL))
    was_killed_by_the_kernel = has_its_code and run.is_traced and run.died_of(SIGKILL)
    if was_killed_by_the_kernel or (has_its_code and (is_recent or seconds_before is None)):
        is_likely = False
    elif run.runtime_signal or crash_of(run):
        return None
    elif is_recent or has_its_code or (is_flagged and seconds_before is None and run.code):
        is_likely = True  # a child was killed, and the first process exited later, or with a code of its own
    else:
        return None
    ending = _ending(run, EndedBy.OOM_KILLER, _OOM_REASONS.get(oom.scope) if oom else None, is_likely)
    ending.signal = signal_name(SIGKILL)
    return ending


def _by_a_process(run: Run) -> Ending | None:
    kill = kill_by_a_process(run)
    if kill is None:
        return None
    origin = origin_of(run, kill.signal.sender)
    if origin in (Origin.CONTAINER, Origin.POD):
        # A Job stops its helper container this way, and a preStop hook its program.
        is_done = run.code == 0 and not run.is_restarted_after_success
        if is_done or was_deleted(run) or removal_of(run) or probe_kills.role_by_event(run):
            return None
    elif kill.signal.sender.command is None and (was_deleted(run) or removal_of(run)):
        return None  # the runtime, gone before its name could be read
    ending = _ending(run, EndedBy.PROCESS, _PROCESS_REASONS[origin], kill.is_likely)
    ending.signal = signal_name(kill.signal.number)
    ending.sender = sender_record(run, kill.signal.sender)
    ending.child = None if kill.signal.to_init else kill.signal.command
    return ending


def _by_a_removal(run: Run) -> Ending | None:
    removal = removal_of(run)
    if removal is None:
        return None
    ending = _stopped(run, removal.by, removal.reason)
    ending.eviction = removal.eviction
    if removal.by == EndedBy.DEADLINE:
        ending.deadline_seconds = run.pod.spec.active_deadline_seconds
    return ending


def _by_a_probe(run: Run, role: Role, is_likely: bool) -> Ending:
    by = EndedBy.STARTUP_PROBE if role == Role.STARTUP else EndedBy.LIVENESS_PROBE
    ending = _stopped(run, by, is_likely=is_likely)
    failure = probe_kills.telling_failure(run, role)
    ending.probe = failed_probe(run.spec, role, failure.symptom if failure else None)
    ending.probe.status = failure.status if failure else None
    ending.checkup = run.evidence.checkup
    settings, killed_at = probe_of(run.spec, role), run.stopped_at or run.ended_at
    grace = (settings and settings.termination_grace_period_seconds) or run.pod.spec.termination_grace_period_seconds
    if killed_at and not run.stop_signal and run.died_of(SIGKILL):
        killed_at -= grace
    usage, name = run.evidence.usage, run.spec.name
    if seen := probe_reason(ending.probe, ending.checkup, usage, run.pod, name, settings, killed_at):
        ending.reason = seen.word
        ending.probe.seen = seen.sentence
        ending.probe.is_likely = seen.is_likely
    return ending


def _by_a_named_probe(run: Run) -> Ending | None:
    role = probe_kills.role_by_event(run)
    return _by_a_probe(run, role, is_likely=False) if role and run.may_have_been_stopped else None


def _by_a_fault(run: Run) -> Ending | None:
    crash = crash_of(run)
    if crash is None:
        return None
    ending = _ending(run, EndedBy.FAULT, crash.reason, crash.is_likely)
    return replace(ending, signal=signal_name(crash.number), fault=crash.fault)


def _was_stopped_on_purpose(run: Run) -> bool:
    if was_deleted(run):
        return True
    if not run.may_have_been_stopped:
        return False
    messages = [event.message for event in run.events("Killing")]
    if run.evidence.was_replaced or any(words in message for message in messages for words in _REPLACED_WORDS):
        return True
    # A static pod is stopped when its file changes, and its mirror is deleted only afterwards.
    return run.pod.mirror and probe_kills.kubelet_was_ending_the_pod(run)


def _by_the_grace_period(run: Run) -> Ending | None:
    """For a container that was stopped on purpose. None if it obeyed in time, or its pod asks for no time."""
    if run.pod.spec.termination_grace_period_seconds == 0:
        return None
    shutdown = run.evidence.shutdown
    if not run.runtime_kill:
        if run.is_traced or not run.died_of(SIGKILL) or run.evidence.terminated.was_lost:
            return None
        asked_at = run.stopped_at or deleted_at(run.pod)
        grace = (shutdown and shutdown.grace_seconds) or run.pod.grace_seconds
        if asked_at is None or run.ended_at is None or run.ended_at - asked_at < grace - 1:
            return None
    return _stopped(run, EndedBy.GRACE_PERIOD, shutdown.reason if shutdown else None, is_likely=not run.runtime_kill)


def _by_the_kubelet(run: Run) -> Ending | None:
    """Its rarer reasons, which only its Events tell."""
    if not run.may_have_been_stopped:
        return None
    is_hook = any("FailedPostStartHook" in event.message for event in run.events("Killing"))
    if is_hook or run.events("FailedPostStartHook") or (run.runtime_signal and _has_just_failed_its_hook(run)):
        return _stopped(run, EndedBy.PROCESS, EndingReason.POST_START_HOOK)
    if run.runtime_signal is None:
        return None
    if run.events("SandboxChanged"):
        return _stopped(run, EndedBy.PROCESS, EndingReason.SANDBOX_CHANGED)
    return None


def _has_just_failed_its_hook(run: Run) -> bool:
    """A hook that fails at once does so in the second of the start, which `Run.events` leaves out."""
    return any(
        (event.reason, event.container) == ("FailedPostStartHook", run.spec.name) and event.last_seen == run.started_at
        for event in run.pod_events
    )


def _by_the_runtime(run: Run) -> Ending | None:
    if run.runtime_signal is None:
        return None
    role = probe_kills.role_by_timing(run)
    # The kubelet always asks before it kills.
    was_asked_first = run.stop_signal is not None or run.has_pre_stop_hook or not run.is_traced
    if role and was_asked_first and not probe_kills.events_clear_the_probe(run, role):
        return _by_a_probe(run, role, is_likely=True)
    if probe_kills.kubelet_was_ending_the_pod(run):
        return _stopped(run, EndedBy.UNKNOWN, EndingReason.STOPPED_BY_KUBELET)
    return _stopped(run, EndedBy.PROCESS, EndingReason.THROUGH_RUNTIME)


def _by_itself(run: Run) -> Ending | None:
    if run.evidence.terminated.was_lost:
        return _ending(run, EndedBy.UNKNOWN, EndingReason.CONTAINER_LOST)
    if not run.is_unwanted:
        return None
    if run.code_signal and run.trace.init_was_killed:
        ending = _ending(run, EndedBy.UNKNOWN, EndingReason.NO_SENDER if run.is_traced else EndingReason.NOT_TRACED)
        return replace(ending, signal=signal_name(run.code_signal))
    if run.code_signal and not (run.is_traced and run.trace.init_was_killed is False):
        return _ending(run, EndedBy.UNKNOWN, EndingReason.NOT_TRACED)
    # With no trace, only the Events can show that it was not obeying a probe's SIGTERM.
    role = probe_kills.role_by_timing(run)
    may_be_a_probe = role is not None and not run.is_traced and not probe_kills.events_clear_the_probe(run, role)
    return _ending(run, EndedBy.ITSELF, EndingReason.ERROR if run.code else EndingReason.COMPLETED, may_be_a_probe)


def _run_of(evidence: EndingEvidence) -> Run | None:
    """None for a container that never ran, and for one of `kubectl debug`, whose exit code is no one's trouble."""
    spec, terminated = evidence.pod.spec.container(evidence.container), evidence.terminated
    if spec is None or terminated.is_start_error:
        return None
    run = Run(evidence, spec)
    return None if terminated.was_lost and run.started_at is None and not terminated.container_id else run


def attribute(evidence: EndingEvidence) -> Ending | None:
    """Who ended the container. None if it ended well. The message is left to `wording.ending_in_words`."""
    run = _run_of(evidence)
    if run is None:
        return None
    for rule in (_by_a_reboot, _by_the_oom_killer, _by_a_process, _by_a_removal, _by_a_named_probe, _by_a_fault):
        if ending := rule(run):
            return ending
    if run.code_signal in FAULT_REASONS and not run.is_traced:  # no way to obey a stop, and perhaps a fault
        return _by_itself(run)
    is_done = is_sidecar_at_pods_end(run) or (run.is_native_sidecar and probe_kills.kubelet_was_ending_the_pod(run))
    if is_done and run.may_have_been_stopped and not was_deleted(run):
        return None
    if _was_stopped_on_purpose(run):
        return _by_the_grace_period(run)
    ending = _by_the_kubelet(run) or _by_the_runtime(run) or _by_itself(run)
    return None if ending and ending.by not in _PROBES and was_restarted_with_its_pod(run) else ending


def needs_events(evidence: EndingEvidence) -> bool:
    """Whether the pod's Events could change or add to what `attribute` says without them."""
    run = _run_of(evidence)
    ending = attribute(replace(evidence, events=None))
    if run is None or ending is None:
        return False
    if ending.by == EndedBy.EVICTION:
        return ending.reason is None
    if ending.by in _PROBES or ending.reason == EndingReason.THROUGH_RUNTIME:
        return True
    if was_deleted(run) or not run.may_have_been_stopped:
        return False
    if ending.by == EndedBy.FAULT:  # on its way out
        return run.runtime_signal is not None
    if ending.by == EndedBy.UNKNOWN and run.code_signal in (SIGKILL, SIGTERM) and not run.is_traced:
        return True
    may_have_obeyed = ending.by == EndedBy.ITSELF or ending.reason == EndingReason.FROM_CONTAINER
    # The pod's status tells of an eviction only once all its containers have ended, and never of a static pod's new file.
    has_a_sibling = any(status.name != run.spec.name for status in run.pod.running_containers)
    may_hide_a_reason = run.pod.mirror or (has_a_sibling and run.is_restarted_after_success)
    return may_have_obeyed and (may_hide_a_reason or probe_kills.role_by_timing(run) is not None)
