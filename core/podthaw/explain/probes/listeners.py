"""Finds in a container's log the addresses that it listens on."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from podthaw.api.evidence import Quote
from podthaw.bundle.container_logs import MAX_LINES
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.node_view import is_loopback_host
from podthaw.reading import value_or

_MAX_DISTANCE = 90  # from the verb to the address

# Listening at: http://127.0.0.1:8000            Serving securely on [::]:10259
# Tomcat started on port(s): 8080 (http)         starting grpc server at :3550
# Uvicorn running on http://0.0.0.0:80           ➜ Local: http://localhost:5173/
_ANNOUNCES = re.compile(
    r"\b(?:listen(?:ing|s|ed|er)?|serving|running (?:on|at|mode)|bound to|binding to|Local:|Network:"
    r"|(?:started|starting|start|available|ready|up) (?:[\w./-]{1,30} ){0,4}?(?:server|on|at)"
    r"|server (?:is )?(?:started|starting|running|address)|(?:waiting for|accepting|ready for) connections)",
    re.IGNORECASE,
)
_NOT_AN_ANNOUNCEMENT = re.compile(
    r"\b(?:failed|error:|unable|cannot|can't|could not|couldn't|not listening|refused|in use|denied|connecting|connected"
    r"|stopp(?:ed|ing)|dt_socket|debugger|pprof|jmx|upstream|is the server running)|\bERROR\b",
    re.IGNORECASE,
)
# Only an address that a process can bind: none, a wildcard, loopback or a number. The last form is PostgreSQL's.
_HOST = r"\[[\da-f:]{2,45}\]|localhost|\d{1,3}(?:\.\d{1,3}){3}|::1?|[*+]"
_ADDRESS = re.compile(
    rf"(?:(?<![\w.:])(?P<host>{_HOST})(?::|\"?,? \(?port[ =:]{{1,2}})|(?<=[\s\"'=/]):"
    r"|\bport(?:\(s\)|s)?[\"']?[ =:]{1,3}[\"']?|(?P<bare>\b(?:listening|started|serving) (?:on|at):? ))"
    r"(?P<port>\d{2,5})(?![\d:/-]\d|\d|\.\d| [A-Z][a-z]{2} )",
    re.IGNORECASE,
)


class Listener(NamedTuple):
    host: str | None  # None if the line gives only a port
    port: int
    line: Quote

    @property
    def is_named_loosely(self) -> bool:
        """Many programs print "localhost" for a person to click on, whatever they bind."""
        return self.host == "localhost"


def listeners_in(lines: Iterable[Quote]) -> list[Listener]:
    found = []
    for line in lines:
        verb = _ANNOUNCES.search(line.text)
        if verb is None or _NOT_AN_ANNOUNCEMENT.search(line.text):
            continue
        for address in _ADDRESS.finditer(line.text[verb.start() : verb.end() + _MAX_DISTANCE]):
            if 0 < int(address["port"]) < 65536:
                found.append(Listener(address["host"], int(address["port"]), line))
    return found


def listeners_of(context: PodContext, container: str, previous: bool = False) -> list[Listener]:
    """A program says where it listens when it starts, so the head of a long log is read too."""
    lines = value_or(context.log(container, previous), [])
    if len(lines) >= MAX_LINES // 2:  # empty lines are left out, so fewer than the limit can be a tail too
        lines = [*value_or(context.log(container, previous, from_start=True), []), *lines]
    return listeners_in(lines)


def only_on_loopback(listeners: Iterable[Listener], port: int | None) -> Listener | None:
    """The port's listener, if every address that the log gives for it is a loopback address."""
    with_host = [listener for listener in listeners if listener.port == port and listener.host]
    if with_host and all(is_loopback_host(listener.host) for listener in with_host):
        return min(with_host, key=lambda listener: listener.is_named_loosely)
    return None
