"""Why a probe fails, from what the node saw: a checkup of the container, and the pod's figures.

Several faults show at once, so the order decides:

1. A frozen or stopped container fails every probe.
2. An app that answered the probe was reached in time, so nothing that the node saw is to blame.
3. A listener at an address that the kubelet does not connect to can never pass.
4. With no listener on the probe's port, the app uses another port, is held up in its start, or just does not listen.
5. A deadlock or a lack of CPU comes before a full accept queue, which is their result.

The sidecar imports this module, so it must import no analyzer.
"""

from enum import StrEnum
from typing import NamedTuple

from podthaw.api.checkup import Checkup, Listener, Standstill, ThreadWait
from podthaw.api.ending import FailedProbe
from podthaw.api.record import parse_time
from podthaw.api.usage import CPU_CONTENDED, FROZEN, IO_STALLED, LISTEN_OVERFLOW, MEMORY_STALLED, UsageStatus
from podthaw.kube.pod_spec import PortCheck, Probe
from podthaw.kube.pods import Pod
from podthaw.text import as_text, count, listing, printable

ISTIO_PORTS = (15020, 15021)  # Istio rewrites each probe to ask its proxy

_THROTTLED_TIME_PERCENT = 25
_THROTTLED_PERIODS_PERCENT = 50
_STALL_PERCENT = 50
_MEMORY_STALL_PERCENT = 20
_SLACK_SECONDS = 5

# The names of `messages.Symptom`, in lower case and without underscores. Any other means that the app answered.
_REFUSED = "refused"
_NO_ANSWER = (_REFUSED, "nogrpcconnection", "unreachable", "timeout", "closed", "runtimeerror", "other", "")


class ProbeReason(StrEnum):
    FROZEN = "Frozen"
    STOPPED = "Stopped"
    DEADLOCKED = "Deadlocked"
    BLOCKED = "Blocked"
    THROTTLED = "Throttled"
    CPU_STALLED = "CPUContended"
    MEMORY_STALLED = "MemoryStalled"
    IO_STALLED = "IOStalled"
    QUEUE_FULL = "AcceptQueueFull"
    NOT_ACCEPTING = "NotAccepting"
    NOT_LISTENING = "NotListening"
    WRONG_PORT = "WrongPort"
    LOOPBACK = "LoopbackOnly"
    WRONG_FAMILY = "WrongIPFamily"
    WRONG_ADDRESS = "WrongAddress"
    NOTHING_SEEN = "NothingSeen"


_FIND_THE_DELAY = "Find what keeps the server from accepting, such as busy workers. If it is only load, add replicas."
_STEPS: dict[str, str] = {
    ProbeReason.FROZEN: "Find out who froze it, such as a checkpoint or a pause in the runtime, and have them thaw it.",
    ProbeReason.STOPPED: "Find out who stopped it, such as a debugger or a SIGSTOP. SIGCONT lets it go on.",
    ProbeReason.DEADLOCKED: "Fix the deadlock in the app: a thread dump shows the locks. A restart helps only until it recurs.",
    ProbeReason.BLOCKED: "Free what it waits for. A longer timeout helps only if that wait ends by itself.",
    ProbeReason.THROTTLED: "Raise the CPU limit, or give the probe more time: a startupProbe for a slow start, and otherwise a higher timeoutSeconds.",
    ProbeReason.CPU_STALLED: "Raise its CPU request, or move it or its busiest neighbours to another node.",
    ProbeReason.MEMORY_STALLED: "Raise its memory limit, or free memory on the node.",
    ProbeReason.IO_STALLED: "Move the pod or the disk's heaviest users, give it a faster disk, or keep the health check off the disk.",
    ProbeReason.QUEUE_FULL: _FIND_THE_DELAY,
    ProbeReason.NOT_ACCEPTING: _FIND_THE_DELAY,
    ProbeReason.NOT_LISTENING: "See in its log what keeps the server from starting. If it only needs more time, add or widen a startupProbe.",
    ProbeReason.WRONG_PORT: "Point the probe at the port that the app listens on, or make the app listen on the probe's.",
    ProbeReason.LOOPBACK: "Make it listen on 0.0.0.0 or [::], and not on loopback, by its flag or setting for the bind address.",
    ProbeReason.WRONG_FAMILY: "Make it listen on [::], which takes both IPv6 and IPv4.",
    ProbeReason.WRONG_ADDRESS: "Make it listen on 0.0.0.0 or [::], by its flag or setting for the bind address.",
}
_ASK_THE_APP = "Read the app's log for why its health check fails, and make the probe's request by hand."


