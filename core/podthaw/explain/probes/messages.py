"""Reads what the kubelet's Events say about a probe."""

import re
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from podthaw.explain.patterns import PatternTable
from podthaw.explain.quoting import quote_event
from podthaw.kube.objects import Event
from podthaw.quotes import gist

_MAX_SAID = 220


class Role(StrEnum):
    STARTUP = "startup"
    LIVENESS = "liveness"
    READINESS = "readiness"


class Symptom(Enum):
    CONTAINER_GONE = auto()  # the probe raced with the container's end, which says nothing
    UNKNOWN_PORT_NAME = auto()
    COMMAND_NEEDS_A_SHELL = auto()
    COMMAND_CANNOT_RUN = auto()
    RUNTIME_ERROR = auto()
    ANSWERS_IN_HTTP2 = auto()
    ANSWERS_IN_TLS = auto()
    ANSWERS_WITHOUT_TLS = auto()
    ANSWERS_IN_HTTP1 = auto()
    ANSWERS_OTHERWISE = auto()
    TLS_REFUSED = auto()
    LOGIN_REFUSED = auto()
    NO_HEALTH_SERVICE = auto()
    REDIRECT_LOOP = auto()
    HTTP_STATUS = auto()
    NOT_SERVING = auto()
    HOST_UNKNOWN = auto()
    REFUSED = auto()
    NO_GRPC_CONNECTION = auto()  # the prober says this of a closed port, a slow server and another protocol alike
    UNREACHABLE = auto()
    TIMEOUT = auto()
    CLOSED = auto()
    OTHER = auto()


NOT_CONNECTED = (Symptom.REFUSED, Symptom.NO_GRPC_CONNECTION)

# Readiness probe failed: HTTP probe failed with statuscode: 503
# (combined from similar events): Liveness probe errored and resulted in unknown state: rpc error: …
_FAILURE = re.compile(r"\b(Startup|Liveness|Readiness) probe (failed|errored)(?: and resulted in \w+ state)?:?")
# Container app failed liveness probe, will be restarted
# Init container proxy failed liveness probe
# Killing container with id docker://app:Container failed liveness probe.. Container will be killed and recreated.
_KILL = re.compile(r"[Cc]ontainer (?:([\w-]{1,63}) )?failed (startup|liveness) probe")
# HTTP probe failed with statuscode: 404
# curl: (22) The requested URL returned error: 503
# wget: server returned error: HTTP/1.1 404 Not Found
_STATUS = re.compile(r"(?:with statuscode:|returned error:(?: HTTP/1\.[01])?) (\d{3})\b")
# dial tcp 10.244.0.7:8080, failed to connect service ":9555", or curl's Failed to connect to localhost port 8080
_ADDRESS = re.compile(
    r'(?:dial tcp[46]? |connect service (?:at )?"|https?://|connect to (?:\w{1,20} at )?)'
    r"(\[[\da-f:]{2,45}\]|[\w.-]{0,100})(?::| port )(\d{1,5})\b"
)

