"""Notices each container's end, gathers the evidence, and reports who ended it.

    the pod watch ──> Runs ──> evidence ──> the pod's Events, if needed ──> attribute ──> the publisher and the reports

The pod watch only notes what has changed. All else happens in `step`, on a thread of its own, which sleeps while no
container has ended. Most containers end well, so the last minute is worked out only for those that did not.

A new sidecar finds endings in its first list of pods. It skips those that `earlier` knows of, and
reports the others without signals, since nobody traced them.
"""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.checkup import Checkup
from podthaw.api.ending import EndedBy, Ending, Occurrence
from podthaw.api.record import parse_time, unix_seconds
from podthaw.api.shutdown import Shutdown
from podthaw.api.usage import UsageStatus
from podthaw.explain.endings.attribution import attribute, needs_events
from podthaw.explain.endings.evidence import EndingEvidence
from podthaw.explain.endings.wording import ending_in_words
from podthaw.explain.node_health.roles import with_heaviest_user
from podthaw.kube.pods import Pod, Terminated, bare_id
from podthaw.kube.watch import Loop
from podthaw.reading import Reading, Unread
from podthaw.text import short_id
from podthaw.usage.conditions import MessageContext
from podthaw.usage.last_minute import last_minute, last_pids
from podthaw.usage.oom import oom_of, usage_at_kill
from podthaw.usage.signals import ContainerSignals
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings import events
from podthaw_sidecar.endings.earlier import EarlierReports
from podthaw_sidecar.endings.reports import EndedRun, EndingReports
from podthaw_sidecar.endings.runs import Run, Runs
from podthaw_sidecar.endings.troubles import SHOWN_SECONDS, WorkloadTroubles
from podthaw_sidecar.history.writer import HistoryWriter
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.endings import EVENT_LIFE_SECONDS, EndingPublisher
from podthaw_sidecar.sampler.loop import clock

log = logging.getLogger(__name__)

_IDLE_SECONDS = 60
_POLL_SECONDS = 1  # while something waits
_FORGET_EVERY_SECONDS = 300
_EVENTS_WAIT_SECONDS = 45
_MAX_WAITING_FOR_EVENTS = 200
_BEYOND_GRACE_SECONDS = 10  # for the runtime's SIGKILL to take effect
_LONGEST_DEFERRAL_SECONDS = 120
_MAX_DEFERRED = 100
_NOT_TRACED = Unread("the container's signals", "it ended before the sidecar started")


class Sources(NamedTuple):
    """What the sidecar's other parts know. Each takes a container's ID."""

    signals: Callable[[str], Reading[ContainerSignals]]
    checkup: Callable[[str], Checkup | None]
    shutdown: Callable[[str], Shutdown | None]


class _Gathered(NamedTuple):
    run: Run
    evidence: EndingEvidence
    at: float


class _Deferred(NamedTuple):
    pod: Pod
    action: Callable[[], None]
    at: float


def _node_boot_time() -> float:
    """By the node's clock, which dates the kubelet's statuses. An ending is dated by the API server's."""
    return time.time() - clock()


