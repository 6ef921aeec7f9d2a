"""A client is refused by a Service whose pods are Ready, and their log shows that they listen on another port.

The objects cannot show this, since the pods declare the Service's targetPort. Nor does the server's log alone, since
programs do not announce every port. Together with the client's error it does.
"""

import re

from msgspec.structs import replace

from podthaw.bundle.model import Subject
from podthaw.explain.crashing.log_errors import LogError
from podthaw.explain.finding import Finding, Impact
from podthaw.explain.pod_context import PodContext, kubectl_name
from podthaw.explain.pod_status import is_ready
from podthaw.explain.probes.listeners import listeners_of
from podthaw.explain.probes.node_view import is_loopback_host
from podthaw.explain.probes.probed import probed_ports
from podthaw.explain.services.context import ServiceCause, ServiceContext, workload_name
from podthaw.kube.services import Service
from podthaw.text import listing

_SIDE_DOOR = re.compile(r"(?i)metric|prometheus|health|admin|debug|management|x plugin")
_STEP = "Have the server listen on {target} again, or set the targetPort to the port that it listens on: `kubectl edit service {service} -n {namespace}`."


def listens_elsewhere(client: PodContext, error: LogError, service: Service, number: int | None) -> Finding | None:
    """`number` is the port that the client asked for, if its error says so."""
    ports = [port for port in service.spec.ports if number in (None, port.port)]
    if len(ports) != 1 or service.is_headless:
        return None
    [port] = ports
    context = ServiceContext(service, client.bundle)
    pod = next((pod for pod in context.pods if is_ready(pod)), None)
    if pod is None:
        return None
    serving = [
        (spec, own.container_port)
        for spec in pod.long_running_containers
        for own in spec.ports or ()
        if port.target in (own.container_port, own.name)
    ]
    if not serving:
        return None  # the Service's own rules judge a port that is not declared
    spec, target = serving[0]
    if target in probed_ports(spec):
        return None
    listeners = listeners_of(PodContext(pod, client.bundle), spec.name)
    declared = {own.container_port for own in spec.ports or ()}
    elsewhere = {
        found.port: found
        for found in listeners
        if found.port not in declared and not is_loopback_host(found.host) and not _SIDE_DOOR.search(found.line.text)
    }
    if not elsewhere or any(found.port == target for found in listeners):
        return None
    summary = (
        f"The Service sends port {port.port} to the targetPort {target}, but the pods of {workload_name(pod)} log that "
        f"they listen on port {listing(map(str, elsewhere))}. Its client {kubectl_name(client.owner)} logs "
        f'"{error.gist}".'
    )
    finding = context.finding(
        ServiceCause.WRONG_PORT,
        summary,
        context.step(_STEP, target=str(target)),
        Impact.OUTAGE,
        is_likely=True,
        quotes=[next(iter(elsewhere.values())).line, error.line],
        variant=str(port.port),
    )
    return replace(finding, caused_by=Subject.of_object(service))
