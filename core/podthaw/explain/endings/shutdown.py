"""Why a container that was asked to stop still runs.

The kubelet runs the preStop hook, has the runtime send the stop signal to the container's first process, and has it
killed when the grace period is over. The rule follows that signal: was it sent, did the first process take it, and if
that is only an init or a shell, did it reach the program below?

The processes' masks show what they would do with the signal now. A program can change them once it has the signal, and
an image can choose another signal, so where the kernel's trace of the signal is known, that decides.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from podthaw.api.shutdown import Hindrance, Shutdown, ShutdownReason
from podthaw.kube.pods import Pod
from podthaw.text import as_text, duration_in_words
from podthaw.usage.samples import TICKS_PER_SECOND
from podthaw.usage.signals import ContainerSignals, SentSignal
from podthaw.usage.stopping import StoppingProcess

# Linux's numbers, since the command also runs on other systems.
_SIGKILL, _SIGTERM = 9, 15
_STOP_SIGNALS = {
    1: "SIGHUP",
    2: "SIGINT",
    3: "SIGQUIT",
    10: "SIGUSR1",
    12: "SIGUSR2",
    15: "SIGTERM",
    28: "SIGWINCH",
    30: "SIGPWR",
    37: "SIGRTMIN+3",
}
_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "mksh", "busybox")
_WRAPPERS = ("npm", "yarn", "pnpm", "make", "su", "sudo", "runuser")
# These wait for signals with no handler, and pass each one on to their child.
_INITS = ("tini", "tini-static", "dumb-init", "docker-init", "catatonit")
_IDLERS = ("sleep", "tail")  # a script runs these only to stay alive
_MAX_DEPTH = 8
_NOTABLE_DELAY_SECONDS = 3
_BUSY_MILLICORES = 20


class StopEvidence(Struct, frozen=True):
    pod: Pod
    container: str
    processes: Sequence[StoppingProcess]
    grace_seconds: int
    began_at: float | None = None  # when the grace period began, since boot
    signals: ContainerSignals | None = None  # None if signals are not traced
    is_frozen: bool = False
    was_blocked: frozenset[int] = frozenset()  # the PIDs that were in state D at the look before
    millicores: int | None = None


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _is_shell(command: str | None) -> bool:
    """A script's process is named after the script."""
    return command is not None and (command in _SHELLS or command.endswith(".sh") or "entrypoi" in command)


def _is_wrapper(command: str) -> bool:
    return _is_shell(command) or command.partition(" ")[0] in _WRAPPERS


def _takes(process: StoppingProcess, number: int) -> bool:
    """Whether the signal reaches the program's own code: by a handler, or by sigwait or a signalfd."""
    masks = process.masks
    if process.in_sigwait or process.command in _INITS:
        return True
    return masks is not None and _has(masks.caught | masks.blocked, number)


def _configured_signal(evidence: StopEvidence) -> int:
    """The pod's spec can name one. An image's STOPSIGNAL is not in the API."""
    spec = evidence.pod.spec.container(evidence.container)
    name = spec.lifecycle.stop_signal if spec and spec.lifecycle else None
    return next((number for number, known in _STOP_SIGNALS.items() if known == name), _SIGTERM)


