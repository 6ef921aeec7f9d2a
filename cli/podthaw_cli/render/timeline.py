"""The timeline of `why --since`, as text."""

from collections import Counter

from podthaw.explain.endings.brief import gravity
from podthaw.explain.past.entry import ROUTINE, Entry, EntryType
from podthaw.explain.pod_context import kubectl_name
from podthaw.text import clip, listing
from podthaw_cli.render.output import duration, say
from podthaw_cli.times import local_time, with_local_times

_MAX_LINES = 25
_MAX_SUMMARY = 150
_DAY = "%b %d"


def by_importance(entries: list[Entry]) -> list[int]:
    """The entries' indexes. Routine comes last, before it what has had a line already, the least grave, and the oldest."""
    seen: Counter[object] = Counter()
    ranks = []
    for entry in entries:
        key = entry.type, entry.subject, entry.reason
        is_a_repeat = seen[key] > 0 and entry.type != EntryType.ROLLOUT
        seen[key] += 1
        rank = -1 if entry.type in (EntryType.NODE, EntryType.ROLLOUT) else gravity(entry.reason)
        ranks.append((entry.type in ROUTINE, is_a_repeat, rank, -entry.at))
    return sorted(range(len(entries)), key=ranks.__getitem__)


def most_telling(entries: list[Entry]) -> list[Entry]:
    return [entries[index] for index in sorted(by_importance(entries)[:_MAX_LINES])]


def _how_often(entry: Entry) -> str:
    if entry.until is None:
        return ", and maybe before" if entry.is_at_least else ""
    is_same_day = local_time(entry.until, _DAY) == local_time(entry.at, _DAY)
    until = local_time(entry.until, "%H:%M:%S" if is_same_day else f"{_DAY} %H:%M:%S")
    if entry.times == 1:
        return f", for {duration(entry.until - entry.at)}"
    return f", {'at least ' if entry.is_at_least else ''}{entry.times:,} times until {until}"


def entry_in_words(entry: Entry, namespace: str | None, wide: bool = False) -> tuple[str, str]:
    """The object's name, and what happened to it."""
    subject = entry.subject
    name = kubectl_name(subject) + (f" -n {subject.namespace}" if subject.namespace not in (None, namespace) else "")
    summary = entry.summary if wide else clip(entry.summary, _MAX_SUMMARY)
    return name, summary + _how_often(entry)


def _print_entry(entry: Entry, namespace: str | None, wide: bool) -> None:
    name, summary = entry_in_words(entry, namespace, wide)
    say(f"  {local_time(entry.at, '%H:%M:%S')}  {name}: {summary}")
    if not wide:
        return
    pods = [pod for pod in entry.pods if pod != entry.subject.name]
    changes = entry.change.fields if entry.change else []
    for line in (entry.detail, pods and f"Pods: {listing(pods, 10)}", *(one for one in changes if one not in summary)):
        if line:
            say(f"            {with_local_times(line)}")


def print_timeline(entries: list[Entry], since: float, namespace: str | None, wide: bool) -> None:
    say()
    if not entries:
        say(f"Nothing is on record since {local_time(since)}.")
        return
    say(f"Timeline since {local_time(since)}:")
    shown = entries if wide else most_telling(entries)
    day = local_time(since, _DAY)
    for entry in shown:
        if (own_day := local_time(entry.at, _DAY)) != day:
            day = own_day
            say(f"  {day}")
        _print_entry(entry, namespace, wide)
    if len(shown) < len(entries):
        say(f"  And {len(entries) - len(shown):,} more: give -o wide for all.")
