"""Ages the history: downsamples seconds into minutes and hours, and deletes what is old or does not fit under the cap.

Age is counted in seconds during which the node was watched, and not as the difference of two dates. A clock that jumps
ahead by a month therefore makes nothing older. Rows that are dated after the present are left alone until room is
needed, since they are the true history whenever the clock is behind.

Each table has an edge, before which its rows are gone and the next coarser table answers. The edge of `hours` is where
the history begins. The table `thinned` lists the batches that have been downsampled, and so may be deleted.
"""

import json
import sqlite3
from collections import defaultdict

from msgspec import Raw, Struct

from podthaw.history.model import WHOLE, Distributions, HistoryStep, PodRun, PodSeconds
from podthaw.history.steps import (
    Downsampler,
    add_distributions,
    add_to_distribution,
    merge_steps,
    round_for_storage,
    steps_of,
)
from podthaw_sidecar.history.store import PAGE_BYTES, Store, error_code, pack_blob

MINUTE, HOUR = 60, 3600
RETENTION_SECONDS = {"seconds": 15 * MINUTE, "minutes": 24 * HOUR, "hours": 14 * 24 * HOUR}
# The name of a further edge. Before it the finer tables may lack rows despite their own edges: the clock was set back.
SET_BACK_FROM = "set back from"
_ROWS_AT_ONCE = 200  # keeps each transaction, and so the log, small
_STALE_SECONDS = 600  # `until` of a running pod is brought up to date every five minutes
_END_OF_TIME = 1 << 62

_DOWNSAMPLE_EVERY_SECONDS = 300
_BATCHES_AT_ONCE = 30  # keeps each transaction, and so the log, small


def _delete(store: Store, table: str, condition: str, *values: object) -> None:
    rows = 10 if table == "seconds" else _ROWS_AT_ONCE
    statement = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT {rows})"
    while store.db.execute(statement, values).rowcount:
        pass
    if table == "seconds":
        store.db.execute("DELETE FROM thinned WHERE id NOT IN (SELECT id FROM seconds)")


def _advance_edge(store: Store, edge: str, at: int) -> None:
    """Moves an edge forward, and never back."""
    if at > store.edge(edge):
        store.db.execute("INSERT OR REPLACE INTO edges VALUES (?, ?)", (edge, at))


def _watched_seconds(store: Store, since: int, until: int) -> int:
    """For how many seconds of that span the node was watched."""
    return store.scalar(
        "SELECT sum(min(until, ?2) - max(at, ?1)) FROM spans WHERE until > ?1 AND at < ?2", since, until
    )


def _watched_ago(store: Store, now: int, seconds: int) -> int:
    """The time since which the node was watched for that many seconds, or 0 if the history is shorter."""
    if seconds == 0:
        return now
    statement = "SELECT at, min(until, ?1) FROM spans WHERE at < ?1 ORDER BY at DESC"
    for at, until in store.db.execute(statement, (now,)).fetchall():
        if until - at >= seconds:
            return int(until - seconds)
        seconds -= until - at
    return 0


def _cut_seconds(store: Store, before: int) -> None:
    _advance_edge(store, "seconds", before - before % MINUTE)
    _delete(store, "seconds", "until <= ? AND id IN thinned", store.edge("seconds"))


def _cut_minutes(store: Store, before: int) -> None:
    before = min(before, store.edge("seconds"))
    _advance_edge(store, "minutes", before - before % HOUR)
    _delete(store, "minutes", "hour < ?", store.edge("minutes"))


def _delete_ended_pods(store: Store, before: int) -> None:
    """Deletes the pods that had ended by then, with their rows of the hour in which that time lies."""
    recent = "SELECT id, data FROM runs WHERE until BETWEEN ? AND ?"
    ended = []
    for run_id, data in store.db.execute(recent, (before - _STALE_SECONDS, before)):
        run = store.unpack(data, PodRun, compressed=False)
        if run is None or run.ending:
            ended.append(run_id)
    _delete(store, "runs", "id IN (SELECT value FROM json_each(?))", json.dumps(ended))
    _delete(store, "runs", "until < ?", before - _STALE_SECONDS)
    for table in ("minutes", "hours"):
        _delete(store, table, "hour = ? AND run NOT IN (SELECT id FROM runs)", before - before % HOUR)


def _delete_before(store: Store, before: int) -> None:
    """Makes the history begin at that second."""
    _advance_edge(store, "hours", before)
    store.db.execute("UPDATE OR REPLACE spans SET at = ?1 WHERE at < ?1 AND until >= ?1", (before,))
    for table in ("spans", "marks", "lost"):
        _delete(store, table, "until < ?", before)
    _cut_seconds(store, before)
    _delete(store, "seconds", "until <= ?", before)
    _cut_minutes(store, before)
    _delete(store, "hours", "hour < ?", before - before % HOUR)
    _delete_ended_pods(store, before)


