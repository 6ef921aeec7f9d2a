"""What a sleeper's kernel stack says that it waits for. The system call only tells what it set out to do."""

import re

from podthaw.rules.waiting.sleepers import Sleeper
from podthaw.rules.waits import WAITS, WaitKind, starved_of_memory, wait_of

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
