"""Raw samples, as the readers in `podthaw.node` produce them. `None` is unknown.

Times are seconds since boot, so a step of the wall clock changes no rate. A sample is never
changed once another thread can see it.
"""

from msgspec import Struct

from podthaw.api.stuck import NodeServices
from podthaw.usage.sockets import SocketSample

TICKS_PER_SECOND = 100  # USER_HZ, the same on every architecture that Kubernetes runs on
NS_PER_TICK = 1_000_000_000 // TICKS_PER_SECOND


class Stat(Struct, gc=False):
    """/proc/PID/stat, or a thread's."""

    pid: int
    command: str
    state: str
    ppid: int
    user_ticks: int
    system_ticks: int
    children_ticks: int
    nice: int
    threads: int
    start_ticks: int
    vms_bytes: int
    rss_bytes: int
    paging: bytes = b""  # its counts of page faults and its rough size, as they stand in the file

    @property
    def ticks(self) -> int:
        return self.user_ticks + self.system_ticks


class ProcessSample(Struct, gc=False):
    stat: Stat
    container_id: str | None
    container_pid: int | None = None
    io_bytes: tuple[int, int] | None = None
    threads: dict[int, Stat] | None = None
    sandbox_runtime: bool = False  # of gVisor or Kata
    open_files: int | None = None
    open_files_limit: int | None = None
    is_infra: bool = False  # the process of the pod's sandbox, usually called pause


class NetworkSample(Struct, gc=False):
    """The counters of one network namespace."""

    received_bytes: int
    sent_bytes: int
    dropped_packets: int
    retransmits: int | None


class TmpfsSample(Struct, gc=False):
    path: str
    used_bytes: int
    size_bytes: int


class IoWaits(Struct, gc=False):
    """What lies behind a pod's I/O pressure."""

    io_uring: bool  # one of its processes waits there, which the kernel counts as pressure whatever the wait is for
    blocked: Stat | None = None  # a thread in state D. Looked for only with io_uring
    is_searching: bool = False  # some threads have not been read yet


class PodExtras(Struct, gc=False):
    """What can be read only through one of a pod's processes. It is read only at a thorough read."""

    at: float
    network: NetworkSample | None = None
    tmpfs: tuple[TmpfsSample, ...] | None = None
    run_delays_ns: dict[int, int] | None = None  # how long each thread has waited for a CPU, of the busiest few
    io_waits: IoWaits | None = None
    sockets: SocketSample | None = None


class ProcessTable(Struct, gc=False):
    at: float
    processes: dict[int, ProcessSample]
    listed: dict[str | None, int]  # PIDs by container, read or not
    complete: bool
    cpu_ns: dict[str | None, int]  # cgroup counters from the same instant; the pod's under None
    unread_zombies: dict[str | None, int] | None = {}  # by container, beyond those above. None if some were not found
    extras: PodExtras | None = None


class CgroupSample(Struct, gc=False):
    cpu_ns: int | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    limit_millicores: int | None = None
    usage_bytes: int | None = None
    working_set_bytes: int | None = None
    rss_bytes: int | None = None
    cache_bytes: int | None = None
    swap_bytes: int | None = None
    limit_bytes: int | None = None
    oom_kills: int | None = None
    read_bytes: int | None = None
    write_bytes: int | None = None
    cpu_stall_us: int | None = None
    memory_stall_us: int | None = None
    io_stall_us: int | None = None
    frozen: bool | None = None
    others: dict[str, int | None] | None = None  # the figures that have no field here; see `get`
    shmem_bytes: int | None = None
    kernel_bytes: int | None = None
    kernel_reclaimable_bytes: int | None = None
    socket_bytes: int | None = None
    high_bytes: int | None = None
    throttled_ns: int | None = None
    cpu_full_stall_us: int | None = None  # while none of its own tasks had that CPU
    task_count: int | None = None
    task_limit: int | None = None
    peak_usage_bytes: int | None = None  # since the cgroup was made
    # How much more its own settings let it swap out. None on a node without swap. On v1 it is negative if more is in
    # swap than the limit on both leaves for swap, so that a kill comes before the memory limit.
    swap_room_bytes: int | None = None
    dirty_bytes: int | None = None  # of cache_bytes: dirty, or under writeback

    @property
    def swappable_bytes(self) -> int:
        return (self.rss_bytes or 0) + (self.shmem_bytes or 0)

    @property
    def unreclaimable_bytes(self) -> int | None:
        """What counts towards an OOM kill. v1 does not tell how much of the kernel's memory is a mere cache."""
        if self.rss_bytes is None:
            return None
        return self.rss_bytes + (self.shmem_bytes or 0) + (self.socket_bytes or 0) + self.kernel_unreclaimable_bytes

    @property
    def kernel_unreclaimable_bytes(self) -> int:
        reclaimable = self.kernel_reclaimable_bytes
        return 0 if reclaimable is None else max(0, (self.kernel_bytes or 0) - reclaimable)

    def get(self, name: str) -> int | None:
        value: int | None = self.others[name] if self.others and name in self.others else getattr(self, name, None)
        return value

    def set(self, name: str, value: int | None) -> None:
        if hasattr(self, name):
            setattr(self, name, value)
        else:
            self.others = {**(self.others or {}), name: value}


