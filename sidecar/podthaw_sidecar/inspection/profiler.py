"""Watches one pod closely for a few seconds."""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from podthaw.api.inspection import ARGUMENTS_ANNOTATION, InspectionPhase, InspectionStatus, Profile, Wait
from podthaw.api.pods import Pod
from podthaw.api.usage import Process, UsageStatus
from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.discovery import Root, list_pod
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.processes import ProcessReader
from podthaw.rules.arguments import masked
from podthaw.rules.samples import ProcessTable
from podthaw.rules.text import printable
from podthaw.rules.usage.history import PodHistory
from podthaw.rules.usage.status import capped, pod_usage
from podthaw.rules.usage.verdict import judge
from podthaw.rules.waits import wait_of
from podthaw_sidecar.inspection import perf
from podthaw_sidecar.inspection.naming import FrameNamer
from podthaw_sidecar.inspection.samples import summarise
from podthaw_sidecar.inspection.tools import ToolFailed
from podthaw_sidecar.inspection.waiting import WaitWatch
from podthaw_sidecar.sampling.sampler import clock

_READS = 5000
_MOST_PROCESSES, _MOST_THREADS = 300, 1500
_PROFILED_THREADS = 32  # each costs a descriptor for every counted system call
_MOST_COMMAND_LINES = 100
_BUSY_MILLICORES = 10
_PAUSE_SECONDS = 0.4
_TASKS_KEPT_THROUGHOUT = 500  # of a larger pod only the first and the last tables are kept
_pool = DeadlinePool(8)


class Permits(NamedTuple):
    arguments: bool = False
    jvms: bool = False


