"""MERGED"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from podthaw.api.inspection import Standstill, ThreadWait, WaitObject
from podthaw.api.usage import Process
from podthaw.node.members import is_infra
from podthaw.node.pool import DeadlinePool
from podthaw.node.tree import Tree
from podthaw.node.waits import WAITS, WaitKind, starved_of_memory, wait_of
from podthaw.text import clip, listing
from podthaw_sidecar.inspect.sleepers import COPIES, Call, Descriptor, Sleeper, Surveyor, read_sleeper

# MERGED: What a sleeper's kernel stack says that it waits for. The system call only tells what it set out to do.

# Any system call can be held up in one of these, before or during its own wait.
_DETOURS = (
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


def _has(symbols: re.Pattern[str], sleeper: Sleeper) -> bool:
    return any(map(symbols.match, sleeper.frames))


def detour(sleeper: Sleeper) -> str | None:
    if starved_of_memory(None, sleeper.frames):
        return "memory, since its cgroup is over its limit"
    return next((words for symbols, words in _DETOURS if _has(symbols, sleeper)), None)


def in_a_page_fault(sleeper: Sleeper) -> bool:
    return _has(_PAGE_FAULT, sleeper)


def lacks_input(sleeper: Sleeper) -> bool:
    return _has(_NO_INPUT, sleeper)


def lacks_room(sleeper: Sleeper) -> bool:
    return _has(_NO_ROOM, sleeper)


def _server_of(filesystem: str | None) -> WaitKind | None:
    remote = (wait for wait in WAITS if wait.blocker not in ("BlockDevice", "FrozenFilesystem"))
    return next((wait for wait in remote if filesystem and filesystem.startswith(wait.filesystems)), None)


def storage_wait(sleeper: Sleeper) -> WaitKind | None:
    """The filesystem or device that it waits for. A FUSE or NFS wait can be interruptible, so the state does not tell."""
    wait = wait_of(None, sleeper.frames)
    if wait is None or not wait.filesystems or _has(_IO_URING, sleeper):
        return None
    if wait.blocker == "BlockDevice" and _has(_PAGE_CACHE, sleeper) and not in_a_page_fault(sleeper):
        # A wait for a page of the cache can have no frame of the filesystem that is to fill it.
        servers = (_server_of(descriptor.filesystem) for descriptor in sleeper.descriptors)
        return next(filter(None, servers), wait)
    return wait


# MERGED: Says what each thread waits for, and whether that is a fault.

_MOST_WAITS = 30
_PRIVATE_FUTEX = 128


class Scene(NamedTuple):
    sleepers: Sequence[Sleeper]
    processes: Mapping[int, Process]  # the pod's
    stranger: Callable[[int], str | None]  # words for a process outside the pod, unless it is gone

    def name(self, pid: int) -> str | None:
        return f"{self.processes[pid].command} (PID {pid})" if pid in self.processes else self.stranger(pid)

    def owner(self, sleeper: Sleeper) -> Sleeper | None:
        is_mutex = sleeper.call == Call.FUTEX and sleeper.holder and not sleeper.woke
        same = (one for one in self.sleepers if one.pid == sleeper.pid and one.container_tid == sleeper.holder)
        return next(same, None) if is_mutex else None


Answer = tuple[WaitObject, Standstill, str]


def _thread(sleeper: Sleeper) -> str:
    return f"thread {sleeper.tid} ({sleeper.name})"


def _is_in_a_circle(sleeper: Sleeper, scene: Scene) -> bool:
    followed: set[int] = set()
    at: Sleeper | None = sleeper
    while at and at.waits_without_end and at.tid not in followed:
        followed.add(at.tid)
        at = scene.owner(at)
    return at is sleeper and bool(followed)


def _futex(sleeper: Sleeper, scene: Scene) -> Answer:
    if owner := scene.owner(sleeper):
        if _is_in_a_circle(sleeper, scene):
            return WaitObject.FUTEX, Standstill.DEADLOCKED, f"a mutex that {_thread(owner)} holds"
        return WaitObject.FUTEX, Standstill.BLOCKED, f"a mutex that {_thread(owner)} holds"
    if not sleeper.waits_without_end:
        return WaitObject.FUTEX, Standstill.RESTS, "a futex, with a timeout or with wake-ups"
    all_threads = [one for one in scene.sleepers if one.pid == sleeper.pid]
    is_hopeless = all(one.waits_without_end and one.arguments[1] & _PRIVATE_FUTEX for one in all_threads)
    if is_hopeless and len(all_threads) == scene.processes[sleeper.pid].threads > 1:
        return WaitObject.FUTEX, Standstill.DEADLOCKED, "a futex that no thread is left to wake"
    return WaitObject.FUTEX, Standstill.UNCLEAR, "a futex that never woke"


def _peer(descriptor: Descriptor, scene: Scene) -> str:
    socket, other = descriptor.socket, scene.name(descriptor.other_end) if descriptor.other_end else None
    address = socket.peer or socket.local if socket else None
    return ", which is ".join(filter(None, [address, other])) or "a Unix socket"


def _serves(descriptor: Descriptor) -> bool:
    socket = descriptor.socket
    return socket is not None and (socket.listens or socket.accepted)


def _input(descriptors: Sequence[Descriptor], scene: Scene) -> Answer:
    if listening := [d.socket.local for d in descriptors if d.socket and d.socket.listens]:
        return WaitObject.SOCKET, Standstill.WAITS_FOR_WORK, f"clients on {listing(listening)}"
    if clients := [_peer(d, scene) for d in descriptors if _serves(d)]:
        return WaitObject.SOCKET, Standstill.WAITS_FOR_WORK, f"a request from its client {listing(clients)}"
    # An event loop watches a socket or a pipe of its own, by which it is woken.
    peers = [d for d in descriptors if d.socket and (d.socket.peer or len(descriptors) == 1)]
    if peers:
        return WaitObject.SOCKET, Standstill.UNCLEAR, f"data from {listing(_peer(d, scene) for d in peers)}"
    if len(descriptors) == 1 and descriptors[0].target.startswith("pipe:"):
        writer = descriptors[0].other_end and scene.name(descriptors[0].other_end)
        return WaitObject.PIPE, Standstill.UNCLEAR, f"a pipe that {writer or 'no other process of the pod'} writes to"
    if len(descriptors) == 1 and descriptors[0].target.startswith("/"):
        return WaitObject.OTHER, Standstill.UNCLEAR, f"input from {descriptors[0].target}"
    return WaitObject.OTHER, Standstill.RESTS, "an event or a timer"


def _held_up(sleeper: Sleeper) -> Standstill:
    return Standstill.UNCLEAR if sleeper.woke else Standstill.BLOCKED


def _output(sleeper: Sleeper, descriptor: Descriptor, scene: Scene) -> Answer:
    standstill = _held_up(sleeper)
    if descriptor.socket:
        what = "accept its connection" if sleeper.call == Call.CONNECT else "read what it has sent"
        return WaitObject.SOCKET, standstill, f"{_peer(descriptor, scene)} to {what}"
    if descriptor.target.startswith("pipe:"):
        reader = (descriptor.other_end and scene.name(descriptor.other_end)) or "a reader outside the pod"
        return WaitObject.PIPE, standstill, f"{reader} to empty a full pipe"
    return WaitObject.OTHER, standstill, f"a write to {descriptor.target}"


def _copy(sleeper: Sleeper, scene: Scene) -> Answer:
    source, destination = sleeper.descriptors
    if lacks_input(sleeper):
        return _input([source], scene)
    if lacks_room(sleeper):
        return _output(sleeper, destination, scene)
    ends = [_peer(end, scene) if end.socket else end.target or "a closed file" for end in (source, destination)]
    return WaitObject.OTHER, Standstill.UNCLEAR, f"either end of a copy from {ends[0]} to {ends[1]}"


def _file_lock(sleeper: Sleeper, scene: Scene) -> Answer:
    file = sleeper.descriptors[0].target if sleeper.descriptors else "a file"
    holder = sleeper.holder and scene.name(sleeper.holder)
    if not holder and (wait := storage_wait(sleeper)):
        return WaitObject.FILE_LOCK, Standstill.BLOCKED, f"{wait.waiting_for} to grant a lock on {file}"
    words = f"a lock on {file} that {holder or 'a process that could not be found'} holds"
    return WaitObject.FILE_LOCK, Standstill.BLOCKED, words


def _by_stack(sleeper: Sleeper) -> Answer | None:
    """None where nothing in the stack speaks against the wait that the system call suggests."""
    function = sleeper.function or next(iter(sleeper.stack), "an unknown function")
    if words := detour(sleeper):
        return WaitObject.OTHER, _held_up(sleeper), words
    if wait := storage_wait(sleeper):
        files = [d.target for d in sleeper.descriptors if d.filesystem and d.filesystem.startswith(wait.filesystems)]
        on = f" on {listing(files)}" if files and not in_a_page_fault(sleeper) else ""
        return WaitObject.DISK, _held_up(sleeper), f"{wait.waiting_for}, in {function}{on}"
    if sleeper.state == "D" or in_a_page_fault(sleeper):
        wait = wait_of(None, sleeper.frames)
        return WaitObject.OTHER, _held_up(sleeper), f"{wait.waiting_for if wait else 'the kernel'}, in {function}"
    return None


def _answer(sleeper: Sleeper, scene: Scene) -> Answer | None:
    call, descriptors = sleeper.call, sleeper.descriptors
    if sleeper.state in "Tt":
        return WaitObject.OTHER, Standstill.BLOCKED, "SIGCONT, since it is stopped"
    if sleeper.waits_for_a_file_lock and sleeper.state == "S" and not detour(sleeper):
        return _file_lock(sleeper, scene)
    if answer := _by_stack(sleeper):
        return answer
    if call is None:
        return None
    if call in COPIES:
        return _copy(sleeper, scene)
    if call == Call.FUTEX:
        return _futex(sleeper, scene)
    if call == Call.CHILD:
        children = (scene.name(p.pid) or "" for p in scene.processes.values() if p.ppid == sleeper.pid)
        return WaitObject.CHILD, Standstill.RESTS, f"its child {listing(children)}".strip()
    if call in (Call.WRITE, Call.CONNECT) and descriptors:
        return _output(sleeper, descriptors[0], scene)
    if call in (Call.READ, Call.ACCEPT, Call.POLL, Call.SELECT, Call.EPOLL):
        return _input(descriptors, scene)
    if call == Call.SLEEP:
        return WaitObject.OTHER, Standstill.RESTS, "a timer or a signal"
    return WaitObject.OTHER, Standstill.UNCLEAR, f"something in {sleeper.function or 'the kernel'}"


def thread_waits(scene: Scene) -> list[ThreadWait]:
    """The gravest first. The threads of a process that wait for the same thing are one entry."""
    found: dict[tuple[int, str], ThreadWait] = {}
    for sleeper in sorted(scene.sleepers, key=lambda sleeper: sleeper.tid):
        if sleeper.pid in scene.processes and (answer := _answer(sleeper, scene)):
            kind, standstill, words = answer
            command = scene.processes[sleeper.pid].command
            wait = ThreadWait(sleeper.pid, command, sleeper.tid, 0, kind, standstill, clip(words, 300))
            found.setdefault((sleeper.pid, words), wait).threads += 1
    gravity = [str(standstill) for standstill in Standstill]
    return sorted(found.values(), key=lambda wait: gravity.index(wait.standstill))[:_MOST_WAITS]


# MERGED: Watches what the sleeping threads of a pod wait for.

_MOST_THREADS = 1000
_READ_SECONDS = 10
_pool = DeadlinePool(4)


class WaitWatch:
    """It looks at the start and at the end. A thread whose count of switches is the same never woke in between."""

    def __init__(self, tree: Tree, processes: list[Process]) -> None:
        self._tree = tree
        self.blockers: dict[int, str] = {}  # by thread, the storage that it waited for at the end
        self._before = {sleeper.tid: sleeper for sleeper in self._read(processes, complete=False)[0]}

    def _read(self, processes: list[Process], complete: bool) -> tuple[list[Sleeper], bool]:
        own = [process for process in processes if not is_infra(self._tree, process.pid, process.command)]
        threads = [(p.pid, thread.tid) for p in own for thread in p.thread_list]
        found: list[Sleeper] = []
        deadline = time.monotonic() + _READ_SECONDS

        def read() -> bool:
            surveyor = Surveyor(self._tree, [process.pid for process in own])
            for pid, tid in threads[:_MOST_THREADS]:
                if time.monotonic() > deadline:  # nobody waits for the rest
                    return False
                if sleeper := read_sleeper(self._tree, pid, tid):
                    if complete:
                        surveyor.complete(sleeper)
                    found.append(sleeper)
            return len(threads) <= _MOST_THREADS

        is_whole = _pool.run({id(found): read}, _READ_SECONDS).get(id(found), False)
        return list(found), is_whole

    def waits(
        self, processes: list[Process], stranger: Callable[[int], str | None], notes: list[str]
    ) -> list[ThreadWait]:
        sleepers, is_whole = self._read(processes, complete=True)
        for sleeper in sleepers:
            before = self._before.get(sleeper.tid)
            sleeper.woke = before is None or before.switches is None or before.switches != sleeper.switches
            if wait := storage_wait(sleeper):
                self.blockers[sleeper.tid] = wait.blocker
        if not is_whole or any(sleeper.call is None and sleeper.state == "S" for sleeper in sleepers):
            notes.append("The waits of some threads could not be read.")
        return thread_waits(Scene(sleepers, {process.pid: process for process in processes}, stranger))
