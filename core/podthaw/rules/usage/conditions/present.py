"""The conditions that are present, as a status gives them."""

from podthaw.api.record import Condition, format_time
from podthaw.api.usage import CONDITIONS, FROZEN, THREAD_PINNED
from podthaw.rules.text import clip
from podthaw.rules.usage.history import HotThread, PodHistory
from podthaw.rules.usage.standing import Finding, Naming

_LONGEST_MESSAGE = 900
_FROZEN = "The pod's cgroup, or one inside it, is frozen. podthaw leaves it alone unless the pod is deleted."


def types_of(history: PodHistory, sustained_seconds: float) -> frozenset[str]:
    """Much cheaper than `conditions_of`."""
    own = {FROZEN: history.frozen, THREAD_PINNED: history.pinned_thread(sustained_seconds) is not None}
    return frozenset([*history.conditions.raised, *(kind for kind, present in own.items() if present)])


def _pinned(history: PodHistory, hot: HotThread) -> Finding:
    process, container_id = hot.process.stat, hot.process.container_id or ""
    limit = history.limit_millicores(container_id)
    at_limit = limit is not None and limit < 1000

    def words(naming: Naming) -> str:
        return (
            f"Thread {hot.thread.pid} ({hot.thread.command}) of process {process.pid} ({process.command}) in container "
            f"{naming.container_name(container_id)} has been pinned "
            f"{f'at the CPU limit of {limit}m' if at_limit else 'to a core'} "
            f"since {format_time((naming.boot_time or 0) + hot.burn.since)}."
        )

    return Finding("AtLimit" if at_limit else "AtCore", words)


def conditions_of(history: PodHistory, naming: Naming, sustained_seconds: float) -> list[Condition]:
    def condition(kind: str, reason: str, message: str, since: float) -> Condition:
        return Condition(
            kind, "True", reason, clip(message, _LONGEST_MESSAGE), format_time((naming.boot_time or 0) + since)
        )

    found = []
    for kind, standing in history.conditions.raised.items():
        message = standing.finding.words(naming)
        if history.conditions.is_easing(standing):
            found.append(condition(kind, "Easing", f"No longer seen, but a moment ago: {message}", standing.since))
        else:
            found.append(condition(kind, standing.finding.reason, message, standing.since))
    if history.frozen and history.frozen_since is not None:
        found.append(condition(FROZEN, "CgroupFrozen", _FROZEN, history.frozen_since))
    if hot := history.pinned_thread(sustained_seconds):
        pinned = _pinned(history, hot)
        found.append(condition(THREAD_PINNED, pinned.reason, pinned.words(naming), hot.burn.since))
    return sorted(found, key=lambda condition: list(CONDITIONS).index(condition.type))
