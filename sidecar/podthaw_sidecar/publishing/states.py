"""Follows what one pod's own object says is wrong with it, at next to no cost while nothing changes."""

from podthaw.api.config import Intervals
from podthaw.api.pods import Pod
from podthaw.api.record import Condition
from podthaw.api.usage import STUCK_TERMINATING
from podthaw.rules.usage.pod_state import Patience, next_change_at, state_conditions


class StateWatch:
    __slots__ = ("_from", "_intervals", "_pod", "_until", "conditions")

    def __init__(self) -> None:
        # The conditions hold for this version of the object and of the settings, from and until these times.
        self._pod: Pod | None = None
        self._intervals: Intervals | None = None
        self._from = self._until = 0.0
        self.conditions: list[Condition] = []

    @property
    def types(self) -> frozenset[str]:
        return frozenset(condition.type for condition in self.conditions)

    def update(self, pod: Pod, now: float, intervals: Intervals) -> bool:
        """Tells whether a state has come or gone."""
        if pod is self._pod and intervals is self._intervals and self._from <= now < self._until:
            return False
        patience = Patience.for_publishing(intervals)
        before, found = self.types, state_conditions(pod, now, patience)
        # A deleted pod keeps its states until it is stuck, so that an ordinary deletion costs no write.
        if pod.deadline is None or any(condition.type == STUCK_TERMINATING for condition in found):
            self.conditions = found
        self._pod, self._intervals = pod, intervals
        self._from, self._until = now, next_change_at(pod, now, patience)
        return self.types != before
