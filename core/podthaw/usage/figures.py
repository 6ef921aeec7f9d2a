"""Every figure of a pod, declared once: its cgroup file, its field in a status, its metrics and its column.

The cgroup reader, the status, the change test, the metrics and `top` all walk the table FIGURES, so a plain new figure
is one more entry there. Columns appear in the table's order. A test checks docs/metrics.md against the metrics.
"""

from collections.abc import Callable
from enum import Enum, auto
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from podthaw.api.usage import Container, UsageStatus
from podthaw.usage import rates
from podthaw.usage.samples import CgroupSample

if TYPE_CHECKING:  # the readers of cgroups need only the table
    from podthaw.usage.frame import CgroupFrame, PodFrame


class CgroupFile(NamedTuple):
    name: str  # its controller is the part before the first dot
    key: bytes | None = None  # for a file of `key value` lines
    is_limit: bool = False  # so that "no limit" reads as absent


class Metric(NamedTuple):
    name: str  # after podthaw_. A counter's ends in _total
    help: str
    divisor: float | None = None


class Unit(Enum):
    MILLICORES = auto()
    BYTES = auto()
    PERCENT = auto()
    COUNT = auto()


class Column(NamedTuple):
    header: str
    unit: Unit
    wide: bool = False
    share_of: str | None = None  # a field, of which the figure is shown as a percentage


def differs(old: int | None, new: int | None, minimum: int, share: float) -> bool:
    """Whether the change exceeds both the minimum and that share of the larger value."""
    if old == new:
        return False
    if old is None or new is None:
        return True
    return abs(new - old) > max(minimum, share * max(old, new))


class ChangeThreshold(NamedTuple):
    """A change is worth a write when it exceeds both the minimum and the share."""

    minimum: int
    share: float
    counts_from_zero: bool = False  # so that a first small value is no change

    def is_exceeded(self, old: int | None, new: int | None) -> bool:
        if self.counts_from_zero:
            old, new = old or 0, new or 0
        return differs(old, new, self.minimum, self.share)


class Figure(NamedTuple):
    name: str  # in a CgroupSample, and in the change test's summary
    field: str | None = None  # in a status or a container, such as memory.rss_bytes
    v1: CgroupFile | None = None  # absent where CgroupReader has code for it
    v2: CgroupFile | None = None
    adds_up: bool = False  # the containers' sum stands in where the pod's own cgroup has none
    # Gives the field, from a frame and the figure's name. Absent where `status` has code for it.
    over_window: "Callable[[CgroupFrame, str], int | None] | None" = None
    pod_metric: Metric | None = None
    container_metric: Metric | None = None
    # These give the metrics' values. The default is the latest reading.
    pod_value: "Callable[[PodFrame], float | None] | None" = None
    container_value: "Callable[[CgroupFrame], float | None] | None" = None
    columns: tuple[Column, ...] = ()
    material: ChangeThreshold | None = None  # the change that is worth a write

    def value_in(self, cgroup: "CgroupFrame") -> int | None:
        return self.over_window(cgroup, self.name) if self.over_window else None

    def pod_scraper(self) -> "Callable[[PodFrame], float | None]":
        return self.pod_value or (lambda frame: frame.history.samples[-1].pod.get(self.name))

    def container_scraper(self) -> "Callable[[CgroupFrame], float | None]":
        if self.container_value:
            return self.container_value
        if self.name in CgroupSample.__struct_fields__:
            return attrgetter(f"latest.{self.name}")  # several times faster than `get`
        return lambda cgroup: cgroup.latest.get(self.name)


def field_of(usage: UsageStatus | Container, field: str) -> int | None:
    group, _, name = field.partition(".")
    value: int | None = getattr(getattr(usage, group, None), name, None)
    return value


def _latest(cgroup: "CgroupFrame", name: str) -> int | None:
    return cgroup.latest.get(name)


def _per_second(cgroup: "CgroupFrame", name: str) -> int | None:
    return rates.scaled(cgroup.rate(name))


