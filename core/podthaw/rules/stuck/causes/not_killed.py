"""NotKilled: the SIGKILL that is long due has not arrived."""

from podthaw.api.pods import Pod
from podthaw.api.stuck import Stage, TaskEvidence
from podthaw.rules.stuck.case import Case, Finding, kubelet_at_work, name_process, name_processes, past_twice_the_grace
from podthaw.rules.stuck.offers import RELEASE, resume
from podthaw.rules.stuck.progress import has_started
from podthaw.rules.stuck.reports import only_timeouts, reported, stop_failures

STEPS = {
    "StoppedShim": f"Resume the shim: {RELEASE}. This destroys nothing; the kubelet then stops the pod.",
    "NotKilled": f"Kill the pod's tasks: {RELEASE}. This destroys their unsaved state.",
}


def _native_sidecar(pod: Pod, tasks: list[TaskEvidence]) -> str | None:
    """The one that all of those tasks belong to."""
    names = {task.container for task in tasks}
    return next((c.name for c in pod.spec.init_containers if c.restart_policy == "Always" and names == {c.name}), None)


def not_killed(case: Case) -> Finding | None:
    pod, tasks = kubelet_at_work(case), case.live_tasks
    if pod is None or not past_twice_the_grace(case, pod) or any(task.kill_pending for task in tasks):
        return None
    killable = [task for task in tasks if task.kill_pending is False and not case.held_by_freezer(task)]
    if not killable:
        return None
    who, errors = name_processes(killable), stop_failures(case)
    if shim := case.stopped_shim:
        summary = f"The shim {name_process(shim)} is {'blocked' if shim.state == 'D' else 'stopped'}, so no SIGKILL has reached {who}."
        if shim.state != "D":
            return Finding(name_process(shim), summary, Stage.STOP, "StoppedShim", offers=[resume(shim)])
        return Finding(name_process(shim), summary, Stage.STOP, "NotKilled")
    ending = f"; {reported(errors[0])}" if errors else "."
    summary = f"No SIGKILL has reached {who}, long past the deadline{ending}"
    if sidecar := _native_sidecar(pod, killable):
        early = (
            ", since the pod was deleted before its other containers had started" if has_started(pod) is False else ""
        )
        summary = f"The native sidecar {sidecar} was never stopped{early}. {summary}"
    return Finding(who, summary, Stage.STOP, "NotKilled", quotes=errors[:1], may_be_slowness=only_timeouts(errors))
