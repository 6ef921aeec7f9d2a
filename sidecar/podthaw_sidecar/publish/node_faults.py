"""Keeps, for each pod's PodUsage, the faults of the node that this pod causes or suffers from."""

from collections.abc import Callable, Mapping

from podthaw.api.node_health import NodeFinding, PartInFault
from podthaw.explain.node_health.roles import faults_to_publish
from podthaw.kube.pods import Pod


def _essence(faults: list[PartInFault]) -> list[tuple[object, ...]]:
    """Without the figures in a culprit's detail, which wait for the pod's next write."""
    return [(fault.type, fault.reason, fault.role, fault.warning) for fault in faults]


class NodeFaults:
    def __init__(self) -> None:
        self.of_pod: dict[str, list[PartInFault]] = {}  # by the pod's UID

    def update(
        self, findings: list[NodeFinding], pods: Mapping[str, Pod], is_in_trouble: Callable[[str], bool]
    ) -> list[str]:
        """Returns the UIDs of the pods whose faults have changed. On a well node it looks at no pod."""
        before, self.of_pod = self.of_pod, {}
        named = {culprit.pod.uid for finding in findings for culprit in finding.culprits if culprit.pod}
        named |= {victim.uid for finding in findings for victim in finding.victims}
        reaches_all = any(finding.whole_node and not finding.warning for finding in findings)
        for pod in pods.values() if named or reaches_all else ():
            uid = pod.metadata.uid
            suffers = reaches_all and is_in_trouble(uid)
            if (suffers or uid in named) and (faults := faults_to_publish(findings, pod, suffers)):
                self.of_pod[uid] = faults
        return [
            uid
            for uid in before.keys() | self.of_pod.keys()
            if _essence(before.get(uid, [])) != _essence(self.of_pod.get(uid, []))
        ]
