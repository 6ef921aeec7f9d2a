"""Writes endings as PodSnapshots that outlive their pod and their Node. `podthaw.history.endings` has the scheme.

Endings of one key are folded in memory. The first is written at once, and later ones at a falling rate, never while the
operator has yet to take in the one before. So an operator that is down or behind slows the sidecars, and etcd cannot fill.

Endings may use a share of the node's write budget, and namespaces take turns in it. The sidecar also pays for the writes
that each of its own will cost the operator, so the cluster's budget covers both programs.
"""

import logging
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from podthaw.api.ending import EndedBy, Ending, Occurrence
from podthaw.api.kinds import POD, SNAPSHOT
from podthaw.api.record import Identity, parse_time
from podthaw.api.usage import PodSnapshot, SnapshotReason, SnapshotSpec, UsageStatus
from podthaw.history import endings
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod
from podthaw.usage.budget import ENDING_SHARE, WriteBackoff, WriteBudget
from podthaw.usage.status import capped, only_busy_threads
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.publish.snapshots import Snapshots

log = logging.getLogger(__name__)

CONTAINER_ENDED = "ContainerEnded"
EVENT_LIFE_SECONDS = 3600  # the API server's default

_MAX_PROCESSES = 5
_MAX_THREADS = 3
_MAX_CONTAINERS = 4
_FIRST_GAP_SECONDS = 5
_MAX_GAP_SECONDS = 120
_FORGET_SECONDS = 900  # three times the kubelet's longest back-off, so a crash loop keeps its slow rate

# Keys that wait in memory. Past these, a namespace's further workloads are counted together.
_MAX_WAITING = 200
_MAX_WAITING_IN_NAMESPACE = 50
_ALWAYS_WAITING_IN_NAMESPACE = 2
# This node's objects that the operator has yet to take in. Past the first, only a namespace that has none may add one.
_MAX_UNFOLDED = 20
_MAX_UNFOLDED_IN_ALL = 40

_OPERATOR_WRITES = 2  # it updates the record, and deletes the part or, in the end, the record
_MAX_OWED = 24
_DEBT_STEP = 8  # what any write may borrow from the share. A first ending, and a quiet namespace, each add as much
_QUIET_SECONDS = 300


@dataclass
class _Series:
    """The endings of one key."""

    namespace: str
    waiting: PodSnapshot | None = None
    # Sent again unchanged until the server answers, so that its ID keeps a write that did arrive from counting twice.
    in_flight: PodSnapshot | None = None
    has_record: bool = False
    gap: float = _FIRST_GAP_SECONDS
    due: float = float("-inf")
    retry: WriteBackoff = field(default_factory=WriteBackoff)

    @property
    def has_news(self) -> bool:
        return self.waiting is not None or self.in_flight is not None


def _ending_of(snapshot: PodSnapshot) -> Ending:
    assert snapshot.status.ending is not None
    return snapshot.status.ending


def _trimmed(status: UsageStatus, container: str) -> UsageStatus:
    """A record is kept for days, so it has few processes and containers. The one that ended is among those."""
    small = capped(only_busy_threads(status), _MAX_PROCESSES, _MAX_THREADS, _MAX_CONTAINERS)
    left_out = [one for one in status.containers if one.name == container and one not in small.containers]
    if left_out:
        small.containers = [left_out[0], *small.containers[:-1]]
    return replace(small, checkups=[], shutdowns=[])


