"""What is known of the kubelet and the runtime: the facts behind KubeletUnhealthy and RuntimeUnhealthy.

Times are seconds since boot.
"""

from enum import StrEnum

from podthaw.api.evidence import Quote, Tracer
from podthaw.api.record import Record
from podthaw.api.stuck import NodeServices


class Trouble(StrEnum):
    DEAD = "Dead"  # it has no process
    RESTARTING = "Restarting"  # it ends and is started again, over and over
    STOPPED = "Stopped"  # by a signal
    TRACED = "Traced"  # stopped by a tracer, which SIGCONT does not undo
    FROZEN = "Frozen"  # with its cgroup
    HUNG = "Hung"  # a runtime that leaves a call unanswered, or a kubelet that neither reads nor writes
    STARVED = "Starved"  # the same, but it waits for a CPU
    NOT_SERVING = "NotServing"  # a runtime that runs, and refuses CRI calls
    NO_HEARTBEAT = "NoHeartbeat"  # a kubelet that runs, and does not renew its Lease


class UnitState(Record):
    """As `systemctl show` gives it."""

    load: str = ""  # loaded, masked or not-found
    active: str = ""  # such as active, activating, inactive or failed
    result: str = ""  # such as success, exit-code, signal, oom-kill or start-limit-hit
    restarts: int | None = None  # automatic ones, since it was last started by hand
    exit_code: int | None = None  # of its main process, if that has ended
    signal: int | None = None  # that killed it
    ended_at: float | None = None


class DaemonLog(Record):
    """What the end of a daemon's log says."""

    error: Quote | None = None  # the one that ended it, or else its last
    is_fatal: bool = False  # the error ended it
    exit_code: int | None = None  # at its last end, by systemd's own lines
    signal: int | None = None
    oom_killed: bool = False
    stopped_on_request: bool = False  # its last end followed a stop job, as from `systemctl stop`
    restarts: int = 0  # automatic ones of the last ten minutes
    unread: str | None = None  # why there is no log


class KernelWait(Record):
    threads: int
    wchan: str | None = None
    stack: list[str] = []


class Daemon(Record):
    command: str  # such as kubelet, k3s-agent, containerd or crio
    pid: int | None = None  # absent if it has no process
    unit: str | None = None  # the systemd service that runs it, or ran it
    trouble: str | None = None  # a Trouble, once it has lasted long enough to be sure
    suspected: bool = False  # something is amiss, which may yet prove to be an ordinary restart or a slow moment
    since: float | None = None
    recovered_at: float | None = None  # when it was last amiss, if it is well now
    restarts: int = 0  # in the last ten minutes
    tracer: Tracer | None = None
    frozen_cgroup: str | None = None  # the one that was frozen itself, in the freezer's hierarchy
    wait: KernelWait | None = None  # the most telling one among its threads
    socket: str | None = None  # a runtime's
    refusal: str | None = None  # why that socket takes no call
    unit_state: UnitState | None = None
    log: DaemonLog | None = None


class DaemonFacts(Record):
    kubelet: Daemon | None = None  # absent if it was never found, so that nothing is known
    runtime: Daemon | None = None
    services: NodeServices | None = None
    is_cgroup_v2: bool = True
