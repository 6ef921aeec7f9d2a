"""The sampling loop. Its work follows activity: one counter read tells that a pod is idle."""

import logging
import random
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
from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.discovery import Root, detect_layout, find_pods, list_pod
from podthaw.kernel.extras import Wanted
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.processes import ProcessReader
from podthaw.kernel.tree import PollingTree
from podthaw.rules.health import stalled_after_seconds
from podthaw.rules.history.model import Carry
from podthaw.rules.samples import CgroupSample, ProcessTable
from podthaw.rules.usage import gpus
from podthaw.rules.usage.burn import Burn
from podthaw.rules.usage.conditions.table import judge
from podthaw.rules.usage.gpus import GpuUse
from podthaw.rules.usage.history import IDLE_NS, HistoryView, PodHistory
from podthaw.rules.usage.node import Surroundings
from podthaw.rules.usage.processes import sandboxes
from podthaw_sidecar.sampling import pace
from podthaw_sidecar.sampling.kills import KillWatch
from podthaw_sidecar.sampling.memory import MemoryWatch
from podthaw_sidecar.sampling.view import NodeView, PodView

log = logging.getLogger(__name__)

_IDLE_TABLE_SECONDS = 300  # processes that have not run have hardly changed
_BEFORE_OOM_SECONDS = 15  # history beyond the window, since a kill is noticed late
_MOST_FAILED_READS, _MOST_UNANSWERED_TICKS = 5, 20  # in a row, after which the processes count as unknown
_LONGEST_READ_SECONDS = 10
_FULL_WALK_SECONDS = 60
_READS_PER_POD = 256  # processes, and again threads, per tick
_CGROUPS_PER_POD = 128
_PROCESS_SHARE = 0.5  # of the interval, that a tick waits for /proc
_DEPARTED_SECONDS = 60  # the runtime's word of an OOM kill can come after the cgroup is gone
_MOST_DEPARTED = 200
_SWITCH_SECONDS = 0.001  # after each of its many reads, the loop waits this long for a thread that is computing


def clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _TrackedPod:
    def __init__(
        self, tree: PollingTree, reader: CgroupReader, uid: str, roots: list[Root], history: PodHistory, inherited: bool
    ) -> None:
        self.inherited, history.watched_from_birth = inherited, not inherited
        self.cgroups = list_pod(reader.tree, reader.layout, uid, roots, _CGROUPS_PER_POD)
        self.history = history
        self.processes = ProcessReader(reader, clock, _READS_PER_POD, every_thread=False)
        self.cpu_file: str | None = None
        self.raw_cpu: bytes | None = None
        self.cpu_ns: int | None = None
        self.revision = self.detailed = 0
        self.detail_at = self.table_at = self.thorough_at = self.stirred_at = float("-inf")
        self.table_memory = CgroupSample()
        self.pace = pace.Pace()
        self.detail_cpu_ns = self.table_cpu_ns = 0
        self.table_owed = False  # a thorough read, until one has come back
        self.rests_until = 0.0  # before this, only its CPU counter and its memory can make work
        self.failed_reads = self.unanswered_ticks = 0  # of its processes
        self.links: int | None = None
        self.unsettled = 2  # detailed samples owed at once
        self.stagger = random.uniform(0.2, 1)  # of the first wait, so that pods do not all fall due together
        self.wanted = Wanted()
        self.memory = MemoryWatch(tree)
        self.view: PodView | None = None  # None once it is out of date

    def take(self, table: ProcessTable) -> None:
        self.history.add_table(table)
        self.table_at, self.table_cpu_ns, self.view = table.at, table.cpu_ns.get(None, 0), None
        self.table_memory = self.history.levels[-1].cgroups[None]
        self.failed_reads = self.unanswered_ticks = 0
        if table.extras:
            self.table_owed, self.thorough_at = False, table.at

    def renew_view(self) -> PodView:
        roots, history = tuple(self.cgroups.roots), self.history.view()
        self.view = PodView(roots, history, self.cpu_ns, self.revision, self.inherited, self.stirred_at)
        return self.view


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
        self._pods: dict[str, _TrackedPod] = {}
        self.kills = KillWatch(self.tree, clock)
        self.surroundings = Surroundings()  # replaced whole, by whoever reads the node's figures
        self._departed: dict[str, _Departed] = {}
        self._oom_reports: deque[tuple[str, set[str], bool]] = deque()
        self._unjudged: set[str] = set()
        self._tables: deque[tuple[_TrackedPod, ProcessReader, ProcessTable | None]] = deque()
        self._wanted_closely: deque[str] = deque()
        self._carried: deque[tuple[str, Carry]] = deque()
        self.reads_gpus = True
        self.gpu_problem: str | None = None
        self._gpu_reports: deque[Mapping[str, Sequence[GpuUse]]] = deque(maxlen=1)
        self._gpu_users: set[str] = set()
        self._gpus_read_at = 0.0
        self._cpus: int | None = None
        self._listings: dict[str, list[str]] = {}
        self._next_walk = 0.0
        self._rounds = pace.Rounds()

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
        self._discover(began)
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
                pod.revision, pod.view = pod.revision + 1, None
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
            pod.revision, pod.view = pod.revision + 1, None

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
            pod.revision, pod.view = pod.revision + 1, None
            if pod.history.conditions.standings:
                pod.rests_until = min(pod.rests_until, self._rounds.earliest(pod.detail_at + pace.DETAIL_BUSY))

    def _read_processes(self, due: list[_TrackedPod]) -> None:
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
                pod.revision, pod.view = pod.revision + 1, None

    def _read_table(self, pod: _TrackedPod, reader: ProcessReader, thorough: bool) -> None:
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

    def _sample_cgroups(self, now: float) -> list[_TrackedPod]:
        """Returns the pods whose processes are due."""
        self._rounds.tick(now)
        due, poll, is_round = [], self.tree.poll, self._rounds.is_on
        seconds = max(now - self.view.at, 0.001)
        for pod in self._pods.values():
            raw, was_ns = poll(pod.cpu_file) if pod.cpu_file else None, pod.cpu_ns
            has_run = raw is None or raw != pod.raw_cpu
            if has_run:
                self._note_cpu(pod, raw)
            if has_run or is_round:
                pod.memory.poll()
            has_drifted = is_round and not pod.unsettled and pod.memory.differs_from(pod.history.samples[-1].pod)
            if not (has_run or has_drifted or pod.unsettled) and now < pod.rests_until:
                continue
            if pod.pace.is_stirring(abs((pod.cpu_ns or 0) - (was_ns or 0)) / seconds):
                pod.stirred_at, pod.view = now, None
            if self._sample(pod, now, has_run, has_drifted):
                due.append(pod)
        return due

    def _sample(self, pod: _TrackedPod, now: float, has_run: bool, has_drifted: bool) -> bool:
        """Reads as much of the pod's cgroups as is due, and tells whether its processes are."""
        history, cpu_ns, rounds = pod.history, pod.cpu_ns, self._rounds
        used, unread = (0, 0) if cpu_ns is None else (abs(cpu_ns - pod.detail_cpu_ns), abs(cpu_ns - pod.table_cpu_ns))
        ran, is_suspect = unread >= IDLE_NS, bool(history.conditions.standings)  # a stalled pod uses little CPU
        table_due = bool(history.hot_threads) or (  # a hot thread is followed until it has cooled
            ran
            and (
                pod.stirred_at == now
                or is_suspect
                or unread >= pace.TABLE_NS
                or rounds.is_due(pod.table_at + pace.TABLE_SECONDS)
            )
        )
        memory_moved = not pod.unsettled and (
            (has_run and pod.memory.moved(history.levels[-1].cgroups[None]))
            or ((rounds.is_on or table_due) and pod.memory.peaked(history.levels[-1].cgroups[None]))
        )
        may_have_new_cgroups = table_due or memory_moved or (ran and rounds.is_on)
        changed = pod.unsettled or (
            may_have_new_cgroups and self.tree.link_count(pod.cgroups.roots[0].path) != pod.links
        )
        wait = (
            pace.DETAIL_BUSY if used >= pace.BUSY_NS or is_suspect else pace.DETAIL_QUIET if used else pace.DETAIL_IDLE
        )
        detail_due = pod.detail_at + wait * pod.stagger
        is_resting = not (changed or has_drifted or ran or table_due or pod.table_owed)
        pod.rests_until = rounds.earliest(detail_due) if is_resting else 0
        if changed or has_drifted or rounds.is_due(detail_due):
            if cpu_ns is not None:
                history.cpu.idle_until(now)
            self._sample_in_detail(pod, clock())
            dormant = cpu_ns == pod.table_cpu_ns and now - pod.table_at < _IDLE_TABLE_SECONDS
            is_wanted = has_drifted or not dormant or history.had_traffic
            is_recent = (
                has_drifted and ran and not is_suspect and not rounds.is_due(pod.thorough_at + pace.TABLE_SECONDS)
            )
            pod.table_owed |= bool(changed) or (is_wanted and not is_recent)
        elif memory_moved:
            self._sample_memory(pod)
        return (
            table_due
            or pod.table_owed
            or (memory_moved and pod.memory.differs_from(pod.table_memory, pace.TABLE_MEMORY_SHARE))
        )

    def _note_cpu(self, pod: _TrackedPod, raw: bytes | None) -> None:
        """Nothing is noted while a counter stands still, so the idle stretch up to the last tick is added first."""
        now = clock()
        if pod.cpu_ns is not None:
            pod.history.cpu.idle_until(self.view.at)
        pod.raw_cpu, pod.cpu_ns, pod.view = raw, self._reader.cpu_ns_in(raw), None
        if pod.cpu_ns is None:
            pod.cpu_ns = self._reader.pod_cpu_ns(pod.cgroups)
        if pod.cpu_ns is not None:
            pod.history.add_cpu(now, pod.cpu_ns)

    def _sample_memory(self, pod: _TrackedPod) -> None:
        highest = pod.history.highest_working_set
        pod.history.add_memory(self._reader.sample_memory(pod.cgroups, clock(), pod.history.levels[-1].cgroups))
        pod.revision, pod.view = pod.revision + (pod.history.highest_working_set != highest), None

    def _sample_in_detail(self, pod: _TrackedPod, now: float) -> None:
        before = pod.cgroups
        links = self.tree.link_count(before.roots[0].path)
        pod.cgroups = list_pod(self.tree, self._reader.layout, before.uid, before.roots, _CGROUPS_PER_POD)
        cpu_file = None if pod.cgroups.scattered else self._reader.cpu_file(pod.cgroups.dirs)
        if cpu_file != pod.cpu_file:
            self.tree.release(pod.cpu_file or "")
        pod.memory.follow(self._reader, pod.cgroups)
        pod.history.keep_seconds = self.intervals.window_seconds + _BEFORE_OOM_SECONDS
        last = None if pod.unsettled else pod.history.samples[-1]
        hidden = sandboxes(pod.history.tables[-1]) if pod.history.tables else set()
        pod.history.add_sample(self._reader.sample_pod(pod.cgroups, now, last, hidden))
        pod.pace.follow(pod.history.samples[-1])
        if pod.inherited and not pod.detailed:
            pod.history.kills_accounted_for = pod.history.oom_kills or 0
        pod.wanted = Wanted.after(pod.history.samples[-1].pod, self.surroundings.crowded is not False)
        self._unjudged.add(before.uid)
        if pod.detailed > 1:
            pod.stagger = 1
        pod.cpu_file, pod.links, pod.detail_at, pod.detail_cpu_ns = cpu_file, links, now, pod.cpu_ns or 0
        pod.detailed += 1
        # A new container's cgroups appear one hierarchy at a time, and a freeze needs a second look.
        again = before.containers != pod.cgroups.containers or pod.history.frozen_since == now
        pod.unsettled = max(pod.unsettled - 1, int(again))

    def _discover(self, now: float) -> None:
        changed = any(self.tree.names(path) != names for path, names in self._listings.items())
        if now < self._next_walk and not changed:
            return
        self._reader.layout = detect_layout(self.tree)
        self._reader.disks.forget()
        self._cpus = parse.cpu_count(self.tree.read("proc/stat", whole=True))
        found = find_pods(self.tree, self._reader.layout)
        first = next(iter(self._reader.layout.hierarchies))
        self._listings = {
            parent.path: self.tree.names(parent.path) for parent in found.parents if parent.mount == first
        }
        settled = found.roots.keys() == self._pods.keys() and bool(self._listings) and not changed
        self._next_walk = now + (_FULL_WALK_SECONDS if settled else 0 if self._listings else 2)
        for uid in self._pods.keys() - found.roots.keys():
            gone = self._pods.pop(uid)
            self._unjudged.discard(uid)
            self.tree.release(gone.cpu_file or "")
            gone.memory.release()
            if last_seen := self.view.history(uid):
                self._departed[uid] = _Departed(now, gone.history, last_seen)
        recent = [entry for entry in self._departed.items() if now - entry[1].at < _DEPARTED_SECONDS]
        self._departed = dict(recent[-_MOST_DEPARTED:])
        for uid, roots in found.roots.items():
            if (pod := self._pods.get(uid)) is None:
                history = PodHistory(self._cpus, self.intervals.window_seconds + _BEFORE_OOM_SECONDS)
                self._pods[uid] = _TrackedPod(self.tree, self._reader, uid, roots, history, inherited=not self.ticks)
            elif set(pod.cgroups.roots) != set(roots):
                pod.cgroups, pod.unsettled = replace(pod.cgroups, roots=roots), 1