class _Stop:
    """Follows the stop signal through one container."""

    def __init__(self, evidence: StopEvidence) -> None:
        self._evidence = evidence
        self._sent = evidence.signals.sent if evidence.signals else ()
        self._is_traced = evidence.signals is not None and evidence.signals.is_complete
        self._stop = next((s for s in self._sent if s.sender.is_runtime and s.to_init and s.number != _SIGKILL), None)
        self._number = self._stop.number if self._stop else _configured_signal(evidence)
        self._asked_at = self._stop.at if self._stop else evidence.began_at
        self._base = Shutdown(
            evidence.container,
            grace_seconds=evidence.grace_seconds,
            signal=_STOP_SIGNALS.get(self._number, f"signal {self._number}"),
        )

    def _about(self, process: StoppingProcess, reason: ShutdownReason, is_likely: bool = False) -> Shutdown:
        return replace(
            self._base,
            reason=reason,
            command=process.command,
            is_pid_1=process.is_pid_1,
            has_handler=None if process.masks is None else _takes(process, self._number),
            is_likely=is_likely,
        )

    def _received(self, process: StoppingProcess) -> list[SentSignal]:
        return [s for s in self._sent if s.pid == process.pid and s.at >= (self._asked_at or 0)]

    def _children(self, parent: StoppingProcess) -> list[StoppingProcess]:
        """The oldest first, with those that only idle last."""
        children = [process for process in self._evidence.processes if process.ppid == parent.pid]
        return sorted(children, key=lambda child: (child.command in _IDLERS, child.started_at or 0))

    def _is_new(self, process: StoppingProcess) -> bool:
        """The kernel rounds a start down to a clock tick, and a trap starts its command within one."""
        return self._asked_at is not None and (process.started_at or 0) >= self._asked_at - 1 / TICKS_PER_SECOND

    def _hindered(self, process: StoppingProcess) -> Shutdown | None:
        if self._evidence.is_frozen:
            hindrance = Hindrance.FROZEN
        elif process.state == "T":
            hindrance = Hindrance.STOPPED
        elif process.state == "D" and process.pid in self._evidence.was_blocked:
            hindrance = Hindrance.UNINTERRUPTIBLE
        else:
            return None
        return replace(self._about(process, ShutdownReason.CANNOT_RUN), hindrance=hindrance)

    def _refused(self, process: StoppingProcess) -> Shutdown | None:
        """If the signal does nothing in this process."""
        masks, number = process.masks, self._number
        if masks is None:
            return None
        if _has(masks.pending & masks.blocked, number):
            return self._about(process, ShutdownReason.BLOCKED)
        # The last one counts: the handler of Node.js only removes itself and raises the signal again.
        received = [sent for sent in self._received(process) if sent.number == number]
        if received and not received[-1].was_dropped:
            return None
        if len(received) > 1 and not received[0].was_dropped and _has(masks.ignored, number):
            return None  # it ignores the signal so as to send it to its own process group
        is_likely = not received and not _is_shell(process.command)
        if _has(masks.ignored, number):
            return self._about(process, ShutdownReason.IGNORED, is_likely)
        if not process.is_pid_1 or (_takes(process, number) and not received):
            return None
        child = next((c for c in self._children(process) if c.command not in _IDLERS and not self._is_new(c)), None)
        if child and _is_wrapper(process.command):
            return replace(self._about(process, ShutdownReason.NOT_PASSED_ON, is_likely), child=child.command)
        return self._about(process, ShutdownReason.NO_HANDLER, is_likely)

    def _slow(self, process: StoppingProcess, child: StoppingProcess | None = None) -> Shutdown:
        """A handler that does nothing looks the same, unless there is a sign of work."""
        millicores = self._evidence.millicores
        has_signalled = any(s.sender.pid == process.pid and s.at >= (self._asked_at or 0) for s in self._sent)
        is_at_work = has_signalled or (millicores or 0) >= _BUSY_MILLICORES
        shutdown = self._about(process, ShutdownReason.SLOW, is_likely=not (self._stop and is_at_work))
        return replace(shutdown, child=child.command if child else None, millicores=millicores)

    def _follow(self, process: StoppingProcess, depth: int = 0) -> Shutdown:
        if found := self._hindered(process) or self._refused(process):
            return found
        if not self._received(process) and not _takes(process, self._number):
            # The signal would have ended it, so none has come. Or its masks could not be read.
            return replace(self._base, command=process.command, is_pid_1=process.is_pid_1)
        children = self._children(process)
        older = [child for child in children if not self._is_new(child)]
        is_init = process.command in _INITS
        if not older or depth >= _MAX_DEPTH or not (is_init or _is_wrapper(process.command)):
            return self._slow(process)
        if signalled := next((child for child in older if self._received(child)), older[0] if is_init else None):
            return self._follow(signalled, depth + 1)
        if len(older) < len(children):  # its trap runs a command
            return self._slow(process)
        child = older[0]
        if hindered := self._hindered(child):
            return hindered
        would_have_died = (
            child.masks and not _takes(child, self._number) and not _has(child.masks.ignored, self._number)
        )
        if (self._is_traced and self._stop) or would_have_died:
            return replace(self._about(process, ShutdownReason.NOT_PASSED_ON), child=child.command)
        return self._slow(process, child)

    def _held_back_by(self) -> ShutdownReason | None:
        """What the kubelet waits for before it has the signal sent."""
        pod, name = self._evidence.pod, self._evidence.container
        spec = pod.spec.container(name)
        if spec and spec.lifecycle and spec.lifecycle.pre_stop:
            return ShutdownReason.HOOK
        if pod.deadline is not None and any(container.name == name for container in pod.spec.init_containers):
            return ShutdownReason.STOPPED_LAST if spec and spec.restart_policy == "Always" else None
        return None

    def _before_the_signal(self, first: StoppingProcess, reason: ShutdownReason) -> Shutdown | None:
        """If the signal was not seen, and may not have been sent yet."""
        evidence = self._evidence
        if self._is_traced:
            return self._about(first, reason)
        if reason == ShutdownReason.STOPPED_LAST:
            ordinary = {container.name for container in evidence.pod.spec.containers}
            others_run = any(status.name in ordinary for status in evidence.pod.running_containers)
            return self._about(first, reason) if others_run else None
        spec = evidence.pod.spec.container(evidence.container)
        if spec and spec.lifecycle and spec.lifecycle.pre_stop and spec.lifecycle.pre_stop.exec is not None:
            hook_runs = any(process.from_exec and self._is_new(process) for process in evidence.processes)
            return self._about(first, reason) if hook_runs else None
        # A hook that sleeps or makes a request has no process.
        return self._refused(first) or self._about(first, reason, is_likely=True)

    def explain(self) -> Shutdown:
        evidence = self._evidence
        first = next((process for process in evidence.processes if process.is_first), None)
        if first is None or any(process.is_sandbox_runtime for process in evidence.processes):
            return self._base
        if hindered := self._hindered(first):
            return hindered
        held_back_by = self._held_back_by()
        if held_back_by is None:
            return self._follow(first)
        if self._stop is None:
            return self._before_the_signal(first, held_back_by) or self._follow(first)
        shutdown = self._follow(first)
        delay = 0 if evidence.began_at is None else round(self._stop.at - evidence.began_at)
        if delay < _NOTABLE_DELAY_SECONDS:
            return shutdown
        if shutdown.reason == ShutdownReason.SLOW and 2 * delay >= evidence.grace_seconds:
            shutdown = self._about(first, held_back_by)
        return replace(shutdown, delay_seconds=delay)


