"""MERGED"""

from typing import NamedTuple

from podthaw.api.stuck import Action, RemedyRecord, StuckPod
from podthaw.remedy.catalog import ACTIONS
from podthaw.remedy.policy import reaches_others


class Member(NamedTuple):
    record: StuckPod
    remedy: RemedyRecord


class Proposal(NamedTuple):
    members: list[Member]  # the first stands for all

    @property
    def one_action(self) -> bool:
        """Whether one PodRelease frees them all. Otherwise each needs its own."""
        entry = ACTIONS.get(self.members[0].remedy.action)
        return entry is not None and not entry.on_the_pod


def remedies_of(record: StuckPod) -> list[RemedyRecord]:
    return record.status.diagnosis.remedies if record.status.diagnosis else []


def _is_reached(by: RemedyRecord, record: StuckPod) -> bool:
    return any(name in by.affects for name in (f"{record.spec.namespace}/{record.spec.pod_name}", record.spec.pod_uid))


def _same_action(first: Member, other: Member) -> bool:
    """Each pod has its own path to a volume that it shares."""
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


def _same_question(first: Member, other: Member) -> bool:
    """One answer can stand for several actions only where none of them reaches another pod."""

    def gist(member: Member) -> object:
        diagnosis, remedy = member.record.status.diagnosis, member.remedy
        finalizer = remedy.target if remedy.action == Action.REMOVE_FINALIZERS else None
        alone = not reaches_others(remedy)
        return (diagnosis.cause, diagnosis.group, finalizer) if diagnosis and alone else member.record.metadata.name

    return gist(first) == gist(other)


def proposals_for(chosen: list[Member], others: list[StuckPod]) -> list[Proposal]:
    """Of the `others`, those are added that one of the actions frees anyway."""
    proposals: list[Proposal] = []

    def join(member: Member, asked_for: bool) -> bool:
        for proposal in (p for p in proposals if p.members[0].remedy.action == member.remedy.action):
            first = proposal.members[0]
            if _same_action(first, member) if proposal.one_action else asked_for and _same_question(first, member):
                proposal.members.append(member)
                return True
        return False

    for member in chosen:
        if not join(member, asked_for=True):
            proposals.append(Proposal([member]))
    named = {member.record.metadata.name for member in chosen}
    for record in (record for record in others if record.metadata.name not in named):
        any(join(Member(record, remedy), asked_for=False) for remedy in remedies_of(record))
    return proposals
