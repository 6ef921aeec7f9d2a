"""What happened to pods: by the nodes' records where there are any, and otherwise by the pods' statuses and Events."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from podthaw.api.ending import EndedBy
from podthaw.api.kinds import CRON_JOB, DEPLOYMENT, POD
from podthaw.api.record import parse_time
from podthaw.api.usage import CONDITIONS, OOM_KILLED
from podthaw.bundle.model import Subject
from podthaw.explain.endings.brief import ENDED_BY, cause_in_brief, ending_in_brief
from podthaw.explain.nodes.ending import ended_at
from podthaw.explain.past.entry import Entry, EntryType
from podthaw.explain.past.focus import Focus, NodePasts, owner_of_pod, owner_of_run
from podthaw.explain.past.series import Series
from podthaw.explain.pod_status import own_containers
from podthaw.history.model import ENDED_MARK, RESTART_MARK, WHOLE, HistoryMark, PodPast
from podthaw.history.runs import DELETED
from podthaw.kube.objects import Event
from podthaw.kube.pods import Pod, Terminated
from podthaw.text import clip

POD_EVENTS = ("Killing", "Evicted", "Preempted")
_SAME_ENDING_SECONDS = 60  # the node's clock and the API server's may differ
# Container app failed liveness probe, will be restarted
_PROBE_KILL = re.compile(r"Container (\S{1,63}) failed (liveness|startup) probe")
# Stopping container app
_STOPPING = "Stopping container "


def series_entries(series: Series) -> list[Entry]:
    record, ending = series.record, series.record.ending
    cause = cause_in_brief(ending)
    entry = Entry(series.first_at, EntryType.ENDING, series.subject, cause, ending.by, is_at_least=series.is_at_least)
    if series.times > len(series.listed):  # only the first and the last few have a time
        entries = [replace(entry, until=series.last_at, times=series.times, pods=tuple(reversed(series.pod_names)))]
    else:
        entries = [replace(entry, at=parse_time(one.at), pods=(one.pod_name,)) for one in series.listed]
    if record.is_latest:
        summary = ending_in_brief(ending, record.status)
        entries[-1] = replace(entries[-1], summary=summary, cause=cause, detail=ending.message or "")
    return entries


class ToldEndings:
    """Keeps a weaker source from telling an ending again."""

    def __init__(self, series: Iterable[Series]) -> None:
        self._times: dict[tuple[str | None, str], list[tuple[str | None, float]]] = {}
        self._spans: dict[tuple[Subject, str], list[Series]] = {}
        for one in series:
            container = one.record.ending.container
            for occurrence in one.listed:
                self.add(one.owner, occurrence.pod_name, container, parse_time(occurrence.at))
            if one.times > len(one.listed):
                self._spans.setdefault((one.owner, container), []).append(one)

    def add(self, owner: Subject, pod: str, container: str | None, at: float) -> None:
        self._times.setdefault((owner.namespace, pod), []).append((container, at))

    def has_pod(self, namespace: str | None, pod: str) -> bool:
        return (namespace, pod) in self._times

    def has(self, owner: Subject, pod: str, container: str | None, at: float) -> bool:
        """With no container, any of the pod's."""
        if any(one.first_at <= at <= one.last_at for one in self._spans.get((owner, container or ""), ())):
            return True
        return any(
            abs(told_at - at) <= _SAME_ENDING_SECONDS and (None in (told, container) or told == container)
            for told, told_at in self._times.get((owner.namespace, pod), ())
        )


def last_sampled(past: PodPast) -> int | None:
    """Of a pod that has ended, that is when."""
    steps = past.steps.get(WHOLE)
    return steps[-1].until if steps else None


def _mark_entry(mark: HistoryMark, past: PodPast, told: ToldEndings, since: float) -> Entry | None:
    owner, name = owner_of_run(past.run), past.run.name
    whose = f"container {mark.container}" if mark.container else "the pod"
    if mark.type in (OOM_KILLED, RESTART_MARK):
        if mark.at < since or told.has(owner, name, mark.container, mark.at):
            return None
        if mark.type == OOM_KILLED:
            what, by = f"a process of {whose} was OOM-killed", EndedBy.OOM_KILLER
        else:
            what, by = f"{whose} ended ({mark.reason}), and was restarted", EndedBy.UNKNOWN
        return Entry(mark.at, EntryType.ENDING, owner, what, by, pods=(name,), detail=mark.message)
    if mark.type == ENDED_MARK or mark.until < since:
        return None
    meaning = CONDITIONS.get(mark.type, "").removesuffix(".")
    what = f"{mark.type} ({meaning[0].lower()}{meaning[1:]})" if meaning else mark.type
    return Entry(mark.at, EntryType.CONDITION, owner, what, mark.type, mark.until, pods=(name,), detail=mark.message)


def _end_of_pod(owner: Subject, name: str, how: str | None, at: float) -> Iterator[Entry]:
    """`how` is as in a PodRun. A failure is told by its container's ending."""
    pod = "" if owner.kind == POD.name else "a pod "
    if how == DELETED:
        yield Entry(at, EntryType.DELETED, owner, f"{pod}was deleted", pods=(name,))
    elif how == "Succeeded":
        yield Entry(at, EntryType.COMPLETED, owner, f"{pod}completed", pods=(name,))


