"""One line of the timeline, and how repeats are folded into one."""

from collections.abc import Hashable, Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from podthaw.bundle.model import Subject
from podthaw.explain.finding import Change

BURST_SECONDS = 1800  # repeats that are further apart get a line each


class EntryType(StrEnum):
    """In the order in which things of the same second are told: causes before their effects."""

    NODE = "Node"
    ROLLOUT = "Rollout"
    CONDITION = "Condition"
    ENDING = "Ending"
    JOB_FAILED = "JobFailed"
    DELETED = "Deleted"
    COMPLETED = "Completed"


ROUTINE = (EntryType.DELETED, EntryType.COMPLETED)


class Entry(Struct, frozen=True):
    at: float
    type: EntryType
    subject: Subject
    summary: str  # follows the subject's name, and has no full stop
    reason: str = ""  # one word: who ended a container, or a condition's type
    until: float | None = None  # the last repeat, or the end of a condition
    times: int = 1
    is_at_least: bool = False
    pods: tuple[str, ...] = ()
    change: Change | None = None
    detail: str = ""  # whole sentences, of the last repeat
    cause: str = ""  # what its repeats share, where the summary also has a fact of the last one


def _joined(burst: list[Entry]) -> Entry:
    if len(burst) == 1:
        return burst[0]
    return replace(
        burst[-1],
        at=burst[0].at,
        until=max(entry.until or entry.at for entry in burst),
        times=sum(entry.times for entry in burst),
        is_at_least=any(entry.is_at_least for entry in burst),
        pods=tuple(dict.fromkeys(pod for entry in burst for pod in entry.pods)),
    )


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    types = list(EntryType)
    return sorted(entries, key=lambda e: (int(e.at), types.index(e.type), e.subject.namespace or "", e.subject.name))


def folded(entries: Iterable[Entry]) -> list[Entry]:
    """In order. A CronJob's completions are one line however far apart they are, and a rollout is never folded."""
    bursts: list[list[Entry]] = []
    latest: dict[Hashable, tuple[list[Entry], float]] = {}
    for entry in in_order(entries):
        key = entry.type, entry.subject, entry.cause or entry.summary
        burst, until = latest.get(key, ([], 0.0))
        continues = entry.type == EntryType.COMPLETED or entry.at - until <= BURST_SECONDS
        if not (burst and continues) or entry.type == EntryType.ROLLOUT:
            burst = []
            bursts.append(burst)
        burst.append(entry)
        latest[key] = burst, max(until, entry.until or entry.at)
    return list(map(_joined, bursts))
