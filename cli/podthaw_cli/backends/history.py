"""The history as every backend returns it, whether from a cluster or a recording.

It comes with words for its holes, and with where pods ran according to their own objects, the kubelets' Events and the
history itself. `podthaw.history.coverage` finds the holes from those placements.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from podthaw.api.history import HistorySpec
from podthaw.api.record import Json, parse_time
from podthaw.errors import UnusableInput
from podthaw.history.coverage import Coverage, Hole, HoleCause, Placement, history_begins_at
from podthaw.history.model import WHOLE, HistoryStep, NodeHistory, PodPast, PodRun
from podthaw.history.runs import MAX_LABELS, belongs_to, workload_of
from podthaw.history.steps import Downsampler, steps_within
from podthaw.kube.pods import Pod
from podthaw.kube.selectors import parse_selector
from podthaw.text import count, duration_in_words, listing
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time

_FIRST_STEP_SECONDS = 60  # by then a new sidecar has figures of its node
_MAX_REASONS = 3  # in one notice

_STARTING_SECONDS = 60  # from its creation, for a pod whose status does not say when it started


class NoHistory(UnusableInput):
    """The history cannot be asked for at all."""


def _what_happened(hole: Hole) -> str:
    """The rest of a sentence that begins with the node."""
    span = f"for {duration_in_words(hole.until - hole.at)} from {local_time(hole.at)}"
    return {
        HoleCause.GONE: f"was deleted at {local_time(hole.deleted_at or hole.until)}, and its history with it",
        HoleCause.NO_SIDECAR: "has no sidecar that reports",
        HoleCause.SILENT: "did not answer",
        HoleCause.NO_HISTORY: f"gave no history, because {hole.reason}",
        HoleCause.TRUNCATED: "had too many pods to tell of them all",
        HoleCause.DAMAGED: f"has lost history {span}",
        HoleCause.NODES_UNKNOWN: f"{hole.reason or f'kept no record {span}'}, so a deleted node can have been missed",
        HoleCause.GAP: f"was not watched {span}",
        HoleCause.LATE_START: f"has no history before {local_time(hole.until)}",
    }[hole.cause]


def describe_hole(hole: Hole) -> str:
    nameless = "podthaw's operator" if hole.cause == HoleCause.NODES_UNKNOWN else "one or more nodes"
    return f"{hole.node or nameless} {_what_happened(hole)}"


def latest_holes(holes: Iterable[Hole]) -> list[tuple[Hole, str]]:
    """One hole for each node and cause, with words for the earlier ones to put after it."""
    alike: defaultdict[tuple[str | None, HoleCause], list[Hole]] = defaultdict(list)
    for hole in sorted(holes, key=lambda hole: (hole.node or "", hole.until)):
        alike[hole.node, hole.cause].append(hole)
    return [
        (last, f", and {count(len(earlier), 'time')} before" if earlier else "") for *earlier, last in alike.values()
    ]


@dataclass
class HistoryResult(Coverage):
    """The nodes' answers to one request, and what is missing from them."""

    unselected: set[str] = field(default_factory=set)  # the UIDs of the pods that the selector left out

    def pasts(self) -> list[tuple[str, PodPast]]:
        """Each pod's past, with the name of its node."""
        return [(report.node, past) for report in self.reports for past in report.pasts]

    def notices(self, since: float, until: float) -> list[str]:
        return hole_notices(hole for hole in self.holes(since, until) if hole.cause != HoleCause.LATE_START)

    @property
    def begins_at(self) -> int | None:
        return min((at for report in self.reports if (at := history_begins_at(report))), default=None)

    def late_start(self, since: float) -> list[str]:
        """A notice, if the history begins more than a minute after `since`."""
        begins = self.begins_at
        return [f"The history begins at {local_time(begins)}."] if begins and begins > since + 60 else []


def hole_notices(holes: Iterable[Hole]) -> list[str]:
    by_words: dict[str, list[str]] = {}
    for hole, earlier in latest_holes(holes):
        if hole.node:
            by_words.setdefault(_what_happened(hole) + earlier, []).append(hole.node)
        else:
            by_words[describe_hole(hole) + earlier] = []
    reasons = [f"{listing(nodes)} {words}".strip() for words, nodes in by_words.items()]
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"and so on, for {count(len(reasons) - _MAX_REASONS, 'other reason')}"]
    return [f"The history is incomplete: {'; '.join(reasons)}."] if reasons else []


