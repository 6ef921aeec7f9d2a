"""Follows the node's findings from one read to the next. It does no I/O, and its times are the API server's.

A finding is present from the read that finds it until the first read that does not, so a mended node is well at once.
If the same finding comes straight back, it is flapping, and from then on it ends only after a quiet minute.

A finding also leaves the present ones when its check can no longer judge it, or the sidecar restarts. Nobody has seen it
end, so it keeps its `since` if the next judgement finds it again. Whatever has left is kept for an hour.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from podthaw.api.node_health import TASKS_HUNG, NodeFinding
from podthaw.api.record import format_time, parse_time
from podthaw.explain.node_health.report import CheckResult, gravest_first

_RETURN_SECONDS = 120  # a finding that is back within this is flapping
_QUIET_SECONDS = 60
_KEEP_ENDED_SECONDS = 3600
_MAX_ENDED = 16


def main_culprit(finding: NodeFinding) -> object:
    """Without the PID and the figures, which change while the same one is to blame."""
    if not finding.culprits:
        return None
    culprit = finding.culprits[0]
    return culprit.pod or culprit.unit or culprit.command


@dataclass
class _Tracked:
    finding: NodeFinding
    found_at: float  # by the last read that found it
    check: str | None  # None if the sidecar before this one found it
    flapping: bool = False
    seen_to_end: bool = False
    is_from_this_boot: bool = True

    def is_about(self, finding: NodeFinding) -> bool:
        return (self.finding.type, self.finding.about) == (finding.type, finding.about)

    def is_same_trouble(self, finding: NodeFinding) -> bool:
        return (self.finding.reason, main_culprit(self.finding)) == (finding.reason, main_culprit(finding))


class FindingTracker:
    def __init__(self) -> None:
        self._present: list[_Tracked] = []
        self._ended: list[_Tracked] = []  # the latest first

    @property
    def raised(self) -> frozenset[str]:
        """The types that nobody has seen end."""
        interrupted = [tracked for tracked in self._ended if not tracked.seen_to_end]
        return frozenset(tracked.finding.type for tracked in self._present + interrupted)

    def recall(self, findings: Iterable[NodeFinding], written_at: float, booted_at: float) -> None:
        """Takes over what the sidecar before this one wrote last."""
        for finding in findings:
            found_at = parse_time(finding.ended_at) if finding.ended_at else written_at
            is_from_this_boot = found_at >= booted_at
            is_over = (finding.ended_at is not None and not finding.interrupted) or not is_from_this_boot
            self._end(_Tracked(finding, found_at, None, seen_to_end=is_over, is_from_this_boot=is_from_this_boot))

    def update(self, check: str, types: Collection[str], result: CheckResult, now: float) -> None:
        before = [tracked for tracked in self._present if tracked.check == check]
        after: list[_Tracked] = []
        for finding in gravest_first(result.findings):
            earlier = next((tracked for tracked in before if tracked.is_about(finding)), None)
            if earlier:
                before.remove(earlier)
                after.append(self._continued(earlier, finding, now))
            else:
                after.append(self._begun(check, finding, now))
        for missing in before:
            if missing.flapping and now - missing.found_at < _QUIET_SECONDS:
                missing.finding = replace(missing.finding, seconds_left=None, remedies=[])
                after.append(missing)
            else:
                self._end(missing)
        self._present = [tracked for tracked in self._present if tracked.check != check] + after
        judged = set(types) - set(result.unchecked)
        if judged and TASKS_HUNG in types:  # a known task is followed to its end, also once the kernel reports no more
            judged.add(TASKS_HUNG)
        for tracked in self._ended:
            if tracked.finding.type in judged and tracked.check in (check, None):
                tracked.seen_to_end = True

    def _continued(self, earlier: _Tracked, finding: NodeFinding, now: float) -> _Tracked:
        since = earlier.finding.since
        if finding.since and finding.reason != earlier.finding.reason:
            since = finding.since
        flapping = earlier.flapping and earlier.is_same_trouble(finding)
        return _Tracked(replace(finding, since=since), now, earlier.check, flapping)

    def _begun(self, check: str, finding: NodeFinding, now: float) -> _Tracked:
        new = _Tracked(replace(finding, since=finding.since or format_time(now)), now, check)
        last = next((tracked for tracked in self._ended if tracked.is_about(finding)), None)
        if last is None or not (last.is_from_this_boot and last.is_same_trouble(finding)):
            return new
        came_straight_back = now - last.found_at < _RETURN_SECONDS
        if came_straight_back or not last.seen_to_end:
            self._ended.remove(last)
            new.flapping = came_straight_back and last.check is not None
            if finding.since is None or not last.seen_to_end:
                new.finding.since = last.finding.since
        return new

    def _end(self, tracked: _Tracked) -> None:
        ended_at = format_time(tracked.found_at)
        tracked.finding = replace(tracked.finding, ended_at=ended_at, seconds_left=None, remedies=[])
        self._ended = sorted([tracked, *self._ended], key=lambda one: -one.found_at)
        if len(self._ended) > _MAX_ENDED:
            # One type that comes and goes must not push out the only trace of another.
            types = [one.finding.type for one in self._ended]
            commonest = max(reversed(types), key=types.count)
            self._ended.remove(next(one for one in reversed(self._ended) if one.finding.type == commonest))

    def findings(self, now: float) -> list[NodeFinding]:
        """The present ones, the gravest first, and then those that have ended. `seconds_left` counts from `now`."""
        self._ended = [tracked for tracked in self._ended if now - tracked.found_at < _KEEP_ENDED_SECONDS]
        present = []
        for tracked in self._present:
            finding = tracked.finding
            if finding.seconds_left is not None:
                finding = replace(finding, seconds_left=max(0, round(finding.seconds_left + tracked.found_at - now)))
            present.append(finding)
        ended = [replace(tracked.finding, interrupted=not tracked.seen_to_end) for tracked in self._ended]
        return gravest_first(present) + ended
