"""Answers the operator's probes, and carries out its requests after checking each for itself."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from podthaw.api.config import CONFIG_NAME, config_of
from podthaw.api.kinds import CONFIG, NAMESPACES, POD, STUCK_POD
from podthaw.api.pods import pod_of
from podthaw.api.record import UNRESOLVED, format_time, to_json
from podthaw.api.stuck import (
    NODE_ACTIONS,
    Action,
    ActionRecord,
    Evidence,
    Outcome,
    Phase,
    Request,
    StuckPod,
    StuckStatus,
    stuck_pod_of,
)
from podthaw.kube.client import ApiError
from podthaw.kube.mirror import Mirror
from podthaw.rules.case import Case
from podthaw.rules.diagnosis import diagnose
from podthaw.rules.policy import ActionLimiter, decide
from podthaw.rules.text import clip, count, listing, printable
from podthaw.rules.waits import is_shim
from podthaw_sidecar.context import Context
from podthaw_sidecar.release import Release
from podthaw_sidecar.witness import Witness

log = logging.getLogger(__name__)

_VERIFY_SECONDS = 5
_FRESH_SECONDS = 20  # from the end of its own samples to the kill
_MOST_ACTIONS = 48


@dataclass
class _Ours:
    """The part of a StuckPod's status that this sidecar owns."""

    evidence: Evidence | None
    actions: dict[str, ActionRecord] = field(default_factory=dict)
    unsaved: bool = False