# The first that matches decides.
_SYMPTOMS = PatternTable(
    [
        # failed to exec in container: container is in CONTAINER_EXITED state
        (
            r"CONTAINER_EXITED|no running task found|cannot exec in a (?:stopped|deleted)|container not running"
            r"|container is not created or running|container (?:\w{12,64} )?is not running|No such container"
            r"|container that has stopped|code = (?:NotFound|Canceled) desc = (?:failed to (?:exec|find)|could not find|context)",
            Symptom.CONTAINER_GONE,
        ),
        # strconv.Atoi: parsing "http": invalid syntax
        (r"^strconv\.Atoi: parsing|^port \S{1,20} not found", Symptom.UNKNOWN_PORT_NAME),
        # exec: "ps aux | grep app": executable file not found in $PATH        exec: "cat /tmp/ok": stat cat /tmp/ok: no such
        (
            r'\bexec: \\?"[^"\s]{1,200} .{1,400}?": (?:stat |executable file not found)',
            Symptom.COMMAND_NEEDS_A_SHELL,
        ),
        # unable to start container process: exec: "curl": executable file not found in $PATH
        # executable file `curl` not found in $PATH (crun)        sh: 1: curl: not found
        (
            r"executable file (?:\S{1,200} )?not found|command not found|exec format error"
            r"|\bexec:? \S{1,200} (?:stat \S{1,200} )?(?:no such file or directory|permission denied|is a directory)"
            r"|exec(?: container process| user process caused):? [^:]{0,200}:? ?(?:no such file|permission denied)"
            r"|\b(?:ba|da|a)?sh: (?:(?:line )?\d{1,5}: )?[^\s:]{1,200}: (?:not found|No such file|Permission denied)"
            r"|\b(?:ba|da|a)?sh: (?:\d: )?can(?:'t|not) open",
            Symptom.COMMAND_CANNOT_RUN,
        ),
        # malformed HTTP response "\x00\x00\x06\x04\x00…", which is a SETTINGS frame
        (r'malformed HTTP [a-z ]{1,12}\\?"\\{1,2}x00\\{1,2}x00|HTTP/0\.9 when not allowed', Symptom.ANSWERS_IN_HTTP2),
        # malformed HTTP response "\x15\x03\x01\x00\x02\x02", which is a TLS alert
        (
            r'malformed HTTP [a-z ]{1,12}\\?"\\{1,2}x15\\{1,2}x03|HTTP request to an HTTPS server',
            Symptom.ANSWERS_IN_TLS,
        ),
        # http: server gave HTTP response to HTTPS client
        (
            r"HTTP response to HTTPS client|does not look like a TLS handshake|oversized record received"
            r"|wrong version number",
            Symptom.ANSWERS_WITHOUT_TLS,
        ),
        # error reading server preface: http2: frame too large
        (
            r"http2: frame too large|looked like an HTTP/1\.1 header|unexpected HTTP status code received from server",
            Symptom.ANSWERS_IN_HTTP1,
        ),
        # malformed HTTP response "-ERR unknown command"
        (r"malformed HTTP (?:response|status code|version)", Symptom.ANSWERS_OTHERWISE),
        # remote error: tls: certificate required
        (r"remote error: tls:|tls: server selected unsupported", Symptom.TLS_REFUSED),
        # NOAUTH Authentication required.        error: 'Access denied for user 'root'@'localhost' (using password: NO)'
        (r"\bNOAUTH\b|\bWRONGPASS\b|Access denied for user|auth(?:entication)? failed", Symptom.LOGIN_REFUSED),
        # error: this server does not implement the grpc health protocol (grpc.health.v1.Health)
        (r"not implement the grpc health|NotFound desc = unknown service|SERVICE_UNKNOWN", Symptom.NO_HEALTH_SERVICE),
        (r"stopped after 10 redirects", Symptom.REDIRECT_LOOP),
        (_STATUS.pattern, Symptom.HTTP_STATUS),
        # service unhealthy (responded with "NOT_SERVING")
        (r"service unhealthy \(responded with", Symptom.NOT_SERVING),
        # dial tcp: lookup web on 10.0.0.2:53: no such host
        (r"dial tcp: lookup ", Symptom.HOST_UNKNOWN),
        # dial tcp 10.244.0.7:8080: connect: connection refused        127.0.0.1:5432 - no response (pg_isready)
        (
            r"connection refused|ECONNREFUSED|actively refused|curl: \(7\)|:\d{1,5} - no response"
            r"|Can't connect to local (?:MySQL |MariaDB )?server",
            Symptom.REFUSED,
        ),
        # timeout: failed to connect service "10.244.0.7:9555" within 1s: context deadline exceeded
        (r"failed to connect service", Symptom.NO_GRPC_CONNECTION),
        # dial tcp 10.244.0.7:8080: connect: no route to host
        (r"dial tcp \S{1,60} (?:i/o timeout|connect: )|while waiting for connection", Symptom.UNREACHABLE),
        # context deadline exceeded (Client.Timeout exceeded while awaiting headers)
        # command timed out: "sh -c ./check" timed out after 1s
        (
            r"deadline ?exceeded|Client\.Timeout|timed out|did not complete within|handshake timeout|i/o timeout"
            r"|timeout \S{1,10} exceeded",
            Symptom.TIMEOUT,
        ),
        # OCI runtime exec failed: exec failed: … apparmor failed to apply profile
        (r"OCI runtime exec failed|failed to exec in container|desc = command error", Symptom.RUNTIME_ERROR),
        # Get "http://10.244.0.7:8080/": EOF
        (r"\bEOF$|reset by peer|broken pipe|server closed idle connection|Empty reply from server", Symptom.CLOSED),
    ],
    re.IGNORECASE,
)


class ProbeFailure(NamedTuple):
    """One Unhealthy Event."""

    role: Role
    symptom: Symptom
    said: str  # by the probe, clipped
    event: Event
    errored: bool  # the probe could not be run. The kubelet discards such a result, and kills nothing for it
    status: int | None = None  # of HTTP
    host: str | None = None
    port: int | None = None

    @property
    def times(self) -> int:
        return self.event.count or 1


class Kill(NamedTuple):
    """One Killing Event that names a probe."""

    role: Role
    container: str | None
    event: Event


def failure_of(event: Event) -> ProbeFailure | None:
    match = _FAILURE.search(event.message)
    if match is None:
        return None
    output = quote_event(event)
    output.text = _FAILURE.split(output.text, maxsplit=1)[-1].strip()
    symptom = _SYMPTOMS.find(output.text) or Symptom.OTHER
    if symptom == Symptom.CONTAINER_GONE:
        return None
    status, address = _STATUS.search(output.text), _ADDRESS.search(output.text)
    return ProbeFailure(
        Role(match[1].lower()),
        symptom,
        gist(output, _MAX_SAID).rstrip("."),
        event,
        errored=match[2] == "errored",
        status=int(status[1]) if status else None,
        host=address[1] if address else None,
        port=int(address[2]) if address else None,
    )


def kill_of(event: Event) -> Kill | None:
    match = _KILL.search(event.message)
    return Kill(Role(match[2]), event.container or match[1], event) if match else None
