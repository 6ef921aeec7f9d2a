"""Keeps a reduced copy of a collection up to date."""

import logging
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from podthaw.api.kinds import Kind
from podthaw.api.record import Json
from podthaw.kube.client import ApiError, Client
from podthaw.kube.loops import Backoff, start_thread

T = TypeVar("T")
log = logging.getLogger(__name__)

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
