"""MERGED"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

from podthaw.api.stuck import Bystander, Evidence, Outcome
from podthaw.errors import first_line
from podthaw.kube.pods import Pod
from podthaw.node.tree import LiveTree
from podthaw.remedy.model import Remedy, Target

# MERGED: What an executor is, and which one each of the sidecar's actions has.


TargetT = TypeVar("TargetT", bound=Target)


class Permit(NamedTuple):
    """All of it comes from the sidecar's own look at the node and the API, and none from the request."""

    pod_uid: str
    pod: Pod | None  # as last seen, for an orphan
    remedy: Remedy
    evidence: Evidence
    rejected_after_a_restart: Callable[[], list[Pod]]  # asks the API which pods a restarted kubelet would kill
    bystanders: list[Bystander]
    dry_run: bool = False
    requested_by: str | None = None


class Begun(NamedTuple):
    """What is on record of an action."""

    pod_uid: str
    target: str
    seconds_ago: float


class Result(NamedTuple):
    outcome: Outcome
    detail: str


class Impossible(Exception):
    """The node shows that the action must not be done. Raised before anything is changed."""

    def __init__(self, reason: str, would_harm: Sequence[Bystander] = ()) -> None:
        """The reason goes into an Event in the stuck pod's namespace, so other pods are named only in `would_harm`."""
        super().__init__(reason)
        self.would_harm = list(would_harm)


class Executor(ABC):
    """One permitted action."""

    verify_seconds: float = 5

    @abstractmethod
    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        """Changes nothing, and may raise Impossible."""

    @abstractmethod
    def plan(self) -> str:
        """Completes "About to …" and "Would …", and changes nothing. It names no other pod, since it goes into an Event."""

    @abstractmethod
    def carry_out(self) -> None: ...

    def under_way(self) -> bool:
        """True while a slow action goes on after `carry_out`. It is then verified later, and holds up no other pod."""
        return False

    @abstractmethod
    def verify(self, deadline: float) -> Result:
        """Waits for the effect until then, by the monotonic clock."""

    @classmethod
    @abstractmethod
    def resume(cls, tree: LiveTree, begun: Begun) -> Result:
        """Closes an action that an earlier sidecar began. There is no permit any more, so it destroys nothing."""


class SingleStep(Executor, Generic[TargetT]):
    """An action that is one step, which fails with an OSError."""

    leaves_a_trace = True  # by which `missing_effect` can tell after a restart whether it was done

    def __init__(self, tree: LiveTree, permit: Permit) -> None:
        self.tree, self.permit = tree, permit
        self.target = cast(TargetT, permit.remedy.target)  # each action has one type of target
        self._began, self._done = time.monotonic(), ""
        self._error: OSError | Impossible | None = None

    @abstractmethod
    def act(self) -> str:
        """Returns what it did, as a sentence with no full stop."""

    @classmethod
    def missing_effect(cls, tree: LiveTree, begun: Begun) -> str | None:
        """What shows that it has not worked yet. The default is for a step that has worked if it did not fail."""
        return None

    def carry_out(self) -> None:
        try:
            self._done = self.act()
        except (OSError, Impossible) as error:
            self._error = error

    def _missing(self) -> str | None:
        begun = Begun(self.permit.pod_uid, self.permit.remedy.target.name, time.monotonic() - self._began)
        return self.missing_effect(self.tree, begun)

    def verify(self, deadline: float) -> Result:
        if isinstance(self._error, Impossible):
            return Result(Outcome.REFUSED, str(self._error))
        if self._error:
            return Result(
                Outcome.FAILED, f"Could not {self.plan()}: {self._error.strerror or first_line(self._error)}."
            )
        while (missing := self._missing()) and time.monotonic() < deadline:
            time.sleep(0.25)
        if missing:
            return Result(Outcome.FAILED, f"{self._done}, but {missing}.")
        return Result(Outcome.SUCCEEDED, f"{self._done}.")

    @classmethod
    def resume(cls, tree: LiveTree, begun: Begun) -> Result:
        if not cls.leaves_a_trace:
            return Result(
                Outcome.INTERRUPTED, "The sidecar restarted midway. The next diagnosis tells whether it took effect."
            )
        if missing := cls.missing_effect(tree, begun):
            return Result(Outcome.INTERRUPTED, f"The sidecar restarted midway, and {missing}.")
        return Result(Outcome.SUCCEEDED, "The sidecar restarted midway; the action has taken effect.")
