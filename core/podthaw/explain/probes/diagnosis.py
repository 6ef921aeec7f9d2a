"""Why a probe fails: it is miswired, the app has trouble of its own, or the probe does not wait long enough."""

from podthaw.explain.crashing.log_patterns import LogCause
from podthaw.explain.crashing.log_steps import MEANINGS_AND_STEPS, READ_THE_LOG, for_the_run_before
from podthaw.explain.probes.causes import PATIENTLY, SOON, ProbeCause, Verdict
from podthaw.explain.probes.from_node import seen_in_words, verdict_of
from podthaw.explain.probes.logged import last_words, logged_trouble, start_in_progress
from podthaw.explain.probes.messages import NOT_CONNECTED, ProbeFailure, Role, Symptom
from podthaw.explain.probes.miswired import by_http_status, miswired, wrong_port
from podthaw.explain.probes.node_view import ProbeReason, Seen
from podthaw.explain.probes.probed import Probed, is_hasty
from podthaw.explain.probes.settings import budget_seconds
from podthaw.explain.running.checkups import waits_in_words, what_the_daemon_set_adds
from podthaw.explain.running.published import slowing_condition, summary_and_step
from podthaw.kube.pod_spec import Probe
from podthaw.text import count, duration_in_words, format_bytes

_SMALL_CPU_LIMIT = 0.5
_TINY_MEMORY_LIMIT = 32 << 20  # a program can thrash in so little, and not be OOM-killed
_SHORT_TIMEOUT_SECONDS = 3
_TINY_BUDGET_SECONDS = 15  # few programs are sure to start in this time
_AMPLE_BUDGET_SECONDS = 300
_VAGUE = (ProbeCause.FAILS, ProbeCause.TIMEOUT, ProbeCause.UNREACHABLE, ProbeCause.COMMAND_FAILS)

_ADD_STARTUP_PROBE = (
    "Add a startupProbe whose failureThreshold times periodSeconds covers the slowest start, or raise the "
    "livenessProbe's initialDelaySeconds and failureThreshold"
)
_WIDEN_STARTUP_PROBE = "Raise the startupProbe's failureThreshold until it covers the slowest start"
_RAISE_TIMEOUT = "Raise the timeoutSeconds and failureThreshold of the {field}"
_OR_MORE_CPU = ", or raise the CPU limit"
_CHECK_NETWORK = (
    "The kubelet cannot reach the pod's IP. Check the network plugin on node {node}, and any NetworkPolicy, security "
    "group or firewall between the node and its pods."
)
_OVER_IPV6 = "The kubelet probes the pod's IPv6 address, which an app that binds only IPv4 refuses."
_CHECK_RUNTIME = "See whether `kubectl exec {pod} -n {namespace} -c {container} -- true` works, and read the runtime's log on {node}."


def _log_command(probed: Probed) -> str:
    return for_the_run_before(READ_THE_LOG) if probed.ending and probed.status.state.running else READ_THE_LOG


def _settings(probe: Probe) -> str:
    return (
        f"initialDelaySeconds {probe.initial_delay_seconds}, periodSeconds {probe.period_seconds}, "
        f"failureThreshold {probe.failure_threshold}"
    )


def _small_cpu_limit(probed: Probed) -> str | None:
    limit = probed.spec.limit("cpu")
    return f"{round(limit * 1000)}m" if limit and limit <= _SMALL_CPU_LIMIT else None


def _slowed(probed: Probed, why: str, step: str) -> tuple[str, str]:
    """Adds what slows the container down: as the sidecar has measured it, or else a small limit."""
    if condition := slowing_condition(probed.context, probed.spec.name):
        facts, own_step = summary_and_step(probed.context, condition)
        return f"{why} {facts}", f"{own_step} Or: {probed.step(step)}."
    if probed.seen:  # the node has measured what follows
        return why, probed.step(f"{step}.")
    memory = probed.spec.limit("memory")
    if memory and memory <= _TINY_MEMORY_LIMIT:
        why += f" Its memory limit is only {format_bytes(memory)}, so it may be nearly out of memory."
        return why, probed.step(f"{step}, or raise the memory limit.")
    if limit := _small_cpu_limit(probed):
        return f"{why} Its CPU limit is only {limit}.", probed.step(f"{step}{_OR_MORE_CPU}.")
    return why, probed.step(f"{step}.")


