"""Which StuckPods are not retired, and when each is next looked at."""

import logging
import threading
import time

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import UNRESOLVED, Json
from podthaw.kube.client import ApiError
from podthaw.kube.loops import Loop
from podthaw.rules.actions.limits import ActionLimiter
from podthaw.rules.usage.budget import EVIDENCE_SHARE
from podthaw_operator.context import Context
from podthaw_operator.stuck.reconciler import Reconciler

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60  # kopf sends no event for what changed or vanished while its watch was down
_RETRY_SECONDS = 5


class WorkQueue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._reconcilers: dict[str, Reconciler] = {}
        self._due: dict[str, float] = {}
        self._limiter = ActionLimiter()
        self._resync_at = 0.0
        self.yielding = False  # set while StuckPods wait to be created, which is the more urgent
        self.loop = Loop("Working on stuck pods", self._step, 1)

    def reconcilers(self) -> list[Reconciler]:
        return list(self._reconcilers.values())

    def pod_uids(self) -> set[str]:
        return {reconciler.spec.pod_uid for reconciler in self.reconcilers() if reconciler.spec}

    def noticed(self, document: Json, deleted: bool = False) -> Reconciler | None:
        name = document["metadata"]["name"]
        with self._lock:
            if deleted:
                if (known := self._reconcilers.get(name)) and known.uid == document["metadata"]["uid"]:
                    self._forget(name)
                return None
            reconciler = self._reconcilers.get(name)
            if reconciler is None or reconciler.uid != document["metadata"]["uid"]:
                reconciler = self._reconcilers[name] = Reconciler(self._context, self._limiter, document)
            if reconciler.is_news(document["metadata"]["resourceVersion"]):
                self._due[name] = 0
        self.loop.wake()
        return reconciler

    def _forget(self, name: str) -> None:
        self._reconcilers.pop(name, None)
        self._due.pop(name, None)

    def reconsider(self, pod_uid: str | None = None, node: str | None = None) -> None:
        """The StuckPods of one pod, of one node, or all."""
        with self._lock:
            for name, reconciler in self._reconcilers.items():
                if reconciler.spec is None or (
                    pod_uid in (None, reconciler.spec.pod_uid) and node in (None, reconciler.spec.node_name)
                ):
                    self._due[name] = 0
        self.loop.wake()

    def _resync(self) -> None:
        before = set(self._reconcilers)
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
        unresolved = sum(reconciler.open for reconciler in self.reconcilers())
        least_probe_interval = unresolved / (EVIDENCE_SHARE * self._context.config.publishing.writes_per_second)
        for _, name in due:
            if self.yielding or not self._context.leading:
                return
            with self._lock:
                reconciler = self._reconcilers.get(name)
                self._due.pop(name, None)
            wait: float | None = _RETRY_SECONDS
            try:
                wait = reconciler.step(least_probe_interval) if reconciler else None
            except ApiError as error:
                if not error.about_one_object:
                    raise
                log.warning("Working on %s failed: %s", name, error)
                wait = 1 if error.status == 409 else _RETRY_SECONDS
            finally:
                with self._lock:
                    if self._reconcilers.get(name) is reconciler and wait is None:
                        self._forget(name)
                    elif name in self._reconcilers and wait is not None:
                        self._due.setdefault(name, time.monotonic() + wait)
