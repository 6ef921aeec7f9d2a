"""Keeps the store on a thread of its own, so that a full, read-only, hung or corrupt one costs the history alone."""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

from podthaw.api.health import HealthProblem
from podthaw.errors import first_line
from podthaw.history.model import Carry
from podthaw.kube.watch import start_thread
from podthaw_sidecar.history import retention, store
from podthaw_sidecar.history.store import Batch, LastWrite, OtherFormat, Store, error_code

T = TypeVar("T")
log = logging.getLogger(__name__)

HUNG_SECONDS = 60
_MOST_WAITING = 20  # batches, so that a disk which is full for five minutes loses nothing
_TOLD_SECONDS = 3600  # of damage that is over
_RUNS_AT_ONCE = 200
_SILENT = "its store does not answer"
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Unavailable(Exception):
    """Its text completes "There is no history, because ..."."""


class Keeper:
    def __init__(self, folder: Path, on_open: Callable[[dict[str, Carry], LastWrite | None], None]) -> None:
        self._folder, self._on_open = folder, on_open
        self._store: Store | None = None
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._waiting: deque[Batch] = deque()
        self._busy_since: float | None = None
        self._trouble: str | None = None
        self._damage = float("-inf"), ""
        self._is_locked = False
        self._resumed = False
        self._has_written = False
        self._began_at: int | None = None  # of the first batch that went into an empty store
        self.had_history = False  # True if something outside the file shows that this folder held a history
        self.cap_bytes: int | None = None  # until the settings have come
        self.bytes_on_disk: int | None = None
        self.losses = 0  # counts the times that what it was told of pods has not reached the file, or has left it
        start_thread("history-store", self._work)

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                try:
                    result = job()
                except Exception as error:
                    reason, self._busy_since = self._failed(error), None
                    future.set_exception(Unavailable(reason))
                else:
                    self._busy_since = None
                    future.set_result(result)

    def _submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _close(self) -> None:
        opened, self._store, self.bytes_on_disk = self._store, None, None
        if opened:
            opened.db.close()

    def _remove(self) -> None:
        self._close()
        store.remove(store.files_in(self._folder))
        self.losses += 1

    def _failed(self, error: Exception) -> str:
        reason = (error.strerror if isinstance(error, OSError) else None) or first_line(error)
        self._is_locked = error_code(error) == sqlite3.SQLITE_BUSY
        if reason != self._trouble:
            expected = isinstance(error, (OSError, sqlite3.Error, OtherFormat))
            log.warning("The history failed: %s", reason, exc_info=None if expected else error)
        self._trouble = reason
        try:
            if error_code(error) in _CORRUPT:
                self._remove()
                self.had_history = True
                self._damage = time.monotonic(), "The history's file was corrupt, so it was deleted and begun anew."
            elif error_code(error) != sqlite3.SQLITE_FULL:  # what is there can still be read from a full one
                self._close()
        except (OSError, sqlite3.Error) as second:
            self._trouble = f"{reason}, and then: {first_line(second)}"
        return f"its store fails: {self._trouble}"

    def _check_file(self, opened: Store) -> None:
        """SQLite goes on writing to a file that was deleted, replaced or emptied under it."""
        try:
            file = (self._folder / store.NAME).stat()
        except FileNotFoundError:
            self._remove()
            return
        if file.st_ino != opened.inode:  # perhaps another sidecar's by now, so it is not removed
            self._close()
            self.losses += 1
        elif file.st_size < opened.least_file_bytes:
            self._remove()
        else:
            opened.least_file_bytes = file.st_size

    def _open(self) -> Store:
        if self._store:
            self._check_file(self._store)
        if self._store is None:
            self._store = Store(self._folder)
            if not self._resumed:
                self._resumed = True
                self._on_open(self._store.carried(), self._store.last_write())
        return self._store

    def _write(self, opened: Store, batch: Batch) -> None:
        if opened.is_empty:
            self._began_at = batch.at
            self.had_history = self.had_history or self._has_written or (self._folder / store.MARKER).exists()
        if len(batch.runs) > _RUNS_AT_ONCE:  # at a start, the node's finished pods may be more than the cap holds
            ended = [sighting for sighting in batch.runs if sighting.run.ending]
            for first in range(0, len(ended), _RUNS_AT_ONCE):
                opened.note_runs(ended[first : first + _RUNS_AT_ONCE])
                retention.make_room(opened, batch.until)
            batch = batch._replace(runs=[sighting for sighting in batch.runs if not sighting.run.ending])
        opened.write(batch)
        self._has_written = True

    def _note_damage(self, opened: Store) -> None:
        if self._began_at is not None and self.had_history:
            opened.note_lost(0, self._began_at)
            self._began_at = None
            message = "The history's file was deleted, emptied or corrupt, so the history has begun anew."
            self._damage = time.monotonic(), message
        if opened.damaged_rows:
            self._damage = time.monotonic(), "A part of the history is damaged, and is left out."
            opened.damaged_rows = 0
            self.losses += 1  # the damaged row may be that of a running pod

    def _turn_off(self) -> None:
        self._waiting.clear()
        self._remove()
        store.remove([self._folder / store.MARKER])
        self._began_at = None
        self._has_written = self.had_history = False

    def _write_waiting(self) -> None:
        if self.cap_bytes == 0:
            self._turn_off()
        elif self.cap_bytes and self._waiting:
            opened = self._open()
            opened.limit_to(self.cap_bytes)
            while self._waiting:
                try:
                    self._write(opened, batch := self._waiting[0])
                    self._waiting.popleft()
                finally:  # also after a failure, for which it may make room
                    retention.age(opened, batch.until)
            self.bytes_on_disk = opened.bytes_on_disk
            self._note_damage(opened)
            if not (marker := self._folder / store.MARKER).exists():
                marker.touch(0o600)
        self._trouble = None

    @property
    def _hung_seconds(self) -> int:
        since = self._busy_since
        busy = 0 if since is None else int(time.monotonic() - since)
        return busy if busy > HUNG_SECONDS else 0

    def resume(self, seconds: float) -> None:
        """Waits a moment for what the last sidecar left, so that the first status has it."""
        with suppress(Unavailable, TimeoutError):  # the first write opens it too
            self._submit(lambda: (self._folder / store.NAME).exists() and self._open()).result(seconds)

    def add(self, batch: Batch | None) -> None:
        """It never waits."""
        if batch and len(self._waiting) < _MOST_WAITING:
            self._waiting.append(batch)
        elif batch:
            self.losses += 1
        if self._jobs.qsize() < 2:
            self._submit(self._write_waiting)

    def settle(self, seconds: float) -> None:
        """Waits for what was added to be written."""
        with suppress(Unavailable, TimeoutError):
            self._submit(lambda: None).result(seconds)

    def ask(self, question: Callable[[Store], T], seconds: float) -> T:
        """After all that was added before."""

        def answer() -> T:
            return question(self._open())

        if self.cap_bytes == 0:
            raise Unavailable("it is turned off")
        if self._hung_seconds:
            raise Unavailable(_SILENT)
        future = self._submit(answer)
        try:
            result = future.result(seconds)
        except TimeoutError:
            future.cancel()
            raise Unavailable(_SILENT) from None
        if self._waiting and self._trouble:  # the answer would lack the latest seconds
            raise Unavailable(f"its store fails: {self._trouble}")
        return result

    @property
    def problem(self) -> HealthProblem | None:
        rest = "Everything but the history works."
        if seconds := self._hung_seconds:
            return HealthProblem("HistoryHangs", f"The history's disk has not answered for {seconds} s. {rest}")
        if self._trouble:
            advice = "Mend the disk, or set history.path; history.maxMebibytes: 0 deletes the history."
            if self._is_locked:
                advice = "Another process holds the file, such as a second sidecar on this node: end that one."
            return HealthProblem("HistoryFails", f"The history is not being kept: {self._trouble}. {rest} {advice}")
        if time.monotonic() - self._damage[0] < _TOLD_SECONDS:
            return HealthProblem("HistoryDamaged", self._damage[1])
        return None
