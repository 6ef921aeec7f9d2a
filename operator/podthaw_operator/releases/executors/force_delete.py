"""ForceDelete: deletes the pod's object with no grace period."""

from podthaw.api.kinds import POD
from podthaw.api.pods import Pod
from podthaw.api.stuck import Diagnosis
from podthaw.kube.client import Client


def plan(target: tuple[str, ...]) -> str:
    return "force-delete the pod"


def done(target: tuple[str, ...], diagnosis: Diagnosis | None) -> str:
    return f"Force-deleted the pod. {diagnosis.force_delete_reason if diagnosis else ''}".strip()


def carry_out(client: Client, pod: Pod, target: tuple[str, ...]) -> None:
    [uid] = target
    client.delete(POD, pod.metadata.name, pod.metadata.namespace, uid, grace=0)
