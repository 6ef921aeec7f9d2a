"""One visit from end to end: a node's name goes in, and its recording comes out."""

from typing import TYPE_CHECKING

from podthaw.api.kinds import NODE, POD
from podthaw.bundle.model import Get
from podthaw.bundle.recording import Recording
from podthaw.kube.client import if_allowed
from podthaw.kube.nodes import Node, node_by_name
from podthaw.kube.pods import Pod, pod_of
from podthaw_cli.scope import Scope
from podthaw_cli.visit.collector import VisitRequest, collector_call, recording_of
from podthaw_cli.visit.pod import run_on_node

if TYPE_CHECKING:
    from podthaw_cli.backends.cluster import Cluster


def _pods_on(cluster: "Cluster", node: str, namespace: str | None) -> list[Pod] | None:
    """None if the user may not list them."""
    documents = cluster.client.items(POD, namespace, fieldSelector=f"spec.nodeName={node}")
    return if_allowed(lambda: list(map(pod_of, documents)))


def visit_node(cluster: "Cluster", scope: Scope, node: str, samples: int, interval: float) -> Recording:
    """The node's samples and checks, with its Node and its pods. Raises UnusableInput."""
    with cluster.explaining():
        before = _pods_on(cluster, node, None)
        lists_every_pod = before is not None
        namespace = None if lists_every_pod else cluster.namespace
        if before is None:
            before = _pods_on(cluster, node, namespace) or []
        call = collector_call(VisitRequest(samples=samples, interval=interval, pods=before))
        recording = recording_of(run_on_node(cluster, scope, node, call), node)
        # A pod that came or went meanwhile can be in the samples, and must not pass for an orphan.
        pods = {pod.cgroup_uid: pod for pod in (*before, *(_pods_on(cluster, node, namespace) or ()))}
        found = cluster.objects().read(Get(NODE, node))
    recording.pods = list(pods.values())
    recording.lists_every_pod = lists_every_pod
    recording.nodes = [found if isinstance(found, Node) else node_by_name(node)]
    return recording
