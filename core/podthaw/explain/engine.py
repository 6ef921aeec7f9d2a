"""Runs the analyzers of each kind of object, follows their findings to the root causes, and ranks those.

An analyzer is a pure function from an object and a Bundle to Findings. It knows no other analyzer, and makes no request:
if it asks the Bundle for something that nobody has read yet, the engine has that collected and runs it again. The
requests of all analyzers in a round go out together, so a thousand broken pods cost a few lists.

An analyzer relates to others through what it yields:

  Includes        A Deployment includes its pods. Their findings are its own, and it is in their `affects`.
  caused_by       A pod waits for a claim. If the claim has findings, they take the place of the pod's.
  only_by         Narrows that to these causes: a node's full disk explains an eviction, and its cordon does not.
  superseded_by   Causes that explain this finding away, if the same subject has one.
  is_fallback     "The rollout has stalled" is told only if nothing else was found for the object.
  is_weak         A logged error that may be harmless takes no other finding's place, and ranks below its equals.
  variant         Findings with the same subject, cause and variant are told once. It is often a container's name.
  group           Fifty pods wait for one NFS server. Findings of one group are told once, whatever their subjects.
  impact          Takes the place of the subject's own. The gravest among that and the affected objects' sets the rank.
  stands_for      A node's own finding explains only the trouble whose finding it has replaced: a clock that is off does
                  not keep a pod from being scheduled there.
  precedence      Orders one subject's findings among themselves: a failed disk comes before the kubelet that it killed.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from podthaw.api.kinds import POD
from podthaw.bundle.model import Bundle, Collector, NotCollected, ObjectT, Query, Subject
from podthaw.explain.analyzer import drop_superseded
from podthaw.explain.blockers import held_by_finalizers
from podthaw.explain.finding import Certainty, Finding, Impact, Includes
from podthaw.kube.objects import ApiObject
from podthaw.reading import Unread

ItemT = TypeVar("ItemT", bound=Hashable)
ResultT = TypeVar("ResultT")

Result = Finding | Includes | Unread  # an Unread says what the analyzer could not judge
_DELETION_SECONDS = 60  # an object that is deleted may take this long to go
_MAX_CHAIN = 30  # real chains have about five links


@dataclass(frozen=True)
class KindAnalyzers(Generic[ObjectT]):
    """How one kind of object is explained."""

    record: type[ObjectT]
    analyzers: Sequence[Callable[[ObjectT, Bundle], Iterable[Result]]] = ()
    # What keeps the object from being deleted. While it is terminating, this runs in place of the analyzers.
    holders: Callable[[ObjectT, Bundle], Iterable[Finding]] | None = None
    # For an object with no finding. It completes "deployment/web …", as in "has 3 of 3 pods ready".
    state: Callable[[ObjectT, Bundle], str] | None = None
    # How grave it is that a finding affects the object.
    impact: Callable[[ObjectT, Bundle], Impact | None] | None = None
    # Adds to a finished finding whose subject is the object, such as what has changed.
    annotate: Callable[[ObjectT, Finding, Bundle], Finding] | None = None
    listed: bool = True  # whether a question with no subject looks at each object of the kind


class Conclusion(NamedTuple):
    findings: list[Finding]  # root causes, the gravest first
    visited: list[Subject]
    unjudged: list[Unread]


def settle(
    items: Iterable[ItemT], work: Callable[[ItemT], ResultT], bundle: Bundle, collect: Collector
) -> dict[ItemT, ResultT]:
    """Does the work for each item, and again for those that asked for something that the Bundle lacked."""
    ordered = list(items)
    results: dict[ItemT, ResultT] = {}
    waiting = ordered
    while waiting:
        missing: dict[Query[Any], None] = {}
        for item in waiting:
            try:
                results[item] = work(item)
            except NotCollected as error:
                missing[error.query] = None
        bundle.collect_all(collect, list(missing))
        waiting = [item for item in waiting if item not in results]
    return {item: results[item] for item in ordered}


def _link_of(result: Result) -> Subject | None:
    if isinstance(result, Includes):
        return result.subject
    return result.caused_by if isinstance(result, Finding) else None


def _key_of(finding: Finding) -> Hashable:
    return (finding.cause, finding.group) if finding.group else (finding.subject, finding.cause, finding.variant)


def explains_nothing(root: Finding) -> bool:
    return root.is_weak or (root.evidence is not None and not root.stands_for)


def _can_cause(root: Finding, finding: Finding) -> bool:
    if finding.only_by:
        return not root.is_weak and any(cause in finding.only_by for cause in (root.cause, *root.stands_for))
    return not explains_nothing(root)


class _Roots:
    """The root causes of each subject, from the results of all that were visited."""

    def __init__(self, results: Mapping[Subject, list[Result]]) -> None:
        self._results = results
        self._roots: dict[Subject, list[Finding]] = {}

    def of(self, subject: Subject, chain: tuple[Subject, ...] = ()) -> list[Finding]:
        if subject in chain or len(chain) > _MAX_CHAIN:
            return []
        if subject not in self._roots:
            self._roots[subject] = self._follow(self._results.get(subject, []), (*chain, subject))
        return self._roots[subject]

    def _follow(self, results: list[Result], chain: tuple[Subject, ...]) -> list[Finding]:
        roots: list[Finding] = []
        fallbacks: list[Finding] = []
        for finding in drop_superseded([result for result in results if isinstance(result, Finding)]):
            deeper = self.of(finding.caused_by, chain) if finding.caused_by else []
            if deeper := [root for root in deeper if _can_cause(root, finding)]:
                roots += deeper
            elif finding.is_fallback:
                fallbacks.append(finding)
            else:
                roots.append(finding)
        for result in results:
            if isinstance(result, Includes):
                roots += self.of(result.subject, chain)
        return fallbacks + roots if all(map(explains_nothing, roots)) else roots


def _merged(told: Iterable[Finding], reached: Mapping[Subject, list[Finding]]) -> list[Finding]:
    """One finding for each fault, with every object that led to it."""
    alike: dict[Hashable, dict[int, Finding]] = {}
    for finding in told:
        alike.setdefault(_key_of(finding), {})[id(finding)] = finding
    affected: dict[Hashable, dict[Subject, None]] = {key: {} for key in alike}
    for subject, roots in reached.items():
        for root in roots:
            if (key := _key_of(root)) in affected:
                affected[key] |= dict.fromkeys((subject, root.subject, *root.affects))
    merged = []
    for key, findings in alike.items():
        best = min(findings.values(), key=lambda one: (one.certainty != Certainty.CONFIRMED, one.is_weak))
        since = min((finding.since for finding in findings.values() if finding.since), default=None)
        affects = tuple(subject for subject in affected[key] if subject != best.subject)
        stands_for = tuple(dict.fromkeys(cause for finding in findings.values() for cause in finding.stands_for))
        merged.append(replace(best, since=since, affects=affects, stands_for=stands_for))
    return merged


def _rank(finding: Finding) -> tuple[object, ...]:
    subject = finding.subject
    is_uncertain = finding.certainty != Certainty.CONFIRMED
    return finding.impact, is_uncertain, finding.is_weak, -len(finding.affects), subject.namespace or "", subject.name


def _ranked(findings: Iterable[Finding]) -> list[Finding]:
    """A subject's findings that have a precedence keep the ranks that they have won, and share them out by it."""
    ranked = sorted(findings, key=_rank)
    places: dict[Subject, list[int]] = {}
    for place, finding in enumerate(ranked):
        if finding.precedence is not None:
            places.setdefault(finding.subject, []).append(place)
    for own in places.values():
        ordered = sorted((ranked[place] for place in own), key=lambda finding: finding.precedence or ())
        for place, finding in zip(own, ordered, strict=True):
            ranked[place] = finding
    return ranked


