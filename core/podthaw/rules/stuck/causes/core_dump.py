"""CoreDump: the kernel is writing a task's core dump."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_processes
from podthaw.rules.stuck.offers import on_the_node
from podthaw.rules.text import count

STEPS = {
    "CoreDump": (
        f"Wait for the dump, or: {on_the_node('kill -9 {pid}')}, and stop any helper named in `kernel.core_pattern`. "
        "This destroys the core dump."
    ),
    "CoreDumpHangs": (
        "Another kill is no use. Repair the helper or the disk that `kernel.core_pattern` names on {node}, "
        "which destroys nothing."
    ),
}


def core_dump(case: Case) -> Finding | None:
    dumping = [task for task in case.tasks if task.core_dumping]
    if not dumping:
        return None
    summary = (
        f"The kernel is still writing a core dump of {name_processes(dumping)}, with {count(len(dumping), 'thread')}."
    )
    if waiting := next((task for task in dumping if task.outlived_kill and task.steady and task.wchan), None):
        summary += f" SIGKILL has not ended it, since it waits in {waiting.wchan}."
        return Finding(name_processes(dumping), summary, Stage.STOP, "CoreDumpHangs")
    return Finding(name_processes(dumping), summary, Stage.STOP, "CoreDump", {"pid": str(dumping[0].pid)})
