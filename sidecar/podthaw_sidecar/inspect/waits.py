"""Says what each sleeping thread of a pod waits for, and whether that is a fault.

The system call only tells what a thread set out to do: a write to a pipe can be held up by a page fault on a hung mount.
So the kernel stack is checked first, and the call and its descriptors count only if the stack shows nothing else.

`WaitWatch` reads the threads at the start and at the end of an inspection, to tell a thread that is stuck from one that
sleeps often.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from podthaw.api.checkup import Standstill, ThreadWait, WaitObject
from podthaw.api.usage import Process
from podthaw.node.pool import DeadlinePool
from podthaw.node.roles import is_infra
from podthaw.node.tree import Tree
from podthaw.node.waits import WAITS, WaitKind, starved_of_memory, wait_of
from podthaw.text import clip, listing
from podthaw_sidecar.inspect.sleepers import COPIES, Call, Descriptor, Sleeper, WaitReader, read_sleeper

_MAX_WAITS = 30
_MAX_THREADS = 1000
_READ_SECONDS = 10
_TURN_TO_ACCEPT = "its turn to accept clients"
_PRIVATE_FUTEX = 128  # FUTEX_PRIVATE_FLAG: only a thread of the same process can wake it

# Any system call can be held up in one of these, before or during its own wait.
_INTERCEPTIONS = (
    (re.compile("do_freezer_trap|__refrigerator"), "its cgroup to be thawed"),
    (re.compile("handle_userfault"), "a userfaultfd handler to supply a page"),
    (re.compile("seccomp_do_user_notification|__seccomp_filter"), "a seccomp supervisor to allow its system call"),
    (
        re.compile("fanotify_(?:get_response|handle_event)"),
        "a fanotify listener, such as a virus scanner, to allow access",
    ),
)
_PAGE_FAULT = re.compile("handle_mm_fault")
# Where a copy waits for its source, and where for its destination. See fs/splice.c.
_NO_INPUT = re.compile(
    "pipe_wait_readable|ipipe_prep|splice_from_pipe_next|sk_wait_data|(?:sock|tcp)_splice_read|unix_stream_(?:data_wait|splice_read)"
)
_NO_ROOM = re.compile(
    "pipe_wait_writable|opipe_prep|wait_for_space|sk_stream_wait_memory|sock_alloc_send_pskb|unix_wait_for_peer"
)
_PAGE_CACHE = re.compile("folio_wait_|wait_on_page_|__folio_lock|__lock_page|balance_dirty_pages")
_IO_URING = re.compile("io_cqring_wait")  # it can sleep in io_schedule with no I/O under way

_pool = DeadlinePool(4)


def _stack_has(symbols: re.Pattern[str], sleeper: Sleeper) -> bool:
    return any(map(symbols.match, sleeper.frames))


def _interception(sleeper: Sleeper) -> str | None:
    if starved_of_memory(None, sleeper.frames):
        return "memory, since its cgroup is over its limit"
    return next((words for symbols, words in _INTERCEPTIONS if _stack_has(symbols, sleeper)), None)


def _in_page_fault(sleeper: Sleeper) -> bool:
    return _stack_has(_PAGE_FAULT, sleeper)


def _server_of(filesystem: str | None) -> WaitKind | None:
    remote = (wait for wait in WAITS if wait.blocker not in ("BlockDevice", "FrozenFilesystem"))
    return next((wait for wait in remote if filesystem and filesystem.startswith(wait.filesystems)), None)


def _storage_wait(sleeper: Sleeper) -> WaitKind | None:
    """The filesystem or device that it waits for. A FUSE or NFS wait can be interruptible, so the state does not tell."""
    wait = wait_of(None, sleeper.frames)
    if wait is None or not wait.filesystems or _stack_has(_IO_URING, sleeper):
        return None
    if wait.blocker == "BlockDevice" and _stack_has(_PAGE_CACHE, sleeper) and not _in_page_fault(sleeper):
        # A wait for a page of the cache can have no frame of the filesystem that is to fill it.
        servers = (_server_of(descriptor.filesystem) for descriptor in sleeper.descriptors)
        return next(filter(None, servers), wait)
    return wait


class PodThreads(NamedTuple):
    sleepers: Sequence[Sleeper]
    processes: Mapping[int, Process]  # the pod's
    describe_outsider: Callable[[int], str | None]  # describes a process outside the pod; None if it is gone
    # Processes that serve no port. If all their threads wait without end, they may only be waiting for a signal.
    may_idle: Collection[int] = ()

    def name(self, pid: int) -> str | None:
        return f"{self.processes[pid].command} (PID {pid})" if pid in self.processes else self.describe_outsider(pid)

    def owner(self, sleeper: Sleeper) -> Sleeper | None:
        """The sleeping thread that holds the mutex which this one waits for."""
        is_mutex = sleeper.call == Call.FUTEX and sleeper.holder and not sleeper.woke
        same = (one for one in self.sleepers if one.pid == sleeper.pid and one.container_tid == sleeper.holder)
        return next(same, None) if is_mutex else None


_Description = tuple[WaitObject, Standstill, str]  # the text follows "waits for"


def _thread(sleeper: Sleeper) -> str:
    return f"thread {sleeper.tid} ({sleeper.name})"


def _is_in_lock_cycle(sleeper: Sleeper, pod: PodThreads) -> bool:
    followed: set[int] = set()
    at: Sleeper | None = sleeper
    while at and at.waits_without_end and at.tid not in followed:
        followed.add(at.tid)
        at = pod.owner(at)
    return at is sleeper and bool(followed)


def _is_an_accept_lock(holders: Sequence[Sleeper]) -> bool:
    """Workers can take turns to accept, as in a pre-forking server. The lock's holder is then the one that sleeps in accept."""
    return len(holders) == 1 and holders[0].call == Call.ACCEPT


