"""Traced: a debugger holds a task."""

from podthaw.api.stuck import Stage, TaskEvidence
from podthaw.rules.stuck.case import Case, Finding, name_process, name_processes

STEPS = {
    "Traced": "On {node}: `kill -9 {pid}`. This destroys the tracer and its debugging session.",
    "TracerCycle": (
        "Another kill is no use, since each can only exit once the other lets it. Drain and reboot {node}, "
        "which destroys the work of every pod on it."
    ),
}


def _trace_each_other(held: list[TaskEvidence]) -> list[TaskEvidence]:
    """The killed tasks whose tracers, followed far enough, are all held as they are."""
    circle = [task for task in held if task.kill_pending and task.tracer]
    while len(rest := [t for t in circle if t.tracer and any(t.tracer.pid in (o.pid, o.tid) for o in circle)]) < len(
        circle
    ):
        circle = rest
    return circle


def traced(case: Case) -> Finding | None:
    held = [task for task in case.tasks if task.steady and (task.state == "t" or (task.state == "Z" and task.tracer))]
    if not held:
        return None
    if circle := _trace_each_other(held):
        who = name_processes(circle)
        summary = f"{who} trace each other. All were killed, and each waits for its tracer to let it exit."
        return Finding(who, summary, Stage.STOP, "TracerCycle")
    tracer = next((task.tracer for task in held if task.tracer), None)
    name = name_process(tracer) if tracer else "outside this PID namespace"
    summary = f"The tracer {name} does not release {name_processes(held)}."
    return Finding(name, summary, Stage.STOP, "Traced", {"pid": str(tracer.pid)} if tracer else {})
