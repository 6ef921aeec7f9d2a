"""Takes requests from the check to their outcome, and records each step."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from podthaw.api.stuck import Evidence, Outcome, Request, StuckSpec
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence.observer import Observer
from podthaw_sidecar.remediation.check import Refusal, RequestCheck
from podthaw_sidecar.remediation.executor import Executor, load_executors
from podthaw_sidecar.stuck_status import OwnStatus

_VERIFY_SECONDS = 5
_FRESH_SECONDS = 20  # from the end of its own samples to the action


class Job(NamedTuple):
    spec: StuckSpec
    request: Request
    evidence: Evidence  # taken for this request
    status: OwnStatus

    def note(self, outcome: Outcome, detail: str) -> None:
        self.status.set_action(self.request.id, self.request.action, outcome, detail)


class Remediator:
    def __init__(self, context: Context, observer: Observer) -> None:
        self._tree, self._check = context.sampler.tree, RequestCheck(context, observer)
        self._executors = load_executors()

    def close_interrupted(self, spec: StuckSpec, status: OwnStatus) -> None:
        for action in [action for action in status.actions.values() if action.outcome == Outcome.STARTED]:
            status.set_action(
                action.id, action.action, *self._executors[action.action].resume(self._tree, spec.pod_uid)
            )

    def run(self, jobs: Iterable[Job], observed_at: float) -> None:
        """All take effect side by side, and each is verified even if a later one fails."""
        with ExitStack() as verifications:
            for job in jobs:
                if executor := self._begin(job, observed_at):
                    executor.carry_out()
                    verifications.callback(self._verify, job, executor, time.monotonic() + _VERIFY_SECONDS)

    def _verify(self, job: Job, executor: Executor, deadline: float) -> None:
        job.note(*executor.verify(deadline))

    def _begin(self, job: Job, observed_at: float) -> Executor | None:
        """The executor, once the request is permitted and its start is on record."""
        permit = self._check.check(job.spec, job.request, job.evidence)
        if isinstance(permit, Refusal):
            job.note(Outcome.REFUSED, permit.reason)
            return None
        executor = self._executors[job.request.action](self._tree, permit.target, permit.pod)
        if permit.dry_run:
            job.note(Outcome.DRY_RUN, f"Would {executor.plan()}.")
            return None
        job.note(Outcome.STARTED, f"About to {executor.plan()}.")
        recorded = False
        try:
            job.status.save()
            recorded = not job.status.unsaved and time.monotonic() - observed_at < _FRESH_SECONDS
        finally:
            if not recorded:
                job.note(Outcome.REFUSED, "The start could not be recorded in time, so nothing was done.")
        return executor if recorded else None
