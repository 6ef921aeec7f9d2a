"""Looks for hung threads and dead mounts on a thread of its own, since any such read can be slow or hang.

Every 15 s the sampler hands this thread a list of its pods. At a later tick it puts the result into their histories.
"""

import logging
import threading
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from podthaw.api.usage import IO_STALLED
from podthaw.node.cgroups import CgroupReader
from podthaw.node.discovery import CgroupLayout, PodCgroups
from podthaw.node.hangs import HangReader, PodHints
from podthaw.node.tree import LiveTree
from podthaw.usage.hangs import Hangs
from podthaw_sidecar.sampler.tracked import TrackedPod

log = logging.getLogger(__name__)

_EVERY_SECONDS = 15
_STARVED_SECONDS = 45
_STALE_SECONDS = 120  # without a result, after which every pod counts as unchecked
_SUSPECT_SECONDS = 120
_UNCHECKED = Hangs()


class _Request(NamedTuple):
    at: float
    layout: CgroupLayout
    pods: dict[str, PodCgroups]
    hints: dict[str, PodHints]
    patience: float


class HangWatch:
    def __init__(self, root: str) -> None:
        self._tree = LiveTree(root)
        self._reader = HangReader()
        self._requests: deque[_Request] = deque(maxlen=1)
        self._results: deque[dict[str, Hangs]] = deque(maxlen=1)
        self._has_request = threading.Event()
        self._new_suspects: deque[str] = deque(maxlen=1000)
        self._suspect_until: dict[str, float] = {}
        self._asked_at = float("-inf")
        self._answered_at = float("inf")

    def suspect(self, uid: str) -> None:
        """From any thread: the pod shows signs of trouble, so its threads need not wait their turn."""
        self._new_suspects.append(uid)

    def run(self) -> None:
        while True:
            self._has_request.wait()
            self._has_request.clear()
            try:
                self.step()
            except Exception:
                log.exception("Looking for hangs failed")

    def step(self) -> None:
        if self._requests:
            at, layout, pods, hints, patience = self._requests.pop()
            cgroups = CgroupReader(self._tree, layout)
            self._results.append(self._reader.read(cgroups, pods, hints, at, patience))

    def tick(
        self,
        now: float,
        layout: CgroupLayout,
        pods: Mapping[str, TrackedPod],
        sustained_seconds: float,
        is_starved: bool,
    ) -> None:
        """From the sampler's thread."""
        if self._results:
            self._answered_at = now
            self._store(self._results.pop(), pods)
        elif now - self._answered_at > _STALE_SECONDS:
            self._answered_at = float("inf")
            self._store({}, pods)
        every = _STARVED_SECONDS if is_starved else min(_EVERY_SECONDS, sustained_seconds / 2)
        if now - self._asked_at >= every - 0.5:
            self._asked_at = now
            cgroups = {uid: pod.cgroups for uid, pod in pods.items()}
            self._requests.append(_Request(now, layout, cgroups, self._hints(now, pods), sustained_seconds))
            self._has_request.set()

    def _hints(self, now: float, pods: Mapping[str, TrackedPod]) -> dict[str, PodHints]:
        while self._new_suspects:
            self._suspect_until[self._new_suspects.popleft()] = now + _SUSPECT_SECONDS
        self._suspect_until = {uid: until for uid, until in self._suspect_until.items() if until > now}
        hints = {}
        for uid, pod in pods.items():
            history = pod.view.history if pod.view else pod.history
            processes = history.tables[-1].processes.values() if history.tables else ()
            blocked = tuple((p.stat.pid, p.container_id) for p in processes if p.stat.state == "D")
            is_suspect = uid in self._suspect_until or IO_STALLED in history.conditions.tracked
            hints[uid] = PodHints(pod.cpu_ns, is_suspect, blocked)
        return hints

    def _store(self, results: Mapping[str, Hangs], pods: Mapping[str, TrackedPod]) -> None:
        for uid, pod in pods.items():
            new = results.get(uid, _UNCHECKED)
            if pod.view and new == pod.view.history.hangs:  # the usual case, in which the pod is left alone
                continue
            history = pod.history
            if new.found != history.hangs.found:  # the conditions follow the next sample
                pod.samples_owed = max(pod.samples_owed, 1)
            history.hangs = new
            pod.view = None
