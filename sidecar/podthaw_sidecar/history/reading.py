"""Answers a question from the store: each part of the span from the finest table that still has it."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from podthaw.rules.history.distribution import add_into
from podthaw.rules.history.model import WHOLE, Mark, Past, Report, Run, Spread, Step
from podthaw.rules.history.runs import belongs_to
from podthaw.rules.history.steps import Thinned, length_for, steps_of, within
from podthaw_sidecar.history.aging import HOUR, MINUTE, Hour, count_seconds, unthinned
from podthaw_sidecar.history.store import Store

# These bound the sidecar's memory. Beyond the first, steps grow longer.
_MOST_STEPS, _MOST_RUNS, _MOST_MARKS = 40_000, 10_000, 200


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


def _runs(store: Store, question: Question) -> tuple[list[_Found], bool]:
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
        if (run := store.unpack(data, Run, compressed=False)) and question.is_about(run):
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


def _rows(store: Store, table: str, by_id: dict[int, _Found], since: int, until: int) -> Iterator[tuple[_Found, bytes]]:
    statement = (
        f"SELECT run, data FROM {table} WHERE hour > ? AND hour < ? AND +run IN (SELECT value FROM json_each(?))"
    )
    for run_id, data in (
        store.db.execute(statement, (since - HOUR, until, json.dumps(list(by_id)))) if since < until else ()
    ):
        yield by_id[run_id], data


def _add_hours(store: Store, question: Question, by_id: dict[int, _Found]) -> None:
    since, steps_until = max(question.since, store.edge("hours")), min(question.until, store.edge("minutes"))
    for found, data in _rows(store, "hours", by_id, since, question.until if question.percentiles else steps_until):
        hour = store.unpack(data, Hour) or Hour()
        for key, step in hour.steps.items():
            if step.until > since and step.at < steps_until:
                found.thinned.add(key, step)
        for key, spread in hour.spreads.items() if question.percentiles else ():
            add_into(found.past.spreads.setdefault(key, Spread()), spread)


def _add_minutes(store: Store, question: Question, by_id: dict[int, _Found]) -> None:
    since, until = max(question.since, store.edge("minutes")), min(question.until, store.edge("seconds"))
    for found, data in _rows(store, "minutes", by_id, since, until):
        for key, steps in (store.unpack(data, dict[str, list[Step]]) or {}).items():
            for step in within(steps, since, until):
                found.thinned.add(key, step)


def _add_seconds(store: Store, question: Question, by_uid: dict[str, _Found]) -> None:
    since, waiting = max(question.since, store.edge("seconds")), dict(unthinned(store))
    rows = store.db.execute("SELECT id, data FROM seconds WHERE until > ? AND at < ?", (since, question.until))
    for batch_id, data in rows:
        for uid, seconds in store.pods_in(data, by_uid):
            found, run = by_uid[uid], by_uid[uid].past.run
            for key, step in steps_of(seconds, found.thinned.length, since, question.until):
                found.thinned.add(run.container_names.get(key, key), step)
            if question.percentiles and batch_id in waiting:
                count_seconds(found.past.spreads, run, seconds)


def _marks(store: Store, question: Question, run_id: int) -> list[Mark]:
    """The newest of each type, so that a crash loop's restarts push out no OOM kill."""
    by_type: dict[str, list[Mark]] = {}
    statement = "SELECT until, data FROM marks WHERE run = ? AND until >= ? ORDER BY until DESC"
    for until, data in store.db.execute(statement, (run_id, question.since)):
        if (mark := store.unpack(data, Mark, compressed=False)) and mark.at <= question.until:
            mark.until = max(mark.at, until)
            if len(alike := by_type.setdefault(mark.type, [])) < _MOST_MARKS:
                alike.append(mark)
    return sorted((mark for alike in by_type.values() for mark in alike), key=lambda mark: mark.at)


def read(store: Store, question: Question, node: str) -> Report:
    runs, truncated = _runs(store, question)
    by_id, report = {found.id: found for found in runs}, Report(node, truncated=truncated)
    if runs:
        _add_hours(store, question, by_id)
        _add_minutes(store, question, by_id)
        _add_seconds(store, question, {found.past.run.uid: found for found in runs})
    for found in runs:
        past = found.past
        past.steps, past.marks = found.thinned.steps(), _marks(store, question, found.id)
        if past.run.namespace:  # a sandbox is not known for one until its runtime has started it
            named = {WHOLE, *past.run.container_names.values()}
            past.steps = {key: steps for key, steps in past.steps.items() if key in named}
        # One with no steps counts only if it was never sampled at all: others merely ran at another time.
        if past.steps or past.marks or (not past.run.sizes and found.until >= question.since):
            report.pasts.append(past)
    kept_from = store.edge("hours")
    report.recorded = [(max(at, kept_from), until) for at, until in store.db.execute("SELECT * FROM spans")][-1000:]
    return report
