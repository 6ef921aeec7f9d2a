"""PodUsage, NodeUsage and PodSnapshot."""

from enum import StrEnum

from msgspec import field

from podthaw.api.checkup import Checkup
from podthaw.api.disks import Filesystem, Storage
from podthaw.api.ending import Ending
from podthaw.api.evidence import Blocked
from podthaw.api.health import SidecarHealth
from podthaw.api.node_health import NodeFinding, PartInFault
from podthaw.api.record import Condition, Identity, Record
from podthaw.api.shutdown import ForceDeleted, Shutdown
from podthaw.api.sockets import Sockets


class Pattern(StrEnum):
    IDLE = "Idle"
    ACTIVE = "Active"
    SPIKE = "Spike"
    SUSTAINED = "Sustained"


class SnapshotReason(StrEnum):
    OOM_KILL = "OOMKill"
    SUSTAINED_BURN = "SustainedBurn"
    DELETED = "Deleted"
    COMPLETED = "Completed"
    ENDED = "Ended"


class OomScope(StrEnum):
    CONTAINER = "Container"
    POD = "Pod"
    NODE = "Node"


THREAD_PINNED = "ThreadPinned"
FROZEN = "Frozen"
OOM_KILLED = "OOMKilled"
NEAR_MEMORY_LIMIT = "NearMemoryLimit"
MEMORY_GROWING = "MemoryGrowing"
MEMORY_STALLED = "MemoryStalled"
TMPFS_FULL = "TmpfsFull"
DISK_FILLING = "DiskFilling"
NEAR_OPEN_FILES_LIMIT = "NearOpenFilesLimit"
NEAR_TASK_LIMIT = "NearTaskLimit"
THROTTLED = "Throttled"
CPU_CONTENDED = "CPUContended"
IO_STALLED = "IOStalled"
ZOMBIES_PILING = "ZombiesPiling"
GPU_IDLE = "GPUIdle"
HUNG = "Hung"
DEAD_MOUNT = "DeadMount"
NEAR_PORT_LIMIT = "NearPortLimit"
LISTEN_OVERFLOW = "ListenOverflow"
PEER_UNANSWERED = "PeerUnanswered"
SOCKETS_LEAKING = "SocketsLeaking"
# The gravest first, which is their order in a status. The text is the message to use where no process may be named.
CONDITIONS = {
    FROZEN: "The pod is frozen.",
    OOM_KILLED: "A process was killed for lack of memory in the last 10 minutes.",
    HUNG: "A process has waited for a filesystem or a device for a long time.",
    DEAD_MOUNT: "One of the pod's mounts no longer works.",
    NEAR_MEMORY_LIMIT: "Memory that cannot be reclaimed is near the limit.",
    MEMORY_GROWING: "Memory grows steadily, and will run out.",
    MEMORY_STALLED: "The pod waits for memory to be reclaimed.",
    TMPFS_FULL: "A tmpfs, such as /dev/shm, is nearly full.",
    DISK_FILLING: "The pod is running out of storage, or fills its node's disk.",
    NEAR_OPEN_FILES_LIMIT: "A process is running out of file descriptors.",
    NEAR_TASK_LIMIT: "The pod is running out of PIDs.",
    NEAR_PORT_LIMIT: "Connections to one address are using up the local ports.",
    LISTEN_OVERFLOW: "A listener's queue is full, and connections to it are dropped.",
    PEER_UNANSWERED: "A peer or a DNS server does not answer.",
    SOCKETS_LEAKING: "Connections that the other end has closed pile up.",
    THREAD_PINNED: "A thread stays pinned to a core or at its CPU limit.",
    THROTTLED: "The pod's own CPU limit holds it back.",
    CPU_CONTENDED: "The pod waits for a CPU that others have.",
    IO_STALLED: "The pod waits for a disk.",
    ZOMBIES_PILING: "A parent does not reap its children.",
    GPU_IDLE: "The pod holds GPU memory and does no work on the GPU.",
}

# The conditions that come from the pod's own object, and not from its figures.
STUCK_TERMINATING = "StuckTerminating"
FAILED = "Failed"
CRASH_LOOPING = "CrashLooping"
RESTARTED = "Restarted"
NOT_READY = "NotReady"
POD_STATES = (STUCK_TERMINATING, FAILED, CRASH_LOOPING, RESTARTED, NOT_READY)
# Both sorts, the gravest first. Those that can explain a restart or a failing probe come before Restarted and NotReady.
FLAG_ORDER = tuple(
    dict.fromkeys((STUCK_TERMINATING, FROZEN, OOM_KILLED, FAILED, CRASH_LOOPING, *CONDITIONS, RESTARTED, NOT_READY))
)


