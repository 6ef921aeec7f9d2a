"""Starved: a killed task lacks the CPU or the memory to exit."""

from podthaw.api.stuck import Action, Stage
from podthaw.rules.stuck.case import Case, Finding, Offer, name_processes
from podthaw.rules.stuck.offers import RELEASE
from podthaw.rules.waits import starved_of_memory, wait_of

STEPS = {
    "StarvedOfCpu": f"Lift the quota, so that it can exit: {RELEASE}. This destroys nothing.",
    "StarvedOfMemory": f"Lift the limit, so that it can exit: {RELEASE}. This destroys nothing.",
}
_BY_HAND = {  # by step, and whether the node has cgroup v2
    ("StarvedOfCpu", True): {"top": "/sys/fs/cgroup", "files": "cpu.max", "none": "max"},
    ("StarvedOfCpu", False): {"top": "/sys/fs/cgroup/cpu", "files": "cpu.cfs_quota_us", "none": "-1"},
    ("StarvedOfMemory", True): {"top": "/sys/fs/cgroup", "files": "memory.max memory.high", "none": "max"},
    ("StarvedOfMemory", False): {"top": "/sys/fs/cgroup/memory", "files": "memory.limit_in_bytes", "none": "-1"},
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
    cgroup, by_hand = dying[0].cgroup, _BY_HAND[step, evidence.cgroup_version == "v2"]
    offers = [Offer(Action.LIFT_LIMITS, cgroup, {"cgroup": cgroup, **by_hand})] if cgroup else []
    return Finding(cgroup or limit, summary, Stage.STOP, step, offers=offers)
