"""Routes each PodInspection to its pod's node or refuses it, and removes it when it has expired."""

from podthaw.api.inspection import InspectionPhase, InspectionStatus, PodInspection, why_turned_off
from podthaw.api.kinds import INSPECTION, POD
from podthaw.api.record import NODE_LABEL, Json, from_json, node_label, parse_time
from podthaw.kube.loops import apart_from_the_others
from podthaw_operator.context import Context


def tend_inspections(context: Context) -> None:
    if not context.leading:
        return
    for document in context.client.items(INSPECTION, metadata_only=True):
        metadata = document["metadata"]
        age = context.client.now_for_expiry() - parse_time(metadata["creationTimestamp"])
        with apart_from_the_others(f"Tending the PodInspection {metadata['name']}"):
            if age > context.config.retention.inspection_seconds:
                context.client.delete(INSPECTION, metadata["name"], metadata["namespace"], metadata["uid"])
            elif NODE_LABEL not in metadata.get("labels", {}):
                _route(context, metadata)


def _route(context: Context, metadata: Json) -> None:
    client, name, namespace = context.client, metadata["name"], metadata["namespace"]
    request = from_json(client.request("GET", INSPECTION.path(name, namespace)), PodInspection)
    node, reason = None, why_turned_off(context.config)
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
