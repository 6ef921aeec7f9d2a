"""Keeps a pod's process table from just before something happened to it, as a PodSnapshot."""

import logging
import threading
import time
from collections import deque
from typing import NamedTuple

from podthaw.api.kinds import SNAPSHOT
from podthaw.api.pods import Pod
from podthaw.api.record import GROUP, Json, digest, fit_name, parse_time
from podthaw.api.usage import SnapshotReason, SnapshotSpec
from podthaw.kube.client import ApiError
from podthaw.kube.watch_cache import WatchCache
from podthaw.rules.usage.budget import Retry
from podthaw.rules.usage.history import PodHistory
from podthaw.rules.usage.status import capped, only_busy_threads
from podthaw_sidecar.context import Context
from podthaw_sidecar.sampling.sampler import clock

log = logging.getLogger(__name__)

_REASON_LABEL = f"{GROUP}/reason"
_PROCESSES, _THREADS = 20, 10
_MOST_WAITING = 20  # of each reason
_SAME_KILL_SECONDS = 10  # the cgroup's counter and the runtime both report one OOM kill


class _Kept(NamedTuple):
    created: float
    reason: str
    name: str
    namespace: str
    uid: str


def _kept(document: Json) -> _Kept:
    metadata = document["metadata"]
    reason = metadata["labels"].get(_REASON_LABEL, "")
    return _Kept(
        parse_time(metadata["creationTimestamp"]), reason, metadata["name"], metadata["namespace"], metadata["uid"]
    )


def _moment_before(reason: SnapshotReason, history: PodHistory) -> PodHistory:
    if reason is not SnapshotReason.OOM_KILL or not history.tables:
        return history
    # The kill is noticed some seconds late. Just before it, the processes were at their largest.
    fullest = max(reversed(history.tables), key=lambda t: sum(p.stat.rss_bytes for p in t.processes.values()))
    return history.until(fullest.at)


class Snapshots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiting: dict[SnapshotReason, deque[Json]] = {r: deque(maxlen=_MOST_WAITING) for r in SnapshotReason}
        # Until it is written, one is kept out of the queue, from which a newer one could push it.
        self._in_hand: dict[SnapshotReason, Json] = {}
        self._last_kills: dict[str, float] = {}
        self._retry = Retry()
        self._kills_lock = threading.Lock()
        self.cache = WatchCache(context.client, SNAPSHOT, _kept, metadata_only=True, labelSelector=context.selector)

    def take(self, reason: SnapshotReason, pod: Pod, history: PodHistory) -> None:
        """From any thread."""
        context, metadata, now = self._context, pod.metadata, clock()
        if not context.settings.config.retention.snapshots_per_node or not context.in_scope(pod):
            return
        if reason is SnapshotReason.OOM_KILL and not self._is_a_new_kill(metadata.uid, now):
            return
        status = capped(only_busy_threads(context.usage(_moment_before(reason, history), pod)), _PROCESSES, _THREADS)
        name = fit_name(metadata.name, f"{reason.lower()}-{digest(f'{metadata.uid}{now}')[:5]}")
        labels = context.labels | {_REASON_LABEL: reason}
        spec = SnapshotSpec(metadata.namespace or "", metadata.name, metadata.uid, context.node, reason)
        self._waiting[reason].append(
            SNAPSHOT.document(
                {"name": name, "namespace": metadata.namespace, "labels": labels}, spec=spec, status=status
            )
        )

    def _is_a_new_kill(self, uid: str, now: float) -> bool:
        with self._kills_lock:
            self._last_kills = {key: at for key, at in self._last_kills.items() if now - at < _SAME_KILL_SECONDS}
            return self._last_kills.setdefault(uid, now) == now

    def step(self) -> None:
        """A failure here must not hold up the PodUsages, nor spend their budget."""
        if time.monotonic() < self._retry.at:
            return
        try:
            self._write_waiting()
            self._remove_expired()
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.info("Cannot tend the snapshots now: %s", error)
            self._retry.refused(time.monotonic())
        else:
            self._retry.accepted()

    def _write_waiting(self) -> None:
        for reason, waiting in self._waiting.items():
            while (waiting or reason in self._in_hand) and self._context.may_write(
                urgent=reason is SnapshotReason.OOM_KILL
            ):
                if reason not in self._in_hand:
                    self._in_hand[reason] = waiting.popleft()
                self._write(self._in_hand[reason])
                del self._in_hand[reason]

    def _remove_expired(self) -> None:
        retention, now = self._context.settings.config.retention, self._context.client.now()
        counts: dict[str, int] = {}
        for kept in sorted(self.cache.values(), reverse=True):
            counts[kept.reason] = newer = counts.get(kept.reason, 0) + 1
            expired = newer > retention.snapshots_per_node or now - kept.created > retention.snapshot_seconds
            if expired and self._context.may_write():
                self._context.client.delete(SNAPSHOT, kept.name, kept.namespace, kept.uid)

    def _write(self, document: Json) -> None:
        metadata = document["metadata"] | {"ownerReferences": [self._context.node_owner()]}
        home = self._context.client.home
        for namespace in (metadata["namespace"], home):  # nothing can be created in a terminating namespace
            try:
                self._context.client.create(SNAPSHOT, document | {"metadata": metadata | {"namespace": namespace}})
                return
            except ApiError as error:
                if not (error.about_one_object if namespace == home else error.may_be_about_one_object):
                    raise
                log.info("Cannot keep the snapshot %s in %s: %s", metadata["name"], namespace, error)
