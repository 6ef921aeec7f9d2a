"""Connects the sampler to a cluster: builds the sidecar's watches and loops, and wires them to each other.

Each loop has its own thread and its own backoff, so a slow inspection or a refused write holds up nothing else. A watch
wakes the loop that acts on its objects. The sampler runs without any of this, and goes on through an API outage.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from podthaw.api.config import SETTINGS_KEY, SETTINGS_NAME, Settings
from podthaw.api.kinds import CONFIG_MAP, OPERATOR_NAME
from podthaw.api.record import Json
from podthaw.api.usage import NodeStatus, SnapshotReason
from podthaw.explain.node_health.report import conditions_of
from podthaw.explain.pod_status import is_ready
from podthaw.kube.access import MetricsAccess
from podthaw.kube.client import Client
from podthaw.kube.pods import Pod
from podthaw.kube.watch import Backoff, Loop, WatchCache, start_thread
from podthaw_sidecar import evidence
from podthaw_sidecar.actions.repairs import RepairReleases
from podthaw_sidecar.checkups.watch import Checkups
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings.force_deleted import ForceDeletions
from podthaw_sidecar.endings.shutdowns import Shutdowns
from podthaw_sidecar.endings.watch import EndingWatch, Sources
from podthaw_sidecar.evidence import EvidenceCollector
from podthaw_sidecar.history.answers import HistoryResponder
from podthaw_sidecar.history.recorder import BATCH_SECONDS, Recorder
from podthaw_sidecar.inspect.inspector import Inspector
from podthaw_sidecar.node_health.events import NodeEvents
from podthaw_sidecar.node_health.runner import NodeHealth
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.publish.endings import EndingPublisher
from podthaw_sidecar.publish.metrics import ClusterFacts, Exposition
from podthaw_sidecar.publish.node import NodePublisher, SidecarHealthCheck
from podthaw_sidecar.publish.pods import PodPublisher
from podthaw_sidecar.publish.snapshots import KillPublisher, Snapshots
from podthaw_sidecar.sampler.loop import Sampler, clock
from podthaw_sidecar.stuck_pods import StuckPods
from podthaw_sidecar.tracing.signals import SignalWatch

_HUNG_SECONDS = 900  # far beyond any step's own deadlines
_RESYNC_SECONDS = 30  # a loop runs at least this often, even if no watch wakes it
_PUBLISH_SECONDS = 2
_RESUME_SECONDS = 0.5
_SAVE_SECONDS = 2


def _settings(document: Json) -> Settings | None:
    text = document.get("data", {}).get(SETTINGS_KEY)
    try:
        return msgspec.json.decode(text, type=Settings) if text else None
    except msgspec.DecodeError:
        return None  # someone edited it, and the operator will put it right


class Agent:
    def __init__(self, sampler: Sampler, node: str, kubeconfig: str | None, history: Path | None = None) -> None:
        client = Client("podthaw-sidecar", kubeconfig)
        self._context = context = SidecarContext(client, node, sampler)
        client.on_write = context.count_write
        self._configuration = WatchCache(
            client, CONFIG_MAP, _settings, self._configure, client.home, fieldSelector=f"metadata.name={SETTINGS_NAME}"
        )
        self._shutdowns = Shutdowns(context)
        self._force_deletions = ForceDeletions(context)
        self._pods = LocalPods(context, self._pod_changed)
        context.pod_of = lambda uid: self._pods.by_cgroup.get(uid)
        self._node_health = NodeHealth(context, self._pods)
        self._node_events = NodeEvents(context)
        self._kubelet = evidence.KubeletWatch(client, node)
        self._snapshots = Snapshots(context)
        self._usages = PodPublisher(context, self._pods, self._snapshots)
        self._usages.lingering = lambda: self._shutdowns.lingering
        stuck_pods = Loop("Working on stuck pods", self._work_on_stuck_pods, _RESYNC_SECONDS)
        inspections = Loop("Inspecting", lambda: self._inspector.step(), _RESYNC_SECONDS)
        observer = EvidenceCollector(context, self._pods, self._kubelet, lambda: self._node_health.findings)
        self._stuck = StuckPods(context, self._pods, observer, stuck_pods.wake)
        self._repairs = RepairReleases(context, observer, self._stuck.remediator, self._node_health, stuck_pods.wake)
        self._inspector = Inspector(context, self._pods, inspections.wake)
        self._node = NodePublisher(context, self._pods, self._usages, self._stuck.stuck_uids, self._node_health)
        self._node.force_deleted = lambda: self._force_deletions.running
        self._recorder = recorder = Recorder(context, self._pods, history) if history else None
        self._signals = signals = SignalWatch(sampler.tree, clock)
        signals.on_stop = self._asked_to_stop
        sampler.signals_problem = lambda: signals.problem
        self._shutdowns.signals_of = signals.of
        self._ending_publisher = EndingPublisher(context, self._snapshots)
        self._checkups = checkups = Checkups(context, lambda: self._pods.by_cgroup)
        self._usages.checkups = lambda: checkups.published
        sources = Sources(signals.of, checkups.latest, self._shutdowns.of)
        writer = recorder.writer if recorder else None
        self._endings = EndingWatch(context, self._pods, sources, self._ending_publisher, writer)
        self._usages.unless_it_ends_badly = self._endings.unless_it_ends_badly
        if recorder:
            recorder.endings = self._endings.reports.for_history
            recorder.ended_badly = self._endings.ended_badly
        answering = Loop("Answering HistoryRequests", lambda: self._answers.step(), _RESYNC_SECONDS)
        self._answers = HistoryResponder(context, self._pods, recorder, answering.wake)
        self._health = SidecarHealthCheck(context, self._pods, self._usages, self._backoffs, recorder)
        parts = (self._snapshots, self._usages, self._stuck, self._repairs, self._inspector, self._node, self._answers)
        self._history_loops = [answering]
        if recorder:
            self._history_loops.append(Loop("Recording", recorder.record, BATCH_SECONDS))
        self._caches: list[WatchCache[Any]] = [self._pods.cache, self._configuration, *(part.cache for part in parts)]
        self._kills = KillPublisher(context, self._pods, self._snapshots)
        publishing = Loop("Publishing", self._publish, _PUBLISH_SECONDS)
        sampler.kills.on_kill = publishing.wake
        self._node_health.on_finding = publishing.wake
        self._loops = [
            stuck_pods,
            inspections,
            publishing,
            self._shutdowns.loop,
            self._endings.loop,
            *self._history_loops,
            Loop("Watching the kubelet", self._watch_kubelet, evidence.LEASE_POLL_SECONDS),
        ]
        self.exposition = Exposition(sampler, context.pod_of, self._cluster_facts)
        self.access = MetricsAccess(client, is_open=lambda: context.settings.config.metrics.unauthenticated)

    def start(self) -> None:
        start_thread("signals", self._signals.run)
        start_thread("checkups", self._checkups.run)
        if self._recorder:
            self._recorder.writer.resume(_RESUME_SECONDS)
        self._pods.cache.start(after_list=self._wake_all)
        for cache in self._caches:
            if cache is not self._pods.cache:
                cache.start()
        self._node.collector.start()
        for loop in self._loops:
            loop.start()

    def save(self) -> None:
        """Writes the last seconds to the history, and the endings that wait, before the process ends."""
        if self._recorder:
            self._recorder.record()
            self._recorder.writer.flush(_SAVE_SECONDS)
        self._ending_publisher.flush(_SAVE_SECONDS)

    def _wake_all(self) -> None:
        for loop in self._loops:
            loop.wake()

    def unready(self) -> str | None:
        return None if self._pods.cache.listed else "this node's pods have not been listed yet"

    def hung(self) -> str | None:
        return next((f"{loop.name} hangs" for loop in self._loops if loop.hung(_HUNG_SECONDS)), None)

    def _configure(self, old: Settings | None, new: Settings | None) -> None:
        if new:
            self._context.configure(new)
            for loop in (*self._history_loops, self._endings.loop):
                loop.wake()

    def _backoffs(self) -> list[Backoff]:
        backoffs = [cache.backoff for cache in self._caches] + [loop.backoff for loop in self._loops]
        return [*backoffs, self._checkups.backoff]

    def _publish(self) -> None:
        context = self._context
        health = self._health.check()
        may_publish = context.budget.per_second > 0
        with ExitStack() as afterwards:  # runs every step even if one fails, the last added first
            afterwards.callback(self._post_health_if_unreported)
            if may_publish and self._pods.cache.listed and self._usages.cache.listed:
                afterwards.callback(self._snapshots.step)
                if not context.sampler.stalled:
                    afterwards.callback(self._usages.step)
            if may_publish and self._node.cache.listed:
                afterwards.callback(self._post_node_events)
                afterwards.callback(self._node.step, health)
                afterwards.callback(self._force_deletions.step)
            if self._node.cache.listed:
                afterwards.callback(self._node_health.resume)
            if may_publish and self._pods.cache.listed and self._snapshots.cache.listed:
                afterwards.callback(self._ending_publisher.step)
                self._kills.step()

    def _post_node_events(self) -> None:
        if findings := self._node_health.with_ended():
            self._node_events.post(conditions_of(findings, self._context.client.now()))

    def _post_health_if_unreported(self) -> None:
        if self._health.post_if_unreported(self._node.reported):
            self._node.write_again()  # only a newer report tells that the Event no longer holds

    def _work_on_stuck_pods(self) -> None:
        if self._pods.cache.listed:
            self._stuck.step()
            self._repairs.step()

    def _watch_kubelet(self) -> None:
        if self._pods.deletion_seen:
            self._kubelet.poll()

    def _is_the_operator(self, pod: Pod) -> bool:
        return pod.metadata.namespace == self._context.client.home and pod.workload == f"Deployment/{OPERATOR_NAME}"

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        sampler = self._context.sampler
        pod = new or old
        assert pod is not None
        if new and self._pods.by_cgroup.get(new.cgroup_uid) is not new:
            return  # it does not own the cgroup that it claims
        if new and new.is_live and self._is_the_operator(new):
            sampler.operator_pod_uid = new.cgroup_uid
        self._shutdowns.pod_changed(old, new)
        self._force_deletions.pod_changed(old, new)
        self._endings.pod_changed(old, new)
        if new is None and pod.mirror:
            return  # a static pod outlives its mirror
        if (history := sampler.history(pod.cgroup_uid)) is None:
            return
        has_turned_unready = old and new and is_ready(old) and not is_ready(new) and new.deadline is None
        if has_turned_unready and pod.running_containers:  # a crash explains itself, and leaves no thread to read
            sampler.hangs.suspect(pod.cgroup_uid)
        if new and new.oom_killed - (old.oom_killed if old else set()):
            sampler.report_oom_killed(pod.cgroup_uid, new.oom_killed, old=old is None)
            history = history.with_oom_killed(new.oom_killed)
        if old and old.deadline is None and (new is None or new.deadline is not None):
            take = partial(self._snapshots.take, SnapshotReason.DELETED, old, history)
            if pod.disruption or not old.running_containers:
                self._endings.unless_it_ends_badly(old, take)
            else:
                take()

    def _asked_to_stop(self, pod_uid: str, container_id: str) -> None:
        """From the tracer's thread, so each of these only queues a look."""
        self._checkups.take_now(pod_uid, container_id)
        self._context.sampler.look_closely(pod_uid)
        self._shutdowns.asked_to_stop(pod_uid, container_id)

    def _cluster_facts(self) -> ClusterFacts:
        checks = self._node_health.add_to(NodeStatus())
        endings = self._endings.reports.counts
        crashes = self._endings.troubles.crashes(clock())
        evictions = self._endings.troubles.evictions(clock())
        health = self._health.latest
        return ClusterFacts(self._context.writes, self._node.orphans, health, endings, checks, crashes, evictions)
