"""ForceDelete: deletes the pod's object with no grace period."""

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod
from podthaw.kube.client import Client


def plan(target: tuple[str, ...]) -> str:
    return "force-delete the pod"


def carry_out(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    [uid] = target
    client.delete(POD, pod.metadata.name, pod.metadata.namespace, uid, grace=0)
