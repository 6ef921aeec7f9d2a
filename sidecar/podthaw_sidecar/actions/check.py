"""The sidecar's own check of a request for an action. Nothing in the StuckPod is taken on trust.

The sidecar reads the pod, the configuration and any PodRelease afresh, and diagnoses the pod from its own evidence. It
permits the action only if that leads to the same decision as the operator's. The Permit then holds the remedy that the
sidecar found, so an executor never acts on a target that came with the request.
"""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from podthaw.api.config import Remediation
from podthaw.api.kinds import NODE, POD, RELEASE
from podthaw.api.record import Json
from podthaw.api.release import PodRelease, release_of
from podthaw.api.stuck import Evidence, Request, StuckPod, StuckSpec
from podthaw.bundle.case import Case, case_of
from podthaw.bundle.from_api import ApiReader, annotations_of_namespace, read_pod
from podthaw.bundle.model import ApiFacts, Bundle, DryRun
from podthaw.bundle.repair_subject import read_repair_subject
from podthaw.explain.repairs import Repairs
from podthaw.explain.terminating.diagnosis import examine
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod, pod_of
from podthaw.remedy.approval import (
    APPROVAL_VALID_SECONDS,
    REPAIR_REQUEST_SECONDS,
    Approval,
    approval_in,
    decide_approved,
    decide_repair,
    pod_mismatch,
    repair_objection,
)
from podthaw.remedy.bystanders import bystanders_of
from podthaw.remedy.catalog import NODE_ACTIONS
from podthaw.remedy.policy import ACTION_REQUEST_SECONDS, ActionLimiter, decide
from podthaw_sidecar.actions.executor import Impossible, Permit
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.evidence import EvidenceCollector
from podthaw_sidecar.pods import LocalPods


class _NodeSideReader(ApiReader):
    def facts(self, pod: Pod, events: list[Event]) -> ApiFacts:
        """Assumes that admission allows the delete. Only the operator can ask it, and no remedy's safety depends on that."""
        return ApiFacts(dry_run=DryRun())


class Refusal(NamedTuple):
    reason: str
    requested_by: str | None = None


class RequestCheck:
    def __init__(self, context: SidecarContext, pods: LocalPods, observer: EvidenceCollector) -> None:
        self._context = context
        self._client = context.client
        self._node = context.node
        self._pods = pods
        self._observer = observer
        self._limiter = ActionLimiter()

    def check(self, record: StuckPod, request: Request, evidence: Evidence) -> Refusal | Permit:
        """`evidence` is what this sidecar has just seen. A permit counts against the node's limit."""
        release = self._read_release(request)
        answer = self._check(record, request, evidence, release)
        return answer._replace(requested_by=release.spec.requested_by if release else None)

    def check_repair(self, request: Request, repairs: Repairs, evidence: Evidence) -> Refusal | Permit:
        """The same for a daemon or a running pod. `repairs` is what this sidecar has just found."""
        release = self._read_release(request)
        answer = self._check_repair(request, repairs, evidence, release)
        return answer._replace(requested_by=release.spec.requested_by if release else None)

    def _read_release(self, request: Request) -> PodRelease | None:
        document = self._client.get(RELEASE, request.release) if request.release else None
        return release_of(document) if document else None

    def _read_config(self) -> Remediation | Refusal:
        try:
            return self._context.read_config().remediation
        except msgspec.ValidationError as error:
            return Refusal(f"This sidecar is older than the configuration, and cannot read it: {error}.")

    def _check_repair(
        self, request: Request, repairs: Repairs, evidence: Evidence, release: PodRelease | None
    ) -> Refusal | Permit:
        approval = self._approval(None, request, release)
        if isinstance(approval, Refusal):
            return approval
        assert release is not None
        if release.status.seconds_since_request(self._client.now()) > REPAIR_REQUEST_SECONDS:
            return Refusal("The sidecar came to it too late, so the operator's checks no longer hold.")
        if isinstance(config := self._read_config(), Refusal):
            return config
        subject = read_repair_subject(self._client, release.spec)
        if forbidden := repair_objection(release.spec, subject, config):
            return Refusal(forbidden)
        decision = decide_repair(repairs.offer, config, approval)
        if decision.action is None:
            return Refusal(decision.message)
        remedy = next(r for r in repairs.remedies if (r.action, r.target.name) == (decision.action, decision.target))
        if refusal := self._apply_rate_limit(config, decision.dry_run):
            return refusal
        pod = subject.pod if subject else None
        # No repair harms another pod, so there are no bystanders.
        return Permit(release.spec.pod_uid, pod, remedy, evidence, self._rejected_after_a_restart, [], decision.dry_run)

    def _check(
        self, record: StuckPod, request: Request, evidence: Evidence, release: PodRelease | None
    ) -> Refusal | Permit:
        spec = record.spec
        if request.action not in NODE_ACTIONS:
            return Refusal(f"This sidecar carries out no action named {request.action}.")
        if not self._observer.vouches_for(request.evidence_id, spec.pod_uid):
            return Refusal("The request rests on evidence that this sidecar did not take within the last minute.")
        approval = self._approval(record, request, release) if request.release else None
        if isinstance(approval, Refusal):
            return approval
        pod = read_pod(self._client, spec)
        is_on_this_node = pod is not None and pod.spec.node_name == self._node
        is_approved_orphan = pod is None and approval is not None and self._is_orphan(spec)
        if not (is_on_this_node or is_approved_orphan):
            return Refusal("No pod with this name and UID is on this node.")
        if isinstance(config := self._read_config(), Refusal):
            return config
        known = pod or self._pods.last_known(spec.pod_uid)
        case = self.case_of(spec.pod_uid, pod, evidence)
        annotations = annotations_of_namespace(self._client, known.metadata.namespace if known else spec.namespace)
        if known:
            annotations |= known.metadata.annotations  # an orphan's opt-out outlives its object
        _, finding, diagnosis = examine(case)
        if approval:
            decision = decide_approved(case, diagnosis, config, annotations, approval)
        else:
            decision = decide(case, diagnosis, config, annotations)
        if decision.action != request.action or request.target not in (None, decision.target):
            return Refusal(f"The sidecar's own samples show cause {diagnosis.cause}. {decision.message}")
        remedy = next(r for r in finding.remedies if (r.action, r.target.name) == (decision.action, decision.target))
        dry_run = decision.dry_run or request.dry_run
        others = [other for other in self._pods.cache.values() if other.metadata.uid != spec.pod_uid]
        if refusal := self._apply_rate_limit(config, dry_run):
            return refusal
        return Permit(
            spec.pod_uid,
            known,
            remedy,
            evidence,
            self._rejected_after_a_restart,
            bystanders_of(remedy, others),
            dry_run,
        )

    def _rejected_after_a_restart(self) -> list[Pod]:
        node = self._client.get(NODE, self._node)
        if node is None:
            raise Impossible("The node's object is gone, so the pods that a restarted kubelet would kill are unknown.")
        return rejected_after_a_restart(self._client.items(POD, fieldSelector=f"spec.nodeName={self._node}"), node)

    def case_of(self, uid: str, pod: Pod | None, evidence: Evidence) -> Case:
        # This node's clock has no say: the deadline is judged by the API server's, and the wait by the evidence.
        bundle = Bundle(evidence={uid: evidence}, evidence_node=self._node)
        if pod is None:
            bundle.orphans.add(uid)
        else:
            bundle.collect_pod(_NodeSideReader(self._client), pod)
        bundle.now = self._client.now()
        return case_of(uid, bundle)

    def _approval(self, record: StuckPod | None, request: Request, release: PodRelease | None) -> Approval | Refusal:
        """A repair has no record."""
        if release is None or release.action_id != request.id or release.finished:
            return Refusal(f"The PodRelease {request.release} is gone, has finished, or is not this request's.")
        if record and (why := pod_mismatch(release, record)):
            return Refusal(why)
        if self._client.now() - release.created_at > APPROVAL_VALID_SECONDS + ACTION_REQUEST_SECONDS:
            return Refusal("The PodRelease has gone stale.")
        return approval_in(release) or Refusal("The PodRelease does not say what was approved.")

    def _is_orphan(self, spec: StuckSpec) -> bool:
        """Lists the node's pods afresh, since a watch can be silently dead. A mirror pod stands for its static pod."""
        last_known = self._pods.last_known(spec.pod_uid)
        if last_known and last_known.mirror:
            return False
        pods = map(pod_of, self._client.items(POD, fieldSelector=f"spec.nodeName={self._node}"))
        return "-" in spec.pod_uid and not any(spec.pod_uid in (pod.metadata.uid, pod.cgroup_uid) for pod in pods)

    def _apply_rate_limit(self, config: Remediation, dry_run: bool) -> Refusal | None:
        if not self._limiter.allows(time.monotonic(), self._node, config, dry_run):
            return Refusal("The limit of actions per minute on this node is reached.")
        self._limiter.record(time.monotonic(), self._node, dry_run)
        return None


