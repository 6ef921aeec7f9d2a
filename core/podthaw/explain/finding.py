"""A Finding is one thing that is wrong, and what to do about it. Every analyzer answers in this form."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import NamedTuple

from msgspec import Struct

from podthaw.api.evidence import Quote
from podthaw.api.node_health import NodeFinding
from podthaw.api.record import Record
from podthaw.api.sockets import Peer
from podthaw.api.stuck import Stage
from podthaw.bundle.model import Subject
from podthaw.explain.endings.records import EndingRecord
from podthaw.remedy.model import Remedy


class CauseWord(StrEnum):
    """The base of each analyzer's list of causes. A test looks for every member in docs/causes.md."""


class Certainty(StrEnum):
    CONFIRMED = "Confirmed"
    LIKELY = "Likely"  # the evidence fits, and would fit another cause too

    @classmethod
    def of(cls, is_likely: bool) -> "Certainty":
        return cls.LIKELY if is_likely else cls.CONFIRMED


class Impact(IntEnum):
    """The gravest first."""

    OUTAGE = 1  # something that should serve has no pod that does
    DEGRADED = 2  # it serves, with fewer pods or worse than it should
    BLOCKED = 3  # a rollout, a Job, a drain or a deletion does not get on
    LEFTOVER = 4  # nobody waits for it


class Change(Record):
    """How a workload's failing revision differs from the one before, which was well."""

    revision: int | None = None
    at: str | None = None
    fields: list[str] = []  # such as "image web:1.4 → web:1.5"


class Finding(Struct, frozen=True):
    subject: Subject  # the thing to mend
    cause: str  # one word, such as VolumeUnmount or Throttled
    summary: str
    next_step: str = ""
    reason: str = ""  # a narrower word within the cause, such as HeldByPod
    quotes: list[Quote] = []  # that it rests on
    remedies: list[Remedy] = []  # least destructive first
    certainty: Certainty = Certainty.CONFIRMED
    since: float | None = None
    change: Change | None = None
    is_over: bool = False  # it is known only from the records of endings, and its pods are gone or well again
    record: EndingRecord | None = None  # the node's record of the ending that it is about

    # For the engine, which explains them.
    caused_by: Subject | None = None
    only_by: tuple[str, ...] = ()
    superseded_by: tuple[str, ...] = ()
    is_fallback: bool = False
    is_weak: bool = False
    variant: str = ""
    group: str | None = None
    impact: Impact | None = None
    affects: tuple[Subject, ...] = ()
    precedence: tuple[int, ...] | None = None

    # For a node's own finding.
    evidence: NodeFinding | None = None  # with its culprits and remedies
    runs_out_at: float | None = None
    stands_for: tuple[str, ...] = ()  # the causes of the findings whose place it has taken

    # For an object that does not go away.
    blocker: str = ""  # the cgroup, mount, process, finalizer or node
    stage: Stage | None = None
    finalizers: list[str] = []

    # For a running pod.
    figures: Mapping[str, int] = {}  # for its status, by field
    peers: tuple[Peer, ...] = ()  # the addresses in its summary


class Includes(NamedTuple):
    """Whatever is wrong with that object is wrong with this one too, as a Deployment includes its pods."""

    subject: Subject
