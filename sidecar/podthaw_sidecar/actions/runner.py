"""Takes each request for an action from its check to its outcome, and records each step in the StuckPod or PodRelease.

An action is carried out only after its start has been written to the API. A sidecar that dies midway therefore leaves a
record with the outcome Started, and the next one closes that record without acting again.
"""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.kinds import Kind
from podthaw.api.record import Identity, format_time, parse_time, to_json
from podthaw.api.stuck import Action, ActionRecord, Evidence, Outcome, Request, StuckStatus
from podthaw.kube.client import ApiError
from podthaw.remedy.bystanders import harm_of
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.model import Remedy
from podthaw.text import clip, printable
from podthaw_sidecar.actions.check import Refusal, RequestCheck
from podthaw_sidecar.actions.executor import Executor, Impossible, Permit, RecordedAction
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.evidence import EvidenceCollector
from podthaw_sidecar.pods import LocalPods

log = logging.getLogger(__name__)
_MAX_ACTIONS = 48
_MAX_ACTIONS_WITH_BYSTANDERS = 3  # older dry runs and refusals lose that list, which could outgrow the object
_MAX_SAMPLE_AGE_SECONDS = 20  # from the end of the sidecar's own samples to the action


class OwnStatus:
    """The part of a StuckPod's or a repair's status that the sidecar owns: the evidence, and its own actions."""

    def __init__(
        self,
        context: SidecarContext,
        kind: Kind,
        identity: Identity,
        actions: list[ActionRecord],
        evidence: Evidence | None = None,
    ) -> None:
        """Takes over what an earlier sidecar wrote."""
        self._context = context
        self._kind = kind
        self._identity = identity
        self.evidence = evidence
        self.actions = {action.id: action for action in actions}
        self.unsaved = False

    def set_evidence(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.unsaved = True

    def set_action(self, action: ActionRecord) -> None:
        record = replace(action, detail=clip(printable(action.detail), 600))
        self.actions[record.id] = record
        self.unsaved = True
        log.info("%s of %s: %s. %s", printable(record.action), self._identity.name, record.outcome, record.detail)

    def save(self) -> None:
        """Writes the status. If the API server refuses this one object, the status stays `unsaved`."""
        actions = list(self.actions.values())[-_MAX_ACTIONS:]
        for action in actions[:-_MAX_ACTIONS_WITH_BYSTANDERS]:
            if action.outcome in (Outcome.DRY_RUN, Outcome.REFUSED):
                action.bystanders = []
        status = StuckStatus(evidence=self.evidence, actions=actions)
        try:
            self._context.write_status(self._kind, to_json(self._identity), to_json(status))
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.warning("Cannot write to the %s %s: %s", self._kind.name, self._identity.name, error)
        else:
            self.unsaved = False


def _effect_key(remedy: Remedy, pod_uid: str) -> tuple[str, ...]:
    """Equal for two requests that would do the same thing. A target such as app/preStop is unique only within its pod."""
    if ACTIONS[remedy.action].target_is_per_pod:
        return remedy.action, remedy.target.name, pod_uid
    return remedy.action, remedy.target.name


class Job(NamedTuple):
    request: Request
    check: Callable[[], Refusal | Permit]  # against evidence that was taken for this request
    status: OwnStatus

    def record_outcome(self, outcome: Outcome, detail: str) -> None:
        self.status.set_action(replace(self.status.actions[self.request.id], outcome=outcome, detail=detail))


class _RunningAction(NamedTuple):
    job: Job
    executor: Executor
    effect: tuple[str, ...]


class Remediator:
    def __init__(self, context: SidecarContext, pods: LocalPods, observer: EvidenceCollector) -> None:
        self._tree = context.sampler.tree
        self._client = context.client
        self.checks = RequestCheck(context, pods, observer)
        self._under_way: list[_RunningAction] = []

    def close_interrupted(self, pod_uid: str, status: OwnStatus) -> None:
        """Gives an outcome to each action that an earlier sidecar started and did not finish."""
        for action in [action for action in status.actions.values() if action.outcome == Outcome.STARTED]:
            begun = RecordedAction(pod_uid, action.target or "", self._client.now() - parse_time(action.at))
            outcome, detail = executor_of(action.action).resume(self._tree, begun)
            status.set_action(replace(action, outcome=outcome, detail=detail))

    def run(self, jobs: Iterable[Job], observed_at: float) -> None:
        """Carries out every job before it verifies any. Each is verified even if a later one raises."""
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

    def _verify(self, started: _RunningAction, deadline: float) -> None:
        if started.executor.under_way():
            self._under_way.append(started)
        else:
            started.job.record_outcome(*started.executor.verify(deadline))

    def _begin(self, job: Job, observed_at: float, done: set[tuple[str, ...]]) -> _RunningAction | None:
        """Returns the action once the request is permitted and its start is on record."""
        request = job.request
        permit = job.check()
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
        remedy = permit.remedy
        effect = _effect_key(remedy, permit.pod_uid)
        opened = replace(opened, target=remedy.target.name, dry_run=permit.dry_run)
        try:
            if effect in done:  # this job's evidence is older than that action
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
            recorded = not job.status.unsaved and time.monotonic() - observed_at < _MAX_SAMPLE_AGE_SECONDS
        finally:
            if not recorded:
                job.record_outcome(Outcome.REFUSED, "The start could not be recorded in time, so nothing was done.")
        return _RunningAction(job, executor, effect) if recorded else None


def executor_of(action: str) -> type[Executor]:
    # Imported on use: the CRI client takes 3 MiB, and most nodes never have a stuck pod.
    from podthaw_sidecar.actions import pod_tasks, processes, services, storage, thaw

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
        Action.THAW: thaw.Thaw,
    }
    return executors[action]
