"""The two stages about probes: a container that a probe kills, and one that runs and fails a probe.

These decide which probe is at fault and whether it is time to say so. `diagnosis` says why it fails.
"""

from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from podthaw.bundle.model import Subject
from podthaw.explain.crashing.exits import crashing, endings_do_not_count
from podthaw.explain.crashing.log_findings import log_finding
from podthaw.explain.engine import Result
from podthaw.explain.finding import Finding, Includes
from podthaw.explain.nodes.ending import ended_at
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import SIGKILLED, is_ready
from podthaw.explain.probes.causes import AT_ONCE, PATIENTLY, SOON, ProbeCause, Verdict
from podthaw.explain.probes.diagnosis import diagnose
from podthaw.explain.probes.gates import held_back
from podthaw.explain.probes.kills import goes_on, last_kill, may_go_on
from podthaw.explain.probes.messages import ProbeFailure, Role
from podthaw.explain.probes.probed import SLACK_SECONDS, Probed, failures_of
from podthaw.explain.probes.settings import budget_seconds, first_kill_window, port_number, probe_of
from podthaw.explain.quoting import quote_event
from podthaw.kube.pod_spec import ContainerSpec
from podthaw.kube.pods import ContainerStatus
from podthaw.text import count, duration_in_words

_STARTUP_PATIENCE_SECONDS = 300  # while a startup probe still allows the container more time
_EVENT_GAP_SECONDS = 330  # after its first burst, the kubelet sends one Event for a pod in five minutes
_FLAPPING_FAILURES = 10
_FLAPPING_SECONDS = 600
_CUT_SHORT_SECONDS = 600  # each completed pod that is looked at costs a request for its Events

_LOWER_DELAY = "Lower the initialDelaySeconds of the {field}. A probe that fails early does no harm to readiness."
_LOWER_STARTUP_DELAY = (
    "Lower the initialDelaySeconds of the startupProbe, and raise its failureThreshold to leave as much time. "
    "Otherwise it can kill the container before that has started."
)


def _containers(context: PodContext) -> Iterator[tuple[ContainerSpec, ContainerStatus]]:
    """Those that can have probes: the app's, and sidecars among the init containers."""
    statuses = {status.name: status for status in context.pod.statuses}
    for spec in context.pod.long_running_containers:
        if spec.name in statuses:
            yield spec, statuses[spec.name]


def _its_probe(probed: Probed) -> str:
    return f"its {probed.role} probe ({probed.request})" if probed.request else f"its {probed.role} probe"


def _finding(probed: Probed, lead: str, verdict: Verdict, since: datetime | None = None) -> Finding:
    """`lead` is the first sentence, without its full stop."""
    context, name = probed.context, probed.spec.name
    if verdict.error:
        is_previous = probed.reads_previous_log
        finding = log_finding(context, name, verdict.error, lead, is_likely=verdict.is_likely, previous=is_previous)
    else:
        summary = f"{lead}. {verdict.why}".strip()
        finding = context.finding(
            verdict.cause, summary, verdict.step, quotes=verdict.quotes, is_likely=verdict.is_likely, variant=name
        )
    quotes = [*finding.quotes, *([quote_event(probed.failure.event)] if probed.failure else [])]
    return replace(finding, quotes=quotes, since=since.timestamp() if since else finding.since)


def _kills(context: PodContext) -> Iterator[Finding]:
    for spec, status in _containers(context):
        found = last_kill(context, spec, status) if may_go_on(context, spec, status) else None
        if found is None or not goes_on(*found):
            continue
        probed, kill = found
        verdict = diagnose(probed)
        restarts = f" and has had {count(status.restart_count, 'restart')}" if status.restart_count else ""
        lead = (
            f"Container {spec.name} {'was' if context.pod.finished else 'is'} killed by {_its_probe(probed)}{restarts}"
        )
        if probed.ending and probed.ending.exit_code == SIGKILLED:
            lead += "; its exit code 137 is that kill, and no OOM kill"
        elif context.pod.status.phase == "Succeeded":
            lead += "; it exited with code 0 on that signal, so the pod counts as Succeeded though it was cut short"
        if kill is None and (probed.record is None or probed.record.is_likely):
            verdict = verdict._replace(is_likely=True)
        finding = _finding(probed, lead, verdict, kill.event.first_timestamp if kill else None)
        yield replace(finding, record=probed.record)


