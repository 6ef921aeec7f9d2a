"""Decides what is worth reading of a pod's sockets.

    net/snmp                  is read anyway when packets have moved
    sockstat and netstat      once a minute if packets have moved, less often for a pod that only answers its probes,
                              and every 10 s while something looks wrong
    a socket table            only for a reason that those counters give

The reasons are many sockets, enough of them to use up the local ports, retransmission timeouts, overflows of a listen
queue, and datagrams that get no reply. A healthy busy pod gives such reasons all the time. So each scan that shows
nothing new doubles the pause before the next, unless the counter behind it leaps. All pods share one budget for scans.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

from podthaw.node import parse
from podthaw.node.socket_scans import SocketScanner, port_settings
from podthaw.node.sockets import counters_in, sockstat_count
from podthaw.node.tree import Tree
from podthaw.usage.samples import ProcessSample
from podthaw.usage.sockets import (
    MANY_CLOSE_WAIT,
    PORT_SHARE_TO_KEEP,
    PortSettings,
    SocketCounters,
    SocketSample,
    TcpScan,
)

_ROUTINE_SECONDS = 55  # a little under a multiple of the sampler's own intervals
_QUIET_SECONDS = 300
_QUIET_OPENS = 40  # too few to make a difference to any condition
_SOON_SECONDS = 8
_MAX_PAUSE_SECONDS = 900
_MAX_PAUSE_IN_TROUBLE_SECONDS = 50
_QUICK_SCANS = 4  # of a new trouble, which is about as many as it takes to raise a condition
_SECONDS_PER_ROW = 0.0045  # so the scans of one pod take about a millicore at most
_FOLLOW_SECONDS = 70  # after a trouble was last seen
_SETTINGS_SECONDS = 900

_MIN_TIMEOUTS = 3
_MIN_DATAGRAMS = 2
_MIN_SOCKETS_FOR_PORTS = 32  # with fewer, the port range is not read

# The budget is in rows. A row takes about 4.5 µs, so it allows 5 millicores and a burst of one second.
_BUDGET_ROWS_PER_SECOND = 1100
_BUDGET_ROWS = 220_000
_ROWS_PER_SCAN = 2000  # the kernel's walk of its hash table, and the search for the process


def _snmp_counters(snmp: bytes | None) -> SocketCounters | None:
    tcp = counters_in(snmp, b"Tcp:", b"ActiveOpens", b"PassiveOpens", b"RetransSegs")
    udp = counters_in(snmp, b"Udp:", b"OutDatagrams", b"InDatagrams")
    return SocketCounters(tcp[0], tcp[1], tcp[2], (udp[0], udp[1]) if udp else None) if tcp else None


def _udp6_counters(snmp6: bytes | None) -> tuple[int, int] | None:
    """From lines such as `Udp6InDatagrams   17`."""
    found = dict(re.findall(rb"\nUdp6(In|Out)Datagrams\s+(\d+)", snmp6 or b""))
    sent, received = parse.number(found.get(b"Out")), parse.number(found.get(b"In"))
    return None if sent is None or received is None else (sent, received)


class _Budget:
    """A token bucket. A scan can overdraw it, since its size is known only afterwards."""

    def __init__(self) -> None:
        self._rows = float(_BUDGET_ROWS)
        self._at = 0.0

    def allows(self, at: float) -> bool:
        if at > self._at:
            self._rows = min(_BUDGET_ROWS, self._rows + (at - self._at) * _BUDGET_ROWS_PER_SECOND)
            self._at = at
        return self._rows > 0

    def spend(self, rows: int) -> None:
        self._rows -= rows + _ROWS_PER_SCAN


_budgets: WeakKeyDictionary[Tree, _Budget] = WeakKeyDictionary()


class _Schedule:
    """When one table may be scanned again."""

    __slots__ = ("_in_trouble", "_pause", "_shortest_pause", "at", "trouble_at")

    def __init__(self) -> None:
        self.at = self.trouble_at = float("-inf")
        self._pause = self._shortest_pause = 0.0
        self._in_trouble = 0  # scans since the trouble began

    @property
    def follows_trouble(self) -> bool:
        """It ends only with a scan that shows no trouble."""
        return self._in_trouble > 0

    def is_due(self, at: float, has_leapt: bool = False) -> bool:
        return at - self.at >= (self._shortest_pause if has_leapt and not self._in_trouble else self._pause)

    def note(self, at: float, rows: int, shows_trouble: bool) -> None:
        if shows_trouble:
            self.trouble_at = at
        self._in_trouble = self._in_trouble + 1 if at - self.trouble_at < _FOLLOW_SECONDS else 0
        self._shortest_pause = max(_SOON_SECONDS, rows * _SECONDS_PER_ROW)
        if not self._in_trouble:
            pause = min(_MAX_PAUSE_SECONDS, max(2 * self._pause, _SOON_SECONDS))
        elif self._in_trouble <= _QUICK_SCANS or not shows_trouble:
            pause = 0
        else:
            pause = min(_MAX_PAUSE_IN_TROUBLE_SECONDS, 2 * self._pause)
        self._pause = max(pause, self._shortest_pause)
        self.at = at


class SocketReader:
    """For one network namespace. With `one_off`, as in a capture, any trouble since the pod began is a reason to scan."""

    def __init__(self, tree: Tree, one_off: bool = False) -> None:
        self._tree = tree
        self._one_off = one_off
        self._budget = _budgets.setdefault(tree, _Budget())
        self._last: SocketSample | None = None
        self._snmp: bytes | None = None  # as of `_last`
        self._tcp, self._dns, self._listeners = _Schedule(), _Schedule(), _Schedule()
        self._at_tcp_scan: SocketCounters | None = None  # or at the first sample, before any scan
        self._scan: TcpScan | None = None
        self._tcp_is_unread = False
        self._tcp_is_owed = False  # there is a reason for a scan, which waits for the pause to end
        self._usual_timeouts = 0.0  # a second, when a scan last found no peer behind them
        self._usual_udp_sockets = 0  # when a scan last found no lookup among them
        self._overflowed_at = self._hurried_at = float("-inf")
        self._passive_opens = 0  # at the last call
        self._dns_inodes: list[tuple[int, ...]] = []
        self._ports = PortSettings()
        self._ports_at = float("-inf")

    def read(
        self,
        at: float,
        pid: int,
        snmp: bytes | None,
        processes: Iterable[ProcessSample],
        guard: Callable[[int], AbstractContextManager[object]],
    ) -> SocketSample | None:
        """Returns the last sample again if no new one is due."""
        last = self._last
        if last and last.counters.tcp_sockets == 0 and at > last.at:
            with guard(pid):
                if self._has_tcp_sockets(pid):  # a new listener moves no packet
                    last = None
        if last and at - last.at < _SOON_SECONDS:
            return last
        if last and snmp is self._snmp and not (last.is_following or self._tcp_is_owed):  # no packet has moved
            return last
        if (counters := _snmp_counters(snmp)) is None:
            return None
        is_accepting = counters.passive_opens > self._passive_opens
        self._passive_opens = counters.passive_opens
        if last and not (last.is_following or self._is_due(at, counters, last, is_accepting)):
            return last
        with guard(pid):
            self._add_counters(counters, pid)
            is_near_port_limit = self._may_be_near_port_limit(at, pid, counters)
        sample = SocketSample(at, counters)

        def scanner() -> SocketScanner:
            return SocketScanner(self._tree, pid, processes, guard)

        self._scan_tcp(sample, is_near_port_limit, scanner)
        self._scan_dns(sample, scanner)
        self._scan_listeners(sample, scanner)
        sample.is_following |= self._tcp.follows_trouble or self._dns.follows_trouble
        self._last, self._snmp = sample, snmp
        return sample

    def _has_tcp_sockets(self, pid: int) -> bool:
        files = (("sockstat", b"TCP"), ("sockstat6", b"TCP6"))
        return any(sockstat_count(self._tree.read(f"proc/{pid}/net/{name}"), row, b"inuse") for name, row in files)

    def _is_due(self, at: float, counters: SocketCounters, last: SocketSample, is_accepting: bool) -> bool:
        """Whether it is time to read more than net/snmp. A listener whose queue is full completes no connection."""
        before = last.counters
        retransmits = counters.retransmits - before.retransmits
        looks_wrong = retransmits >= _MIN_TIMEOUTS or counters.udp_is_unanswered_since(before)
        if looks_wrong and at - self._hurried_at >= _QUIET_SECONDS:  # some pods always look so
            self._hurried_at = at
            return True
        opens = counters.active_opens + counters.passive_opens - before.active_opens - before.passive_opens
        is_quiet = is_accepting and opens < _QUIET_OPENS and not (retransmits or looks_wrong)
        return at - last.at >= (_QUIET_SECONDS if is_quiet else _ROUTINE_SECONDS)

    def _add_counters(self, counters: SocketCounters, pid: int) -> None:
        tree, folder = self._tree, f"proc/{pid}/net"
        if (sockstat := tree.read(f"{folder}/sockstat")) is None:
            return
        sockstat6 = tree.read(f"{folder}/sockstat6")
        udp6 = sockstat_count(sockstat6, b"UDP6", b"inuse") or 0
        if (tcp := sockstat_count(sockstat, b"TCP", b"inuse")) is not None:
            counters.tcp_sockets = tcp + (sockstat_count(sockstat6, b"TCP6", b"inuse") or 0)
        if (udp := sockstat_count(sockstat, b"UDP", b"inuse")) is not None:
            counters.udp_sockets = udp + udp6
        counters.time_wait = sockstat_count(sockstat, b"TCP", b"tw")
        if udp6 or self._dns.follows_trouble:
            counters.udp6 = _udp6_counters(tree.read(f"{folder}/snmp6", whole=True))
        if not (counters.passive_opens or counters.retransmits):  # no queue has ever held a connection
            counters.listen_overflows = counters.timeouts = 0
        elif found := counters_in(
            tree.read(f"{folder}/netstat", whole=True), b"TcpExt:", b"ListenOverflows", b"TCPTimeouts"
        ):
            counters.listen_overflows, counters.timeouts = found

    def _may_be_near_port_limit(self, at: float, pid: int, counters: SocketCounters) -> bool:
        """One peer has no more connections than the pod has, or has opened, or has added since the last scan."""
        most = min(counters.active_opens, (counters.tcp_sockets or 0) + (counters.time_wait or 0))
        if self._scan and self._scan.is_complete and self._at_tcp_scan:
            seen = self._scan.most_ports.count if self._scan.most_ports else 0
            most = min(most, seen + counters.active_opens - self._at_tcp_scan.active_opens)
        if most < _MIN_SOCKETS_FOR_PORTS:
            return False
        if at - self._ports_at > _SETTINGS_SECONDS:
            self._ports = port_settings(self._tree, pid) or self._ports
            self._ports_at = at
        return most >= PORT_SHARE_TO_KEEP * self._ports.size

    def _scan_tcp(self, sample: SocketSample, is_near_port_limit: bool, scanner: Callable[[], SocketScanner]) -> None:
        at, counters = sample.at, sample.counters
        base = self._at_tcp_scan = self._at_tcp_scan or counters
        sockets = counters.tcp_sockets or 0
        has_many = sockets >= MANY_CLOSE_WAIT
        has_timeouts = (counters.timeouts or 0) - (base.timeouts or 0) >= _MIN_TIMEOUTS
        if self._one_off and self._last is None:
            has_timeouts = counters.timeouts != 0 and counters.retransmits > 0
        if not (has_many or has_timeouts or is_near_port_limit or self._tcp.follows_trouble):
            self._scan = None
            self._at_tcp_scan = base if (counters.timeouts or 0) != (base.timeouts or 0) else counters
            self._tcp_is_unread = self._tcp_is_owed = False
            return
        timeouts = 0.0
        if self._last:
            timeouts = ((counters.timeouts or 0) - (self._last.counters.timeouts or 0)) / (at - self._last.at)
        has_leapt = (
            (has_timeouts and timeouts > 4 * self._usual_timeouts)
            or (has_many and sockets >= 1.25 * (base.tcp_sockets or 0) + MANY_CLOSE_WAIT / 2)
            or (is_near_port_limit and (counters.time_wait or 0) >= 1.25 * (base.time_wait or 0) + MANY_CLOSE_WAIT)
        )
        if self._tcp.is_due(at, has_leapt):
            if self._budget.allows(at):
                sample.tcp = self._scan = scanner().tcp()
                self._note_tcp_scan(sample, timeouts)
            else:
                sample.is_following = True
                self._tcp_is_unread = at - self._tcp.at > _MAX_PAUSE_SECONDS
        self._tcp_is_owed = self._tcp.at != at
        sample.tcp_is_unread = self._tcp_is_unread
        sample.is_following |= has_leapt

    def _note_tcp_scan(self, sample: SocketSample, timeouts_per_second: float) -> None:
        scan = sample.tcp
        shows_trouble = bool(scan and (scan.close_wait or scan.unanswered or scan.port_share >= PORT_SHARE_TO_KEEP))
        self._tcp.note(sample.at, scan.rows if scan else 0, shows_trouble)
        self._budget.spend(scan.rows if scan else 0)
        self._at_tcp_scan = sample.counters
        self._tcp_is_unread = scan is None
        if not (scan and scan.unanswered):
            self._usual_timeouts = max(timeouts_per_second, 0.9 * self._usual_timeouts)

    def _scan_dns(self, sample: SocketSample, scanner: Callable[[], SocketScanner]) -> None:
        at, counters = sample.at, sample.counters
        sockets = counters.udp_sockets or 0
        if self._last is None:
            is_unanswered = self._one_off
        else:
            sample.is_following |= bool(counters.udp6) and not self._last.counters.udp6  # it takes a second reading
            sent, _ = counters.datagrams_since(self._last.counters)
            is_unanswered = sent >= _MIN_DATAGRAMS and counters.udp_is_unanswered_since(self._last.counters)
        if not (self._dns.follows_trouble or (is_unanswered and sockets)):
            return
        if self._dns.is_due(at, sockets > self._usual_udp_sockets) and self._budget.allows(at):
            scan = sample.dns = scanner().dns()
            inodes = [group.inodes for group in scan.groups] if scan else []
            shows_trouble = bool(is_unanswered and inodes and inodes != self._dns_inodes)  # a lookup's is short-lived
            self._dns_inodes = inodes
            self._dns.note(at, scan.rows if scan else 0, shows_trouble)
            self._budget.spend(scan.rows if scan else 0)
            if not shows_trouble:
                self._usual_udp_sockets = sockets

    def _scan_listeners(self, sample: SocketSample, scanner: Callable[[], SocketScanner]) -> None:
        at, overflows = sample.at, sample.counters.listen_overflows or 0
        if self._last is None:
            has_overflowed = self._one_off and overflows > 0
            sample.is_following |= overflows > 0  # it takes a second reading to tell whether that goes on
        else:
            has_overflowed = overflows > (self._last.counters.listen_overflows or 0)
        if has_overflowed:
            self._overflowed_at = at
            if self._listeners.is_due(at) and self._budget.allows(at):
                scan = sample.listeners = scanner().listeners()
                self._listeners.note(at, scan.rows if scan else 0, shows_trouble=True)
                self._budget.spend(scan.rows if scan else 0)
        sample.is_following |= at - self._overflowed_at < _FOLLOW_SECONDS