class Inspection:
    def __init__(
        self,
        reader: CgroupReader,
        pod: Pod,
        roots: list[Root],
        boot_time: float,
        permits: Permits = Permits(),  # noqa: B008
        stranger: Callable[[int], str | None] = lambda pid: None,
    ) -> None:
        """`stranger` has the words for a process outside the pod."""
        self._reader, self._pod, self._roots, self._boot_time = reader, pod, roots, boot_time
        self._permits, self._stranger = permits, stranger
        self._processes = ProcessReader(reader, clock, _READS, every_thread=True)
        self._history = PodHistory(parse.cpu_count(reader.tree.read("proc/stat", whole=True)))
        self._looks = 0
        self._waits: dict[int, Counter[str]] = {}
        self._notes: list[str] = []

    def run(self, seconds: int) -> InspectionStatus:
        self._look()
        self._look_for(1)
        processes = self._usage().processes
        watch = WaitWatch(self._reader.tree, processes)
        try:
            profile = self._profile(processes, seconds)
        except ToolFailed as error:
            points = self._history.samples
            self._look_for(seconds - (points[-1].at - points[0].at))
            profile, self._notes = (
                Profile("proc"),
                [f"Read from /proc alone, with no functions or system calls: {error}."],
            )
        usage = self._usage()
        profile.thread_waits = watch.waits(usage.processes, self._stranger, self._notes)
        lasting = Counter(
            (seen.most_common(1)[0][0], watch.blockers.get(tid))
            for tid, seen in self._waits.items()
            if 2 * seen.total() >= self._looks
        )
        profile.waits = [Wait(function, threads, blocker) for (function, blocker), threads in lasting.most_common(5)]
        activity, verdict = judge(usage, profile)
        usage = capped(usage, _MOST_PROCESSES, _MOST_THREADS, containers=64)
        self._add_arguments(usage.processes)
        profile.note = printable(" ".join(dict.fromkeys(self._notes))) or None
        return InspectionStatus(InspectionPhase.SUCCEEDED, activity, verdict, usage, profile)

    def _profile(self, processes: list[Process], seconds: int) -> Profile:
        if not (threads := self._busiest_threads(processes)):
            raise ToolFailed("no thread of the pod could be read")
        by_use = sorted(processes, key=lambda process: -(process.millicores or 0))
        busy = {p.pid: p.command for p in by_use[:_PROFILED_THREADS] if (p.millicores or 0) >= _BUSY_MILLICORES}
        namer = FrameNamer(self._reader.tree, busy, self._permits.jvms, self._notes)
        with ExitStack() as cleanup:
            recording = perf.Recording(threads, seconds, cleanup)
            namer.start(seconds, cleanup)
            self._look_while(recording.running)
            syscalls = recording.finish(self._notes)
            namer.finish()
            profile = summarise(namer.named(recording.samples(self._notes)), busy | threads)
        profile.syscalls = syscalls
        return profile

    def _add_arguments(self, processes: list[Process]) -> None:
        if self._permits.arguments:
            tree = DeadlineTree(self._reader.tree)
            for process in processes[:_MOST_COMMAND_LINES]:
                process.arguments = masked(tree.read(f"proc/{process.pid}/cmdline") or b"")
        elif len({process.command for process in processes}) < len(processes):
            self._notes.append(
                f"To tell processes of one name apart by their arguments, annotate the namespace with {ARGUMENTS_ANNOTATION}=true."
            )

    def _usage(self) -> UsageStatus:
        return pod_usage(self._history, self._pod, self._boot_time)

    def _busiest_threads(self, processes: list[Process]) -> dict[int, str]:
        """Of those seen twice, since perf fails on a thread that is gone."""
        first = self._history.tables[0].processes if self._history.tables else {}
        weights = [
            (
                (thread.millicores or 0) + (process.short_lived_millicores or 0),
                thread.state == "D",
                thread.tid,
                thread.name,
            )
            for process in processes
            for thread in process.thread_list
            if process.pid in first and thread.tid in (first[process.pid].threads or ()) and thread.state != "Z"
        ]
        return {tid: name for _, _, tid, name in sorted(weights, reverse=True)[:_PROFILED_THREADS]}

    def _look_for(self, seconds: float) -> None:
        end = clock() + seconds
        self._look_while(lambda: clock() < end)

    def _look_while(self, going: Callable[[], bool]) -> None:
        cost = 0.0
        while going():
            time.sleep(min(2, max(_PAUSE_SECONDS, 10 * cost)))  # at most a tenth of a core, where it can be helped
            began = clock()
            self._look()
            cost = clock() - began

    def _look(self) -> None:
        cgroups = list_pod(self._reader.tree, self._reader.layout, self._pod.cgroup_uid, self._roots)
        self._history.add_sample_and_cpu(self._reader.sample_pod(cgroups, clock()))
        reader = self._processes = self._processes.for_next_read()
        table = _pool.run({reader: partial(reader.read, cgroups)}, 3).get(reader)
        if table is None:
            return
        self._history.add_table(table)
        tasks = len(table.processes) + sum(p.stat.threads for p in table.processes.values())
        if len(self._history.tables) > 3 and tasks > _TASKS_KEPT_THROUGHOUT:
            self._history.tables = [*self._history.tables[:2], table]
        self._looks += 1
        blocked = _pool.run({cgroups.uid: partial(self._blocked_threads, table)}, 1).get(cgroups.uid, {})
        for tid, function in blocked.items():
            self._waits.setdefault(tid, Counter())[function] += 1

    def _blocked_threads(self, table: ProcessTable) -> dict[int, str]:
        blocked = [
            (pid, tid) for pid, p in table.processes.items() for tid, t in (p.threads or {}).items() if t.state == "D"
        ]
        found = {}
        for pid, tid in blocked[:64]:
            wchan, stack = (self._reader.tree.read(f"proc/{pid}/task/{tid}/{name}") for name in ("wchan", "stack"))
            frames = parse.stack(wchan) + parse.stack(stack)
            wait = wait_of(None, frames)
            if function := next((frame for frame in frames if wait is None or wait.symbols.match(frame)), None):
                found[tid] = function
        return found
