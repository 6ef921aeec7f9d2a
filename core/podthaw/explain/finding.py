"""A Finding is one thing that is wrong, and what to do about it. Every analyzer answers in this form."""

from collections.abc import Mapping

from msgspec import Struct

from podthaw.api.evidence import Quote
from podthaw.api.stuck import Stage
from podthaw.bundle.model import Subject
from podthaw.remedy.model import Remedy


class Finding(Struct, frozen=True):
    subject: Subject  # the thing to mend
    cause: str  # one word, such as VolumeUnmount or Throttled
    summary: str
    next_step: str = ""
    reason: str = ""  # a narrower word within the cause, such as HeldByPod
    quotes: list[Quote] = []  # that it rests on
    remedies: list[Remedy] = []  # least destructive first

    # For the engine.
    caused_by: Subject | None = None  # if that object has findings of its own, they take this one's place
    superseded_by: tuple[str, ...] = ()  # causes that explain this finding away, if the same subject has one
    affects: tuple[Subject, ...] = ()  # the objects from which the engine came to this finding
    group: str | None = None  # the same for all findings that one fault causes

    # For an object that does not go away.
    blocker: str = ""  # the cgroup, mount, process, finalizer or node
    stage: Stage | None = None
    finalizers: list[str] = []

    # For a running pod.
    since: float | None = None
    figures: Mapping[str, int] = {}  # for its status, by field
