"""Acts on one stuck pod once the policy wants it: paced, on fresh evidence, and on record."""

import time

from msgspec.structs import replace

from podthaw.api.pods import Pod
from podthaw.api.record import format_time, parse_time
from podthaw.api.stuck import NODE_ACTIONS, ActionRecord, Outcome, Phase, Request, new_id
from podthaw.kube.client import ApiError
from podthaw.rules import policy
from podthaw.rules.case import Case, NodeState
from podthaw.rules.policy import FRESH_SECONDS, ActionLimiter, Decision
from podthaw_operator import pod_actions
from podthaw_operator.context import Context
from podthaw_operator.probes import Probes
from podthaw_operator.report import Report

_REQUEST_SECONDS = 45
_RECHECK_SECONDS = 10
CLEAN_UP_SECONDS = 20  # for the kubelet after a release, before the evidence that explains the case is overwritten


class Actor:
    def __init__(self, context: Context, limiter: ActionLimiter, probes: Probes) -> None:
        self._context, self._client, self._limiter, self._probes = context, context.client, limiter, probes
        self._closed_actions: int | None = None
        self._acted_at = float("-inf")

    def await_outcome(self, report: Report) -> float | None:
        """The seconds to wait for a request in flight, or for the kubelet to clean up after one."""
        request, actions, now = report.record.spec.request, report.record.status.actions, time.monotonic()
        closed = [action for action in actions if action.outcome != Outcome.STARTED]
        if len(closed) != self._closed_actions:
            if self._closed_actions is None:  # a new leader: count what its predecessor did in the last minute
                for action in actions:
                    self._limiter.record(
                        now - max(0, self._client.now() - parse_time(action.at)), report.record.spec.node_name
                    )
            self._closed_actions = len(closed)
            self._acted_at = now if closed else self._acted_at
        if request and all(action.id != request.id for action in closed):
            left = parse_time(request.expires_at) - self._client.now()
            if 0 < left <= _REQUEST_SECONDS + 5 and self._context.config.remediation.mode != "Off":
                return left
        report.request(None)
        if (
            closed
            and closed[-1].outcome == Outcome.SUCCEEDED
            and closed[-1].action in NODE_ACTIONS
            and now - self._acted_at < CLEAN_UP_SECONDS
        ):
            return self._acted_at + CLEAN_UP_SECONDS - now
        return None

    def act_when_allowed(self, report: Report, case: Case, pod: Pod, decision: Decision, pace: float) -> float:
        config, now, record = self._context.config.remediation, time.monotonic(), report.record
        nodes = self._context.nodes.values()
        if (
            policy.too_many_unhealthy(len(nodes), sum(not ready for _, ready in nodes), config)
            or not self._context.nodes.current
        ):
            report.explain(Phase.STUCK, "Paused", "Too many nodes are not Ready, or their state is unknown.")
            return min(_RECHECK_SECONDS, self._probes.tend(report, pace))
        if (backoff := self._acted_at + policy.backoff_seconds(record.status.actions) - now) > 0:
            report.explain(Phase.STUCK, "BackingOff", "The last try did not release the pod; see status.actions.")
            return backoff
        if not self._limiter.allows(now, pod.spec.node_name, config):
            report.explain(Phase.STUCK, "RateLimited", "The limit of actions per minute is reached.")
            return min(_RECHECK_SECONDS, self._probes.tend(report, pace))
        taken_at = self._probes.asked_at(case.evidence)
        if case.node is not NodeState.UNKNOWN and (
            taken_at is None or taken_at < max(now - FRESH_SECONDS, self._acted_at)
        ):
            return self._probes.tend(report, pace, at_once=True)
        assert decision.action is not None
        self._limiter.record(now, pod.spec.node_name)
        report.explain(
            Phase.STUCK if decision.dry_run else Phase.RELEASING,
            "DryRun" if decision.dry_run else decision.reason,
            decision.message,
        )
        if decision.action not in NODE_ACTIONS:
            self._change_pod(report, pod, decision)
            return 0
        assert case.evidence is not None
        report.save()
        expires_at = format_time(self._client.now() + _REQUEST_SECONDS)
        report.request(Request(new_id(), decision.action, decision.dry_run, case.evidence.id, expires_at))
        return _REQUEST_SECONDS

    def _change_pod(self, report: Report, pod: Pod, decision: Decision) -> None:
        earlier, what = report.status.actions, pod_actions.describe(decision)
        action = ActionRecord(
            new_id(), decision.action or "", format_time(self._client.now()), Outcome.STARTED, f"About to {what}."
        )
        if decision.dry_run:
            report.status.actions = [*earlier, replace(action, outcome=Outcome.DRY_RUN, detail=f"Would {what}.")]
            return
        report.status.actions = [*earlier, action]
        report.save()
        outcome, detail = (
            Outcome.SUCCEEDED,
            f"Did {what}: {report.status.diagnosis and report.status.diagnosis.force_delete_reason}",
        )
        try:
            if not self._context.leading:
                raise ApiError(0, "this operator is no longer the leader")
            pod_actions.carry_out(self._client, pod, decision)
        except ApiError as error:
            outcome, detail = Outcome.FAILED, f"Could not {what}: {error}"[:600]
        report.status.actions = [*earlier, replace(action, outcome=outcome, detail=detail)]

    def close_interrupted(self, report: Report, pod: Pod | None) -> None:
        """One that is still open was begun by an operator that died."""
        outcome, result = (Outcome.INTERRUPTED, "still there") if pod else (Outcome.SUCCEEDED, "gone")
        report.status.actions = [
            replace(action, outcome=outcome, detail=f"The operator restarted midway; the pod is {result}.")
            if action.outcome == Outcome.STARTED
            else action
            for action in report.status.actions
        ]
