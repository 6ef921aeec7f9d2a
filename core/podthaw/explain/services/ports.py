"""A Service that has pods, and sends to a port or with a protocol that they do not serve.

A process can listen on a port that its pod does not declare, and often does. So a number that is not declared counts only
if the pod has a main port that nothing else reaches, and if its log does not say that it listens on the number.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding, Impact
from podthaw.explain.pod_context import PodContext, kubectl_name
from podthaw.explain.pod_status import is_ready
from podthaw.explain.probes.causes import BIND_ALL_ADDRESSES, ProbeCause
from podthaw.explain.probes.listeners import Listener, listeners_of, only_on_loopback
from podthaw.explain.probes.node_view import is_loopback_host
from podthaw.explain.probes.probed import probed_ports
from podthaw.explain.services.context import ServiceCause, ServiceContext, workload_name
from podthaw.explain.services.index import services_selecting
from podthaw.explain.services.selection import selector_mismatch
from podthaw.kube.pod_spec import ContainerPort, ContainerSpec
from podthaw.kube.pods import Pod
from podthaw.kube.services import ServicePort
from podthaw.kube.workloads import Deployment
from podthaw.quotes import gist
from podthaw.text import join_with_and, listing

# In the name of a port or a Service that is beside the app's main job.
_AUXILIARY = re.compile(
    r"metric|prom|monitor|telemetry|export|stats|health|probe|debug|pprof|jmx|admin|webhook|status|reload"
)
_SIDECARS = ("istio-proxy", "linkerd-proxy", "envoy", "daprd", "kuma-sidecar", "consul-dataplane", "vault-agent")
# DNS, DHCP, TFTP, NTP, SNMP, IKE, syslog, OpenVPN, RADIUS, STUN, SIP, Jaeger, StatsD, GELF and WireGuard. Pods often
# declare these without a protocol, which makes them TCP and does no harm.
_USUALLY_UDP = (53, 67, 69, 123, 161, 162, 500, 514, 1194, 1812, 3478, 5060, 5775, 6831, 6832, 8125, 9125, 12201, 51820)

_PATCH = "`kubectl patch service {service} -n {namespace} --type=json -p {patch}`."
_SET_TARGET = f"Set the targetPort to the port that the pods listen on: {_PATCH}"
_SET_PROTOCOL = f"Set the port's protocol to the pods' own: {_PATCH}"
_NAME_THE_PORT = "Give a container's port that name, or set the targetPort to a number: `kubectl edit service {service} -n {namespace}`."
_NARROW = "Add a label to the selector that only the right pods have: `kubectl edit service {service} -n {namespace}`."


class _Backend(NamedTuple):
    """One pod, which stands for all of its revision."""

    pod: Pod
    containers: list[ContainerSpec]  # without injected proxies
    declared: list[ContainerPort]  # by any container

    @classmethod
    def of(cls, pod: Pod) -> "_Backend":
        running = pod.long_running_containers
        own = [spec for spec in running if spec.name not in _SIDECARS] or running
        return cls(pod, own, [port for spec in running for port in spec.ports or ()])

    @property
    def probed(self) -> list[int]:
        return [number for spec in self.containers for number in probed_ports(spec)]

    def ports_for(self, port: ServicePort) -> list[ContainerPort]:
        return [own for own in self.declared if port.target in (own.container_port, own.name)]

    def serves(self, port: ServicePort) -> bool:
        if own := self.ports_for(port):
            return any(one.protocol == port.protocol for one in own)
        return port.protocol == "TCP" and port.target in self.probed

    def knows(self, port: ServicePort) -> bool:
        """Whether the pod declares or probes the target port, with any protocol."""
        return bool(self.ports_for(port)) or port.target in self.probed


def _backends(context: ServiceContext) -> list[_Backend]:
    """Ready pods first."""
    by_owner: dict[str, Pod] = {}
    for pod in context.pods:
        owners = pod.metadata.owner_references
        owner = owners[0].name if owners else pod.metadata.name
        if owner not in by_owner or not is_ready(by_owner[owner]):
            by_owner[owner] = pod
    return [_Backend.of(pod) for pod in sorted(by_owner.values(), key=lambda pod: not is_ready(pod)) if pod.has_details]


def _listeners(context: ServiceContext, backend: _Backend) -> list[Listener]:
    pod = PodContext(backend.pod, context.bundle)
    running = {status.name for status in backend.pod.running_containers}
    return [found for spec in backend.containers if spec.name in running for found in listeners_of(pod, spec.name)]


def _is_auxiliary(context: ServiceContext, port: ServicePort) -> bool:
    """A word that the pods' workload has in its own name, as prometheus does, is no sign."""
    own_name = workload_name(context.pods[0]).partition("/")[2]
    return bool(_AUXILIARY.search(f"{context.name.replace(own_name, '')} {port.name or ''} {port.target}"))


