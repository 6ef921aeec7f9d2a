"""The reader of the check of the node's clock."""

import ctypes

from podthaw.node.discovery import CgroupLayout
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage.kernel import ClockFacts
from podthaw.usage.node_checks import NodeScene

_TIME_ERROR = 5
_TIMEX_BYTES = 256  # more than struct timex takes
_AGREEMENT_SECONDS = 5


def _is_synchronized() -> bool | None:
    """adjtimex(2) with no mode set changes nothing. chrony tells the kernel only with its option rtcsync."""
    adjtimex = getattr(ctypes.CDLL(None), "adjtimex", None)
    state = adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES)) if adjtimex else -1
    return None if state < 0 else state != _TIME_ERROR


class ClockReader:
    seconds = 60.0

    def __init__(self) -> None:
        self._before: int | None = None

    def read(self, tree: Tree, layout: CgroupLayout, scene: NodeScene, thorough: bool = False) -> Reading[ClockFacts]:
        if scene.clock_skew is None:
            return Unread("the API server has not told its time")
        ahead = -scene.clock_skew
        agrees = self._before is not None and abs(ahead - self._before) <= _AGREEMENT_SECONDS
        self._before = ahead
        self.seconds = 30 if ahead else 60
        # A starved sidecar reads an answer late, which makes the API server's clock seem behind.
        is_confirmed = thorough or (agrees and not scene.starved)
        return ClockFacts(ahead, is_confirmed, _is_synchronized() if ahead else None)
