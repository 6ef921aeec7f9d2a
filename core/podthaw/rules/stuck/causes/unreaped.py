"""Unreaped: only zombies are left, and their parent does not collect them."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_process, name_processes

STEPS = {
    "Unreaped": ("On {node}: `kill -CONT {pid}` resumes the stopped parent. This destroys nothing."),
    "UnreapedByLiveParent": (
        "On {node}: `kill -9 {pid}` hands the zombies to init. This destroys the parent, "
        "and if that is a shim, the runtime's hold on the rest of this pod."
    ),
    "UnreapedByInit": "On {node}: `systemctl daemon-reexec` makes init collect them. This destroys nothing.",
}


def unreaped(case: Case) -> Finding | None:
    zombies = [task for task in case.tasks if task.state == "Z" and task.steady and task.outside_parent]
    parent = zombies[0].outside_parent if zombies else None
    if parent is None or case.live_tasks:
        return None
    stopped = ", which is stopped," if parent.state in ("T", "t") else ""
    summary = f"Only zombies are left, and their parent {name_process(parent)}{stopped} does not reap {name_processes(zombies)}."
    step = "Unreaped" if stopped else "UnreapedByInit" if parent.pid == 1 else "UnreapedByLiveParent"
    return Finding(
        name_process(parent), summary, Stage.STOP, step, {"pid": str(parent.pid)}, may_be_slowness=not stopped
    )
