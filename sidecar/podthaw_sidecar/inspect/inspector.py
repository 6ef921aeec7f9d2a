"""Carries out this node's PodInspections, one at a time.

`Inspector` queues the requests by namespace, checks that each is allowed, and writes its status. `Inspection` does the
work: it reads the pod's cgroups and processes a few times a second while perf records, then names the samples, reads what
the sleeping threads wait for, and gives a verdict. Where perf cannot run, it answers from /proc alone, with a note.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from podthaw.api.config import InspectionSettings
from podthaw.api.inspection import (
    ARGUMENTS_ANNOTATION,
    JVMS_ANNOTATION,
    InspectionPhase,
    InspectionStatus,
    PodInspection,
    Profile,
    Wait,
    why_inspections_are_off,
)
from podthaw.api.kinds import INSPECTION, NAMESPACES
from podthaw.api.record import Json, from_json, to_json
from podthaw.api.usage import Process, UsageStatus
from podthaw.kube.client import ApiError
from podthaw.kube.pods import Pod
from podthaw.kube.watch import WatchCache
from podthaw.node import parse
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupSubtree, list_pod, pod_in_path
from podthaw.node.pool import DeadlinePool
from podthaw.node.processes import ProcessReader
from podthaw.node.tree import DeadlineTree
from podthaw.node.waits import wait_of
from podthaw.text import printable
from podthaw.usage.recent import PodHistory
from podthaw.usage.samples import ProcessTable
from podthaw.usage.status import capped, pod_usage
from podthaw_sidecar.context import SidecarContext
from podthaw_sidecar.inspect.arguments import mask_arguments
from podthaw_sidecar.inspect.perf import PerfRecording, summarise_samples
from podthaw_sidecar.inspect.summary import activity_verdict
from podthaw_sidecar.inspect.symbols import FrameNamer
from podthaw_sidecar.inspect.tools import ToolFailed
from podthaw_sidecar.inspect.waits import WaitWatch
from podthaw_sidecar.pods import LocalPods
from podthaw_sidecar.sampler.loop import clock

log = logging.getLogger(__name__)
_MAX_WAITING = 4  # for each namespace, so that one team cannot keep the others waiting
_MAX_READS = 5000  # of files in /proc, for one process table
_MAX_PROCESSES = 300
_MAX_THREADS = 1500
_PROFILED_THREADS = 32  # each costs a descriptor for every counted system call
_MAX_COMMAND_LINES = 100
_BUSY_MILLICORES = 10
_PAUSE_SECONDS = 0.4
_MAX_TASKS_FOR_ALL_TABLES = 500  # of a larger pod only the first and the last tables are kept

_pool = DeadlinePool(8)


class OptIns(NamedTuple):
    """What the settings or the namespace's annotations allow."""

    arguments: bool = False
    jvms: bool = False


