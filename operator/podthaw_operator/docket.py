"""Which StuckPods are not shelved, and when each is next looked at."""

import logging
import threading
import time

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import UNRESOLVED, Json
from podthaw.kube.client import ApiError
from podthaw.kube.loops import Loop
from podthaw.rules.budget import EVIDENCE_SHARE
from podthaw.rules.policy import ActionLimiter
from podthaw_operator.context import Context
from podthaw_operator.handling import Handler

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60  # kopf sends no event for what changed or vanished while its watch was down
_RETRY_SECONDS = 5


class Docket:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._handlers: dict[str, Handler] = {}
        self._due: dict[str, float] = {}
        self._limiter = ActionLimiter()
        self._resync_at = 0.0
        self.yielding = False  # set while StuckPods wait to be created, which is the more urgent
        self.loop = Loop("Working on stuck pods", self._step, 1)

    def handlers(self) -> list[Handler]:
        return list(self._handlers.values())

    def pod_uids(self) -> set[str]:
        return {handler.spec.pod_uid for handler in self.handlers() if handler.spec}

    def noticed(self, document: Json, deleted: bool = False) -> Handler | None:
        name = document["metadata"]["name"]
        with self._lock:
            if deleted:
                if (known := self._handlers.get(name)) and known.uid == document["metadata"]["uid"]:
                    self._forget(name)
                return None
            handler = self._handlers.get(name)
            if handler is None or handler.uid != document["metadata"]["uid"]:
                handler = self._handlers[name] = Handler(self._context, self._limiter, document)
            if handler.is_news(document["metadata"]["resourceVersion"]):
                self._due[name] = 0
        self.loop.wake()
        return handler

    def _forget(self, name: str) -> None:
        self._handlers.pop(name, None)
        self._due.pop(name, None)

    def reconsider(self, pod_uid: str | None = None, node: str | None = None) -> None:
        """The cases of one pod, of one node, or all."""
        with self._lock:
            for name, handler in self._handlers.items():
                if handler.spec is None or (
                    pod_uid in (None, handler.spec.pod_uid) and node in (None, handler.spec.node_name)
                ):
                    self._due[name] = 0
        self.loop.wake()

    def _resync(self) -> None:
        before = set(self._handlers)
        for document in self._context.client.items(STUCK_POD, metadata_only=True, labelSelector=UNRESOLVED):
            before.discard(document["metadata"]["name"])
            self.noticed(document)
        with self._lock:
            for name in before:
                self._forget(name)

    def _step(self) -> None:
        if not self._context.leading:
            return
        if time.monotonic() >= self._resync_at:
            self._resync()
            self._resync_at = time.monotonic() + _RESYNC_SECONDS
        with self._lock:
            due = sorted((at, name) for name, at in self._due.items() if at <= time.monotonic())
        open_cases = sum(handler.open for handler in self.handlers())
        pace = open_cases / (EVIDENCE_SHARE * self._context.config.publishing.writes_per_second)
        for _, name in due:
            if self.yielding or not self._context.leading:
                return
            with self._lock:
                handler = self._handlers.get(name)
                self._due.pop(name, None)
            wait: float | None = _RETRY_SECONDS
            try:
                wait = handler.step(pace) if handler else None
            except ApiError as error:
                if not error.about_one_object:
                    raise
                log.warning("Working on %s failed: %s", name, error)
                wait = 1 if error.status == 409 else _RETRY_SECONDS
            finally:
                with self._lock:
                    if self._handlers.get(name) is handler and wait is None:
                        self._forget(name)
                    elif name in self._handlers and wait is not None:
                        self._due.setdefault(name, time.monotonic() + wait)
