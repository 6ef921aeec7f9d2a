"""KubeletUnhealthy and RuntimeUnhealthy: what is wrong with the daemon, how it came about, and how to bring it back.

Where one daemon's trouble follows from the other's, only the cause is a finding. A kubelet exits while it cannot reach
the runtime, and the runtime of k3s, RKE2 or k0s goes down with the service that holds the kubelet.
"""

import re
import shlex
from collections.abc import Iterator

from podthaw.api.evidence import Quote
from podthaw.api.node_health import KUBELET_UNHEALTHY, RUNTIME_UNHEALTHY, Culprit, NodeFinding, PodName
from podthaw.api.stuck import Action, RemedyRecord
from podthaw.bundle.case import Case
from podthaw.explain.repairs import SickDaemon, daemon_remedies
from podthaw.explain.terminating.steps import RESTART_COST
from podthaw.explain.terminating.suggestions import restart_a_daemon
from podthaw.node.services import Manager
from podthaw.node.waits import wait_of
from podthaw.quotes import gist
from podthaw.reading import Unread
from podthaw.remedy.commands import fill, in_the_admin_container
from podthaw.text import as_text, count
from podthaw.usage.daemons import Daemon, DaemonFacts, DaemonLog, KernelWait, Trouble, UnitState
from podthaw.usage.node_checks import NodeScene

_ENDED = (Trouble.DEAD, Trouble.RESTARTING)
_CATCH_UP_SECONDS = 120  # for a kubelet that was failing on the runtime to run again
#   failed to run Kubelet: validate service connection: validate CRI v1 runtime API for endpoint "unix:///run/…
_ABOUT_THE_RUNTIME = re.compile(r"(?i)\bCRI\b|(?:containerd|crio|cri-dockerd)\.sock|(?:container|remote) runtime")
# failed to run Kubelet: validate service connection: validate CRI v1 runtime API for endpoint "unix:///…": rpc error: code = Unavailable
_NO_RUNTIME = re.compile(r"runtime API for endpoint .{0,300}code = (?:Unavailable|DeadlineExceeded)")
_SIGNALS = {
    1: "SIGHUP",
    2: "SIGINT",
    3: "SIGQUIT",
    6: "SIGABRT",
    7: "SIGBUS",
    9: "SIGKILL",
    11: "SIGSEGV",
    15: "SIGTERM",
}
_LOG_WAITS = ("pipe_write", "sock_alloc_send_pskb")
_REMEDY_WORDS = {
    Action.THAW: ("Unless it was frozen on purpose, thaw it", "No pod is deleted or restarted."),
    Action.RESUME_PROCESS: ("Unless it was stopped on purpose, resume it", "No pod is deleted or restarted."),
    Action.RESTART_SERVICE: ("Restart it", RESTART_COST),
}


def _fatal_error(daemon: Daemon) -> Quote | None:
    return daemon.log.error if daemon.log and daemon.log.is_fatal else None


def _follows_from_the_runtime(kubelet: Daemon, runtime: Daemon, now: float) -> bool:
    # A kubelet that starts waits for the runtime's first answer, and does nothing else until then.
    may_be_waiting = kubelet.trouble == Trouble.NO_HEARTBEAT or (kubelet.trouble == Trouble.HUNG and not kubelet.wait)
    if kubelet.trouble not in _ENDED and not may_be_waiting:
        return False
    if (error := _fatal_error(kubelet)) and not _ABOUT_THE_RUNTIME.search(error.text):
        return False
    if runtime.suspected:
        # systemd stops a unit that depends on the runtime a moment before it.
        began_after = (kubelet.since or 0) > (runtime.since or 0) - 15
        if may_be_waiting:
            return began_after and runtime.trouble is not None
        return error is not None or (began_after and runtime.pid is None)
    is_coming_back = runtime.recovered_at is not None and now - runtime.recovered_at < _CATCH_UP_SECONDS
    return error is not None and kubelet.trouble == Trouble.RESTARTING and is_coming_back


def _causes(facts: DaemonFacts, now: float) -> list[tuple[Daemon, Daemon | None]]:
    """Each daemon whose trouble is its own, with the other one if that has followed it."""
    kubelet, runtime = facts.kubelet, facts.runtime
    found: list[tuple[Daemon | None, Daemon | None]] = [(runtime, None), (kubelet, None)]
    if kubelet and runtime:
        is_one_service = kubelet.unit is not None and kubelet.unit == runtime.unit
        both_ended = kubelet.trouble in _ENDED and runtime.trouble in (*_ENDED, None)
        if (
            is_one_service
            and runtime.suspected
            and (both_ended or kubelet.trouble == runtime.trouble == Trouble.FROZEN)
        ):
            found = [(kubelet, runtime)]
        elif _follows_from_the_runtime(kubelet, runtime, now):
            found = [(runtime, kubelet)]
    return [(daemon, follower) for daemon, follower in found if daemon and daemon.trouble]


