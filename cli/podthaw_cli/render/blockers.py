"""Prints what holds a namespace, a claim or a volume that is being deleted."""

from datetime import datetime

from podthaw.api.record import Record
from podthaw.api.stuck import StuckPod
from podthaw.bundle.model import Bundle
from podthaw.explain.blockers import HoldCause
from podthaw.explain.finding import Finding
from podthaw.kube.objects import ApiObject
from podthaw_cli.render.output import (
    LineKind,
    duration,
    print_field,
    say,
)
from podthaw_cli.render.stuck_pods import print_stuck_pods
from podthaw_cli.render.tables import namespaced_name

_MAX_BLOCKERS = 20


class Blocker(Record):
    """A Finding in the `blockers` of `why -o json`."""

    kind: str
    name: str
    summary: str
    next_step: str
    namespace: str | None = None
    finalizers: list[str] = []


def as_blocker(finding: Finding, bundle: Bundle) -> Blocker:
    subject = finding.subject
    blocker = Blocker(
        subject.kind, subject.name, finding.summary, finding.next_step, subject.namespace, finding.finalizers
    )
    if subject.uid in bundle.pods:
        blocker.finalizers = bundle.pods[subject.uid].metadata.finalizers
        if finding.cause not in (HoldCause.POD_TERMINATING, HoldCause.POD_NOT_DELETED):
            blocker.summary = f"The pod is stuck ({finding.cause}). {finding.summary}"
    return blocker


def _headline(held: ApiObject, since: datetime, has_findings: bool, now: float | None) -> str:
    subject = f"The {held.kind} {held.metadata.name}"
    how_long = f"for {duration(now - since.timestamp())}" if now else f"since {since:%Y-%m-%d %H:%M:%S %Z}"
    return f"{subject} has been terminating {how_long}.{' This holds it:' if has_findings else ''}"


def print_blockers(
    held: ApiObject,
    since: datetime,
    findings: list[Finding],
    bundle: Bundle,
    records: list[StuckPod],
    now: float | None,
    wide: bool,
    with_evidence: bool = False,
) -> None:
    """`records` are the StuckPods among the findings' subjects. Those pods come last, and in full."""
    say(_headline(held, since, bool(findings), now))
    stuck_uids = {record.spec.pod_uid for record in records}
    blockers = [as_blocker(finding, bundle) for finding in findings if finding.subject.uid not in stuck_uids]
    shown = blockers if wide else blockers[:_MAX_BLOCKERS]
    for blocker in shown:
        say()
        say(f"{blocker.kind} {namespaced_name(blocker.namespace, blocker.name)}", LineKind.HEADING)
        print_field("Why", blocker.summary)
        print_field("Next step", blocker.next_step)
    if len(blockers) > len(shown):
        say(f"And {len(blockers) - len(shown)} more, which -o wide shows.")
    if records:
        say()
        print_stuck_pods(records, now, wide, bundle.is_saved, with_evidence=with_evidence)
