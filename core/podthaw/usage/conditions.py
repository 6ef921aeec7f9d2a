"""Which conditions stand for a pod, with the hysteresis that keeps one from coming and going."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from podthaw.api.record import format_time
from podthaw.kube.pods import Pod
from podthaw.text import short_id

_NOTHING: Mapping[str, int] = MappingProxyType({})


class Naming(NamedTuple):
    """What a message needs beyond the node's own readings."""

    pod: Pod | None = None
    boot_time: float | None = None
    pod_of: Callable[[str], Pod | None] = lambda uid: None  # by the UID in the cgroup's name

    def container_name(self, container_id: str) -> str:
        return (self.pod.container_names.get(container_id) if self.pod else None) or short_id(container_id)

    def time(self, since_boot: float) -> str:
        """For the end of a sentence that may be read much later."""
        return "" if self.boot_time is None else f", at {format_time(self.boot_time + since_boot)}"

    def subject(self, container_id: str | None) -> str:
        return f"container {self.container_name(container_id)}" if container_id else "the pod"


class Finding(NamedTuple):
    reason: str
    words: Callable[[Naming], str]  # called only when a status is built
    figures: Mapping[str, int] = _NOTHING  # for the status, by field
    since: float | None = None  # where that is not when it was first found


class Standing(NamedTuple):
    finding: Finding
    since: float
    found_at: float  # last
    raised: bool


class Conditions(NamedTuple):
    at: float = float("-inf")
    standings: Mapping[str, Standing] = MappingProxyType({})  # by type, also those not raised yet
    unchecked: frozenset[str] | None = None  # None until they are judged

    @property
    def raised(self) -> dict[str, Standing]:
        return {kind: standing for kind, standing in self.standings.items() if standing.raised}

    def is_easing(self, standing: Standing) -> bool:
        return standing.found_at < self.at

    @property
    def figures(self) -> dict[str, int]:
        current = (standing for standing in self.raised.values() if not self.is_easing(standing))
        return {field: value for standing in current for field, value in standing.finding.figures.items()}


def advance(old: Standing | None, finding: Finding | None, now: float, hold: float, linger: float) -> Standing | None:
    """It is raised once it has been found for `hold` seconds in a row, and goes `linger` seconds after it last was."""
    if finding is None:
        return old if old and old.raised and now - old.found_at < linger else None
    since = finding.since if finding.since is not None else old.since if old else now
    lasted = max(0, now - since)  # a logged kill can be later than the last sample
    return Standing(finding, since, now, bool(old and old.raised) or lasted >= hold - 0.2)
