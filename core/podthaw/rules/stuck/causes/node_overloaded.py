"""NodeOverloaded: nothing blocks the pod, but its node is too starved to be quick."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_not_done

STEPS = {
    "NodeOverloaded": (
        "Wait, or take load off the node: `kubectl podthaw top -A --node {node}` shows the heaviest pods, and "
        "`kubectl cordon {node}` keeps new ones away. This destroys nothing."
    ),
}


def node_overloaded(case: Case) -> Finding | None:
    if kubelet_not_done(case) is None or case.evidence is None or case.evidence.overload is None:
        return None
    stage = Stage.STOP if case.tasks else Stage.VOLUMES if case.held_mounts else Stage.OBJECT
    summary = f"The pod's teardown is slow, and the node is short of {case.evidence.overload}."
    if case.evidence.complete and case.evidence.logs_read:
        summary += " Nothing else was found to block it."
    else:
        summary += " Not everything could be read there, so something else may block it too."
    return Finding(case.evidence.overload.partition(":")[0], summary, stage, "NodeOverloaded")