def _patch(context: ServiceContext, port: ServicePort, field: str, value: int | str) -> str:
    path = f"/spec/ports/{context.service.spec.ports.index(port)}/{field}"
    return json.dumps([{"op": "replace", "path": path, "value": value}], separators=(",", ":"))


def _impact(context: ServiceContext, backend: _Backend) -> Impact:
    return Impact.DEGRADED if any(map(backend.serves, context.service.spec.ports)) else Impact.OUTAGE


def _port_in_words(port: ContainerPort) -> str:
    return f"{port.container_port} ({port.name})" if port.name else str(port.container_port)


def _unreached(context: ServiceContext, backend: _Backend) -> list[ContainerPort]:
    """The app's main ports that this Service does not send to."""
    targets = {port.target for port in context.service.spec.ports}
    return [
        port
        for spec in backend.containers
        for port in spec.ports or ()
        if targets.isdisjoint((port.container_port, port.name)) and not _AUXILIARY.search(port.name or "")
    ]


def _wrong_protocol(context: ServiceContext, port: ServicePort, backend: _Backend) -> Finding | None:
    own = backend.ports_for(port)
    protocol = own[0].protocol if own else "TCP"
    number = own[0].container_port if own else port.target
    is_named = isinstance(port.target, str)  # then the endpoints controller itself finds no port
    is_probed = protocol == "TCP" and number in backend.probed
    has_twin = any(other.target == port.target and other.protocol == protocol for other in context.service.spec.ports)
    looks_meant = port.protocol == "UDP" and (number in _USUALLY_UDP or "udp" in (port.name or ""))
    if not is_named and (has_twin or (looks_meant and not is_probed)):
        return None
    evidence = ", and their probes connect to it" if is_probed else ""
    summary = (
        f"The Service forwards port {port.port} with the protocol {port.protocol}, but the pods of "
        f"{workload_name(backend.pod)} serve port {number} over {protocol}{evidence}. {protocol} clients reach no pod."
    )
    step = context.step(_SET_PROTOCOL, patch=_patch(context, port, "protocol", protocol))
    is_likely = not (is_named or is_probed)
    impact = _impact(context, backend)
    return context.finding(
        ServiceCause.WRONG_PROTOCOL, summary, step, impact, is_likely=is_likely, variant=str(port.port)
    )


def _unknown_name(context: ServiceContext, port: ServicePort, backend: _Backend) -> Finding:
    declared = listing(map(_port_in_words, backend.declared), 5) or "none"
    summary = (
        f"The Service sends port {port.port} to the targetPort named {port.target}, but the pods of "
        f"{workload_name(backend.pod)} have no port of that name, so it has no endpoints. They declare {declared}."
    )
    step = context.step(_NAME_THE_PORT)
    if len(unreached := _unreached(context, backend)) == 1 and unreached[0].container_port:
        step = context.step(_SET_TARGET, patch=_patch(context, port, "targetPort", unreached[0].container_port))
    return context.finding(ServiceCause.WRONG_PORT, summary, step, _impact(context, backend), variant=str(port.port))


def _is_an_extra_service(context: ServiceContext, port: ServicePort, backend: _Backend, number: int) -> bool:
    """Whether another Service offers the pod's main port as something else, so that this one is for a second port."""
    return any(
        other_port.port != port.port and any(own.container_port == number for own in backend.ports_for(other_port))
        for other in services_selecting(context.bundle, context.namespace, backend.pod.metadata.labels)
        if other.metadata.name != context.name
        for other_port in other.spec.ports
    )


def _meant_port(context: ServiceContext, port: ServicePort, backend: _Backend) -> int | None:
    """By the objects alone, the port that the targetPort should be."""
    unreached = [own for own in _unreached(context, backend) if own.protocol == port.protocol]
    for own in unreached:
        if own.container_port == port.port or (own.name and own.name == port.name):
            return own.container_port
    if not backend.declared and port.port in backend.probed:
        return port.port
    if not unreached or any(map(backend.knows, context.service.spec.ports)):
        return None
    number = next((own for own in unreached if own.container_port in backend.probed), unreached[0]).container_port
    return None if number is None or _is_an_extra_service(context, port, backend, number) else number


def _selects_the_wrong_workload(context: ServiceContext, port: ServicePort, backend: _Backend) -> Finding | None:
    if not backend.declared or backend.pod.workload == f"{Deployment.KIND.name}/{context.name}":
        return None
    namesake = context.bundle.find(Deployment, context.name, context.namespace)
    if namesake is None or context.selector(namesake.spec.template.metadata.labels):
        return None
    template = namesake.spec.template
    declared = [own for spec in template.spec.containers for own in spec.ports or ()]
    if not any(port.target in (own.container_port, own.name) for own in declared):
        return None
    matches = f"the pods of {workload_name(backend.pod)}, which have no port {port.target}"
    return selector_mismatch(
        context, matches, kubectl_name(Subject.of_object(namesake)), template.metadata.labels, is_likely=False
    )


