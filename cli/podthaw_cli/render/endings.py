"""The record of an ending in words, for `snapshots` and `describe`."""

from podthaw.api.ending import EndedBy, Ending
from podthaw.api.record import parse_time
from podthaw.api.usage import PodSnapshot
from podthaw.history.endings import MANY_WORKLOADS, occurrences_of
from podthaw_cli.render.output import format_age, print_table, say
from podthaw_cli.times import local_time


def _cause(ending: Ending) -> str:
    details = [ending.reason, ending.signal]
    if ending.exit_code is not None:
        details.append(f"exit code {ending.exit_code}")
    who = f"likely {ending.by}" if ending.is_likely else ending.by
    return f"{who} ({', '.join(filter(None, details))})" if any(details) else who


def _how_often(ending: Ending, now: float | None) -> str:
    last = format_age(ending.at, now)
    if ending.count == 1:
        return f"{last} ago"
    return f"{ending.count} times, first {format_age(ending.first_at, now)} ago and last {last} ago"


def _headline(snapshot: PodSnapshot, ending: Ending, now: float | None) -> str:
    spec = snapshot.spec
    if spec.workload == MANY_WORKLOADS:
        return f"{spec.namespace}: containers of many workloads Ended by {ending.by}, {_how_often(ending, now)}"
    workload = (spec.workload or spec.pod_name).removeprefix("Pod/")
    return f"{spec.namespace}/{workload}, container {ending.container}: Ended by {_cause(ending)}, {_how_often(ending, now)}"


def print_ending(snapshot: PodSnapshot, ending: Ending, used: str | None, now: float | None, in_full: bool) -> None:
    """`used` is the pod's CPU and memory just before, if they were measured."""
    spec = snapshot.spec
    say(_headline(snapshot, ending, now))
    which = "The last was in" if ending.count > 1 else "In"
    say(f"  {which} {spec.pod_name} on {spec.node_name}" + (f" ({used})." if used else "."))
    if ending.message:
        say(f"  {ending.message}")
    if in_full and len(ending.recent) > 1:
        rows = [[local_time(parse_time(one.at)), one.pod_name, one.node_name] for one in reversed(ending.recent)]
        print_table(["ENDED", "POD", "NODE"], rows, indent="  ")


def last_ending_of(
    pod_name: str, snapshots: list[PodSnapshot], now: float | None, is_oom_told: bool, since: float = 0
) -> list[str]:
    """No sentence, or one. `since` leaves out the endings of an earlier pod of the same name."""
    found = [
        (occurrence, snapshot, snapshot.status.ending)
        for snapshot in snapshots
        for occurrence in occurrences_of(snapshot, pod_name)
        if snapshot.status.ending and parse_time(occurrence.at) >= since
    ]
    if not found:
        return []
    occurrence, snapshot, ending = max(found, key=lambda one: one[0].at)
    if is_oom_told and ending.by == EndedBy.OOM_KILLER:
        return []
    workload = snapshot.spec.workload or ""
    start = f"Its last ending, {format_age(occurrence.at, now)} ago"
    if workload == MANY_WORKLOADS and occurrence != ending.recent[-1]:
        return [f"{start}: a container was ended by {ending.by}."]
    if occurrence == ending.recent[-1]:
        sentence = f"{start}: {ending.message or f'container {ending.container} was ended by {_cause(ending)}.'}"
    else:  # the message and the exit code are those of another pod's ending
        reason = f" ({ending.reason})" if ending.reason else ""
        sentence = f"{start}: container {ending.container} was ended by {ending.by}{reason}."
    if ending.count > 1 and workload != MANY_WORKLOADS:
        sentence += f" {workload} has ended that way {ending.count} times in {format_age(ending.first_at, now)}."
    return [sentence]
