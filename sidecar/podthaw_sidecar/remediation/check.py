"""The sidecar's own check of a request. Nothing in the StuckPod is taken on trust."""

import time
from typing import NamedTuple

import msgspec

from podthaw.api.config import CONFIG_NAME, config_of
from podthaw.api.kinds import CONFIG
from podthaw.api.pods import Pod
from podthaw.api.stuck import Evidence, Request, StuckSpec
from podthaw.kube.cases import read_events, read_namespace_annotations, read_node, read_pod
from podthaw.rules.actions.limits import ActionLimiter
from podthaw.rules.actions.policy import decide
from podthaw.rules.actions.table import ACTIONS, NODE_ACTIONS
from podthaw.rules.stuck.case import build_case
from podthaw.rules.stuck.diagnosis import diagnose
from podthaw_sidecar.context import Context
from podthaw_sidecar.evidence.observer import Observer


class Refusal(NamedTuple):
    reason: str


class Permit(NamedTuple):
    pod: Pod
    target: tuple[str, ...]
    dry_run: bool


class RequestCheck:
    def __init__(self, context: Context, observer: Observer) -> None:
        self._client, self._node, self._observer = context.client, context.node, observer
        self._limiter = ActionLimiter()

    def check(self, spec: StuckSpec, request: Request, evidence: Evidence) -> Refusal | Permit:
        """`evidence` is what this sidecar has just seen. A permit counts against the node's limit."""
        client = self._client
        if request.action not in NODE_ACTIONS:
            return Refusal(f"This sidecar carries out no action named {request.action}.")
        if not self._observer.vouches_for(request.evidence_id, spec.pod_uid):
            return Refusal("The request rests on evidence that this sidecar did not take within the last minute.")
        pod = read_pod(client, spec)
        if pod is None or pod.spec.node_name != self._node:
            return Refusal("No pod with this name and UID is on this node.")
        try:
            config = config_of(client.get(CONFIG, CONFIG_NAME)).remediation
        except msgspec.ValidationError as error:
            return Refusal(f"This sidecar is older than the configuration, and cannot read it: {error}.")
        # This node's clock has no say: the wait is judged by the evidence alone.
        state, troubles = read_node(client, self._node)
        case = build_case(pod, evidence, state, read_events(client, pod), pod.deadline, troubles)
        diagnosis = diagnose(case, self._node, spec.pod_uid)
        decision = decide(case, diagnosis, config, read_namespace_annotations(client, pod))
        if decision.action != request.action:
            return Refusal(f"The sidecar's own samples show cause {diagnosis.cause}. {decision.message}")
        if not self._limiter.allows(time.monotonic(), self._node, config):
            return Refusal("The limit of actions per minute on this node is reached.")
        self._limiter.record(time.monotonic(), self._node)
        return Permit(pod, ACTIONS[request.action].target(case, config), decision.dry_run or request.dry_run)
