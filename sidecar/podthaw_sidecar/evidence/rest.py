"""Spaces the looks at a node with many stuck pods, whose probes would otherwise keep the sidecar looking without a pause."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from podthaw_sidecar.sampling.sampler import clock

_TIMES_ITS_COST = 20
_LONGEST_SECONDS = 10  # from the start of one look to the next, and well within the time that a probe is given


class Rest:
    """Most of a look's cost is the same for one pod as for many, so probes that wait are answered together."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._until = float("-inf")
        self._alarm: threading.Timer | None = None

    @contextmanager
    def after(self) -> Iterator[None]:
        began, cpu_before = clock(), time.process_time()
        yield
        self._until = began + min(_LONGEST_SECONDS, _TIMES_ITS_COST * (time.process_time() - cpu_before))

    def postpones(self) -> bool:
        """If it does, `wake` is called when the rest is over."""
        if self._alarm:
            self._alarm.cancel()
        if (left := self._until - clock()) <= 0:
            return False
        self._alarm = threading.Timer(left, self._wake)
        self._alarm.daemon = True
        self._alarm.start()
        return True