def _restart_helps(daemon: Daemon) -> bool:
    if daemon.trouble in (Trouble.RESTARTING, Trouble.STARVED):
        return False
    if daemon.trouble == Trouble.DEAD:  # systemd refuses a masked unit, and is already starting an activating one
        state = daemon.unit_state or UnitState()
        return state.load not in ("masked", "not-found", "bad-setting") and state.active != "activating"
    return daemon.wait is None or wait_of(daemon.wait.wchan, daemon.wait.stack) is None


def _as_sick(daemon: Daemon, facts: DaemonFacts) -> SickDaemon:
    is_stopped = daemon.trouble == Trouble.STOPPED
    return SickDaemon(
        daemon.command,
        daemon.pid,
        daemon.unit,
        is_stopped,
        daemon.frozen_cgroup,
        facts.is_cgroup_v2,
        _restart_helps(daemon),
    )


def sick_daemons(facts: DaemonFacts, scene: NodeScene) -> list[SickDaemon]:
    """The daemons that the findings are about, for working out their repairs."""
    return [_as_sick(daemon, facts) for daemon, _ in _causes(facts, scene.at)]


def _how_it_ended(daemon: Daemon) -> str:
    """A sentence without its full stop."""
    state, log = daemon.unit_state or UnitState(), daemon.log or DaemonLog()
    signal = state.signal or log.signal
    code = state.exit_code if state.exit_code is not None else log.exit_code
    if _was_stopped(daemon):
        if log.stopped_on_request:
            return "It was stopped through systemd, as by `systemctl stop`, which does not record by whom"
        return "It was asked to stop and exited cleanly, and nothing records who asked"
    if state.result == "oom-kill" or (log.oom_killed and signal == 9):
        return "The kernel killed it for lack of memory"
    if state.result == "watchdog":
        return "systemd killed it, since it had stopped answering its watchdog"
    if signal:
        sender = ", and nothing records who sent that" if signal not in (6, 7, 11) else ""
        return f"It was killed by {_SIGNALS.get(signal, f'signal {signal}')}{sender}"
    if code:
        return f"It exited with status {code}"
    return "It exited" if log.is_fatal else "Nothing on the node says how it ended"


def _was_stopped(daemon: Daemon) -> bool:
    state, log = daemon.unit_state, daemon.log
    if daemon.trouble != Trouble.DEAD or (state and state.active == "activating"):
        return False
    is_clean = state is not None and state.result == "success" and state.active == "inactive"
    return bool(log and log.stopped_on_request) or (is_clean and _fatal_error(daemon) is None)


def _last_error(daemon: Daemon) -> Quote | None:
    """None where it would mislead: an earlier error has nothing to do with a stop or a kill."""
    log, state = daemon.log, daemon.unit_state or UnitState()
    if log is None or _was_stopped(daemon):
        return None
    was_killed = daemon.trouble in _ENDED and (state.signal or log.signal)
    return log.error if log.is_fatal or not was_killed else None


def _error_sentence(daemon: Daemon) -> str:
    if error := _last_error(daemon):
        return f"Its last error: {as_text(gist(error)).rstrip('.')}."
    return f"Its log was not read: {daemon.log.unread}." if daemon.log and daemon.log.unread else ""


def _wait_sentence(wait: KernelWait | None) -> str:
    if wait is None:
        return "None of its threads is blocked in the kernel, so it waits for something inside itself."
    who = "One of its threads waits" if wait.threads == 1 else f"{wait.threads} of its threads wait"
    where = f" ({wait.wchan})" if wait.wchan else ""
    if kind := wait_of(wait.wchan, wait.stack):
        return f"{who} in the kernel for {kind.waiting_for}{where}."
    if (wait.wchan or "").endswith(_LOG_WAITS):
        return f"{who} to write to a pipe or socket that nobody reads{where}, most likely its log."
    return f"{who} in the kernel{where}."


def _tracer(daemon: Daemon, scene: NodeScene) -> list[Culprit]:
    if (tracer := daemon.tracer) is None:
        return []
    detail = "traces a daemon of the node, and keeps it stopped"
    return [scene.culprit(tracer.pod_uid, tracer.unit, tracer.pid, tracer.command, detail)]


def _tracer_name(culprits: list[Culprit]) -> str:
    if not culprits:
        return "a tracer that cannot be seen from here"
    tracer = culprits[0]
    name = f"the tracer {as_text(tracer.command or '')} (PID {tracer.pid})"
    if tracer.pod:
        return f"{name} of the pod {tracer.pod.full_name}"
    return f"{name} of {tracer.unit}" if tracer.unit else name


