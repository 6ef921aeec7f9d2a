"""What a PodRelease allows. The operator asks before it requests, and the sidecar again before it acts."""

from typing import NamedTuple

from podthaw.api.config import Remediation
from podthaw.api.record import REMEDIATION_ANNOTATION
from podthaw.api.release import Offer, PodRelease, Reach, ReleaseSpec
from podthaw.api.stuck import Action, Diagnosis, Reason, RemedyRecord, StuckPod
from podthaw.bundle.case import Case, RepairSubject
from podthaw.kube.pods import opted_out
from podthaw.remedy.catalog import ACTIONS, REPAIR_ACTIONS
from podthaw.remedy.policy import WAITING_FOR_GRACE, Decision, must_wait, objection
from podthaw.text import count, listing

APPROVAL_VALID_SECONDS = 300  # an older approval may rest on a situation that has changed
REPAIR_REQUEST_SECONDS = 75  # for the node to begin a repair, for which it first takes its evidence
LOOK_AGAIN = "Look at it again with kubectl podthaw release, which approves exactly what it shows."


class Approval(NamedTuple):
    action: str
    target: str
    reach: Reach
    dry_run: bool
    remedy_id: str | None = None  # None if the spec names the target and the reach, and no id is known


def reach_of(remedy: RemedyRecord) -> Reach:
    return Reach(remedy.affects, remedy.affects_unknown, remedy.whole_node)


def _list_remedies(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "The pod has no diagnosis yet."
    remedies = listing((f"{remedy.action} of {remedy.target}" for remedy in diagnosis.remedies), 4)
    return f"The cause is {diagnosis.cause}, for which podthaw offers {remedies or 'no remedy'}."


def requested_remedy(spec: ReleaseSpec, diagnosis: Diagnosis | None) -> RemedyRecord | str:
    """The remedy that the request means, or why there is none."""
    if spec.action not in ACTIONS:
        return f"podthaw has no action named {spec.action}. {_list_remedies(diagnosis)}"
    remedies = diagnosis.remedies if diagnosis else []
    matching = [
        remedy
        for remedy in remedies
        if remedy.action == spec.action and spec.target in (None, remedy.target) and spec.remedy_id in (None, remedy.id)
    ]
    if len(matching) > 1:
        return f"{spec.action} is offered for several targets, and spec.target names none. {_list_remedies(diagnosis)}"
    of_target = f" of {spec.target}" if spec.target else ""
    if spec.remedy_id:
        of_target += f" with the id {spec.remedy_id}"
    return matching[0] if matching else f"{spec.action}{of_target} is not on offer. {_list_remedies(diagnosis)}"


def approval_in(release: PodRelease) -> Approval | None:
    """What was approved, or None until the operator has filled in what the spec left open.

    The spec takes precedence over the status, since the operator cannot change it.
    """
    spec, status = release.spec, release.status
    target, reach = spec.target, spec.reach
    if status.remedy_id is not None:  # a status without it may have been filled in from a later diagnosis
        target, reach = target or status.target, reach or status.reach
    if target is None or reach is None:
        return None
    return Approval(spec.action, target, reach, spec.dry_run, spec.remedy_id or status.remedy_id)


def pod_mismatch(release: PodRelease, record: StuckPod) -> str | None:
    """Why the request is not about this record's pod."""
    if (release.spec.stuck_pod, release.spec.pod_uid) != (record.metadata.name, record.spec.pod_uid):
        return f"The request names the pod with the UID {release.spec.pod_uid}, which is not this StuckPod's pod. Was it replaced?"
    if release.status.stuck_pod_uid not in (None, record.metadata.uid):
        return "The StuckPod was deleted and made anew since this was approved."
    return None


def unapproved_reach(remedy: RemedyRecord, approved: Reach) -> str | None:
    """How the remedy reaches further than was approved. This goes into an Event, so it names no other pod."""
    if approved.whole_node:
        return None
    if remedy.whole_node:
        return "It would now reach the whole node, which was not approved."
    if more := set(remedy.affects) - set(approved.affects):
        return f"It would now reach {count(len(more), 'pod')} more than was approved. {LOOK_AGAIN}"
    if remedy.affects_unknown and not approved.affects_unknown:
        return "It is no longer known which other pods it would reach."
    return None


def decide_approved(
    case: Case, diagnosis: Diagnosis, config: Remediation, namespace_annotations: dict[str, str], approval: Approval
) -> Decision:
    """As `policy.decide`, for a PodRelease. An approval replaces the opt-in, and no other check.

    A decision with no action is a refusal, unless its reason is Waiting.
    """
    if forbidden := objection(case.pod, case.overdue_seconds, config, namespace_annotations):
        return forbidden
    decision = _decide_among(diagnosis.remedies, _list_remedies(diagnosis), config, approval)
    if decision.action and must_wait(case, decision, approved=True):
        return Decision(Reason.WAITING, WAITING_FOR_GRACE)
    return decision


def _decide_among(remedies: list[RemedyRecord], situation: str, config: Remediation, approval: Approval) -> Decision:
    """The approved remedy, if it is still on offer and would do no more than was approved."""
    remedy = next((r for r in remedies if (r.action, r.target) == (approval.action, approval.target)), None)
    if remedy is None:
        return Decision(
            Reason.NOT_OFFERED,
            f"{approval.action} of {approval.target} is no longer on offer. {situation} {LOOK_AGAIN}",
        )
    if approval.remedy_id not in (None, remedy.id):
        return Decision(
            Reason.NOT_OFFERED, f"{remedy.action} of {remedy.target} would no longer do what was approved. {LOOK_AGAIN}"
        )
    if excess := unapproved_reach(remedy, approval.reach):
        return Decision(Reason.NOT_OFFERED, excess)
    entry = ACTIONS[remedy.action]
    dry_run = approval.dry_run or config.mode == "DryRun"
    finalizers = (remedy.target,) if entry.action is Action.REMOVE_FINALIZERS else ()
    return Decision(Reason.RELEASING, entry.doing, entry.action, dry_run, finalizers, remedy.target)


def why_not_repairable(subject: RepairSubject | None) -> str | None:
    if subject is None:
        return "It is gone, was replaced, or is not on that node."
    pod = subject.pod
    if pod and pod.deadline is not None:
        return "The pod is being deleted. It gets a StuckPod once it is overdue, and can then be released."
    if pod and pod.mirror:  # anyone can annotate a pod as the mirror of another, and so get around that one's opt-out
        return "podthaw does not act on a static pod."
    return None


def repair_objection(spec: ReleaseSpec, subject: RepairSubject | None, config: Remediation) -> str | None:
    """What forbids a repair, whatever the evidence shows."""
    if spec.action not in REPAIR_ACTIONS:
        return f"{spec.action} is not done to a node or a running pod. Only {', '.join(REPAIR_ACTIONS)} are."
    if subject is None or why_not_repairable(subject):
        return why_not_repairable(subject)
    if subject.pod is None and opted_out(subject.annotations):
        return f"The node has the annotation {REMEDIATION_ANNOTATION}."
    forbidden = objection(None, None, config, subject.annotations)
    return forbidden.message if forbidden else None


def decide_repair(offer: Offer, config: Remediation, approval: Approval) -> Decision:
    """As `decide_approved`, once nothing objects to a repair. A decision with no action is a refusal."""
    return _decide_among(offer.remedies, offer.summary, config, approval)
