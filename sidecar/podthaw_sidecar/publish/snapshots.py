"""Keeps a pod's process table from just before something happened to it, as a PodSnapshot.

`Snapshots` has a short queue for each reason, writes from them as the budget allows, and deletes what has expired.
`KillPublisher` gives each OOM kill one snapshot and one Event, ahead of the other writes. The snapshot of a kill outlives
its namespace, by moving to podthaw's. Snapshots with the reason Ended are written by `endings.py`, and deleted by the operator.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec

from podthaw.api.kinds import NAMESPACES, POD, SNAPSHOT
from podthaw.api.record import Json, digest, fit_name, parse_time, to_json
from podthaw.api.usage import OOM_KILLED, Memory, SnapshotReason, SnapshotSpec, UsageStatus
from podthaw.history.endings import KEY_LABEL, REASON_LABEL, folded_workload
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod
from podthaw.kube.watch import WatchCache
from podthaw.usage.budget import REPEATED_KILL_SHARE, WriteBackoff, WriteBudget
from podthaw.usage.conditions import MessageContext
from podthaw.usage.oom import describe_oom, oom_of, usage_at_kill
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import capped, only_busy_threads
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock
from podthaw_sidecar.sampler.oom import Killed

log = logging.getLogger(__name__)

_MAX_PROCESSES = 20
_MAX_THREADS = 10
_MAX_WAITING_SNAPSHOTS = 20  # of each reason
_MAX_WAITING_EVENTS = 50
_ROUTINE_REASONS = (SnapshotReason.COMPLETED, SnapshotReason.DELETED)
_MIN_LIFE_SECONDS = 30  # of a routine snapshot, before a newer one may push it out
_REPEAT_SECONDS = 900  # a workload's kill within this time of its last is a repeat
_WRITES_PER_KILL = 3  # the snapshot, the Event, and the deletion of an older snapshot
_MAX_REPEAT_DEBT = 12


class _StoredSnapshot(NamedTuple):
    """What the watch caches of a PodSnapshot."""

    created: float
    reason: str
    name: str
    namespace: str
    uid: str
    pod_uid: str
    content: bytes | None  # the spec and status as JSON, only for an OOM kill, which is to outlive its namespace
    ending: tuple[str, str] | None  # for Ended: its key, and its pod's namespace


def _stored_snapshot(document: Json) -> _StoredSnapshot:
    metadata, spec = document["metadata"], document["spec"]
    created = parse_time(metadata["creationTimestamp"])
    is_kill = spec["reason"] == SnapshotReason.OOM_KILL
    content = msgspec.json.encode({"spec": spec, "status": document.get("status", {})}) if is_kill else None
    is_ending = spec["reason"] == SnapshotReason.ENDED
    ending = (metadata["labels"].get(KEY_LABEL, ""), spec["namespace"]) if is_ending else None
    return _StoredSnapshot(
        created,
        spec["reason"],
        metadata["name"],
        metadata["namespace"],
        metadata["uid"],
        spec["podUID"],
        content,
        ending,
    )


def _name(reason: SnapshotReason, pod: Pod, key: str) -> str:
    return fit_name(pod.metadata.name, f"{reason.lower()}-{digest(f'{pod.metadata.uid}{key}')[:5]}")


def _in_retention_order(snapshots: list[_StoredSnapshot]) -> list[_StoredSnapshot]:
    """Each pod's newest snapshot comes before any pod's second, so a pod that is killed often pushes out no other's."""
    turns: Counter[tuple[str, str]] = Counter()
    ranked = []
    for stored in sorted(snapshots, key=lambda stored: -stored.created):
        turns[stored.reason, stored.pod_uid] += 1
        ranked.append((turns[stored.reason, stored.pod_uid], stored))
    return [stored for _, stored in sorted(ranked, key=lambda entry: entry[0])]


