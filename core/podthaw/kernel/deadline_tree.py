"""A tree in which a file under /proc that hangs reads as one that cannot be read."""

import time
from functools import partial

from podthaw.kernel.pool import DeadlinePool
from podthaw.kernel.tree import Tree

_READ_SECONDS = 2
_PATIENCE_SECONDS = 6  # for all the reads that hang; after that no more are tried
_pool = DeadlinePool(16)


class DeadlineTree(Tree):
    """For one piece of work, and a few reads: each passes through another thread."""

    def __init__(self, source: Tree) -> None:
        self._source, self.page_size, self.is_live = source, source.page_size, source.is_live
        self._lost_seconds = 0.0

    def read(self, path: str, whole: bool = False) -> bytes | None:
        if not (self.is_live and path.startswith("proc/")):
            return self._source.read(path, whole)
        if self._lost_seconds >= _PATIENCE_SECONDS:
            return None
        key, began = (id(self._source), path), time.monotonic()
        results = _pool.run({key: partial(self._source.read, path, whole)}, _READ_SECONDS)
        if key not in results:
            self._lost_seconds += time.monotonic() - began
        return results.get(key)

    def subdirs(self, path: str) -> list[str] | None:
        return self._source.subdirs(path)

    def is_dir(self, path: str) -> bool:
        return self._source.is_dir(path)
