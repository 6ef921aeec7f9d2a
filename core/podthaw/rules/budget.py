"""One node's share of the cluster's write budget, and what is worth a write."""

from typing import NamedTuple

from podthaw.api.usage import Pattern

URGENT_ALLOWANCE = 6  # writes that a node may borrow, so that a pod that turns hot shows at any cluster size
EVIDENCE_SHARE = 0.1  # of the budget. The operator spends it, by the rate of its probes, where pods are stuck
_BURST_SECONDS = 10


class WriteBudget:
    """A token bucket that starts empty, at a random phase, so that a restart of all sidecars is no stampede."""

    def __init__(self, per_second: float, now: float, phase: float) -> None:
        self.per_second = per_second
        self._tokens, self._at = phase, now

    def _refill(self, now: float) -> None:
        most = max(1.0, self.per_second * _BURST_SECONDS)
        self._tokens, self._at = min(most, self._tokens + (now - self._at) * self.per_second), now

    def allows(self, now: float, urgent: bool = False) -> bool:
        self._refill(now)
        return self._tokens >= 1 - (URGENT_ALLOWANCE if urgent else 0)

    def spend(self, now: float) -> None:
        self._refill(now)
        self._tokens -= 1


def heartbeat_seconds(configured: float, objects: int, per_second: float) -> float:
    """Heartbeats may use half of the budget; the rest is for changes."""
    return max(configured, 2 * objects / per_second)


class Gist(NamedTuple):
    """The few figures by which a pod's change is judged."""

    millicores: int | None
    working_set_bytes: int | None
    pattern: str | None
    oom_kills: int | None
    flags: tuple[bool, ...]
    containers: frozenset[str]
    strained: bool  # throttled, or near its memory limit
    highest_millicores: int | None
    highest_working_set: int | None
    threads_found: bool  # among thousands of threads, the busy one is found well after the pod turns busy

    @property
    def hot(self) -> bool:
        return self.pattern in (Pattern.SPIKE, Pattern.SUSTAINED)

    @property
    def notable(self) -> bool:
        return self.hot or self.strained or bool(self.oom_kills) or any(self.flags)


def differs(old: int | None, new: int | None, least: int, share: float) -> bool:
    if old is None or new is None:
        return old != new
    return abs(new - old) > max(least, share * max(old, new))


def urgent(old: Gist | None, new: Gist) -> bool:
    if old is None:
        return new.hot or any(new.flags)
    raised = any(now and not before for before, now in zip(old.flags, new.flags, strict=True))
    heated = new.hot and new.pattern != old.pattern and old.pattern != Pattern.SUSTAINED
    return heated or (new.oom_kills or 0) > (old.oom_kills or 0) or raised


def material(old: Gist, new: Gist) -> bool:
    return (
        differs(old.millicores, new.millicores, 15, 0.08)
        or differs(old.working_set_bytes, new.working_set_bytes, 4 << 20, 0.1)
        or differs(old.highest_millicores or 0, new.highest_millicores or 0, 15, 0.08)
        or differs(old.highest_working_set, new.highest_working_set, 4 << 20, 0.1)
        or (new.threads_found and not old.threads_found and (new.millicores or 0) >= 100)
        or (old.pattern != new.pattern and (old.hot or new.hot))
        or (old.oom_kills, old.flags, old.containers) != (new.oom_kills, new.flags, new.containers)
    )
