"""Decides whether a container's last ending was a kill by a probe, and whether that trouble goes on.

The kubelet sends a burst of 25 Events for a pod, and then one in five minutes. So in a crash loop the last Killing Event
can be several runs old, and then the length of the last run has to agree with it.
"""

from datetime import datetime

from podthaw.api.ending import EndedBy
from podthaw.explain.crashing.endings import is_sidecar
from podthaw.explain.crashing.log_entries import Level, entries_of, is_exception
from podthaw.explain.crashing.log_errors import deciding_error
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import SIGKILLED, SIGTERMED, last_exit
from podthaw.explain.probes.from_node import ROLES_BY_ENDING
from podthaw.explain.probes.messages import NOT_CONNECTED, Kill, ProbeFailure, Role, Symptom, kill_of
from podthaw.explain.probes.probed import SHUTDOWN_SECONDS, SLACK_SECONDS, Probed, failures_of, is_hasty
from podthaw.explain.probes.settings import first_kill_window, port_number, probe_of
from podthaw.kube.pod_spec import ContainerSpec, Probe
from podthaw.kube.pods import ContainerStatus, Terminated
from podthaw.reading import Unread

_KILLING_ROLES = (Role.STARTUP, Role.LIVENESS)
_EVENT_SECONDS = 3600  # for which the API server keeps an Event
_HASTY_KILL_SECONDS = 600
_MIN_KILLS_FOR_A_PATTERN = 3
_GO_ON_SIGTERM = 2  # the exit code of a Go program that is PID 1 and has no handler. A panic has it too


def _fits_the_budget(context: PodContext, probe: Probe, ending: Terminated) -> bool:
    """Whether the run took as long as one that never passes the probe. SIGKILL comes only after the grace period."""
    ran = ending.seconds_run
    if ran is None:
        return False
    earliest, latest = first_kill_window(probe)
    grace = context.pod.spec.termination_grace_period_seconds
    if ending.exit_code == SIGKILLED:
        return earliest + grace - 1 <= ran <= latest + grace + SLACK_SECONDS
    return earliest - 1 <= ran <= latest + min(grace, SHUTDOWN_SECONDS) + SLACK_SECONDS


def _is_after(moment: datetime | None, other: datetime | None) -> bool:
    """True if either time is unknown."""
    return moment is None or other is None or moment > other


def _fits(context: PodContext, spec: ContainerSpec, status: ContainerStatus, kill: Kill, ending: Terminated) -> bool:
    if _is_after(kill.event.last_timestamp, ending.started_at):
        return True
    probe = probe_of(spec, kill.role)
    if ending.exit_code in (SIGKILLED, SIGTERMED):
        ran = ending.seconds_run
        is_long_enough = probe is None or ran is None or ran >= first_kill_window(probe)[0] - 1
        is_the_rule = 2 * (kill.event.count or 1) >= status.restart_count
        return is_long_enough and (is_the_rule or (probe is not None and _fits_the_budget(context, probe, ending)))
    # A program can end with 0, 1 or 2 on SIGTERM, as it does by itself.
    return ending.exit_code in (0, 1, 2) and probe is not None and _fits_the_budget(context, probe, ending)


def _ended_quietly(context: PodContext, status: ContainerStatus, is_failing: bool) -> bool:
    """Where the probe failed often enough to kill, only an error that ends a program speaks against that."""
    lines = context.log(status.name, previous=status.state.running is not None)
    if isinstance(lines, Unread):
        lines = context.log(status.name)
    if isinstance(lines, Unread):
        return False
    error = deciding_error(lines)
    if error is None or error.is_known or not is_failing:
        return error is None
    return not any(entry.level == Level.FATAL or is_exception(entry) for entry in entries_of(lines))


def _led_to_the_end(context: PodContext, probe: Probe, failure: ProbeFailure, ending: Terminated) -> bool:
    """A refused connection long before the end, or after it, comes from a start."""
    failed, ended = failure.event.last_timestamp, ending.finished_at
    if failed is None or ended is None or failure.symptom not in NOT_CONNECTED:
        return _is_after(failed, ending.started_at)
    failing = first_kill_window(probe)[1] - probe.initial_delay_seconds
    grace = context.pod.spec.termination_grace_period_seconds
    return 0 <= (ended - failed).total_seconds() <= failing + grace + SLACK_SECONDS


