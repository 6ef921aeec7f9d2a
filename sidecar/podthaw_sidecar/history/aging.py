"""Thins seconds into minutes and hours, and then lets `retention` delete what is old or does not fit."""

import sqlite3
from collections import defaultdict

from msgspec import Raw, Struct

from podthaw.rules.history.distribution import add_into, count_into
from podthaw.rules.history.model import WHOLE, Run, Seconds, Spread, Step
from podthaw.rules.history.steps import Thinned, merged, rounded, steps_of
from podthaw_sidecar.history import retention
from podthaw_sidecar.history.retention import HOUR, MINUTE
from podthaw_sidecar.history.store import Store, error_code, pack

_THIN_EVERY_SECONDS = 300
_BATCHES_AT_ONCE = 30  # keeps each transaction, and so the log, small


class Hour(Struct, array_like=True):
    steps: dict[str, Step] = {}
    spreads: dict[str, Spread] = {}


def count_seconds(spreads: dict[str, Spread], run: Run, seconds: Seconds) -> None:
    """Of the containers alone."""
    for key, columns in seconds.series.items():
        if key != WHOLE and run.namespace:
            spread = spreads.setdefault(run.container_names.get(key, key), Spread())
            for counts, values in ((spread.millicores, columns.millicores), (spread.kib, columns.kib)):
                count_into(counts, values, seconds.until - seconds.at if len(values) == 1 else 1)


def _keep(store: Store, run_id: int, hour: int, minutes: dict[str, list[Step]], spreads: dict[str, Spread]) -> None:
    db, small = store.db, {key: list(map(rounded, steps)) for key, steps in minutes.items()}
    db.execute("INSERT INTO minutes VALUES (?, ?, ?)", (hour, run_id, pack(small)))
    row = db.execute("SELECT data FROM hours WHERE hour = ? AND run = ?", (hour, run_id)).fetchone()
    kept = (row and store.unpack(row[0], Hour)) or Hour()
    for key, steps in minutes.items():
        kept.steps[key] = merged([*filter(None, [kept.steps.get(key)]), *steps])
    for key, spread in spreads.items():
        add_into(kept.spreads.setdefault(key, Spread()), spread)
    db.execute(
        "INSERT INTO hours VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET data = excluded.data", (hour, run_id, pack(kept))
    )
    until = max(steps[-1].until for steps in minutes.values())
    db.execute("UPDATE runs SET until = max(until, ?) WHERE id = ?", (until, run_id))


def _thin_pod(store: Store, run_id: int, run: Run, packed: list[Raw]) -> None:
    minutes: defaultdict[int, Thinned] = defaultdict(lambda: Thinned(MINUTE))  # by the hour
    spreads: defaultdict[int, dict[str, Spread]] = defaultdict(dict)
    for seconds in filter(None, map(store.seconds_in, packed)):
        for key, step in steps_of(seconds, MINUTE):
            minutes[step.at - step.at % HOUR].add(run.container_names.get(key, key), step)
        count_seconds(spreads[seconds.at - seconds.at % HOUR], run, seconds)
    for hour, thinned in minutes.items():
        _keep(store, run_id, hour, thinned.steps(), spreads[hour])


def _thin(store: Store, batch_ids: list[int]) -> None:
    """One pod at a time, because Python keeps much of the memory that it once needed for small objects."""
    packed: defaultdict[str, list[Raw]] = defaultdict(list)
    spans = []
    lost: list[tuple[int, int]] = []
    for batch_id in batch_ids:
        at, until, data = store.db.execute("SELECT at, until, data FROM seconds WHERE id = ?", (batch_id,)).fetchone()
        spans.append((at, until))
        with store.noting_damage(lost, at, until):
            for uid, raw in store.packed_pods_in(data).items():
                packed[uid].append(raw)
    first, last = min(at for at, _ in spans), max(until for _, until in spans)
    with store.transaction():
        with store.noting_damage(lost, first - first % HOUR, last):
            for uid, of_pod in packed.items():
                if known := store.run(uid):
                    _thin_pod(store, *known, of_pod)
        for span in lost:
            store.note_lost(*span)
        store.db.executemany("INSERT OR IGNORE INTO thinned VALUES (?)", [(batch_id,) for batch_id in batch_ids])


def unthinned(store: Store) -> list[tuple[int, int]]:
    """The ID and the start of each batch that is not yet in the minutes and the hours."""
    return store.db.execute("SELECT id, at FROM seconds WHERE id NOT IN thinned ORDER BY id").fetchall()


def _thin_all(store: Store, now: int) -> None:
    try:
        while waiting := unthinned(store):
            _thin(store, [batch_id for batch_id, _ in waiting[:_BATCHES_AT_ONCE]])
    except sqlite3.Error as error:
        if error_code(error) != sqlite3.SQLITE_FULL:
            raise
        # Thinning takes room too. Go on one batch at a time, and make room for each.
        retention.make_room(store, now)
        while waiting := unthinned(store):
            _thin(store, [waiting[0][0]])
            retention.make_room(store, now)


def age(store: Store, now: int) -> None:
    """Most of the time it has nothing to do."""
    retention.follow_clock_back(store, now)
    if store.is_nearly_full or any(abs(now - at) >= _THIN_EVERY_SECONDS for _, at in unthinned(store)):
        _thin_all(store, now)
        retention.expire(store, now)
        retention.make_room(store, now)
    retention.shrink(store)
