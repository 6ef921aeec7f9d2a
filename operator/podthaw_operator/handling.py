"""One StuckPod, from first diagnosis to the shelf. Each step observes afresh, decides, acts and reports."""

import time

from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD
from podthaw.api.pods import Event, Pod, pod_of
from podthaw.api.record import Json, format_time, from_json, parse_time
from podthaw.api.stuck import Outcome, Phase, StuckSpec
from podthaw.kube.events import termination_events
from podthaw.rules import policy
from podthaw.rules.case import Case
from podthaw.rules.diagnosis import KERNEL_RULES, diagnose
from podthaw.rules.policy import FRESH_SECONDS, ActionLimiter
from podthaw_operator import shelf
from podthaw_operator.acting import CLEAN_UP_SECONDS, Actor
from podthaw_operator.context import Context
from podthaw_operator.probes import Probes
from podthaw_operator.report import Report

_FIRST_EVIDENCE_SECONDS = 8  # then the pod is diagnosed without
_ORPHAN_NOTICE_SECONDS = 10  # for the sidecar to say that processes have outlived the object
_EVENTS_SECONDS = 15


class Handler:
    def __init__(self, context: Context, limiter: ActionLimiter, document: Json) -> None:
        self._context, self._client = context, context.client
        self._name, self.uid = document["metadata"]["name"], document["metadata"]["uid"]
        self.spec = from_json(document["spec"], StuckSpec) if "spec" in document else None
        self.probes = Probes()
        self._actor = Actor(context, limiter, self.probes)
        self.labels: tuple[str, str] | None = None  # phase and cause, for metrics
        self._versions: list[str | None] = []
        self._posted: set[str] = set()
        self._events: tuple[float, list[Event]] = (float("-inf"), [])
        self._emptied_at: float | None = None
        self._gone_at: float | None = None

    @property
    def open(self) -> bool:
        return self.labels is None or self.labels[0] != Phase.RESOLVED

    def is_news(self, version: str) -> bool:
        return version not in self._versions

    def step(self, pace: float) -> float | None:
        """Returns the seconds until the next step, or None if the record is gone or shelved."""
        document = self._client.get(STUCK_POD, self._name)
        if document is None or document["metadata"]["uid"] != self.uid or shelf.shelved(document):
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
            return self._shelve(report)
        document = self._client.get(POD, spec.pod_name, spec.namespace) if spec.namespace else None
        pod = pod_of(document) if document and document["metadata"]["uid"] == spec.pod_uid else None
        self._actor.close_interrupted(report, pod)
        if pod and pod.spec.node_name != spec.node_name:
            return self._discard()  # evidence from the wrong node would show nothing left of the pod
        if pod and pod.deadline is not None:
            return self._stuck(report, pod, pace)
        report.request(None)
        if pod:
            return self._resolve(report, "NotTerminating", "The pod has not been deleted.")
        return self._orphaned(report, pace) if orphaned else self._gone(report)

    def _shelve(self, report: Report) -> float | None:
        record = report.record
        resolved_at = parse_time(record.status.resolved_at or record.metadata.creation_timestamp or "")
        left = resolved_at + self._context.config.retention.resolved_seconds - self._client.now()
        if left > 0 and any(action.outcome == Outcome.STARTED for action in record.status.actions):
            return left  # the sidecar must see the record to write the outcome
        report.announce()
        shelf.shelve(self._client, record.metadata, resolved_at)
        return None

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
        return self._resolve(report, "PodGone", "The pod is gone.")

    def _orphaned(self, report: Report, pace: float) -> float:
        spec = report.record.spec
        evidence = self.probes.current(report.record.status.evidence, time.monotonic())
        if evidence and evidence.task_count != 0:
            report.status.diagnosis = diagnose(Case(None, evidence), spec.node_name, spec.pod_uid, orphaned=True)
        report.status.resolved_at = report.status.act_not_before = self._gone_at = None
        report.explain(Phase.ORPHANED, "ReportOnly", "podthaw acts only on a pod whose object it can check.")
        return self.probes.tend(report, pace)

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
        if (wait := self._actor.await_outcome(report)) is not None:
            return wait
        if self.probes.latest is None and record.spec.node_name:
            self.probes.tend(report, pace)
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
            return self._actor.act_when_allowed(report, case, pod, decision, pace)
        if decision.reason == "Waiting" and (policy.seconds_to_wait(case) or 0) < 60:
            self.probes.hurry()
        report.explain(Phase.STUCK, decision.reason, decision.message)
        return self.probes.tend(report, pace)

    def _await_clean_up(self, report: Report, case: Case) -> float:
        """Tasks that were the blocker have just gone. The kubelet's last steps must not replace their diagnosis."""
        diagnosis, now = report.status.diagnosis, time.monotonic()
        if not (diagnosis and diagnosis.cause in KERNEL_RULES and case.no_task_left):
            self._emptied_at = None
            return 0
        self._emptied_at = self._emptied_at or now
        return self._emptied_at + CLEAN_UP_SECONDS - now

    def _estimate_act_not_before(self, report: Report, case: Case) -> None:
        wait, old = policy.seconds_to_wait(case), report.status.act_not_before
        at = self._client.now() + (wait or 0)
        if wait is None:
            report.status.act_not_before = None
        elif old is None or (abs(parse_time(old) - at) > 30 if wait else parse_time(old) > at):
            report.status.act_not_before = format_time(at)
