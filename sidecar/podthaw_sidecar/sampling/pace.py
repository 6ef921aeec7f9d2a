"""How often a pod is read. Counters are cumulative, so a steady pod gives the same averages when it is read less often.

What is spent on a pod follows the CPU time that the pod itself uses, and a change in its pace is looked at at once.
"""

from podthaw.rules.samples import PodSample
from podthaw.rules.usage.burn import hot_threshold
from podthaw.rules.usage.history import IDLE_NS

# Seconds between reads of all of a pod's cgroup files.
DETAIL_BUSY, DETAIL_QUIET, DETAIL_IDLE = 10, 30, 60
_BUSY_NS = 2_000_000_000  # used since the last such read
# A pod that runs has its processes read after either of these. Each batch of the history needs a reading.
_TABLE_NS, TABLE_SECONDS = 1_000_000_000, 10
TABLE_MEMORY_SHARE = 0.1  # a larger change of its memory has them read too
_CONTAINERS_PER_WEIGHT = 4
_NEARLY_HOT = 0.8
_FORGETTING = 0.25  # the weight of the latest reading in the usual pace
_ROUND_SECONDS = 5
_JITTER_SECONDS = 0.5


class Rounds:
    """Routine reads are gathered on every fifth second, since code that runs once a tick finds the CPU's caches cold."""

    __slots__ = ("_last", "is_on", "now")

    def __init__(self) -> None:
        self._last = self.now = float("-inf")
        self.is_on = False

    def tick(self, now: float) -> None:
        self.now, self.is_on = now, now - self._last > _ROUND_SECONDS - _JITTER_SECONDS
        self._last = now if self.is_on else self._last

    @staticmethod
    def earliest(deadline: float) -> float:
        return deadline - _ROUND_SECONDS + _JITTER_SECONDS

    def is_due(self, deadline: float) -> bool:
        """In the last round before the deadline, or at any tick after it."""
        return self.now > (self.earliest(deadline) if self.is_on else deadline - _JITTER_SECONDS)


class Pace:
    """Nanoseconds of CPU time a second."""

    __slots__ = ("_nearly_hot", "_usual", "busy_ns", "table_ns")

    def __init__(self) -> None:
        self._usual = self._nearly_hot = 0.0
        self.busy_ns, self.table_ns = _BUSY_NS, _TABLE_NS

    def follow(self, sample: PodSample) -> None:
        weight = max(1, len(sample.containers) // _CONTAINERS_PER_WEIGHT)  # each of them adds to the cost of a read
        self.busy_ns, self.table_ns = weight * _BUSY_NS, weight * _TABLE_NS
        limits = filter(None, (cgroup.limit_millicores for cgroup in (sample.pod, *sample.containers.values())))
        self._nearly_hot = _NEARLY_HOT * 1e6 * hot_threshold(min(limits, default=None))

    def is_stirring(self, rate: float) -> bool:
        """Takes the latest rate, and tells whether it is a leap or a fall, or high enough to be a pinned thread's."""
        usual = self._usual
        self._usual += _FORGETTING * (rate - usual)
        return rate >= self._nearly_hot or rate >= 2 * usual + IDLE_NS or 4 * rate + IDLE_NS / 2 < usual
