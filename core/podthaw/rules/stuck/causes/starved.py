"""Starved: a killed task lacks the CPU or the memory to exit."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, name_processes
from podthaw.rules.waits import starved_of_memory, wait_of

STEPS = {
    "StarvedOfCpu": (
        "On {node}, lift the quota of {cgroup} and of each cgroup above it, up to the pod's (`cpu.max`, or `cpu.cfs_quota_us` on v1). "
        "This destroys nothing."
    ),
    "StarvedOfMemory": (
        "On {node}, raise the limit of {cgroup} and of each cgroup above it, up to the pod's (`memory.max` and `memory.high`, "
        "or `memory.limit_in_bytes` on v1). This destroys nothing."
    ),
}


def starved(case: Case) -> Finding | None:
    evidence = case.evidence
    dying = [
        t for t in case.live_tasks if t.kill_pending and not case.held_by_freezer(t) and not wait_of(t.wchan, t.stack)
    ]
    if evidence is None or not dying:
        return None
    if evidence.memory_exhausted or any(starved_of_memory(task.wchan, task.stack) for task in dying):
        limit, step = "memory limit", "StarvedOfMemory"
    elif evidence.throttled and any(task.state == "R" for task in dying):
        limit, step = "CPU quota", "StarvedOfCpu"
    else:
        return None
    summary = (
        f"SIGKILL is pending, but a {limit} at or above {dying[0].cgroup} keeps {name_processes(dying)} from exiting."
    )
    return Finding(dying[0].cgroup or limit, summary, Stage.STOP, step, {"cgroup": dying[0].cgroup or ""})
