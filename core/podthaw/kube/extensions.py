"""Kinds that not every cluster serves, or that define others: CRDs, VolumeSnapshots and ResourceClaims."""

from typing import ClassVar

from msgspec import field

from podthaw.api.kinds import CRD, Kind
from podthaw.api.record import Record
from podthaw.kube.objects import ApiObject
from podthaw.kube.storage import AttachmentError


class CrdNames(Record):
    kind: str = ""


class CrdSpec(Record):
    group: str = ""
    names: CrdNames = field(default_factory=CrdNames)


class Crd(ApiObject):
    KIND: ClassVar[Kind] = CRD

    spec: CrdSpec = field(default_factory=CrdSpec)


class SnapshotSource(Record):
    persistent_volume_claim_name: str | None = None


class VolumeSnapshotSpec(Record):
    source: SnapshotSource = field(default_factory=SnapshotSource)


class VolumeSnapshotStatus(Record):
    ready_to_use: bool | None = None
    error: AttachmentError | None = None  # of the same form


class VolumeSnapshot(ApiObject):
    KIND: ClassVar[Kind] = Kind("snapshot.storage.k8s.io/v1", "VolumeSnapshot")

    spec: VolumeSnapshotSpec = field(default_factory=VolumeSnapshotSpec)
    status: VolumeSnapshotStatus | None = None


class AllocatedDevice(Record):
    driver: str = ""


class AllocatedDevices(Record):
    results: list[AllocatedDevice] = []


class Allocation(Record):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)


class DeviceClaimStatus(Record):
    allocation: Allocation = field(default_factory=Allocation)


class DeviceClaim(ApiObject):
    """A ResourceClaim, through which a pod gets devices from a DRA driver."""

    KIND: ClassVar[Kind] = Kind("resource.k8s.io/v1", "ResourceClaim")
    # What Kubernetes 1.32 and 1.33 serve.
    BETA_KIND: ClassVar[Kind] = Kind("resource.k8s.io/v1beta1", "ResourceClaim")

    status: DeviceClaimStatus = field(default_factory=DeviceClaimStatus)

    @property
    def drivers(self) -> list[str]:
        return [device.driver for device in self.status.allocation.devices.results]
