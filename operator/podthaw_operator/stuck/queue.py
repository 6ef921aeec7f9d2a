"""Which StuckPods are not retired, when each is next looked at, and which goes first."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress

import msgspec

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import UNRESOLVED, Json, from_json
from podthaw.api.stuck import Evidence
from podthaw.kube.client import ApiError
from podthaw.kube.watch import Loop
from podthaw.remedy.policy import ActionLimiter
from podthaw.remedy.urgency import Urgency, least_probe_intervals
from podthaw_operator.context import Context
from podthaw_operator.stuck.observation import State
from podthaw_operator.stuck.reconciler import Reconciler

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60  # kopf sends no event for what changed or vanished while its watch was down
_RETRY_SECONDS = 5
_SLICE_SECONDS = 0.25  # then the order is worked out anew, so that urgent work never waits for longer
_POLL_SECONDS, _MOST_POLLED = 1, 10  # kopf's events lag behind in a crowd, so a few urgent StuckPods do without


class WorkQueue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()  # guards the two dictionaries, and is never held across a request
        self._reconcilers: dict[str, Reconciler] = {}
        self._due: dict[str, float] = {}
        self._limiter = ActionLimiter()
        self._resync_at = 0.0
        self.yielding = False  # set while StuckPods wait to be created, which only an action is more urgent than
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
                self._make_due(name)
                with suppress(msgspec.ValidationError):
                    evidence = document.get("status", {}).get("evidence")
                    reconciler.glance(evidence and from_json(evidence, Evidence))
        self.loop.wake()
        return reconciler

    def _make_due(self, name: str) -> None:
        """One that is due already keeps its place."""
        self._due[name] = min(self._due.get(name, float("inf")), time.monotonic())

    def _forget(self, name: str) -> None:
        self._reconcilers.pop(name, None)
        self._due.pop(name, None)

    def reconsider(self, pod_uid: str | None = None, node: str | None = None) -> None:
        """The StuckPods of one pod, of one node, or all."""
        with self._lock:
            for name, reconciler in self._reconcilers.items():
                spec = reconciler.spec
                if spec is None or (pod_uid in (None, spec.pod_uid) and node in (None, spec.node_name)):
                    self._make_due(name)
                    reconciler.glance()
        self.loop.wake()

    def reconsider_one(self, name: str) -> None:
        with self._lock:
            if reconciler := self._reconcilers.get(name):
                self._make_due(name)
                reconciler.glance()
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
        now, reconcilers = time.monotonic(), self.reconcilers()
        with self._lock:
            due = sorted((self._reconcilers[name].urgency, at, name) for name, at in self._due.items() if at <= now)
        urgencies = Counter(reconciler.urgency for reconciler in reconcilers if reconciler.open)
        intervals = least_probe_intervals(urgencies, self._context.config.publishing.writes_per_second)
        first_in_line = min((r.urgency for r in reconcilers if r.state is State.RATE_LIMITED), default=Urgency.ROUTINE)
        for urgency, _, name in due:
            if not self._context.leading or (self.yielding and not urgency.ends_in_an_action):
                return
            if time.monotonic() > now + _SLICE_SECONDS:
                self.loop.wake()
                return
            gives_way = urgency > first_in_line == Urgency.DEFAULT_ACTION
            self._reconcile(name, intervals[urgency], gives_way, urgencies)

    def _reconcile(self, name: str, least_probe_interval: float, gives_way: bool, urgencies: Counter[Urgency]) -> None:
        with self._lock:
            reconciler = self._reconcilers.get(name)
            self._due.pop(name, None)
        if reconciler is None:
            return
        wait: float | None = _RETRY_SECONDS
        try:
            wait = reconciler.step(least_probe_interval, gives_way)
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.warning("Working on %s failed: %s", name, error)
            wait = 1 if error.status == 409 else _RETRY_SECONDS
        else:
            one_of_few = reconciler.urgency.ends_in_an_action and urgencies[reconciler.urgency] <= _MOST_POLLED
            if wait and one_of_few and reconciler.awaits_the_sidecar:
                wait = min(wait, _POLL_SECONDS)
        finally:
            with self._lock:
                if self._reconcilers.get(name) is reconciler and wait is None:
                    self._forget(name)
                elif name in self._reconcilers and wait is not None:
                    self._due.setdefault(name, time.monotonic() + wait)
