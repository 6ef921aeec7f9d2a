"""What change in a pod is worth a write, and how soon.

Building a status is costly, so the test compares summaries: a few figures from the pod's frame. A change is material if
it exceeds its figure's threshold in `usage.figures`, and urgent if it raises an alarm. When the write budget is short,
the pod whose published status is the most wrong goes first.
"""

import math
from typing import NamedTuple

from podthaw.api.usage import DEAD_MOUNT, DISK_FILLING, HUNG, Pattern
from podthaw.usage.figures import FIGURES, differs
from podthaw.usage.frame import PodFrame

_MATERIAL = {figure.name: figure.material for figure in FIGURES if figure.material}
_BUSY_MILLICORES = 100
# Every pod is unchecked for these in its first seconds. That they were checked waits for the next write.
_CHECKED_LATE = {DISK_FILLING, HUNG, DEAD_MOUNT}
_HEAT = "heat"
_DOUBLED = 1.75  # less than 2, since the figure that was written can be a tenth too high
# These are added to both sides of a ratio, so that 1m against 3m is no large error.
_SMALL_MILLICORES = 20
_SMALL_BYTES = 4 << 20
_SMALL_PERCENT = 10
_MEMORY_WEIGHT = 2  # a change of memory tends to last, and one of the CPU tends to pass
OFF_BY_TWO = math.log(2)


class PodSummary(NamedTuple):
    """The few figures by which a pod's change is judged."""

    millicores: int | None
    working_set_bytes: int | None
    pattern: str | None
    oom_kills: int | None
    frozen: bool
    pinned: bool
    containers: frozenset[str]
    strained: bool  # throttled, or near its memory limit
    highest_millicores: int | None
    highest_working_set: int | None
    threads_found: bool  # among thousands of threads, the busy one is found well after the pod turns busy
    others: tuple[tuple[str, int | None], ...] = ()  # the figures with a material change that have no field here
    conditions: frozenset[str] = frozenset()  # other than Frozen and ThreadPinned
    unchecked: frozenset[str] = frozenset()
    gpu_percent: int | None = None
    gpu_memory_bytes: int | None = None
    storage_bytes: int = 0

    def get(self, name: str) -> int | None:
        value: int | None = getattr(self, name) if hasattr(self, name) else dict(self.others).get(name)
        return value

    @property
    def hot(self) -> bool:
        return self.pattern in (Pattern.SPIKE, Pattern.SUSTAINED)

    @property
    def notable(self) -> bool:
        return self.strained or bool(self.alarms)

    @property
    def alarms(self) -> set[str]:
        """What is wrong with the pod. Each further OOM kill is an alarm of its own."""
        alarms = set(self.conditions)
        if self.hot or self.pinned:
            alarms.add(_HEAT)
        if self.frozen:
            alarms.add("frozen")
        if self.oom_kills:
            alarms.add(f"kill {self.oom_kills}")
        return alarms


_OTHERS = [figure for figure in FIGURES if figure.material and figure.name not in PodSummary._fields]


def summarise_frame(frame: PodFrame) -> PodSummary:
    history, cpu, table = frame.history, frame.cpu, frame.table
    gpu_percent, gpu_memory_bytes = frame.gpu_total
    return PodSummary(
        millicores=cpu.millicores,
        working_set_bytes=frame.sample.pod.working_set_bytes,
        pattern=cpu.pattern,
        oom_kills=history.oom_kills,
        frozen=history.frozen,
        pinned=frame.pinned_thread is not None,
        containers=frozenset(frame.sample.containers),
        strained=any(cgroup.is_strained for cgroup in frame.cgroups.values()),
        highest_millicores=cpu.highest_millicores,
        highest_working_set=history.highest_working_set,
        threads_found=table is not None and any(process.threads for process in table.processes.values()),
        others=tuple((figure.name, figure.value_in(frame.pod)) for figure in _OTHERS),
        conditions=frame.raised,
        unchecked=history.conditions.unchecked or frozenset(),
        gpu_percent=gpu_percent,
        gpu_memory_bytes=gpu_memory_bytes,
        storage_bytes=history.disk.total_bytes if history.disk else 0,
    )


