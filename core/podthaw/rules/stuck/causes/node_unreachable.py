"""NodeUnreachable: no kubelet answers for the pod."""

from podthaw.api.stuck import Neighbour, Stage
from podthaw.rules.stuck.case import Case, Finding, NodeState, name_process
from podthaw.rules.stuck.causes.runtime_down import runtime_down
from podthaw.rules.stuck.offers import RELEASE, RESTART_COST, resume
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import node_quotes
from podthaw.rules.stuck.restarts import restart_the_kubelet
from podthaw.rules.waits import KUBELETS

STEPS = {
    "NodeUnreachable": (
        "Bring the kubelet on {node} back. Only if the machine is off: "
        "`kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`. "
        "This destroys every pod on it and detaches their volumes."
    ),
    "KubeletDown": (f"Unless it was stopped on purpose, bring the kubelet back: {RELEASE}. {RESTART_COST}"),
    "KubeletDownOnPurpose": "If the kubelet was stopped on purpose, leave it, which destroys nothing.",
    "NodeNotReady": (
        "Mend what the condition names; `kubectl describe node {node}` shows it with the node's events. "
        "This destroys nothing."
    ),
    "NodeGone": (
        "Make sure that the machine is off, then: `kubectl delete pod {pod} -n {namespace} --force`. "
        "This destroys the only record of processes that may still run."
    ),
}


def _kubelets_process(daemons: list[Neighbour]) -> str:
    kubelet = next((daemon for daemon in daemons if daemon.command in KUBELETS), None)
    if kubelet is None:
        return "has no kubelet process"
    return f"{name_process(kubelet)} is {'stopped by a signal' if kubelet.state in ('T', 't') else 'there but silent'}"


def node_unreachable(case: Case) -> Finding | None:
    if case.pod is None or not case.node_down or not (node := case.pod.spec.node_name):
        return None
    said = [said for said in node_quotes(case) if said.text.startswith("Ready=")]
    if not case.kubelet_away:
        if runtime_down(case) or not said:
            return None
        summary = f"The kubelet on {node} is up, but calls its node not Ready: {gist(said[0])}"
        return Finding(node, summary, Stage.NOTICE, "NodeNotReady", quotes=said, may_be_slowness=True)
    state = "no longer exists" if case.node is NodeState.GONE else "is not Ready"
    summary = f"The node {node} {state}, so no kubelet stops the pod or confirms that it has stopped."
    if case.evidence and case.evidence.daemons and case.node is not NodeState.GONE:
        daemons = case.evidence.daemons
        summary += f" The machine is up, and {_kubelets_process(daemons)}."
        restart = restart_the_kubelet(case)
        offers = [resume(d) for d in daemons if d.command in KUBELETS and d.state == "T"][:1] + restart.offers
        if offers:
            return Finding(node, summary, Stage.NOTICE, "KubeletDown", offers=offers)
        further = "Otherwise", restart.step
        return Finding(node, summary, Stage.NOTICE, "KubeletDownOnPurpose", restart.values, further_step=further)
    return Finding(node, summary, Stage.NOTICE, "NodeGone" if case.node is NodeState.GONE else "NodeUnreachable")
