"""The objects that hold a namespace, a claim or a volume, against a real API server and its controllers."""

import json
import shlex

from podthaw.api.kinds import ATTACHMENT, CLAIM, CRD, NAMESPACES, VOLUME, Kind
from podthaw.kube.extensions import VolumeSnapshot
from tests.support.chain import apply, csi_claim
from tests.support.control_plane import ControlPlane
from tests.support.kube import until

ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}


def define(kube, kind, *more_versions):
    group, _, version = kind.api_version.partition("/")
    versions = [
        {"name": v, "served": True, "storage": v == version, "schema": ANYTHING} for v in (version, *more_versions)
    ]
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind.name, "plural": kind.plural},
        "versions": versions,
    }
    name = f"{kind.plural}.{group}"
    kube.create(
        CRD, CRD.document({"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}}, spec=spec)
    )
    kube.kubectl("wait", "--for=condition=Established", f"crd/{name}")
    return name


def blockers(kube, *arguments):
    return json.loads(kube.cli("why", *arguments, "-o", "json").stdout)["blockers"]


def test_a_namespace_in_which_a_conversion_webhook_lived(tmp_path):
    """On its own API server, since such a CRD keeps every namespace from being deleted."""
    with ControlPlane(tmp_path) as plane:
        kube, namespace = plane.kube, plane.kube.new_namespace()
        widget = Kind("stable.example.com/v1", "Widget")
        crd = define(kube, widget, "v2")
        kube.create(widget, widget.document({"name": "one", "namespace": namespace}))
        # Its Service does not exist, so the API server sends nothing anywhere.
        webhook = {
            "conversionReviewVersions": ["v1"],
            "clientConfig": {"service": {"namespace": namespace, "name": "converter"}},
        }
        kube.merge(CRD, crd, None, {"spec": {"conversion": {"strategy": "Webhook", "webhook": webhook}}})
        kube.request("DELETE", NAMESPACES.path(namespace))
        plane.start_controllers()

        def found():
            return [one for one in blockers(kube, f"ns/{namespace}") if one["kind"] == CRD.name]

        [blocker] = until(found, 45, lambda: blockers(kube, f"ns/{namespace}"))
        assert blocker["name"] == crd and f"{namespace}/converter, in this very namespace" in blocker["summary"]
        kube.kubectl(*shlex.split(blocker["nextStep"].split("`")[1])[1:])
        until(lambda: not kube.get(NAMESPACES, namespace), 90)


def test_a_snapshot_holds_a_claim_and_an_attachment_a_volume(kube):
    namespace = kube.new_namespace()
    crd = define(kube, VolumeSnapshot.KIND)
    volume, claim = csi_claim(namespace, "disk.example.com")
    name = volume["metadata"]["name"]
    claim["metadata"]["finalizers"] = ["snapshot.storage.kubernetes.io/pvc-as-source-protection"]
    volume["metadata"]["finalizers"] = ["external-attacher/disk-example-com"]
    snapshot = VolumeSnapshot.KIND.document(
        {"name": "nightly", "namespace": namespace},
        spec={"source": {"persistentVolumeClaimName": "data"}},
        status={"readyToUse": False, "error": {"message": "snapshot quota exceeded"}},
    )
    source = {"attacher": "disk.example.com", "nodeName": "long-gone", "source": {"persistentVolumeName": name}}
    attachment = ATTACHMENT.document({"name": name, "finalizers": ["external-attacher/disk-example-com"]}, spec=source)
    apply(kube, volume, claim, snapshot, attachment)
    try:
        kube.request("DELETE", CLAIM.path("data", namespace))
        blocker = blockers(kube, "pvc/data", "-n", namespace)[0]
        assert (blocker["kind"], blocker["name"]) == ("VolumeSnapshot", "nightly")
        assert "quota exceeded" in blocker["summary"] and "patch" not in blocker["nextStep"]
        kube.kubectl(*shlex.split(blocker["nextStep"].split("`")[1])[1:])
        assert "kubectl patch pvc data" in blockers(kube, "pvc/data", "-n", namespace)[0]["nextStep"]

        kube.merge(CLAIM, "data", namespace, {"metadata": {"finalizers": None}})
        kube.request("DELETE", VOLUME.path(name))
        blocker = blockers(kube, f"pv/{name}")[0]
        assert blocker["kind"] == ATTACHMENT.name and "long-gone, which no longer exists" in blocker["summary"]
    finally:
        for kind in (ATTACHMENT, VOLUME):
            kube.merge(kind, name, None, {"metadata": {"finalizers": None}})
        kube.kubectl("delete", "--ignore-not-found", "--wait=false", f"crd/{crd}", f"volumeattachment/{name}")
