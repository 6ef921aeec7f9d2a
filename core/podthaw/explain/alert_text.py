"""The clauses that alerts quote from the label `detail` of a metric.

Whoever can read the metrics or a page reads these, so they hold only fixed words, numbers and the names of objects: no
process's name, no file's name, and nothing else that a pod chooses. An alert about a pod may be routed to its namespace's
team, so its clause names nothing of another namespace.
"""

import re
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from podthaw.api import node_health, usage
from podthaw.api.ending import Ending
from podthaw.api.node_health import Culprit, NodeFinding
from podthaw.api.record import parse_time
from podthaw.api.stuck import Cause
from podthaw.api.usage import UsageStatus
from podthaw.explain.endings.brief import ending_in_brief
from podthaw.explain.node_health.roles import with_heaviest_user
from podthaw.history.endings import folded_workload
from podthaw.kube.pods import Pod
from podthaw.text import format_bytes

STUCK_CAUSES: dict[str, str] = {
    Cause.FROZEN: "its cgroup is frozen",
    Cause.FREEZING: "its cgroup is half frozen",
    Cause.BLOCKED_IO: "a process waits for a filesystem or a device that hangs",
    Cause.TRACED: "a debugger or a tracer holds a process",
    Cause.UNREAPED: "a process has exited, and its parent does not reap it",
    Cause.STARVED: "its processes get too little CPU or memory to exit",
    Cause.CORE_DUMP: "a process is still dumping core",
    Cause.HOOK_RUNNING: "a lifecycle hook still runs",
    Cause.NOT_KILLED: "its processes have not been killed",
    Cause.VOLUME_UNMOUNT: "a volume does not unmount",
    Cause.NETWORK_TEARDOWN: "its network is not torn down",
    Cause.RUNTIME_STUCK: "the container runtime does not finish with it",
    Cause.DEVICE_UNPREPARE: "a DRA driver does not release its device",
    Cause.FINALIZER: "a finalizer holds it",
    Cause.NODE_UNREACHABLE: "its node or the kubelet there does not answer",
    Cause.RUNTIME_DOWN: "its node's container runtime is down",
    Cause.ADMISSION_BLOCKED: "admission refuses its deletion",
    Cause.NEVER_STARTED: "the kubelet is still trying to start it",
    Cause.STUCK_IN_KERNEL: "a process is stuck in the kernel",
    Cause.KUBELET_STUCK: "the kubelet does not finish with it",
    Cause.NODE_OVERLOADED: "its node is overloaded",
    Cause.NODE_DISK: "its node's disk is full, read-only or failing",
    Cause.UNKNOWN: "the evidence shows no cause",
}

# By condition and reason. A reason that only repeats its condition has no row.
_POD_REASONS: dict[str, dict[str, str]] = {
    usage.OOM_KILLED: {
        "ContainerLimit": "a container reached its memory limit",
        "PodLimit": "the pod reached its memory limit",
        "NodeOutOfMemory": "its node ran out of memory",
    },
    usage.HUNG: {
        "NFS": "an NFS server does not answer",
        "CIFS": "an SMB server does not answer",
        "Ceph": "Ceph does not answer",
        "Server": "a file server does not answer",
        "Tunnel": "the tunnel to a file server does not answer",
        "FUSE": "a FUSE daemon does not answer",
        "Virtiofs": "the virtiofs server does not answer",
        "FrozenFilesystem": "a filesystem is frozen",
        "SuspendedDevice": "a device is suspended",
        "BlockDevice": "a disk does not answer",
        "GPU": "the GPU driver does not answer",
        "MountFromServer": "mounting a volume from a server does not finish",
        "Mounting": "mounting a volume does not finish",
    },
    usage.DEAD_MOUNT: {
        "Disconnected": "the program that served it is gone",
        "StaleHandle": "its file handle is stale",
        "Unanswered": "its server does not answer",
        "Tunnel": "the tunnel to its server does not answer",
        "ShutDown": "its filesystem has shut down",
        "ReadOnly": "its filesystem has gone read-only",
        "LeftBehind": "the container still has the old mount, and the node a new one",
    },
    usage.NEAR_MEMORY_LIMIT: {"Tmpfs": "files in a tmpfs take the memory"},
    usage.MEMORY_GROWING: {
        "Process": "its processes' memory grows",
        "Swap": "its swapped-out memory grows",
        "Tmpfs": "a tmpfs or shared memory grows",
        "Sockets": "its socket buffers grow",
        "Kernel": "the kernel's memory for it grows",
    },
    usage.MEMORY_STALLED: {
        "MemoryHigh": "the kernel slows it down at memory.high",
        "DirtyPages": "dirty pages fill its limit",
        "AtLimit": "it is at its limit, and rereads the pages that the kernel drops",
        "Node": "memory is reclaimed for its node",
    },
    usage.DISK_FILLING: {
        "PodLimit": "it nears the pod's ephemeral-storage limit",
        "ContainerLimit": "it nears a container's ephemeral-storage limit",
        "EmptyDirLimit": "it nears an emptyDir's sizeLimit",
        "VolumeSize": "a volume is nearly full, or full",
        "NodeDisk": "it fills its node's disk",
    },
    usage.NEAR_OPEN_FILES_LIMIT: {"AtLimit": "a process has reached its limit"},
    usage.NEAR_TASK_LIMIT: {"AtLimit": "it has reached its limit"},
    usage.NEAR_PORT_LIMIT: {
        "TimeWait": "short connections to one peer leave them in TIME-WAIT",
        "HeldOpen": "connections to one peer stay open",
    },
    usage.PEER_UNANSWERED: {
        "Connect": "its connects time out",
        "Data": "the data that it sends is not acknowledged",
        "DNS": "its DNS lookups time out",
    },
    usage.SOCKETS_LEAKING: {
        "Client": "those that it opened stay in CLOSE-WAIT",
        "Server": "those that it accepted stay in CLOSE-WAIT",
    },
    usage.THROTTLED: {"Bursts": "its bursts reach the limit", "AtLimit": "its steady work reaches the limit"},
    usage.CPU_CONTENDED: {"Steal": "the hypervisor withholds CPU time", "CrowdedNode": "its node's CPUs are busy"},
    usage.IO_STALLED: {"BusyDisk": "others keep the node's disks busy", "SlowDisk": "the disk is slow for its own I/O"},
    usage.ZOMBIES_PILING: {"NotReaped": "their parent does not reap them"},
}
# Any other reason, such as Panic or NFS, is quoted as it is.
_NODE_REASONS = {
    "Dead": "it has no process",
    "Restarting": "it keeps restarting",
    "Stopped": "a signal has stopped it",
    "Traced": "a tracer holds it",
    "Frozen": "its cgroup is frozen",
    "Hung": "it hangs",
    "Starved": "it gets too little CPU",
    "NotServing": "it refuses CRI calls",
    "NoHeartbeat": "it runs, but does not renew its Lease",
    "Filling": "it will soon reach the kubelet's eviction threshold",
    "PastThreshold": "it is past the kubelet's eviction threshold",
    "Full": "no room is left",
    "Evicted": "the kubelet has evicted a pod for it",
    "NearThreshold": "it is near the kubelet's eviction threshold",
    "BelowThreshold": "it is past the kubelet's eviction threshold",
    "OOMKill": "the kernel has killed a process for it",
    "NearLimit": "the limit is near",
    "AtLimit": "the limit is reached",
    "Leaked": "some are still free",
    "Exhausted": "none is free",
    "NoisyNeighbour": "some take far more than they request",
    "Steal": "the hypervisor withholds CPU time",
    "NoCarrier": "it has lost its link",
}
# These findings are about a mount point, a device or an interface of the node.
_NAMES_A_PART = (
    node_health.DISK_FAILING,
    node_health.FILESYSTEM_READ_ONLY,
    node_health.DISK_FILLING,
    node_health.INODES_FILLING,
    node_health.INTERFACE_DOWN,
)
_EVICTED_FOR: dict[str | None, str] = {
    "memory": "memory",
    "pids": "PIDs",
    **dict.fromkeys(("inodes", "nodefsInodes"), "inodes"),
    **dict.fromkeys(("ephemeral-storage", "nodefs", "imagefs"), "disk space"),
}

