"""What is wrong with a pod."""

from podthaw.api.config import Intervals
from podthaw.api.kinds import POD
from podthaw.api.stuck import Diagnosis
from podthaw.bundle.case import case_of
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.engine import KindAnalyzers
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.diagnosis import examine

STUCK_AFTER_SECONDS = Intervals().stuck_after_seconds


def finding_on_record(subject: Subject, diagnosis: Diagnosis) -> Finding:
    """Its remedies stay in the StuckPod, from which a PodRelease takes them."""
    return Finding(
        subject,
        diagnosis.cause,
        diagnosis.summary,
        diagnosis.next_step,
        quotes=diagnosis.quotes,
        group=diagnosis.group,
        blocker=diagnosis.blocker or "",
    )


def stuck_terminating(subject: Subject, bundle: Bundle) -> list[Finding]:
    """A diagnosis on record comes first, since it rests on evidence from the node that the Bundle may lack."""
    if subject.uid is None:
        return []
    if diagnosis := bundle.diagnoses.get(subject.uid):
        return [finding_on_record(subject, diagnosis)]
    case = case_of(subject.uid, bundle)
    if case.overdue_seconds is not None and case.overdue_seconds >= STUCK_AFTER_SECONDS:
        return [examine(case).finding]
    return []


ANALYZERS = KindAnalyzers(POD, "po", [stuck_terminating])
