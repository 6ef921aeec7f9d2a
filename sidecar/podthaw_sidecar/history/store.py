"""The history's SQLite file. docs/history.md lists its tables, and `podthaw.history.model` defines what their blobs hold.

Usage is stored at three resolutions. A batch, which is 15 s of every pod, is one compressed row of `seconds`, so a write
touches few pages however many pods there are. About every five minutes, `retention` downsamples the new batches into
`minutes` and `hours`, and lists their IDs in `thinned`. It later deletes the finer rows. A table's row in `edges` says
from when that table is complete, and `query` takes each part of a span from the finest table that has it.

`spans` says when the node was watched, and `lost` which times were damaged. With these a reader can tell "no pod ran"
from "nobody looked". A blob that does not decode is counted and skipped, so one damaged row does not cost the others.

The file is on the node's disk, which may be the very thing that is failing. So it has a size cap, it is never mapped into
memory, and only the thread of `writer` touches it. Its exclusive lock also keeps a second sidecar on the node out.

The schema is history format 1. A new table may be added, but nothing that is here may change.
"""

import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from podthaw.api.usage import OOM_KILLED
from podthaw.history.model import FORMAT, Checkpoint, HistoryMark, PodRun, PodSeconds
from podthaw.history.runs import merge_runs
from podthaw.history.steps import drop_seconds_before

T = TypeVar("T")

