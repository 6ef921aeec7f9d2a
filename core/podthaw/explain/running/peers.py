"""Names the address of a peer by its Service or its pod, and says what to do about a condition of sockets.

The sidecar publishes only addresses. The names are looked up here, with the user's own rights, so a user learns no name
that they could not list. Pods are listed only in the client's namespace, since a list of all can be huge.
"""

import ipaddress
import re
from typing import NamedTuple

from podthaw.api import usage
from podthaw.api.record import Condition
from podthaw.api.sockets import Peer
from podthaw.bundle.model import Subject
from podthaw.explain.control_plane import CLUSTER_DNS
from podthaw.explain.pod_context import PodContext
from podthaw.explain.pod_status import is_ready
from podthaw.explain.services.context import ServiceContext
from podthaw.explain.services.index import services_selecting
from podthaw.kube.pods import Pod
from podthaw.kube.services import EndpointSlice, Service
from podthaw.reading import value_or
from podthaw.text import listing, printable
from podthaw.usage.sockets import endpoint

SOCKET_CONDITIONS = (usage.NEAR_PORT_LIMIT, usage.LISTEN_OVERFLOW, usage.PEER_UNANSWERED, usage.SOCKETS_LEAKING)

_DNS_PORT = 53
_SERVICE_LABEL = "kubernetes.io/service-name"
_SILENCING = (usage.FROZEN, usage.HUNG)  # these keep a pod that is still Ready from answering on any port

_LOCAL_STEP = (
    "The address is the pod's own, so see what its server does: `kubectl podthaw inspect {pod} -n {namespace}`."
)
_POLICY = "a NetworkPolicy that drops the packets: `kubectl get networkpolicy -n {namespace}`"
_DNS_STEP = (
    "Check that the cluster's DNS pods run: `kubectl podthaw why service/kube-dns -n kube-system`. If they do, look "
    f"for {_POLICY}. An egress policy must allow port 53, over UDP and TCP."
)
_OTHER_DNS_STEP = (
    f"Check that this DNS server runs, and that the dnsConfig of {{owner}} is right. Then look for {_POLICY}."
)
_NAMED_STEP = (
    f"Check the other end: `kubectl podthaw why {{peer}} -n {{peer_namespace}}`. If it is well, look for {_POLICY}."
)
_ADDRESS_STEP = (
    f"Check that the address is right and its host is up. Then look for a firewall, a missing route, or {_POLICY}."
)
_MTU = " If only large packets are lost, compare the MTUs on the way. If the peer was replaced, reconnecting mends it."


class NamedPeer(NamedTuple):
    name: str  # such as "the Service db"
    subject: Subject | None = None  # the Service or the pod
    service: Service | None = None
    pod: Pod | None = None


def _name(context: PodContext, kind: str, found: Service | Pod) -> str:
    namespace = found.metadata.namespace or context.namespace
    return printable(f"{kind} {found.metadata.name}" + ("" if namespace == context.namespace else f" in {namespace}"))


def _of_service(context: PodContext, service: Service) -> NamedPeer:
    return NamedPeer(_name(context, "the Service", service), Subject.of_object(service), service)


def _service_at(context: PodContext, address: str, namespace: str | None) -> NamedPeer | None:
    for service in value_or(context.bundle.all(Service, namespace), []):
        if address in (service.spec.cluster_ip, *service.spec.cluster_ips):
            return _of_service(context, service)
    return None


def _pod_at(context: PodContext, address: str, pods: list[Pod]) -> NamedPeer | None:
    """A pod on the host's network shares its address, and a finished one has given it back."""
    for pod in pods:
        if pod.status.pod_ip == address and not (pod.spec.host_network or pod.finished):
            services = services_selecting(context.bundle, pod.metadata.namespace or "default", pod.metadata.labels)
            name = _name(context, "pod", pod)
            if headless := next((service for service in services if service.is_headless), None):
                name += f" of the Service {printable(headless.metadata.name)}"
            return NamedPeer(name, Subject.of_pod(pod), pod=pod)
    return None


def _endpoint_at(context: PodContext, address: str) -> NamedPeer | None:
    """Such as a database outside the cluster, behind a Service with no selector."""
    for found in value_or(context.bundle.all(EndpointSlice, context.namespace), []):
        has_it = any(address in one.addresses for one in found.endpoints or ())
        if has_it and (
            service := context.bundle.find(Service, found.metadata.labels.get(_SERVICE_LABEL), context.namespace)
        ):
            return NamedPeer(f"an endpoint of {_name(context, 'the Service', service)}", Subject.of_object(service))
    return None


