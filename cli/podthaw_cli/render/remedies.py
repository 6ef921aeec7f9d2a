"""A remedy in words: what it destroys, which other pods it reaches, and what the user is asked to approve."""

from podthaw.api.release import Offer
from podthaw.api.stuck import ActionRecord, ClaimFate, DeletedClaim, Harm, Outcome, RemedyRecord, StuckPod
from podthaw.remedy.bystanders import HOW_TO_REMOUNT, harmed_by, how_to_restart
from podthaw.text import count, listing
from podthaw_cli.proposals import Proposal
from podthaw_cli.render.tables import namespaced_name

_MAX_NAMES = 20
_HARM_AND_RECOVERY: dict[str, str] = {
    Harm.MOUNT_BROKEN: f"have the broken filesystem mounted, and need restarting. {HOW_TO_REMOUNT}",
    Harm.REQUESTS_FAILED: "lost their pending reads and writes. Restart any that does not recover once the server is back",
    Harm.PROCESS_KILLED: "lost a process. Restart any that needs it and has not started it again",
}


def full_pod_name(record: StuckPod) -> str:
    return namespaced_name(record.spec.namespace, record.spec.pod_name)


def _reach(remedy: RemedyRecord) -> str:
    if remedy.whole_node:
        return "It reaches every pod of the node."
    if remedy.affects_unknown:
        return "Which other pods it reaches is not known."
    if remedy.affects:
        return f"It also reaches {count(len(remedy.affects), 'other pod')}: {listing(remedy.affects, _MAX_NAMES)}."
    return "It reaches no other pod."


def cost_of(remedy: RemedyRecord) -> str:
    return f"Destroys {remedy.destroys[:1].lower()}{remedy.destroys[1:]} {_reach(remedy)}"


def _claim_line(record: StuckPod, claim: DeletedClaim) -> str:
    name = f"The claim {record.spec.namespace}/{claim.name}"
    if claim.reason == ClaimFate.UNREAD:
        return f"{name} could not be read. If it is being deleted, it goes with the pod, and its data may too."
    why = "is being deleted" if claim.reason == ClaimFate.TERMINATING else "belongs to the pod"
    if claim.volume is None:
        data = "It has no volume."
    elif claim.reclaim_policy == "Retain":
        data = f"The volume {claim.volume} and its data stay (reclaim policy Retain)."
    elif claim.reclaim_policy is None:
        data = f"The data on the volume {claim.volume} may be deleted too: its reclaim policy could not be read."
    else:
        keep = f"""kubectl patch pv {claim.volume} -p '{{"spec":{{"persistentVolumeReclaimPolicy":"Retain"}}}}'"""
        data = (
            f"ALL DATA on the volume {claim.volume} is then deleted (reclaim policy {claim.reclaim_policy}). "
            f"To keep it, first run: {keep}"
        )
    return f"{name} {why}, and goes when the pod does. {data}"


def bystander_lines(action: ActionRecord) -> list[str]:
    """Which other pods an action has harmed or would harm, and how to restart each."""
    lines = []
    running = [bystander for bystander in action.bystanders if not bystander.terminating]
    names = listing((f"{bystander.namespace}/{bystander.name}" for bystander in running), len(running))
    if running and harmed_by(action):
        lead = "These pods" if action.outcome == Outcome.SUCCEEDED else "If it took effect, these pods"
        lines.append(f"{lead} {_HARM_AND_RECOVERY.get(running[0].harm, 'were harmed, and may need restarting')}:")
        lines += [f"  {how_to_restart(bystander)}" for bystander in running]
    elif running and running[0].harm == Harm.REJECTED_BY_KUBELET:
        lines.append(f"The kubelet would kill: {names}.")
    elif running and action.outcome == Outcome.DRY_RUN:
        lines.append(f"It would harm these pods, which may then need restarting: {names}.")
    if action.bystanders_unknown and action.outcome != Outcome.REFUSED:
        lines.append("Which other pods share the filesystem is not known, so they get no Event: check the node's pods.")
    return lines


def question_lines(proposal: Proposal) -> list[str]:
    """All that a person is told before they approve."""
    (record, remedy), *others = proposal.members
    names = listing((full_pod_name(member.record) for member in others), _MAX_NAMES)
    lines = [f"{full_pod_name(record)}: {record.status.diagnosis.summary if record.status.diagnosis else ''}"]
    if others:
        lines.append(f"{'The same holds up' if proposal.one_action else 'The same is to be done for'} {names}.")
    lines += [f"Remedy:  {remedy.summary}.", cost_of(remedy)]
    for member in proposal.members:
        if diagnosis := member.record.status.diagnosis:
            lines += [_claim_line(member.record, claim) for claim in diagnosis.deleted_claims]
    return lines


def repair_question_lines(subject: str, offer: Offer, remedy: RemedyRecord) -> list[str]:
    """The same for a node or a running pod."""
    lines = [f"{subject}: {offer.summary}", f"Remedy:  {remedy.summary}. No pod is deleted.", cost_of(remedy)]
    for other in offer.remedies:
        if other is not remedy:
            lines.append(f"Or, with --action {other.action} --target {other.target}: {other.summary}. {cost_of(other)}")
    return lines