class Casework:
    def __init__(self, context: Context, witness: Witness, wake: Callable[[], None]) -> None:
        self._context, self._witness = context, witness
        self._ours: dict[str, _Ours] = {}
        self._limiter = ActionLimiter()
        self.mirror = Mirror(
            context.client,
            STUCK_POD,
            lambda document: record if (record := stuck_pod_of(document)).spec.node_name == context.node else None,
            lambda old, new: wake(),
            labelSelector=f"{context.selector},{UNRESOLVED}",
        )

    def stuck_uids(self) -> set[str]:
        return {record.spec.pod_uid for record in self.mirror.values()}

    def step(self) -> None:
        records = self.mirror.values()
        self._ours = {r.metadata.uid: self._ours.get(r.metadata.uid) or self._adopt(r) for r in records}
        asked = [r for r in records if r.status.phase != Phase.RESOLVED and self._unanswered(r)]
        requested = [
            r for r in records if r.spec.request and r.spec.request.id not in self._ours[r.metadata.uid].actions
        ]
        if asked or requested:
            evidence = self._witness.observe({record.spec.pod_uid for record in asked + requested})
            observed_at = time.monotonic()
            for record in asked:
                ours = self._ours[record.metadata.uid]
                ours.evidence, ours.unsaved = (
                    replace(evidence[record.spec.pod_uid], probe_id=record.spec.probe_id),
                    True,
                )
            with ExitStack() as verifications:  # all pods die side by side, and are verified even if a later one fails
                for record in requested:
                    if verify := self._begin(record, evidence[record.spec.pod_uid], observed_at):
                        verifications.callback(verify, time.monotonic() + _VERIFY_SECONDS)
        for record in records:
            if self._ours[record.metadata.uid].unsaved:
                self._save(record)

    def _unanswered(self, record: StuckPod) -> bool:
        evidence = self._ours[record.metadata.uid].evidence
        return record.spec.probe_id is not None and (evidence is None or evidence.probe_id != record.spec.probe_id)

    def _adopt(self, record: StuckPod) -> _Ours:
        """Takes over from an earlier sidecar, and closes an action that it left open."""
        ours = _Ours(record.status.evidence, {a.id: a for a in record.status.actions if a.action in NODE_ACTIONS})
        for action in [action for action in ours.actions.values() if action.outcome == Outcome.STARTED]:
            release = Release(self._context.sampler.tree, record.spec.pod_uid)
            if release.pids() or not release.all_visible():
                outcome, detail = Outcome.INTERRUPTED, "The sidecar restarted before the pod's tasks were gone."
            else:
                release.thaw()  # with no task left, this is all that can remain to be done
                outcome, detail = Outcome.SUCCEEDED, "The sidecar restarted midway; no task is left."
            ours.actions[action.id], ours.unsaved = replace(action, outcome=outcome, detail=detail), True
        return ours

    def _save(self, record: StuckPod) -> bool:
        ours = self._ours[record.metadata.uid]
        status = StuckStatus(evidence=ours.evidence, actions=list(ours.actions.values())[-_MOST_ACTIONS:])
        ours.unsaved = True
        try:
            self._context.write_status(STUCK_POD, to_json(record.metadata), to_json(status))
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.warning("Cannot write to the StuckPod %s: %s", record.metadata.name, error)
            return False
        ours.unsaved = False
        return True

    def _note(self, record: StuckPod, request: Request, outcome: Outcome, detail: str) -> None:
        ours = self._ours[record.metadata.uid]
        at = ours.actions[request.id].at if request.id in ours.actions else format_time(self._context.client.now())
        detail = clip(printable(detail), 600)
        ours.actions[request.id], ours.unsaved = ActionRecord(request.id, request.action, at, outcome, detail), True
        log.info("%s of %s: %s. %s", request.action, record.metadata.name, outcome, detail)

    def _recheck(self, record: StuckPod, request: Request, evidence: Evidence) -> str | bool:
        """Why not to act; or else whether it is a dry run. Nothing in the StuckPod is taken on trust."""
        client, spec = self._context.client, record.spec
        if not self._witness.vouches_for(request.evidence_id, spec.pod_uid):
            return "The request rests on evidence that this sidecar did not take within the last minute."
        document = client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
        pod = pod_of(document) if document else None
        if pod is None or pod.metadata.uid != spec.pod_uid or pod.spec.node_name != self._context.node:
            return "No pod with this name and UID is on this node."
        try:
            config = config_of(client.get(CONFIG, CONFIG_NAME)).remediation
        except msgspec.ValidationError as error:
            return f"This sidecar is older than the configuration, and cannot read it: {error}."
        namespace = client.get(NAMESPACES, spec.namespace or "") or {"metadata": {}}
        # This node's clock has no say: the wait is judged by the evidence alone.
        case = Case(pod, evidence, overdue_seconds=0)
        diagnosis = diagnose(case, self._context.node, spec.pod_uid)
        decision = decide(case, diagnosis, config, namespace["metadata"].get("annotations", {}))
        if decision.action != request.action or request.action not in NODE_ACTIONS:
            return f"The sidecar's own samples show cause {diagnosis.cause}. {decision.message}"
        if not self._limiter.allows(time.monotonic(), self._context.node, config):
            return "The limit of actions per minute on this node is reached."
        self._limiter.record(time.monotonic(), self._context.node)
        return decision.dry_run or request.dry_run

    def _begin(self, record: StuckPod, evidence: Evidence, observed_at: float) -> Callable[[float], None] | None:
        """Acts, and returns what will verify the result."""
        request = record.spec.request
        assert request is not None
        verdict = self._recheck(record, request, evidence)
        if isinstance(verdict, str):
            self._note(record, request, Outcome.REFUSED, verdict)
            return None
        thaws = request.action == Action.KILL_AND_THAW
        # The sandbox is the kubelet's to stop, unless it is about to be thawed.
        spared = [task.pid for task in evidence.tasks if task.sandbox and (is_shim(task.command) or not thaws)]
        release = Release(self._context.sampler.tree, record.spec.pod_uid, spared)
        plan = f"kill {count(len(release.pids()), 'process')}"
        plan += f" and thaw {listing(map(release.name, release.frozen_cgroups()), 2)}" if thaws else ""
        if verdict:
            self._note(record, request, Outcome.DRY_RUN, f"Would {plan}.")
            return None
        self._note(record, request, Outcome.STARTED, f"About to {plan}.")
        recorded = False
        try:
            recorded = self._save(record) and time.monotonic() - observed_at < _FRESH_SECONDS
        finally:
            if not recorded:
                self._note(
                    record, request, Outcome.REFUSED, "The start could not be recorded in time, so nothing was done."
                )
        if not recorded:
            return None
        killed = release.kill()
        thawed = release.thaw() if thaws and killed is not None else []
        done = (
            f"Killed {count(len(killed), 'process')}"
            if killed is not None
            else "Did not kill every task, and thawed nothing"
        )
        done += f" and thawed {listing(thawed, 2)}" if thawed else ""

        def verify(deadline: float) -> None:
            while (left := release.pids()) and time.monotonic() < deadline:
                time.sleep(0.1)
            remarks = release.problems + ([f"still there: PID {listing(map(str, sorted(left)), 5)}"] if left else [])
            outcome = Outcome.FAILED if left or killed is None else Outcome.SUCCEEDED
            self._note(record, request, outcome, f"{done}; {'; '.join(remarks) or 'no task is left'}.")

        return verify