def explain_shutdown(evidence: StopEvidence) -> Shutdown:
    return _Stop(evidence).explain()


_HINDRANCES = {
    Hindrance.FROZEN: ("is frozen", "Find out who froze it, such as a checkpoint or a pause in the runtime."),
    Hindrance.STOPPED: ("is stopped", "Find out who sent it SIGSTOP. SIGCONT lets it go on."),
    Hindrance.UNINTERRUPTIBLE: (
        "waits in the kernel (state D)",
        "Look at the disks and network filesystems that it uses. Its handler is not at fault.",
    ),
}
_LONGER = "raise terminationGracePeriodSeconds"


def _slow_in_words(shutdown: Shutdown, who: str, signal: str) -> tuple[str, str]:
    got = f"{who} got {signal}" if not shutdown.is_likely else f"{who} handles {signal}"
    if shutdown.child:
        child = as_text(shutdown.child)
        return (
            f"{got}, and its child {child} kept running: it is slow to shut down, or the signal was not passed on.",
            f"Start {child} with exec, so that it gets the signal. If it does and needs the time, {_LONGER}.",
        )
    if not shutdown.is_likely:
        used = f", using {shutdown.millicores}m of CPU" if shutdown.millicores else ""
        return f"{got} and was still at work{used}.", f"Make its shutdown shorter, or {_LONGER}."
    idle = " with next to no CPU" if shutdown.millicores is not None and shutdown.millicores < _BUSY_MILLICORES else ""
    return (
        f"{got} and kept running{idle}: its shutdown is slow, or its handler does not end it.",
        f"See in its log what it waits for, such as open connections. If it needs the time, {_LONGER}.",
    )


