"""The conditions of a running pod, with the hysteresis that keeps them from flapping.

`explain.running` decides what is wrong at one moment. A condition is raised once it has been found for long enough, and
is cleared some time after it was last found. Until it is cleared, a status gives it the reason Easing.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from podthaw.api.record import format_time
from podthaw.api.sockets import Peer
from podthaw.kube.pods import Pod
from podthaw.text import short_id

_JITTER_SECONDS = 0.2


class MessageContext(NamedTuple):
    """What a message needs beyond the node's own readings: names from the API server, and the date."""

    pod: Pod | None = None
    boot_time: float | None = None
    pod_of: Callable[[str], Pod | None] = lambda uid: None  # by the UID in the cgroup's name

    def container_name(self, container_id: str) -> str:
        name = self.pod.container_names.get(container_id) if self.pod else None
        return name or short_id(container_id)

    def container_or_pod(self, container_id: str | None) -> str:
        return f"container {self.container_name(container_id)}" if container_id else "the pod"

    def at_time(self, since_boot: float) -> str:
        """The date, as the end of a sentence that may be read much later."""
        return "" if self.boot_time is None else f", at {format_time(self.boot_time + since_boot)}"


class ConditionFinding(Protocol):
    """The part of an `explain.finding.Finding` that a condition uses."""

    @property
    def reason(self) -> str: ...

    @property
    def blocker(self) -> str: ...

    @property
    def figures(self) -> Mapping[str, int]: ...

    @property
    def peers(self) -> tuple[Peer, ...]: ...


class TrackedCondition(NamedTuple):
    finding: ConditionFinding  # the latest
    message: Callable[[MessageContext], str]  # called only when a status is built
    since: float
    last_found_at: float
    raised: bool

    def lingers(self, now: float, linger_seconds: float) -> bool:
        """Whether it stays although it was not found this time."""
        return self.raised and now - self.last_found_at < linger_seconds


def track_condition(
    before: TrackedCondition | None,
    finding: ConditionFinding,
    message: Callable[[MessageContext], str],
    since: float | None,
    now: float,
    hold_seconds: float,
) -> TrackedCondition:
    """For a condition that was found just now. It is raised once it has been found for `hold_seconds` in a row."""
    if since is None:
        since = before.since if before else now
    lasted = max(0, now - since)  # a logged kill can be later than the last sample
    was_raised = before is not None and before.raised
    return TrackedCondition(finding, message, since, now, was_raised or lasted >= hold_seconds - _JITTER_SECONDS)


class PodConditions(NamedTuple):
    at: float = float("-inf")  # when they were last checked
    tracked: Mapping[str, TrackedCondition] = MappingProxyType({})  # by type, also those that are not raised yet
    unchecked: frozenset[str] | None = None  # None before the first check
    raised_types: frozenset[str] = frozenset()  # the keys of `raised`, which every reader of a frame asks for

    @property
    def raised(self) -> dict[str, TrackedCondition]:
        return {kind: condition for kind, condition in self.tracked.items() if condition.raised}

    def is_easing(self, condition: TrackedCondition) -> bool:
        return condition.last_found_at < self.at

    @property
    def figures(self) -> dict[str, int]:
        """What the current findings add to a status, by field."""
        figures: dict[str, int] = {}
        for condition in self.tracked.values():
            if condition.raised and not self.is_easing(condition):
                figures.update(condition.finding.figures)
        return figures