def probe_step(word: str | None) -> str:
    """What to do about a ProbeReason. Any other word, or none, gets the general advice."""
    return _STEPS.get(word or "", _ASK_THE_APP)


class Seen(NamedTuple):
    word: ProbeReason
    sentence: str  # about "it", the container
    is_likely: bool = False  # the fact is certain, but it may not be why the probe fails

    @property
    def step(self) -> str:
        return probe_step(self.word)


def check_of(probe: Probe | None) -> PortCheck | None:
    return (probe.http_get or probe.tcp_socket or probe.grpc) if probe else None


def is_loopback_host(host: str | None) -> bool:
    return host is not None and (host.startswith("127.") or host in ("localhost", "::1", "[::1]"))


def failing_seconds(probe: Probe) -> int:
    """The longest time from the first of the failures that kill a container to that kill."""
    return probe.failure_threshold * max(probe.period_seconds, probe.timeout_seconds) + probe.timeout_seconds


def address_of(listener: Listener) -> str:
    host = f"[{listener.address}]" if ":" in listener.address else listener.address
    return f"{printable(host)}:{listener.port}"


def wait_in_words(wait: ThreadWait) -> str:
    """Such as "2 threads of app (PID 7) waited for a lock"."""
    who = f"{wait.command} (PID {wait.pid})"
    if wait.threads > 1:
        who = f"{wait.threads:,} threads of {who}"
    return as_text(f"{who} waited for {wait.waits_for}")


def _symptom(probe: FailedProbe) -> str:
    return (probe.symptom or "").replace("_", "").lower()


def _is_rewritten(probe: FailedProbe, settings: Probe | None) -> bool:
    check = check_of(settings)
    return probe.port in ISTIO_PORTS and check is not None and "/app-health/" in (check.path or "")


def has_answered(probe: FailedProbe, settings: Probe | None) -> bool:
    """Whether the app answered the probe. Istio's proxy answers 500 for any failure of the app's."""
    return _symptom(probe) not in _NO_ANSWER and not _is_rewritten(probe, settings)


class _Facts:
    """The evidence, less what proves nothing about this probe."""

    def __init__(
        self, probe: FailedProbe, checkup: Checkup, usage: UsageStatus, pod: Pod, settings: Probe | None
    ) -> None:
        self.checkup = checkup
        self.usage = usage
        self.pod = pod
        self.symptom = _symptom(probe)
        self.port = probe.port
        self.target = pod.status.pod_ip  # the kubelet probes only the pod's first IP
        check = check_of(settings)
        self.goes_elsewhere = False
        if check and check.host:
            self.target = "127.0.0.1" if check.host == "localhost" else check.host
            self.goes_elsewhere = not (pod.spec.host_network and is_loopback_host(check.host))
        if _is_rewritten(probe, settings):
            self.port = None
            self.symptom = ""
        if settings and settings.exec is not None:
            self.port = None
        self.on_port = [one for one in checkup.listeners or () if one.port == self.port]

    @property
    def knows_listeners(self) -> bool:
        """Whether the absence of a listener counts."""
        return self.port is not None and self.checkup.listeners is not None and not self.checkup.is_stopping

    @property
    def was_silent(self) -> bool:
        return self.symptom in ("timeout", "unreachable", "nogrpcconnection")

    @property
    def queued(self) -> int:
        return sum(one.queued or 0 for one in self.on_port)

    def has_condition(self, kind: str) -> bool:
        return any(c.type == kind and c.status == "True" and c.reason != "Easing" for c in self.usage.conditions)

    def wait(self, standstill: Standstill) -> ThreadWait | None:
        return next((wait for wait in self.checkup.waits or () if wait.standstill == standstill), None)