def _futex(sleeper: Sleeper, pod: PodThreads) -> _Description:
    if owner := pod.owner(sleeper):
        if _is_in_lock_cycle(sleeper, pod):
            return WaitObject.FUTEX, Standstill.DEADLOCKED, f"a mutex that {_thread(owner)} holds"
        if _is_an_accept_lock([owner]):
            return WaitObject.FUTEX, Standstill.WAITS_FOR_WORK, _TURN_TO_ACCEPT
        return WaitObject.FUTEX, Standstill.BLOCKED, f"a mutex that {_thread(owner)} holds"
    if not sleeper.waits_without_end:
        return WaitObject.FUTEX, Standstill.RESTS, "a futex, with a timeout or with wake-ups"
    all_threads = [one for one in pod.sleepers if one.pid == sleeper.pid]
    none_can_wake = all(one.waits_without_end and one.arguments[1] & _PRIVATE_FUTEX for one in all_threads)
    are_all_read = len(all_threads) == pod.processes[sleeper.pid].threads > 1
    if none_can_wake and are_all_read and sleeper.pid not in pod.may_idle:
        return WaitObject.FUTEX, Standstill.DEADLOCKED, "a futex that no thread is left to wake"
    return WaitObject.FUTEX, Standstill.UNCLEAR, "a futex that never woke"


def _peer(descriptor: Descriptor, pod: PodThreads) -> str:
    socket = descriptor.socket
    other = pod.name(descriptor.other_end) if descriptor.other_end else None
    address = socket.peer or socket.local if socket else None
    return ", which is ".join(filter(None, [address, other])) or "a Unix socket"


def _serves(descriptor: Descriptor) -> bool:
    socket = descriptor.socket
    return socket is not None and (socket.listens or socket.accepted)


def _input(descriptors: Sequence[Descriptor], pod: PodThreads) -> _Description:
    if listening := [d.socket.local for d in descriptors if d.socket and d.socket.listens]:
        return WaitObject.SOCKET, Standstill.WAITS_FOR_WORK, f"clients on {listing(listening)}"
    if clients := [_peer(d, pod) for d in descriptors if _serves(d)]:
        return WaitObject.SOCKET, Standstill.WAITS_FOR_WORK, f"a request from its client {listing(clients)}"
    # An event loop watches a socket or a pipe of its own, by which it is woken.
    peers = [d for d in descriptors if d.socket and (d.socket.peer or len(descriptors) == 1)]
    if peers:
        return WaitObject.SOCKET, Standstill.UNCLEAR, f"data from {listing(_peer(d, pod) for d in peers)}"
    if len(descriptors) == 1 and descriptors[0].target.startswith("pipe:"):
        writer = descriptors[0].other_end and pod.name(descriptors[0].other_end)
        return WaitObject.PIPE, Standstill.UNCLEAR, f"a pipe that {writer or 'no other process of the pod'} writes to"
    if len(descriptors) == 1 and descriptors[0].target.startswith("/"):
        return WaitObject.OTHER, Standstill.UNCLEAR, f"input from {descriptors[0].target}"
    return WaitObject.OTHER, Standstill.RESTS, "an event or a timer"


