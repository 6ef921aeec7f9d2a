"""What change in a pod is worth a write, and how soon."""

from typing import NamedTuple

from podthaw.api.usage import Pattern
from podthaw.rules import rates
from podthaw.rules.history import PodHistory, window_of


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


def gist(history: PodHistory, window: float, sustained_seconds: float) -> Gist:
    """Much cheaper than the whole status."""
    latest, millicores = history.samples[-1], rates.millicores(history.cpu.last(window))
    earlier = window_of(history.samples, window)[0]
    pairs = [(earlier.pod, latest.pod), *((earlier.containers.get(key, c), c) for key, c in latest.containers.items())]
    strained = any(
        (now.throttled_periods or 0) - (before.throttled_periods or 0)
        > 0.25 * ((now.periods or 0) - (before.periods or 0))
        > 0
        or (now.limit_bytes and (now.working_set_bytes or 0) > 0.9 * now.limit_bytes)
        for before, now in pairs
    )
    return Gist(
        millicores,
        latest.pod.working_set_bytes,
        history.cpu.pattern(millicores, sustained_seconds),
        history.oom_kills,
        (history.frozen, history.pinned_thread(sustained_seconds) is not None),
        frozenset(latest.containers),
        strained,
        history.highest_millicores,
        history.highest_working_set,
        any(process.threads for table in history.tables[-1:] for process in table.processes.values()),
    )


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
