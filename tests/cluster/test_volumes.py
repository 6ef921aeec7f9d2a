"""What holds a PersistentVolume, against a real API server."""

import json

from podthaw.api.kinds import CLAIM, POD, VOLUME
from tests.support.chain import apply, csi_claim


def test_a_volume_is_followed_through_its_claim_to_the_stuck_pod(world, kube):
    namespace, volume = world.namespace, f"{world.namespace}-data"
    apply(kube, *csi_claim(namespace, "disk.example.com"))
    finalizers = ["kubernetes.io/pv-protection", "external-attacher/disk-example-com"]
    kube.merge(VOLUME, volume, None, {"metadata": {"finalizers": finalizers}})
    kube.merge(CLAIM, "data", namespace, {"metadata": {"finalizers": ["kubernetes.io/pvc-protection"]}})
    spec = {
        "nodeName": "gone",
        "containers": [{"name": "app", "image": "none"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    }
    metadata = {"name": "db-0", "namespace": namespace, "finalizers": ["example.com/hold"]}
    pod = kube.create(POD, POD.document(metadata, spec=spec))
    kube.request("DELETE", VOLUME.path(volume))

    def blockers():
        return json.loads(kube.cli("why", f"pv/{volume}", "-o", "json").stdout)["blockers"]

    [claim] = blockers()
    assert claim["kind"] == CLAIM.name and f"`kubectl delete pvc data -n {namespace}`" in claim["nextStep"]

    kube.request("DELETE", CLAIM.path("data", namespace))
    [user] = blockers()
    assert (user["kind"], user["namespace"], user["name"]) == ("Pod", namespace, "db-0")
    assert "has not been deleted" in user["summary"]

    world.configure()
    world.start_operator()
    kube.delete_pod(pod, grace=0)
    kube.record_with(pod, "status.diagnosis.cause", "Finalizer")
    [stuck] = blockers()
    assert stuck["summary"].startswith("The pod is stuck (Finalizer).")

    kube.merge(POD, "db-0", namespace, {"metadata": {"finalizers": None}})
    kube.merge(CLAIM, "data", namespace, {"metadata": {"finalizers": None}})
    assert [blocker["finalizers"] for blocker in blockers()] == [finalizers[1:], finalizers[:1]]
    kube.merge(VOLUME, volume, None, {"metadata": {"finalizers": None}})