def _asks_a_stray_port(spec: ContainerSpec, probe: Probe) -> bool:
    port, declared = port_number(spec, probe), [own.container_port for own in spec.ports or ()]
    return port is not None and bool(declared) and port not in declared


def _role_by_timing(
    context: PodContext, spec: ContainerSpec, status: ContainerStatus, ending: Terminated
) -> Role | None:
    """With no Killing Event. Other Events, if there are any, must show that the probe failed often or is miswired."""
    is_by_signal = ending.exit_code in (SIGKILLED, SIGTERMED)
    if not is_by_signal and ending.exit_code not in (0, _GO_ON_SIGTERM):
        return None
    for role in _KILLING_ROLES:
        probe = probe_of(spec, role)
        if probe is None:
            continue
        failures = [failure for failure in failures_of(context, spec, role) if not failure.errored]
        is_failing = sum(failure.times for failure in failures) >= probe.failure_threshold
        is_in_this_run = any(_led_to_the_end(context, probe, failure, ending) for failure in failures)
        if _fits_the_budget(context, probe, ending):
            has_no_events = not context.events_with("Started", "Unhealthy")
            is_miswired = _asks_a_stray_port(spec, probe) and (has_no_events or bool(failures))
            is_the_rule = has_no_events and (is_by_signal or status.restart_count >= 2)
            is_suspect = is_miswired or is_the_rule or (is_failing and ending.exit_code != 0)
            may_be_a_panic = ending.exit_code == _GO_ON_SIGTERM
            if is_suspect and (not may_be_a_panic or _ended_quietly(context, status, is_failing or is_miswired)):
                return role
        elif is_by_signal and is_failing and is_in_this_run and (ending.seconds_run or 0) > first_kill_window(probe)[1]:
            return role
    return None


def _telling_failure(probed: Probed) -> ProbeFailure | None:
    """Each start and each shutdown leaves refused connections, whatever the reason for the kill."""
    failures = [f for f in failures_of(probed.context, probed.spec, probed.role) if not f.errored]
    began = probed.ending.started_at if probed.ending else probed.status.running_since
    failures = [f for f in failures if _is_after(f.event.last_timestamp, began)] or failures
    if not failures:
        return None
    commonest = max(failures, key=lambda failure: failure.times)
    answered = [f for f in failures if f.symptom not in NOT_CONNECTED and 4 * f.times >= commonest.times]
    # The message of a reset connection has the kubelet's own port in it, so each is an Event of its own.
    closed = [failure for failure in failures if failure.symptom == Symptom.CLOSED]
    is_mostly_closed = 2 * sum(failure.times for failure in closed) > sum(failure.times for failure in failures)
    if is_mostly_closed or (closed and any(other.grpc for other in probed.other_probes.values())):
        return closed[0]
    if probed.was_killed_at_first_chance:  # a program that is starting also answers late, or hangs up
        answered = [f for f in answered if f.symptom not in (Symptom.TIMEOUT, Symptom.CLOSED)]
    return max(answered, key=lambda failure: failure.times, default=commonest)


def _may_have_been_killed(spec: ContainerSpec, status: ContainerStatus, ending: Terminated) -> bool:
    """A saved spec can lack its probes, so the Events of a container that is down are asked all the same."""
    if ending.is_oom_kill or ending.is_start_error or ending.was_lost:
        return False
    return bool(spec.liveness_probe or spec.startup_probe or not status.ready)


def _kill_that_ended_the_pod(context: PodContext, spec: ContainerSpec) -> Kill | None:
    """If a probe kills the last container and none is restarted, the kubelet's Event says only "Stopping container"."""
    pod = context.pod
    if pod.spec.restart_policy != "Never" or pod.deadline is not None or is_sidecar(pod, spec.name):
        return None
    stop = next(iter(context.events_with("Killing", container=spec.name)), None)
    if stop is None or not stop.message.startswith("Stopping container"):
        return None
    for role in reversed(_KILLING_ROLES):  # the liveness probe runs only once the startup probe has passed
        probe = probe_of(spec, role)
        failures = [failure for failure in failures_of(context, spec, role) if not failure.errored]
        if probe and failures:
            has_just_failed = failures[0].event.last_seen >= stop.last_seen - SLACK_SECONDS
            is_over_the_threshold = sum(failure.times for failure in failures) >= probe.failure_threshold
            return Kill(role, spec.name, stop) if has_just_failed and is_over_the_threshold else None
    return None


