"""MERGED"""

import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from podthaw.api.health import HealthProblem
from podthaw.api.usage import OOM_KILLED
from podthaw.health import stalled_after_seconds
from podthaw.history import runs
from podthaw.history.model import Carry, Mark, Run, Seconds
from podthaw.kube.pods import Pod
from podthaw.text import count, length_of_time
from podthaw.usage.conditions import Naming
from podthaw.usage.oom import oom_of
from podthaw.usage.recent import PodHistory
from podthaw.usage.status import conditions_of, types_of
from podthaw_sidecar.context import Context
from podthaw_sidecar.history.resample import harvest
from podthaw_sidecar.history.store import Batch, LastWrite, Sighting
from podthaw_sidecar.history.writer import Keeper
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.view import NodeView

# MERGED: The clock that dates the history, and what `status` says when another clock looks wrong.
# MERGED:
# MERGED: The history is dated by the API server's clock, since questions come in its times. That clock is compared with the time
# MERGED: since boot, which nobody can set. A large jump that the node's own clock does not share is followed only once it has
# MERGED: lasted, so that one API server with a wrong date leaves no hole. No clock decides what is deleted: see `retention`.

_NOISE_SECONDS = 3
_JUMP_SECONDS = 60
_DOUBT_SECONDS = 300
_TOLD_SECONDS = 3600
_DAY = 86400
_UNLIKELY_DOWNTIME_SECONDS = 14 * _DAY


def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return ""


def _length(seconds: float) -> str:
    seconds = abs(seconds)
    return count(round(seconds / _DAY), "day") if seconds >= 3 * _DAY else length_of_time(seconds)


class HistoryClock:
    def __init__(self, boot: str) -> None:
        self.boot = boot
        self.offset: float | None = None  # added to a time since boot, it gives the history's time
        self.node_lag = 0  # added to a time that the kubelet wrote, it gives the history's time
        self.doubted_since: float | None = None  # since when it has not followed the API server's clock
        self.problem: HealthProblem | None = None
        self.last_write: LastWrite | None = None  # of the previous sidecar. The store's thread sets it
        self._jump = float("-inf"), ""

    def follow(self, now: float, api_offset: float, api_lead: float) -> float:
        """Returns the offset. `now` is a tick's time since boot; the API server's clock leads the node's by `api_lead`."""
        if last := self.last_write:
            self.last_write = None
            self._compare_with(last, now, api_offset)
        offset = _aligned(api_offset, now) if self.offset is None else self.offset
        step = api_offset - offset
        clocks_agree = abs(api_lead) <= _JUMP_SECONDS
        if abs(step) > _JUMP_SECONDS:
            self._note_jump(now, step)
        if abs(step) > _JUMP_SECONDS and not clocks_agree:
            if self.doubted_since is None:
                self.doubted_since = now
            if now - self.doubted_since >= _DOUBT_SECONDS:
                self.doubted_since = None
        else:
            self.doubted_since = None
        if abs(step) > _NOISE_SECONDS and self.doubted_since is None:
            offset = _aligned(api_offset, now)
        self.offset = offset
        lag = round(offset - api_offset + api_lead)
        self.node_lag = lag if abs(lag) > 2 * _NOISE_SECONDS else 0
        self.problem = self._problem(now, 0 if clocks_agree else api_lead)
        return offset

    def _compare_with(self, last: LastWrite, now: float, api_offset: float) -> None:
        downtime = now + api_offset - last.until
        if self.boot and last.boot == self.boot:
            if self.offset is None:
                self.offset = _aligned(last.offset, now)
            elif abs(api_offset - last.offset) > _JUMP_SECONDS:
                self._note_jump(now, api_offset - last.offset)
        elif downtime < -_JUMP_SECONDS:
            self._note_jump(now, downtime)
        elif downtime > _UNLIKELY_DOWNTIME_SECONDS:
            self._jump = now, f"Either the node was not watched for {_length(downtime)}, or the clock has jumped ahead."

    def _note_jump(self, now: float, step: float) -> None:
        direction = "ahead" if step > 0 else "back"
        self._jump = now, f"The API server's clock jumped {direction} by {_length(step)} within the last hour."

    def _problem(self, now: float, api_lead: float) -> HealthProblem | None:
        sentences = []
        if now - self._jump[0] < _TOLD_SECONDS:
            sentences.append(self._jump[1])
        if api_lead:
            side = "ahead of" if api_lead > 0 else "behind"
            sentences.append(f"The API server's clock is {_length(api_lead)} {side} the node's.")
        if not sentences:
            return None
        advice = "No history was deleted for it, but some may be misdated. Check NTP on the node and the API servers."
        return HealthProblem("ClockWrong", " ".join([*sentences, advice]))


def _aligned(offset: float, now: float) -> float:
    """The nearest offset with which each tick falls on a whole second."""
    return round(now + offset) - now


# MERGED: Every few seconds, hands what the sampler has seen to the store.

BATCH_SECONDS = 15  # the sampler remembers the processes for at least 17
_LONGEST_BATCH_SECONDS = 90


@dataclass(slots=True)
class _Told:
    """What the store knows of one pod."""

    pod: Pod | None = None
    facts: object = None
    deleted: bool = False
    run: Run | None = None
    endings: set[str] = field(default_factory=set)
    conditions: dict[str, Mark] = field(default_factory=dict)


