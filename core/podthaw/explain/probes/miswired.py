"""A probe that can never pass, because it asks the wrong port, host or path, or in the wrong protocol."""

import re
from collections.abc import Mapping

from podthaw.explain.editing import EDIT
from podthaw.explain.probes.causes import AT_ONCE, BIND_ALL_ADDRESSES, PATIENTLY, SOON, ProbeCause, Verdict
from podthaw.explain.probes.listeners import Listener, only_on_loopback
from podthaw.explain.probes.messages import NOT_CONNECTED, ProbeFailure, Role, Symptom
from podthaw.explain.probes.node_view import ISTIO_PORTS, check_of, is_loopback_host
from podthaw.explain.probes.probed import Probed
from podthaw.explain.probes.settings import port_number
from podthaw.text import join_with_and, listing

_TLS_PORTS = (443, 4443, 6443, 8443, 9443, 10250, 10257, 10259)
_NOT_HTTP = {3306: "MySQL", 5432: "PostgreSQL", 5672: "AMQP", 6379: "Redis", 9092: "Kafka", 11211: "memcached"}
# Metrics server listening on :9404
_SIDE_PORT = re.compile(r"metric|prometheus|exporter|admin|debug|cluster|gossip|peer|rmi\b|webhook", re.IGNORECASE)
# http: TLS handshake error from 10.244.0.1:40312: client sent an HTTP request to an HTTPS server
_LOGS_PLAIN_HTTP = re.compile(
    r"HTTP request to an HTTPS server|plain HTTP request was sent to HTTPS|plaintext http traffic on an https"
    r"|not an SSL/TLS record|does not look like a TLS handshake"
)
# Of Kestrel, Netty and Go's gRPC.
_LOGS_HTTP1 = re.compile(r"sent to an HTTP/2 only endpoint|Unexpected HTTP/1\.x request|received bogus greeting")
# Of Django, Rails and Vite.
_LOGS_HOST_HEADER = re.compile(r"Invalid HTTP_HOST|DisallowedHost|Blocked hosts?:|Invalid Host header|allowedHosts")

_SET_PORT = f"Set the port of the {{field}} to {{port}}, or make the app listen on the probe's: {EDIT}."
_NAME_PORT = f"Give one of the container's own ports that name, or put a number in the {{field}}: {EDIT}."
_USE_GRPC = f"Make the {{field}} a grpc probe, or tcpSocket if the server has no health service: {EDIT}."
_USE_HTTP_GET = f"Make the {{field}} an httpGet probe, or point it at the gRPC port: {EDIT}."
_USE_HTTPS = f"Set scheme: HTTPS in the {{field}}: {EDIT}."
_USE_HTTP = f"Set scheme: HTTP in the {{field}}, or turn on TLS in the app: {EDIT}."
_USE_TCP = f"Make the {{field}} a tcpSocket or exec probe, or point it at a port that speaks HTTP: {EDIT}."
_NO_CERTIFICATE = "The kubelet sends no client certificate and no server name. Probe a health port without mutual TLS, or use tcpSocket."
_ADD_HEALTH = (
    "Register grpc.health.v1.Health in the server, under the service name that the probe asks for, or use tcpSocket."
)
_SET_PATH = (
    f"Set the path of the {{field}} to the app's health endpoint, with any prefix that the app serves under: {EDIT}."
)
_ALLOW = "Let the health endpoint answer without a login, or send the credentials in the probe's httpHeaders."
_PASS_THE_PASSWORD = (
    "Give the probe's command the password that the app really has. A database on an older volume keeps the one that it "
    "was first set up with, whatever its Secret says now."
)
_SET_HOST_HEADER = (
    "Add a Host header that the app allows to the probe's httpHeaders, or let the app accept the pod's IP."
)
_SEE_REJECTION = (
    "See in `kubectl logs {pod} -n {namespace} -c {container}` why. The probe is a plain GET with the pod's IP as its "
    "Host: set its scheme, path or httpHeaders to what the app wants."
)
_DROP_HOST = (
    f"Remove host from the {{field}}, so that it goes to the pod's IP. For a Host header use httpHeaders: {EDIT}."
)
_ADD_COMMAND = (
    f"Make the {{field}} run a program that the image has, or use httpGet, tcpSocket or grpc, which need none: {EDIT}."
)
_USE_A_SHELL = "Give the {field} one item for each argument, or run the line in a shell: command: [sh, -c, LINE]."
_SKIP_THE_REDIRECT = "Exempt the health endpoint from the app's redirect to HTTPS, or send the header X-Forwarded-Proto: https in the probe's httpHeaders."
_BIND_IPV6 = "Make it listen on [::], which takes both IPv6 and IPv4."


