"""Unreaped: only zombies are left, and their parent does not collect them."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_process, name_processes

STEPS = {
    "Unreaped": (
        "On {node}: `kill -CONT {pid}` resumes a stopped parent and destroys nothing. "
        "If it is not stopped, killing it hands the zombies to init."
    ),
}


def unreaped(case: Case) -> Finding | None:
    zombies = [task for task in case.tasks if task.state == "Z" and task.steady and task.outside_parent]
    parent = zombies[0].outside_parent if zombies else None
    if parent is None or case.live_tasks:
        return None
    stopped = ", which is stopped," if parent.state in ("T", "t") else ""
    summary = f"Only zombies are left, and their parent {name_process(parent)}{stopped} does not reap {name_processes(zombies)}."
    return Finding(name_process(parent), summary, Stage.STOP, "Unreaped", {"pid": str(parent.pid)})