class Recorder:
    def __init__(self, context: Context, pods: LocalPods, folder: Path) -> None:
        self._context, self._pods = context, pods
        self.clock = HistoryClock(boot_id())
        self.keeper = Keeper(folder, self._resume)
        self._lock = threading.Lock()  # a question has the latest seconds recorded first, from its own thread
        self._until = 0
        self._told: dict[str, _Told] = {}
        self._losses = 0

    @property
    def problems(self) -> list[HealthProblem]:
        clock_problem = self.clock.problem if self.keeper.cap_bytes else None
        return [problem for problem in (self.keeper.problem, clock_problem) if problem]

    def _resume(self, carried: dict[str, Carry], last_write: LastWrite | None) -> None:
        self.clock.last_write = last_write
        for uid, carry in carried.items():
            self._context.sampler.resume(carry.cgroup_uid or uid, carry)

    def record(self) -> None:
        """Nothing is recorded until the API server has told the cap, the time and the pods' names."""
        context = self._context
        with self._lock:
            if not (context.configured and self._pods.cache.listed):
                return
            self.keeper.cap_bytes = context.settings.config.history.max_mebibytes << 20
            if self.keeper.losses != self._losses:
                self._told, self._losses = {}, self.keeper.losses
            wanted = self.keeper.cap_bytes and not context.sampler.stalled
            self.keeper.add(self._batch(context.sampler.view) if wanted else None)

    def _span(self, view: NodeView) -> tuple[float, int, int]:
        """The clock's offset, and the start and the end of the next batch."""
        context, sampler, previous = self._context, self._context.sampler, self.clock.offset
        offset = self.clock.follow(view.at, context.boot_time, context.client.now() - time.time())
        if previous is not None and offset != previous:
            self._until += round(offset - previous)  # the batch begins where the last one ended, under its new date
            self._told = {}  # the pods are noted again, or else the store would not find them at the new dates
        until = round(view.at + offset)
        if until - self._until > _LONGEST_BATCH_SECONDS:
            self._until = until - min(BATCH_SECONDS, sampler.ticks * sampler.intervals.sample_seconds)
        return offset, self._until, until

    def _batch(self, view: NodeView) -> Batch | None:
        offset, at, until = self._span(view)
        if until <= at:
            return None
        seconds: dict[str, Seconds] = {}
        batch = Batch(at, until, seconds, [], [], self.clock.boot, offset)
        known, told = self._pods.recently_known(), {}
        for uid, (pod, deleted) in known.items():
            history = view.history(uid)
            if found := history and harvest(history, offset, at, until):
                seconds[pod.metadata.uid] = found
                if found.carry and pod.mirror:
                    found.carry.cgroup_uid = uid
            elif not any(status.ever_ran for status in pod.statuses):
                continue
            entry = told[pod.metadata.uid] = self._told.get(pod.metadata.uid) or _Told()
            facts = history and runs.facts_of(history)
            if entry.pod is not pod or (entry.facts, entry.deleted) != (facts, deleted):
                self._note_pod(batch, entry, pod, history, deleted, found.at if found else None)
                entry.pod, entry.facts, entry.deleted = pod, facts, deleted
            if history and uid in view.pods:
                self._note_conditions(
                    batch, entry, history, Naming(pod, offset, self._context.pod_of), pod.metadata.uid
                )
        self._note_kills(batch, {uid: pod for uid, (pod, _) in known.items()}, told, offset)
        self._note_node(batch, seconds, told, view.at)
        self._told, self._until = told, until
        return batch

    def _note_pod(
        self, batch: Batch, entry: _Told, pod: Pod, history: PodHistory | None, deleted: bool, at: int | None
    ) -> None:
        lag = self.clock.node_lag
        run = runs.updated(entry.run, runs.run_of(pod, history, deleted, lag), batch.until)
        if run != entry.run:
            ended = min(batch.until, round(pod.finished_at + lag)) if pod.finished_at else batch.until
            batch.runs.append(Sighting(run, at or min(batch.at, ended), batch.until if at else ended))
            entry.run = run
        endings = list(runs.ending_marks(pod, run, lag, batch.until))
        batch.marks.extend((run.uid, mark) for mark in endings if mark.key not in entry.endings)
        entry.endings = {mark.key for mark in endings}

    def _note_conditions(self, batch: Batch, entry: _Told, history: PodHistory, naming: Naming, uid: str) -> None:
        """Each keeps the words with which it was raised."""
        sustained = self._context.settings.config.intervals.sustained_seconds
        present = types_of(history, sustained) - {OOM_KILLED}
        if present - entry.conditions.keys():
            for condition in conditions_of(history, naming, sustained):
                entry.conditions.setdefault(condition.type, runs.condition_mark(condition, batch.until))
        entry.conditions = {kind: mark for kind, mark in entry.conditions.items() if kind in present}
        for mark in entry.conditions.values():
            mark.until = batch.until
            batch.marks.append((uid, mark))

    def _note_kills(self, batch: Batch, pods: dict[str, Pod], told: dict[str, _Told], offset: float) -> None:
        waiting = self._context.sampler.kills.for_history
        while waiting:
            uid, kill = waiting.popleft()
            if pod := pods.get(uid):
                oom = oom_of(kill, Naming(pod, offset))
                run = told.get(pod.metadata.uid, _Told()).run
                batch.marks.append((pod.metadata.uid, runs.kill_mark(kill.key, round(kill.at + offset), oom, run)))

    def _note_node(self, batch: Batch, seconds: dict[str, Seconds], told: dict[str, _Told], now: float) -> None:
        sampler = self._context.sampler
        if now - sampler.surroundings.at < stalled_after_seconds(sampler.intervals.window_seconds):
            seconds[runs.NODE_UID], told[runs.NODE_UID] = (
                runs.node_seconds(sampler.surroundings, batch.at, batch.until),
                _Told(),
            )
            if runs.NODE_UID not in self._told:
                batch.runs.append(Sighting(Run(runs.NODE_UID, None, self._context.node), batch.at, batch.until))
