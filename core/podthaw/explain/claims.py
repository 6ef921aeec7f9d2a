"""What holds a PersistentVolumeClaim."""

from collections.abc import Iterator

from podthaw.api.kinds import CLAIM
from podthaw.bundle.model import Bundle, Get, ListPods, Subject
from podthaw.explain.blockers import CHECK_CONTROLLERS, CONTROLLER_LATE, held_by_finalizers, held_by_pod
from podthaw.explain.engine import KindAnalyzers
from podthaw.explain.finding import Finding
from podthaw.kube.objects import ApiObject
from podthaw.reading import Unread, value_or

PROTECTION = "kubernetes.io/pvc-protection"


def _pods_beside(claim: ApiObject) -> ListPods:
    return ListPods(claim.metadata.namespace or "default")


def _what_holds_it(subject: Subject, bundle: Bundle) -> Iterator[Finding]:
    claim = bundle.answer(Get(CLAIM, subject.name, subject.namespace))
    if not isinstance(claim, ApiObject):
        return
    pods = bundle.answer(_pods_beside(claim))
    # Any pod that has a node protects the claim, even one that has finished.
    users = [pod for pod in value_or(pods, []) if pod.spec.node_name and subject.name in pod.claims]
    yield from map(held_by_pod, users)
    if not claim.terminating:
        return
    yield from held_by_finalizers(claim, "pvc", but=PROTECTION)
    if PROTECTION in claim.metadata.finalizers and not users and not isinstance(pods, Unread):
        summary = f"No pod uses the claim, yet it still has the finalizer {PROTECTION}."
        yield Finding(Subject.of_object(claim), CONTROLLER_LATE, summary, CHECK_CONTROLLERS, finalizers=[PROTECTION])


ANALYZERS = KindAnalyzers(CLAIM, "pvc", [_what_holds_it], needs=lambda claim: [_pods_beside(claim)])
