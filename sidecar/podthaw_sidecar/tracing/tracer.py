"""The tracepoints that podthaw follows, on every CPU, and their records.

    signal_generate       a process sends a signal that can end another           wakes the reader
    signal_generate       a child of a container's shim or conmon has died         waits in the queue
    signal_deliver        a signal that dumps core finds no handler                wakes the reader
    sched_process_exit    any thread ends                                          is searched when needed

The kernel filters the first three, so that timers, Go's SIGURG and the faults that a JVM handles never get here. The last
is there because `kill` and `runc kill` are gone before their names can be read, and a SIGKILL's target too.

A tracepoint's own PIDs are the machine's, and are called `kernel_pid` here. perf adds the running task's PID as we see it.
They differ where the node is a container, as in kind.
"""

import errno
import os
import resource
import select
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from signal import Signals
from typing import NamedTuple, Self

from podthaw.node import parse
from podthaw_sidecar.tracing import perf_events as perf
from podthaw_sidecar.tracing.perf_events import Option, Sample, Tracepoint

_BYTES_FOR_ALL_CPUS = 512 << 10  # of each of the two rings
_MIN_RING_BYTES, _MAX_RING_BYTES = 16 << 10, 64 << 10
_DESCRIPTORS_PER_CPU = 6  # four events, and mmap's copies of two
_INT = struct.Struct("=i")
_EXIT = struct.Struct("=IIIIQ")  # the process, its parent, their threads, and the time
_SI_KERNEL_AND_FAULTS = 1  # a signal's code from here on says that the kernel raised it
_CLD_EXITED, _CLD_DUMPED = 1, 3
_TRACE_SIGNAL_IGNORED = 1


def _one_of(*names: str) -> str:
    return "(" + " || ".join(f"sig == {Signals[name].value}" for name in names) + ")"


# By kill, sigqueue or tkill. An image can name any stop signal, so all of the runtime's count. COMM is the sender's.
# crun executes a sealed copy of itself through descriptor 3, and the kernel can name it after that.
_SENT = (
    "(code == 0 || code == -1 || code == -6) && ("
    + _one_of("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGABRT", "SIGSEGV")
    + f' || (sig != {Signals.SIGURG.value} && (COMM == "runc" || COMM == "crun" || COMM == "3" || COMM == "crio")))'
)
_REAPED = (
    f"sig == {Signals.SIGCHLD.value} && code <= {_CLD_DUMPED}"
    ' && (comm == "containerd-shim" || comm == "conmon") && COMM != "runc" && COMM != "crun"'
)
_FATAL = "sa_handler == 0 && " + _one_of(
    "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP", "SIGSYS", "SIGXCPU", "SIGXFSZ"
)


class Task(NamedTuple):
    """The thread that was running at a tracepoint."""

    pid: int  # of its process. 0 outside our PID namespace
    kernel_pid: int  # of the thread
    cgroup_id: int | None


class Sent(NamedTuple):
    at: float  # seconds since boot, as all times here
    sender: Task
    number: int
    target_kernel_pid: int
    target_command: str
    was_dropped: bool


class Reaped(NamedTuple):
    """The death of a container's first process, or of one that an exec started."""

    at: float
    task: Task
    was_killed: bool


class Fatal(NamedTuple):
    at: float
    task: Task
    number: int
    from_kernel: bool


class NewCgroup(NamedTuple):
    id: int
    path: str


class Lost(NamedTuple):
    """Records were dropped, at some time up to now."""


class Exited(NamedTuple):
    task: Task
    command: str


Traced = Sent | Reaped | Fatal | NewCgroup | Lost


def _integer(sample: Sample, tracepoint: Tracepoint, field: str) -> int:
    value: int = _INT.unpack_from(sample.data, tracepoint.offsets[field])[0]
    return value


def _command(sample: Sample, tracepoint: Tracepoint) -> str:
    start = tracepoint.offsets["comm"]
    return parse.text(sample.data[start : start + 16].partition(b"\0")[0])


def _task(sample: Sample, tracepoint: Tracepoint) -> Task:
    return Task(sample.pid, _integer(sample, tracepoint, "common_pid"), sample.cgroup_id)


def _suspended_seconds() -> float:
    """perf's clock stands still while the machine is suspended, and the sampler's does not."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


def _allow_more_descriptors(more: int) -> None:
    """The sampler counts on the usual 1,024 for itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 1024 + more), hard), hard))


