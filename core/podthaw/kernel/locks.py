"""Who holds the file lock that a process waits for, from /proc/locks."""

import re
from collections.abc import Iterable

# A waiter is listed below the lock that blocks it, under the same number.
_LOCK = re.compile(rb"^(\d+): +(-> +)?\w+ +\w+ +\w+ +(-?\d+) +([0-9a-f]+:[0-9a-f]+:(\d+)) ", re.MULTILINE)
_MOST_LINES = 20_000


def contended(lines: Iterable[bytes]) -> bytes:
    """Only the locks that something waits for, with their waiters. A pod can hold any number of others."""
    kept: list[bytes] = []
    held: list[bytes] = []
    for line in lines:
        if b"->" not in line:
            held = [line]
        elif len(kept) < _MOST_LINES:
            kept += [*held, line]
            held = []
    return b"".join(kept)


def blocking_lock(locks: bytes, pid: int, inode: int | None) -> tuple[int, bytes] | None:
    """The PID that took it, which is -1 for a lock that belongs to an open file, and the file's device and inode."""
    rows = _LOCK.findall(locks)
    waiting = [row for row in rows if row[1] and int(row[2]) in (pid, -1)]
    own = [row for row in waiting if int(row[4]) == inode] or [row for row in waiting if int(row[2]) == pid]
    held = (row for row in rows if not row[1] and row[0] == own[0][0]) if len({row[3] for row in own}) == 1 else ()
    return next(((int(row[2]), row[3]) for row in held), None)


def holds(fdinfo: bytes, file: bytes) -> bool:
    return any(line.startswith(b"lock:") and b" %b " % file in line for line in fdinfo.splitlines())