class Cpu(Record):
    millicores: int | None = None
    """Average use over the window."""
    peak_millicores: int | None = None
    """The highest use between two samples in the window."""
    limit_millicores: int | None = None
    """The cgroup's quota. Absent when there is none."""
    request_millicores: int | None = None
    """The request in force. While a resize waits, that is the one in the pod's status."""
    throttled_percent: int | None = None
    """The share of quota periods that were throttled. For a pod, the highest of it and its containers."""
    short_lived_millicores: int | None = None
    """The part of millicores that no living process accounts for: processes that have exited."""
    pattern: str | None = None
    """Idle, Active, Spike (hot now or in the last minute) or Sustained (hot for sustainedSeconds)."""
    since: str | None = None
    """When the Spike or the Sustained burn began."""
    average1m_millicores: int | None = None
    """Average use over the last minute. Absent until a minute was observed."""
    peak1m_millicores: int | None = None
    """The highest use in the last minute."""
    average5m_millicores: int | None = None
    """Average use over the last five minutes. Absent until they were observed."""
    peak5m_millicores: int | None = None
    """The highest use in the last five minutes."""
    highest_millicores: int | None = None
    """The highest 15-second average since podthaw first saw the pod."""
    steal_percent: int | None = None
    """For a node: the share of the CPU time that it wanted and that the hypervisor gave to other machines."""
    total_milliseconds: int | None = None
    """For a finished pod: all the CPU time that it used."""


class Tmpfs(Record):
    path: str
    """Where it is mounted in the container."""
    used_bytes: int
    """What its files take."""
    size_bytes: int
    """The most that it can hold."""


class Memory(Record):
    working_set_bytes: int | None = None
    """Usage less inactive file cache, as the kubelet counts it."""
    rss_bytes: int | None = None
    """Anonymous memory."""
    cache_bytes: int | None = None
    """Page cache, without tmpfs and shared memory."""
    swap_bytes: int | None = None
    """Swap in use."""
    limit_bytes: int | None = None
    """The cgroup's limit. Absent when there is none."""
    request_bytes: int | None = None
    """The request in force. While a resize waits, that is the one in the pod's status."""
    oom_kills: int | None = None
    """Processes killed for lack of memory."""
    highest_working_set_bytes: int | None = None
    """The highest working set since podthaw first saw the pod."""
    shmem_bytes: int | None = None
    """tmpfs and shared memory, which cannot be dropped as cache can."""
    kernel_bytes: int | None = None
    """The kernel's own memory for the cgroup: slab, stacks and page tables."""
    kernel_reclaimable_bytes: int | None = None
    """The part of kernelBytes that is a cache of names and inodes. Absent on cgroup v1."""
    socket_bytes: int | None = None
    """Network buffers. Absent on cgroup v1."""
    high_bytes: int | None = None
    """memory.high, above which the kernel slows the cgroup down. Absent when there is none."""
    growth_bytes_per_second: int | None = None
    """How fast memory that cannot be reclaimed grows. Present with MemoryGrowing, and for an OOM kill."""
    seconds_to_limit: int | None = None
    """At that pace, the time from sampledAt to the limit, or without one, to the end of the node's memory."""
    tmpfs: list[Tmpfs] = []
    """The pod's largest tmpfs mounts, of those that hold 1 MiB or more."""
    dirty_bytes: int | None = None
    """The part of cacheBytes that waits to be written, or is being written. It cannot be dropped until then."""


class Network(Record):
    receive_bytes_per_second: int | None = None
    """Received on every interface but loopback."""
    transmit_bytes_per_second: int | None = None
    """Sent on every interface but loopback."""
    dropped_packets_per_minute: int | None = None
    """Packets that those interfaces dropped, in either direction."""
    retransmits_per_minute: int | None = None
    """TCP segments that were sent again."""


class Gpu(Record):
    uuid: str
    """NVIDIA's UUID, or for another make the driver's name and the PCI address."""
    percent: int | None = None
    """The share of the last 10 s in which the pod's processes kept it busy. Absent where the driver does not tell."""
    memory_bytes: int | None = None
    """What those processes hold of its memory."""


class Io(Record):
    read_bytes_per_second: int | None = None
    """Read from block devices over the window."""
    write_bytes_per_second: int | None = None
    """Written to block devices over the window."""