def _blocked_unless_woken(sleeper: Sleeper) -> Standstill:
    return Standstill.UNCLEAR if sleeper.woke else Standstill.BLOCKED


def _output(sleeper: Sleeper, descriptor: Descriptor, pod: PodThreads) -> _Description:
    standstill = _blocked_unless_woken(sleeper)
    if descriptor.socket:
        what = "accept its connection" if sleeper.call == Call.CONNECT else "read what it has sent"
        return WaitObject.SOCKET, standstill, f"{_peer(descriptor, pod)} to {what}"
    if descriptor.target.startswith("pipe:"):
        reader = (descriptor.other_end and pod.name(descriptor.other_end)) or "a reader outside the pod"
        return WaitObject.PIPE, standstill, f"{reader} to empty a full pipe"
    return WaitObject.OTHER, standstill, f"a write to {descriptor.target}"


def _end_of_copy(descriptor: Descriptor, pod: PodThreads) -> str:
    if descriptor.socket:
        return _peer(descriptor, pod)
    return descriptor.target or "a closed file"


def _copy(sleeper: Sleeper, pod: PodThreads) -> _Description:
    source, destination = sleeper.descriptors
    if _stack_has(_NO_INPUT, sleeper):
        return _input([source], pod)
    if _stack_has(_NO_ROOM, sleeper):
        return _output(sleeper, destination, pod)
    ends = f"from {_end_of_copy(source, pod)} to {_end_of_copy(destination, pod)}"
    return WaitObject.OTHER, Standstill.UNCLEAR, f"either end of a copy {ends}"


def _file_lock(sleeper: Sleeper, pod: PodThreads) -> _Description:
    if _is_an_accept_lock([one for one in pod.sleepers if one.pid == sleeper.holder]):
        return WaitObject.FILE_LOCK, Standstill.WAITS_FOR_WORK, _TURN_TO_ACCEPT
    file = sleeper.descriptors[0].target if sleeper.descriptors else "a file"
    holder = sleeper.holder and pod.name(sleeper.holder)
    if not holder and (wait := _storage_wait(sleeper)):
        return WaitObject.FILE_LOCK, Standstill.BLOCKED, f"{wait.waiting_for} to grant a lock on {file}"
    words = f"a lock on {file} that {holder or 'a process that could not be found'} holds"
    return WaitObject.FILE_LOCK, Standstill.BLOCKED, words


def _by_stack(sleeper: Sleeper) -> _Description | None:
    """The wait that the kernel stack shows. None if the stack does not contradict the system call."""
    function = sleeper.function or next(iter(sleeper.stack), "an unknown function")
    if words := _interception(sleeper):
        return WaitObject.OTHER, _blocked_unless_woken(sleeper), words
    if wait := _storage_wait(sleeper):
        files = [d.target for d in sleeper.descriptors if d.filesystem and d.filesystem.startswith(wait.filesystems)]
        on = f" on {listing(files)}" if files and not _in_page_fault(sleeper) else ""
        return WaitObject.DISK, _blocked_unless_woken(sleeper), f"{wait.waiting_for}, in {function}{on}"
    if sleeper.state == "D" or _in_page_fault(sleeper):
        wait = wait_of(None, sleeper.frames)
        return (
            WaitObject.OTHER,
            _blocked_unless_woken(sleeper),
            f"{wait.waiting_for if wait else 'the kernel'}, in {function}",
        )
    return None


