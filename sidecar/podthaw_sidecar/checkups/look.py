"""Takes one checkup of a container: two reads of its cgroup and its processes, a moment apart.

The second read tells a thread that is stuck from one that sleeps often, and a queue that stands from one that moves.
Any read of /proc can hang, so the caller runs both under a deadline.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from podthaw.api.checkup import Checkup, Listener, ThreadWait
from podthaw.api.stuck import Freezer
from podthaw.api.usage import Process
from podthaw.masking import mask
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import PodCgroups
from podthaw.node.sockets import SocketRow, counters_in, listener_of, listening_rows
from podthaw.node.threads import open_files
from podthaw.usage import rates
from podthaw.usage.samples import CgroupSample, PodSample, Stat
from podthaw_sidecar.inspect.sleepers import Descriptor, Sleeper, Socket, WaitReader, read_sleeper
from podthaw_sidecar.inspect.waits import PodThreads, thread_waits

MAX_THREADS = 200
_MAX_PROCESSES = 64
_MAX_DESCRIPTORS = 1000  # and rows of each socket table
_MAX_WATCHED = 500  # descriptors that all of its threads together wait on
_MAX_LISTENERS = 16
_MAX_WAITS = 6
_MAX_PEERS = 3
_IDLE_MILLICORES = 20
_WINDOW_SECONDS = 20
_OVERFLOW_SECONDS = 90  # an older count says nothing about now

_SOCKET = re.compile(r"socket:\[(\d+)\]")


class Overflows(NamedTuple):
    at: float
    total: int


class Request(NamedTuple):
    container: str
    container_id: str
    cgroups: PodCgroups
    samples: Sequence[PodSample]  # the sampler's, which give the rates a longer span than the look has
    probed_ports: frozenset[int]
    on_host_network: bool
    is_sandboxed: bool  # under gVisor or Kata, the node's kernel has neither its sockets nor its threads
    may_trace: bool  # whether to read what takes ptrace access: system calls, descriptors and stacks
    overflows: Overflows | None = None  # as of the look before


class _Counters(NamedTuple):
    at: float
    own: CgroupSample
    limited: CgroupSample  # the cgroup that has the CPU limit: its own, or else the pod's


def _rise(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None or after < before else after - before


def _percent(part: float | None, whole: float | None) -> int | None:
    if part is None or whole is None:
        return None
    return min(100, round(100 * part / whole)) if whole else 0


def _throttling(before: _Counters, after: _Counters) -> tuple[int | None, int | None]:
    """The shares of its periods and of the time. The kernel adds the time up over all CPUs, so the first caps it."""
    old, new = before.limited, after.limited
    periods = _percent(_rise(old.throttled_periods, new.throttled_periods), _rise(old.periods, new.periods))
    time = _percent(_rise(old.throttled_ns, new.throttled_ns), (after.at - before.at) * 1e9)
    return periods, None if periods is None or time is None else min(periods, time)


def _millicores(before: _Counters, after: _Counters) -> int | None:
    used = _rise(before.own.cpu_ns, after.own.cpu_ns)
    return None if used is None or after.at <= before.at else round(used / 1e6 / (after.at - before.at))


def _app_processes(processes: dict[int, Stat]) -> list[Stat]:
    """The container's first process, and then its descendants. An exec probe or someone's shell is none of them."""
    roots = [stat for stat in processes.values() if stat.ppid not in processes]
    found = sorted(roots, key=lambda stat: (stat.start_ticks, stat.pid))[:1]
    for parent in found:
        found += [stat for stat in processes.values() if stat.ppid == parent.pid and stat not in found]
    return [stat for stat in found if stat.state != "Z"]


def _as_process(stat: Stat) -> Process:
    return Process(stat.pid, stat.ppid, stat.command, stat.state, stat.nice, stat.threads, 0, 0, 0, 0)


def _is_unknown_socket(descriptor: Descriptor) -> bool:
    """Such as one beyond the rows that were read."""
    return descriptor.socket is None and descriptor.target.startswith("socket:")


def _peers(sleepers: Sequence[Sleeper]) -> list[str]:
    """A server's event loop also watches its idle connections to others, so a thread that has a listener is left out."""
    peers: list[str] = []
    for sleeper in sleepers:
        sockets = [descriptor.socket for descriptor in sleeper.descriptors if descriptor.socket]
        if not any(socket.listens or socket.accepted for socket in sockets):
            peers += [socket.peer for socket in sockets if socket.peer]
    return sorted(set(peers))[:_MAX_PEERS]