def _delay_in_words(shutdown: Shutdown, signal: str) -> tuple[str, str]:
    name, delay = shutdown.container, shutdown.delay_seconds
    took = f"took {duration_in_words(delay)} of the grace period before {signal} was sent" if delay else None
    if shutdown.reason == ShutdownReason.STOPPED_LAST:
        return (
            f"Container {name} is a native sidecar, which is stopped last. The other containers {took or 'still ran'}.",
            f"Make the other containers stop sooner, or {_LONGER}.",
        )
    running = "may have been running" if shutdown.is_likely else "was still running at the last look"
    return (
        f"The preStop hook of container {name} {took or f'{running}, and {signal} is sent only after it'}.",
        f"Make the hook shorter, or {_LONGER}, which has to cover both the hook and the shutdown.",
    )


def shutdown_in_words(shutdown: Shutdown) -> tuple[str, str]:
    """A sentence that says why, and the next step. Both fit a container that still runs, and one that was killed."""
    reason, signal = shutdown.reason, shutdown.signal or "SIGTERM"
    command = as_text(shutdown.command or "?")
    who = f"PID 1 ({command})" if shutdown.is_pid_1 is not False else f"The process {command}"
    who += f" of container {shutdown.container}"
    if reason == ShutdownReason.NO_HANDLER:
        if _is_shell(shutdown.command):
            step = f"Add a trap for {signal} that exits, or start the program with exec, so that it replaces the shell."
        else:
            step = f"Handle {signal} in the program, or start it under an init such as tini."
        return f"{who} has no handler for {signal}, so the kernel drops the signal.", step
    if reason == ShutdownReason.IGNORED:
        step = f"Make it exit on {signal}, or set the image's STOPSIGNAL to a signal on which it does."
        return f"{who} ignores {signal}.", step
    if reason == ShutdownReason.BLOCKED:
        return f"{who} blocks {signal}, and has left it pending.", f"Unblock {signal} in the program, and exit on it."
    if reason == ShutdownReason.NOT_PASSED_ON:
        child = as_text(shutdown.child or "its child")
        does = "catches" if shutdown.has_handler else "has no handler for"
        step = f"Start {child} directly or with exec, so that it gets the signal, or forward {signal} to it in a trap."
        if shutdown.child in _IDLERS:
            step = f"A shell runs a trap only between commands: run {child} in the background, wait for it, and exit in the trap."
        return f"{who} {does} {signal}, and does not pass it on to {child}.", step
    if reason == ShutdownReason.CANNOT_RUN:
        state, step = next((w for key, w in _HINDRANCES.items() if key == shutdown.hindrance), ("cannot run", ""))
        return f"{who} {state}, so it cannot act on {signal}.", step
    if reason in (ShutdownReason.HOOK, ShutdownReason.STOPPED_LAST):
        return _delay_in_words(shutdown, signal)
    if reason == ShutdownReason.SLOW:
        return _slow_in_words(shutdown, who, signal)
    return (
        f"Container {shutdown.container} kept running after it was asked to stop, and podthaw could not tell why.",
        f"Check that its first process exits on {signal}. If it needs the time, {_LONGER}.",
    )