def killed_by_a_probe(context: PodContext) -> list[Result]:
    """It must not hide another container that crashes, which is often why the probe fails."""
    if not any(status.endings for status in context.pod.statuses) or endings_do_not_count(context):
        return []
    kills = list(_kills(context))
    return [*crashing(context), *kills] if kills else []


def cut_short_by_a_probe(context: PodContext) -> list[Result]:
    """For a pod that has Succeeded, as one does whose program exits with 0 on a probe's SIGTERM."""
    pod = context.pod
    is_probed = any(spec.liveness_probe or spec.startup_probe for spec in pod.spec.containers)
    if not is_probed or pod.status.reason or pod.disruption:
        return []
    is_of_interest = context.is_named or context.bundle.is_recent(ended_at(pod), _CUT_SHORT_SECONDS)
    return list(_kills(context)) if is_of_interest else []


def _failures_in_this_run(
    context: PodContext, spec: ContainerSpec, status: ContainerStatus, role: Role
) -> list[ProbeFailure]:
    """Newest first."""
    began = status.running_since
    failures = failures_of(context, spec, role)
    return [f for f in failures if began is None or f.event.last_timestamp is None or f.event.last_timestamp >= began]


def _current(failures: list[ProbeFailure]) -> ProbeFailure | None:
    """The newest, unless that is a stray one beside a failure that repeats and is nearly as new."""
    recent = [failure for failure in failures if failures[0].event.last_seen - failure.event.last_seen <= SOON]
    return next((failure for failure in recent if failure.times > 1), recent[0] if recent else None)


def _never_tried(probed: Probed, uptime: float | None) -> Finding | None:
    probe = probed.probe
    if probe is None or uptime is None or uptime < _STARTUP_PATIENCE_SECONDS:
        return None
    lead = (
        f"Container {probed.spec.name} is not ready, because {_its_probe(probed)} has not run yet: its "
        f"initialDelaySeconds is {probe.initial_delay_seconds}"
    )
    step = _LOWER_STARTUP_DELAY if probed.role == Role.STARTUP else probed.step(_LOWER_DELAY)
    return _finding(probed, lead, Verdict(ProbeCause.TOO_LATE, "", step))


def _unready_seconds(probed: Probed, uptime: float | None) -> tuple[float | None, bool]:
    """For how long the probe has failed, and whether the container had been ready before that."""
    if uptime is None:
        return None, False
    unready = probed.context.bundle.seconds_since(probed.context.pod.ready_changed_at)
    if unready is not None and unready < uptime - SLACK_SECONDS:
        return unready, True
    return uptime - (probed.probe.initial_delay_seconds if probed.probe else 0), False


