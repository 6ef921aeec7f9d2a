"""What the kernel's tracepoints told of one container: the signals that its processes got, and how its first process died.

Times are seconds since boot. A PID is the node's, except `kernel_pid`, which differs where the node is a container.
"""

from msgspec import Struct


class SignalSender(Struct, frozen=True):
    pid: int | None  # None for a process outside the node's PID namespace
    command: str | None = None
    parent: str | None = None  # its short name
    cgroup: str | None = None  # its path
    pod_uid: str | None = None  # as in the cgroup's name
    container_id: str | None = None
    is_runtime: bool = False  # runc, crun, a shim or the runtime, outside any pod


class SentSignal(Struct, frozen=True):
    """One that a process sent. Those of the kernel, such as an OOM kill's, are not traced."""

    at: float
    number: int
    sender: SignalSender
    command: str  # the target's
    pid: int | None
    to_init: bool  # the target is the container's first process
    was_dropped: bool  # the target ignores it, or is a PID 1 with no handler for it


class FatalSignal(Struct, frozen=True):
    """A signal that dumps core, such as SIGSEGV or SIGABRT, and that reached a process with no handler for it."""

    at: float
    number: int
    from_kernel: bool  # so it is a real fault, and was not sent
    pid: int | None
    kernel_pid: int  # of the thread, as the kernel's log has it
    to_init: bool


class ContainerSignals(Struct, frozen=True):
    sent: tuple[SentSignal, ...] = ()  # the oldest first
    fatal: tuple[FatalSignal, ...] = ()
    ended_at: float | None = None  # when its first process died. None if that was not seen
    init_was_killed: bool | None = None  # by a signal. False if it called exit, whatever the code
    is_complete: bool = True  # False if records were lost near its end, so that a missing signal proves nothing