class Inspection:
    def __init__(
        self,
        reader: CgroupReader,
        pod: Pod,
        roots: list[CgroupSubtree],
        boot_time: float,
        opt_ins: OptIns = OptIns(),  # noqa: B008
        describe_outsider: Callable[[int], str | None] = lambda pid: None,
    ) -> None:
        """`describe_outsider` describes a process outside the pod."""
        self._reader = reader
        self._pod = pod
        self._roots = roots
        self._boot_time = boot_time
        self._opt_ins = opt_ins
        self._describe_outsider = describe_outsider
        self._processes = ProcessReader(reader, clock, _MAX_READS, every_thread=True)
        self._history = PodHistory(parse.cpu_count(reader.tree.read("proc/stat", whole=True)))
        self._tables_read = 0
        self._waits: dict[int, Counter[str]] = {}  # by thread, how often it was blocked in each kernel function
        self._notes: list[str] = []

    def run(self, seconds: int) -> InspectionStatus:
        self._sample()
        self._sample_for(1)
        processes = self._usage().processes
        watch = WaitWatch(self._reader.tree, processes)
        try:
            profile = self._profile(processes, seconds)
        except ToolFailed as error:
            points = self._history.samples
            self._sample_for(seconds - (points[-1].at - points[0].at))
            profile = Profile("proc")
            self._notes = [f"Read from /proc alone, with no functions or system calls: {error}."]
        usage = self._usage()
        profile.thread_waits = watch.waits(usage.processes, self._describe_outsider, self._notes)
        lasting = Counter(
            (seen.most_common(1)[0][0], watch.blockers.get(tid))
            for tid, seen in self._waits.items()
            if 2 * seen.total() >= self._tables_read
        )
        profile.waits = [Wait(function, threads, blocker) for (function, blocker), threads in lasting.most_common(5)]
        activity, verdict = activity_verdict(usage, profile)
        usage = capped(usage, _MAX_PROCESSES, _MAX_THREADS, containers=64)
        self._add_arguments(usage.processes)
        profile.note = printable(" ".join(dict.fromkeys(self._notes))) or None
        return InspectionStatus(InspectionPhase.SUCCEEDED, activity, verdict, usage, profile)

    def _profile(self, processes: list[Process], seconds: int) -> Profile:
        if not (threads := self._busiest_threads(processes)):
            raise ToolFailed("no thread of the pod could be read")
        by_use = sorted(processes, key=lambda process: -(process.millicores or 0))
        busy = {p.pid: p.command for p in by_use[:_PROFILED_THREADS] if (p.millicores or 0) >= _BUSY_MILLICORES}
        namer = FrameNamer(self._reader.tree, busy, self._opt_ins.jvms, self._notes)
        with ExitStack() as cleanup:
            recording = PerfRecording(threads, seconds, cleanup)
            namer.start(seconds, cleanup)
            self._sample_while(recording.running)
            syscalls = recording.finish(self._notes)
            namer.finish()
            profile = summarise_samples(namer.add_names(recording.samples(self._notes)), busy | threads)
        profile.syscalls = syscalls
        return profile

    def _add_arguments(self, processes: list[Process]) -> None:
        if self._opt_ins.arguments:
            tree = DeadlineTree(self._reader.tree)
            for process in processes[:_MAX_COMMAND_LINES]:
                process.arguments = mask_arguments(tree.read(f"proc/{process.pid}/cmdline") or b"")
        elif len({process.command for process in processes}) < len(processes):
            self._notes.append(
                f"To tell processes of one name apart by their arguments, annotate the namespace with {ARGUMENTS_ANNOTATION}=true."
            )

    def _usage(self) -> UsageStatus:
        return pod_usage(self._history, self._pod, self._boot_time)

    def _busiest_threads(self, processes: list[Process]) -> dict[int, str]:
        """Their names by TID. Only threads that were seen twice count, since perf fails on a thread that is gone."""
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

    def _sample_for(self, seconds: float) -> None:
        end = clock() + seconds
        self._sample_while(lambda: clock() < end)

    def _sample_while(self, keep_going: Callable[[], bool]) -> None:
        cost = 0.0
        while keep_going():
            time.sleep(min(2, max(_PAUSE_SECONDS, 10 * cost)))  # aims at a tenth of a core
            began = clock()
            self._sample()
            cost = clock() - began

    def _sample(self) -> None:
        cgroups = list_pod(self._reader.tree, self._reader.layout, self._pod.cgroup_uid, self._roots)
        self._history.add_sample_and_cpu(self._reader.sample_pod(cgroups, clock()))
        reader = self._processes = self._processes.for_next_read()
        table = _pool.run({reader: partial(reader.read, cgroups)}, 3).get(reader)
        if table is None:
            return
        self._history.add_table(table)
        tasks = len(table.processes) + sum(p.stat.threads for p in table.processes.values())
        if len(self._history.tables) > 3 and tasks > _MAX_TASKS_FOR_ALL_TABLES:
            self._history.tables = [*self._history.tables[:2], table]
        self._tables_read += 1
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