def _awaited_probe(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> Role:
    """Where the status does not say whether the container has started, the Events do."""
    if status.started is not None:
        return Role.READINESS if status.started or (spec.readiness_probe and not spec.startup_probe) else Role.STARTUP
    is_past_it = spec.startup_probe is None or _failures_in_this_run(context, spec, status, Role.READINESS)
    return Role.READINESS if is_past_it else Role.STARTUP


def _sibling_examined(probed: Probed, seconds: float | None) -> Subject | None:
    """One that has failed the same way for about as long."""
    age = None if seconds is None else min(seconds, _STARTUP_PATIENCE_SECONDS) // SOON
    how = (probed.failure.symptom, probed.failure.status) if probed.failure else None
    return probed.context.examined_sibling(probed.spec.name, how, age, probed.seen.word if probed.seen else None)


def _unready(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> Finding | Includes | None:
    role = _awaited_probe(context, spec, status)
    probe = probe_of(spec, role)
    uptime = context.bundle.seconds_since(status.running_since)
    failures = _failures_in_this_run(context, spec, status, role)
    probed = Probed(context, spec, status, role, _current(failures))
    if not failures and probe and uptime is not None and uptime < probe.initial_delay_seconds:
        return _never_tried(probed, uptime)
    seconds, was_ready = _unready_seconds(probed, uptime)
    if not failures:
        if probe is None or (seconds is not None and seconds < SOON and probed.checkup is None):
            return None
        probed.failure = _current(failures_of(context, spec, role))  # the kubelet may have dropped the newer ones
    if sibling := _sibling_examined(probed, seconds):
        return Includes(sibling)
    verdict = diagnose(probed)
    patience = min(verdict.patience, SOON) if was_ready else verdict.patience
    if verdict.cause == ProbeCause.WRONG_PATH and probed.failure and probed.failure.times == 1:
        patience = SOON  # a server such as Tomcat answers 404 until it has loaded the app
    state = "is no longer ready" if was_ready else "is not ready"
    lead = f"Container {spec.name} {state}, because {_its_probe(probed)} fails"
    if role == Role.STARTUP and probe and patience == PATIENTLY:
        patience = min(_STARTUP_PATIENCE_SECONDS, max(PATIENTLY, budget_seconds(probe)))
        lead += f", which allows it {duration_in_words(budget_seconds(probe))} to start"
    if failures and role == Role.READINESS and uptime is not None and uptime >= _STARTUP_PATIENCE_SECONDS - SOON:
        patience = min(patience, SOON)  # the probe's initial delay has been patience too
    if patience != AT_ONCE and seconds is not None and seconds < patience:
        return None
    return _finding(probed, lead, verdict)


def _has_an_odd_liveness_port(spec: ContainerSpec) -> bool:
    port = port_number(spec, spec.liveness_probe)
    declared = [own.container_port for own in spec.ports or ()]
    return port is not None and port not in declared and port_number(spec, spec.readiness_probe) in declared


def _about_to_be_killed(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> Finding | None:
    """A liveness probe that cannot pass. Until it kills, the pod's status does not show that."""
    bundle, probe = context.bundle, spec.liveness_probe
    if probe is None or status.started is False:
        return None
    grace = context.pod.spec.termination_grace_period_seconds
    is_young = not bundle.has_lasted(status.running_since, first_kill_window(probe)[1] + grace + SLACK_SECONDS)
    is_suspect = is_young and (bundle.is_saved or not status.ready or _has_an_odd_liveness_port(spec))
    if not (is_suspect or bundle.looks_closer):
        return None
    failures = _failures_in_this_run(context, spec, status, Role.LIVENESS)
    failure = _current(failures)
    if failure is None or not (is_young or failure.errored):
        return None
    gap = _EVENT_GAP_SECONDS if failure.errored else probe.period_seconds + probe.timeout_seconds + SLACK_SECONDS
    times = sum(other.times for other in failures if other.symptom == failure.symptom)
    is_over_the_threshold = times >= probe.failure_threshold  # then it is being stopped, and probed no more
    if bundle.has_lasted(failure.event.last_timestamp, gap + (grace if is_over_the_threshold else 0)):
        return None
    probed = Probed(context, spec, status, Role.LIVENESS, failure)
    verdict = diagnose(probed)
    is_miswired = verdict.cause in (ProbeCause.WRONG_PORT, ProbeCause.WRONG_PROTOCOL) and verdict.patience <= SOON
    if verdict.patience != AT_ONCE and not (is_miswired and times > 1):
        return None
    outcome = "cannot run, so nothing checks its liveness" if failure.errored else "fails, and will kill it"
    return _finding(probed, f"Container {spec.name} runs, but {_its_probe(probed)} {outcome}", verdict)


def _flapping(context: PodContext, spec: ContainerSpec, status: ContainerStatus) -> Finding | None:
    """A container that is ready at this moment, was not a little while ago, and has failed its probe again since."""
    bundle, since = context.bundle, context.pod.ready_changed_at
    if spec.readiness_probe is None or since is None or bundle.has_lasted(since, _FLAPPING_SECONDS):
        return None
    failure = _current(_failures_in_this_run(context, spec, status, Role.READINESS))
    if failure is None or failure.times < _FLAPPING_FAILURES or failure.event.last_seen <= since.timestamp():
        return None
    probed = Probed(context, spec, status, Role.READINESS, failure)
    verdict = diagnose(probed)
    lead = (
        f"Container {spec.name} is ready only now and then: {_its_probe(probed)} has failed "
        f"{count(failure.times, 'time')}"
    )
    return _finding(probed, lead, verdict, failure.event.first_timestamp)


def not_ready(context: PodContext) -> Iterator[Result]:
    pod = context.pod
    if pod.finished:
        return
    containers = list(_containers(context))
    for spec, status in containers:
        if status.state.running is None:
            continue
        finding = _unready(context, spec, status) if status.ready is False else None
        finding = finding or _about_to_be_killed(context, spec, status)
        if finding is None and status.ready and context.bundle.looks_closer:
            finding = _flapping(context, spec, status)
        if finding:
            yield finding
    if is_ready(pod) is False and containers and all(status.ready for _, status in containers):
        yield from held_back(context)