def _wrong_protocol(
    probed: Probed, why: str, step: str, patience: int = AT_ONCE, *, is_likely: bool = False
) -> Verdict:
    return Verdict(
        ProbeCause.WRONG_PROTOCOL, f"The probe uses the wrong protocol: {why}.", probed.step(step), patience, is_likely
    )


def _logs(probed: Probed, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(line.text) for line in probed.log)


def _port_names(probed: Probed) -> str:
    """What the container and its Services call the probe's port, such as "grpc tcp-grpc"."""
    own = [port.name for port in probed.spec.ports or () if port.container_port == probed.port and port.name]
    theirs = [
        port.app_protocol or port.name or "" for _, port in probed.service_ports if port.target in (probed.port, *own)
    ]
    return " ".join(own + theirs).lower()


def _is_redirected_to_https(probed: Probed, failure: ProbeFailure) -> bool:
    check = probed.probe.http_get if probed.probe else None
    return check is not None and check.scheme != "HTTPS" and "https://" in failure.said


def _by_its_answer(probed: Probed, failure: ProbeFailure) -> Verdict | None:
    port = f"port {probed.port}" if probed.port else "the port"
    match failure.symptom:
        case Symptom.ANSWERS_IN_HTTP2:
            return _wrong_protocol(probed, f"it speaks HTTP/1.1, and {port} answers in HTTP/2, as gRPC does", _USE_GRPC)
        case Symptom.ANSWERS_IN_TLS:
            return _wrong_protocol(probed, f"it speaks plain HTTP, and {port} answers in TLS", _USE_HTTPS)
        case Symptom.ANSWERS_WITHOUT_TLS if _is_redirected_to_https(probed, failure):
            why = f"The app redirects the probe to HTTPS, and {port} answers without TLS."
            return Verdict(ProbeCause.WRONG_PROTOCOL, why, _SKIP_THE_REDIRECT)
        case Symptom.ANSWERS_WITHOUT_TLS:
            return _wrong_protocol(probed, f"it speaks HTTPS, and {port} answers without TLS", _USE_HTTP)
        case Symptom.ANSWERS_IN_HTTP1:
            return _wrong_protocol(probed, f"it speaks gRPC, and {port} answers in plain HTTP", _USE_HTTP_GET)
        case Symptom.ANSWERS_OTHERWISE:
            return _wrong_protocol(probed, f"{port} does not answer in HTTP ({failure.said})", _USE_TCP)
        case Symptom.NO_HEALTH_SERVICE:
            return _wrong_protocol(probed, f"the server lacks the gRPC health service ({failure.said})", _ADD_HEALTH)
        case Symptom.TLS_REFUSED:
            why = f"The server refuses the probe's TLS handshake: {failure.said}."
            return Verdict(ProbeCause.UNAUTHORIZED, why, _NO_CERTIFICATE, SOON)
        case Symptom.LOGIN_REFUSED:
            why = f"The app refuses the login of the probe's command: {failure.said}."
            return Verdict(ProbeCause.UNAUTHORIZED, why, _PASS_THE_PASSWORD, PATIENTLY)  # a first start sets it late
        case Symptom.REDIRECT_LOOP:
            return Verdict(ProbeCause.WRONG_PATH, "The path redirects in a loop.", probed.step(_SET_PATH))
        case Symptom.COMMAND_NEEDS_A_SHELL:
            why = (
                "The probe's command is a whole command line in one item, which the runtime takes for a program's name."
            )
            return Verdict(ProbeCause.COMMAND_MISSING, why, probed.step(_USE_A_SHELL))
        case Symptom.COMMAND_CANNOT_RUN:
            why = f"The probe's command is not in the image, or cannot be run: {_after_the_runtime(failure.said)}."
            return Verdict(ProbeCause.COMMAND_MISSING, why, probed.step(_ADD_COMMAND))
    return None


