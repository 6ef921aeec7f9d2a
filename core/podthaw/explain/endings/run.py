"""One run of a container that has ended: its times, and the signals and Events that belong to it."""

from functools import cached_property

from podthaw.api.record import unix_seconds
from podthaw.explain.endings.evidence import EndingEvidence
from podthaw.kube.objects import Event
from podthaw.kube.pod_spec import ContainerSpec
from podthaw.reading import Unread, value_or
from podthaw.usage.signals import ContainerSignals, SentSignal

SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGKILL, SIGUSR1, SIGUSR2, SIGTERM = 1, 2, 3, 6, 9, 10, 12, 15
SLACK_SECONDS = 5  # for the kubelet to act, and for times that are rounded to seconds
_LAST_SIGNAL = 64
_RELOAD_SIGNALS = (SIGHUP, SIGUSR1, SIGUSR2)
# Linux's numbers, which are not those of a laptop that reads a recording.
_SIGNAL_NAMES = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU "
    "XFSZ VTALRM PROF WINCH IO PWR SYS"
)


def signal_name(number: int) -> str:
    names = _SIGNAL_NAMES.split()
    return f"SIG{names[number - 1]}" if 0 < number <= len(names) else f"signal {number}"


def signal_of_exit_code(code: int | None) -> int | None:
    """The signal that the code would stand for. A program can also exit with such a code."""
    return code - 128 if code is not None and 128 < code <= 128 + _LAST_SIGNAL else None


class Run:
    """All times are Unix seconds, except those of the signals, which `seconds_before_end` takes."""

    def __init__(self, evidence: EndingEvidence, spec: ContainerSpec) -> None:
        self.evidence = evidence
        self.spec = spec
        self.pod = evidence.pod
        # For a container that was lost, the runtime or the kubelet makes up a code.
        self.code = None if evidence.terminated.was_lost else evidence.terminated.exit_code
        self.code_signal = signal_of_exit_code(self.code)
        self.trace: ContainerSignals = value_or(evidence.signals, ContainerSignals(is_complete=False))
        # Only then does a missing signal prove that none was sent.
        self.is_traced = self.trace.is_complete and self.trace.ended_at is not None
        started_at = unix_seconds(evidence.terminated.started_at)
        self.started_at = started_at if started_at and started_at > 0 else None
        self.ended_at = unix_seconds(evidence.terminated.finished_at)
        if self.trace.ended_at is not None and (self.ended_at is None or self.ended_at <= 0):
            self.ended_at = evidence.boot_time + self.trace.ended_at

    def seconds_before_end(self, since_boot: float) -> float:
        """0 if the time of the end is unknown."""
        if self.trace.ended_at is not None:
            return self.trace.ended_at - since_boot
        if self.ended_at is None:
            return 0
        return self.ended_at - self.evidence.boot_time - since_boot

    def died_of(self, number: int) -> bool:
        """Whether the first process can have been killed by that signal."""
        if self.code is None:
            return bool(self.trace.init_was_killed)
        return self.code_signal == number and self.trace.init_was_killed is not False

    @property
    def is_restarted_after_success(self) -> bool:
        if self.spec in self.pod.spec.init_containers:
            return self.is_native_sidecar
        return (self.spec.restart_policy or self.pod.spec.restart_policy) == "Always"

    @property
    def is_unwanted(self) -> bool:
        """By its exit code: it failed, or it is meant to keep running."""
        return self.code is not None and (self.code != 0 or self.is_restarted_after_success)

    @property
    def is_native_sidecar(self) -> bool:
        return self.spec.restart_policy == "Always" and self.spec in self.pod.spec.init_containers

    @cached_property
    def sent(self) -> list[SentSignal]:
        """Without those after the first process had died, with which the runtime clears away what is left."""
        ended_at = self.trace.ended_at
        return [signal for signal in self.trace.sent if ended_at is None or signal.at <= ended_at]

    @cached_property
    def stop_signal(self) -> SentSignal | None:
        """The runtime's request to stop. An image can choose any signal for it."""
        grace = self.pod.grace_seconds + SLACK_SECONDS
        for signal in self.sent:
            if signal.sender.is_runtime and signal.to_init and signal.number != SIGKILL:
                was_a_reload = signal.number in _RELOAD_SIGNALS and self.seconds_before_end(signal.at) > grace
                if not was_a_reload:
                    return signal
        return None

    @cached_property
    def runtime_kill(self) -> SentSignal | None:
        """The runtime also kills an exec probe that has timed out, but that is not the first process."""
        if not self.died_of(SIGKILL):
            return None
        return next((s for s in self.sent if s.sender.is_runtime and s.to_init and s.number == SIGKILL), None)

    @property
    def runtime_signal(self) -> SentSignal | None:
        return self.stop_signal or self.runtime_kill

    @property
    def stopped_at(self) -> float | None:
        """When the runtime first signalled it."""
        if self.runtime_signal is None or self.ended_at is None:
            return None
        return self.ended_at - self.seconds_before_end(self.runtime_signal.at)

    @property
    def may_have_been_stopped(self) -> bool:
        """A preStop hook can end the program before the runtime sends any signal."""
        return self.runtime_signal is not None or self.has_pre_stop_hook or not self.is_traced

    @property
    def has_pre_stop_hook(self) -> bool:
        return self.spec.lifecycle is not None and self.spec.lifecycle.pre_stop is not None

    @cached_property
    def pod_events(self) -> list[Event]:
        events = self.evidence.events
        return [] if events is None or isinstance(events, Unread) else events

    def events(self, reason: str) -> list[Event]:
        """Those of this container or the whole pod that were last seen during this run, the newest first."""
        found = [
            event
            for event in self.pod_events
            if event.reason == reason and event.container in (None, self.spec.name) and self._is_during(event)
        ]
        return sorted(found, key=lambda event: -event.last_seen)

    def _is_during(self, event: Event) -> bool:
        """The kill of the run before can lie in the second of this one's start."""
        if self.started_at is not None and event.last_seen <= self.started_at:
            return False
        first_seen = unix_seconds(event.first_timestamp or event.last_timestamp)
        return first_seen is None or self.ended_at is None or first_seen <= self.ended_at + 1
