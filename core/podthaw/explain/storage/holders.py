"""The objects for which the finalizers of a claim, a volume or a snapshot stand.

Removing such a finalizer is offered only if its object is not found, since it would otherwise break a copy under way,
or leave a disk attached.
"""

from collections.abc import Callable, Iterator

from podthaw.api.evidence import QuoteSource
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.blockers import HoldCause, held_by_finalizers
from podthaw.explain.finding import Finding
from podthaw.explain.quoting import quote_event
from podthaw.explain.storage.causes import StorageCause
from podthaw.explain.storage.errors import BACKEND_DENIED, BACKEND_UNREACHABLE, DRIVER_SECRET, storage_error_gist
from podthaw.kube.extensions import VolumeSnapshot
from podthaw.kube.nodes import Node
from podthaw.kube.objects import ApiObject
from podthaw.kube.storage import AttachmentError, Claim, VolumeAttachment
from podthaw.quotes import quote
from podthaw.reading import value_or
from podthaw.remedy.commands import fill

_AWAIT_SNAPSHOT = (
    "Wait for the snapshot, which destroys nothing; `kubectl describe volumesnapshot {name} -n {namespace}` shows how "
    "far it is. If nobody needs it: `kubectl delete volumesnapshot {name} -n {namespace}`, which destroys it."
)
_DELETE_SNAPSHOT = (
    "If nobody needs the snapshot: `kubectl delete volumesnapshot {name} -n {namespace}`. This destroys it, and the "
    "claim then goes with its data. To save the data, get a snapshot to work first."
)
_START_SNAPSHOTTER = (
    "Check that the snapshot-controller runs, and the csi-snapshotter in the driver's controller pod: "
    "`kubectl podthaw why -A` shows one that fails. This destroys nothing."
)
_AWAIT_COPY = (
    "See why the copy is not done: `kubectl podthaw why pvc/{name} -n {namespace}`. If nobody needs it: "
    "`kubectl delete pvc {name} -n {namespace}`, which destroys the copy."
)
_DETACH_BY_HAND = (
    "Make sure at the storage's side that the disk is detached from {node}. Then remove the attachment's finalizer: "
    "`kubectl edit volumeattachment {name}`. If the disk is still in use there, this can destroy its data."
)
_DELETE_ATTACHMENT = (
    "If no pod waits for the volume: `kubectl delete volumeattachment {name}`. This destroys nothing, since its driver "
    "first makes sure that the disk is detached."
)
_START_ATTACHER = (
    "Check that the controller pod of the driver {driver} runs, and read the log of its csi-attacher. "
    "This destroys nothing."
)
_AWAIT_UNMOUNT = (
    "It is detached once {node} has unmounted it: `kubectl podthaw why node/{node}`. This destroys nothing."
)
_DELETE_DISK = (
    "Delete the disk at the storage's side, after its snapshots and clones; the driver then finishes. "
    "This destroys the volume's data."
)


def _error_of(error: AttachmentError | None) -> str:
    return storage_error_gist(quote(QuoteSource.STATUS, error.message)) if error and error.message else ""


def _step_for_the_backend(error: str) -> str | None:
    known = (DRIVER_SECRET, BACKEND_DENIED, BACKEND_UNREACHABLE)
    return next((one.step for one in known if one.pattern.search(error)), None)


def _names(found: ApiObject) -> dict[str, str]:
    return {"name": found.metadata.name, "namespace": found.metadata.namespace or "default"}


def _snapshots_under_way(claim: ApiObject, bundle: Bundle) -> Iterator[Finding]:
    name = claim.metadata.name
    for snapshot in value_or(bundle.all(VolumeSnapshot, claim.metadata.namespace), []):
        status = snapshot.status
        if snapshot.spec.source.persistent_volume_claim_name != name or (status and status.ready_to_use):
            continue
        summary = f"The VolumeSnapshot {snapshot.metadata.name} is being taken from the claim {name}, which stays until"
        if status is None:
            summary, step = f"{summary} it is ready. No controller has begun on it.", _START_SNAPSHOTTER
        elif error := _error_of(status.error):
            summary, step = f"{summary} it is ready. It fails: {error}", _DELETE_SNAPSHOT
        else:
            summary, step = f"{summary} it is ready.", _AWAIT_SNAPSHOT
        yield Finding(Subject.of_object(snapshot), HoldCause.SNAPSHOT_UNDER_WAY, summary, fill(step, _names(snapshot)))


