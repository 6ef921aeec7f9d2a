"""What a source of evidence is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from podthaw.api.stuck import Evidence
from podthaw.kernel.tree import Tree

Reading = TypeVar("Reading")

WHOLE_NODE = "*"  # the key of a reading that stands for every pod with none of its own


class Subject(NamedTuple):
    """A pod that the sources are asked about."""

    cgroup_uid: str
    container_names: Mapping[str, str]  # by the runtime's ID
    full_name: str | None = None
    pod_names: Callable[[str], str | None] = lambda uid: None  # of the node's other pods
    seen: Evidence = Evidence("", complete=False)  # so far, for a source that builds on others
    kubelet_is_done: bool = False  # then only finalizers keep it, and no error in a log applies any more


Subjects = Mapping[str, Subject]


@dataclass(frozen=True)
class EvidenceSource(Generic[Reading]):
    name: str
    read: Callable[[Tree, Subjects], Mapping[str, Reading]]
    """One look, with the same keys as the subjects. It may leave pods out, and raises OSError if it cannot look."""
    summarise: Callable[[Reading | None, Reading, Subject], Evidence]
    """From the look before, if there is one, and the last. Pure, and sets only this source's own fields."""
    recorded_as: type[Reading] | None = None
    """The type of a reading that does not come from the tree's files, and so is recorded as JSON."""
    builds_on: tuple[str, ...] = ()
    """The sources whose evidence it needs. Such a source is asked only in the last look, and not about a frozen pod."""
    proves_absence: bool = True
    """Whether force deletion can be Safe only if this source did not fail."""
    always_answers: bool = False
    """Whether a recording that has other sources' answers, and not this one's, has lost it."""
