"""Whether a probe ended a container. To the kernel that is just a signal from the runtime, as for any other stop."""

from podthaw.explain.endings.removal import was_deleted
from podthaw.explain.endings.run import SLACK_SECONDS, Run
from podthaw.explain.probes.messages import ProbeFailure, Role, failure_of, kill_of
from podthaw.explain.probes.settings import first_kill_window, probe_of

# The kubelet sends a burst of 25 Events for a pod, and then one in five minutes. The API server keeps an hour's.
_EVENTS_WHILE_THROTTLED = 12


def role_by_event(run: Run) -> Role | None:
    """The probe that the Events of this run blame."""
    for event in run.events("Killing"):
        kill = kill_of(event)
        if kill and kill.container in (None, run.spec.name):
            # A repeated Event has only its last time. If that lies after this run, it proves nothing of this one.
            is_of_a_later_run = run.ended_at is not None and event.last_seen > run.ended_at + 1
            if run.runtime_signal or not is_of_a_later_run:
                return kill.role
    return _role_that_ended_the_pod(run)


def kubelet_was_ending_the_pod(run: Run) -> bool:
    return any(event.message.startswith("Stopping container") for event in run.events("Killing"))


def _role_that_ended_the_pod(run: Run) -> Role | None:
    """If a probe kills the last container and none is restarted, the kubelet stops the whole pod, and names no probe."""
    if run.restart_policy != "Never" or was_deleted(run):
        return None
    role = role_by_timing(run) if kubelet_was_ending_the_pod(run) else None
    probe = probe_of(run.spec, role) if role else None
    if role is None or probe is None:
        return None
    failures = _failures(run, role)
    asked_at = run.events("Killing")[0].last_seen
    has_just_failed = bool(failures) and failures[0].event.last_seen >= asked_at - SLACK_SECONDS
    return role if has_just_failed and sum(one.times for one in failures) >= probe.failure_threshold else None


def role_by_timing(run: Run) -> Role | None:
    """The probe that could have killed a run of this length."""
    startup, liveness = run.spec.startup_probe, run.spec.liveness_probe
    stopped_at = run.stopped_at or run.ended_at
    ran = None if run.started_at is None or stopped_at is None else stopped_at - run.started_at
    had_started = run.evidence.had_started
    if startup and had_started is None and ran is not None:
        stopping = 0 if run.stopped_at else run.pod.grace_seconds
        had_started = ran > first_kill_window(startup)[1] + stopping + SLACK_SECONDS
    if startup and not had_started:
        role, probe = Role.STARTUP, startup
    elif liveness:
        role, probe = Role.LIVENESS, liveness
    else:
        return None
    return role if ran is None or ran >= first_kill_window(probe)[0] - 1 else None


def _failures(run: Run, role: Role) -> list[ProbeFailure]:
    """Those of this run, the newest first."""
    failures = filter(None, map(failure_of, run.events("Unhealthy")))
    return [failure for failure in failures if failure.role == role and not failure.errored]


def telling_failure(run: Run, role: Role) -> ProbeFailure | None:
    """The last before the stop. Later ones are refused connections, whatever the reason for the kill."""
    failures = _failures(run, role)
    stopped_at = run.stopped_at or run.ended_at
    before = [failure for failure in failures if stopped_at is None or failure.event.last_seen <= stopped_at + 1]
    return next(iter(before or failures), None)


def events_clear_the_probe(run: Run, role: Role) -> bool:
    """Whether the kubelet gave another reason, or would have told of a kill, since it had dropped no Event."""
    if run.restart_policy != "Never" and kubelet_was_ending_the_pod(run):
        return True
    sent = sum(event.count or 1 for event in run.pod_events)
    return 0 < sent < _EVENTS_WHILE_THROTTLED and not _failures(run, role)