def _delete_future(store: Store, future: int) -> None:
    """Deletes the earliest quarter of what is dated after `future`."""
    before = _watched_ago(store, _END_OF_TIME, _watched_seconds(store, future, _END_OF_TIME) * 3 // 4)
    before = min(before, store.scalar("SELECT max(until) FROM spans"))
    before += -before % HOUR
    with store.transaction():
        spans = store.db.execute("SELECT at, until FROM spans WHERE until > ? AND at < ?", (future, before)).fetchall()
        for at, until in spans:
            store.db.execute("DELETE FROM spans WHERE at = ?", (at,))
            rest = [(start, end) for start, end in ((at, future), (before, until)) if start < end]
            store.db.executemany("INSERT OR REPLACE INTO spans VALUES (?, ?)", rest)
    _delete(store, "hours", "hour >= ? AND hour < ?", future, before)
    _delete(store, "marks", "until >= ? AND until < ?", future, before)
    _delete(store, "runs", "at >= ? AND until < ?", future, before)


def _coarsen_future(store: Store, future: int) -> None:
    """Of what is dated after `future`, deletes the seconds and the minutes, and keeps the hours."""
    if _watched_seconds(store, future, _END_OF_TIME):
        _advance_edge(store, SET_BACK_FROM, store.scalar("SELECT max(until) FROM spans"))
        _delete(store, "seconds", "until > ? AND id IN thinned", future)
        _delete(store, "minutes", "hour >= ?", future)


def _drop_oldest_quarter(store: Store, table: str, now: int, future: int) -> None:
    watched = _watched_seconds(store, store.edge(table), now)
    before = _watched_ago(store, now, watched * 3 // 4)
    if table == "seconds":
        _cut_seconds(store, min(now, before + MINUTE - 1))
    elif table == "minutes":
        _cut_minutes(store, before + HOUR - 1)
    elif _watched_seconds(store, future, _END_OF_TIME) > watched:
        _delete_future(store, future)
    else:
        _delete_before(store, before - before % HOUR if watched > 8 * HOUR else before)


def _table_bytes(store: Store, table: str) -> int:
    """Roughly a table's bytes. `hours` includes `runs` and `marks`, which can be large and are deleted only with it."""
    tables = ("hours", "runs", "marks") if table == "hours" else (table,)
    return sum(store.scalar(f"SELECT sum(length(data) + 50) FROM {one}") for one in tables)


def make_room(store: Store, now: int) -> None:
    """While the store is nearly full, drops the oldest quarter of the largest table that has something to drop."""
    future = now - now % HOUR + 2 * HOUR
    if store.is_nearly_full:
        _coarsen_future(store, future)
    while store.is_nearly_full:
        changes = store.db.total_changes
        for table in sorted(RETENTION_SECONDS, key=lambda table: _table_bytes(store, table), reverse=True):
            _drop_oldest_quarter(store, table, now, future)
            if store.db.total_changes != changes:
                break
        else:
            return


def _expire(store: Store, now: int) -> None:
    _cut_seconds(store, _watched_ago(store, now, RETENTION_SECONDS["seconds"]))
    _cut_minutes(store, _watched_ago(store, now, RETENTION_SECONDS["minutes"]))
    before = _watched_ago(store, now, RETENTION_SECONDS["hours"])
    before -= before % HOUR
    if before > store.edge("hours"):
        _delete_before(store, before)


def _follow_clock_back(store: Store, now: int) -> None:
    """Moves back each edge that lies in the future. There it would cause new rows to be deleted."""
    edge = store.edge("seconds")
    if max(edge, store.edge("hours")) <= now:
        return
    minute = now - now % MINUTE - MINUTE
    with store.transaction():
        _advance_edge(store, SET_BACK_FROM, edge)
        # A row that lies across the old edge must not stand for the minute before it, whose other rows are gone.
        store.db.execute("UPDATE seconds SET at = ?1 WHERE at < ?1 AND id IN thinned", (edge,))
        for table, at in (("seconds", minute), ("minutes", minute - minute % HOUR), ("hours", minute - minute % HOUR)):
            store.db.execute("UPDATE edges SET at = min(at, ?) WHERE name = ?", (at, table))


def _shrink_file(store: Store) -> None:
    """Gives free pages back to the disk, after the cap was lowered."""
    if store.scalar("PRAGMA page_count") * PAGE_BYTES <= store.room_bytes:
        return
    store.min_file_bytes = 0
    while store.scalar("PRAGMA page_count") * PAGE_BYTES > store.room_bytes and store.scalar("PRAGMA freelist_count"):
        store.db.executescript(f"PRAGMA incremental_vacuum({_ROWS_AT_ONCE})")
    store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


class HourRow(Struct, array_like=True):
    """The blob of a row of `hours`. Both fields are by the container's name."""

    steps: dict[str, HistoryStep] = {}
    distributions: dict[str, Distributions] = {}


def count_seconds(distributions: dict[str, Distributions], run: PodRun, seconds: PodSeconds) -> None:
    """Adds the seconds of a pod's containers to their distributions. Whole pods and the node have none."""
    for key, columns in seconds.series.items():
        if key != WHOLE and run.namespace:
            distribution = distributions.setdefault(run.container_names.get(key, key), Distributions())
            for counts, values in ((distribution.millicores, columns.millicores), (distribution.kib, columns.kib)):
                add_to_distribution(counts, values, seconds.until - seconds.at if len(values) == 1 else 1)


def _write_downsampled(
    store: Store, run_id: int, hour: int, minutes: dict[str, list[HistoryStep]], distributions: dict[str, Distributions]
) -> None:
    """Adds a row to `minutes`, and merges the same steps into the pod's row of `hours`."""
    db = store.db
    small = {key: list(map(round_for_storage, steps)) for key, steps in minutes.items()}
    db.execute("INSERT INTO minutes VALUES (?, ?, ?)", (hour, run_id, pack_blob(small)))
    row = db.execute("SELECT data FROM hours WHERE hour = ? AND run = ?", (hour, run_id)).fetchone()
    hour_row = (row and store.unpack(row[0], HourRow)) or HourRow()
    for key, steps in minutes.items():
        earlier = hour_row.steps.get(key)
        hour_row.steps[key] = merge_steps([earlier, *steps] if earlier else steps)
    for key, distribution in distributions.items():
        add_distributions(hour_row.distributions.setdefault(key, Distributions()), distribution)
    db.execute(
        "INSERT INTO hours VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET data = excluded.data",
        (hour, run_id, pack_blob(hour_row)),
    )
    until = max(steps[-1].until for steps in minutes.values())
    db.execute("UPDATE runs SET until = max(until, ?) WHERE id = ?", (until, run_id))


def _downsample_pod(store: Store, run_id: int, run: PodRun, packed: list[Raw]) -> None:
    minutes: defaultdict[int, Downsampler] = defaultdict(lambda: Downsampler(MINUTE))  # by the hour
    distributions: defaultdict[int, dict[str, Distributions]] = defaultdict(dict)
    for seconds in filter(None, map(store.seconds_in, packed)):
        for key, step in steps_of(seconds, MINUTE):
            minutes[step.at - step.at % HOUR].add(run.container_names.get(key, key), step)
        count_seconds(distributions[seconds.at - seconds.at % HOUR], run, seconds)
    for hour, downsampler in minutes.items():
        _write_downsampled(store, run_id, hour, downsampler.steps(), distributions[hour])


def _downsample(store: Store, batch_ids: list[int]) -> None:
    """Decodes one pod at a time, because Python keeps much of the memory that it once needed for small objects."""
    packed: defaultdict[str, list[Raw]] = defaultdict(list)
    spans = []
    lost: list[tuple[int, int]] = []
    for batch_id in batch_ids:
        at, until, data = store.db.execute("SELECT at, until, data FROM seconds WHERE id = ?", (batch_id,)).fetchone()
        spans.append((at, until))
        with store.tracking_damage(lost, at, until):
            for uid, raw in store.packed_pods_in(data).items():
                packed[uid].append(raw)
    first, last = min(at for at, _ in spans), max(until for _, until in spans)
    with store.transaction():
        with store.tracking_damage(lost, first - first % HOUR, last):
            for uid, of_pod in packed.items():
                if known := store.run(uid):
                    _downsample_pod(store, *known, of_pod)
        for span in lost:
            store.write_lost_span(*span)
        store.db.executemany("INSERT OR IGNORE INTO thinned VALUES (?)", [(batch_id,) for batch_id in batch_ids])


def pending_batches(store: Store) -> list[tuple[int, int]]:
    """The ID and the start of each batch that is not yet in the minutes and the hours."""
    return store.db.execute("SELECT id, at FROM seconds WHERE id NOT IN thinned ORDER BY id").fetchall()


def _downsample_all(store: Store, now: int) -> None:
    try:
        while pending := pending_batches(store):
            _downsample(store, [batch_id for batch_id, _ in pending[:_BATCHES_AT_ONCE]])
    except sqlite3.Error as error:
        if error_code(error) != sqlite3.SQLITE_FULL:
            raise
        # Downsampling takes room too. Go on one batch at a time, and make room for each.
        make_room(store, now)
        while pending := pending_batches(store):
            _downsample(store, [pending[0][0]])
            make_room(store, now)


def age_store(store: Store, now: int) -> None:
    """Runs after each batch. Most of the time it has nothing to do."""
    _follow_clock_back(store, now)
    if store.is_nearly_full or any(abs(now - at) >= _DOWNSAMPLE_EVERY_SECONDS for _, at in pending_batches(store)):
        _downsample_all(store, now)
        _expire(store, now)
        make_room(store, now)
    _shrink_file(store)