def _may_bind_only_ipv4(probed: Probed) -> bool:
    is_refused = probed.failure is not None and probed.failure.symptom in NOT_CONNECTED
    binds_ipv6 = any(one.port == probed.port and ":" in (one.host or "") for one in probed.listeners)
    return probed.goes_over_ipv6 and is_refused and not binds_ipv6


def _slow_start(probed: Probed, probe: Probe) -> Verdict | None:
    budget = budget_seconds(probe)
    listens = any(listener.port == probed.port for listener in probed.listeners)
    progress = start_in_progress(probed)
    if budget >= _AMPLE_BUDGET_SECONDS and not progress:
        return None
    why = (
        f"The probe starts too early: it gives the container about {duration_in_words(budget)} to start "
        f"({_settings(probe)}), and that is not enough."
    )
    why, step = _slowed(probed, why, _WIDEN_STARTUP_PROBE if probed.role == Role.STARTUP else _ADD_STARTUP_PROBE)
    is_certain = budget < _TINY_BUDGET_SECONDS or listens or progress is not None
    if _may_bind_only_ipv4(probed):
        is_certain = False
        why += f" {_OVER_IPV6}"
        step = f"Check that it listens on [::], and not on 0.0.0.0. {step}"
    elif not is_certain:
        step += probed.step(
            f" If it needs no more time, check in {_log_command(probed)} that it serves what the probe asks for."
        )
    return Verdict(ProbeCause.TOO_EARLY, why, step, is_likely=not is_certain, quotes=[progress] if progress else [])


def _timeout(probed: Probed) -> Verdict:
    probe = probed.probe
    condition = slowing_condition(probed.context, probed.spec.name)
    if probe is None:
        why, step = _slowed(probed, "It gets no answer in time.", _RAISE_TIMEOUT)
        return Verdict(ProbeCause.TIMEOUT, why, step, PATIENTLY)
    why = f"It gets no answer within its timeout of {count(probe.timeout_seconds, 'second')} ({_settings(probe)})."
    step = f"{_RAISE_TIMEOUT}, or make the health check cheaper"
    if probe.timeout_seconds > _SHORT_TIMEOUT_SECONDS and not condition:
        why += " The app hangs, is overloaded, or its health check waits for something else."
        step = f"See in {_log_command(probed)} what it waits for. If it is only slow, raise the timeoutSeconds of the {{field}}"
    why, step = _slowed(probed, why, step)
    return Verdict(ProbeCause.TIMEOUT, why, step, SOON if condition else PATIENTLY)


def _not_listening(probed: Probed, failure: ProbeFailure) -> Verdict:
    port = f"port {probed.port}" if probed.port else "its port"
    ran = probed.ending.seconds_run if probed.ending else None
    if any(listener.port == probed.port for listener in probed.listeners):
        why = f"Its log says that it listened on {port}, but that takes no connection now: {failure.said}."
    elif ran and not probed.was_killed_at_first_chance:
        why = f"Nothing listened on {port} when it was killed, after {duration_in_words(ran)}: {failure.said}."
    else:
        why = f"Nothing listens on {port}: {failure.said}."
    if _may_bind_only_ipv4(probed):
        why += f" {_OVER_IPV6}"
    step = (
        f"See in {_log_command(probed)} what keeps its server from running, and check that the app is set to listen on "
        f"the probe's port, at {'[::]' if probed.goes_over_ipv6 else '0.0.0.0'}."
    )
    why, step = _slowed(probed, why, step.rstrip("."))
    return Verdict(ProbeCause.NOT_LISTENING, why + last_words(probed), step, PATIENTLY, is_likely=True)