class Inspector:
    def __init__(self, context: SidecarContext, pods: LocalPods, wake: Callable[[], None]) -> None:
        self._context = context
        self._pods = pods
        self._done: set[str] = set()
        self.cache = WatchCache(
            context.client, INSPECTION, self._pending, lambda *_: wake(), labelSelector=context.selector
        )

    def _pending(self, document: Json) -> PodInspection | None:
        request = from_json(document, PodInspection)
        return None if request.finished or request.spec.node_name != self._context.node else request

    def step(self) -> None:
        pending = sorted(self.cache.values(), key=lambda request: request.metadata.creation_timestamp or "")
        self._done &= {request.metadata.uid for request in pending}
        if not self._pods.cache.listed:
            return
        queues: dict[str | None, list[PodInspection]] = {}
        for request in pending:
            if request.metadata.uid not in self._done:
                queues.setdefault(request.metadata.namespace, []).append(request)
        for queue in queues.values():
            for request in queue[_MAX_WAITING:]:
                self._fail(
                    request, f"{_MAX_WAITING} inspections of this namespace already wait on this node; try again later"
                )
            self._inspect(queue[0])

    def _inspect(self, request: PodInspection) -> None:
        if not self._context.configured:
            self._fail(request, "the sidecar has no settings yet: try again, or run podthaw status")
            return
        config = self._context.read_config()
        if reason := why_inspections_are_off(config):
            self._fail(request, reason)
            return
        sampler = self._context.sampler
        # The namespace is the inspection's own, which is all that keeps a team to its own pods.
        wanted = request.metadata.namespace, request.spec.pod_name
        pod = next(
            (p for p in self._pods.by_cgroup.values() if (p.metadata.namespace, p.metadata.name) == wanted), None
        )
        view = sampler.view
        sampled = view.pods.get(pod.cgroup_uid) if pod else None
        if pod is None or sampled is None:
            self._fail(request, f"the pod {request.spec.pod_name} is not running on the node {self._context.node}")
        elif self._report(request, InspectionStatus(InspectionPhase.RUNNING)):
            inspection = Inspection(
                CgroupReader(sampler.tree, view.layout),
                pod,
                list(sampled.roots),
                self._context.boot_time,
                self._opt_ins(pod, config.inspection),
                partial(self._describe_outsider, pod),
            )
            self._report(request, inspection.run(request.spec.seconds))

    def _opt_ins(self, pod: Pod, settings: InspectionSettings) -> OptIns:
        namespace = self._context.client.get(NAMESPACES, pod.metadata.namespace or "")
        annotations = namespace["metadata"].get("annotations", {}) if namespace else {}
        return OptIns(
            settings.arguments or annotations.get(ARGUMENTS_ANNOTATION) == "true",
            settings.jvms or annotations.get(JVMS_ANNOTATION) == "true",
        )

    def _describe_outsider(self, asker: Pod, pid: int) -> str | None:
        """A tenant is shown no name from another namespace."""
        tree = DeadlineTree(self._context.sampler.tree)
        stat = parse.stat(tree.read(f"proc/{pid}/stat"), tree.page_size)
        cgroups = tree.read(f"proc/{pid}/cgroup")
        if stat is None or cgroups is None:
            return None
        paths = [line.split(":", 2)[-1] for line in parse.text(cgroups).splitlines()]
        if (uid := next(filter(None, map(pod_in_path, paths)), None)) is None:
            may_be_a_pod = any(".." in path for path in paths)  # seen from another cgroup namespace
            return "a process outside the pod" if may_be_a_pod else f"{stat.command} (PID {pid}) on the node"
        pod = self._context.pod_of(uid)
        if pod is None or pod.metadata.namespace != asker.metadata.namespace:
            return "a pod in another namespace"
        return f"{stat.command} (PID {pid}) in the pod {pod.metadata.name}"

    def _fail(self, request: PodInspection, reason: str) -> None:
        self._report(request, InspectionStatus(InspectionPhase.FAILED, verdict=reason))

    def _report(self, request: PodInspection, status: InspectionStatus) -> bool:
        written = True
        try:
            self._context.write_status(INSPECTION, to_json(request.metadata), to_json(status))
        except ApiError as error:
            if not error.about_one_object:
                raise
            log.info("Cannot write to the PodInspection %s: %s", request.metadata.name, error)
            written = False
        if not written or status.phase != InspectionPhase.RUNNING:
            self._done.add(request.metadata.uid)
        return written