class EndingWatch:
    def __init__(
        self,
        context: SidecarContext,
        pods: LocalPods,
        sources: Sources,
        publisher: EndingPublisher,
        writer: HistoryWriter | None,
    ) -> None:
        self._context = context
        self._pods = pods
        self._sources = sources
        self._publisher = publisher
        self._writer = writer
        self._began_at = clock()
        self._forgot_at = self._began_at
        self._events = events.EventLister(context.client)
        self._lock = threading.Lock()  # for `_runs` and `_deferred`, which other threads add to
        self._runs = Runs()
        self._deferred: list[_Deferred] = []
        self._waiting_for_events: list[_Gathered] = []
        self._bad_runs: dict[str, float] = {}  # by ID, when each was found to have ended badly
        self.reports = EndingReports(context.node)
        self.troubles = WorkloadTroubles()
        self.loop = Loop("Watching containers end", self.step, _IDLE_SECONDS)

    def pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        """From the pod watch, for a pod that owns its cgroup or is gone."""
        with self._lock:
            if new:
                for run in self._runs.see(new, clock(), is_first_list=not self._pods.cache.listed):
                    run.history = self._context.sampler.history(new.cgroup_uid)
            elif old:
                self._runs.pod_is_gone(old, clock())
            if self._runs.waiting:
                self.loop.wake()

    def ended_badly(self, pod: Pod) -> bool:
        """Whether the latest run of an app container did. Init containers and native sidecars do not decide a pod's end."""
        return any(bare_id(status.container_id or "") in self._bad_runs for status in pod.status.container_statuses)

    def unless_it_ends_badly(self, pod: Pod, action: Callable[[], None]) -> None:
        """From any thread: runs the action once the pod's containers have ended, unless an ending of theirs is reported."""
        with self._lock:
            self._deferred.append(_Deferred(pod, action, clock()))
            del self._deferred[:-_MAX_DEFERRED]
        self.loop.wake()

    def step(self) -> None:
        """While anything waits, it comes back each second and no sooner, so that a storm is worked on in batches."""
        if self._context.configured and self._pods.cache.listed and self._work(clock()):
            time.sleep(_POLL_SECONDS)
            self.loop.wake()

    def _work(self, now: float) -> bool:
        """Returns whether anything still waits."""
        ended = [run for run in self._take_ended(now) if self._context.in_scope(run.pod)]
        inherited = [run for run in ended if run.is_inherited]
        earlier = EarlierReports(self._context, self._writer, inherited)
        for run in inherited:
            self._guarded(self._gather_inherited, run, earlier, now)
        for run in ended:
            if not run.is_inherited:
                self._guarded(self._gather, run, now)
        self._add_events(now)
        self._run_deferred(now)
        self._forget_old(now)
        return bool(self._runs.waiting or self._waiting_for_events or self._deferred)

    def _guarded(self, step: Callable[..., None], run: Run, *arguments: object) -> None:
        """The runs have been taken off their queue, so a fault about one must not lose the others."""
        try:
            step(run, *arguments)
        except Exception:
            log.exception("Explaining the end of a container of %s failed", run.pod.full_name)

    def _take_ended(self, now: float) -> list[Run]:
        with self._lock:
            without_a_pod = [run for run in self._runs.waiting.values() if run.terminated is None]
        for run in without_a_pod:  # not under the lock, since asking for its signals can take seconds
            self._look_for_the_end(run, now)
        with self._lock:
            ended = [run for run in self._runs.waiting.values() if run.is_settled(now)]
            for run in ended:
                self._runs.hand_out(run, now)
        return ended

    def _look_for_the_end(self, run: Run, now: float) -> None:
        """For a run whose pod is gone, and which will get no status."""
        sampler, uid = self._context.sampler, run.pod.cgroup_uid
        signals = self._sources.signals(run.id)
        ended_at = None if isinstance(signals, Unread) else signals.ended_at
        if ended_at is None and self._may_still_run(run):
            if now - (run.gone_at or now) < run.pod.grace_seconds + _BEYOND_GRACE_SECONDS:
                sampler.look_closely(uid)
            return
        finished_at = datetime.fromtimestamp(_node_boot_time() + (ended_at or now), UTC)
        run.terminated = run.completed(Terminated(finished_at=finished_at))
        run.history = sampler.history(uid)

    def _may_still_run(self, run: Run) -> bool:
        sampler = self._context.sampler
        if sampler.stalled:
            return True
        sampled = sampler.view.pods.get(run.pod.cgroup_uid)
        if sampled is None or run.id not in sampled.history.samples[-1].containers:
            return False
        tables = sampled.history.tables
        return not tables or tables[-1].listed.get(run.id) != 0

    def _gather_inherited(self, run: Run, earlier: EarlierReports, now: float) -> None:
        # The sidecar before this one may have ended before a scrape. Unlike a crash, an eviction does not come again.
        evicted = attribute(self._evidence(run)) if run.pod.status.reason == "Evicted" else None
        if evicted and evicted.by == EndedBy.EVICTION:
            self._add_trouble(run, evicted, UsageStatus(), now)
        if earlier.is_marked(run):
            self._bad_runs[run.id] = now
        elif not earlier.is_past(run) and (ending := attribute(evidence := self._evidence(run))):
            if not earlier.was_missed(run) and earlier.is_recorded(run, self._occurrence(run, ending)):
                self._bad_runs[run.id] = now
            elif self._context.client.now() - parse_time(ending.at) > EVENT_LIFE_SECONDS:
                self._conclude(run, evidence, now)  # its Events have expired, so the lack of one would prove nothing
            else:
                self._judge(run, evidence, now)

    def _gather(self, run: Run, now: float) -> None:
        self._judge(run, self._evidence(run), now)

    def _evidence(self, run: Run) -> EndingEvidence:
        """Without the last minute, and the Events."""
        assert run.terminated is not None
        context = self._context
        skew = context.clock_skew
        boot_time = _node_boot_time() + skew
        is_before_our_start = _span(run)[1] < self._began_at - 1
        history = context.sampler.history(run.pod.cgroup_uid) or run.history  # a kill can be logged after the status
        kill = history.kill_in(run.id) if history else None
        return EndingEvidence(
            run.pod,
            run.container,
            run.terminated,
            boot_time,
            UsageStatus(oom=oom_of(kill, MessageContext(run.pod, boot_time)) if kill else None),
            _NOT_TRACED if is_before_our_start else self._sources.signals(run.id),
            context.sampler.kills.faults(),
            lambda uid: context.pod_of(uid) or self._pods.last_known(uid),
            pids=last_pids(run.history, run.id) if run.history else frozenset(),
            had_started=run.had_started,
            was_replaced=run.was_replaced,
            is_gone=run.gone_at is not None,
            noticed_at=run.noticed_at,
            clock_skew=skew,
            checkup=self._sources.checkup(run.id),
            shutdown=self._sources.shutdown(run.id),
        )

    def _judge(self, run: Run, evidence: EndingEvidence, now: float) -> None:
        if needs_events(evidence):
            self._waiting_for_events.append(_Gathered(run, evidence, now))
        else:
            self._conclude(run, evidence, now)

    def _add_events(self, now: float) -> None:
        """The namespace of the run that has waited longest goes first. One that waits too long goes without."""
        while self._waiting_for_events:
            waiting = self._waiting_for_events
            first = waiting[0]
            if self._events.may_list(now):
                namespace = first.run.pod.metadata.namespace
                served = [one for one in waiting if one.run.pod.metadata.namespace == namespace]
                found = self._events.events_of(namespace, {one.run.pod.cgroup_uid for one in served}, now)
            elif now - first.at > _EVENTS_WAIT_SECONDS or len(waiting) > _MAX_WAITING_FOR_EVENTS:
                served = [first]
                found = Unread(events.WHAT, "too many containers ended at once")
            else:
                return
            served_ids = {one.run.id for one in served}
            self._waiting_for_events = [one for one in waiting if one.run.id not in served_ids]
            for run, evidence, _ in served:
                own = found if isinstance(found, Unread) else found[run.pod.cgroup_uid]
                pod = self._pods.last_known(run.pod.metadata.uid) or run.pod  # it may tell of an eviction by now
                self._guarded(self._conclude, run, replace(evidence, pod=pod, events=own), now)

    def _last_minute(self, run: Run, evidence: EndingEvidence) -> UsageStatus:
        started_at, ended_at = _span(run)
        if not isinstance(evidence.signals, Unread) and evidence.signals.ended_at is not None:
            ended_at = evidence.signals.ended_at  # the status has only whole seconds
        naming = MessageContext(run.pod, evidence.boot_time, self._context.pod_of)
        usage = last_minute(run.history, run.id, started_at, ended_at, naming)
        if evidence.usage.oom is None:
            return usage
        usage = usage_at_kill(usage, evidence.usage.oom)
        for memory in filter(None, (usage.memory, *(container.memory for container in usage.containers))):
            memory.oom_kills = memory.oom_kills or 1  # the last sample is from before the kill
        return usage

    def _occurrence(self, run: Run, ending: Ending) -> Occurrence:
        return Occurrence(ending.at, run.pod.metadata.name, self._context.node, short_id(run.id))

    def _conclude(self, run: Run, evidence: EndingEvidence, now: float) -> None:
        if attribute(evidence) is None:
            if evidence.terminated.is_start_error and not run.is_inherited and run.pod.spec.container(run.container):
                self.troubles.add_failed_start(run.pod, run.container, now)
            return
        status = self._last_minute(run, evidence)
        if (ending := attribute(replace(evidence, usage=status))) is None:
            return
        self._bad_runs[run.id] = now
        ending.recent = [self._occurrence(run, ending)]
        if ending.by != EndedBy.OOM_KILLER:
            status.oom = None  # it was a child's, which has a snapshot of its own
        if ending.eviction:
            findings = self._context.node_findings()
            ending.eviction = with_heaviest_user(ending.eviction, findings, run.pod, parse_time(ending.at))
        status.ending = ending
        ending.message = ending_in_words(status)
        self.reports.add(EndedRun(run.pod, run.id, ending), now)
        self._publisher.add(run.pod, status)
        self._add_trouble(run, ending, status, now)

    def _add_trouble(self, run: Run, ending: Ending, status: UsageStatus, now: float) -> None:
        """A new sidecar also finds endings that are days old, and those must page nobody."""
        if not run.is_inherited or self._context.client.now() - parse_time(ending.at) < SHOWN_SECONDS:
            self.troubles.add(run.pod, ending, status, self._context.node_findings(), now)

    def _run_deferred(self, now: float) -> None:
        undecided = {one.run.pod.cgroup_uid for one in self._waiting_for_events}
        due = []
        with self._lock:
            deferred, self._deferred = self._deferred, []
            for one in deferred:
                is_open = one.pod.cgroup_uid in undecided or self._runs.of_pod(one.pod.cgroup_uid)
                if is_open and now - one.at < _LONGEST_DEFERRAL_SECONDS:
                    self._deferred.append(one)
                else:
                    due.append(one)
        for one in due:
            if not self.ended_badly(one.pod):
                one.action()

    def _forget_old(self, now: float) -> None:
        if now - self._forgot_at < _FORGET_EVERY_SECONDS:
            return
        pods = self._pods.cache.values()
        with self._lock:
            self._runs.forget_old(pods, now)
        present = {key for pod in pods for key in pod.current_container_names}
        self._bad_runs = {key: at for key, at in self._bad_runs.items() if key in present or at > self._forgot_at}
        self._forgot_at = now


def _span(run: Run) -> tuple[float | None, float]:
    """When the run began and ended, in seconds since boot. An end with no time counts as when it was noticed."""
    assert run.terminated is not None
    boot_time = _node_boot_time()
    started_at = unix_seconds(run.terminated.started_at)
    finished_at = unix_seconds(run.terminated.finished_at)
    return (started_at - boot_time if started_at else None), (
        finished_at - boot_time if finished_at else run.noticed_at
    )
