"""Traced: a debugger holds a task."""

from msgspec.structs import replace

from podthaw.api.findings import Tracer
from podthaw.api.stuck import Action, Neighbour, Stage, TaskEvidence
from podthaw.rules.stuck.case import Case, Finding, Offer, name_process, name_processes
from podthaw.rules.stuck.offers import RELEASE, kill_outsider

STEPS = {
    "Traced": f"Kill the tracer: {RELEASE}. This destroys it and its debugging session.",
    "TracerOutOfReach": (
        "podthaw kills no tracer that it cannot see, or that is part of {node} itself. Have whoever started it end it, "
        "which destroys its debugging session."
    ),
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


def _kill(case: Case, tracer: Neighbour) -> list[Offer]:
    known = next((t for t in case.evidence.tracers if t.tid == tracer.pid), None) if case.evidence else None
    offers = kill_outsider(case, Action.KILL_TRACER, known or Tracer(tracer.pid, tracer.pid, tracer.command or ""))
    return offers if known else [replace(offer, affects=None) for offer in offers if tracer.command]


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
    offers = _kill(case, tracer) if tracer else []
    return Finding(name, summary, Stage.STOP, "Traced" if offers else "TracerOutOfReach", offers=offers)