def _new_alarms(old: PodSummary | None, new: PodSummary) -> set[str]:
    """The alarms that call for a write at once."""
    if old is None:
        return new.alarms
    hotter = (new.hot and old.pattern not in (new.pattern, Pattern.SUSTAINED)) or (new.pinned and not old.pinned)
    alarms = new.alarms - old.alarms
    if hotter:
        alarms.add(_HEAT)
    return alarms


def is_material(old: PodSummary, new: PodSummary) -> bool:
    if old == new:
        return False
    found_the_busy_thread = new.threads_found and not old.threads_found and (new.millicores or 0) >= _BUSY_MILLICORES
    return (
        any(change.is_exceeded(old.get(name), new.get(name)) for name, change in _MATERIAL.items())
        or found_the_busy_thread
        or differs(old.gpu_percent, new.gpu_percent, 10, 0.1)
        or differs(old.gpu_memory_bytes, new.gpu_memory_bytes, 64 << 20, 0.1)
        or differs(old.storage_bytes, new.storage_bytes, 4 << 20, 0.1)
        or (old.pattern != new.pattern and (old.hot or new.hot))
        or old.containers != new.containers
        or old.conditions != new.conditions
        or bool(old.unchecked - new.unchecked - _CHECKED_LATE)
    )


def _distance(old: int | None, new: int | None, small: int) -> float:
    if old is None or new is None:
        return 0 if old == new else OFF_BY_TWO
    return abs(math.log((new + small) / (old + small)))


def _error(old: PodSummary, new: PodSummary) -> float:
    """How wrong the old summary has become, as the logarithm of a ratio."""
    if old == new:
        return 0
    flags_differ = (old.conditions, old.frozen, old.pinned) != (new.conditions, new.frozen, new.pinned)
    return max(
        _distance(old.millicores, new.millicores, _SMALL_MILLICORES),
        _MEMORY_WEIGHT * _distance(old.working_set_bytes, new.working_set_bytes, _SMALL_BYTES),
        _distance(old.highest_working_set, new.highest_working_set, _SMALL_BYTES),
        _distance(old.gpu_percent, new.gpu_percent, _SMALL_PERCENT),
        _distance(old.gpu_memory_bytes, new.gpu_memory_bytes, _SMALL_BYTES),
        2 * OFF_BY_TWO if flags_differ else 0,
        OFF_BY_TWO if old.containers != new.containers else 0,
    )


def _has_doubled(old: PodSummary | None, new: PodSummary) -> bool:
    was = old.working_set_bytes if old else None
    now = new.working_set_bytes or 0
    return was is not None and now >= max(_DOUBLED * was, was + _SMALL_BYTES)


class ChangeTracker:
    """How one pod has changed since it was last written."""

    __slots__ = ("_first", "_inherited", "_inherited_alarms", "_written", "due", "error", "grave", "latest", "urgent")

    def __init__(self, inherited: bool) -> None:
        """`inherited` is whether the pod was there before the sidecar."""
        self._inherited = inherited
        self._inherited_alarms: set[str] = set()
        self._first: PodSummary | None = None  # which stands in for what the sidecar before this one wrote
        self._written: PodSummary | None = None
        self.latest: PodSummary | None = None
        self.due = self.urgent = False
        self.grave = False  # urgent for more than heat
        self.error = 0.0

    def see(self, new: PodSummary) -> None:
        if self._inherited and self.latest is None:
            # What was already wrong at start-up waits its turn, or a restart of all sidecars would be a stampede.
            self._inherited_alarms = new.alarms
            self._first = new
        else:
            self._inherited_alarms &= new.alarms
        self.latest = new
        alarms = _new_alarms(self._written, new) - self._inherited_alarms
        shown = self._written or self._first
        newly_pinned = _HEAT in alarms and new.pinned
        self.grave = bool(alarms - {_HEAT}) or newly_pinned or _has_doubled(shown, new)
        self.urgent = self.grave or bool(alarms)
        self.due = self.urgent or self._written is None or is_material(self._written, new)
        self.error = _error(shown, new) if shown else 0
        if self._written is None:
            self.error = max(self.error, 2 * OFF_BY_TWO)

    def written(self) -> None:
        self._written = self.latest
        self._first = None
        self.error = 0
        self.due = self.urgent = self.grave = False
