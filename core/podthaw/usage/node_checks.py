"""What the readers and the analyzers of a node's checks are given.

A check has two halves. Its reader, in `node`, returns a record of facts that names pods by UID. Its analyzer, in
`explain.node_health`, turns that record into findings. A capture stores the record, so a replay runs the same analyzer.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from podthaw.api.node_health import Culprit, PodName
from podthaw.api.record import NAMESPACE, format_time
from podthaw.api.stuck import NodeServices
from podthaw.kube.pods import Pod
from podthaw.usage.frame import PodFrame
from podthaw.usage.node import NodeLoad


class KubeletLease(NamedTuple):
    renewed_at: float  # by the node's wall clock
    seconds: int  # for which a renewal holds


class NodeScene(NamedTuple):
    """What is known of the node apart from any one check."""

    name: str
    at: float  # seconds since boot, as are all times in a check's record
    boot_time: float  # by the API server's clock
    pods: Mapping[str, Pod] = MappingProxyType({})  # by the UID in the cgroup's name
    frame_of: Callable[[str], PodFrame | None] = lambda uid: None
    load: NodeLoad = NodeLoad()
    services: NodeServices | None = None
    raised: frozenset[str] = frozenset()  # the conditions that hold now, which clear at a lower threshold
    clock_skew: int | None = None  # the API server's clock less the node's. None if the API server was not asked
    joined_at: float | None = None  # the Node's creationTimestamp
    starved: bool = False  # the sidecar gets too little CPU, so dear reads should wait
    kubelet_lease: Callable[[], KubeletLease | None] = lambda: None  # asks the API server. None if that fails
    last_known: Callable[[str], Pod | None] = lambda uid: None  # figures still show a pod that has just gone
    home: str = NAMESPACE  # where podthaw's own pods run

    def pod_name(self, uid: str) -> PodName:
        pod = self.pods.get(uid) or self.last_known(uid)
        return PodName(pod.metadata.name, pod.metadata.namespace, pod.metadata.uid) if pod else PodName(uid, uid=uid)

    def culprit(self, uid: str | None, unit: str | None, pid: int | None, command: str | None, detail: str) -> Culprit:
        return Culprit(self.pod_name(uid) if uid else None, unit, pid, command, detail)

    def memory_request(self, uid: str | None) -> float:
        pod = self.pods.get(uid or "")
        return (pod and pod.request("memory")) or 0

    def date(self, since_boot: float) -> str:
        return format_time(self.boot_time + since_boot)