def _describe(sleeper: Sleeper, pod: PodThreads) -> _Description | None:
    call, descriptors = sleeper.call, sleeper.descriptors
    if sleeper.state in "Tt":
        return WaitObject.OTHER, Standstill.BLOCKED, "SIGCONT, since it is stopped"
    if sleeper.waits_for_a_file_lock and sleeper.state == "S" and not _interception(sleeper):
        return _file_lock(sleeper, pod)
    if description := _by_stack(sleeper):
        return description
    if call is None:
        return None
    if call in COPIES:
        return _copy(sleeper, pod)
    if call == Call.FUTEX:
        return _futex(sleeper, pod)
    if call == Call.CHILD:
        children = (pod.name(p.pid) or "" for p in pod.processes.values() if p.ppid == sleeper.pid)
        return WaitObject.CHILD, Standstill.RESTS, f"its child {listing(children)}".strip()
    if call in (Call.WRITE, Call.CONNECT) and descriptors:
        return _output(sleeper, descriptors[0], pod)
    if call in (Call.READ, Call.ACCEPT, Call.POLL, Call.SELECT, Call.EPOLL):
        return _input(descriptors, pod)
    if call == Call.SLEEP:
        return WaitObject.OTHER, Standstill.RESTS, "a timer or a signal"
    return WaitObject.OTHER, Standstill.UNCLEAR, f"something in {sleeper.function or 'the kernel'}"


def thread_waits(pod: PodThreads) -> list[ThreadWait]:
    """The gravest first. The threads of a process that wait for the same thing are one entry."""
    found: dict[tuple[int, str], ThreadWait] = {}
    for sleeper in sorted(pod.sleepers, key=lambda sleeper: sleeper.tid):
        if sleeper.pid in pod.processes and (description := _describe(sleeper, pod)):
            kind, standstill, words = description
            command = pod.processes[sleeper.pid].command
            wait = ThreadWait(sleeper.pid, command, sleeper.tid, 0, kind, standstill, clip(words, 300))
            found.setdefault((sleeper.pid, words), wait).threads += 1
    severity = [str(standstill) for standstill in Standstill]
    return sorted(found.values(), key=lambda wait: severity.index(wait.standstill))[:_MAX_WAITS]


class WaitWatch:
    """A thread whose count of context switches is the same at both reads never woke in between."""

    def __init__(self, tree: Tree, processes: list[Process]) -> None:
        self._tree = tree
        self.blockers: dict[int, str] = {}  # by thread, the storage that it waited for at the end
        self._before = {sleeper.tid: sleeper for sleeper in self._read(processes, complete=False)[0]}

    def _read(self, processes: list[Process], complete: bool) -> tuple[list[Sleeper], bool]:
        """The sleeping threads, and whether every thread was read."""
        own = [process for process in processes if not is_infra(self._tree, process.pid, process.command)]
        threads = [(p.pid, thread.tid) for p in own for thread in p.thread_list]
        found: list[Sleeper] = []
        deadline = time.monotonic() + _READ_SECONDS

        def read() -> bool:
            reader = WaitReader(self._tree, [process.pid for process in own])
            for pid, tid in threads[:_MAX_THREADS]:
                if time.monotonic() > deadline:  # the caller has stopped waiting
                    return False
                if sleeper := read_sleeper(self._tree, pid, tid):
                    if complete:
                        reader.complete(sleeper)
                    found.append(sleeper)
            return len(threads) <= _MAX_THREADS

        is_whole = _pool.run({id(found): read}, _READ_SECONDS).get(id(found), False)
        return list(found), is_whole

    def waits(
        self, processes: list[Process], describe_outsider: Callable[[int], str | None], notes: list[str]
    ) -> list[ThreadWait]:
        sleepers, is_whole = self._read(processes, complete=True)
        for sleeper in sleepers:
            before = self._before.get(sleeper.tid)
            sleeper.woke = before is None or before.switches is None or before.switches != sleeper.switches
            if wait := _storage_wait(sleeper):
                self.blockers[sleeper.tid] = wait.blocker
        if not is_whole or any(sleeper.call is None and sleeper.state == "S" for sleeper in sleepers):
            notes.append("The waits of some threads could not be read.")
        return thread_waits(PodThreads(sleepers, {process.pid: process for process in processes}, describe_outsider))
