"""MERGED"""

import os
import signal
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress

from podthaw.node.mounts import find_holders
from podthaw.node.threads import read_status
from podthaw.node.tree import DeadlineTree, LiveTree
from podthaw.node.waits import is_part_of_the_node
from podthaw.remedy.model import ProcessTarget
from podthaw.usage.samples import Status
from podthaw_sidecar.actions.executor import Begun, Impossible, Permit, SingleStep

# MERGED: Signals processes by pidfd, so that a reused PID is never hit.


def signal_if(
    pids: Iterable[int], still_meant: Callable[[], Collection[int]], number: int = signal.SIGKILL
) -> set[int]:
    """A pidfd pins a process. If its PID is still meant after that, the process is the right one or is dead."""
    signalled = set()
    with ExitStack() as stack:
        pinned = {}
        for pid in pids:
            with suppress(ProcessLookupError):
                pinned[pid] = os.pidfd_open(pid)
                stack.callback(os.close, pinned[pid])
        for pid in pinned.keys() & set(still_meant()):
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pinned[pid], number)
                signalled.add(pid)
    return signalled


def status_of(tree: LiveTree, pid: int) -> Status | None:
    return read_status(DeadlineTree(tree), pid, pid)


def lives(tree: LiveTree, pid: int) -> bool:
    """One that is there and cannot be read counts as alive."""
    status = status_of(tree, pid)
    return status.state not in "ZX" if status else tree.is_dir(f"proc/{pid}")


# MERGED: Kills one process that holds a pod up from outside.


class KillOutsider(SingleStep[ProcessTarget]):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self.pid = self.target.pid
        self._name = f"{self.target.command} (PID {self.pid})"

    @abstractmethod
    def still_in_the_way(self) -> bool: ...

    def plan(self) -> str:
        return f"kill {self._name}"

    def _still_meant(self) -> list[int]:
        status = status_of(self.tree, self.pid)
        spared = status is None or self.pid == os.getpid() or is_part_of_the_node(self.pid, status.command)
        return [self.pid] if not spared and self.still_in_the_way() else []

    def act(self) -> str:
        if not signal_if([self.pid], self._still_meant):
            raise Impossible(f"{self._name} no longer holds the pod up, or is part of the node itself.")
        return f"Killed {self._name}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        return f"PID {begun.target} is still there" if lives(tree, int(begun.target)) else None


# MERGED: KillHolder: SIGKILL for a process that keeps one of the pod's mounts busy.


class KillHolder(KillOutsider):
    def still_in_the_way(self) -> bool:
        mounts = [mount for mount in self.permit.evidence.mounts if mount.path == self.target.held_mount]
        return bool(find_holders(self.tree, mounts, among=[self.pid]).holders)


# MERGED: KillTracer: SIGKILL for the process that traces one of the pod's tasks.


class KillTracer(KillOutsider):
    def still_in_the_way(self) -> bool:
        tree = DeadlineTree(self.tree)
        traced = (read_status(tree, task.pid, task.tid) for task in self.permit.evidence.tasks if task.tracer)
        threads = {status.tracer_pid for status in traced if status and status.tracer_pid}
        return any((status := status_of(self.tree, tid)) and (status.pid or tid) == self.pid for tid in threads)


# MERGED: ResumeProcess: SIGCONT for a shim, the runtime or the kubelet.


class ResumeProcess(SingleStep[ProcessTarget]):
    def plan(self) -> str:
        return f"resume {self.target.description}"

    def _still_it(self) -> list[int]:
        status = status_of(self.tree, pid := self.target.pid)
        return [pid] if status and status.command == self.target.command else []

    def act(self) -> str:
        if not signal_if([self.target.pid], self._still_it, signal.SIGCONT):
            raise Impossible(f"{self.target.description} is gone.")
        return f"Resumed {self.target.description}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        status = status_of(tree, int(begun.target))
        return {"T": "it is still stopped", "t": "a tracer still holds it"}.get(status.state) if status else None
