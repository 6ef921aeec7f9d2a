"""The sampling loop. Its work follows activity: one read of a counter tells that a pod is idle.

Each tick, once a second:

1. takes what other threads have queued: GPU figures, the runtime's OOM kills, and processes that were read late;
2. polls each pod's CPU counter, and reads more of its cgroups where `tracked` says that this is due;
3. reads the processes that are due, on worker threads and with a deadline, since a read of /proc can hang;
4. matches OOM kills to pods, and updates the conditions of the pods that have a new sample;
5. replaces `Sampler.view`.

While the sidecar is starved of CPU, it sheds the dearest work: it reads the processes of a few pods in each round, and
looks for hangs less often. Counters, conditions and OOM kills go on, since they are what names a noisy neighbour.

Only the loop's thread changes a pod's history. Other threads read the view, and reach the loop through queues.
"""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.api.config import Intervals
from podthaw.errors import first_line
from podthaw.explain.running.conditions import update_conditions
from podthaw.health import stalled_after_seconds
from podthaw.history.model import Checkpoint
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import detect_layout, find_pods
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import PollingTree
from podthaw.usage import gpus
from podthaw.usage.frame import CgroupFrame
from podthaw.usage.gpus import GpuUse
from podthaw.usage.node import NodeLoad
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import ProcessTable
from podthaw.usage.trends import Burn
from podthaw_sidecar.sampler import tracked
from podthaw_sidecar.sampler.disks import DiskFeed
from podthaw_sidecar.sampler.hangs import HangWatch
from podthaw_sidecar.sampler.oom import KillWatch
from podthaw_sidecar.sampler.starvation import Starvation, raise_cpu_weight
from podthaw_sidecar.sampler.tracked import TrackedPod
from podthaw_sidecar.sampler.view import NodeView

log = logging.getLogger(__name__)

_BEFORE_OOM_SECONDS = 15  # history beyond the window, since a kill is noticed late
# After so many in a row, a pod's processes count as unknown.
_MAX_FAILED_READS = 5
_MAX_UNANSWERED_TICKS = 20
_MAX_TABLE_AGE_SECONDS = 10
_FULL_WALK_SECONDS = 60
_PROCESS_SHARE = 0.5  # of the interval, that a tick waits for /proc
_DEPARTED_SECONDS = 60  # the runtime's report of an OOM kill can come after the cgroup is gone
_MAX_DEPARTED = 200
_MAX_TABLES_WHILE_STARVED = 6  # in each round
_SWITCH_SECONDS = 0.001  # after each of its many reads, the loop waits this long for a thread that is computing


def clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Departed(NamedTuple):
    at: float
    history: PodHistory
    view: PodHistory