def last_kill(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> tuple[Probed, Kill | None] | None:
    """The probe that ended the container's last run, and the Event that says so, if there is one."""
    ending = last_exit(status)
    if ending is None or not _may_have_been_killed(spec, status, ending):
        return None
    record = context.ending_of(status)
    recorded_role = ROLES_BY_ENDING.get(record.ending.by) if record else None
    if record and not recorded_role and not record.is_likely and record.ending.by != EndedBy.UNKNOWN:
        return None  # the node saw something else end it
    kills = filter(None, map(kill_of, context.events_with("Killing", container=spec.name)))
    kill = next(
        (k for k in kills if k.container in (None, spec.name) and _fits(context, spec, status, k, ending)), None
    )
    kill = kill or _kill_that_ended_the_pod(context, spec)
    role = kill.role if kill else recorded_role
    if role is None and context.pod.status.phase != "Succeeded":  # to finish after just that long is no sign of a kill
        role = _role_by_timing(context, spec, status, ending)
    if role is None:
        return None
    probed = Probed(context, spec, status, role, None, has_killed=True, ending=ending)
    probed.record = record if recorded_role == role else None
    probed.failure = _telling_failure(probed)
    return probed, kill


def is_no_probes_kill(context: PodContext, spec: ContainerSpec, ending: Terminated) -> bool:
    """For a SIGKILL in which `last_kill` finds no probe: whether the evidence also rules them out."""
    probes = {role: probe for role in _KILLING_ROLES if (probe := probe_of(spec, role))}
    if not probes or (ending.seconds_run or 0) < context.pod.spec.termination_grace_period_seconds:
        return True
    if not context.events_with("Started") or context.events_with("Killing", container=spec.name):
        return False
    return not any(
        failures_of(context, spec, role) and _fits_the_budget(context, probe, ending) for role, probe in probes.items()
    )


def _will_kill_again(spec: ContainerSpec) -> bool:
    return is_hasty(spec.startup_probe or spec.liveness_probe)


def may_go_on(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> bool:
    """By the status alone: the container has not yet clearly outlived the run that ended, or --since covers the end."""
    ending, bundle = last_exit(status), context.bundle
    if ending is None:
        return False
    if status.state.running is None:
        return True
    uptime = bundle.seconds_since(status.running_since or ending.finished_at)
    if uptime is None or bundle.is_recent(ending.finished_at, 0):
        return True
    if _will_kill_again(spec) and uptime < _HASTY_KILL_SECONDS:
        return True
    return uptime < min(2 * (ending.seconds_run or 0) + SLACK_SECONDS, _EVENT_SECONDS)


def goes_on(probed: Probed, kill: Kill | None) -> bool:
    """For a kill of which `may_go_on` is true. One or two kills are over once the probe passes."""
    status, bundle = probed.status, probed.context.bundle
    if not status.ready or (probed.ending and bundle.is_recent(probed.ending.finished_at, 0)):
        return True
    if _will_kill_again(probed.spec):
        return True
    kills = (kill.event.count or 1) if kill else status.restart_count
    probe = probed.probe
    is_untested = probe is None or not bundle.has_lasted(
        status.running_since, first_kill_window(probe)[1] + SLACK_SECONDS
    )
    if probed.was_killed_at_first_chance:
        # The kubelet calls a container ready while its liveness probe fails, so only a longer run shows a recovery.
        ran = probed.ending.seconds_run if probed.ending else None
        return probed.role == Role.LIVENESS and (is_untested or not bundle.has_lasted(status.running_since, ran or 0))
    failures = failures_of(probed.context, probed.spec, probed.role)
    fails_again = any(
        failure.symptom not in NOT_CONNECTED and _is_after(failure.event.last_timestamp, status.running_since)
        for failure in failures
    )
    return kills >= _MIN_KILLS_FOR_A_PATTERN or (kills > 1 and is_untested) or fails_again