def _is_the_pod_itself(context: PodContext, address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback or address == context.pod.status.pod_ip
    except ValueError:
        return False


def name_peer(context: PodContext, address: str) -> NamedPeer | None:
    """What an IP address stands for. None if that is unknown. This can cost a few lists, so ask only about trouble."""
    if _is_the_pod_itself(context, address):
        return NamedPeer("the pod itself")
    bundle = context.bundle
    return (
        _service_at(context, address, context.namespace)
        or _pod_at(context, address, value_or(bundle.all(Pod, context.namespace), []))
        or _endpoint_at(context, address)
        or _service_at(context, address, None)
        or _pod_at(context, address, list(bundle.pods.values()))
    )


def _name_of(context: PodContext, peer: Peer) -> NamedPeer | None:
    asks_the_cluster = (context.pod.spec.dns_policy or "ClusterFirst").startswith("ClusterFirst")
    if peer.resolver and asks_the_cluster and not _is_the_pod_itself(context, peer.address):
        return NamedPeer("the cluster's DNS server", CLUSTER_DNS)
    return name_peer(context, peer.address)


class NamedPeers:
    """The peers of one condition of a pod, the most troubled first."""

    def __init__(self, context: PodContext, condition: Condition) -> None:
        self._context = context
        self._condition = condition
        status = context.bundle.usage.get(context.pod.metadata.uid)
        peers = status.sockets.peers if status and status.sockets else []
        self._peers = [(peer, _name_of(context, peer)) for peer in peers if peer.condition == condition.type]

    def with_names(self, message: str) -> str:
        """Puts each name before its address."""
        for peer, named in self._peers:
            if named:
                address = endpoint(peer.address, peer.port)
                pattern = rf"(?<![\w.:(]){re.escape(address)}(?!\d)"
                if found := re.search(pattern, message):
                    message = f"{message[: found.start()]}{named.name} ({address}){message[found.end() :]}"
        return message + self._wrong_port()

    def _wrong_port(self) -> str:
        """Nothing refuses a packet to a port that a Service does not have, unless kube-proxy uses nftables."""
        if not self._peers or self._condition.type != usage.PEER_UNANSWERED:
            return ""
        peer, named = self._peers[0]
        ports = [port.port for port in named.service.spec.ports] if named and named.service else []
        if not ports or peer.port in ports:
            return ""
        return f" That Service has no port {peer.port}, only {listing(map(str, ports), 5)}."

    def step(self) -> str | None:
        """For a peer that does not answer. The steps of the other conditions do not depend on the peer."""
        if not self._peers or self._condition.type != usage.PEER_UNANSWERED:
            return None
        context, (peer, named) = self._context, self._peers[0]
        subject = named.subject if named else None
        if subject == CLUSTER_DNS:
            return context.step(_DNS_STEP)
        if self._wrong_port():
            return context.step("Point {owner} at a port that the Service has, or add this port to the Service.")
        if _is_the_pod_itself(context, peer.address):
            return context.step(_LOCAL_STEP)
        if subject is None:
            step = context.step(_OTHER_DNS_STEP if peer.port == _DNS_PORT else _ADDRESS_STEP)
        else:
            name = f"{subject.kind.lower()}/{subject.name}"
            step = context.step(_NAMED_STEP, peer=name, peer_namespace=subject.namespace or context.namespace)
        return step + (_MTU if self._condition.reason == "Data" else "")

    def _silencing(self, server: Pod, service: Service | None) -> tuple[str, ...]:
        """The server's conditions that would explain the silence. A full queue does only for its own TCP port."""
        port = self._peers[0][0].port
        targets = {own.target for own in service.spec.ports if own.port == port} if service else {port}
        declared = (own for container in server.spec.all_containers for own in container.ports or ())
        targets |= {own.container_port for own in declared if own.name and own.name in targets}
        status = self._context.bundle.usage.get(server.metadata.uid)
        full_ports = status.sockets.full_ports if status and status.sockets else []
        is_its_queue = self._condition.reason != "DNS" and not targets.isdisjoint(full_ports)
        return (*_SILENCING, usage.LISTEN_OVERFLOW) if is_its_queue else _SILENCING

    def to_follow(self) -> tuple[Subject | None, tuple[str, ...]]:
        """A Finding's `caused_by` and `only_by`. What else is wrong with a Ready pod does not explain its silence."""
        named = self._peers[0][1] if self._peers else None
        if named is None or self._condition.type != usage.PEER_UNANSWERED or self._wrong_port():
            return None, ()
        context = self._context
        if named.pod:
            return named.subject, self._silencing(named.pod, None) if is_ready(named.pod) else ()
        if named.service and named.service.spec.selector:
            pods = ServiceContext(named.service, context.bundle).pods
            if any(pod.metadata.uid == context.pod.metadata.uid for pod in pods):  # it calls its own Service
                return None, ()
            for pod in pods:
                status = context.bundle.usage.get(pod.metadata.uid)
                silencing = self._silencing(pod, named.service)
                if status and is_ready(pod) and any(condition.type in silencing for condition in status.conditions):
                    return Subject.of_pod(pod), silencing
        return named.subject, ()
