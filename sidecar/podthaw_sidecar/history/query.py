"""Answers a question from the store: each part of the span from the finest table that still has it."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from podthaw.history.model import WHOLE, Mark, Past, Report, Run, Spread, Step
from podthaw.history.runs import belongs_to, without_repeated_kills
from podthaw.history.steps import Thinned, add_into, length_for, steps_of, within
from podthaw_sidecar.history.retention import HOUR, MINUTE, SET_BACK_FROM, Hour, count_seconds, unthinned
from podthaw_sidecar.history.store import Store

# These bound the sidecar's memory. Beyond the first, steps grow longer.
_MOST_STEPS, _MOST_RUNS, _MOST_MARKS = 40_000, 10_000, 200

Spans = list[tuple[int, int]]


class Question(NamedTuple):
    since: int
    until: int
    namespace: str | None  # None for all
    points: int = 1
    pod_name: str | None = None
    workload: str | None = None
    percentiles: bool = False
    services: bool = False
    step_seconds: int | None = None

    def step_length(self, seconds: int, most_points: int) -> int:
        if self.step_seconds and seconds <= self.step_seconds * most_points:
            return self.step_seconds
        return length_for(seconds, min(self.points, most_points))

    def is_about(self, run: Run) -> bool:
        if run.namespace is None:
            return self.services
        return (
            self.namespace in (None, run.namespace)
            and self.pod_name in (None, run.name)
            and (self.workload is None or belongs_to(run, self.workload))
        )


class _Found(NamedTuple):
    id: int
    at: int
    until: int
    past: Past
    thinned: Thinned


def _runs(store: Store, question: Question, lost: Spans) -> tuple[list[_Found], bool]:
    """The newest first. The end of one that still runs is brought up to date only when its seconds are thinned."""
    waiting = unthinned(store)
    current = min((at for _, at in waiting), default=store.one("SELECT max(until) FROM seconds")) - 2 * MINUTE
    rows = store.db.execute(
        "SELECT id, at, until, data FROM runs WHERE until >= ?1 AND at < ?2 AND (namespace IS NULL OR "
        "(?3 IS NULL OR namespace = ?3) AND (?4 IS NULL OR name = ?4)) ORDER BY until DESC",
        (min(question.since, current), question.until, question.namespace, question.pod_name),
    )
    chosen: list[tuple[int, int, int, Run]] = []
    for run_id, at, until, data in rows:
        if (run := store.unpack(data, Run, compressed=False)) is None:
            lost.append((at, question.until if until >= current else until))
        elif question.is_about(run):
            chosen.append((run_id, at, until, run))
            if len(chosen) > _MOST_RUNS:
                break
    rows.close()
    most_points = _MOST_STEPS // max(1, sum(max(2, len(run.sizes)) for *_, run in chosen))
    found = []
    for run_id, at, until, run in chosen[:_MOST_RUNS]:
        end = question.until if until >= current and not run.ending else min(question.until, until)
        length = question.step_length(end - max(question.since, at), most_points)
        found.append(_Found(run_id, at, until, Past(run), Thinned(length)))
    return found, len(chosen) > _MOST_RUNS


def _rows(
    store: Store, table: str, by_id: dict[int, _Found], since: int, until: int
) -> Iterator[tuple[_Found, int, bytes]]:
    if since >= until:
        return
    statement = (
        f"SELECT run, hour, data FROM {table} WHERE hour > ? AND hour < ? AND +run IN (SELECT value FROM json_each(?))"
    )
    for run_id, hour, data in store.db.execute(statement, (since - HOUR, until, json.dumps(list(by_id)))):
        yield by_id[run_id], hour, data


def _needed_until(store: Store, question: Question, finer: str) -> int:
    """The time after which the finer table has everything."""
    return min(question.until, max(store.edge(finer), store.edge(SET_BACK_FROM)))


def _add_hours(store: Store, question: Question, by_id: dict[int, _Found], lost: Spans) -> None:
    since, steps_until = max(question.since, store.edge("hours")), _needed_until(store, question, "minutes")
    statement = "SELECT DISTINCT hour FROM minutes WHERE hour >= ? AND hour < ?"
    in_minutes = {hour for (hour,) in store.db.execute(statement, (store.edge("minutes"), steps_until))}
    for found, at, data in _rows(store, "hours", by_id, since, question.until if question.percentiles else steps_until):
        if (hour := store.unpack(data, Hour)) is None:
            lost.append((at, at + HOUR))
            continue
        for key, step in hour.steps.items():
            if step.until > since and step.at < steps_until and at not in in_minutes:
                found.thinned.add(key, step)
        if question.percentiles:
            for key, spread in hour.spreads.items():
                add_into(found.past.spreads.setdefault(key, Spread()), spread)


def _add_minutes(store: Store, question: Question, by_id: dict[int, _Found], lost: Spans) -> None:
    since, until = max(question.since, store.edge("minutes")), _needed_until(store, question, "seconds")
    statement = "SELECT max(at, ?1), until FROM seconds WHERE until > max(at, ?1) AND id IN thinned"
    in_seconds = {
        minute
        for at, end in store.db.execute(statement, (store.edge("seconds"),))
        for minute in range(at // MINUTE, (end - 1) // MINUTE + 1)
    }
    for found, hour, data in _rows(store, "minutes", by_id, since, until):
        if (series := store.unpack(data, dict[str, list[Step]])) is None:
            lost.append((hour, hour + HOUR))
            continue
        for key, steps in series.items():
            for step in within(steps, since, until):
                if step.at // MINUTE not in in_seconds:
                    found.thinned.add(key, step)


def _add_seconds(store: Store, question: Question, by_uid: dict[str, _Found], lost: Spans) -> None:
    edge, waiting = store.edge("seconds"), dict(unthinned(store))
    statement = "SELECT id, at, until, data FROM seconds WHERE until > ? AND at < ?"
    for batch_id, at, until, data in store.db.execute(statement, (question.since, question.until)):
        # A batch that is not yet thinned is in no other table, so it counts even before the edge.
        since = question.since if batch_id in waiting else max(question.since, edge, at)
        with store.noting_damage(lost, at, until):
            for uid, seconds in store.pods_in(data, by_uid):
                found, run = by_uid[uid], by_uid[uid].past.run
                for key, step in steps_of(seconds, found.thinned.length, since, question.until):
                    found.thinned.add(run.container_names.get(key, key), step)
                if question.percentiles and batch_id in waiting:
                    count_seconds(found.past.spreads, run, seconds)


def _marks(store: Store, question: Question, run_id: int, lost: Spans) -> list[Mark]:
    """The newest of each type, so that a crash loop's restarts push out no OOM kill."""
    by_type: dict[str, list[Mark]] = {}
    statement = "SELECT until, data FROM marks WHERE run = ? AND until >= ? ORDER BY until DESC"
    for until, data in store.db.execute(statement, (run_id, question.since)):
        if (mark := store.unpack(data, Mark, compressed=False)) is None:
            lost.append((until - MINUTE, until + MINUTE))
        elif mark.at <= question.until:
            mark.until = max(mark.at, until)
            if len(alike := by_type.setdefault(mark.type, [])) < _MOST_MARKS:
                alike.append(mark)
    marks = sorted((mark for alike in by_type.values() for mark in alike), key=lambda mark: mark.at)
    return without_repeated_kills(marks)