def apply_selector(answers: HistoryResult, scope: Scope) -> HistoryResult:
    """Drops the pods that the scope's label selector leaves out. The nodes do not apply selectors."""
    matches = parse_selector(scope.selector or "")
    for report in answers.reports:
        answers.unselected |= {
            run.uid
            for run in (past.run for past in report.pasts)
            if run.namespace and not matches(run.labels, partial=len(run.labels) >= MAX_LABELS)
        }
        report.pasts = [past for past in report.pasts if past.run.uid not in answers.unselected]
    return answers


def _downsampled(steps: dict[str, list[HistoryStep]], seconds: int) -> dict[str, list[HistoryStep]]:
    downsampler = Downsampler(seconds)
    for key, series in steps.items():
        for step in series:
            downsampler.add(key, step)
    return downsampler.steps()


def history_from_recording(reports: list[NodeHistory], spec: HistorySpec, scope: Scope, now: float) -> HistoryResult:
    """Steps stay as they were recorded unless a length is asked for, and the percentiles are those of the whole recording."""
    since = parse_time(spec.since) if spec.since else 0
    until = parse_time(spec.until) if spec.until else now + 3600

    def is_asked(run: PodRun) -> bool:
        if run.namespace is None:
            return spec.services
        return (
            (scope.all_namespaces or scope.namespace in (None, run.namespace))
            and spec.pod_name in (None, run.name)
            and (spec.workload is None or belongs_to(run, spec.workload))
        )

    def cut(past: PodPast) -> PodPast | None:
        steps = {key: in_span for key, series in past.steps.items() if (in_span := steps_within(series, since, until))}
        if spec.step_seconds:
            steps = _downsampled(steps, spec.step_seconds)
        marks = [mark for mark in past.marks if mark.until >= since and mark.at <= until]
        return replace(past, steps=steps, marks=marks) if is_asked(past.run) and (steps or not past.steps) else None

    asked = [report for report in reports if scope.node in (None, report.node)]
    answers = HistoryResult([replace(r, pasts=list(filter(None, map(cut, r.pasts)))) for r in asked])
    for report in asked:
        # `recorded` covers the node's whole store, but the recording has only the span that the capture asked for.
        # The node's own first step shows where that span begins.
        own = (past.steps.get(WHOLE) for past in report.pasts if past.run.namespace is None)
        first = min((steps[0].at for steps in own if steps), default=0)
        if first > (history_begins_at(report) or first) + _FIRST_STEP_SECONDS:
            answers.recorded_from[report.node] = first
    return apply_selector(answers, scope)


def _started_at(pod: Pod) -> float | None:
    if pod.status.start_time:
        return pod.status.start_time.timestamp()
    created = pod.metadata.creation_timestamp
    return created.timestamp() + _STARTING_SECONDS if created else None


def placements_from_pods(pods: Iterable[Pod], now: float) -> dict[str, Placement]:
    """The placements of the pods that have run, by UID."""
    found = {}
    for pod in pods:
        metadata = pod.metadata
        started_at, ended_at = _started_at(pod), pod.finished_at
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


def placements_from_events(events: Iterable[Json], existing: Container[str], before: float) -> Iterator[Placement]:
    """The pods that are gone, and whose containers a kubelet started or stopped before that time."""
    for event in events:
        pod = event["involvedObject"]
        node = event.get("source", {}).get("host")
        if node and event.get("reason") in ("Started", "Killing") and pod.get("uid") not in existing:
            first = event.get("firstTimestamp") or event["metadata"]["creationTimestamp"]
            at, until = int(parse_time(first)), int(parse_time(event.get("lastTimestamp") or first))
            if at < before:
                yield Placement(node, pod.get("namespace", "default"), at, until, pod.get("name"))


def placements_from_history(reports: Iterable[NodeHistory], known: Container[str]) -> Iterator[Placement]:
    """The pods outside `known` that were running when their node's history began, such as those deleted since."""
    for report in reports:
        begin = history_begins_at(report)
        for past in report.pasts:
            run = past.run
            steps = past.steps.get(WHOLE)
            if begin is None or run.namespace is None or run.uid in known:
                continue
            started_at = run.started_at
            if started_at is None and steps and steps[0].at <= begin + 1:
                started_at = 0  # an older sidecar did not record it
            if started_at is not None and started_at < begin:
                until = steps[-1].until if steps else begin
                yield Placement(report.node, run.namespace, started_at, until, run.name, workload_of(run))
