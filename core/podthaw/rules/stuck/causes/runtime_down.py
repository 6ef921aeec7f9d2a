"""RuntimeDown: the container runtime is gone, stopped or silent, so no pod on the node can be stopped."""

import re

from podthaw.api.findings import Quote, Reply
from podthaw.api.pods import Pod
from podthaw.api.stuck import Neighbour, Stage
from podthaw.rules.stuck.case import Case, Finding, name_process
from podthaw.rules.stuck.offers import RELEASE, RESTART_COST, resume
from podthaw.rules.stuck.quoting import gist
from podthaw.rules.stuck.reports import runtime_conditions, stop_failures
from podthaw.rules.stuck.restarts import restart_the_runtime
from podthaw.rules.waits import RUNTIMES

_THEN = "The kubelet then stops the pod by itself, so do not kill it or force it."
STEPS = {
    "RuntimeStopped": f"Resume it: {RELEASE}. This destroys nothing. {_THEN}",
    "RuntimeDown": f"Restart it: {RELEASE}. {RESTART_COST} {_THEN}",
    "RuntimeDownByHand": "Do not kill the pod or force it, since the kubelet stops it once the runtime is back.",
}
_UNREACHABLE = re.compile(r"code = Unavailable desc = .*(?:containerd|crio|cri-dockerd|dockershim)\.sock")


def _processes(case: Case) -> list[Neighbour]:
    return [daemon for daemon in case.evidence.daemons if daemon.command in RUNTIMES] if case.evidence else []


def runtime_name(case: Case, pod: Pod) -> str | None:
    if case.evidence and case.evidence.runtime:
        return case.evidence.runtime.name
    schemes = (status.container_id.partition("://")[0] for status in pod.statuses if status.container_id)
    return next((scheme for scheme in schemes if scheme in ("containerd", "cri-o", "docker")), None)


def _seen_on_the_node(case: Case) -> str | None:
    runtime, processes = case.evidence.runtime if case.evidence else None, _processes(case)
    if runtime is None or runtime.problem is None:
        return None
    if runtime.reply == Reply.GONE or (runtime.reply == Reply.REFUSED and not processes):
        return f"is not running: {runtime.problem}"
    if runtime.reply == Reply.ANSWERED:
        return f"calls itself not ready: {runtime.problem}"
    blocked = ", and waits in the kernel" if any(process.state == "D" for process in processes) else ""
    return f"does not work{blocked}: {runtime.problem}"


def _reported(case: Case) -> list[Quote]:
    """An error from before the runtime last answered is over. A node's condition also covers calls that we do not make."""
    answers = case.evidence is not None and case.evidence.runtime is not None
    errors = [] if answers else [said for said in stop_failures(case) if _UNREACHABLE.search(said.text)]
    return runtime_conditions(case) + errors


def runtime_down(case: Case) -> Finding | None:
    pod = case.pod
    if pod is None or pod.mirror or pod.kubelet_is_done or not pod.spec.node_name:
        return None
    name, reported, processes = runtime_name(case, pod), _reported(case), _processes(case)
    restart = restart_the_runtime(case, name)
    runtime = case.evidence.runtime if case.evidence else None
    who = f"The container runtime{f', {name},' if name else ''}"
    kubelet = "" if case.kubelet_away or not case.node_troubles else " The kubelet is up."
    stopped = [process for process in processes if process.state in ("T", "t")]
    if stopped and (runtime.reply != Reply.ANSWERED if runtime else stopped == processes):
        summary = f"The container runtime, {name_process(stopped[0])}, is stopped by a signal, so the kubelet can stop no pod."
        blocker, offers = name or stopped[0].command or "", [resume(stopped[0]), *restart.offers]
        return Finding(blocker, summary, Stage.STOP, "RuntimeStopped", quotes=reported, offers=offers)
    if seen := _seen_on_the_node(case):
        summary = f"{who} {seen}. Until it is back, the kubelet can stop no pod."
        slow = runtime is not None and runtime.reply == Reply.SILENT and all(p.state != "D" for p in processes)
    elif reported and not case.stopped_shim:  # one stopped shim is enough to make PLEG unhealthy
        summary, slow = f"{who} is at fault, says the kubelet: {gist(reported[0])}.{kubelet}", True
    else:
        return None
    return Finding(
        name or "runtime",
        summary,
        Stage.STOP,
        "RuntimeDown" if restart.offers else "RuntimeDownByHand",
        restart.values,
        quotes=reported,
        may_be_slowness=slow,
        offers=restart.offers,
        further_step=None if restart.offers else ("Instead,", restart.step),
    )
