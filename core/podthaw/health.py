"""Whether podthaw can be trusted right now. `podthaw status`, the condition Degraded and the alerts all follow this."""

from typing import NamedTuple

from podthaw.api.health import Health, HealthProblem, OperatorHealth, RefusedWrite, SidecarHealth
from podthaw.api.record import Record, format_time, parse_time
from podthaw.api.usage import NodeStatus, Unavailable
from podthaw.text import count, listing

HEALTH_WINDOW_SECONDS = 300  # over which a sidecar counts its samples
# Lost samples are a problem when they reach this number and exceed this share.
_MIN_LOST_SAMPLES = 5
_LOST_SHARE = 0.1
_STARTING_SECONDS = 120
_LEASE_SECONDS = 30  # twice the Lease's duration
_CHECK_PODS = "Check kubectl get pods -A -o wide -l app.kubernetes.io/name=podthaw."


class ComponentStatus(Record):
    """One row of `podthaw status`."""

    component: str  # operator or sidecar
    state: str
    node: str | None = None
    version: str | None = None
    reported_at: str | None = None
    sample_age_seconds: int | None = None
    samples: int | None = None
    missed_samples: int | None = None
    failed_samples: int | None = None
    unpublished_pods: int | None = None
    refused_writes: list[RefusedWrite] = []
    unavailable: list[Unavailable] = []
    problems: list[HealthProblem] = []
    mode: str | None = None  # the operator's remediation mode
    node_conditions: list[str] = []  # what is wrong with a sidecar's node, which says nothing of podthaw's own health

    @property
    def name(self) -> str:
        return f"the sidecar on {self.node}" if self.node else "the operator"


def stalled_after_seconds(sample_seconds: int) -> int:
    return max(30, 3 * sample_seconds)


def refusal_problems(refused: list[RefusedWrite]) -> list[HealthProblem]:
    problems = []
    for resource in dict.fromkeys(write.resource for write in refused):
        writes = [write for write in refused if write.resource == resource]
        namespaces = listing(write.namespace for write in writes if write.namespace)
        where = f" in {namespaces}" if namespaces else ""
        message = f"The API server refuses {resource}{where}: {writes[0].message}"
        problems.append(HealthProblem("WritesRefused", message))
    return problems


def sidecar_problems(
    health: SidecarHealth, sample_seconds: int, heartbeat_seconds: float, last_error: str | None
) -> list[HealthProblem]:
    def too_many(lost: int) -> bool:
        return lost >= _MIN_LOST_SAMPLES and lost > _LOST_SHARE * health.samples

    problems = []
    age = health.sample_age_seconds
    waited = health.oldest_unpublished_seconds or 0
    if age is None or age > stalled_after_seconds(sample_seconds):
        since = "yet" if age is None else f"for {age} s"
        problems.append(HealthProblem("NotSampling", f"No sample has worked {since}, so no usage is published."))
    if too_many(health.failed_samples):
        message = f"{health.failed_samples} of the last {health.samples} samples failed: {last_error}"
        problems.append(HealthProblem("SamplesFail", message))
    if too_many(health.missed_samples):
        message = f"It missed {health.missed_samples} of the last {health.samples} samples, so short peaks go unseen. The node is starved of CPU, or the sidecar's request or limit is too low."
        problems.append(HealthProblem("MissedSamples", message))
    # A backlog within the heartbeat is how a large cluster keeps to its budget.
    if waited > max(HEALTH_WINDOW_SECONDS, 1.2 * heartbeat_seconds) and not health.refused_writes:
        message = f"The usage of {count(health.unpublished_pods or 0, 'pod')} is unpublished, for up to {waited} s. Raise publishing.writesPerSecond, or set publishing.pods to Notable."
        problems.append(HealthProblem("Backlog", message))
    return problems + refusal_problems(health.refused_writes)


class SidecarPod(NamedTuple):
    created_at: float
    not_ready: str | None  # why it is not ready, or None if it is


class NodeFacts(NamedTuple):
    """What the cluster holds about one node's sidecar."""

    created_at: float | None = None  # of the Node, where that can be read
    usage: NodeStatus | None = None
    pod: SidecarPod | None = None
    event: tuple[float, str] | None = None  # the time and message of its last Event about failing to report


def _why_silent(facts: NodeFacts, now: float) -> HealthProblem | None:
    """Why the sidecar has no current report, or None if it has one."""
    usage = facts.usage
    pod = facts.pod
    if pod and pod.not_ready:
        return HealthProblem("SidecarNotReady", f"Its pod is not ready ({pod.not_ready}). {_CHECK_PODS}")
    if usage is None or usage.valid_until is None:
        if pod or facts.event:
            return HealthProblem("NoReport", f"It has not written its NodeUsage. {_CHECK_PODS}")
        return HealthProblem(
            "NoSidecar",
            "No sidecar runs there. Check kubectl describe daemonsets -A -l app.kubernetes.io/name=podthaw.",
        )
    if parse_time(usage.valid_until) < now:
        return HealthProblem("ReportOverdue", f"Its next report was due by {usage.valid_until}. {_CHECK_PODS}")
    return None


def sidecar_status(node: str, facts: NodeFacts, now: float) -> ComponentStatus:
    status = ComponentStatus(
        "sidecar", Health.HEALTHY, node, unavailable=facts.usage.unavailable if facts.usage else []
    )
    if health := facts.usage and facts.usage.sidecar:
        for name in set(status.__struct_fields__) & set(health.__struct_fields__):
            setattr(status, name, getattr(health, name))
    silence = _why_silent(facts, now)
    if facts.usage and not silence:
        status.node_conditions = [condition.type for condition in facts.usage.conditions]
    if facts.event and (not health or facts.event[0] > parse_time(health.reported_at)):
        status.problems = [HealthProblem("CannotReport", f"At {format_time(facts.event[0])} it said: {facts.event[1]}")]
    elif silence:
        created_at = facts.pod.created_at if facts.pod else facts.created_at
        if created_at is not None and now - created_at < _STARTING_SECONDS and not status.problems:
            status.state = Health.STARTING
        status.problems = [silence, *status.problems]
        status.sample_age_seconds = None  # what it was at the last report says nothing of now
    elif not health:
        status.state = Health.UNKNOWN
        status.problems = [HealthProblem("OldRelease", "Its release does not report its health.")]
    if status.problems and status.state == Health.HEALTHY:
        status.state = Health.DEGRADED
    return status


def operator_status(renewed_at: float | None, health: OperatorHealth | None, now: float) -> ComponentStatus:
    status = ComponentStatus(
        "operator", Health.DEGRADED, reported_at=None if renewed_at is None else format_time(renewed_at)
    )
    if renewed_at is None or now - renewed_at > _LEASE_SECONDS:
        since = "" if renewed_at is None else f" since {status.reported_at}"
        status.problems = [
            HealthProblem(
                "NoLeader", f"No operator has held the Lease{since}, so stuck pods go unnoticed. {_CHECK_PODS}"
            )
        ]
    elif health is None:
        status.state = Health.UNKNOWN
        status.problems = [HealthProblem("OldRelease", "Its release does not report its health.")]
    else:
        status.version = health.version
        status.refused_writes = health.refused_writes
        status.problems = health.problems
        status.mode = health.mode
        status.state = Health.DEGRADED if health.problems else Health.HEALTHY
    return status


def describe_component(status: ComponentStatus) -> str:
    return f"{status.name[0].upper()}{status.name[1:]}: {' '.join(problem.message for problem in status.problems)}"
