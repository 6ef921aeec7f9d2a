"""MERGED"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec

from podthaw.api.kinds import NAMESPACES, POD, SNAPSHOT
from podthaw.api.record import GROUP, Json, digest, fit_name, parse_time, to_json
from podthaw.api.usage import OOM_KILLED, Memory, SnapshotReason, SnapshotSpec, UsageStatus
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod
from podthaw.kube.watch import WatchCache
from podthaw.usage.budget import Retry
from podthaw.usage.conditions import Naming
from podthaw.usage.oom import at_the_kill, in_words, oom_of
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import capped, only_busy_threads
from podthaw_sidecar.context import Context
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock
from podthaw_sidecar.sampler.oom import Killed

# MERGED: Keeps a pod's process table from just before something happened to it, as a PodSnapshot.

log = logging.getLogger(__name__)

_REASON_LABEL = f"{GROUP}/reason"
_PROCESSES, _THREADS = 20, 10
_SNAPSHOTS_MOST_WAITING = 20  # of each reason
_ROUTINE, _LEAST_LIFE_SECONDS = (SnapshotReason.COMPLETED, SnapshotReason.DELETED), 30


class _Kept(NamedTuple):
    created: float
    reason: str
    name: str
    namespace: str
    uid: str
    pod_uid: str
    whole: bytes | None  # of an OOM kill, which is to outlive its namespace


def _kept(document: Json) -> _Kept:
    metadata, spec = document["metadata"], document["spec"]
    created, is_kill = parse_time(metadata["creationTimestamp"]), spec["reason"] == SnapshotReason.OOM_KILL
    whole = msgspec.json.encode({"spec": spec, "status": document.get("status", {})}) if is_kill else None
    return _Kept(
        created, spec["reason"], metadata["name"], metadata["namespace"], metadata["uid"], spec["podUID"], whole
    )


def _name(reason: SnapshotReason, pod: Pod, key: str) -> str:
    return fit_name(pod.metadata.name, f"{reason.lower()}-{digest(f'{pod.metadata.uid}{key}')[:5]}")


def _in_order_of_worth(snapshots: list[_Kept]) -> list[_Kept]:
    """Each pod's newest comes before any pod's second, so that one that is killed again and again pushes out no other."""
    turns: Counter[tuple[str, str]] = Counter()
    ranked = []
    for kept in sorted(snapshots, key=lambda kept: -kept.created):
        turns[kept.reason, kept.pod_uid] += 1
        ranked.append((turns[kept.reason, kept.pod_uid], kept))
    return [kept for _, kept in sorted(ranked, key=lambda entry: entry[0])]


class Snapshots:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Each is worked out when its turn comes, since where many pods end, most are pushed out before that.
        self._waiting: dict[SnapshotReason, deque[Callable[[], Json]]] = {
            reason: deque(maxlen=_SNAPSHOTS_MOST_WAITING) for reason in SnapshotReason
        }
        # Until it is written, one is kept out of the queue, from which a newer one could push it.
        self._in_hand: dict[SnapshotReason, Json] = {}
        self._vanished: deque[_Kept] = deque()
        self._expired: set[str] = set()
        self._retry = Retry()
        self.cache = WatchCache(context.client, SNAPSHOT, _kept, self._changed, labelSelector=context.selector)

    def _changed(self, old: _Kept | None, new: _Kept | None) -> None:
        if old is None or new is not None:
            return
        if old.whole and old.uid not in self._expired and old.namespace != self._context.client.home:
            self._vanished.append(old)
        self._expired.discard(old.uid)

    def take(self, reason: SnapshotReason, pod: Pod, history: PodHistory) -> None:
        """From any thread."""
        if self._context.in_scope(pod):
            self._add(reason, pod, str(clock()), partial(self._context.usage, history, pod))

    def take_kill(self, pod: Pod, key: str, status: UsageStatus) -> None:
        self._add(SnapshotReason.OOM_KILL, pod, key, lambda: status)

    def has_kill(self, pod: Pod, key: str) -> bool:
        """A new sidecar reads the same kills in the kernel's log as the one before it."""
        name = _name(SnapshotReason.OOM_KILL, pod, key)
        return any(kept.name == name for kept in self.cache.values())

    def _add(self, reason: SnapshotReason, pod: Pod, key: str, status: Callable[[], UsageStatus]) -> None:
        metadata = pod.metadata
        spec = SnapshotSpec(metadata.namespace or "", metadata.name, metadata.uid, self._context.node, reason)

        def parts() -> Json:
            return {"spec": to_json(spec), "status": to_json(capped(only_busy_threads(status()), _PROCESSES, _THREADS))}

        self._enqueue(reason, _name(reason, pod, key), metadata.namespace, parts)

    def _enqueue(self, reason: SnapshotReason, name: str, namespace: str | None, parts: Callable[[], Json]) -> None:
        if self._context.settings.config.retention.snapshots_per_node:
            metadata = {"name": name, "namespace": namespace, "labels": self._context.labels | {_REASON_LABEL: reason}}
            self._waiting[reason].append(lambda: SNAPSHOT.document(metadata) | parts())

    def step(self) -> None:
        self._attempt(
            self._keep_vanished, *(partial(self._write_waiting, r) for r in SnapshotReason), self._remove_expired
        )

    def write_kills(self) -> None:
        """Ahead of all that is less urgent."""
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

    def _keep_vanished(self) -> None:
        """One that went with its namespace moves to podthaw's. One that a user deleted stays deleted."""
        client = self._context.client
        while self._vanished:
            kept = self._vanished[0]
            namespace = client.get(NAMESPACES, kept.namespace)
            if kept.whole and (namespace is None or "deletionTimestamp" in namespace["metadata"]):
                self._enqueue(SnapshotReason.OOM_KILL, kept.name, client.home, partial(msgspec.json.decode, kept.whole))
            self._vanished.popleft()

    def _room_for(self, reason: SnapshotReason) -> float:
        """Where pods come and go all the time, each snapshot would push out one that nobody has had time to read."""
        if reason not in _ROUTINE:
            return float("inf")
        since = self._context.client.now() - _LEAST_LIFE_SECONDS
        young = sum(kept.reason == reason and kept.created > since for kept in self.cache.values())
        return self._context.settings.config.retention.snapshots_per_node - young

    def _write_waiting(self, reason: SnapshotReason) -> None:
        waiting, urgent = self._waiting[reason], reason is SnapshotReason.OOM_KILL
        room, owner = self._room_for(reason), cache(self._context.node_owner)
        while (waiting or reason in self._in_hand) and room > 0 and self._context.may_write(urgent):
            if reason not in self._in_hand:
                work_out = waiting.popleft()
                self._in_hand[reason] = work_out()
            self._write(self._in_hand[reason], owner())
            del self._in_hand[reason]
            room -= 1

    def _remove_expired(self) -> None:
        retention, now = self._context.settings.config.retention, self._context.client.now_for_expiry()
        counts: Counter[str] = Counter()
        for kept in _in_order_of_worth(self.cache.values()):
            counts[kept.reason] += 1
            expired = (
                counts[kept.reason] > retention.snapshots_per_node or now - kept.created > retention.snapshot_seconds
            )
            if expired and self._context.may_write():
                self._expired.add(kept.uid)
                self._context.client.delete(SNAPSHOT, kept.name, kept.namespace, kept.uid)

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


