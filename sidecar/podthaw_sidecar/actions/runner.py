"""Takes requests from the check to their outcome, and records each step."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.record import format_time, parse_time
from podthaw.api.stuck import Action, ActionRecord, Evidence, Outcome, Request, StuckPod, StuckSpec
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.model import Remedy
from podthaw.remedy.offers import harm_of
from podthaw_sidecar.actions.check import Refusal, RequestCheck
from podthaw_sidecar.actions.executor import Begun, Executor, Impossible
from podthaw_sidecar.actions.status import OwnStatus
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence import Observer
from podthaw_sidecar.pods import LocalPods

_FRESH_SECONDS = 20  # from the end of its own samples to the action


def _effect(remedy: Remedy, pod_uid: str) -> tuple[str, ...]:
    """Equal for two requests that would do the same thing. A target such as app/preStop is unique only within its pod."""
    if ACTIONS[remedy.action].on_the_pod:
        return remedy.action, remedy.target.name, pod_uid
    return remedy.action, remedy.target.name


class Job(NamedTuple):
    record: StuckPod
    request: Request
    evidence: Evidence  # taken for this request
    status: OwnStatus

    def note(self, outcome: Outcome, detail: str) -> None:
        self.status.set_action(replace(self.status.actions[self.request.id], outcome=outcome, detail=detail))


class Started(NamedTuple):
    job: Job
    executor: Executor
    effect: tuple[str, ...]


class Remediator:
    def __init__(self, context: Context, pods: LocalPods, observer: Observer) -> None:
        self._tree, self._client = context.sampler.tree, context.client
        self._check = RequestCheck(context, pods, observer)
        self._under_way: list[Started] = []

    def close_interrupted(self, spec: StuckSpec, status: OwnStatus) -> None:
        for action in [action for action in status.actions.values() if action.outcome == Outcome.STARTED]:
            begun = Begun(spec.pod_uid, action.target or "", self._client.now() - parse_time(action.at))
            outcome, detail = executor_of(action.action).resume(self._tree, begun)
            status.set_action(replace(action, outcome=outcome, detail=detail))

    def run(self, jobs: Iterable[Job], observed_at: float) -> None:
        """All take effect side by side, and each is verified even if a later one fails."""
        done = {started.effect for started in self._under_way}
        with ExitStack() as verifications:
            for job in jobs:
                if started := self._begin(job, observed_at, done):
                    done.add(started.effect)
                    started.executor.carry_out()
                    verifications.callback(self._verify, started, time.monotonic() + started.executor.verify_seconds)

    def follow_slow_actions(self) -> bool:
        """Records the outcome of each that has ended, and returns True if any is still under way."""
        for started in list(self._under_way):
            self._under_way.remove(started)
            self._verify(started, time.monotonic() + started.executor.verify_seconds)
        return bool(self._under_way)

    def _verify(self, started: Started, deadline: float) -> None:
        if started.executor.under_way():
            self._under_way.append(started)
        else:
            started.job.note(*started.executor.verify(deadline))

    def _begin(self, job: Job, observed_at: float, done: set[tuple[str, ...]]) -> Started | None:
        """Returns the action once the request is permitted and its start is on record."""
        request, permit = job.request, self._check.check(job.record, job.request, job.evidence)
        opened = ActionRecord(
            request.id,
            request.action,
            format_time(self._client.now()),
            Outcome.REFUSED,
            "",
            request.target,
            request.release,
            permit.requested_by,
            dry_run=request.dry_run,
        )
        if isinstance(permit, Refusal):
            job.status.set_action(replace(opened, detail=permit.reason))
            return None
        remedy, effect = permit.remedy, _effect(permit.remedy, permit.pod_uid)
        opened = replace(opened, target=remedy.target.name, dry_run=permit.dry_run)
        try:
            if effect in done:  # the evidence is from before that
                raise Impossible("The same was done a moment ago, or is still under way.")
            executor = executor_of(request.action)(self._tree, permit)
        except Impossible as why:
            job.status.set_action(replace(opened, detail=str(why), bystanders=why.would_harm))
            return None
        # The bystanders go on record with the start, so that a crash after the action cannot lose them.
        opened.bystanders = permit.bystanders
        opened.bystanders_unknown = harm_of(remedy) is not None and remedy.affects is None
        if permit.dry_run:
            job.status.set_action(replace(opened, outcome=Outcome.DRY_RUN, detail=f"Would {executor.plan()}."))
            return None
        job.status.set_action(replace(opened, outcome=Outcome.STARTED, detail=f"About to {executor.plan()}."))
        recorded = False
        try:
            job.status.save()
            recorded = not job.status.unsaved and time.monotonic() - observed_at < _FRESH_SECONDS
        finally:
            if not recorded:
                job.note(Outcome.REFUSED, "The start could not be recorded in time, so nothing was done.")
        return Started(job, executor, effect) if recorded else None


def executor_of(action: str) -> type[Executor]:
    # Imported on use: the CRI client takes 3 MiB, and most nodes never have a stuck pod.
    from podthaw_sidecar.actions import pod_tasks, processes, services, storage

    executors: dict[str, type[Executor]] = {
        Action.ABORT_FUSE: storage.AbortFuse,
        Action.RESUME_DEVICE: storage.ResumeDevice,
        Action.UNFREEZE_FILESYSTEM: storage.UnfreezeFilesystem,
        Action.UNMOUNT: storage.Unmount,
        Action.KILL: pod_tasks.Kill,
        Action.KILL_AND_THAW: pod_tasks.KillAndThaw,
        Action.KILL_ORPHANS: pod_tasks.KillOrphans,
        Action.KILL_HOOK: pod_tasks.KillHook,
        Action.LIFT_LIMITS: pod_tasks.LiftLimits,
        Action.REMOVE_SANDBOX: services.RemoveSandbox,
        Action.RESTART_SERVICE: services.RestartService,
        Action.KILL_HOLDER: processes.KillHolder,
        Action.KILL_TRACER: processes.KillTracer,
        Action.RESUME_PROCESS: processes.ResumeProcess,
    }
    return executors[action]