_WORKLOAD = re.compile(r"[A-Za-z0-9]{1,63}/[a-z0-9][-a-z0-9.]{0,252}\*?")
_NAME_ON_THE_NODE = re.compile(r"[\w./:@-]{1,120}", re.ASCII)


def workload_name(pod: Pod) -> str:
    """Such as Deployment/web. The API server takes any text as an owner's name, and this one goes into a command."""
    workload = folded_workload(pod)
    return workload if _WORKLOAD.fullmatch(workload) else f"Pod/{pod.metadata.name}"


def _if_plain(name: str | None) -> str | None:
    return name if name and _NAME_ON_THE_NODE.fullmatch(name) else None


def pod_condition_detail(condition: str, reason: str) -> str:
    return _POD_REASONS.get(condition, {}).get(reason, "")


def crash_detail(ending: Ending, status: UsageStatus) -> str:
    sender = ending.sender and replace(ending.sender, command=None, unit=_if_plain(ending.sender.unit))
    return ending_in_brief(replace(ending, sender=sender, fault=None), status)


def eviction_detail(ending: Ending, pod: Pod, findings: Iterable[NodeFinding]) -> str:
    eviction = ending.eviction
    if eviction is None:
        return "the kubelet gave no reason that podthaw knows"
    if eviction.limit_bytes is not None:
        limit = "an emptyDir's sizeLimit" if eviction.volume else "its own ephemeral-storage limit"
        return f"the pod passed {limit} of {format_bytes(eviction.limit_bytes)}"
    detail = f"the node ran short of {_EVICTED_FOR.get(eviction.resource, 'a resource')}"
    unquoted = [replace(one, culprits=[Culprit(culprit.pod) for culprit in one.culprits]) for one in findings]
    who = with_heaviest_user(replace(eviction, heaviest_user=None), unquoted, pod, parse_time(ending.at)).heaviest_user
    return f"{detail}, and the heaviest user was {who}" if who else detail


def _culprit(culprit: Culprit, pod_of: Callable[[str], Pod | None]) -> str:
    if culprit.pod is None:
        return f"the unit {culprit.unit}" if _if_plain(culprit.unit) else "something on the node that is in no pod"
    name = _if_plain(culprit.pod.full_name)
    pod = pod_of(culprit.pod.uid or "")
    owner = f" of {workload_name(pod)}" if pod and not workload_name(pod).startswith("Pod/") else ""
    return f"the pod {name}{owner}" if name else "a pod"


def node_detail(finding: NodeFinding, pod_of: Callable[[str], Pod | None]) -> str:
    """It names a culprit of any namespace, so it is only for alerts that have no namespace."""
    detail = _NODE_REASONS.get(finding.reason, finding.reason)
    if finding.type in _NAMES_A_PART and _if_plain(finding.about):
        detail += f" ({finding.about})"
    if finding.culprits:
        detail += f". The culprit is {'probably ' if finding.likely else ''}{_culprit(finding.culprits[0], pod_of)}"
    return detail
