"""Follows what one pod's own object says is wrong with it, at next to no cost while nothing is."""

from podthaw.api.config import Intervals
from podthaw.api.pods import Pod
from podthaw.api.record import Condition
from podthaw.api.usage import STUCK_TERMINATING
from podthaw.rules.usage.pod_state import Patience, state_conditions


class StateWatch:
    __slots__ = ("_healthy", "conditions")

    def __init__(self) -> None:
        self._healthy: Pod | None = None  # a version of the object for which no passing of time raises anything
        self.conditions: list[Condition] = []

    @property
    def types(self) -> frozenset[str]:
        return frozenset(condition.type for condition in self.conditions)

    def update(self, pod: Pod, now: float, intervals: Intervals) -> bool:
        """Tells whether a state has come or gone."""
        if pod is self._healthy:
            return False
        before, found = self.types, state_conditions(pod, now, Patience.for_publishing(intervals))
        # A deleted pod keeps its states until it is stuck, so that an ordinary deletion costs no write.
        if pod.deadline is None or any(condition.type == STUCK_TERMINATING for condition in found):
            self.conditions = found
        self._healthy = pod if pod.deadline is None and not state_conditions(pod, now) else None
        return self.types != before
