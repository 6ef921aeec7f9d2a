"""Why a pod is stuck, and what to do."""

from podthaw.api.findings import Quote
from podthaw.api.stuck import Action, Cause, Diagnosis, Evidence, Safety
from podthaw.rules.actions.remedies import as_remedy, offers_of
from podthaw.rules.stuck.case import Case, Finding, Offer, build_case
from podthaw.rules.stuck.causes.table import RULES, STEPS
from podthaw.rules.stuck.causes.unknown import unknown
from podthaw.rules.stuck.offers import POD_TO_RELEASE
from podthaw.rules.stuck.platforms import DEBUG_PREFIX, adapt_step
from podthaw.rules.stuck.quoting import clip_middle
from podthaw.rules.stuck.reports import failures, kernel_quotes, node_quotes, unknown_errors_of, unrecognised_failures
from podthaw.rules.stuck.safety import force_deletion
from podthaw.rules.stuck.steps import UNNAMED_NODE, fill, fits
from podthaw.rules.text import clip, printable

_MOST_QUOTES = 6
_LONGEST_SLOWNESS_SECONDS = 900  # a teardown that takes longer no longer counts as advancing


def _findings(case: Case) -> dict[Cause, Finding]:
    found = {cause: finding for cause, rule in RULES.items() if (finding := rule(case))}
    if Cause.NODE_OVERLOADED in found and (case.overdue_seconds or 0) < _LONGEST_SLOWNESS_SECONDS:
        return {cause: finding for cause, finding in found.items() if not finding.may_be_slowness}
    return found


def _quotes(case: Case, cause: Cause, finding: Finding) -> list[Quote]:
    """An Event and the kubelet's log often say the same, but for a prefix."""
    # An error that only mentions the pod is a lead where no cause is known, and noise where one is.
    unknown_errors = unknown_errors_of(case) if cause is Cause.UNKNOWN else unrecognised_failures(case)
    unknown_errors.sort(key=lambda said: not said.incidental)
    kept: list[Quote] = []
    for said in (*finding.quotes, *failures(case), *unknown_errors[::-1], *kernel_quotes(case), *node_quotes(case)):
        if not any(said.text[-200:] in other.text or other.text[-200:] in said.text for other in kept):
            kept.append(said)
    return kept[:_MOST_QUOTES]


def _pod_values(case: Case, node: str | None, uid: str) -> dict[str, str]:
    values = {"node": node or UNNAMED_NODE, "uid": uid}
    if case.pod:
        values |= {"pod": case.pod.metadata.name, "namespace": case.pod.metadata.namespace or "default"}
    return values


def _next_step(case: Case, finding: Finding, offers: list[Offer], values: dict[str, str]) -> str:
    """A step that names `podthaw release` tells of the first remedy, and names it, since the cause can change."""
    text, values = STEPS[finding.step], values | finding.values
    first = offers[0] if offers else None
    if POD_TO_RELEASE in text:
        if first is None or (finding.offers and first not in finding.offers) or first.action is Action.FORCE_DELETE:
            text = STEPS[finding.step_without_remedy]
        else:
            command = POD_TO_RELEASE if "pod" in values else "release {uid}"
            several = "target" in values and sum(offer.action is first.action for offer in offers) > 1
            text = text.replace(POD_TO_RELEASE, f"{command} --action {first.action}" + " --target {target}" * several)
    if finding.further_step:
        lead, further = finding.further_step[0], STEPS[finding.further_step[1]]
        text += f" {lead} {further[0].lower()}{further[1:]}"
    text = adapt_step(text, case)
    if values["node"] is UNNAMED_NODE:  # then the reader is on the node, or has only its files
        text = text.replace(DEBUG_PREFIX, "")
    return fill(text if fits(text, values) else STEPS["Unnamed"], values)


def examine(case: Case, node: str | None, uid: str, orphaned: bool = False) -> tuple[Diagnosis, list[Offer]]:
    """The diagnosis, and for each of its remedies what the executor needs to know."""
    findings = _findings(case)
    cause, finding = next(iter(findings.items()), None) or (Cause.UNKNOWN, unknown(case, orphaned))
    safety, reason = force_deletion(case)
    shared = finding.shared_by or (
        f"{finding.blocker} on {node or UNNAMED_NODE}" if cause is Cause.BLOCKED_IO else node
    )
    diagnosis = Diagnosis(
        cause=cause,
        summary=clip_middle(printable(finding.summary), 1000),
        force_delete=safety,
        force_delete_reason=clip(printable(reason), 700),
        next_step="",
        blocker=clip(printable(finding.blocker), 400) or None,
        stage=finding.stage,
        group=clip(printable(f"{cause}: {shared}"), 300) if shared and cause is not Cause.UNKNOWN else None,
        other_causes=[other for other in findings if other is not cause],
        quotes=_quotes(case, cause, finding),
        blocks=case.facts.blocks,
        unasked=[*(case.evidence.unasked if case.evidence else ()), *case.facts.unasked],
    )
    offers, values = offers_of(case, diagnosis, finding, uid, orphaned), _pod_values(case, node, uid)
    diagnosis.remedies = [as_remedy(case, offer, values) for offer in offers]
    diagnosis.next_step = _next_step(case, finding, offers, values)
    return diagnosis, offers


def diagnose(case: Case, node: str | None, uid: str, orphaned: bool = False) -> Diagnosis:
    return examine(case, node, uid, orphaned)[0]


def diagnose_departed(evidence: Evidence | None, node: str | None, uid: str) -> Diagnosis:
    """Of a pod that is gone, from the last evidence of it."""
    diagnosis = diagnose(build_case(None, evidence), node, uid)
    if diagnosis.cause == Cause.UNKNOWN:
        if evidence is None:
            seen = "before its node had answered"
        else:
            seen = f"and the last look at its node showed nothing that blocked it{', though it was incomplete' * (not evidence.complete)}"
        diagnosis.summary, diagnosis.stage = f"The pod went late, {seen}. It may only have been slow.", None
    diagnosis.force_delete, diagnosis.force_delete_reason = Safety.UNKNOWN, "The pod is gone."
    diagnosis.next_step, diagnosis.remedies = "None: the pod is gone.", []
    return diagnosis
