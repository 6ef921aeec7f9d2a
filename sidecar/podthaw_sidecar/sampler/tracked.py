"""One pod as the sampler follows it: what is read of it at each tick, and what is due beyond that.

Counters are cumulative, so a steady pod gives the same averages when it is read less often. What a pod costs therefore
follows the CPU time that it uses, and a change in its rate is looked at at once.

    each tick         its CPU counter, and if that has moved, its memory usage       `poll`
    memory moved      the memory of each container                                   `_sample_memory`
    it has run        its processes, after 1 s of CPU time or 10 s                   `Sampler._read_processes`
    10, 30 or 60 s    all of its cgroup files, if it is busy, quiet or idle          `_sample_in_detail`

`poll` runs for every pod in every second, so it is written for speed.
"""

import random
from collections.abc import Callable

from msgspec.structs import replace

from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupSubtree, PodCgroups, is_as_listed, list_pod
from podthaw.node.pod_extras import WantedExtras
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import PollingTree
from podthaw.usage.processes import sandboxes
from podthaw.usage.rates import CounterPoint, percent_of_time
from podthaw.usage.recent import IDLE_NS, PodHistory
from podthaw.usage.samples import CgroupSample, PodSample, ProcessTable
from podthaw.usage.trends import hot_threshold
from podthaw_sidecar.sampler.view import PodView

# Seconds between reads of all of a pod's cgroup files.
_BUSY_SECONDS = 10
_QUIET_SECONDS = 30
_IDLE_SECONDS = 60
_BUSY_NS = 2_000_000_000  # used since the last such read
# A pod that runs has its processes read after either of these. Each batch of the history needs a reading.
_TABLE_NS = 1_000_000_000
_TABLE_SECONDS = 10
_TABLE_MEMORY_SHARE = 0.1  # a larger change of its memory has them read too
_CONTAINERS_PER_WEIGHT = 4
_NEARLY_HOT = 0.8
_SMOOTHING = 0.25  # the weight of the latest reading in the moving average of the rate
_ROUND_SECONDS = 5
_JITTER_SECONDS = 0.5
_MOVE_SHARE = 0.01  # a larger change of its memory has each container's read
_MIN_MOVE_BYTES = 512 << 10  # the kernel charges in batches of 256 KiB for each CPU
_IDLE_TABLE_SECONDS = 300  # processes that have not run have hardly changed
_READS_PER_POD = 256  # processes, and again threads, per tick
_CGROUPS_PER_POD = 128


class Rounds:
    """Routine reads are gathered on every fifth second, since code that runs once a tick finds the CPU's caches cold."""

    __slots__ = ("_last", "is_on", "now")

    def __init__(self) -> None:
        self._last = self.now = float("-inf")
        self.is_on = False

    def tick(self, now: float) -> None:
        self.now = now
        self.is_on = now - self._last > _ROUND_SECONDS - _JITTER_SECONDS
        if self.is_on:
            self._last = now

    @staticmethod
    def earliest(deadline: float) -> float:
        return deadline - _ROUND_SECONDS + _JITTER_SECONDS

    def is_due(self, deadline: float) -> bool:
        """True in the last round before the deadline, or at any tick after it."""
        return self.now > (self.earliest(deadline) if self.is_on else deadline - _JITTER_SECONDS)