STORE_FILE = "history.db"
MARKER_FILE = "history.begun"  # an empty file, which tells a lost store from one that never was
PAGE_BYTES = 4096
_FULL_SHARE = 0.8  # of the room. Above it, old rows are deleted
_SAME_CLOCK_SECONDS = 7  # each sidecar's offset is within 3.5 s of the API server's clock
_SAME_KILL_SECONDS = 15
_MIN_CAP_BYTES = 16 << 20
_LOG_BYTES = 4 << 20  # of the cap, for the write-ahead log. It is emptied at 1 MiB, and no transaction is much larger
_SCHEMA = f"""
BEGIN;
CREATE TABLE edges (name TEXT PRIMARY KEY, at INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE spans (at INTEGER PRIMARY KEY, until INTEGER NOT NULL);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, uid TEXT NOT NULL UNIQUE, namespace TEXT, name TEXT NOT NULL,
    at INTEGER NOT NULL, until INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX runs_by_end ON runs (until);
CREATE TABLE marks (
    run INTEGER NOT NULL, type TEXT NOT NULL, key TEXT NOT NULL, until INTEGER NOT NULL, data BLOB NOT NULL,
    UNIQUE (run, type, key)
);
CREATE TABLE seconds (
    id INTEGER PRIMARY KEY AUTOINCREMENT, at INTEGER NOT NULL, until INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE TABLE thinned (id INTEGER PRIMARY KEY);
CREATE TABLE minutes (hour INTEGER NOT NULL, run INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX minutes_by_hour ON minutes (hour, run);
CREATE TABLE hours (hour INTEGER NOT NULL, run INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (hour, run));
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Earlier releases ignore these tables, so the format is the same with and without them.
_ADDED_TABLES = """
CREATE TABLE IF NOT EXISTS lost (at INTEGER NOT NULL, until INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS clock (id INTEGER PRIMARY KEY, boot TEXT NOT NULL, boot_time REAL NOT NULL);
"""


class Sighting(NamedTuple):
    """A pod, and the span in which it was seen."""

    run: PodRun
    at: int
    until: int


class Batch(NamedTuple):
    """A few seconds of the whole node."""

    at: int
    until: int
    seconds: Mapping[str, PodSeconds]  # by the pod's UID
    runs: list[Sighting]  # those that are new or have changed
    marks: list[tuple[str, HistoryMark]]
    boot: str = ""  # the kernel's boot ID
    offset: float = 0  # when the node booted, by the clock that dates this batch


class LastWrite(NamedTuple):
    """The end of the batch that was written last, and the clock that dated it."""

    until: int
    boot: str
    offset: float


class UnsupportedFormat(Exception):
    pass


def error_code(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def files_in(folder: Path) -> list[Path]:
    return [folder / f"{STORE_FILE}{suffix}" for suffix in ("-wal", "-journal", "-shm", "")]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists():  # a read-only filesystem refuses even to unlink what is not there
            path.unlink()


def pack_blob(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


class Store:
    """The open file, for use by one thread. It holds the file's lock for as long as it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.room_bytes = 0  # the cap, less what the write-ahead log may take
        self.damaged_rows = 0
        (folder / STORE_FILE).touch(0o600)
        self.db = sqlite3.connect(folder / STORE_FILE, timeout=0, isolation_level=None)
        try:
            self._prepare()
            file = (folder / STORE_FILE).stat()
            # With these the writer notices that the file was replaced or truncated.
            self.inode = file.st_ino
            self.min_file_bytes = file.st_size
        except BaseException:
            self.db.close()
            raise

    def _prepare(self) -> None:
        # With an exclusive lock the log needs no mapped file, through which a failing disk would raise SIGBUS.
        self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = self.scalar("PRAGMA user_version")
        if version not in (0, FORMAT):
            raise UnsupportedFormat(f"it has format {version}, and this release reads format {FORMAT}")
        is_new = version == 0
        settings = {"page_size": PAGE_BYTES, "auto_vacuum": "INCREMENTAL"} if is_new else {}
        settings |= {"journal_mode": "WAL", "synchronous": "NORMAL", "secure_delete": "OFF", "temp_store": "MEMORY"}
        # The kernel caches the file too, so 128 KiB cost no more writes than a larger cache does.
        settings |= {"cache_size": -128, "wal_autocheckpoint": 256, "journal_size_limit": 1 << 20}
        for name, value in settings.items():
            self.db.execute(f"PRAGMA {name} = {value}").fetchall()
        if is_new:
            self.db.executescript(_SCHEMA)
        self.db.executescript(_ADDED_TABLES)

    def scalar(self, statement: str, *values: object) -> int:
        """The first column of the first row. NULL and no row both give 0."""
        row = self.db.execute(statement, values).fetchone()
        return int(row[0] or 0) if row else 0

    def limit_to(self, cap_bytes: int) -> None:
        """SQLite refuses to grow the file beyond the cap. `retention` makes room before that happens."""
        self.room_bytes = max(_MIN_CAP_BYTES, cap_bytes) - _LOG_BYTES
        self.scalar(f"PRAGMA max_page_count = {self.room_bytes // PAGE_BYTES}")

    @property
    def used_bytes(self) -> int:
        return (self.scalar("PRAGMA page_count") - self.scalar("PRAGMA freelist_count")) * PAGE_BYTES

    @property
    def is_nearly_full(self) -> bool:
        return self.used_bytes > _FULL_SHARE * self.room_bytes

    @property
    def is_empty(self) -> bool:
        return not self.scalar("SELECT EXISTS (SELECT 1 FROM spans)")

    @property
    def bytes_on_disk(self) -> int:
        return sum(path.stat().st_size for path in files_in(self.folder) if path.exists())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def edge(self, table: str) -> int:
        """The time from which that table is complete."""
        return self.scalar("SELECT at FROM edges WHERE name = ?", table)

    def unpack(self, data: bytes, kind: type[T], compressed: bool = True) -> T | None:
        """Returns None for a damaged row, and counts it."""
        try:
            return msgspec.msgpack.decode(zlib.decompress(data) if compressed else data, type=kind)
        except (zlib.error, msgspec.DecodeError, ValueError, TypeError):
            self.damaged_rows += 1
            return None

    @contextmanager
    def tracking_damage(self, lost: list[tuple[int, int]], at: int, until: int) -> Iterator[None]:
        """Adds that span to `lost` if a damaged row is met meanwhile."""
        before = self.damaged_rows
        yield
        if self.damaged_rows != before:
            lost.append((at, until))

    def write_lost_span(self, at: int, until: int) -> None:
        self.db.execute("INSERT INTO lost VALUES (?, ?)", (at, until))

    def packed_pods_in(self, data: bytes) -> dict[str, msgspec.Raw]:
        return self.unpack(data, dict[str, msgspec.Raw]) or {}

    def seconds_in(self, packed: msgspec.Raw) -> PodSeconds | None:
        return self.unpack(bytes(packed), PodSeconds, compressed=False)

    def pods_in(self, data: bytes, wanted: Mapping[str, object] | None = None) -> Iterator[tuple[str, PodSeconds]]:
        for uid, packed in self.packed_pods_in(data).items():
            if (wanted is None or uid in wanted) and (seconds := self.seconds_in(packed)):
                yield uid, seconds

    def run(self, uid: str) -> tuple[int, PodRun] | None:
        row = self.db.execute("SELECT id, data FROM runs WHERE uid = ?", (uid,)).fetchone()
        run = row and self.unpack(row[1], PodRun, compressed=False)
        return (row[0], run) if run else None

    def _upsert_run(self, sighting: Sighting) -> None:
        known = self.run(sighting.run.uid)
        run = merge_runs(known[1] if known else None, sighting.run, sighting.until)
        self.db.execute(
            "INSERT INTO runs (uid, namespace, name, at, until, data) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE "
            "SET at = min(at, excluded.at), until = max(until, excluded.until), data = excluded.data",
            (run.uid, run.namespace, run.name, sighting.at, sighting.until, msgspec.msgpack.encode(run)),
        )

    def write_runs(self, sightings: Iterable[Sighting]) -> None:
        with self.transaction():
            for sighting in sightings:
                self._upsert_run(sighting)

    def last_write(self) -> LastWrite | None:
        until = self.scalar("SELECT until FROM seconds ORDER BY id DESC LIMIT 1")
        boot, offset = self.db.execute("SELECT boot, boot_time FROM clock").fetchone() or ("", 0)
        return LastWrite(until, boot, offset) if until else None

    def _has_kill(self, uid: str, at: int) -> bool:
        statement = (
            "SELECT count(*) FROM marks WHERE run = (SELECT id FROM runs WHERE uid = ?) AND type = ? "
            "AND abs(until - ?) <= ?"
        )
        return bool(self.scalar(statement, uid, OOM_KILLED, at, _SAME_KILL_SECONDS))

    def _without_overlap(self, batch: Batch, last: LastWrite | None) -> Batch:
        """Leaves out what another sidecar recorded while this one waited for the file's lock.

        After the clock was set back, the same dates stand for other seconds, and both are kept.
        """
        same_clock = last and last.boot == batch.boot and abs(last.offset - batch.offset) <= _SAME_CLOCK_SECONDS
        if not (last and same_clock and batch.at < last.until):
            return batch
        if not self.scalar("SELECT count(*) FROM spans WHERE at <= ? AND until >= ?", batch.until, last.until):
            return batch
        at = min(last.until, batch.until)
        seconds = {uid: drop_seconds_before(one, at) for uid, one in batch.seconds.items() if one.until > at}
        marks = [(uid, m) for uid, m in batch.marks if not (m.type == OOM_KILLED and self._has_kill(uid, m.at))]
        return batch._replace(at=at, seconds=seconds, marks=marks)

    def _add_span(self, at: int, until: int) -> None:
        """Joins the span with those that it touches, so that no two overlap."""
        touching = "FROM spans WHERE at <= ?2 AND until >= ?1"
        first, last = self.db.execute(f"SELECT min(at), max(until) {touching}", (at, until)).fetchone()
        self.db.execute(f"DELETE {touching}", (at, until))
        self.db.execute("INSERT INTO spans VALUES (?, ?)", (min(at, first or at), max(until, last or until)))

    def _sync_log(self) -> None:
        """After an error, ext4 still shows as writable, and drops the writes to an open file. Only a sync fails."""
        with (self.folder / f"{STORE_FILE}-wal").open("rb") as log:
            os.fdatasync(log)

    def write(self, batch: Batch) -> None:
        self._sync_log()  # not afterwards, when a failure would have the batch written twice
        db = self.db
        last = self.last_write()
        batch = self._without_overlap(batch, last)
        with self.transaction():
            for sighting in batch.runs:
                self._upsert_run(sighting)
            db.executemany(
                "INSERT INTO marks SELECT id, ?, ?, ?, ? FROM runs WHERE uid = ? "
                "ON CONFLICT DO UPDATE SET until = max(until, excluded.until)",
                [(mark.type, mark.key, mark.until, msgspec.msgpack.encode(mark), uid) for uid, mark in batch.marks],
            )
            if batch.at == batch.until:
                return
            db.execute("INSERT INTO seconds VALUES (NULL, ?, ?, ?)", (batch.at, batch.until, pack_blob(batch.seconds)))
            self._add_span(batch.at, batch.until)
            if last is None or (last.boot, last.offset) != (batch.boot, batch.offset):
                db.execute("INSERT OR REPLACE INTO clock VALUES (1, ?, ?)", (batch.boot, batch.offset))

    def checkpoints(self) -> dict[str, Checkpoint]:
        """Each pod's checkpoint in the last batch, by its UID."""
        row = self.db.execute("SELECT data FROM seconds ORDER BY id DESC LIMIT 1").fetchone()
        if row is None:
            return {}
        return {uid: seconds.checkpoint for uid, seconds in self.pods_in(row[0]) if seconds.checkpoint}
