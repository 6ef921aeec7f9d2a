"""One process of a container that was asked to stop, with what it does about signals."""

from msgspec import Struct


class SignalMasks(Struct, frozen=True):
    """Bit n - 1 stands for signal n."""

    caught: int
    ignored: int
    blocked: int  # by the process's first thread
    pending: int


class StoppingProcess(Struct, frozen=True):
    pid: int
    ppid: int | None
    command: str
    state: str
    masks: SignalMasks | None
    started_at: float | None = None  # since boot
    is_first: bool = False  # the one that the runtime signals
    is_pid_1: bool = False  # false even for the first, with shareProcessNamespace or hostPID
    from_exec: bool = False  # part of a hook, a probe or `kubectl exec`
    in_sigwait: bool = False  # its masks then hide the signals that it waits for
    kill_pending: bool = False
    is_sandbox_runtime: bool = False  # gVisor or Kata, which hide the container's own processes
