"""Reads the node or the running pod that a PodRelease asks to repair. The operator and the sidecar each do so."""

from podthaw.api.kinds import NODE, POD
from podthaw.api.release import ReleaseSpec
from podthaw.api.stuck import StuckSpec
from podthaw.bundle.case import RepairSubject
from podthaw.bundle.from_api import annotations_of_namespace, read_pod
from podthaw.kube.client import Client


def read_repair_subject(client: Client, spec: ReleaseSpec) -> RepairSubject | None:
    """None if it is gone, or if the pod was replaced or is on another node."""
    if spec.pod_name is None:
        if (node := client.get(NODE, spec.node_name or "")) is None:
            return None
        metadata = node["metadata"]
        return RepairSubject(NODE.reference(metadata["name"], metadata["uid"]), metadata.get("annotations", {}))
    pod = read_pod(client, StuckSpec(spec.pod_name, spec.pod_uid, spec.namespace))
    if pod is None or pod.spec.node_name != spec.node_name:
        return None
    reference = POD.reference(spec.pod_name, spec.pod_uid) | {"namespace": spec.namespace}
    return RepairSubject(reference, annotations_of_namespace(client, spec.namespace) | pod.metadata.annotations, pod)
