"""Signals processes by pidfd, so that a reused PID is never hit."""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress

from podthaw.kernel.deadline_tree import DeadlineTree
from podthaw.kernel.tasks import read_status
from podthaw.kernel.tree import LiveTree
from podthaw.rules.samples import Status


def signal_if(
    pids: Iterable[int], still_meant: Callable[[], Collection[int]], number: int = signal.SIGKILL
) -> set[int]:
    """A pidfd pins a process. If its PID is still meant after that, the process is the right one or is dead."""
    signalled = set()
    with ExitStack() as stack:
        pinned = {}
        for pid in pids:
            with suppress(ProcessLookupError):
                pinned[pid] = os.pidfd_open(pid)
                stack.callback(os.close, pinned[pid])
        for pid in pinned.keys() & set(still_meant()):
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pinned[pid], number)
                signalled.add(pid)
    return signalled


def status_of(tree: LiveTree, pid: int) -> Status | None:
    return read_status(DeadlineTree(tree), pid, pid)


def lives(tree: LiveTree, pid: int) -> bool:
    """One that is there and cannot be read counts as alive."""
    status = status_of(tree, pid)
    return status.state not in "ZX" if status else tree.is_dir(f"proc/{pid}")
