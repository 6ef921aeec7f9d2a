"""The executors that signal one process: KillHolder, KillTracer and ResumeProcess.

Every signal of every executor goes through `signal_if`, which uses a pidfd, so that a reused PID is never hit.
"""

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
from podthaw_sidecar.actions.executor import Impossible, Permit, RecordedAction, SingleStep


def signal_if(
    pids: Iterable[int], current_targets: Callable[[], Collection[int]], number: int = signal.SIGKILL
) -> set[int]:
    """Signals those of `pids` that `current_targets` still lists, and returns them.

    The pidfds are opened first, and each pins its process. If a PID is still a target after that, its pidfd refers to the
    right process or to a dead one.
    """
    signalled = set()
    with ExitStack() as stack:
        pinned = {}
        for pid in pids:
            with suppress(ProcessLookupError):
                pinned[pid] = os.pidfd_open(pid)
                stack.callback(os.close, pinned[pid])
        for pid in pinned.keys() & set(current_targets()):
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pinned[pid], number)
                signalled.add(pid)
    return signalled


def status_of(tree: LiveTree, pid: int) -> Status | None:
    return read_status(DeadlineTree(tree), pid, pid)


def process_is_alive(tree: LiveTree, pid: int) -> bool:
    """A process that exists but cannot be read counts as alive."""
    status = status_of(tree, pid)
    return status.state not in "ZX" if status else tree.is_dir(f"proc/{pid}")


class KillOutsider(SingleStep[ProcessTarget]):
    """Kills one process that holds a pod up from outside."""

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self.pid = self.target.pid
        self._name = f"{self.target.command} (PID {self.pid})"

    @abstractmethod
    def still_in_the_way(self) -> bool: ...

    def plan(self) -> str:
        return f"kill {self._name}"

    def _current_targets(self) -> list[int]:
        status = status_of(self.tree, self.pid)
        spared = status is None or self.pid == os.getpid() or is_part_of_the_node(self.pid, status.command)
        return [self.pid] if not spared and self.still_in_the_way() else []

    def act(self) -> str:
        if not signal_if([self.pid], self._current_targets):
            raise Impossible(f"{self._name} no longer holds the pod up, or is part of the node itself.")
        return f"Killed {self._name}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        return f"PID {begun.target} is still there" if process_is_alive(tree, int(begun.target)) else None


class KillHolder(KillOutsider):
    """SIGKILL for a process that keeps one of the pod's mounts busy."""

    def still_in_the_way(self) -> bool:
        mounts = [mount for mount in self.permit.evidence.mounts if mount.path == self.target.held_mount]
        return bool(find_holders(self.tree, mounts, among=[self.pid]).holders)


class KillTracer(KillOutsider):
    """SIGKILL for the process that traces one of the pod's tasks."""

    def still_in_the_way(self) -> bool:
        tree = DeadlineTree(self.tree)
        traced = (read_status(tree, task.pid, task.tid) for task in self.permit.evidence.tasks if task.tracer)
        threads = {status.tracer_pid for status in traced if status and status.tracer_pid}
        return any((status := status_of(self.tree, tid)) and (status.pid or tid) == self.pid for tid in threads)


class ResumeProcess(SingleStep[ProcessTarget]):
    """SIGCONT for a shim, the runtime or the kubelet."""

    def plan(self) -> str:
        return f"resume {self.target.description}"

    def _current_targets(self) -> list[int]:
        pid = self.target.pid
        status = status_of(self.tree, pid)
        return [pid] if status and status.command == self.target.command else []

    def act(self) -> str:
        if not signal_if([self.target.pid], self._current_targets, signal.SIGCONT):
            raise Impossible(f"{self.target.description} is gone.")
        return f"Resumed {self.target.description}"

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: RecordedAction) -> str | None:
        status = status_of(tree, int(begun.target))
        return {"T": "it is still stopped", "t": "a tracer still holds it"}.get(status.state) if status else None
