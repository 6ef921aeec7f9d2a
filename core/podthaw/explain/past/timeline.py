"""Tells a span of time in order: endings, rollouts, conditions, deletions, failed Jobs and trouble on nodes.

The nodes' records come first. The pods' statuses and the Events fill in what those lack, which is everything where podthaw
is not installed.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from podthaw.api.kinds import DAEMON_SET, DEPLOYMENT, JOB, NODE, STATEFUL_SET
from podthaw.api.node_health import REBOOTED
from podthaw.api.record import format_time, parse_time
from podthaw.bundle.model import Bundle, Collector, ListAll, ListEventsWithReason, Subject
from podthaw.explain.engine import settle
from podthaw.explain.finding import Change
from podthaw.explain.node_health.roles import culprit_in_words
from podthaw.explain.nodes.evidence import sick_status
from podthaw.explain.nodes.readiness import JOINING_SECONDS
from podthaw.explain.past.entry import Entry, EntryType, folded
from podthaw.explain.past.focus import Focus, NodePasts, owner_of_pod, owners_among, pods_in_focus
from podthaw.explain.past.pod_entries import (
    POD_EVENTS,
    ToldEndings,
    event_entries,
    history_entries,
    series_entries,
    status_entries,
)
from podthaw.explain.past.series import Series
from podthaw.explain.workloads.changes import Rollout, rollouts_of
from podthaw.explain.workloads.context import WorkloadContext
from podthaw.explain.workloads.jobs import failed_condition
from podthaw.kube.nodes import Node
from podthaw.kube.objects import Event
from podthaw.kube.workloads import DaemonSet, Deployment, Job, StatefulSet
from podthaw.reading import Unread, value_or
from podthaw.text import clip, printable

_NODE_EVENTS = {"Rebooted": "was rebooted", "NodeNotReady": "became not Ready", "SystemOOM": "ran out of memory"}
_SAME_CHANGE_SECONDS = 60
_ROLLING: dict[str, type[Deployment | StatefulSet | DaemonSet]] = {
    DEPLOYMENT.name: Deployment,
    STATEFUL_SET.name: StatefulSet,
    DAEMON_SET.name: DaemonSet,
}
_CHANGES_IN_A_LINE = 2

_Part = Iterable[Entry | Unread]


class Past(NamedTuple):
    """What the nodes know of the span, in focus."""

    focus: Focus
    since: float
    series: list[Series]
    pasts: NodePasts


def _rollout_in_words(rollout: Rollout) -> str:
    if rollout.back_to is not None:
        what = f"rolled back to revision {rollout.back_to}, as revision {rollout.number}"
    elif rollout.is_reused:
        what = f"rolled back, as revision {rollout.number}"
    else:
        what = "was created" if rollout.number == 1 else f"rolled out revision {rollout.number}"
    shown = "; ".join(clip(text, 100) for text in rollout.changes[:_CHANGES_IN_A_LINE])
    more = (
        f"; and {len(rollout.changes) - _CHANGES_IN_A_LINE} more" if len(rollout.changes) > _CHANGES_IN_A_LINE else ""
    )
    return f"{what}: {shown}{more}" if shown else what


def _rollouts(subject: Subject, bundle: Bundle, since: float) -> _Part:
    workload: Deployment | StatefulSet | DaemonSet | None = bundle.find(
        _ROLLING[subject.kind], subject.name, subject.namespace
    )
    if workload is None:
        return
    progressing = workload.status.condition("Progressing")
    if progressing and progressing.last_update_time and not bundle.is_after_since(progressing.last_update_time):
        return  # which spares the request for its ReplicaSets
    created = workload.metadata.creation_timestamp
    if created and bundle.is_after_since(created):
        yield Entry(created.timestamp(), EntryType.ROLLOUT, subject, "was created")
    rollouts = rollouts_of(WorkloadContext(workload, bundle))
    for position, rollout in enumerate(rollouts):
        if rollout.at is None:
            later = (other.at for other in rollouts[position:] if other.at is not None)
            if next(later, since) >= since:
                what = f"when {subject.kind.lower()}/{subject.name} was rolled back as revision {rollout.number}"
                yield Unread(what, "Kubernetes does not keep that time")
        elif rollout.at >= since and rollout.number > 1:
            change = Change(rollout.number, format_time(rollout.at), rollout.changes)
            yield Entry(rollout.at, EntryType.ROLLOUT, subject, _rollout_in_words(rollout), change=change)


def _failed_job(subject: Subject, bundle: Bundle) -> _Part:
    job = bundle.find(Job, subject.name, subject.namespace)
    failed = failed_condition(job) if job else None
    if job and failed and failed.last_transition_time and bundle.is_after_since(failed.last_transition_time):
        owner = WorkloadContext(job, bundle).owner
        what = f"{'' if owner == subject else 'a Job '}failed ({clip(failed.reason, 60)})"
        at = failed.last_transition_time.timestamp()
        yield Entry(at, EntryType.JOB_FAILED, owner, what, failed.reason, detail=failed.message)


def _node_conditions(node: Node, bundle: Bundle) -> Iterator[Entry]:
    """A condition keeps only its last change."""
    subject, created = Subject.of_node(node.metadata.name), node.metadata.creation_timestamp
    troubles = node.troubles
    for condition in node.status.conditions:
        changed = condition.last_transition_time
        if changed is None or not bundle.is_after_since(changed):
            continue
        is_from_joining = created is None or (changed - created).total_seconds() < JOINING_SECONDS
        if condition in troubles:
            what = _NODE_EVENTS["NodeNotReady"] if condition.type == "Ready" else f"got the condition {condition.type}"
        elif condition.type == "Ready" and not is_from_joining:
            what = "became Ready again"
        else:
            continue
        yield Entry(changed.timestamp(), EntryType.NODE, subject, what, condition.type, detail=condition.message)


def _node_findings(name: str, bundle: Bundle) -> Iterator[Entry]:
    status, subject = sick_status(name, bundle), Subject.of_node(name)
    for found in status.findings if status else ():
        if found.since is None:
            continue
        began, summary = parse_time(found.since), printable(found.summary)
        if found.type == REBOOTED:
            yield Entry(began, EntryType.NODE, subject, _NODE_EVENTS["Rebooted"], found.type, detail=summary)
            continue
        what = f"{'had' if found.ended_at else 'got'} {found.type} ({found.reason})"
        if found.culprits and (who := culprit_in_words(found.culprits[0])):
            what += f" through {who}"
        until = parse_time(found.ended_at) if found.ended_at else None
        yield Entry(began, EntryType.NODE, subject, printable(what), found.type, until, detail=summary)


def _node(name: str, bundle: Bundle, events: list[Event]) -> _Part:
    node = bundle.find(Node, name)
    entries = list(_node_conditions(node, bundle)) if node else []
    entries += _node_findings(name, bundle)
    for event in events:
        what = _NODE_EVENTS[event.reason]
        if not any(e.summary == what and abs(e.at - event.last_seen) <= _SAME_CHANGE_SECONDS for e in entries):
            entries.append(
                Entry(event.last_seen, EntryType.NODE, Subject.of_node(name), what, event.reason, detail=event.message)
            )
    return entries


def _events(bundle: Bundle, collect: Collector, reasons: Iterable[str], namespace: str | None) -> list[Event]:
    queries = [ListEventsWithReason(reason, namespace) for reason in reasons]
    bundle.collect_all(collect, queries)
    events = (event for query in queries for event in value_or(bundle.answer(query), []))
    return [event for event in events if bundle.is_after_since(event.last_timestamp)]


def _of_pods(past: Past, bundle: Bundle, collect: Collector, workloads: frozenset[Subject]) -> list[Entry]:
    told = ToldEndings(past.series)
    entries = [entry for series in past.series for entry in series_entries(series)]
    entries += history_entries(past.pasts, told, past.since)
    watched = {(own.run.namespace, own.run.name) for _, own in past.pasts}
    pods = pods_in_focus(bundle, past.focus)
    nodes = {(pod.metadata.namespace, pod.metadata.name): pod.spec.node_name for pod in pods}
    events = _events(bundle, collect, POD_EVENTS, past.focus.namespace)
    from_events = [
        entry
        for entry in event_entries(events, past.focus, workloads, nodes, past.since)
        if (entry.subject.namespace, entry.pods[0]) not in watched
        and not told.has_pod(entry.subject.namespace, entry.pods[0])
    ]
    ended = {(entry.subject.namespace, entry.pods[0]) for entry in from_events if entry.type == EntryType.ENDING}
    for entry in from_events:
        if entry.type == EntryType.ENDING:
            told.add(entry.subject, entry.pods[0], None, entry.until or entry.at)
        if entry.type == EntryType.ENDING or (entry.subject.namespace, entry.pods[0]) not in ended:
            entries.append(entry)
    for pod in pods:
        entries += status_entries(pod, told, past.since, (pod.metadata.namespace, pod.metadata.name) in watched)
    return entries


def _nodes_concerned(past: Past, bundle: Bundle, events: list[Event]) -> set[str]:
    if past.focus.node:
        return {past.focus.node}
    names = {pod.spec.node_name for pod in pods_in_focus(bundle, past.focus)}
    names |= {node for node, _ in past.pasts}
    names |= {occurrence.node_name for series in past.series for occurrence in series.listed}
    if past.focus == Focus():
        names |= {node.metadata.name for node in value_or(bundle.answers.get(ListAll(NODE), []), [])}
        names |= {event.involved_object.name for event in events}
    return set(filter(None, names))


def timeline_of(
    past: Past, visited: list[Subject], bundle: Bundle, collect: Collector
) -> tuple[list[Entry], list[Unread]]:
    """The entries in order, and what could not be placed. `visited` are the objects that the question has looked at."""
    focus = past.focus
    pods = pods_in_focus(bundle, focus)
    workloads = owners_among(visited, bundle) | {owner_of_pod(pod) for pod in pods} | {one.owner for one in past.series}
    if focus.kind and focus.name:
        workloads |= {Subject(focus.kind, focus.name, focus.namespace)}
    entries = _of_pods(past, bundle, collect, workloads)
    concerned = {owner_of_pod(pod) for pod in pods} | {entry.subject for entry in entries}
    if focus.node is None and focus.pod is None:
        concerned |= set(filter(focus.has_owner, workloads))
    parts: dict[Subject, Callable[[], _Part]] = {}
    for subject in concerned:
        if subject.kind in _ROLLING:
            parts[subject] = partial(_rollouts, subject, bundle, past.since)
    for subject in visited:
        if subject.kind == JOB.name and (subject in concerned or focus.has_owner(subject) or focus.kind == "CronJob"):
            parts[subject] = partial(_failed_job, subject, bundle)
    # The kubelet puts a node's Events in the namespace default. Saved ones are found by their object's, which is none.
    events = _events(bundle, collect, _NODE_EVENTS, None if bundle.is_saved else "default")
    events = [event for event in events if event.involved_object.kind == NODE.name]
    for name in _nodes_concerned(past, bundle, events):
        own = [event for event in events if event.involved_object.name == name]
        parts[Subject.of_node(name)] = partial(_node, name, bundle, own)
    results = settle(sorted(parts, key=str), lambda subject: list(parts[subject]()), bundle, collect)
    found = [result for own in results.values() for result in own]
    entries += [result for result in found if isinstance(result, Entry)]
    entries = [entry for entry in entries if (entry.until or entry.at) >= past.since]
    return folded(entries), [result for result in found if isinstance(result, Unread)]
