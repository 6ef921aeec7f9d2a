"""Builds the NodeUsage status."""

import warnings
from contextlib import suppress

import psutil

from podthaw.api.record import format_time
from podthaw.api.usage import Cpu, NodeStatus, Tasks, Unavailable
from podthaw.kernel import parse
from podthaw.kernel.cgroups import CgroupReader
from podthaw.rules.samples import CgroupSample
from podthaw.rules.usage import rates
from podthaw.rules.usage.processes import count_tasks, is_sandboxed
from podthaw.rules.usage.status import pressure
from podthaw_sidecar.sampling.sampler import Sampler, clock
from podthaw_sidecar.sampling.view import PodView

# What is absent from every pod, and the usual reason.
_REASONS = {
    "cpu": ("cpu_ns", "no pod has a readable CPU counter"),
    "throttling": ("periods", "the cpu controller is not enabled for pods, or has no bandwidth control"),
    "memory": ("working_set_bytes", "the memory controller is not enabled for pods"),
    "swap": ("swap_bytes", "the kernel does not account swap"),
    "oomKills": ("oom_kills", "the kernel does not count OOM kills by cgroup"),
    "io": ("read_bytes", "the io (blkio) controller is not enabled for pods"),
    "pressure": ("cpu_stall_us", "pressure by pod needs cgroup v2 and a kernel with PSI enabled"),
    "freezer": ("frozen", "the freezer is not available"),
}
_GARBLED = (OSError, ValueError, LookupError, TypeError, psutil.Error)


class NodeReader:
    """psutil serves here because these figures are read only once a window."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._previous: list[tuple[float, CgroupSample]] = []
        psutil.PROCFS_PATH = f"{sampler.tree.prefix}proc"

    def _own_cgroup(self) -> CgroupSample | None:
        """Where the node is itself a container, as in kind, /proc shows its host. The kubelet reads the cgroup too."""
        tree, layout = self._sampler.tree, self._sampler.view.layout
        dirs = {controller: mount for mount, controllers in layout.hierarchies.items() for controller in controllers}
        reader = CgroupReader(tree, layout)
        # The machine's own root has no memory.current on v2, and only it has a release_agent on v1.
        if reader.memory_bytes(dirs) is None or tree.read(f"{dirs['memory']}/release_agent") is not None:
            return None
        return reader.sample(dirs, with_pressure=True)

    def _counters(self) -> CgroupSample:
        tree = self._sampler.tree
        if (own := self._own_cgroup()) is not None:
            return own
        cpu, memory, io = (parse.stall_us(tree.read(f"proc/pressure/{name}")) for name in ("cpu", "memory", "io"))
        sample = CgroupSample(cpu_stall_us=cpu, memory_stall_us=memory, io_stall_us=io)
        with suppress(*_GARBLED):
            times = psutil.cpu_times()
            sample.cpu_ns = round(1e9 * (times.user + times.nice + times.system + times.irq + times.softirq))
        return sample

    def status(self, boot_time: float) -> NodeStatus:
        tree, view, now = self._sampler.tree, self._sampler.view, clock()
        series = self._previous = [*self._previous[-1:], (now, self._counters())]
        cpus = parse.cpu_count(tree.read("proc/stat", whole=True))
        used = rates.millicores(rates.last_run(((at, sample.cpu_ns) for at, sample in series), rates.ceiling_ns(cpus)))
        status = NodeStatus(
            sampled_at=format_time(boot_time + now),
            window_seconds=round(now - series[0][0]) or None,
            cgroup_version=view.layout.version,
            kernel=parse.text(tree.read("proc/sys/kernel/osrelease") or b"").strip()[:100] or None,
            cpus=cpus,
            cpu=None if used is None else Cpu(used),
            pressure=pressure(series),
        )
        # psutil warns and reports 0 for a line that is missing.
        if parse.text(tree.read("proc/meminfo") or b"").count("MemAvailable:"):
            with suppress(*_GARBLED), warnings.catch_warnings(action="ignore"):
                memory = psutil.virtual_memory()
                status.memory_total_bytes, status.memory_available_bytes = memory.total, memory.available
        if (own := series[-1][1]).usage_bytes is not None:
            total, working_set = status.memory_total_bytes, own.working_set_bytes
            status.memory_available_bytes = (
                None if total is None or working_set is None else max(0, total - working_set)
            )
        self._add_pods(status, list(view.pods.values()))
        return status

    def _add_pods(self, status: NodeStatus, pods: list[PodView]) -> None:
        status.pods = len(pods)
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
