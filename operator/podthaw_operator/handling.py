"""One StuckPod, from first diagnosis to expiry. Each step observes afresh, decides, acts and reports."""

import time

from msgspec.structs import replace

from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD
from podthaw.api.pods import Event, Pod, pod_of
from podthaw.api.record import Json, format_time, from_json, parse_time
from podthaw.api.stuck import NODE_ACTIONS, ActionRecord, Outcome, Phase, Request, StuckSpec
from podthaw.kube.client import ApiError
from podthaw.kube.events import termination_events
from podthaw.rules import policy
from podthaw.rules.case import Case, NodeState
from podthaw.rules.diagnosis import KERNEL_RULES, diagnose
from podthaw.rules.policy import FRESH_SECONDS, ActionLimiter, Decision
from podthaw_operator import pod_actions
from podthaw_operator.context import Context
from podthaw_operator.probes import Probes, new_id
from podthaw_operator.report import Report

_FIRST_EVIDENCE_SECONDS = 8  # then the pod is diagnosed without
_REQUEST_SECONDS = 45
_CLEAN_UP_SECONDS = 20  # for the kubelet after a release, before the evidence that explains the case is overwritten
_ORPHAN_NOTICE_SECONDS = 10  # for the sidecar to say that processes have outlived the object
_EVENTS_SECONDS = 15
_PACED_SECONDS = 5


