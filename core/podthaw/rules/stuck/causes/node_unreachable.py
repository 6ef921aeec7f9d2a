"""NodeUnreachable: no kubelet answers for the pod."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, NodeState

STEPS = {
    "NodeUnreachable": (
        "Bring the kubelet on {node} back. Only if the machine is off: "
        "`kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`. "
        "This destroys every pod on it and detaches their volumes."
    ),
    "NodeGone": (
        "Make sure that the machine is off, then: `kubectl delete pod {pod} -n {namespace} --force`. "
        "This destroys the only record of processes that may still run."
    ),
}


def node_unreachable(case: Case) -> Finding | None:
    if case.pod is None or not case.node_down or not (node := case.pod.spec.node_name):
        return None
    state = "no longer exists" if case.node is NodeState.GONE else "is not Ready"
    summary = f"The node {node} {state}, so no kubelet stops the pod or confirms that it has stopped."
    return Finding(node, summary, Stage.NOTICE, "NodeGone" if case.node is NodeState.GONE else "NodeUnreachable")
