"""Turns what a rule has found into a Finding: chooses its remedies, and words its next step.

Each NextStep is defined beside the rule that uses it. Only those that several modules share are here.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from podthaw.api.evidence import Quote
from podthaw.api.kinds import POD
from podthaw.api.node_health import KUBELET_UNHEALTHY, NODE_CONDITIONS, RUNTIME_UNHEALTHY
from podthaw.api.stuck import Action, Cause, Stage
from podthaw.bundle.case import Case
from podthaw.bundle.model import Subject
from podthaw.explain.finding import Finding
from podthaw.explain.terminating.safety import force_deletion
from podthaw.remedy.catalog import allowed_remedies
from podthaw.remedy.commands import (
    DEBUG_PREFIX,
    UNNAMED_NODE,
    adapt_step,
    fill,
    has_all_values,
    pod_placeholders,
    services_of,
)
from podthaw.remedy.model import Remedy

_MAX_SLOWNESS_SECONDS = 900  # an overloaded node does not explain a teardown that takes longer
# These causes say where the teardown waits, and a fault of the node can be why.
_MAY_LIE_DEEPER = (
    Cause.UNKNOWN,
    Cause.STUCK_IN_KERNEL,
    Cause.RUNTIME_DOWN,
    Cause.NODE_UNREACHABLE,
    Cause.NODE_OVERLOADED,
)
_SAME_FAULT = {Cause.NODE_UNREACHABLE: KUBELET_UNHEALTHY, Cause.RUNTIME_DOWN: RUNTIME_UNHEALTHY}
_ASK_ABOUT_THE_NODE = "`kubectl podthaw why node/{node}` says more about the node's own trouble."


class NextStep(NamedTuple):
    name: str  # becomes the Finding's reason
    text: str  # with placeholders


_RELEASE_ARGUMENTS = "release {pod} -n {namespace}"
RELEASE_COMMAND = f"`kubectl podthaw {_RELEASE_ARGUMENTS}`"
RESTART_COST = (
    "Running containers outlive that, but it destroys open exec and log streams, and a restarted kubelet can briefly "
    "mark pods not Ready."
)
# The remedy RestartService checks for this and refuses. A restart by hand does not.
KUBELET_READMITS = "A restarted kubelet kills running pods whose node selector or affinity no longer matches the node."

SOME_MOUNT = NextStep(
    "SomeMount",
    "Find out from the storage's side which filesystem or device of the pod does not answer {node}, and restore it. "
    "This destroys nothing.",
)
STOPPED_SHIM = NextStep(
    "StoppedShim", f"Resume the shim: {RELEASE_COMMAND}. This destroys nothing; the kubelet then stops the pod."
)
BLOCKED_DAEMON = NextStep(
    "BlockedDaemon",
    "No kill or restart ends a wait in the kernel. `kubectl podthaw why node/{node}` shows what it waits for, usually a "
    "disk or a mount. Restore that, which destroys nothing, or else drain and reboot the node.",
)
NO_TARGET = NextStep(
    "Unnamed",
    "The evidence does not single out what to act on. `kubectl podthaw why -A -o yaml` lists the pod's tasks and "
    "mounts, among which to look for it. This destroys nothing.",
)


def on_the_node(command: str) -> str:
    """A kubectl command that runs `command` on the node. It needs a kubelet and a runtime that can still start a pod."""
    return f"`{DEBUG_PREFIX}{command}`"


def _name_the_remedy(text: str, remedies: list[Remedy], values: Mapping[str, str]) -> str:
    """Adds the first remedy to the release command in `text`, since the cause can change before someone runs it."""
    action = remedies[0].action
    command = _RELEASE_ARGUMENTS if "pod" in values else "release {uid}"
    command += f" --action {action}"
    if "target" in values and sum(remedy.action is action for remedy in remedies) > 1:
        command += " --target {target}"
    return text.replace(_RELEASE_ARGUMENTS, command)


def _filled_in(case: Case, text: str, values: dict[str, str]) -> str:
    text = adapt_step(text, services_of(case))
    if values["node"] is UNNAMED_NODE:  # then the reader is on the node, or has only its files
        text = text.replace(DEBUG_PREFIX, "")
    return fill(text if has_all_values(text, values) else NO_TARGET.text, values)


def _group(case: Case, cause: Cause, blocker: str, shared_by: str | None) -> str | None:
    if cause is Cause.UNKNOWN:
        return None
    if shared_by:
        return f"{cause}: {shared_by}"
    if cause is Cause.BLOCKED_IO:
        return f"{cause}: {blocker} on {case.node_name or UNNAMED_NODE}"
    return f"{cause}: {case.node_name}" if case.node_name else None


def stuck_because(
    case: Case,
    cause: Cause,
    blocker: str,
    summary: str,
    stage: Stage,
    step: NextStep,
    *,
    values: Mapping[str, str] | None = None,  # for the step's placeholders, beside those of the pod
    shared_by: str | None = None,  # what can block other pods too, such as a server. By default, the node
    quotes: Sequence[Quote] = (),
    suggested: Sequence[Remedy] = (),  # the catalog decides which of them are allowed
    step_without_remedy: NextStep = NO_TARGET,  # replaces a step that names `podthaw release`, if no remedy fits it
    further_step: tuple[str, NextStep] | None = None,  # with the words that lead to it, such as "Then"
    may_be_slowness: bool = False,  # the rule saw only an unfinished stage, which an overloaded node explains too
    superseded_by: tuple[Cause, ...] = (),
    caused_by: Subject | None = None,
) -> Finding:
    verdict, _ = force_deletion(case)
    remedies = allowed_remedies(case, cause, verdict, suggested)
    placeholders = pod_placeholders(case) | dict(values or {})

    text = step.text
    if _RELEASE_ARGUMENTS in text:
        first_fits_the_step = bool(remedies) and (not suggested or remedies[0] in suggested)
        if first_fits_the_step and remedies[0].action is not Action.FORCE_DELETE:
            text = _name_the_remedy(text, remedies, placeholders)
        else:
            text = step_without_remedy.text
    if further_step:
        lead, further = further_step
        text += f" {lead} {further.text[0].lower()}{further.text[1:]}"

    if case.node_faults and (may_be_slowness or cause in _MAY_LIE_DEEPER):
        # The fixed sentences name no pod, since the summary goes into an Event.
        others = dict.fromkeys(fault.type for fault in case.node_faults if fault.type != _SAME_FAULT.get(cause))
        summary = " ".join([f"{summary.rstrip('.')}.", *(NODE_CONDITIONS.get(kind, kind) for kind in others)])
        if "why node/" not in text:
            text += f" {_ASK_ABOUT_THE_NODE}"

    if may_be_slowness and (case.overdue_seconds or 0) < _MAX_SLOWNESS_SECONDS:
        superseded_by += (Cause.NODE_OVERLOADED,)
    return Finding(
        Subject.of_pod(case.pod) if case.pod else Subject(POD.name, case.uid, uid=case.uid),
        cause,
        summary,
        _filled_in(case, text, placeholders),
        reason=step.name,
        quotes=list(quotes),
        remedies=remedies,
        caused_by=caused_by,
        superseded_by=superseded_by,
        group=_group(case, cause, blocker, shared_by),
        blocker=blocker,
        stage=stage,
    )
