"""Local ports that run out, a listen queue that overflows, peers that do not answer, and connections left in CLOSE-WAIT.

The sidecar may not read Services, so a message gives a peer's address. `peers.py` names it, with the user's own rights.
"""

from collections.abc import Iterator

from podthaw.api.sockets import Peer
from podthaw.api.usage import LISTEN_OVERFLOW, NEAR_PORT_LIMIT, PEER_UNANSWERED, SOCKETS_LEAKING
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.finding import Finding
from podthaw.explain.running.inputs import Results, context_of, frame_of, process_name
from podthaw.reading import Unread
from podthaw.text import count, duration_in_words, listing
from podthaw.usage.frame import PodFrame
from podthaw.usage.sockets import PORT_SHARE_TO_KEEP, PortSettings, Sighting, SocketGroup, SocketHistory, endpoint

_NO_SOCKETS = "the pod has no network of its own, or its sockets cannot be read"
_LASTING_SECONDS = 28  # three of the sampler's intervals, less their jitter
_LASTING_SCANS = 3
_LASTING_RETRANSMITS = 6  # for a recording, which is too short to show more
_MORE_THAN_A_POOL = 500
_MIN_OVERFLOWS = 3
_MAX_PEERS = 3

# The reasons of PeerUnanswered.
CONNECT, DATA, DNS = "Connect", "Data", "DNS"


def _sockets_of(frame: PodFrame) -> SocketHistory | None:
    """gVisor and Kata keep the pod's sockets in a kernel of their own."""
    sockets = frame.history.sockets
    if sockets.latest is None or sockets.latest.counters.tcp_sockets is None or frame.has_sandboxed_runtime:
        return None
    return sockets


def _tcp_is_known(sockets: SocketHistory | None) -> bool:
    """Whether having found nothing means that there is nothing."""
    if sockets is None or sockets.latest is None or sockets.latest.tcp_is_unread:
        return False
    return sockets.tcp is None or sockets.tcp.is_complete


def _is_recording(frame: PodFrame) -> bool:
    return frame.window == float("inf")


def _holder(subject: Subject, bundle: Bundle, group: SocketGroup) -> str | None:
    """Such as "java (PID 7) in container app"."""
    table = frame_of(subject, bundle).table
    process = table.processes.get(group.pid or 0) if table else None
    if process is None:
        return None
    return f"{process_name(process)} in {context_of(subject, bundle).container_or_pod(process.container_id)}"


def _address(group: SocketGroup) -> str:
    return endpoint(group.address or "", group.port)


def _peer(condition: str, group: SocketGroup) -> Peer:
    return Peer(condition, group.address or "", group.port, group.count, group.is_resolver or None)


