"""Keeps the sidecar a witness on a node that is short of CPU, which is when it is needed most.

A CPU request reserves room on the node, and is also the pod's weight when CPUs are short. The sidecar needs little room,
but a request that small is the lowest weight there is. So it raises the weight of its own pod's cgroup, and of the
operator's. That changes when they get the CPU time that they use, and not how much they use.

If its ticks are late all the same, it counts as starved, and sheds work until they are on time again.
"""

import logging
from collections import deque

from podthaw.node import parse
from podthaw.node.discovery import CgroupLayout, PodCgroups
from podthaw.node.tree import LiveTree, write_kernel_file

log = logging.getLogger(__name__)

_LATE_TICKS = 3  # one is a pause of the machine, and no shortage
_WITHIN_SECONDS = 30
_RECOVERY_SECONDS = 45  # shedding ends the lateness, so the full work is not tried again at once


class Starvation:
    def __init__(self) -> None:
        self._late_ticks: deque[float] = deque(maxlen=_LATE_TICKS)
        self._until = float("-inf")

    def note_late_tick(self, now: float, interval: float) -> None:
        self._late_ticks.append(now)
        span = max(_WITHIN_SECONDS, 10 * interval)
        if self.lasts(now) or (len(self._late_ticks) == _LATE_TICKS and now - self._late_ticks[0] <= span):
            self._until = now + max(_RECOVERY_SECONDS, span)

    def lasts(self, now: float) -> bool:
        return now < self._until


def raise_cpu_weight(tree: LiveTree, layout: CgroupLayout, pod: PodCgroups, millicores: int) -> None:
    """Gives the pod the weight that the kubelet gives a request of `millicores`. It never lowers a weight."""
    if (folder := pod.dirs.get("cpu")) is None:
        return
    shares = millicores * 1024 // 1000
    if layout.version == "v2":
        path, wanted = f"{folder}/cpu.weight", 1 + (shares - 2) * 9999 // 262142
    else:
        path, wanted = f"{folder}/cpu.shares", shares
    present = parse.number(tree.read(path))
    if present is None or present >= wanted:
        return
    try:
        write_kernel_file(tree.prefix + path, b"%d" % wanted)
    except OSError as error:
        log.warning("Cannot raise podthaw's CPU weight: %s", error)