def _after_the_runtime(said: str) -> str:
    """Of "… OCI runtime exec failed: … unable to start container process: exec: "curl": executable file not found"."""
    return re.split(r"container process(?: caused)?:? ", said)[-1].removesuffix(": unknown")


def _http_to_another_protocol(probed: Probed) -> Verdict | None:
    """For an httpGet probe that is cut off or gets a 400, which is how many servers treat a foreign protocol."""
    port, check = probed.port, check_of(probed.probe)
    is_plain = check is not None and check.scheme != "HTTPS"
    same_port = [other for other in probed.other_probes.values() if port_number(probed.spec, other) == port]
    if any(other.grpc for other in same_port) or _logs(probed, _LOGS_HTTP1):
        return _wrong_protocol(probed, f"it speaks HTTP/1.1, and port {port} serves gRPC over HTTP/2", _USE_GRPC)
    has_tls_twin = any(other.http_get and other.http_get.scheme == "HTTPS" for other in same_port)
    if is_plain and (has_tls_twin or _logs(probed, _LOGS_PLAIN_HTTP)):
        return _wrong_protocol(probed, f"it speaks plain HTTP, and port {port} serves HTTPS", _USE_HTTPS)
    if port in _NOT_HTTP:
        return _wrong_protocol(probed, f"it speaks HTTP, and {port} is the port of {_NOT_HTTP[port]}", _USE_TCP)
    names = _port_names(probed)
    if "grpc" in names or "h2c" in names:
        return _wrong_protocol(
            probed, f"it speaks HTTP/1.1, and port {port} is named for gRPC", _USE_GRPC, SOON, is_likely=True
        )
    if is_plain and (port in _TLS_PORTS or "https" in names):
        return _wrong_protocol(
            probed, f"it speaks plain HTTP, and {port} is a port for HTTPS", _USE_HTTPS, SOON, is_likely=True
        )
    return None


def _grpc_to_another_protocol(probed: Probed) -> Verdict | None:
    port = probed.port
    for role, other in probed.other_probes.items():
        if other.http_get and port_number(probed.spec, other) == port and probed.passes(role):
            why = f"it speaks gRPC, and port {port} serves HTTP, as the {role} probe shows"
            return _wrong_protocol(probed, why, _USE_HTTP_GET, SOON)
    if port in _NOT_HTTP:
        return _wrong_protocol(probed, f"it speaks gRPC, and {port} is the port of {_NOT_HTTP[port]}", _USE_TCP)
    names = _port_names(probed)
    if re.search(r"\b(?:https?|web)\b", names) and "grpc" not in names:
        return _wrong_protocol(
            probed, f"it speaks gRPC, and port {port} is named for HTTP", _USE_HTTP_GET, SOON, is_likely=True
        )
    return None


def _protocol_by_the_spec(probed: Probed) -> Verdict | None:
    """Where no Event says how the probe fails."""
    verdict = None
    if probed.probe and probed.probe.http_get:
        verdict = _http_to_another_protocol(probed)
    elif probed.probe and probed.probe.grpc:
        verdict = _grpc_to_another_protocol(probed)
    return verdict._replace(patience=2 * SOON, is_likely=True) if verdict else None