class Pressure(Record):
    cpu_percent: int | None = None
    """The share of the window in which some task waited for a CPU."""
    memory_percent: int | None = None
    """The share in which some task waited for memory."""
    io_percent: int | None = None
    """The share in which some task waited for I/O."""
    io_uring: bool | None = None
    """True if a pod's process waits in io_uring. The kernel counts that in ioPercent, even if it waits for a socket."""


class Tasks(Record):
    processes: int
    """Processes in the cgroup."""
    threads: int | None = None
    """Their threads."""
    uninterruptible: int | None = None
    """Processes in state D."""
    stopped: int | None = None
    """Processes in state T or t."""
    zombie: int | None = None
    """Processes in state Z. Absent if the kernel counts tasks that were not found."""
    limit: int | None = None
    """The cgroup's limit on PIDs, of which each thread and each zombie takes one. Absent when there is none."""


class Thread(Record):
    tid: int
    """The thread's ID on the node."""
    name: str
    """The thread's name."""
    millicores: int | None = None
    """Its CPU use."""
    state: str | None = None
    """The kernel's state letter."""


class Process(Record):
    pid: int
    """The process ID on the node."""
    ppid: int
    """Its parent's ID on the node."""
    command: str
    """The kernel's short name."""
    state: str
    """The kernel's state letter."""
    nice: int
    """The nice value."""
    threads: int
    """The number of threads."""
    rss_bytes: int
    """Resident memory."""
    vms_bytes: int
    """Virtual memory."""
    user_milliseconds: int
    """CPU time in user code since it started."""
    system_milliseconds: int
    """CPU time in the kernel since it started."""
    container: str | None = None
    """The container's name, or its short ID where the name is unknown."""
    container_pid: int | None = None
    """The process ID inside the container."""
    millicores: int | None = None
    """Its own CPU use over the window."""
    short_lived_millicores: int | None = None
    """CPU use of its children that exited in the window."""
    tree_millicores: int | None = None
    """CPU use of it and all its descendants, exited ones included."""
    io: Io | None = None
    """Its disk I/O."""
    hottest_thread: Thread | None = None
    """Its busiest thread, where threads were read."""
    thread_list: list[Thread] = []
    """Its threads, busiest first. In a PodUsage only the busy threads of hot processes."""
    open_files: int | None = None
    """Its open file descriptors."""
    open_files_limit: int | None = None
    """The soft limit on them."""
    arguments: list[str] = []
    """Its command line, with what could be a secret masked. Only in an inspection, and only where opted in."""
    gpu_percent: int | None = None
    """Its use of GPUs, added up over all of them."""
    gpu_memory_bytes: int | None = None
    """What it holds of their memory."""


class Container(Record):
    id: str
    """The runtime's ID."""
    name: str | None = None
    """The name in the pod's spec. Absent for a container that the pod's status does not list."""
    cpu: Cpu | None = None
    """CPU."""
    memory: Memory | None = None
    """Memory."""
    io: Io | None = None
    """Disk I/O."""
    tasks: Tasks | None = None
    """Process counts."""


class Victim(Record):
    pid: int
    """Its process ID, as the kernel logs it. Where the node is a container, that is the machine's."""
    command: str
    """The kernel's short name."""
    rss_bytes: int
    """Its resident memory when it was killed."""


class Oom(Record):
    at: str | None = None
    """When the kill was noticed."""
    scope: str | None = None
    """Whose memory ran out: Container, Pod or Node. Absent, as are the victims, where the kernel's log does not tell."""
    limit_bytes: int | None = None
    """The limit that was reached. Absent where the whole machine ran out."""
    container: str | None = None
    """The container of the first victim."""
    victims: list[Victim] = []
    """The process that the kernel chose, and then up to nine that died with it."""
    omitted_victims: int | None = None
    """How many more died with it."""
    memory: Memory | None = None
    """What the memory of that container or pod was made of, and at least how fast it had grown."""
    grew_from_bytes: int | None = None
    """The memory that could not be reclaimed, grewInSeconds before the kill."""
    grew_in_seconds: int | None = None
    """The span of growthBytesPerSecond."""
    sampled_dirty_percent: int | None = None
    """Where memory lacks dirtyBytes: the share of the pod's cache that waited to be written in the sample nearest to the kill."""
    memory_volumes: list[str] = []
    """If most of the memory was tmpfs: the emptyDirs with the medium Memory that count towards it."""


