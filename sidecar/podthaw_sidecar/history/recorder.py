"""Every few seconds, resamples each pod's frame to 1 s, and queues a batch for the SQLite writer.

A batch also holds what has changed besides the figures: the pods' names and sizes, restarts, endings, OOM kills and conditions.
The recorder remembers what it has sent for each pod, so that it sends only the changes.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from podthaw.api.health import HealthProblem
from podthaw.api.record import parse_time
from podthaw.api.usage import OOM_KILLED
from podthaw.health import stalled_after_seconds
from podthaw.history import runs
from podthaw.history.model import Checkpoint, HistoryMark, PodRun, PodSeconds
from podthaw.kube.pods import Pod
from podthaw.usage.conditions import MessageContext
from podthaw.usage.frame import PodFrame
from podthaw.usage.oom import oom_of
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import conditions_of
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.endings.reports import EndedRun
from podthaw_sidecar.history.clock import HistoryClock, boot_id
from podthaw_sidecar.history.resample import resample
from podthaw_sidecar.history.store import Batch, LastWrite, Sighting
from podthaw_sidecar.history.writer import HistoryWriter
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.view import NodeView

BATCH_SECONDS = 15  # the sampler remembers the processes for at least 17
_MAX_BATCH_SECONDS = 90


@dataclass(slots=True)
class _Stored:
    """What the store knows of one pod."""

    pod: Pod | None = None
    facts: object = None  # the `run_inputs` of its history
    deleted: bool = False
    run: PodRun | None = None
    endings: set[str] = field(default_factory=set)
    conditions: dict[str, HistoryMark] = field(default_factory=dict)


class Recorder:
    def __init__(self, context: SidecarContext, pods: LocalPods, folder: Path) -> None:
        self._context = context
        self._pods = pods
        self.clock = HistoryClock(boot_id())
        self.writer = HistoryWriter(folder, self._resume)
        self._lock = threading.Lock()  # a question has the latest seconds recorded first, from its own thread
        self._until = 0
        self._stored: dict[str, _Stored] = {}
        self._losses = 0
        self.endings: deque[EndedRun] = deque()  # the bad ones that have no mark yet
        self.ended_badly: Callable[[Pod], bool] = lambda pod: False

    @property
    def problems(self) -> list[HealthProblem]:
        clock_problem = self.clock.problem if self.writer.cap_bytes else None
        return [problem for problem in (self.writer.problem, clock_problem) if problem]

    def _resume(self, checkpoints: dict[str, Checkpoint], last_write: LastWrite | None) -> None:
        self.clock.last_write = last_write
        for uid, checkpoint in checkpoints.items():
            self._context.sampler.resume(checkpoint.cgroup_uid or uid, checkpoint)

    def record(self) -> None:
        """Nothing is recorded until the API server has given the cap, the time and the pods' names."""
        context = self._context
        with self._lock:
            if not (context.configured and self._pods.cache.listed):
                return
            self.writer.cap_bytes = context.settings.config.history.max_mebibytes << 20
            if self.writer.losses != self._losses:
                self._stored = {}
                self._losses = self.writer.losses
            wanted = self.writer.cap_bytes and not context.sampler.stalled
            self.writer.add(self._batch(context.sampler.view) if wanted else None)

    def _span(self, view: NodeView) -> tuple[float, int, int]:
        """The clock's offset, and the start and the end of the next batch."""
        context = self._context
        sampler = context.sampler
        previous = self.clock.offset
        offset = self.clock.follow(view.at, context.boot_time, context.client.now() - time.time())
        if previous is not None and offset != previous:
            self._until += round(offset - previous)  # the batch begins where the last one ended, under its new date
            self._stored = {}  # the pods are noted again, or else the store would not find them at the new dates
        until = round(view.at + offset)
        if until - self._until > _MAX_BATCH_SECONDS:
            self._until = until - min(BATCH_SECONDS, sampler.ticks * sampler.intervals.sample_seconds)
        return offset, self._until, until

    def _batch(self, view: NodeView) -> Batch | None:
        offset, at, until = self._span(view)
        if until <= at:
            return None
        seconds: dict[str, PodSeconds] = {}
        batch = Batch(at, until, seconds, [], [], self.clock.boot, offset)
        self._note_endings(batch)
        known = self._pods.recently_known()
        stored = {}
        for uid, (pod, deleted) in known.items():
            frame = view.frame(uid)
            history = frame.history if frame else None
            if found := frame and resample(frame, offset, at, until):
                seconds[pod.metadata.uid] = found
                if found.checkpoint and pod.mirror:
                    found.checkpoint.cgroup_uid = uid
            elif not any(status.ever_ran for status in pod.statuses):
                continue
            entry = stored[pod.metadata.uid] = self._stored.get(pod.metadata.uid) or _Stored()
            facts = history and runs.run_inputs(history)
            if entry.pod is not pod or (entry.facts, entry.deleted) != (facts, deleted):
                self._note_pod(batch, entry, pod, history, deleted, found.at if found else None)
                entry.pod, entry.facts, entry.deleted = pod, facts, deleted
            if frame and uid in view.pods:
                self._note_conditions(batch, entry, frame, pod)
        self._note_kills(batch, {uid: pod for uid, (pod, _) in known.items()}, stored, offset)
        self._note_node(batch, seconds, stored, view.at)
        self._stored = stored
        self._until = until
        return batch

    def _note_pod(
        self, batch: Batch, entry: _Stored, pod: Pod, history: PodHistory | None, deleted: bool, at: int | None
    ) -> None:
        lag = self.clock.node_lag
        run = runs.merge_runs(entry.run, runs.run_of(pod, history, deleted, lag, self.ended_badly(pod)), batch.until)
        if run != entry.run:
            ended = min(batch.until, round(pod.finished_at + lag)) if pod.finished_at else batch.until
            batch.runs.append(Sighting(run, at or min(batch.at, ended), batch.until if at else ended))
            entry.run = run
        endings = list(runs.ending_marks(pod, run, lag, batch.until))
        batch.marks.extend((run.uid, mark) for mark in endings if mark.key not in entry.endings)
        entry.endings = {mark.key for mark in endings}

    def _note_endings(self, batch: Batch) -> None:
        while self.endings:
            pod, container_id, ending = self.endings.popleft()
            on_the_node = round(parse_time(ending.at)) - self._context.clock_skew
            at = max(1, min(batch.until, on_the_node + self.clock.node_lag))
            batch.marks.append((pod.metadata.uid, runs.ended_mark(container_id, at, ending)))
            if entry := self._stored.get(pod.metadata.uid):
                entry.pod = None  # so it is noted again: it may have been taken for a success

    def _note_conditions(self, batch: Batch, entry: _Stored, frame: PodFrame, pod: Pod) -> None:
        """A condition keeps the message with which it was raised."""
        present = frame.condition_types - {OOM_KILLED}
        if present - entry.conditions.keys():
            for condition in conditions_of(frame, MessageContext(pod, self.clock.offset, self._context.pod_of)):
                entry.conditions.setdefault(condition.type, runs.condition_mark(condition, batch.until))
        entry.conditions = {kind: mark for kind, mark in entry.conditions.items() if kind in present}
        for mark in entry.conditions.values():
            mark.until = batch.until
            batch.marks.append((pod.metadata.uid, mark))

    def _note_kills(self, batch: Batch, pods: dict[str, Pod], stored: dict[str, _Stored], offset: float) -> None:
        waiting = self._context.sampler.kills.for_history
        while waiting:
            uid, kill = waiting.popleft()
            if pod := pods.get(uid):
                oom = oom_of(kill, MessageContext(pod, offset))
                run = stored.get(pod.metadata.uid, _Stored()).run
                batch.marks.append((pod.metadata.uid, runs.kill_mark(kill.key, round(kill.at + offset), oom, run)))

    def _note_node(self, batch: Batch, seconds: dict[str, PodSeconds], stored: dict[str, _Stored], now: float) -> None:
        sampler = self._context.sampler
        if now - sampler.surroundings.at < stalled_after_seconds(sampler.intervals.window_seconds):
            seconds[runs.NODE_UID] = runs.node_seconds(
                sampler.surroundings, batch.at, batch.until, self._context.pod_of
            )
            stored[runs.NODE_UID] = _Stored()
            if runs.NODE_UID not in self._stored:
                batch.runs.append(Sighting(PodRun(runs.NODE_UID, None, self._context.node), batch.at, batch.until))
