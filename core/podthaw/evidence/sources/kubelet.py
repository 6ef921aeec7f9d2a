"""The kubelet's Lease: for how many seconds a live kubelet has known of a pod's deletion."""

from podthaw.api.stuck import Evidence
from podthaw.evidence.source import EvidenceSource, Subject, Subjects
from podthaw.kernel.tree import Tree


def _read(tree: Tree, subjects: Subjects) -> dict[str, int]:
    """No single look can tell. The sidecar, which watches the Lease, puts its own reader in this one's place."""
    return {}


def _summarise(before: int | None, after: int, subject: Subject) -> Evidence:
    return Evidence("", complete=True, kubelet_waited_seconds=after)


SOURCE = EvidenceSource("kubelet", _read, _summarise, recorded_as=int)
