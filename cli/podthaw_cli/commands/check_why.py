"""Joins the findings of `why` to those of `check`, and applies --ignore to both.

`check` has documented names for some troubles, such as CrashLooping, and reports them for each pod. `why` knows their
cause. Such a trouble is reported once, under the documented name, with the cause in its detail.
"""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api import node_health
from podthaw.api.kinds import CLAIM, NAMESPACES, NODE, POD, SERVICE
from podthaw.api.node_health import NODE_CONDITIONS
from podthaw.api.stuck import Cause
from podthaw.api.usage import CONDITIONS, CRASH_LOOPING, FAILED, NOT_READY, OOM_KILLED, RESTARTED
from podthaw.bundle.model import ListAll, Subject
from podthaw.errors import UnusableInput
from podthaw.explain.finding import CauseWord, Certainty, Finding, Impact
from podthaw.explain.kinds import KINDS
from podthaw.explain.services.context import ServiceCause
from podthaw.explain.terminating.grace import GraceCause
from podthaw.explain.workloads.causes import JobCause, WorkloadCause
from podthaw.kube.records import RECORDS
from podthaw.reading import Unread
from podthaw.text import listing
from podthaw_cli.commands.check_rules import LEAKED, NOT_MEASURED, STUCK
from podthaw_cli.render.explanation import Explanation, name_to_ask_about
from podthaw_cli.subjects import SHORT_NAMES

WHY = "why"
HISTORY = "history"

_STUCK_CAUSES = frozenset(Cause)
# Problems that are a pod's present state, so that its finding is their cause.
_STATES = (CRASH_LOOPING, FAILED, NOT_READY)
_JOB_FAILURES = (
    JobCause.FAILED,
    JobCause.BACKOFF_LIMIT_EXCEEDED,
    JobCause.DEADLINE_EXCEEDED,
    JobCause.FAILED_BY_POLICY,
)
_IDLE_CAUSES = (WorkloadCause.SCALED_TO_ZERO, ServiceCause.NO_PODS, ServiceCause.NO_ENDPOINTS)
# These fail by themselves. A CI runner can have a node's other faults all along, since kind shares its kernel and limits.
_GRAVE_FAULTS = (
    node_health.DISK_FAILING,
    node_health.FILESYSTEM_READ_ONLY,
    node_health.KUBELET_UNHEALTHY,
    node_health.RUNTIME_UNHEALTHY,
)


class Ignored(NamedTuple):
    """The words of --ignore, in their documented spelling."""

    causes: frozenset[str] = frozenset()
    kinds: frozenset[str] = frozenset()
    why: bool = False  # all of its findings
    history: bool = False  # that the history cannot be asked for


def _cause_words() -> list[str]:
    of_why = [str(word) for group in CauseWord.__subclasses__() for word in group]
    return [
        STUCK,
        LEAKED,
        CRASH_LOOPING,
        FAILED,
        RESTARTED,
        NOT_READY,
        *CONDITIONS,
        *NODE_CONDITIONS,
        *map(str, Cause),
        *of_why,
    ]


def _kind_words() -> dict[str, str]:
    """Each kind by the spellings that kubectl takes."""
    kinds = [POD, *(record.KIND for record in RECORDS.values())]
    words = {word.lower(): kind.name for kind in kinds for word in (kind.plural, kind.name)}
    return words | {short: name for name, short in SHORT_NAMES.items()} | {"pdb": "PodDisruptionBudget"}


def _unknown_word(word: str, known: dict[str, str]) -> UnusableInput:
    if word.lower() == NOT_MEASURED.lower():
        return UnusableInput(
            f"--ignore does not take {NOT_MEASURED}, since check passes only what it saw: "
            f"--ignore {HISTORY} judges by the API alone"
        )
    near = difflib.get_close_matches(word.lower(), known, 1, 0.7)
    near = near or [lowercase for lowercase in known if len(word) > 2 and word.lower() in lowercase]
    hint = (
        f"did you mean {known[near[0]]}?"
        if near
        else f"give a cause of docs/causes.md, a kind such as Job, {WHY} or {HISTORY}"
    )
    return UnusableInput(f"--ignore does not know {word[:80]!r}: {hint}")


def parse_ignored(texts: Sequence[str]) -> Ignored:
    words = [word.strip() for text in texts for word in text.split(",")]
    causes = {cause.lower(): cause for cause in _cause_words()}
    kinds = _kind_words()
    known = causes | kinds | {WHY: WHY, HISTORY: HISTORY}
    for word in words:
        if word.lower() not in known:
            raise _unknown_word(word, known)
    given = {word.lower() for word in words}
    return Ignored(
        frozenset(causes[word] for word in given & causes.keys()),
        frozenset(kinds[word] for word in given & kinds.keys()),
        why=WHY in given,
        history=HISTORY in given,
    )


def _pods_of(finding: Finding) -> list[str]:
    return [subject.uid for subject in (finding.subject, *finding.affects) if subject.uid]


def _ended_before(finding: Finding, explanation: Explanation, start: int) -> bool:
    pods = [explanation.bundle.pods.get(uid) for uid in _pods_of(finding)]
    if not pods and finding.cause in _JOB_FAILURES:
        return finding.since is not None and finding.since < start
    return bool(pods) and all(
        pod and pod.finished and (pod.finished_at or finding.since or start) < start for pod in pods
    )


