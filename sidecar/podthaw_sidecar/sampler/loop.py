"""The sampling loop. Its work follows activity: one counter read tells that a pod is idle."""

import logging
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.config import Intervals
from podthaw.errors import first_line
from podthaw.explain.running.conditions import judge
from podthaw.health import stalled_after_seconds
from podthaw.history.model import Carry
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pods
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import PollingTree
from podthaw.usage import gpus
from podthaw.usage.gpus import GpuUse
from podthaw.usage.node import Surroundings
from podthaw.usage.recent import HistoryView, PodHistory
from podthaw.usage.samples import ProcessTable
from podthaw.usage.trends import Burn
from podthaw_sidecar.sampler import tracked
from podthaw_sidecar.sampler.oom import KillWatch
from podthaw_sidecar.sampler.tracked import TrackedPod
from podthaw_sidecar.sampler.view import NodeView

log = logging.getLogger(__name__)

_BEFORE_OOM_SECONDS = 15  # history beyond the window, since a kill is noticed late
_MOST_FAILED_READS, _MOST_UNANSWERED_TICKS = 5, 20  # in a row, after which the processes count as unknown
_LONGEST_READ_SECONDS = 10
_FULL_WALK_SECONDS = 60
_PROCESS_SHARE = 0.5  # of the interval, that a tick waits for /proc
_DEPARTED_SECONDS = 60  # the runtime's word of an OOM kill can come after the cgroup is gone
_MOST_DEPARTED = 200
_SWITCH_SECONDS = 0.001  # after each of its many reads, the loop waits this long for a thread that is computing


def clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Departed(NamedTuple):
    at: float
    history: PodHistory
    view: HistoryView


