"""Finds out whether a pod's I/O pressure can be believed.

From Linux 6.5, and in stable kernels that took the change, a thread that waits in io_uring with a request pending is
marked in_iowait, even if that request is for a quiet socket. The pressure file then shows 100% for an idle server.
Such a thread sleeps in state S, while one that waits for a disk outside io_uring is in state D.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

from podthaw.kernel import parse
from podthaw.kernel.threads import list_threads
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import IoWaits, ProcessTable, Stat

Guard = Callable[[int], AbstractContextManager[object]]  # notes whose files are being read, in case they hang

# Parts of a wchan, such as io_cqring_wait, or __do_sys_io_uring_enter where the wait was inlined.
_IO_URING_WAITS = ("io_cqring_", "io_uring_enter")
_LONGEST_PAUSE = 32  # readings between two searches of a pod that waits, but not in io_uring
_STATE_SHARE = 8  # states are read at every reading, so they get only this fraction of the budget


class IoWaitReader:
    """Reads at most `budget` threads per call, and goes on with the others in the next."""

    def __init__(self, tree: Tree, budget: int) -> None:
        self._tree, self._budget = tree, budget
        self._user: Stat | None = None  # seen in io_uring. It is remembered, since a busy one is seldom caught there
        self._unread: list[tuple[int, int]] = []  # PID and TID
        self._blocked: list[tuple[int, int]] = []  # the thread that was last in state D
        self._pause = self._wait = 0

    def read(self, table: ProcessTable, under_pressure: bool, guard: Guard) -> IoWaits | None:
        if self._user and table.complete:
            same_pid = table.processes.get(self._user.pid)
            if same_pid is None or same_pid.stat.start_ticks != self._user.start_ticks:
                self._user, self._pause, self._wait = None, 0, 0
        if not under_pressure:
            return IoWaits(io_uring=True) if self._user else None
        if self._user is None:
            self._search(table, guard)
        if self._user is None:
            return IoWaits(io_uring=False, is_searching=bool(self._unread))
        return IoWaits(io_uring=True, blocked=self._blocked_thread(table, guard))

    def _next_threads(self, table: ProcessTable, most: int, guard: Guard) -> list[tuple[int, int]]:
        if not self._unread:
            for pid, process in table.processes.items():
                with guard(pid):
                    tids = list_threads(self._tree, pid) if process.stat.threads > 1 else [pid]
                self._unread += [(pid, tid) for tid in tids]
        chosen, self._unread = self._unread[:most], self._unread[most:]
        return [(pid, tid) for pid, tid in chosen if pid in table.processes]

    def _search(self, table: ProcessTable, guard: Guard) -> None:
        if self._wait > 0:
            self._wait -= 1
            return
        for pid, tid in self._next_threads(table, self._budget, guard):
            with guard(pid):
                wchan = parse.wchan(self._tree.read(f"proc/{pid}/task/{tid}/wchan")) or ""
            if any(part in wchan for part in _IO_URING_WAITS):
                self._user, self._unread = table.processes[pid].stat, []
                return
        if not self._unread:
            self._wait, self._pause = self._pause // 2, min(2 * _LONGEST_PAUSE, 2 * self._pause or 1)

    def _blocked_thread(self, table: ProcessTable, guard: Guard) -> Stat | None:
        before, self._blocked = [(pid, tid) for pid, tid in self._blocked if pid in table.processes], []
        for pid, tid in before + self._next_threads(table, self._budget // _STATE_SHARE, guard):
            with guard(pid):
                stat = parse.stat(self._tree.read(f"proc/{pid}/task/{tid}/stat"), self._tree.page_size)
            if stat and stat.state == "D":
                self._blocked = [(pid, tid)]
                return stat
        return None
