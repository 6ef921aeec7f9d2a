"""Decodes an object of any kind into its record."""

import msgspec
from msgspec.structs import replace

from podthaw.api.record import Json
from podthaw.kube import extensions, nodes, policies, services, storage, workloads
from podthaw.kube.objects import ApiObject

RECORDS: dict[str, type[ApiObject]] = {
    record.KIND.name: record
    for module in (extensions, nodes, policies, services, storage, workloads)
    for record in vars(module).values()
    if isinstance(record, type) and issubclass(record, ApiObject) and record is not ApiObject
}


def record_type(kind: str, api_version: str | None) -> type[ApiObject] | None:
    """None for a kind that has no record. Other groups have Nodes and Services too."""
    record = RECORDS.get(kind)
    if record and api_version and api_version.rpartition("/")[0] != record.KIND.api_version.rpartition("/")[0]:
        return None
    return record


def object_of(document: Json, kind: str) -> ApiObject:
    """Of a kind that has no record, only the metadata is read. Text passes for a number, as YAML needs."""
    record = record_type(kind, str(document.get("apiVersion") or "")) or ApiObject
    return msgspec.convert(document | {"kind": kind}, record, strict=False)


# The kinds that a recording keeps whole, since they tell what holds a pod, a claim or a namespace.
_KEPT_WHOLE = (
    extensions.DeviceClaim,
    extensions.VolumeSnapshot,
    policies.Namespace,
    services.ApiService,
    storage.Claim,
    storage.CsiNode,
    storage.PersistentVolume,
    storage.VolumeAttachment,
)


def bears_on_deletion(found: ApiObject) -> bool:
    return isinstance(found, (*_KEPT_WHOLE, workloads.StatefulSet)) or bool(found.metadata.finalizers)


def bare_object(found: ApiObject) -> ApiObject:
    """For a recording, which people pass on: with no labels, annotations or pod template."""
    metadata = replace(found.metadata, labels={}, annotations={})
    if isinstance(found, workloads.StatefulSet):
        spec = workloads.StatefulSetSpec(replicas=found.spec.replicas, ordinals=found.spec.ordinals)
        return workloads.StatefulSet(metadata, found.api_version, found.kind, spec)
    if isinstance(found, _KEPT_WHOLE):
        return replace(found, metadata=metadata)
    return ApiObject(metadata, found.api_version, found.kind)