class Snapshots:
    def __init__(self, context: SidecarContext) -> None:
        self._context = context
        # A snapshot is built only when its turn comes: where many pods end, most are dropped from the queue first.
        self._waiting: dict[SnapshotReason, deque[Callable[[], Json]]] = {
            reason: deque(maxlen=_MAX_WAITING_SNAPSHOTS) for reason in SnapshotReason
        }
        # The snapshot that is being written is held outside the queue, so that a newer one cannot push it out.
        self._in_flight: dict[SnapshotReason, Json] = {}
        self._vanished: deque[_StoredSnapshot] = deque()
        self._expired: set[str] = set()
        self._retry = WriteBackoff()
        self.cache = WatchCache(
            context.client, SNAPSHOT, _stored_snapshot, self._changed, labelSelector=context.selector
        )

    def _changed(self, old: _StoredSnapshot | None, new: _StoredSnapshot | None) -> None:
        if old is None or new is not None:
            return
        if old.content and old.uid not in self._expired and old.namespace != self._context.client.home:
            self._vanished.append(old)
        self._expired.discard(old.uid)

    def take(self, reason: SnapshotReason, pod: Pod, history: PodHistory) -> None:
        """Queues a snapshot. Any thread may call this."""
        if self._context.in_scope(pod):
            self._add(reason, pod, str(clock()), partial(self._context.usage, history, pod))

    def take_kill(self, pod: Pod, key: str, status: UsageStatus) -> None:
        self._add(SnapshotReason.OOM_KILL, pod, key, lambda: status)

    def has_kill(self, pod: Pod, key: str) -> bool:
        """A new sidecar reads the same kills in the kernel's log as the one before it."""
        name = _name(SnapshotReason.OOM_KILL, pod, key)
        return any(stored.name == name for stored in self.cache.values())

    def unfolded_endings(self) -> dict[str, str]:
        """The namespace, by key, of this node's endings that the operator has yet to take in."""
        return dict(stored.ending for stored in self.cache.values() if stored.ending)

    def _add(self, reason: SnapshotReason, pod: Pod, key: str, status: Callable[[], UsageStatus]) -> None:
        metadata = pod.metadata
        spec = SnapshotSpec(
            metadata.namespace or "", metadata.name, metadata.uid, self._context.node, reason, folded_workload(pod)
        )

        def parts() -> Json:
            return {
                "spec": to_json(spec),
                "status": to_json(capped(only_busy_threads(status()), _MAX_PROCESSES, _MAX_THREADS)),
            }

        self._enqueue(reason, _name(reason, pod, key), metadata.namespace, parts)

    def _enqueue(self, reason: SnapshotReason, name: str, namespace: str | None, parts: Callable[[], Json]) -> None:
        if self._context.settings.config.retention.snapshots_per_node:
            metadata = {"name": name, "namespace": namespace, "labels": self._context.labels | {REASON_LABEL: reason}}
            self._waiting[reason].append(lambda: SNAPSHOT.document(metadata) | parts())

    def step(self) -> None:
        self._attempt(
            self._restore_vanished, *(partial(self._write_waiting, r) for r in SnapshotReason), self._remove_expired
        )

    def write_kills(self) -> None:
        """Writes only the snapshots of OOM kills, which go ahead of other writes."""
        if self._waiting[SnapshotReason.OOM_KILL]:
            self._attempt(partial(self._write_waiting, SnapshotReason.OOM_KILL))

    def _attempt(self, *steps: Callable[[], None]) -> None:
        """A failure here must not hold up the PodUsages, nor spend their budget."""
        if time.monotonic() < self._retry.at:
            return
        try:
            for step in steps:
                step()
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.info("Cannot tend the snapshots now: %s", error)
            self._retry.refused(time.monotonic())
        else:
            self._retry.accepted()

    def _restore_vanished(self) -> None:
        """A snapshot that was deleted with its namespace moves to podthaw's. One that a user deleted stays deleted."""
        client = self._context.client
        while self._vanished:
            stored = self._vanished[0]
            namespace = client.get(NAMESPACES, stored.namespace)
            if stored.content and (namespace is None or "deletionTimestamp" in namespace["metadata"]):
                self._enqueue(
                    SnapshotReason.OOM_KILL, stored.name, client.home, partial(msgspec.json.decode, stored.content)
                )
            self._vanished.popleft()

    def _room_for(self, reason: SnapshotReason) -> float:
        """How many may be written now. Under churn, each new snapshot would push out one that nobody could read yet."""
        if reason not in _ROUTINE_REASONS:
            return float("inf")
        since = self._context.client.now() - _MIN_LIFE_SECONDS
        young = sum(stored.reason == reason and stored.created > since for stored in self.cache.values())
        return self._context.settings.config.retention.snapshots_per_node - young

    def _write_waiting(self, reason: SnapshotReason) -> None:
        waiting = self._waiting[reason]
        urgent = reason is SnapshotReason.OOM_KILL
        room = self._room_for(reason)
        owner = cache(self._context.node_owner)
        while (waiting or reason in self._in_flight) and room > 0 and self._context.may_write(urgent):
            if reason not in self._in_flight:
                build = waiting.popleft()
                self._in_flight[reason] = build()
            self._write(self._in_flight[reason], owner())
            del self._in_flight[reason]
            room -= 1

    def _remove_expired(self) -> None:
        retention = self._context.settings.config.retention
        now = self._context.client.now_for_expiry()
        counts: Counter[str] = Counter()
        for stored in _in_retention_order([stored for stored in self.cache.values() if not stored.ending]):
            counts[stored.reason] += 1
            expired = (
                counts[stored.reason] > retention.snapshots_per_node
                or now - stored.created > retention.snapshot_seconds
            )
            if expired and self._context.may_write():
                self._expired.add(stored.uid)
                self._context.client.delete(SNAPSHOT, stored.name, stored.namespace, stored.uid)

    def _write(self, document: Json, owner: Json) -> None:
        metadata = document["metadata"] | {"ownerReferences": [owner]}
        home = self._context.client.home
        for namespace in (metadata["namespace"], home):  # nothing can be created in a terminating namespace
            try:
                self._context.client.create(SNAPSHOT, document | {"metadata": metadata | {"namespace": namespace}})
                return
            except ApiError as error:
                if not (error.about_one_object if namespace == home else error.may_be_about_one_object):
                    raise
                log.info("Cannot keep the snapshot %s in %s: %s", metadata["name"], namespace, error)


