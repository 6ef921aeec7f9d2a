"""What the runtime, the logs and the API add to the kernel's evidence about a stuck pod."""

from enum import StrEnum

from podthaw.api.record import Record
from podthaw.masking import mask

MAX_QUOTE_LENGTH = 1000


class QuoteSource(StrEnum):
    """Where a quote comes from."""

    EVENT = "event"
    KUBELET = "kubelet"
    RUNTIME = "runtime"
    KERNEL = "kernel"
    NODE = "node"
    ADMISSION = "admission"
    LOG = "log"  # of a container. Only the command quotes one
    STATUS = "status"  # of an object. Only the command quotes one


class Quote(Record):
    source: str
    """Who said it: event, kubelet, runtime, kernel, node or admission."""
    text: str
    """The error, with its secrets masked. A long one loses its middle, since its reason stands at the end."""
    at: str | None = None
    """When it was last said. For a node's condition, since when it holds."""
    unrecognised: bool = False
    """Whether the error has a form that podthaw does not know. Such an error is told, and names no cause."""
    incidental: bool = False
    """Whether such an error only mentions the pod or one of its containers. It then bears on no verdict."""

    def __post_init__(self) -> None:
        self.text = mask(self.text, MAX_QUOTE_LENGTH)


class RuntimeReply(StrEnum):
    """How the container runtime answered."""

    ANSWERED = "Answered"
    SILENT = "Silent"
    REFUSED = "Refused"
    GONE = "Gone"


class RuntimeObject(Record):
    id: str
    """The first 12 characters of the runtime's ID."""
    state: str
    """Ready or NotReady for a sandbox. Created, Running, Exited or Unknown for a container."""
    name: str | None = None
    """A container's name."""


class RuntimeEvidence(Record):
    name: str
    """containerd or cri-o."""
    reply: str
    """Answered, Silent (no answer in time), Refused (an error, or nothing listens) or Gone (no socket and no process)."""
    socket: str | None = None
    """Its socket on the node."""
    problem: str | None = None
    """Why it gave no answer, or why it calls itself not ready."""
    sandboxes: list[RuntimeObject] = []
    """The pod's sandboxes."""
    containers: list[RuntimeObject] = []
    """The pod's containers, running ones first."""

    def __post_init__(self) -> None:
        self.problem = self.problem and mask(self.problem)


class Holder(Record):
    pid: int
    """The process ID on the node."""
    command: str
    """The kernel's short name."""
    mount: str
    """The mount point that it keeps busy."""
    through: str
    """WorkingDirectory, Root, Program, OpenFile or Mapping."""
    unit: str | None = None
    """Its systemd unit, where it is in no pod."""
    pod_uid: str | None = None
    """Its pod's UID."""
    pod: str | None = None
    """Its pod, as namespace/name."""


class Tracer(Record):
    tid: int
    """The thread that traces, as the traced task names it."""
    pid: int
    """Its process ID on the node."""
    command: str
    """The kernel's short name of that process."""
    unit: str | None = None
    """Its systemd unit, where it is in no pod."""
    pod_uid: str | None = None
    """Its pod's UID."""
    pod: str | None = None
    """Its pod, as namespace/name."""


class Sharing(Record):
    device: str
    """A filesystem's major:minor, or the name of a suspended device that lies under one of the pod's filesystems."""
    pods: list[str] | None = None
    """The other pods that have it mounted, as namespace/name or by UID. Absent if the search did not finish."""
    waiting_requests: int | None = None
    """For FUSE, how many requests its server has not answered."""


class MountHelper(Record):
    pid: int
    """The process ID on the node."""
    command: str
    """The kernel's short name, such as umount.nfs4 or kubelet."""
    mount: str | None = None
    """The mount point that it was given, where that is known."""
    waits_for: str | None = None
    """The kind of its wait, such as NFS."""


class PluginProcess(Record):
    pid: int
    """The process ID on the node."""
    command: str
    """The kernel's short name."""
    state: str
    """The kernel's state letter, of the thread that tells most."""
    function: str | None = None
    """The kernel function it waits in."""
    waits_for: str | None = None
    """The kind of its wait, such as NFS, or NetDevice while the kernel cannot free a network device."""
    frozen: bool = False
    """Whether its cgroup is frozen."""
    pod_uid: str | None = None
    """The UID of the pod in which it runs."""
    pod: str | None = None
    """That pod, as namespace/name."""


class NodeFault(Record):
    type: str
    """The type of the NodeUsage's condition."""
    summary: str
    """What is wrong, and who caused it."""
    quotes: list[Quote] = []
    """The lines of the kernel or of a daemon that it rests on."""
    has_remedy: bool = False
    """Whether `podthaw release node/NAME` offers anything for it."""


class Blocked(Record):
    kind: str
    """PersistentVolumeClaim, VolumeAttachment, StatefulSet or Namespace."""
    name: str
    """The object's name."""
    namespace: str | None = None
    """The object's namespace."""
    reason: str | None = None
    """What it cannot do while the pod is there."""
