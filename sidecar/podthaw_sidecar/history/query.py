"""Reads the store for a HistoryRequest. Each part of the span comes from the finest table that still has it."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from podthaw.history.model import WHOLE, Distributions, HistoryMark, HistoryStep, NodeHistory, PodPast, PodRun
from podthaw.history.runs import belongs_to, without_repeated_kills
from podthaw.history.steps import Downsampler, add_distributions, step_length_for, steps_of, steps_within
from podthaw_sidecar.history.retention import HOUR, MINUTE, SET_BACK_FROM, HourRow, count_seconds, pending_batches
from podthaw_sidecar.history.store import Store

# These bound the sidecar's memory.
_MAX_STEPS = 40_000  # steps are made longer to stay within it
_MAX_RUNS = 10_000
_MAX_MARKS = 200  # of each type, for each pod
_MAX_SPANS = 1000

Spans = list[tuple[int, int]]


class HistoryQuery(NamedTuple):
    since: int
    until: int
    namespace: str | None  # None for all
    points: int = 1
    pod_name: str | None = None
    workload: str | None = None
    percentiles: bool = False
    services: bool = False
    step_seconds: int | None = None

    def step_length(self, seconds: int, max_points: int) -> int:
        if self.step_seconds and seconds <= self.step_seconds * max_points:
            return self.step_seconds
        return step_length_for(seconds, min(self.points, max_points))

    def matches(self, run: PodRun) -> bool:
        if run.namespace is None:
            return self.services
        return (
            self.namespace in (None, run.namespace)
            and self.pod_name in (None, run.name)
            and (self.workload is None or belongs_to(run, self.workload))
        )


class _Match(NamedTuple):
    """A pod that the query is about, and its answer so far."""

    id: int
    at: int
    until: int
    past: PodPast
    downsampler: Downsampler


def _matching_runs(store: Store, query: HistoryQuery, lost: Spans) -> tuple[list[_Match], bool]:
    """The matching pods, the newest first, and whether some were left out."""
    pending = pending_batches(store)
    # A running pod's `until` moves only when it is downsampled, so any pod seen since this time may still run.
    current = min((at for _, at in pending), default=store.scalar("SELECT max(until) FROM seconds")) - 2 * MINUTE
    rows = store.db.execute(
        "SELECT id, at, until, data FROM runs WHERE until >= ?1 AND at < ?2 AND (namespace IS NULL OR "
        "(?3 IS NULL OR namespace = ?3) AND (?4 IS NULL OR name = ?4)) ORDER BY until DESC",
        (min(query.since, current), query.until, query.namespace, query.pod_name),
    )
    chosen: list[tuple[int, int, int, PodRun]] = []
    for run_id, at, until, data in rows:
        if (run := store.unpack(data, PodRun, compressed=False)) is None:
            lost.append((at, query.until if until >= current else until))
        elif query.matches(run):
            chosen.append((run_id, at, until, run))
            if len(chosen) > _MAX_RUNS:
                break
    rows.close()
    max_points = _MAX_STEPS // max(1, sum(max(2, len(run.sizes)) for *_, run in chosen))
    found = []
    for run_id, at, until, run in chosen[:_MAX_RUNS]:
        end = query.until if until >= current and not run.ending else min(query.until, until)
        length = query.step_length(end - max(query.since, at), max_points)
        found.append(_Match(run_id, at, until, PodPast(run), Downsampler(length)))
    return found, len(chosen) > _MAX_RUNS


def _rows(
    store: Store, table: str, by_id: dict[int, _Match], since: int, until: int
) -> Iterator[tuple[_Match, int, bytes]]:
    if since >= until:
        return
    statement = (
        f"SELECT run, hour, data FROM {table} WHERE hour > ? AND hour < ? AND +run IN (SELECT value FROM json_each(?))"
    )
    for run_id, hour, data in store.db.execute(statement, (since - HOUR, until, json.dumps(list(by_id)))):
        yield by_id[run_id], hour, data


def _needed_until(store: Store, query: HistoryQuery, finer: str) -> int:
    """The time after which the finer table has everything."""
    return min(query.until, max(store.edge(finer), store.edge(SET_BACK_FROM)))


def _add_hours(store: Store, query: HistoryQuery, by_id: dict[int, _Match], lost: Spans) -> None:
    since = max(query.since, store.edge("hours"))
    steps_until = _needed_until(store, query, "minutes")
    statement = "SELECT DISTINCT hour FROM minutes WHERE hour >= ? AND hour < ?"
    in_minutes = {hour for (hour,) in store.db.execute(statement, (store.edge("minutes"), steps_until))}
    for found, at, data in _rows(store, "hours", by_id, since, query.until if query.percentiles else steps_until):
        if (hour := store.unpack(data, HourRow)) is None:
            lost.append((at, at + HOUR))
            continue
        for key, step in hour.steps.items():
            if step.until > since and step.at < steps_until and at not in in_minutes:
                found.downsampler.add(key, step)
        if query.percentiles:
            for key, distribution in hour.distributions.items():
                add_distributions(found.past.distributions.setdefault(key, Distributions()), distribution)


def _add_minutes(store: Store, query: HistoryQuery, by_id: dict[int, _Match], lost: Spans) -> None:
    since, until = max(query.since, store.edge("minutes")), _needed_until(store, query, "seconds")
    statement = "SELECT max(at, ?1), until FROM seconds WHERE until > max(at, ?1) AND id IN thinned"
    in_seconds = {
        minute
        for at, end in store.db.execute(statement, (store.edge("seconds"),))
        for minute in range(at // MINUTE, (end - 1) // MINUTE + 1)
    }
    for found, hour, data in _rows(store, "minutes", by_id, since, until):
        if (series := store.unpack(data, dict[str, list[HistoryStep]])) is None:
            lost.append((hour, hour + HOUR))
            continue
        for key, steps in series.items():
            for step in steps_within(steps, since, until):
                if step.at // MINUTE not in in_seconds:
                    found.downsampler.add(key, step)


def _add_seconds(store: Store, query: HistoryQuery, by_uid: dict[str, _Match], lost: Spans) -> None:
    edge = store.edge("seconds")
    pending = dict(pending_batches(store))
    statement = "SELECT id, at, until, data FROM seconds WHERE until > ? AND at < ?"
    for batch_id, at, until, data in store.db.execute(statement, (query.since, query.until)):
        # A batch that is not yet downsampled is in no other table, so it counts even before the edge.
        since = query.since if batch_id in pending else max(query.since, edge, at)
        with store.tracking_damage(lost, at, until):
            for uid, seconds in store.pods_in(data, by_uid):
                found = by_uid[uid]
                run = found.past.run
                for key, step in steps_of(seconds, found.downsampler.length, since, query.until):
                    found.downsampler.add(run.container_names.get(key, key), step)
                if query.percentiles and batch_id in pending:
                    count_seconds(found.past.distributions, run, seconds)


def _marks(store: Store, query: HistoryQuery, run_id: int, lost: Spans) -> list[HistoryMark]:
    """Keeps the newest marks of each type, so that a crash loop's restarts push out no OOM kill."""
    by_type: dict[str, list[HistoryMark]] = {}
    statement = "SELECT until, data FROM marks WHERE run = ? AND until >= ? ORDER BY until DESC"
    for until, data in store.db.execute(statement, (run_id, query.since)):
        if (mark := store.unpack(data, HistoryMark, compressed=False)) is None:
            lost.append((until - MINUTE, until + MINUTE))
        elif mark.at <= query.until:
            mark.until = max(mark.at, until)
            if len(same_type := by_type.setdefault(mark.type, [])) < _MAX_MARKS:
                same_type.append(mark)
    marks = sorted((mark for same_type in by_type.values() for mark in same_type), key=lambda mark: mark.at)
    return without_repeated_kills(marks)


