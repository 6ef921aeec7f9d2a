"""MERGED"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import msgspec

from podthaw.api.health import HealthProblem
from podthaw.api.kinds import Kind
from podthaw.api.record import Json
from podthaw.kube.client import ApiError, Client
from podthaw.masking import mask
from podthaw.text import clip, printable

# MERGED: Loops that outlive any failure of the API server.

log = logging.getLogger(__name__)
_LONGEST_BACKOFF_SECONDS = 20
_PASSING_FAILURES = 4


def start_thread(name: str, target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


@contextmanager
def apart_from_the_others(what: str) -> Iterator[None]:
    """For one object of many: a refusal that is only about it is logged, and does not end the step."""
    try:
        yield
    except ApiError as error:
        if not error.about_one_object:
            raise
        log.warning("%s failed: %s", what, error)


class Backoff:
    def __init__(self, what: str) -> None:
        self._what, self._failures, self._logged = what, 0, ""
        self._failed_at = float("-inf")

    @property
    def problem(self) -> HealthProblem | None:
        """While it fails again and again."""
        lately = time.monotonic() - self._failed_at < 1.5 * _LONGEST_BACKOFF_SECONDS
        if self._failures < _PASSING_FAILURES or not lately:
            return None
        return HealthProblem("Failing", f"{self._what} keeps failing: {clip(printable(mask(self._logged)), 400)}")

    def succeeded(self) -> None:
        self._failures, self._logged = 0, ""

    def failed(self, error: Exception) -> float:
        """Logs the failure, once in a row, and returns the seconds to wait."""
        if str(error) != self._logged:
            log.warning("%s failed: %s", self._what, error, exc_info=None if isinstance(error, ApiError) else error)
        self._failures, self._logged = self._failures + 1, str(error)
        unreachable = (
            isinstance(error, ApiError) and error.status == 0
        )  # which nobody could be told of until it is over
        self._failed_at = float("-inf") if unreachable else time.monotonic()
        delay = min(_LONGEST_BACKOFF_SECONDS, 0.25 * 2.0 ** min(self._failures, 10)) * random.uniform(0.5, 1)
        return max(delay, error.retry_after if isinstance(error, ApiError) else 0)


class Loop:
    """Runs `step` every `seconds`, and sooner when woken."""

    def __init__(self, name: str, step: Callable[[], None], seconds: float) -> None:
        self.name, self._step, self._seconds = name, step, seconds
        self.backoff = Backoff(name)
        self._woken = threading.Event()
        self._step_began: float | None = None

    def start(self) -> None:
        start_thread(self.name, self._run)

    def wake(self, *_: object) -> None:
        self._woken.set()

    def hung(self, seconds: float) -> bool:
        began = self._step_began
        return began is not None and time.monotonic() - began > seconds

    def _run(self) -> None:
        backoff = self.backoff
        while True:
            self._woken.clear()
            self._step_began = time.monotonic()
            try:
                self._step()
            except Exception as error:
                self._step_began = None
                time.sleep(backoff.failed(error))
            else:
                self._step_began = None
                backoff.succeeded()
                self._woken.wait(self._seconds)


# MERGED: Keeps a reduced copy of a collection up to date.

T = TypeVar("T")


WATCH_SECONDS = (60, 90)  # also how long a silently dead watch goes unnoticed


class WatchCache(Generic[T]):
    """Objects by UID, each as `reduce` returns it; those for which it returns None are not kept."""

    def __init__(
        self,
        client: Client,
        kind: Kind,
        reduce: Callable[[Json], T | None],
        on_change: Callable[[T | None, T | None], None] = lambda old, new: None,
        namespace: str | None = None,
        metadata_only: bool = False,
        **selectors: object,
    ) -> None:
        self._client, self._kind, self._reduce, self._on_change = client, kind, reduce, on_change
        self._namespace, self._metadata_only, self._selectors = namespace, metadata_only, selectors
        self._items: dict[str, T] = {}
        self.backoff = Backoff(f"Watching {kind.plural}")
        self.listed = False  # whether it has ever been complete
        self.current = False  # whether it is being watched now

    def start(self, after_list: Callable[[], object] = lambda: None) -> None:
        start_thread(f"watch-{self._kind.plural}", lambda: self._run(after_list))

    def get(self, uid: str) -> T | None:
        return self._items.get(uid)

    def values(self) -> list[T]:
        return list(self._items.values())

    def _run(self, after_list: Callable[[], object]) -> None:
        backoff, version = self.backoff, None
        while True:
            try:
                if version is None:
                    version, self.listed = self._list(), True
                    after_list()
                self.current = True
                started, seconds = time.monotonic(), random.randint(*WATCH_SECONDS)
                for event in self._client.watch(
                    self._kind, self._namespace, self._metadata_only, version, seconds, **self._selectors
                ):
                    metadata = event["object"]["metadata"]
                    version = metadata["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._store(metadata["uid"], None if event["type"] == "DELETED" else event["object"])
                backoff.succeeded()
                time.sleep(max(0, started + 1 - time.monotonic()))  # a server that ends watches at once
            except Exception as error:
                self.current = False
                # A broken connection resumes; any answer but "busy" means that the version may be useless.
                if not isinstance(error, ApiError) or error.status not in (0, 429, 503):
                    version = None
                time.sleep(backoff.failed(error))

    def _list(self) -> str:
        missing, version = set(self._items), ""
        for page, items in self._client.streamed_pages(
            self._kind, self._namespace, self._metadata_only, **self._selectors
        ):
            for document in items:
                missing.discard(document["metadata"]["uid"])
                self._store(document["metadata"]["uid"], document)
            version = page["metadata"]["resourceVersion"]
        for uid in missing:
            self._store(uid, None)
        return version

    def _store(self, uid: str, document: Json | None) -> None:
        try:
            new = None if document is None else self._reduce(document)
        except msgspec.ValidationError as error:
            log.warning("Ignoring a change of %s %s: %s", self._kind.name, uid, error)
            return
        old = self._items.get(uid)
        if new is None:
            self._items.pop(uid, None)
        else:
            self._items[uid] = new
        if old != new:
            self._on_change(old, new)
