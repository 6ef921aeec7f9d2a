"""One probe of one container, with the evidence around it. Whatever costs a request is read on first use."""

from dataclasses import dataclass
from functools import cached_property

from podthaw.api.checkup import Checkup
from podthaw.api.evidence import Quote
from podthaw.api.usage import UsageStatus
from podthaw.explain.endings.records import EndingRecord
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import SIGKILLED
from podthaw.explain.probes.listeners import Listener, listeners_of
from podthaw.explain.probes.messages import ProbeFailure, Role, failure_of
from podthaw.explain.probes.node_view import ProbeReason, Seen, has_answered, is_loopback_host, probe_reason
from podthaw.explain.probes.settings import (
    budget_seconds,
    failed_probe,
    first_kill_window,
    port_number,
    probe_of,
    request_in_words,
)
from podthaw.explain.running.checkups import checkup_of
from podthaw.explain.services.index import services_selecting
from podthaw.kube.pod_spec import ContainerSpec, Probe
from podthaw.kube.pods import ContainerStatus, Terminated
from podthaw.kube.services import ServicePort
from podthaw.reading import Unread, value_or
from podthaw.text import printable

SHUTDOWN_SECONDS = 10  # that a program which handles SIGTERM usually takes at most
SLACK_SECONDS = 5  # for the kubelet to act, and for times that are rounded to seconds
_HASTY_BUDGET_SECONDS = 5


def probed_ports(spec: ContainerSpec) -> list[int]:
    return [number for role in Role if (number := port_number(spec, probe_of(spec, role)))]


def is_hasty(probe: Probe | None) -> bool:
    """Whether it leaves so little time that any start is a gamble."""
    return probe is not None and budget_seconds(probe) <= _HASTY_BUDGET_SECONDS


def failures_of(context: PodContext, spec: ContainerSpec, role: Role) -> list[ProbeFailure]:
    """Newest first. An Event that names no container is told from its neighbours' by the port."""
    ports = {port_number(other, probe_of(other, role)) for other in context.pod.spec.all_containers}
    others_ports = ports - {None, port_number(spec, probe_of(spec, role))}
    failures = filter(None, map(failure_of, context.events_with("Unhealthy", container=spec.name)))
    return [f for f in failures if f.role == role and (f.event.container or f.port not in others_ports)]


@dataclass
class Probed:
    context: PodContext
    spec: ContainerSpec
    status: ContainerStatus
    role: Role
    failure: ProbeFailure | None  # None if no Event says how the probe fails
    has_killed: bool = False
    ending: Terminated | None = None  # by that kill
    record: EndingRecord | None = None  # the node's, of that kill

    @cached_property
    def checkup(self) -> Checkup | None:
        """From before the kill if there is a record of that, and else of the present run."""
        return self.record.ending.checkup if self.record else checkup_of(self.context, self.status)

    @cached_property
    def seen(self) -> Seen | None:
        """What the node saw while the probe failed. Set `failure` before you read this."""
        failed = failed_probe(self.spec, self.role, self.failure.symptom if self.failure else None)
        if self.record:
            ending = self.record.ending
            word = next((reason for reason in ProbeReason if reason == ending.reason), None)
            if word is None or not (ending.probe and ending.probe.seen):
                return None
            if has_answered(failed, self.probe) and word != ProbeReason.FROZEN:  # the node may have had no Event
                return None
            return Seen(word, printable(ending.probe.seen), ending.probe.is_likely or self.record.is_likely)
        if self.checkup is None:
            return None
        pod = self.context.pod
        usage = self.context.bundle.usage.get(pod.metadata.uid) or UsageStatus()
        seen = probe_reason(failed, self.checkup, usage, pod, self.spec.name, self.probe)
        return seen._replace(is_likely=True) if seen and self.has_killed else seen  # it is of the next run

    @property
    def port_was_open(self) -> bool:
        """Whether the node saw a listener that the probe can reach, and nothing wrong."""
        listeners = self.checkup.listeners if self.checkup and not self.checkup.is_stopping else None
        is_well = self.seen is not None and self.seen.word == ProbeReason.NOTHING_SEEN
        return is_well and any(one.port == self.port for one in listeners or ())

    @property
    def probe(self) -> Probe | None:
        """None in a node's recording."""
        return probe_of(self.spec, self.role)

    @property
    def is_exec(self) -> bool:
        return self.probe is not None and self.probe.exec is not None

    @property
    def goes_over_ipv6(self) -> bool:
        """The kubelet probes only the pod's first IP."""
        return not self.is_exec and ":" in (self.context.pod.status.pod_ip or "")

    @cached_property
    def port(self) -> int | None:
        """For an exec probe, the pod's own port that its output names."""
        if number := port_number(self.spec, self.probe):
            return number
        failure = self.failure
        if failure is None:
            return None
        is_own = failure.host in ("", "0.0.0.0", self.context.pod.status.pod_ip) or is_loopback_host(failure.host)
        return failure.port if is_own or not self.is_exec else None

    @property
    def request(self) -> str:
        """Such as "HTTP GET /healthz on port 8080". Empty if the probe is unknown."""
        return request_in_words(self.probe, self.port)

    def step(self, template: str, **values: str) -> str:
        """Fills in {container} and {field}, such as livenessProbe, besides what the pod's context does."""
        return self.context.step(template, container=self.spec.name, field=f"{self.role}Probe", **values)

    @property
    def other_probes(self) -> dict[Role, Probe]:
        return {role: probe for role in Role if role != self.role and (probe := probe_of(self.spec, role))}

    def passes(self, role: Role) -> bool:
        """Whether another of the container's probes is known to have passed in this run."""
        if self.status.state.running is None:
            return False
        if role == Role.READINESS:
            return bool(self.status.ready)
        if role == Role.STARTUP:
            return bool(self.status.started)
        probe, uptime = self.spec.liveness_probe, self.context.bundle.seconds_since(self.status.running_since)
        if probe is None or uptime is None or self.status.started is False:
            return False
        return uptime > first_kill_window(probe)[1] + SLACK_SECONDS  # it would have killed by now

    @property
    def was_killed_at_first_chance(self) -> bool:
        """Whether the run was so short that the probe can never have passed."""
        if not self.has_killed or self.role == Role.STARTUP:
            return self.has_killed
        ran = self.ending.seconds_run if self.ending else self.context.bundle.seconds_since(self.status.running_since)
        if self.probe is None or ran is None or self.spec.startup_probe:
            return False
        grace = self.context.pod.spec.termination_grace_period_seconds
        if self.ending and self.ending.exit_code != SIGKILLED:
            grace = min(grace, SHUTDOWN_SECONDS)
        return ran <= first_kill_window(self.probe)[1] + grace + SLACK_SECONDS

    @cached_property
    def reads_previous_log(self) -> bool:
        if self.ending is None or self.status.state.running is None:
            return False
        return not isinstance(self.context.log(self.spec.name, previous=True), Unread)

    @cached_property
    def log(self) -> list[Quote]:
        """Of the run that was killed if that can be had, and else of the present one."""
        return value_or(self.context.log(self.spec.name, self.reads_previous_log), [])

    @cached_property
    def listeners(self) -> list[Listener]:
        return listeners_of(self.context, self.spec.name, self.reads_previous_log)

    @cached_property
    def service_ports(self) -> list[tuple[str, ServicePort]]:
        """Of the Services that select the pod, each with its Service's name."""
        services = services_selecting(self.context.bundle, self.context.namespace, self.context.pod.metadata.labels)
        return [(service.metadata.name, port) for service in services for port in service.spec.ports]
