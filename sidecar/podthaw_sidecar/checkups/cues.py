"""When a container is worth a checkup.

A failing liveness probe does not show in a pod's status, and by the time of its kill the process may be gone in a
millisecond. So the checkup must come before, on a cue that costs a healthy container only a few comparisons:

    Young      once, just before its probe could first kill it
    Silent     it has a network probe, and has used no CPU for longer than that probe's period, so nobody answered
    Slowed     its pod has a condition that can make a probe fail
    Killed     its last run was killed, so this one may be too
    Unready    it is not ready, or it is an init container that runs on

Each cue that lasts or recurs asks for its next look after twice as long as the last time.
"""

from dataclasses import dataclass
from enum import Enum, auto

from podthaw.api import usage
from podthaw.explain.probes.node_view import check_of, failing_seconds
from podthaw.explain.probes.settings import first_kill_window
from podthaw.kube.pod_spec import ContainerSpec, Probe
from podthaw.kube.pods import ContainerStatus, Pod, bare_id
from podthaw_sidecar.sampler.view import PodView

_SLOWING = frozenset(
    (usage.HUNG, usage.MEMORY_STALLED, usage.LISTEN_OVERFLOW, usage.THROTTLED, usage.CPU_CONTENDED, usage.IO_STALLED)
)
_KILLED_EXIT_CODES = (137, 143)
_LEAD_SECONDS = 1.5  # a look must be over before the kill
_SILENCE_SLACK_SECONDS = 1  # the kubelet's timing, and the sampler's
_UNREADY_SECONDS = 10  # before the first look. Most starts are over by then
_MIN_GAP_SECONDS = 3
_MAX_UNREADY_GAP_SECONDS = 30
_MIN_KILLED_GAP_SECONDS = 10
_MAX_GAP_SECONDS = 900
_MAX_KILLED_SECONDS = 3600


class Cue(Enum):
    """The most urgent first."""

    YOUNG = auto()
    SILENT = auto()
    KILLED = auto()
    SLOWED = auto()
    UNREADY = auto()


@dataclass(slots=True)
class _Backoff:
    due: float
    gap: float


