"""Keeps what the API says of one stuck pod, and asks again now and then."""

import threading
import time

from msgspec.structs import replace

from podthaw.api.objects import ApiFacts, DryRun
from podthaw.api.pods import Event, Pod
from podthaw.kube.dry_run import dry_run, worth_a_dry_run
from podthaw.kube.events import termination_events
from podthaw.rules.chain.facts import read_facts
from podthaw.rules.chain.objects import noting
from podthaw.rules.stuck.case import tells_of_stopping
from podthaw_operator.context import Context

_EVENTS_SECONDS = 15
_DRY_RUN_SECONDS = 30
_PATIENCE_SECONDS = 0.5  # a healthy API server answers well within this, and then the first diagnosis has the answer
_MOST_DRY_RUNS = 4  # at a time


class _DryRuns:
    """Each runs beside the queue: a webhook can take 30 s to fail, and a frozen pod must not wait for that."""

    _free = threading.Semaphore(_MOST_DRY_RUNS)
    _slow_until = 0.0

    def __init__(self, context: Context) -> None:
        self._context = context
        self._due = 0.0
        self._asked_about: tuple[object, ...] = ()
        self.answer: tuple[DryRun | None, list[str]] = (None, [])

    def refresh(self, pod: Pod) -> None:
        about = (pod.metadata.finalizers, pod.metadata.deletion_grace_period_seconds)
        if about != self._asked_about:
            self._asked_about, self._due, self.answer = about, 0, (None, [])
        if not worth_a_dry_run(pod) or time.monotonic() < self._due:
            return
        if self.answer == (None, []):
            self.answer = None, ["admission, whose answer to a dry run is still awaited"]
        if self._free.acquire(blocking=False):
            self._due, late = time.monotonic() + _DRY_RUN_SECONDS, threading.Event()
            thread = threading.Thread(target=self._ask, args=(pod, about, late), name="dry-run", daemon=True)
            thread.start()
            thread.join(0 if time.monotonic() < _DryRuns._slow_until else _PATIENCE_SECONDS)
            late.set()
            if thread.is_alive() and time.monotonic() >= _DryRuns._slow_until:
                _DryRuns._slow_until = time.monotonic() + _DRY_RUN_SECONDS

    def _ask(self, pod: Pod, about: tuple[object, ...], late: threading.Event) -> None:
        result, unasked, before = None, list[str](), self.answer
        try:
            with noting(unasked):
                result = dry_run(self._context.client, pod)
        finally:
            self._free.release()
        if result and before[0] and result.refusal == before[0].refusal:
            result = before[0]  # a new time alone is not worth a write
        if about == self._asked_about:
            self.answer = result, unasked
        if late.is_set() and self.answer != before:
            self._context.on_pod(pod.metadata.uid)


class Facts:
    def __init__(self, context: Context) -> None:
        self._context, self._dry_runs = context, _DryRuns(context)
        self._read_at = float("-inf")
        self._events: list[Event] = []
        self._facts = ApiFacts()

    def about(self, pod: Pod) -> tuple[list[Event], ApiFacts]:
        context = self._context
        if time.monotonic() - self._read_at > _EVENTS_SECONDS:
            self._events = termination_events(context.client, pod.metadata.namespace, pod.metadata.uid)
            self._facts = read_facts(pod, context.objects, any(map(tells_of_stopping, self._events)))
            self._read_at = time.monotonic()
        self._dry_runs.refresh(pod)
        answer, unasked = self._dry_runs.answer
        return self._events, replace(self._facts, dry_run=answer, unasked=self._facts.unasked + unasked)
