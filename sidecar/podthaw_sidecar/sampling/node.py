"""Builds the NodeUsage status."""

from collections.abc import Callable

from podthaw.api.record import format_time
from podthaw.api.usage import NodeStatus, Tasks, Unavailable
from podthaw.kernel import parse
from podthaw.kernel.whole_node import read_node
from podthaw.rules.samples import NodeSample
from podthaw.rules.usage import rates
from podthaw.rules.usage.node import PodOf, busy_services, node_status, surroundings
from podthaw.rules.usage.processes import count_tasks, is_sandboxed
from podthaw_sidecar.sampling.sampler import Sampler, clock
from podthaw_sidecar.sampling.slow_collector import SlowCollector
from podthaw_sidecar.sampling.view import PodView

# What is absent from every pod, and the usual reason.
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


class NodeReader:
    """It also tells the sampler of the surroundings, by which pods are judged."""

    def __init__(self, sampler: Sampler, pod_of: PodOf = lambda uid: None) -> None:
        self._sampler, self._pod_of = sampler, pod_of
        self._samples: list[NodeSample] = []

    def collector(self, boot_time: Callable[[], float]) -> SlowCollector[NodeStatus]:
        def seconds_after(status: NodeStatus | None) -> float:
            """The first reading has no rates, so the second follows at once."""
            return self._sampler.intervals.window_seconds if status and status.window_seconds else 1

        return SlowCollector("the node's figures", lambda: self.status(boot_time()), seconds_after)

    def status(self, boot_time: float) -> NodeStatus:
        tree, view, earlier = self._sampler.tree, self._sampler.view, self._samples[-1:]
        latest = read_node(tree, view.layout, clock(), lambda sample: busy_services([*earlier, sample]))
        self._samples = [*earlier, latest]
        histories = {uid: history for uid in view.pods if (history := view.history(uid))}
        self._sampler.surroundings = around = surroundings(self._samples, histories)
        status = node_status(self._samples, around, self._pod_of)
        status.sampled_at, status.cgroup_version = format_time(boot_time + latest.at), view.layout.version
        status.kernel = parse.text(tree.read("proc/sys/kernel/osrelease") or b"").strip()[:100] or None
        self._add_pods(status, list(view.pods.values()))
        if self._sampler.kills.problem:
            status.unavailable.append(Unavailable("oomVictims", self._sampler.kills.problem))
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