class Cues:
    """Of one run of a container. Times are seconds since boot."""

    def __init__(self, pod: Pod, spec: ContainerSpec, status: ContainerStatus, began: float, now: float) -> None:
        self.container_id = bare_id(status.container_id or "")
        self._began = began
        self._backoffs: dict[Cue, _Backoff] = {}
        self._cpu_ns: int | None = None
        self._cpu_moved_at = now
        self._last_sample: object = None
        self._is_silent_alone = False
        self._young_from = self._young_until = self._killed_until = 0.0
        self.killing_probe: Probe | None = None
        self.unready_since: float | None = None
        self.was_ready = False
        self._is_new = True
        self.update(pod, spec, status, now)
        last = status.last_state.terminated
        if last and last.exit_code in _KILLED_EXIT_CODES and not last.is_oom_kill:
            self.note_earlier_kill(last.seconds_run)

    def update(self, pod: Pod, spec: ContainerSpec, status: ContainerStatus, now: float) -> None:
        self.pod, self.spec = pod, spec
        is_starting = spec.startup_probe is not None and not status.started
        probe = spec.startup_probe if is_starting else spec.liveness_probe
        if probe and probe != self.killing_probe:
            # A liveness probe begins when the startup probe has passed. Its initial delay counts from the start.
            earliest, latest = first_kill_window(probe)
            late = 0.0 if self._is_new else max(0, now - self._began - probe.initial_delay_seconds)
            self._young_from = self._began + late + max(1, earliest - _LEAD_SECONDS)
            self._young_until = self._began + late + latest
        self.killing_probe = probe
        self._silence_seconds = None
        if probe and check_of(probe) and not is_starting:
            self._silence_seconds = probe.period_seconds + _SILENCE_SLACK_SECONDS
        self._has_siblings = len(pod.long_running_containers) > 1
        # A running init container can count as ready, though its pod waits for it.
        is_init = all(spec is not one for one in pod.long_running_containers)
        if status.ready and not is_init:
            self.unready_since = None
            self.was_ready = True
            self._backoffs.pop(Cue.UNREADY, None)
        elif self.unready_since is None:
            self.unready_since = now if self.was_ready else self._began
        self._is_new = False

    def note_earlier_kill(self, seconds_run: float | None) -> None:
        self._killed_until = self._began + min(_MAX_KILLED_SECONDS, 2 * (seconds_run or 0) + 60)

    def due(self, sampled: PodView, now: float) -> Cue | None:
        """It runs every few seconds for each container that has a probe, so it is written for speed."""
        if (probe := self.killing_probe) is not None:
            if self._young_from <= now < self._young_until:
                return Cue.YOUNG
            if now > self._began + probe.initial_delay_seconds:
                if self._is_silent(sampled, now) and self._may(Cue.SILENT, now):
                    return Cue.SILENT
                if self._young_until <= now < self._killed_until and self._may(Cue.KILLED, now):
                    return Cue.KILLED
                history = sampled.history
                tracked = history.conditions.tracked
                is_slowed = history.frozen_since is not None or (tracked and not _SLOWING.isdisjoint(tracked))
                if is_slowed and self._may(Cue.SLOWED, now):
                    return Cue.SLOWED
            else:
                self._cpu_moved_at = now
        since = self.unready_since
        if since is not None and now - since >= _UNREADY_SECONDS and self._may(Cue.UNREADY, now):
            return Cue.UNREADY
        return None

    def next_young_look(self, now: float) -> float | None:
        return self._young_from if self.killing_probe and now < self._young_from else None

    def _is_silent(self, sampled: PodView, now: float) -> bool:
        if self._silence_seconds is None or sampled.cpu_ns is None:
            self._cpu_moved_at = now
            return False
        if sampled.cpu_ns != self._cpu_ns:
            self._cpu_ns, self._cpu_moved_at = sampled.cpu_ns, now
        if self._has_siblings and sampled.history.samples[-1] is not self._last_sample:
            self._is_silent_alone = self._stood_still(sampled, self._silence_seconds)
        return self._is_silent_alone or now - self._cpu_moved_at > self._silence_seconds

    def _stood_still(self, sampled: PodView, seconds: float) -> bool:
        """Another container can keep the pod's counter moving. Its own is read only every 10 to 60 s."""
        samples = sampled.history.samples
        self._last_sample = samples[-1]
        if (latest := samples[-1].containers.get(self.container_id)) is None or latest.cpu_ns is None:
            return False
        earlier = next((one for one in reversed(samples) if samples[-1].at - one.at > seconds), None)
        own = earlier.containers.get(self.container_id) if earlier else None
        return own is not None and own.cpu_ns == latest.cpu_ns

    def _may(self, cue: Cue, now: float) -> bool:
        backoff = self._backoffs.get(cue)
        return backoff is None or now >= backoff.due

    def looked(self, cue: Cue, now: float) -> None:
        if cue == Cue.YOUNG:
            self._young_until = self._young_from
            return
        probe = self.killing_probe or Probe()
        longest: float = _MAX_GAP_SECONDS
        if cue == Cue.UNREADY:
            longest = _MAX_UNREADY_GAP_SECONDS
        elif cue == Cue.KILLED:  # so that one look falls among the failures that lead to the next kill
            longest = max(_MIN_KILLED_GAP_SECONDS, failing_seconds(probe) - probe.period_seconds)
        backoff = self._backoffs.get(cue)
        gap: float = max(_MIN_GAP_SECONDS, probe.period_seconds if cue != Cue.UNREADY else 0)
        if backoff and now - backoff.due < _MAX_GAP_SECONDS:  # a cue that has rested for long starts afresh
            gap = 2 * backoff.gap
        gap = min(gap, longest)
        self._backoffs[cue] = _Backoff(now + gap, gap)
