"""Retires resolved StuckPods, and deletes them when they expire.

To retire one is to give it a label that every watch leaves out, so that a day's worth costs no program any memory.
"""

from podthaw.api.kinds import STUCK_POD
from podthaw.api.record import RESOLVED_LABEL, Identity, Json
from podthaw.kube.client import ApiError, Client
from podthaw_operator.context import OperatorContext


def retired(document: Json) -> bool:
    return RESOLVED_LABEL in document["metadata"].get("labels", {})


def retire(client: Client, record: Identity, resolved_at: float) -> None:
    metadata = {"uid": record.uid, "labels": {RESOLVED_LABEL: str(int(resolved_at))}}
    client.merge(STUCK_POD, record.name, None, {"metadata": metadata})


def reopen(client: Client, name: str) -> Json:
    return client.merge(STUCK_POD, name, None, {"metadata": {"labels": {RESOLVED_LABEL: None}}})


def delete_expired_stuck_pods(context: OperatorContext) -> None:
    if not context.leading:
        return
    client = context.client
    cutoff = int(client.now_for_expiry() - context.config.retention.resolved_seconds)
    expired = client.items(STUCK_POD, metadata_only=True, labelSelector=f"{RESOLVED_LABEL}<{cutoff}")
    for name, uid in [(document["metadata"]["name"], document["metadata"]["uid"]) for document in expired]:
        try:
            client.delete(STUCK_POD, name, None, uid)
        except ApiError as error:
            if not error.about_one_object:  # a refusal of one shows in podthaw status, and the others go on
                raise