def _copies_under_way(source: ApiObject, bundle: Bundle) -> Iterator[Finding]:
    name = source.metadata.name
    for claim in value_or(bundle.all(Claim, source.metadata.namespace), []):
        origin = claim.spec.data_source
        if origin and (origin.kind, origin.name) == (source.kind, name) and claim.status.phase == "Pending":
            summary = f"The claim {claim.metadata.name} is being filled from the {source.kind} {name}, which stays until then."
            yield Finding(Subject.of_object(claim), HoldCause.COPY_UNDER_WAY, summary, fill(_AWAIT_COPY, _names(claim)))


def _attachments(volume: ApiObject, bundle: Bundle) -> Iterator[Finding]:
    for attachment in value_or(bundle.all(VolumeAttachment), []):
        spec = attachment.spec
        if spec.source is None or spec.source.persistent_volume_name != volume.metadata.name:
            continue
        summary = f"The volume {volume.metadata.name} is still attached to {spec.node_name}"
        node_is_gone = bundle.get(Node, spec.node_name) is None
        if node_is_gone:
            summary += ", which no longer exists"
        if error := _error_of(attachment.status.detach_error):
            summary += f", and its driver fails to detach it: {error}"
            step = _step_for_the_backend(error) or _DETACH_BY_HAND
        elif attachment.terminating:
            summary += f", and its driver {spec.attacher} has not answered the request to detach it."
            step = _START_ATTACHER
        elif not attachment.status.attached and (error := _error_of(attachment.status.attach_error)):
            summary = (
                f"The volume {volume.metadata.name} is held by an attachment to {spec.node_name} that failed: {error}"
            )
            step = _DELETE_ATTACHMENT
        else:
            summary += ", and Kubernetes has not asked to detach it yet."
            step = _DETACH_BY_HAND if node_is_gone else _AWAIT_UNMOUNT
        values = {"name": attachment.metadata.name, "node": spec.node_name, "driver": spec.attacher}
        yield Finding(Subject.of_object(attachment), HoldCause.NOT_DETACHED, summary, fill(step, values))


def _failed_deletion(volume: ApiObject, bundle: Bundle) -> Iterator[Finding]:
    for event in bundle.events_with(volume, "VolumeFailedDelete")[:1]:
        said = quote_event(event)
        if "is still attached to node" in said.text and (attached := list(_attachments(volume, bundle))):
            yield from attached
            return
        summary = f"The volume {volume.metadata.name} stays until its disk is deleted, which fails: {storage_error_gist(said)}"
        step = _step_for_the_backend(said.text) or _DELETE_DISK
        yield Finding(Subject.of_object(volume), StorageCause.RECLAIM_FAILED, summary, step, quotes=[said])


# By how a finalizer's name begins.
_HOLDERS: dict[str, Callable[[ApiObject, Bundle], Iterator[Finding]]] = {
    "snapshot.storage.kubernetes.io/pvc-as-source-protection": _snapshots_under_way,
    "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection": _copies_under_way,
    "provisioner.storage.kubernetes.io/cloning-protection": _copies_under_way,
    "external-attacher/": _attachments,
    "external-provisioner.volume.kubernetes.io/finalizer": _failed_deletion,
    "kubernetes.io/pv-controller": _failed_deletion,
}


def behind_the_finalizers(found: ApiObject, resource: str, bundle: Bundle, but: str | None = None) -> list[Finding]:
    """As `held_by_finalizers`, but the objects that a finalizer waits for come in its place."""
    searches = [
        search for start, search in _HOLDERS.items() for name in found.metadata.finalizers if name.startswith(start)
    ]
    holders = {finding.subject: finding for search in searches for finding in search(found, bundle)}
    return list(holders.values()) or held_by_finalizers(found, resource, but)
