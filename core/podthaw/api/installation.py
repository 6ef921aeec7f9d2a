"""What the operator and the command both know about an installed podthaw."""

from collections.abc import Mapping

from podthaw.api.record import Json

OPERATOR_NAME = "podthaw-operator"
SIDECAR_NAME = "podthaw-sidecar"
# On the operator: the remediation mode while no PodthawConfig names one. kubectl cannot apply a PodthawConfig together
# with its CRD, so this is how one command installs podthaw in DryRun.
DEFAULT_MODE_VARIABLE = "PODTHAW_DEFAULT_MODE"
# The labels of nodes that are no machine of the cluster's own, and run no DaemonSet: EKS Fargate and Virtual Kubelet.
VIRTUAL_NODE_LABELS = {"eks.amazonaws.com/compute-type": "fargate", "type": "virtual-kubelet"}


def can_run_a_sidecar(node_labels: Mapping[str, str]) -> bool:
    is_virtual = any(node_labels.get(key) == value for key, value in VIRTUAL_NODE_LABELS.items())
    return node_labels.get("kubernetes.io/os", "linux") == "linux" and not is_virtual


def has_old_pods(deployment: Json) -> bool:
    status = deployment.get("status", {})
    return bool(status.get("updatedReplicas", 0) < status.get("replicas", 0))


def is_rolled_out(deployment: Json) -> bool:
    is_observed = deployment.get("status", {}).get("observedGeneration") == deployment["metadata"]["generation"]
    return is_observed and not has_old_pods(deployment)


def operator_container(pod_spec: Json) -> Json:
    """By name, since a service mesh may have added a container before it."""
    containers: list[Json] = pod_spec["containers"]
    return next((container for container in containers if container["name"] == "operator"), containers[0])
