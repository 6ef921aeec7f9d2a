"""Collects what the API's other objects say of one stuck pod: what waits for it, and which plugins it depends on."""

import hashlib
from typing import TypeVar

from podthaw.api.evidence import Blocked
from podthaw.api.kinds import ATTACHMENT, CLAIM, NAMESPACES, STATEFUL_SET, Kind
from podthaw.api.stuck import ClaimFate, DeletedClaim
from podthaw.bundle.model import ApiFacts, Bundle, CsiDriver, Get, ListPlugins, ObjectReader, ObjectT, Query
from podthaw.kube.extensions import DeviceClaim
from podthaw.kube.pods import Pod
from podthaw.kube.policies import Namespace
from podthaw.kube.storage import Claim, CsiNode, CsiVolume, PersistentVolume, VolumeAttachment
from podthaw.kube.workloads import Ordinals, StatefulSet
from podthaw.reading import Reading, Unread, value_or

T = TypeVar("T")

_MAX_CLAIMS = 8
_MAX_NETWORK_PODS = 8
_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
_STAYS = "is being deleted, and stays until the pod is gone"


def is_plugin(pod: Pod) -> bool:
    """Only a DaemonSet's pod counts, since a next step can say to delete it."""
    return (pod.workload or "").startswith("DaemonSet/") and any(
        volume.host_path for volume in pod.spec.telling_volumes
    )


def _mounts_host_folder(pod: Pod, part: str) -> bool:
    return any(part in f"{volume.host_path.path}/" for volume in pod.spec.telling_volumes if volume.host_path)


def is_network_plugin(pod: Pod) -> bool:
    return is_plugin(pod) and _mounts_host_folder(pod, "/cni/net.d/")


def is_csi_plugin(pod: Pod, driver: str) -> bool:
    return _mounts_host_folder(pod, f"/plugins/{driver}/")


def device_claim_names(pod: Pod) -> list[str]:
    """A claim that was made from a template has its name in the pod's status."""
    claims = [*pod.spec.resource_claims, *pod.status.resource_claim_statuses, pod.status.extended_resource_claim_status]
    return list(dict.fromkeys(claim.resource_claim_name for claim in claims if claim and claim.resource_claim_name))


def _why_down(plugin: Pod) -> str | None:
    for status in plugin.status.container_statuses:
        if status.waiting_reason:
            return f"its container {status.name} is in {status.waiting_reason}"
        if status.state.terminated:
            return f"its container {status.name} has ended"
    return None


def _attachment_name(volume: CsiVolume, node: str) -> str:
    """As Kubernetes derives it, which saves listing them all."""
    return f"csi-{hashlib.sha256(f'{volume.volume_handle}{volume.driver}{node}'.encode()).hexdigest()}"


