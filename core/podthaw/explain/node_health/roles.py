"""A pod's part in its node's findings, in the forms that its namespace's team may read."""

from collections.abc import Iterable

from msgspec.structs import replace

from podthaw.api import node_health
from podthaw.api.ending import Eviction
from podthaw.api.node_health import Culprit, FaultRole, NodeFinding, PartInFault, PodName
from podthaw.api.record import parse_time
from podthaw.kube.pods import Pod
from podthaw.text import as_text

# By the resource in the kubelet's message, or by the node's condition: the findings that tell who took it.
_DISK = (node_health.DISK_FILLING, node_health.INODES_FILLING)
_SHORTAGES = {
    **dict.fromkeys(("memory", "MemoryPressure"), (node_health.LOW_MEMORY,)),
    **dict.fromkeys(("pids", "PIDPressure"), (node_health.NEAR_PID_LIMIT,)),
    **dict.fromkeys(("inodes", "nodefsInodes"), (node_health.INODES_FILLING,)),
    **dict.fromkeys(("ephemeral-storage", "nodefs", "imagefs"), (node_health.DISK_FILLING,)),
    "DiskPressure": _DISK,
}
_FOUND_LATE_SECONDS = 60  # the kubelet can be quicker than the check
_EVICTS_ON_SECONDS = 120  # it evicts by figures that are up to a minute old, and a pod takes a while to end
_REFUSES_SECONDS = 360  # its pressure condition stays for five minutes


def _is_that_pod(name: PodName | None, pod: Pod) -> bool:
    if name is None:
        return False
    if name.uid:
        return name.uid in (pod.metadata.uid, pod.cgroup_uid)
    return (name.namespace, name.name) == (pod.metadata.namespace, pod.metadata.name)


def is_victim(finding: NodeFinding, pod: Pod) -> bool:
    return any(_is_that_pod(victim, pod) for victim in finding.victims)


def fault_of(finding: NodeFinding, pod: Pod) -> PartInFault | None:
    """None if the finding does not reach the pod."""
    if finding.type == node_health.REBOOTED:  # the record of each container's ending tells that
        return None
    own = [culprit for culprit in finding.culprits if _is_that_pod(culprit.pod, pod)]
    if own and own[0] is finding.culprits[0]:
        role = FaultRole.CULPRIT
    elif is_victim(finding, pod):
        role, own = FaultRole.VICTIM, []
    elif own:
        role = FaultRole.CONTRIBUTOR
    elif finding.whole_node:
        role = FaultRole.BYSTANDER
    else:
        return None
    detail = own[0].detail if own else None
    return PartInFault(finding.type, finding.reason, role, detail, finding.since, finding.likely, finding.warning)


def faults_to_publish(findings: Iterable[NodeFinding], pod: Pod, is_in_trouble: bool) -> list[PartInFault]:
    """A pod that is well is not told of a fault of the whole node, which would cost a write for every pod."""
    faults = filter(None, (fault_of(finding, pod) for finding in findings))
    return [fault for fault in faults if fault.role != FaultRole.BYSTANDER or (is_in_trouble and not fault.warning)]


def culprit_in_words(culprit: Culprit) -> str:
    """Such as "the pod shop/api-1 (4Gi in the emptyDir cache)". Empty if it names nobody."""
    if pod := culprit.pod:
        who = f"the pod {pod.full_name}"
    else:
        who = culprit.unit or (f"the process {culprit.command}" if culprit.command else "")
    return as_text(f"{who} ({culprit.detail})" if who and culprit.detail else who or culprit.detail or "")


def shortage_at(findings: Iterable[NodeFinding], resource: str | None, at: float) -> NodeFinding | None:
    """The finding that explains why the kubelet evicted or refused a pod at that time."""
    lag = _REFUSES_SECONDS if resource and resource.endswith("Pressure") else _EVICTS_ON_SECONDS
    fitting = [
        finding
        for finding in findings
        if finding.type in _SHORTAGES.get(resource or "", ())
        and (finding.since is None or parse_time(finding.since) - _FOUND_LATE_SECONDS <= at)
        and (finding.ended_at is None or at <= parse_time(finding.ended_at) + lag)
    ]
    return min(
        fitting, key=lambda finding: (not finding.whole_node, finding.warning, not finding.culprits), default=None
    )


def with_heaviest_user(eviction: Eviction, findings: Iterable[NodeFinding], pod: Pod, at: float) -> Eviction:
    """For the record of an ending, which is in the evicted pod's namespace."""
    finding = shortage_at(findings, eviction.resource, at) if eviction.limit_bytes is None else None
    if finding is None or not finding.culprits:
        return eviction
    culprit = finding.culprits[0]
    is_itself = _is_that_pod(culprit.pod, pod)
    if is_itself:
        who = "this pod itself" + (f" ({as_text(culprit.detail)})" if culprit.detail else "")
    elif culprit.pod is None:
        who = "something on the node that is in no pod"
    elif culprit.pod.namespace == pod.metadata.namespace:
        who = culprit_in_words(culprit)
    else:
        who = "a pod of another namespace" if culprit.pod.namespace else "another pod"
    if finding.likely:
        who = f"probably {who}"
    return replace(eviction, heaviest_user=who, is_heaviest_user=is_itself)