class Sampler:
    """Only the loop's own thread touches a tracked pod. Every other reads `view`, which each tick replaces."""

    def __init__(self, root: str) -> None:
        self.tree = PollingTree(root)
        self.intervals = Intervals()
        self.pool = DeadlinePool()
        self.ticks = self.missed_ticks = self.failed_ticks = 0
        self.last_error: str | None = None
        self.tick_seconds = 0.0
        self.last_tick = clock()
        self._reader = CgroupReader(self.tree, detect_layout(self.tree))
        self.view = NodeView(self._reader.layout)
        self._pods: dict[str, TrackedPod] = {}
        self.kills = KillWatch(self.tree, clock)
        self.surroundings = Surroundings()  # replaced whole, by whoever reads the node's figures
        self._departed: dict[str, _Departed] = {}
        self._oom_reports: deque[tuple[str, set[str], bool]] = deque()
        self._unjudged: set[str] = set()
        self._tables: deque[tuple[TrackedPod, ProcessReader, ProcessTable | None]] = deque()
        self._wanted_closely: deque[str] = deque()
        self._carried: deque[tuple[str, Carry]] = deque()
        self.reads_gpus = True
        self.gpu_problem: str | None = None
        self._gpu_reports: deque[Mapping[str, Sequence[GpuUse]]] = deque(maxlen=1)
        self._gpu_users: set[str] = set()
        self._gpus_read_at = 0.0
        self._cpus: int | None = None
        self._listings: dict[str, tuple[int | None, list[str]]] = {}  # a link count and names, by folder
        self._next_walk = 0.0
        self._rounds = tracked.Rounds()

    def history(self, uid: str) -> HistoryView | None:
        return self.view.history(uid)

    @property
    def stalled(self) -> bool:
        """Whether the view is too old to be published."""
        return not self.ticks or clock() - self.last_tick > stalled_after_seconds(self.intervals.sample_seconds)

    def look_closely(self, uid: str) -> None:
        """From any thread: the next tick reads all of the pod's cgroup files, however idle it is."""
        self._wanted_closely.append(uid)

    def report_oom_killed(self, uid: str, container_ids: set[str], old: bool = False) -> None:
        """The runtime's word, from any thread. The next view counts it. An old one is not reported as a new kill."""
        self._oom_reports.append((uid, container_ids, old))

    def resume(self, uid: str, carry: Carry) -> None:
        """From any thread: what an earlier sidecar knew of the pod."""
        self._carried.append((uid, carry))

    def report_gpus(self, uses: Mapping[str, Sequence[GpuUse]], problem: str | None) -> None:
        """From the one thread that reads them: every pod that uses a GPU, and why some may be missing."""
        self.gpu_problem = problem
        self._gpu_reports.append(uses)

    def run(self) -> None:
        """Goes on from a first `tick`."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        due = clock() + self.intervals.sample_seconds
        while True:
            time.sleep(max(0, due - clock()))
            began = clock()
            self.try_tick()
            now = clock()
            self.tick_seconds += now - began
            interval = self.intervals.sample_seconds
            missed = int((now - due) // interval)
            self.missed_ticks += missed
            due += (missed + 1) * interval

    def try_tick(self) -> None:
        """One that fails is counted, and leaves `last_tick` as it was."""
        try:
            self.tick()
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            if problem != self.last_error:
                log.exception("A tick failed")
            self.failed_ticks, self.last_error = self.failed_ticks + 1, problem

    def tick(self) -> None:
        began = clock()
        self._take_messages()
        self._take_gpus(began)
        self._take_tables()
        self._read_processes(self._sample_cgroups(began))
        self._settle_kills()
        self._judge(began)
        pods = self._pods
        self.view = NodeView(
            self._reader.layout,
            began,
            MappingProxyType({uid: pod.view or pod.renew_view() for uid, pod in pods.items()}),
            MappingProxyType({uid: departed.view for uid, departed in self._departed.items()}),
            sum(len(pod.processes.reading) for pod in pods.values() if pod.processes.reading),
        )
        self.ticks, self.last_tick = self.ticks + 1, clock()

    def _take_messages(self) -> None:
        while self._wanted_closely:
            if pod := self._pods.get(self._wanted_closely.popleft()):
                pod.unsettled = max(pod.unsettled, 1)
        while self._carried:
            uid, carry = self._carried.popleft()
            if pod := self._pods.get(uid):
                burn = None if carry.hot_since is None else Burn.of(carry.hot_since, carry.hot_seconds)
                pod.history.resume(carry.at, carry.cpu_ns, (carry.highest_millicores, carry.highest_working_set), burn)
                pod.revise()
        if self.kills.take_suspicion():
            for pod in self._pods.values():
                pod.unsettled = max(pod.unsettled, self._reader.pod_cpu_ns(pod.cgroups) != pod.detail_cpu_ns)

    def _take_gpus(self, now: float) -> None:
        """Figures that have stopped coming are dropped, and not passed off as fresh."""
        if self._gpu_reports:
            uses, self._gpus_read_at = self._gpu_reports.pop(), now
        elif self._gpu_users and now - self._gpus_read_at > gpus.STALE_SECONDS:
            uses, self._gpus_read_at = {}, now
            self.gpu_problem = self.gpu_problem or "the GPUs' figures have stopped coming"
        else:
            return
        users, self._gpu_users = (self._gpu_users | uses.keys()) & self._pods.keys(), set()
        for uid in users:
            pod, own = self._pods[uid], uses.get(uid, ())
            pod.history.gpus = gpus.next_reading(pod.history.gpus, own, now) if own or self.gpu_problem else None
            self._gpu_users |= {uid} if pod.history.gpus else set()
            pod.revise()

    def _settle_kills(self) -> None:
        for uid in self._unjudged:
            if self._pods[uid].history.unreported_kills:
                self.kills.counted(uid)
        if not (self._oom_reports or self.kills.has_work):
            return
        histories = {uid: pod.history for tracked in (self._departed, self._pods) for uid, pod in tracked.items()}
        changed = set()
        while self._oom_reports:
            uid, container_ids, old = self._oom_reports.popleft()
            if history := histories.get(uid):
                unreported = history.unreported_kills
                history.note_oom_killed(container_ids)
                history.kills_accounted_for += history.unreported_kills - unreported if old else 0
                self.kills.counted(uid)
                changed.add(uid)
        changed |= self.kills.settle(histories)
        self._unjudged |= changed & self._pods.keys()
        for uid in changed & self._departed.keys():
            self._departed[uid] = self._departed[uid]._replace(view=histories[uid].view())

    def _judge(self, now: float) -> None:
        window, around = self.intervals.window_seconds, self.surroundings
        around = around if now - around.at < stalled_after_seconds(window) else Surroundings()
        while self._unjudged:
            pod = self._pods[uid := self._unjudged.pop()]
            judge(uid, pod.history, around, window, self.intervals.sustained_seconds / 2)
            pod.revise()

    def _read_processes(self, due: list[TrackedPod]) -> None:
        due.sort(key=lambda pod: pod.table_at)  # whoever the deadline cut off goes first next time
        for pod in due:
            pod.processes = pod.processes.for_next_read()
            pod.unanswered_ticks += 1
        jobs = {p.processes: partial(self._read_table, p, p.processes, p.table_owed) for p in due}
        if jobs:
            self.pool.run(jobs, _PROCESS_SHARE * self.intervals.sample_seconds)
        self._take_tables()
        for pod in due:
            is_lost = pod.failed_reads >= _MOST_FAILED_READS or pod.unanswered_ticks >= _MOST_UNANSWERED_TICKS
            if is_lost and pod.history.tables:
                pod.history.forget_processes()
                pod.revise()

    def _read_table(self, pod: TrackedPod, reader: ProcessReader, thorough: bool) -> None:
        """On a worker's thread. On a crowded node it ends after the tick's deadline, and the next tick takes it."""
        self._tables.append((pod, reader, reader.read(pod.cgroups, thorough, pod.wanted)))

    def _take_tables(self) -> None:
        while self._tables:
            pod, reader, table = self._tables.popleft()
            if table is None:
                pod.failed_reads += 1
            elif reader is pod.processes and clock() - table.at < _LONGEST_READ_SECONDS:
                pod.take(table)
                if table.extras and pod.cgroups.uid in self._pods:
                    self._unjudged.add(pod.cgroups.uid)

    def _sample_cgroups(self, now: float) -> list[TrackedPod]:
        """Returns the pods whose processes are due."""
        self._rounds.tick(now)
        last_tick, is_round, is_crowded = self.view.at, self._rounds.is_on, self.surroundings.crowded is not False
        active = [pod for pod in self._pods.values() if pod.poll(now, last_tick, is_round)]
        if self._must_walk(now, any(pod.has_no_counter for pod in active)):
            self._discover(now)
            for pod in self._pods.values():
                if pod.unsettled and pod not in active and pod.poll(now, last_tick, is_round):
                    active.append(pod)
        due = []
        for pod in active:
            if (uid := pod.cgroups.uid) not in self._pods:
                continue
            in_detail, processes_are_due = pod.sample(self._rounds, is_crowded)
            if in_detail:
                pod.history.keep_seconds = self._keep_seconds
                self._unjudged.add(uid)
            if processes_are_due:
                due.append(pod)
        return due

    @property
    def _keep_seconds(self) -> float:
        return self.intervals.window_seconds + _BEFORE_OOM_SECONDS

    def _must_walk(self, now: float, one_may_be_gone: bool) -> bool:
        """Unless a pod has gone, a folder's link count tells whether one has come, without listing it."""
        tree, must_list = self.tree, one_may_be_gone or self._rounds.is_on
        if any(
            (must_list or links is None or links < 2 or tree.link_count(path) != links) and tree.names(path) != names
            for path, (links, names) in self._listings.items()
        ):
            self._listings = {}
            return True
        return now >= self._next_walk

    def _discover(self, now: float) -> None:
        self._reader.layout = detect_layout(self.tree)
        self._reader.disks.forget()
        self._reader.swap.forget()
        self._cpus = parse.cpu_count(self.tree.read("proc/stat", whole=True))
        found = find_pods(self.tree, self._reader.layout)
        first = next(iter(self._reader.layout.hierarchies))
        settled = found.roots.keys() == self._pods.keys() and bool(self._listings)
        parents = (parent.path for parent in found.parents if parent.mount == first)
        self._listings = {path: (self.tree.link_count(path), self.tree.names(path)) for path in parents}
        self._next_walk = now + (_FULL_WALK_SECONDS if settled else 0 if self._listings else 2)
        for uid in self._pods.keys() - found.roots.keys():
            gone = self._pods.pop(uid)
            self._unjudged.discard(uid)
            gone.release()
            if last_seen := self.view.history(uid):
                self._departed[uid] = _Departed(now, gone.history, last_seen)
        recent = [entry for entry in self._departed.items() if now - entry[1].at < _DEPARTED_SECONDS]
        self._departed = dict(recent[-_MOST_DEPARTED:])
        for uid, roots in found.roots.items():
            if (pod := self._pods.get(uid)) is None:
                history = PodHistory(self._cpus, self._keep_seconds)
                history.watched_from_birth = self.ticks > 0
                self._pods[uid] = TrackedPod(self.tree, self._reader, clock, uid, roots, history)
            elif set(pod.cgroups.roots) != set(roots):
                pod.cgroups, pod.unsettled = replace(pod.cgroups, roots=roots), 1