def by_http_status(probed: Probed, status: int) -> Verdict | None:
    if status in (404, 410):
        why = f"The app answers {status}: it serves no such path."
        return Verdict(ProbeCause.WRONG_PATH, why, probed.step(_SET_PATH))
    if status in (400, 403, 421) and _logs(probed, _LOGS_HOST_HEADER):
        why = f"The app answers {status}, because it does not allow the pod's IP as the Host header."
        return Verdict(ProbeCause.REJECTED, why, _SET_HOST_HEADER)
    if status in (401, 403, 407):
        return Verdict(ProbeCause.UNAUTHORIZED, f"The app answers {status}: the probe is not authorized.", _ALLOW)
    if status == 415:
        return _wrong_protocol(
            probed, "the app answers 415, as a gRPC server does to plain HTTP", _USE_GRPC, is_likely=True
        )
    if status in (400, 426, 497, 505) and (verdict := _http_to_another_protocol(probed)):
        return verdict
    if status < 500 and status not in (408, 412, 418, 423, 424, 425, 429, 472, 473):  # apps use these for "not now"
        why = f"The app rejects the request with the status {status}."
        return Verdict(ProbeCause.REJECTED, why, probed.step(_SEE_REJECTION), SOON)
    return None


def _unknown_port_name(probed: Probed) -> Verdict | None:
    check = check_of(probed.probe)
    if check is None or not isinstance(check.port, str) or port_number(probed.spec, probed.probe):
        return None
    declared = listing(f"{port.container_port} ({port.name or 'no name'})" for port in probed.spec.ports or ())
    why = f"The container has no port named {check.port}, so the probe cannot run. It declares {declared or 'none'}."
    return Verdict(ProbeCause.WRONG_PORT, why, probed.step(_NAME_PORT))


def _wrong_host(probed: Probed, failure: ProbeFailure) -> Verdict | None:
    check = check_of(probed.probe)
    if check is None or not check.host:
        return None
    if is_loopback_host(check.host) and probed.context.pod.spec.host_network:
        return None
    if is_loopback_host(check.host):
        why = f"The probe sets host {check.host}, which for the kubelet is the node, and not the pod."
        return Verdict(ProbeCause.WRONG_HOST, why, probed.step(_DROP_HOST))
    why = f"The probe sets host {check.host}, so the kubelet asks that from the node, and not the pod: {failure.said}."
    is_certain = failure.symptom == Symptom.HOST_UNKNOWN
    return Verdict(ProbeCause.WRONG_HOST, why, probed.step(_DROP_HOST), AT_ONCE if is_certain else SOON, not is_certain)


def _wrong_address(probed: Probed) -> Verdict | None:
    """The app listens on the right port, at an address that the kubelet does not connect to."""
    check = check_of(probed.probe)
    if probed.is_exec or (check and check.host) or probed.port_was_open:
        return None
    if listener := only_on_loopback(probed.listeners, probed.port):
        why = (
            f"It listens only on the loopback address {listener.host}:{listener.port}, and the kubelet connects to the "
            "pod's IP, where the connection is refused."
        )
        is_likely = listener.is_named_loosely
        patience = SOON if is_likely else AT_ONCE
        return Verdict(ProbeCause.LOOPBACK, why, BIND_ALL_ADDRESSES, patience, is_likely, [listener.line])
    own = [listener for listener in probed.listeners if listener.port == probed.port and listener.host]
    if own and probed.goes_over_ipv6 and all(one.host == "0.0.0.0" for one in own):
        why = f"It listens on 0.0.0.0:{probed.port}, which is IPv4 only, and the pod's IP is an IPv6 address."
        return Verdict(ProbeCause.IPV4_ONLY, why, _BIND_IPV6, SOON, quotes=[own[0].line])
    return None


def _is_declared(probed: Probed, number: int | None) -> bool:
    return any(port.container_port == number for port in probed.spec.ports or ())


def _right_port_facts(probed: Probed, right: int) -> str:
    facts = []
    if any(listener.port == right for listener in probed.listeners):
        facts.append("its log says so")
    if _is_declared(probed, right):
        facts.append("it declares that port")
    if roles := [role for role, number in _sibling_ports(probed).items() if number == right]:
        facts.append(f"its {roles[0]} probe uses it")
    if services := [name for name, port in probed.service_ports if port.target == right]:
        facts.append(f"the Service {services[0]} sends to it")
    return join_with_and(facts)


def _sibling_ports(probed: Probed) -> dict[Role, int]:
    return {role: number for role, other in probed.other_probes.items() if (number := port_number(probed.spec, other))}


