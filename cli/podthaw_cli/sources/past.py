"""The past, as any source gives it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.record import parse_time
from podthaw.errors import UnusableInput
from podthaw.rules.history.coverage import begins_at, gaps
from podthaw.rules.history.model import Past, Report, Run, Step
from podthaw.rules.history.runs import belongs_to
from podthaw.rules.history.steps import Thinned, within
from podthaw.rules.text import count, length_of_time, listing
from podthaw_cli.scope import Scope
from podthaw_cli.sources.selector import parse_selector
from podthaw_cli.times import local


class NoHistory(UnusableInput):
    """It cannot be asked for at all."""


@dataclass
class Answers:
    reports: list[Report] = field(default_factory=list)
    silent: list[str] = field(default_factory=list)  # the nodes that did not answer
    more_silent: int | None = 0  # those whose names the user may not know. None if their number is unknown too

    def pasts(self) -> list[tuple[str, Past]]:
        """Each with its node."""
        return [(report.node, past) for report in self.reports for past in report.pasts]

    def holes(self, since: float, until: float) -> list[tuple[str | None, str]]:
        """Where a pod can have run unseen: each node, where it is known, with the end of a sentence about it."""
        found: list[tuple[str | None, str]] = [(node, "did not answer") for node in self.silent]
        if self.more_silent != 0:
            nodes = "perhaps some nodes" if self.more_silent is None else count(self.more_silent, "node")
            found.append((None, f"{nodes} did not answer"))
        for report in self.reports:
            if report.problem:
                found.append((report.node, f"gave no history, because {report.problem}"))
            if report.truncated:
                found.append((report.node, "had too many pods to tell of them all"))
            if missed := gaps(report, since, until):
                (at, end), more = missed[-1], f", and {count(len(missed) - 1, 'time')} before" * (len(missed) > 1)
                found.append((report.node, f"was not watched for {length_of_time(end - at)} from {local(at)}{more}"))
        return found

    def notices(self, since: float, until: float) -> list[str]:
        by_words: dict[str, list[str]] = {}
        for node, words in self.holes(since, until):
            by_words.setdefault(words, []).extend(filter(None, [node]))
        told = [f"{listing(nodes)} {words}".strip() for words, nodes in by_words.items()]
        more = [f"and so on, for {count(len(told) - 3, 'other reason')}"] * (len(told) > 3)
        return [f"The history is incomplete: {'; '.join(told[:3] + more)}."] if told else []

    def late_start(self, since: float) -> list[str]:
        starts = [at for report in self.reports if (at := begins_at(report))]
        return [f"The history begins at {local(min(starts))}."] if starts and min(starts) > since + 60 else []


def selected(answers: Answers, scope: Scope) -> Answers:
    """The nodes know nothing of selectors."""
    matches = parse_selector(scope.selector or "")
    for report in answers.reports:
        report.pasts = [past for past in report.pasts if past.run.namespace is None or matches(past.run.labels)]
    return answers


def _lengthened(steps: dict[str, list[Step]], seconds: int) -> dict[str, list[Step]]:
    thinned = Thinned(seconds)
    for key, series in steps.items():
        for step in series:
            thinned.add(key, step)
    return thinned.steps()


def from_recording(reports: list[Report], spec: HistorySpec, scope: Scope, now: float) -> Answers:
    """Steps stay as they were recorded unless a length is asked for, and the percentiles are those of the whole recording."""
    since, until = parse_time(spec.since) if spec.since else 0, parse_time(spec.until) if spec.until else now + 3600

    def is_asked(run: Run) -> bool:
        if run.namespace is None:
            return spec.services
        return (
            (scope.all_namespaces or scope.namespace in (None, run.namespace))
            and spec.pod_name in (None, run.name)
            and (spec.workload is None or belongs_to(run, spec.workload))
        )

    def cut(past: Past) -> Past | None:
        steps = {key: kept for key, series in past.steps.items() if (kept := within(series, since, until))}
        steps = _lengthened(steps, spec.step_seconds) if spec.step_seconds else steps
        marks = [mark for mark in past.marks if mark.until >= since and mark.at <= until]
        return replace(past, steps=steps, marks=marks) if is_asked(past.run) and (steps or not past.steps) else None

    asked = [report for report in reports if scope.node in (None, report.node)]
    return selected(Answers([replace(r, pasts=list(filter(None, map(cut, r.pasts)))) for r in asked]), scope)
