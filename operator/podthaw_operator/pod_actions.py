"""The two opt-in actions that change a pod's object. Each names the UID, so a successor is never hit."""

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod
from podthaw.api.stuck import Action
from podthaw.kube.client import Client
from podthaw.rules.policy import Decision


def describe(decision: Decision) -> str:
    if decision.action is Action.FORCE_DELETE:
        return "force-delete the pod"
    return f"remove the finalizer{'s' * (len(decision.finalizers) > 1)} {', '.join(decision.finalizers)}"


def carry_out(client: Client, pod: Pod, decision: Decision) -> None:
    metadata = pod.metadata
    if decision.action is Action.FORCE_DELETE:
        client.delete(POD, metadata.name, metadata.namespace, metadata.uid, grace=0)
        return
    kept = [name for name in metadata.finalizers if name not in decision.finalizers]
    patch = [
        {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
        {"op": "test", "path": "/metadata/finalizers", "value": metadata.finalizers},
        {"op": "replace", "path": "/metadata/finalizers", "value": kept},
    ]
    client.request("PATCH", POD.path(metadata.name, metadata.namespace), patch, "application/json-patch+json")
