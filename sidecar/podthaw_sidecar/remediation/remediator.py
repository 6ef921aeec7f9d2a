"""Takes requests from the check to their outcome, and records each step."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import format_time, parse_time
from podthaw.api.stuck import ActionRecord, Evidence, Outcome, Request, StuckPod, StuckSpec
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence.observer import Observer
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.remediation.check import Refusal, RequestCheck
from podthaw_sidecar.remediation.executor import Begun, Executor, Impossible, executor_of
from podthaw_sidecar.stuck_status import OwnStatus

_FRESH_SECONDS = 20  # from the end of its own samples to the action


class Job(NamedTuple):
    record: StuckPod
    request: Request
    evidence: Evidence  # taken for this request
    status: OwnStatus

    def note(self, outcome: Outcome, detail: str) -> None:
        self.status.set_action(replace(self.status.actions[self.request.id], outcome=outcome, detail=detail))


class Remediator:
    def __init__(self, context: Context, pods: LocalPods, observer: Observer) -> None:
        self._tree, self._client = context.sampler.tree, context.client
        self._check = RequestCheck(context, pods, observer)

    def close_interrupted(self, spec: StuckSpec, status: OwnStatus) -> None:
        for action in [action for action in status.actions.values() if action.outcome == Outcome.STARTED]:
            begun = Begun(spec.pod_uid, action.target or "", self._client.now() - parse_time(action.at))
            outcome, detail = executor_of(action.action).resume(self._tree, begun)
            status.set_action(replace(action, outcome=outcome, detail=detail))

    def run(self, jobs: Iterable[Job], observed_at: float) -> None:
        """All take effect side by side, and each is verified even if a later one fails."""
        done: set[tuple[str, str]] = set()
        with ExitStack() as verifications:
            for job in jobs:
                if executor := self._begin(job, observed_at, done):
                    executor.carry_out()
                    verifications.callback(self._verify, job, executor, time.monotonic() + executor.verify_seconds)

    def _verify(self, job: Job, executor: Executor, deadline: float) -> None:
        job.note(*executor.verify(deadline))

    def _begin(self, job: Job, observed_at: float, done: set[tuple[str, str]]) -> Executor | None:
        """The executor, once the request is permitted and its start is on record."""
        request, permit = job.request, self._check.check(job.record, job.request, job.evidence)
        at = format_time(self._client.now())

        def open_with(outcome: Outcome, detail: str) -> None:
            target = request.target if isinstance(permit, Refusal) else permit.offer.target
            asked = (target, request.release, permit.requested_by)
            job.status.set_action(ActionRecord(request.id, request.action, at, outcome, detail, *asked))

        if isinstance(permit, Refusal):
            open_with(Outcome.REFUSED, permit.reason)
            return None
        try:
            if (remedy := (request.action, permit.offer.target)) in done:  # the evidence is from before that
                raise Impossible("The same was done a moment ago, for another pod.")
            executor = executor_of(request.action)(self._tree, permit)
        except Impossible as why:
            open_with(Outcome.REFUSED, str(why))
            return None
        if permit.dry_run:
            open_with(Outcome.DRY_RUN, f"Would {executor.plan()}.")
            return None
        open_with(Outcome.STARTED, f"About to {executor.plan()}.")
        recorded = False
        try:
            job.status.save()
            recorded = not job.status.unsaved and time.monotonic() - observed_at < _FRESH_SECONDS
        finally:
            if not recorded:
                job.note(Outcome.REFUSED, "The start could not be recorded in time, so nothing was done.")
        if recorded:
            done.add(remedy)
        return executor if recorded else None
