"""Runs a read that is slow, or can hang, on a thread of its own, and hands over its latest result."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)


class SlowCollector(Generic[T]):
    def __init__(self, name: str, read: Callable[[], T], seconds_after: Callable[[T | None], float]) -> None:
        """`seconds_after` is given the latest result, and says how long to wait for the next."""
        self._name, self._read, self._seconds_after = name, read, seconds_after
        self.latest: T | None = None  # replaced whole, and never changed
        self._read_at = time.monotonic()

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._read_at

    def start(self) -> None:
        threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self.latest, self._read_at = self._read(), time.monotonic()
            except Exception:
                log.exception("Reading %s failed", self._name)
            time.sleep(self._seconds_after(self.latest))