class EndingPublisher:
    def __init__(self, context: SidecarContext, snapshots: Snapshots) -> None:
        self._context = context
        self._snapshots = snapshots
        self._lock = threading.Lock()  # guards _series and each one's `waiting`
        self._writing = threading.Lock()
        self._series: dict[str, _Series] = {}
        self._served_at: dict[str, float] = {}  # by namespace
        self._events: list[PodSnapshot] = []
        self._share = WriteBudget(0, time.monotonic(), 1)
        self._owed = 0  # the operator's writes that the node's budget has yet to pay for

    def add(self, pod: Pod, status: UsageStatus) -> None:
        """Queues `status.ending`. Any thread may call this."""
        context = self._context
        ending = status.ending
        if ending is None or not context.in_scope(pod) or not context.settings.config.retention.endings_per_cluster:
            return
        metadata = pod.metadata
        namespace = metadata.namespace or ""
        workload = endings.folded_workload(pod)
        spec = SnapshotSpec(namespace, metadata.name, metadata.uid, context.node, SnapshotReason.ENDED, workload)
        if not ending.recent:
            ending = replace(ending, recent=[Occurrence(ending.at, metadata.name, context.node)])
        status = replace(_trimmed(status, ending.container), ending=ending, sampled_at=status.sampled_at or ending.at)
        with self._lock:
            if endings.key_of(spec, ending) not in self._series and not self._has_room(namespace):
                spec.workload = endings.MANY_WORKLOADS
            series = self._series.setdefault(endings.key_of(spec, ending), _Series(namespace))
            snapshot = PodSnapshot(Identity(endings.record_name(spec, ending)), spec, status)
            series.waiting = endings.add(series.waiting, snapshot) if series.waiting else snapshot

    def _has_room(self, namespace: str) -> bool:
        waiting = Counter(series.namespace for series in self._series.values() if series.has_news)
        if waiting[namespace] < _ALWAYS_WAITING_IN_NAMESPACE:
            return True
        return waiting[namespace] < _MAX_WAITING_IN_NAMESPACE and waiting.total() < _MAX_WAITING

    def step(self) -> None:
        """Call it ahead of the PodUsages' writes, which would leave it no token."""
        if not (self._series or self._events or self._owed):
            return
        with self._writing:
            self._share.per_second = ENDING_SHARE * self._context.budget.per_second
            self._forget_idle()
            self._post_events()
            while key := self._next_key():
                self._write(key)
                self._post_events()
            while self._owed and self._context.may_write():
                self._context.budget.spend(time.monotonic())
                self._owed -= 1

    def flush(self, seconds: float) -> None:
        """Writes what waits before the process ends, as when its node is removed, without waiting for its turn."""
        thread = threading.Thread(target=self._write_all, name="last-endings", daemon=True)
        thread.start()
        thread.join(seconds)

    def _write_all(self) -> None:
        with self._writing:
            with self._lock:
                waiting = [(series.has_record, key) for key, series in self._series.items() if series.has_news]
            try:
                for _, key in sorted(waiting)[:_MAX_UNFOLDED]:
                    self._write(key)
                self._post_events()
            except ApiError as error:
                log.warning("Cannot write the last endings: %s", error)

    def _forget_idle(self) -> None:
        now = time.monotonic()
        is_on = self._context.settings.config.retention.endings_per_cluster > 0
        with self._lock:
            self._series = {
                key: series
                for key, series in self._series.items()
                if is_on and (series.has_news or now - series.due < _FORGET_SECONDS)
            }
        self._served_at = {namespace: at for namespace, at in self._served_at.items() if now - at < _QUIET_SECONDS}

    def _next_key(self) -> str | None:
        """The namespace that has waited longest goes first, and within it a first ending."""
        now = time.monotonic()
        with self._lock:
            due = [(key, s) for key, s in self._series.items() if s.has_news and now >= max(s.due, s.retry.at)]
        if not due or self._owed >= _MAX_OWED:
            return None
        unfolded = self._snapshots.unfolded_endings()
        busy_namespaces = set(unfolded.values())
        due.sort(key=lambda one: (self._served_at.get(one[1].namespace, float("-inf")), one[1].has_record, one[1].due))
        for key, series in due:
            limit = _MAX_UNFOLDED if series.namespace in busy_namespaces else _MAX_UNFOLDED_IN_ALL
            if key not in unfolded and len(unfolded) < limit and self._can_afford(series, now):
                return key
        return None

    def _can_afford(self, series: _Series, now: float) -> bool:
        is_first = not series.has_record and not series.retry.refusals
        allowance = _DEBT_STEP
        if is_first:
            allowance += _DEBT_STEP
        if series.namespace not in self._served_at:
            allowance += _DEBT_STEP
        return self._share.allows(now, urgent=True, allowance=allowance) and self._context.may_write(urgent=is_first)

    def _write(self, key: str) -> None:
        series = self._series[key]
        if series.in_flight is None:
            with self._lock:
                series.in_flight, series.waiting = series.waiting, None
            assert series.in_flight is not None
            series.in_flight.spec.parts = [secrets.token_hex(5)]
        self._served_at[series.namespace] = time.monotonic()
        try:
            self._store(series, series.in_flight)
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.info("Cannot keep the ending %s now: %s", series.in_flight.metadata.name, error)
            series.retry.refused(time.monotonic())
            return
        now = time.monotonic()
        for _ in range(_OPERATOR_WRITES):
            self._share.spend(now)
        self._owed += _OPERATOR_WRITES
        series.due = now + series.gap
        series.gap = min(2 * series.gap, _MAX_GAP_SECONDS)
        series.retry.accepted()
        series.in_flight = None

    def _store(self, series: _Series, snapshot: PodSnapshot) -> None:
        """A namespace that is being deleted takes no new object, so the ending then goes to podthaw's."""
        home = self._context.client.home
        try:
            self._store_in(series.namespace, series, snapshot)
        except ApiError as error:
            if series.namespace == home or not error.may_be_about_one_object:
                raise
            self._store_in(home, series, snapshot)

    def _store_in(self, namespace: str, series: _Series, snapshot: PodSnapshot) -> None:
        if not series.has_record:
            is_first_in_cluster = self._create(namespace, snapshot, None)
            series.has_record = True
            if is_first_in_cluster:
                ending = _ending_of(snapshot)
                is_news = self._context.client.now() - parse_time(ending.at) < EVENT_LIFE_SECONDS
                if is_news and ending.by != EndedBy.OOM_KILLER:  # that has the Event OOMKilled
                    self._events.append(snapshot)
                return
        self._create(namespace, snapshot, snapshot.spec.parts[0])

    def _create(self, namespace: str, snapshot: PodSnapshot, part: str | None) -> bool:
        """False if it exists already."""
        name = snapshot.metadata.name
        labels = self._context.labels | endings.record_labels(snapshot.spec, _ending_of(snapshot))
        if part:
            name = f"{name}-{part}"
            labels[endings.PART_LABEL] = part
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        self._share.spend(time.monotonic())
        document = SNAPSHOT.document(metadata, spec=snapshot.spec, status=snapshot.status)
        return self._context.client.create(SNAPSHOT, document) is not None

    def _post_events(self) -> None:
        """Each follows its record at once, so that the record never waits with the budget spent."""
        while self._events:
            snapshot = self._events.pop()
            spec, ending = snapshot.spec, _ending_of(snapshot)
            subject = POD.reference(spec.pod_name, spec.pod_uid) | {"namespace": spec.namespace}
            message = ending.message or f"Container {ending.container} was ended by {ending.by}."
            self._share.spend(time.monotonic())
            try:
                post_event(
                    self._context.client, subject, snapshot.metadata.name, CONTAINER_ENDED, message, host=spec.node_name
                )
            except ApiError as error:
                if not error.may_be_about_one_object:
                    self._events.append(snapshot)
                    raise
                log.info("Cannot post the Event of %s: %s", snapshot.metadata.name, error)
