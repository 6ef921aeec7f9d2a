"""Brings the node's view of a failing probe into `why`: from a checkup of a running container, or the record of a kill."""

from podthaw.api import usage
from podthaw.api.ending import EndedBy
from podthaw.explain.editing import EDIT
from podthaw.explain.probes.causes import CAUSES_BY_NODE_VIEW, PATIENTLY, SOON, ProbeCause, Verdict
from podthaw.explain.probes.messages import Role
from podthaw.explain.probes.node_view import ProbeReason, Seen, own_ports
from podthaw.explain.probes.probed import Probed
from podthaw.explain.running.checkups import as_seen
from podthaw.explain.running.published import slowing_condition, summary_and_step

ROLES_BY_ENDING = {EndedBy.LIVENESS_PROBE.value: Role.LIVENESS, EndedBy.STARTUP_PROBE.value: Role.STARTUP}

_SET_PORT = f"Set the port of the {{field}} to {{port}}, or make the app listen on the probe's: {EDIT}."
_READ_WHY = (
    "See in `kubectl logs {pod} -n {namespace} -c {container}` what keeps its server from starting, and check that the "
    "app is set to listen on the probe's port."
)
_SEE_THE_STACKS = " `kubectl podthaw inspect {pod} -n {namespace}` lists every thread's wait."


def seen_in_words(probed: Probed, seen: Seen) -> str:
    if probed.record or probed.checkup is None:
        return seen.sentence
    return as_seen(probed.context, probed.checkup, seen.sentence)


def _step(probed: Probed, seen: Seen, cause: str) -> str:
    condition = slowing_condition(probed.context, probed.spec.name)
    if condition and condition.type == cause and cause != usage.THROTTLED:  # it knows whose fault that is
        return summary_and_step(probed.context, condition)[1]
    if seen.word == ProbeReason.WRONG_PORT and probed.checkup:
        ports = own_ports(probed.checkup, probed.context.pod)
        declared = [own.container_port for own in probed.spec.ports or () if own.container_port in ports]
        if len(right := declared or ports) == 1:
            return probed.step(_SET_PORT, port=str(right[0]))
    if seen.word == ProbeReason.NOT_LISTENING and not probed.has_killed:
        return probed.step(_READ_WHY)
    if seen.word in (ProbeReason.DEADLOCKED, ProbeReason.BLOCKED) and not probed.has_killed:
        return seen.step + probed.step(_SEE_THE_STACKS)
    return seen.step


def verdict_of(probed: Probed, seen: Seen) -> Verdict:
    """For any reason but NothingSeen."""
    cause, patience = CAUSES_BY_NODE_VIEW[seen.word]
    checkup = probed.checkup
    if seen.word == ProbeReason.WRONG_FAMILY and not probed.goes_over_ipv6:
        cause = ProbeCause.OTHER_ADDRESS
    if seen.word == ProbeReason.NOT_LISTENING and checkup and checkup.is_idle and probed.role != Role.STARTUP:
        patience = 2 * SOON
    if patience == SOON and probed.role == Role.STARTUP:  # that probe is there to allow a slow start
        patience = PATIENTLY
    if seen.is_likely:
        patience = max(patience, 2 * SOON)
    return Verdict(cause, seen_in_words(probed, seen), _step(probed, seen, cause), patience, seen.is_likely)