def _percent_of_time(cgroup: "CgroupFrame", name: str) -> int | None:
    return rates.as_percent_of_time(cgroup.rate(name))


def _under_a_quota(name: str) -> "Callable[[CgroupFrame], int | None]":
    return lambda cgroup: cgroup.latest.get(name) if cgroup.latest.limit_millicores or cgroup.latest.periods else None


def _frozen(frame: "PodFrame") -> bool | None:
    return None if frame.sample.pod.frozen is None else frame.history.frozen


def _pinned(frame: "PodFrame") -> bool | None:
    return None if frame.pod.tasks is None else frame.pinned_thread is not None


def _traffic(name: str, metric: str, help_text: str, field: str | None = None, header: str | None = None) -> Figure:
    return Figure(
        name,
        field and f"network.{field}",
        pod_metric=Metric(f"pod_network_{metric}_total", help_text),
        pod_value=lambda frame: getattr(frame.history.network, name, None),
        columns=(Column(header, Unit.BYTES, wide=True),) if header else (),
    )


def _storage(kind: str, help_text: str) -> Figure:
    """A series has no age, so it is absent once the figure is old."""
    name = f"{kind}_bytes"

    def value(frame: "PodFrame") -> int | None:
        disk = frame.history.disk
        return getattr(disk.storage, name, None) if disk and frame.at - disk.measured_at < _FRESH_SECONDS else None

    return Figure(name, f"storage.{name}", pod_metric=Metric(f"pod_storage_{name}", help_text), pod_value=value)


_FRESH_SECONDS = 300
_CPU_CHANGE = ChangeThreshold(15, 0.08)
_MEMORY_CHANGE = ChangeThreshold(4 << 20, 0.1)
_WORKING_SET = "Memory in use less inactive file cache."