class TeamDiagnosis(Record):
    cause: str
    """The deepest cause that the evidence supports. The runbook has an entry for each."""
    summary: str
    """What holds the pod, with no name from another namespace."""
    force_delete: str
    """Whether force deletion was Safe, Unsafe or Unknown at diagnosedAt, or would have been Refused by admission."""
    force_delete_reason: str
    """Why."""
    next_step: str
    """What the namespace's team can do, or whom to ask for what."""
    stage: str | None = None
    """What is held up, as in a StuckPod."""
    group: str | None = None
    """The same for all pods that one finalizer or one node holds."""
    other_causes: list[str] = []
    """Shallower causes that the evidence also supports."""
    blocks: list[Blocked] = []
    """The objects of this namespace that wait for the pod to be gone."""
    evidence_sampled_at: str | None = None
    """When the node took the evidence. Absent if it gave none that was fresh."""
    diagnosed_at: str | None = None
    """When the operator last wrote this."""
    valid_until: str | None = None
    """Past this, treat it as stale, and Safe as Unknown."""


class UsageSpec(Record):
    pod_uid: str
    """The pod's UID."""
    node_name: str | None = None
    """The node it runs on."""
    workload: str | None = None
    """What controls the pod, such as Deployment/web."""


class ConditionBlocker(Record):
    condition: str
    """Hung or DeadMount."""
    name: str
    """The server, the device, or the mount point on the node. The condition's reason says which."""


class UsageStatus(Record):
    sampled_at: str | None = None
    """When the latest sample was taken."""
    valid_until: str | None = None
    """Past this, treat the figures as stale."""
    window_seconds: int | None = None
    """The span of the rates."""
    cpu: Cpu | None = None
    """CPU of the pod's cgroup."""
    memory: Memory | None = None
    """Memory of the pod's cgroup."""
    io: Io | None = None
    """Disk I/O."""
    pressure: Pressure | None = None
    """Pressure stall information."""
    tasks: Tasks | None = None
    """Process counts."""
    containers: list[Container] = []
    """The same by container, without the sandbox."""
    processes: list[Process] = []
    """The heaviest processes first."""
    truncated: bool = False
    """Whether containers or processes were left out."""
    conditions: list[Condition] = []
    """What is wrong, the gravest first. Each is present only while it is true, and its message names the culprit."""
    omitted_containers: int | None = None
    """How many containers were left out, if any."""
    network: Network | None = None
    """Traffic. Absent for a pod on the host's network, which has no counters of its own."""
    unchecked: list[str] | None = None
    """The conditions that could not be judged. Absent where none was."""
    blockers: list[ConditionBlocker] = []
    """What the pod hangs on, where that is known. Pods with the same blocker have the same fault."""
    oom: Oom | None = None
    """In a snapshot of an OOM kill: what was killed, and why."""
    finished_at: str | None = None
    """When the pod ended. The figures are then final, and only the highest and the totals are kept."""
    max_lag_seconds: int | None = None
    """Present where the write budget is short: a change since sampledAt can wait this long, unless it is urgent."""
    gpus: list[Gpu] = []
    """The GPUs that the pod's processes use."""
    sockets: Sockets | None = None
    """Present with a condition about sockets."""
    checkups: list[Checkup] = []
    """For each running container that is not ready: what it listens on, and what its threads wait for."""
    shutdowns: list[Shutdown] = []
    """For each container that was asked to stop and still runs: why."""
    ending: Ending | None = None
    """In a snapshot with the reason Ended: who ended the container, and how."""
    storage: Storage | None = None
    """What it takes of the node's disks. Absent until there was a reason to measure it."""
    node_faults: list[PartInFault] = []
    """What is wrong with its node, if this pod causes it or may suffer from it. It names no other pod."""
    starved: bool = False
    """Whether the sidecar was short of CPU when it wrote this, so that it may have missed peaks and details."""


class PodUsage(Record):
    metadata: Identity
    spec: UsageSpec
    status: UsageStatus = field(default_factory=UsageStatus)
    # The operator writes this. It is not in the status, which the sidecar owns whole.
    diagnosis: TeamDiagnosis | None = None


class NodeSpec(Record):
    node_name: str
    """The node."""


class Orphan(Record):
    pod_uid: str
    """The UID in the cgroup's name."""
    processes: int
    """How many processes still run."""
    namespace: str | None = None
    """The pod's namespace, if the sidecar saw the pod."""
    pod_name: str | None = None
    """The pod's name, if the sidecar saw the pod."""


class Unavailable(Record):
    value: str
    """What is absent from this node's figures."""
    reason: str
    """Why."""


