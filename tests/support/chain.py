"""Objects that hold others up, for the tests with and without a node."""

import json

from podthaw.api.kinds import CLAIM, VOLUME


def apply(kube, *documents):
    # Without validation, for which an API server on an emulated node takes minutes to give its schema.
    kube.kubectl(
        "apply",
        "--validate=false",
        "-f",
        "-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": documents}),
    )


def csi_claim(namespace, driver, name="data"):
    """A claim and its volume, bound to each other."""
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = f"{namespace}-{name}"
    csi = {"capacity": {"storage": "1Gi"}, "csi": {"driver": driver, "volumeHandle": volume}}
    request = {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": volume}
    return (
        VOLUME.document({"name": volume}, spec=common | csi | {"claimRef": {"namespace": namespace, "name": name}}),
        CLAIM.document({"name": name, "namespace": namespace}, spec=common | request),
    )


def webhook_with_no_backend(namespace, operation):
    """Its Service does not exist, so the API server sends nothing anywhere."""
    webhook = {
        "name": "guard.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": namespace, "name": "guard"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": [operation]}],
    }
    return {
        "apiVersion": "admissionregistration.k8s.io/v1",
        "kind": "ValidatingWebhookConfiguration",
        "metadata": {"name": namespace},
        "webhooks": [webhook],
    }