def _unhealthy(probed: Probed, status: int | None) -> Verdict:
    answer = f"the HTTP status {status}" if status else "that it is NOT_SERVING"
    why = f"The app itself answers {answer}."
    if "/app-health/" in probed.request:
        why = (
            f"Istio's proxy, which runs the probe for the app, answers {answer}: the app fails it or is not listening."
        )
    step = f"Find the health check that fails, often one of a dependency, in the endpoint's answer or in {_log_command(probed)}."
    if probed.role == Role.LIVENESS:
        step += " A restart does not mend a dependency, so check those only in the readinessProbe."
    return Verdict(ProbeCause.UNHEALTHY, why + last_words(probed), probed.step(step), PATIENTLY)


def _by_symptom(probed: Probed) -> Verdict:
    failure = probed.failure
    if failure is None:
        settings = f" ({_settings(probed.probe)})" if probed.probe else ""
        why = f"No Event says how the probe fails{settings}.{last_words(probed)}"
        recorded = probed.record.ending.probe if probed.record else None
        if recorded and recorded.status:
            return by_http_status(probed, recorded.status) or _unhealthy(probed, recorded.status)
        if recorded and recorded.symptom == "Timeout":
            return _timeout(probed)
        step = f"Read {_log_command(probed)}, and compare the probe with what the app serves: `kubectl describe pod {{pod}} -n {{namespace}}`."
        return Verdict(ProbeCause.FAILS, why, probed.step(step), PATIENTLY, is_likely=True)
    if failure.symptom == Symptom.TIMEOUT:
        return _timeout(probed)
    if failure.symptom == Symptom.RUNTIME_ERROR:
        why = f"The runtime cannot run the probe's command: {failure.said}."
        return Verdict(ProbeCause.COMMAND_FAILS, why, probed.step(_CHECK_RUNTIME), SOON)
    if failure.symptom == Symptom.NO_GRPC_CONNECTION and any(one.port == probed.port for one in probed.listeners):
        return _timeout(probed)
    is_about_the_app = not probed.is_exec or probed.port is not None or failure.port is None
    if failure.symptom in NOT_CONNECTED and is_about_the_app:
        return _not_listening(probed, failure)
    if failure.symptom in (Symptom.HTTP_STATUS, Symptom.NOT_SERVING) and is_about_the_app:
        return _unhealthy(probed, failure.status)
    if "Seal Type" in failure.said and "Sealed true" in failure.said:  # the table that `vault status` prints
        meaning, step = MEANINGS_AND_STEPS[LogCause.VAULT_SEALED]
        return Verdict(LogCause.VAULT_SEALED, f"Its command {meaning}: {failure.said}.", probed.step(step), SOON)
    if probed.is_exec or (probed.probe is None and failure.symptom == Symptom.OTHER):
        why = f"Its command fails: {failure.said}." if failure.said else "Its command fails, and prints nothing."
        step = (
            "Take the command from `kubectl describe pod {pod} -n {namespace}` and run it with kubectl exec, to see "
            f"whether the check or the app is wrong. Read {_log_command(probed)} too."
        )
        return Verdict(ProbeCause.COMMAND_FAILS, why, probed.step(step), PATIENTLY)
    if failure.symptom == Symptom.UNREACHABLE:
        why = f"The kubelet gets no connection to the pod: {failure.said}."
        step = _CHECK_NETWORK
        if "no route" not in failure.said and "unreachable" not in failure.said:
            step += " An overloaded app whose listen queue is full looks the same."
        return Verdict(ProbeCause.UNREACHABLE, why, probed.step(step), 2 * SOON, is_likely=True)
    if failure.symptom == Symptom.CLOSED:
        why = f"The app closes the connection without an answer: {failure.said}."
        step = f"Check that the port speaks the probe's protocol, without mutual TLS, and read {_log_command(probed)}."
        if probed.probe and probed.probe.http_get and probed.probe.http_get.scheme != "HTTPS":
            step += " If the app has TLS turned on, the probe needs scheme: HTTPS."
    else:
        why = f"podthaw does not know this error: {failure.said}."
        step = f"Read {_log_command(probed)}, and make the probe's request by hand."
    return Verdict(ProbeCause.FAILS, why, probed.step(step), PATIENTLY, is_likely=True)


