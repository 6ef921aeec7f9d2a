"""What is read about threads that sleep."""

from enum import Enum, auto

from msgspec import Struct


class Call(Enum):
    """System calls, by what they wait for."""

    READ = auto()
    WRITE = auto()
    SENDFILE = auto()
    SPLICE = auto()  # and copy_file_range, whose arguments lie the same
    TEE = auto()
    ACCEPT = auto()
    CONNECT = auto()
    FLOCK = auto()
    FCNTL = auto()
    FUTEX = auto()
    CHILD = auto()
    POLL = auto()
    SELECT = auto()
    EPOLL = auto()
    SLEEP = auto()
    OTHER = auto()


# The calls that wait on either of two descriptors, and which arguments are their source and their destination.
COPIES = {Call.SENDFILE: (1, 0), Call.SPLICE: (0, 2), Call.TEE: (0, 1)}


class Socket(Struct, frozen=True):
    protocol: str  # tcp, udp or unix
    local: str
    peer: str | None = None
    listens: bool = False
    accepted: bool = False  # so the pod is the server


class Descriptor(Struct, frozen=True):
    target: str  # of its link
    socket: Socket | None = None
    other_end: int | None = None  # the PID, where that is in the pod
    filesystem: str | None = None  # its type, for a file


class Sleeper(Struct):
    pid: int
    tid: int
    name: str
    state: str
    switches: int | None
    container_tid: int | None = None
    call: Call | None = None  # None where it could not be read
    arguments: tuple[int, ...] = ()
    function: str | None = None  # in the kernel
    stack: tuple[str, ...] = ()  # in the kernel, the innermost first
    descriptors: tuple[Descriptor, ...] = ()  # those that it waits on; of a copy, its source and its destination
    holder: int | None = None  # of a file lock, a PID; of a mutex, a thread's ID in the container
    woke: bool = True  # while it was watched

    @property
    def frames(self) -> tuple[str, ...]:
        """Its kernel stack, or where that cannot be read, only the innermost function."""
        return self.stack or ((self.function,) if self.function else ())

    @property
    def waits_for_a_file_lock(self) -> bool:
        return self.call == Call.FLOCK or (self.call == Call.FCNTL and self.arguments[1] in (7, 38))  # F_(OFD_)SETLKW

    @property
    def waits_without_end(self) -> bool:
        """On a futex, with no timeout."""
        return self.call == Call.FUTEX and not self.arguments[3] and not self.woke
