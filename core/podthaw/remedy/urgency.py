"""Which StuckPods go first. Work that can end in an action must not wait behind thousands that cannot."""

from collections import Counter
from collections.abc import Collection
from enum import IntEnum

from podthaw.api.config import Remediation
from podthaw.api.stuck import Evidence, Reason, StuckStatus
from podthaw.bundle.case import Case
from podthaw.remedy.catalog import ACTIONS
from podthaw.usage.budget import EVIDENCE_SHARE

_BEFORE_AN_ACTION = (
    Reason.APPROVED,
    Reason.WAITING,
    Reason.PAUSED,
    Reason.BACKING_OFF,
    Reason.RATE_LIMITED,
    Reason.RELEASING,
)
_DEFAULT_CAUSES = {cause for entry in ACTIONS.values() if entry.opt_in is None for cause in entry.causes}


class Urgency(IntEnum):
    DEFAULT_ACTION = 0  # a frozen pod, whose tasks hold on to the node, or a PodRelease, for which a person waits
    OPTED_IN_ACTION = 1
    UNDECIDED = 2  # not diagnosed yet, or its tasks may yet give an opt-in its proof
    ROUTINE = 3

    @property
    def ends_in_an_action(self) -> bool:
        return self <= Urgency.OPTED_IN_ACTION


def awaits_an_action(status: StuckStatus) -> bool:
    return any(condition.reason in _BEFORE_AN_ACTION for condition in status.conditions)


def urgency_of(status: StuckStatus, case: Case, config: Remediation, wanted: bool, reported_frozen: bool) -> Urgency:
    """The urgency after a step of the state machine. `wanted` is True if the policy wants an action, now or later."""
    if config.mode == "Off" or case.pod is None:
        return Urgency.ROUTINE
    if wanted:
        by_default = status.diagnosis is not None and status.diagnosis.cause in _DEFAULT_CAUSES
        return Urgency.DEFAULT_ACTION if by_default else Urgency.OPTED_IN_ACTION
    if reported_frozen and not case.cold_cgroups:  # the evidence has yet to show it
        return Urgency.DEFAULT_ACTION
    opted_in = any(entry.opt_in.given(case, config) for entry in ACTIONS.values() if entry.opt_in)
    return Urgency.UNDECIDED if status.diagnosis is None or (opted_in and case.live_tasks) else Urgency.ROUTINE


def estimate_urgency(
    config: Remediation, reported_frozen: bool, finalizers: Collection[str] = (), evidence: Evidence | None = None
) -> Urgency:
    """The urgency before a step of the state machine, from only what the watches deliver."""
    case = Case.of_evidence(evidence)
    if reported_frozen or case.cold_cgroups:
        return Urgency.DEFAULT_ACTION
    removable = any(name in config.removable_finalizers for name in finalizers)
    deletable = config.force_deletes and not finalizers and evidence is not None and evidence.task_count == 0
    if removable or deletable or (config.kills_unkilled and case.live_tasks):
        return Urgency.OPTED_IN_ACTION
    return Urgency.UNDECIDED


def min_probe_intervals(urgencies: Counter[Urgency], writes_per_second: float) -> dict[Urgency, float]:
    """Each urgency that has StuckPods gets an equal part of the budget for evidence, however many the others have."""
    in_use = sum(1 for pods in urgencies.values() if pods > 0)
    probes_per_second = EVIDENCE_SHARE * writes_per_second / max(1, in_use)
    return {urgency: urgencies[urgency] / probes_per_second for urgency in Urgency}