class Sampler:
    """Only the loop's own thread touches a tracked pod. Every other reads `view`, which each tick replaces."""

    def __init__(self, root: str, own_pod_uid: str | None = None, weight_millicores: int = 0) -> None:
        self._own_pod_uid = own_pod_uid
        self.operator_pod_uid: str | None = None  # if it runs on this node. Nothing is released without it
        self._weight_millicores = weight_millicores
        self.starvation = Starvation()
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
        self.hangs = HangWatch(root)
        self.disks = DiskFeed()
        self.surroundings = NodeLoad()  # replaced whole, by whoever reads the node's figures
        self._departed: dict[str, _Departed] = {}
        self._oom_reports: deque[tuple[str, set[str], bool]] = deque()
        self._to_analyze: set[str] = set()
        self._tables: deque[tuple[TrackedPod, ProcessReader, ProcessTable | None]] = deque()
        self._to_sample_in_full: deque[str] = deque()
        self._to_resume: deque[tuple[str, Checkpoint]] = deque()
        self.signals_problem: Callable[[], str | None] = lambda: None  # why signals are not traced
        self.reads_gpus = True
        self.gpu_problem: str | None = None
        self._gpu_reports: deque[Mapping[str, Sequence[GpuUse]]] = deque(maxlen=1)
        self._gpu_users: set[str] = set()
        self._gpus_read_at = 0.0
        self._cpus: int | None = None
        self._listings: dict[str, tuple[int | None, list[str]]] = {}  # a link count and names, by folder
        self._next_walk = 0.0
        self._rounds = tracked.Rounds()

    def history(self, uid: str) -> PodHistory | None:
        return self.view.history(uid)

    @property
    def stalled(self) -> bool:
        """Whether the view is too old to be published."""
        return not self.ticks or clock() - self.last_tick > stalled_after_seconds(self.intervals.sample_seconds)

    @property
    def is_starved(self) -> bool:
        return self.starvation.lasts(clock())

    def look_closely(self, uid: str) -> None:
        """From any thread: the next tick reads all of the pod's cgroup files, however idle it is."""
        self._to_sample_in_full.append(uid)

    def report_oom_killed(self, uid: str, container_ids: set[str], old: bool = False) -> None:
        """From any thread: the runtime reports these kills. The next view counts them. Old ones are not announced."""
        self._oom_reports.append((uid, container_ids, old))

    def resume(self, uid: str, checkpoint: Checkpoint) -> None:
        """From any thread: what an earlier sidecar knew of the pod."""
        self._to_resume.append((uid, checkpoint))

    def report_gpus(self, uses: Mapping[str, Sequence[GpuUse]], problem: str | None) -> None:
        """From the one thread that reads them: every pod that uses a GPU, and why some may be missing."""
        self.gpu_problem = problem
        self._gpu_reports.append(uses)

    def run(self) -> None:
        """Ticks for ever. The caller has run the first `tick`."""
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
            if missed:
                self.starvation.note_late_tick(now, interval)
            due += (missed + 1) * interval

    def try_tick(self) -> None:
        """A tick that fails is counted, and leaves `last_tick` as it was."""
        try:
            self.tick()
        except Exception as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            if problem != self.last_error:
                log.exception("A tick failed")
            self.failed_ticks += 1
            self.last_error = problem

    def tick(self) -> None:
        began = clock()
        self._take_messages()
        self._take_gpus(began)
        self._take_tables()
        is_starved = self.starvation.lasts(began)
        due = self._sample_cgroups(began)
        self._read_processes(self._worth_most(due) if is_starved else due)
        self._match_kills()
        self.hangs.tick(began, self._reader.layout, self._pods, self.intervals.sustained_seconds, is_starved)
        self.disks.tick(began, self._pods)
        around = self._fresh_surroundings(began)
        analyzed = self._update_conditions(around)
        pods = self._pods
        self.view = NodeView(
            self._reader.layout,
            began,
            MappingProxyType({uid: pod.view or pod.renew_view() for uid, pod in pods.items()}),
            MappingProxyType({uid: departed.view for uid, departed in self._departed.items()}),
            sum(len(pod.processes.reading) for pod in pods.values() if pod.processes.reading),
            self.intervals,
            around,
            analyzed,
        )
        self.ticks += 1
        self.last_tick = clock()

    def _take_messages(self) -> None:
        while self._to_sample_in_full:
            if pod := self._pods.get(self._to_sample_in_full.popleft()):
                pod.samples_owed = max(pod.samples_owed, 1)
        while self._to_resume:
            uid, checkpoint = self._to_resume.popleft()
            if pod := self._pods.get(uid):
                burn = None if checkpoint.hot_since is None else Burn.of(checkpoint.hot_since, checkpoint.hot_seconds)
                pod.history.resume(
                    checkpoint.at,
                    checkpoint.cpu_ns,
                    (checkpoint.highest_millicores, checkpoint.highest_working_set),
                    burn,
                )
                pod.mark_changed()
        if self.kills.take_suspicion():
            for pod in self._pods.values():
                if self._reader.pod_cpu_ns(pod.cgroups) != pod.detail_cpu_ns:  # it has run since its last sample
                    pod.samples_owed = max(pod.samples_owed, 1)

    def _take_gpus(self, now: float) -> None:
        """Figures that have stopped coming are dropped, and not passed off as fresh."""
        if self._gpu_reports:
            uses = self._gpu_reports.pop()
        elif self._gpu_users and now - self._gpus_read_at > gpus.STALE_SECONDS:
            uses = {}
            self.gpu_problem = self.gpu_problem or "the GPUs' figures have stopped coming"
        else:
            return
        self._gpus_read_at = now
        users = (self._gpu_users | uses.keys()) & self._pods.keys()
        self._gpu_users = set()
        for uid in users:
            pod, own = self._pods[uid], uses.get(uid, ())
            if own or self.gpu_problem:
                pod.history.gpus = gpus.next_reading(pod.history.gpus, own, now)
                self._gpu_users.add(uid)
            else:
                pod.history.gpus = None
            pod.mark_changed()

    def _match_kills(self) -> None:
        for uid in self._to_analyze:
            if self._pods[uid].history.unreported_kills:
                self.kills.counted(uid)
        if not (self._oom_reports or self.kills.has_work):
            return
        histories = {uid: pod.history for pods in (self._departed, self._pods) for uid, pod in pods.items()}
        changed = set()
        while self._oom_reports:
            uid, container_ids, old = self._oom_reports.popleft()
            if history := histories.get(uid):
                unreported = history.unreported_kills
                history.note_oom_killed(container_ids)
                if old:
                    history.kills_accounted_for += history.unreported_kills - unreported
                self.kills.counted(uid)
                changed.add(uid)
        changed |= self.kills.settle(histories)
        self._to_analyze |= changed & self._pods.keys()
        for uid in changed & self._departed.keys():
            self._departed[uid] = self._departed[uid]._replace(view=histories[uid].view())

    def _fresh_surroundings(self, now: float) -> NodeLoad:
        around = self.surroundings
        return around if now - around.at < stalled_after_seconds(self.intervals.window_seconds) else NodeLoad()

    def _update_conditions(self, around: NodeLoad) -> dict[str, Mapping[str | None, CgroupFrame]]:
        """Returns the figures that were derived on the way, by the pod's UID."""
        window, hold_seconds = self.intervals.window_seconds, self.intervals.sustained_seconds / 2
        analyzed = {}
        while self._to_analyze:
            uid = self._to_analyze.pop()
            pod = self._pods[uid]
            analyzed[uid] = update_conditions(uid, pod.history, around, window, hold_seconds).cgroups
            pod.mark_changed()
        return analyzed

    def _worth_most(self, due: list[TrackedPod]) -> list[TrackedPod]:
        """Those that are left out stay due."""
        if not self._rounds.is_on:
            return []
        return sorted(due, key=lambda pod: pod.table_at)[:_MAX_TABLES_WHILE_STARVED]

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
            is_lost = pod.failed_reads >= _MAX_FAILED_READS or pod.unanswered_ticks >= _MAX_UNANSWERED_TICKS
            if is_lost and pod.history.tables:
                pod.history.forget_processes()
                pod.mark_changed()

    def _read_table(self, pod: TrackedPod, reader: ProcessReader, thorough: bool) -> None:
        """On a worker's thread. On a crowded node it ends after the tick's deadline, and the next tick takes it."""
        self._tables.append((pod, reader, reader.read(pod.cgroups, thorough, pod.wanted)))

    def _take_tables(self) -> None:
        while self._tables:
            pod, reader, table = self._tables.popleft()
            if table is None:
                pod.failed_reads += 1
            elif reader is pod.processes and clock() - table.at < _MAX_TABLE_AGE_SECONDS:
                pod.add_table(table)
                if table.extras and pod.cgroups.uid in self._pods:
                    self._to_analyze.add(pod.cgroups.uid)

    def _sample_cgroups(self, now: float) -> list[TrackedPod]:
        """Returns the pods whose processes are due."""
        self._rounds.tick(now)
        last_tick = self.view.at
        is_round = self._rounds.is_on
        is_crowded = self.surroundings.crowded is not False
        active = [pod for pod in self._pods.values() if pod.poll(now, last_tick, is_round)]
        if self._must_walk(now, any(pod.counter_is_unreadable for pod in active)):
            self._discover(now)
            for pod in self._pods.values():
                if pod.samples_owed and pod not in active and pod.poll(now, last_tick, is_round):
                    active.append(pod)
        due = []
        for pod in active:
            if (uid := pod.cgroups.uid) not in self._pods:
                continue
            in_detail, processes_are_due = pod.sample(self._rounds, is_crowded)
            if in_detail:
                pod.history.keep_seconds = self._keep_seconds
                self._to_analyze.add(uid)
            if processes_are_due:
                due.append(pod)
        return due

    @property
    def _keep_seconds(self) -> float:
        return self.intervals.window_seconds + _BEFORE_OOM_SECONDS

    def _must_walk(self, now: float, one_may_be_gone: bool) -> bool:
        """Whether to search the cgroup tree for pods. A folder's link count shows a new pod, unless another has gone."""
        tree = self.tree
        must_list = one_may_be_gone or self._rounds.is_on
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
        if settled:
            self._next_walk = now + _FULL_WALK_SECONDS
        elif self._listings:
            self._next_walk = now
        else:  # there is no folder of pods yet
            self._next_walk = now + 2
        for uid in self._pods.keys() - found.roots.keys():
            gone = self._pods.pop(uid)
            self._to_analyze.discard(uid)
            gone.release()
            if last_seen := self.view.history(uid):
                self._departed[uid] = _Departed(now, gone.history, last_seen)
        recent = [entry for entry in self._departed.items() if now - entry[1].at < _DEPARTED_SECONDS]
        self._departed = dict(recent[-_MAX_DEPARTED:])
        for uid, roots in found.roots.items():
            if (pod := self._pods.get(uid)) is None:
                history = PodHistory(self._cpus, self._keep_seconds)
                history.watched_from_birth = self.ticks > 0
                self._pods[uid] = TrackedPod(self.tree, self._reader, clock, uid, roots, history)
            elif set(pod.cgroups.roots) != set(roots):
                pod.cgroups = replace(pod.cgroups, roots=roots)
                pod.samples_owed = 1
        self._raise_own_weights()

    def _raise_own_weights(self) -> None:
        """At each walk of the cgroups, since systemd writes the old weight back when it reloads."""
        for uid in (self._own_pod_uid, self.operator_pod_uid):
            if self._weight_millicores and uid and uid in self._pods:
                raise_cpu_weight(self.tree, self._reader.layout, self._pods[uid].cgroups, self._weight_millicores)