class _Event(NamedTuple):
    pod: Pod
    key: str
    message: str


class KillPublisher:
    """A workload's first kill is urgent. Its repeats share a part of the budget, so a crash loop starves no PodUsage."""

    def __init__(self, context: SidecarContext, pods: LocalPods, snapshots: Snapshots) -> None:
        self._context = context
        self._pods = pods
        self._snapshots = snapshots
        self._events: deque[_Event] = deque(maxlen=_MAX_WAITING_EVENTS)
        self._killed_at: dict[tuple[str | None, str], float] = {}  # by namespace and workload
        self._repeats: deque[tuple[_Event, UsageStatus]] = deque(maxlen=_MAX_WAITING_SNAPSHOTS)
        self._repeat_share = WriteBudget(0, time.monotonic(), 1)

    def step(self) -> None:
        context = self._context
        killed = self._context.sampler.kills.killed
        while killed:
            self._take(killed.popleft())
        self._release_repeats()
        self._snapshots.write_kills()
        while self._events and context.may_write(urgent=True):
            pod, key, message = self._events[0]
            subject = POD.reference(pod.metadata.name, pod.metadata.uid) | {"namespace": pod.metadata.namespace}
            post_event(context.client, subject, key, OOM_KILLED, message, host=context.node)
            self._events.popleft()

    def _take(self, killed: Killed) -> None:
        context = self._context
        history = killed.history
        pod = self._pods.by_cgroup.get(killed.uid) or self._pods.last_known(killed.uid)
        if pod is None or not context.in_scope(pod) or self._snapshots.has_kill(pod, killed.kill.key):
            return
        oom = oom_of(killed.kill, MessageContext(pod, context.boot_time))
        status = context.usage(history.at_its_fullest(), pod) if history else UsageStatus(oom.at)
        status.memory = status.memory or Memory()
        status.memory.oom_kills = (history and history.oom_kills) or killed.kill.counted
        event, status = _Event(pod, killed.kill.key, describe_oom(oom)), usage_at_kill(status, oom)
        now = time.monotonic()
        workload = pod.metadata.namespace, folded_workload(pod)
        self._killed_at = {other: at for other, at in self._killed_at.items() if now - at < _REPEAT_SECONDS}
        if workload in self._killed_at:
            self._repeats.append((event, status))
        else:
            self._queue(event, status)
        self._killed_at[workload] = now

    def _queue(self, event: _Event, status: UsageStatus) -> None:
        self._snapshots.take_kill(event.pod, event.key, status)
        self._events.append(event)

    def _release_repeats(self) -> None:
        share = self._repeat_share
        share.per_second = REPEATED_KILL_SHARE * self._context.budget.per_second
        now = time.monotonic()
        while self._repeats and share.allows(now, urgent=True, allowance=_MAX_REPEAT_DEBT):
            self._queue(*self._repeats.popleft())
            for _ in range(_WRITES_PER_KILL):
                share.spend(now)
