"""What is read about threads that sleep."""

from enum import Enum, auto

from msgspec import Struct


class Call(Enum):
    """System calls, by what they wait for."""

    READ = auto()
    WRITE = auto()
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
    descriptors: tuple[Descriptor, ...] = ()  # those that it waits on
    holder: int | None = None  # of a file lock, a PID; of a mutex, a thread's ID in the container
    woke: bool = True  # while it was watched

    @property
    def waits_for_a_file_lock(self) -> bool:
        return self.call == Call.FLOCK or (self.call == Call.FCNTL and self.arguments[1] in (7, 38))  # F_(OFD_)SETLKW

    @property
    def waits_without_end(self) -> bool:
        """On a futex, with no timeout."""
        return self.call == Call.FUTEX and not self.arguments[3] and not self.woke
