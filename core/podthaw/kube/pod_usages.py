"""The PodUsage object, which the sidecar creates for its figures and the operator for a diagnosis."""

from podthaw.api.kinds import POD, POD_USAGE
from podthaw.api.pods import Pod
from podthaw.api.record import NODE_LABEL, Json, node_label
from podthaw.api.usage import UsageSpec


def new_pod_usage(pod: Pod) -> Json:
    """It goes with the pod. The label is how the node's sidecar finds it."""
    metadata, node = pod.metadata, pod.spec.node_name
    return POD_USAGE.document(
        {
            "name": metadata.name,
            "namespace": metadata.namespace,
            "labels": {NODE_LABEL: node_label(node)} if node else {},
            "ownerReferences": [POD.reference(metadata.name, metadata.uid)],
        },
        spec=UsageSpec(metadata.uid, node, pod.workload),
    )