class RelatedObjects:
    """Follows one pod's references. A read that fails costs only what depends on it."""

    def __init__(self, pod: Pod, reader: ObjectReader) -> None:
        self._pod, self._reader = pod, reader
        self._bundle = Bundle()
        self._facts = ApiFacts()

    def _read(self, query: Query[T]) -> Reading[T]:
        return self._bundle.collect(self._reader, query)

    def _get(self, record: type[ObjectT], name: str, namespace: str | None) -> Reading[ObjectT | None]:
        self._read(Get(record.KIND, name, namespace))
        return self._bundle.get(record, name, namespace)

    def _find(self, record: type[ObjectT], name: str | None) -> ObjectT | None:
        """Of a cluster-scoped object that only adds detail, so that an unread one is the same as none."""
        return value_or(self._get(record, name, None), None) if name else None

    def _block(self, kind: Kind, name: str, reason: str) -> None:
        namespace = self._pod.metadata.namespace if kind.namespaced else None
        self._facts.blocks.append(Blocked(kind.name, name, namespace, reason))

    def _follow_claim(self, name: str, node: str) -> None:
        claim = self._get(Claim, name, self._pod.metadata.namespace)
        if isinstance(claim, Unread):
            self._block(CLAIM, name, "cannot be deleted, and may not move to another node")
            return
        if claim is None:
            return
        if claim.terminating:
            self._block(CLAIM, name, _STAYS)
        elif _SHARED_MODES.isdisjoint(claim.spec.access_modes) and not self._pod.kubelet_is_done:
            self._block(CLAIM, name, "cannot be used on another node")
        if volume := self._find(PersistentVolume, claim.spec.volume_name):
            self._follow_volume(volume, node)

    def _follow_volume(self, volume: PersistentVolume, node: str) -> None:
        name, csi = volume.metadata.name, volume.spec.csi
        if volume.spec.nfs:
            self._facts.servers[name] = volume.spec.nfs.server
        if csi is None:
            return
        self._facts.drivers.append(CsiDriver(name, csi.driver))
        if not self._pod.kubelet_is_done and (attachment := self._find(VolumeAttachment, _attachment_name(csi, node))):
            self._block(ATTACHMENT, attachment.metadata.name, f"keeps the volume {name} attached to {node}")

    def _deleted_claim(self, name: str) -> DeletedClaim | None:
        metadata = self._pod.metadata
        claim = self._get(Claim, name, metadata.namespace)
        if isinstance(claim, Unread):
            return DeletedClaim(name, ClaimFate.UNREAD)
        if claim and claim.terminating:
            fate = ClaimFate.TERMINATING
        elif claim and any(owner.uid == metadata.uid for owner in claim.metadata.owner_references):
            fate = ClaimFate.OWNED_BY_POD  # an ephemeral volume, or a StatefulSet's with whenScaled: Delete
        else:
            return None
        volume = self._find(PersistentVolume, claim.spec.volume_name)
        policy = volume.spec.persistent_volume_reclaim_policy if volume else None
        return DeletedClaim(name, fate, claim.spec.volume_name, policy)

    def deleted_claims(self) -> list[DeletedClaim]:
        """The claims that go when the pod does, and those that could not be read."""
        return [claim for name in self._pod.claims if (claim := self._deleted_claim(name))]

    def _follow_stateful_set(self) -> None:
        metadata = self._pod.metadata
        kind, _, name = (self._pod.workload or "").partition("/")
        if kind != STATEFUL_SET.name or (owner := self._get(StatefulSet, name, metadata.namespace)) is None:
            return
        reason = f"cannot create the replacement of {metadata.name}"
        if not isinstance(owner, Unread):
            ordinal, replicas = metadata.name.rpartition("-")[2], owner.spec.replicas
            first = (owner.spec.ordinals or Ordinals()).start
            if owner.terminating:
                reason = "is being deleted, and waits for its pods"
            elif ordinal.isdecimal() and replicas is not None and int(ordinal) >= first + replicas:
                reason = "cannot finish scaling down"
        self._block(STATEFUL_SET, name, reason)

    def _follow_namespace(self) -> None:
        namespace = self._find(Namespace, self._pod.metadata.namespace or "default")
        if namespace and namespace.terminating:
            self._block(NAMESPACES, namespace.metadata.name, _STAYS)

    def _find_registered_drivers(self, node: str) -> None:
        if csi_node := self._find(CsiNode, node):
            for driver in self._facts.drivers:
                driver.registered = any(known.name == driver.name for known in csi_node.spec.drivers or ())

    def _find_device_drivers(self) -> None:
        namespace = self._pod.metadata.namespace
        for name in device_claim_names(self._pod)[:_MAX_CLAIMS]:
            claim = self._read(Get(DeviceClaim.KIND, name, namespace))
            if claim is None:
                claim = self._read(Get(DeviceClaim.BETA_KIND, name, namespace))
            if isinstance(claim, DeviceClaim):
                self._facts.device_drivers |= dict.fromkeys(claim.drivers)

    def _find_plugins(self, node: str) -> None:
        plugins = [pod for pod in value_or(self._read(ListPlugins(node)), []) if pod.deadline is None]
        network_pods = [pod.full_name for pod in plugins if is_network_plugin(pod)]
        self._facts.network_pods = network_pods[:_MAX_NETWORK_PODS]
        for driver in self._facts.drivers:
            serving = (pod.full_name for pod in plugins if is_csi_plugin(pod, driver.name))
            driver.pod = next(serving, None)
        device_drivers = self._facts.device_drivers
        for name in device_drivers:  # a DRA driver keeps its socket where a CSI driver does
            device_drivers[name] = next((pod.full_name for pod in plugins if is_csi_plugin(pod, name)), None)
        named = {*self._facts.network_pods, *device_drivers.values(), *(driver.pod for driver in self._facts.drivers)}
        down = {pod.full_name: _why_down(pod) for pod in plugins if pod.full_name in named}
        self._facts.plugins_down = {name: state for name, state in down.items() if state}

    def facts(self, stopping_fails: bool = False) -> ApiFacts:
        """The node's pods are listed only where a plugin can be at fault."""
        pod, facts, node = self._pod, self._facts, self._pod.spec.node_name
        if node:
            for name in pod.claims[:_MAX_CLAIMS]:
                self._follow_claim(name, node)
        facts.deleted_claims = self.deleted_claims()
        self._follow_stateful_set()
        self._follow_namespace()
        facts.drivers += [
            CsiDriver(volume.name, volume.csi.driver) for volume in pod.spec.telling_volumes if volume.csi
        ]
        facts.servers |= {volume.name: volume.nfs.server for volume in pod.spec.telling_volumes if volume.nfs}
        if node is not None and not pod.kubelet_is_done:
            if facts.drivers:
                self._find_registered_drivers(node)
            if not pod.finished:
                self._find_device_drivers()
            if facts.drivers or facts.device_drivers or stopping_fails:
                self._find_plugins(node)
        facts.unasked = self._bundle.unread
        return facts
