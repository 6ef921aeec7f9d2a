"""What holds a PersistentVolume. Kubernetes keeps one for as long as a claim is bound to it."""

from podthaw.api.kinds import CLAIM, VOLUME
from podthaw.bundle.model import Bundle, Get, ListAll, Subject
from podthaw.explain.blockers import CHECK_CONTROLLERS, CONTROLLER_LATE, held_by_finalizers
from podthaw.explain.engine import KindAnalyzers
from podthaw.explain.finding import Finding
from podthaw.kube.objects import ApiObject
from podthaw.reading import Unread
from podthaw.remedy.commands import fill

_PROTECTION = "kubernetes.io/pv-protection"
_ALL_CLAIMS = ListAll(CLAIM)
_DELETE_CLAIM = (
    "The volume works for as long as the claim is there, so copy out any data that you need. Then: "
    "`kubectl delete pvc {name} -n {namespace}`. This destroys the claim, and with the reclaim policy Delete, the data."
)
_WAIT = "Wait a moment, since nothing else was found to hold the claim. This destroys nothing."


def _held_by_claim(claim: ApiObject) -> Finding:
    subject = Subject.of_object(claim)
    if claim.terminating:  # then whatever holds the claim is the answer
        return Finding(subject, "ClaimBound", "The claim is bound to it, and being deleted.", _WAIT, caused_by=subject)
    step = fill(_DELETE_CLAIM, {"name": subject.name, "namespace": subject.namespace or "default"})
    return Finding(subject, "ClaimBound", "The claim is bound to it, and has not been deleted.", step)


def _what_holds_it(subject: Subject, bundle: Bundle) -> list[Finding]:
    volume, claims = bundle.answer(Get(VOLUME, subject.name)), bundle.answer(_ALL_CLAIMS)
    if not isinstance(volume, ApiObject) or isinstance(claims, Unread):
        return []
    # While a claim is bound, the drivers' finalizers are meant to stay, so they are not named.
    if bound := [claim for claim in claims if claim.spec.volume_name == subject.name]:
        return list(map(_held_by_claim, bound))
    if not volume.terminating:
        return []
    findings = held_by_finalizers(volume, "pv", but=_PROTECTION)
    if _PROTECTION in volume.metadata.finalizers:
        summary = f"No claim was found that is bound to it, yet it still has the finalizer {_PROTECTION}."
        findings.append(Finding(subject, CONTROLLER_LATE, summary, CHECK_CONTROLLERS, finalizers=[_PROTECTION]))
    return findings


ANALYZERS = KindAnalyzers(VOLUME, "pv", [_what_holds_it], needs=lambda volume: [_ALL_CLAIMS])