def _wrong_number(context: ServiceContext, port: ServicePort, backend: _Backend) -> Finding | None:
    meant = _meant_port(context, port, backend)
    has_no_other_clue = not backend.declared and not any(map(backend.knows, context.service.spec.ports))
    if meant is None and not (has_no_other_clue and context.bundle.looks_closer):
        return None
    listeners = _listeners(context, backend)
    if any(listener.port == port.target for listener in listeners):
        return None
    reachable = [listener for listener in listeners if not is_loopback_host(listener.host)]
    heard = next((listener for listener in reachable if meant in (None, listener.port)), None)
    meant = heard.port if heard else meant
    if meant is None:
        return None
    facts = []
    if any(own.container_port == meant for own in backend.declared):
        facts.append("they declare it")
    if meant in backend.probed:
        facts.append("their probes use it")
    if heard:
        facts.append("their log says that they listen on it")
    summary = (
        f"The Service sends port {port.port} to the targetPort {port.target}, but the pods of "
        f"{workload_name(backend.pod)} serve on port {meant}: {join_with_and(facts)}. Connections through it are refused."
    )
    return context.finding(
        ServiceCause.WRONG_PORT,
        summary,
        context.step(_SET_TARGET, patch=_patch(context, port, "targetPort", meant)),
        _impact(context, backend),
        is_likely=True,
        quotes=[heard.line] if heard else [],
        variant=str(port.port),
    )


def _about_port(context: ServiceContext, port: ServicePort, backend: _Backend) -> Finding | None:
    """No pod is known to serve this port."""
    if _is_auxiliary(context, port) and not (context.is_named and isinstance(port.target, str)):
        return None
    if backend.knows(port):
        return _wrong_protocol(context, port, backend)
    if finding := _selects_the_wrong_workload(context, port, backend):
        return finding
    if isinstance(port.target, str):
        return _unknown_name(context, port, backend)
    return _wrong_number(context, port, backend) if port.protocol == "TCP" else None


def _strangers(context: ServiceContext, backends: list[_Backend]) -> Iterator[Finding]:
    """Ready pods of another workload that get a share of the connections. A named port leaves out those that lack it."""
    numbered = [port for port in context.service.spec.ports if isinstance(port.target, int)]
    right = {workload_name(backend.pod) for backend in backends if any(map(backend.knows, numbered))}
    for backend in backends:
        name = workload_name(backend.pod)
        if not right or name in right or not is_ready(backend.pod) or not _unreached(context, backend):
            continue
        targets = [port.target for port in numbered]
        if any(listener.port in targets for listener in _listeners(context, backend)):
            continue
        summary = (
            f"Besides {listing(sorted(right))}, the Service's selector {context.selector} matches the pods of {name}, "
            f"which declare port {listing(map(_port_in_words, backend.declared))} and not {targets[0]}. "
            "The connections that go to those pods are refused."
        )
        yield context.finding(
            ServiceCause.SELECTOR_TOO_WIDE, summary, context.step(_NARROW), Impact.DEGRADED, is_likely=True
        )
        return


def _on_loopback(context: ServiceContext, backend: _Backend) -> Iterator[Finding]:
    """With no probe on the port, such a pod is Ready. A second container could be a proxy that passes connections on."""
    if len(backend.pod.long_running_containers) > 1 or not is_ready(backend.pod):
        return
    for port in context.service.spec.ports:
        number = next((own.container_port for own in backend.ports_for(port)), port.target)
        if not isinstance(number, int) or number in backend.probed or _is_auxiliary(context, port):
            continue
        listener = only_on_loopback(_listeners(context, backend), number)
        if listener is None or listener.is_named_loosely:
            continue
        container, pod = backend.containers[0].name, PodContext(backend.pod, context.bundle)
        summary = (
            f"Container {container} listens only on {listener.host}:{number}, so the Service {context.name} cannot reach "
            f"it at the pod's IP. Its log says: {gist(listener.line, 160)}"
        )
        finding = pod.finding(
            ProbeCause.LOOPBACK, summary, BIND_ALL_ADDRESSES, quotes=[listener.line], is_likely=True, variant=container
        )
        yield replace(finding, impact=Impact.OUTAGE)


def wrong_ports(context: ServiceContext) -> Iterator[Finding]:
    backends = _backends(context)
    if not backends:
        return
    for port in context.service.spec.ports:
        if port.target and not any(backend.serves(port) for backend in backends):
            knowing = (backend for backend in backends if backend.knows(port))
            if finding := _about_port(context, port, next(knowing, backends[0])):
                yield finding
    if len(backends) > 1:
        yield from _strangers(context, backends)
    if context.bundle.looks_closer:
        yield from _on_loopback(context, backends[0])
