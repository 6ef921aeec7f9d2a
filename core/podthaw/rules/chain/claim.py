"""What holds a PersistentVolumeClaim."""

from podthaw.api.kinds import CLAIM
from podthaw.api.objects import ApiObject, Blocker
from podthaw.rules.chain.blockers import Diagnoses, held_by_finalizers, held_by_pod
from podthaw.rules.chain.objects import Objects, noting

PROTECTION = "kubernetes.io/pvc-protection"
CHECK_CONTROLLERS = (
    "Check that kube-controller-manager runs, and that no admission webhook refuses its writes. This destroys nothing."
)


def claim_blockers(claim: ApiObject, objects: Objects, diagnoses: Diagnoses, unasked: list[str]) -> list[Blocker]:
    metadata = claim.metadata
    blockers = list(held_by_finalizers(claim, "pvc", but=PROTECTION)) if claim.terminating else []
    with noting(unasked):
        # Any pod that has a node protects the claim, even one that has finished.
        users = [
            p
            for p in objects.pods_in(metadata.namespace or "default")
            if p.spec.node_name and metadata.name in p.claims
        ]
        blockers = [held_by_pod(pod, diagnoses) for pod in users] + blockers
        if claim.terminating and PROTECTION in metadata.finalizers and not users:
            summary = f"No pod uses the claim, yet it still has the finalizer {PROTECTION}."
            blockers.append(
                Blocker(CLAIM.name, metadata.name, summary, CHECK_CONTROLLERS, metadata.namespace, [PROTECTION])
            )
    return blockers
