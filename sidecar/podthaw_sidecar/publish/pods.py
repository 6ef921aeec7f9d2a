"""Writes each PodUsage on a material change and on a slow heartbeat, within the node's write budget.

Each step brings every pod's entry up to date, ranks those that are due, and writes as many as the budget allows. An
entry asks for the pod's frame only if the sampler's view hints at a change, so a steady pod costs a few comparisons.
`changes` decides what is material, and `usage.budget` how often the node may write.
"""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from podthaw.api.config import Intervals
from podthaw.api.kinds import POD, POD_USAGE
from podthaw.api.record import Condition, Json, format_time, to_json
from podthaw.api.shutdown import Shutdown
from podthaw.api.usage import STUCK_TERMINATING, THREAD_PINNED, Pattern, SnapshotReason, UsageStatus
from podthaw.explain.pod_status import Patience, next_change_at, state_conditions, with_states
from podthaw.kube.client import ApiError
from podthaw.kube.events import post_event
from podthaw.kube.pods import Pod, new_pod_usage
from podthaw.kube.watch import WatchCache
from podthaw.usage.budget import (
    BEHIND_SECONDS,
    MAX_HOT_CPU_DEBT,
    MAX_URGENT_DEBT,
    Turnover,
    WriteBackoff,
    heartbeat_seconds,
)
from podthaw.usage.figures import differs
from podthaw.usage.frame import PodFrame
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import capped, final_usage, only_busy_threads
from podthaw_sidecar.checkups.watch import Published
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.changes import OFF_BY_TWO, ChangeTracker, PodSummary, summarise_frame
from podthaw_sidecar.publish.node_faults import NodeFaults
from podthaw_sidecar.publish.snapshots import Snapshots
from podthaw_sidecar.sampler.view import NodeView, PodView

log = logging.getLogger(__name__)

_MAX_PROCESSES = 5
_MAX_THREADS = 6
_URGENT_GAP_SECONDS = 3
_RETRY_SECONDS = 10
_FORGET_SECONDS = 600  # of a refusal that nothing has tried since
_ACTIVE_MILLICORES = 10
_NOTICEABLE_NS = 50_000_000
_STEADY_SECONDS = 7  # between looks at a pod whose rate has not changed
_WORTH_A_LOOK = 7, 0.04  # millicores and a share: half of what is worth a write
_CAUGHT_UP_SECONDS = 120  # with no late change, after which a node no longer counts as behind
_FIRST_POINTS_SECONDS = 1.5  # a first write before this would hold no rate


_RequestKey = tuple[str | None, str]  # a namespace, and a kind of request in it


class StateWatch:
    """Follows what one pod's own object says is wrong with it, at next to no cost while nothing changes."""

    __slots__ = ("_from", "_intervals", "_pod", "_until", "conditions")

    def __init__(self) -> None:
        # The conditions hold for this version of the object and of the settings, from and until these times.
        self._pod: Pod | None = None
        self._intervals: Intervals | None = None
        self._from = self._until = 0.0
        self.conditions: list[Condition] = []

    @property
    def types(self) -> frozenset[str]:
        return frozenset(condition.type for condition in self.conditions)

    def update(self, pod: Pod, now: float, intervals: Intervals) -> bool:
        """Tells whether a state has come or gone."""
        if pod is self._pod and intervals is self._intervals and self._from <= now < self._until:
            return False
        patience = Patience.for_publishing(intervals)
        before = self.types
        found = state_conditions(pod, now, patience)
        # A deleted pod keeps its states until it is stuck, so that an ordinary deletion costs no write.
        if pod.deadline is None or any(condition.type == STUCK_TERMINATING for condition in found):
            self.conditions = found
        self._pod, self._intervals = pod, intervals
        self._from, self._until = now, next_change_at(pod, now, patience)
        return self.types != before