class BusiestProcess(Record):
    pid: int
    """The process ID on the node."""
    command: str
    """The kernel's short name."""
    millicores: int
    """Its CPU use."""


class LargestProcess(Record):
    pid: int
    """The process ID on the node."""
    command: str
    """The kernel's short name."""
    rss_bytes: int
    """Its resident memory, when it was last read."""


class Consumer(Record):
    name: str
    """A service's cgroup, such as containerd.service; a pod's name, or its UID where that is unknown; or a part of the node."""
    namespace: str | None = None
    """A pod's namespace."""
    cpu: Cpu | None = None
    """CPU."""
    memory: Memory | None = None
    """Memory."""
    io: Io | None = None
    """Disk I/O."""
    busiest_process: BusiestProcess | None = None
    """For a busy service, or for the kernel's part: the process that uses most of its CPU."""
    largest_process: LargestProcess | None = None
    """For the pods and services that hold most memory: the process with most of it."""


class NodeStatus(Record):
    sampled_at: str | None = None
    """When the latest sample was taken."""
    valid_until: str | None = None
    """Past this, treat the figures as stale."""
    window_seconds: int | None = None
    """The span of the rates."""
    cgroup_version: str | None = None
    """v1, v2 or hybrid."""
    cgroup_driver: str | None = None
    """systemd or cgroupfs, judged by the names of pod cgroups."""
    kernel: str | None = None
    """The kernel's release."""
    boot_id: str | None = None
    """The boot that this report is from, as in the Node's nodeInfo."""
    cpus: int | None = None
    """Online CPUs."""
    cpu: Cpu | None = None
    """CPU use of the whole node."""
    memory_total_bytes: int | None = None
    """The node's memory."""
    memory_available_bytes: int | None = None
    """Memory available without swapping. On a node that is a container, the total less its working set, as for the kubelet."""
    pressure: Pressure | None = None
    """Pressure stall information of the whole node."""
    pods: int | None = None
    """Pod cgroups on the node."""
    tasks: Tasks | None = None
    """Process counts of all pods."""
    orphaned_pods: int | None = None
    """Pods whose object is gone while their processes run."""
    orphans: list[Orphan] = []
    """Those pods."""
    truncated: bool = False
    """Whether orphans were left out."""
    unavailable: list[Unavailable] = []
    """What cannot be read on this node."""
    frozen_terminating_pods: list[str] = []
    """The UIDs of deleted pods that are frozen. The operator works on those first."""
    sidecar: SidecarHealth | None = None
    """The sidecar's own health."""
    memory_working_set_bytes: int | None = None
    """Memory in use, less inactive file cache."""
    parts: list[Consumer] = []
    """pods, services and kernel, which add up to the node's CPU and working set. kernel is all that the others leave."""
    services: list[Consumer] = []
    """The heaviest cgroups outside pods, by CPU, memory and disk I/O."""
    heaviest_pods: list[Consumer] = []
    """The pods that are most over their CPU request, and the heaviest by CPU, memory and disk I/O."""
    force_deleted_pods: list[ForceDeleted] = []
    """Pods whose object was removed while their containers still ran, and that still run. They become orphans if that lasts."""
    filesystems: list[Filesystem] = []
    """The filesystems that hold the node's root, the kubelet's folder, the logs and the images."""
    conditions: list[Condition] = []
    """What is wrong with the node, the gravest first. Each is present only while it is true."""
    findings: list[NodeFinding] = []
    """The same in full: who caused each, who suffers, and what to do. It also has those that ended lately."""
    unchecked: list[str] | None = None
    """The conditions that could not be judged. Absent where none was."""


class NodeUsage(Record):
    metadata: Identity
    spec: NodeSpec
    status: NodeStatus = field(default_factory=NodeStatus)


class SnapshotSpec(Record):
    namespace: str
    """The pod's namespace."""
    pod_name: str
    """The pod's name."""
    pod_uid: str
    """The pod's UID."""
    node_name: str
    """The node it ran on."""
    reason: str
    """Ended, OOMKill, SustainedBurn, Deleted or Completed."""
    workload: str | None = None
    """What controls the pod, such as Deployment/web. For a CronJob's pod it is the CronJob."""
    parts: list[str] = []
    """For Ended: the IDs of the latest writes that its count holds, by which none is counted twice."""


class PodSnapshot(Record):
    metadata: Identity
    spec: SnapshotSpec
    status: UsageStatus = field(default_factory=UsageStatus)
