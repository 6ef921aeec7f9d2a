"""Adds the sidecars' parts to the records of endings, expires the records, and holds the cluster's cap.

`podthaw.history.endings` has the scheme. A part is counted exactly once, wherever the operator dies: the write that adds
its count also adds its ID to the record, and that ID stays until the part has been deleted.

A record that a sidecar has just created carries its node's label. Taking that label off adopts the record, and lets the
sidecar create another. Only metadata is watched, and the sidecars have paid for each write out of their budgets.
"""

import heapq
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from podthaw.api.kinds import SNAPSHOT
from podthaw.api.record import GROUP, NODE_LABEL, Identity, Json, format_time, from_json, parse_time
from podthaw.api.usage import PodSnapshot
from podthaw.history import endings
from podthaw.kube.client import ApiError
from podthaw.kube.watch import Loop, WatchCache
from podthaw.usage.budget import ENDING_SHARE, WriteBackoff, WriteBudget
from podthaw_operator.context import OperatorContext

log = logging.getLogger(__name__)

# When the API server received the record's latest part. The time of the ending itself is by a node's clock.
_RENEWED_ANNOTATION = f"{GROUP}/renewed"
_STEP_SECONDS = 2
_MAX_PARTS_AT_ONCE = endings.MAX_PARTS // 2
_MAX_DEBT = 20  # writes, so that a small budget does not keep a few endings waiting


class Stored(NamedTuple):
    """What the watch caches of a record or a part."""

    namespace: str
    name: str
    uid: str
    key: str
    part: str | None  # its ID, if it is a part
    renewed_at: float
    is_adopted: bool


def _renewed_at(metadata: Json) -> float:
    try:
        return parse_time(metadata["annotations"][_RENEWED_ANNOTATION])
    except (KeyError, ValueError):
        return parse_time(metadata["creationTimestamp"])


def _stored(document: Json) -> Stored | None:
    metadata = document["metadata"]
    if "deletionTimestamp" in metadata:
        return None  # someone's finalizer holds it
    labels, namespace = metadata["labels"], metadata["namespace"]
    return Stored(
        namespace,
        metadata["name"],
        metadata["uid"],
        labels.get(endings.KEY_LABEL, ""),
        labels.get(endings.PART_LABEL),
        _renewed_at(metadata),
        is_adopted=NODE_LABEL not in labels,
    )


def over_the_cap(records: list[Stored], cap: int) -> list[Stored]:
    """The records to delete. Each is the oldest of whichever namespace then has the most.

    Those of deleted namespaces are in podthaw's and count together, or a CI's throwaway ones would push out all others.
    """
    if len(records) <= cap:
        return []
    by_namespace: defaultdict[str, list[Stored]] = defaultdict(list)
    for record in sorted(records, key=lambda record: (-record.renewed_at, record.uid)):
        by_namespace[record.namespace].append(record)
    ranked = [(rank, -record.renewed_at, record) for own in by_namespace.values() for rank, record in enumerate(own)]
    return [record for _, _, record in heapq.nlargest(len(records) - cap, ranked)]


