"""What is wrong with a node, by the node's own evidence: the conditions of a NodeUsage, and the findings behind them."""

from enum import StrEnum

from podthaw.api.evidence import Quote
from podthaw.api.record import Record
from podthaw.api.stuck import RemedyRecord

DISK_FAILING = "DiskFailing"
FILESYSTEM_READ_ONLY = "FilesystemReadOnly"
KUBELET_UNHEALTHY = "KubeletUnhealthy"
RUNTIME_UNHEALTHY = "RuntimeUnhealthy"
KERNEL_OOPS = "KernelOops"
KERNEL_LOCKUP = "KernelLockup"
HARDWARE_ERROR = "HardwareError"
NET_DEVICE_STUCK = "NetDeviceStuck"
INTERFACE_DOWN = "InterfaceDown"
NEIGHBOR_TABLE_FULL = "NeighborTableFull"
DISK_FILLING = "DiskFilling"
INODES_FILLING = "InodesFilling"
LOW_MEMORY = "LowMemory"
NEAR_PID_LIMIT = "NearPIDLimit"
NEAR_FILE_HANDLE_LIMIT = "NearFileHandleLimit"
NEAR_INOTIFY_LIMIT = "NearInotifyLimit"
NEAR_CONNTRACK_LIMIT = "NearConntrackLimit"
POD_ADDRESSES_LEAKED = "PodAddressesLeaked"
TASKS_HUNG = "TasksHung"
CPU_CROWDED = "CPUCrowded"
CLOCK_OFF = "ClockOff"
REBOOTED = "Rebooted"
# The gravest first, which is their order in a status. The text is what a namespace's team is told, so it holds no name.
NODE_CONDITIONS = {
    DISK_FAILING: "A disk of the node returns errors.",
    FILESYSTEM_READ_ONLY: "A filesystem of the node has gone read-only.",
    KUBELET_UNHEALTHY: "The node's kubelet does not work.",
    RUNTIME_UNHEALTHY: "The node's container runtime does not work.",
    KERNEL_OOPS: "The node's kernel has hit a bug.",
    KERNEL_LOCKUP: "A CPU of the node was stuck in the kernel.",
    HARDWARE_ERROR: "The node's hardware reports errors.",
    NET_DEVICE_STUCK: "The node's kernel cannot free a network device.",
    INTERFACE_DOWN: "A network interface of the node is down, or does not send.",
    NEIGHBOR_TABLE_FULL: "The node's ARP or IPv6 neighbor table is full.",
    DISK_FILLING: "A disk of the node is filling up.",
    INODES_FILLING: "A disk of the node is running out of inodes.",
    LOW_MEMORY: "The node is running out of memory.",
    NEAR_PID_LIMIT: "The node is running out of PIDs.",
    NEAR_FILE_HANDLE_LIMIT: "The node is running out of file handles.",
    NEAR_INOTIFY_LIMIT: "The node is running out of inotify instances or watches.",
    NEAR_CONNTRACK_LIMIT: "The node's table of tracked connections is nearly full.",
    POD_ADDRESSES_LEAKED: "Pod addresses on the node are reserved for pods that are gone.",
    TASKS_HUNG: "The node's kernel reports tasks that hang.",
    CPU_CROWDED: "The node's CPUs are all busy, and pods wait for them.",
    CLOCK_OFF: "The node's clock is off.",
    REBOOTED: "The node has restarted.",
}
# The types are too many to read in one sentence.
_TOPICS = {
    "kubelet": (KUBELET_UNHEALTHY,),
    "runtime": (RUNTIME_UNHEALTHY,),
    "disk space": (DISK_FILLING,),
    "inodes": (INODES_FILLING,),
    "disk errors": (DISK_FAILING, FILESYSTEM_READ_ONLY),
    "memory": (LOW_MEMORY,),
    "CPU": (CPU_CROWDED,),
    "PIDs": (NEAR_PID_LIMIT,),
    "file handles": (NEAR_FILE_HANDLE_LIMIT,),
    "inotify": (NEAR_INOTIFY_LIMIT,),
    "conntrack": (NEAR_CONNTRACK_LIMIT,),
    "pod addresses": (POD_ADDRESSES_LEAKED,),
    "network": (INTERFACE_DOWN, NEIGHBOR_TABLE_FULL),
    "kernel log": (
        KERNEL_OOPS,
        KERNEL_LOCKUP,
        HARDWARE_ERROR,
        NET_DEVICE_STUCK,
        TASKS_HUNG,
    ),
    "clock": (CLOCK_OFF,),
    "reboots": (REBOOTED,),
}

