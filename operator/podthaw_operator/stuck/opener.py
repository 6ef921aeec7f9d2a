"""Opens a StuckPod for each pod that is overdue or orphaned."""

import logging
import time

from podthaw.api.kinds import POD, STUCK_POD
from podthaw.api.record import NODE_LABEL, node_label
from podthaw.api.stuck import StuckSpec, new_id, stuck_pod_name
from podthaw.kube.client import ApiError
from podthaw.kube.watch import Loop
from podthaw.remedy.urgency import Urgency, estimate_urgency
from podthaw_operator.context import OperatorContext, TerminatingPod
from podthaw_operator.stuck import retention
from podthaw_operator.stuck.queue import WorkQueue

log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
_SLICE_SECONDS = 0.5  # then the order is worked out anew, so that a frozen pod does not wait for a crowd


class Opener:
    def __init__(self, context: OperatorContext, queue: WorkQueue) -> None:
        self._context = context
        self._queue = queue
        self._nodes: dict[str, str | None] = {}  # by UID: the node of each pod that is nearly overdue
        self._tried: dict[str, float] = {}  # by UID: when its StuckPod was last tried
        self.loop = Loop("Opening StuckPods", self.step, 0.5)

    def step(self) -> None:
        context = self._context
        if not context.leading:
            return
        now = context.client.now()
        stuck_after = context.config.intervals.stuck_after_seconds
        self._tried = {uid: at for uid, at in self._tried.items() if time.monotonic() - at < _RETRY_SECONDS}
        known = self._queue.pod_uids() | self._tried.keys()
        candidates = [
            pod
            for pod in context.terminating.values()
            if now >= pod.deadline + stuck_after / 2 and pod.uid not in known
        ]
        self._nodes = {pod.uid: self._nodes[pod.uid] for pod in candidates if pod.uid in self._nodes}
        self._queue.yields_to_opener = any(now >= pod.deadline + stuck_after for pod in candidates)
        began = time.monotonic()
        unfinished = False
        try:
            # The metadata watch lacks the node. It is read once half the wait has passed, so that when a crowd of pods
            # becomes overdue, each costs only one request. Pods that are overdue already go first.
            for pod in sorted(candidates, key=lambda pod: (now < pod.deadline + stuck_after, *self._rank(pod))):
                if unfinished := time.monotonic() > began + _SLICE_SECONDS:
                    self.loop.wake()
                    break
                if pod.uid not in self._nodes:
                    document = context.client.get(POD, pod.name, pod.namespace)
                    if document is None or document["metadata"]["uid"] != pod.uid:
                        continue
                    self._nodes[pod.uid] = document["spec"].get("nodeName")
                if now >= pod.deadline + stuck_after:
                    self._open(StuckSpec(pod.name, pod.uid, pod.namespace, self._nodes[pod.uid]))
        finally:
            self._queue.yields_to_opener &= unfinished
        for uid, (node, orphan) in context.orphans.items():
            if uid not in known:
                self._open(StuckSpec(orphan.pod_name or uid, uid, orphan.namespace, node))

    def _rank(self, pod: TerminatingPod) -> tuple[Urgency, bool, float]:
        urgency = estimate_urgency(self._context.config.remediation, pod.uid in self._context.frozen, pod.finalizers)
        return urgency, pod.kubelet_is_done, pod.deadline

    def _open(self, spec: StuckSpec) -> None:
        asked_at = self._tried[spec.pod_uid] = time.monotonic()
        spec.probe_id = new_id() if spec.node_name else None
        name = stuck_pod_name(spec.namespace, spec.pod_name, spec.pod_uid)
        metadata = {"name": name, "labels": {NODE_LABEL: node_label(spec.node_name)} if spec.node_name else {}}
        try:
            created = self._context.client.create(STUCK_POD, STUCK_POD.document(metadata, spec=spec))
            document = created or retention.reopen(self._context.client, name)
        except ApiError as error:
            if not error.about_one_object:
                del self._tried[spec.pod_uid]  # the loop's own backoff paces this retry
                raise
            log.warning("Cannot open the StuckPod %s: %s", name, error)
            return
        if (reconciler := self._queue.on_event(document)) and created and spec.probe_id:
            reconciler.memory.probes.asked(spec.probe_id, asked_at)
