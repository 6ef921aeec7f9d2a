"""The SQLite file. docs/history.md describes its tables, and `podthaw.rules.history.model` what their blobs hold."""

import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from podthaw.rules.history.model import FORMAT, Carry, Mark, Run, Seconds
from podthaw.rules.history.runs import updated

T = TypeVar("T")

NAME = "history.db"
PAGE = 4096
_LEAST_BYTES = 16 << 20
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


class Sighting(NamedTuple):
    run: Run
    at: int
    until: int


class Batch(NamedTuple):
    """A few seconds of the whole node."""

    at: int
    until: int
    seconds: Mapping[str, Seconds]  # by the pod's UID
    runs: list[Sighting]  # those that are new or have changed
    marks: list[tuple[str, Mark]]


class OtherFormat(Exception):
    pass


def files_in(folder: Path) -> list[Path]:
    return [folder / f"{NAME}{suffix}" for suffix in ("-wal", "-journal", "-shm", "")]


def remove(folder: Path) -> None:
    for path in files_in(folder):
        if path.exists():  # a read-only filesystem refuses even to unlink what is not there
            path.unlink()


def pack(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


class Store:
    """For one thread. It holds the file's lock for as long as it is open."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.room_bytes, self.damaged_rows = folder, 0, 0
        (folder / NAME).touch(0o600)
        self.db = sqlite3.connect(folder / NAME, timeout=0, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.db.close()
            raise

    def _prepare(self) -> None:
        # With an exclusive lock the log needs no mapped file, through which a failing disk would raise SIGBUS.
        self.db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (found := self.one("PRAGMA user_version")) not in (0, FORMAT):
            raise OtherFormat(f"it has format {found}, and this release reads format {FORMAT}")
        settings = {"page_size": PAGE, "auto_vacuum": "INCREMENTAL"} if not found else {}
        settings |= {"journal_mode": "WAL", "synchronous": "NORMAL", "secure_delete": "OFF", "temp_store": "MEMORY"}
        # The kernel caches the file too, so 128 KiB cost no more writes than a larger cache does.
        settings |= {"cache_size": -128, "wal_autocheckpoint": 256, "journal_size_limit": 1 << 20}
        for name, value in settings.items():
            self.db.execute(f"PRAGMA {name} = {value}").fetchall()
        if not found:
            self.db.executescript(_SCHEMA)

    def one(self, statement: str, *values: object) -> int:
        row = self.db.execute(statement, values).fetchone()
        return int(row[0] or 0) if row else 0

    def limit_to(self, cap_bytes: int) -> None:
        """SQLite refuses to grow beyond it, and `aging` makes room before that."""
        self.room_bytes = max(_LEAST_BYTES, cap_bytes) - _LOG_BYTES
        self.one(f"PRAGMA max_page_count = {self.room_bytes // PAGE}")

    @property
    def used_bytes(self) -> int:
        return (self.one("PRAGMA page_count") - self.one("PRAGMA freelist_count")) * PAGE

    @property
    def bytes_on_disk(self) -> int:
        return sum(path.stat().st_size for path in files_in(self.folder) if path.exists())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self.db.execute("BEGIN IMMEDIATE")
        with self.db:
            yield

    def edge(self, table: str) -> int:
        """From when that table is complete."""
        return self.one("SELECT at FROM edges WHERE name = ?", table)

    def unpack(self, data: bytes, kind: type[T], compressed: bool = True) -> T | None:
        """One damaged row costs only itself."""
        try:
            return msgspec.msgpack.decode(zlib.decompress(data) if compressed else data, type=kind)
        except (zlib.error, msgspec.DecodeError, ValueError, TypeError):
            self.damaged_rows += 1
            return None

    def packed_pods_in(self, data: bytes) -> dict[str, msgspec.Raw]:
        return self.unpack(data, dict[str, msgspec.Raw]) or {}

    def seconds_in(self, packed: msgspec.Raw) -> Seconds | None:
        return self.unpack(bytes(packed), Seconds, compressed=False)

    def pods_in(self, data: bytes, wanted: Mapping[str, object] | None = None) -> Iterator[tuple[str, Seconds]]:
        for uid, packed in self.packed_pods_in(data).items():
            if (wanted is None or uid in wanted) and (seconds := self.seconds_in(packed)):
                yield uid, seconds

    def run(self, uid: str) -> tuple[int, Run] | None:
        row = self.db.execute("SELECT id, data FROM runs WHERE uid = ?", (uid,)).fetchone()
        run = row and self.unpack(row[1], Run, compressed=False)
        return (row[0], run) if run else None

    def _note(self, sighting: Sighting) -> None:
        known = self.run(sighting.run.uid)
        run = updated(known[1] if known else None, sighting.run)
        self.db.execute(
            "INSERT INTO runs (uid, namespace, name, at, until, data) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE "
            "SET at = min(at, excluded.at), until = max(until, excluded.until), data = excluded.data",
            (run.uid, run.namespace, run.name, sighting.at, sighting.until, msgspec.msgpack.encode(run)),
        )

    def _sync_log(self) -> None:
        """After an error ext4 still shows as writable, takes writes to an open file, and drops them. Only a sync fails."""
        with (self.folder / f"{NAME}-wal").open("rb") as log:
            os.fdatasync(log)

    def write(self, batch: Batch) -> None:
        self._sync_log()  # not afterwards, when a failure would have the batch written twice
        db = self.db
        with self.transaction():
            for sighting in batch.runs:
                self._note(sighting)
            db.executemany(
                "INSERT INTO marks SELECT id, ?, ?, ?, ? FROM runs WHERE uid = ? "
                "ON CONFLICT DO UPDATE SET until = max(until, excluded.until)",
                [(mark.type, mark.key, mark.until, msgspec.msgpack.encode(mark), uid) for uid, mark in batch.marks],
            )
            db.execute("INSERT INTO seconds VALUES (NULL, ?, ?, ?)", (batch.at, batch.until, pack(batch.seconds)))
            goes_on = "UPDATE spans SET until = max(until, ?2) WHERE at <= ?1 AND until >= ?1"
            if not db.execute(goes_on, (batch.at, batch.until)).rowcount:
                db.execute("INSERT OR REPLACE INTO spans VALUES (?, ?)", (batch.at, batch.until))

    def carried(self) -> dict[str, Carry]:
        """From the last batch."""
        row = self.db.execute("SELECT data FROM seconds ORDER BY id DESC LIMIT 1").fetchone()
        return {uid: seconds.carry for uid, seconds in (self.pods_in(row[0]) if row else ()) if seconds.carry}
