"""One run of a container that has ended: its times, and the signals and Events that belong to it."""

from datetime import datetime, timedelta
from functools import cached_property

from msgspec.structs import replace

from podthaw.api.record import unix_seconds
from podthaw.explain.endings.evidence import EndingEvidence
from podthaw.kube.objects import Event
from podthaw.kube.pod_spec import ContainerSpec
from podthaw.reading import Unread, value_or
from podthaw.usage.signals import ContainerSignals, SentSignal

SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGKILL, SIGUSR1, SIGUSR2, SIGTERM = 1, 2, 3, 6, 9, 10, 12, 15
SLACK_SECONDS = 5  # for the kubelet to act, and for times that are rounded to seconds
# The reason that the kubelet gives a container which it has removed for the restart rule RestartAllContainers.
RESTARTING_ALL = "RestartingAllContainers"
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
    """Times are Unix seconds by the API server's clock, except those of the signals, which `seconds_before_end` takes."""

    def __init__(self, evidence: EndingEvidence, spec: ContainerSpec) -> None:
        self.evidence = evidence
        self.spec = spec
        self.pod = evidence.pod
        terminated = evidence.terminated
        has_a_made_up_code = terminated.was_lost or terminated.reason == RESTARTING_ALL
        self.code = None if has_a_made_up_code else terminated.exit_code
        self.code_signal = signal_of_exit_code(self.code)
        self.trace: ContainerSignals = value_or(evidence.signals, ContainerSignals(is_complete=False))
        # Only then does a missing signal prove that none was sent.
        self.is_traced = self.trace.is_complete and self.trace.ended_at is not None
        self.started_at = self.kubelets_time(terminated.started_at)
        self.ended_at = self.kubelets_time(terminated.finished_at)
        if self.ended_at is None and self.trace.ended_at is not None:
            self.ended_at = evidence.boot_time + self.trace.ended_at

    def kubelets_time(self, stamp: datetime | None) -> float | None:
        """Converts it from the node's clock. The runtime gives 1970 for a time that it does not know."""
        seconds = unix_seconds(stamp)
        return seconds + self.evidence.clock_skew if seconds and seconds > 0 else None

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
    def restart_policy(self) -> str | None:
        return self.spec.restart_policy or self.pod.spec.restart_policy

    @property
    def is_restarted_after_success(self) -> bool:
        if self.spec in self.pod.spec.init_containers:
            return self.is_native_sidecar
        return self.restart_policy == "Always"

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
        """The runtime's request to stop. An image can choose any signal for it.

        One that the container outlived by more than its grace period, with no SIGKILL, was a reload or was given up.
        """
        grace = max(self.pod.grace_seconds, self.spec.probe_grace_seconds or 0) + SLACK_SECONDS
        was_pursued = self.runtime_kill is not None or self.pod.deadline is not None
        for signal in self.sent:
            if signal.sender.is_runtime and signal.to_init and signal.number != SIGKILL:
                is_recent = self.seconds_before_end(signal.at) <= grace
                if is_recent or (was_pursued and signal.number not in _RELOAD_SIGNALS):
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
        """Those that the rules read are the kubelet's, so their times are converted."""
        events = self.evidence.events
        if events is None or isinstance(events, Unread):
            return []
        skew = timedelta(seconds=self.evidence.clock_skew)
        return [
            replace(
                event,
                first_timestamp=event.first_timestamp and event.first_timestamp + skew,
                last_timestamp=event.last_timestamp and event.last_timestamp + skew,
            )
            for event in events
        ]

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
