"""The part of `why` that is about what is over: --since, and subjects that no longer exist.

This reads the nodes' records and the history. `podthaw.explain.past` makes findings and a timeline of them.
"""

import time
from dataclasses import replace
from typing import NamedTuple

from podthaw.api.history import HistorySpec
from podthaw.api.kinds import NAMESPACES, NODE, POD
from podthaw.api.record import format_time
from podthaw.api.usage import PodSnapshot, SnapshotReason
from podthaw.bundle.model import Bundle, ListSnapshots, Subject
from podthaw.errors import UnusableInput
from podthaw.explain.endings.findings import with_past_findings
from podthaw.explain.endings.records import EndingRecord, records_among
from podthaw.explain.engine import settle
from podthaw.explain.finding import Finding
from podthaw.explain.past.focus import (
    WORKLOADS,
    Focus,
    NodePasts,
    owner_of_run,
    owners_among,
    pasts_in_focus,
)
from podthaw.explain.past.gone import fate_of
from podthaw.explain.past.series import gravest_first, series_in
from podthaw.explain.past.timeline import Past, timeline_of
from podthaw.history.coverage import HoleCause
from podthaw.reading import NO_PODTHAW, NOT_SAVED, NOT_WORTH_TELLING, Reading, Unread, value_or
from podthaw_cli.backends.base import Backend
from podthaw_cli.backends.history import HistoryResult, describe_hole, latest_holes
from podthaw_cli.render.explanation import Explanation
from podthaw_cli.scope import Scope
from podthaw_cli.times import local_time, parse_moment

_RECENT_SECONDS = 24 * 3600  # of the endings that an all-clear mentions
_LEAD_UP_SECONDS = 3600  # before the first trouble, in a timeline that nobody gave a start
_GONE_POD_SECONDS = 7 * 86400  # how far back a pod that is gone is looked for
_HISTORY_TIMEOUT_SECONDS = 8  # since the last answer
_UNKNOWN_POD_TIMEOUT_SECONDS = 1.5  # for a name that no record has, which is most often a typo
_HISTORY_REUSE_SECONDS = 300  # by --watch
_MAX_PODS_FOR_HISTORY = 3000  # each is a record in the answers, and every node must write one
_MAX_HOLES = 3
_WITHOUT_RECORDS = "who ended containers, and the endings of pods that are gone"
_WITHOUT_HISTORY = "conditions that are over, deletions, and endings whose records have expired or passed the cap"
_SAVE_RECORDS = "not saved: add kubectl get podsnapshots -o json"


class _Answered(NamedTuple):
    at: float  # monotonic
    history: Reading[HistoryResult]


class HistoryCache:
    """Every node writes an answer to a request for the history, so --watch must not ask in each round."""

    def __init__(self) -> None:
        self._answers: dict[object, _Answered] = {}

    def ask(self, backend: Backend, focus: Focus, since: float, timeout: float) -> Reading[HistoryResult]:
        workload = f"{focus.kind}/{focus.name}" if focus.name and focus.kind not in (None, "ReplicaSet") else None
        key = backend.namespace, focus.node, focus.pod, workload
        if key not in self._answers or time.monotonic() - self._answers[key].at > _HISTORY_REUSE_SECONDS:
            spec = HistorySpec(format_time(since), pod_name=focus.pod, workload=workload)
            history: Reading[HistoryResult]
            try:
                history = backend.past(spec, timeout)
            except UnusableInput as error:
                history = Unread(_WITHOUT_HISTORY, NOT_SAVED if backend.is_saved else str(error))
            self._answers[key] = _Answered(time.monotonic(), history)
        return self._answers[key].history


def _focus_of(backend: Backend, scope: Scope, explanation: Explanation) -> Focus:
    focus = Focus(backend.namespace, scope.node, scope.pod)
    if scope.kind == NODE.name:
        return focus._replace(node=scope.name or scope.node)
    if scope.kind in WORKLOADS:
        focus = focus._replace(kind=scope.kind, name=scope.name)
    if scope.selector or scope.kind not in (None, POD.name, NAMESPACES.name, *WORKLOADS):
        focus = focus._replace(owners=owners_among(explanation.visited, explanation.bundle))
    return focus


def _snapshots(backend: Backend, bundle: Bundle, reason: str, namespace: str | None) -> Reading[list[PodSnapshot]]:
    query = ListSnapshots(namespace, reason)
    bundle.collect_all(backend.collect, [query])
    return bundle.answer(query)


