"""Whether a workload has run well for long enough that its use can be taken for its need.

A pod that crashes, waits to become Ready or is frozen uses little, and so does one that has not yet met its daily peak.
Only the time since the workload's last trouble counts, in any of its pods and containers.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

from podthaw.api.record import format_time
from podthaw.api.usage import FROZEN, MEMORY_GROWING, MEMORY_STALLED, OOM_KILLED
from podthaw.rules.history.model import RESTARTED, WHOLE, Past, Step
from podthaw.rules.history.steps import merged
from podthaw.rules.text import count, length_of_time

ENOUGH_RUNS = 3
_NEVER_FINISH = ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController")
_TROUBLES = {
    OOM_KILLED: "OOM kill",
    RESTARTED: "restart",
    FROZEN: "freeze",
    MEMORY_GROWING: "steady growth of memory",
    MEMORY_STALLED: "stall for memory",
}


def has_succeeded(past: Past) -> bool:
    """A replica too can exit with 0, when it is evicted or its node shuts down."""
    return past.run.ending == "Succeeded" and (past.run.workload or "").partition("/")[0] not in _NEVER_FINISH


def watched_seconds(parts: Iterable[tuple[Step, int]]) -> int:
    """Of each step, the seconds after the time that comes with it. Pods that ran side by side count once."""
    seconds = end = 0
    for step, since in sorted(parts, key=lambda part: max(part[0].at, part[1])):
        start = max(step.at, since)
        seconds += max(0, min(step.seconds - (start - step.at), step.until - max(end, start)))
        end = max(end, step.until)
    return seconds


def _troubles(past: Past) -> Iterator[tuple[int, str]]:
    for mark in past.marks:
        if mark.type in _TROUBLES:
            yield mark.until, _TROUBLES[mark.type]
    if past.run.ending in ("Succeeded", "Failed") and not has_succeeded(past):
        ends = [steps[-1].until for steps in past.steps.values() if steps]
        yield max(ends, default=past.run.started_at or past.run.created_at or 0), "failed pod"


def _healthy_seconds(pasts: Iterable[Past], series: str, since: int) -> int:
    return watched_seconds(
        (merged(past.steps[series]), max(since, past.run.ready_at or 0))
        for past in pasts
        if past.steps.get(series) and not past.run.unready
    )


def too_little_running(pasts: Sequence[Past], container: str, is_init: bool, least_seconds: int) -> str | None:
    """Why the workload's pods have not shown enough of that container, or None if they have."""
    since, trouble = max((found for past in pasts for found in _troubles(past)), default=(0, ""))
    measured = [past for past in pasts if past.steps.get(container)]
    starts_since = [past for past in measured if past.steps[container][0].at >= since]
    successes = sum(map(has_succeeded, starts_since))
    seconds = _healthy_seconds(measured, container, since)
    if is_init and len(starts_since) >= ENOUGH_RUNS:  # it may run for only seconds, so its pods' time stands in
        seconds = max(seconds, _healthy_seconds(measured, WHOLE, since))
    if seconds >= max(1, least_seconds) or successes >= ENOUGH_RUNS:
        return None
    seen = f"it was seen to run well for {length_of_time(seconds, math.floor)}"
    if trouble:
        seen += f" since its workload's last {trouble}, at {format_time(since)}"
    if any(past.run.unready and not past.run.ending for past in measured):
        seen += ", and a pod is not Ready"
    needed = length_of_time(least_seconds)
    if any(has_succeeded(past) or (past.run.workload or "").startswith("Job/") for past in pasts):
        needed += f", or {count(ENOUGH_RUNS, 'run')} in a row that succeed"
    elif is_init:
        needed += f", which for an init container may be its pods' time once {ENOUGH_RUNS} have started"
    return f"{seen}. Lowering takes {needed}"