class PodSample(Struct, gc=False):
    at: float
    pod: CgroupSample
    containers: dict[str, CgroupSample]


class NodeSample(Struct):
    """The whole node, and its cgroups outside pods."""

    at: float
    cpus: int | None
    whole: CgroupSample
    steal_ns: int | None
    total_bytes: int | None
    available_bytes: int | None
    pods: CgroupSample  # all of them together
    services: dict[str, CgroupSample]  # by the cgroup's path in its hierarchy
    processes: dict[str, dict[int, Stat]]  # of the busy services, and under "" of the root cgroup
    swap_free_bytes: int | None = None


class Status(Struct):
    """/proc/PID/status, or a thread's."""

    command: str
    state: str
    pid: int | None = None
    ppid: int | None = None
    tracer_pid: int | None = None
    container_pid: int | None = None
    kill_pending: bool | None = None
    core_dumping: bool = False
    switches: int | None = None
    pid_nesting: int = 0  # its PID namespace's depth: 0 in an ordinary container, and -1 on the node


class TaskSample(Struct):
    pid: int
    tid: int
    status: Status
    cgroup: str | None = None
    container_id: str | None = None
    start_ticks: int | None = None
    wchan: str | None = None
    stack: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    is_infra: bool = False  # it belongs to the process of the pod's sandbox, usually called pause


class HelperSample(Struct):
    """A mount or umount program, a CNI plugin, or a thread of the kubelet that waits in the kernel."""

    task: TaskSample
    target: str | None


class LoadSample(Struct):
    """The load on the whole node."""

    cpus: int | None = None
    runnable: int | None = None
    cpu_stall_percent: float | None = None  # some task waited, over the last 10 s
    memory_stall_percent: float | None = None  # every task waited
    io_stall_percent: float | None = None  # every task waited
    available_percent: float | None = None
    paged_kib: int | None = None


class FreezerSample(Struct):
    path: str
    state: str | None
    self_frozen: bool | None
    ancestor: bool = False


class Mount(Struct):
    path: str
    type: str
    source: str
    device: str
    root: str
    is_read_only: bool = False  # the filesystem, through all its mounts
    disks: tuple[str, ...] = ()  # these two are read only for a stuck pod
    fault: str | None = None


class PodState(Struct):
    """One sample of everything that can keep a pod from terminating."""

    cgroup_version: str | None = None
    freezers: list[FreezerSample] = []
    tasks: list[TaskSample] = []
    unread_tasks: int = 0
    all_tasks_listed: bool = True
    neighbours: dict[int, Status] = {}  # parents and tracers
    held_mounts: list[Mount] = []  # the node's mounts whose path names the pod or one of its containers
    visible_mounts: list[Mount] = []  # the filesystems that its blocked tasks can see
    suspended_devices: list[str] = []
    throttled_periods: int = 0
    memory_exhausted: bool = False
    gaps: list[str] = []  # what could not be read, in words
    daemons: dict[int, Status] = {}  # the kubelet and the runtime
    cgroup_folders: list[str] = []
    helpers: list[HelperSample] = []
    network_calls: list[HelperSample] = []
    failed_node_disks: list[Mount] = []
    node_devices: set[str] = set()  # of the node's root and the kubelet's folder
    load: LoadSample | None = None
    services: NodeServices | None = None
