"""Rules that blame the container runtime: RuntimeDown and RuntimeStuck."""

import re

from podthaw.api.evidence import Quote, RuntimeReply
from podthaw.api.stuck import Action, Cause, Neighbour, Stage
from podthaw.bundle.case import Case, kubelet_not_done, name_process
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.clues import busy_rootfs
from podthaw.explain.terminating.known_errors import STOP_ERRORS
from podthaw.explain.terminating.reports import (
    NETWORK_ERROR,
    only_timeouts,
    runtime_conditions,
    stop_failures,
    unmount_failures,
)
from podthaw.explain.terminating.steps import (
    BLOCKED_DAEMON,
    RELEASE_COMMAND,
    RESTART_COST,
    STOPPED_SHIM,
    NextStep,
    stuck_because,
)
from podthaw.explain.terminating.suggestions import restart_the_runtime, resume_process
from podthaw.kube.pods import Pod, bare_id
from podthaw.node.waits import RUNTIMES
from podthaw.quotes import gist
from podthaw.remedy.model import PodTarget, Remedy
from podthaw.text import capitalised, short_id

# RuntimeDown

_KUBELET_THEN_STOPS_IT = "The kubelet then stops the pod by itself, so do not kill it or force it."
_RUNTIME_STOPPED = NextStep(
    "RuntimeStopped", f"Resume it: {RELEASE_COMMAND}. This destroys nothing. {_KUBELET_THEN_STOPS_IT}"
)
_RUNTIME_DOWN = NextStep("RuntimeDown", f"Restart it: {RELEASE_COMMAND}. {RESTART_COST} {_KUBELET_THEN_STOPS_IT}")
_RUNTIME_DOWN_BY_HAND = NextStep(
    "RuntimeDownByHand", "Do not kill the pod or force it, since the kubelet stops it once the runtime is back."
)
# code = Unavailable desc = connection error: … dial unix /run/containerd/containerd.sock: connect: connection refused
_UNREACHABLE = re.compile(r"code = Unavailable desc = .*(?:containerd|crio|cri-dockerd|dockershim)\.sock")


def _runtime_processes(case: Case) -> list[Neighbour]:
    return [daemon for daemon in case.evidence.daemons if daemon.command in RUNTIMES] if case.evidence else []


def _runtime_name(case: Case, pod: Pod) -> str | None:
    if case.evidence and case.evidence.runtime:
        return case.evidence.runtime.name
    schemes = (status.container_id.partition("://")[0] for status in pod.statuses if status.container_id)
    return next((scheme for scheme in schemes if scheme in ("containerd", "cri-o", "docker")), None)


def _problem_seen_on_the_node(case: Case) -> str | None:
    runtime = case.evidence.runtime if case.evidence else None
    processes = _runtime_processes(case)
    if runtime is None or runtime.problem is None:
        return None
    if runtime.reply == RuntimeReply.GONE or (runtime.reply == RuntimeReply.REFUSED and not processes):
        return f"is not running: {runtime.problem}"
    if runtime.reply == RuntimeReply.ANSWERED:
        return f"calls itself not ready: {runtime.problem}"
    blocked = ", and waits in the kernel" if any(process.state == "D" for process in processes) else ""
    return f"does not work{blocked}: {runtime.problem}"


def _reports_of_an_outage(case: Case) -> list[Quote]:
    """What the kubelet says of a runtime that is down.

    If the sidecar has asked the runtime itself, the kubelet's earlier connection errors are out of date. A node's condition
    still counts, since it also covers calls that the sidecar does not make.
    """
    was_asked = case.evidence is not None and case.evidence.runtime is not None
    errors = [] if was_asked else [said for said in stop_failures(case) if _UNREACHABLE.search(said.text)]
    return runtime_conditions(case) + errors


def runtime_down(case: Case) -> Finding | None:
    """The container runtime is gone, stopped or silent, so no pod on the node can be stopped."""
    pod = case.pod
    if pod is None or pod.mirror or pod.kubelet_is_done or not pod.spec.node_name:
        return None
    name = _runtime_name(case, pod)
    reported = _reports_of_an_outage(case)
    processes = _runtime_processes(case)
    restart = restart_the_runtime(case, name)
    runtime = case.evidence.runtime if case.evidence else None
    who = f"The container runtime, {name}," if name else "The container runtime"
    kubelet = "" if case.kubelet_away or not case.node_troubles else " The kubelet is up."
    stopped = [process for process in processes if process.state in ("T", "t")]
    if stopped and (runtime.reply != RuntimeReply.ANSWERED if runtime else stopped == processes):
        summary = f"The container runtime, {name_process(stopped[0])}, is stopped by a signal, so the kubelet can stop no pod."
        blocker = name or stopped[0].command or ""
        suggested = [resume_process(stopped[0]), *restart.suggested]
        return stuck_because(
            case,
            Cause.RUNTIME_DOWN,
            blocker,
            summary,
            Stage.STOP,
            _RUNTIME_STOPPED,
            quotes=reported,
            suggested=suggested,
        )
    if seen := _problem_seen_on_the_node(case):
        summary = f"{who} {seen}. Until it is back, the kubelet can stop no pod."
        slow = runtime is not None and runtime.reply == RuntimeReply.SILENT and all(p.state != "D" for p in processes)
    elif reported and not case.stopped_shim:  # one stopped shim is enough to make PLEG unhealthy
        summary = f"{who} is at fault, says the kubelet: {gist(reported[0])}.{kubelet}"
        slow = True
    else:
        return None
    if processes and all(process.state == "D" for process in processes):
        return stuck_because(
            case, Cause.RUNTIME_DOWN, name or "runtime", summary, Stage.STOP, BLOCKED_DAEMON, quotes=reported
        )
    return stuck_because(
        case,
        Cause.RUNTIME_DOWN,
        name or "runtime",
        summary,
        Stage.STOP,
        _RUNTIME_DOWN if restart.suggested else _RUNTIME_DOWN_BY_HAND,
        values=restart.values,
        quotes=reported,
        may_be_slowness=slow,
        suggested=restart.suggested,
        further_step=None if restart.suggested else ("Instead,", restart.step),
    )