class _CpuRate:
    """A pod's usual rate, in nanoseconds of CPU time a second, and the CPU time after which it is read again."""

    __slots__ = ("_nearly_hot", "_usual", "busy_ns", "table_ns")

    def __init__(self) -> None:
        self._usual = self._nearly_hot = 0.0
        self.busy_ns, self.table_ns = _BUSY_NS, _TABLE_NS

    def follow(self, sample: PodSample) -> None:
        weight = max(1, len(sample.containers) // _CONTAINERS_PER_WEIGHT)  # each of them adds to the cost of a read
        self.busy_ns, self.table_ns = weight * _BUSY_NS, weight * _TABLE_NS
        limits = filter(None, (cgroup.limit_millicores for cgroup in (sample.pod, *sample.containers.values())))
        self._nearly_hot = _NEARLY_HOT * 1e6 * hot_threshold(min(limits, default=None))

    def is_unsteady(self, rate: float) -> bool:
        """Takes the latest rate, and tells whether it is a leap or a fall, or high enough to be a pinned thread's."""
        usual = self._usual
        self._usual += _SMOOTHING * (rate - usual)
        return rate >= self._nearly_hot or rate >= 2 * usual + IDLE_NS or 4 * rate + IDLE_NS / 2 < usual


def _has_moved(was: int | None, now: int | None) -> bool:
    if now == was or now is None or was is None:
        return False
    return abs(now - was) > max(_MIN_MOVE_BYTES, _MOVE_SHARE * was)


class _MemoryWatch:
    """Follows the memory of a pod from tick to tick, at the cost of one small read while it stays as it is."""

    __slots__ = ("_files", "_raw_peak", "_raw_usage", "_tree", "peak", "usage")

    def __init__(self, tree: PollingTree) -> None:
        self._tree = tree
        self._files: tuple[str, ...] = ()
        self._raw_usage: bytes | None = None
        self._raw_peak: bytes | None = None
        self.usage: int | None = None
        self.peak: int | None = None

    def follow(self, reader: CgroupReader, pod: PodCgroups) -> None:
        files = () if pod.scattered else reader.memory_files(pod.dirs)
        if files != self._files:
            self.release()
            self._files = files
            self._raw_usage = self._raw_peak = self.usage = self.peak = None

    def release(self) -> None:
        for path in self._files:
            self._tree.release(path)

    def poll(self) -> bool:
        """Tells whether the usage has changed at all."""
        if not self._files or (raw := self._tree.poll(self._files[0])) == self._raw_usage:
            return False
        self._raw_usage, self.usage = raw, parse.number(raw)
        return True

    def differs_from(self, sample: CgroupSample, share: float = _MOVE_SHARE) -> bool:
        """Whether the usage at the last poll differs from the sample's by more than that share."""
        was, now = sample.usage_bytes, self.usage
        return now is not None and (was is None or abs(now - was) > share * was)

    def moved(self, last: CgroupSample) -> bool:
        """Whether the usage at the last poll is far enough from `last` to be worth a read of each container."""
        return _has_moved(last.usage_bytes, self.usage)

    def peaked(self, last: CgroupSample) -> bool:
        """Whether the kernel's high-water mark has risen since `last`. It also shows a spike that is over."""
        if last.peak_usage_bytes is None or not self._files:
            return False
        if (raw := self._tree.poll(self._files[1])) != self._raw_peak:
            self._raw_peak, self.peak = raw, parse.number(raw)
        return _has_moved(last.peak_usage_bytes, self.peak)


class TrackedPod:
    # Slots keep what a tick touches close together, which counts when other work has emptied the CPU's caches.
    __slots__ = (  # noqa: RUF023
        "_cpu_file", "_raw_cpu", "cpu_ns", "_cpu_at", "_pending_cpu", "_is_calm", "_has_run", "_has_drifted", "samples_owed",
        "view", "_rests_until", "_table_cpu_ns", "_tree", "_reader", "_clock", "_memory", "_cpu_rate", "_history",
        "cgroups", "processes", "inherited", "_revision", "_detail_count", "_detail_at", "table_at", "_thorough_at",
        "_rate_changed_at", "_table_memory", "detail_cpu_ns", "table_owed", "failed_reads", "unanswered_ticks", "_links",
        "_stagger", "wanted",
    )  # fmt: skip

    def __init__(
        self,
        tree: PollingTree,
        reader: CgroupReader,
        clock: Callable[[], float],
        uid: str,
        roots: list[CgroupSubtree],
        history: PodHistory,
    ) -> None:
        self._tree = tree
        self._reader = reader
        self._clock = clock
        self._history = history
        self.inherited = not history.watched_from_birth
        self.cgroups = list_pod(tree, reader.layout, uid, roots, _CGROUPS_PER_POD)
        self.processes = ProcessReader(reader, clock, _READS_PER_POD, every_thread=False)
        self._cpu_file: str | None = None
        self._raw_cpu: bytes | None = None
        self.cpu_ns: int | None = None
        self._pending_cpu: tuple[CounterPoint, ...] = ()  # readings of the CPU counter that are not yet in the history
        self._is_calm = False  # nothing needs a look between rounds while its rate stays steady
        self._has_run = False  # since the last tick
        self._has_drifted = False  # its memory is no longer that of its last sample
        self._revision = self._detail_count = 0
        self._cpu_at = self._detail_at = self.table_at = self._thorough_at = self._rate_changed_at = float("-inf")
        self._table_memory = CgroupSample()
        self._cpu_rate = _CpuRate()
        self.detail_cpu_ns = self._table_cpu_ns = 0
        self.table_owed = False  # a thorough read, until one has come back
        self._rests_until = 0.0  # before this, only its CPU counter and its memory can make work
        self.failed_reads = self.unanswered_ticks = 0  # of its processes
        self._links: int | None = None  # of its folder, which shows a new container
        self.samples_owed = 2  # detailed samples owed at once
        self._stagger = random.uniform(0.2, 1)  # of the first wait, so that pods do not all fall due together
        self.wanted = WantedExtras()
        self._memory = _MemoryWatch(tree)
        self.view: PodView | None = None  # None once it is out of date

    @property
    def history(self) -> PodHistory:
        """A steady pod's CPU readings are added several at a time, which costs much less than one at each tick."""
        if self._pending_cpu:
            self._history.add_cpu_readings(self._pending_cpu)
            self._pending_cpu = ()
            self.view = None
        return self._history

    @property
    def counter_is_unreadable(self) -> bool:
        """True if the last read of the CPU counter failed, usually because the cgroup is gone."""
        return self._raw_cpu is None

    def mark_changed(self) -> None:
        """Call this after a change of its history other than of CPU time and processes."""
        self._revision += 1
        self.view = None
        if self._history.conditions.tracked or self._history.sockets.is_following:
            self._rests_until = min(self._rests_until, Rounds.earliest(self._detail_at + _BUSY_SECONDS))

    def add_table(self, table: ProcessTable) -> None:
        history = self.history
        history.add_table(table)
        self.view = None
        self.table_at = table.at
        self._table_cpu_ns = table.cpu_ns.get(None, 0)
        self._table_memory = history.levels[-1].cgroups[None]
        self.failed_reads = self.unanswered_ticks = 0
        if table.extras:
            self.table_owed = False
            self._thorough_at = table.at

    def renew_view(self) -> PodView:
        history = self.history
        roots = tuple(self.cgroups.roots)
        has_moved = bool(history.levels) and self._memory.moved(history.levels[-1].cgroups[None])
        wants_tables = history.hot_threads or self.table_owed or self.processes.is_searching
        self._is_calm = not (wants_tables or history.conditions.tracked or has_moved)
        self.view = PodView(roots, history.view(), self.cpu_ns, self._revision, self.inherited, self._rate_changed_at)
        return self.view

    def release(self) -> None:
        self._tree.release(self._cpu_file or "")
        self._memory.release()

    def poll(self, now: float, last_tick: float, is_round: bool) -> bool:
        """Reads the CPU counter, and tells whether `sample` is needed. A steady pod needs it only in a round."""
        raw = self._tree.poll(self._cpu_file) if self._cpu_file else None
        if raw is not None and raw == self._raw_cpu:
            if is_round and self._memory.poll():
                self._is_calm = False  # so that the change is looked at when it next runs
            if not (self._look_for_drift(is_round) or self.samples_owed) and now < self._rests_until:
                return False
            self._has_run = False
            self._note_rate(0, now)
            return True
        was_ns = self.cpu_ns
        cpu_ns = self._note_cpu(raw, last_tick)
        is_unsteady = self._note_rate(abs((cpu_ns or 0) - (was_ns or 0)) / max(now - last_tick, 0.001), now)
        memory_has_changed = self._memory.poll()
        if (
            self._is_calm
            and not (is_round or is_unsteady or self.samples_owed)
            and self.view
            and raw is not None
            and cpu_ns is not None
            and 0 <= cpu_ns - self._table_cpu_ns < self._cpu_rate.table_ns
            and not (memory_has_changed and self._memory.moved(self._history.levels[-1].cgroups[None]))
        ):
            self.view = replace(self.view, cpu_ns=cpu_ns, later_cpu=self._pending_cpu)
            self._rests_until = 0
            return False
        self._has_run = True
        self.view = None
        self._look_for_drift(is_round)
        return True

    def _look_for_drift(self, is_round: bool) -> bool:
        self._has_drifted = (
            is_round and not self.samples_owed and self._memory.differs_from(self._history.samples[-1].pod)
        )
        return self._has_drifted

    def _note_rate(self, rate: float, now: float) -> bool:
        if is_unsteady := self._cpu_rate.is_unsteady(rate):
            self._rate_changed_at = now
            self.view = None
        return is_unsteady

    def _note_cpu(self, raw: bytes | None, last_tick: float) -> int | None:
        """Nothing is noted while a counter stands still, so the idle stretch up to the last tick is added first."""
        at = self._clock()
        if self.cpu_ns is not None and self._cpu_at < last_tick:
            self._pending_cpu += ((last_tick, self.cpu_ns),)
        if (cpu_ns := self._reader.cpu_ns_in(raw)) is None:
            cpu_ns = self._reader.pod_cpu_ns(self.cgroups)
        if cpu_ns is not None:
            self._pending_cpu += ((at, cpu_ns),)
        self._raw_cpu, self.cpu_ns, self._cpu_at = raw, cpu_ns, at
        return cpu_ns

    def sample(self, rounds: Rounds, node_is_crowded: bool) -> tuple[bool, bool]:
        """Reads as much of its cgroups as is due. Returns whether it read them all, and whether its processes are due."""
        history = self.history
        cpu_ns = self.cpu_ns
        now = rounds.now
        has_drifted = self._has_drifted
        ns_since_sample = ns_since_table = 0
        if cpu_ns is not None:
            ns_since_sample = abs(cpu_ns - self.detail_cpu_ns)
            ns_since_table = abs(cpu_ns - self._table_cpu_ns)
        ran = ns_since_table >= IDLE_NS
        has_condition = bool(history.conditions.tracked)  # it counts as busy, since a stalled pod uses little CPU
        table_due = bool(history.hot_threads) or (  # a hot thread is followed until it has cooled
            ran
            and (
                self._rate_changed_at == now
                or has_condition
                or self.processes.is_searching
                or ns_since_table >= self._cpu_rate.table_ns
                or rounds.is_due(self.table_at + _TABLE_SECONDS)
            )
        )
        memory_moved = not self.samples_owed and (
            (self._has_run and self._memory.moved(history.levels[-1].cgroups[None]))
            or ((rounds.is_on or table_due) and self._memory.peaked(history.levels[-1].cgroups[None]))
        )
        may_have_new_cgroups = table_due or memory_moved or (ran and rounds.is_on)
        changed = bool(self.samples_owed) or (
            may_have_new_cgroups and self._tree.link_count(self.cgroups.roots[0].path) != self._links
        )
        if has_condition or history.sockets.is_following or ns_since_sample >= self._cpu_rate.busy_ns:
            wait = _BUSY_SECONDS
        elif ns_since_sample:
            wait = _QUIET_SECONDS
        else:
            wait = _IDLE_SECONDS
        detail_due = self._detail_at + wait * self._stagger
        is_resting = not (changed or has_drifted or ran or table_due or self.table_owed)
        self._rests_until = rounds.earliest(detail_due) if is_resting else 0
        if in_detail := changed or has_drifted or rounds.is_due(detail_due):
            if cpu_ns is not None:
                history.cpu.idle_until(now)
                self._cpu_at = max(self._cpu_at, now)
            self._sample_in_detail(self._clock(), changed, node_is_crowded)
            dormant = cpu_ns == self._table_cpu_ns and now - self.table_at < _IDLE_TABLE_SECONDS
            is_wanted = has_drifted or not dormant or history.had_traffic or history.sockets.can_change_while_idle
            is_recent = (
                has_drifted and ran and not has_condition and not rounds.is_due(self._thorough_at + _TABLE_SECONDS)
            )
            waits_unread = self.wanted.io_waits and (history.io_waits is None or history.io_waits.is_searching)
            self.table_owed |= changed or waits_unread or (is_wanted and not is_recent)
        elif memory_moved:
            self._sample_memory()
        return in_detail, (
            table_due
            or self.table_owed
            or (memory_moved and self._memory.differs_from(self._table_memory, _TABLE_MEMORY_SHARE))
        )

    def _sample_memory(self) -> None:
        history = self._history
        highest = history.highest_working_set
        history.add_memory(self._reader.sample_memory(self.cgroups, self._clock(), history.levels[-1].cgroups))
        self.view = None
        if history.highest_working_set != highest:
            self._revision += 1

    def _sample_in_detail(self, now: float, changed: bool, node_is_crowded: bool) -> None:
        before = self.cgroups
        history = self._history
        if changed or not is_as_listed(self._tree, before):
            self._list_cgroups()
        last = None if self.samples_owed else history.samples[-1]
        hidden = sandboxes(history.tables[-1]) if history.tables else set()
        sample = self._reader.sample_pod(self.cgroups, now, last, hidden)
        history.add_sample(sample)
        self._cpu_rate.follow(sample)
        if self.inherited and not self._detail_count:
            history.kills_accounted_for = history.oom_kills or 0
        io_percent = percent_of_time([(one.at, one.pod.io_stall_us) for one in history.samples[-2:]])
        self.wanted = WantedExtras.after(sample.pod, node_is_crowded, (io_percent or 0) / 100)
        if self._detail_count > 1:
            self._stagger = 1
        self._detail_at, self.detail_cpu_ns = now, self.cpu_ns or 0
        self._detail_count += 1
        # A new container's cgroups appear one hierarchy at a time, and a freeze needs a second look.
        again = before.containers != self.cgroups.containers or history.frozen_since == now
        self.samples_owed = max(self.samples_owed - 1, 1 if again else 0)

    def _list_cgroups(self) -> None:
        before = self.cgroups
        reader = self._reader
        self._links = self._tree.link_count(before.roots[0].path)
        self.cgroups = list_pod(self._tree, reader.layout, before.uid, before.roots, _CGROUPS_PER_POD)
        cpu_file = None if self.cgroups.scattered else reader.cpu_file(self.cgroups.dirs)
        if cpu_file != self._cpu_file:
            self._tree.release(self._cpu_file or "")
        self._cpu_file = cpu_file
        self._memory.follow(reader, self.cgroups)
