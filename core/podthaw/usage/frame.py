"""A PodFrame holds one pod's figures at one tick of the sampler.

    PodHistory (raw readings) -> PodFrame -+-> the analyzers of conditions   explain.running
                                           +-> the PodUsage status           usage.status
                                           +-> the test for a change         the sidecar's publish.changes
                                           +-> the Prometheus series         the sidecar's publish.metrics
                                           +-> the stored history            the sidecar's history.resample

All five read the same frame, so they agree on the window, on each rate and on what is wrong with the pod.

A frame never changes, and any thread may read it. Most ticks have no reader for most pods, so a frame is made only on
demand, and each figure is derived when it is first read and then cached. The cached values are shared: do not change them.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter, methodcaller
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from podthaw.api.usage import FROZEN, THREAD_PINNED, Gpu, Pattern, Tasks
from podthaw.usage import gpus, rates
from podthaw.usage.node import NodeLoad
from podthaw.usage.processes import count_tasks, is_sandboxed, sandboxes
from podthaw.usage.recent import HotThread, PodHistory, window_of
from podthaw.usage.samples import CgroupSample, PodSample, ProcessSample, ProcessTable, TmpfsSample

_STRAINED_THROTTLED_SHARE = 0.25
_STRAINED_MEMORY_SHARE = 0.9


class CgroupFrame(Struct, frozen=True, gc=False):
    """The figures of a pod's own cgroup, or of one container's."""

    container_id: str | None  # None for the pod
    latest: CgroupSample
    samples: Sequence[PodSample]  # of the window
    table: ProcessTable | None  # the pod's latest. None if its processes cannot be read
    # The caches. A scrape makes a few hundred of these frames, and plain containers cost less than `cached_property`.
    _rates: dict[str, float | None] = field(default_factory=dict)
    _tasks: list[Tasks | None] = field(default_factory=list)

    def readings(self, counter: str) -> list[tuple[float, int | None]]:
        read = attrgetter(counter) if hasattr(self.latest, counter) else methodcaller("get", counter)
        if (key := self.container_id) is None:
            return [(sample.at, read(sample.pod)) for sample in self.samples]
        return [(sample.at, read(sample.containers[key])) for sample in self.samples if key in sample.containers]

    def rate(self, counter: str) -> float | None:
        """Per second, over the window."""
        if counter not in self._rates:
            self._rates[counter] = rates.per_second(rates.last_run(self.readings(counter)))
        return self._rates[counter]

    def share_of_time(self, microseconds: str) -> float | None:
        """From 0 to 1, for a counter of microseconds."""
        rate = self.rate(microseconds)
        return None if rate is None else min(1, rate / 1e6)

    def throttled_periods_in(self, periods: int) -> float | None:
        """How many of every so many quota periods were throttled: with 1 it is a share, and with 100 a percentage."""
        passed, throttled = self.rate("periods"), self.rate("throttled_periods")
        if passed is None or throttled is None:
            return None
        return min(periods, periods * throttled / passed) if passed else 0

    @property
    def is_strained(self) -> bool:
        """Throttled, or near its memory limit. Unlike a condition, this has no hysteresis."""
        latest = self.latest
        if latest.limit_bytes and (latest.working_set_bytes or 0) > _STRAINED_MEMORY_SHARE * latest.limit_bytes:
            return True
        is_new = self.container_id is not None and self.container_id not in self.samples[0].containers
        if is_new or not latest.throttled_periods:
            return False
        return (self.throttled_periods_in(1) or 0) > _STRAINED_THROTTLED_SHARE

    @property
    def cpu_ns(self) -> int | None:
        """The newest reading of the CPU counter. It is also read with the processes, which can be after the sample."""
        table = self.table
        if table and table.at >= self.samples[-1].at:
            return table.cpu_ns.get(self.container_id, self.latest.cpu_ns)
        return self.latest.cpu_ns

    @property
    def tasks(self) -> Tasks | None:
        if not self._tasks:
            self._tasks.append(count_tasks(self.table, self.container_id) if self.table else None)
        return self._tasks[0]

    @property
    def processes(self) -> list[ProcessSample]:
        if self.table is None:
            return []
        return [p for p in self.table.processes.values() if self.container_id in (None, p.container_id)]


class CpuFigures(NamedTuple):
    """Of a whole pod, from the counter that is polled at each tick."""

    millicores: int | None  # over the window
    pattern: Pattern | None
    highest_millicores: int | None


class PodFrame(Struct, frozen=True, dict=True):
    history: PodHistory  # holds at least one sample, and must not change while the frame is in use
    window: float = float("inf")
    sustained_seconds: float = 60
    uid: str = ""  # in the cgroup's name
    node: NodeLoad = NodeLoad()

    # The sampler adds a steady pod's CPU readings to its history only once a round. These bring it up to the tick.
    at: float = 0
    cpu_ns: int | None = None  # as last polled
    later_cpu: Sequence[rates.CounterPoint] = ()

    # Those of another frame with the same samples and processes, so that their figures are not derived again.
    known_cgroups: Mapping[str | None, CgroupFrame] | None = None

    @cached_property
    def cgroups(self) -> Mapping[str | None, CgroupFrame]:
        """Each container by its ID, and last the pod under None."""
        if self.known_cgroups:
            return self.known_cgroups
        samples, table = window_of(self.history.samples, self.window), self.table
        cgroups: dict[str | None, CgroupFrame] = {
            key: CgroupFrame(key, sample, samples, table) for key, sample in samples[-1].containers.items()
        }
        cgroups[None] = CgroupFrame(None, samples[-1].pod, samples, table)
        return cgroups

    @property
    def pod(self) -> CgroupFrame:
        return self.cgroups[None]

    @property
    def sample(self) -> PodSample:
        """The latest."""
        return self.history.samples[-1]

    @property
    def table(self) -> ProcessTable | None:
        """The latest. None if the processes cannot be read."""
        return self.history.tables[-1] if self.history.tables else None

    def timeline(self) -> PodHistory:
        """The history with every per-second CPU reading up to the tick.

        It is not cached: the readings take 5 KB for each pod, and the recorder asks for every pod's at once.
        """
        history = self.history.with_cpu_readings(self.later_cpu) if self.later_cpu else self.history
        latest = history.cpu.latest
        if self.cpu_ns is None or latest is None or latest[0] >= self.at:
            return history
        return history.idle_until(self.at)

    @cached_property
    def cpu(self) -> CpuFigures:
        timeline = self.timeline()
        millicores = rates.millicores(timeline.cpu.last(self.window))
        pattern = timeline.cpu.pattern(millicores, self.sustained_seconds)
        return CpuFigures(millicores, pattern, timeline.highest_millicores)

    @cached_property
    def sandboxes(self) -> set[str | None]:
        """The IDs of the containers that look like the pod's sandbox."""
        return sandboxes(self.table) if self.table else set()

    @property
    def has_sandboxed_runtime(self) -> bool:
        """Such as gVisor or Kata, under which the containers' cgroups are empty."""
        return self.table is not None and is_sandboxed(self.table)

    @property
    def tmpfs(self) -> Sequence[TmpfsSample] | None:
        """The largest first. None if the mounts cannot be read."""
        return self.history.tmpfs

    @property
    def gpus(self) -> list[Gpu]:
        return gpus.use_by_gpu(self.history.gpus) if self.history.gpus else []

    @property
    def gpu_total(self) -> tuple[int | None, int | None]:
        """The percent and the bytes, over all GPUs."""
        return gpus.total_gpu_use(self.history.gpus.uses) if self.history.gpus else (None, None)

    @property
    def pinned_thread(self) -> HotThread | None:
        return self._pinned_thread if self.history.hot_threads else None

    @cached_property
    def _pinned_thread(self) -> HotThread | None:
        return self.timeline().pinned_thread(self.sustained_seconds)

    @property
    def raised(self) -> frozenset[str]:
        """The types of the conditions that the analyzers have raised."""
        return self.history.conditions.raised_types

    @property
    def condition_types(self) -> frozenset[str]:
        """Also Frozen and ThreadPinned, which have no analyzer."""
        types = self.raised
        if self.history.frozen:
            types |= {FROZEN}
        if self.pinned_thread:
            types |= {THREAD_PINNED}
        return types

    def threshold(self, condition: str, to_raise: float, to_keep: float) -> float:
        """A condition that is raised stays at a lower level than it took to raise it."""
        return to_keep if condition in self.history.conditions.raised_types else to_raise

    def detached(self) -> "PodFrame":
        """A small copy that stays valid while the history goes on. See `PodHistory.trimmed`."""
        return replace(self, history=self.history.trimmed(), known_cgroups=self.cgroups)