class Handler:
    def __init__(self, context: Context, limiter: ActionLimiter, document: Json) -> None:
        self._context, self._client, self._limiter = context, context.client, limiter
        self._name, self.uid = document["metadata"]["name"], document["metadata"]["uid"]
        self.spec = from_json(document["spec"], StuckSpec) if "spec" in document else None
        self.probes = Probes()
        self.labels: tuple[str, str] | None = None  # phase and cause, for metrics
        self._versions: list[str | None] = []
        self._posted: set[str] = set()
        self._events: tuple[float, list[Event]] = (float("-inf"), [])
        self._closed_actions: int | None = None
        self._acted_at = float("-inf")
        self._emptied_at: float | None = None
        self._gone_at: float | None = None

    @property
    def open(self) -> bool:
        return self.labels is None or self.labels[0] != Phase.RESOLVED

    def is_news(self, version: str) -> bool:
        return version not in self._versions

    def step(self, pace: float) -> float | None:
        """Returns the seconds until the next step, or None if the record is gone."""
        document = self._client.get(STUCK_POD, self._name)
        if document is None or document["metadata"]["uid"] != self.uid:
            return None
        report = Report(self._client, document, self._posted)
        self.spec = report.record.spec
        wait = self._advance(report, pace)
        if wait is not None:
            report.save()
            report.announce()
            diagnosis = report.status.diagnosis
            self.labels = (report.status.phase or Phase.STUCK, diagnosis.cause if diagnosis else "")
            self._versions = [document["metadata"]["resourceVersion"], report.record.metadata.resource_version]
        return 0 if report.missed_news else wait

    def _advance(self, report: Report, pace: float) -> float | None:
        spec, status = report.record.spec, report.status
        orphaned = spec.pod_uid in self._context.orphans
        terminating = self._context.terminating.get(spec.pod_uid)
        if terminating and (terminating.namespace, terminating.name) != (spec.namespace, spec.pod_name):
            return self._discard()  # it would keep the pod from getting a record of its own
        if status.phase == Phase.RESOLVED and not orphaned and not terminating:
            return self._expire(report)
        document = self._client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
        pod = pod_of(document) if document and document["metadata"]["uid"] == spec.pod_uid else None
        self._close_own_actions(report, pod)
        if pod and pod.spec.node_name != spec.node_name:
            return self._discard()  # evidence from the wrong node would show nothing left of the pod
        if pod and pod.deadline is not None:
            return self._stuck(report, pod, pace)
        report.request(None)
        if pod:
            return self._resolve(report, "NotTerminating", "The pod has not been deleted.")
        return self._orphaned(report, pace) if orphaned else self._gone(report)

    def _expire(self, report: Report) -> float | None:
        resolved_at = report.status.resolved_at or report.record.metadata.creation_timestamp or ""
        left = parse_time(resolved_at) + self._context.config.retention.resolved_seconds - self._client.now()
        return left if left > 0 else self._discard()

    def _discard(self) -> float | None:
        self._client.delete(STUCK_POD, self._name, None, self.uid)
        return None

    def _resolve(self, report: Report, reason: str, message: str) -> float:
        report.explain(Phase.RESOLVED, reason, message)
        report.status.resolved_at = report.status.resolved_at or format_time(self._client.now())
        report.status.act_not_before = None
        return 1

    def _gone(self, report: Report) -> float:
        status, now = report.record.status, time.monotonic()
        self._gone_at = self._gone_at or now
        if status.actions and status.actions[-1].outcome == Outcome.SUCCEEDED:
            return self._resolve(report, "Released", "podthaw released the pod.")
        if status.evidence and status.evidence.tasks and now - self._gone_at < _ORPHAN_NOTICE_SECONDS:
            return self._gone_at + _ORPHAN_NOTICE_SECONDS - now
        return self._resolve(report, "PodGone", "The pod is gone, and its node reports no process of it.")

    def _probe(self, report: Report, pace: float, at_once: bool = False) -> float:
        """Asks for evidence if it is due, and returns the seconds until there is something to do."""
        now, spec = time.monotonic(), report.record.spec
        if spec.node_name is None:
            return 300
        waiting = self.probes.unanswered_for(report.record.status.evidence, now)
        if waiting is not None and waiting <= FRESH_SECONDS:
            return FRESH_SECONDS + 0.1 - waiting
        if at_once or now >= self.probes.next_at(pace):
            report.ask(probe_id := new_id())
            self.probes.asked(probe_id, now)
            return FRESH_SECONDS + 0.1
        return self.probes.next_at(pace) - now

    def _orphaned(self, report: Report, pace: float) -> float:
        spec = report.record.spec
        evidence = self.probes.current(report.record.status.evidence, time.monotonic())
        if evidence and evidence.task_count != 0:
            report.status.diagnosis = diagnose(Case(None, evidence), spec.node_name, spec.pod_uid, orphaned=True)
        report.status.resolved_at = report.status.act_not_before = self._gone_at = None
        report.explain(Phase.ORPHANED, "ReportOnly", "podthaw acts only on a pod whose object it can check.")
        return self._probe(report, pace)

    def _case(self, report: Report, pod: Pod) -> Case:
        now, metadata = time.monotonic(), pod.metadata
        if now - self._events[0] > _EVENTS_SECONDS:
            self._events = now, termination_events(self._client, metadata.namespace, metadata.uid)
        evidence = self.probes.current(report.record.status.evidence, now)
        node = self._context.node_state(pod.spec.node_name)
        return Case(pod, evidence, node, self._events[1], self._client.now() - (pod.deadline or 0))

    def _stuck(self, report: Report, pod: Pod, pace: float) -> float:
        record, now = report.record, time.monotonic()
        report.status.resolved_at = None
        if (wait := self._await_action(report)) is not None:
            return wait
        if self.probes.latest is None and record.spec.node_name:
            self._probe(report, pace)
        case = self._case(report, pod)
        waiting = self.probes.unanswered_for(record.status.evidence, now)
        patience = FRESH_SECONDS if record.status.evidence else _FIRST_EVIDENCE_SECONDS
        if (
            case.evidence is None
            and waiting is not None
            and waiting < patience
            and self.probes.first
            and not case.node_down
        ):
            report.status.phase = report.status.phase or Phase.STUCK
            return patience - waiting
        if (wait := self._await_clean_up(report, case)) > 0:
            return wait
        diagnosis = diagnose(case, pod.spec.node_name, pod.metadata.uid)
        if report.status.diagnosis and report.status.diagnosis.cause != diagnosis.cause:
            self.probes.hurry()
        report.status.diagnosis = diagnosis
        self._estimate_act_not_before(report, case)
        config = self._context.config.remediation
        decision = policy.decide(case, diagnosis, config, {})
        if decision.action:
            namespace = self._client.get(NAMESPACES, pod.metadata.namespace or "") or {"metadata": {}}
            decision = policy.decide(case, diagnosis, config, namespace["metadata"].get("annotations", {}))
        decision = policy.after_earlier_tries(decision, record.status.actions, config)
        if decision.action:
            return self._act_when_allowed(report, case, pod, decision, pace)
        if decision.reason == "Waiting" and (policy.seconds_to_wait(case) or 0) < 60:
            self.probes.hurry()
        report.explain(Phase.STUCK, decision.reason, decision.message)
        return self._probe(report, pace)

    def _await_clean_up(self, report: Report, case: Case) -> float:
        """Tasks that were the blocker have just gone. The kubelet's last steps must not replace their diagnosis."""
        diagnosis, now = report.status.diagnosis, time.monotonic()
        if not (diagnosis and diagnosis.cause in KERNEL_RULES and case.no_task_left):
            self._emptied_at = None
            return 0
        self._emptied_at = self._emptied_at or now
        return self._emptied_at + _CLEAN_UP_SECONDS - now

    def _estimate_act_not_before(self, report: Report, case: Case) -> None:
        wait, old = policy.seconds_to_wait(case), report.status.act_not_before
        at = self._client.now() + (wait or 0)
        if wait is None:
            report.status.act_not_before = None
        elif old is None or (abs(parse_time(old) - at) > 30 if wait else parse_time(old) > at):
            report.status.act_not_before = format_time(at)

    def _await_action(self, report: Report) -> float | None:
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
            and now - self._acted_at < _CLEAN_UP_SECONDS
        ):
            return self._acted_at + _CLEAN_UP_SECONDS - now
        return None

    def _act_when_allowed(self, report: Report, case: Case, pod: Pod, decision: Decision, pace: float) -> float:
        config, now, record = self._context.config.remediation, time.monotonic(), report.record
        nodes = self._context.nodes.values()
        if (
            policy.too_many_unhealthy(len(nodes), sum(not ready for _, ready in nodes), config)
            or not self._context.nodes.current
        ):
            report.explain(Phase.STUCK, "Paused", "Too many nodes are not Ready, or their state is unknown.")
            return min(2 * _PACED_SECONDS, self._probe(report, pace))
        if (backoff := self._acted_at + policy.backoff_seconds(record.status.actions) - now) > 0:
            report.explain(Phase.STUCK, "BackingOff", "The last try did not release the pod; see status.actions.")
            return backoff
        if not self._limiter.allows(now, pod.spec.node_name, config):
            report.explain(Phase.STUCK, "RateLimited", "The limit of actions per minute is reached.")
            return min(2 * _PACED_SECONDS, self._probe(report, pace))
        taken_at = self.probes.asked_at(case.evidence)
        if case.node is not NodeState.UNKNOWN and (
            taken_at is None or taken_at < max(now - FRESH_SECONDS, self._acted_at)
        ):
            return self._probe(report, pace, at_once=True)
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

    def _close_own_actions(self, report: Report, pod: Pod | None) -> None:
        """One that is still open was begun by an operator that died."""
        outcome, result = (Outcome.INTERRUPTED, "still there") if pod else (Outcome.SUCCEEDED, "gone")
        report.status.actions = [
            replace(action, outcome=outcome, detail=f"The operator restarted midway; the pod is {result}.")
            if action.outcome == Outcome.STARTED
            else action
            for action in report.status.actions
        ]
