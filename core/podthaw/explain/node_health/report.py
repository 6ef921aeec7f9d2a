"""Runs a check's analyzer, and puts the results of all checks into a NodeUsage's status. The sidecar and a replay share it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from podthaw.api.disks import Filesystem
from podthaw.api.node_health import MAX_CULPRITS, MAX_VICTIMS, NODE_CONDITIONS, NodeFinding
from podthaw.api.record import Condition, format_time
from podthaw.api.usage import NodeStatus, Unavailable
from podthaw.explain.node_health.checks import NodeCheck
from podthaw.reading import Reading, Unread
from podthaw.text import clip, printable
from podthaw.usage.node_checks import NodeScene

MAX_PRESENT_FINDINGS = 24
_MAX_QUOTES = 5
_MAX_FILESYSTEMS = 16
_LONGEST_SENTENCE = 1500
_LONGEST_DETAIL = 400
_RANKS = {kind: rank for rank, kind in enumerate(NODE_CONDITIONS)}


class CheckResult(NamedTuple):
    findings: Sequence[NodeFinding]
    unchecked: dict[str, str]  # why, by the condition's type
    filesystems: Sequence[Filesystem] = ()


def _bounded(finding: NodeFinding) -> NodeFinding:
    omitted = (finding.omitted_victims or 0) + len(finding.victims[MAX_VICTIMS:])
    culprits = finding.culprits[:MAX_CULPRITS]
    return replace(
        finding,
        summary=clip(printable(finding.summary), _LONGEST_SENTENCE),
        next_step=clip(printable(finding.next_step), _LONGEST_SENTENCE),
        about=finding.about and clip(printable(finding.about), _LONGEST_DETAIL),
        culprits=[replace(c, detail=c.detail and clip(printable(c.detail), _LONGEST_DETAIL)) for c in culprits],
        victims=finding.victims[:MAX_VICTIMS],
        omitted_victims=omitted or None,
        quotes=finding.quotes[:_MAX_QUOTES],
    )


def not_checked(check: NodeCheck[Any], why: str) -> CheckResult:
    return CheckResult((), dict.fromkeys(check.types, clip(printable(why), _LONGEST_DETAIL)))


def run_analyzer(check: NodeCheck[Any], facts: Reading[Any], scene: NodeScene) -> CheckResult:
    if isinstance(facts, Unread):
        return not_checked(check, facts.why if facts.what in check.types else str(facts))
    findings = []
    unchecked = {}
    for result in check.analyze(facts, scene):
        if isinstance(result, Unread):
            unchecked[result.what] = clip(printable(result.why), _LONGEST_DETAIL)
        else:
            findings.append(_bounded(result))
    return CheckResult(findings, unchecked, check.filesystems(facts))


def unchecked_in(results: Iterable[tuple[NodeCheck[Any], CheckResult]]) -> dict[str, str]:
    """Why each condition could not be judged, the gravest first."""
    covered: set[str] = set()
    reasons: dict[str, str] = {}
    for check, result in results:
        covered.update(check.types)
        reasons |= result.unchecked
    unjudged = [kind for kind in NODE_CONDITIONS if kind in reasons or kind not in covered]
    return {kind: reasons.get(kind, "no check reads it") for kind in unjudged}


def gravest_first(findings: Iterable[NodeFinding]) -> list[NodeFinding]:
    """What fails now comes before every warning. If there are too many, each type keeps its first."""
    ranked = sorted(findings, key=lambda finding: (finding.warning, _RANKS.get(finding.type, len(_RANKS))))
    spare = MAX_PRESENT_FINDINGS - len({finding.type for finding in ranked})
    kept: list[NodeFinding] = []
    for finding in ranked:
        if all(other.type != finding.type for other in kept):
            kept.append(finding)
        elif spare > 0:
            kept.append(finding)
            spare -= 1
    return kept


def conditions_of(findings: Sequence[NodeFinding], now: float) -> list[Condition]:
    """One for each type that has a present finding, in the words of its first."""
    conditions: dict[str, Condition] = {}
    for finding in findings:
        if finding.ended_at is not None:
            continue
        since = finding.since or format_time(now)
        first = conditions.setdefault(
            finding.type, Condition(finding.type, "True", finding.reason, finding.summary, since)
        )
        first.last_transition_time = min(first.last_transition_time, since)
    return list(conditions.values())


def with_checks(
    status: NodeStatus,
    findings: list[NodeFinding],
    results: Sequence[tuple[NodeCheck[Any], CheckResult]],
    now: float,
) -> NodeStatus:
    unchecked = unchecked_in(results)
    return replace(
        status,
        filesystems=[filesystem for _, result in results for filesystem in result.filesystems][:_MAX_FILESYSTEMS],
        conditions=conditions_of(findings, now),
        findings=findings,
        unchecked=list(unchecked),
        unavailable=status.unavailable + [Unavailable(kind, why) for kind, why in unchecked.items()],
    )