def _records(backend: Backend, bundle: Bundle) -> Reading[list[EndingRecord]]:
    """With those that podthaw's namespace keeps for one that was deleted, if the user may read them."""
    own = _snapshots(backend, bundle, SnapshotReason.ENDED, backend.namespace)
    if isinstance(own, Unread):
        return Unread(_WITHOUT_RECORDS, _SAVE_RECORDS if own.why == NOT_SAVED else own.why)
    if backend.is_saved or backend.namespace in (None, backend.home):
        return records_among(own, backend.home)
    moved = value_or(_snapshots(backend, bundle, SnapshotReason.ENDED, backend.home), [])
    return records_among([*own, *moved], backend.home)


def _holes(history: HistoryResult, since: float, now: float) -> list[Unread]:
    holes = [hole for hole in history.holes(since, now) if hole.cause != HoleCause.LATE_START]
    found = [describe_hole(hole) + earlier for hole, earlier in latest_holes(holes)]
    if len(found) > _MAX_HOLES:
        found[_MAX_HOLES:] = [f"and so on, for {len(found) - _MAX_HOLES} more"]
    gaps = [Unread("a part of the history", "; ".join(found))] if found else []
    if (begins := history.begins_at) and begins > since + 60:
        gaps.append(Unread(f"the history before {local_time(begins)}", "it begins then"))
    return gaps


def _read_past(
    backend: Backend, scope: Scope, bundle: Bundle, focus: Focus, since: float, cache: HistoryCache
) -> tuple[Past, list[Unread]]:
    records = _records(backend, bundle)
    history: Reading[HistoryResult]
    if isinstance(records, Unread) and records.why == NO_PODTHAW:
        history = Unread(_WITHOUT_HISTORY, NO_PODTHAW)
    elif focus.namespace is None and focus.node is None and len(bundle.pods) > _MAX_PODS_FOR_HISTORY:
        history = Unread(_WITHOUT_HISTORY, f"the history is read for up to {_MAX_PODS_FOR_HISTORY:,} pods: give -n")
    else:
        is_a_guess = focus.pod and bundle.since is None and not series_in(value_or(records, []), [], focus, since)
        timeout = _UNKNOWN_POD_TIMEOUT_SECONDS if is_a_guess else _HISTORY_TIMEOUT_SECONDS
        history = cache.ask(backend, focus, since, timeout)
    gaps = [reading for reading in (records, history) if isinstance(reading, Unread)]
    pasts: NodePasts = []
    if not isinstance(history, Unread):
        gaps += _holes(history, since, bundle.now or since)
        pasts = history.pasts()
    if scope.selector and focus.owners is not None:  # the history has kept the labels of pods that are gone
        focus = focus._replace(owners=focus.owners | {owner_of_run(past.run) for _, past in pasts})
        if isinstance(history, Unread):
            gaps.append(Unread("workloads that are gone", "only the history has their labels"))
    pasts = pasts_in_focus(pasts, focus)
    return Past(focus, since, series_in(value_or(records, []), pasts, focus, since), pasts), gaps


def _with_findings(backend: Backend, explanation: Explanation, past: Past, gaps: list[Unread]) -> Explanation:
    bundle = explanation.bundle

    def findings(_: None) -> list[Finding]:
        return with_past_findings(explanation.findings, past.series, bundle)

    return explanation._replace(
        findings=settle([None], findings, bundle, backend.collect)[None],
        unchecked=[*explanation.unchecked, *gaps],
        past=None if bundle.since is None else past._replace(since=bundle.since),
    )


def _of_gone_pod(backend: Backend, scope: Scope, explanation: Explanation, cache: HistoryCache) -> Explanation:
    """Its endings count however old they are, since it was asked for by name."""
    bundle, focus = explanation.bundle, Focus(backend.namespace, scope.node, scope.pod)
    since = min(bundle.since or float("inf"), (bundle.now or 0) - _GONE_POD_SECONDS)
    past, gaps = _read_past(backend, scope, bundle, focus, since, cache)
    if explanation.records or explanation.findings:  # it did not stop in time, and its processes may still run
        return _with_findings(backend, explanation, past, [])
    if past.series:
        bundle.asked_about = Subject(POD.name, scope.pod or "", past.series[0].owner.namespace)
        is_unsaved = backend.is_saved and backend.listed_pods is None
        fate = "is known only from its records, since no pods were saved" if is_unsaved else "is gone"
        return _with_findings(backend, explanation._replace(fate=fate), past, [])
    snapshots = [
        snapshot
        for reason in (SnapshotReason.DELETED, SnapshotReason.COMPLETED)
        for snapshot in value_or(_snapshots(backend, bundle, reason, backend.namespace), [])
        if snapshot.spec.pod_name == scope.pod
    ]
    if (end := fate_of(snapshots, past.pasts, bundle.now)) is None:
        return explanation
    namespaces = [*(past.run.namespace for _, past in past.pasts), *(one.spec.namespace for one in snapshots)]
    bundle.asked_about = Subject(POD.name, scope.pod or "", namespaces[0])
    gaps = [gap for gap in gaps if gap.what in (_WITHOUT_RECORDS, _WITHOUT_HISTORY)] if not past.pasts else []
    return _with_findings(backend, explanation._replace(fate=end), past, gaps)