@dataclass(slots=True)
class _Entry:
    """What the publisher knows of one pod."""

    changes: ChangeTracker
    states: StateWatch = field(default_factory=StateWatch)
    began_at: float = float("-inf")  # by the view's time, of a pod that began after the sidecar
    revision: int = -1
    cpu_ns: int = 0
    seen_at: float = float("-inf")
    written_at: float = float("-inf")
    heartbeat_at: float = float("-inf")
    retry_at: float = float("-inf")
    refusals: int = 0  # in a row
    announced: str = ""  # the pinned thread for which an Event was last posted
    is_settling: bool = False  # its average has just moved, and may not have caught up with its rate
    finished: bool = False
    final: UsageStatus | None = None  # absent if the pod ended before this sidecar began

    @property
    def notable(self) -> bool:
        return self.changes.latest is not None and self.changes.latest.notable

    def may_have_changed(self, sampled: PodView, now: float) -> bool:
        """`now` is the view's time. A pod that has kept its rate counts as seen."""
        latest = self.changes.latest
        if latest is None or latest.hot or latest.pinned:
            return True
        if self.revision != sampled.revision or sampled.rate_changed_at > self.seen_at:
            return True
        if (seconds := now - self.seen_at) < _STEADY_SECONDS:
            return False
        used_ns = abs((sampled.cpu_ns or 0) - self.cpu_ns)
        millicores = latest.millicores or 0
        if millicores < _ACTIVE_MILLICORES:
            return used_ns >= _NOTICEABLE_NS
        if self.is_settling or differs(millicores, round(used_ns / 1e6 / seconds), *_WORTH_A_LOOK):
            return True
        self.cpu_ns, self.seen_at = sampled.cpu_ns or 0, now
        return False

    def see(self, sampled: PodView, new: PodSummary, now: float) -> None:
        before = self.changes.latest
        self.is_settling = before is None or differs(before.millicores, new.millicores, *_WORTH_A_LOOK)
        self.changes.see(new)
        self.revision = sampled.revision
        self.cpu_ns, self.seen_at = sampled.cpu_ns or 0, now

    def due(self, now: float, window: float) -> bool:
        if self.finished:
            return self.changes.due
        gap = _URGENT_GAP_SECONDS if self.changes.urgent else window
        return now >= self.heartbeat_at or (self.changes.due and now - self.written_at >= gap)

    def finish(self, final: UsageStatus | None) -> None:
        self.finished = True
        self.final = final
        self.heartbeat_at = float("inf")
        self.changes.written()
        self.changes.due = final is not None
        # A pod that has a status seems to be running until the final one is written, so it goes sooner.
        self.changes.error = 2 * OFF_BY_TWO if self.written_at > 0 else OFF_BY_TWO

    def rank(self, now: float, heartbeat: float) -> tuple[float, ...]:
        """The largest error first. A heartbeat that is due counts as a large one, and soon as the largest."""
        changes = self.changes
        is_late = float("-inf") < self.heartbeat_at <= now
        lateness = OFF_BY_TWO + 10 * (now - self.heartbeat_at) / heartbeat if is_late else 0
        return (
            self.refusals,
            not changes.grave,
            not changes.urgent,
            -max(changes.error, lateness),
            not self.notable,
            self.written_at,
        )


def _for_publishing(status: UsageStatus) -> UsageStatus:
    return capped(only_busy_threads(status), _MAX_PROCESSES, _MAX_THREADS)


def published_usage(context: SidecarContext, history: PodHistory, pod: Pod) -> UsageStatus:
    return _for_publishing(context.usage(history, pod))


def _is_too_new(frame: PodFrame) -> bool:
    cpu = frame.timeline().cpu
    return cpu.latest is not None and cpu.observed_seconds < _FIRST_POINTS_SECONDS


def _pinned_key(frame: PodFrame) -> str:
    hot = frame.pinned_thread
    return f"{hot.thread.pid}/{hot.thread.start_ticks}" if hot else ""


def _identity(document: Json) -> tuple[str, Json] | None:
    metadata = document["metadata"]
    owners = metadata.get("ownerReferences") or [{"uid": ""}]
    return owners[0]["uid"], {key: metadata[key] for key in ("name", "namespace", "uid")}


