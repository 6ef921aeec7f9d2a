"""Keeps, for each container, the signals that its processes got and how they died.

The tracepoint names a signal's target only by its PID. So each signal wakes this thread, which looks up the sender and the
target before they are gone, and files it under the target's container. Signals to any other process are dropped.

A program can send signals without end. Wake-ups and look-ups are therefore rate-limited, senders outside pods go first, and
an answer says if records were lost near the container's end.
"""

import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from signal import SIGKILL
from typing import NamedTuple

from podthaw.api.record import SIGNALS_VARIABLE
from podthaw.errors import first_line
from podthaw.node.tree import LiveTree, node_root
from podthaw.reading import Reading, Unread
from podthaw.usage.signals import ContainerSignals, FatalSignal, SentSignal, SignalSender
from podthaw_sidecar.tracing.identities import Cgroup, Identities, Target
from podthaw_sidecar.tracing.tracer import Fatal, Lost, NewCgroup, Reaped, Sent, Traced, Tracer

log = logging.getLogger(__name__)

_MAX_CONTAINERS = 500
_MAX_SIGNALS = 8  # for each container, of each sort
_MAX_PENDING = 32
_PENDING_SECONDS = 120
_PENDING_POLL_SECONDS = 0.25
_IDLE_POLL_SECONDS = 60
_MAX_LOOKUPS_FOR_PODS = 4  # at one wake-up, of signals whose sender is in a container
_MAX_LOOKUPS = 128
_WAKE_SECONDS = 0.25  # between wake-ups, once a burst is used up
_BURST_SECONDS = 25
_NEAR_THE_END_SECONDS = 2
_USUAL_GRACE_SECONDS = 60  # a stop signal this long before the end can have come before the tracer did
_LOCK_SECONDS = 2
_WHAT = "who sent a signal"


class _Filed(NamedTuple):
    sent: Sent
    sender: SignalSender
    target: Target


class _Container:
    """Signals from outside have a list of their own, so that the container's own cannot push them out."""

    __slots__ = ("cgroup", "deaths", "fatal", "from_inside", "from_outside", "skipped_at")

    def __init__(self, cgroup: Cgroup) -> None:
        self.cgroup = cgroup
        self.from_outside: tuple[_Filed, ...] = ()
        self.from_inside: tuple[_Filed, ...] = ()
        self.fatal: tuple[Fatal, ...] = ()
        self.deaths: tuple[Reaped, ...] = ()
        self.skipped_at = float("-inf")  # when a signal that it sent was last not looked up

    def death_of_init(self) -> Reaped | None:
        """For a container that has ended. Its first process dies last, since the kernel makes it wait for the others.

        Without a PID namespace of its own it does not, and the runtime kills the others a moment later.
        """
        if not self.deaths:
            return None
        last = self.deaths[-1]
        kills = [f.sent.at for f in self.from_outside if f.sender.is_runtime and f.sent.number == SIGKILL]
        for death in self.deaths[:-1]:
            if death.task.pid < last.task.pid and any(0 < at - death.at < _NEAR_THE_END_SECONDS for at in kills):
                return death
        return last


