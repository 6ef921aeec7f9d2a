"""Watches what the sleeping threads of a pod wait for."""

import time
from collections.abc import Callable

from podthaw.api.inspection import ThreadWait
from podthaw.api.usage import Process
from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.sandboxes import is_infra
from podthaw.kernel.sleepers import Surveyor, read_sleeper
from podthaw.kernel.tree import Tree
from podthaw.rules.waiting.sleepers import Sleeper
from podthaw.rules.waiting.stacks import storage_wait
from podthaw.rules.waiting.words import Scene, thread_waits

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
