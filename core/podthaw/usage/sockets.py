"""What is read of a pod's sockets, and what must be remembered of it to tell lasting trouble from a passing one.

A SocketSample always has the cheap counters. It has a scan of a socket table only if those gave a reason for one, so
scans can be minutes apart. A SocketHistory keeps the latest scan of each table, and since when each trouble has been seen.
"""

import ipaddress
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

DEFAULT_PORT_RANGE = (32768, 60999)
MANY_CLOSE_WAIT = 100  # fewer are taken for a pool
PORT_SHARE_TO_KEEP = 0.75
_FORGET_SECONDS = 60  # a client that retries is not caught at it in every scan


class SocketCounters(Struct, gc=False):
    """Of one network namespace. The pairs are datagrams sent and received."""

    active_opens: int
    passive_opens: int
    retransmits: int
    udp: tuple[int, int] | None = None
    udp6: tuple[int, int] | None = None  # read only while there is an IPv6 UDP socket
    tcp_sockets: int | None = None  # without those in TIME-WAIT
    time_wait: int | None = None
    udp_sockets: int | None = None
    listen_overflows: int | None = None
    timeouts: int | None = None  # of TCP's retransmission timer

    def datagrams_since(self, before: "SocketCounters") -> tuple[int, int]:
        """Sent and received."""
        known = [(now, was) for now, was in ((self.udp, before.udp), (self.udp6, before.udp6)) if now and was]
        return sum(now[0] - was[0] for now, was in known), sum(now[1] - was[1] for now, was in known)

    def udp_is_unanswered_since(self, before: "SocketCounters") -> bool:
        """A share would not do: a pod can send any number of metrics beside its few lookups."""
        sent, received = self.datagrams_since(before)
        return sent > 0 and received == 0


class SocketGroup(Struct, gc=False, omit_defaults=True):
    """The sockets with one peer, or without an address, those of one of the pod's listening ports."""

    address: str | None
    port: int
    count: int
    pid: int | None = None  # of a process that holds one of them
    inodes: tuple[int, ...] = ()  # a few, the first by `sampling_rank`
    time_wait: int = 0  # of `count`
    retransmits: int = 0  # the most of any of them
    is_connecting: bool = False
    is_resolver: bool = False  # the first name server in the pod's resolv.conf
    is_guess: bool = False  # the sockets are not connected, so the address is only that of resolv.conf

    @property
    def key(self) -> tuple[str | None, int]:
        return self.address, self.port

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.address or "").is_loopback
        except ValueError:
            return False


def endpoint(address: str, port: int | None) -> str:
    """Such as 10.96.0.12:5432 or [fd00::c]:5432."""
    if port is None:
        return address
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


class PortSettings(Struct, gc=False):
    """net.ipv4.ip_local_port_range and tcp_tw_reuse, which also hold for IPv6."""

    first: int = DEFAULT_PORT_RANGE[0]
    last: int = DEFAULT_PORT_RANGE[1]
    tw_reuse: int = 2  # 1 for all connections, 2 for those over loopback

    @property
    def size(self) -> int:
        return max(1, self.last - self.first + 1)


class TcpScan(Struct, gc=False, omit_defaults=True):
    rows: int
    is_complete: bool
    close_wait: SocketGroup | None = None  # the largest group
    most_ports: SocketGroup | None = None  # the peer that takes the most local ports
    ports: PortSettings | None = None  # None if they could not be read
    fits_default_range: bool = True  # whether that peer's local ports are all in it
    unanswered: tuple[SocketGroup, ...] = ()

    @property
    def port_share(self) -> float:
        return self.most_ports.count / (self.ports or PortSettings()).size if self.most_ports else 0


class GroupScan(Struct, gc=False, omit_defaults=True):
    """The listeners with the length of their queues, or the UDP sockets that wait for a DNS server."""

    rows: int
    groups: tuple[SocketGroup, ...] = ()


class SocketSample(Struct, gc=False):
    at: float
    counters: SocketCounters
    tcp: TcpScan | None = None
    dns: GroupScan | None = None
    listeners: GroupScan | None = None
    tcp_is_unread: bool = False  # there is a reason to scan the table, and that could not be done
    is_following: bool = False  # another sample is wanted soon, even if the pod is idle


class Sighting(NamedTuple):
    """One trouble, over the scans that have shown it."""

    group: SocketGroup  # as last seen
    first_at: float
    last_at: float
    times: int = 1
    first_count: int = 0
    highest_count: int = 0
    rises: int = 0  # the scans in which its count was the highest so far

    @property
    def seconds(self) -> float:
        return self.last_at - self.first_at


class Overflows(NamedTuple):
    """A run of readings in which the count of overflows went on rising."""

    first_at: float  # of the reading before the first rise
    last_at: float
    dropped: int
    rises: int
    per_minute: float  # at the last rise


Sightings = Mapping[tuple[str | None, int], Sighting]