class PodPublisher:
    def __init__(self, context: SidecarContext, pods: LocalPods, snapshots: Snapshots) -> None:
        self._context = context
        self._pods = pods
        self._snapshots = snapshots
        self._entries: dict[str, _Entry] = {}
        self._objects: dict[str, Json] = {}  # by the pod's UID
        self._ownerless: dict[str, float] = {}
        self._due_since: dict[str, float] = {}
        self._retries: dict[_RequestKey, WriteBackoff] = {}
        self._running = 0
        self._turnover = Turnover()
        self._late_at = float("-inf")
        self._now = 0.0  # by the API server's clock, as of this step
        self.behind_since: str | None = None
        self.lingering: Callable[[], dict[str, list[Shutdown]]] = dict  # by the pod's UID
        self.unless_it_ends_badly: Callable[[Pod, Callable[[], None]], None] = lambda pod, action: action()
        self._shutdowns: dict[str, list[Shutdown]] = {}
        self.checkups: Callable[[], dict[str, Published]] = dict  # by the cgroup's UID
        self._checkups: dict[str, Published] = {}
        self._node_faults = NodeFaults()
        self.cache = WatchCache(
            context.client,
            POD_USAGE,
            _identity,
            self._object_changed,
            metadata_only=True,
            labelSelector=context.selector,
        )

    @property
    def heartbeat_seconds(self) -> float:
        configured = self._context.settings.config.intervals.heartbeat_seconds
        return heartbeat_seconds(configured, self._running + 1, self._context.budget.per_second)

    def valid_until(self) -> str:
        heartbeat = self.heartbeat_seconds
        return format_time(self._context.client.now() + heartbeat + max(10, 0.2 * heartbeat))

    def _object_changed(self, old: tuple[str, Json] | None, new: tuple[str, Json] | None) -> None:
        if old and self._objects.get(old[0]) == old[1]:
            self._objects.pop(old[0], None)
        if new:
            self._objects[new[0]] = new[1]

    def step(self) -> None:
        context = self._context
        now = time.monotonic()
        self._now = context.client.now()
        view, pods = context.sampler.view, self._pods.by_cgroup  # both are replaced, and neither changes, as we go
        if len(self._entries) > len(pods):
            present = {pod.metadata.uid for pod in pods.values()}
            self._entries = {uid: entry for uid, entry in self._entries.items() if uid in present}
        self._note_shutdowns(now)
        self._note_checkups(now)
        wanted = {pod.metadata.uid: pod for uid, pod in pods.items() if self._update_entry(view, uid, pod)}
        window = context.settings.config.intervals.window_seconds
        self._note_node_faults(now, window)
        due = [uid for uid in wanted if self._entries[uid].due(now, window) or uid not in self._objects]
        self._running = sum(not entry.finished for entry in self._entries.values())
        self._due_since = {uid: self._due_since.get(uid, now) for uid in due}
        self._note_lateness(now)
        heartbeat = self.heartbeat_seconds
        if self._retries:
            self._retries = {key: retry for key, retry in self._retries.items() if now - retry.at < _FORGET_SECONDS}
        for uid in sorted(
            due, key=lambda uid: (self._is_refused(wanted[uid]), self._entries[uid].rank(now, heartbeat))
        ):
            pod, entry = wanted[uid], self._entries[uid]
            if now < entry.retry_at or ((retry := self._retry_of(pod)) and now < retry.at):
                continue
            allowance = MAX_URGENT_DEBT if entry.changes.grave else MAX_HOT_CPU_DEBT
            if not context.may_write(entry.changes.urgent and not self._is_refused(pod), allowance):
                return
            self._try_writing(pod, entry, now)
        self._remove_unwanted(wanted, now)

    def _note_shutdowns(self, now: float) -> None:
        """A new reason brings the pod's heartbeat forward. It is never urgent, since a drain can have a hundred."""
        before, self._shutdowns = self._shutdowns, self.lingering()
        for uid in before.keys() | self._shutdowns.keys():
            old, new = ([(s.container, s.reason) for s in found.get(uid, ())] for found in (before, self._shutdowns))
            entry, pod = self._entries.get(uid), self._pods.cache.get(uid)
            if old != new and entry and pod and (new or pod.deadline is None):
                entry.heartbeat_at = min(entry.heartbeat_at, now)

    def _note_checkups(self, now: float) -> None:
        """A checkup that says something new, or that no longer holds, brings the pod's heartbeat forward."""
        before, self._checkups = self._checkups, self.checkups().copy()
        for uid in before.keys() | self._checkups.keys():
            old, new = (found[uid].revision if uid in found else None for found in (before, self._checkups))
            pod = self._pods.by_cgroup.get(uid)
            if old != new and pod and pod.is_live and (entry := self._entries.get(pod.metadata.uid)):
                entry.heartbeat_at = min(entry.heartbeat_at, now)

    def _is_in_trouble(self, uid: str) -> bool:
        entry = self._entries.get(uid)
        latest = entry.changes.latest if entry else None
        return entry is not None and bool(entry.states.conditions or (latest and latest.conditions))

    def _note_node_faults(self, now: float, window: float) -> None:
        """A change brings the pod's heartbeat forward. It is never urgent, since one fault can reach every pod."""
        findings = [finding for finding in self._context.node_findings() if finding.ended_at is None]
        for uid in self._node_faults.update(findings, self._pods.by_cgroup, self._is_in_trouble):
            if (entry := self._entries.get(uid)) and not entry.finished:
                entry.heartbeat_at = min(entry.heartbeat_at, max(now, entry.written_at + window))

    def _note_lateness(self, now: float) -> None:
        """Only a change that waits counts as late. A heartbeat that waits leaves no wrong figure."""
        if any(
            now - since > BEHIND_SECONDS and self._entries[uid].changes.due for uid, since in self._due_since.items()
        ):
            self._late_at = now
            self.behind_since = self.behind_since or format_time(self._context.client.now())
        elif now - self._late_at > _CAUGHT_UP_SECONDS:
            self.behind_since = None

    def backlog(self) -> tuple[int, float]:
        """How many pods are due and not written, and for how many seconds the first has been."""
        now = time.monotonic()
        return len(self._due_since), now - min(self._due_since.values(), default=now)

    def _next_request(self, pod: Pod) -> _RequestKey:
        return pod.metadata.namespace, "status" if pod.metadata.uid in self._objects else "create"

    def _retry_of(self, pod: Pod) -> WriteBackoff | None:
        return self._retries.get(self._next_request(pod))

    def _is_refused(self, pod: Pod) -> bool:
        """A pod whose write was refused waits behind all others, and may not overdraw the budget."""
        return self._entries[pod.metadata.uid].refusals > 0 or self._retry_of(pod) is not None

    def _try_writing(self, pod: Pod, entry: _Entry, now: float) -> None:
        """A quota or a policy refuses a whole namespace, so one of its pods tries for all, less and less often."""
        first_request = self._next_request(pod)
        try:
            self._write(pod, entry)
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            log.info("Cannot write the usage of %s now: %s", pod.metadata.name, error)
            entry.refusals += 1
            if error.status in (404, 409):  # about this pod alone: its predecessor's object is still going
                entry.retry_at = now + _RETRY_SECONDS
            else:
                self._retries.setdefault(self._next_request(pod), WriteBackoff()).refused(now)
        else:
            entry.refusals = 0
            self._due_since.pop(pod.metadata.uid, None)
            for request in (first_request, self._next_request(pod)):
                self._retries.pop(request, None)

    def _update_entry(self, view: NodeView, cgroup_uid: str, pod: Pod) -> bool:
        """Brings the pod's entry up to date, and tells whether the pod should have a PodUsage."""
        config = self._context.settings.config
        sampled = view.pods.get(cgroup_uid)
        if not self._context.in_scope(pod):
            return False
        if pod.finished and pod.deadline is None:
            return self._update_finished(view, cgroup_uid, pod)
        if sampled is None:
            return pod.deadline is not None and self._update_deleted(pod)
        if (entry := self._entries.get(pod.metadata.uid)) is None:
            entry = self._entries[pod.metadata.uid] = _Entry(ChangeTracker(sampled.inherited))
            if not sampled.inherited:
                entry.began_at = view.at
        before = entry.changes.latest
        if entry.finished:  # and deleted since, while its cgroup is still there
            return self._update_deleted(pod)
        state_changed = entry.states.update(pod, self._now, config.intervals)
        if (state_changed or entry.may_have_changed(sampled, view.at)) and (frame := view.frame(cgroup_uid)):
            if before is None and _is_too_new(frame):
                return False
            new = summarise_frame(frame)
            if entry.states.conditions:
                new = new._replace(conditions=new.conditions | entry.states.types)
            entry.see(sampled, new, view.at)
            was_sustained = before is not None and before.pattern == Pattern.SUSTAINED
            if new.pattern == Pattern.SUSTAINED and not was_sustained:
                self._snapshots.take(SnapshotReason.SUSTAINED_BURN, pod, frame.timeline())
        if pod.metadata.uid in self._shutdowns or cgroup_uid in self._checkups:
            return True
        if pod.metadata.uid in self._node_faults.of_pod:
            return True
        if pod.metadata.uid not in self._objects and self._turnover.is_too_young(entry.began_at, view.at):
            return entry.notable
        return config.publishing.pods == "All" or entry.notable

    def _update_deleted(self, pod: Pod) -> bool:
        """A deleted pod with nothing left to measure has a PodUsage only to say that it is stuck, in one write."""
        entry = self._entries.setdefault(pod.metadata.uid, _Entry(ChangeTracker(inherited=False)))
        entry.states.update(pod, self._now, self._context.settings.config.intervals)
        if STUCK_TERMINATING not in entry.states.types:
            return False
        if entry.final is None or entry.final.conditions != entry.states.conditions:
            entry.finish(with_states(entry.final or UsageStatus(), entry.states.conditions))
        return True

    def _update_finished(self, view: NodeView, cgroup_uid: str, pod: Pod) -> bool:
        context = self._context
        entry = self._entries.setdefault(pod.metadata.uid, _Entry(ChangeTracker(inherited=False)))
        if not entry.finished:
            self._turnover.finished(entry.began_at, view.at)
            history = view.history(cgroup_uid)
            history = history and history.with_oom_killed(pod.oom_killed)
            entry.states.update(pod, self._now, context.settings.config.intervals)
            final = final_usage(history, pod, self._now) if history else None
            entry.finish(with_states(final, entry.states.conditions) if final else None)
            if history and not history.oom_kills:  # an OOM kill has a snapshot of its own
                take = partial(self._snapshots.take, SnapshotReason.COMPLETED, pod, history.at_its_fullest())
                self.unless_it_ends_badly(pod, take)
        if entry.final is None:
            return pod.metadata.uid in self._objects
        was_killed = bool(entry.final.memory and entry.final.memory.oom_kills)
        return context.settings.config.publishing.pods == "All" or entry.notable or was_killed

    def _write(self, pod: Pod, entry: _Entry) -> None:
        context = self._context
        metadata = pod.metadata
        if metadata.uid not in self._objects:
            self._create(pod)
        if entry.final and (identity := self._objects.get(metadata.uid)):
            context.write_status(POD_USAGE, identity, to_json(entry.final))
            entry.changes.written()
        if entry.finished or (frame := context.sampler.view.frame(pod.cgroup_uid)) is None:
            return
        status = with_states(_for_publishing(context.status(frame, pod)), entry.states.conditions)
        lag = round(self._running / context.budget.per_second)  # if every other pod's turn came first
        status.max_lag_seconds = lag if lag > BEHIND_SECONDS else None
        pinned = _pinned_key(frame)
        status.shutdowns = self._shutdowns.get(metadata.uid, [])
        if published := self._checkups.get(pod.cgroup_uid):
            status.checkups = published.checkups
        status.node_faults = self._node_faults.of_pod.get(metadata.uid, [])
        status.starved = context.sampler.is_starved
        status.valid_until = self.valid_until()
        if (identity := self._objects.get(metadata.uid)) is None:
            return
        context.write_status(POD_USAGE, identity, to_json(status))
        entry.changes.written()
        entry.written_at = time.monotonic()
        entry.heartbeat_at = entry.written_at + self.heartbeat_seconds * random.uniform(0.75, 1)
        condition = next((c for c in status.conditions if c.type == THREAD_PINNED), None)
        if condition and pinned != entry.announced:
            subject = POD.reference(metadata.name, metadata.uid) | {"namespace": metadata.namespace}
            post_event(context.client, subject, pinned, THREAD_PINNED, condition.message, host=context.node)
            entry.announced = pinned

    def _create(self, pod: Pod) -> None:
        context = self._context
        metadata = pod.metadata
        document = new_pod_usage(pod)
        if (created := context.client.create(POD_USAGE, document)) is None:
            # A predecessor's, or one of ours that has lost its label. Another node's is the garbage collector's.
            found = context.client.get(POD_USAGE, metadata.name, metadata.namespace)
            if found and found["spec"] == document["spec"] and found["metadata"].get("labels") == context.labels:
                self._object_changed(None, _identity(found))  # the operator has just created it, for its diagnosis
                return
            if found and found["spec"].get("nodeName") == context.node:
                context.client.delete(POD_USAGE, metadata.name, metadata.namespace, found["metadata"]["uid"])
            created = context.client.request("POST", POD_USAGE.path(namespace=metadata.namespace), document)
        self._object_changed(None, _identity(created))

    def _remove_unwanted(self, wanted: dict[str, Pod], now: float) -> None:
        """Removes the PodUsage of a pod that is no longer notable, say. If the pod is gone, the garbage collector goes first."""
        unwanted = [uid for uid in list(self._objects) if uid not in wanted]
        if unwanted:  # a terminating pod keeps its object, which may hold the operator's diagnosis
            terminating = {pod.metadata.uid for pod in self._pods.by_cgroup.values() if pod.deadline is not None}
            unwanted = [uid for uid in unwanted if uid not in terminating]
        self._ownerless = {uid: self._ownerless.get(uid, now) for uid in unwanted}
        for uid, since in self._ownerless.items():
            identity = self._objects.get(uid)
            if identity and now - since > self._context.settings.config.intervals.window_seconds:
                self._try_removing(uid, identity, now)

    def _try_removing(self, uid: str, identity: Json, now: float) -> None:
        request = identity["namespace"], "delete"
        if (request in self._retries and now < self._retries[request].at) or not self._context.may_write():
            return
        try:
            self._context.client.delete(POD_USAGE, identity["name"], identity["namespace"], identity["uid"])
        except ApiError as error:
            if not error.may_be_about_one_object:
                raise
            self._retries.setdefault(request, WriteBackoff()).refused(now)
        else:
            self._retries.pop(request, None)
            self._objects.pop(uid, None)