MAX_CULPRITS = 5
MAX_VICTIMS = 20


def topics_of(kinds: list[str]) -> list[str]:
    """Each topic whose types are all among these, and then the other types by themselves."""
    whole = {name: group for name, group in _TOPICS.items() if set(group) <= set(kinds)}
    return [*whole, *(kind for kind in kinds if not any(kind in group for group in whole.values()))]


class PodName(Record):
    name: str
    """The pod's name, or its UID where the name is unknown."""
    namespace: str | None = None
    """Its namespace."""
    uid: str | None = None
    """Its UID."""

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Culprit(Record):
    pod: PodName | None = None
    """Its pod. Absent for a process outside pods."""
    unit: str | None = None
    """Its systemd unit, where it is in no pod."""
    pid: int | None = None
    """The process ID on the node, where one process is to blame."""
    command: str | None = None
    """The kernel's short name of that process."""
    detail: str | None = None
    """What it holds or does, such as "4.2Gi in the emptyDir cache". It names nothing outside its pod."""


class NodeFinding(Record):
    type: str
    """The type of its condition."""
    reason: str
    """A narrower word, such as Dead or Hung."""
    summary: str
    """What is wrong, with the deciding facts, and who caused it."""
    next_step: str
    """What to do."""
    about: str | None = None
    """The daemon, mount point, device or limit. It tells two findings of one type apart."""
    since: str | None = None
    """When it began, or else when it was first seen."""
    likely: bool = False
    """Whether the evidence would fit another cause too."""
    warning: bool = False
    """Whether nothing fails yet, or any more. Such a finding explains no pod's present trouble."""
    seconds_left: int | None = None
    """At the present pace, the time from sampledAt until the limit in the summary is reached."""
    culprits: list[Culprit] = []
    """Who caused it, the heaviest first."""
    victims: list[PodName] = []
    """The pods that suffer from it."""
    omitted_victims: int | None = None
    """How many more do."""
    whole_node: bool = False
    """Whether every pod of the node can suffer from it."""
    quotes: list[Quote] = []
    """The lines of the kernel or of a daemon that it rests on."""
    remedies: list[RemedyRecord] = []
    """What a PodRelease can ask for, least destructive first."""
    ended_at: str | None = None
    """When it was last found, if it is over. It is kept for a while, since it explains what happened then."""
    interrupted: bool = False
    """Whether it has endedAt only because its check can no longer judge it. Then it may not be over."""


class FaultRole(StrEnum):
    CULPRIT = "Culprit"  # the heaviest
    CONTRIBUTOR = "Contributor"
    VICTIM = "Victim"
    BYSTANDER = "Bystander"  # of a fault of the whole node


class PartInFault(Record):
    type: str
    """The type of the node's condition."""
    reason: str
    """A narrower word, such as Dead or Hung."""
    role: str
    """This pod's part in it: Culprit, Contributor, Victim, or Bystander of a fault of the whole node."""
    detail: str | None = None
    """For a Culprit or a Contributor: what this pod holds or does."""
    since: str | None = None
    """When it began, or else when it was first seen."""
    likely: bool = False
    """Whether the evidence would fit another cause too."""
    warning: bool = False
    """Whether nothing fails yet, or any more."""