def _right_port(probed: Probed, heard: Mapping[int, Listener]) -> int | None:
    """The port with the most evidence. None if the probe's own port is as good."""
    port = probed.port
    declared = [own.container_port for own in probed.spec.ports or () if own.container_port and own.protocol == "TCP"]
    if port in declared:
        # Only the log can overrule the declaration, and only with a port that is not a second one of the app's.
        return next((n for n, one in heard.items() if n not in declared and not _SIDE_PORT.search(one.line.text)), None)
    others = [number for number in _sibling_ports(probed).values() if number != port]
    targets = [own.target for _, own in probed.service_ports if isinstance(own.target, int)]
    if port in targets and not heard:
        return None
    evidence = [*heard, *others, *declared, *targets]
    return max((number for number in evidence if number != port), key=evidence.count, default=None)


def wrong_port(probed: Probed) -> Verdict | None:
    """For a probe that gets no connection. A port need not be declared, and an app may open one port before another."""
    if probed.port_was_open:
        return None
    port, siblings = probed.port, _sibling_ports(probed)
    passing = [number for role, number in siblings.items() if probed.passes(role)]
    if port is None or port in (*ISTIO_PORTS, *passing) or any(one.port == port for one in probed.listeners):
        return None
    heard = {one.port: one for one in probed.listeners if probed.is_exec or not is_loopback_host(one.host)}
    right = _right_port(probed, heard)
    if right is None:
        return None
    is_witnessed = right in heard or right in passing
    is_refused_script = probed.is_exec and probed.failure is not None and probed.failure.symptom == Symptom.REFUSED
    if is_refused_script and not is_witnessed and len(probed.spec.ports or ()) > 1:
        return None  # such a server often opens one more port when it is ready, as Elasticsearch does
    is_odd_one_out = _is_declared(probed, right) and right in siblings.values()
    is_certain = is_witnessed and (_is_declared(probed, right) or right in siblings.values())
    is_served = _is_declared(probed, right) and any(own.target == right for _, own in probed.service_ports)
    if is_odd_one_out and right in passing:
        patience = AT_ONCE
    elif is_certain and _is_declared(probed, right) and probed.failure and probed.failure.times > 1:
        patience = SOON // 2
    elif is_certain or (is_odd_one_out and probed.has_killed):
        patience = SOON
    elif is_witnessed or (is_served and port not in siblings.values()):
        patience = 2 * SOON
    else:
        patience = PATIENTLY
    why = (
        f"The probe asks the wrong port: nothing answers on {port}, and the container "
        f"{'listens' if is_witnessed else 'should listen'} on {right} ({_right_port_facts(probed, right)})."
    )
    step = probed.step(_SET_PORT, port=str(right))
    quotes = [heard[right].line] if right in heard else []
    return Verdict(ProbeCause.WRONG_PORT, why, step, patience, not is_certain, quotes)


def miswired(probed: Probed) -> Verdict | None:
    """All but the wrong port number, for which the evidence can be weak."""
    failure, probe = probed.failure, probed.probe
    if verdict := _unknown_port_name(probed):
        return verdict
    if failure is None:
        return _wrong_address(probed) or _protocol_by_the_spec(probed)
    if verdict := _by_its_answer(probed, failure):
        return verdict
    if failure.status and not (probed.is_exec and probed.port is None and failure.port):
        return by_http_status(probed, failure.status)
    is_ignored = failure.symptom == Symptom.TIMEOUT and probed.port in _NOT_HTTP
    if (failure.symptom == Symptom.CLOSED or is_ignored) and probe and probe.http_get:
        return _http_to_another_protocol(probed)
    if failure.symptom not in (*NOT_CONNECTED, Symptom.UNREACHABLE, Symptom.HOST_UNKNOWN):
        return None
    if verdict := _wrong_host(probed, failure):
        return verdict
    if failure.symptom in NOT_CONNECTED and (verdict := _wrong_address(probed)):
        return verdict
    return _grpc_to_another_protocol(probed) if failure.symptom == Symptom.NO_GRPC_CONNECTION else None
