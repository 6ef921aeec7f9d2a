"""What is wrong with a PersistentVolume, and what holds one. Kubernetes keeps it for as long as a claim is bound to it."""

from collections.abc import Iterator

from podthaw.api.evidence import QuoteSource
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.blockers import CHECK_CONTROLLERS, HoldCause
from podthaw.explain.engine import KindAnalyzers
from podthaw.explain.finding import Finding, Impact
from podthaw.explain.pod_context import kubectl_name
from podthaw.explain.quoting import quote_event
from podthaw.explain.storage.causes import StorageCause
from podthaw.explain.storage.errors import storage_error_gist
from podthaw.explain.storage.holders import behind_the_finalizers
from podthaw.explain.storage.users import owners_of, users_of
from podthaw.kube.storage import Claim, PersistentVolume
from podthaw.quotes import quote
from podthaw.reading import Unread
from podthaw.remedy.commands import fill
from podthaw.text import listing

_PROTECTION = "kubernetes.io/pv-protection"
_DELETE_CLAIM = (
    "The volume works for as long as the claim is there, so copy out any data that you need. Then: "
    "`kubectl delete pvc {name} -n {namespace}`. This destroys the claim, and with the reclaim policy Delete, the data."
)
_WAIT = "Wait a moment, since nothing else was found to hold the claim. This destroys nothing."
_RECLAIM = (
    "Nobody uses the volume. To keep its data, set its persistentVolumeReclaimPolicy to Retain. If the data can go, "
    "delete the disk or folder behind it by hand, and then run `kubectl delete pv {name}`."
)
_RECLAIM_SECONDS = 300  # a disk cannot be deleted until it is detached


def _not_reclaimed(volume: PersistentVolume, bundle: Bundle) -> Iterator[Finding]:
    """A CSI driver that fails to delete a volume leaves it Released, where a built-in plugin marks it Failed."""
    phase, policy = volume.status.phase, volume.spec.persistent_volume_reclaim_policy
    if phase != "Failed" and (phase, policy) != ("Released", "Delete"):
        return
    failures = bundle.events_with(volume, "VolumeFailedDelete", "VolumeFailedRecycle")
    if phase != "Failed" and not any(bundle.has_lasted(e.first_timestamp, _RECLAIM_SECONDS) for e in failures):
        return
    quotes = [quote_event(event) for event in failures[:1]]
    if not quotes and volume.status.message:
        quotes = [quote(QuoteSource.EVENT, volume.status.message)]
    name = volume.metadata.name
    summary = f"The volume {name} is {phase}: its claim is gone, and it could not be {'recycled' if policy == 'Recycle' else 'deleted'}"
    summary += f": {storage_error_gist(quotes[0])}" if quotes else "."
    step = fill(_RECLAIM, {"name": name})
    yield Finding(
        Subject.of_object(volume), StorageCause.RECLAIM_FAILED, summary, step, quotes=quotes, impact=Impact.LEFTOVER
    )


def _state(volume: PersistentVolume, bundle: Bundle) -> str:
    reference = volume.spec.claim_ref
    if reference is None:
        return "is available, and no claim has it"
    claim = f"{reference.namespace}/{reference.name}"
    if volume.status.phase == "Released":
        return f"is Released: its claim {claim} is gone, and no other can bind to it until its claimRef is removed"
    if volume.status.phase != "Bound":
        return f"is reserved for the claim {claim}"
    users = users_of(reference.name or "", reference.namespace, bundle)
    if isinstance(users, Unread):
        return f"is bound to the claim {claim}"
    return (
        f"is bound to the claim {claim}, which {listing(map(kubectl_name, owners_of(users, bundle))) or 'no pod'} uses"
    )


def _held_by_claim(claim: Claim) -> Finding:
    subject = Subject.of_object(claim)
    if claim.terminating:  # then whatever holds the claim is the answer
        return Finding(
            subject, HoldCause.CLAIM_BOUND, "The claim is bound to it, and being deleted.", _WAIT, caused_by=subject
        )
    step = fill(_DELETE_CLAIM, {"name": subject.name, "namespace": subject.namespace or "default"})
    return Finding(subject, HoldCause.CLAIM_BOUND, "The claim is bound to it, and has not been deleted.", step)


def _what_holds_it(volume: PersistentVolume, bundle: Bundle) -> list[Finding]:
    subject, claims = Subject.of_object(volume), bundle.all(Claim)
    if isinstance(claims, Unread):
        return []
    # While a claim is bound, the drivers' finalizers are meant to stay, so they are not named.
    if bound := [claim for claim in claims if claim.spec.volume_name == subject.name]:
        return list(map(_held_by_claim, bound))
    if not volume.terminating:
        return []
    findings = behind_the_finalizers(volume, "pv", bundle, but=_PROTECTION)
    if _PROTECTION in volume.metadata.finalizers:
        summary = f"No claim was found that is bound to it, yet it still has the finalizer {_PROTECTION}."
        findings.append(
            Finding(subject, HoldCause.CONTROLLER_LATE, summary, CHECK_CONTROLLERS, finalizers=[_PROTECTION])
        )
    return findings


ANALYZERS = KindAnalyzers(PersistentVolume, [_not_reclaimed], holders=_what_holds_it, state=_state)
