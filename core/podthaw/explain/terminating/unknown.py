"""The finding for a pod that no rule explains: what was seen, and where to look next."""

from podthaw.api.stuck import Cause, Stage
from podthaw.bundle.case import Case, name_processes, past_twice_the_grace
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.reports import as_reported, failures, unrecognised_failures
from podthaw.explain.terminating.steps import RELEASE_COMMAND, NextStep, stuck_because
from podthaw.node.waits import awaits_its_namespace
from podthaw.remedy.commands import KUBELET_LOG
from podthaw.text import count

_KILL_ORPHANS = NextStep(
    "KillOrphans",
    f"A kubelet that runs kills them once their grace period is over. To kill them now: {RELEASE_COMMAND}. "
    "This destroys the processes' unsaved state.",
)
_ORPHANED = NextStep(
    "Orphaned",
    "Make sure that the kubelet on {node} runs: it kills what it finds orphaned. "
    "This destroys the processes' unsaved state.",
)
_UNKNOWN = NextStep(
    "Unknown",
    f"Read `kubectl describe pod {{pod}} -n {{namespace}}`, and then the kubelet's log: {KUBELET_LOG}. "
    "This destroys nothing.",
)
_SUSPECT_ADMISSION = NextStep(
    "SuspectAdmission",
    "Ask whether admission refuses the delete: `kubectl delete pod {pod} -n {namespace} --force --dry-run=server`. "
    f"If not, read the kubelet's log: {KUBELET_LOG}. This destroys nothing.",
)
_UNSCHEDULED = NextStep(
    "Unscheduled",
    "Delete it once more: `kubectl delete pod {pod} -n {namespace} --force`. This destroys only the object.",
)


def _only_the_delete_is_left(case: Case) -> bool:
    nothing_is_left = case.shows_nothing_left if case.evidence else case.nothing_runs
    return nothing_is_left and case.facts.dry_run is None


def _summary_and_step(case: Case) -> tuple[str, NextStep]:
    evidence, pod = case.evidence, case.pod
    if pod and pod.mirror:
        return (
            "This is the mirror of a static pod: deleting it stops nothing, and the kubelet has not replaced it yet.",
            _UNKNOWN,
        )
    if pod and not pod.spec.node_name:
        return "The pod was never scheduled and has no finalizer, yet its object is still there.", _UNSCHEDULED
    if case.overdue_seconds is not None and case.overdue_seconds < 0:
        return f"The pod is still in its grace period, which has {-case.overdue_seconds:.0f} s to go.", _UNKNOWN
    if errors := failures(case):
        return f"No cause was found, but {as_reported(errors[0])}", _UNKNOWN
    if unrecognised := unrecognised_failures(case):
        return f"No cause was found, but {as_reported(unrecognised[-1])}", _UNKNOWN
    if pod and _only_the_delete_is_left(case):
        seen = "Nothing of the pod is left on the node" if evidence else "The pod's containers have ended"
        unseen = "" if evidence else " There is no fresh evidence from the node, so a volume could be stuck as well."
        suspect = "Suspect an admission webhook or policy that refuses the kubelet's last delete"
        return f"{seen}, yet its object stays. {suspect}; that has not been asked.{unseen}", _SUSPECT_ADMISSION
    if evidence is None:
        return (
            "No cause was found in the finalizers, the node's state or the kubelet's events, and there is no fresh evidence from the node.",
            _UNKNOWN,
        )
    if exiting := [task for task in case.tasks if awaits_its_namespace(task.wchan, task.stack) and not case.live_tasks]:
        return (
            f"{name_processes(exiting)} is exiting, and waits for a process of its PID namespace that was not found.",
            _UNKNOWN,
        )
    if pod and case.live_tasks and not past_twice_the_grace(case, pod):
        running = name_processes(case.live_tasks)
        return (
            f"Nothing blocks {running}; the kubelet may still be counting the grace period of {pod.grace_seconds} s.",
            _UNKNOWN,
        )
    gap = f", but {evidence.gaps[0]}" if evidence.gaps else ""
    return (
        f"The pod is still stuck, and no cause was found in the freezer, {count(len(case.tasks), 'task')}, mounts, finalizers or events{gap}.",
        _UNKNOWN,
    )


def unknown(case: Case) -> Finding:
    """No rule fits, or the pod's processes have outlived its object with nothing to block them."""
    if case.orphaned:
        running = name_processes(case.live_tasks or case.tasks)
        summary = f"The pod's object is gone, but {running or 'a task'} still runs."
        return stuck_because(
            case, Cause.UNKNOWN, running, summary, Stage.STOP, _KILL_ORPHANS, step_without_remedy=_ORPHANED
        )
    summary, step = _summary_and_step(case)
    still_runs = case.tasks or (case.evidence is None and case.pod and case.pod.running_containers)
    return stuck_because(case, Cause.UNKNOWN, "", summary, Stage.STOP if still_runs else Stage.OBJECT, step)
