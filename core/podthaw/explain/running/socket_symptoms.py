"""Joins a pod's trouble with sockets to the failing probe or the logged timeout that it can explain.

The stages that find those come first, and would hide it. But a peer that does not answer can also be one that the pod does
not need, so the symptom stays the finding, and gets the facts and the step.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from podthaw.api import usage
from podthaw.explain.crashing.log_patterns import LogCause
from podthaw.explain.engine import Result
from podthaw.explain.finding import Finding
from podthaw.explain.pod_context import PodContext
from podthaw.explain.probes.causes import ProbeCause
from podthaw.explain.running.published import socket_findings

_NO_ANSWER = (ProbeCause.TIMEOUT, ProbeCause.UNREACHABLE, ProbeCause.FAILS, ProbeCause.COMMAND_FAILS)
_NEEDS_A_PEER = (
    *_NO_ANSWER,
    ProbeCause.UNHEALTHY,
    ProbeCause.NOT_LISTENING,
    ProbeCause.TOO_EARLY,
    ProbeCause.BLOCKED,
    ProbeCause.NOT_ACCEPTING,
    LogCause.CONNECTION_TIMED_OUT,
    LogCause.CALLS_TIME_OUT,
    LogCause.DEPENDENCY_UNAVAILABLE,
    LogCause.DNS_UNAVAILABLE,
    LogCause.NAME_NOT_RESOLVED,
)
# A full queue is only a symptom of these.
_FILL_THE_QUEUE = {
    ProbeCause.DEADLOCKED,
    ProbeCause.BLOCKED,
    ProbeCause.STOPPED,
    ProbeCause.NOT_ACCEPTING,
    usage.FROZEN,
    usage.THROTTLED,
}
_SYMPTOMS: dict[str, tuple[str, ...]] = {
    usage.NEAR_PORT_LIMIT: (*_NEEDS_A_PEER, LogCause.BAD_LISTEN_ADDRESS),
    usage.LISTEN_OVERFLOW: _NO_ANSWER,
    usage.PEER_UNANSWERED: _NEEDS_A_PEER,
    usage.SOCKETS_LEAKING: (*_NO_ANSWER, LogCause.TOO_MANY_OPEN_FILES),
}


def _joined(symptom: Finding, trouble: Finding) -> Finding:
    if trouble.summary in symptom.summary:
        return symptom
    return replace(
        symptom,
        summary=f"{symptom.summary} The node shows a likely reason. {trouble.summary}",
        next_step=f"{trouble.next_step} If that is not it: {symptom.next_step}",
    )


def with_socket_trouble(context: PodContext, results: list[Result]) -> Iterator[Result]:
    """`results` are those of the stage that has the answer. Trouble that explains none of them is told beside them."""
    findings = [result for result in results if isinstance(result, Finding)]
    yield from (result for result in results if not isinstance(result, Finding))
    if not findings:
        return
    told = {finding.cause for finding in findings}
    for trouble in socket_findings(context):
        if trouble.cause in told or (trouble.cause == usage.LISTEN_OVERFLOW and told & _FILL_THE_QUEUE):
            continue
        symptoms = _SYMPTOMS[trouble.cause]
        is_joined = any(finding.cause in symptoms for finding in findings)
        findings = [_joined(finding, trouble) if finding.cause in symptoms else finding for finding in findings]
        if not is_joined:
            yield trouble
        elif trouble.caused_by:  # so that what is wrong with the peer is told too
            yield replace(trouble, is_fallback=True)
    yield from findings
