"""What `node.hangs` has found of one pod: threads that wait too long, a mount that never finishes, and dead mounts."""

from enum import StrEnum

from msgspec import Struct

from podthaw.api.stuck import Evidence, MountEvidence


class PodMount(Struct, frozen=True):
    """A filesystem that a pod uses."""

    on_node: MountEvidence  # with the container's own path, if the node does not have it mounted
    path_in_container: str | None = None
    volume: str | None = None  # the pod's name for it, or its PersistentVolume's. A hostPath volume has none
    is_on_node: bool = True  # if not, a container that restarts gets whatever the node has there now


class FuseServer(Struct, frozen=True):
    pid: int
    command: str
    state: str
    pod_uid: str | None = None


class Hang(Struct, frozen=True):
    since: float  # when its threads were first seen in this wait
    evidence: Evidence  # those threads, and the filesystems and devices that they can be waiting for
    mounts: list[PodMount] = []  # the same filesystems
    container_ids: dict[int, str | None] = {}  # by TID
    process_names: dict[int, str] = {}  # by PID, since a thread can have a name of its own
    fuse_server: FuseServer | None = None
    is_brief: bool = False  # a recording was too short to show that the wait lasts


class HungMount(Struct, frozen=True):
    """A process of the node that keeps the pod from getting a volume."""

    since: float
    pid: int
    command: str
    volume: str | None
    function: str | None  # of the kernel, in which it waits
    server: str | None
    is_kubelet: bool = False
    is_of_a_csi_driver: bool = False


class MountFault(StrEnum):
    """The reasons of the condition DeadMount."""

    DISCONNECTED = "Disconnected"
    STALE = "StaleHandle"
    UNANSWERED = "Unanswered"
    SHUT_DOWN = "ShutDown"
    READ_ONLY = "ReadOnly"


class DeadMount(Struct, frozen=True):
    mount: PodMount
    fault: MountFault
    since: float


class Hangs(Struct, frozen=True):
    at: float = 0  # set only if something was found, so that all healthy readings are equal
    hang: Hang | None = None
    hung_mount: HungMount | None = None
    dead_mounts: tuple[DeadMount, ...] = ()
    threads_checked: bool = False
    mounts_checked: bool = False

    @property
    def found(self) -> tuple[object, ...]:
        """What it found, without the details that change from one reading to the next."""
        return self.hang is not None, self.hung_mount is not None, [dead.fault for dead in self.dead_mounts]
