"""One node's share of the cluster's write budget."""

from collections import deque

URGENT_ALLOWANCE = 6  # writes that a node may borrow, so that a pod that turns hot shows at any cluster size
HEAT_ALLOWANCE = 3  # of those, for heat alone. The rest is kept for conditions and for memory
NODE_SHARE = 0.2  # of a node's writes, that routine changes of its NodeUsage may take
BEHIND_SECONDS = 30  # a change that waits longer leaves a figure that is marked
EVIDENCE_SHARE = 0.1  # of the budget. The operator spends it, by the rate of its probes, where pods are stuck
_BURST_SECONDS = 10
_BRIEF_SECONDS, _MANY_BRIEF_PODS, _TURNOVER_SECONDS = 10, 20, 60
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 5, 120


class WriteBudget:
    """A token bucket that starts empty, at a random phase, so that a restart of all sidecars is no stampede."""

    def __init__(self, per_second: float, now: float, phase: float) -> None:
        self.per_second = per_second
        self._tokens, self._at = phase, now

    def _refill(self, now: float) -> None:
        most = max(1.0, self.per_second * _BURST_SECONDS)
        self._tokens, self._at = min(most, self._tokens + (now - self._at) * self.per_second), now

    def allows(self, now: float, urgent: bool = False, allowance: int = URGENT_ALLOWANCE) -> bool:
        self._refill(now)
        return self._tokens >= 1 - (allowance if urgent else 0)

    def spend(self, now: float) -> None:
        self._refill(now)
        self._tokens -= 1


def heartbeat_seconds(configured: float, objects: int, per_second: float) -> float:
    """Heartbeats may use half of the budget; the rest is for changes."""
    return max(configured, 2 * objects / per_second)


class Turnover:
    """Where many pods finish within seconds, a first status would be replaced by the final one before anyone read it."""

    def __init__(self) -> None:
        self._brief_ends: deque[float] = deque(maxlen=_MANY_BRIEF_PODS)

    def finished(self, began: float, now: float) -> None:
        if now - began < _BRIEF_SECONDS:
            self._brief_ends.append(now)

    def is_too_young(self, began: float, now: float) -> bool:
        is_high = len(self._brief_ends) == _MANY_BRIEF_PODS and now - self._brief_ends[0] < _TURNOVER_SECONDS
        return is_high and now - began < _BRIEF_SECONDS


class Retry:
    """When a refused write is next worth its share of the budget."""

    __slots__ = ("at", "refusals")

    def __init__(self) -> None:
        self.at, self.refusals = float("-inf"), 0

    def refused(self, now: float) -> None:
        self.at = now + min(_LONGEST_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** min(self.refusals, 10))
        self.refusals += 1

    def accepted(self) -> None:
        self.at, self.refusals = float("-inf"), 0