def _what_is_wrong(daemon: Daemon, is_kubelet: bool, culprits: list[Culprit]) -> list[str]:
    """The first of these sentences lacks its subject."""
    state = daemon.unit_state or UnitState()
    silence = "it reads and writes nothing" if is_kubelet else f"it does not answer on {daemon.socket}"
    match daemon.trouble:
        case Trouble.DEAD:
            systemd = ""
            if state.load == "masked":
                systemd = f"{daemon.unit} is masked."
            elif state.active == "activating":
                systemd = "systemd is about to start it again."
            elif state.active == "failed" and state.restarts:
                systemd = f"systemd has given up after {count(state.restarts, 'restart')}."
            return ["is not running.", f"{_how_it_ended(daemon)}.", systemd, _error_sentence(daemon)]
        case Trouble.RESTARTING:
            loop = f"keeps ending, and was restarted {count(daemon.restarts, 'time')} lately."
            return [loop, f"{_how_it_ended(daemon)}.", _error_sentence(daemon)]
        case Trouble.STOPPED:
            return ["is stopped by a signal, and nothing records who sent it."]
        case Trouble.TRACED:
            return [f"is held stopped by {_tracer_name(culprits)}."]
        case Trouble.FROZEN:
            cgroup = f"the cgroup {as_text(daemon.frozen_cgroup)}" if daemon.frozen_cgroup else "its cgroup"
            return [f"is frozen with {cgroup}, and nothing records who froze that."]
        case Trouble.HUNG:
            return [f"hangs: {silence}.", _wait_sentence(daemon.wait), _error_sentence(daemon)]
        case Trouble.STARVED:
            return [f"is starved of CPU or spins: {silence}, and its threads are ready to run."]
        case Trouble.NOT_SERVING:
            why = f": {as_text(daemon.refusal).rstrip('.')}" if daemon.refusal else ""
            return [f"runs, but takes no CRI call on {daemon.socket}{why}.", _error_sentence(daemon)]
        case Trouble.NO_HEARTBEAT:
            return [
                "runs, but does not renew its Lease, though the API server answers podthaw.",
                _error_sentence(daemon),
            ]
    return [f"is unwell ({daemon.trouble})."]


def _waiting_pods(scene: NodeScene) -> tuple[list[PodName], str]:
    """The pods that wait to stop or to start, and that in words."""
    stopping = [uid for uid, pod in scene.pods.items() if pod.deadline is not None and not pod.kubelet_is_done]
    starting = [uid for uid, pod in scene.pods.items() if pod.is_live and pod.status.phase == "Pending"]
    groups = [(len(uids), verb) for uids, verb in ((stopping, "stop"), (starting, "start")) if uids]
    words = " and ".join(f"{count(pods, 'pod')} {'waits' if pods == 1 else 'wait'} to {verb}" for pods, verb in groups)
    return [scene.pod_name(uid) for uid in (*sorted(stopping), *sorted(starting))], words


def _log_command(daemon: Daemon, is_kubelet: bool, facts: DaemonFacts, node: str) -> str:
    manager = facts.services.manager if facts.services else Manager.SYSTEMD
    values = {"node": node, "unit": daemon.unit or ""}
    if manager == Manager.TALOS:
        return fill(f"`talosctl -n {{node}} logs {'kubelet' if is_kubelet else 'cri'}`", values)
    if daemon.unit is None:
        return "the log of whatever starts it"
    if manager == Manager.BOTTLEROCKET:
        return fill(in_the_admin_container("journalctl -u {unit} -n 50"), values)
    return fill("`journalctl -u {unit} -n 50` on {node}", values)


def _repair_step(daemon: Daemon, facts: DaemonFacts, remedies: list[RemedyRecord], node: str, is_only_one: bool) -> str:
    remedy = remedies[0]
    lead, cost = _REMEDY_WORDS[Action(remedy.action)]
    if daemon.pid is None:
        lead = "Unless it was stopped on purpose, start it" if _was_stopped(daemon) else "Start it"
        cost = "Running containers outlive that."
    error = _fatal_error(daemon)
    runtime_is_well = facts.runtime is not None and facts.runtime.pid is not None and not facts.runtime.suspected
    if error and daemon is facts.kubelet and runtime_is_well and _NO_RUNTIME.search(error.text):
        lead = f"The runtime that it could not reach is back, so {lead.lower()}"
    elif error:
        lead = f"Remove the cause of that error, or it will end again. Then {lead.lower()}"
    command = f"kubectl podthaw release node/{node}"
    if len(remedies) > 1 or not is_only_one:
        command += f" --action {remedy.action}"
    if not is_only_one:
        command += f" --target {shlex.quote(remedy.target)}"
    by_hand = f", or as root on the node `{remedy.by_hand}`" if remedy.by_hand else ""
    return f"{lead}: `{command}`{by_hand}. {cost}"


