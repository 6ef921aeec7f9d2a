"""What change in a pod is worth a write, and how soon."""

import math
from typing import NamedTuple

from podthaw.api.usage import Pattern
from podthaw.usage import gpus, rates
from podthaw.usage.figures import FIGURES, differs
from podthaw.usage.recent import PodHistory, window_of

_MATERIAL = {figure.name: figure.material for figure in FIGURES if figure.material}
_BUSY_MILLICORES = 100
_HEAT = "heat"
_DOUBLED = 1.75  # less than 2, since the figure that was written can be a tenth too high
_SMALL_MILLICORES, _SMALL_BYTES = 20, 4 << 20  # so that 1m against 3m is no large error
_SMALL_PERCENT = 10
_MEMORY_WEIGHT = 2  # a change of memory tends to last, and one of the CPU tends to pass
OFF_BY_TWO = math.log(2)


class Gist(NamedTuple):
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
    others: tuple[tuple[str, int | None], ...] = ()  # the figures with a material change that no rule needs by name
    conditions: frozenset[str] = frozenset()  # other than Frozen and ThreadPinned
    unchecked: frozenset[str] = frozenset()
    gpu_percent: int | None = None
    gpu_memory_bytes: int | None = None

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
        raised = {_HEAT: self.hot or self.pinned, "frozen": self.frozen, f"kill {self.oom_kills}": self.oom_kills}
        return {alarm for alarm, on in raised.items() if on} | self.conditions


_OTHERS = [figure for figure in FIGURES if figure.material and figure.name not in Gist._fields]


def gist(history: PodHistory, window: float, sustained_seconds: float) -> Gist:
    """Much cheaper than the whole status."""
    latest, millicores = history.samples[-1], rates.millicores(history.cpu.last(window))
    samples = window_of(history.samples, window)
    earlier = samples[0]
    pairs = [(earlier.pod, latest.pod), *((earlier.containers.get(key, c), c) for key, c in latest.containers.items())]
    strained = any(
        (now.throttled_periods or 0) - (before.throttled_periods or 0)
        > 0.25 * ((now.periods or 0) - (before.periods or 0))
        > 0
        or (now.limit_bytes and (now.working_set_bytes or 0) > 0.9 * now.limit_bytes)
        for before, now in pairs
    )
    gpu_percent, gpu_memory_bytes = gpus.added_up(history.gpus.uses if history.gpus else ())
    return Gist(
        millicores=millicores,
        working_set_bytes=latest.pod.working_set_bytes,
        pattern=history.cpu.pattern(millicores, sustained_seconds),
        oom_kills=history.oom_kills,
        frozen=history.frozen,
        pinned=history.pinned_thread(sustained_seconds) is not None,
        containers=frozenset(latest.containers),
        strained=strained,
        highest_millicores=history.highest_millicores,
        highest_working_set=history.highest_working_set,
        threads_found=any(process.threads for table in history.tables[-1:] for process in table.processes.values()),
        others=tuple((figure.name, figure.summarise([(s.at, s.pod) for s in samples])) for figure in _OTHERS),
        conditions=frozenset(history.conditions.raised),
        unchecked=history.conditions.unchecked or frozenset(),
        gpu_percent=gpu_percent,
        gpu_memory_bytes=gpu_memory_bytes,
    )


def news(old: Gist | None, new: Gist) -> set[str]:
    """The alarms that call for a write at once."""
    if old is None:
        return new.alarms
    hotter = (new.hot and old.pattern not in (new.pattern, Pattern.SUSTAINED)) or (new.pinned and not old.pinned)
    return (new.alarms - old.alarms) | ({_HEAT} if hotter else set())


def material(old: Gist, new: Gist) -> bool:
    found_the_busy_thread = new.threads_found and not old.threads_found and (new.millicores or 0) >= _BUSY_MILLICORES
    return (
        any(change.between(old.get(name), new.get(name)) for name, change in _MATERIAL.items())
        or found_the_busy_thread
        or differs(old.gpu_percent, new.gpu_percent, 10, 0.1)
        or differs(old.gpu_memory_bytes, new.gpu_memory_bytes, 64 << 20, 0.1)
        or (old.pattern != new.pattern and (old.hot or new.hot))
        or old.containers != new.containers
        or old.conditions != new.conditions
        or bool(old.unchecked - new.unchecked)
    )


def _distance(old: int | None, new: int | None, small: int) -> float:
    if old is None or new is None:
        return 0 if old == new else OFF_BY_TWO
    return abs(math.log((new + small) / (old + small)))


def error(old: Gist, new: Gist) -> float:
    """How wrong a reader of the old one is, as the logarithm of a ratio."""
    flags_differ = (old.conditions, old.frozen, old.pinned) != (new.conditions, new.frozen, new.pinned)
    return max(
        _distance(old.millicores, new.millicores, _SMALL_MILLICORES),
        _MEMORY_WEIGHT * _distance(old.working_set_bytes, new.working_set_bytes, _SMALL_BYTES),
        _distance(old.highest_working_set, new.highest_working_set, _SMALL_BYTES),
        _distance(old.gpu_percent, new.gpu_percent, _SMALL_PERCENT),
        _distance(old.gpu_memory_bytes, new.gpu_memory_bytes, _SMALL_BYTES),
        2 * OFF_BY_TWO * flags_differ,
        OFF_BY_TWO * (old.containers != new.containers),
    )


def _has_doubled(old: Gist | None, new: Gist) -> bool:
    was, now = old and old.working_set_bytes, new.working_set_bytes or 0
    return was is not None and now >= max(_DOUBLED * was, was + _SMALL_BYTES)


class Changes:
    """How one pod has changed since it was last written."""

    __slots__ = ("_first", "_inherited", "_old_news", "_written", "due", "error", "grave", "latest", "urgent")

    def __init__(self, inherited: bool) -> None:
        """`inherited` is whether the pod was there before the sidecar."""
        self._inherited = inherited
        self._old_news: set[str] = set()
        self._first: Gist | None = None  # which stands in for what the sidecar before this one wrote
        self._written: Gist | None = None
        self.latest: Gist | None = None
        self.due = self.urgent = False
        self.grave = False  # urgent for more than heat
        self.error = 0.0

    def see(self, new: Gist) -> None:
        # What was already wrong at start-up waits its turn, or a restart of all sidecars would be a stampede.
        is_start_up = self._inherited and self.latest is None
        self._old_news = new.alarms if is_start_up else self._old_news & new.alarms
        self._first, self.latest = new if is_start_up else self._first, new
        alarms, shown = news(self._written, new) - self._old_news, self._written or self._first
        newly_pinned = _HEAT in alarms and new.pinned
        self.grave = bool(alarms - {_HEAT}) or newly_pinned or _has_doubled(shown, new)
        self.urgent = self.grave or bool(alarms)
        self.due = self.urgent or self._written is None or material(self._written, new)
        self.error = max(error(shown, new) if shown else 0, 2 * OFF_BY_TWO * (self._written is None))

    def written(self) -> None:
        self._written, self._first, self.error = self.latest, None, 0
        self.due = self.urgent = self.grave = False