# RuntimeStuck

_RUNTIME_STUCK = NextStep(
    "RuntimeStuck",
    f"Remove the pod from the runtime: {RELEASE_COMMAND}. This destroys its containers' records and writable layers.",
)
_SANDBOX_STUCK = NextStep(
    "SandboxStuck",
    f"Remove the sandbox: {RELEASE_COMMAND}. This destroys its record and its containers' writable layers.",
)
_STOP_TIMES_OUT = NextStep(
    "StopTimesOut",
    "Find out why the node's sidecar has not answered: `kubectl podthaw status`. Its evidence tells whether the "
    "runtime or a process is at fault. This destroys nothing.",
)
_NO_EVIDENCE = "There is no fresh evidence from the node, and a process that cannot die would look the same."


def _running_container(case: Case, pod: Pod) -> tuple[str, str] | None:
    """The name and ID of a container that counts as running. The runtime's answer is newer than the pod's status."""
    runtime = case.evidence.runtime if case.evidence else None
    if runtime and runtime.reply == RuntimeReply.ANSWERED:
        return next(((c.name or c.id, c.id) for c in runtime.containers if c.state in ("Running", "Unknown")), None)
    return next(((s.name, short_id(bare_id(s.container_id or ""))) for s in pod.running_containers), None)


def _sandbox_is_up(case: Case) -> bool:
    runtime = case.evidence.runtime if case.evidence else None
    return bool(case.tasks) or (runtime is not None and any(sandbox.state == "Ready" for sandbox in runtime.sandboxes))


def runtime_stuck(case: Case) -> Finding | None:
    """The runtime answers, but does not finish stopping a container or the sandbox."""
    pod = kubelet_not_done(case)
    errors = [said for said in stop_failures(case) if not NETWORK_ERROR.search(said.text)]
    if pod is None or not (case.no_task_left if case.evidence else errors):
        return None
    if unmount_failures(case) or busy_rootfs(case):
        return None
    reported = f": {gist(errors[0])}" if errors else "."
    if running := _running_container(case, pod):
        name, container_id = running
        blocker, step = name, _RUNTIME_STUCK
        container = f"container {name} ({container_id})" if container_id else f"container {name}"
        if case.evidence:
            summary = f"The processes of {container} have ended, yet the runtime still reports it as running{reported}"
        else:
            summary = f"The runtime does not stop {container}{reported}"
    elif errors or _sandbox_is_up(case):
        blocker, step = "sandbox", _SANDBOX_STUCK
        summary = f"The pod's containers have ended, but the runtime does not finish stopping its sandbox{reported}"
    else:
        return None
    restart = restart_the_runtime(case, _runtime_name(case, pod))
    suggested = [Remedy(Action.REMOVE_SANDBOX, PodTarget(pod.metadata.uid)), *restart.suggested]
    if shim := case.stopped_shim:
        if shim.state == "D":
            summary = f"The shim {name_process(shim)} is blocked. {summary}"
            step, suggested = BLOCKED_DAEMON, []
        else:
            summary = f"The shim {name_process(shim)} is stopped. {summary}"
            step, suggested = STOPPED_SHIM, [resume_process(shim)]
    elif meaning := next(filter(None, (STOP_ERRORS.find(said.text) for said in errors)), None):
        # Removing the sandbox begins with the call that fails.
        summary = f"{capitalised(meaning.clause)}. {summary}"
        step, suggested = meaning.step, []
        if meaning.restart_helps:
            step, suggested = _RUNTIME_DOWN if restart.suggested else restart.step, restart.suggested
    slow = only_timeouts(errors) and shim is None
    if slow and case.evidence is None:
        summary = f"{summary.rstrip('.')}. {_NO_EVIDENCE}"
        step = _STOP_TIMES_OUT
    return stuck_because(
        case,
        Cause.RUNTIME_STUCK,
        blocker,
        summary,
        Stage.STOP,
        step,
        values=restart.values,
        quotes=errors[:1],
        may_be_slowness=slow,
        suggested=suggested,
        superseded_by=(Cause.NEVER_STARTED,),
        further_step=("If that fails,", restart.step) if step in (_RUNTIME_STUCK, _SANDBOX_STUCK) else None,
    )
