"""The one thread that touches the store, so that a full, read-only, hung or corrupt disk costs nothing but the history.

Callers queue batches and queries, which run in order. No caller waits without a timeout. After a failure the batches
stay queued, and the next write tries again. A corrupt file is deleted and begun anew, and the lost span is recorded.
"""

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
from podthaw.history.model import Checkpoint
from podthaw.kube.watch import start_thread
from podthaw_sidecar.history import retention, store
from podthaw_sidecar.history.store import Batch, LastWrite, Store, UnsupportedFormat, error_code

T = TypeVar("T")
log = logging.getLogger(__name__)

HUNG_SECONDS = 60
_MAX_WAITING = 20  # batches, so that a disk which is full for five minutes loses nothing
_DAMAGE_REPORT_SECONDS = 3600  # for how long health reports damage after it was found
_RUNS_AT_ONCE = 200
_NO_ANSWER = "its store does not answer"
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class HistoryUnavailable(Exception):
    """The message completes the sentence "There is no history, because ..."."""


class HistoryWriter:
    def __init__(self, folder: Path, on_open: Callable[[dict[str, Checkpoint], LastWrite | None], None]) -> None:
        self._folder = folder
        self._on_open = on_open  # called once, with what the previous sidecar left
        self._store: Store | None = None
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._waiting: deque[Batch] = deque()
        self._busy_since: float | None = None
        self._failure: str | None = None
        self._damaged_at = float("-inf")
        self._damage_message = ""
        self._is_locked = False
        self._resumed = False
        self._has_written = False
        self._began_at: int | None = None  # of the first batch that went into an empty store
        self.had_history = False  # True if something outside the file shows that this folder held a history
        self.cap_bytes: int | None = None  # until the settings have come
        self.bytes_on_disk: int | None = None
        self.losses = 0  # rises whenever rows of pods may be lost, so that the recorder sends them all again
        start_thread("history-store", self._work)

    def _work(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                self._busy_since = time.monotonic()
                try:
                    result = job()
                except Exception as error:
                    reason = self._handle_failure(error)
                    self._busy_since = None
                    future.set_exception(HistoryUnavailable(reason))
                else:
                    self._busy_since = None
                    future.set_result(result)

    def _submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _close(self) -> None:
        opened = self._store
        self._store = None
        self.bytes_on_disk = None
        if opened:
            opened.db.close()

    def _remove(self) -> None:
        self._close()
        store.remove(store.files_in(self._folder))
        self.losses += 1

    def _report_damage(self, message: str) -> None:
        self._damage_message = message
        self._damaged_at = time.monotonic()

    def _handle_failure(self, error: Exception) -> str:
        """Logs the error, closes or deletes the file as the error calls for, and returns the reason for the user."""
        reason = (error.strerror if isinstance(error, OSError) else None) or first_line(error)
        self._is_locked = error_code(error) == sqlite3.SQLITE_BUSY
        if reason != self._failure:
            expected = isinstance(error, (OSError, sqlite3.Error, UnsupportedFormat))
            log.warning("The history failed: %s", reason, exc_info=None if expected else error)
        self._failure = reason
        try:
            if error_code(error) in _CORRUPT:
                self._remove()
                self.had_history = True
                self._report_damage("The history's file was corrupt, so it was deleted and begun anew.")
            elif error_code(error) != sqlite3.SQLITE_FULL:  # a full store can still be read
                self._close()
        except (OSError, sqlite3.Error) as second:
            self._failure = f"{reason}, and then: {first_line(second)}"
        return f"its store fails: {self._failure}"

    def _check_file(self, opened: Store) -> None:
        """SQLite goes on writing to a file that was deleted, replaced or emptied under it."""
        try:
            file = (self._folder / store.STORE_FILE).stat()
        except FileNotFoundError:
            self._remove()
            return
        if file.st_ino != opened.inode:  # perhaps another sidecar's by now, so it is not removed
            self._close()
            self.losses += 1
        elif file.st_size < opened.min_file_bytes:
            self._remove()
        else:
            opened.min_file_bytes = file.st_size

    def _open(self) -> Store:
        if self._store:
            self._check_file(self._store)
        if self._store is None:
            self._store = Store(self._folder)
            if not self._resumed:
                self._resumed = True
                self._on_open(self._store.checkpoints(), self._store.last_write())
        return self._store

    def _open_if_present(self) -> None:
        if (self._folder / store.STORE_FILE).exists():
            self._open()

    def _write(self, opened: Store, batch: Batch) -> None:
        if opened.is_empty:
            self._began_at = batch.at
            self.had_history = self.had_history or self._has_written or (self._folder / store.MARKER_FILE).exists()
        if len(batch.runs) > _RUNS_AT_ONCE:  # at a start, the node's finished pods may be more than the cap holds
            ended = [sighting for sighting in batch.runs if sighting.run.ending]
            for first in range(0, len(ended), _RUNS_AT_ONCE):
                opened.write_runs(ended[first : first + _RUNS_AT_ONCE])
                retention.make_room(opened, batch.until)
            batch = batch._replace(runs=[sighting for sighting in batch.runs if not sighting.run.ending])
        opened.write(batch)
        self._has_written = True

    def _check_for_damage(self, opened: Store) -> None:
        if self._began_at is not None and self.had_history:
            opened.write_lost_span(0, self._began_at)
            self._began_at = None
            message = "The history's file was deleted, emptied or corrupt, so the history has begun anew."
            self._report_damage(message)
        if opened.damaged_rows:
            self._report_damage("A part of the history is damaged, and is left out.")
            opened.damaged_rows = 0
            self.losses += 1  # the damaged row may be that of a running pod

    def _turn_off(self) -> None:
        self._waiting.clear()
        self._remove()
        store.remove([self._folder / store.MARKER_FILE])
        self._began_at = None
        self._has_written = self.had_history = False

    def _write_waiting(self) -> None:
        if self.cap_bytes == 0:
            self._turn_off()
        elif self.cap_bytes and self._waiting:
            opened = self._open()
            opened.limit_to(self.cap_bytes)
            while self._waiting:
                batch = self._waiting[0]
                try:
                    self._write(opened, batch)
                    self._waiting.popleft()
                finally:  # also after a failed write, since this may make room for the next try
                    retention.age_store(opened, batch.until)
            self.bytes_on_disk = opened.bytes_on_disk
            self._check_for_damage(opened)
            if not (marker := self._folder / store.MARKER_FILE).exists():
                marker.touch(0o600)
        self._failure = None

    @property
    def _hung_seconds(self) -> int:
        since = self._busy_since
        busy = 0 if since is None else int(time.monotonic() - since)
        return busy if busy > HUNG_SECONDS else 0

    def resume(self, seconds: float) -> None:
        """Waits a moment for the previous sidecar's checkpoints, so that the first status includes them."""
        with suppress(HistoryUnavailable, TimeoutError):  # the first write opens it too
            self._submit(self._open_if_present).result(seconds)

    def add(self, batch: Batch | None) -> None:
        """Queues a batch, and never waits. With None it only retries the queue and applies the cap."""
        if batch and len(self._waiting) < _MAX_WAITING:
            self._waiting.append(batch)
        elif batch:
            self.losses += 1
        if self._jobs.qsize() < 2:
            self._submit(self._write_waiting)

    def flush(self, seconds: float) -> None:
        """Waits until the queued batches have been written."""
        with suppress(HistoryUnavailable, TimeoutError):
            self._submit(lambda: None).result(seconds)

    def ask(self, query: Callable[[Store], T], seconds: float) -> T:
        """Runs the query on the writer's thread, after all batches that were queued before it."""

        def answer() -> T:
            return query(self._open())

        if self.cap_bytes == 0:
            raise HistoryUnavailable("it is turned off")
        if self._hung_seconds:
            raise HistoryUnavailable(_NO_ANSWER)
        future = self._submit(answer)
        try:
            result = future.result(seconds)
        except TimeoutError:
            future.cancel()
            raise HistoryUnavailable(_NO_ANSWER) from None
        if self._waiting and self._failure:  # the answer would lack the latest seconds
            raise HistoryUnavailable(f"its store fails: {self._failure}")
        return result

    @property
    def problem(self) -> HealthProblem | None:
        unaffected = "Everything but the history works."
        if seconds := self._hung_seconds:
            return HealthProblem("HistoryHangs", f"The history's disk has not answered for {seconds} s. {unaffected}")
        if self._failure:
            advice = "Mend the disk, or set history.path; history.maxMebibytes: 0 deletes the history."
            if self._is_locked:
                advice = "Another process holds the file, such as a second sidecar on this node: end that one."
            return HealthProblem(
                "HistoryFails", f"The history is not being kept: {self._failure}. {unaffected} {advice}"
            )
        if time.monotonic() - self._damaged_at < _DAMAGE_REPORT_SECONDS:
            return HealthProblem("HistoryDamaged", self._damage_message)
        return None
