"""A remedy in words."""

from podthaw.api.stuck import Remedy, StuckPod
from podthaw.rules.actions.proposals import Proposal
from podthaw.rules.text import count, listing

_MOST_NAMED = 20


def full_name(record: StuckPod) -> str:
    return "/".join(filter(None, [record.spec.namespace, record.spec.pod_name]))


def _reach(remedy: Remedy) -> str:
    if remedy.whole_node:
        return "It reaches every pod of the node."
    if remedy.affects_unknown:
        return "Which other pods it reaches is not known."
    if remedy.affects:
        return f"It also reaches {count(len(remedy.affects), 'other pod')}: {listing(remedy.affects, _MOST_NAMED)}."
    return "It reaches no other pod."


def cost_of(remedy: Remedy) -> str:
    return f"Destroys {remedy.destroys[:1].lower()}{remedy.destroys[1:]} {_reach(remedy)}"


def question_lines(proposal: Proposal) -> list[str]:
    """All that a person is told before they approve."""
    (record, remedy), *others = proposal.members
    names = listing((full_name(member.record) for member in others), _MOST_NAMED)
    lines = [f"{full_name(record)}: {record.status.diagnosis.summary if record.status.diagnosis else ''}"]
    if others:
        lines.append(f"{'The same holds up' if proposal.one_action else 'The same is to be done for'} {names}.")
    return [*lines, f"Remedy:  {remedy.summary}.", cost_of(remedy)]
