"""Why a pod is stuck terminating, and what to do.

The kubelet tears a pod down in a fixed order:

    notice the deletion > run preStop hooks > stop the containers > tear down the network > release DRA devices
        > unmount the volumes > delete the object, once admission and the finalizers let it go

When one stage hangs, every later stage is left undone too, so several rules usually fit. `_RULES` lists them deepest
first, and the first finding that no other supersedes is the cause. The rest become `otherCauses`.

The verdict on force deletion comes from `safety`, which sees the evidence and never the cause. A wrong cause can
therefore not make a deletion look safe.
"""

from collections.abc import Callable
from typing import NamedTuple

from podthaw.api.evidence import Quote, QuoteSource
from podthaw.api.stuck import Cause, Diagnosis, Evidence, Safety
from podthaw.bundle.case import Case
from podthaw.explain.analyzer import drop_superseded
from podthaw.explain.finding import Finding
from podthaw.explain.terminating import (
    api_server,
    blocked_io,
    containers,
    disks,
    kubelet,
    network,
    reports,
    runtime,
    tasks,
    volumes,
)
from podthaw.explain.terminating.safety import force_deletion
from podthaw.explain.terminating.unknown import unknown
from podthaw.masking import clip_middle
from podthaw.remedy.description import describe_remedy
from podthaw.text import clip, printable

_MAX_QUOTES = 6

# These rules need only the kernel's state, and no pod object.
_KERNEL_RULES: dict[Cause, Callable[[Case], Finding | None]] = {
    Cause.FROZEN: tasks.frozen,
    Cause.FREEZING: tasks.freezing,
    Cause.BLOCKED_IO: blocked_io.blocked_io,
    Cause.TRACED: tasks.traced,
    Cause.UNREAPED: tasks.unreaped,
    Cause.STARVED: tasks.starved,
    Cause.CORE_DUMP: tasks.core_dump,
    Cause.STUCK_IN_KERNEL: tasks.stuck_in_kernel,
}
KERNEL_CAUSES = tuple(_KERNEL_RULES)
_RULES = (
    *_KERNEL_RULES.values(),
    disks.node_disk,
    runtime.runtime_down,
    containers.hook_running,
    containers.never_started,
    containers.not_killed,
    network.network_teardown,
    runtime.runtime_stuck,
    volumes.device_unprepare,
    volumes.volume_unmount,
    api_server.admission_blocked,
    kubelet.kubelet_stuck,
    api_server.finalizer,
    kubelet.node_unreachable,
    kubelet.node_overloaded,
)


class Examination(NamedTuple):
    case: Case
    finding: Finding  # the deepest one
    diagnosis: Diagnosis  # that finding as a StuckPod stores it, with the verdict on force deletion


def is_stuck_in_the_kernel(case: Case) -> bool:
    return any(rule(case) for rule in _KERNEL_RULES.values())


def _quotes(case: Case, finding: Finding) -> list[Quote]:
    # An error that only mentions the pod is a lead if no cause is known, and noise otherwise.
    if finding.cause is Cause.UNKNOWN:
        unknown_errors = reports.unknown_errors_of(case)
    else:
        unknown_errors = reports.unrecognised_failures(case)
    unknown_errors.sort(key=lambda said: not said.incidental)
    candidates = (
        *finding.quotes,
        *reports.failures(case),
        *reversed(unknown_errors),
        *reports.kernel_quotes(case),
        *(Quote(QuoteSource.NODE, f"{fault.type}: {fault.summary}") for fault in case.node_faults),
        *reports.node_quotes(case),
    )
    chosen: list[Quote] = []
    for said in candidates:
        # An Event and the kubelet's log often hold the same message, with different prefixes.
        if not any(said.text[-200:] in other.text or other.text[-200:] in said.text for other in chosen):
            chosen.append(said)
    return chosen[:_MAX_QUOTES]


def examine(case: Case) -> Examination:
    findings = drop_superseded([finding for rule in _RULES if (finding := rule(case))])
    finding, *others = findings or [unknown(case)]
    verdict, reason = force_deletion(case)
    diagnosis = Diagnosis(
        cause=finding.cause,
        summary=clip_middle(printable(finding.summary), 1000),
        force_delete=verdict,
        force_delete_reason=clip(printable(reason), 700),
        next_step=finding.next_step,
        blocker=clip(printable(finding.blocker), 400) or None,
        stage=finding.stage,
        group=finding.group and clip(printable(finding.group), 300),
        other_causes=[other.cause for other in others],
        quotes=_quotes(case, finding),
        blocks=case.facts.blocks,
        unasked=[*(case.evidence.unasked if case.evidence else ()), *case.facts.unasked],
        remedies=[describe_remedy(case, remedy) for remedy in finding.remedies],
    )
    return Examination(case, finding, diagnosis)


def diagnose_departed(evidence: Evidence | None, node: str | None, uid: str) -> Diagnosis:
    """Diagnoses a pod that is gone, from the last evidence of it."""
    diagnosis = examine(Case.of_evidence(evidence, uid, node)).diagnosis
    if diagnosis.cause == Cause.UNKNOWN:
        if evidence is None:
            seen = "before its node had answered"
        else:
            seen = "and the last look at its node showed nothing that blocked it"
            if not evidence.complete:
                seen += ", though it was incomplete"
        diagnosis.summary = f"The pod went late, {seen}. It may only have been slow."
        diagnosis.stage = None
    diagnosis.force_delete = Safety.UNKNOWN
    diagnosis.force_delete_reason = "The pod is gone."
    diagnosis.next_step = "None: the pod is gone."
    diagnosis.remedies = []
    return diagnosis
