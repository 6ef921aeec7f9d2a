"""One node's share of the cluster's write budget.

`publishing.writesPerSecond` is for all sidecars together. Each takes an equal share, so they need not talk to each
other, and the load on the API server does not grow with the cluster. An urgent write may borrow, and later ones repay it.
"""

from collections import deque

MAX_URGENT_DEBT = 6  # writes that a node may borrow, so that a pod that turns hot shows at any cluster size
MAX_HOT_CPU_DEBT = 3  # how many of those a hot CPU alone may borrow. The rest are for conditions and memory
NODE_SHARE = 0.2  # the part of a node's writes that routine changes of its NodeUsage may take
BEHIND_SECONDS = 30  # if a change waits longer to be written, the figure is marked as behind
EVIDENCE_SHARE = 0.1  # the part of the budget for evidence. The operator keeps to it by the rate of its probes
ENDING_SHARE = 0.4  # the part of a node's writes that endings may take, with what they cost the operator
REPEATED_KILL_SHARE = 0.2  # and the part for OOM kills of a workload that has just had one
_BURST_SECONDS = 10
# Turnover is high when this many pods, each shorter-lived than _BRIEF_SECONDS, finish within _TURNOVER_SECONDS.
_MANY_BRIEF_PODS = 20
_BRIEF_SECONDS = 10
_TURNOVER_SECONDS = 60
_FIRST_RETRY_SECONDS = 5
_MAX_RETRY_SECONDS = 120


class WriteBudget:
    """A token bucket that starts empty, at a random phase, so that a restart of all sidecars is no stampede."""

    def __init__(self, per_second: float, now: float, phase: float) -> None:
        self.per_second = per_second
        self._tokens = phase
        self._at = now

    def _refill(self, now: float) -> None:
        capacity = max(1.0, self.per_second * _BURST_SECONDS)
        self._tokens = min(capacity, self._tokens + (now - self._at) * self.per_second)
        self._at = now

    def allows(self, now: float, urgent: bool = False, allowance: int = MAX_URGENT_DEBT) -> bool:
        """True if there is a token. An urgent write may go up to `allowance` tokens into debt."""
        self._refill(now)
        return self._tokens >= 1 - (allowance if urgent else 0)

    def spend(self, now: float) -> None:
        self._refill(now)
        self._tokens -= 1


def heartbeat_seconds(configured: float, objects: int, per_second: float) -> float:
    """Heartbeats may use half of the budget; the rest is for changes."""
    return max(configured, 2 * objects / per_second)


class Turnover:
    """Notices when many pods finish within seconds of starting.

    A young pod's first status is then held back, since the final one would replace it before anyone read it.
    """

    def __init__(self) -> None:
        self._brief_ends: deque[float] = deque(maxlen=_MANY_BRIEF_PODS)

    def finished(self, began: float, now: float) -> None:
        if now - began < _BRIEF_SECONDS:
            self._brief_ends.append(now)

    def is_too_young(self, began: float, now: float) -> bool:
        is_high = len(self._brief_ends) == _MANY_BRIEF_PODS and now - self._brief_ends[0] < _TURNOVER_SECONDS
        return is_high and now - began < _BRIEF_SECONDS


class WriteBackoff:
    """Exponential backoff for a write that the API server refuses, so that it does not use up the budget."""

    __slots__ = ("at", "refusals")

    def __init__(self) -> None:
        self.at = float("-inf")
        self.refusals = 0

    def refused(self, now: float) -> None:
        self.at = now + min(_MAX_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** min(self.refusals, 10))
        self.refusals += 1

    def accepted(self) -> None:
        self.at = float("-inf")
        self.refusals = 0
