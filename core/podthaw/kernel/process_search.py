"""Decides when a pod with more processes than one read covers is worth reading each second."""

from podthaw.kernel.threads import EXPLAINED

_SMALLEST_RISE = 0.015  # cores; less than this is lost in the clock ticks that processes are charged in
_MEMORY = 0.8  # the weight of earlier reads in what is usual


class ProcessSearch:
    """A search begins when the CPU time that no known process explains has doubled, and lasts one pass at most.

    Load that is spread over all processes is never explained, and would otherwise be searched for without end.
    """

    def __init__(self) -> None:
        self._usual = 0.0  # unexplained cores
        self._reads_left = 0

    def goes_on(self, pod_cores: float, explained_cores: float, reads_in_a_pass: int) -> bool:
        unexplained = max(0.0, pod_cores - explained_cores)
        if explained_cores >= EXPLAINED * pod_cores:
            if self._reads_left:
                self._usual = unexplained
            self._reads_left = 0
        elif self._reads_left:
            self._reads_left -= 1
        elif unexplained > 2 * self._usual + _SMALLEST_RISE:
            self._usual, self._reads_left = unexplained, reads_in_a_pass
        self._usual = _MEMORY * self._usual + (1 - _MEMORY) * unexplained
        return self._reads_left > 0
