"""The record of an ending in words, for `snapshots`, `describe` and `why -o wide`."""

from typing import NamedTuple

from podthaw.api.ending import EndedBy, Ending, Occurrence
from podthaw.api.record import parse_time
from podthaw.api.usage import PodSnapshot
from podthaw.explain.endings.brief import ENDED_BY, cause_in_brief, ending_in_brief
from podthaw.history.endings import MANY_WORKLOADS, occurrences_of
from podthaw_cli.render.description import print_last_minute
from podthaw_cli.render.output import format_age, print_table, say
from podthaw_cli.times import local_time


def _cause(ending: Ending) -> str:
    details = [ending.reason, ending.signal]
    if ending.exit_code is not None:
        details.append(f"exit code {ending.exit_code}")
    who = f"likely {ending.by}" if ending.is_likely else ending.by
    return f"{who} ({', '.join(filter(None, details))})" if any(details) else who


def when(stamp: str | None, now: float | None) -> str:
    """Saved objects have no clock, and so no ages."""
    if stamp is None:
        return "at an unknown time"
    return f"at {local_time(parse_time(stamp))}" if now is None else f"{format_age(stamp, now)} ago"


def _how_often(ending: Ending, now: float | None) -> str:
    if ending.count == 1:
        return when(ending.at, now)
    return f"{ending.count} times, first {when(ending.first_at, now)} and last {when(ending.at, now)}"


def _headline(snapshot: PodSnapshot, ending: Ending, now: float | None) -> str:
    spec = snapshot.spec
    if spec.workload == MANY_WORKLOADS:
        return f"{spec.namespace}: containers of many workloads Ended by {ending.by}, {_how_often(ending, now)}"
    workload = (spec.workload or spec.pod_name).removeprefix("Pod/")
    return f"{spec.namespace}/{workload}, container {ending.container}: Ended by {_cause(ending)}, {_how_often(ending, now)}"


def print_last_minute_of(snapshot: PodSnapshot, ending: Ending, is_the_one_told: bool = True) -> None:
    """A record keeps it only for its latest ending, which is named unless it is the one that was just told of."""
    which = "" if is_the_one_told else f" in {snapshot.spec.pod_name}, which ended that way {when(ending.at, None)}"
    print_last_minute(snapshot.status, f"container {ending.container}{which}")


def print_ending(snapshot: PodSnapshot, ending: Ending, used: str | None, now: float | None, in_full: bool) -> None:
    """`used` is the pod's CPU and memory just before, if they were measured."""
    spec = snapshot.spec
    say(_headline(snapshot, ending, now))
    which = "The last was in" if ending.count > 1 else "In"
    say(f"  {which} {spec.pod_name} on {spec.node_name}" + (f" ({used})." if used and not in_full else "."))
    if ending.message:
        say(f"  {ending.message}")
    if in_full:
        print_last_minute_of(snapshot, ending)
    if in_full and len(ending.recent) > 1:
        rows = [[local_time(parse_time(one.at)), one.pod_name, one.node_name] for one in reversed(ending.recent)]
        print_table(["ENDED", "POD", "NODE"], rows, indent="  ")


class LastEnding(NamedTuple):
    """Of one pod."""

    occurrence: Occurrence
    snapshot: PodSnapshot
    ending: Ending

    @property
    def has_details(self) -> bool:
        """Otherwise the message, the exit code and the last minute are those of another pod's ending."""
        return self.occurrence == self.ending.recent[-1]

    def sentences(self, now: float | None, is_oom_told: bool) -> list[str]:
        ending, workload = self.ending, self.snapshot.spec.workload
        if is_oom_told and ending.by == EndedBy.OOM_KILLER:
            return []
        if self.has_details:
            what = ending.message or f"{ending_in_brief(ending, self.snapshot.status)}."
        elif workload == MANY_WORKLOADS:
            what = f"a container {ENDED_BY.get(ending.by, 'ended')}."
        else:
            what = f"{cause_in_brief(ending)}."
        if ending.count > 1 and workload not in (None, MANY_WORKLOADS):
            what += f" {workload} has ended that way {ending.count} times, first {when(ending.first_at, now)}."
        return [f"Its last ending, {when(self.occurrence.at, now)}: {what}"]

    def print_last_minute(self) -> None:
        if self.has_details:
            say()
            print_last_minute(self.snapshot.status, f"container {self.ending.container} before its last ending")


def last_ending_of(pod_name: str, snapshots: list[PodSnapshot], since: float = 0) -> LastEnding | None:
    """`since` leaves out the endings of an earlier pod of the same name."""
    found = [
        LastEnding(occurrence, snapshot, snapshot.status.ending)
        for snapshot in snapshots
        for occurrence in occurrences_of(snapshot, pod_name)
        if snapshot.status.ending and parse_time(occurrence.at) >= since
    ]
    return max(found, key=lambda one: one.occurrence.at, default=None)
