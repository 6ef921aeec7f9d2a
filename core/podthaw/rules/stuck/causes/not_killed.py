"""NotKilled: the SIGKILL that is long due has not arrived."""

from podthaw.api.stuck import Stage
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, name_process, name_processes, past_twice_the_grace
from podthaw.rules.text import clip

STEPS = {
    "StoppedShim": "On {node}: `kill -CONT {pid}`. This destroys nothing; the kubelet then kills the pod's tasks.",
    "NotKilled": (
        "On {node}: `kill -9 {pid}`, or set `remediation.killUnkilled`. This destroys the process's unsaved state."
    ),
}


def not_killed(case: Case) -> Finding | None:
    pod, tasks = kubelet_at_work(case), case.live_tasks
    if pod is None or not past_twice_the_grace(case, pod) or any(task.kill_pending for task in tasks):
        return None
    killable = [task for task in tasks if task.kill_pending is False and not case.held_by_freezer(task)]
    if not killable or case.evidence is None:
        return None
    who = name_processes(killable)
    if shim := next((shim for shim in case.evidence.shims if shim.state in ("T", "t", "D")), None):
        summary = f"The shim {name_process(shim)} is {'blocked' if shim.state == 'D' else 'stopped'}, so no SIGKILL has reached {who}."
        return Finding(name_process(shim), summary, Stage.STOP, "StoppedShim", {"pid": str(shim.pid)})
    event = case.event("FailedKillPod", "")
    reported = f"; the kubelet reports: {clip(event.message, 200)}" if event else ""
    summary = f"No SIGKILL has reached {who}, long past the deadline{reported}."
    return Finding(who, summary, Stage.STOP, "NotKilled", {"pid": str(killable[0].pid)})
