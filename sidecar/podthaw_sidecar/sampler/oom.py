"""Follows OOM kills: from the kernel's log to the pod's history, and from there to whoever publishes them.

The same reader of the log keeps the latest faults of programs, which explain how a container ended.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from podthaw.errors import first_line
from podthaw.node.kmsg import kills_so_far, node_kill_count, open_log
from podthaw.node.tree import Tree
from podthaw.reading import Reading, Unread
from podthaw.usage import oom
from podthaw.usage.fault_log import LoggedFault
from podthaw.usage.oom_log import OomKill, OomLogParser
from podthaw.usage.recent import HistoryView, PodHistory

log = logging.getLogger(__name__)

_QUIET_SECONDS = 0.3  # the processes of a container die within milliseconds of each other
_LOG_LAG_SECONDS = 3  # how long to wait for the log's record of a kill that a counter shows
_MAX_WAITING = 200
_MAX_FAULTS = 256  # the kernel logs at most 10 in 5 seconds
_FAULT_SECONDS = 300  # a core dump can put minutes between a fault and the container's end


class Killed(NamedTuple):
    uid: str  # the cgroup's
    kill: OomKill
    history: HistoryView | None  # absent where there is no sample from before the kill


def _attribute_by_victim(kill: OomKill, histories: Mapping[str, PodHistory]) -> OomKill:
    """For a kill whose record names no cgroup: finds the pod whose last process table has the victim."""
    victim = kill.victims[0]
    for uid, history in histories.items():
        process = history.tables[-1].processes.get(victim.pid) if history.tables else None
        if process and process.stat.command == victim.command:
            return replace(kill, pod_uid=uid, container_id=process.container_id)
    return kill


class KillWatch:
    """Follows the kernel's log or, where that cannot be read, the node's counter of kills.

    `run` has a thread of its own, and the sampling loop calls `settle`. `killed` and `for_history` each have one consumer.
    """

    def __init__(self, tree: Tree, clock: Callable[[], float]) -> None:
        self._tree = tree
        self._clock = clock
        self._logged: deque[tuple[OomKill, bool]] = deque(maxlen=_MAX_WAITING)  # True: from before our start
        self._faults: deque[LoggedFault] = deque(maxlen=_MAX_FAULTS)
        self._unlogged_since: dict[str, float] = {}
        self._suspected = False
        self.reads_the_log = False
        self.problem: str | None = None
        self.killed: deque[Killed] = deque(maxlen=_MAX_WAITING)
        self.for_history: deque[tuple[str, OomKill]] = deque(maxlen=_MAX_WAITING)
        self.on_kill: Callable[[], None] = lambda: None

    def run(self) -> None:
        try:
            self._follow_the_log()
        except OSError as error:
            self.problem = f"the kernel's log is not read: {error.strerror or first_line(error)}"
        except Exception as error:
            log.exception("Following the kernel's log failed")
            self.problem = f"the kernel's log is not read: {first_line(error)}"
        self.reads_the_log = False
        self._follow_the_counter()

    def _follow_the_log(self) -> None:
        with open_log(self._tree) as kernel_log:
            self.reads_the_log = True
            parser = OomLogParser()
            self._logged.extend((kill, True) for kill in kills_so_far(kernel_log, parser, 0, self._faults.append))
            while kernel_log.wait(None):
                for kill in kills_so_far(kernel_log, parser, _QUIET_SECONDS, self._note_fault):
                    self.report(kill)
            raise OSError("it has ended")

    def report(self, kill: OomKill) -> None:
        """Queues a kill that has just happened, and corrects its time: the log's clock drifts by minutes over months."""
        now = self._clock()
        if not now - _LOG_LAG_SECONDS < kill.at <= now:
            kill = replace(kill, at=now)
        self._logged.append((kill, False))

    def _note_fault(self, fault: LoggedFault) -> None:
        """It has just happened, and our clock is better than the log's."""
        self._faults.append(replace(fault, at=self._clock()))

    def faults(self) -> Reading[list[LoggedFault]]:
        """The node's faults of the last minutes, the oldest first. Any thread may call it."""
        if not self.reads_the_log:
            return Unread("the faults of programs", self.problem or "the kernel's log is not read yet")
        oldest = self._clock() - _FAULT_SECONDS
        return [fault for fault in self._faults.copy() if fault.at >= oldest]

    def _follow_the_counter(self) -> None:
        count = node_kill_count(self._tree)
        while count is not None:
            time.sleep(1)
            before = count
            count = node_kill_count(self._tree) or count
            self._suspected |= count != before

    def take_suspicion(self) -> bool:
        """Whether there was a kill in an unknown pod since the last call. If so, every pod that ran should be read."""
        suspected, self._suspected = self._suspected, False
        return suspected

    @property
    def has_work(self) -> bool:
        return bool(self._logged or self._unlogged_since)

    def counted(self, uid: str) -> None:
        """Notes that the pod's counter shows more kills than have been reported."""
        self._unlogged_since.setdefault(uid, self._clock())

    def settle(self, histories: Mapping[str, PodHistory]) -> set[str]:
        """Adds the queued kills to the pods' histories. Returns the UIDs of the pods whose history has changed."""
        now = self._clock()
        changed = set()
        while self._logged:
            kill, old = self._logged.popleft()
            if kill.cgroup is None and not old:
                kill = _attribute_by_victim(kill, histories)
                self._suspected |= kill.pod_uid is None
            if kill.pod_uid:
                self._add_to_history(kill.pod_uid, kill, old, histories.get(kill.pod_uid))
                changed.add(kill.pod_uid)
        for uid, since in list(self._unlogged_since.items()):
            if now - since >= (_LOG_LAG_SECONDS if self.reads_the_log else 0):
                del self._unlogged_since[uid]
                if (history := histories.get(uid)) and (unlogged := oom.take_unlogged_kill(history, since)):
                    self._publish(Killed(uid, unlogged, history.view()))
                    changed.add(uid)
        if self.killed:
            self.on_kill()
        return changed

    def _add_to_history(self, uid: str, kill: OomKill, old: bool, history: PodHistory | None) -> None:
        kill = oom.with_memory_details(kill, history)
        if history:
            history.note_kill(kill, old)
        if self._clock() - kill.at < oom.OOM_FLAG_SECONDS:
            self._publish(Killed(uid, kill, history.view() if history and not old else None))

    def _publish(self, killed: Killed) -> None:
        self.killed.append(killed)
        self.for_history.append((killed.uid, killed.kill))
