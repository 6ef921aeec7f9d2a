"""What a source of evidence is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from podthaw.api.stuck import Evidence
from podthaw.kernel.tree import Tree

Reading = TypeVar("Reading")


class Subject(NamedTuple):
    """A pod that the sources are asked about."""

    cgroup_uid: str
    container_names: Mapping[str, str]  # by the runtime's ID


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