# MERGED: Gives each OOM kill one snapshot and one Event.

_KILLS_MOST_WAITING = 50


class _Event(NamedTuple):
    pod: Pod
    key: str
    message: str


class KillPublisher:
    def __init__(self, context: Context, pods: LocalPods, snapshots: Snapshots) -> None:
        self._context, self._pods, self._snapshots = context, pods, snapshots
        self._events: deque[_Event] = deque(maxlen=_KILLS_MOST_WAITING)

    def step(self) -> None:
        context, killed = self._context, self._context.sampler.kills.killed
        while killed:
            self._take(killed.popleft())
        self._snapshots.write_kills()
        while self._events and context.may_write(urgent=True):
            pod, key, message = self._events[0]
            subject = POD.reference(pod.metadata.name, pod.metadata.uid) | {"namespace": pod.metadata.namespace}
            post_event(context.client, subject, key, OOM_KILLED, message, host=context.node)
            self._events.popleft()

    def _take(self, killed: Killed) -> None:
        context, history = self._context, killed.history
        pod = self._pods.by_cgroup.get(killed.uid) or self._pods.last_known(killed.uid)
        if pod is None or not context.in_scope(pod) or self._snapshots.has_kill(pod, killed.kill.key):
            return
        oom = oom_of(killed.kill, Naming(pod, context.boot_time))
        status = context.usage(history.at_its_fullest(), pod) if history else UsageStatus(oom.at)
        status.memory = status.memory or Memory()
        status.memory.oom_kills = (history and history.oom_kills) or killed.kill.counted
        self._snapshots.take_kill(pod, killed.kill.key, at_the_kill(status, oom))
        self._events.append(_Event(pod, killed.kill.key, in_words(oom)))