class Engine:
    """Answers one question. It adds to the Bundle what the analyzers ask for."""

    def __init__(self, kinds: Mapping[str, KindAnalyzers[Any]], bundle: Bundle, collect: Collector) -> None:
        self._kinds = kinds
        self._bundle = bundle
        self._collect = collect

    def _settle(self, items: Iterable[ItemT], work: Callable[[ItemT], ResultT]) -> dict[ItemT, ResultT]:
        return settle(items, work, self._bundle, self._collect)

    def _object(self, subject: Subject) -> Any:
        """None if the object is gone, could not be read, or is of a kind that has no analyzers."""
        if subject.uid is not None:
            return self._bundle.pods.get(subject.uid)
        entry = self._kinds.get(subject.kind)
        return entry and self._bundle.find(entry.record, subject.name, subject.namespace)

    def _holders(self, found: ApiObject) -> list[Result]:
        entry = self._kinds[found.kind]
        if entry.holders:
            return list(entry.holders(found, self._bundle))
        return [*held_by_finalizers(found, found.kind.lower())]

    def _results(self, subject: Subject) -> list[Result]:
        bundle, found = self._bundle, self._object(subject)
        if found is None:
            return []
        if isinstance(found, ApiObject) and found.terminating:
            seconds = bundle.seconds_since(found.metadata.deletion_timestamp)
            is_late = seconds is None or seconds >= _DELETION_SECONDS
            return self._holders(found) if is_late or bundle.is_saved or bundle.asked_about else []
        return [result for analyzer in self._kinds[subject.kind].analyzers for result in analyzer(found, bundle)]

    def _walk(
        self, subjects: Iterable[Subject], results_of: Callable[[Subject], list[Result]]
    ) -> dict[Subject, list[Result]]:
        results: dict[Subject, list[Result]] = {}
        waiting = dict.fromkeys(subjects)
        while waiting:
            found = self._settle(waiting, results_of)
            results |= found
            links = (_link_of(result) for own in found.values() for result in own)
            waiting = dict.fromkeys(link for link in links if link and link not in results)
        return results

    def _impact_on(self, subject: Subject) -> Impact | None:
        found = self._object(subject)
        if found is None:
            return None
        if isinstance(found, ApiObject) and found.terminating:
            return Impact.BLOCKED
        impact = self._kinds[subject.kind].impact
        return impact(found, self._bundle) if impact else None

    def _finished(self, finding: Finding, impacts: Mapping[Subject, Impact | None]) -> Finding:
        suffered = [finding.impact or impacts[finding.subject], *(impacts[subject] for subject in finding.affects)]
        finding = replace(finding, impact=min(filter(None, suffered), default=Impact.DEGRADED))
        found = self._object(finding.subject)
        annotate = self._kinds[finding.subject.kind].annotate if found else None
        return annotate(found, finding, self._bundle) if annotate else finding

    def explain(self, subjects: Sequence[Subject], known: Sequence[Finding] = ()) -> Conclusion:
        """`known` are findings about objects that are gone, to be grouped and ranked with the rest."""
        results = self._walk(subjects, self._results)
        results |= {finding.subject: [finding] for finding in known}
        roots = _Roots(results)
        asked = [*subjects, *(finding.subject for finding in known)]
        told = [root for subject in asked for root in roots.of(subject)]
        merged = _merged(told, {subject: roots.of(subject) for subject in results})
        touched = dict.fromkeys(subject for finding in merged for subject in (finding.subject, *finding.affects))
        impacts = self._settle(touched, self._impact_on)
        finished = self._settle(range(len(merged)), lambda index: self._finished(merged[index], impacts))
        unjudged = [result for own in results.values() for result in own if isinstance(result, Unread)]
        return Conclusion(_ranked(finished.values()), list(results), unjudged)

    def blockers(self, held: ApiObject) -> list[Finding]:
        """What would keep the object from being deleted, whether or not it is. Each stuck pod stands for itself."""
        start = Subject.of_object(held)

        def results_of(subject: Subject) -> list[Result]:
            results = self._holders(held) if subject == start else self._results(subject)
            if subject.kind == POD.name:
                return [replace(result, caused_by=None) for result in results if isinstance(result, Finding)]
            return results

        return _Roots(self._walk([start], results_of)).of(start)

    def state(self, subject: Subject) -> str | None:
        def state_of(subject: Subject) -> str | None:
            found = self._object(subject)
            state = self._kinds[subject.kind].state if found else None
            return state(found, self._bundle) if state else None

        return self._settle([subject], state_of)[subject]
