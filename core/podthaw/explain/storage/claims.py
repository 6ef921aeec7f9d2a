"""What is wrong with a PersistentVolumeClaim, and what holds one that is deleted."""

from collections.abc import Iterator

from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.blockers import CHECK_CONTROLLERS, HoldCause, held_by_pod
from podthaw.explain.engine import KindAnalyzers, Result
from podthaw.explain.finding import Finding, Impact
from podthaw.explain.pod_context import kubectl_name
from podthaw.explain.quoting import quote_event
from podthaw.explain.storage.binding import not_bound, waits_for_a_pod
from podthaw.explain.storage.causes import StorageCause
from podthaw.explain.storage.holders import behind_the_finalizers
from podthaw.explain.storage.provisioning import is_resizing, not_resized
from podthaw.explain.storage.users import ClaimContext
from podthaw.kube.pods import Pod
from podthaw.kube.storage import Claim, PersistentVolume
from podthaw.reading import Unread, value_or
from podthaw.text import listing

PROTECTION = "kubernetes.io/pvc-protection"
_RESTORE_VOLUME = (
    "If the disk behind it still exists, create the PersistentVolume {volume} again for that disk, and the claim binds "
    "again. Otherwise delete the claim, create it again, and restore the data from a backup."
)
_RESTORE_AS_NEW = "Delete the claim, and create it again without the annotation pv.kubernetes.io/bind-completed."
_GIVE_ANOTHER_VOLUME = (
    "See which claim should have the volume: `kubectl get pv {volume} -o yaml`. If it is this one, remove the volume's "
    "claimRef, which takes the volume and its data from the other claim. Otherwise delete this claim, and create it again "
    "without volumeName and its pv.kubernetes.io annotations."
)


def _lost(context: ClaimContext) -> Finding:
    name = context.claim.spec.volume_name or ""
    volume = context.bundle.find(PersistentVolume, name)
    events = context.events_with("ClaimLost", "ClaimMisbound")[:1]
    reference = volume.spec.claim_ref if volume else None
    if reference or any(event.reason == "ClaimMisbound" for event in events):
        other = f", {reference.namespace}/{reference.name}" if reference else ""
        why, step = f"its PersistentVolume {name} is bound to a different claim{other}", _GIVE_ANOTHER_VOLUME
    elif name:
        why, step = f"its PersistentVolume {name} no longer exists", _RESTORE_VOLUME
    else:
        why, step = "it is marked as bound, and names no PersistentVolume", _RESTORE_AS_NEW
    quotes = map(quote_event, events)
    return context.finding(StorageCause.LOST, f"is Lost: {why}.", context.step(step, volume=name), quotes=quotes)


def _trouble(claim: Claim, bundle: Bundle) -> Iterator[Result]:
    if claim.status.phase == "Pending":
        yield from not_bound(ClaimContext(claim, bundle))
    elif claim.status.phase == "Lost":
        yield _lost(ClaimContext(claim, bundle))
    elif is_resizing(claim):
        yield from not_resized(ClaimContext(claim, bundle))


def _state(claim: Claim, bundle: Bundle) -> str:
    context = ClaimContext(claim, bundle)
    if claim.status.phase == "Bound":
        facts = ", ".join(filter(None, [str(claim.status.capacity.get("storage", "")), *claim.spec.access_modes]))
        state = f"is bound to the volume {claim.spec.volume_name}{f' ({facts})' if facts else ''}"
        if is_resizing(claim):
            state += f", is being resized to {claim.request}"
    elif waits_for_a_pod(context):
        state = "gets its volume when its first pod is scheduled (WaitForFirstConsumer)"
    else:
        state = "is not bound yet, with no error so far"
    if isinstance(context.users, Unread):
        return state
    if not context.users:
        return f"{state}, and no pod uses it"
    pods = listing(pod.metadata.name for pod in context.users)
    workloads = listing(kubectl_name(owner) for owner in context.owners if owner.uid is None)
    return f"{state}, and is used by {pods}{f' of {workloads}' if workloads else ''}"


def _impact(claim: Claim, bundle: Bundle) -> Impact:
    """Whether a workload is down for want of it is for that one's kind to say."""
    is_unused = claim.status.phase != "Bound" and ClaimContext(claim, bundle).users == []
    return Impact.LEFTOVER if is_unused else Impact.BLOCKED


def _what_holds_it(claim: Claim, bundle: Bundle) -> Iterator[Finding]:
    pods = bundle.all(Pod, claim.metadata.namespace or "default")
    # Any pod that has a node protects the claim, even one that has finished.
    users = [pod for pod in value_or(pods, []) if pod.spec.node_name and claim.metadata.name in pod.claims]
    yield from map(held_by_pod, users)
    if not claim.terminating:
        return
    yield from behind_the_finalizers(claim, "pvc", bundle, but=PROTECTION)
    if PROTECTION in claim.metadata.finalizers and not users and not isinstance(pods, Unread):
        summary = f"No pod uses the claim, yet it still has the finalizer {PROTECTION}."
        yield Finding(
            Subject.of_object(claim), HoldCause.CONTROLLER_LATE, summary, CHECK_CONTROLLERS, finalizers=[PROTECTION]
        )


ANALYZERS = KindAnalyzers(Claim, [_trouble], holders=_what_holds_it, state=_state, impact=_impact)
