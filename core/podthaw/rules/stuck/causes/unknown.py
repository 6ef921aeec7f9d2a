"""What is said when no rule fits."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_processes, past_twice_the_grace
from podthaw.rules.text import count

STEPS = {
    "Orphaned": (
        "Make sure that the kubelet on {node} runs: it kills what it finds orphaned. "
        "This destroys the processes' unsaved state."
    ),
    "Unknown": "Read the kubelet's log on {node}: `journalctl -u kubelet | grep {uid}`. This destroys nothing.",
}


def unknown(case: Case, orphaned: bool) -> Finding:
    evidence, pod = case.evidence, case.pod
    running = name_processes(case.live_tasks or case.tasks)
    if orphaned:
        return Finding(
            running, f"The pod's object is gone, but {running or 'a task'} still runs.", Stage.STOP, "Orphaned"
        )
    if pod and pod.mirror:
        summary = (
            "This is the mirror of a static pod: deleting it stops nothing, and the kubelet has not replaced it yet."
        )
    elif case.overdue_seconds is not None and case.overdue_seconds < 0:
        summary = f"The pod is still in its grace period, which has {-case.overdue_seconds:.0f} s to go."
    elif evidence is None:
        summary = "Finalizers, the node's state and the kubelet's events explain nothing, and there is no fresh evidence from the node."
    elif pod and case.live_tasks and not past_twice_the_grace(case, pod):
        summary = (
            f"Nothing blocks {running}; the kubelet may still be counting the grace period of {pod.grace_seconds} s."
        )
    else:
        gap = f", but {evidence.gaps[0]}" if evidence.gaps else ""
        summary = f"The freezer, {count(len(case.tasks), 'task')}, mounts, finalizers and events explain nothing{gap}."
    return Finding("", summary, Stage.STOP if case.tasks else Stage.OBJECT, "Unknown")
