"""Follows the busy threads of one process without reading all of them every time."""

from podthaw.kernel import parse
from podthaw.kernel.tree import Tree
from podthaw.rules.samples import Stat

EXPLAINED = 0.7  # the share of CPU time that the known busy ones must account for, or the rest are searched
_WATCHED = 8
_LONGEST_PAUSE = 16  # samples between sweeps of a process whose load is spread over many threads


def list_threads(tree: Tree, pid: int) -> list[int]:
    return [int(name) for name in tree.subdirs(f"proc/{pid}/task") or () if name.isascii() and name.isdigit()]


def read_threads(tree: Tree, pid: int, tids: list[int]) -> dict[int, Stat]:
    stats = {tid: parse.stat(tree.read(f"proc/{pid}/task/{tid}/stat"), tree.page_size) for tid in tids}
    return {tid: stat for tid, stat in stats.items() if stat}


class ThreadWatch:
    """Rereads the threads known to be busy, and sweeps the rest only when those leave CPU unexplained."""

    def __init__(self, tree: Tree, pid: int) -> None:
        self._tree, self._pid = tree, pid
        self._ticks: dict[int, int] = {}
        self._watched: list[int] = []
        self._unswept: list[int] = []
        self._pause = self._wait = 0
        self.is_sweeping = False  # the last call left a sweep unfinished

    def read(self, process_ticks: int, budget: int) -> tuple[dict[int, Stat], int]:
        """The busy threads, given the ticks that the process used since the last call; and the reads spent."""
        stats = read_threads(self._tree, self._pid, self._watched)
        spent = len(self._watched)
        growth = self._growth(stats)
        self._wait, self.is_sweeping = self._wait - 1, False
        if sum(growth.values()) >= EXPLAINED * process_ticks and len(self._watched) <= sum(map(bool, growth.values())):
            self._pause = 0
        elif self._wait <= 0 and budget > spent:
            swept = self._sweep(budget - spent)
            spent, self.is_sweeping = spent + len(swept), bool(self._unswept)
            growth |= self._growth({tid: stat for tid, stat in swept.items() if tid not in stats})
            stats = swept | stats
            self._watched = sorted(filter(growth.get, growth), key=lambda tid: -growth[tid])[:_WATCHED]
        return {tid: stats[tid] for tid in self._watched if tid in stats}, spent

    def _growth(self, stats: dict[int, Stat]) -> dict[int, int]:
        growth = {tid: max(0, stat.ticks - self._ticks.get(tid, 0)) for tid, stat in stats.items()}
        self._ticks.update((tid, stat.ticks) for tid, stat in stats.items())
        return growth

    def _sweep(self, budget: int) -> dict[int, Stat]:
        if not self._unswept:
            self._unswept = list_threads(self._tree, self._pid)
            self._ticks = {tid: self._ticks[tid] for tid in self._unswept if tid in self._ticks}
        tids = self._unswept[-budget:]
        del self._unswept[-budget:]
        if not self._unswept:
            self._wait, self._pause = self._pause, min(_LONGEST_PAUSE, 2 * self._pause or 1)
        return read_threads(self._tree, self._pid, tids)
