"""Background threads that outlive any failure of the API server.

A `Loop` runs a step regularly. A `WatchCache` lists a collection, and then keeps a reduced copy of it up to date with a
watch. After a failure both wait for an exponential `Backoff`, which also reports a lasting failure as a health problem.
"""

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

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCH_SECONDS = (60, 90)  # also how long a silently dead watch goes unnoticed
_MAX_BACKOFF_SECONDS = 20
_MIN_FAILURES_TO_REPORT = 4  # in a row


def start_thread(name: str, target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


@contextmanager
def log_object_errors(what: str) -> Iterator[None]:
    """For one object of many: a refusal that is only about it is logged, and does not end the step."""
    try:
        yield
    except ApiError as error:
        if not error.about_one_object:
            raise
        log.warning("%s failed: %s", what, error)


class Backoff:
    def __init__(self, what: str) -> None:
        self._what = what
        self._failures = 0
        self._last_error = ""
        self._failed_at = float("-inf")

    @property
    def problem(self) -> HealthProblem | None:
        """The problem to report while the failures go on."""
        is_recent = time.monotonic() - self._failed_at < 1.5 * _MAX_BACKOFF_SECONDS
        if self._failures < _MIN_FAILURES_TO_REPORT or not is_recent:
            return None
        return HealthProblem("Failing", f"{self._what} keeps failing: {clip(printable(mask(self._last_error)), 400)}")

    def succeeded(self) -> None:
        self._failures = 0
        self._last_error = ""

    def failed(self, error: Exception) -> float:
        """Logs the failure unless it repeats the last one, and returns the seconds to wait."""
        if str(error) != self._last_error:
            log.warning("%s failed: %s", self._what, error, exc_info=None if isinstance(error, ApiError) else error)
        self._failures += 1
        self._last_error = str(error)
        # An unreachable server is not reported, since the report could be written only once the outage is over.
        unreachable = isinstance(error, ApiError) and error.status == 0
        self._failed_at = float("-inf") if unreachable else time.monotonic()
        delay = min(_MAX_BACKOFF_SECONDS, 0.25 * 2.0 ** min(self._failures, 10)) * random.uniform(0.5, 1)
        return max(delay, error.retry_after if isinstance(error, ApiError) else 0)


class Loop:
    """Runs `step` every `seconds`, and sooner when woken."""

    def __init__(self, name: str, step: Callable[[], None], seconds: float) -> None:
        self.name = name
        self._step = step
        self.seconds = seconds  # a step may change it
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
                self._woken.wait(self.seconds)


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
        self._client = client
        self._kind = kind
        self._reduce = reduce
        self._on_change = on_change
        self._namespace = namespace
        self._metadata_only = metadata_only
        self._selectors = selectors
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
        backoff = self.backoff
        version = None
        while True:
            try:
                if version is None:
                    version = self._list()
                    self.listed = True
                    after_list()
                self.current = True
                started = time.monotonic()
                seconds = random.randint(*WATCH_SECONDS)
                for event in self._client.watch(
                    self._kind, self._namespace, self._metadata_only, version, seconds, **self._selectors
                ):
                    metadata = event["object"]["metadata"]
                    version = metadata["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._store(metadata["uid"], None if event["type"] == "DELETED" else event["object"])
                backoff.succeeded()
                time.sleep(max(0, started + 1 - time.monotonic()))  # in case the server ends each watch at once
            except Exception as error:
                self.current = False
                # A broken connection resumes; any answer but "busy" means that the version may be useless.
                if not isinstance(error, ApiError) or error.status not in (0, 429, 503):
                    version = None
                time.sleep(backoff.failed(error))

    def _list(self) -> str:
        missing = set(self._items)
        version = ""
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
