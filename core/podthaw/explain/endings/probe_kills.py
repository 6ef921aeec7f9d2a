"""Whether a probe ended a container. To the kernel that is just a signal from the runtime, as for any other stop."""

from podthaw.explain.endings.run import SLACK_SECONDS, Run
from podthaw.explain.probes.messages import ProbeFailure, Role, failure_of, kill_of
from podthaw.explain.probes.settings import first_kill_window

# The kubelet sends a burst of 25 Events for a pod, and then one in five minutes. The API server keeps an hour's.
_EVENTS_WHILE_THROTTLED = 12


def role_by_event(run: Run) -> Role | None:
    """The probe that a Killing Event of this run names."""
    for event in run.events("Killing"):
        kill = kill_of(event)
        if kill and kill.container in (None, run.spec.name):
            # A repeated Event has only its last time. If that lies after this run, it proves nothing of this one.
            is_of_a_later_run = run.ended_at is not None and event.last_seen > run.ended_at + 1
            if run.runtime_signal or not is_of_a_later_run:
                return kill.role
    return None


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
    """Whether the kubelet would have told of a kill, since it had dropped no Event."""
    sent = sum(event.count or 1 for event in run.pod_events)
    return 0 < sent < _EVENTS_WHILE_THROTTLED and not _failures(run, role)