def read(store: Store, question: Question, node: str) -> Report:
    lost: Spans = store.db.execute("SELECT at, until FROM lost").fetchall()
    runs, truncated = _runs(store, question, lost)
    by_id, report = {found.id: found for found in runs}, Report(node, truncated=truncated)
    if runs:
        _add_hours(store, question, by_id, lost)
        _add_minutes(store, question, by_id, lost)
        _add_seconds(store, question, {found.past.run.uid: found for found in runs}, lost)
    for found in runs:
        past = found.past
        past.steps, past.marks = found.thinned.steps(), _marks(store, question, found.id, lost)
        if past.run.namespace:  # a sandbox is not known for one until its runtime has started it
            named = {WHOLE, *past.run.container_names.values()}
            past.steps = {key: steps for key, steps in past.steps.items() if key in named}
        # One with no steps counts only if it was never sampled at all: others merely ran at another time.
        if past.steps or past.marks or (not past.run.sizes and found.until >= question.since):
            report.pasts.append(past)
    statement = "SELECT max(at, ?1), until FROM spans WHERE until >= ?1 ORDER BY at"
    report.recorded = store.db.execute(statement, (store.edge("hours"),)).fetchall()[-1000:]
    report.lost = sorted({(at, until) for at, until in lost if until > question.since and at < question.until})
    return report
