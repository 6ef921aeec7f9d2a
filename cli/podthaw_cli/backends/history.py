"""MERGED"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.record import Json, parse_time
from podthaw.errors import UnusableInput
from podthaw.history.coverage import Cause, Coverage, Hole, Placement, begins_at
from podthaw.history.model import WHOLE, Past, Report, Run, Step
from podthaw.history.runs import belongs_to, workload_of
from podthaw.history.steps import Thinned, within
from podthaw.kube.pods import Pod
from podthaw.text import count, length_of_time, listing
from podthaw_cli.scope import Scope, parse_selector
from podthaw_cli.times import local

# MERGED: The past, as any source gives it.

_FIRST_STEP_SECONDS = 60  # by then a new sidecar has figures of its node
_MOST_LABELS = 32  # that a node keeps of one pod


class NoHistory(UnusableInput):
    """It cannot be asked for at all."""


def what_happened(hole: Hole) -> str:
    """The rest of a sentence that begins with the node."""
    span = f"for {length_of_time(hole.until - hole.at)} from {local(hole.at)}"
    return {
        Cause.GONE: f"was deleted at {local(hole.deleted_at or hole.until)}, and its history with it",
        Cause.NO_SIDECAR: "has no sidecar that reports",
        Cause.SILENT: "did not answer",
        Cause.NO_HISTORY: f"gave no history, because {hole.reason}",
        Cause.TRUNCATED: "had too many pods to tell of them all",
        Cause.DAMAGED: f"has lost history {span}",
        Cause.NODES_UNKNOWN: f"{hole.reason or f'kept no record {span}'}, so a deleted node can have been missed",
        Cause.GAP: f"was not watched {span}",
        Cause.LATE_START: f"has no history before {local(hole.until)}",
    }[hole.cause]


def in_words(hole: Hole) -> str:
    nameless = "podthaw's operator" if hole.cause == Cause.NODES_UNKNOWN else "one or more nodes"
    return f"{hole.node or nameless} {what_happened(hole)}"


def latest_of_each(holes: Iterable[Hole]) -> list[tuple[Hole, str]]:
    """One hole for each node and cause, with words for the earlier ones to put after it."""
    alike: defaultdict[tuple[str | None, Cause], list[Hole]] = defaultdict(list)
    for hole in sorted(holes, key=lambda hole: (hole.node or "", hole.until)):
        alike[hole.node, hole.cause].append(hole)
    return [
        (last, f", and {count(len(earlier), 'time')} before" if earlier else "") for *earlier, last in alike.values()
    ]


@dataclass
class Answers(Coverage):
    unselected: set[str] = field(default_factory=set)  # the UIDs of the pods that the selector left out

    def pasts(self) -> list[tuple[str, Past]]:
        """Each with its node."""
        return [(report.node, past) for report in self.reports for past in report.pasts]

    def notices(self, since: float, until: float) -> list[str]:
        return as_notices(hole for hole in self.holes(since, until) if hole.cause != Cause.LATE_START)

    def late_start(self, since: float) -> list[str]:
        starts = [at for report in self.reports if (at := begins_at(report))]
        return [f"The history begins at {local(min(starts))}."] if starts and min(starts) > since + 60 else []


def as_notices(holes: Iterable[Hole]) -> list[str]:
    by_words: dict[str, list[str]] = {}
    for hole, earlier in latest_of_each(holes):
        if hole.node:
            by_words.setdefault(what_happened(hole) + earlier, []).append(hole.node)
        else:
            by_words[in_words(hole) + earlier] = []
    told = [f"{listing(nodes)} {words}".strip() for words, nodes in by_words.items()]
    if len(told) > 3:
        told[3:] = [f"and so on, for {count(len(told) - 3, 'other reason')}"]
    return [f"The history is incomplete: {'; '.join(told)}."] if told else []


def selected(answers: Answers, scope: Scope) -> Answers:
    """The nodes know nothing of selectors."""
    matches = parse_selector(scope.selector or "")
    for report in answers.reports:
        answers.unselected |= {
            run.uid
            for run in (past.run for past in report.pasts)
            if run.namespace and not matches(run.labels, partial=len(run.labels) >= _MOST_LABELS)
        }
        report.pasts = [past for past in report.pasts if past.run.uid not in answers.unselected]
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
    answers = Answers([replace(r, pasts=list(filter(None, map(cut, r.pasts)))) for r in asked])
    for report in asked:
        # Its spans are those of the node's whole store, and the node's own steps only those that the capture asked for.
        own = (past.steps.get(WHOLE) for past in report.pasts if past.run.namespace is None)
        first = min((steps[0].at for steps in own if steps), default=0)
        if first > (begins_at(report) or first) + _FIRST_STEP_SECONDS:
            answers.recorded_from[report.node] = first
    return selected(answers, scope)


# MERGED: Where pods ran, by what the pods' own objects, the kubelets' Events and the history say.

_STARTING_SECONDS = 60  # from its creation, for a pod whose status does not say when it started


def _started_at(pod: Pod) -> float | None:
    if pod.status.start_time:
        return pod.status.start_time.timestamp()
    created = pod.metadata.creation_timestamp
    return created.timestamp() + _STARTING_SECONDS if created else None


def from_pods(pods: Iterable[Pod], now: float) -> dict[str, Placement]:
    """By UID, those that have run."""
    found = {}
    for pod in pods:
        metadata, started_at, ended_at = pod.metadata, _started_at(pod), pod.finished_at
        if pod.spec.node_name and started_at is not None and any(status.ever_ran for status in pod.statuses):
            found[metadata.uid] = Placement(
                pod.spec.node_name,
                metadata.namespace or "default",
                int(min(started_at, ended_at or now)),
                None if ended_at is None else int(ended_at),
                metadata.name,
                pod.workload or f"Pod/{metadata.name}",
            )
    return found


def from_events(events: Iterable[Json], existing: Container[str], before: float) -> Iterator[Placement]:
    """The pods that are gone, and whose containers a kubelet started or stopped before that time."""
    for event in events:
        pod, node = event["involvedObject"], event.get("source", {}).get("host")
        if node and event.get("reason") in ("Started", "Killing") and pod.get("uid") not in existing:
            first = event.get("firstTimestamp") or event["metadata"]["creationTimestamp"]
            at, until = int(parse_time(first)), int(parse_time(event.get("lastTimestamp") or first))
            if at < before:
                yield Placement(node, pod.get("namespace", "default"), at, until, pod.get("name"))


def from_history(reports: Iterable[Report], known: Container[str]) -> Iterator[Placement]:
    """The other pods that were running when their node's history began, such as those deleted since."""
    for report in reports:
        begin = begins_at(report)
        for past in report.pasts:
            run, steps = past.run, past.steps.get(WHOLE)
            if begin is None or run.namespace is None or run.uid in known:
                continue
            started_at = run.started_at
            if started_at is None and steps and steps[0].at <= begin + 1:
                started_at = 0  # an older sidecar did not record it
            if started_at is not None and started_at < begin:
                until = steps[-1].until if steps else begin
                yield Placement(report.node, run.namespace, started_at, until, run.name, workload_of(run))