FIGURES = (
    Figure(
        "cpu_ns",
        adds_up=True,
        pod_metric=Metric("pod_cpu_usage_seconds_total", "CPU time of the pod's cgroup.", 1e9),
        container_metric=Metric("container_cpu_usage_seconds_total", "CPU time of the container's cgroup.", 1e9),
        pod_value=attrgetter("cpu_ns"),
        container_value=attrgetter("cpu_ns"),
    ),
    Figure(
        "millicores",
        "cpu.millicores",
        columns=(
            Column("CPU", Unit.MILLICORES),
            Column("CPU/REQ", Unit.PERCENT, share_of="cpu.request_millicores"),
            Column("CPU/LIM", Unit.PERCENT, share_of="cpu.limit_millicores"),
        ),
        material=_CPU_CHANGE,
    ),
    Figure("highest_millicores", "cpu.highest_millicores", material=_CPU_CHANGE._replace(counts_from_zero=True)),
    Figure("limit_millicores", "cpu.limit_millicores", over_window=_latest),
    Figure("throttled_percent", "cpu.throttled_percent", columns=(Column("THROTTLED", Unit.PERCENT),)),
    Figure(
        "periods",
        v1=CgroupFile("cpu.stat", b"nr_periods"),
        v2=CgroupFile("cpu.stat", b"nr_periods"),
        container_metric=Metric(
            "container_cpu_periods_total", "Quota periods that have passed. Absent without a quota."
        ),
        container_value=_under_a_quota("periods"),
    ),
    Figure(
        "throttled_periods",
        v1=CgroupFile("cpu.stat", b"nr_throttled"),
        v2=CgroupFile("cpu.stat", b"nr_throttled"),
        container_metric=Metric(
            "container_cpu_throttled_periods_total", "Quota periods that were throttled. Absent without a quota."
        ),
        container_value=_under_a_quota("throttled_periods"),
    ),
    Figure(
        "usage_bytes",
        v1=CgroupFile("memory.usage_in_bytes"),
        v2=CgroupFile("memory.current"),
        adds_up=True,
    ),
    Figure("peak_usage_bytes", v1=CgroupFile("memory.max_usage_in_bytes"), v2=CgroupFile("memory.peak")),
    Figure(
        "working_set_bytes",
        "memory.working_set_bytes",
        adds_up=True,
        over_window=_latest,
        pod_metric=Metric("pod_memory_working_set_bytes", _WORKING_SET),
        container_metric=Metric("container_memory_working_set_bytes", _WORKING_SET),
        columns=(
            Column("MEMORY", Unit.BYTES),
            Column("MEM/REQ", Unit.PERCENT, share_of="memory.request_bytes"),
            Column("MEM/LIM", Unit.PERCENT, share_of="memory.limit_bytes"),
        ),
        material=_MEMORY_CHANGE,
    ),
    Figure("highest_working_set", "memory.highest_working_set_bytes", material=_MEMORY_CHANGE),
    Figure(
        "rss_bytes",
        "memory.rss_bytes",
        v1=CgroupFile("memory.stat", b"total_rss"),
        v2=CgroupFile("memory.stat", b"anon"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_rss_bytes", "Anonymous memory."),
    ),
    Figure(
        "cache_bytes",
        "memory.cache_bytes",
        v1=CgroupFile("memory.stat", b"total_cache"),
        v2=CgroupFile("memory.stat", b"file"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_cache_bytes", "Page cache, without tmpfs and shared memory."),
    ),
    Figure(
        "dirty_bytes",
        "memory.dirty_bytes",
        adds_up=True,
        over_window=_latest,
        container_metric=Metric(
            "container_memory_dirty_bytes", "Page cache that waits to be written, or is being written."
        ),
    ),
    Figure(
        "shmem_bytes",
        "memory.shmem_bytes",
        v1=CgroupFile("memory.stat", b"total_shmem"),
        v2=CgroupFile("memory.stat", b"shmem"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_shmem_bytes", "tmpfs and shared memory."),
        columns=(Column("TMPFS", Unit.BYTES, wide=True),),
    ),
    Figure(
        "kernel_bytes",
        "memory.kernel_bytes",
        v1=CgroupFile("memory.kmem.usage_in_bytes"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_kernel_bytes", "Slab, kernel stacks and page tables."),
        columns=(Column("KERNEL", Unit.BYTES, wide=True),),
    ),
    Figure(
        "kernel_reclaimable_bytes",
        "memory.kernel_reclaimable_bytes",
        v2=CgroupFile("memory.stat", b"slab_reclaimable"),
        adds_up=True,
        over_window=_latest,
    ),
    Figure(
        "socket_bytes",
        "memory.socket_bytes",
        v2=CgroupFile("memory.stat", b"sock"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_socket_bytes", "Network buffers. Absent on cgroup v1."),
    ),
    Figure("high_bytes", "memory.high_bytes", v2=CgroupFile("memory.high", is_limit=True), over_window=_latest),
    Figure(
        "seconds_to_limit",
        pod_metric=Metric("pod_memory_seconds_to_limit", "The time left at this pace. Absent without MemoryGrowing."),
        pod_value=lambda frame: frame.history.conditions.figures.get("memory.seconds_to_limit"),
    ),
    Figure(
        "swap_bytes",
        "memory.swap_bytes",
        v1=CgroupFile("memory.stat", b"total_swap"),
        v2=CgroupFile("memory.swap.current"),
        adds_up=True,
        over_window=_latest,
        container_metric=Metric("container_memory_swap_bytes", "Swap in use."),
    ),
    Figure(
        "limit_bytes",
        "memory.limit_bytes",
        v1=CgroupFile("memory.limit_in_bytes", is_limit=True),
        v2=CgroupFile("memory.max", is_limit=True),
        over_window=_latest,
        container_metric=Metric("container_memory_limit_bytes", "The memory limit. Absent without one."),
    ),
    Figure(
        "oom_kills",
        "memory.oom_kills",
        v1=CgroupFile("memory.oom_control", b"oom_kill"),
        v2=CgroupFile("memory.events", b"oom_kill"),
        over_window=_latest,
        pod_metric=Metric("pod_oom_kills_total", "Processes killed for lack of memory."),
        pod_value=attrgetter("history.oom_kills"),
        columns=(Column("OOM", Unit.COUNT, wide=True),),
        material=ChangeThreshold(0, 0),
    ),
    Figure(
        "read_bytes",
        "io.read_bytes_per_second",
        adds_up=True,
        over_window=_per_second,
        container_metric=Metric("container_io_read_bytes_total", "Read from block devices."),
        columns=(Column("READ/S", Unit.BYTES, wide=True),),
    ),
    Figure(
        "write_bytes",
        "io.write_bytes_per_second",
        adds_up=True,
        over_window=_per_second,
        container_metric=Metric("container_io_written_bytes_total", "Written to block devices."),
        columns=(Column("WRITE/S", Unit.BYTES, wide=True),),
    ),
    _storage("writable_layer", "Written outside any volume. Absent unless measured in the last 5 minutes."),
    _storage("empty_dir", "In emptyDirs on disk. Absent unless measured in the last 5 minutes."),
    _storage("log", "In its containers' logs. Absent unless measured in the last 5 minutes."),
    _storage("deleted_open", "In deleted files that it holds open. Absent unless measured in the last 5 minutes."),
    _traffic("received_bytes", "receive_bytes", "Received, without loopback.", "receive_bytes_per_second", "RX/S"),
    _traffic("sent_bytes", "transmit_bytes", "Sent, without loopback.", "transmit_bytes_per_second", "TX/S"),
    _traffic("dropped_packets", "dropped_packets", "Packets that the pod's interfaces dropped."),
    _traffic("retransmits", "retransmits", "TCP segments that were sent again."),
    *(
        Figure(
            f"{resource}_stall_us",
            f"pressure.{resource}_percent",
            over_window=_percent_of_time,
            pod_metric=Metric(
                f"pod_pressure_{resource}_waiting_seconds_total", f"Time in which some task waited for {what}.", 1e6
            ),
        )
        for resource, what in (("cpu", "a CPU"), ("memory", "memory"), ("io", "I/O"))
    ),
    Figure(
        "processes",
        "tasks.processes",
        container_metric=Metric("container_processes", "Processes."),
        container_value=lambda cgroup: getattr(cgroup.tasks, "processes", None),
        columns=(Column("PROCS", Unit.COUNT, wide=True),),
    ),
    Figure(
        "threads",
        "tasks.threads",
        container_metric=Metric("container_threads", "Threads."),
        container_value=lambda cgroup: getattr(cgroup.tasks, "threads", None),
        columns=(Column("THREADS", Unit.COUNT, wide=True),),
    ),
    Figure("task_count", v1=CgroupFile("pids.current"), v2=CgroupFile("pids.current")),
    Figure("task_limit", v1=CgroupFile("pids.max", is_limit=True), v2=CgroupFile("pids.max", is_limit=True)),
    Figure(
        "uninterruptible",
        "tasks.uninterruptible",
        pod_metric=Metric("pod_uninterruptible_processes", "Processes in state D."),
        pod_value=lambda frame: getattr(frame.pod.tasks, "uninterruptible", None),
    ),
    Figure(
        "zombie",
        "tasks.zombie",
        pod_metric=Metric("pod_zombie_processes", "Processes in state Z."),
        pod_value=lambda frame: getattr(frame.pod.tasks, "zombie", None),
    ),
    Figure(
        "frozen",
        pod_metric=Metric("pod_frozen", "1 if the pod's cgroup, or one inside it, is frozen."),
        pod_value=_frozen,
        material=ChangeThreshold(0, 0),
    ),
    Figure(
        "pinned",
        pod_metric=Metric("pod_thread_pinned", "1 if a thread stays pinned to a core or at its CPU limit."),
        pod_value=_pinned,
        material=ChangeThreshold(0, 0),
    ),
)