def _seen_again(before: Sighting | None, group: SocketGroup, at: float) -> Sighting:
    if before is None:
        return Sighting(group, at, at, first_count=group.count, highest_count=group.count)
    return before._replace(
        group=group,
        last_at=at,
        times=before.times + 1,
        highest_count=max(before.highest_count, group.count),
        rises=before.rises + (group.count > before.highest_count),
    )


def _still_seen(before: Sightings, groups: tuple[SocketGroup, ...], at: float) -> Sightings:
    recent = {key: seen for key, seen in before.items() if at - seen.last_at < _FORGET_SECONDS}
    return recent | {group.key: _seen_again(before.get(group.key), group, at) for group in groups}


def sampling_rank(inode: int) -> int:
    """Shuffles inode numbers the same way each time. Their own order is not that of age: each CPU has its own batch."""
    return inode * 2654435761 % (1 << 32)


def _have_stayed(before: SocketGroup, after: SocketGroup) -> bool:
    """Judged by those of the earlier sample that no newer socket has pushed out of the later one."""
    last = max(map(sampling_rank, after.inodes), default=0)
    expected = {inode for inode in before.inodes if sampling_rank(inode) <= last}
    return bool(expected) and 2 * len(expected.intersection(after.inodes)) >= len(expected)


def _close_wait(before: Sighting | None, group: SocketGroup | None, at: float) -> Sighting | None:
    """It goes on only while the same sockets stay. A busy server always has others that it is about to close."""
    if group is None or group.count < MANY_CLOSE_WAIT:
        return None
    if before and _have_stayed(before.group, group):
        return _seen_again(before, group, at)
    return _seen_again(None, group, at)


class SocketHistory(NamedTuple):
    latest: SocketSample | None = None
    samples: int = 0
    tcp: TcpScan | None = None
    listeners: GroupScan | None = None
    close_wait: Sighting | None = None
    unanswered: Sightings = MappingProxyType({})
    unanswered_dns: Sightings = MappingProxyType({})
    overflows: Overflows | None = None

    @property
    def is_following(self) -> bool:
        return self.latest is not None and self.latest.is_following

    @property
    def can_change_while_idle(self) -> bool:
        """The kernel queues and drops connections for a listener that never runs."""
        return self.latest is not None and (self.latest.is_following or bool(self.latest.counters.tcp_sockets))

    def add(self, sample: SocketSample | None) -> "SocketHistory":
        before = self.latest
        if sample is before:
            return self
        if sample is None:
            return SocketHistory()
        if before and sample.counters.active_opens < before.counters.active_opens:  # the pod has a new sandbox
            return SocketHistory().add(sample)
        added = self._replace(
            latest=sample,
            samples=self.samples + 1,
            listeners=sample.listeners or self.listeners,
            unanswered_dns=self._dns_after(sample),
            overflows=self._overflows_after(sample),
        )
        if sample.tcp:
            return added._replace(
                tcp=sample.tcp,
                close_wait=_close_wait(self.close_wait, sample.tcp.close_wait, sample.at),
                unanswered=_still_seen(self.unanswered, sample.tcp.unanswered, sample.at),
            )
        if sample.tcp_is_unread or not sample.is_following:  # what the last scan showed may no longer be true
            is_partial = self.tcp is not None and not self.tcp.is_complete
            return added._replace(tcp=self.tcp if is_partial else None, close_wait=None, unanswered={})
        return added

    def _dns_after(self, sample: SocketSample) -> Sightings:
        """A socket to a DNS server is also there while an answer is on its way, so any answers end the trouble."""
        if self.latest is None:
            return {}
        sent, received = sample.counters.datagrams_since(self.latest.counters)
        if received:
            return {}
        if sample.dns is None:
            return self.unanswered_dns if sample.is_following else {}
        # A lookup's socket lives for seconds. One that stays, as nginx's does, proves nothing: what was sent can be metrics.
        earlier = {inode for seen in self.unanswered_dns.values() for inode in seen.group.inodes}
        groups = tuple(group for group in sample.dns.groups if sent and not earlier.issuperset(group.inodes))
        return _still_seen(self.unanswered_dns, groups, sample.at)

    def _overflows_after(self, sample: SocketSample) -> Overflows | None:
        before, run = self.latest, self.overflows
        now = sample.counters.listen_overflows
        if before is None or now is None or before.counters.listen_overflows is None or sample.at <= before.at:
            return None
        dropped = now - before.counters.listen_overflows
        if dropped <= 0:
            return run if run and sample.at - run.last_at < _FORGET_SECONDS / 2 else None
        if run is None:
            return Overflows(before.at, sample.at, dropped, 1, 60 * dropped / (sample.at - before.at))
        per_minute = 60 * dropped / (sample.at - run.last_at)
        return Overflows(run.first_at, sample.at, run.dropped + dropped, run.rises + 1, per_minute)
