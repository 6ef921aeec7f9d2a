"""Rules that blame the kubelet or its node: KubeletStuck, NodeUnreachable and NodeOverloaded."""

from podthaw.api.stuck import Cause, Neighbour, Stage
from podthaw.bundle.case import Case, kubelet_not_done, name_process
from podthaw.bundle.model import NodeState
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import (
    LOST_VOL_DATA,
    filled_mount_point,
    lost_vol_data,
    refusal_of_the_delete,
    unconfirmed_volumes,
)
from podthaw.explain.terminating.known_errors import LAST_STEP_ERRORS
from podthaw.explain.terminating.reports import (
    last_step_failures,
    node_quotes,
    stop_failures,
    unmount_failures,
)
from podthaw.explain.terminating.steps import (
    BLOCKED_DAEMON,
    KUBELET_READMITS,
    RELEASE_COMMAND,
    RESTART_COST,
    NextStep,
    on_the_node,
    stuck_because,
)
from podthaw.explain.terminating.suggestions import restart_the_kubelet, resume_process
from podthaw.node.waits import KUBELETS
from podthaw.quotes import gist
from podthaw.text import listing

# KubeletStuck

_CLEAR = 'umount "$0/mount"; rm -f "$0/vol_data.json"; rmdir "$0/mount" "$0"'
_CLEAR_FOLDER = on_the_node(f"sh -c '{_CLEAR}' {{folder}}")
_CLEAR_AND_RESTART = on_the_node(f"""sh -c '{_CLEAR}; systemctl restart "$1"' {{folder}} {{unit}}""")
_NO_DATA = "This destroys no data, since it refuses a busy mount and a folder with data, but the driver is not told."
_KUBELET_STUCK = NextStep(
    "KubeletStuck", f"Restart the kubelet, which makes it clean up afresh: {RELEASE_COMMAND}. {RESTART_COST}"
)
_VOLUME_FOLDER = NextStep(
    "VolumeFolder",
    f"Clear the volume's folder and restart the kubelet: {_CLEAR_AND_RESTART}. {_NO_DATA} {KUBELET_READMITS}",
)
_VOLUME_FOLDER_ONLY = NextStep("VolumeFolderOnly", f"Clear the volume's folder: {_CLEAR_FOLDER}. {_NO_DATA}")


def kubelet_stuck(case: Case) -> Finding | None:
    """Nothing of the pod is left but the clean-up, which the kubelet cannot finish."""
    pod = kubelet_not_done(case)
    if pod is None or not case.nothing_runs:
        return None
    restart = restart_the_kubelet(case)
    if (said := lost_vol_data(case)) and (match := LOST_VOL_DATA.search(said.text)):
        summary = f"The kubelet has lost the vol_data.json of a volume, and cannot unmount it without: {gist(said)}"
        values = {"folder": match[1], **restart.values}
        return stuck_because(
            case,
            Cause.KUBELET_STUCK,
            match[1],
            summary,
            Stage.VOLUMES,
            _VOLUME_FOLDER if restart.suggested else _VOLUME_FOLDER_ONLY,
            values=values,
            quotes=[said],
            further_step=None if restart.suggested else ("Then", restart.step),
        )
    if (
        case.held_mounts
        or case.hung_unmount
        or refusal_of_the_delete(case)
        or stop_failures(case)
        or unmount_failures(case)
        or filled_mount_point(case)
    ):
        return None
    quotes = last_step_failures(case)[:1]
    cgroups = case.evidence.leftover_cgroups if case.evidence else []
    dry_run = case.facts.dry_run
    delete_would_pass = dry_run is not None and not dry_run.refusal and not dry_run.removes_finalizers
    if not quotes and (pod.metadata.finalizers or not pod.finished):
        return None
    if not quotes and not case.shows_nothing_left:
        return None
    logged = f": {gist(quotes[0])}" if quotes else "."
    if quotes and (meaning := LAST_STEP_ERRORS.find(quotes[0].text)):
        summary = f"Nothing of the pod runs, but {meaning.clause}{logged}"
        return stuck_because(case, Cause.KUBELET_STUCK, "kubelet", summary, Stage.OBJECT, meaning.step, quotes=quotes)
    if cgroups and (not quotes or "cgroup" in quotes[0].text):
        blocker = cgroups[0]
        summary = (
            f"Nothing of the pod is left but its empty cgroup {cgroups[0]}, which the kubelet does not remove{logged}"
        )
    elif quotes:
        blocker = "kubelet"
        summary = f"Nothing of the pod runs, but the kubelet cannot finish cleaning up{logged}"
    elif delete_would_pass:
        blocker = "kubelet"
        summary = "Nothing of the pod is left, and the API server would accept its last delete, but the kubelet has not sent it."
    else:
        return None
    if volumes := unconfirmed_volumes(case):
        summary += f" It may be waiting for the unmount of {listing(volumes)}, which can hang out of sight in a driver."
    return stuck_because(
        case,
        Cause.KUBELET_STUCK,
        blocker,
        summary,
        Stage.OBJECT,
        _KUBELET_STUCK if restart.suggested else restart.step,
        values=restart.values,
        quotes=quotes,
        may_be_slowness=not quotes,
        suggested=restart.suggested,
    )


# NodeUnreachable