def near_port_limit(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    sockets = _sockets_of(frame)
    scan = sockets.tcp if sockets else None
    if not (scan and scan.most_ports and scan.port_share >= frame.threshold(NEAR_PORT_LIMIT, 0.9, PORT_SHARE_TO_KEEP)):
        if not _tcp_is_known(sockets):
            yield Unread(NEAR_PORT_LIMIT, _NO_SOCKETS)
        return
    if scan.ports is None and not scan.fits_default_range:
        yield Unread(NEAR_PORT_LIMIT, "the pod's port range cannot be read, and is not the default")
        return
    group, ports = scan.most_ports, scan.ports or PortSettings()
    is_full = group.count >= ports.size
    taken = "have used up the pod's local ports" if is_full else f"take {scan.port_share:.0%} of the pod's local ports"
    if scan.ports:
        port_range = f"Its range, {ports.first} to {ports.last}, has {ports.size:,} for each address and port."
    else:
        port_range = (
            f"Its range could not be read, but they fit the default, {ports.first} to {ports.last}, which has "
            f"{ports.size:,} for each address and port."
        )
    is_churn = 2 * group.time_wait > group.count
    if is_churn:
        state = f"{group.time_wait:,} of them are closed, and keep their port for a minute in TIME-WAIT."
    else:
        state = "Most of them are still open." if group.time_wait else "They are all still open."
    summary = (
        f"{'' if scan.is_complete else 'At least '}{count(group.count, 'connection')} to one address, {_address(group)}, "
        f"{taken}. {state} {port_range} "
        'With none left, connect fails with "Cannot assign requested address".'
    )
    reason = "TimeWait" if is_churn else "HeldOpen"
    yield Finding(subject, NEAR_PORT_LIMIT, summary, reason=reason, peers=(_peer(NEAR_PORT_LIMIT, group),))


def _full_queue(subject: Subject, bundle: Bundle, listeners: tuple[SocketGroup, ...]) -> tuple[str, str]:
    """Which queue overflows, and a sentence on it. The kernel counts overflows only for the whole pod."""
    if not listeners:
        return "A listen queue of the pod", ""
    longest = listeners[0]
    if not longest.count and len(listeners) > 1:
        ports = listing((str(listener.port) for listener in listeners), 3)
        return "A listen queue of the pod", f" It does so in bursts, on one of the ports {ports}."
    queue = f"The listen queue of port {longest.port}"
    holder = _holder(subject, bundle, longest) or "its process"
    if not longest.count:
        return queue, f" It does so in bursts, which {holder} does not accept fast enough."
    if len(listeners) > 1 and listeners[1].count:
        queue = "A listen queue of the pod"
        return queue, f" The longest is that of port {longest.port}, where {longest.count:,} wait for {holder}."
    return queue, f" It holds {count(longest.count, 'connection')} that {holder} has not accepted."


def listen_overflow(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    sockets = _sockets_of(frame)
    overflows = sockets.latest.counters.listen_overflows if sockets and sockets.latest else None
    if sockets is None or overflows is None or (overflows and sockets.samples < 2):
        yield Unread(LISTEN_OVERFLOW, _NO_SOCKETS)
        return
    run = sockets.overflows
    if run is None or run.dropped < _MIN_OVERFLOWS or not (_is_recording(frame) or run.rises >= _LASTING_SCANS):
        return
    queue, detail = _full_queue(subject, bundle, sockets.listeners.groups if sockets.listeners else ())
    summary = (
        f"{queue} overflows, and drops about {count(max(1, round(run.per_minute)), 'attempt')} to connect a minute."
        f"{detail} Its clients see slow connects or timeouts."
    )
    yield Finding(subject, LISTEN_OVERFLOW, summary, reason="QueueFull")


def _lasts(seen: Sighting, frame: PodFrame) -> bool:
    if _is_recording(frame) and seen.group.retransmits >= _LASTING_RETRANSMITS:
        return seen.last_at == frame.sample.at
    if seen.seconds < _LASTING_SECONDS:
        return False
    return seen.times >= _LASTING_SCANS or seen.group.retransmits >= _LASTING_RETRANSMITS


def _unanswered(sockets: SocketHistory, frame: PodFrame) -> Iterator[tuple[str, Sighting]]:
    """With their reasons. DNS comes first, since all else needs it."""
    yield from ((DNS, seen) for seen in sockets.unanswered_dns.values() if _lasts(seen, frame))
    for seen in sorted(sockets.unanswered.values(), key=lambda seen: -seen.group.count):
        if _lasts(seen, frame):
            yield CONNECT if seen.group.is_connecting else DATA, seen


def _no_answer(reason: str, seen: Sighting, holder: str | None) -> str:
    group, who = seen.group, holder or "the pod"
    lasted = f" for {duration_in_words(seen.seconds)} or more" if seen.seconds >= _LASTING_SECONDS else ""
    if group.is_guess:
        return (
            f"DNS lookups at {_address(group)} seem to have had no answer{lasted}: {who} sends datagrams from "
            "short-lived sockets and waits, and none come back."
        )
    if reason == DNS:
        return f"DNS lookups at {_address(group)} have had no answer{lasted}: {who} asks, and no reply comes back."
    if reason == CONNECT:
        return (
            f"Connects to {_address(group)} have had no answer{lasted}, not even a refusal: {who} has "
            f"{count(group.count, 'connection')} waiting in SYN-SENT."
        )
    return (
        f"Data sent to {_address(group)} has had no acknowledgement{lasted}: {who} has resent it up to "
        f"{count(group.retransmits, 'time')} on {count(group.count, 'open connection')}."
    )


def peer_unanswered(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    sockets = _sockets_of(frame)
    found = list(_unanswered(sockets, frame))[:_MAX_PEERS] if sockets else []
    if not found:
        has_counter = sockets and sockets.latest and sockets.latest.counters.timeouts is not None
        is_undecided = sockets and _is_recording(frame) and (sockets.unanswered or sockets.unanswered_dns)
        if is_undecided or not (has_counter and _tcp_is_known(sockets)):
            yield Unread(PEER_UNANSWERED, _NO_SOCKETS)
        return
    (reason, seen), *others = found
    summary = _no_answer(reason, seen, _holder(subject, bundle, seen.group))
    if others:
        summary += f" There is no answer from {listing(_address(other.group) for _, other in others)} either."
    peers = tuple(_peer(PEER_UNANSWERED, one.group) for _, one in found)
    yield Finding(subject, PEER_UNANSWERED, summary, reason=reason, since=seen.first_at, peers=peers)


def _piles_up(seen: Sighting, frame: PodFrame) -> bool:
    """A pool of idle connections can hold hundreds that their server has closed, but it does not go on growing."""
    if _is_recording(frame):
        return seen.times > 1 and (seen.rises > 0 or seen.group.count >= _MORE_THAN_A_POOL)
    if seen.seconds < _LASTING_SECONDS:
        return False
    return seen.group.count >= _MORE_THAN_A_POOL or seen.rises >= _LASTING_SCANS


def sockets_leaking(subject: Subject, bundle: Bundle) -> Results:
    frame = frame_of(subject, bundle)
    sockets = _sockets_of(frame)
    seen = sockets.close_wait if sockets else None
    if seen is None or not _piles_up(seen, frame):
        if not _tcp_is_known(sockets) or (seen and _is_recording(frame)):
            yield Unread(SOCKETS_LEAKING, _NO_SOCKETS)
        return
    group = seen.group
    whose = f"to {_address(group)}" if group.address else f"from clients of its port {group.port}"
    at_least = "" if sockets and sockets.tcp and sockets.tcp.is_complete else "at least "
    growth = ""
    if group.count > seen.first_count:
        growth = f" There were {seen.first_count:,} of them {duration_in_words(seen.seconds)} earlier."
    summary = (
        f"{_holder(subject, bundle, group) or 'The pod'} has {at_least}{count(group.count, 'connection')} "
        f"{whose} in CLOSE-WAIT: the other end has closed them, and it has not.{growth} Each keeps a file descriptor."
    )
    peers = (_peer(SOCKETS_LEAKING, group),) if group.address else ()
    yield Finding(subject, SOCKETS_LEAKING, summary, reason="Client" if group.address else "Server", peers=peers)