def _requirement_holds(requirement: Json, facts: Mapping[str, str]) -> bool:
    value = facts.get(requirement["key"])
    values = requirement.get("values") or []
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt" as operator:
            try:
                difference = int(value or "") - int(values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False


def _term_holds(term: Json, node: Json) -> bool:
    """A term with no requirement matches no node."""
    labels = node["metadata"].get("labels") or {}
    fields = {"metadata.name": node["metadata"]["name"]}
    results = [_requirement_holds(requirement, labels) for requirement in term.get("matchExpressions") or ()]
    results += [_requirement_holds(requirement, fields) for requirement in term.get("matchFields") or ()]
    return bool(results) and all(results)


def matches_node(spec: Json, node: Json) -> bool:
    labels = node["metadata"].get("labels") or {}
    if any(labels.get(key) != value for key, value in (spec.get("nodeSelector") or {}).items()):
        return False
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    return required is None or any(_term_holds(term, node) for term in required.get("nodeSelectorTerms") or ())


def _tolerates(toleration: Json, taint: Json) -> bool:
    if toleration.get("effect", "") not in ("", taint["effect"]) or toleration.get("key", "") not in ("", taint["key"]):
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")


def tolerates_node(spec: Json, node: Json) -> bool:
    """The kubelet minds only NoExecute, and not for how long it is tolerated."""
    taints = [taint for taint in node.get("spec", {}).get("taints") or () if taint["effect"] == "NoExecute"]
    return all(any(_tolerates(toleration, taint) for toleration in spec.get("tolerations") or ()) for taint in taints)


def rejected_after_a_restart(pods: Iterable[Json], node: Json) -> list[Pod]:
    """The running pods that a restarted kubelet would kill, from the API's own documents.

    At its start the kubelet admits every pod anew, and rejects one whose nodeSelector or required node affinity does not
    match the node's present labels, or that is not static and does not tolerate its taints (generalFilter in
    pkg/kubelet/lifecycle/predicate.go). Pods that have finished or are being deleted lose nothing.
    """
    rejected = []
    for document in pods:
        pod = pod_of(document)
        fits = matches_node(document["spec"], node) and (pod.mirror or tolerates_node(document["spec"], node))
        if not fits and not pod.finished and pod.deadline is None:
            rejected.append(pod)
    return rejected
