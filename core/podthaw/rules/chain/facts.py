"""What the API's other objects say of one stuck pod: what waits for it, and which plugins it depends on."""

import hashlib

from podthaw.api.findings import Blocked
from podthaw.api.kinds import ATTACHMENT, CLAIM, CSI_NODE, NAMESPACES, STATEFUL_SET, VOLUME
from podthaw.api.objects import ApiFacts, CsiDriver, CsiVolume, Ordinals
from podthaw.api.pods import Pod
from podthaw.api.stuck import ClaimFate, DeletedClaim
from podthaw.rules.chain.objects import Objects, noting

_MOST_CLAIMS = 8
_SHARED = {"ReadWriteMany", "ReadOnlyMany"}


def _attachment_name(volume: CsiVolume, node: str) -> str:
    """As Kubernetes derives it, which saves listing them all."""
    return f"csi-{hashlib.sha256(f'{volume.volume_handle}{volume.driver}{node}'.encode()).hexdigest()}"


def _follow_claim(pod: Pod, name: str, objects: Objects, facts: ApiFacts) -> None:
    """A claim that cannot be read stays listed."""
    namespace, node = pod.metadata.namespace, pod.spec.node_name or ""
    facts.blocks.append(
        blocked := Blocked(CLAIM.name, name, namespace, "cannot be deleted, and may not move to another node")
    )
    claim = objects.get(CLAIM, name, namespace)
    if claim and claim.terminating:
        blocked.reason = "is being deleted, and stays until the pod is gone"
    elif claim is None or _SHARED & set(claim.spec.access_modes) or pod.kubelet_is_done:
        facts.blocks.remove(blocked)
    else:
        blocked.reason = "cannot be used on another node"
    volume = objects.get(VOLUME, claim.spec.volume_name) if claim and claim.spec.volume_name else None
    if volume and volume.spec.nfs:
        facts.servers[volume.metadata.name] = volume.spec.nfs.server
    if volume and volume.spec.csi:
        facts.drivers.append(CsiDriver(volume.metadata.name, volume.spec.csi.driver))
        if not pod.kubelet_is_done and (attached := objects.get(ATTACHMENT, _attachment_name(volume.spec.csi, node))):
            reason = f"keeps the volume {volume.metadata.name} attached to {node}"
            facts.blocks.append(Blocked(ATTACHMENT.name, attached.metadata.name, None, reason))


def _follow_deletion(pod: Pod, name: str, objects: Objects, found: list[DeletedClaim]) -> None:
    """Lists the claim if it goes with the pod. It stays listed as Unread if it cannot be read."""
    deleted = DeletedClaim(name, ClaimFate.UNREAD)
    found.append(deleted)
    claim = objects.get(CLAIM, name, pod.metadata.namespace)
    if claim and claim.terminating:
        deleted.reason = ClaimFate.TERMINATING
    elif claim and any(owner.uid == pod.metadata.uid for owner in claim.metadata.owner_references):
        deleted.reason = ClaimFate.OWNED_BY_POD  # an ephemeral volume, or a StatefulSet's with whenScaled: Delete
    else:
        found.remove(deleted)
        return
    deleted.volume = claim.spec.volume_name
    if deleted.volume and (volume := objects.get(VOLUME, deleted.volume)):
        deleted.reclaim_policy = volume.spec.persistent_volume_reclaim_policy


def deleted_claims_of(pod: Pod, objects: Objects, unasked: list[str]) -> list[DeletedClaim]:
    """The claims that go when the pod does. What could not be read is added to `unasked`."""
    found: list[DeletedClaim] = []
    for name in pod.claims:
        with noting(unasked):
            _follow_deletion(pod, name, objects, found)
    return found


def _follow_owner(pod: Pod, objects: Objects, facts: ApiFacts) -> None:
    kind, _, name = (pod.workload or "").partition("/")
    if kind != STATEFUL_SET.name:
        return
    blocked = Blocked(kind, name, pod.metadata.namespace, f"cannot create the replacement of {pod.metadata.name}")
    facts.blocks.append(blocked)
    owner, ordinal = objects.get(STATEFUL_SET, name, pod.metadata.namespace), pod.metadata.name.rpartition("-")[2]
    if owner is None:
        facts.blocks.remove(blocked)
    elif owner.terminating:
        blocked.reason = "is being deleted, and waits for its pods"
    elif ordinal.isdecimal() and owner.spec.replicas is not None:
        wanted = int(ordinal) < (owner.spec.ordinals or Ordinals()).start + owner.spec.replicas
        blocked.reason = blocked.reason if wanted else "cannot finish scaling down"


def _follow_namespace(pod: Pod, objects: Objects, facts: ApiFacts) -> None:
    namespace = objects.get(NAMESPACES, pod.metadata.namespace or "default")
    if namespace and namespace.terminating:
        facts.blocks.append(
            Blocked(NAMESPACES.name, namespace.metadata.name, None, "is being deleted, and stays until the pod is gone")
        )


def _mounts(pod: Pod, part: str) -> bool:
    return any(part in f"{volume.host_path.path}/" for volume in pod.spec.volumes if volume.host_path)


def _find_registered(node: str, objects: Objects, facts: ApiFacts) -> None:
    if csi_node := objects.get(CSI_NODE, node):
        for driver in facts.drivers:
            driver.registered = any(known.name == driver.name for known in csi_node.spec.drivers or ())


def _find_plugins(node: str, objects: Objects, facts: ApiFacts) -> None:
    plugins = [pod for pod in objects.plugins_on(node) if pod.deadline is None]
    facts.network_pods = [pod.full_name for pod in plugins if _mounts(pod, "/cni/net.d/")][:8]
    for driver in facts.drivers:
        driver.pod = next((pod.full_name for pod in plugins if _mounts(pod, f"/plugins/{driver.name}/")), None)


def read_facts(pod: Pod, objects: Objects, stopping_fails: bool = False) -> ApiFacts:
    """Each part that cannot be read costs only itself. The node's pods are listed only where a plugin can be at fault."""
    facts, node = ApiFacts(), pod.spec.node_name
    for name in pod.claims[:_MOST_CLAIMS] if node else ():
        with noting(facts.unasked):
            _follow_claim(pod, name, objects, facts)
    facts.deleted_claims = deleted_claims_of(pod, objects, facts.unasked)
    for follow in (_follow_owner, _follow_namespace):
        with noting(facts.unasked):
            follow(pod, objects, facts)
    facts.drivers += [CsiDriver(volume.name, volume.csi.driver) for volume in pod.spec.volumes if volume.csi]
    facts.servers |= {volume.name: volume.nfs.server for volume in pod.spec.volumes if volume.nfs}
    if node is None or pod.kubelet_is_done:
        return facts
    if facts.drivers:
        with noting(facts.unasked):
            _find_registered(node, objects, facts)
    if facts.drivers or stopping_fails:
        with noting(facts.unasked):
            _find_plugins(node, objects, facts)
    return facts