_NODE_UNREACHABLE = NextStep(
    "NodeUnreachable",
    "Bring the kubelet on {node} back. Only if the machine is off: "
    "`kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`. "
    "This destroys every pod on it and detaches their volumes.",
)
_KUBELET_DOWN = NextStep(
    "KubeletDown", f"Unless it was stopped on purpose, bring the kubelet back: {RELEASE_COMMAND}. {RESTART_COST}"
)
_KUBELET_STOPPED = NextStep(
    "KubeletStopped", f"Unless it was stopped on purpose, resume the kubelet: {RELEASE_COMMAND}. This destroys nothing."
)
_KUBELET_DOWN_ON_PURPOSE = NextStep(
    "KubeletDownOnPurpose", "If the kubelet was stopped on purpose, leave it, which destroys nothing."
)
_NODE_NOT_READY = NextStep(
    "NodeNotReady",
    "`kubectl podthaw why node/{node}` says what the condition means, and what to do. This destroys nothing.",
)
_KUBELET_BEYOND_RESTART = NextStep(
    "KubeletBeyondRestart",
    "`kubectl podthaw why node/{node}` says what is wrong with the kubelet, and what to do. This destroys nothing.",
)
_NODE_GONE = NextStep(
    "NodeGone",
    "Make sure that the machine is off, then: `kubectl delete pod {pod} -n {namespace} --force`. "
    "This destroys the only record of processes that may still run.",
)


def _describe_kubelet_process(daemons: list[Neighbour]) -> str:
    kubelet = next((daemon for daemon in daemons if daemon.command in KUBELETS), None)
    if kubelet is None:
        return "has no kubelet process"
    states = {"T": "stopped by a signal", "t": "stopped by a signal", "D": "blocked in the kernel"}
    return f"{name_process(kubelet)} is {states.get(kubelet.state or '', 'there but silent')}"


def node_unreachable(case: Case) -> Finding | None:
    """No kubelet answers for the pod."""
    if case.pod is None or not (case.node_down or case.kubelet_away) or not (node := case.pod.spec.node_name):
        return None
    not_ready = [said for said in node_quotes(case) if said.text.startswith("Ready=")]
    if not case.kubelet_away:
        if not not_ready:
            return None
        summary = f"The kubelet on {node} is up, but calls its node not Ready: {gist(not_ready[0])}"
        return stuck_because(
            case,
            Cause.NODE_UNREACHABLE,
            node,
            summary,
            Stage.NOTICE,
            _NODE_NOT_READY,
            quotes=not_ready,
            may_be_slowness=True,
            superseded_by=(Cause.RUNTIME_DOWN,),
        )
    state = "no longer exists" if case.node is NodeState.GONE else "is not Ready"
    if not case.node_down:
        state = "counts as Ready although its kubelet does not work"
    summary = f"The node {node} {state}, so no kubelet stops the pod or confirms that it has stopped."
    if case.kubelet_fault and not case.kubelet_fault.has_remedy:  # a restart would not help, as in a loop
        return stuck_because(case, Cause.NODE_UNREACHABLE, node, summary, Stage.NOTICE, _KUBELET_BEYOND_RESTART)
    if case.evidence and case.evidence.daemons and case.node is not NodeState.GONE:
        daemons = case.evidence.daemons
        summary += f" The machine is up, and {_describe_kubelet_process(daemons)}."
        if any(daemon.command in KUBELETS and daemon.state == "D" for daemon in daemons):
            return stuck_because(case, Cause.NODE_UNREACHABLE, node, summary, Stage.NOTICE, BLOCKED_DAEMON)
        restart = restart_the_kubelet(case)
        stopped = [daemon for daemon in daemons if daemon.command in KUBELETS and daemon.state == "T"]
        suggested = [resume_process(daemon) for daemon in stopped[:1]] + restart.suggested
        if suggested:
            step = _KUBELET_STOPPED if stopped else _KUBELET_DOWN
            return stuck_because(case, Cause.NODE_UNREACHABLE, node, summary, Stage.NOTICE, step, suggested=suggested)
        return stuck_because(
            case,
            Cause.NODE_UNREACHABLE,
            node,
            summary,
            Stage.NOTICE,
            _KUBELET_DOWN_ON_PURPOSE,
            values=restart.values,
            further_step=("Otherwise", restart.step),
        )
    return stuck_because(
        case,
        Cause.NODE_UNREACHABLE,
        node,
        summary,
        Stage.NOTICE,
        _NODE_GONE if case.node is NodeState.GONE else _NODE_UNREACHABLE,
    )


# NodeOverloaded

_NODE_OVERLOADED = NextStep(
    "NodeOverloaded",
    "Wait, or take load off the node: `kubectl podthaw top -A --node {node}` shows the heaviest pods, and "
    "`kubectl cordon {node}` keeps new ones away. This destroys nothing.",
)


def node_overloaded(case: Case) -> Finding | None:
    """Nothing blocks the pod, but its node is too short of CPU, memory or disk time to be quick."""
    if kubelet_not_done(case) is None or case.evidence is None or case.evidence.overload is None:
        return None
    if case.tasks:
        stage = Stage.STOP
    elif case.held_mounts:
        stage = Stage.VOLUMES
    else:
        stage = Stage.OBJECT
    summary = f"The pod's teardown is slow, and the node is short of {case.evidence.overload}."
    if case.evidence.complete and case.evidence.logs_read:
        summary += " Nothing else was found to block it."
    else:
        summary += " Not everything could be read there, so something else may block it too."
    return stuck_because(
        case, Cause.NODE_OVERLOADED, case.evidence.overload.partition(":")[0], summary, stage, _NODE_OVERLOADED
    )
