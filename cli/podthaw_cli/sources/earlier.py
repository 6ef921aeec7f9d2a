"""The pods as they were at a moment of the past."""

from podthaw.api.history import HistorySpec
from podthaw.api.record import format_time
from podthaw.api.usage import PodUsage
from podthaw.errors import UnusableInput
from podthaw.rules.history.moment import WINDOW_SECONDS, usage_at
from podthaw.rules.text import length_of_time
from podthaw_cli.scope import Scope
from podthaw_cli.sources.source import Source
from podthaw_cli.times import local, parse_moment


def present_of(source: Source) -> float:
    if (now := source.now()) is None:
        raise UnusableInput(
            f"there is no history {source.where}: it takes a cluster, or podthaw capture --node --since"
        )
    return now


class Earlier:
    def __init__(self, source: Source, scope: Scope, text: str, margin: int = 0) -> None:
        """`margin` is how many seconds before and after it are wanted too."""
        now = present_of(source)
        self.at = parse_moment("--at", text, now)
        self.first, self.last = self.at - margin, max(self.at, min(int(now), self.at + margin))
        since, points = self.first - WINDOW_SECONDS, self.last - self.first + WINDOW_SECONDS
        answers = source.past(HistorySpec(format_time(since), format_time(self.last), points, scope.pod))
        self._pasts = answers.pasts()
        longest = max((usage.status.window_seconds or 0 for usage in self.usages(self.at)), default=0)
        averaged = f", averaged over up to {length_of_time(longest)}" * (longest > 2 * WINDOW_SECONDS)
        source.notices += [
            f"As of {local(self.at)}{averaged}.",
            *answers.notices(since, self.last),
            *answers.late_start(self.at - 60),
        ]

    def usages(self, at: int) -> list[PodUsage]:
        return [usage for node, past in self._pasts if (usage := usage_at(past, node, at))]
