"""What the errors of a namespace's controller mean, and what a finalizer of a claim or a volume waits for."""

import pytest

from tests.support.dump import ago, assert_finding, condition

DELETED = {"deletionTimestamp": ago(600)}
CONVERSION = (
    'conversion webhook for stable.example.com/v1, Kind=Widget failed: Post "https://converter.%s.svc:9443/": x'
)


@pytest.mark.parametrize(
    ("error", "cause", "fact", "step"),
    [
        (CONVERSION % "shop", "ConversionWebhookFails", "CRD widgets.stable.example.com", "run the webhook in another"),
        (CONVERSION % "ops", "ConversionWebhookFails", "ops/converter", "why service/converter -n ops"),
        ('Internal error occurred: failed calling webhook "guard.example.com": EOF', "AdmissionBlocked", "guard", "back"),
        ('unable to transform key "/registry/secrets/shop/a"', "ControllerError", "cannot decrypt", "KMS"),
        ("content is not a list: []unstructured.Unstructured", "ControllerError", "cannot list", "APIService"),
        ("Internal error occurred: error resolving resource", "ControllerError", "caBundle", "spec.conversion"),
        ("a riddle", "ControllerError", "a riddle", "log of kube-controller-manager"),
    ],
)  # fmt: skip
def test_an_error_of_the_namespaces_controller(dump, error, cause, fact, step):
    failure = condition("NamespaceDeletionContentFailure", True, message=f"Failed to delete, 1 remaining: {error}")
    dump.add("Namespace", "shop", DELETED, status={"conditions": [failure]})
    spec = {"group": "stable.example.com", "names": {"kind": "Widget"}}
    dump.add("CustomResourceDefinition", "widgets.stable.example.com", spec=spec)
    finding = dump.finding("namespace/shop")
    assert_finding(finding, cause, fact)
    assert step in finding["nextStep"]


@pytest.mark.parametrize(("phase", "cause"), [("Pending", "CopyUnderWay"), ("Bound", "Finalizer")])
def test_a_clone_holds_its_source_until_it_is_bound(dump, phase, cause):
    dump.add(
        "PersistentVolumeClaim",
        "data",
        DELETED | {"finalizers": ["provisioner.storage.kubernetes.io/cloning-protection"]},
    )
    source = {"kind": "PersistentVolumeClaim", "name": "data"}
    dump.add("PersistentVolumeClaim", "copy", spec={"dataSource": source}, status={"phase": phase})
    assert dump.causes("pvc/data") == [cause]


def test_a_volume_whose_disk_cannot_be_deleted_keeps_its_finalizer(dump):
    dump.none_of("PersistentVolumeClaim")
    volume = dump.add(
        "PersistentVolume", "pv-1", DELETED | {"finalizers": ["external-provisioner.volume.kubernetes.io/finalizer"]}
    )
    dump.event(volume, "VolumeFailedDelete", "rpc error: code = Internal desc = UnauthorizedOperation")
    finding = dump.finding("pv/pv-1")
    assert_finding(finding, "VolumeReclaimFailed", "UnauthorizedOperation")
    assert "IAM role" in finding["nextStep"]


def test_an_attachment_that_failed_is_not_called_attached(dump):
    dump.none_of("PersistentVolumeClaim")
    dump.add("PersistentVolume", "pv-1", DELETED | {"finalizers": ["external-attacher/disk-example-com"]})
    spec = {"nodeName": "node1", "source": {"persistentVolumeName": "pv-1"}}
    dump.add("VolumeAttachment", "csi-1", spec=spec, status={"attachError": {"message": "is marked for deletion"}})
    finding = dump.finding("pv/pv-1")
    assert_finding(finding, "VolumeNotDetached", "that failed: is marked for deletion")
    assert "kubectl delete volumeattachment csi-1" in finding["nextStep"]
