"""The sidecar's own check of a request. Nothing in the StuckPod is taken on trust."""

import time
from typing import NamedTuple

import msgspec

from podthaw.api.config import Remediation
from podthaw.api.kinds import NODE, POD, RELEASE
from podthaw.api.objects import ApiFacts, DryRun
from podthaw.api.pods import Pod, pod_of
from podthaw.api.release import PodRelease, release_of
from podthaw.api.stuck import Evidence, Request, StuckPod, StuckSpec
from podthaw.kube.cases import annotations_of_namespace, read_events, read_node, read_pod
from podthaw.rules.actions.approval import VALID_SECONDS, Approval, approval_in, decide_approved, mismatch
from podthaw.rules.actions.harm import bystanders_of
from podthaw.rules.actions.limits import ActionLimiter
from podthaw.rules.actions.policy import decide
from podthaw.rules.actions.readmission import rejected_after_a_restart
from podthaw.rules.actions.table import NODE_ACTIONS
from podthaw.rules.lifecycle.situation import REQUEST_SECONDS
from podthaw.rules.stuck.case import Case, build_case
from podthaw.rules.stuck.diagnosis import examine
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence.observer import Observer
from podthaw_sidecar.local_pods import LocalPods
from podthaw_sidecar.remediation.executor import Impossible, Permit

# Only the operator can ask admission. No remedy on the node is made unsafe by taking its answer for a yes.
_ADMISSION_ACCEPTS = ApiFacts(dry_run=DryRun())


class Refusal(NamedTuple):
    reason: str
    requested_by: str | None = None


class RequestCheck:
    def __init__(self, context: Context, pods: LocalPods, observer: Observer) -> None:
        self._client, self._node, self._pods, self._observer = context.client, context.node, pods, observer
        self._context, self._limiter = context, ActionLimiter()

    def check(self, record: StuckPod, request: Request, evidence: Evidence) -> Refusal | Permit:
        """`evidence` is what this sidecar has just seen. A permit counts against the node's limit."""
        document = self._client.get(RELEASE, request.release) if request.release else None
        release = release_of(document) if document else None
        answer = self._check(record, request, evidence, release)
        return answer._replace(requested_by=release.spec.requested_by if release else None)

    def _check(
        self, record: StuckPod, request: Request, evidence: Evidence, release: PodRelease | None
    ) -> Refusal | Permit:
        client, spec = self._client, record.spec
        if request.action not in NODE_ACTIONS:
            return Refusal(f"This sidecar carries out no action named {request.action}.")
        if not self._observer.vouches_for(request.evidence_id, spec.pod_uid):
            return Refusal("The request rests on evidence that this sidecar did not take within the last minute.")
        approval = self._approval(record, request, release) if request.release else None
        if isinstance(approval, Refusal):
            return approval
        pod = read_pod(client, spec)
        if (pod and pod.spec.node_name != self._node) or (pod is None and not (approval and self._is_orphan(spec))):
            return Refusal("No pod with this name and UID is on this node.")
        try:
            config = self._context.read_config().remediation
        except msgspec.ValidationError as error:
            return Refusal(f"This sidecar is older than the configuration, and cannot read it: {error}.")
        known, case = pod or self._pods.last_known(spec.pod_uid), self._case(pod, evidence)
        annotations = annotations_of_namespace(client, known.metadata.namespace if known else spec.namespace)
        annotations |= known.metadata.annotations if known else {}  # an orphan's opt-out outlives its object
        diagnosis, offers = examine(case, self._node, spec.pod_uid, orphaned=pod is None)
        if approval:
            decision = decide_approved(case, diagnosis, config, annotations, approval)
        else:
            decision = decide(case, diagnosis, config, annotations)
        if decision.action != request.action or request.target not in (None, decision.target):
            return Refusal(f"The sidecar's own samples show cause {diagnosis.cause}. {decision.message}")
        offer = next(offer for offer in offers if (offer.action, offer.target) == (decision.action, decision.target))
        dry_run = decision.dry_run or request.dry_run
        others = [other for other in self._pods.cache.values() if other.metadata.uid != spec.pod_uid]
        return self._over_the_limit(config, dry_run) or Permit(
            spec.pod_uid, known, offer, evidence, self._rejected_after_a_restart, bystanders_of(offer, others), dry_run
        )

    def _rejected_after_a_restart(self) -> list[Pod]:
        node = self._client.get(NODE, self._node)
        if node is None:
            raise Impossible("The node's object is gone, so the pods that a restarted kubelet would kill are unknown.")
        return rejected_after_a_restart(self._client.items(POD, fieldSelector=f"spec.nodeName={self._node}"), node)

    def _case(self, pod: Pod | None, evidence: Evidence) -> Case:
        if pod is None:
            return build_case(None, evidence)
        # This node's clock has no say: the deadline is judged by the API server's, and the wait by the evidence.
        state, troubles, _ = read_node(self._client, self._node)
        events = read_events(self._client, pod)
        return build_case(pod, evidence, state, events, self._client.now(), troubles, _ADMISSION_ACCEPTS)

    def _approval(self, record: StuckPod, request: Request, release: PodRelease | None) -> Approval | Refusal:
        if release is None or release.action_id != request.id or release.finished:
            return Refusal(f"The PodRelease {request.release} is gone, has finished, or is not this request's.")
        if why := mismatch(release, record):
            return Refusal(why)
        if self._client.now() - release.created_at > VALID_SECONDS + REQUEST_SECONDS:
            return Refusal("The PodRelease has gone stale.")
        return approval_in(release) or Refusal("The PodRelease does not say what was approved.")

    def _is_orphan(self, spec: StuckSpec) -> bool:
        """By a fresh list, since a watch can be silently dead. A mirror pod stands for its static pod."""
        was = self._pods.last_known(spec.pod_uid)
        if was and was.mirror:
            return False
        pods = map(pod_of, self._client.items(POD, fieldSelector=f"spec.nodeName={self._node}"))
        return "-" in spec.pod_uid and not any(spec.pod_uid in (pod.metadata.uid, pod.cgroup_uid) for pod in pods)

    def _over_the_limit(self, config: Remediation, dry_run: bool) -> Refusal | None:
        if not self._limiter.allows(time.monotonic(), self._node, config, dry_run):
            return Refusal("The limit of actions per minute on this node is reached.")
        self._limiter.record(time.monotonic(), self._node, dry_run)
        return None
