"""The work queue of StuckPods: which are not retired, when each is next due, and which goes first.

One thread steps all StuckPods, one at a time, so a record never has two steps in flight and the rate limit on actions
needs no lock. Watches do no work themselves. They only mark a StuckPod due, and however often that happens, it gets one
step, which reads the record again. Each step says how long to wait for the next. Every minute a list of all unresolved
records makes up for lost events.

Thousands of pods can be stuck at once, as when a finalizer's controller dies, and one frozen pod among them must not
wait for them all. So:

- Due StuckPods are taken by urgency, and then by how long they have been due. The order is worked out again every
  quarter of a second.
- Each urgency has its own share of the write budget for probes, so a crowd slows only its own probes.
- While the opener has StuckPods to create, only those that can end in an action are stepped.
- While a frozen pod waits for the rate limit, less urgent StuckPods leave the limit to it, unless they have a PodRelease.

An API error about one StuckPod delays only that one. Any other ends the pass, and the loop backs off.
"""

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
from podthaw.remedy.urgency import Urgency, min_probe_intervals
from podthaw_operator.context import OperatorContext
from podthaw_operator.releases.repairs import RepairReleases
from podthaw_operator.stuck.machine import State
from podthaw_operator.stuck.reconciler import Reconciler

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60  # kopf sends no event for what changed or vanished while its watch was down
_RETRY_SECONDS = 5
_SLICE_SECONDS = 0.25  # then the order is worked out anew, so that urgent work never waits for longer
# kopf's events lag behind in a crowd, so a few urgent StuckPods poll for the sidecar's answer.
_POLL_SECONDS = 1
_MAX_POLLED = 10


class WorkQueue:
    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._lock = threading.Lock()  # guards the two dictionaries, and is never held across a request
        self._reconcilers: dict[str, Reconciler] = {}
        self._due: dict[str, float] = {}
        self._limiter = ActionLimiter()
        self._repairs = RepairReleases(context, self._limiter)
        self._resync_at = 0.0
        self.yields_to_opener = False  # set while StuckPods wait to be created. Only an action is more urgent
        self.loop = Loop("Working on stuck pods", self._step, 1)

    def reconcilers(self) -> list[Reconciler]:
        return list(self._reconcilers.values())

    def pod_uids(self) -> set[str]:
        return {reconciler.spec.pod_uid for reconciler in self.reconcilers() if reconciler.spec}

    def on_event(self, document: Json, deleted: bool = False) -> Reconciler | None:
        """Take in a StuckPod from a watch, a list or the opener, and mark it due if it has changed."""
        name = document["metadata"]["name"]
        with self._lock:
            if deleted:
                if (known := self._reconcilers.get(name)) and known.uid == document["metadata"]["uid"]:
                    self._forget(name)
                return None
            reconciler = self._reconcilers.get(name)
            if reconciler is None or reconciler.uid != document["metadata"]["uid"]:
                reconciler = self._reconcilers[name] = Reconciler(self._context, self._limiter, document)
            if reconciler.has_changed(document["metadata"]["resourceVersion"]):
                self._make_due(name)
                with suppress(msgspec.ValidationError):
                    evidence = document.get("status", {}).get("evidence")
                    reconciler.raise_urgency(evidence and from_json(evidence, Evidence))
        self.loop.wake()
        return reconciler

    def _make_due(self, name: str) -> None:
        """Mark the StuckPod due now, unless it is due earlier."""
        self._due[name] = min(self._due.get(name, float("inf")), time.monotonic())

    def _forget(self, name: str) -> None:
        self._reconcilers.pop(name, None)
        self._due.pop(name, None)

    def reconsider(self, pod_uid: str | None = None, node: str | None = None) -> None:
        """Mark due the StuckPods of one pod, of one node, or with no argument all of them."""
        with self._lock:
            for name, reconciler in self._reconcilers.items():
                spec = reconciler.spec
                if spec is None or (pod_uid in (None, spec.pod_uid) and node in (None, spec.node_name)):
                    self._make_due(name)
                    reconciler.raise_urgency()
        self.loop.wake()

    def reconsider_one(self, name: str) -> None:
        with self._lock:
            if reconciler := self._reconcilers.get(name):
                self._make_due(name)
                reconciler.raise_urgency()
        self.loop.wake()

    def _resync(self) -> None:
        vanished = set(self._reconcilers)
        for document in self._context.client.items(STUCK_POD, metadata_only=True, labelSelector=UNRESOLVED):
            vanished.discard(document["metadata"]["name"])
            self.on_event(document)
        with self._lock:
            for name in vanished:
                self._forget(name)

    def _step(self) -> None:
        if not self._context.leading:
            return
        if time.monotonic() >= self._resync_at:
            self._resync()
            self._resync_at = time.monotonic() + _RESYNC_SECONDS
        self._repairs.step()
        now = time.monotonic()
        reconcilers = self.reconcilers()
        with self._lock:
            due = sorted((self._reconcilers[name].urgency, at, name) for name, at in self._due.items() if at <= now)
        urgencies = Counter(reconciler.urgency for reconciler in reconcilers if reconciler.is_open)
        intervals = min_probe_intervals(urgencies, self._context.config.publishing.writes_per_second)
        urgent_is_rate_limited = any(
            r.state is State.RATE_LIMITED and r.urgency == Urgency.DEFAULT_ACTION for r in reconcilers
        )
        for urgency, _, name in due:
            if not self._context.leading or (self.yields_to_opener and not urgency.ends_in_an_action):
                return
            if time.monotonic() > now + _SLICE_SECONDS:
                self.loop.wake()
                return
            yields_rate_limit = urgent_is_rate_limited and urgency > Urgency.DEFAULT_ACTION
            self._reconcile(name, intervals[urgency], yields_rate_limit, urgencies)

    def _reconcile(
        self, name: str, min_probe_interval: float, yields_rate_limit: bool, urgencies: Counter[Urgency]
    ) -> None:
        with self._lock:
            reconciler = self._reconcilers.get(name)
            self._due.pop(name, None)
        if reconciler is None:
            return
        wait: float | None = _RETRY_SECONDS
        try:
            wait = reconciler.step(min_probe_interval, yields_rate_limit)
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.warning("Working on %s failed: %s", name, error)
            wait = 1 if error.status == 409 else _RETRY_SECONDS
        else:
            one_of_few = reconciler.urgency.ends_in_an_action and urgencies[reconciler.urgency] <= _MAX_POLLED
            if wait and one_of_few and reconciler.awaits_the_sidecar:
                wait = min(wait, _POLL_SECONDS)
        finally:
            with self._lock:
                if self._reconcilers.get(name) is reconciler and wait is None:
                    self._forget(name)
                elif name in self._reconcilers and wait is not None:
                    self._due.setdefault(name, time.monotonic() + wait)