def history_entries(pasts: NodePasts, told: ToldEndings, since: float) -> list[Entry]:
    entries: list[Entry] = []
    for _, past in pasts:
        owner, name = owner_of_run(past.run), past.run.name
        kills = [
            entry for mark in past.marks if mark.type == OOM_KILLED and (entry := _mark_entry(mark, past, told, since))
        ]
        for mark in past.marks:
            if mark.type == OOM_KILLED:
                told.add(owner, name, mark.container, mark.at)
        entries += kills
        entries += filter(
            None, (_mark_entry(mark, past, told, since) for mark in past.marks if mark.type != OOM_KILLED)
        )
        for mark in past.marks:
            if mark.type == RESTART_MARK:
                told.add(owner, name, mark.container, mark.at)
        if (at := last_sampled(past)) is not None and at >= since:
            entries += _end_of_pod(owner, name, past.run.ending, at)
    return entries


def _by_its_status(container: str, ended: Terminated) -> tuple[str, EndedBy]:
    if ended.is_oom_kill:
        return f"container {container} was OOM-killed", EndedBy.OOM_KILLER
    if ended.was_lost:
        return f"container {container} was found gone, as after a restart of its node", EndedBy.UNKNOWN
    code = "an unknown exit code" if ended.exit_code is None else f"exit code {ended.exit_code}"
    return f"container {container} ended with {code}", EndedBy.UNKNOWN


def status_entries(pod: Pod, told: ToldEndings, since: float, has_history: bool) -> list[Entry]:
    """A status has a container's last two endings at most."""
    owner, name = owner_of_pod(pod), pod.metadata.name
    if pod.finished and pod.status.reason:
        at = ended.timestamp() if (ended := ended_at(pod)) else 0
        if at < since or told.has(owner, name, None, at):
            return []
        told.add(owner, name, None, at)
        by = EndedBy.EVICTION if pod.status.reason == "Evicted" else EndedBy.UNKNOWN
        what = "was evicted" if by == EndedBy.EVICTION else f"was ended by its node ({clip(pod.status.reason, 60)})"
        return [Entry(at, EntryType.ENDING, owner, f"a pod {what}", by, pods=(name,), detail=pod.status.message or "")]
    untold = [
        (status.name, ending, ending.finished_at.timestamp())
        for status in own_containers(pod)
        for ending in status.endings
        if ending.finished_at
        and ending.finished_at.timestamp() >= since
        and (ending.exit_code != 0 or ending.is_oom_kill or ending is status.last_state.terminated)
        and not (pod.deadline is not None and ending is status.state.terminated)  # it was asked to stop
        and not told.has(owner, name, status.name, ending.finished_at.timestamp())
    ]
    entries = []
    for container, ending, at in untold:
        entries.append(Entry(at, EntryType.ENDING, owner, *_by_its_status(container, ending), pods=(name,)))
    if not has_history and pod.finished_at and pod.finished_at >= since and pod.deadline is None:
        entries += _end_of_pod(owner, name, pod.status.phase, pod.finished_at)
    return entries


def owner_by_name(namespace: str | None, pod_name: str, workloads: frozenset[Subject]) -> Subject:
    """For a pod of which only an Event is left: web-7c9f8d6b54-x2k9p is of deployment/web, and db-0 of statefulset/db."""
    parent = pod_name.rpartition("-")[0]
    grandparent = parent.rpartition("-")[0]
    candidates = [Subject(kind, grandparent, namespace) for kind in (DEPLOYMENT.name, CRON_JOB.name)]
    candidates += [Subject(kind, parent, namespace) for kind in ("StatefulSet", "DaemonSet", "Job", "ReplicaSet")]
    return next((one for one in candidates if one in workloads), Subject(POD.name, pod_name, namespace))


def _event_entry(event: Event, owner: Subject, since: float) -> Entry | None:
    pods = (event.involved_object.name or "",)
    pod = "" if owner.kind == POD.name else "a pod "
    if event.reason != "Killing":
        by = EndedBy.EVICTION if event.reason == "Evicted" else EndedBy.PREEMPTION
        return Entry(event.last_seen, EntryType.ENDING, owner, pod + ENDED_BY[by], by, pods=pods, detail=event.message)
    if event.message.startswith(_STOPPING):
        return Entry(event.last_seen, EntryType.DELETED, owner, f"{pod}was stopped", pods=pods)
    if (match := _PROBE_KILL.match(event.message)) is None:
        return None
    by = EndedBy.LIVENESS_PROBE if match[2] == "liveness" else EndedBy.STARTUP_PROBE
    what, times = f"container {match[1]} {ENDED_BY[by]}", event.count or 1
    first = event.first_timestamp.timestamp() if event.first_timestamp else event.last_seen
    if first < since or times == 1:
        return Entry(event.last_seen, EntryType.ENDING, owner, what, by, is_at_least=times > 1, pods=pods)
    return Entry(first, EntryType.ENDING, owner, what, by, event.last_seen, times, pods=pods)


def event_entries(
    events: list[Event],
    focus: Focus,
    workloads: frozenset[Subject],
    nodes: dict[tuple[str | None, str], str | None],
    since: float,
) -> list[Entry]:
    """`nodes` has each known pod's node, by namespace and name."""
    found: dict[tuple[str | None, str, str], Entry] = {}
    for event in events:
        about = event.involved_object
        if about.kind != POD.name or not about.name or event.last_seen < since:
            continue
        owner = owner_by_name(about.namespace, about.name, workloads)
        is_in_focus = focus.has(owner, about.name, nodes.get((about.namespace, about.name)))
        if is_in_focus and (entry := _event_entry(event, owner, since)):
            found[about.namespace, about.name, entry.summary] = entry  # each container has an Event of its own
    return list(found.values())
