"""Turns what a rule has found into a Finding: chooses the remedies on offer, and words the next step.

A test holds docs/runbook.md to the text of every Step.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from podthaw.api.evidence import Quote
from podthaw.api.kinds import POD
from podthaw.api.stuck import Action, Cause, Stage
from podthaw.bundle.case import Case
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.safety import force_deletion
from podthaw.remedy.commands import UNNAMED_NODE, fill, fits, pod_placeholders
from podthaw.remedy.model import Remedy
from podthaw.remedy.offers import remedies_on_offer
from podthaw.remedy.platforms import DEBUG_PREFIX, adapt_step

_LONGEST_SLOWNESS_SECONDS = 900  # a teardown that takes longer no longer counts as advancing


class Step(NamedTuple):
    name: str  # becomes the Finding's reason
    text: str  # with placeholders


_POD_TO_RELEASE = "release {pod} -n {namespace}"
RELEASE = f"`kubectl podthaw {_POD_TO_RELEASE}`"
RESTART_COST = (
    "Running containers outlive that, but it destroys open exec and log streams, and a restarted kubelet can briefly "
    "mark pods not Ready."
)
# The remedy RestartService checks for this and refuses. A restart by hand does not.
KUBELET_READMITS = "A restarted kubelet kills running pods whose node selector or affinity no longer matches the node."

SOME_MOUNT = Step(
    "SomeMount",
    "Find out from the storage's side which filesystem or device of the pod does not answer {node}, and restore it. "
    "This destroys nothing.",
)
STOPPED_SHIM = Step(
    "StoppedShim", f"Resume the shim: {RELEASE}. This destroys nothing; the kubelet then stops the pod."
)
UNNAMED = Step(
    "Unnamed",
    "The evidence does not single out what to act on. `kubectl podthaw why -A -o yaml` lists the pod's tasks and "
    "mounts, and the runbook has the step for this cause. This destroys nothing.",
)


def on_the_node(command: str) -> str:
    """For what podthaw has no remedy for. It needs a kubelet and a runtime that can still start a pod."""
    return f"`{DEBUG_PREFIX}{command}`"


def _naming_the_remedy(text: str, offered: list[Remedy], values: Mapping[str, str]) -> str:
    """The command names the first remedy, since the cause can change before someone runs it."""
    action = offered[0].action
    command = _POD_TO_RELEASE if "pod" in values else "release {uid}"
    command += f" --action {action}"
    if "target" in values and sum(remedy.action is action for remedy in offered) > 1:
        command += " --target {target}"
    return text.replace(_POD_TO_RELEASE, command)


def _filled_in(case: Case, text: str, values: dict[str, str]) -> str:
    text = adapt_step(text, case)
    if values["node"] is UNNAMED_NODE:  # then the reader is on the node, or has only its files
        text = text.replace(DEBUG_PREFIX, "")
    return fill(text if fits(text, values) else UNNAMED.text, values)


def _group(case: Case, cause: Cause, blocker: str, shared_by: str | None) -> str | None:
    if not shared_by:
        shared_by = f"{blocker} on {case.node_name or UNNAMED_NODE}" if cause is Cause.BLOCKED_IO else case.node_name
    return f"{cause}: {shared_by}" if shared_by and cause is not Cause.UNKNOWN else None


def stuck_because(
    case: Case,
    cause: Cause,
    blocker: str,
    summary: str,
    stage: Stage,
    step: Step,
    values: Mapping[str, str] | None = None,  # for the step's placeholders, beside those of the pod
    shared_by: str | None = None,  # what other pods can be blocked by too, if not the node
    quotes: Sequence[Quote] = (),
    *,
    suggested: Sequence[Remedy] = (),  # the catalog decides which of them are offered
    step_without_remedy: Step = UNNAMED,  # in place of a step that names `podthaw release`, where nothing is offered
    further_step: tuple[str, Step] | None = None,  # with the words that lead to it, such as "Then"
    may_be_slowness: bool = False,  # it shows only that a step is not done yet, which a starved node explains as well
    superseded_by: tuple[Cause, ...] = (),
    caused_by: Subject | None = None,
) -> Finding:
    verdict, _ = force_deletion(case)
    offered = remedies_on_offer(case, cause, verdict, suggested)
    placeholders = pod_placeholders(case) | dict(values or {})

    text = step.text
    if _POD_TO_RELEASE in text:
        is_meant = bool(offered) and (not suggested or offered[0] in suggested)
        if is_meant and offered[0].action is not Action.FORCE_DELETE:
            text = _naming_the_remedy(text, offered, placeholders)
        else:
            text = step_without_remedy.text
    if further_step:
        lead, further = further_step
        text += f" {lead} {further.text[0].lower()}{further.text[1:]}"

    if may_be_slowness and (case.overdue_seconds or 0) < _LONGEST_SLOWNESS_SECONDS:
        superseded_by += (Cause.NODE_OVERLOADED,)
    return Finding(
        Subject.of_pod(case.pod) if case.pod else Subject(POD.name, case.uid, uid=case.uid),
        cause,
        summary,
        _filled_in(case, text, placeholders),
        reason=step.name,
        quotes=list(quotes),
        remedies=offered,
        caused_by=caused_by,
        superseded_by=superseded_by,
        group=_group(case, cause, blocker, shared_by),
        blocker=blocker,
        stage=stage,
    )
