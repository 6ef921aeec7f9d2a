"""Thins the history as it ages, and keeps it within its cap."""

from collections import defaultdict

from msgspec import Raw, Struct

from podthaw.rules.history.distribution import add_into, count_into
from podthaw.rules.history.model import WHOLE, Run, Seconds, Spread, Step
from podthaw.rules.history.steps import Thinned, merged, rounded, steps_of
from podthaw_sidecar.history.store import PAGE, Store, pack

MINUTE, HOUR = 60, 3600
KEPT_SECONDS = {"seconds": 15 * MINUTE, "minutes": 24 * HOUR, "hours": 14 * 24 * HOUR}
_THIN_EVERY_SECONDS = 300
_BATCHES_AT_ONCE, _ROWS_AT_ONCE = 30, 200  # keeps each transaction, and so the log, small
_FULL_SHARE = 0.8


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
    for batch_id in batch_ids:
        [data] = store.db.execute("SELECT data FROM seconds WHERE id = ?", (batch_id,)).fetchone()
        for uid, raw in store.packed_pods_in(data).items():
            packed[uid].append(raw)
    with store.transaction():
        for uid, of_pod in packed.items():
            if known := store.run(uid):
                _thin_pod(store, *known, of_pod)
        store.db.executemany("INSERT OR IGNORE INTO thinned VALUES (?)", [(batch_id,) for batch_id in batch_ids])


def unthinned(store: Store) -> list[tuple[int, int]]:
    """The ID and the start of each batch that is not yet in the minutes and the hours."""
    return store.db.execute("SELECT id, at FROM seconds WHERE id NOT IN thinned ORDER BY id").fetchall()


def _delete(store: Store, table: str, condition: str, *values: int) -> None:
    rows = 10 if table == "seconds" else _ROWS_AT_ONCE
    statement = f"DELETE FROM {table} WHERE rowid IN (SELECT rowid FROM {table} WHERE {condition} LIMIT {rows})"
    while store.db.execute(statement, values).rowcount:
        pass


def _cut(store: Store, table: str, before: int) -> bool:
    """Whatever a table loses is in the next coarser one, so no edge passes that of a finer one. Tells if it moved."""
    finer = {"minutes": "seconds", "hours": "minutes"}.get(table)
    before = min(before, store.edge(finer)) if finer else before
    before -= before % (HOUR if finer else MINUTE)
    moved = before > store.edge(table)
    if moved:
        store.db.execute("INSERT OR REPLACE INTO edges VALUES (?, ?)", (table, before))
    if table == "seconds":
        _delete(store, table, "until <= ?", before)
        store.db.execute("DELETE FROM thinned WHERE id NOT IN (SELECT id FROM seconds)")
    else:
        _delete(store, table, "hour < ?", before)
    if table == "hours" and moved:
        for other in ("marks", "runs", "spans"):
            _delete(store, other, "until < ?", before)
    return moved


def _make_room(store: Store, now: int) -> None:
    """The largest table gives up the oldest quarter of its span, again and again."""

    def weight(table: str) -> int:
        with_it = ("runs", "marks") if table == "hours" else ()
        return sum(store.one(f"SELECT sum(length(data) + 50) FROM {one}") for one in (table, *with_it))

    def give_way(table: str) -> bool:
        column, unit = ("at", MINUTE) if table == "seconds" else ("hour", HOUR)
        oldest = max(store.edge(table), store.one(f"SELECT min({column}) FROM {table}") or now)
        before = min(now, oldest + max(unit, (now - oldest) // 4))
        if table == "hours":  # the pods themselves can be most of it, and go only with their hours
            _cut(store, "minutes", before)
        return _cut(store, table, before)

    while store.used_bytes > _FULL_SHARE * store.room_bytes:
        if not any(map(give_way, sorted(KEPT_SECONDS, key=weight, reverse=True))):
            return


def _shrink(store: Store) -> None:
    """After the cap was lowered."""
    while store.one("PRAGMA page_count") * PAGE > store.room_bytes and store.one("PRAGMA freelist_count"):
        store.db.executescript(f"PRAGMA incremental_vacuum({_ROWS_AT_ONCE})")
    store.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def age(store: Store, now: int) -> None:
    """Most of the time it has nothing to do."""
    waiting, is_full = unthinned(store), store.used_bytes > _FULL_SHARE * store.room_bytes
    if is_full or (waiting and abs(now - waiting[0][1]) >= _THIN_EVERY_SECONDS):
        for first in range(0, len(waiting), _BATCHES_AT_ONCE):
            _thin(store, [batch_id for batch_id, _ in waiting[first : first + _BATCHES_AT_ONCE]])
        # After the clock was set back, an edge in the future would hide what is recorded from now on.
        store.db.execute("UPDATE edges SET at = ?1 WHERE at > ?2", (now - now % HOUR, now))
        for table, kept in KEPT_SECONDS.items():
            _cut(store, table, now - kept)
        _make_room(store, now)
    if store.one("PRAGMA page_count") * PAGE > store.room_bytes:
        _shrink(store)
