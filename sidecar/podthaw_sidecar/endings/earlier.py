"""Tells which of the endings that a new sidecar finds in its pods' statuses an earlier sidecar has dealt with.

The node's history knows best: it has a mark for each bad ending, and the spans in which the node was watched. Without it
there are the cluster's records, which name only their latest runs.
"""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from podthaw.api.ending import Ending, Occurrence
from podthaw.api.kinds import SNAPSHOT
from podthaw.api.record import unix_seconds
from podthaw.api.usage import PodSnapshot
from podthaw.history.endings import ENDED, MANY_WORKLOADS, folded_workload, may_count
from podthaw.history.model import ENDED_MARK
from podthaw.history.runs import run_key
from podthaw.kube.client import ApiError
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings.runs import Run
from podthaw_sidecar.history.recorder import BATCH_SECONDS
from podthaw_sidecar.history.store import Store
from podthaw_sidecar.history.writer import HistoryUnavailable, HistoryWriter

log = logging.getLogger(__name__)

_STORE_SECONDS = 5
_JUDGED_WITHIN_SECONDS = 60  # of a container's end, with the kubelet's delay and the wait for Events


class _Past(NamedTuple):
    marked: set[str]  # the keys of the runs that ended badly
    watched: list[tuple[int, int]]


def _read_past(store: Store, pod_uids: Collection[str]) -> _Past:
    runs = "SELECT id FROM runs WHERE uid IN (SELECT value FROM json_each(?))"
    keys = store.db.execute(
        f"SELECT key FROM marks WHERE type = ? AND run IN ({runs})", (ENDED_MARK, json.dumps(list(pod_uids)))
    )
    return _Past({key for (key,) in keys}, store.db.execute("SELECT at, until FROM spans").fetchall())


def _finished_at(run: Run) -> float | None:
    return unix_seconds(run.terminated.finished_at) if run.terminated else None


class EarlierReports:
    """For one batch of runs. It reads the store once, and each namespace's records at most once."""

    def __init__(self, context: SidecarContext, writer: HistoryWriter | None, runs: Collection[Run]) -> None:
        self._context = context
        self._past = _Past(set(), [])
        self._records: dict[str | None, list[tuple[str | None, Ending]]] = {}  # by namespace, with their workloads
        if writer and runs and context.settings.config.history.max_mebibytes:
            uids = {run.pod.metadata.uid for run in runs}
            with suppress(HistoryUnavailable):
                self._past = writer.ask(lambda store: _read_past(store, uids), _STORE_SECONDS)

    def is_marked(self, run: Run) -> bool:
        return run_key(run.id) in self._past.marked

    def is_recorded(self, run: Run, occurrence: Occurrence) -> bool:
        """Whether a record counts it, under any cause."""
        namespace, own = run.pod.metadata.namespace, folded_workload(run.pod)
        if namespace not in self._records:
            self._records[namespace] = self._list_records(namespace)
        return any(
            may_count(ending, occurrence)
            for workload, ending in self._records[namespace]
            if workload == MANY_WORKLOADS or (workload, ending.container) == (own, run.container)
        )

    def _list_records(self, namespace: str | None) -> list[tuple[str | None, Ending]]:
        try:
            found = self._context.client.records(SNAPSHOT, PodSnapshot, namespace, labelSelector=ENDED)
            return [(one.spec.workload, one.status.ending) for one in found if one.status.ending]
        except ApiError as error:
            log.info("Cannot read the endings of %s: %s", namespace, error)
            return []

    def _history_time(self, run: Run) -> float | None:
        finished_at = _finished_at(run)
        return finished_at and finished_at + self._context.clock_skew

    def is_past(self, run: Run) -> bool:
        """An earlier sidecar saw it end, and knew more than this one can. Or it is so old that its record would expire."""
        if (at := self._history_time(run)) is None:
            return False
        if self._context.client.now() - at > self._context.settings.config.retention.ending_seconds:
            return True
        return any(since <= at <= until - _JUDGED_WITHIN_SECONDS for since, until in self._past.watched)

    def was_missed(self, run: Run) -> bool:
        """True if the history shows that no sidecar ran when it ended. Otherwise only the cluster's records can tell."""
        at, watched = self._history_time(run), self._past.watched
        if at is None or not any(until < at for _, until in watched):
            return False
        return not any(since <= at <= until + 2 * BATCH_SECONDS for since, until in watched)
