"""StuckInKernel: a killed task lives on, in no wait that podthaw knows."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_processes
from podthaw.rules.stuck.causes.blocked_io import known_wait
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import kernel_quotes
from podthaw.rules.text import listing

STEPS = {
    "StuckInKernel": (
        "Another kill is no use. Give a large process a few minutes to free its memory. If it stays, drain and "
        "reboot {node}, which destroys the work of every pod on it."
    ),
}


def stuck_in_kernel(case: Case) -> Finding | None:
    killed = [task for task in case.live_tasks if task.outlived_kill and task.state in "RS" and not task.core_dumping]
    tasks = [task for task in killed if not case.held_by_freezer(task) and not known_wait(case, task)]
    if not tasks:
        return None
    task, said = tasks[0], kernel_quotes(case)[:1]
    where = task.wchan or next(iter(task.stack), None)
    doing = "is still running in the kernel" if task.state == "R" else "still sleeps in the kernel"
    place = f", in {where}" if where else ", where a task on a CPU shows no stack" if task.state == "R" else ""
    module = f" (module {listing(task.modules, 2)})" if task.modules else ""
    logged = f" The kernel logged: {gist(said[0])}" if said else ""
    who = name_processes(tasks)
    summary = f"{who} was killed, and {doing}{place}{module}.{logged}"
    return Finding(
        who, summary, Stage.STOP, "StuckInKernel", quotes=said, may_be_slowness=task.state == "R" and not said
    )