def _explains(finding: Finding, problem: Finding) -> bool:
    """For a problem of one of the finding's pods. A node's trouble goes beyond those, and has a line of its own."""
    if finding.subject.kind == NODE.name:
        return False
    if finding.cause in _STUCK_CAUSES and problem.cause in (STUCK, LEAKED):
        return True
    if problem.cause == OOM_KILLED:
        return "OOM" in finding.cause or "Memory" in finding.cause
    return problem.cause in _STATES


def _is_only_a_condition(finding: Finding, has_since: bool) -> bool:
    """Those are for --fail-on, unless one leaves a Service without pods. An OOM kill fails unless it is before --since."""
    if finding.cause == OOM_KILLED and not has_since:
        return False
    return finding.cause in CONDITIONS and not any(subject.kind == SERVICE.name for subject in finding.affects)


def _is_failure(finding: Finding, ignored: Ignored, has_since: bool) -> bool:
    """A node's own finding fails if one of those that it stands for would."""
    if finding.evidence is None:
        return not _is_only_a_condition(finding, has_since)
    if not finding.stands_for:
        return finding.cause in _GRAVE_FAULTS and not finding.is_weak
    causes = [cause for cause in finding.stands_for if cause not in ignored.causes]
    return not all(_is_only_a_condition(replace(finding, cause=cause), has_since) for cause in causes)


def node_notices(explanation: Explanation, problems: Sequence[Finding]) -> list[str]:
    failed = {problem.cause for problem in problems if problem.subject.kind == NODE.name}
    passed = [f for f in explanation.findings if f.evidence and f.cause not in failed]
    words = listing(dict.fromkeys(f"{name_to_ask_about(f.subject)} ({f.cause})" for f in passed))
    return [f"Passed, unless you give --fail-on nodes: {words}. podthaw why says more."] if passed else []


def _is_unused(finding: Finding) -> bool:
    """A Service, workload or claim that nobody waits for. Other leftovers, such as a failed Job, tell of a failure."""
    is_about_a_claim = any(subject.kind == CLAIM.name for subject in (finding.subject, *finding.affects))
    is_idle = finding.cause in _IDLE_CAUSES or (is_about_a_claim and not _pods_of(finding))
    return is_idle and finding.impact == Impact.LEFTOVER


def unused_notices(explanation: Explanation) -> list[str]:
    unused = [f"{name_to_ask_about(f.subject)} ({f.cause})" for f in explanation.findings if _is_unused(f)]
    return [f"Passed, since nothing seems to use them: {listing(unused)}. podthaw why says more."] if unused else []


def _hedged(finding: Finding) -> str:
    return finding.summary if finding.certainty == Certainty.CONFIRMED else f"Likely: {finding.summary}"


def _with_cause(problem: Finding, finding: Finding) -> Finding:
    if problem.cause in (STUCK, LEAKED):  # which have their diagnosis already
        return problem
    name = "" if finding.cause == problem.cause else f"{finding.cause}: "
    summary = f"{problem.summary.rstrip('.')}. {name}{_hedged(finding)}"
    return replace(problem, summary=summary, next_step=finding.next_step)


def _as_problem(finding: Finding) -> Finding:
    if finding.subject.kind == POD.name and finding.cause in _STUCK_CAUSES:  # such as a pod of another namespace
        return replace(finding, cause=STUCK, summary=f"{finding.cause}: {finding.summary}")
    return replace(finding, summary=_hedged(finding))


def joined(problems: list[Finding], explanation: Explanation, ignored: Ignored, start: int | None) -> list[Finding]:
    """Root causes first. With `start`, pods that had ended by then are left out, as they are of the other problems."""
    own: dict[int, Finding] = dict(enumerate(problems))
    by_pod: dict[str | None, list[int]] = defaultdict(list)
    for index, problem in own.items():
        by_pod[problem.subject.uid].append(index)
    roots = []
    for finding in explanation.findings:
        pods = _pods_of(finding)
        explained = [i for uid in pods for i in by_pod.get(uid, ()) if _explains(finding, problems[i])]
        for index in explained:
            if finding.cause in ignored.causes:
                own.pop(index, None)
            elif index in own:
                own[index] = _with_cause(own[index], finding)
        covered = {problems[index].subject.uid for index in explained}
        is_told = bool(pods) and (covered.issuperset(pods) or finding.subject.uid in covered)
        is_ignored = finding.cause in ignored.causes or finding.subject.kind in ignored.kinds or _is_unused(finding)
        is_ignored = is_ignored or finding.cause in tuple(GraceCause)  # on its way out, and not stuck yet
        is_over = start is not None and _ended_before(finding, explanation, start)
        if not (is_told or is_ignored or is_over) and _is_failure(finding, ignored, start is not None):
            roots.append(_as_problem(finding))
    return [*roots, *own.values()]


def unread_lists(explanation: Explanation, namespace: str | None) -> Iterator[Finding]:
    """The scope's own lists, in which a broken object could hide. The role `view` has all that are in a namespace."""
    if explanation.bundle.is_saved:
        return
    unread: dict[Unread, None] = {}
    for query, reading in explanation.bundle.answers.items():
        if not (isinstance(query, ListAll) and isinstance(reading, Unread)):
            continue
        entry = KINDS.get(query.kind.name)
        if entry and entry.listed and query.kind.namespaced and query.namespace == namespace and not query.node:
            unread[reading] = None
    for reading in unread:
        step = f"It takes the role view. --ignore {WHY} leaves these objects out."
        yield Finding(
            Subject(NAMESPACES.name, namespace or "", namespace), NOT_MEASURED, f"Could not read {reading}.", step
        )
