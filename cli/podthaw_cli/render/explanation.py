"""The answer of `why`, as text and as JSON. Programs read the fields of the JSON, so they must stay."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.evidence import Quote
from podthaw.api.kinds import NAMESPACES, POD, STUCK_POD
from podthaw.api.node_health import Culprit, NodeFinding
from podthaw.api.record import Json, Record, format_time, to_json
from podthaw.api.stuck import RemedyRecord, StuckPod
from podthaw.bundle.model import Bundle, Subject
from podthaw.explain.endings.brief import cause_in_brief, ending_in_brief
from podthaw.explain.endings.records import EndingRecord
from podthaw.explain.finding import Certainty, Change, Finding
from podthaw.explain.node_health.roles import culprit_in_words
from podthaw.explain.past.entry import Entry
from podthaw.explain.past.series import Series
from podthaw.explain.past.timeline import Past
from podthaw.explain.pod_context import kubectl_name
from podthaw.explain.pod_status import is_ready, own_containers
from podthaw.kube.objects import ApiObject
from podthaw.kube.pods import Pod
from podthaw.quotes import gist
from podthaw.reading import Unread
from podthaw.text import capitalised, clip, count, duration_in_words, join_with_and, listing
from podthaw_cli.render.blockers import as_blocker, print_blockers
from podthaw_cli.render.endings import print_last_minute_of
from podthaw_cli.render.output import LineKind, as_document, duration, notify, print_document, print_field, say
from podthaw_cli.render.remedies import cost_of
from podthaw_cli.render.stuck_pods import print_quote, print_stuck_pods
from podthaw_cli.render.timeline import print_timeline
from podthaw_cli.times import local_time, with_local_times

MISSING_FROM_FILES = "a part of the files"  # the `what` of an Unread that rules an all-clear out
_MAX_IN_FULL = 6  # with the brief ones, about one screen
_MAX_BRIEF = 12
_BRIEF_LENGTH = 160
_MAX_CHANGES = 4
_MAX_QUOTES = 2
_QUOTE_LENGTH = 300
_SETTLING_SECONDS = 60
_UNLIMITED = 1 << 30


class Explanation(NamedTuple):
    bundle: Bundle
    findings: list[Finding]
    records: list[StuckPod]
    visited: list[Subject]
    unchecked: list[Unread]
    state: str | None = None  # of the object that was named, if nothing is wrong with it
    blockers: list[Finding] | None = None  # if a namespace, a claim or a volume was named
    fate: str | None = None  # of the object that was named, if it is gone
    recent: Sequence[Series] = ()  # the last day's endings, beside an all-clear
    past: Past | None = None  # with --since
    timeline: list[Entry] | None = None
    has_visited: bool = False  # then, as for a recording, remedies come with their commands
    unseen: Sequence[str] = ()  # the nodes and pods that --visit was to look at, and did not


class Reference(Record):
    kind: str
    name: str
    namespace: str | None = None


class FindingDocument(Record):
    subject: Reference
    cause: str
    certainty: str
    summary: str
    next_step: str
    affects: list[Reference]
    quotes: list[Quote]
    since: str | None = None
    change: Change | None = None
    over: bool = False
    # For a node's own finding.
    reason: str | None = None
    warning: bool = False
    culprits: list[Culprit] = []
    remedies: list[RemedyRecord] = []
    seconds_left: int | None = None  # from now


class Unchecked(Record):
    what: str
    why: str


class TimelineDocument(Record):
    at: str
    type: str
    subject: Reference
    summary: str
    count: int
    until: str | None = None
    count_is_at_least: bool = False
    reason: str = ""
    detail: str = ""
    pods: list[str] = []
    change: Change | None = None


class WhyReport(Record):
    """What the JSON holds beside `items` and `blockers`."""

    findings: list[FindingDocument]
    unchecked: list[Unchecked]
    timeline: list[TimelineDocument] | None = None
    gone: str | None = None


def _reference(subject: Subject) -> Reference:
    return Reference(subject.kind, subject.name, subject.namespace)


def _seconds_left(finding: Finding, now: float | None) -> int | None:
    return None if finding.runs_out_at is None or now is None else max(0, round(finding.runs_out_at - now))


def _as_document(finding: Finding, now: float | None) -> FindingDocument:
    document = FindingDocument(
        _reference(finding.subject),
        str(finding.cause),
        finding.certainty.value,
        finding.summary,
        finding.next_step,
        list(map(_reference, finding.affects)),
        finding.quotes,
        None if finding.since is None else format_time(finding.since),
        finding.change,
        finding.is_over,
    )
    if found := finding.evidence:
        document.reason = found.reason
        document.warning = found.warning
        document.culprits = found.culprits
        document.remedies = [] if finding.is_over else found.remedies
        document.seconds_left = _seconds_left(finding, now)
    return document


def _timeline_document(entry: Entry) -> TimelineDocument:
    return TimelineDocument(
        format_time(entry.at),
        entry.type.value,
        _reference(entry.subject),
        entry.summary,
        entry.times,
        None if entry.until is None else format_time(entry.until),
        entry.is_at_least,
        str(entry.reason),
        entry.detail,
        list(entry.pods),
        entry.change,
    )


def _fate_in_words(explanation: Explanation) -> str | None:
    subject = explanation.bundle.asked_about
    return f"{name_to_ask_about(subject)} {explanation.fate}." if subject and explanation.fate else None


def _unchecked_lines(unchecked: list[Unread]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for unread in unchecked:
        by_reason.setdefault(unread.why, []).append(unread.what)
    return [f"Not checked: {listing(whats, 12)}{f' ({why})' if why else ''}." for why, whats in by_reason.items()]


def explanation_document(explanation: Explanation) -> Json:
    document: Json = {"items": [as_document(STUCK_POD, record) for record in explanation.records]}
    if explanation.blockers is not None:
        document["blockers"] = [to_json(as_blocker(finding, explanation.bundle)) for finding in explanation.blockers]
    unchecked = [Unchecked(unread.what, unread.why) for unread in (*explanation.unchecked, *_unsettled(explanation))]
    timeline = None if explanation.timeline is None else list(map(_timeline_document, explanation.timeline))
    findings = [_as_document(finding, explanation.bundle.now) for finding in explanation.findings]
    report = WhyReport(findings, unchecked, timeline, _fate_in_words(explanation))
    return document | to_json(report)


def print_explanation_document(explanation: Explanation, output: str) -> None:
    print_document(explanation_document(explanation), output)
    notify(*caveats(explanation))


def name_to_ask_about(subject: Subject) -> str:
    """As `why` and kubectl take it."""
    return f"{kubectl_name(subject)} -n {subject.namespace}" if subject.namespace else kubectl_name(subject)


def _counts(subjects: Iterable[Subject]) -> str:
    kinds = Counter(subject.kind for subject in subjects)
    return join_with_and([count(number, "pod" if kind == POD.name else kind) for kind, number in kinds.items()])


def _heading(finding: Finding, now: float | None) -> str:
    parts = [finding.cause if finding.certainty == Certainty.CONFIRMED else f"{finding.cause} (Likely)"]
    if finding.evidence and finding.evidence.warning and finding.is_weak and not finding.is_over:
        parts.append("a warning")
    elif pods := sum(subject.kind == POD.name for subject in finding.affects):
        if found := finding.evidence:
            pods = max(pods, len(found.victims) + (found.omitted_victims or 0))
        parts.append(count(pods + (finding.subject.kind == POD.name), "pod"))
    if finding.is_over:
        parts.append("in the past")
    elif finding.since is not None:
        parts.append(f"since {duration(now - finding.since)} ago" if now else f"since {local_time(finding.since)}")
    return f"{name_to_ask_about(finding.subject)}: {', '.join(parts)}"


def _change_in_words(change: Change, limit: int) -> str:
    which = "The last revision" if change.revision is None else f"Revision {change.revision}"
    when = f", at {change.at}" if change.at else ""
    more = f"; and {len(change.fields) - limit} more" if len(change.fields) > limit else ""
    return f"{which}{when}: {'; '.join(change.fields[:limit])}{more}"


def _affected_in_words(finding: Finding, limit: int) -> str:
    def name(subject: Subject) -> str:
        return kubectl_name(subject) if subject.namespace == finding.subject.namespace else name_to_ask_about(subject)

    return listing(map(name, sorted(finding.affects, key=lambda subject: subject.kind == POD.name)), limit)


def _print_time_left(finding: Finding, now: float | None) -> None:
    if finding.runs_out_at is None:
        return
    at = local_time(finding.runs_out_at, "%H:%M:%S")
    if (seconds := _seconds_left(finding, now)) is None:
        print_field("Time left", f"until about {at}, at that pace.")
    elif seconds:
        print_field("Time left", f"about {duration_in_words(seconds)} from now (until {at}), at that pace.")
    else:
        print_field("Time left", f"none, if that pace has held: it was due at {at}.")


def _print_culprits_and_remedies(finding: Finding, found: NodeFinding, wide: bool, by_hand: bool) -> None:
    for remedy in () if finding.is_over else found.remedies:
        print_field("Remedy", f"{remedy.action}: {remedy.summary}. {cost_of(remedy)}")
        if by_hand and remedy.by_hand:
            print_field("By hand", remedy.by_hand, LineKind.COMMAND)
    culprits = list(filter(None, map(culprit_in_words, found.culprits)))
    if len(culprits) > 1 or (culprits and wide):  # the summary names the first
        print_field("Heaviest", listing(culprits, _UNLIMITED if wide else 3))
    if found.whole_node and not finding.affects and not finding.is_weak:
        print_field("Affects", "every pod of the node")


def _print_finding(
    finding: Finding, now: float | None, wide: bool, is_alone: bool, by_hand: bool, with_evidence: bool
) -> None:
    say(_heading(finding, now), LineKind.HEADING)
    print_field("Why", finding.summary)
    if finding.change and any(field not in finding.summary for field in finding.change.fields):
        print_field("Changed", _change_in_words(finding.change, _UNLIMITED if wide else _MAX_CHANGES))
    _print_time_left(finding, now)
    print_field("Next step", finding.next_step)
    if finding.evidence:
        _print_culprits_and_remedies(finding, finding.evidence, wide, by_hand=wide or by_hand)
    reaches_others = any(subject.kind != POD.name for subject in finding.affects)
    if finding.affects and (wide or is_alone or with_evidence or reaches_others or finding.evidence):
        print_field("Affects", _affected_in_words(finding, _UNLIMITED if wide else 4))
    if wide or is_alone or with_evidence:
        untold = [quote for quote in finding.quotes if quote.text.rstrip(".") not in finding.summary]
        brief = [replace(quote, text=gist(quote, _QUOTE_LENGTH)) for quote in untold[:_MAX_QUOTES]]
        for quote in finding.quotes if wide or with_evidence else brief:
            print_quote(quote, now)
    if (wide or with_evidence) and finding.record:
        print_last_minute_of(finding.record.snapshot, finding.record.ending, finding.record.is_latest)


def _in_brief(record: EndingRecord) -> str:
    return ending_in_brief(record.ending, record.status) if record.is_latest else cause_in_brief(record.ending)


def _brief_line(finding: Finding, now: float | None) -> str:
    if finding.is_over and finding.record:
        return f"{name_to_ask_about(finding.subject)}, in the past: {_in_brief(finding.record)}."
    return f"{_heading(finding, now)}. {finding.summary}"


def _print_brief(findings: list[Finding], now: float | None) -> None:
    say()
    say(f"And {len(findings)} more. Ask about one by its name, or give -o wide for all:")
    for finding in findings[:_MAX_BRIEF]:
        say(clip(f"  {_brief_line(finding, now)}", _BRIEF_LENGTH))
    if len(findings) > _MAX_BRIEF:
        causes = Counter(finding.cause for finding in findings[_MAX_BRIEF:]).most_common()
        say(f"  The rest: {listing((f'{number} {cause}' for cause, number in causes), 6)}.")


def _print_findings(explanation: Explanation, now: float | None, wide: bool, with_evidence: bool) -> None:
    """A stuck pod is printed from its record, which says more than its finding."""
    findings, by_hand = explanation.findings, explanation.bundle.is_saved or explanation.has_visited
    records = {record.spec.pod_uid: record for record in explanation.records}
    is_alone = len(findings) <= 1
    in_full = findings if wide or len(findings) <= _MAX_IN_FULL + 2 else findings[:_MAX_IN_FULL]
    with_a_finding = {finding.subject.uid for finding in findings}
    for index, finding in enumerate(findings):
        is_stuck_pod = finding.subject.uid in records
        affected = [pod for pod in finding.affects if pod.uid not in with_a_finding]
        stuck = [records.pop(s.uid) for s in (finding.subject, *affected) if s.uid and s.uid in records]
        if index >= len(in_full):
            continue
        if index:
            say()
        if not is_stuck_pod:
            _print_finding(finding, now, wide, is_alone, by_hand, with_evidence)
            if stuck:
                say()
        print_stuck_pods(stuck, now, wide, by_hand, is_alone, with_evidence)
    if len(findings) > len(in_full):
        _print_brief(findings[len(in_full) :], now)
    if records and findings:
        say()
    print_stuck_pods(list(records.values()), now, wide, by_hand, not findings, with_evidence)


def _has_just_restarted(pod: Pod, bundle: Bundle) -> bool:
    """A container that crashes at once reads as ready for a moment after its first restart."""
    endings = [container.last_state.terminated for container in own_containers(pod)]
    return any(ending and not bundle.has_lasted(ending.finished_at, _SETTLING_SECONDS) for ending in endings)


def _unsettled(explanation: Explanation) -> list[Unread]:
    """The pods of which it is too early to say. "Nothing is wrong" must not pass over them."""
    bundle = explanation.bundle
    told = {subject.uid for finding in explanation.findings for subject in (finding.subject, *finding.affects)}
    pods = [bundle.pods.get(subject.uid) for subject in explanation.visited if subject.uid and subject.uid not in told]
    live = [pod for pod in pods if pod and pod.is_live]
    starting = [pod.full_name for pod in live if is_ready(pod) is False]
    restarted = [pod.full_name for pod in live if is_ready(pod) and _has_just_restarted(pod, bundle)]
    told |= {record.spec.pod_uid for record in explanation.records}
    leaving = [pod.full_name for pod in pods if pod and pod.deadline is not None and pod.metadata.uid not in told]
    reasons = (
        (starting, "not ready yet, with no error so far"),
        (restarted, "restarted within the last minute"),
        (leaving if bundle.is_saved else [], "terminating, and not known to be overdue"),
    )
    return [Unread(listing(names), why) for names, why in reasons if names]


def all_clear(explanation: Explanation, where: str, has_wider_view: bool) -> str:
    subject = explanation.bundle.asked_about
    if unseen := explanation.unseen:
        return f"It is not known whether all is well: nothing wrong was found, but no visit reached {listing(unseen)}."
    if any(gap.what == MISSING_FROM_FILES for gap in explanation.unchecked):
        return "It is not known whether all is well: nothing wrong was found, but the files lack a part."
    if _unsettled(explanation):
        what = f"{name_to_ask_about(subject)} {explanation.state}. " if subject and explanation.state else ""
        again = "save the objects again in a minute" if explanation.bundle.is_saved else "ask again, or give --watch"
        return f"{what}It is too early to say whether all is well: {again}."
    if subject and explanation.state:
        return f"{name_to_ask_about(subject)} {explanation.state}. Nothing wrong was found."
    if subject and subject.kind != NAMESPACES.name:
        return f"Nothing wrong was found with {name_to_ask_about(subject)}."
    hint = " Use -A for every namespace." if has_wider_view else ""
    if counts := _counts(subject for subject in explanation.visited if subject.kind != NAMESPACES.name):
        return f"Nothing wrong was found with the {counts} {where}.{hint}"
    if explanation.bundle.is_saved:
        return f"No stuck pods {where}."
    return f"There are no pods, workloads or Services to check {where}.{hint}"


def recent_in_words(recent: Sequence[Series]) -> str:
    times = sum(series.times for series in recent)
    how_many = f"{'at least ' if any(series.is_at_least for series in recent) else ''}{count(times, 'bad ending')}"
    where = listing(dict.fromkeys(kubectl_name(series.subject) for series in recent))
    lead = ":" if len(recent) == 1 else ". The gravest:"
    return (
        f"The last 24 hours had {how_many} ({where}){lead} {_in_brief(recent[0].record)}. Add --since 24h to see more."
    )


def caveats(explanation: Explanation) -> list[str]:
    """What the findings leave open: pods that are still starting, and what could not be read."""
    lines = [f"{capitalised(pods.why)}: {pods.what}." for pods in _unsettled(explanation)]
    return [*lines, *_unchecked_lines(explanation.unchecked)]


def print_explanation(
    explanation: Explanation,
    named: ApiObject | None,
    where: str,
    now: float | None,
    wide: bool,
    has_wider_view: bool,
    with_evidence: bool = False,
) -> None:
    """`now` is None if the time is only an estimate. Times are then given as they are, and not as ages.

    `with_evidence` gives each finding the quotes, stacks and figures that `wide` does, and shortens the rest as usual.
    """
    bundle = explanation.bundle
    if explanation.past or any(finding.is_over for finding in explanation.findings):  # as the timeline has them
        findings = [replace(finding, summary=with_local_times(finding.summary)) for finding in explanation.findings]
        explanation = explanation._replace(findings=findings)
    if fate := _fate_in_words(explanation):
        say(with_local_times(fate))
    if named and (deleted := named.metadata.deletion_timestamp) and explanation.blockers is not None:
        print_blockers(named, deleted, explanation.blockers, bundle, explanation.records, now, wide, with_evidence)
    elif explanation.findings or explanation.records:
        _print_findings(explanation, now, wide, with_evidence)
    elif not fate:
        say(all_clear(explanation, where, has_wider_view))
    if explanation.recent:
        say(recent_in_words(explanation.recent))
    if explanation.past and explanation.timeline is not None:
        print_timeline(explanation.timeline, explanation.past.since, explanation.past.focus.namespace, wide)
    notify(*caveats(explanation))
