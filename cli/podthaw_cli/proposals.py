"""What a person is asked to approve: one remedy, once for all the pods that it frees.

Pods share a proposal in two cases. One action on the node frees them all, such as the thaw of a filesystem that they
share. Or each needs its own action, but for the same cause, and none of those actions reaches another pod.
"""

from typing import NamedTuple

from podthaw.api.stuck import Action, RemedyRecord, StuckPod
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.policy import reaches_others


class PodRemedy(NamedTuple):
    """A stuck pod, and one of the remedies on offer for it."""

    record: StuckPod
    remedy: RemedyRecord


class Proposal(NamedTuple):
    members: list[PodRemedy]  # the first stands for all

    @property
    def one_action(self) -> bool:
        """Whether one PodRelease frees them all. Otherwise each needs its own."""
        entry = ACTIONS.get(self.members[0].remedy.action)
        return entry is not None and not entry.target_is_per_pod


def remedies_of(record: StuckPod) -> list[RemedyRecord]:
    return record.status.diagnosis.remedies if record.status.diagnosis else []


def _is_reached(by: RemedyRecord, record: StuckPod) -> bool:
    return any(name in by.affects for name in (f"{record.spec.namespace}/{record.spec.pod_name}", record.spec.pod_uid))


def _same_action(first: PodRemedy, other: PodRemedy) -> bool:
    """Whether one action frees both. Their targets can differ, since each pod has its own path to a shared volume."""
    one, two = first.record.status.diagnosis, other.record.status.diagnosis
    shared_volume = (
        first.remedy.action in (Action.ABORT_FUSE, Action.UNFREEZE_FILESYSTEM)
        and _is_reached(first.remedy, other.record)
        and one is not None
        and two is not None
        and len(one.remedies) == len(two.remedies) == 1
    )
    same_node = first.record.spec.node_name == other.record.spec.node_name
    return same_node and (first.remedy.target == other.remedy.target or shared_volume)


def _question_key(member: PodRemedy) -> object:
    """Equal for the pods that one approval can cover. An action that reaches other pods needs its own approval."""
    diagnosis, remedy = member.record.status.diagnosis, member.remedy
    if diagnosis is None or reaches_others(remedy):
        return member.record.metadata.name
    finalizer = remedy.target if remedy.action == Action.REMOVE_FINALIZERS else None
    return diagnosis.cause, diagnosis.group, finalizer


def _join(proposals: list[Proposal], member: PodRemedy, is_chosen: bool) -> bool:
    """Adds the pod to the first proposal that covers it, and tells whether there was one."""
    for proposal in proposals:
        first = proposal.members[0]
        if first.remedy.action != member.remedy.action:
            continue
        if proposal.one_action:
            is_covered = _same_action(first, member)
        else:
            is_covered = is_chosen and _question_key(first) == _question_key(member)
        if is_covered:
            proposal.members.append(member)
            return True
    return False


def proposals_for(chosen: list[PodRemedy], others: list[StuckPod]) -> list[Proposal]:
    """Groups the chosen pods into proposals, and adds those of the `others` that one of the actions frees anyway."""
    proposals: list[Proposal] = []
    for member in chosen:
        if not _join(proposals, member, is_chosen=True):
            proposals.append(Proposal([member]))
    chosen_names = {member.record.metadata.name for member in chosen}
    for record in others:
        if record.metadata.name in chosen_names:
            continue
        for remedy in remedies_of(record):
            if _join(proposals, PodRemedy(record, remedy), is_chosen=False):
                break
    return proposals
