"""Reads the node's own figures, and builds the NodeUsage status from them.

These reads are slow and can hang, so `SlowCollector` runs them on a thread beside the sampling loop.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from podthaw.api.record import format_time
from podthaw.api.usage import NodeStatus, Tasks, Unavailable
from podthaw.node import parse
from podthaw.node.totals import LargestProcesses, read_node
from podthaw.usage import rates
from podthaw.usage.node import PodOf, busy_services, node_load_of, node_status
from podthaw.usage.processes import count_tasks, is_sandboxed
from podthaw.usage.samples import NodeSample
from podthaw_sidecar.sampler.loop import Sampler, clock
from podthaw_sidecar.sampler.view import PodView

T = TypeVar("T")
log = logging.getLogger(__name__)

# For each value that every pod may lack: its field in a sample, and the usual reason.
_REASONS = {
    "cpu": ("cpu_ns", "no pod has a readable CPU counter"),
    "throttling": ("periods", "the cpu controller is not enabled for pods, or has no bandwidth control"),
    "memory": ("working_set_bytes", "the memory controller is not enabled for pods"),
    "swap": ("swap_bytes", "the kernel does not account swap"),
    "oomKills": ("oom_kills", "the kernel does not count OOM kills by cgroup"),
    "io": (
        "read_bytes",
        "the io (blkio) controller is not enabled for pods, or on cgroup v1 counts only under an I/O limit",
    ),
    "pressure": ("cpu_stall_us", "pressure by pod needs cgroup v2 and a kernel with PSI enabled"),
    "freezer": ("frozen", "the freezer is not available"),
}


class SlowCollector(Generic[T]):
    """Repeats a read on a thread of its own, and holds the latest result."""

    def __init__(self, name: str, read: Callable[[], T], seconds_after: Callable[[T | None], float]) -> None:
        """`seconds_after` is given the latest result, and says how long to wait for the next."""
        self._name = name
        self._read = read
        self._seconds_after = seconds_after
        self.latest: T | None = None  # replaced whole, and never changed
        self._read_at = time.monotonic()

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self._read_at

    def start(self) -> None:
        threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self.latest = self._read()
                self._read_at = time.monotonic()
            except Exception:
                log.exception("Reading %s failed", self._name)
            time.sleep(self._seconds_after(self.latest))


class NodeReader:
    """Each read also updates the sampler's `surroundings`, which the pods' conditions use."""

    def __init__(self, sampler: Sampler, pod_of: PodOf = lambda uid: None) -> None:
        self._sampler = sampler
        self._pod_of = pod_of
        self._samples: list[NodeSample] = []
        self._largest = LargestProcesses()

    def collector(self, boot_time: Callable[[], float]) -> SlowCollector[NodeStatus]:
        def seconds_after(status: NodeStatus | None) -> float:
            """The first reading has no rates, so the second follows at once."""
            return self._sampler.intervals.window_seconds if status and status.window_seconds else 1

        return SlowCollector("the node's figures", lambda: self.status(boot_time()), seconds_after)

    def status(self, boot_time: float) -> NodeStatus:
        tree = self._sampler.tree
        view = self._sampler.view
        earlier = self._samples[-1:]
        latest = read_node(tree, view.layout, clock(), lambda sample: busy_services([*earlier, sample]))
        self._samples = [*earlier, latest]
        histories = {uid: history for uid in view.pods if (history := view.history(uid))}
        largest = self._largest.read(tree, view.layout, latest)
        self._sampler.surroundings = around = node_load_of(self._samples, histories, largest)
        status = node_status(self._samples, around, self._pod_of)
        status.sampled_at = format_time(boot_time + latest.at)
        status.cgroup_version = view.layout.version
        status.kernel = parse.text(tree.read("proc/sys/kernel/osrelease") or b"").strip()[:100] or None
        status.boot_id = parse.text(tree.read("proc/sys/kernel/random/boot_id") or b"").strip()[:36] or None
        self._add_pods(status, list(view.pods.values()))
        if self._sampler.kills.problem:
            status.unavailable.append(Unavailable("oomVictims", self._sampler.kills.problem))
        if problem := self._sampler.signals_problem():
            status.unavailable.append(Unavailable("signals", problem))
        if self._sampler.gpu_problem:
            status.unavailable.append(Unavailable("gpus", self._sampler.gpu_problem))
        return status

    def _add_pods(self, status: NodeStatus, pods: list[PodView]) -> None:
        if not pods:
            status.unavailable.append(Unavailable("pods", "no pod cgroup was found under /sys/fs/cgroup"))
            return
        status.cgroup_driver = "systemd" if pods[0].roots[0].path.endswith(".slice") else "cgroupfs"
        for value, (field, reason) in _REASONS.items():
            if all(getattr(pod.history.samples[-1].pod, field) is None for pod in pods):
                status.unavailable.append(Unavailable(value, reason))
        tables = [pod.history.tables[-1] for pod in pods if pod.history.tables]
        counts = [tasks for tasks in map(count_tasks, tables) if tasks]
        if len(counts) == len(pods):
            columns = ("threads", "uninterruptible", "stopped", "zombie")
            totals = (rates.total(getattr(tasks, name) for tasks in counts) for name in columns)
            status.tasks = Tasks(sum(tasks.processes for tasks in counts), *totals)
        if partial := len(pods) - sum(table.complete for table in tables):
            reason = f"{partial} of the pods have processes that are hidden, hung, or too many to read at once"
            status.unavailable.append(Unavailable("processes", reason))
        if any(map(is_sandboxed, tables)):
            reason = "a sandboxed runtime such as gVisor or Kata shows the node only its own processes"
            status.unavailable.append(Unavailable("sandboxedProcesses", reason))