def _halted(facts: _Facts) -> Seen | None:
    checkup = facts.checkup
    if checkup.frozen or (checkup.frozen is None and facts.has_condition(FROZEN)):
        return Seen(ProbeReason.FROZEN, "Its cgroup was frozen, so none of its processes could run.")
    if checkup.stopped:
        sentence = f"Its process {as_text(checkup.stopped)} was stopped, by a signal or a debugger."
        return Seen(ProbeReason.STOPPED, sentence, is_likely=not (facts.was_silent or facts.queued))
    return None


def _deadlocked(facts: _Facts) -> Seen | None:
    if (wait := facts.wait(Standstill.DEADLOCKED)) is None:
        return None
    # While some thread still waits for clients, the deadlock may be in a part that the probe does not need.
    may_serve = facts.wait(Standstill.WAITS_FOR_WORK) is not None and not facts.was_silent
    return Seen(ProbeReason.DEADLOCKED, f"It was deadlocked: {wait_in_words(wait)}.", is_likely=may_serve)


def _throttled(facts: _Facts) -> Seen | None:
    checkup = facts.checkup
    limit, share = checkup.limit_millicores, checkup.throttled_time_percent
    if share is not None:
        if share < _THROTTLED_TIME_PERCENT:
            return None
        sentence = f"It was throttled {share}% of the time by its CPU limit{f' of {limit}m' if limit else ''}."
        return Seen(ProbeReason.THROTTLED, sentence, is_likely=share < 2 * _THROTTLED_TIME_PERCENT)
    cpu = next((one.cpu for one in facts.usage.containers if one.name == checkup.container), None)
    if cpu is None or not cpu.limit_millicores or (cpu.throttled_percent or 0) < _THROTTLED_PERIODS_PERCENT:
        return None
    if 2 * (cpu.millicores or 0) < cpu.limit_millicores:  # idle periods are not counted, so one burst looks the same
        return None
    sentence = f"It was throttled in {cpu.throttled_percent}% of its quota periods by its CPU limit of {cpu.limit_millicores}m."
    return Seen(ProbeReason.THROTTLED, sentence)


def _stalled(facts: _Facts) -> Seen | None:
    checkup, pressure = facts.checkup, facts.usage.pressure
    io_percent = 0 if pressure and pressure.io_uring else checkup.io_stall_percent  # it counts a wait for a socket
    stalls = (
        (ProbeReason.MEMORY_STALLED, MEMORY_STALLED, "memory", checkup.memory_stall_percent, _MEMORY_STALL_PERCENT),
        (ProbeReason.CPU_STALLED, CPU_CONTENDED, "a CPU", checkup.cpu_stall_percent, _STALL_PERCENT),
        (ProbeReason.IO_STALLED, IO_STALLED, "a disk", io_percent, _STALL_PERCENT),
    )
    for word, condition, what, percent, threshold in stalls:
        if percent is not None and percent >= threshold:
            return Seen(word, f"It waited for {what} {percent}% of the time.", is_likely=not facts.was_silent)
        if percent is None and facts.has_condition(condition):
            return Seen(word, f"Its pod waited for {what} much of the time.", is_likely=True)
    return None


def _blocked(facts: _Facts) -> Seen | None:
    if (wait := facts.wait(Standstill.BLOCKED)) is None:
        return None
    is_whole_app = bool(facts.checkup.is_idle) and facts.wait(Standstill.WAITS_FOR_WORK) is None
    return Seen(ProbeReason.BLOCKED, f"It was blocked: {wait_in_words(wait)}.", is_likely=not is_whole_app)


