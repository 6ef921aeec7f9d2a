"""Keeps a costly reading of the whole node from being taken again and again while many pods are stuck."""

from collections.abc import Callable, Mapping
from typing import Generic

from podthaw.evidence.source import Reading, Subjects
from podthaw.kernel.tree import Tree
from podthaw_sidecar.sampling.sampler import clock

_TIMES_ITS_COST = 10
_OLDEST_SECONDS = 20


class Paced(Generic[Reading]):
    """Only for what proves nothing and carries its own times, as log lines do."""

    def __init__(self, read: Callable[[Tree, Subjects], Mapping[str, Reading]]) -> None:
        self._read = read
        self._last: Mapping[str, Reading] = {}
        self._good_until = float("-inf")

    def __call__(self, tree: Tree, subjects: Subjects) -> Mapping[str, Reading]:
        if not self._last or clock() >= self._good_until:
            began = clock()
            self._last = self._read(tree, subjects)
            self._good_until = began + min(_OLDEST_SECONDS, _TIMES_ITS_COST * (clock() - began))
        return self._last