def read_history(store: Store, query: HistoryQuery, node: str) -> NodeHistory:
    lost: Spans = store.db.execute("SELECT at, until FROM lost").fetchall()
    runs, truncated = _matching_runs(store, query, lost)
    by_id = {found.id: found for found in runs}
    report = NodeHistory(node, truncated=truncated)
    if runs:
        _add_hours(store, query, by_id, lost)
        _add_minutes(store, query, by_id, lost)
        _add_seconds(store, query, {found.past.run.uid: found for found in runs}, lost)
    for found in runs:
        past = found.past
        past.steps = found.downsampler.steps()
        past.marks = _marks(store, query, found.id, lost)
        if past.run.namespace:
            # Drop the sandbox, which is recorded like a container until its runtime has started it.
            named = {WHOLE, *past.run.container_names.values()}
            past.steps = {key: steps for key, steps in past.steps.items() if key in named}
        # A pod with no steps is included only if it was never sampled at all. Any other ran at another time.
        if past.steps or past.marks or (not past.run.sizes and found.until >= query.since):
            report.pasts.append(past)
    statement = "SELECT max(at, ?1), until FROM spans WHERE until >= ?1 ORDER BY at"
    report.recorded = store.db.execute(statement, (store.edge("hours"),)).fetchall()[-_MAX_SPANS:]
    report.lost = sorted({(at, until) for at, until in lost if until > query.since and at < query.until})
    return report