def _not_accepting(facts: _Facts) -> Seen | None:
    if not facts.queued or facts.checkup.is_stopping:
        return None
    waiting = f"{count(facts.queued, 'connection')} waited to be accepted"
    holder = ", which another process than its own holds," if all(one.is_own is False for one in facts.on_port) else ""
    # The kernel counts overflows for the whole network, so they are this port's only if no other queue is in use.
    is_only_queue = not any(one.queued for one in facts.checkup.listeners or () if one.port != facts.port)
    overflows = facts.checkup.listen_overflows or facts.has_condition(LISTEN_OVERFLOW)
    if overflows and is_only_queue:
        sentence = f"The accept queue of port {facts.port}{holder} was full: {waiting}, and new ones were dropped."
        return Seen(ProbeReason.QUEUE_FULL, sentence)
    sentence = f"Port {facts.port}{holder} was open, but {waiting}."
    return Seen(ProbeReason.NOT_ACCEPTING, sentence, is_likely=not facts.was_silent)


def _takes(listener: Listener, target: str | None) -> bool:
    """The socket table does not show IPV6_V6ONLY, so a listener on [::] is taken to accept IPv4 too."""
    if target is None:
        return not is_loopback_host(listener.address)
    return listener.address in (target, "::") or (listener.address == "0.0.0.0" and ":" not in target)


def _wrong_address(facts: _Facts) -> Seen | None:
    if not facts.knows_listeners or not facts.on_port or any(_takes(one, facts.target) for one in facts.on_port):
        return None
    where = listing(map(address_of, facts.on_port))
    # A mesh's proxy can pass connections on to loopback. Only a refusal shows that none does.
    is_likely = facts.symptom != _REFUSED and len(facts.pod.long_running_containers) > 1
    if all(is_loopback_host(one.address) for one in facts.on_port) and not is_loopback_host(facts.target):
        sentence = f"It listened only on the loopback address {where}, and the kubelet connects to the pod's IP."
        return Seen(ProbeReason.LOOPBACK, sentence, is_likely)
    target = as_text(facts.target or "")
    if all((":" in one.address) != (":" in target) for one in facts.on_port):
        family = "IPv6" if ":" in target else "IPv4"
        sentence = f"It listened only on {where}, and the kubelet connects over {family}, to {target}."
        return Seen(ProbeReason.WRONG_FAMILY, sentence, is_likely)
    return Seen(
        ProbeReason.WRONG_ADDRESS, f"It listened only on {where}, and the kubelet connects to {target}.", is_likely
    )


def own_ports(checkup: Checkup, pod: Pod) -> list[int]:
    """The ports on which the container is known to listen for others than its own pod."""
    is_alone = len(pod.long_running_containers) == 1 and not pod.spec.host_network
    own = [one for one in checkup.listeners or () if one.is_own or (one.is_own is None and is_alone)]
    return sorted({one.port for one in own if not is_loopback_host(one.address)})


def _wrong_port(facts: _Facts, ports: list[int]) -> Seen | None:
    """A program that is starting often opens a port for metrics or a debugger before its main one."""
    spec = facts.pod.spec.container(facts.checkup.container)
    declared = {port.container_port for port in spec.ports or ()} if spec else set()
    serves_a_declared_port = bool(declared.intersection(ports))
    sentence = f"It listened on port {listing(map(str, ports))}, and nothing listened on the probe's port {facts.port}."
    if serves_a_declared_port:
        return None if facts.port in declared else Seen(ProbeReason.WRONG_PORT, sentence)
    is_held_up = facts.wait(Standstill.DEADLOCKED) or facts.wait(Standstill.BLOCKED)
    if not ports or not facts.checkup.is_idle or is_held_up:
        return None
    return Seen(ProbeReason.WRONG_PORT, sentence, is_likely=bool(facts.checkup.peers))


