"""The kernel: cgroups, tasks, stacks and mounts."""

from podthaw.api.stuck import Evidence
from podthaw.evidence.source import EvidenceSource, Subject, Subjects
from podthaw.kernel.state import StateReader
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import PodState
from podthaw.rules.stuck.evidence import compare


def _read(tree: Tree, subjects: Subjects) -> dict[str, PodState]:
    states = StateReader(tree).read({subject.cgroup_uid: subject.container_names for subject in subjects.values()})
    return {key: states[subject.cgroup_uid] for key, subject in subjects.items()}


def _summarise(before: PodState | None, after: PodState, subject: Subject) -> Evidence:
    return compare("", before, after, subject.container_names)


SOURCE = EvidenceSource("kernel", _read, _summarise)
