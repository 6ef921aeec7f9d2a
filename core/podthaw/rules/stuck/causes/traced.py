"""Traced: a debugger holds a task."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_process, name_processes

STEPS = {
    "Traced": "On {node}: `kill -9 {pid}`. This destroys the tracer and its debugging session.",
}


def traced(case: Case) -> Finding | None:
    held = [task for task in case.tasks if task.steady and (task.state == "t" or (task.state == "Z" and task.tracer))]
    if not held:
        return None
    tracer = next((task.tracer for task in held if task.tracer), None)
    name = name_process(tracer) if tracer else "outside this PID namespace"
    summary = f"The tracer {name} does not release {name_processes(held)}."
    return Finding(name, summary, Stage.STOP, "Traced", {"pid": str(tracer.pid)} if tracer else {})
