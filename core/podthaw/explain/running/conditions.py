"""Every rule about a running pod. Frozen and ThreadPinned have none: they follow from the history itself."""

from collections.abc import Callable
from typing import NamedTuple

from podthaw.api import usage
from podthaw.explain.running import exhaustion, memory, slowness
from podthaw.usage.conditions import Conditions, advance
from podthaw.usage.frame import UNKNOWN, Answer, PodFrame
from podthaw.usage.node import Surroundings
from podthaw.usage.recent import PodHistory, window_of


class Rule(NamedTuple):
    type: str
    judge: Callable[[PodFrame], Answer]
    must_last: bool = False  # a start-up or a single burst is throttled or stalled too
    linger_seconds: float = 45


RULES = (
    Rule(usage.OOM_KILLED, memory.oom_killed, linger_seconds=0),
    Rule(usage.NEAR_MEMORY_LIMIT, memory.near_memory_limit),
    Rule(usage.MEMORY_GROWING, memory.memory_growing),
    Rule(usage.MEMORY_STALLED, memory.memory_stalled, must_last=True),
    Rule(usage.TMPFS_FULL, memory.tmpfs_full),
    Rule(usage.NEAR_OPEN_FILES_LIMIT, exhaustion.near_open_files_limit),
    Rule(usage.NEAR_TASK_LIMIT, exhaustion.near_task_limit),
    Rule(usage.THROTTLED, slowness.throttled, must_last=True),
    Rule(usage.CPU_CONTENDED, slowness.cpu_contended, must_last=True),
    Rule(usage.IO_STALLED, slowness.io_stalled, must_last=True),
    Rule(usage.ZOMBIES_PILING, exhaustion.zombies_piling),
    Rule(usage.GPU_IDLE, exhaustion.gpu_idle, linger_seconds=0),
)


def judge(uid: str, history: PodHistory, node: Surroundings, window: float, hold_seconds: float) -> None:
    """After each sample, once the processes have been read too. `hold_seconds` is how long a stall must last."""
    memory.follow_trends(history)
    latest, before = history.samples[-1], history.conditions.standings
    look = PodFrame(uid, history, window_of(history.samples, window), node)
    standings, unchecked = {}, set()
    for rule in RULES:
        old = before.get(rule.type)
        answer = rule.judge(look._replace(flagged=True) if old and old.raised else look)
        finding, hold = None if answer is UNKNOWN else answer, hold_seconds if rule.must_last else 0
        if answer is UNKNOWN:
            unchecked.add(rule.type)
        if (old or finding) and (new := advance(old, finding, latest.at, hold, rule.linger_seconds)):
            standings[rule.type] = new
    if latest.pod.frozen is None:
        unchecked.add(usage.FROZEN)
    if not history.tables:
        unchecked.add(usage.THREAD_PINNED)
    history.conditions = Conditions(latest.at, standings, frozenset(unchecked))