def _step_without_a_repair(daemon: Daemon, is_kubelet: bool, facts: DaemonFacts, node: str) -> str:
    values = {"node": node, "unit": daemon.unit or ""}
    state = daemon.unit_state or UnitState()
    if daemon.trouble == Trouble.STARVED:
        return fill("Take load off the node: `kubectl podthaw top -A --node {node}` shows the heaviest pods.", values)
    if daemon.wait and (kind := wait_of(daemon.wait.wchan, daemon.wait.stack)):
        return f"It goes on once {kind.waiting_for} answers again, so look at the node's mounts and disks. A restart would hang too."
    if state.load == "masked":
        return fill(
            "Unless it was masked on purpose, run `systemctl unmask {unit} && systemctl start {unit}` as root on {node}.",
            values,
        )
    if not _restart_helps(daemon):
        log = _log_command(daemon, is_kubelet, facts, node)
        if state.result == "oom-kill" or (daemon.log and daemon.log.oom_killed):
            return f"Give it more memory: raise its unit's MemoryMax, or take load off the node. For more, see {log}."
        if _fatal_error(daemon):
            return f"Correct the flag, file or setting in that error, or undo the node's last change. Another restart will not help. For more, see {log}."
        return f"Find out why it ends, in {log}. Another restart will not help."
    advice = restart_a_daemon(Case.of_node(facts.services, node), daemon.command, daemon.unit)
    return fill(advice.step.text, advice.values | {"node": node})


def _finding(
    daemon: Daemon, follower: Daemon | None, facts: DaemonFacts, scene: NodeScene, is_only_one: bool
) -> NodeFinding:
    is_kubelet = daemon is facts.kubelet
    culprits = _tracer(daemon, scene)
    victims, waiting = _waiting_pods(scene)
    process = as_text(daemon.command) + (f" (PID {daemon.pid})" if daemon.pid else "")
    if not is_kubelet:
        subject = f"The container runtime, {process},"
    elif daemon.command == "kubelet":
        subject = f"The {process}"
    else:
        subject = f"The kubelet, in {process},"
    sentences = [subject, *_what_is_wrong(daemon, is_kubelet, culprits)]
    if follower and is_kubelet:
        sentences.append(f"The runtime is down with it, since {daemon.unit} runs both.")
    elif follower:
        sentences.append("The kubelet is down as a result.")
    effect = "Containers keep running, but none can start or stop"
    sentences.append(f"{effect}: {waiting}." if waiting else f"{effect}.")
    remedies = daemon_remedies(scene.name, facts.services, _as_sick(daemon, facts))
    if remedies:
        step = _repair_step(daemon, facts, remedies, scene.name, is_only_one)
    else:
        step = _step_without_a_repair(daemon, is_kubelet, facts, scene.name)
    otherwise = step[0].lower() + step[1:]
    if daemon.tracer:
        step = (
            f"Detach the tracer, or end it with `kill {daemon.tracer.pid}` as root on the node. Otherwise {otherwise}"
        )
    elif daemon.trouble == Trouble.NO_HEARTBEAT:
        step = f"Check its route to the API server, and its client certificate. If both are good, {otherwise}"
    elif daemon.trouble == Trouble.NOT_SERVING:
        step = (
            f"See {_log_command(daemon, is_kubelet, facts, scene.name)}. If it is still loading its containers, wait: "
            f"a restart begins that anew. Otherwise correct any error there, and {otherwise}"
        )
    elif daemon.wait and (daemon.wait.wchan or "").endswith(_LOG_WAITS):
        step = f"{step} If it hangs again, look at what reads its log, usually systemd-journald."
    error = _last_error(daemon)
    return NodeFinding(
        type=KUBELET_UNHEALTHY if is_kubelet else RUNTIME_UNHEALTHY,
        reason=daemon.trouble or "",
        summary=" ".join(filter(None, sentences)),
        next_step=step,
        about="kubelet" if is_kubelet else daemon.command,
        since=None if daemon.since is None else scene.date(daemon.since),
        likely=daemon.trouble in (Trouble.STARVED, Trouble.NO_HEARTBEAT),
        culprits=culprits,
        victims=victims,
        whole_node=True,
        quotes=[error] if error else [],
        remedies=remedies,
    )


def daemon_findings(facts: DaemonFacts, scene: NodeScene) -> Iterator[NodeFinding | Unread]:
    if facts.kubelet is None:
        yield Unread(KUBELET_UNHEALTHY, "no process of a kubelet was found, and no service that should run one")
    if facts.runtime is None:
        yield Unread(RUNTIME_UNHEALTHY, "no runtime was found on any known CRI socket")
    causes = _causes(facts, scene.at)
    for daemon, follower in causes:
        yield _finding(daemon, follower, facts, scene, is_only_one=len(causes) == 1)
