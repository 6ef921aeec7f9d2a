"""What a container's spec says of its probes. The sidecar imports this module, so it must import no analyzer."""

from podthaw.api.ending import FailedProbe
from podthaw.explain.probes.messages import Role, Symptom
from podthaw.explain.probes.node_view import check_of
from podthaw.kube.pod_spec import ContainerSpec, Probe
from podthaw.text import clip


def probe_of(spec: ContainerSpec, role: Role) -> Probe | None:
    if role == Role.STARTUP:
        return spec.startup_probe
    return spec.liveness_probe if role == Role.LIVENESS else spec.readiness_probe


def port_number(spec: ContainerSpec, probe: Probe | None) -> int | None:
    """None for an exec probe, and for a name that the container does not declare."""
    check = check_of(probe)
    if check is None:
        return None
    if not isinstance(check.port, str):
        return check.port
    return next((port.container_port for port in spec.ports or () if port.name == check.port), None)


def budget_seconds(probe: Probe) -> int:
    """How long a container has to pass the probe for the first time."""
    return probe.initial_delay_seconds + probe.failure_threshold * probe.period_seconds


def first_kill_window(probe: Probe) -> tuple[int, int]:
    """The earliest and the latest second at which the probe kills a container that never passes it."""
    earliest = budget_seconds(probe) - probe.period_seconds
    each_try = max(probe.period_seconds, probe.timeout_seconds)
    return earliest, probe.initial_delay_seconds + probe.failure_threshold * each_try + probe.timeout_seconds


def request_in_words(probe: Probe | None, number: int | None) -> str:
    """Such as "HTTP GET /healthz on port 8080". Empty if the probe is unknown."""
    check = check_of(probe)
    if probe is None or check is None:
        return "exec" if probe and probe.exec is not None else ""
    port = f"port {number or check.port}"
    if probe.http_get:
        return f"{check.scheme or 'HTTP'} GET {clip(check.path or '/', 80)} on {port}"
    return f"gRPC on {port}" if probe.grpc else f"TCP on {port}"


def failed_probe(spec: ContainerSpec, role: Role, symptom: Symptom | None) -> FailedProbe:
    probe = probe_of(spec, role)
    port = port_number(spec, probe)
    return FailedProbe(
        request=request_in_words(probe, port) or None,
        port=port,
        timeout_seconds=probe.timeout_seconds if probe else None,
        symptom=symptom.name.title().replace("_", "") if symptom else None,
    )
