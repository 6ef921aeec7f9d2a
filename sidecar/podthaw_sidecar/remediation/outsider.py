"""Kills one process that holds a pod up from outside."""

import os
from abc import abstractmethod

from podthaw.kernel.tree import LiveTree
from podthaw.rules.waits import is_part_of_the_node
from podthaw_sidecar.remediation.executor import Begun, Impossible, Permit, SingleStep
from podthaw_sidecar.remediation.signals import lives, signal_if, status_of


class KillOutsider(SingleStep):
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        super().__init__(tree, permit)
        self.pid = int(self.values["pid"])
        self._name = f"{self.values['command']} (PID {self.pid})"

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
