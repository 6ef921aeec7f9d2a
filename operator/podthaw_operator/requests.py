"""The operator's part in the two requests that sidecars answer: HistoryRequests and PodInspections.

A HistoryRequest is told how many answers to expect and where pods ran. A PodInspection is routed to its pod's node, or
refused. Each is deleted when it expires, in case its command left it behind.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from podthaw.api.history import (
    HISTORY_REQUEST_SECONDS,
    PLACEMENTS_LABEL,
    AnswerSpec,
    AnswerStatus,
    HistoryRequest,
    HistoryStatus,
)
from podthaw.api.inspection import InspectionPhase, InspectionStatus, PodInspection, why_inspections_are_off
from podthaw.api.kinds import HISTORY_ANSWER, HISTORY_REQUEST, INSPECTION, NAMESPACES, POD
from podthaw.api.record import NODE_LABEL, Json, fit_name, from_json, node_label, parse_time
from podthaw.history.coverage import Leak, Placements, encode_placements, visible_placements
from podthaw.kube.watch import Loop, WatchCache, log_object_errors
from podthaw_operator.context import OperatorContext
from podthaw_operator.placements import PlacementLog


class HistoryRequests:
    def __init__(self, context: OperatorContext, stuck_namespaces: Callable[[], Mapping[str, str | None]]) -> None:
        """`stuck_namespaces` gives each stuck pod's namespace by UID. A restarted sidecar does not know an orphan's."""
        self._context = context
        self._stuck_namespaces = stuck_namespaces
        self._answered: set[str] = set()
        self.loop = Loop("Tending HistoryRequests", self._reconcile, 30)
        self.placements = PlacementLog(context, self.loop.wake)
        self.cache = WatchCache(context.client, HISTORY_REQUEST, lambda d: from_json(d, HistoryRequest), self.loop.wake)

    def _reconcile(self) -> None:
        context = self._context
        client = context.client
        requests = self.cache.values()
        self._answered &= {request.metadata.uid for request in requests}
        if not context.leading:
            return
        for request in requests:
            name, namespace, uid = request.metadata.name, request.metadata.namespace, request.metadata.uid
            with log_object_errors(f"Tending the HistoryRequest {name}"):
                if client.now() - parse_time(request.metadata.creation_timestamp or "") > 2 * HISTORY_REQUEST_SECONDS:
                    client.delete(HISTORY_REQUEST, name, namespace, uid)
                    continue
                if request.status.nodes is None and context.sidecars and not request.spec.node_names:
                    identity = {"name": name, "namespace": namespace, "uid": uid}
                    document = HISTORY_REQUEST.document(identity, status=HistoryStatus(context.sidecars))
                    client.apply(HISTORY_REQUEST, document, "status")
                if request.spec.placements and uid not in self._answered and (record := self.placements.current()):
                    self._answer(request, record)
                    self._answered.add(uid)

    def _leaks(self) -> list[Leak]:
        namespaces = self._stuck_namespaces()
        return [
            Leak(uid, node, orphan.namespace or namespaces.get(uid), orphan.processes)
            for uid, (node, orphan) in self._context.orphans.items()
        ]

    def _answer(self, request: HistoryRequest, record: Placements) -> None:
        """Write where pods ran. As for the sidecars' answers, the request's namespace decides what it may see."""
        client = self._context.client
        identity = request.metadata
        namespace = identity.namespace
        created_at = 0
        if namespace != client.home:  # an earlier namespace of the same name may have been another team's
            found = client.get(NAMESPACES, namespace or "")
            created_at = int(parse_time(found["metadata"]["creationTimestamp"])) if found else record.saved_at
        elif request.spec.namespaces:
            namespace = request.spec.namespaces[0]
        record = replace(record, namespace_created_at=created_at, leaks=self._leaks())
        metadata = {
            "name": fit_name(identity.name, "placements"),
            "namespace": identity.namespace,
            "labels": {PLACEMENTS_LABEL: identity.uid},
            "ownerReferences": [HISTORY_REQUEST.reference(identity.name, identity.uid)],
        }
        status = AnswerStatus(
            encode_placements(visible_placements(record, None if namespace == "*" else namespace, created_at))
        )
        client.create(HISTORY_ANSWER, HISTORY_ANSWER.document(metadata, spec=AnswerSpec("", 1, 1), status=status))


def reconcile_inspections(context: OperatorContext) -> None:
    if not context.leading:
        return
    for document in context.client.items(INSPECTION, metadata_only=True):
        metadata = document["metadata"]
        age = context.client.now_for_expiry() - parse_time(metadata["creationTimestamp"])
        with log_object_errors(f"Tending the PodInspection {metadata['name']}"):
            if age > context.config.retention.inspection_seconds:
                context.client.delete(INSPECTION, metadata["name"], metadata["namespace"], metadata["uid"])
            elif NODE_LABEL not in metadata.get("labels", {}):
                _route(context, metadata)


def _route(context: OperatorContext, metadata: Json) -> None:
    """Label the inspection with its pod's node, whose sidecar watches that label, or mark it Failed."""
    client = context.client
    name, namespace = metadata["name"], metadata["namespace"]
    request = from_json(client.request("GET", INSPECTION.path(name, namespace)), PodInspection)
    node = None
    reason = why_inspections_are_off(context.config)
    if reason is None:
        pod = client.get(POD, request.spec.pod_name, namespace)
        node = pod["spec"].get("nodeName") if pod else None
        if node is None:
            problem = "is not scheduled yet" if pod else f"does not exist in {namespace}"
            reason = f"the pod {request.spec.pod_name} {problem}"
    if reason:
        status = InspectionStatus(InspectionPhase.FAILED, verdict=reason)
        client.apply(INSPECTION, INSPECTION.document({"name": name, "namespace": namespace}, status=status), "status")
    labels = {NODE_LABEL: node_label(node or "")}
    client.merge(INSPECTION, name, namespace, {"metadata": {"labels": labels}, "spec": {"nodeName": node}})