class SignalLog:
    """Not for more than one thread at a time."""

    def __init__(self, identities: Identities, began_at: float, on_stop: Callable[[str, str], None]) -> None:
        self._identities = identities
        self._began_at = self._taken_at = began_at
        self._on_stop = on_stop
        self._containers: OrderedDict[str, _Container] = OrderedDict()  # the least recently active first
        self.pending: deque[tuple[Sent, SignalSender]] = deque(maxlen=_MAX_PENDING)  # their targets are not known yet
        self._losses: deque[tuple[float, float]] = deque(maxlen=100)  # from when, and until when

    def _container(self, cgroup: Cgroup | None) -> _Container | None:
        if cgroup is None or cgroup.container_id is None:
            return None
        container = self._containers.setdefault(cgroup.container_id, _Container(cgroup))
        self._containers.move_to_end(cgroup.container_id)
        if len(self._containers) > _MAX_CONTAINERS:
            self._containers.popitem(last=False)
        return container

    def add(self, records: list[Traced], now: float) -> None:
        signals = []
        has_death = False
        for record in records:
            if isinstance(record, NewCgroup):
                self._identities.add_cgroup(record.id, record.path)
            elif isinstance(record, Lost):
                self._losses.append((self._taken_at, now))
            elif isinstance(record, Sent):
                signals.append(record)
            elif isinstance(record, Fatal):
                if container := self._container(self._identities.cgroup(record.task)):
                    container.fatal = (*container.fatal, record)[-_MAX_SIGNALS:]
            elif container := self._container(self._identities.traced_cgroup(record.task)):
                container.deaths = (*container.deaths, record)[-_MAX_SIGNALS:]
                has_death = True
        self._taken_at = now
        while self.pending and now - self.pending[0][0].at > _PENDING_SECONDS:
            self.pending.popleft()
        if has_death:
            for _ in range(len(self.pending)):
                self._file(*self.pending.popleft())
        for sent in self._worth_a_lookup(signals):
            self._file(sent)

    def _worth_a_lookup(self, signals: list[Sent]) -> list[Sent]:
        """The newest. A sender's container notes what is left out, since it most likely signals its own processes."""
        from_the_node, from_pods = [], []
        for sent in signals:
            if container := self._container(self._identities.traced_cgroup(sent.sender)):
                from_pods.append((sent, container))
            else:
                from_the_node.append(sent)
        for sent, container in from_pods[:-_MAX_LOOKUPS_FOR_PODS]:
            container.skipped_at = sent.at
        if skipped := from_the_node[:-_MAX_LOOKUPS]:
            self._losses.append((skipped[0].at, skipped[-1].at))
        return from_the_node[-_MAX_LOOKUPS:] + [sent for sent, _ in from_pods[-_MAX_LOOKUPS_FOR_PODS:]]

    def _file(self, sent: Sent, sender: SignalSender | None = None) -> None:
        is_new = sender is None
        if (target := self._identities.target(sent)) is None:
            self.pending.append((sent, sender or self._identities.sender(sent)))
            return
        if (container := self._container(target.cgroup)) is None:
            return
        filed = _Filed(sent, sender or self._identities.sender(sent), target)
        _, pod_uid, container_id = container.cgroup
        if filed.sender.container_id == container_id:
            container.from_inside = (*container.from_inside, filed)[-_MAX_SIGNALS:]
            return
        # The first stay too: a stop signal can be followed by a SIGKILL for each process.
        earlier = container.from_outside
        container.from_outside = (*earlier[:2], *earlier[2:][3 - _MAX_SIGNALS :], filed)
        if is_new and filed.sender.is_runtime and sent.number != SIGKILL and pod_uid and container_id:
            self._on_stop(pod_uid, container_id)

    def _is_complete(self, container_id: str, container: _Container, at: float) -> bool:
        since = at - _NEAR_THE_END_SECONDS
        if container_id in self._identities.older_containers and at - self._began_at < _USUAL_GRACE_SECONDS:
            return False
        if container.skipped_at >= since or any(began <= at and ended >= since for began, ended in self._losses):
            return False
        return not any(sent.number == SIGKILL and since <= sent.at <= at for sent, _ in self.pending)

    def of(self, container_id: str, now: float) -> ContainerSignals:
        if (container := self._containers.get(container_id)) is None:
            return ContainerSignals(is_complete=False)
        is_running = self._identities.has_processes(container.cgroup)
        death = None if is_running else container.death_of_init()
        init = death.task.pid if death else None
        sent = tuple(
            SentSignal(
                sent.at,
                sent.number,
                sender,
                sent.target_command,
                target.pid or None,
                target.pid == init if death else target.is_pid_1,
                sent.was_dropped,
            )
            for sent, sender, target in sorted(container.from_outside + container.from_inside, key=lambda f: f.sent.at)
        )
        fatal = tuple(
            FatalSignal(at, number, from_kernel, task.pid or None, task.kernel_pid, task.pid == init)
            for at, task, number, from_kernel in container.fatal
        )
        if death is None:
            return ContainerSignals(
                sent, fatal, is_complete=is_running and self._is_complete(container_id, container, now)
            )
        return ContainerSignals(
            sent, fatal, death.at, death.was_killed, self._is_complete(container_id, container, death.at)
        )


class SignalWatch:
    """`run` has a thread of its own, and any other may call `of`."""

    def __init__(self, tree: LiveTree, clock: Callable[[], float]) -> None:
        self._tree = tree
        self._clock = clock
        self._lock = threading.Lock()
        self._tracing: tuple[Tracer, SignalLog] | None = None
        self.problem: str | None = None
        # With the pod's UID and the container's ID, when the runtime asks a container to stop. It must not block.
        self.on_stop: Callable[[str, str], None] = lambda pod_uid, container_id: None

    def run(self) -> None:
        if os.environ.get(SIGNALS_VARIABLE) == "off":
            self.problem = "signals are not traced: evidence.signals is off"
        elif self._tree.prefix != "/":  # the tracepoints would be those of another machine than the files
            self.problem = "signals are not traced with --root"
        else:
            try:
                while True:
                    self._trace_while_the_cpus_stay()
            except OSError as error:
                self.problem = f"signals are not traced: {error.strerror or first_line(error)}"
            except Exception as error:
                log.exception("Tracing signals failed")
                self.problem = f"signals are not traced: {first_line(error)}"

    def _trace_while_the_cpus_stay(self) -> None:
        cpus = os.cpu_count()
        with Tracer(node_root(self._tree.prefix)) as tracer:
            signals = SignalLog(Identities(self._tree, tracer), self._clock(), lambda *ids: self.on_stop(*ids))
            self._tracing = tracer, signals
            try:
                due = float("-inf")  # a leaky bucket: each wake-up moves this on
                while os.cpu_count() == cpus:
                    tracer.wait(_PENDING_POLL_SECONDS if signals.pending else _IDLE_POLL_SECONDS)
                    with self._lock:
                        signals.add(tracer.take(), self._clock())
                    now = self._clock()
                    due = max(due, now - _BURST_SECONDS) + _WAKE_SECONDS
                    if due > now:
                        time.sleep(due - now)
            finally:
                with self._lock:
                    self._tracing = None

    def of(self, container_id: str) -> Reading[ContainerSignals]:
        if not self._lock.acquire(timeout=_LOCK_SECONDS):
            return Unread(_WHAT, "a read of /proc hangs")
        try:
            if self._tracing is None:
                return Unread(_WHAT, self.problem or "signals are not traced yet")
            tracer, signals = self._tracing
            signals.add(tracer.take(), self._clock())  # a death wakes nobody
            return signals.of(container_id, self._clock())
        finally:
            self._lock.release()