def _looks_like_a_start(probed: Probed, probe: Probe) -> bool:
    """Whether a container that is killed at its first chance would have passed the probe later."""
    failure = probed.failure
    if failure is None or failure.symptom in NOT_CONNECTED:
        return not probed.port_was_open
    if failure.symptom in (Symptom.UNREACHABLE, Symptom.RUNTIME_ERROR):
        return False
    could_be_early = failure.symptom != Symptom.OTHER and failure.status in (None, 503)
    return (could_be_early and is_hasty(probe)) or start_in_progress(probed) is not None


def _explained_by_the_log(probed: Probed) -> Verdict | None:
    """An app that cannot be reached, or is starved, logs errors as a result. A doubtful error explains only a silence."""
    symptom = probed.failure.symptom if probed.failure else None
    if symptom in (Symptom.UNREACHABLE, Symptom.RUNTIME_ERROR):
        return None
    if symptom == Symptom.TIMEOUT and slowing_condition(probed.context, probed.spec.name):
        return None
    logged = logged_trouble(probed)
    is_doubtful = logged is not None and logged.patience == PATIENTLY
    return None if is_doubtful and symptom in (Symptom.TIMEOUT, Symptom.OTHER) else logged


def _without_the_node(probed: Probed) -> Verdict:
    if verdict := miswired(probed):
        return verdict
    failure, probe = probed.failure, probed.probe
    port = wrong_port(probed) if failure is None or failure.symptom in NOT_CONNECTED else None
    if port and port.patience <= SOON:
        return port
    if logged := _explained_by_the_log(probed):
        return logged
    if port and not start_in_progress(probed):
        return port
    if probe and probed.was_killed_at_first_chance and _looks_like_a_start(probed, probe):
        return _slow_start(probed, probe) or _by_symptom(probed)
    return _by_symptom(probed)


def _with_no_listener(probed: Probed, seen: Seen) -> Verdict:
    """The kernel shows that nothing listens. The log or the probe's settings may show why."""
    guess = _without_the_node(probed)
    if guess.error:
        return guess
    if guess.cause == ProbeCause.TOO_EARLY:
        # A program that idles without listening is not starting, and more time may not help it.
        is_idle = probed.checkup is not None and bool(probed.checkup.is_idle)
        return guess._replace(why=f"{seen_in_words(probed, seen)} {guess.why}", is_likely=guess.is_likely and is_idle)
    verdict = verdict_of(probed, seen)
    return verdict._replace(why=verdict.why + last_words(probed))


def _with_nothing_seen(probed: Probed, seen: Seen) -> Verdict:
    if probed.port_was_open and probed.failure and probed.failure.symptom == Symptom.REFUSED:
        probed.failure = None  # it is from a start or a shutdown
    guess = _without_the_node(probed)
    if guess.cause not in _VAGUE or slowing_condition(probed.context, probed.spec.name):
        return guess
    waits = waits_in_words(probed.checkup) if probed.checkup else ""
    return guess._replace(why=f"{guess.why} {seen_in_words(probed, seen)} {waits}".strip())


def diagnose(probed: Probed) -> Verdict:
    """What the node saw decides over what logs and settings suggest."""
    seen = probed.seen
    if seen is None:
        guess = _without_the_node(probed)
        is_unexplained = guess.cause == ProbeCause.FAILS and probed.checkup is None and not probed.has_killed
        return guess._replace(step=guess.step + what_the_daemon_set_adds(probed.context)) if is_unexplained else guess
    if seen.word == ProbeReason.NOTHING_SEEN:
        return _with_nothing_seen(probed, seen)
    if seen.word == ProbeReason.NOT_LISTENING:
        return _with_no_listener(probed, seen)
    # A probe that speaks another protocol, or names no port, fails however well the container is.
    wiring = miswired(probed) if seen.is_likely or probed.port is None else None
    if wiring and not wiring.is_likely and wiring.cause not in (ProbeCause.LOOPBACK, ProbeCause.IPV4_ONLY):
        return wiring
    return verdict_of(probed, seen)