class Tracer:
    """Raises an OSError if the kernel does not allow it. With `pid`, it traces only that process and its later children."""

    def __init__(self, node_root: str, pid: int = -1) -> None:
        with perf.tracefs(node_root) as folder:
            fields = ("sig", "code", "comm", "pid", "result")
            self._generate = perf.read_tracepoint(folder, "signal/signal_generate", fields)
            self._deliver = perf.read_tracepoint(folder, "signal/signal_deliver", ("sig", "code"))
            self._exit = perf.read_tracepoint(folder, "sched/sched_process_exit", ("comm", "pid"))
        self._pid = pid
        self._knows_cgroups = True
        self._queues: list[perf.Queue] = []
        self._recorders: list[perf.FlightRecorder] = []
        self._poll = select.poll()
        cpus = os.sysconf("SC_NPROCESSORS_CONF")
        _allow_more_descriptors(_DESCRIPTORS_PER_CPU * cpus)
        size = min(max(_BYTES_FOR_ALL_CPUS // (os.cpu_count() or 1), _MIN_RING_BYTES), _MAX_RING_BYTES)
        with ExitStack() as self._cleanup:
            for cpu in range(cpus):
                try:
                    self._follow(cpu, size)
                except OSError as error:
                    if error.errno != errno.ENODEV:  # which says that the CPU is offline
                        raise
            self._cleanup = self._cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _open(self, tracepoint: Tracepoint, cpu: int, options: Option = Option.NONE, wakes: bool = False) -> int:
        if self._pid != -1:
            options |= Option.INHERIT
        if not self._knows_cgroups:
            options &= ~Option.NEW_CGROUPS
        try:
            event = perf.open_event(tracepoint, cpu, self._pid, options, self._knows_cgroups, wakes)
        except OSError as error:
            if error.errno != errno.EINVAL or not self._knows_cgroups:
                raise
            self._knows_cgroups = False
            return self._open(tracepoint, cpu, options, wakes)
        self._cleanup.callback(os.close, event)
        return event

    def _follow(self, cpu: int, size: int) -> None:
        sent = self._open(self._generate, cpu, Option.NEW_CGROUPS, wakes=True)
        self._queues.append(perf.Queue(sent, size))
        self._cleanup.callback(self._queues[-1].memory.close)
        exits = self._open(self._exit, cpu, Option.TASKS)
        self._recorders.append(perf.FlightRecorder(exits, size))
        self._cleanup.callback(self._recorders[-1].memory.close)
        perf.start_event(exits)
        perf.start_event(sent, _SENT)
        perf.start_event(self._open(self._generate, cpu), _REAPED, into=sent)
        perf.start_event(self._open(self._deliver, cpu, wakes=True), _FATAL, into=sent)
        self._poll.register(sent, select.POLLIN)

    def wait(self, seconds: float) -> None:
        self._poll.poll(1000 * seconds)

    def take(self) -> list[Traced]:
        """The new records: first those with no time, and then the oldest first."""
        suspended = _suspended_seconds()
        untimed: dict[Traced, None] = {}
        timed = []
        for queue in self._queues:
            records, was_full = queue.take()
            for kind, record in records:
                if kind == perf.RECORD_SAMPLE:
                    timed.append(self._decode(perf.parse_sample(record), suspended))
                elif kind == perf.RECORD_CGROUP:
                    path = parse.text(record[16:].partition(b"\0")[0])
                    untimed[NewCgroup(struct.unpack_from("=Q", record, 8)[0], path)] = None
            if was_full:
                untimed[Lost()] = None
        return [*untimed, *sorted(timed, key=lambda traced: traced.at)]

    def _decode(self, sample: Sample, suspended: float) -> Sent | Reaped | Fatal:
        is_delivery = struct.unpack_from("=H", sample.data)[0] == self._deliver.id
        tracepoint = self._deliver if is_delivery else self._generate
        at, task = sample.at + suspended, _task(sample, tracepoint)
        number, code = _integer(sample, tracepoint, "sig"), _integer(sample, tracepoint, "code")
        if is_delivery:
            return Fatal(at, task, number, code >= _SI_KERNEL_AND_FAULTS)
        if number == Signals.SIGCHLD and code >= _CLD_EXITED:
            return Reaped(at, task, code != _CLD_EXITED)
        was_dropped = _integer(sample, tracepoint, "result") == _TRACE_SIGNAL_IGNORED
        return Sent(at, task, number, _integer(sample, tracepoint, "pid"), _command(sample, tracepoint), was_dropped)

    def _recorded(self, kind: int, offset: int, pid: int) -> Iterator[bytes]:
        for recorder in self._recorders:
            yield from recorder.find(kind, offset, _INT.pack(pid))

    def _first_exit(self, offset: int, pid: int, since: float) -> Exited | None:
        samples = map(perf.parse_sample, self._recorded(perf.RECORD_SAMPLE, offset, pid))
        since -= _suspended_seconds() + 0.001
        sample = min((one for one in samples if one.at >= since), key=lambda one: one.at, default=None)
        return sample and Exited(_task(sample, self._exit), _command(sample, self._exit))

    def thread_exit(self, kernel_pid: int, since: float) -> Exited | None:
        """None if that thread has not ended since then, or so many others have that its record is overwritten."""
        return self._first_exit(perf.SAMPLE_DATA + self._exit.offsets["pid"], kernel_pid, since)

    def process_exit(self, pid: int, since: float) -> Exited | None:
        """The same for a process's main thread, by its PID as we see it."""
        return self._first_exit(perf.HEADER.size + _INT.size, pid, since)

    def parent_at_exit(self, pid: int, since: float) -> int | None:
        since -= _suspended_seconds() + 0.001
        for record in self._recorded(perf.RECORD_EXIT, perf.HEADER.size, pid):
            _, parent, _, _, nanoseconds = _EXIT.unpack_from(record, perf.HEADER.size)
            if nanoseconds / 1e9 >= since and parent not in (0, pid):  # before Linux 5.8 it is the process itself
                return int(parent)
        return None