def _no_listener(facts: _Facts) -> Seen:
    checkup = facts.checkup
    ports = own_ports(checkup, facts.pod)
    if wrong := _wrong_port(facts, ports):
        return wrong
    nothing = f"Nothing listened on port {facts.port}"
    others = f", though it listened on {listing(map(str, ports))}" if ports else ""
    slowed = None if checkup.is_idle else _throttled(facts)  # throttling that is over does not hold up a start
    if held := _deadlocked(facts) or slowed or _blocked(facts) or _stalled_start(facts):
        return held._replace(sentence=f"{held.sentence} {nothing} yet{others}.")
    if checkup.peers:
        doing = f" It waited for {as_text(listing(checkup.peers))}."
    elif checkup.is_idle:
        doing = " It was idle."
    elif checkup.millicores:
        doing = f" It was at work, at {checkup.millicores}m of CPU."
    else:
        doing = ""
    return Seen(ProbeReason.NOT_LISTENING, f"{nothing}{others}.{doing}")


def _stalled_start(facts: _Facts) -> Seen | None:
    """A wait for a CPU that is over does not hold up a start."""
    seen = _stalled(facts)
    return None if seen and seen.word == ProbeReason.CPU_STALLED and facts.checkup.is_idle else seen


def _nothing_seen(facts: _Facts) -> Seen | None:
    """It claims only what was read."""
    checkup = facts.checkup
    well = []
    if facts.on_port and not checkup.is_stopping:
        well.append(f"port {facts.port} was open")
    if checkup.throttled_time_percent is not None or (checkup.millicores is not None and not checkup.limit_millicores):
        well.append("no CPU limit held it back")
    if checkup.waits is not None:
        well.append("no thread was seen to be blocked")
    if not well:
        return None
    return Seen(ProbeReason.NOTHING_SEEN, f"The node saw nothing wrong: {', '.join(well)}.")


def _is_from_the_failures(checkup: Checkup, settings: Probe | None, killed_at: float) -> bool:
    try:
        age = killed_at - parse_time(checkup.at)
    except ValueError:
        return False
    return age <= failing_seconds(settings or Probe()) + _SLACK_SECONDS


def probe_reason(
    probe: FailedProbe,
    checkup: Checkup | None,
    usage: UsageStatus,
    pod: Pod,
    container: str,
    settings: Probe | None = None,
    killed_at: float | None = None,
) -> Seen | None:
    """None if the node has nothing to say.

    `settings` is the probe in the pod's spec. `killed_at` is when the container was sent its stop signal, in Unix
    seconds. Without it, the checkup is taken to be current.
    """
    if checkup is None or (killed_at is not None and not _is_from_the_failures(checkup, settings, killed_at)):
        checkup = Checkup(container, "")
    facts = _Facts(probe, checkup, usage, pod, settings)
    if facts.goes_elsewhere:
        return None
    answered = has_answered(probe, settings)
    halted = _halted(facts)
    if halted and not (answered and halted.is_likely):
        return halted
    if answered:
        return None
    if seen := _wrong_address(facts):
        return seen
    if facts.knows_listeners and not facts.on_port:
        seen = _no_listener(facts)
        spec = pod.spec.container(container)
        # A preStop hook runs before the stop signal, and can have closed the listener.
        may_be_the_hook = killed_at is not None and spec and spec.lifecycle and spec.lifecycle.pre_stop
        return seen._replace(is_likely=True) if may_be_the_hook else seen
    seen = _deadlocked(facts) or _throttled(facts) or _blocked(facts) or _stalled(facts)
    if seen is None:
        return _not_accepting(facts) or _nothing_seen(facts)
    # A command that ran and failed was not held up. Nor does being slow close a port that had been open.
    is_doubtful = facts.symptom == "other" or (facts.symptom == _REFUSED and not facts.on_port)
    return seen._replace(is_likely=True) if is_doubtful else seen