class Look:
    def __init__(self, reader: CgroupReader, request: Request) -> None:
        self._reader = reader
        self._tree = reader.tree
        self._request = request
        self._dirs = request.cgroups.containers.get(request.container_id, {})
        self._first: _Counters | None = None
        self._rows: list[SocketRow] | None = None
        self._queued: dict[bytes, int] = {}  # by the listener's inode
        self._switches: dict[int, int | None] = {}  # by the thread
        self.overflows: Overflows | None = None
        self.threads_read = self.sockets_read = 0
        self._has_all_processes = True

    def begin(self, now: float, at: str) -> Checkup | None:
        """What one read can tell, for a container that is gone by the second. None if it has no process."""
        processes = self._processes()
        if not (app := _app_processes(processes)):
            return None
        self._rows = rows = self._listening(app)
        self._queued = {row.inode: int(row.unread, 16) for row in rows or ()}
        self.overflows = self._read_overflows(app, now)
        self._first = self._counters(now)
        self._switches = {sleeper.tid: sleeper.switches for sleeper in self._sleepers(app)}
        checkup = self._with_figures(Checkup(self._request.container, at), self._first)
        checkup.listeners = None if rows is None else self._listeners(rows, None, is_second_read=False)
        return checkup

    def finish(self, now: float, at: str) -> Checkup | None:
        """None if the container has ended meanwhile."""
        assert self._first is not None
        processes = self._processes()
        if not (app := _app_processes(processes)):
            return None
        counters = self._counters(now)
        checkup = self._with_figures(Checkup(self._request.container, at), counters)
        self._add_the_moment(checkup, self._first, counters, app)
        # Each read of the table walks all connections of the machine, so only a queue is worth a second.
        rows = self._listening(app) if any(self._queued.values()) else self._rows
        held = self._sockets_by_process(processes) if rows else None
        if rows is not None:
            own = None if held is None else {inode for inodes in held.values() for inode in inodes}
            checkup.listeners = self._listeners(rows, own, is_second_read=True)
        checkup.listen_overflows = self._overflows_since(app, now)
        listening = {row.inode for row in rows or ()}
        servers = {pid for pid, inodes in (held or {}).items() if inodes & listening}
        checkup.waits, checkup.peers = self._waits(app, processes, servers)
        # A process that exits closes its sockets before it leaves /proc.
        return checkup if self._is_alive(app[0].pid) else None

    def _stat(self, pid: int) -> Stat | None:
        return parse.stat(self._tree.read(f"proc/{pid}/stat"), self._tree.page_size)

    def _is_alive(self, pid: int) -> bool:
        stat = self._stat(pid)
        return stat is not None and stat.vms_bytes > 0

    def _processes(self) -> dict[int, Stat]:
        request = self._request
        mount = self._reader.layout.mount_of("cpuacct")
        paths = [m.path for m in request.cgroups.members if (m.container_id, m.mount) == (request.container_id, mount)]
        pids = [pid for path in paths for pid in self._reader.members(path) or ()]
        self._has_all_processes = len(pids) <= _MAX_PROCESSES
        return {pid: stat for pid in pids[:_MAX_PROCESSES] if (stat := self._stat(pid))}

    def _counters(self, now: float) -> _Counters:
        own = self._reader.sample(self._dirs, with_pressure=True)
        limited = self._reader.sample(self._request.cgroups.dirs) if self._is_limited_by_its_pod(own) else own
        return _Counters(now, own, limited)

    def _is_limited_by_its_pod(self, own: CgroupSample) -> bool:
        samples = self._request.samples
        return not own.limit_millicores and bool(samples and samples[-1].pod.limit_millicores)

    def _earlier(self, counters: _Counters) -> _Counters | None:
        for sample in self._request.samples:
            own = sample.containers.get(self._request.container_id)
            if own and 1 <= counters.at - sample.at <= _WINDOW_SECONDS:
                return _Counters(sample.at, own, own if counters.limited is counters.own else sample.pod)
        return None

    def _with_figures(self, checkup: Checkup, counters: _Counters) -> Checkup:
        state = self._reader.freezer(self._dirs["freezer"])[0] if "freezer" in self._dirs else None
        checkup.frozen = None if state is None else state != Freezer.THAWED
        checkup.limit_millicores = counters.limited.limit_millicores
        if earlier := self._earlier(counters):
            checkup.millicores = _millicores(earlier, counters)
            if checkup.limit_millicores:
                checkup.throttled_percent, checkup.throttled_time_percent = _throttling(earlier, counters)
        return checkup

    def _add_the_moment(self, checkup: Checkup, first: _Counters, second: _Counters, app: list[Stat]) -> None:
        """Trouble that has just begun shows only between the two reads, and one that comes in bursts may not."""
        millicores = _millicores(first, second)
        periods, time = _throttling(first, second)
        checkup.millicores = rates.first_known(checkup.millicores, millicores)
        if checkup.limit_millicores and time is not None and time >= (checkup.throttled_time_percent or 0):
            checkup.throttled_percent, checkup.throttled_time_percent = periods, time
        if millicores is not None:
            checkup.is_idle = millicores < _IDLE_MILLICORES and not periods and all(one.state != "R" for one in app)
        checkup.stopped = next((stat.command for stat in app if stat.state == "T"), None)
        if checkup.is_idle:  # under strace, a process that works is in this state most of the time
            checkup.stopped = checkup.stopped or next((stat.command for stat in app if stat.state == "t"), None)
        span_us = (second.at - first.at) * 1e6
        checkup.cpu_stall_percent = self._stall("cpu", first, second, span_us)
        checkup.memory_stall_percent = self._stall("memory", first, second, span_us)
        checkup.io_stall_percent = self._stall("io", first, second, span_us)

    def _stall(self, resource: str, first: _Counters, second: _Counters, span_us: float) -> int | None:
        name = f"{resource}_stall_us"
        if (moment := _percent(_rise(first.own.get(name), second.own.get(name)), span_us)) is None:
            return None
        average = parse.stall_percent(self._tree.read(f"{self._dirs['cpu']}/{resource}.pressure"), b"some")
        return max(moment, round(average or 0))

    def _listening(self, app: list[Stat]) -> list[SocketRow] | None:
        return None if self._request.is_sandboxed else listening_rows(self._tree, app[0].pid)

    def _sockets_by_process(self, processes: dict[int, Stat]) -> dict[int, set[bytes]] | None:
        """Their inodes. None unless all of the container's descriptors were read."""
        if not (self._request.may_trace and self._has_all_processes):
            return None
        inodes = {}
        left = _MAX_DESCRIPTORS
        for pid in processes:
            targets = [target for _, target in open_files(self._tree, pid, left)]
            left -= len(targets)
            if not left:
                return None
            inodes[pid] = {found[1].encode() for found in map(_SOCKET.fullmatch, targets) if found}
        return inodes if left < _MAX_DESCRIPTORS else None

    def _listeners(self, rows: list[SocketRow], own: set[bytes] | None, is_second_read: bool) -> list[Listener]:
        """Those on a probed port first, so that the cap never hides one."""
        request = self._request
        found: dict[tuple[str, int], Listener] = {}
        for row in rows:
            listener = listener_of(row)
            listener.is_own = None if own is None else row.inode in own
            if request.on_host_network and not listener.is_own and listener.port not in request.probed_ports:
                continue  # the node's, or another tenant's
            listener.queued = min(listener.queued or 0, self._queued.get(row.inode, 0)) if is_second_read else None
            twin = found.setdefault((listener.address, listener.port), listener)  # by SO_REUSEPORT
            if twin is not listener and listener.queued:
                twin.queued = (twin.queued or 0) + listener.queued
        ranked = sorted(
            found.values(),
            key=lambda one: (one.port not in request.probed_ports, not one.is_own, one.port, one.address),
        )
        return ranked[:_MAX_LISTENERS]

    def _read_overflows(self, app: list[Stat], now: float) -> Overflows | None:
        if self._request.on_host_network or not any(self._queued.values()):
            return None
        netstat = self._tree.read(f"proc/{app[0].pid}/net/netstat", whole=True)
        found = counters_in(netstat, b"TcpExt:", b"ListenOverflows")
        return Overflows(now, found[0]) if found else None

    def _overflows_since(self, app: list[Stat], now: float) -> int | None:
        earlier = self._request.overflows
        if earlier is None or now - earlier.at > _OVERFLOW_SECONDS:
            earlier = self.overflows
        self.overflows = self._read_overflows(app, now)
        return _rise(earlier.total, self.overflows.total) if earlier and self.overflows else None

    def _sleepers(self, app: list[Stat]) -> list[Sleeper]:
        if self._request.is_sandboxed or not self._request.may_trace:
            return []
        sleepers = []
        left = MAX_THREADS
        for stat in app:
            tids = self._tree.first_names(f"proc/{stat.pid}/task", left)
            left -= len(tids)
            sleepers += [one for tid in tids if (one := read_sleeper(self._tree, stat.pid, int(tid)))]
        self.threads_read = MAX_THREADS - left
        return sleepers

    def _waits(
        self, app: list[Stat], processes: dict[int, Stat], servers: set[int]
    ) -> tuple[list[ThreadWait] | None, list[str]]:
        sleepers = self._sleepers(app)
        is_denied = bool(sleepers) and all(one.call is None and one.state == "S" for one in sleepers)
        if is_denied or not self.threads_read:
            return None, []
        reader = WaitReader(self._tree, list(processes), _MAX_DESCRIPTORS)
        reader.known_sockets = {
            int(row.inode): Socket("tcp", f"TCP port {int(row.local_port, 16)}", listens=True)
            for row in self._rows or ()
        }
        watched = 0
        for sleeper in sleepers:
            if watched > _MAX_WATCHED:
                sleeper.call = None  # so that it counts as not read
            reader.complete(sleeper)
            watched += len(sleeper.descriptors)
            if sleeper.descriptors and all(map(_is_unknown_socket, sleeper.descriptors)):
                sleeper.call = None
            sleeper.woke = sleeper.switches is None or self._switches.get(sleeper.tid) != sleeper.switches
        self.sockets_read = reader.sockets_read
        known = {pid: _as_process(stat) for pid, stat in processes.items()}
        # A process outside may belong to another tenant, so it gets no name.
        threads = PodThreads(sleepers, known, lambda pid: "a process outside the container", known.keys() - servers)
        waits = thread_waits(threads)[:_MAX_WAITS]
        for wait in waits:
            wait.waits_for = mask(wait.waits_for)
        return waits, _peers(sleepers)