class EndingRecords:
    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._client = client = context.client
        self._budget = WriteBudget(0, time.monotonic(), 1)
        self._retries: dict[tuple[str, str], WriteBackoff] = {}  # by namespace, and key or name
        self.loop = Loop("Folding endings", self.step, _STEP_SECONDS)
        self.cache = WatchCache(client, SNAPSHOT, _stored, metadata_only=True, labelSelector=endings.ENDED)

    def step(self) -> None:
        if not (self._context.leading and self.cache.current):
            return
        self._budget.per_second = ENDING_SHARE * self._context.config.publishing.writes_per_second
        work = self._work()
        self._retries = {about: retry for about, retry in self._retries.items() if about in work}
        for about, act in work.items():
            if not (self._context.leading and self._budget.allows(time.monotonic(), True, _MAX_DEBT)):
                return
            self._attempt(about, act)

    def _work(self) -> dict[tuple[str, str], Callable[[], None]]:
        """Deletions come first, so that no sidecar gets room for more while the cap is exceeded. Then the oldest."""
        retention = self._context.config.retention
        cutoff = self._client.now_for_expiry() - retention.ending_seconds
        doomed: list[Stored] = []
        records: list[Stored] = []
        parts: defaultdict[tuple[str, str], list[Stored]] = defaultdict(list)
        cached = sorted(self.cache.values(), key=lambda stored: stored.renewed_at)
        for part in (stored for stored in cached if stored.part):
            if part.renewed_at < cutoff or not retention.endings_per_cluster:
                doomed.append(part)
            else:
                parts[part.namespace, part.key].append(part)
        for record in (stored for stored in cached if not stored.part):
            if own := parts.get((record.namespace, record.key)):
                records.append(record._replace(renewed_at=max(record.renewed_at, own[-1].renewed_at)))
            elif record.renewed_at < cutoff:
                doomed.append(record)
            else:
                records.append(record)
        doomed += over_the_cap(records, retention.endings_per_cluster)

        work: dict[tuple[str, str], Callable[[], None]] = {
            (stored.namespace, stored.name): partial(self._delete, stored) for stored in doomed
        }
        waiting = [(own[0].renewed_at, about, partial(self._fold, own)) for about, own in parts.items()]
        for record in records:
            about = record.namespace, record.name
            if not record.is_adopted and about not in work and (record.namespace, record.key) not in parts:
                waiting.append((record.renewed_at, about, partial(self._adopt, record)))
        return work | {about: act for _, about, act in sorted(waiting, key=lambda one: one[0])}

    def _attempt(self, about: tuple[str, str], act: Callable[[], None]) -> None:
        """A refusal in one namespace must not hold up the others, nor spend their budget."""
        if about in self._retries and time.monotonic() < self._retries[about].at:
            return
        try:
            act()
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            if error.status not in (404, 409):  # those are races, which the next step sees through
                log.warning("Cannot tend the ending %s/%s: %s", *about, error)
                self._retries.setdefault(about, WriteBackoff()).refused(time.monotonic())

    def _spend(self) -> None:
        self._budget.spend(time.monotonic())

    def _delete(self, stored: Stored) -> None:
        self._spend()
        self._client.delete(SNAPSHOT, stored.name, stored.namespace, stored.uid)

    def _adopt(self, record: Stored) -> None:
        self._spend()
        patch = {"metadata": {"uid": record.uid, "labels": {NODE_LABEL: None}}}
        self._client.merge(SNAPSHOT, record.name, record.namespace, patch)

    def _ending_in(self, document: Json, key: str) -> PodSnapshot | None:
        """None if it is not what its label says, or tells of another namespace."""
        snapshot = from_json(document, PodSnapshot)
        ending = snapshot.status.ending
        is_sound = ending and endings.key_of(snapshot.spec, ending) == key and snapshot.spec.parts
        return snapshot if is_sound and endings.is_genuine(snapshot, self._client.home) else None

    def _fold(self, parts: list[Stored]) -> None:
        """The record is read before its parts. If another operator folds one in between, the write here conflicts."""
        namespace, key = parts[0].namespace, parts[0].key
        name = parts[0].name.removesuffix(f"-{parts[0].part}")
        document = self._client.get(SNAPSHOT, name, namespace)
        record = self._ending_in(document, key) if document else None

        counted = [part for part in parts if record and part.part in record.spec.parts]
        if counted:  # these must be gone before more IDs can push theirs out of the record
            for part in counted:
                self._delete(part)
            return

        batch = [part for part in parts if part.name == f"{name}-{part.part}"][:_MAX_PARTS_AT_ONCE] or parts[:1]
        added = []
        for part in batch:
            found = self._client.get(SNAPSHOT, part.name, namespace)
            snapshot = self._ending_in(found, key) if found else None
            if (
                snapshot
                and snapshot.status.ending
                and endings.record_name(snapshot.spec, snapshot.status.ending) == name
            ):
                record = endings.add(record, snapshot) if record else snapshot
                added.append(part)
        if record and added:
            renewed_at = max(part.renewed_at for part in added)
            if document:
                renewed_at = max(renewed_at, _renewed_at(document["metadata"]))
            self._write(Identity(name, namespace=namespace), record, renewed_at, document)
        for part in batch:
            self._delete(part)

    def _write(self, identity: Identity, record: PodSnapshot, renewed_at: float, old: Json | None) -> None:
        assert record.status.ending is not None
        record.spec.parts = record.spec.parts[-endings.MAX_PARTS :]
        metadata: Json = dict(old["metadata"]) if old else {"name": identity.name, "namespace": identity.namespace}
        metadata["labels"] = metadata.get("labels", {}) | endings.record_labels(record.spec, record.status.ending)
        metadata["labels"].pop(NODE_LABEL, None)
        metadata["annotations"] = metadata.get("annotations", {}) | {_RENEWED_ANNOTATION: format_time(renewed_at)}
        metadata["managedFields"] = [{}]  # clears them: they take as much room as the record
        document = SNAPSHOT.document(metadata, spec=record.spec, status=record.status)
        self._spend()
        if old:
            self._client.replace(SNAPSHOT, document)
        elif self._client.create(SNAPSHOT, document) is None:
            raise ApiError(409, "a sidecar has just created the record")