def with_the_past(backend: Backend, scope: Scope, explanation: Explanation, cache: HistoryCache) -> Explanation:
    """Adds what is over to an answer about the present."""
    bundle = explanation.bundle
    if scope.local:
        return explanation
    if scope.pod and not bundle.pods:  # it is gone, and has a StuckPod or was force-deleted
        return _of_gone_pod(backend, scope, explanation, cache)
    if bundle.since is None:
        return explanation
    focus = _focus_of(backend, scope, explanation)
    return _with_findings(backend, explanation, *_read_past(backend, scope, bundle, focus, bundle.since, cache))


def of_what_is_gone(backend: Backend, scope: Scope, since: str | None, cache: HistoryCache) -> Explanation | None:
    """About a pod that does not exist, or with --since a workload or a node. None if nothing is known of it."""
    bundle = Bundle(backend.estimated_now(), is_saved=backend.is_saved)
    if scope.local or not scope.name or bundle.now is None:
        return None
    bundle.since = None if since is None else parse_moment("--since", since, bundle.now)
    nothing = Explanation(bundle, [], [], [], [])
    if scope.pod and ((answer := _of_gone_pod(backend, scope, nothing, cache)).findings or answer.fate):
        return answer
    if bundle.since is None or scope.kind not in (None, NODE.name, *WORKLOADS):
        return None
    is_node = scope.kind == NODE.name
    around = replace(scope, pod=None, node=scope.name, all_namespaces=True) if is_node else replace(scope, pod=None)
    backend = backend.about(around)
    focus = Focus(node=scope.name) if is_node else Focus(backend.namespace, kind=scope.kind, name=scope.name)
    past, gaps = _read_past(backend, around, bundle, focus, bundle.since, cache)
    owners = [*(series.owner for series in past.series), *(owner_of_run(own.run) for _, own in past.pasts)]
    if not owners:
        return None
    bundle.asked_about = (
        Subject.of_node(scope.name)
        if is_node
        else Subject(scope.kind or owners[0].kind, scope.name, owners[0].namespace)
    )
    return _with_findings(backend, nothing._replace(fate="no longer exists"), past, gaps)


def with_recent_endings(backend: Backend, scope: Scope, explanation: Explanation) -> Explanation:
    """An all-clear must not pass over a night of crashes in pods that have been replaced since. It costs a request."""
    bundle = explanation.bundle
    is_all_clear = not (explanation.findings or explanation.records or explanation.fate)
    if not is_all_clear or scope.local or bundle.since is not None or bundle.now is None:
        return explanation
    focus = _focus_of(backend, scope, explanation)
    snapshots = value_or(_snapshots(backend, bundle, SnapshotReason.ENDED, backend.namespace), [])
    recent = series_in(records_among(snapshots, backend.home), [], focus, bundle.now - _RECENT_SECONDS)
    return explanation._replace(recent=gravest_first(recent))


def with_lead_up(backend: Backend, scope: Scope, explanation: Explanation) -> Explanation:
    """Gives a timeline to an answer that was asked without --since. It asks no node, and changes no finding."""
    bundle = explanation.bundle
    if explanation.past or scope.local or bundle.now is None:
        return explanation
    began = min((finding.since for finding in explanation.findings if finding.since), default=bundle.now)
    since = max(began - _LEAD_UP_SECONDS, bundle.now - _RECENT_SECONDS)
    if explanation.fate or explanation.recent:
        since = bundle.now - (_GONE_POD_SECONDS if explanation.fate else _RECENT_SECONDS)
    focus = _focus_of(backend, scope, explanation)
    past = Past(focus, since, series_in(value_or(_records(backend, bundle), []), [], focus, since), [])
    bundle.since = since
    told = with_timeline(backend, explanation._replace(past=past))
    bundle.since = None
    return told if told.timeline else explanation


def with_timeline(backend: Backend, explanation: Explanation) -> Explanation:
    """It costs requests, so --watch asks for it only when it prints."""
    if (past := explanation.past) is None:
        return explanation
    bundle = explanation.bundle
    known = set(bundle.answers)
    entries, gaps = timeline_of(past, explanation.visited, bundle, backend.collect)
    failed = [answer for query, answer in bundle.answers.items() if query not in known and isinstance(answer, Unread)]
    unchecked = [gap for gap in dict.fromkeys([*explanation.unchecked, *failed, *gaps]) if gap != NOT_WORTH_TELLING]
    return explanation._replace(timeline=entries, unchecked=unchecked)
