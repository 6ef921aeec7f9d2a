"""Keeps the record of which nodes had pods of which namespace, so that a node which is gone is still missed.

The watch of all pods gives metadata alone, which lacks the node. So whole pods are watched only while they are Pending,
as each is when it is bound to its node. Pods that were past that when the operator began are listed node by node.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.kinds import CONFIG_MAP, DEPLOYMENT, OPERATOR_NAME, POD
from podthaw.api.record import Json, parse_time
from podthaw.history.codec import UnreadableHistory
from podthaw.history.coverage import (
    PLACEMENT_RETENTION_SECONDS,
    Placement,
    Placements,
    decode_placements,
    encode_placements,
)
from podthaw.kube.watch import Loop, WatchCache
from podthaw_operator.context import OperatorContext

log = logging.getLogger(__name__)

_CONFIG_MAP_NAME = "podthaw-placements"
_KEY = "placements"
_STEP_SECONDS = 30
_HEARTBEAT_SECONDS = 300  # the next operator takes the time since the last write for an outage
_RELIST_SECONDS = 3600
_LAG_SECONDS = 120  # how far one watch or list can be behind another
_MAX_OUTAGES = 100


class _BoundPod(NamedTuple):
    node: str
    namespace: str
    created_at: int


def _bound_pod(node: str, metadata: Json) -> _BoundPod:
    return _BoundPod(
        sys.intern(node), sys.intern(metadata["namespace"]), int(parse_time(metadata["creationTimestamp"]))
    )


class PlacementLog:
    def __init__(self, context: OperatorContext, on_loaded: Callable[[], None]) -> None:
        self._context = context
        self._on_loaded = on_loaded
        self._lock = threading.Lock()  # guards the dictionaries, and is never held across a request
        self._existing: dict[str, _BoundPod] = {}  # by UID
        self._deleted: dict[tuple[str, str], tuple[int, int]] = {}  # by node and namespace: first created, last deleted
        self._just_deleted: dict[str, int] = {}  # by UID, for a pod whose deletion is seen before its node is
        self._deleted_nodes: dict[str, int] = {}
        self._loaded: Placements | None = None
        self._saved: Placements | None = None
        self._relist_at = 0.0
        self.loop = Loop("Recording where pods run", self._step, _STEP_SECONDS)
        self.cache: WatchCache[None] = WatchCache(
            context.client, POD, self._pending, fieldSelector="status.phase=Pending,spec.nodeName!="
        )

    def _now(self) -> int:
        return int(self._context.client.now())

    def _pending(self, document: Json) -> None:
        self._add(document["spec"]["nodeName"], document["metadata"])

    def _add(self, node: str, metadata: Json) -> None:
        uid = metadata["uid"]
        pod = _bound_pod(node, metadata)
        with self._lock:
            if uid in self._just_deleted:
                self._note_deleted(*pod, self._just_deleted[uid])
            else:
                self._existing[uid] = pod

    def _note_deleted(self, node: str, namespace: str, at: int, until: int) -> None:
        first, last = self._deleted.get((node, namespace), (at, until))
        self._deleted[node, namespace] = min(first, at), max(last, until)

    def pod_deleted(self, uid: str) -> None:
        now = self._now()
        with self._lock:
            self._just_deleted[uid] = now
            if pod := self._existing.pop(uid, None):
                self._note_deleted(*pod, now)

    def relist_soon(self) -> None:
        """List all pods again at the next step. Called after a watch has missed events."""
        self._relist_at = 0
        self.loop.wake()

    def _relist(self) -> None:
        context = self._context
        began = self._now()
        with self._lock:
            missing = {uid for uid, pod in self._existing.items() if pod.created_at < began - _LAG_SECONDS}
        for node in context.nodes.values():
            # From the API server's cache, which has an index of pods by node. etcd has none.
            query = {"fieldSelector": f"spec.nodeName={node.name}", "resourceVersion": "0", "limit": None}
            for document in context.client.items(POD, None, True, **query):
                missing.discard(document["metadata"]["uid"])
                self._add(node.name, document["metadata"])
        for uid in missing:
            self.pod_deleted(uid)

    def _load(self) -> Placements:
        client = self._context.client
        now = self._now()
        document = client.get(CONFIG_MAP, _CONFIG_MAP_NAME, client.home)
        if document is None:
            return Placements(now)
        try:
            stored = decode_placements(document.get("data", {}).get(_KEY, ""))
        except UnreadableHistory as error:
            log.warning("The ConfigMap %s cannot be read, and is begun anew: %s", _CONFIG_MAP_NAME, error)
            created_at = int(parse_time(document["metadata"]["creationTimestamp"]))
            stored = Placements(created_at, saved_at=created_at)
        with self._lock:
            present = {(pod.node, pod.namespace) for pod in self._existing.values()}
            for item in stored.items:
                if item.until is not None or (item.node, item.namespace) not in present:
                    self._note_deleted(item.node, item.namespace, item.at, min(item.until or now, now))
            self._deleted_nodes |= stored.deleted_nodes
        outages = [outage for outage in stored.outages if outage[1] > now - PLACEMENT_RETENTION_SECONDS] + [
            (stored.saved_at, now)
        ]
        if len(outages) > _MAX_OUTAGES:  # merge the two oldest
            outages[:2] = [(min(outages[0][0], outages[1][0]), max(outages[0][1], outages[1][1]))]
        return Placements(stored.began_at, outages=outages)

    def current(self) -> Placements | None:
        """The record as of now. None until this operator leads, and has read what the last one left."""
        loaded = self._loaded
        now = self._now()
        if loaded is None:
            return None
        nodes = {node.name for node in self._context.nodes.values()}
        with self._lock:
            oldest: dict[tuple[str, str], int] = {}
            for node, namespace, created_at in self._existing.values():
                oldest[node, namespace] = min(created_at, oldest.get((node, namespace), created_at))
            items = [Placement(*key, at) for key, at in sorted(oldest.items())]
            items += [Placement(*key, *span) for key, span in sorted(self._deleted.items())]
            gone = sorted({item.node for item in items} - nodes)
            self._deleted_nodes = {node: self._deleted_nodes.get(node, now) for node in gone}
            return replace(loaded, items=items, deleted_nodes=self._deleted_nodes, saved_at=now)

    def _forget_old(self) -> None:
        now = self._now()
        with self._lock:
            self._just_deleted = {uid: at for uid, at in self._just_deleted.items() if at > now - _LAG_SECONDS}
            self._deleted = {
                key: span for key, span in self._deleted.items() if span[1] > now - PLACEMENT_RETENTION_SECONDS
            }

    def _save(self, record: Placements) -> None:
        """Write the ConfigMap if the record has changed, or a heartbeat is due.

        End times are rounded up to the next heartbeat, so that pods which come and go do not cause a write each.
        """
        beat = record.saved_at // _HEARTBEAT_SECONDS
        rounded = [
            replace(item, until=(beat + 1) * _HEARTBEAT_SECONDS)
            if item.until and item.until // _HEARTBEAT_SECONDS == beat
            else item
            for item in record.items
        ]
        record = replace(record, items=rounded)
        saved = self._saved
        if saved and saved.saved_at // _HEARTBEAT_SECONDS == beat and replace(record, saved_at=saved.saved_at) == saved:
            return
        client = self._context.client
        operator = client.request("GET", DEPLOYMENT.path(OPERATOR_NAME, client.home))
        owner = DEPLOYMENT.reference(OPERATOR_NAME, operator["metadata"]["uid"])  # so that uninstalling removes it
        metadata = {"name": _CONFIG_MAP_NAME, "namespace": client.home, "ownerReferences": [owner]}
        document = CONFIG_MAP.document(metadata, data={_KEY: encode_placements(record)})
        if client.get(CONFIG_MAP, _CONFIG_MAP_NAME, client.home) is None:
            client.create(CONFIG_MAP, document)
        else:
            client.replace(CONFIG_MAP, document)
        self._saved = record

    def _step(self) -> None:
        self._forget_old()
        if not (self._context.leading and self.cache.listed):
            self._loaded = None
            self._saved = None
            self._relist_at = 0
            return
        if time.monotonic() >= self._relist_at:
            self._relist()
            self._relist_at = time.monotonic() + _RELIST_SECONDS
        if self._loaded is None:
            self._loaded = self._load()
            self._on_loaded()
        if record := self.current():
            self._save(record)
