"""Runs analyzers, and follows their findings to the root cause.

An analyzer is a pure function from a subject and a Bundle to Findings, the gravest first. It looks at its own subject and
knows no other analyzer. It relates to them through three fields of a Finding, which the engine acts on:

  superseded_by   A pod that never started also has its finalizer. The finding Finalizer names NeverStarted here, and is
                  dropped when both are found.
  caused_by       A claim cannot go because a pod uses it. If that pod is stuck, the pod's cause is the answer, and the
                  claim is in its `affects`.
  group           Fifty pods wait for one NFS server. They are told once, and the largest group comes first.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from podthaw.api.kinds import Kind
from podthaw.bundle.model import Bundle, Get, ObjectReader, Query, Subject
from podthaw.explain.finding import Finding
from podthaw.kube.objects import ApiObject
from podthaw.reading import Reading, Unread

BundleT = TypeVar("BundleT", bound=Bundle)  # a command can collect more than a plain Bundle holds
Analyzer = Callable[[Subject, Bundle], Iterable[Reading[Finding]]]


class KindAnalyzers(NamedTuple):
    """How one kind of object is explained."""

    kind: Kind
    short_name: str  # as kubectl takes it
    analyzers: Sequence[Analyzer]
    # What the analyzers read beside the object itself. None for pods, which come with the list that names them.
    needs: Callable[[ApiObject], Iterable[Query[Any]]] | None = None


def analyze(
    subject: Subject,
    bundle: BundleT,
    analyzers: Iterable[Callable[[Subject, BundleT], Iterable[Reading[Finding]]]],
    unchecked: list[Unread] | None = None,
) -> list[Finding]:
    """The analyzers' findings in their order, without those that another finding explains away.

    An analyzer that cannot tell yields an Unread, which is added to `unchecked`.
    """
    findings = []
    for analyzer in analyzers:
        for result in analyzer(subject, bundle):
            if not isinstance(result, Unread):
                findings.append(result)
            elif unchecked is not None:
                unchecked.append(result)
    return drop_superseded(findings) if findings else findings


def drop_superseded(findings: Sequence[Finding]) -> list[Finding]:
    found = {(finding.subject, finding.cause) for finding in findings}
    return [
        finding for finding in findings if not any((finding.subject, cause) in found for cause in finding.superseded_by)
    ]


def in_groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """The largest first. A finding with no group stands alone."""
    groups: dict[str | int, list[Finding]] = {}
    for position, finding in enumerate(findings):
        groups.setdefault(finding.group or position, []).append(finding)
    return sorted(groups.values(), key=len, reverse=True)


class Engine:
    def __init__(self, kinds: Iterable[KindAnalyzers]) -> None:
        self.kinds: Mapping[str, KindAnalyzers] = {entry.kind.name: entry for entry in kinds}

    def _own_findings(self, subject: Subject, bundle: Bundle) -> list[Finding]:
        entry = self.kinds.get(subject.kind)
        return analyze(subject, bundle, entry.analyzers) if entry else []

    def collect(self, subject: Subject, bundle: Bundle, reader: ObjectReader) -> None:
        """Adds to the Bundle what `explain` will read for this subject, and for those that its findings lead to."""
        waiting, seen = [subject], {subject}
        while waiting:
            subject = waiting.pop()
            entry = self.kinds.get(subject.kind)
            if entry is None or entry.needs is None:
                continue
            found = bundle.collect(reader, Get(entry.kind, subject.name, subject.namespace))
            if not isinstance(found, ApiObject):
                continue
            for query in entry.needs(found):
                bundle.collect(reader, query)
            for finding in self._own_findings(subject, bundle):
                if finding.caused_by and finding.caused_by not in seen:
                    seen.add(finding.caused_by)
                    waiting.append(finding.caused_by)

    def explain(self, subject: Subject, bundle: Bundle) -> list[Finding]:
        """The root causes of whatever is wrong with the subject."""
        return self._root_causes((subject,), bundle)

    def _root_causes(self, chain: tuple[Subject, ...], bundle: Bundle) -> list[Finding]:
        roots: list[Finding] = []
        for finding in self._own_findings(chain[-1], bundle):
            deeper = []
            if finding.caused_by and finding.caused_by not in chain:
                deeper = self._root_causes((*chain, finding.caused_by), bundle)
            affected = tuple(link for link in chain if link != finding.subject)
            roots += deeper or [replace(finding, affects=affected)]
        return roots
