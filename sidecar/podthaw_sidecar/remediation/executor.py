"""What an executor is, and which one each of the sidecar's actions has."""

import importlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from podthaw.api.pods import Pod
from podthaw.api.stuck import Outcome
from podthaw.kernel.tree import LiveTree
from podthaw.rules.actions.table import Program, actions_of


class Result(NamedTuple):
    outcome: Outcome
    detail: str


class Executor(ABC):
    """One permitted action. Its module names it EXECUTOR."""

    @abstractmethod
    def __init__(self, tree: LiveTree, target: tuple[str, ...], pod: Pod) -> None: ...

    @abstractmethod
    def plan(self) -> str:
        """Completes "About to …" and "Would …", and changes nothing."""

    @abstractmethod
    def carry_out(self) -> None: ...

    @abstractmethod
    def verify(self, deadline: float) -> Result:
        """Waits for the effect until then, by the monotonic clock."""

    @classmethod
    @abstractmethod
    def resume(cls, tree: LiveTree, pod_uid: str) -> Result:
        """Closes an action that an earlier sidecar began. There is no permit any more, so it destroys nothing."""


def load_executors() -> dict[str, type[Executor]]:
    return {
        name: importlib.import_module(f"{__package__}.executors.{entry.executor}").EXECUTOR
        for name, entry in actions_of(Program.SIDECAR).items()
    }
