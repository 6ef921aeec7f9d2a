"""RemoveFinalizers: takes the allowed or approved ones off the pod, unless the pod or its finalizers have changed."""

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod
from podthaw.api.stuck import Diagnosis
from podthaw.kube.client import Client


def plan(target: tuple[str, ...]) -> str:
    return f"remove the finalizer{'s' * (len(target) > 1)} {', '.join(target)}"


def done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Removed the finalizer{'s' * (len(target) > 1)} {', '.join(target)}."


def carry_out(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    metadata = pod.metadata
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
        {"op": "test", "path": "/metadata/finalizers", "value": metadata.finalizers},
        {"op": "replace", "path": "/metadata/finalizers", "value": [f for f in metadata.finalizers if f not in target]},
    ]
    client.request("PATCH", POD.path(metadata.name, metadata.namespace), patch, "application/json-patch+json")
